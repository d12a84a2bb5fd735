"""First stage of head gesture detection: scored peaks of the movement network's probabilities.

Saved classifiers use this stage's events as features, so its output must not change. Corrections
belong in `gesture_refinement`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mien import models
from mien.core.events import Event
from mien.core.numerics import logit, sigmoid
from mien.events.curves import find_peak_intervals, smooth_curve
from mien.events.head_motion import AXES, Motion, measure_gesture
from mien.events.movement_network import CLASSES, SAMPLE_RATE

GESTURES = "nod", "shake", "up_nod", "turn"
FEATURES = "constant", "peak", "mean", "degrees", "face"
# The probability of a turn dips where a glance pauses, so it is smoothed more.
SMOOTHING_SECONDS = {"nod": 0.1, "shake": 0.1, "up_nod": 0.1, "turn": 0.16}
SMALL_DEGREES = 5.0  # eyelid and jaw movement can change the tracked pose by part of this
AMBIGUOUS_TURN_FRACTION = 0.25  # of the summed shake and turn probability
BILATERAL_FRACTION = 0.3  # of the amplitude, to each side of the start and end angles
MIN_PEAK, EDGE_FRACTION = 0.08, 0.35
MAX_MARGIN_SECONDS = 0.25  # widens an uncertain candidate, whose ends are below the noise
STATIONARY_FRACTION = 0.06  # of the amplitude
MIN_SAMPLES, MAX_TRIMMED_SAMPLES = 4, 3
MIN_FREE_FRACTION = 0.6  # of a candidate; with less, it is part of a higher-scoring one


class Candidate(NamedTuple):
    """A range of a `Motion`'s samples that may be a gesture."""

    event_type: str
    start: int
    stop: int
    features: np.ndarray  # (FEATURES,) in this stage

    def to_event(self, motion: Motion, score: float) -> Event:
        """Return the candidate as an event without measures."""
        onset, end = motion.time[[self.start, self.stop - 1]].tolist()
        return Event(onset, end - onset, self.event_type, 0, score)


