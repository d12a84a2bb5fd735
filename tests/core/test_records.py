"""The typed summary, `Face`, and interval operations."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import factories

import mien
from mien.core.face import Face
from mien.core.intervals import Interval, intersect_intervals, merge_intervals
from mien.core.summary import Summary

intervals = st.builds(
    lambda start, duration: Interval(start, start + duration), st.integers(0, 20), st.integers(1, 8)
)


def list_seconds(intervals):
    return [second for interval in intervals for second in range(interval.start, interval.end)]


@given(st.lists(intervals), st.lists(intervals))
def test_interval_operations_match_set_operations(first, second):
    first_seconds, second_seconds = set(list_seconds(first)), set(list_seconds(second))
    assert list_seconds(merge_intervals(first)) == sorted(first_seconds)
    intersection = intersect_intervals(first, second)
    assert list_seconds(intersection) == sorted(first_seconds & second_seconds)


@given(intervals, intervals)
def test_subtract_matches_set_difference(first, second):
    expected = set(list_seconds([first])) - set(list_seconds([second]))
    assert list_seconds(first.subtract(second)) == sorted(expected)


def test_summary_round_trips_with_its_key_order(tmp_path):
    content = factories.make_analysis(tmp_path / "v.mp4").summary
    assert json.dumps(Summary.from_dict(content).to_dict()) == json.dumps(content)
    assert list(content)[:3] == ["mien_version", "input", "settings"]


def test_keys_added_to_summary_survive_an_export(tmp_path):
    result = factories.make_analysis(tmp_path / "v.mp4")
    result.summary["site"] = {"room": 4}
    result.save(tmp_path / "out")
    mien.restore(tmp_path / "out", 0)
    assert json.loads((tmp_path / "out/summary.json").read_bytes())["site"] == {"room": 4}


@pytest.mark.parametrize("change", [{"frames": "many"}, {"faces": [3]}, {"settings": None}])
def test_summary_with_wrong_types_is_reported_as_damaged(change, tmp_path):
    result = factories.make_analysis(tmp_path / "v.mp4")
    result.save(tmp_path / "out")
    (tmp_path / "out/summary.json").write_text(json.dumps(result.summary | change))
    with pytest.raises(mien.MienError, match=r"summary\.json is damaged"):
        mien.load(tmp_path / "out")


def test_face_reads_gaze_and_action_units_from_signals():
    signals = {"gaze_pitch": 5.0, "gaze_yaw": -9.0, "au12_left": 0.25, "au12_right": 0.75}
    face = Face(np.zeros((68, 2)), np.zeros(68), np.eye(3), 1.0, signals=signals)
    assert face.gaze.tolist() == [5, -9]
    assert face.action_units["au12"] == face.get_curve_values()["au12"] == 0.5
    assert np.isnan([face.action_units["au04"], *replace(face, signals={}).gaze]).all()
