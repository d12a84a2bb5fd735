"""Select and number a recording's people by their positions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from mien.core.settings import Box, check_box
from mien.core.tracks import NO_FACE, Person, Tracks

SIZE_HYSTERESIS = 1.2  # the selected face is replaced only by one this many times as large
MAX_DETECTION_DELAY_SECONDS = 3.0  # for a small face


@dataclass(frozen=True)
class Choice:
    """A selection of faces. It is false if it selects all of them.

    Parameters
    ----------
    largest : bool
        Keep only the largest face.
    region : (x, y, width, height), optional
        Keep only the faces centered in this rectangle, in pixels.
    """

    largest: bool = False
    region: Box | None = None

    def __post_init__(self) -> None:
        check_box("region", self.region)

    def __bool__(self) -> bool:
        return self.largest or self.region is not None

    def of_tracks(self, tracks: Tracks) -> Tracks:
        """Return the selected rows of a whole video's `tracks`.

        A tracklet is kept whole if at least half of its rows are in `region`. The largest person
        is the one whose face area, summed over all frames, is greatest.
        """
        if self.region is not None:
            _, inverse, lengths = np.unique(tracks.stretch, return_inverse=True, return_counts=True)
            inside_counts = np.bincount(inverse, self._is_in_region(tracks.place))
            tracks = tracks.keeping((inside_counts >= lengths / 2)[inverse])
        if self.largest and tracks.face_ids:
            areas = np.nan_to_num(tracks.place[:, 2] ** 2)
            totals = {key: areas[tracks.face_id == key].sum() for key in tracks.face_ids}
            tracks = tracks.keeping(tracks.face_id == max(totals, key=totals.__getitem__))
        return tracks

    def of_frame(self, places: np.ndarray, followed: np.ndarray) -> list[int]:
        """Return the indices of the selected faces in one frame of a stream.

        `places` has shape (faces, 3), as `Tracks.place`. `followed` is a boolean mask of the faces
        selected in the previous frame, which stay selected when they leave `region`.
        """
        indices = np.flatnonzero(followed | self._is_in_region(places)).tolist()
        if self.largest and indices:
            sizes = np.where(followed, SIZE_HYSTERESIS, 1) * places[:, 2]
            return [max(indices, key=sizes.__getitem__)]
        return indices

    def _is_in_region(self, positions: np.ndarray) -> np.ndarray:
        region = self.region or (-1e9, -1e9, math.inf, math.inf)
        offsets = positions[:, :2] - region[:2]
        return ((offsets >= 0) & (offsets <= region[2:])).all(1)


def attach_people(tracks: Tracks, names: Mapping[int, str | None]) -> Tracks:
    """Fill `tracks.people` with each face's median position, and its entry in `names`."""
    people = {}
    for face_id, (x, y, _) in compute_median_positions(tracks).items():
        position = (None, None) if np.isnan(x) else (float(round(x)), float(round(y)))
        people[face_id] = Person(names.get(face_id), *position)
    return replace(tracks, people=people)


def compute_median_positions(tracks: Tracks) -> dict[int, np.ndarray]:
    """Return each face's median x, y and size; NaN for a face without points."""
    medians = {}
    for face_id in tracks.face_ids:
        positions = tracks.place[(tracks.face_id == face_id) & ~np.isnan(tracks.place[:, 0])]
        medians[face_id] = np.median(positions, axis=0) if len(positions) else np.full(3, np.nan)
    return medians


def renumber_faces(tracks: Tracks, person_count: int | None = None) -> Tracks:
    """Number the faces present at the start from left to right, and the others by first appearance.

    If there are exactly `person_count` faces, all are numbered from left to right.
    """
    medians = compute_median_positions(tracks)
    if not medians or np.isnan(np.array(list(medians.values()))).any():
        return tracks
    start_times = {key: float(tracks.time[np.argmax(tracks.face_id == key)]) for key in medians}
    deadline = min(start_times.values()) + MAX_DETECTION_DELAY_SECONDS

    def get_sort_key(face_id: int) -> tuple[bool, float]:
        is_late = start_times[face_id] > deadline and len(medians) != person_count
        return is_late, start_times[face_id] if is_late else medians[face_id][0]

    new_ids = np.full_like(tracks.face_id, NO_FACE)
    for new_id, old_id in enumerate(sorted(medians, key=get_sort_key)):
        new_ids[tracks.face_id == old_id] = new_id
    return replace(tracks, face_id=new_ids)
