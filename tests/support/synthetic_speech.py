"""Tracks of synthetic conversations, with lips and audio measurements but no audio samples."""

from dataclasses import replace

import numpy as np
from support.synthetic_study import FACE_POINTS

import mien

TIME = np.arange(40 * 25) / 25


def synthesize_envelope(intervals, seed):
    """Return irregular syllables of about 4 Hz, from 0 to 1, within the (start, end) intervals."""
    beats = np.random.default_rng(seed).uniform(0.17, 0.36, 250).cumsum()
    envelope = np.sin(np.pi * np.interp(TIME, beats, np.arange(len(beats)))) ** 2
    return envelope * sum((start <= TIME) & (end > TIME) for start, end in intervals)


def convert_to_decibels(envelope):
    return 20 * np.log10(0.001 + 0.1 * envelope)


def make_conversation(mouths, voices, channels=(), start=0.0):
    """Return a face for each of `mouths`, and a distinct timbre for each of `voices`.

    The recording begins `start` seconds into `TIME`.
    """
    frames = np.repeat(np.flatnonzero(start <= TIME), len(mouths))
    face_id = np.arange(len(frames)) % len(mouths)
    random, total = np.random.default_rng(0), np.sum(voices, 0)
    is_speaking = np.array([np.convolve(voice, np.ones(5), "same") > 0 for voice in voices])
    cepstrum = is_speaking.T @ random.normal(size=(len(voices), 30))
    features = {"cepstrum": (cepstrum + random.normal(size=cepstrum.shape))[frames]}
    if len(channels):
        features["channel_levels"] = convert_to_decibels(np.transpose(channels))[frames]
    tracks = mien.Tracks.from_arrays(
        TIME[frames] - TIME[frames[0]],
        pose=np.zeros((len(frames), 3)),
        points=FACE_POINTS + np.c_[100 + 200 * face_id, 0 * face_id][:, None],
        face_id=face_id,
        mouth_open=0.25 * np.array(mouths)[face_id, frames],
        signals={
            "loudness": convert_to_decibels(total)[frames],
            "voicing": 0.9 * (total > 0)[frames],
            "speech_probability": 1.0 * is_speaking.any(0)[frames],
        },
    )
    return replace(tracks, speaker_features=features)


def assert_speech(events, expected):
    """Compare the `speaking` events with (face_id, start, end) rows."""
    rows = [(event.face_id, event.onset, event.end) for event in events.of_kind("speaking")]
    np.testing.assert_allclose(rows, expected, atol=0.3)
