"""Join overlapping segments that were tracked independently, so that tracklets continue.

A seam follows the last frame of the earlier segment. Up to it, the earlier segment decides which
faces there are, and the later one only settles its filters. Events are detected after the join, so
a seam can neither split nor double one.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

import numpy as np

from mien.core.points import PointRows
from mien.core.tracks import NO_FACE, Tracks
from mien.face.backend import LandmarkBackend
from mien.face.detection import DUPLICATE_DISTANCE, limit_opencv_threads
from mien.identity.clustering import Tracklet
from mien.media.frame import Frame
from mien.tracking.rows import TracksBuilder
from mien.tracking.tracker import OfflineTracker, Segment

OVERLAP_SECONDS = 1.0
TIME_TOLERANCE_SECONDS = 2e-5  # two readers of one file differ only by rounding


class SegmentJoiner:
    """Accumulates segments in order. Each must contain the last frame of those before it."""

    def __init__(self, first: Segment) -> None:
        tracks = first.tracks
        self._builder = TracksBuilder(tracks.point_count, tracks.parts, tracks.view is not None)
        self._tracklets, self._warnings = list(first.tracklets), first.warnings
        self._tail = tracks  # the rows that the next segment may change
        self._camera_roll = 0.0
        self._flush_rows(tracks)

    @property
    def end_time(self) -> float:
        """The time of the last frame so far."""
        return float(self._tail.time[-1])

    def add_segment(self, segment: Segment) -> None:
        """Append the frames of `segment` after the seam, and continue the tracklets at the seam."""
        tail, tracks = self._tail, segment.tracks
        seam_rows = _find_rows(tracks, self.end_time)
        frame_offset = tail.frame[-1] - tracks.frame[seam_rows.start]
        tracks = replace(tracks, frame=tracks.frame + frame_offset)
        rolls = tracks.curve("camera_roll")
        if len(valid := np.flatnonzero(np.isfinite(rolls[seam_rows.start :]))):
            rolls = rolls + np.float32(self._camera_roll - rolls[seam_rows.start + valid[0]])
            tracks = tracks.with_curves({"camera_roll": rolls})

        links = self._match_tracklets(tracks)
        later_rows = tracks[seam_rows.stop :]
        # The extra, last element maps the index `NO_FACE` to itself.
        joined_ids = np.full(len(segment.tracklets) + 1, NO_FACE, np.int32)
        for later_id, earlier_id in links.items():
            _cross_fade(tail, earlier_id, tracks[np.flatnonzero(tracks.stretch == later_id)])
            _append_tracklet(self._tracklets[earlier_id], segment.tracklets[later_id])
            joined_ids[later_id] = earlier_id
        later_ids, first_rows = np.unique(later_rows.stretch, return_index=True)
        for later_id, row in zip(later_ids.tolist(), first_rows.tolist(), strict=True):
            if later_id != NO_FACE and later_id not in links:
                joined_ids[later_id] = len(self._tracklets)
                start = float(later_rows.time[row])
                self._tracklets.append(_trim_tracklet(segment.tracklets[later_id], start))
        self._warnings = self._warnings or segment.warnings
        later_rows = replace(later_rows, stretch=joined_ids[later_rows.stretch])
        builder = TracksBuilder(tail.point_count, tail.parts, tail.view is not None)
        builder.add_block(tail)
        builder.add_block(later_rows)
        self._flush_rows(builder.build_tracks())

    def find_unmatched_rows(self, segment: Segment) -> Tracks:
        """Return the last rows of the tracklets that reach the seam, but are not in `segment`."""
        tail = self._tail
        open_ids = {*tail.stretch[_find_rows(tail, self.end_time)].tolist()} - {NO_FACE}
        unmatched_ids = open_ids - {*self._match_tracklets(segment.tracks).values()}
        return tail[np.flatnonzero(np.isin(tail.stretch, list(unmatched_ids)))]

    def build_segment(self) -> Segment:
        """Return the joined segment. No more can be added."""
        self._builder.add_block(self._tail)
        return Segment(self._builder.build_tracks(), self._tracklets, self._warnings)

    def _match_tracklets(self, tracks: Tracks) -> dict[int, int]:
        """Map tracklet ids in `tracks` to the earlier tracklets on the same faces at the seam."""
        earlier, later = (item[_find_rows(item, self.end_time)] for item in (self._tail, tracks))
        pairs = product(
            zip(earlier.stretch.tolist(), earlier.place, strict=True),
            zip(later.stretch.tolist(), later.place, strict=True),
        )
        candidates = [
            (distance, later_id, earlier_id)
            for (earlier_id, earlier_place), (later_id, later_place) in pairs
            if (distance := _compute_distance(earlier_place, later_place)) < DUPLICATE_DISTANCE
        ]
        links: dict[int, int] = {}
        for _, later_id, earlier_id in sorted(candidates):
            if later_id not in links and earlier_id not in links.values():
                links[later_id] = earlier_id
        return links

    def _flush_rows(self, tracks: Tracks) -> None:
        """Store `tracks`, except for the last `OVERLAP_SECONDS`, which become the tail."""
        rolls = tracks.curve("camera_roll")
        if len(valid_rolls := rolls[np.isfinite(rolls)]):
            self._camera_roll = float(valid_rolls[-1])
        start = int(np.searchsorted(tracks.time, tracks.time[-1] - OVERLAP_SECONDS))
        self._builder.add_block(tracks[:start])
        tail = tracks[np.arange(start, len(tracks))]
        self._tail = replace(tail, point_rows=PointRows.from_array(tail.points))


def track_bridge(
    frames: Iterable[Frame], backend: LandmarkBackend, unmatched_rows: Tracks, later: Tracks
) -> Segment:
    """Track across a seam the faces of `unmatched_rows`, which the detector did not find again.

    `frames` are those of the segment `later`. Tracking stops once `later` has had all of the faces
    for `OVERLAP_SECONDS`, so the result fits between the two segments.
    """
    tracker, mismatch_time = OfflineTracker(backend), unmatched_rows.time[-1]
    with limit_opencv_threads():
        for frame in frames:
            tracker.add_frame(
                frame, [*unmatched_rows.points[_find_rows(unmatched_rows, frame.time)]]
            )
            later_places = later.place[_find_rows(later, frame.time)]
            if not all(
                any(_compute_distance(place, other) < DUPLICATE_DISTANCE for other in later_places)
                for place in tracker.positions
            ):
                mismatch_time = max(mismatch_time, frame.time)
            elif frame.time > mismatch_time + OVERLAP_SECONDS:
                break
    return tracker.build_segment()


def _find_rows(tracks: Tracks, time: float) -> slice:
    """Return the rows of the frame at `time`."""
    limits = time - TIME_TOLERANCE_SECONDS, time + TIME_TOLERANCE_SECONDS
    return slice(*np.searchsorted(tracks.time, limits).tolist())


def _compute_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return how far two rows of `Tracks.place` differ, in face sizes. NaN without a face."""
    return float(np.linalg.norm(first - second) / max(first[2], second[2]))


