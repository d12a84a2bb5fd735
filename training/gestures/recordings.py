"""Load analyzed recordings with their gesture labels, and score detections against the labels."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import mien
from mien.core.events import Event, Events
from mien.evaluation.metrics import match_events
from mien.events.gesture_candidates import GESTURES
from mien.events.head_motion import Motion, extract_motions
from mien.io.codings import read_coding

# The label directory under DATA/eval of each result directory with timed labels.
TIMED_SETS = {
    "conversation": "conversation",
    "gestures": "gestures-planted",
    "three-quarter": "three-quarter",
    "profile": "profile",
}
SHOT_LABELS = {
    "Single Nod (Down)": "nod",
    "Repeated Nods (Down)": "nod",
    "Shake (repeated)": "shake",
    "Neutral/still": "still",
}
SHOT_MARGIN_SECONDS = 0.15
MIN_SHOT_FRACTION = 0.05  # of a shot that events must cover for it to count as detected


class Recording(NamedTuple):
    """The head motion in one result, and its labels.

    In `talk` and `series`, a reference event spans a whole shot or clip.
    """

    set_name: str
    name: str
    motions: list[Motion]
    reference: Events


Predictions = list[tuple[Recording, Events]]


def load_recordings(data_directory: Path, results_directory: Path) -> Iterator[Recording]:
    """Yield the results under `results_directory`, with labels from `data_directory`/eval."""
    for set_name, directory, reference in _iterate_labels(data_directory, results_directory):
        tracklets = mien.load(directory).tracks.stretches()
        motions = [motion for tracklet in tracklets for motion in extract_motions(tracklet)]
        yield Recording(set_name, directory.name, motions, reference)


def _iterate_labels(data: Path, results: Path) -> Iterator[tuple[str, Path, Events]]:
    def list_results(pattern: str) -> list[Path]:
        paths = sorted(results.glob(f"{pattern}/events.tsv"))
        if not paths:
            raise SystemExit(f"no result matches {results / pattern}")
        return [path.parent for path in paths]

    for set_name, label_directory in TIMED_SETS.items():
        for directory in list_results(f"{set_name}/*"):
            label_path = data / "eval" / label_directory / f"{directory.name}.tsv"
            yield set_name, directory, read_coding(label_path)
    for name, label in pd.read_csv(data / "eval/gesture-series/labels.tsv", sep="\t").to_numpy():
        yield "series", results / "series" / Path(name).stem, Events([Event(0, 60, label, 0, 1)])
    shots = pd.read_csv(results / "talk/shots.tsv", sep="\t", dtype={"video": str})
    for video, rows in shots.fillna({"face_id": -1}).groupby("video"):
        yield "talk", results / "talk" / video, Events(map(_convert_shot, rows.itertuples()))
    # These have no nod or shake labels, and are assumed to contain neither.
    patterns = {"zju": "blinks/zju*", "degraded-zju": "conditions/*/zju*", "families": "families/*"}
    for set_name, pattern in patterns.items():
        yield from ((set_name, directory, Events()) for directory in list_results(pattern))


def _convert_shot(row) -> Event:
    onset, duration = row.onset + SHOT_MARGIN_SECONDS, row.duration - 2 * SHOT_MARGIN_SECONDS
    return Event(onset, duration, SHOT_LABELS.get(row.head, "other"), int(row.face_id), 1)


def compute_talk_accuracy(predictions: Predictions, event_type: str) -> float:
    """Return the balanced accuracy over the shots that are labeled nod, shake or still."""
    outcomes = {True: [], False: []}
    for recording, events in predictions:
        for shot in recording.reference.of_kind(*set(SHOT_LABELS.values())):
            overlaps = map(shot.overlap, events.of_kind(event_type).of_face(shot.face_id))
            seconds = sum(max(overlap, 0) for overlap in overlaps)
            is_detected = seconds >= MIN_SHOT_FRACTION * shot.duration
            outcomes[shot.trial_type == event_type].append(is_detected)
    return (np.mean(outcomes[True]) + 1 - np.mean(outcomes[False])) / 2


def _compute_clip_f1(predictions: Predictions, event_type: str) -> float:
    """Return F1 by clip, where a clip takes the type of its highest-scoring nod or shake."""
    hit_count = total = 0
    for recording, events in predictions:
        best = max(events.of_kind("nod", "shake"), key=lambda event: event.score, default=None)
        is_predicted = best is not None and best.trial_type == event_type
        is_labeled = recording.reference[0].trial_type == event_type
        hit_count += is_predicted and is_labeled
        total += is_predicted + is_labeled
    return 2 * hit_count / total


def _compute_timed_f1(predictions: Predictions, event_type: str) -> float:
    hit_count = total = 0
    for recording, events in predictions:
        predicted, reference = events.of_kind(event_type), recording.reference.of_kind(event_type)
        hit_count += len(match_events(predicted, reference))
        total += len(predicted) + len(reference)
    return 2 * hit_count / total


def _count_events(predictions: Predictions, event_type: str) -> int:
    return sum(len(events.of_kind(event_type)) for _, events in predictions)


def print_scores(predictions: Predictions) -> None:
    """Print the scores of each data set in `predictions`."""
    metrics = dict.fromkeys(TIMED_SETS, ("F1", _compute_timed_f1))
    metrics |= {"series": ("F1", _compute_clip_f1), "talk": ("accuracy", compute_talk_accuracy)}
    for set_name in dict.fromkeys(recording.set_name for recording, _ in predictions):
        subset = [pair for pair in predictions if pair[0].set_name == set_name]
        metric_name, compute_metric = metrics.get(set_name, ("count", _count_events))
        event_types = GESTURES if set_name == "conversation" else ("nod", "shake")
        scores = (f"{name} {compute_metric(subset, name):.3g}" for name in event_types)
        print(f"{set_name} {metric_name}: {', '.join(scores)}")
