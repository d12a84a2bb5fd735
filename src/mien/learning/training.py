"""Train an event classifier, calibrate its scores, and cross-validate it over people."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import isnan, nan
from typing import NamedTuple

import numpy as np

from mien.core.errors import MienError
from mien.core.events import Detector, Event, Events
from mien.core.numerics import logit, sigmoid, solve_ridge
from mien.evaluation.metrics import match_events
from mien.events.classifier import EventClassifier, FeatureGroups, LabelRule, Perceptron
from mien.events.classifier_features import (
    BUILTIN_DETECTORS,
    BUILTIN_EVENT_TYPES,
    FEATURE_GROUPS,
    compute_score_curve,
    list_feature_groups,
    select_features,
)
from mien.events.frowns import FrownDetector
from mien.events.gesture_refinement import REFINED_TYPES
from mien.events.head_gestures import HeadDetector
from mien.events.looks import LookAtDetector, LookAwayDetector
from mien.events.movement_network import SAMPLE_RATE
from mien.learning.segments import LabeledTrack, TrainingSegment, assign_folds, extract_segments

MIN_EXAMPLES, RECOMMENDED_EXAMPLES = 3, 20
MAX_LABELS = 100
POINT_EVENT_SECONDS = 0.4  # the duration assigned to an event coded as a point in time
MAX_SAMPLES = 60_000  # larger training sets are subsampled at a uniform stride
EXTRA_GROUP_PENALTY = 0.03  # a second feature group must reduce the loss by this fraction
CHANCE_GAIN_EVENTS = 5.0  # see `_is_significant_gain`
MIN_UNREFINED_GAIN = 0.03  # in F1; see `_build_unrefined_rule`
MAX_COUNT_RATIO = 2.0  # of detected to coded events; with few examples it is steadier than F1
ENSEMBLE_GAIN = 0.02  # the ensemble of the folds' models has a higher F1 than each one

HIDDEN_UNITS = 64
BATCH_SAMPLES = 256
LEARNING_RATE, WEIGHT_DECAY = 3e-3, 0.3
DROPOUT = 0.6  # the fraction of input features zeroed in each sample
MIN_DEVIATION = 0.4  # added to each standard deviation, to bound the feature's gain
STEPS_RANGE, EPOCHS = (700, 2000), 6

MIN_BASE_F1 = 0.35  # a built-in type with a lower F1 on a label is not used as its base
BASE_WEIGHTS = 0.35, 0.0, 0.65, 0.9  # the first is the default
MIN_PRECISION_GAIN = 0.3  # in average precision, times the square root of the example count
PRIOR, RIDGE = np.array([0.0, 1.0, 1.0]), np.array([0.5, 3.0, 1.0])
MIN_THRESHOLD = 0.1

# The built-in types that are no feature. `look_at_person` is absent, as it needs the other faces.
OTHER_DETECTORS: dict[str, Detector] = {
    "frown": FrownDetector(),
    "look_away": LookAwayDetector(),
    "look_at_camera": LookAtDetector(),
}

NEWTON_STEPS = 25
MAX_NEWTON_STEP = 1.0


class LabelResult(NamedTuple):
    """The training result for one label."""

    label: str
    example_count: int
    untaught_f1: float  # of the built-in detector; NaN if the label is not built in
    taught_f1: float  # cross-validated; NaN with fewer than `MIN_EXAMPLES`
    is_taught: bool  # if not, the classifier omits it, and any built-in detector applies
    feature_groups: FeatureGroups = ()


class TrainingResult(NamedTuple):
    """A classifier and its cross-validation results."""

    classifier: EventClassifier
    label_results: list[LabelResult]
    labeled_seconds: float
    group_count: int


class _CrossValidation(NamedTuple):
    perceptrons: list[Perceptron]
    held_out: list[np.ndarray]  # per segment, out-of-fold probabilities (samples, labels)
    losses: np.ndarray  # (labels,)


def train_classifier(labeled_tracks: Sequence[LabeledTrack]) -> TrainingResult:
    """Learn each label that has enough examples, unless its built-in detector is as accurate."""
    feature_set = select_features([track.tracks for track in labeled_tracks])
    available = [list_feature_groups(track.tracks, feature_set) for track in labeled_tracks]
    groups = tuple(name for name in FEATURE_GROUPS if all(name in names for names in available))
    if not groups:
        required = "a pose, 68 points, gaze or action units"
        raise MienError(f"the inputs share no signal to learn from: each needs {required}")
    segments: list[TrainingSegment] = []
    for track in labeled_tracks:
        segments += extract_segments(track, groups, feature_set)
    counts = Counter(event.trial_type for segment in segments for event in segment.events)
    labels = _select_labels(counts)
    subsets = dict.fromkeys([*((name,) for name in groups), groups])
    fits = {subset: _cross_validate(segments, subset, labels) for subset in subsets}
    rules, results = [], []
    for label in sorted({event.trial_type for track in labeled_tracks for event in track.events}):
        has_detector = _is_builtin(label, groups) or label in OTHER_DETECTORS
        builtin_f1 = _score_untaught(segments, label) if has_detector else nan
        if label not in labels:
            results.append(LabelResult(label, counts[label], builtin_f1, nan, False))
            continue
        column = labels.index(label)
        losses = {key: fit.losses[column] for key, fit in fits.items()}
        subset = _select_feature_groups(label, losses)
        held_out = [probabilities[:, column] for probabilities in fits[subset].held_out]
        rule, f1 = _fit_rule(segments, held_out, label, subset, column)
        is_taught = isnan(builtin_f1) or _is_significant_gain(builtin_f1, f1, counts[label])
        if not is_taught and label in REFINED_TYPES:
            unrefined_rule, unrefined_f1 = _build_unrefined_rule(rule, segments, held_out)
            is_worse = _is_significant_gain(unrefined_f1, builtin_f1, counts[label])
            is_overcounted = _count_untaught(segments, label) > MAX_COUNT_RATIO * counts[label]
            if unrefined_f1 > builtin_f1 + MIN_UNREFINED_GAIN or (is_overcounted and not is_worse):
                rule, f1, is_taught = unrefined_rule, unrefined_f1, True
        if is_taught:
            rules.append(rule)
        results.append(LabelResult(label, counts[label], builtin_f1, f1, is_taught, subset))
    perceptrons = {rule.feature_groups: fits[rule.feature_groups].perceptrons for rule in rules}
    classifier = EventClassifier(tuple(rules), perceptrons, feature_set)
    labeled_seconds = sum(int(segment.is_labeled.sum()) for segment in segments) / SAMPLE_RATE
    group_count = len({segment.group for segment in segments})
    return TrainingResult(classifier, results, labeled_seconds, group_count)


def _select_labels(counts: Counter[str]) -> list[str]:
    if not counts:
        raise MienError("no coded event falls in a time when its face is tracked")
    labels = sorted(label for label, count in counts.items() if count >= MIN_EXAMPLES)
    if not labels:
        raise MienError(f"no label has the {MIN_EXAMPLES} examples that teaching needs")
    if len(labels) > MAX_LABELS:
        problem = f"the codings have {len(labels)} labels, and a coder is limited to {MAX_LABELS}"
        raise MienError(f"{problem}; choose some with --tier or --kind")
    return labels


def _is_significant_gain(builtin_f1: float, f1: float, example_count: int) -> bool:
    """Return whether F1 rose by more than chance, which is larger with few examples or low F1."""
    chance_gain = CHANCE_GAIN_EVENTS * (1.1 - f1) / example_count
    return f1 - builtin_f1 > max(chance_gain - ENSEMBLE_GAIN, 0)


def _is_builtin(label: str, feature_groups: FeatureGroups) -> bool:
    return any(label in BUILTIN_EVENT_TYPES[group] for group in feature_groups)


def _select_feature_groups(label: str, losses: dict[FeatureGroups, float]) -> FeatureGroups:
    """Return the groups with the lowest loss. Fewer are preferred, as inputs must provide them."""
    with_builtin = [groups for groups in losses if _is_builtin(label, groups)]
    return min(
        with_builtin or losses,
        key=lambda groups: losses[groups] * (1 + EXTRA_GROUP_PENALTY * (len(groups) - 1)),
    )


def _cross_validate(
    segments: list[TrainingSegment], feature_groups: FeatureGroups, labels: list[str]
) -> _CrossValidation:
    """Fit one perceptron per fold on the other folds, and predict the held-out fold."""
    folds = assign_folds(segments)
    stride = sum(int(segment.is_labeled.sum()) for segment in segments) // MAX_SAMPLES + 1
    rows = [np.flatnonzero(segment.is_labeled)[::stride] for segment in segments]
    tables = (segment.features.stack_columns(feature_groups) for segment in segments)
    features, row_folds = _gather_rows(tables, rows), _gather_rows(folds, rows)
    targets = _gather_rows((_compute_targets(segment, labels) for segment in segments), rows)
    perceptrons = [
        _fit_perceptron(features[row_folds != fold], targets[row_folds != fold], seed=fold)
        for fold in range(max(int(sample_folds.max()) for sample_folds in folds) + 1)
    ]
    held_out = []
    for segment, sample_folds in zip(segments, folds, strict=True):
        table = segment.features.stack_columns(feature_groups)
        held_out.append(np.empty((len(table), len(labels)), np.float32))
        for fold in np.unique(sample_folds):
            mask = sample_folds == fold
            held_out[-1][mask] = perceptrons[fold].predict_probabilities(table[mask])
    squared_errors = (_gather_rows(held_out, rows) - targets) ** 2
    return _CrossValidation(perceptrons, held_out, squared_errors.mean(0))


def _gather_rows(arrays: Iterable[np.ndarray], rows: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array[indices] for array, indices in zip(arrays, rows, strict=True)])


def _compute_targets(segment: TrainingSegment, labels: list[str]) -> np.ndarray:
    """Return the (samples, labels) targets: 1 during an event of that label."""
    events = Events(replace(_expand_point_event(event), score=1.0) for event in segment.events)
    time = segment.features.time
    return np.column_stack([compute_score_curve(events.of_kind(label), time) for label in labels])


def _expand_point_event(event: Event) -> Event:
    if event.duration > 0:
        return event
    return replace(event, onset=event.onset - POINT_EVENT_SECONDS / 2, duration=POINT_EVENT_SECONDS)


def _fit_perceptron(features: np.ndarray, targets: np.ndarray, seed: int) -> Perceptron:
    """Fit (samples, labels) `targets` with Adam on the cross-entropy, deterministically."""
    rng = np.random.default_rng(seed)
    mean, deviation = features.mean(0), features.std(0) + MIN_DEVIATION
    feature_count, gain = features.shape[1], 1 / (deviation * (1 - DROPOUT))
    initial = (
        rng.normal(0, 0.5 / np.sqrt(feature_count), (feature_count, HIDDEN_UNITS)),
        np.zeros(HIDDEN_UNITS),
        np.zeros((HIDDEN_UNITS, targets.shape[1])),
        logit(targets.mean(0), 1e-4),
    )
    model = Perceptron(*(weights.astype(np.float32) for weights in initial))
    momenta, squares = ([np.zeros_like(weights) for weights in model] for _ in range(2))
    step_count = int(np.clip(EPOCHS * len(features) / BATCH_SAMPLES, *STEPS_RANGE))
    for step in range(1, step_count + 1):
        rows = rng.integers(len(features), size=BATCH_SAMPLES)
        batch = features[rows] - mean
        batch *= gain
        batch *= rng.integers(256, size=batch.shape, dtype=np.uint8) >= round(256 * DROPOUT)
        gradients = _compute_gradients(model, batch, targets[rows])
        rate = LEARNING_RATE * (1 - step / step_count)
        parameters = zip(model, gradients, momenta, squares, strict=True)
        for weights, gradient, momentum, square in parameters:
            momentum += 0.1 * (gradient - momentum)
            square += 0.01 * (gradient**2 - square)
            if weights.ndim > 1:
                weights *= 1 - rate * WEIGHT_DECAY
            weights -= rate * momentum / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
    scaled = model.hidden_weights / deviation[:, None]  # folds the standardization into the layer
    return model._replace(hidden_weights=scaled, hidden_bias=model.hidden_bias - mean @ scaled)


def _compute_gradients(model: Perceptron, batch: np.ndarray, targets: np.ndarray) -> Perceptron:
    """Return the gradient of the mean cross-entropy with respect to each weight array."""
    hidden = np.maximum(batch @ model.hidden_weights + model.hidden_bias, 0)
    error = (sigmoid(hidden @ model.output_weights + model.output_bias) - targets) / len(batch)
    hidden_error = np.where(hidden > 0, error @ model.output_weights.T, 0)
    return Perceptron(batch.T @ hidden_error, hidden_error.sum(0), hidden.T @ error, error.sum(0))


class _Candidate(NamedTuple):
    rule: LabelRule
    f1: float
    average_precision: float  # has lower variance than F1, so it selects among candidates


def _score_untaught(segments: Sequence[TrainingSegment], label: str) -> float:
    """Return the F1 of the detector that applies to the built-in `label` if it is not taught."""
    if label not in (*REFINED_TYPES, *OTHER_DETECTORS):
        return _score_builtin(segments, label, label)
    return _compute_f1(segments, label, (_detect_untaught(item, label) for item in segments), 0)


def _count_untaught(segments: Sequence[TrainingSegment], label: str) -> int:
    return sum(len(_detect_untaught(segment, label)) for segment in segments)


def _detect_untaught(segment: TrainingSegment, label: str) -> list[Event]:
    """Return the reported events in labeled time, of a detector that the features do not hold."""
    detector = OTHER_DETECTORS.get(label, HeadDetector())
    events = Events(detector.find(segment.features.tracklet)).of_kind(label)
    reported = (event for event in events if event.score >= detector.min_score(label))
    return list(filter(segment.is_in_labeled_time, reported))


def _score_builtin(segments: Sequence[TrainingSegment], label: str, event_type: str) -> float:
    """Return the F1 of the built-in `event_type`, at its default threshold, against `label`."""
    detectors = (detector for group in BUILTIN_DETECTORS.values() for detector in group)
    detector = next(detector for detector in detectors if event_type in detector.kinds)
    candidates = (segment.features.builtin_events.of_kind(event_type) for segment in segments)
    return _compute_f1(segments, label, candidates, detector.min_score(event_type))


def _fit_rule(
    segments: Sequence[TrainingSegment],
    held_out: Sequence[np.ndarray],
    label: str,
    feature_groups: FeatureGroups,
    column: int,
) -> tuple[LabelRule, float]:
    """Return the rule for `label` and its F1, given each segment's `held_out` probabilities."""
    examples = [event for segment in segments for event in segment.events.of_kind(label)]
    median_duration = float(np.median([_expand_point_event(event).duration for event in examples]))
    base_type = _select_base_type(segments, label, feature_groups)
    rule = LabelRule(label, feature_groups, column, median_duration, base_type)
    candidates = [
        _calibrate_rule(replace(rule, base_weight=weight), segments, held_out)
        for weight in (BASE_WEIGHTS if base_type else (0.0,))
    ]
    best = max(candidates, key=lambda candidate: candidate.average_precision)
    margin = MIN_PRECISION_GAIN / np.sqrt(len(examples))
    if best.average_precision < candidates[0].average_precision + margin:
        best = candidates[0]
    return best.rule, best.f1


