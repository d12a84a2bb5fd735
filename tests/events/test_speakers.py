"""Speech is attributed over a whole recording, by lips, learned voices and microphones."""

import numpy as np
import pytest
from support.synthetic_speech import TIME, assert_speech, make_conversation, synthesize_envelope

import mien
from mien.io.track_files import load_tracks, save_tracks
from mien.media.audio import SAMPLE_RATE, read_audio_blocks
from mien.media.voice_meter import VoiceMeter

FIRST = synthesize_envelope([(1, 9), (21, 25)], 0)
SECOND = synthesize_envelope([(11, 19), (27, 31)], 1)
TURNS = [(0, 1, 9), (1, 11, 19), (0, 21, 25), (1, 27, 31)]


def test_speech_stays_with_a_hidden_mouth_and_an_absent_face(tmp_path):
    tracks = make_conversation([np.where(TIME > 20, np.nan, FIRST), SECOND], [FIRST, SECOND])
    save_tracks(tracks.keeping((tracks.face_id == 0) | (tracks.time < 26)), tmp_path / "t.npz")
    assert_speech(mien.find_events(load_tracks(tmp_path / "t.npz")), TURNS)


def test_unknown_voice_is_not_assigned_to_a_hidden_mouth():
    mouths = [np.where(TIME > 32, np.nan, mouth) for mouth in (FIRST, SECOND)]
    tracks = make_conversation(mouths, [FIRST, SECOND, synthesize_envelope([(34, 38)], 2)])
    assert_speech(mien.find_events(tracks), TURNS)


@pytest.mark.parametrize("scale", [0.5, 2])
def test_attribution_does_not_depend_on_the_scale_of_the_lips(scale):
    tracks = make_conversation([scale * FIRST, scale * SECOND], [FIRST, SECOND])
    assert_speech(mien.find_events(tracks), TURNS)


@pytest.mark.parametrize("gain", [0.1, 1])
def test_microphones_separate_simultaneous_speech(gain):
    second = SECOND + synthesize_envelope([(22, 24)], 3)
    channels = [gain * (second + 0.1 * FIRST), FIRST + 0.1 * second, 0 * TIME]
    events = mien.find_events(make_conversation([FIRST, second], [FIRST, second], channels))
    assert_speech(events, [*TURNS[:3], (1, 22, 24), TURNS[3]])


def test_shared_microphone_is_nobodys_own():
    third = synthesize_envelope([(33, 39)], 2)
    channels = [FIRST + SECOND + 0.1 * third, third + 0.1 * (FIRST + SECOND)]
    voices = [FIRST, SECOND, third]
    events = mien.find_events(make_conversation(voices, voices, channels))
    assert_speech(events, [*TURNS, (2, 33, 39)])


def test_rhythmic_noise_has_a_low_speech_probability():
    time = np.arange(9 * SAMPLE_RATE) / SAMPLE_RATE
    applause = np.random.default_rng(0).normal(0, 0.2, len(time)) * np.exp(-30 * (time % 0.25))
    probability = (
        VoiceMeter().add_blocks([applause]).sample_curves(TIME[:220])["speech_probability"]
    )
    assert probability.mean() < 0.1


@pytest.mark.parametrize(("gain", "block_count"), [(1, 1), (0.01, 1), (1, 200)])
def test_real_speech_has_a_high_probability(data, gain, block_count):
    samples = gain * np.concatenate(list(read_audio_blocks(data / "eval/speech/pair_0.mp4")))
    meter = VoiceMeter().add_blocks(np.array_split(samples, block_count))
    curves = meter.sample_curves(np.array([1.5, 4, 7, 10.5, 13]))
    assert (curves["speech_probability"] > 0.5).tolist() == [True, True, False, True, True]
