"""The variation of the lips and of the loudness at the syllable rate."""

from collections.abc import Iterator

import numpy as np

from mien.core.tracks import Tracks
from mien.events.curves import get_visible_curve, resample_valid_intervals, smooth_curve

SAMPLE_RATE = 50  # Hz
MAX_GAP_SECONDS = 0.5
SYLLABLE_BAND_SECONDS = 0.015, 0.1  # sigmas of a difference of Gaussians at the syllable rate
RMS_SECONDS = 0.3  # the sigma of a Gaussian window


def compute_lip_movement(tracklet: Tracks) -> np.ndarray:
    """Return, for each row, the local RMS of `mouth_open` at the syllable rate; 0 if occluded."""
    movement = np.zeros(len(tracklet))
    for time, lips in iterate_lip_intervals(tracklet):
        movement += np.interp(tracklet.time, time, compute_local_rms(lips), left=0, right=0)
    return movement


def iterate_lip_intervals(tracklet: Tracks) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the times and band-passed `mouth_open` of each interval with a visible mouth."""
    return resample_syllable_band(tracklet, "mouth_open")


def resample_syllable_band(tracklet: Tracks, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the times and band-passed values of each interval with a visible curve `name`."""
    curve = get_visible_curve(tracklet, name)
    intervals = resample_valid_intervals(tracklet.time, curve, SAMPLE_RATE, MAX_GAP_SECONDS)
    return ((time, _filter_syllable_band(samples)) for time, samples in intervals)


def compute_envelope(loudness: np.ndarray) -> np.ndarray:
    """Return the syllable-rate variation of `loudness`, in dB, within 40 dB of its peak."""
    return _filter_syllable_band(np.maximum(loudness, np.quantile(loudness, 0.98) - 40))


def _filter_syllable_band(values: np.ndarray) -> np.ndarray:
    fine, coarse = (smooth_curve(values, sigma * SAMPLE_RATE) for sigma in SYLLABLE_BAND_SECONDS)
    return fine - coarse


def compute_local_rms(values: np.ndarray) -> np.ndarray:
    """Return the RMS of `values`, at `SAMPLE_RATE`, in a Gaussian window of `RMS_SECONDS`."""
    return np.sqrt(smooth_curve(values**2, RMS_SECONDS * SAMPLE_RATE))