def _build_unrefined_rule(
    rule: LabelRule, segments: Sequence[TrainingSegment], held_out: Sequence[np.ndarray]
) -> tuple[LabelRule, float]:
    """Return the rule that reports the first stage's gestures alone, and its F1.

    It suits codings that do not count a single stroke as a nod. It has no fitted coefficient, so
    a few examples suffice to select it.
    """
    min_score = HeadDetector().min_score(rule.label)
    rule = replace(rule, base_weight=1.0, coefficients=LabelRule.coefficients, min_score=min_score)
    features = (segment.features for segment in segments)
    proposals = map(rule.propose_events, held_out, features, strict=True)
    return rule, _score_rule(rule, segments, proposals)


def _score_rule(
    rule: LabelRule,
    segments: Sequence[TrainingSegment],
    proposals: Iterable[dict[Event, np.ndarray]],
) -> float:
    """Return the F1 of `rule`, given each segment's result of `propose_events`."""
    scored = ((rule.score_event(*pair) for pair in evidence.items()) for evidence in proposals)
    return _compute_f1(segments, rule.label, scored, rule.min_score)


def _select_base_type(
    segments: Sequence[TrainingSegment], label: str, feature_groups: FeatureGroups
) -> str:
    """Return the built-in event type that best predicts `label`, or "" if none is close enough."""
    event_types = [name for group in feature_groups for name in BUILTIN_EVENT_TYPES[group]]
    if label in event_types:
        return label
    f1, name = max((_score_builtin(segments, label, name), name) for name in event_types)
    return name if f1 >= MIN_BASE_F1 else ""


