"""Read OpenFace's CSV as `Tracks`."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from mien.core import ibug
from mien.core.errors import MienError
from mien.core.face import convert_aperture_to_openness, measure_aperture
from mien.core.points import PointFile, PointRows
from mien.core.pose import rotate_to_line_of_sight
from mien.core.signals import GAZE_NAMES, OPENFACE_GAZE_NAMES, get_openface_signals
from mien.core.tracks import NO_FACE, Tracks, compute_positions, number_tracklets
from mien.io.openface_export import convert_angles_to_vector
from mien.io.table_reader import check_rows, normalize_name, parse_numbers, read_table

POSE_COLUMNS = ["pose_rx", "pose_ry", "pose_rz"]
POSITION_COLUMNS = ["pose_tx", "pose_ty", "pose_tz"]  # millimetres from the camera
POINT_COLUMNS = [f"{axis}_{point}" for point in range(ibug.POINT_COUNT) for axis in "xy"]
GAZE_VECTOR_COLUMNS = [f"gaze_{eye}_{axis}" for eye in "01" for axis in "xyz"]
FACE_SIZE_MM = 150
MAX_SLOTS = 1000
_POINT_MEASURES = ["aperture_left", "aperture_right", "box_x", "box_y", "box_size"]
_METADATA_COLUMNS = {"frame", "face_id", "timestamp", "confidence", "success"}


def read_openface(path: Path, fps: float | None = None) -> tuple[Tracks, np.ndarray]:
    """Read a table that has a pose, landmarks, gaze or action units. `fps` overrides its times.

    Returns the tracks, whose `face_id` is OpenFace's slot number, and each row's (x, y, size) in an
    arbitrary unit. `identity.slots.assign_people` converts the slots to people.
    """
    signals = {normalize_name(column): signal for column, signal in get_openface_signals().items()}
    used_columns = {*_METADATA_COLUMNS, *POSE_COLUMNS, *POSITION_COLUMNS, *POINT_COLUMNS, *signals}
    used_columns.update(GAZE_VECTOR_COLUMNS)
    points = PointFile(ibug.POINT_COUNT)

    def extract_points(block: pd.DataFrame) -> pd.DataFrame:
        """Move the landmarks to `points`, and put their measures in their place."""
        if not set(POINT_COLUMNS) <= set(block.columns):
            return block
        values = _parse_columns(block, POINT_COLUMNS, path).reshape(-1, ibug.POINT_COUNT, 2)
        points.append(values)
        aperture = measure_aperture(values[:, [ibug.LEFT_EYE, ibug.RIGHT_EYE]])
        measures = np.column_stack([aperture, compute_positions(values)]).T
        block = block.drop(columns=POINT_COLUMNS)
        return block.assign(**dict(zip(_POINT_MEASURES, measures, strict=True))).copy()

    table = read_table(
        path,
        _is_header,
        used_columns.__contains__,
        "OpenFace's pose_R, landmark, gaze or AU columns",
        # In lower case, x_0 in pixels has the same name as X_0 in millimetres, which comes later.
        repeatable_columns=POINT_COLUMNS,
        reduce_block=extract_points,
    )
    if table.empty:
        raise MienError(f"{path}: the table has no rows")
    frame, time = _parse_frames_and_times(table, fps, path)
    order = np.argsort(time, kind="stable")
    table, frame, time = table.iloc[order], frame[order], time[order]
    slot = _parse_slots(table, time, path)
    pose = np.degrees(_parse_columns(table, POSE_COLUMNS, path))
    is_out_of_range = (np.abs(pose) > 360).any(1) & (slot != NO_FACE)
    problem = "the pose is not in radians, or has lost its decimal point"
    check_rows(~is_out_of_range, table, path, problem)
    aperture, boxes = np.hsplit(_parse_columns(table, _POINT_MEASURES, path), [2])
    position = _parse_columns(table, POSITION_COLUMNS, path)
    if points.row_count:
        point_rows, positions = PointRows(points, order), boxes
        curves = {"aperture_left": aperture[:, 0], "aperture_right": aperture[:, 1]}
    else:
        point_rows, curves = PointRows.from_array(np.empty((len(time), 0, 2))), {}
        positions = _project_positions(position)
    for column, signal in signals.items():
        if column in table and not np.isnan(values := parse_numbers(table[column], path)).all():
            curves[signal.name] = (values / signal.openface_scale).astype(np.float32)
    curves |= _parse_gaze(table, position, slot != NO_FACE, path)
    if "au04" in curves:  # the brow lowerer
        curves["frown"] = curves["au04"].copy()
    tracks = Tracks(
        frame=frame,
        time=time,
        face_id=slot,
        stretch=number_tracklets(time, frame, slot),
        confidence=_parse_columns(table, ["confidence"], path)[:, 0],
        pose=pose,
        openness=convert_aperture_to_openness(aperture),
        place=boxes,
        point_rows=point_rows,
        curves=curves,
    )
    return tracks, positions


def _is_header(names: set[str]) -> bool:
    is_mien_table = {"time", "pitch"} <= names  # tracks.csv has the same landmark columns
    groups = POSE_COLUMNS, POINT_COLUMNS, GAZE_VECTOR_COLUMNS, OPENFACE_GAZE_NAMES
    has_units = any(re.fullmatch(r"au\d\d_[rc]", name) for name in names)
    return not is_mien_table and (has_units or any(map(names.issuperset, groups)))


def _parse_gaze(
    table: pd.DataFrame, position: np.ndarray, has_face: np.ndarray, path: Path
) -> dict[str, np.ndarray]:
    """Return the gaze curves: relative to the lens, and as OpenFace's angles from its axis."""
    angles = _parse_columns(table, [*OPENFACE_GAZE_NAMES], path).T
    if np.isnan(angles).all():  # OpenFace 1 has only the vectors
        vectors = np.add(*np.hsplit(_parse_columns(table, GAZE_VECTOR_COLUMNS, path), 2)).T
        angles = np.where(vectors.any(0), np.arctan2(vectors[:2], -vectors[2]), np.nan)
    if np.isnan(angles).all():
        return {}
    problem = "the gaze angle is not in radians, or has lost its decimal point"
    check_rows(~((np.abs(angles) > 2 * np.pi).any(0) & has_face), table, path, problem)
    x, y, z = rotate_to_line_of_sight(convert_angles_to_vector(*angles), position * (-1, -1, 1))
    pitch, yaw = np.degrees([np.arcsin(y.clip(-1, 1)), np.arctan2(-x, -z)])
    columns = np.array([pitch, yaw, *angles], np.float32)
    return dict(zip((*GAZE_NAMES, *OPENFACE_GAZE_NAMES), columns, strict=True))


