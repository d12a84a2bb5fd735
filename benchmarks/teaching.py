"""Train on half of the people in a labelled set and test on the other half, in both directions.

python -m benchmarks.teaching DATA
"""

import argparse
import time
import warnings
from collections import Counter
from pathlib import Path

import mien
from mien.evaluation.metrics import match_events
from mien.io.codings import read_coding

SETS = {
    "conversation": ("nod", "shake", "up_nod", "turn", "forward", "backward"),
    "signing": ("brow_raise", "chin_up", "head_forward", "nod"),
}
SHORT_TRAINING_SECONDS = 100  # for each of three people: five minutes in total


def get_person(table: Path) -> str:
    """Return the id of the person in `table`."""
    return table.name.split("_")[0]


def score_set(directory: Path, labels: tuple[str, ...], seconds: float | None = None) -> str:
    """Format each label's F1. With `seconds`, train on only that much of one file per person."""
    tables = sorted(directory.glob("*.csv"))
    people = sorted(set(map(get_person, tables)))
    match_counts, event_counts, cpu_seconds, minutes = Counter[str](), Counter[str](), 0.0, 0.0
    for half in (people[::2], people[1::2]):
        train_tables = [table for table in tables if get_person(table) in half]
        test_tables = [table for table in tables if table not in train_tables]
        if seconds:
            train_tables = [
                next(table for table in train_tables if get_person(table) == name) for name in half
            ]
        started = time.process_time()
        teaching = mien.teach(train_tables, directory, end=seconds)
        cpu_seconds += (time.process_time() - started) / 2
        minutes += teaching.labeled_seconds / 120
        for table in test_tables:
            events = mien.analyze(table, detectors=[teaching.classifier]).events
            coding = read_coding(table.with_suffix(".tsv"))
            for label in labels:
                predicted, reference = events.of_kind(label), coding.of_kind(label)
                match_counts[label] += len(match_events(predicted, reference))
                event_counts[label] += len(predicted) + len(reference)
    f1 = {label: 2 * match_counts[label] / event_counts[label] for label in labels}
    scores = ", ".join(f"{label} {value:.3f}" for label, value in f1.items())
    return f"{directory.name}, taught on {minutes:.0f} minutes in {cpu_seconds:.1f} s: {scores}"


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    sets = parser.parse_args().data / "eval"
    warnings.simplefilter("ignore", mien.MienWarning)  # the conversations have no landmarks
    for name, labels in SETS.items():
        print(score_set(sets / name, labels), flush=True)
    print(score_set(sets / "conversation", SETS["conversation"], SHORT_TRAINING_SECONDS))


if __name__ == "__main__":
    main()