def _calibrate_rule(
    rule: LabelRule, segments: Sequence[TrainingSegment], held_out: Sequence[np.ndarray]
) -> _Candidate:
    """Fit the score coefficients and the threshold of `rule` on the events that it proposes."""
    proposals, rows, outcomes, reference_count = [], [], [], 0
    for segment, probabilities in zip(segments, held_out, strict=True):
        evidence = rule.propose_events(probabilities, segment.features)
        predicted = Events(filter(segment.is_in_labeled_time, evidence))
        reference = segment.events.of_kind(rule.label)
        matched = {event for event, _ in match_events(predicted, reference)}
        proposals.append(evidence)
        rows += [evidence[event] for event in predicted]
        outcomes += [event in matched for event in predicted]
        reference_count += len(reference)
    table, is_match = np.reshape(rows, (-1, len(PRIOR))), np.array(outcomes, bool)
    coefficients = fit_logistic(table, is_match, PRIOR, RIDGE)
    best_threshold = find_best_threshold(table @ coefficients, is_match, reference_count)
    threshold = max(best_threshold, MIN_THRESHOLD)
    rule = replace(rule, coefficients=tuple(coefficients.tolist()), min_score=threshold)
    ranks = 1 + np.flatnonzero(is_match[np.argsort(-table @ coefficients)])
    average_precision = (np.arange(1, len(ranks) + 1) / ranks).sum() / reference_count
    return _Candidate(rule, _score_rule(rule, segments, proposals), average_precision)


