"""Detect smiles and brow raises: intervals in which a curve exceeds the person's baseline."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mien.core.events import Detector, Event
from mien.core.tracks import Tracks
from mien.events.curves import (
    compute_range,
    compute_rolling_quantile,
    convert_evidence_to_score,
    find_runs,
    get_visible_curve,
    resample_valid_intervals,
    smooth_curve,
)
from mien.events.syllables import compute_lip_movement

SAMPLE_RATE = 30  # Hz
SMOOTHING_SECONDS = 0.05
MAX_GAP_SECONDS = 0.35
BASELINE_RADIUS_SECONDS = 20.0
# The baseline quantile is interpolated between these two clip durations. It is low in a short clip,
# which may be mostly expression. In a long clip the lowest brow values are frowns, so it is higher.
CLIP_SECONDS = 4.0, 30.0
BASELINE_QUANTILES = {"smile": (0.1, 0.1), "brow_raise": (0.1, 0.35)}
EDGE_FRACTION = 0.3  # of the peak rise: the level at an event's onset and end
HOLD_FRACTION = 0.75  # of `shortest_seconds`: how long the scored level must be sustained
LIP_MOVEMENT_RANGE = 0.004, 0.01  # from still lips to speech
CLEAR_SMILE = 0.8  # a smile at any baseline, which is itself a smile in many short shots
SMILE_TREND_SECONDS = 0.13  # smoothing that removes the lip spreading of single syllables
# A smile's ends are at this fraction of its threshold, and at least this far above the baseline.
SMILE_EDGE_FRACTION, MIN_EDGE_RISE = 0.8, 0.1
ACTIVITY_FRACTION = 0.3  # of `least_rise`: live, detection is skipped below this range


@dataclass(frozen=True)
class SmileDetector(Detector):
    """Detects smiles, from the rise of the lip corners to their fall.

    Parameters
    ----------
    least_smile : float
        Minimum peak of the `smile` curve, which ranges from 0 to 1.
    least_rise : float
        Minimum rise above the baseline, so that a resting face gives no event. A high baseline does
        not raise the threshold above 0.8.
    least_talking_rise : float
        Replaces `least_rise` during speech, which spreads the lips.
    highest_rest : float
        Maximum baseline. A face that stays above it is smiling throughout.
    shortest_seconds : float
        Minimum duration. It excludes wide vowels.
    """

    least_smile: float = 0.5
    least_rise: float = 0.3
    least_talking_rise: float = 0.8
    highest_rest: float = 0.55
    shortest_seconds: float = 0.4

    kinds = ("smile",)
    history_seconds = BASELINE_RADIUS_SECONDS

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield each smile, with the curve's peak as `strength`."""
        rise_range = self.least_rise, self.least_talking_rise
        min_rise = np.interp(compute_lip_movement(stretch), LIP_MOVEMENT_RANGE, rise_range)
        for time, smile, baseline in _iterate_visible_intervals(stretch, "smile"):
            baseline = np.minimum(baseline, self.highest_rest)
            rise = np.interp(time, stretch.time, min_rise)
            threshold = np.minimum(baseline + rise, np.maximum(rise, CLEAR_SMILE))
            threshold = np.maximum(threshold, self.least_smile)
            edge = np.maximum(SMILE_EDGE_FRACTION * threshold, baseline + MIN_EDGE_RISE)
            trend = smooth_curve(smile, SMILE_TREND_SECONDS * SAMPLE_RATE)
            for start, stop in find_runs(trend > edge):
                duration = float(time[stop - 1] - time[start])
                if duration >= self.shortest_seconds:
                    score = convert_evidence_to_score(float((trend / threshold)[start:stop].max()))
                    strength = float(smile[start:stop].max())
                    yield Event(float(time[start]), duration, "smile", 0, score, strength=strength)

    def is_stirring(self, recent: Tracks) -> bool:
        """Return whether the `smile` curve varies in `recent`."""
        return compute_range(recent.curve("smile")) > ACTIVITY_FRACTION * self.least_rise


@dataclass(frozen=True)
class BrowDetector(Detector):
    """Detects intervals in which the brows are above the person's baseline.

    Parameters
    ----------
    least_rise : float
        Minimum rise of the `brow_raise` curve, which ranges from 0 to 1.
    shortest_seconds : float
        Minimum duration.
    """

    least_rise: float = 0.135
    shortest_seconds: float = 0.2

    kinds = ("brow_raise",)
    history_seconds = BASELINE_RADIUS_SECONDS

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield each brow raise, with the curve's peak as `strength`."""
        for time, brows, baseline in _iterate_visible_intervals(stretch, "brow_raise"):
            evidence = (brows - baseline) / self.least_rise
            yield from _detect_brow_raises(time, brows, evidence, self.shortest_seconds)

    def is_stirring(self, recent: Tracks) -> bool:
        """Return whether the `brow_raise` curve varies in `recent`."""
        return compute_range(recent.curve("brow_raise")) > ACTIVITY_FRACTION * self.least_rise


def _iterate_visible_intervals(
    tracklet: Tracks, name: str
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the times, smoothed values and baseline of each visible interval of curve `name`."""
    values = get_visible_curve(tracklet, name)
    is_valid = ~np.isnan(values)
    if not is_valid.any():
        return
    valid_time = tracklet.time[is_valid]
    quantile = float(np.interp(np.ptp(valid_time), CLIP_SECONDS, BASELINE_QUANTILES[name]))
    baseline = compute_rolling_quantile(
        valid_time, values[is_valid], quantile, BASELINE_RADIUS_SECONDS
    )
    intervals = resample_valid_intervals(tracklet.time, values, SAMPLE_RATE, MAX_GAP_SECONDS)
    for time, samples in intervals:
        # A five-sample median filter removes outliers of one or two frames.
        median = np.sort(sliding_window_view(np.pad(samples, 2, "edge"), 5))[:, 2]
        smoothed = smooth_curve(median, SMOOTHING_SECONDS * SAMPLE_RATE)
        yield time, smoothed, np.interp(time, valid_time, baseline)


def _detect_brow_raises(
    time: np.ndarray, values: np.ndarray, evidence: np.ndarray, min_seconds: float
) -> Iterator[Event]:
    """Yield the intervals above the baseline, each scored by the highest level that it sustains.

    `evidence` is the rise of `values` above the baseline, as a multiple of the threshold.
    """
    hold_samples = max(round(HOLD_FRACTION * min_seconds * SAMPLE_RATE), 1)
    for first, last in find_runs(evidence > 0.5):
        edge = max(EDGE_FRACTION * evidence[first:last].max(), 0.5)
        for start, stop in first + np.array(find_runs(evidence[first:last] >= edge)):
            duration = float(time[stop - 1] - time[start])
            if duration < min_seconds:
                continue
            sustained = sliding_window_view(evidence[start:stop], hold_samples).min(1).max()
            score = convert_evidence_to_score(float(sustained))
            strength = float(values[start:stop].max())
            yield Event(float(time[start]), duration, "brow_raise", 0, score, strength=strength)
