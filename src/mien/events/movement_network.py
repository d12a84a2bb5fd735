"""A small temporal convolutional network that classifies head movement at each sample.

`training/gestures` trains it on simulated movement only. It is an ensemble of independently
initialized members, because single members disagree most on movements that the simulation lacks.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mien import models

SAMPLE_RATE = 25  # Hz; every input is resampled to this rate
CLASSES = "rest", "nod", "shake", "up_nod", "turn", "lower", "lift", "other"
FILTER_SAMPLES = 17
STRIDE = 2  # of the input filters
DILATIONS = 1, 2, 4, 8, 16, 4, 1
Weights = dict[str, np.ndarray]  # the first axis of each array indexes the ensemble members


class MovementPrediction(NamedTuple):
    """The network's output."""

    probabilities: np.ndarray  # (samples, CLASSES)
    hidden: np.ndarray  # (samples, channels): the first member's last layer, for `EventClassifier`


def predict_movement(angles: np.ndarray, weights: Weights) -> MovementPrediction:
    """Run the network on (samples, 3) degrees about the head's axes, at `SAMPLE_RATE`."""
    steps = np.diff(angles, axis=0, prepend=angles[:1]).astype(np.float32)
    padded = np.pad(steps, ((FILTER_SAMPLES // 2,) * 2, (0, 0)))
    windows = sliding_window_view(padded, FILTER_SAMPLES, axis=0)[::STRIDE]
    windows = windows.reshape(len(windows), -1)
    member_arrays = zip(*weights.values(), strict=True)
    members = (dict(zip(weights, arrays, strict=True)) for arrays in member_arrays)
    logits, hidden = zip(*(_run_member(windows, member) for member in members), strict=True)
    mean_logits = _upsample_rows(np.mean(logits, axis=0), len(angles))
    odds = np.exp(mean_logits - mean_logits.max(1, keepdims=True))
    probabilities = odds / odds.sum(1, keepdims=True)
    return MovementPrediction(probabilities, _upsample_rows(hidden[0], len(angles)))


def _run_member(windows: np.ndarray, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """Return one member's logits and last hidden layer for each of `windows`."""
    filtered = windows @ weights["filters"]
    magnitude = np.log1p(np.abs(filtered))  # compresses amplitudes of 1 to 60 degrees
    hidden = np.hstack([np.copysign(magnitude, filtered), magnitude]) @ weights["entry"]
    hidden += weights["entry_bias"]
    for dilation, taps, bias in zip(DILATIONS, weights["taps"], weights["biases"], strict=True):
        activation = np.maximum(hidden, 0)
        hidden += activation @ taps[1] + bias
        hidden[dilation:] += activation[:-dilation] @ taps[0]
        hidden[:-dilation] += activation[dilation:] @ taps[2]
    hidden = np.maximum(hidden, 0)
    return hidden @ weights["exit"] + weights["exit_bias"], hidden


def _upsample_rows(strided: np.ndarray, row_count: int) -> np.ndarray:
    """Interpolate the rows that `STRIDE` skipped."""
    upsampled = np.repeat(strided, STRIDE, axis=0)
    upsampled[1:-1:STRIDE] = (strided[:-1] + strided[1:]) / 2
    return upsampled[:row_count]


@cache
def load_bundled_weights() -> Weights:
    """Return the bundled weights, as float32."""
    arrays = models.load_arrays("movement")
    return {name: array.astype(np.float32) for name, array in arrays.items()}
