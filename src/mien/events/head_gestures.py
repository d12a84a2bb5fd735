"""Detect nods, shakes, up-nods and turns in two learned stages, and tilts with a rule."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mien.core.events import Detector, Event
from mien.core.tracks import Tracks
from mien.events.curves import (
    convert_evidence_to_score,
    find_runs,
    smooth_curve,
)
from mien.events.gesture_candidates import (
    GESTURES,
    ScoredCandidate,
    build_gesture_events,
    load_bundled_scorer,
    select_network_candidates,
)
from mien.events.gesture_refinement import load_bundled_coefficients, refine_candidates
from mien.events.head_motion import (
    DIRECTIONS,
    ROLL,
    Motion,
    extract_motions,
    measure_gesture,
    resample_columns,
)
from mien.events.movement_network import SAMPLE_RATE

MAX_GESTURE_DELAY_SECONDS, CONTINUATION_FRACTION = 1.5, 0.2  # see `HeadDetector.is_over`
ACTIVITY_DEGREES = 0.7  # live, detection is skipped while the head moves less than this

BASELINE_RADIUS_SECONDS = 30.0  # the baseline pose is the median within this radius
LEAN_EDGE_FRACTION, LEAN_PEAK_FRACTION = 0.4, 0.65  # of `tilt_degrees`
MAX_LEAN_GAP_SECONDS = 0.45  # leans closer together than this form one oscillating tilt
MAX_TILT_DELAY_SECONDS = 1.7


@dataclass(frozen=True)
class HeadDetector(Detector):
    """Detects head gestures. A score is the probability that a human coder would mark the event.

    One movement gives one event, and no event spans an occlusion.

    Parameters
    ----------
    nod_degrees, shake_degrees, up_nod_degrees, turn_degrees : float
        Minimum peak-to-peak amplitude of each gesture. The score already depends on amplitude,
        speed and background movement, so raise these only where a study defines a limit.
    """

    nod_degrees: float = 0.5
    shake_degrees: float = 0.5
    up_nod_degrees: float = 1.0
    turn_degrees: float = 4.5

    kinds = GESTURES
    history_seconds = 7.0
    interval_seconds = 0.12
    settle_seconds = 0.25
    is_exclusive = True

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield one event for each movement."""
        for motion in extract_motions(stretch):
            events = build_gesture_events(motion, self._select_candidates(motion))
            yield from filter(self.is_large_enough, events)

    def _select_candidates(self, motion: Motion) -> list[ScoredCandidate]:
        return refine_candidates(motion, load_bundled_coefficients())

    def is_large_enough(self, event: Event) -> bool:
        """Return whether the amplitude of `event` reaches its type's minimum, or is NaN."""
        return not event.amplitude < getattr(self, f"{event.trial_type}_degrees")

    def min_score(self, kind: str) -> float:
        """Return the threshold at which `kind` agrees best with human coders."""
        return load_bundled_scorer().get_min_score(kind)

    def is_stirring(self, recent: Tracks) -> bool:
        """Return whether the head moved in the last second of `recent`."""
        pose = recent.pose[np.searchsorted(recent.time, recent.time[-1] - 1) :]
        return not np.ptp(pose, axis=0).max() < ACTIVITY_DEGREES

    def is_over(self, event: Event, recent: Tracks) -> bool:
        """Return whether `event` is final. An up-nod or a turn may start a nod or a shake."""
        elapsed = recent.time[-1] - event.end
        if elapsed < self.settle_seconds:
            return False
        if event.trial_type in ("nod", "shake") or elapsed > MAX_GESTURE_DELAY_SECONDS:
            return True
        if elapsed < event.duration / 2:  # a slow oscillation is nearly stationary at an extremum
            return False
        pose = recent.pose[np.searchsorted(recent.time, event.end) :]
        return not np.ptp(pose, axis=0).max() > CONTINUATION_FRACTION * event.amplitude


class NetworkHeadDetector(HeadDetector):
    """Yields the gestures before refinement. Saved classifiers depend on them as features."""

    def _select_candidates(self, motion: Motion) -> list[ScoredCandidate]:
        return select_network_candidates(motion)


class _Lean(NamedTuple):
    start: int
    stop: int
    degrees: float  # the peak roll that yaw does not explain, plus the countermovement


