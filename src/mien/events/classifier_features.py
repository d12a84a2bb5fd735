"""Compute the per-sample features of `EventClassifier`.

Saved classifiers depend on these columns and their order. Each stores the registered signals that
it was trained on, so a new signal does not affect it. Any other change needs a new file format.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mien.core import ibug
from mien.core.events import Detector, Event, Events
from mien.core.numerics import logit
from mien.core.points import BLOCK_ROWS
from mien.core.signals import SIGNALS
from mien.core.tracks import MIN_CONFIDENCE, Tracks
from mien.events.curves import compute_rolling_quantile, smooth_curve
from mien.events.expressions import BrowDetector, SmileDetector
from mien.events.eyes import EyeDetector
from mien.events.head_gestures import NetworkHeadDetector, TiltDetector
from mien.events.head_motion import (
    Motion,
    compute_sample_times,
    extract_motions,
    has_only_landmarks,
)
from mien.events.movement_network import (
    CLASSES,
    SAMPLE_RATE,
    Weights,
    load_bundled_weights,
    predict_movement,
)
from mien.events.speech import SpeechDetector

# The built-in event types of each feature group.
BUILTIN_EVENT_TYPES = {
    "head": ("nod", "shake", "up_nod", "turn", "tilt"),
    "face": ("blink", "eyes_closed", "smile", "brow_raise", "speaking"),
}
BUILTIN_DETECTORS: dict[str, tuple[Detector, ...]] = {
    "head": (NetworkHeadDetector(), TiltDetector()),
    "face": (EyeDetector(), SmileDetector(), BrowDetector(), SpeechDetector()),
}
FEATURE_GROUPS = tuple(BUILTIN_EVENT_TYPES)
# The scale makes a slight change in a 0-to-1 curve comparable to one degree.
OPENNESS_SCALE = 20
# The curves that a classifier reads from a face with landmarks, with their scales.
BASE_CURVES = {"smile": 20.0, "brow_raise": 20.0, "mouth_open": 20.0}
# Landmark pairs whose mean distances describe the brows, eyelids, nose, lips and jaw.
LANDMARK_PAIRS = (
    [(21, 39), (22, 42)],  # the inner brows' height
    [(18, 36), (25, 45)],  # the outer brows' height
    [(21, 22)],  # between the brows
    [(37, 41), (38, 40), (43, 47), (44, 46)],  # between the lids
    [(31, 39), (35, 42)],  # the nose's length
    [(48, 54)],  # the mouth's width
    [(48, 36), (54, 45)],  # the lip corners' height
    [(33, 51)],  # above the lips
    [(51, 62), (66, 57)],  # the lips' thickness
    [(57, 8)],  # below the lips
)
BASELINE_SECONDS = 10.0
START_SECONDS = 5.0  # a short clip starts at rest; this is the time constant of that baseline
SMOOTHING_SECONDS = 0.25, 1.0  # of the network's probabilities
COLUMNS_PER_CURVE = 12


@dataclass(frozen=True, eq=False)
class TrackletFeatures:
    """The features of one tracklet, at `SAMPLE_RATE`."""

    time: np.ndarray
    features: dict[str, np.ndarray]  # by feature group, (samples, features)
    is_valid: dict[str, np.ndarray]  # by feature group, (samples,)
    builtin_events: Events  # from the built-in detectors of these groups, of any score
    tracklet: Tracks

    def stack_columns(self, groups: Iterable[str]) -> np.ndarray:
        """Return the features of `groups`, concatenated by column."""
        return np.hstack([self.features[group] for group in groups])

    def compute_valid_mask(self, groups: Iterable[str]) -> np.ndarray:
        """Return the mask of samples in which any of `groups` was measured."""
        return np.any([self.is_valid[group] for group in groups], axis=0)


class FeatureSet(NamedTuple):
    """What determines a classifier's feature columns."""

    network_weights: Weights  # of the movement network
    curve_scales: Mapping[str, float]  # the curves that are read from the face

    @property
    def uses_landmarks(self) -> bool:
        """Whether the face group reads the landmarks, and not only registered signals."""
        return self.curve_scales.keys() >= BASE_CURVES.keys()


