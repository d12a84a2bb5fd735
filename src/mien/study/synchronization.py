"""Estimate the offsets between a session's recordings from the sound that they share."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from mien.core.tracks import Tracks
from mien.events.audio_lag import ENVELOPE_NOISE_DECIBELS
from mien.events.soundtrack import Soundtrack
from mien.events.syllables import SAMPLE_RATE, compute_envelope, compute_local_rms

# The score of a delay is the Fisher z of the envelopes' correlation where they overlap, with
# `INDEPENDENT_SAMPLE_RATE` samples for each second of varying sound.
INDEPENDENT_SAMPLE_RATE, MAX_CORRELATION, MIN_OVERLAP_SECONDS = 10.0, 0.9, 2.0
MIN_Z = 5.0  # unrelated conversations reach about 4
MIN_PEAK_RATIO, PEAK_RADIUS_SECONDS = 1.2, 0.5  # repeated sounds give several peaks


def estimate_offsets(
    recordings: Sequence[Tracks], given_offsets: Sequence[float | None]
) -> list[float | None]:
    """Fill in the `given_offsets` that are None, except where no clear match exists.

    If none is given, the clock starts with the earliest recording of the best-matching group.
    """
    offsets = list(given_offsets)
    envelopes = [_compute_normalized_envelope(tracks) for tracks in recordings]
    matches = []
    for first, second in combinations(range(len(recordings)), 2):
        if None in (offsets[first], offsets[second]):
            z_score, delay = _match_envelopes(envelopes[first], envelopes[second])
            delay += float(recordings[first].time[0] - recordings[second].time[0])
            if z_score >= MIN_Z:
                matches += [(z_score, first, second, delay), (z_score, second, first, -delay)]
    is_anchored = any(offset is not None for offset in offsets)
    if matches and not is_anchored:
        offsets[max(matches)[1]] = 0.0
    while links := [
        (z_score, target, offset + delay)
        for z_score, source, target, delay in matches
        if (offset := offsets[source]) is not None and offsets[target] is None
    ]:
        _, target, offsets[target] = max(links)
    origin = 0 if is_anchored else min((item for item in offsets if item is not None), default=0)
    return [None if offset is None else round(offset - origin, 6) for offset in offsets]


def _compute_normalized_envelope(tracks: Tracks) -> np.ndarray:
    """Return the envelope at `SAMPLE_RATE` from the first frame on; empty if there is no audio."""
    if (soundtrack := Soundtrack.from_tracks([tracks])) is None:
        return np.empty(0)
    envelope = compute_envelope(soundtrack.loudness)
    envelope /= np.hypot(compute_local_rms(envelope), ENVELOPE_NOISE_DECIBELS)
    indices = np.rint((soundtrack.time - tracks.time[0]) * SAMPLE_RATE).astype(int)
    return np.bincount(indices, envelope * soundtrack.has_audio)


def _match_envelopes(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Return the z-score, 0 if it is ambiguous, and the seconds into `first` of `second[0]`."""
    from scipy.signal import correlate, correlation_lags

    if min(len(first), len(second)) < MIN_OVERLAP_SECONDS * SAMPLE_RATE:
        return 0.0, 0.0
    lags = correlation_lags(len(first), len(second))
    energies = []
    for envelope, starts, length in ((first, lags, len(second)), (second, -lags, len(first))):
        cumulative = np.r_[0, np.cumsum(envelope**2)]
        edges = np.clip([starts, starts + length], 0, len(envelope))
        energies.append(cumulative[edges[1]] - cumulative[edges[0]])
    energy = np.sqrt(energies[0] * energies[1]) + 1e-9
    correlations = correlate(first, second, method="fft") / energy
    sample_counts = energy / SAMPLE_RATE * INDEPENDENT_SAMPLE_RATE
    z_scores = np.arctanh(correlations.clip(0, MAX_CORRELATION)) * np.sqrt(sample_counts)
    distances = np.abs(lags - lags[z_scores.argmax()]) / SAMPLE_RATE
    rival_z = z_scores[distances > PEAK_RADIUS_SECONDS].max()
    if z_scores.max() <= MIN_PEAK_RATIO * rival_z:
        return 0.0, 0.0
    peak = int(np.where(distances <= 0.1, correlations, -1)[1:-1].argmax()) + 1
    before, center, after = correlations[peak - 1 : peak + 2]
    vertex = np.clip((before - after) / (2 * (before - 2 * center + after) - 1e-9), -1, 1)
    return float(z_scores.max()), round(float(lags[peak] + vertex) / SAMPLE_RATE, 3)
