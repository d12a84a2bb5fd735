"""The rules of Kanaujia, Huang and Metaxas (section 6): two eye states, and nose tip reversals.

The paper has no rule for the other event types, so the default detectors provide them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mien.core.events import Detector, Event
from mien.core.tracks import MIN_CONFIDENCE, Tracks
from mien.events.curves import convert_evidence_to_score, find_runs, smooth_curve
from mien.events.eyes import EyeDetector, combine_openness

SMOOTHING_SECONDS = 0.03
MIN_STROKES = {"nod": 2, "shake": 3}
DIRECTIONS = {"nod": ("up", "down"), "shake": ("left", "right")}  # for a decrease and an increase


class _Stroke(NamedTuple):
    start: int
    stop: int
    displacement: float


@dataclass(frozen=True)
class EyeStateDetector(Detector):
    """Detects each interval in which the openness is below `shut_openness`."""

    shut_openness: float = 0.5
    longest_blink_seconds: float = EyeDetector.longest_blink_seconds

    kinds = "blink", "eyes_closed"
    is_exclusive = True

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield each closure, with its depth as the score."""
        openness, time = combine_openness(stretch), stretch.time
        edges = np.r_[time[0], (time[1:] + time[:-1]) / 2, time[-1]].tolist()
        for start, stop in find_runs(openness < self.shut_openness):
            duration = edges[stop] - edges[start]
            depth = 1 - float(openness[start:stop].min())
            event_type = "blink" if duration <= self.longest_blink_seconds else "eyes_closed"
            yield Event(edges[start], duration, event_type, 0, depth, depth=depth)


@dataclass(frozen=True)
class NoseDetector(Detector):
    """Detects nods and shakes as fast reversals of the nose tip in the image.

    Distances are in face sizes, so the events have no amplitude in degrees. The field names are
    stored in `summary.json`.
    """

    least_sizes_per_second: float = 0.02
    least_travel_sizes: float = 0.004  # shorter strokes are ignored
    enough_travel_sizes: float = 0.012  # the stroke length that scores 0.5
    longest_pause_seconds: float = 0.25  # between a stroke and the return stroke

    kinds = "nod", "shake"
    is_exclusive = True

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield the gestures of each interval in which the face is not occluded."""
        if not stretch.parts.nose_tip or not stretch.point_count:
            return
        is_occluded = stretch.confidence < MIN_CONFIDENCE
        for start, stop in find_runs(~is_occluded):
            if stop - start < 4:
                continue
            time = stretch.time[start:stop]
            tip = stretch.points[start:stop, stretch.parts.nose_tip].mean(1).astype(float)
            sigma = SMOOTHING_SECONDS * len(time) / max(float(np.ptp(time)), 1e-3)
            size = np.median(stretch.place[start:stop, 2])
            x, y = (smooth_curve(coordinate, sigma) / size for coordinate in tip.T)
            yield from self._detect_gestures("nod", time, along=y, across=x)
            yield from self._detect_gestures("shake", time, along=-x, across=y)

    def _detect_gestures(
        self, event_type: str, time: np.ndarray, along: np.ndarray, across: np.ndarray
    ) -> Iterator[Event]:
        for strokes in self._group_strokes(time, along):
            rows = slice(strokes[0].start, strokes[-1].stop + 1)
            length, cross_length = (np.abs(np.diff(axis[rows])).sum() for axis in (along, across))
            if len(strokes) < MIN_STROKES[event_type] or length <= cross_length:
                continue
            duration, cycles = float(np.ptp(time[rows])), len(strokes) / 2
            second_longest = sorted(abs(stroke.displacement) for stroke in strokes)[-2]
            yield Event(
                onset=float(time[rows.start]),
                duration=duration,
                trial_type=event_type,
                face_id=0,
                score=convert_evidence_to_score(second_longest / self.enough_travel_sizes),
                cycles=cycles,
                frequency=cycles / duration,
                direction=DIRECTIONS[event_type][int(strokes[0].displacement > 0)],
            )

    def _group_strokes(self, time: np.ndarray, position: np.ndarray) -> Iterator[list[_Stroke]]:
        """Yield each run of alternating strokes with pauses up to `longest_pause_seconds`."""
        velocity = np.diff(position) / np.diff(time).clip(1e-3)
        min_speed = self.least_sizes_per_second
        runs = find_runs(velocity > min_speed) + find_runs(velocity < -min_speed)
        group: list[_Stroke] = []
        for start, stop in sorted(runs):
            stroke = _Stroke(start, stop, float(position[stop] - position[start]))
            if abs(stroke.displacement) < self.least_travel_sizes:
                continue
            if group:
                is_parallel = stroke.displacement * group[-1].displacement > 0
                if is_parallel or time[start] - time[group[-1].stop] > self.longest_pause_seconds:
                    yield group
                    group = []
            group.append(stroke)
        if group:
            yield group