def _parse_columns(
    table: pd.DataFrame, names: list[str], path: Path, default: float = np.nan
) -> np.ndarray:
    if not set(names) <= set(table.columns):
        return np.full((len(table), len(names)), default)
    return np.column_stack([parse_numbers(table[name], path) for name in names])


def _parse_frames_and_times(
    table: pd.DataFrame, fps: float | None, path: Path
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's 0-based frame index and its time in seconds."""
    frame = _parse_columns(table, ["frame"], path)[:, 0]
    timestamp = _parse_columns(table, ["timestamp"], path)[:, 0]
    has_frames = ((frame >= 0) & (frame < 2**31) & (frame % 1 == 0)).all()
    has_timestamps = len(np.unique(timestamp[~np.isnan(timestamp)])) >= min(2, len(timestamp))
    if not has_timestamps and not fps:
        raise MienError(f"{path}: its rows have no times; give the frame rate with --fps")
    if has_timestamps and not (fps and has_frames):
        check_rows(~np.isnan(timestamp), table, path, "has no timestamp")
    if has_frames:
        frame = frame - min(frame.min(), 1)  # OpenFace counts from 1, and some scripts from 0
    elif has_timestamps:
        frame = np.unique(timestamp, return_inverse=True)[1]
    else:
        slot = _parse_columns(table, ["face_id"], path, 0)[:, 0]
        frame = table.groupby(slot, dropna=False).cumcount().to_numpy()
    frame = np.asarray(frame, int)
    return frame, frame / fps if fps else timestamp


def _parse_slots(table: pd.DataFrame, time: np.ndarray, path: Path) -> np.ndarray:
    """Return each row's `face_id`, or `NO_FACE` where tracking failed and the row is invalid."""
    ids = _parse_columns(table, ["face_id"], path, 0)[:, 0]
    succeeded = _parse_columns(table, ["success"], path, 1)[:, 0] == 1
    slot = np.where(succeeded & (ids >= 0) & (ids < 2**31), ids, NO_FACE).astype(int)
    if len(np.unique(slot)) > MAX_SLOTS:
        raise MienError(f"{path}: has over {MAX_SLOTS:,} values of face_id, which is the limit")
    is_duplicate = pd.MultiIndex.from_arrays([slot, time]).duplicated() & (slot != NO_FACE)
    problem = "this face already has a row at that time; if the timestamps were rounded, pass --fps"
    check_rows(~is_duplicate, table, path, problem)
    return slot


def _project_positions(position: np.ndarray) -> np.ndarray:
    """Project (n, 3) head positions to normalized image coordinates, as (x, y, size)."""
    x, y, depth = position.T
    depth = np.where(depth > 0, depth, np.nan)
    return np.column_stack([x / depth, y / depth, FACE_SIZE_MM / depth])
