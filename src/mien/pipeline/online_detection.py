"""Run the detectors on a sliding window of one tracklet, and report each event once."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mien.core.events import Event
from mien.core.points import PointRows
from mien.core.tracks import ARRAY_NAMES, Tracks
from mien.events.detection import DetectorAssignment
from mien.events.looks import TARGET_TIMEOUT_SECONDS, find_target

RETAINED_ROW_COUNT = 1 << 14  # nine minutes at 30 fps, which limits an event's duration
RECENT_SECONDS = 2.0  # an event that first appears later is an artefact of the sliding window
MIN_DUPLICATE_OVERLAP = 0.3  # as a fraction of the shorter event's duration
MAX_LOST_BUFFERS = 4  # other faces' ended tracklets that are kept, as targets of a look in progress


class TrackBuffer:
    """A growable buffer that retains at least the last `RETAINED_ROW_COUNT` rows of a tracklet."""

    def __init__(self, template_row: Tracks) -> None:
        self._template_row, self._row_count = template_row, 0
        columns = _extract_columns(template_row)
        self._columns = {name: np.repeat(column, 256, 0) for name, column in columns.items()}

    def __len__(self) -> int:
        return self._row_count

    @property
    def end_time(self) -> float:
        """The time of the newest row, in seconds."""
        return float(self._columns["time"][self._row_count - 1])

    def append_row(self, row: Tracks) -> None:
        """Append `row`, which has length 1."""
        if self._row_count == len(self._columns["time"]):
            self._row_count = min(self._row_count, RETAINED_ROW_COUNT)
            for name, column in self._columns.items():
                self._columns[name] = np.concatenate([column[-RETAINED_ROW_COUNT:]] * 2)
        for name, column in _extract_columns(row).items():
            self._columns[name][self._row_count] = column[0]
        self._row_count += 1

    def get_window(self, seconds: float) -> Tracks:
        """Return the rows within `seconds` of the newest row."""
        time = self._columns["time"][: self._row_count]
        rows = slice(int(np.searchsorted(time, time[-1] - seconds)), self._row_count)
        columns: dict[str, Any] = {name: column[rows] for name, column in self._columns.items()}
        return replace(
            self._template_row,
            view=None,
            point_rows=PointRows.from_array(columns["points"]),
            curves={name: columns[name] for name in self._template_row.curves},
            **{name: columns[name] for name in ARRAY_NAMES},
        )


def _extract_columns(row: Tracks) -> dict[str, np.ndarray]:
    points = row.point_rows.store.read_rows(0, 1).astype(np.float32)
    return {name: getattr(row, name) for name in ARRAY_NAMES} | {**row.curves, "points": points}


class EventUpdates(NamedTuple):
    """The events whose state changed in one frame."""

    begun: list[Event]  # first detected in this frame, with their duration so far
    finished: list[Event]


class OnlineDetector:
    """Runs all detectors on one tracklet. The caller appends every row to `buffer`."""

    def __init__(
        self, assignments: list[DetectorAssignment], min_score: float | None, template_row: Tracks
    ) -> None:
        self.buffer = TrackBuffer(template_row)
        self._runners = [_DetectorRunner(item, min_score, self.buffer) for item in assignments]
        self._other_buffers: dict[int, TrackBuffer] = {}  # by tracklet id

    def update_events(
        self, visible_buffers: Mapping[int, TrackBuffer] | None = None
    ) -> EventUpdates:
        """Run the due detectors. `visible_buffers` are those of the other faces, by tracklet id."""
        visible_buffers = visible_buffers or {}
        lost = [item for item in self._other_buffers.items() if item[0] not in visible_buffers]
        self._other_buffers = {**dict(lost[-MAX_LOST_BUFFERS:]), **visible_buffers}
        other_buffers = list(self._other_buffers.values())
        updates, recent_tracks = EventUpdates([], []), self.buffer.get_window(RECENT_SECONDS)
        for runner in self._runners:
            runner.run_if_due(recent_tracks, other_buffers, updates)
        return updates

    def list_active_types(self) -> list[str]:
        """Return the types of the events that are in progress."""
        return [event.trial_type for runner in self._runners for event in runner.active_events]

    def flush_events(self) -> list[Event]:
        """Return the events that are still in progress at the end of the tracklet."""
        buffers = list(self._other_buffers.values())
        return [event for item in self._runners for event in item.find_unreported_events(buffers)]

    def find_target_tracklet(self, event: Event) -> int | None:
        """Return the id of the tracklet that `event`, a recent look at a person, is at."""
        seconds = event.duration + RECENT_SECONDS + TARGET_TIMEOUT_SECONDS
        faces = {key: buffer.get_window(seconds) for key, buffer in self._other_buffers.items()}
        return find_target(event, self.buffer.get_window(seconds), faces)


class _DetectorRunner:
    """Schedules one detector on one tracklet, and removes duplicates between its windows."""

    def __init__(
        self, assignment: DetectorAssignment, min_score: float | None, buffer: TrackBuffer
    ) -> None:
        self._assignment, self._detector = assignment, assignment.detector
        self._min_score, self._buffer = min_score, buffer
        self._finished_events: deque[Event] = deque(maxlen=64)
        self._begun_events: deque[Event] = deque(maxlen=8)
        self.active_events: list[Event] = []  # in progress at the last run
        self._next_run_time = -math.inf

    def run_if_due(
        self, recent_tracks: Tracks, other_buffers: Sequence[TrackBuffer], updates: EventUpdates
    ) -> None:
        detector, now = self._detector, float(recent_tracks.time[-1])
        if now < self._next_run_time:
            return
        self._next_run_time = now + detector.interval_seconds
        if not self.active_events and not detector.is_stirring(recent_tracks):
            return
        self.active_events = []
        for event in self.find_unreported_events(other_buffers):
            if not _is_duplicate(event, self._begun_events, is_exclusive=False):
                self._begun_events.append(event)
                updates.begun.append(event)
            if detector.is_over(event, recent_tracks):
                self._finished_events.append(event)
                updates.finished.append(event)
                continue
            self.active_events.append(event)
            if event.end + detector.settle_seconds > now:
                self._next_run_time = min(self._next_run_time, event.end + detector.settle_seconds)

    def find_unreported_events(self, other_buffers: Sequence[TrackBuffer]) -> list[Event]:
        """Return the recent events that have not been reported as finished."""
        window_seconds = self._detector.history_seconds
        while True:
            tracks = self._buffer.get_window(window_seconds).with_own_openness()
            concurrent = (item for item in other_buffers if item.end_time >= tracks.time[0])
            other_tracks = (buffer.get_window(window_seconds) for buffer in concurrent)
            detected = self._assignment.detect_events(tracks, other_tracks, self._min_score)
            events = [event for event in detected if event.end >= tracks.time[-1] - RECENT_SECONDS]
            may_be_truncated = any(event.duration > window_seconds / 2 for event in events)
            if not may_be_truncated or len(tracks) == len(self._buffer):
                break
            window_seconds *= 2
        reported, is_exclusive = self._finished_events, self._detector.is_exclusive
        return [event for event in events if not _is_duplicate(event, reported, is_exclusive)]


def _is_duplicate(event: Event, reported_events: Iterable[Event], is_exclusive: bool) -> bool:
    for reported in reported_events:
        if event.overlap(reported) < MIN_DUPLICATE_OVERLAP * min(event.duration, reported.duration):
            continue
        # A much longer event of another type is new: an eye closure may begin as a blink.
        is_relabeled = is_exclusive and event.duration < 2 * reported.duration
        if event.trial_type == reported.trial_type or is_relabeled:
            return True
    return False
