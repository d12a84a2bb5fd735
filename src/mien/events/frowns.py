"""Detect frowns: intervals in which the `frown` curve exceeds the person's baseline."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mien.core.events import Detector, Event
from mien.core.numerics import logit
from mien.core.tracks import Tracks
from mien.events.baselines import add_frown_baselines
from mien.events.curves import (
    compute_range,
    convert_evidence_to_score,
    find_runs,
    get_visible_curve,
    resample_valid_intervals,
    smooth_curve,
)

SAMPLE_RATE = 30  # Hz
SMOOTHING_SECONDS = 0.07
MIN_LEVEL = 0.01  # the curve is clipped this far from 0 and 1, to bound its log odds
MAX_GAP_SECONDS = 0.35
EDGE_EVIDENCE = 0.7  # the level at a frown's onset and end, as a multiple of the threshold
# From above, brows appear lower. Beyond this pitch from the median, the threshold increases.
LOWERED_HEAD_DEGREES = 10.0
ACTIVITY_FRACTION = 0.3  # of `min_rise`: live, detection is skipped below this range


@dataclass(frozen=True)
class FrownDetector(Detector):
    """Detects intervals in which the brows are lowered or drawn together.

    Parameters
    ----------
    min_rise : float
        Minimum rise of the `frown` curve above the person's median, in log odds. Resting brows
        differ so much that one movement can change the curve itself by 0.1 or by 0.5.
    min_frown : float
        Minimum value of that curve, which ranges from 0 to 1.
    rise_per_degree : float
        Added to `min_rise` for each degree by which the head is lowered, after the first 10.
    min_seconds : float
        Minimum time above the threshold. It excludes the brows' dip during a blink.
    """

    min_rise: float = 1.4
    min_frown: float = 0.25
    rise_per_degree: float = 0.04
    min_seconds: float = 0.3

    kinds = ("frown",)
    history_seconds = 60.0

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield each frown, with the curve's peak as `strength`."""
        frown = get_visible_curve(stretch, "frown")
        if np.isnan(frown).all():
            return
        tracklet = add_frown_baselines(stretch)
        log_odds, baseline, floor = (
            logit(values, MIN_LEVEL)
            for values in (frown, tracklet.curve("frown_baseline"), np.array(self.min_frown))
        )
        lowering = tracklet.curve("pitch") - tracklet.curve("pitch_baseline") - LOWERED_HEAD_DEGREES
        rise = self.min_rise + self.rise_per_degree * np.fmax(lowering, 0)
        row_evidence = (log_odds - baseline) / np.maximum(rise, floor - baseline)
        hold_samples = max(round(self.min_seconds * SAMPLE_RATE), 2)
        intervals = resample_valid_intervals(
            tracklet.time, row_evidence, SAMPLE_RATE, MAX_GAP_SECONDS
        )
        for time, samples in intervals:
            evidence = smooth_curve(samples, SMOOTHING_SECONDS * SAMPLE_RATE)
            for start, stop in find_runs(evidence > EDGE_EVIDENCE):
                if stop - start < hold_samples:
                    continue
                sustained = sliding_window_view(evidence[start:stop], hold_samples).min(1).max()
                score = convert_evidence_to_score(float(sustained))
                onset, end = time[[start, stop - 1]].tolist()
                first, last = np.searchsorted(tracklet.time, (onset, end))
                strength = float(np.fmax.reduce(frown[first : last + 1]))
                yield Event(onset, end - onset, "frown", 0, score, strength=strength)

    def is_stirring(self, recent: Tracks) -> bool:
        """Return whether the `frown` curve varies in `recent`."""
        return (
            compute_range(logit(recent.curve("frown"), MIN_LEVEL))
            > ACTIVITY_FRACTION * self.min_rise
        )
