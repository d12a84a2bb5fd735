"""Fit the scorer: five coefficients and a threshold for each of the four gestures."""

import numpy as np

from mien.core.events import Event, Events
from mien.evaluation.metrics import match_events
from mien.events.gesture_candidates import GESTURES, GestureScorer, build_gesture_events
from mien.events.head_gestures import HeadDetector
from mien.learning.training import find_best_threshold, fit_logistic
from training.gestures.sets import LABELED_EVENT_TYPES, Clip

# For the constant, peak, mean, degrees and face. The prior is the network's probability, raised for
# a large amplitude, and lowered for a small one during eyelid or lip movement. The data sets barely
# constrain the last two coefficients, so they stay near the prior.
PRIOR = np.array([-0.4, 0.5, 0.5, 0.25, -2.0])
RIDGE = np.array([0.1, 10, 10, 300, 10])
# On video, small yaw movements during speech cause more false shakes than in these data sets.
THRESHOLD_FACTORS = {"shake": 1.3}
# Scores are calibrated for conversation. Posed gestures are easier, and would inflate them.
POSED_WEIGHT = 0.2
ROUNDS = 3


def fit_scorer(clips: list[Clip]) -> GestureScorer:
    """Fit to the candidates that the scorer itself selects, so that their scores are calibrated."""
    scorer = GestureScorer(np.tile(PRIOR, (len(GESTURES), 1)), np.full(len(GESTURES), 0.25))
    for _ in range(ROUNDS):
        selected = [_select_features(clip, scorer) for clip in clips]
        fits = [_fit_event_type(event_type, clips, selected) for event_type in GESTURES]
        coefficients, thresholds = zip(*fits, strict=True)
        scorer = GestureScorer(np.array(coefficients), np.array(thresholds))
    return scorer


def predict_events(clip: Clip, scorer: GestureScorer) -> Events:
    """Return the events, of any score, of the first stage with `scorer`."""
    events = []
    for motion, candidates in clip.candidates:
        events += build_gesture_events(motion, scorer.select_candidates(candidates))
    return Events(filter(HeadDetector().is_large_enough, events))


def _select_features(clip: Clip, scorer: GestureScorer) -> dict[Event, np.ndarray]:
    """Return the features of each candidate that becomes an event."""
    features = {}
    for motion, candidates in clip.candidates:
        for candidate, score in scorer.select_candidates(candidates):
            features[candidate.to_event(motion, score)] = candidate.features
    return features


def _fit_event_type(
    event_type: str, clips: list[Clip], selected: list[dict[Event, np.ndarray]]
) -> tuple[np.ndarray, float]:
    rows, targets, weights, reference_count = [], [], [], 0
    for clip, features in zip(clips, selected, strict=True):
        if event_type in LABELED_EVENT_TYPES[clip.set_name]:
            predicted, reference = (
                Events(features).of_kind(event_type),
                clip.reference_events.of_kind(event_type),
            )
            matched = {event for event, _ in match_events(predicted, reference)}
            rows += [features[event] for event in predicted]
            targets += [event in matched for event in predicted]
            weights += [1 if clip.set_name == "conversation" else POSED_WEIGHT] * len(predicted)
            reference_count += len(reference)
    table, is_true = np.array(rows), np.array(targets)
    coefficients = fit_logistic(table, is_true, PRIOR, RIDGE, np.array(weights))
    threshold = find_best_threshold(table @ coefficients, is_true, reference_count)
    return coefficients, threshold * THRESHOLD_FACTORS.get(event_type, 1)
