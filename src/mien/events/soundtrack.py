"""The audio measurements of one recording or one session, resampled to `SAMPLE_RATE`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mien.core.tracks import Tracks
from mien.events.curves import smooth_curve
from mien.events.syllables import MAX_GAP_SECONDS, RMS_SECONDS, SAMPLE_RATE

PEAK_QUANTILE = 0.98


@dataclass(frozen=True, eq=False)
class Soundtrack:
    """Arrays with one row for each element of `time`, which skips long gaps between frames."""

    time: np.ndarray
    has_audio: np.ndarray
    loudness: np.ndarray  # in decibels; its minimum where there is no audio
    voicing: np.ndarray
    speech_probability: np.ndarray  # NaN where it was not measured
    channel_levels: np.ndarray  # (samples, channels), in decibels
    cepstrum: np.ndarray | None  # (samples, coefficients)

    @classmethod
    def from_tracks(cls, recordings: Sequence[Tracks]) -> Self | None:
        """Combine `recordings`, which share a clock. Return None if none of them has audio."""
        audible = [item for item in recordings if not np.isnan(item.curve("loudness")).all()]
        if not audible:
            return None
        frame_time = np.unique(np.concatenate([tracks.time for tracks in recordings]))
        runs = np.split(frame_time, np.flatnonzero(np.diff(frame_time) > MAX_GAP_SECONDS) + 1)
        step = 1 / SAMPLE_RATE
        time = np.concatenate([np.arange(run[0], run[-1] + step / 2, step) for run in runs])
        soundtracks = [cls._resample_tracks(tracks, time) for tracks in audible]
        return soundtracks[0] if len(audible) == 1 else cls._mix_soundtracks(soundtracks)

    @classmethod
    def _resample_tracks(cls, tracks: Tracks, time: np.ndarray) -> Self:
        def resample_curve(values: np.ndarray) -> np.ndarray:
            return np.interp(time, tracks.time, values)

        loudness, features = resample_curve(tracks.curve("loudness")), tracks.speaker_features
        rows = tracks.time.searchsorted(time).clip(max=len(tracks) - 1)
        has_audio = ~np.isnan(loudness) & (np.abs(tracks.time[rows] - time) <= MAX_GAP_SECONDS)
        has_audio &= np.abs(time - time.clip(tracks.time[0], tracks.time[-1])) < 1 / SAMPLE_RATE
        loudness = np.where(has_audio, loudness, np.nanmin(tracks.curve("loudness")))
        levels = loudness[:, None]
        if "channel_levels" in features:
            levels = features["channel_levels"][rows].astype(np.float32)
        return cls(
            time,
            has_audio,
            loudness,
            resample_curve(tracks.curve("voicing")),
            resample_curve(tracks.curve("speech_probability")),
            np.where(has_audio[:, None], levels, np.nan),
            features["cepstrum"][rows] if "cepstrum" in features else None,
        )

    @classmethod
    def _mix_soundtracks(cls, items: Sequence[Self]) -> Self:
        """Sum the powers at equal peaks, and take the other measurements from the loudest."""
        peaks = [np.quantile(item.loudness, PEAK_QUANTILE) for item in items]
        powers = 10 ** ((np.array([item.loudness for item in items]) - np.c_[peaks]) / 10)
        has_audio = np.array([item.has_audio for item in items])
        smoothed = np.array([smooth_curve(power, RMS_SECONDS * SAMPLE_RATE) for power in powers])
        loudest = np.where(has_audio, smoothed, -1).argmax(0), np.arange(powers.shape[1])
        cepstra = [item.cepstrum for item in items if item.cepstrum is not None]
        return cls(
            items[0].time,
            has_audio.any(0),
            10 * np.log10(powers.sum(0)),
            np.array([item.voicing for item in items])[loudest],
            np.array([item.speech_probability for item in items])[loudest],
            np.hstack([item.channel_levels for item in items]),
            np.array(cepstra)[loudest] if len(cepstra) == len(items) else None,
        )