def select_features(all_tracks: Sequence[Tracks]) -> FeatureSet:
    """Return the base features, plus each teachable signal that is measured in `all_tracks`."""
    has_landmarks = all(tracks.point_count == ibug.POINT_COUNT for tracks in all_tracks)
    curve_scales = dict(BASE_CURVES) if has_landmarks else {}
    for name, signal in SIGNALS.items():
        is_measured = (np.isfinite(tracks.curve(name)).any() for tracks in all_tracks)
        if signal.feature_scale and all(is_measured):
            curve_scales[name] = signal.feature_scale
    return FeatureSet(load_bundled_weights(), curve_scales)


def list_feature_groups(tracks: Tracks, feature_set: FeatureSet) -> tuple[str, ...]:
    """Return the `FEATURE_GROUPS` of `feature_set` that can be computed from `tracks`."""
    has_head = has_only_landmarks(tracks) or not np.isnan(tracks.pose).all()
    has_landmarks = tracks.point_count == ibug.POINT_COUNT
    has_face = has_landmarks if feature_set.uses_landmarks else bool(feature_set.curve_scales)
    is_available = {"head": has_head, "face": has_face}
    return tuple(group for group in FEATURE_GROUPS if is_available[group])


def count_features(group: str, feature_set: FeatureSet) -> int:
    """Return the number of columns in feature group `group`."""
    if group == "head":
        channel_count = feature_set.network_weights["entry_bias"].shape[1]
        network_count = channel_count + len(CLASSES) * (1 + len(SMOOTHING_SECONDS))
        return network_count + 3 * COLUMNS_PER_CURVE + len(BUILTIN_EVENT_TYPES[group])
    curve_count = 2 + len(feature_set.curve_scales) + len(LANDMARK_PAIRS) + 1
    return curve_count * COLUMNS_PER_CURVE + len(BUILTIN_EVENT_TYPES[group])


def extract_features(
    tracklet: Tracks, groups: Iterable[str], feature_set: FeatureSet
) -> TrackletFeatures:
    """Compute the features of `groups` for a `tracklet` of at least two rows."""
    time = compute_sample_times(tracklet.time)
    features, is_valid, builtin_events = {}, {}, Events()
    for group in groups:
        table = np.zeros((len(time), count_features(group, feature_set)), np.float32)
        event_types = BUILTIN_EVENT_TYPES[group]
        curve_columns = table[:, len(event_types) :]
        if group == "head":
            is_valid[group] = _fill_head_features(
                curve_columns, time, tracklet, feature_set.network_weights
            )
        else:
            is_valid[group] = _fill_face_features(curve_columns, time, tracklet, feature_set)
        detectors = (
            BUILTIN_DETECTORS[group] if group == "head" or feature_set.uses_landmarks else ()
        )
        builtin_events += tuple(
            event for detector in detectors for event in detector.find(tracklet)
        )
        for column, event_type in enumerate(event_types):
            table[:, column] = compute_score_curve(builtin_events.of_kind(event_type), time)
        features[group] = table
    return TrackletFeatures(time, features, is_valid, builtin_events, tracklet)


def compute_score_curve(events: Iterable[Event], time: np.ndarray) -> np.ndarray:
    """Return, for each time, the score of the event that contains it, or 0."""
    curve, margin = np.zeros(len(time), np.float32), 0.5 / SAMPLE_RATE
    for event in events:
        start, stop = np.searchsorted(time, (event.onset - margin, event.end + margin))
        curve[start:stop] = event.score
    return curve


def _fill_head_features(
    table: np.ndarray, time: np.ndarray, tracklet: Tracks, weights: Weights
) -> np.ndarray:
    is_valid = np.zeros(len(time), bool)
    for motion in extract_motions(tracklet):
        rows = np.searchsorted(time, motion.time - 1e-6)
        table[rows], is_valid[rows] = _compute_head_columns(motion, weights), True
    return is_valid


