"""Estimate and remove the lag between a recording's audio and its video."""

from dataclasses import replace

import numpy as np

from mien.core.signals import list_curve_names
from mien.core.tracks import Tracks
from mien.events.syllables import (
    SAMPLE_RATE,
    compute_envelope,
    compute_local_rms,
    iterate_lip_intervals,
)

# The lips lead the audio by one sample, plus the recording's offset. A lead is penalized by
# `LEAD_PENALTY` times its squared deviation, divided by the seconds of active audio.
EXPECTED_LEAD, LEADS, LEAD_PENALTY = 1, range(-5, 9), 0.05
# A recording's constant lag is searched within `MAX_LAG_SAMPLES`. It needs a z-score of
# `MIN_LAG_Z`, and outside `LEADS` also `MIN_LAG_RATIO` times the best z-score within them.
MAX_LAG_SAMPLES, MIN_LAG_SAMPLES, MIN_LAG_Z, MIN_LAG_RATIO = 50, 2, 6.0, 2.0
LIP_NOISE, ENVELOPE_NOISE_DECIBELS = 0.01, 2.0  # RMS values that normalization does not amplify
MIN_REPORTED_LAG_SECONDS = 0.2


def estimate_audio_lag(tracks: Tracks) -> float:
    """Return the seconds by which the audio lags the video, or 0 if no lag is significant.

    The cross-correlation of the lips with the loudness is pooled over all tracklets.
    """
    leads = np.arange(-MAX_LAG_SAMPLES, MAX_LAG_SAMPLES + 1)
    covariance, variance = np.zeros(len(leads)), 1e-9
    has_audio = ~np.isnan(tracks.curve("loudness"))
    if not has_audio.any():
        return 0.0
    audio_time, loudness = tracks.time[has_audio], tracks.curve("loudness")[has_audio]
    for tracklet in tracks.stretches():
        for time, lips in iterate_lip_intervals(tracklet):
            rows = slice(*np.searchsorted(audio_time, (time[0], time[-1])))
            if rows.stop == rows.start:
                continue
            envelope = compute_envelope(np.interp(time, audio_time[rows], loudness[rows]))
            # Local normalization keeps a few large movements or sounds from deciding the lag.
            unit_lips = lips / np.hypot(compute_local_rms(lips), LIP_NOISE)
            envelope /= np.hypot(compute_local_rms(envelope), ENVELOPE_NOISE_DECIBELS)
            covariance += np.correlate(np.pad(envelope, MAX_LAG_SAMPLES), unit_lips, "valid")
            variance += unit_lips**2 @ compute_local_rms(envelope) ** 2
    z_scores = covariance / np.sqrt(variance)
    lead = int(leads[z_scores.argmax()])
    rival_z = 0 if lead in LEADS else z_scores[np.isin(leads, LEADS)].max()
    is_significant = z_scores.max() > max(MIN_LAG_Z, MIN_LAG_RATIO * rival_z)
    lag = lead - EXPECTED_LEAD
    return lag / SAMPLE_RATE if is_significant and abs(lag) >= MIN_LAG_SAMPLES else 0.0


def remove_audio_lag(tracks: Tracks, min_seconds: float = 0.0) -> Tracks:
    """Return `tracks` with its audio measurements shifted by a lag of over `min_seconds`."""
    if abs(lag := estimate_audio_lag(tracks)) <= min_seconds:
        return tracks
    time, names = tracks.time + lag, list_curve_names("audio")
    curves = {name: np.interp(time, tracks.time, tracks.curve(name)) for name in names}
    rows = tracks.time.searchsorted(time - 0.5 / SAMPLE_RATE).clip(max=len(time) - 1)
    features = {name: values[rows] for name, values in tracks.speaker_features.items()}
    return replace(tracks.with_curves(curves), speaker_features=features)


def estimate_lead(lips: np.ndarray, envelope: np.ndarray) -> int:
    """Return the number of samples by which `lips` leads the audio `envelope`."""
    scale = np.linalg.norm(lips) * np.linalg.norm(envelope) + 1e-9
    active_seconds = np.count_nonzero(np.abs(envelope) > envelope.std()) / SAMPLE_RATE + 0.1

    def score_lead(lead: int) -> float:
        correlation = np.roll(lips, lead) @ envelope / scale
        return float(correlation - LEAD_PENALTY * (lead - EXPECTED_LEAD) ** 2 / active_seconds)

    return max(LEADS, key=score_lead)