ScoredCandidate = tuple[Candidate, float]
# `EventClassifier` and `HeadDetector` both start from the same candidates.
_CANDIDATE_CACHE: WeakKeyDictionary[Motion, list[ScoredCandidate]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class GestureScorer:
    """A logistic regression for each gesture type, fitted by `training/gestures`."""

    coefficients: np.ndarray  # (GESTURES, FEATURES)
    min_scores: np.ndarray  # (GESTURES,)

    def get_min_score(self, event_type: str) -> float:
        """Return the score from which `event_type` is reported."""
        return float(self.min_scores[GESTURES.index(event_type)])

    def select_candidates(self, candidates: Iterable[Candidate]) -> list[ScoredCandidate]:
        """Score `candidates`, and remove their overlaps."""
        return self.suppress_overlaps(
            (candidate, self._score_candidate(candidate)) for candidate in candidates
        )

    def suppress_overlaps(self, scored: Iterable[ScoredCandidate]) -> list[ScoredCandidate]:
        """Apply non-maximum suppression. Candidates that reach their threshold have priority."""
        ranked = sorted(scored, key=lambda pair: (not self.is_reported(*pair), -pair[1]))
        is_assigned = np.zeros(max((candidate.stop for candidate, _ in ranked), default=0), bool)
        selected = []
        for candidate, score in ranked:
            free = candidate.start + np.flatnonzero(~is_assigned[candidate.start : candidate.stop])
            min_count = max(MIN_FREE_FRACTION * (candidate.stop - candidate.start), MIN_SAMPLES)
            if len(free) >= min_count and np.ptp(free) < len(free):
                is_assigned[free] = True
                trimmed = candidate._replace(start=int(free[0]), stop=int(free[-1]) + 1)
                selected.append((trimmed, score))
        return selected

    def is_reported(self, candidate: Candidate, score: float) -> bool:
        """Return whether `score` reaches the threshold of the type of `candidate`."""
        return score >= self.get_min_score(candidate.event_type)

    def _score_candidate(self, candidate: Candidate) -> float:
        coefficients = self.coefficients[GESTURES.index(candidate.event_type)]
        return float(sigmoid(coefficients @ candidate.features))


@cache
def load_bundled_scorer() -> GestureScorer:
    """Return the bundled scorer."""
    arrays = models.load_arrays("gesture_scorer")
    return GestureScorer(arrays["coefficients"], arrays["min_scores"])


def select_network_candidates(motion: Motion) -> list[ScoredCandidate]:
    """Return the non-overlapping candidates of `motion`, scored by the bundled scorer."""
    if motion not in _CANDIDATE_CACHE:
        _CANDIDATE_CACHE[motion] = load_bundled_scorer().select_candidates(find_candidates(motion))
    return _CANDIDATE_CACHE[motion]


def build_gesture_events(motion: Motion, scored: Iterable[ScoredCandidate]) -> list[Event]:
    """Return a measured event for each of the `scored` candidates of `motion`."""
    events = (candidate.to_event(motion, score) for candidate, score in scored)
    return [measure_gesture(event, motion) for event in events]


def find_candidates(motion: Motion) -> Iterator[Candidate]:
    """Yield a candidate for each peak in the network's probability of each gesture."""
    curves = dict(zip(CLASSES, motion.prediction.probabilities.T, strict=True))
    for event_type in GESTURES:
        for start, stop in _find_intervals(event_type, curves[event_type]):
            yield _build_candidate(motion, event_type, curves[event_type], start, stop)
    yield from _find_ambiguous_shakes(motion, curves)


def _find_ambiguous_shakes(motion: Motion, curves: dict[str, np.ndarray]) -> Iterator[Candidate]:
    """Yield the bilateral yaw movements whose shake probability the network underestimates.

    Each stroke of a slow shake resembles a turn, so the probability is split between the two. A
    truncated movement is classified as `other`, which would delay a live shake.
    """
    combined = curves["shake"] + curves["turn"]
    for start, stop in _find_intervals("shake", combined):
        yaw = motion.angles[start:stop, AXES["shake"]]
        turn_probability = curves["turn"][start:stop].mean()
        is_ambiguous = turn_probability > AMBIGUOUS_TURN_FRACTION * combined[start:stop].mean()
        if stop == len(combined) and _is_bilateral(yaw, yaw[:1]):
            yield _build_candidate(motion, "shake", combined + curves["other"] / 2, start, stop)
        elif is_ambiguous and _is_bilateral(yaw, yaw[[0, -1]]):
            yield _build_candidate(motion, "shake", combined, start, stop)


def _find_intervals(event_type: str, probability: np.ndarray) -> list[tuple[int, int]]:
    smoothed = smooth_curve(probability, SMOOTHING_SECONDS[event_type] * SAMPLE_RATE)
    intervals = find_peak_intervals(smoothed, MIN_PEAK, EDGE_FRACTION)
    return [(start, stop) for start, stop in intervals if stop - start >= MIN_SAMPLES]


def _build_candidate(
    motion: Motion, event_type: str, probability: np.ndarray, start: int, stop: int
) -> Candidate:
    """Compute the features of one peak of `probability`, and refine its boundaries."""
    segment, angle = probability[start:stop], motion.angles[start:stop, AXES[event_type]]
    peak = smooth_curve(segment, SMOOTHING_SECONDS[event_type] * SAMPLE_RATE).max()
    degrees = np.ptp(angle)
    face_change = np.ptp(motion.face_curves[start:stop], axis=0).clip(0, 1).sum()
    face = max(1 - degrees / SMALL_DEGREES, 0) * face_change
    features = np.array([1, logit(peak), logit(segment.mean()), np.log(degrees + 0.5), face])
    margin = round((1 - peak) * min(MAX_MARGIN_SECONDS * SAMPLE_RATE, len(segment) / 2.5))
    start += _count_stationary_samples(angle) - margin
    stop -= _count_stationary_samples(angle[::-1]) - margin
    return Candidate(event_type, max(start, 0), min(stop, len(probability)), features)


def _is_bilateral(angle: np.ndarray, end_angles: np.ndarray) -> bool:
    excursion = min(angle.max() - end_angles.max(), end_angles.min() - angle.min())
    return bool(excursion > BILATERAL_FRACTION * np.ptp(angle))


def _count_stationary_samples(angle: np.ndarray) -> int:
    """Count the samples before `angle` starts to change, which smoothing added to the interval."""
    has_moved = np.abs(angle - angle[0]) > STATIONARY_FRACTION * np.ptp(angle)
    return int(np.clip(has_moved.argmax() - 2, 0, MAX_TRIMMED_SAMPLES))
