"""The per-frame measurements of every face, from any source."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from mien.core import ibug
from mien.core.errors import MienError
from mien.core.face import IBUG_PARTS, Face, Parts, normalize_openness
from mien.core.points import PointFile, PointRows
from mien.core.pose import convert_rotation_to_pose
from mien.core.signals import OPENNESS_NAMES, POSE_NAMES, list_curve_names

if TYPE_CHECKING:
    import pandas as pd

NO_FACE = -1
MAX_GAP_SECONDS = 0.55  # a longer gap between frames ends a tracklet
MIN_CONFIDENCE = 0.35  # below this, a face is occluded or absent
MIN_POSE_CONFIDENCE = 0.5  # below this, a moving occluder makes the pose unreliable
# The fields of `Tracks` that are arrays. They are also keys in `tracks.npz`.
ARRAY_NAMES = "frame", "time", "face_id", "stretch", "confidence", "pose", "openness", "place"

Row = tuple[int, float, int, Face]  # frame index, time, tracklet id and face


class Person(NamedTuple):
    """A face's name, and its median position in pixels."""

    name: str | None = None
    usual_x: float | None = None
    usual_y: float | None = None


@dataclass(frozen=True, eq=False)
class Tracks:
    """One row for each frame and face, in frame order. A frame without a face has one NaN row.

    Indexing with a slice or an array of row indices returns `Tracks`.

    Parameters
    ----------
    frame, time, face_id, confidence : ndarray, shape (rows,)
        `time` is in seconds. `face_id` is -1 in a frame without a face.
    stretch : ndarray, shape (rows,)
        The tracklet id. A tracklet is one face, tracked without a loss, a gap or a shot boundary.
    pose : ndarray, shape (rows, 3)
        Pitch, yaw and roll, in degrees.
    openness : ndarray, shape (rows, 2)
        Of the left and the right eye.
    place : ndarray, shape (rows, 3)
        The center x and y and the longer side of the landmarks' bounding box, in pixels.
    point_rows : PointRows
        The lazily loaded storage behind `points`.
    view : ndarray of bytes, shape (rows,), optional
        The view's ASCII name, empty without a face. None unless the backend has views.
    parts : Parts
        The point indices of the eyes and the nose tip, and the mirror permutation.
    curves : mapping of str to ndarray
        All other signals, each of shape (rows,).
    people : mapping of int to Person
        The name and the median position of each face id.
    speaker_features : mapping of str to ndarray
        What distinguishes voices, each of shape (rows, size): the mel `cepstrum` and, for several
        audio channels, `channel_levels` in decibels. They are not in `tracks.csv`.
    """

    frame: np.ndarray
    time: np.ndarray
    face_id: np.ndarray
    stretch: np.ndarray
    confidence: np.ndarray
    pose: np.ndarray
    openness: np.ndarray
    place: np.ndarray
    point_rows: PointRows
    view: np.ndarray | None = None
    parts: Parts = IBUG_PARTS
    curves: Mapping[str, np.ndarray] = field(default_factory=dict)
    people: Mapping[int, Person] = field(default_factory=dict)
    speaker_features: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_arrays(
        cls,
        time: ArrayLike,
        pose: ArrayLike | None = None,
        openness: ArrayLike | None = None,
        points: ArrayLike | None = None,
        face_id: ArrayLike | None = None,
        confidence: ArrayLike | None = None,
        smile: ArrayLike | None = None,
        brow_raise: ArrayLike | None = None,
        mouth_open: ArrayLike | None = None,
        signals: Mapping[str, ArrayLike] | None = None,
    ) -> Tracks:
        """Build tracks from another tracker's output. NaN marks a missing value.

        Parameters
        ----------
        time : array_like, shape (rows,)
            In seconds, with one row for each frame and face.
        pose : array_like, shape (rows, 3), optional
            Pitch, yaw and roll, in degrees.
        openness : array_like, shape (rows,) or (rows, 2), optional
            0 is closed, and about 1 is open.
        points : array_like, shape (rows, 68, 2), optional
            Pixels, in iBUG order.
        face_id : array_like, shape (rows,), optional
            Integers from 0.
        confidence, smile, brow_raise, mouth_open : array_like, shape (rows,), optional
            From 0 to 1.
        signals : mapping of str to array_like, optional
            Other columns of `tracks.csv`, by name.

        Returns
        -------
        Tracks
        """
        time = _parse_array("time", time, (None,))
        rows = len(time)
        if not rows or not np.isfinite(time).all():
            raise MienError("time must have at least one row, and a finite value in each")
        if np.ndim(openness) == 1:  # type: ignore[arg-type]
            openness = np.transpose([openness, openness])
        ids = np.zeros(rows) if face_id is None else _parse_array("face_id", face_id, (rows,))
        if not (np.isnan(ids) | ((ids % 1 == 0) & (ids >= NO_FACE) & (ids < 2**31))).all():
            raise MienError("face_id must contain only integers from 0 to 2**31 - 1, or NaN")
        point_count = 0 if points is None else ibug.POINT_COUNT
        points = _parse_array("points", points, (rows, point_count, 2))
        signals = signals or {}
        if unknown_names := sorted(signals.keys() - list_curve_names()):
            raise MienError(f"unknown signal {unknown_names[0]!r}; use {list_curve_names()}")
        curves = {"smile": smile, "brow_raise": brow_raise, "mouth_open": mouth_open, **signals}
        curves = {name: values for name, values in curves.items() if values is not None}
        tracks = cls(
            frame=np.unique(time, return_inverse=True)[1],
            time=time,
            face_id=np.nan_to_num(ids, nan=NO_FACE).astype(int),
            stretch=np.zeros(rows, int),
            confidence=_parse_array("confidence", confidence, (rows,)),
            pose=_parse_array("pose", pose, (rows, 3)),
            openness=_parse_array("openness", openness, (rows, 2)),
            place=compute_positions(points),
            point_rows=PointRows.from_array(points),
            curves={name: _parse_array(name, values, (rows,)) for name, values in curves.items()},
        )[np.argsort(time, kind="stable")]
        measured = np.column_stack([tracks.pose, tracks.openness, tracks.place])
        measured = np.column_stack([measured, *tracks.curves.values()])
        tracks = tracks.keeping(~np.isnan(measured).all(1))
        if len(np.unique([tracks.frame, tracks.face_id], axis=1).T) < len(tracks):
            raise MienError("one face has two rows at the same time; give each face its face_id")
        tracklet_ids = number_tracklets(tracks.time, tracks.frame, tracks.face_id)
        return replace(tracks, stretch=tracklet_ids).with_own_openness()

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return replace(
            self,
            point_rows=self.point_rows[rows],
            view=None if self.view is None else self.view[rows],
            curves={name: values[rows] for name, values in self.curves.items()},
            speaker_features={name: array[rows] for name, array in self.speaker_features.items()},
            **{name: getattr(self, name)[rows] for name in ARRAY_NAMES},
        )

    @cached_property
    def points(self) -> np.ndarray:
        """The landmarks in pixels, with shape (rows, point_count, 2)."""
        return self.point_rows.load_points()

    @property
    def point_count(self) -> int:
        """The landmarks per face: normally 68, and 0 if the source had none."""
        return self.point_rows.store.point_count

    @cached_property
    def table(self) -> pd.DataFrame:
        """The columns of `tracks.csv`."""
        import pandas as pd

        face_id = pd.Series(self.face_id, dtype="Int64").mask(self.face_id == NO_FACE)
        leading_columns = pd.DataFrame({"frame": self.frame, "time": self.time, "face_id": face_id})
        measurements = pd.DataFrame(self.measurements(), columns=self.measurement_names())
        table = leading_columns.join(measurements)
        if self.view is not None:
            table = table.assign(view=pd.Series(self.view.astype(str)).mask(self.view == b""))
        if self.has_names:
            people = {key: self.person_columns(key) for key in self.people}
            types = {"person": "string", "usual_x": "float", "usual_y": "float"}
            columns = pd.DataFrame(list(people.values()), list(people)).astype(types)
            table = table.join(columns.reindex(self.face_id).reset_index(drop=True))
        return table

    @property
    def face_ids(self) -> list[int]:
        """The distinct face ids, in ascending order."""
        return sorted(set(self.face_id.tolist()) - {NO_FACE})

    @property
    def has_names(self) -> bool:
        """Whether any face has a name."""
        return any(person.name for person in self.people.values())

    def person_columns(self, face_id: int) -> dict[str, object]:
        """Return `person`, `usual_x` and `usual_y`. The default name is `face<face_id>`."""
        name, usual_x, usual_y = self.people.get(face_id, Person())
        return {"person": name or f"face{face_id}", "usual_x": usual_x, "usual_y": usual_y}

    def curve(self, name: str) -> np.ndarray:
        """Return one column of `tracks.csv`, such as `pitch` or `smile`; NaN if not measured."""
        if name in POSE_NAMES:
            return self.pose[:, POSE_NAMES.index(name)]
        if name in OPENNESS_NAMES:
            return self.openness[:, OPENNESS_NAMES.index(name)]
        if name == "confidence":
            return self.confidence
        return self.curves[name] if name in self.curves else np.full(len(self), np.nan)

    def measurement_names(self) -> list[str]:
        """Return the column names of `measurements`."""
        points = [f"{axis}_{point}" for axis in "xy" for point in range(self.point_count)]
        return ["confidence", *POSE_NAMES, *OPENNESS_NAMES, *points, *self.curves]

    def measurements(self) -> np.ndarray:
        """Return all measured values, with shape (rows, columns)."""
        x, y = self.point_rows.load_points().transpose(2, 0, 1)
        columns = [self.confidence, self.pose, self.openness, x, y, *self.curves.values()]
        return np.column_stack(columns)

    def of_face(self, face_id: int) -> Self:
        """Return the rows with this `face_id`."""
        return self[np.flatnonzero(self.face_id == face_id)]

    def stretch_rows(self) -> Iterator[np.ndarray]:
        """Yield the row indices of each tracklet."""
        order = np.argsort(self.stretch, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(self.stretch[order])) + 1):
            if len(rows) and self.face_id[rows[0]] != NO_FACE:
                yield rows

    def stretches(self) -> Iterator[Self]:
        """Yield each tracklet as `Tracks`."""
        return (self[rows] for rows in self.stretch_rows())

    def keeping(self, wanted: np.ndarray) -> Self:
        """Select rows by the boolean mask `wanted`. A frame left without a face gets a NaN row."""
        is_selected = wanted & (self.face_id != NO_FACE)
        starts_frame = np.r_[True, np.diff(self.frame) != 0]
        is_placeholder = starts_frame & ~np.isin(self.frame, self.frame[is_selected])
        rows = np.flatnonzero(is_selected | is_placeholder)
        result, is_empty = self[rows], is_placeholder[rows]
        measurements = result.confidence, result.pose, result.openness, result.place
        face_curves = result.curves.keys() - list_curve_names("audio")
        for column in (*measurements, *map(result.curve, face_curves)):
            column[is_empty] = np.nan
        for column in (result.face_id, result.stretch, result.point_rows.rows):
            column[is_empty] = NO_FACE
        if result.view is not None:
            result.view[is_empty] = b""
        return result

    def with_curves(self, curves: Mapping[str, np.ndarray]) -> Self:
        """Return a copy with `curves` added, replacing any with the same names."""
        return replace(self, curves={**self.curves, **curves})

    def with_own_openness(self) -> Self:
        """Return a copy with `openness` rescaled, so that 1 is each person's open eye."""
        openness = self.openness.copy()
        for face_id in self.face_ids:
            rows = self.face_id == face_id
            openness[rows] = normalize_openness(openness[rows])
        return replace(self, openness=openness)


