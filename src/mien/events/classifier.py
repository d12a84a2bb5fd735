"""The event classifier that `mien teach` trains: inference, and its `.npz` file format."""

import json
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from mien.core.errors import MienError
from mien.core.events import TIME_INVARIANT_MEASURES, Detector, Event, Events
from mien.core.numerics import logit, sigmoid
from mien.core.settings import PathLike
from mien.core.tracks import Tracks
from mien.events.classifier_features import (
    BASE_CURVES,
    BASELINE_SECONDS,
    FEATURE_GROUPS,
    FeatureSet,
    TrackletFeatures,
    compute_score_curve,
    count_features,
    extract_features,
    list_feature_groups,
)
from mien.events.curves import find_peak_intervals, smooth_curve
from mien.events.head_motion import AXES, MIN_MOTION_SECONDS, extract_motions, measure_gesture
from mien.events.movement_network import SAMPLE_RATE, load_bundled_weights, predict_movement
from mien.io.archives import Arrays, load_archive, save_archive

FeatureGroups = tuple[str, ...]
TrainingIntervals = dict[str, list[tuple[float, float]]]
SMOOTHING_FRACTION, SMOOTHING_RANGE_SECONDS = 0.18, (0.02, 1.0)  # of a label's median duration
MIN_PEAK, EDGE_FRACTION = 0.03, 0.32
REQUIRED_INPUTS = {"head": "the head's pose", "face": "the face's 68 points"}

KIND, VERSION = "coder", 2  # format 1 has no "curves", and reads BASE_CURVES
# The stored keys, in the order of the fields of `LabelRule` and of `Perceptron`.
RULE_KEYS = (
    *("label", "signals", "column", "usual_seconds"),
    *("basis", "basis_share", "coefficients", "min_score"),
)
LAYER_KEYS = "entry", "entry_bias", "exit", "exit_bias"


class Perceptron(NamedTuple):
    """The weights of a perceptron with one hidden layer."""

    hidden_weights: np.ndarray  # (features, HIDDEN_UNITS)
    hidden_bias: np.ndarray
    output_weights: np.ndarray  # (HIDDEN_UNITS, labels)
    output_bias: np.ndarray

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Map (samples, features) to (samples, labels) probabilities."""
        hidden = np.maximum(features @ self.hidden_weights + self.hidden_bias, 0)
        return sigmoid(hidden @ self.output_weights + self.output_bias)


@dataclass(frozen=True)
class LabelRule:
    """How one label's probabilities become events."""

    label: str
    feature_groups: FeatureGroups
    column: int  # of the perceptrons' output
    median_seconds: float  # the median duration of the reference events
    base_event_type: str = ""  # the most similar built-in event type, if any
    base_weight: float = 0.0  # the weight of that type's score in the probability
    coefficients: tuple[float, ...] = (0.0, 1.0, 0.0)  # from event features to log odds
    min_score: float = 0.5

    def propose_events(
        self, probability: np.ndarray, features: TrackletFeatures
    ) -> dict[Event, np.ndarray]:
        """Return a candidate event for each peak of the (samples,) `probability`, with features."""
        time = features.time
        sigma = np.clip(SMOOTHING_FRACTION * self.median_seconds, *SMOOTHING_RANGE_SECONDS)
        base = compute_score_curve(features.builtin_events.of_kind(self.base_event_type), time)
        mixture = (1 - self.base_weight) * probability + self.base_weight * base
        curve = smooth_curve(mixture, sigma * SAMPLE_RATE)
        curve[~features.compute_valid_mask(self.feature_groups)] = 0
        candidates = {}
        for start, stop in find_peak_intervals(curve, MIN_PEAK, EDGE_FRACTION):
            onset, end = time[[start, stop - 1]].tolist()
            if end > onset:
                log_duration_ratio = min(np.log((end - onset) / self.median_seconds), 0)
                event = Event(onset, end - onset, self.label, 0, 0.0)
                candidates[event] = np.array(
                    [1, logit(curve[start:stop].max()), log_duration_ratio]
                )
        return candidates

    def score_event(self, event: Event, evidence: np.ndarray) -> Event:
        """Return `event` with the calibrated score of its features, `evidence`."""
        return replace(event, score=float(sigmoid(evidence @ self.coefficients)))


