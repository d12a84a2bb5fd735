"""The recordings of a session get one clock, one owner for each voice, and each person once."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.synthetic_speech import assert_speech, make_conversation, synthesize_envelope

import mien
from mien.core.errors import MienError, MienWarning
from mien.pipeline import analysis
from mien.storage.directory import identify_input
from mien.study.synchronization import estimate_offsets

FIRST = synthesize_envelope([(3, 9), (21, 25)], 0)
SECOND = synthesize_envelope([(11, 19), (27, 31)], 1)
VOICES = [FIRST, SECOND]
MOUTHING = SECOND + synthesize_envelope([(3, 9)], 5)  # the lips move during the other's turn


@pytest.fixture
def analyze_cameras(tmp_path, monkeypatch):
    """Return a function that analyses tracks by camera name, with the lines of a sheet."""

    def analyze(cameras, *lines):
        def get_tracks(path, *_):
            return cameras[path.stem], identify_input(path)

        monkeypatch.setattr(analysis, "compute_tracks", get_tracks)
        for name in cameras:
            (tmp_path / f"{name}.mp4").write_text(name)
        (sheet := tmp_path / "sheet.csv").write_text("\n".join(lines))
        paths = [tmp_path / f"{name}.mp4" for name in cameras]
        options = {"jobs": 1, "recordings": sheet if lines else None}
        corpus = mien.analyze_all(paths, tmp_path / "results", **options)
        assert corpus.error_messages == []
        return corpus

    return analyze


@settings(max_examples=5)
@given(st.integers(0, 400))
def test_offset_is_recovered(frame_count):
    offset = frame_count / 25
    recordings = [make_conversation([FIRST], VOICES, start=start) for start in (offset, 0)]
    assert estimate_offsets(recordings, [None, None]) == pytest.approx([offset, 0], abs=0.02)
    assert estimate_offsets(recordings, [50, None]) == pytest.approx([50, 50 - offset], abs=0.02)


def test_voice_has_one_owner_until_the_session_is_dissolved(analyze_cameras, tmp_path):
    cameras = {
        "a": make_conversation([FIRST], VOICES),
        "b": make_conversation([MOUTHING], VOICES, start=1.32),
    }
    corpus = analyze_cameras(cameras, "Video;Names;Session;Group", "a;Ada;s;x", "b;Bo;s;x")
    assert corpus.outcomes[1].summary.session.offset == pytest.approx(1.32, abs=0.02)
    events = mien.load(corpus.directory / "b").events.shifted(1.32)
    assert_speech(events, [(0, 11, 19), (0, 27, 31)])
    turns = mien.turns(corpus.directory)
    assert turns.person.tolist() == ["Ada", "Bo", "Ada", "Bo"]
    assert turns.gap[1:].tolist() == pytest.approx([2, 2, 2], abs=0.4)
    assert set(mien.rates(corpus.directory, by="group").group) == {"x"}
    assert all(outcome.skipped for outcome in analyze_cameras(cameras).outcomes)
    analyze_cameras(cameras, "input,names", "a,Ada", "b,Bo")
    assert "session" not in mien.load(corpus.directory / "b").summary
    assert set(mien.turns(corpus.directory).session) == {"a.mp4", "b.mp4"}


def test_person_in_two_cameras_counts_once(analyze_cameras):
    wide = make_conversation(VOICES, VOICES)
    cameras = {
        "wide": wide.keeping((wide.face_id == 0) | (wide.time < 20)),
        "close": make_conversation([SECOND], VOICES, start=10),
    }
    results = analyze_cameras(cameras, "input,session,offset", "wide,s,0", "close,s,10").directory
    assert mien.turns(results).person.tolist() == ["wide.mp4/face0", "close.mp4/face0"] * 2
    rates = mien.rates(results).query("trial_type == 'speaking'")
    np.testing.assert_allclose(
        rates[["count", "seconds_observed"]].astype(float), [[2, 40]] * 2, 0.01
    )
    assert mien.follows(results, "speaking", "speaking").events.tolist() == [2, 2]


def test_unrelated_sound_gives_no_offset(analyze_cameras):
    other = synthesize_envelope([(2, 30)], 7)
    cameras = {
        "a": make_conversation([FIRST], VOICES),
        "b": make_conversation([other], [other], start=1),
    }
    with pytest.warns(MienWarning, match="shares no clear sound"):
        results = analyze_cameras(cameras, "input,session", "a,s", "b,s").directory
    with pytest.warns(MienWarning, match="has no offset"):
        assert set(mien.turns(results).session) == {"a.mp4", "b.mp4"}


def test_sheet_without_a_row_for_an_input_is_refused(analyze_cameras):
    with pytest.raises(MienError, match=r"has no row for .*a\.mp4 .*no recording 'x'"):
        analyze_cameras({"a": None}, "input,session", "x,s")