def compute_positions(points: np.ndarray) -> np.ndarray:
    """Return `Tracks.place` for (rows, point_count, 2) `points`; NaN if `point_count` is 0."""
    if not points.shape[1]:
        return np.full((len(points), 3), np.nan)
    low, high = points.min(1), points.max(1)
    return np.column_stack([(low + high) / 2, (high - low).max(1)])


def number_tracklets(time: np.ndarray, frame: np.ndarray, face_id: np.ndarray) -> np.ndarray:
    """Return a tracklet id for each row. The rows must be sorted by `time`."""
    order = np.argsort(face_id, kind="stable")
    is_new_face = np.diff(face_id[order]) != 0
    is_frame_gap = np.diff(np.unique(frame, return_inverse=True)[1][order]) > 1
    is_time_gap = np.diff(time[order]) > MAX_GAP_SECONDS
    tracklet_ids = np.empty(len(time), int)
    tracklet_ids[order] = np.cumsum(np.r_[0, is_new_face | is_frame_gap | is_time_gap])
    return np.where(face_id == NO_FACE, NO_FACE, tracklet_ids)


def _parse_array(name: str, values: ArrayLike | None, shape: tuple[int | None, ...]) -> np.ndarray:
    """Convert the argument `name` to floats of `shape`, in which None matches any length."""
    if values is None:
        return np.full([length or 0 for length in shape], np.nan)
    try:
        array = np.array(values, float)
    except (TypeError, ValueError) as error:
        raise MienError(f"{name} is not an array of numbers") from error
    lengths = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or any(length not in (None, actual) for length, actual in lengths):
        expected = ", ".join("rows" if length is None else str(length) for length in shape)
        raise MienError(f"{name} has the shape {array.shape}, but must have ({expected})")
    return np.where(np.isfinite(array), array, np.nan)