@dataclass(frozen=True, eq=False, repr=False)
class EventClassifier(Detector):
    """Detects events with user-defined labels. `mien.teach` trains it; `--coder` loads it."""

    rules: tuple[LabelRule, ...]
    perceptrons: dict[FeatureGroups, list[Perceptron]]  # one per fold, averaged
    feature_set: FeatureSet  # stored with it, so that a later release computes the same features
    # The (start, end) seconds on which it was taught, by the digest of each input.
    training_intervals: TrainingIntervals = field(default_factory=dict)

    history_seconds = 2 * BASELINE_SECONDS
    interval_seconds = 0.5
    settle_seconds = 0.5

    def __repr__(self) -> str:
        return f"<Coder of {', '.join(map(repr, self.kinds)) or 'no labels'}>"

    @property
    def kinds(self) -> tuple[str, ...]:
        """The labels that it was trained on."""
        return tuple(rule.label for rule in self.rules)

    @property
    def feature_groups(self) -> FeatureGroups:
        """The feature groups that it uses: `head`, `face` or both."""
        used_groups = {group for rule in self.rules for group in rule.feature_groups}
        return tuple(group for group in FEATURE_GROUPS if group in used_groups)

    def min_score(self, kind: str) -> float:
        """Return the threshold at which label `kind` agreed best with the reference events."""
        return self.rules[self.kinds.index(kind)].min_score

    def describe_settings(self) -> dict[str, object]:
        """Return what `summary.json` records if this is passed as one of `detectors`."""
        return {"class": "Coder", "labels": list(self.kinds)}

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield the events of each label. Different labels may overlap."""
        if not self.rules or np.ptp(stretch.time) < MIN_MOTION_SECONDS:
            return
        self._validate_input(stretch)
        features = extract_features(stretch, self.feature_groups, self.feature_set)
        probabilities = {}
        for groups, perceptrons in self.perceptrons.items():
            columns = features.stack_columns(groups)
            outputs = [perceptron.predict_probabilities(columns) for perceptron in perceptrons]
            probabilities[groups] = np.mean(outputs, 0)
        for rule in self.rules:
            probability = probabilities[rule.feature_groups][:, rule.column]
            builtin_events = features.builtin_events.of_kind(rule.label)
            for event, evidence in rule.propose_events(probability, features).items():
                yield _add_measures(rule.score_event(event, evidence), stretch, builtin_events)

    def _validate_input(self, tracklet: Tracks) -> None:
        for group in self.feature_groups:
            if group not in list_feature_groups(tracklet, self.feature_set):
                rules = (rule for rule in self.rules if group in rule.feature_groups)
                labels = ", ".join(repr(rule.label) for rule in rules)
                raise MienError(
                    f"the coder needs {REQUIRED_INPUTS[group]} for {labels}; this input has none"
                )
        required_curves = self.feature_set.curve_scales.keys() - BASE_CURVES.keys()
        missing = sorted(required_curves - tracklet.curves.keys())
        if missing and "face" in self.feature_groups:
            raise MienError(f"the coder needs the signal {missing[0]!r}; this input has none")


def _add_measures(event: Event, tracklet: Tracks, builtin_events: Events) -> Event:
    """Measure a head gesture, or copy the measures of the most overlapping of `builtin_events`."""
    if event.trial_type in AXES:
        for motion in extract_motions(tracklet):
            if motion.time[0] <= event.middle <= motion.time[-1]:
                return measure_gesture(event, motion)
    elif overlapping := [builtin for builtin in builtin_events if builtin.overlap(event) > 0]:
        nearest = max(overlapping, key=event.overlap)
        return replace(event, **{name: getattr(nearest, name) for name in TIME_INVARIANT_MEASURES})
    return event


def save_classifier(classifier: EventClassifier, path: PathLike, overwrite: bool = False) -> None:
    """Write `classifier` to `path` atomically."""
    rules = [dict(zip(RULE_KEYS, astuple(rule), strict=True)) for rule in classifier.rules]
    network_weights, curve_scales = classifier.feature_set
    arrays = {"rules": np.array(json.dumps(rules)), "curves": np.array(json.dumps(curve_scales))}
    arrays["training"] = np.array(json.dumps(classifier.training_intervals))
    arrays |= {f"network.{name}": weights for name, weights in network_weights.items()}
    for groups, perceptrons in classifier.perceptrons.items():
        layers = map(np.array, zip(*perceptrons, strict=True))
        arrays |= dict(zip(_list_layer_keys(groups), layers, strict=True))
    save_archive(path, KIND, VERSION, arrays, overwrite)


def load_classifier(path: PathLike) -> EventClassifier:
    """Read a classifier. Raises `MienError` if `path` is another type of file, or is damaged."""
    return load_archive(Path(path), KIND, VERSION, _build_classifier)


def _list_layer_keys(groups: FeatureGroups) -> list[str]:
    return [f"{'+'.join(groups)}.{layer}" for layer in LAYER_KEYS]


def _build_classifier(arrays: Arrays) -> EventClassifier:
    rules = tuple(map(_parse_rule, json.loads(str(arrays["rules"]))))
    network = {name: _require_finite(arrays[f"network.{name}"]) for name in load_bundled_weights()}
    predict_movement(np.zeros((4, 3)), network)  # raises if the layer shapes are inconsistent
    if all(np.array_equal(network[name], array) for name, array in load_bundled_weights().items()):
        network = load_bundled_weights()  # `Motion` caches the output of these weights
    curve_scales = BASE_CURVES
    if "curves" in arrays:
        curve_scales = msgspec.json.decode(str(arrays["curves"]), type=dict[str, float])
    feature_set, perceptrons = FeatureSet(network, curve_scales), {}
    for rule in rules:
        layers = [_require_finite(arrays[name]) for name in _list_layer_keys(rule.feature_groups)]
        perceptrons[rule.feature_groups] = list(map(Perceptron, *layers, strict=True))
        column_count = sum(count_features(group, feature_set) for group in rule.feature_groups)
        output = perceptrons[rule.feature_groups][0].predict_probabilities(
            np.zeros((1, column_count))
        )
        if output.shape[1] <= rule.column:
            raise ValueError(f"it has no weights for {rule.label!r}")
    training = msgspec.json.decode(str(arrays.get("training", "{}")), type=TrainingIntervals)
    return EventClassifier(rules, perceptrons, feature_set, training)


def _parse_rule(record: dict[str, object]) -> LabelRule:
    values = (record[key] for key in RULE_KEYS)
    rule = msgspec.convert(dict(zip(LabelRule.__match_args__, values, strict=True)), LabelRule)
    fractions = _require_finite(np.array([rule.base_weight, rule.min_score]))
    checks = (
        rule.column >= 0 and set(rule.feature_groups) <= set(FEATURE_GROUPS),
        _require_finite(np.array(rule.coefficients)).shape == np.shape(LabelRule.coefficients),
        _require_finite(np.array(rule.median_seconds)) > 0
        and ((fractions >= 0) & (fractions <= 1)).all(),
    )
    if not all(checks):
        raise ValueError(f"the rule for label {rule.label!r} has a value that is out of range")
    return rule


def _require_finite(array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise ValueError("it contains NaN or infinite values")
    return array.astype(np.float32)
