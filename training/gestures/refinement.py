"""Fit `models/gesture_refinement.npz`, the coefficients of `mien.events.gesture_refinement`.

    python -m training.gestures.refinement DATA RESULTS [--score-only]

DATA holds `eval/`. RESULTS holds the output of `mien analyze`, with one directory per data set:
talk, families, conversation, series, gestures, three-quarter, profile, blinks and conditions/*.
`talk/shots.tsv` has the columns video, onset, duration, face_id and head. No video is tracked.
Run this again after the tracker changes.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from mien import models
from mien.core.events import Events
from mien.core.numerics import sigmoid
from mien.events.gesture_candidates import build_gesture_events, load_bundled_scorer
from mien.events.gesture_refinement import (
    FEATURES,
    REFINED_TYPES,
    describe_network_candidates,
    find_stroke_candidates,
    load_bundled_coefficients,
    refine_candidates,
)
from mien.events.head_gestures import HeadDetector
from training.gestures.recordings import (
    TIMED_SETS,
    Predictions,
    Recording,
    compute_talk_accuracy,
    load_recordings,
    print_scores,
)

# The weight of one bag in the loss, by data set. A gesture on a still face is the costliest error.
WEIGHTS = {"talk": 8.0, "series": 8.0, "conversation": 2.0, "zju": 16.0, "degraded-zju": 16.0}
DEFAULT_WEIGHT = 4.0
OTHER_SHOT_WEIGHT = 0.4  # a shot has one label, so one with another movement may also have a nod
LABEL_MARGIN_SECONDS = 0.1
SOFTMAX_SHARPNESS = 4.0
RIDGE = 1.0
# Each coefficient keeps its physically plausible sign. Those that are not listed are at most 0.
BOUNDS = {
    "shake_log_odds": (1, 1),
    **dict.fromkeys(("nod_constant", "stroke_constant"), (None, None)),
    **dict.fromkeys(("nod_log_odds", "nod_quickness"), (0, None)),
    **dict.fromkeys(("stroke_speed", "stroke_lift", "stroke_rebound"), (0, None)),
}


class Bag(NamedTuple):
    """Candidates that share one label: at least one of them is a gesture, or none is."""

    recording_name: str
    features: np.ndarray  # (candidates, FEATURES)
    is_positive: bool
    weight: float


def build_bags(recording: Recording) -> Iterator[Bag]:
    """Yield a bag for each labeled shot, clip or gesture, and for each unlabeled candidate."""
    weight = WEIGHTS.get(recording.set_name, DEFAULT_WEIGHT)
    features = {
        replace(candidate.to_event(motion, 0), face_id=int(motion.frames.face_id[0])): (
            candidate.features
        )
        for motion in recording.motions
        for candidate in (*find_stroke_candidates(motion), *describe_network_candidates(motion))
    }
    has_shot_labels = recording.set_name in ("talk", "series")
    margin = 0 if has_shot_labels else LABEL_MARGIN_SECONDS
    # Only the shakes of `families` were inspected.
    for event_type in ("shake",) if recording.set_name == "families" else REFINED_TYPES:
        events = [event for event in features if event.trial_type == event_type]
        unlabeled = dict.fromkeys([] if has_shot_labels else events)
        labels = recording.reference if has_shot_labels else recording.reference.of_kind(event_type)
        for label in labels:
            members = [
                event
                for event in events
                if label.onset - margin < event.middle < label.end + margin
                and (recording.set_name in TIMED_SETS or event.face_id == label.face_id)
            ]
            for event in members:
                unlabeled.pop(event, None)
            if members:
                table = np.array([features[event] for event in members])
                is_other = label.trial_type == "other"
                label_weight = OTHER_SHOT_WEIGHT if is_other else weight
                yield Bag(recording.name, table, label.trial_type == event_type, label_weight)
        yield from (
            Bag(recording.name, features[event][None], False, weight) for event in unlabeled
        )


def fit_coefficients(bags: list[Bag]) -> np.ndarray:
    """Fit a multiple-instance logistic regression: a bag's log odds are its soft maximum."""
    features = np.concatenate([bag.features for bag in bags])
    sizes = [len(bag.features) for bag in bags]
    starts, bag_indices = np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(bags)), sizes)
    targets, weights = np.array([(bag.is_positive, bag.weight) for bag in bags]).T
    ridge = np.array([0 if name.endswith("constant") else RIDGE for name in FEATURES])

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = SOFTMAX_SHARPNESS * features @ coefficients
        pooled = np.logaddexp.reduceat(scaled, starts)
        log_odds = pooled / SOFTMAX_SHARPNESS
        loss = weights @ (np.logaddexp(0, log_odds) - targets * log_odds)
        residuals = (weights * (sigmoid(log_odds) - targets))[bag_indices]
        gradient = (residuals * np.exp(scaled - pooled[bag_indices])) @ features
        return loss + ridge @ coefficients**2 / 2, gradient + ridge * coefficients

    bounds = [BOUNDS.get(name, (None, 0)) for name in FEATURES]
    options = {"ftol": 1e-10, "maxcor": 30}
    initial = np.zeros(len(FEATURES))
    return minimize(compute_loss_and_gradient, initial, jac=True, bounds=bounds, options=options).x


def predict_events(recording: Recording, coefficients: np.ndarray) -> Events:
    """Return the gestures that `HeadDetector` would report with `coefficients`."""
    scorer, events = load_bundled_scorer(), []
    for motion in recording.motions:
        candidates = refine_candidates(motion, coefficients)
        reported = [pair for pair in candidates if scorer.is_reported(*pair)]
        face_id = int(motion.frames.face_id[0])
        events += [
            replace(event, face_id=face_id) for event in build_gesture_events(motion, reported)
        ]
    return Events(filter(HeadDetector().is_large_enough, events))


def cross_validate_talk(recordings: list[Recording], bags: list[Bag]) -> Predictions:
    """Predict each `talk` video with coefficients that were fitted without it."""
    predictions = []
    for recording in recordings:
        if recording.set_name == "talk":
            training_bags = [bag for bag in bags if bag.recording_name != recording.name]
            predictions.append(
                (recording, predict_events(recording, fit_coefficients(training_bags)))
            )
    return predictions


def main() -> None:
    """Fit and save the coefficients, and print the scores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--score-only", action="store_true", help="keep the bundled coefficients")
    arguments = parser.parse_args()
    recordings = list(load_recordings(arguments.data, arguments.results))
    if arguments.score_only:
        coefficients = load_bundled_coefficients()
    else:
        bags = [bag for recording in recordings for bag in build_bags(recording)]
        coefficients = fit_coefficients(bags)
        named = dict(zip(FEATURES, coefficients, strict=True))
        np.savez(models.WEIGHTS_DIRECTORY / "gesture_refinement.npz", **named)
        print(", ".join(f"{name} {value:.2f}" for name, value in named.items()))
        held_out = cross_validate_talk(recordings, bags)
        for event_type in REFINED_TYPES:
            accuracy = compute_talk_accuracy(held_out, event_type)
            print(f"talk accuracy with each video left out: {event_type} {accuracy:.3f}")
    print_scores([(recording, predict_events(recording, coefficients)) for recording in recordings])


if __name__ == "__main__":
    main()