@dataclass(frozen=True)
class TiltDetector(Detector):
    """Detects tilts: the roll leaves the person's baseline and returns.

    Parameters
    ----------
    tilt_degrees : float
        The roll from the baseline that scores 0.5.
    roll_per_yaw : float
        Degrees of roll per degree of yaw that accompany a turn, and are subtracted.
    """

    tilt_degrees: float = 7.5
    roll_per_yaw: float = 0.45

    kinds = ("tilt",)
    history_seconds = BASELINE_RADIUS_SECONDS
    interval_seconds = 0.19
    settle_seconds = 0.29

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield one event for each excursion from the baseline roll."""
        for motion in extract_motions(stretch):
            roll, yaw = _compute_baseline_deviation(motion)
            groups: list[list[_Lean]] = []
            for lean in self._find_leans(roll, yaw):
                if groups and lean.start - groups[-1][-1].stop < MAX_LEAN_GAP_SECONDS * SAMPLE_RATE:
                    groups[-1].append(lean)
                else:
                    groups.append([lean])
            for leans in groups:
                yield self._build_event(motion, roll, leans)

    def is_stirring(self, recent: Tracks) -> bool:
        """Return whether the head may have rolled in `recent`. In profile, roll reads as pitch."""
        pitch, yaw, roll = recent.pose.T
        roll_range = np.ptp(roll) + np.abs(np.sin(np.radians(yaw))).max() * np.ptp(pitch)
        return not roll_range < LEAN_EDGE_FRACTION * self.tilt_degrees

    def is_over(self, event: Event, recent: Tracks) -> bool:
        """Return whether `event` is final. While the head rolls, another lean may extend it."""
        elapsed = recent.time[-1] - event.end
        if not self.settle_seconds <= elapsed < MAX_TILT_DELAY_SECONDS:
            return bool(elapsed >= self.settle_seconds)
        return not self.is_stirring(recent[np.searchsorted(recent.time, event.end) :])

    def _find_leans(self, roll: np.ndarray, yaw: np.ndarray) -> list[_Lean]:
        """Return each excursion of `roll` to one side whose start and end are both observed."""
        leans = []
        for signed_roll in (roll, -roll):
            for start, stop in find_runs(signed_roll > LEAN_EDGE_FRACTION * self.tilt_degrees):
                max_yaw_change = np.abs(yaw[start:stop] - yaw[start]).max()
                turn_degrees = np.minimum(np.abs(yaw[start:stop]), 2 * max_yaw_change)
                degrees = float((signed_roll[start:stop] - self.roll_per_yaw * turn_degrees).max())
                is_complete = start > 0 and stop < len(roll)
                if is_complete and degrees > LEAN_PEAK_FRACTION * self.tilt_degrees:
                    degrees += _measure_countermovement(signed_roll, start, stop)
                    leans.append(_Lean(start, stop, degrees))
        return sorted(leans)

    def _build_event(self, motion: Motion, roll: np.ndarray, leans: list[_Lean]) -> Event:
        distance = np.abs(roll)
        onset = float(motion.time[_find_slope_end(distance, leans[0].start, -1)])
        end = float(motion.time[_find_slope_end(distance, leans[-1].stop, 1)])
        score = convert_evidence_to_score(max(lean.degrees for lean in leans) / self.tilt_degrees)
        sides = [int(roll[lean.start] > 0) for lean in leans]
        cycles = len(leans) / len(set(sides))
        event = measure_gesture(Event(onset, end - onset, "tilt", 0, score), motion)
        direction = DIRECTIONS[ROLL][sides[0]]
        return replace(event, cycles=cycles, frequency=cycles / event.duration, direction=direction)


def _compute_baseline_deviation(motion: Motion) -> tuple[np.ndarray, np.ndarray]:
    """Return the roll and yaw of the interaural axis from its baseline, in degrees.

    `motion.angles` is unsuitable: a cumulative rotation drifts when the head moves in a circle.
    """
    time, radius = motion.time, BASELINE_RADIUS_SECONDS
    axes = resample_columns(motion.rotation.swapaxes(1, 2).reshape(-1, 9), motion.frames.time, time)
    knots = np.arange(time[0], time[-1] + radius / 6, radius / 6)
    windows = np.searchsorted(time, knots[:, None] + (-radius, radius))
    medians = np.array([np.median(axes[start:stop:4, 3:], axis=0) for start, stop in windows])
    baseline = resample_columns(medians, knots, time).reshape(-1, 2, 3)
    baseline /= np.maximum(np.linalg.norm(baseline, axis=2, keepdims=True), 1e-9)
    roll, yaw = np.degrees(np.arcsin(np.einsum("tai,ti->at", baseline, axes[:, :3]).clip(-1, 1)))
    return smooth_curve(roll, 0.05 * SAMPLE_RATE), smooth_curve(-yaw, 0.05 * SAMPLE_RATE)


def _measure_countermovement(roll: np.ndarray, start: int, stop: int) -> float:
    """Return half of the negative `roll` that is reached both before `start` and after `stop`."""
    radius = round(MAX_LEAN_GAP_SECONDS * SAMPLE_RATE)
    before, after = roll[max(start - radius, 0) : start], roll[stop : stop + radius]
    return max(-float(max(before.min(), after.min())) / 2, 0)


def _find_slope_end(distance: np.ndarray, index: int, step: int) -> int:
    """Advance `index` by `step` while `distance` falls faster than 3 degrees per second."""
    min_drop = 3 / SAMPLE_RATE
    while 0 < index < len(distance) - 1 and distance[index] - distance[index + step] > min_drop:
        index += step
    return index
