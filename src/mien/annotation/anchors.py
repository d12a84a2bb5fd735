"""Convert between face ids, which belong to one analysis, and anchors, which hold under any."""

from collections import Counter
from math import inf

import numpy as np

from mien.annotation.log import Anchor
from mien.annotation.operations import reassign_rows
from mien.annotation.state import Reassignment
from mien.core.tracks import NO_FACE, Tracks

ANCHORS_PER_FACE = 15
MAX_DISTANCE = 0.6  # between two tracks of one face, in face sizes
# Each radius is tried in turn, as a face may be untracked. A position identifies a person only
# briefly: after a shot boundary, someone else can be there.
POSITION_SEARCH_SECONDS = 0.001, 0.5
ID_SEARCH_SECONDS = *POSITION_SEARCH_SECONDS, 5.0, 30.0


class FaceLocator:
    """The face id of each row of the unedited `tracks`, after `reassignments`. It is immutable."""

    def __init__(self, tracks: Tracks) -> None:
        self.tracks, self.face_ids = tracks, tracks.face_id
        self.reassignments: tuple[Reassignment, ...] = ()
        self._rows: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def reassign(self, reassignment: Reassignment) -> FaceLocator:
        """Return the locator after one more `reassignment`."""
        locator = FaceLocator(self.tracks)
        locator.face_ids = reassign_rows(self.tracks, self.face_ids, reassignment)
        locator.reassignments = (*self.reassignments, reassignment)
        return locator

    def get_times(self, face_id: int) -> np.ndarray:
        """Return the times at which `face_id` is tracked."""
        return self._get_rows(face_id)[1]

    def make_anchor(self, face_id: int, time: float) -> Anchor:
        """Return the anchor of `face_id` in its frame nearest to `time`."""
        rows, times = self._get_rows(face_id)
        if not len(rows):  # release 0.1 could store an event of a face that has no row
            return Anchor(time, face_id, None)
        index = min(int(times.searchsorted(time)), len(rows) - 1)
        if index and time - times[index - 1] < times[index] - time:
            index -= 1
        return self._describe_row(rows[index])

    def sample_anchors(self, face_id: int, start: float = -inf, end: float = inf) -> list[Anchor]:
        """Return anchors that span the frames of `face_id` from `start` to `end` (s)."""
        rows, times = self._get_rows(face_id)
        if not len(rows := rows[(times >= start) & (times <= end)]):
            return [self.make_anchor(face_id, max(start, 0))]
        indices = np.unique(np.linspace(0, len(rows) - 1, ANCHORS_PER_FACE).astype(int))
        return [self._describe_row(row) for row in rows[indices]]

    def find_face(self, anchor: Anchor, has_same_tracks: bool) -> int | None:
        """Return the face id at `anchor`: `NO_FACE` if it is discarded, None if it is untracked."""
        tracks = self.tracks
        box = None if has_same_tracks or not tracks.point_count else anchor.box
        for seconds in POSITION_SEARCH_SECONDS if box else ID_SEARCH_SECONDS:
            first = tracks.time.searchsorted(anchor.time - seconds)
            rows = slice(first, tracks.time.searchsorted(anchor.time + seconds, "right"))
            if box:
                distances = np.hypot(*(tracks.place[rows, :2] - box[:2]).T) / max(box[2], 1)
            else:
                distances = np.where(tracks.face_id[rows] == anchor.face_id, 0, inf)
            if len(candidates := np.flatnonzero(distances <= MAX_DISTANCE)):
                delays = np.abs(tracks.time[first + candidates] - anchor.time)
                best = candidates[np.argmin(distances[candidates] + delays / seconds / 10)]
                return int(self.face_ids[first + best])
        return None

    def count_faces(self, anchors: list[Anchor], has_same_tracks: bool) -> Counter[int]:
        """Return the number of `anchors` at each face that is tracked and not discarded."""
        face_ids = (self.find_face(anchor, has_same_tracks) for anchor in anchors)
        return Counter(key for key in face_ids if key is not None and key != NO_FACE)

    def _get_rows(self, face_id: int) -> tuple[np.ndarray, np.ndarray]:
        if face_id not in self._rows:
            rows = np.flatnonzero(self.face_ids == face_id)
            self._rows[face_id] = rows, self.tracks.time[rows]
        return self._rows[face_id]

    def _describe_row(self, row: int) -> Anchor:
        x, y, size = (round(value, 1) for value in self.tracks.place[row].tolist())
        box = None if np.isnan(size) else (x, y, size)
        return Anchor(round(float(self.tracks.time[row]), 4), int(self.tracks.face_id[row]), box)
