"""Smiles, brow raises and speech, in synthetic curves and audio."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mien
from mien.demo.scripts import ScriptedEvent, synthesize_expression
from mien.events.audio_lag import estimate_audio_lag
from mien.media.audio import SAMPLE_RATE
from mien.media.voice_meter import VoiceMeter

TIME = np.arange(360) / 30
AUDIO_TIME = np.arange(12 * SAMPLE_RATE) / SAMPLE_RATE


def list_intervals(events):
    return [(event.trial_type, event.face_id, event.onset, event.end) for event in events]


def approximate_interval(event_type, face_id, onset, end):
    return event_type, face_id, pytest.approx(onset, abs=0.25), pytest.approx(end, abs=0.25)


@given(
    st.sampled_from(["smile", "brow_raise"]),
    st.floats(0.8, 7),
    st.floats(0, 0.3),
    st.sampled_from([10, 25, 60]),
)
def test_rise_above_any_baseline_gives_one_event(event_type, duration, baseline, rate):
    time = np.arange(12 * rate) / rate
    noise = np.random.default_rng(0).normal(0, 0.02, len(time))
    peak = 0.9 if event_type == "smile" else baseline + 0.6
    envelope = synthesize_expression([ScriptedEvent(event_type, 2, duration)], event_type, time)
    curve = baseline + (peak - baseline) * envelope + noise
    events = mien.find_events(mien.Tracks.from_arrays(time, **{event_type: curve}))
    assert list_intervals(events) == [approximate_interval(event_type, 0, 2, 2 + duration)]
    assert events[0].strength == pytest.approx(peak, abs=0.07)


@pytest.mark.parametrize(
    "smile",
    [
        pytest.param(0.6 + 0 * TIME, id="a face that looks like a smile at rest"),
        pytest.param(0.9 * (abs(TIME - 5) < 0.12), id="a wide vowel"),
        pytest.param(0.4 * (abs(TIME - 5) < 1), id="below 0.5"),
        pytest.param(np.where(abs(TIME - 5) < 1, np.nan, 0.1), id="occluded"),
    ],
)
def test_non_smile_curves_give_no_event(smile):
    assert mien.find_events(mien.Tracks.from_arrays(TIME, smile=smile)) == ()


def test_smile_that_fills_a_short_shot_is_detected_during_speech():
    time = TIME[:75]
    lips = 0.25 * synthesize_syllables(time, 0, 3, 0)
    tracks = mien.Tracks.from_arrays(time, smile=0.85 + 0 * time, mouth_open=lips)
    smiles = mien.find_events(tracks).of_kind("smile")
    assert list_intervals(smiles) == [approximate_interval("smile", 0, 0, 2.5)]


def test_smile_is_not_split_by_a_brief_occlusion():
    smile = np.where(abs(TIME - 5) < 0.12, np.nan, 0.1 + 0.85 * (abs(TIME - 5) < 1))
    smiles = mien.find_events(mien.Tracks.from_arrays(TIME, np.zeros((len(TIME), 3)), smile=smile))
    assert list_intervals(smiles) == [approximate_interval("smile", 0, 4, 6)]


def synthesize_syllables(time, start, end, seed):
    """Return an irregular envelope of about 4 Hz between `start` and `end`."""
    beats = start + np.r_[0, np.random.default_rng(seed).uniform(0.17, 0.36, 60).cumsum()]
    envelope = np.sin(np.pi * np.interp(time, beats, np.arange(len(beats)))) ** 2
    return envelope * (time < end)


def synthesize_voice(envelope, noise_level=0.002):
    pitch = sum(np.sin(2 * np.pi * 140 * n * AUDIO_TIME) / n for n in range(1, 9))
    return 0.2 * envelope**2 * pitch + np.random.default_rng(0).normal(
        0, noise_level, len(AUDIO_TIME)
    )


def build_tracks(mouths, audio):
    time = np.repeat(TIME, len(mouths))
    face_id = np.tile(np.arange(len(mouths)), len(TIME))
    tracks = mien.Tracks.from_arrays(time, face_id=face_id, mouth_open=0.25 * np.ravel(mouths, "F"))
    meter = VoiceMeter().add_blocks(np.array_split(audio.astype(np.float32), 37))
    curves = meter.sample_curves(time)
    del curves["speech_probability"]  # the model does not take a synthetic buzz for speech
    return tracks.with_curves(curves)


def detect_intervals(mouths, audio):
    return list_intervals(mien.find_events(build_tracks(mouths, audio)))


@pytest.mark.parametrize("lag", [-0.4, 0, 0.5])
def test_constant_audio_lag_is_compensated(lag):
    mouths = [synthesize_syllables(TIME, 2, 9, 0)]
    audio = synthesize_voice(synthesize_syllables(AUDIO_TIME - lag, 2, 9, 0))
    assert estimate_audio_lag(build_tracks(mouths, audio)) == pytest.approx(lag, abs=0.04)
    assert detect_intervals(mouths, audio) == [approximate_interval("speaking", 0, 2, 9)]


def test_mouthing_to_tonal_music_is_not_speech():
    chord = sum(np.sin(2 * np.pi * hertz * AUDIO_TIME) for hertz in (440, 660, 880))
    music = chord * (0.02 + 0.1 * synthesize_syllables(AUDIO_TIME, 2, 6, 0))
    assert detect_intervals([synthesize_syllables(TIME, 2, 6, 0)], music) == []


def test_off_screen_voice_is_assigned_to_nobody():
    lips = synthesize_syllables(TIME, 1, 4, 0) + synthesize_syllables(TIME, 7, 10, 1)
    voices = synthesize_syllables(AUDIO_TIME, 1, 4, 0) + synthesize_syllables(AUDIO_TIME, 7, 10, 2)
    intervals = detect_intervals([lips], synthesize_voice(voices))
    assert intervals == [approximate_interval("speaking", 0, 1, 4)]


@pytest.mark.parametrize("speaker", [0, 1])
def test_voice_is_assigned_to_the_correlated_face(speaker):
    mouths = [synthesize_syllables(TIME, 2, 6, seed) for seed in range(2)]
    intervals = detect_intervals(
        mouths, synthesize_voice(synthesize_syllables(AUDIO_TIME, 2, 6, speaker))
    )
    assert intervals == [approximate_interval("speaking", speaker, 2, 6)]


def test_only_long_pauses_split_speech():
    def synthesize_speech(time):
        return (
            synthesize_syllables(time, 1, 3, 0)
            + synthesize_syllables(time, 3.1, 5, 1)
            + synthesize_syllables(time, 6, 8, 2)
        )

    assert detect_intervals(
        [synthesize_speech(TIME)], synthesize_voice(synthesize_speech(AUDIO_TIME))
    ) == [
        approximate_interval("speaking", 0, 1, 5),
        approximate_interval("speaking", 0, 6, 8),
    ]


def test_speech_with_audio_requires_both_lips_and_voice():
    lips, envelope = synthesize_syllables(TIME, 2, 6, 0), synthesize_syllables(AUDIO_TIME, 2, 6, 0)
    assert detect_intervals([lips], synthesize_voice(0 * envelope)) == []
    assert detect_intervals([0 * lips], synthesize_voice(envelope)) == []
    assert (
        detect_intervals([lips], np.random.default_rng(0).normal(0, 0.002 + 0.1 * envelope)) == []
    )


def test_speech_without_audio_is_detected_from_lips():
    yawn = synthesize_expression([ScriptedEvent("yawn", 8, 2)], "yawn", TIME)
    intervals = detect_intervals([synthesize_syllables(TIME, 2, 6, 0) + 3 * yawn], 0 * AUDIO_TIME)
    assert intervals == [approximate_interval("speaking", 0, 2, 6)]


@pytest.mark.parametrize(("opening", "count"), [(0.05, 0), (0.12, 1)])
def test_speech_without_audio_requires_a_minimum_opening(opening, count):
    mouth = opening * (np.sin(2 * np.pi * 3 * TIME) > 0) * (abs(TIME - 4) < 1.5)
    still = np.zeros((len(TIME), 3))
    events = mien.find_events(mien.Tracks.from_arrays(TIME, still, mouth_open=mouth))
    assert len(events.of_kind("speaking")) == count


def test_lip_noise_from_head_rotation_is_not_speech():
    oscillation = np.sin(2 * np.pi * 3 * TIME) * (abs(TIME - 4) < 1.5)
    mouth = 0.1 + 0.05 * oscillation
    for degrees, count in ((0, 1), (6, 0)):
        pose = np.outer(oscillation, (degrees, 0, 0))
        events = mien.find_events(mien.Tracks.from_arrays(TIME, pose, mouth_open=mouth))
        assert len(events.of_kind("speaking")) == count


def test_voice_meter_measures_loudness_and_ignores_non_finite_samples():
    tone = np.sqrt(2) * 0.1 * np.sin(2 * np.pi * 1000 * AUDIO_TIME[:16_000])
    meter = VoiceMeter().add_blocks(
        [tone, np.full(1600, np.nan), np.full(1600, np.inf), np.empty(0)]
    )
    curves = meter.sample_curves(np.array([0.5, 1.15, 5]))
    assert (curves["loudness"][0], curves["voicing"][0]) == pytest.approx((-20, 1), abs=0.1)
    assert np.isfinite(curves["loudness"]).tolist() == [True, True, False]


@pytest.mark.parametrize("name", ["bbaf2n", "lwbsza", "swiz3n"])
def test_real_sentence_gives_one_speech_event_and_no_smile(data, name):
    events = mien.analyze(data / f"clips/grid_{name}.mpg").events.of_kind("speaking", "smile")
    assert [event.trial_type for event in events] == ["speaking"]
