"""Write tracks as OpenFace's CSV. An unknown value is NaN, never 0."""

from pathlib import Path

import numpy as np

from mien.core import ibug
from mien.core.events import Events, list_region_event_types
from mien.core.pose import convert_gaze_to_vector, convert_pose_to_rotation, rotate_to_line_of_sight
from mien.core.signals import ACTION_UNITS, GAZE_NAMES, OPENFACE_GAZE_NAMES, get_openface_signals
from mien.core.tracks import NO_FACE, Tracks
from mien.io.table_writer import format_rows
from mien.io.track_files import CSV_BLOCK_ROWS, format_csv_rows

EYE_DISTANCE_MM = 90  # between an adult's outer eye corners
MIN_PRESENT_INTENSITY = 0.3  # a unit without a presence of its own is present from this intensity
MISSING = b"NaN"  # unlike an empty cell, NumPy, MATLAB and R all read it as a number


def write_openface(
    tracks: Tracks,
    events: Events,
    are_eyes_observed: np.ndarray,
    frame_size: tuple[int, int] | None,
    path: Path,
) -> None:
    """Write one row per frame and face. The `pose_T` columns require `frame_size`, in pixels.

    `are_eyes_observed` is the mask of rows in which a blink could be detected.
    """
    frame_size = frame_size if tracks.point_count == ibug.POINT_COUNT else None
    blinks = np.where(are_eyes_observed, 0, tracks.curve("au45_present"))
    for event in events.of_kind(*list_region_event_types("eyes")):
        rows = slice(*np.searchsorted(tracks.time, (event.onset, event.end)))
        blinks[rows][tracks.face_id[rows] == event.face_id] = 1
    suffixes = {
        key: format_rows([[None, tracks.person_columns(key)["person"]]], ",")
        for key in tracks.face_ids
    } | {NO_FACE: b",\n"}
    with path.open("wb") as file:
        for start in range(0, len(tracks), CSV_BLOCK_ROWS):
            rows = slice(start, start + CSV_BLOCK_ROWS)
            block = tracks[rows]
            columns = _compute_columns(block, blinks[rows], frame_size)
            if not start:
                names = "frame", "face_id", "timestamp", "confidence", "success", *columns, "person"
                file.write(",".join(names).encode() + b"\n")
            bodies = format_csv_rows(np.column_stack([*columns.values()]), 5, MISSING)
            lines = zip(_format_prefixes(block), bodies, block.face_id.tolist(), strict=True)
            file.writelines(prefix + body + suffixes[key] for prefix, body, key in lines)


def _format_prefixes(block: Tracks) -> list[bytes]:
    has_face = block.face_id != NO_FACE
    confidence = np.nan_to_num(np.where(has_face, block.confidence, 0), nan=1)
    columns = [block.frame + 1, block.face_id.clip(0), block.time, confidence, has_face]
    return [b"%d,%d,%.4f,%.2f,%d," % tuple(row) for row in np.column_stack(columns).tolist()]


def _compute_columns(
    block: Tracks, blinks: np.ndarray, frame_size: tuple[int, int] | None
) -> dict[str, np.ndarray]:
    """Return the measured columns by name, in OpenFace's units."""
    points, position = block.points.astype(float), np.full((len(block), 3), np.nan)
    columns: dict[str, np.ndarray] = {}
    if frame_size:
        position = _estimate_position(points, block.pose, frame_size).round(1)
        columns |= zip(("pose_Tx", "pose_Ty", "pose_Tz"), position.T, strict=True)
    columns |= zip(("pose_Rx", "pose_Ry", "pose_Rz"), np.radians(block.pose).T, strict=True)
    for axis, coordinates in zip("xy", points.round(2).T, strict=True):
        columns |= {f"{axis}_{point}": values for point, values in enumerate(coordinates)}
    columns |= {"AU45_c": blinks} | _compute_gaze_columns(block, position)
    for column, signal in get_openface_signals().items():
        unit = signal.name.removesuffix("_present")
        if signal.name in block.curves or signal.source == "face":
            columns.setdefault(column, signal.openface_scale * block.curve(signal.name))
        elif unit in ACTION_UNITS:
            columns[column] = np.heaviside(block.curve(unit) - MIN_PRESENT_INTENSITY, 1)
    return columns


def _compute_gaze_columns(block: Tracks, position: np.ndarray) -> dict[str, np.ndarray]:
    """Return the gaze in the camera's axes, with one vector for both eyes."""
    if OPENFACE_GAZE_NAMES[0] in block.curves:  # imported, and already in those axes
        x, y = map(block.curve, OPENFACE_GAZE_NAMES)
        vectors = convert_angles_to_vector(x, y)
    else:
        vectors = convert_gaze_to_vector(*map(block.curve, GAZE_NAMES))
        vectors = rotate_to_line_of_sight(vectors, position)
        x, y = np.arctan2(vectors[:2], -vectors[2])
    names = [f"gaze_{eye}_{axis}" for eye in "01" for axis in "xyz"]
    return dict(zip([*names, *OPENFACE_GAZE_NAMES], [*vectors, *vectors, x, y], strict=True))


def convert_angles_to_vector(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Convert (rows,) `gaze_angle_x` and `gaze_angle_y` to (3, rows) unit vectors."""
    vectors = np.array([np.tan(x), np.tan(y), -np.ones(len(x))]) * np.sign(np.cos(x))
    return vectors / np.linalg.norm(vectors, axis=0)


def _estimate_position(points: np.ndarray, pose: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Estimate the head's position in millimetres, with OpenFace's default camera model."""
    focal = (500 * size[0] / 640 + 500 * size[1] / 480) / 2
    right, left = ibug.OUTER_EYE_CORNERS
    foreshortening = np.linalg.norm(convert_pose_to_rotation(pose)[:, :2, 0], axis=1)
    eye_distance = np.linalg.norm(points[:, left] - points[:, right], axis=1).clip(1)
    depth = focal * EYE_DISTANCE_MM * foreshortening / eye_distance
    offset = points.mean(1) - np.array(size) / 2
    return np.column_stack([offset * depth[:, None] / focal, depth])
