"""Head gestures in real recordings. The expected events are model-labelled."""

import pytest

import mien


def list_overlapping_types(events, start, end):
    return [event.trial_type for event in events if event.onset < end and event.end > start]


def test_speech_movements_give_no_false_gestures(data):
    events = mien.analyze(data / "eval/blinks/talking_face.webm").events
    assert "shake" not in list_overlapping_types(events, 31.9, 35)  # a drift
    assert "shake" not in list_overlapping_types(events, 161.3, 163)  # a laugh
    assert "nod" not in list_overlapping_types(events, 72.3, 73.5)  # a glance
    gestures = events.of_kind("nod", "shake", "up_nod", "turn", "tilt")
    assert len(list_overlapping_types(gestures, 49, 51)) <= 1  # a shift of posture


@pytest.mark.parametrize(("name", "onset"), [("expressions_d9.mp4", 17.6), ("acting.mp4", 16.3)])
def test_tilt_onset_matches_the_reference(data, name, onset):
    tilts = mien.analyze(data / "clips" / name).events.of_kind("tilt")
    assert [tilt.onset for tilt in tilts if tilt.end > 14] == [pytest.approx(onset, abs=0.3)]
