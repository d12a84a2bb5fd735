import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import factories

import mien
from mien.annotation.state import Coding, ReviewState
from mien.core.events import EVENT_TYPES, Event, Events
from mien.core.intervals import Interval, intersect_intervals
from mien.storage.editor import Editor
from mien.study.agreement import compare_coders

interval_lists = st.lists(
    st.lists(st.integers(0, 20), min_size=2, max_size=2).map(sorted), max_size=4
)


def make_nods(*intervals):
    return [Event(start, end - start, "nod", 0, 1.0) for start, end in intervals]


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("compare")
    factories.make_analysis(root / "v.mp4").save(root / "out")
    return root / "out"


def test_scores_equal_precomputed_values():
    agreement = mien.compare(
        make_nods((1.25, 2), (5, 6), (8, 9)), make_nods((1, 2), (3, 4)), end=10
    )
    (score,) = agreement.scores
    assert (score.precision, score.recall, score.f1) == pytest.approx((1 / 3, 1 / 2, 0.4))
    assert (score.onset_error, score.onset_bias) == (0.25, 0.25)
    expected_agreement = 0.275 * 0.2 + 0.725 * 0.8
    assert score.kappa == pytest.approx((0.675 - expected_agreement) / (1 - expected_agreement))
    assert [event.onset for event in (*agreement.missed, *agreement.extra)] == [3, 5, 8]


def test_matching_is_one_to_one_and_maximal():
    assert mien.compare(make_nods((0, 1), (1, 2)), make_nods((0, 2))).scores[0].matched == 1
    assert (
        mien.compare(make_nods((0.4, 2), (1.6, 2.4)), make_nods((0, 1), (1, 2))).scores[0].matched
        == 2
    )


@given(factories.event_lists, factories.event_lists)
def test_swapping_operands_swaps_precision_and_recall(first_input, second_input):
    forward = mien.compare(first_input, second_input, kinds=EVENT_TYPES, end=5).table[
        ["precision", "f1", "kappa"]
    ]
    backward = mien.compare(second_input, first_input, kinds=EVENT_TYPES, end=5).table[
        ["recall", "f1", "kappa"]
    ]
    np.testing.assert_allclose(forward, backward, atol=1e-9)
    assert mien.compare(first_input, first_input, kinds=EVENT_TYPES, end=5).missed == ()


def test_point_events_match_but_have_no_kappa():
    (score,) = mien.compare(make_nods((1, 2)), make_nods((1.05, 1.05))).scores
    assert score.f1 == 1 and np.isnan(score.kappa)


def test_events_of_different_faces_do_not_match():
    (nod,) = make_nods((1, 2))
    assert mien.compare([nod], [replace(nod, face_id=1)]).scores[0].matched == 0


def test_custom_labels_are_scored():
    predicted = [Event(1, 1, "lip_press", 0, 1), Event(5, 1, "lip_press", 0, 1)]
    reference = [Event(1, 1, "Lip press", 0, 1), Event(3, 1, "yawn", 0, 1)]
    agreement = mien.compare(predicted, reference)
    assert agreement.table.loc["lip_press", ["precision", "recall"]].tolist() == [0.5, 1]
    assert agreement.ignored == {"yawn": 1}
    assert mien.compare(predicted, reference, kinds=["yawn"]).table.recall.tolist() == [0]
    assert mien.compare(predicted, reference, {"yawn": "lip_press"}).table["coded"].tolist() == [2]


@given(interval_lists, interval_lists)
def test_interval_intersection_equals_set_intersection(first_input, second_input):
    def list_covered_seconds(intervals):
        return sorted({second for start, end in intervals for second in range(start, end)})

    sides = ([Interval(*bounds) for bounds in side] for side in (first_input, second_input))
    intersection = [interval[:2] for interval in intersect_intervals(*sides)]
    assert list_covered_seconds(intersection) == sorted(
        {*list_covered_seconds(first_input)} & {*list_covered_seconds(second_input)}
    )
    assert sum(end - start for start, end in intersection) == len(
        list_covered_seconds(intersection)
    )


@pytest.fixture
def study(tmp_path):
    """Two results. Both coders checked the first from 0.8 s on, and Ana alone the second."""
    for name in "a", "b":
        (source := tmp_path / f"{name}.mp4").write_text(name)
        factories.make_analysis(source).save(tmp_path / "out" / name)
    blink, nod, other_blink, shake = factories.EVENTS
    first = Events([blink, nod, replace(other_blink, review="rejected"), shake])
    second = Events([replace(nod, onset=1.25, duration=0.95, review="edited"), other_blink])
    for name, coder, coding in (
        ("a", None, Coding(first, (Interval(0, 4),))),
        ("a", "Ana", Coding(second, (Interval(0.8, 5),))),
        ("b", "Ana", Coding(second, (Interval(0, 5),))),
    ):
        edit = partial(ReviewState.with_coding, coder=coder, coding=coding)
        Editor(tmp_path / "out" / name).apply_edit(edit)
    return tmp_path / "out"


def get_counts(agreement):
    return {
        score.kind: (score.predicted_count, score.reference_count, score.matched)
        for score in agreement.scores
    }


def test_coders_are_scored_within_common_checked_intervals(study):
    agreement = compare_coders(study)
    expected = {"blink": (0, 1, 0), "nod": (1, 1, 1), "shake": (1, 0, 0), "all": (2, 2, 1)}
    assert get_counts(agreement) == expected
    assert agreement.table.onset_bias["nod"] == pytest.approx(-0.25)
    assert (agreement.intervals, agreement.seconds) == ([Interval(0.8, 4)], pytest.approx(2 * 3.2))
    by_file = mien.compare(study / "a", study / "a/coders/Ana.tsv")
    assert get_counts(by_file)["blink"] == expected["blink"] and by_file.span == (0.8, 4)


def test_detections_are_scored_without_corrections(study, run_cli):
    assert get_counts(compare_coders(study, ["mien", "ana"]))["all"] == (7, 4, 4)
    output = json.loads(run_cli("compare", study, "--json").stdout)
    assert output["sides"] == ["mien", "first"]
    assert [event["onset"] for event in output["extra"]] == [2.5] and not output["missed"]


def test_coders_without_common_checked_interval_need_bounds(study):
    with pytest.raises(mien.MienError, match="no interval is marked as checked by both"):
        compare_coders(study / "b")
    assert get_counts(compare_coders(study / "b", end=2.4))["all"] == (2, 1, 1)
    with pytest.raises(mien.MienError, match="name two of 'mien', 'first', 'Ana'"):
        compare_coders(study, ["first", "Ben"])


def test_labels_outside_the_console_encoding_are_escaped(result_directory, tmp_path):
    (reference := tmp_path / "José.csv").write_text("onset,label\n1.5,nod\n2,頷き\n", "utf-8")
    command = [sys.executable, "-m", "mien", "compare", result_directory, reference]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert b"Not scored: '\\u9837\\u304d' (1)" in output