def _compute_head_columns(motion: Motion, weights: Weights) -> np.ndarray:
    if weights is load_bundled_weights():
        probabilities, hidden = motion.prediction
    else:
        probabilities, hidden = predict_movement(motion.angles, weights)
    columns = [hidden, logit(probabilities)]
    for seconds in SMOOTHING_SECONDS:
        columns += [logit(_smooth_samples(curve, seconds)) for curve in probabilities.T]
    for angle in motion.angles.T:
        columns += map(np.arcsinh, _compute_curve_features(motion.time, angle))
    return np.column_stack(columns)


def _fill_face_features(
    table: np.ndarray, time: np.ndarray, tracklet: Tracks, feature_set: FeatureSet
) -> np.ndarray:
    curve_scales = feature_set.curve_scales
    left, right = np.where(feature_set.uses_landmarks, tracklet.openness.T, np.nan)
    unscaled = np.column_stack(
        [(left + right) / 2, left - right, *map(tracklet.curve, curve_scales)]
    )
    scales = np.array([OPENNESS_SCALE, OPENNESS_SCALE, *curve_scales.values()], np.float32)
    curves = scales * unscaled
    if feature_set.uses_landmarks:
        curves = np.column_stack([curves, _compute_shape_curves(tracklet)])
    valid_masks = np.isfinite(curves) & ~(tracklet.confidence < MIN_CONFIDENCE)[:, None]
    for index, (curve, is_valid) in enumerate(zip(curves.T, valid_masks.T, strict=True)):
        if is_valid.any():
            samples = np.interp(time, tracklet.time[is_valid], curve[is_valid])
            columns = slice(index * COLUMNS_PER_CURVE, (index + 1) * COLUMNS_PER_CURVE)
            table[:, columns] = np.arcsinh(list(_compute_curve_features(time, samples))).T
    return np.interp(time, tracklet.time, valid_masks.any(1)) > 0.5


def _compute_shape_curves(tracklet: Tracks) -> np.ndarray:
    """Return the `LANDMARK_PAIRS` distances in percent of the eye span, and 100 log(eye span)."""
    blocks = []
    for start in range(0, len(tracklet), BLOCK_ROWS):
        points = tracklet[start : start + BLOCK_ROWS].points @ (1, 1j)
        span = np.abs(points[:, ibug.OUTER_EYE_CORNERS] @ (1, -1)) + 1e-9
        distances = [np.abs(points[:, pairs] @ (1, -1)).mean(1) / span for pairs in LANDMARK_PAIRS]
        blocks.append(100 * np.column_stack([*distances, np.log(span)]))
    return np.vstack(blocks)


def _compute_curve_features(time: np.ndarray, curve: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the deviation of `curve` from its baselines, and its change, at several time scales."""
    fine, level, slow = (_smooth_samples(curve, seconds) for seconds in (0.03, 0.12, 0.4))
    low, middle, high = (
        compute_rolling_quantile(time, level, quantile, BASELINE_SECONDS)
        for quantile in (0.15, 0.5, 0.85)
    )
    decay = np.exp(-(time - time[0]) / START_SECONDS)
    yield from (level - low, level - high, slow - middle, np.abs(slow - middle))
    yield (level - level[0]) * decay
    yield from (fine - level, level - slow, slow - _smooth_samples(slow, 1.5))
    yield np.gradient(level) * SAMPLE_RATE / 4
    yield np.gradient(slow) * SAMPLE_RATE / 2
    yield 4 * _smooth_samples(np.abs(fine - level), 0.3)
    yield 2 * _smooth_samples(np.abs(level - slow), 0.6)


def _smooth_samples(curve: np.ndarray, seconds: float) -> np.ndarray:
    return smooth_curve(curve, seconds * SAMPLE_RATE)
