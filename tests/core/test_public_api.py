"""The extension points of the public API: tracks from arrays, custom detectors and thresholds."""

import json
from dataclasses import dataclass

import numpy as np
import pympi
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mien
from mien.demo.scripts import ScriptedEvent, synthesize_motion
from mien.identity.people import Choice
from mien.media.video import Video

TIME = np.arange(300) / 30
SCRIPT = [ScriptedEvent("blink", 1, 0.8), ScriptedEvent("nod", 4, 1.2, degrees=10, cycles=2)]


@dataclass(frozen=True)
class LeanDetector(mien.Detector):
    """Detects the interval from the was_selected to the last frame whose roll exceeds `degrees`."""

    degrees: float = 9.0
    kinds = ("lean",)

    def find(self, stretch):
        assert stretch.points.shape[1:] == (68, 2)
        times = stretch.time[stretch.curve("roll") - stretch.curve("roll")[0] > self.degrees]
        return [mien.Event(times[0], times[-1] - times[0], "lean", 0, 1.0)] if len(times) else []


def list_event_types(events):
    return [event.trial_type for event in events]


@given(st.randoms(use_true_random=False))
def test_from_arrays_accepts_rows_in_any_order(random):
    pose, openness = synthesize_motion(SCRIPT, TIME)
    rows = np.array(random.sample(range(600), 600))
    tracks = mien.Tracks.from_arrays(
        time=np.tile(TIME, 2)[rows],
        pose=np.r_[pose, 0 * pose][rows],
        openness=np.r_[0 * openness + 0.7, 0.7 * openness][rows],
        face_id=np.repeat([3, 5], 300)[rows],
    )
    predicted = mien.find_events(tracks)
    assert [(event.trial_type, event.face_id) for event in predicted] == [("blink", 5), ("nod", 3)]


def test_nan_rows_split_tracklets():
    pose = synthesize_motion(SCRIPT, TIME)[0]
    pose[30:60] = np.nan
    tracks = mien.Tracks.from_arrays(TIME, pose)
    assert [len(tracklet) for tracklet in tracks.stretches()] == [30, 240]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"time": [0, 1], "pose": np.zeros((3, 2))}, r"pose has the shape \(3, 2\)"),
        ({"time": [0, 0], "openness": [1, 1]}, "two rows at the same time"),
        ({"time": [0, np.nan]}, "time must have at least one row"),
        ({"time": ["soon"]}, "not an array of numbers"),
        ({"time": [0], "face_id": [0.5]}, "face_id must contain only integers"),
    ],
)
def test_from_arrays_rejects_invalid_arguments(arrays, message):
    with pytest.raises(mien.MienError, match=message):
        mien.Tracks.from_arrays(**arrays)


def test_detector_threshold_is_configurable():
    tracks = mien.Tracks.from_arrays(TIME, *synthesize_motion(SCRIPT, TIME))
    strict = mien.events.EyeDetector(longest_blink_seconds=0.5)
    assert list_event_types(mien.find_events(tracks)) == ["blink", "nod"]
    assert list_event_types(mien.find_events(tracks, detectors=[strict])) == ["eyes_closed", "nod"]


def test_custom_detector_reaches_every_output(demo_clip, tmp_path):
    result = mien.analyze(demo_clip, detectors=[LeanDetector()])
    result.save(tmp_path)
    (lean,) = mien.load(tmp_path).events.of_kind("lean")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["faces"][0]["counts"]["lean"] == 1
    assert summary["settings"]["detectors"] == [{"class": "LeanDetector", "degrees": 9.0}]
    document = pympi.Eaf(str(tmp_path / "demo.eaf"))
    assert len(document.get_annotation_data_for_tier("face0_lean")) == 1
    assert '"lean"' in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "lean" in [label.get_text() for label in result.plot().axes[0].get_yticklabels()]
    with Video(demo_clip) as video:
        (live,) = mien.Events(mien.watch(video, detectors=[LeanDetector()])).of_kind("lean")
    assert (live.onset, live.end) == pytest.approx((lean.onset, lean.end), abs=0.05)


@pytest.mark.parametrize("detector", [LeanDetector, print])
def test_non_detector_is_rejected(detector):
    with pytest.raises(mien.MienError, match=r"subclass of mien\.Detector"):
        mien.analyze("unread.mp4", detectors=[detector])


def test_slicing_and_adding_events_returns_events():
    events = mien.Events(scripted.to_event() for scripted in SCRIPT)
    assert events[1:].table.trial_type.tolist() == ["nod"]
    assert list_event_types(events[::-1]) == ["nod", "blink"]
    assert (events[1:] + events[:1]).of_kind("blink", "nod") == events


def test_selected_face_changes_only_for_a_clearly_larger_face():
    positions, was_selected = np.array([[10, 10, 50], [90, 10, 55.0]]), np.array([True, False])
    assert Choice(largest=True).of_frame(positions, was_selected) == [0]
    assert Choice(largest=True).of_frame(positions, ~was_selected) == [1]
    assert Choice(largest=True).of_frame(positions * [[1], [1.2]], was_selected) == [1]
    assert Choice(region=(80, 0, 20, 20)).of_frame(positions, was_selected) == [0, 1]


def test_event_equality_treats_nan_as_equal():
    def make_blink(onset):
        return mien.Event(onset, 0.2, "blink", 0, 1.0, amplitude=float("nan"))

    assert make_blink(1) == make_blink(1)
    assert len({make_blink(1), make_blink(1), make_blink(2)}) == 2