def _compute_f1(
    segments: Sequence[TrainingSegment],
    label: str,
    candidates: Iterable[Iterable[Event]],
    threshold: float,
) -> float:
    """Return the F1 for `label` of each segment's `candidates` that score at least `threshold`."""
    match_count = event_count = 0
    for segment, events in zip(segments, candidates, strict=True):
        accepted = (event for event in events if event.score >= threshold)
        predicted = Events(filter(segment.is_in_labeled_time, accepted))
        reference = segment.events.of_kind(label)
        match_count += len(match_events(predicted, reference))
        event_count += len(predicted) + len(reference)
    return 2 * match_count / max(event_count, 1)


def fit_logistic(
    features: np.ndarray,
    is_positive: np.ndarray,
    prior: np.ndarray,
    ridge: np.ndarray,
    weights: float | np.ndarray = 1.0,
) -> np.ndarray:
    """Fit logistic regression to (samples, features), with an L2 penalty centred on `prior`."""
    coefficients = prior.astype(float)
    for _ in range(NEWTON_STEPS):
        probability = sigmoid(features @ coefficients)
        residuals = weights * (is_positive - probability)
        gradient = features.T @ residuals - ridge * (coefficients - prior)
        hessian = (features.T * weights * probability * (1 - probability)) @ features
        step = solve_ridge(hessian, gradient, ridge)
        coefficients += step / max(np.abs(step).max() / MAX_NEWTON_STEP, 1)
    return coefficients


def find_best_threshold(scores: np.ndarray, is_positive: np.ndarray, reference_count: int) -> float:
    """Return the probability threshold that maximizes F1 against `reference_count` events.

    For calibrated probabilities it is half of the maximum F1 (Lipton, Elkan and Narayanaswamy,
    "Optimal thresholding of classifiers to maximize F1 measure"). That estimate has a much lower
    variance than the empirical argmax.
    """
    match_counts = np.cumsum(is_positive[np.argsort(-scores)])
    event_counts = np.arange(1, len(match_counts) + 1) + reference_count
    return float(np.max(match_counts / event_counts, initial=0))
