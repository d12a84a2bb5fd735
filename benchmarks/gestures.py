"""Score the built-in head gestures, cross-validating the scorer over people.

    python -m benchmarks.gestures DATA WORK

WORK caches the videos' tracks. The network is the bundled one, trained on simulation only.
"""

import argparse
from pathlib import Path

import numpy as np

from mien.core.events import Events
from mien.evaluation.metrics import match_events
from mien.events.head_gestures import GESTURES
from training.gestures.scorer import fit_scorer, predict_events
from training.gestures.sets import LABELED_EVENT_TYPES, Clip, load_clips

FOLD_COUNT = 6  # one for each person in the conversations
SCORE_BINS = 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0
Predictions = list[tuple[Clip, Events]]


def cross_validate(clips: list[Clip]) -> tuple[Predictions, Predictions]:
    """Return each clip's candidate events, and those above the reporting threshold."""
    people = sorted({(clip.set_name, clip.person) for clip in clips})
    folds = [people.index((clip.set_name, clip.person)) % FOLD_COUNT for clip in clips]
    candidates, reported = [], []
    for fold in range(FOLD_COUNT):
        scorer = fit_scorer(
            [clip for clip, clip_fold in zip(clips, folds, strict=True) if clip_fold != fold]
        )
        for clip in (
            clip for clip, clip_fold in zip(clips, folds, strict=True) if clip_fold == fold
        ):
            events = predict_events(clip, scorer)
            accepted = [
                event for event in events if event.score >= scorer.get_min_score(event.trial_type)
            ]
            candidates.append((clip, events))
            reported.append((clip, Events(accepted)))
    return candidates, reported


def compute_event_f1(predictions: Predictions, set_name: str, event_type: str) -> float:
    """Return F1 against timed labels."""
    match_count = event_count = 0
    for clip, events in predictions:
        if clip.set_name == set_name:
            predicted, reference = (
                events.of_kind(event_type),
                clip.reference_events.of_kind(event_type),
            )
            match_count += len(match_events(predicted, reference))
            event_count += len(predicted) + len(reference)
    return 2 * match_count / event_count


def compute_clip_f1(predictions: Predictions, event_type: str) -> float:
    """Return F1 over clips, classifying each by its highest-scoring nod or shake."""
    match_count = event_count = 0
    for clip, events in predictions:
        if clip.set_name == "series":
            ranked = sorted(events.of_kind("nod", "shake"), key=lambda event: -event.score)
            is_predicted = bool(ranked) and ranked[0].trial_type == event_type
            is_true = clip.reference_events[0].trial_type == event_type
            match_count += is_predicted and is_true
            event_count += is_predicted + is_true
    return 2 * match_count / event_count


def print_calibration(predictions: Predictions) -> None:
    """Print the fraction of the conversations' events that the coders marked, by score."""
    scores, outcomes = [], []
    for clip, events in predictions:
        for event_type in GESTURES if clip.set_name == "conversation" else ():
            predicted = events.of_kind(event_type)
            reference = clip.reference_events.of_kind(event_type)
            matched = {event for event, _ in match_events(predicted, reference)}
            scores += [event.score for event in predicted]
            outcomes += [event in matched for event in predicted]
    bins = np.digitize(scores, SCORE_BINS)
    for index in range(1, len(SCORE_BINS)):
        is_in_bin = bins == index
        score, fraction = np.array([scores, outcomes])[:, is_in_bin].mean(1)
        print(f"score near {score:.2f}: {fraction:.2f} of {is_in_bin.sum()} were coded")


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    candidates, reported = cross_validate(load_clips(arguments.data, arguments.work / "gestures"))
    for event_type in LABELED_EVENT_TYPES["conversation"]:
        f1 = compute_event_f1(reported, "conversation", event_type)
        print(f"conversation {event_type} F1: {f1:.3f}")
    for event_type in ("nod", "shake"):
        print(f"series {event_type} F1: {compute_clip_f1(reported, event_type):.3f}")
        print(f"planted {event_type} F1: {compute_event_f1(reported, 'planted', event_type):.3f}")
    still = [events for clip, events in reported if clip.set_name == "still"]
    print(f"gestures in {len(still)} clips of people sitting still: {sum(map(len, still))}")
    print_calibration(candidates)


if __name__ == "__main__":
    main()
