"""Turns, backchannels and gaps, and the conversational roles of `mien rates`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.synthetic_study import FRAME_RATE, make_events, save_result

import mien
from mien.statistics.turns import Turn, find_turns


def make_speech(face_id, *intervals):
    return [mien.Event(start, end - start, "speaking", face_id, 0.9) for start, end in intervals]


def test_turns_have_gaps_overlaps_and_backchannels(tmp_path):
    speech = make_speech(0, (1, 5), (6, 9), (11.5, 14), (30, 32))
    speech += make_speech(1, (2, 2.5), (5.2, 5.6), (9.25, 12), (14.5, 15))
    table = mien.turns(save_result(tmp_path, "a", speech, names="Ann,Bo"))
    assert table.astype(object).fillna("").values.tolist() == [
        ["a.mp4", "Ann", 1, 8, "turn", "", ""],
        ["a.mp4", "Bo", 2, 0.5, "backchannel", "Ann", ""],
        ["a.mp4", "Bo", 5.2, 0.4, "backchannel", "Ann", ""],
        ["a.mp4", "Bo", 9.25, 2.75, "turn", "Ann", 0.25],
        ["a.mp4", "Ann", 11.5, 2.5, "turn", "Bo", -0.5],
        ["a.mp4", "Bo", 14.5, 0.5, "turn", "Ann", 0.5],
        ["a.mp4", "Ann", 30, 2, "turn", "Bo", 15],
    ]


def test_person_in_two_cameras_has_each_turn_once(tmp_path):
    save_result(tmp_path, "one", make_speech(0, (8, 12)), positions=[(100, 80)], names="A")
    speech = make_speech(0, (1, 5)) + make_speech(1, (6, 9))
    results = save_result(tmp_path, "two", speech, names="A,B")
    (tmp_path / "clocks.csv").write_text("input,offset,session\none,0,s\ntwo,7,s\n")
    table = mien.turns(results, recordings=tmp_path / "clocks.csv")
    assert table[["session", "person", "onset"]].values.tolist() == [["s", "A", 8], ["s", "B", 13]]


def test_recording_without_speech_gives_an_empty_table(tmp_path):
    with pytest.warns(mien.MienWarning, match="no speaking events"):
        assert mien.turns(save_result(tmp_path, "a", [])).empty


@given(st.lists(st.tuples(st.floats(0, 30), st.floats(0.1, 4), st.sampled_from("ABC"))))
def test_each_utterance_is_in_exactly_one_turn_of_its_person(rows):
    utterances = [Turn(onset, onset + duration, person) for onset, duration, person in rows]
    turns = find_turns(utterances)
    for utterance in utterances:
        own_turns = [turn for turn in turns if turn.person == utterance.person]
        assert (
            sum(turn.onset <= utterance.onset <= utterance.end <= turn.end for turn in own_turns)
            == 1
        )


def get_nod_roles(results):
    table = mien.rates(results, by_speech=True).query("face_id == 0 and trial_type == 'nod'")
    return {
        row.role: (row.count, round(row.seconds_observed))
        for row in table.fillna({"count": 0}).itertuples()
    }


def test_listening_requires_another_speaker(tmp_path):
    events = make_speech(0, (0, 10)) + make_speech(1, (8, 30)) + make_events("nod", [9, 20, 25, 40])
    roles = get_nod_roles(save_result(tmp_path, "a", events))
    assert roles == {"speaking": (1, 10), "listening": (2, 20), "silence": (1, 30)}


def test_off_screen_voice_counts_as_listening(tmp_path):
    time = np.arange(60 * FRAME_RATE) / FRAME_RATE
    is_voiced = (abs(time - 20) < 10) & (time % 0.4 < 0.3)
    audio = {"loudness": np.where(is_voiced, -20.0, -60.0), "voicing": 0.9 * is_voiced}
    results = save_result(tmp_path, "a", make_events("nod", [20, 40]), [(100, 80)], **audio)
    assert get_nod_roles(results) == {"speaking": (0, 0), "listening": (1, 20), "silence": (1, 40)}


def test_role_is_unknown_without_audio_or_another_face(tmp_path):
    results = save_result(tmp_path, "a", make_events("nod", [20]), [(100, 80)])
    assert get_nod_roles(results)["unknown"] == (1, 60)
