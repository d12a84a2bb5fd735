"""A stage's output changes only together with its cache key."""

from dataclasses import replace

import golden_output as golden
import numpy as np
import pytest

from mien import events

STORED_OUTPUT = golden.StageOutput("1-abc", {"table.score": np.array([0.5, np.nan])})
CHANGED_OUTPUT = golden.StageOutput("1-abc", {"table.score": np.array([0.51, np.nan])})


@pytest.fixture
def golden_path(tmp_path):
    path = golden.get_golden_path("events", tmp_path)
    golden.save_golden_output(STORED_OUTPUT, path)
    return path


def test_output_matches_the_golden_output_of_its_cache_key():
    for stage, output in golden.compute_outputs().items():
        golden_output = golden.load_golden_output(golden.get_golden_path(stage))
        if message := golden.describe_unversioned_change(stage, output, golden_output):
            pytest.fail(message)
        assert output.cache_key == golden_output.cache_key, "run tests/golden/golden_output.py"


def test_threshold_change_of_two_percent_changes_the_output():
    detector = events.TiltDetector(tilt_degrees=1.02 * events.TiltDetector().tilt_degrees)
    actual = golden.convert_table("default", golden.compute_event_tables([detector])["default"])
    golden_arrays = golden.load_golden_output(golden.get_golden_path("events")).arrays
    assert any(golden.find_differences(actual, {name: golden_arrays[name] for name in actual}))


def test_update_refuses_a_changed_output_under_the_same_cache_key(golden_path):
    stored_bytes = golden_path.read_bytes()
    with pytest.raises(SystemExit, match=r"increment ALGORITHM_VERSIONS\['events'\]"):
        golden.update_golden_outputs({"events": CHANGED_OUTPUT}, golden_path.parent)
    assert golden_path.read_bytes() == stored_bytes


def test_update_stores_only_the_output_of_a_new_cache_key(golden_path):
    assert golden.update_golden_outputs({"events": STORED_OUTPUT}, golden_path.parent) == []
    output = replace(CHANGED_OUTPUT, cache_key="2-abc")
    assert golden.update_golden_outputs({"events": output}, golden_path.parent) == ["events"]
    stored_output = golden.load_golden_output(golden_path)
    assert stored_output.cache_key == "2-abc"
    assert stored_output.arrays["table.score"][0] == 0.51