def _cross_fade(tail: Tracks, tracklet_id: int, later: Tracks) -> None:
    """Move a tracklet's pose and points in `tail` gradually to those of `later`, in place.

    Two trackers differ by up to about a degree. As a step, that could start a gesture.
    """
    rows = np.flatnonzero(tail.stretch == tracklet_id)
    _, indices, later_rows = np.intersect1d(tail.frame[rows], later.frame, return_indices=True)
    rows, later = rows[indices], later[later_rows]
    weights = (np.arange(1, len(rows) + 1) / len(rows))[:, None]
    tail.pose[rows] += weights * ((later.pose - tail.pose[rows] + 180) % 360 - 180)
    tail.pose[np.abs(tail.pose) > 180] -= np.copysign(360, tail.pose[np.abs(tail.pose) > 180])
    tail.place[rows] += weights * (later.place - tail.place[rows])
    points = tail.point_rows.store.read_rows(0, len(tail))  # a view, since the tail is in memory
    points[rows] += weights[..., None] * (later.points - points[rows])


def _append_tracklet(tracklet: Tracklet, continuation: Tracklet) -> None:
    tracklet.features += continuation.features
    tracklet.extent.end = max(continuation.extent.end, tracklet.confident_time)
    tracklet.extent.last_window = continuation.extent.last_window
    tracklet.confident_time = max(continuation.confident_time, tracklet.confident_time)


def _trim_tracklet(tracklet: Tracklet, start: float) -> Tracklet:
    """Return `tracklet` without the time before `start`."""
    extent = tracklet.extent
    backward_seconds = max(extent.start + extent.backward_seconds - start, 0)
    end = max(extent.end, start)
    extent = replace(extent, start=start, end=end, backward_seconds=backward_seconds)
    return replace(tracklet, extent=extent)