def pack_faces(rows: Sequence[Row], parts: Parts) -> Tracks:
    """Convert one or more `rows` to `Tracks`, all with the face id 0."""
    frames, times, tracklet_ids, faces = zip(*rows, strict=True)
    points = np.array([face.points for face in faces])
    rotations = np.array([face.rotation for face in faces])
    measures = [face.get_curve_values() for face in faces]
    curves = {
        name: np.array([values.get(name, np.nan) for values in measures], np.float32)
        for name in list_curve_names("face")
    }
    return Tracks(
        frame=np.array(frames, np.int32),
        time=np.array(times),
        face_id=np.zeros(len(faces), np.int32),
        stretch=np.array(tracklet_ids, np.int32),
        confidence=np.array([face.confidence for face in faces], np.float32),
        pose=convert_rotation_to_pose(rotations).astype(np.float32),
        openness=np.array([face.openness for face in faces], np.float32),
        place=compute_positions(points).astype(np.float32),
        point_rows=PointRows.from_array(points),
        view=np.array([face.view or "" for face in faces], np.bytes_),
        parts=parts,
        curves=curves,
    )


def concatenate_tracks(blocks: Sequence[Tracks], points: PointFile) -> Tracks:
    """Concatenate `blocks`. `points` holds the points of all their rows, in the same order."""
    columns: dict = {}
    for name in ARRAY_NAMES:
        columns[name] = np.concatenate([getattr(block, name) for block in blocks])
    names = dict.fromkeys(name for block in blocks for name in block.curves)
    views = [block.view for block in blocks if block.view is not None]
    return replace(
        blocks[-1],
        point_rows=PointRows(points, np.arange(points.row_count, dtype=np.int32)),
        view=np.concatenate(views) if views else None,
        curves={name: np.concatenate([block.curve(name) for block in blocks]) for name in names},
        **columns,
    )
