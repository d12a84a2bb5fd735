"""Each score on the public evaluation sets stays within a limit, set just beyond its last value."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK_PATH = Path(__file__).parents[1] / "benchmarks/accuracy.py"
MINIMUM_SCORES = {
    "blinks": {"blink F1": 0.975},
    "gestures": {"planted nod F1": 0.97, "planted shake F1": 0.97},
    "sides": {"three-quarter F1": 0.95, "profile F1": 0.9},
    "series": {"series nod F1": 0.93, "series shake F1": 0.97},
    "conversation": {
        "conversation nod F1": 0.43,
        "conversation shake F1": 0.4,
        "conversation up_nod F1": 0.29,
        "conversation turn F1": 0.25,
    },
    "signing": {"brow raise F1": 0.8},
    "speech": {"speaking F1": 0.9},
    "smiles": {"smile accuracy": 0.94},
    "poses": {"poses found": 0.99},
    "tracking": {"coverage david": 0.99, "coverage faceocc2": 0.97},
}
MAXIMUM_ERRORS = {
    "blinks": {"gestures in still clips": 1},
    "gestures": {"face events in planted clips": 0, "pose RMS": 0.33, "jitter": 0.03},
    "landmarks": {"landmark error": 2.96},
    "gaze": {"gaze error": 4.8},
    "poses": {"pose error": 5.1},
    "tracking": {"extra faces david": 0.005, "extra faces faceocc2": 0.005},
}


def find_violations(scores, minimums, maximums):
    """Return the metrics that are beyond their limit, NaN, not reported, or without a limit."""
    satisfied = {name for name in scores.keys() & minimums if scores[name] >= minimums[name]}
    satisfied |= {name for name in scores.keys() & maximums if scores[name] <= maximums[name]}
    return sorted({*scores, *minimums, *maximums} - satisfied)


@pytest.mark.parametrize("part", MINIMUM_SCORES | MAXIMUM_ERRORS)
def test_scores_are_within_their_limits(data, part):
    command = [sys.executable, BENCHMARK_PATH, data, part]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = (line.split(": ") for line in output.splitlines())
    scores = {name: float(value) for name, value in rows}
    minimums, maximums = MINIMUM_SCORES.get(part, {}), MAXIMUM_ERRORS.get(part, {})
    assert find_violations(scores, minimums, maximums) == [], output


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"F1": 0.9, "error": 1}, []),
        ({"F1": 0.89, "error": 1.1}, ["F1", "error"]),
        ({"F1": float("nan"), "error": float("nan")}, ["F1", "error"]),
        ({"F1": 0.9}, ["error"]),
        ({"F1": 0.9, "renamed error": 0}, ["error", "renamed error"]),
    ],
)
def test_missing_renamed_or_nan_metric_is_a_violation(scores, expected):
    assert find_violations(scores, {"F1": 0.9}, {"error": 1}) == expected
