"""Agreement statistics as functions of additive totals, and their bootstrap intervals.

Every function takes totals with any leading axes, so one call scores all bootstrap replicates.
"""

from collections.abc import Sequence

import numpy as np

from mien.core.events import Event
from mien.core.numerics import compute_ratio

# The last axis of a totals array.
TOTAL_NAMES = (
    *("coded", "found", "matched", "absolute_error", "signed_error"),
    *("coded_duration", "found_duration"),
    *("neither", "found_only", "coded_only", "both"),  # the confusion matrix over time, in seconds
    *("rate_count", "x", "y", "xx", "yy", "xy"),  # moments of the coded (x) and found (y) rates
)
INTERVAL_STATISTICS = "f1", "kappa", "icc"
REPLICATE_COUNT, CONFIDENCE = 2000, 0.95
MIN_RATE_SECONDS = 5.0  # a rate from less time would dominate the ICC
_LIMIT_DEVIATIONS = 1.96


def compute_totals(
    predicted: Sequence[Event],
    reference: Sequence[Event],
    onset_errors: Sequence[float],
    confusion_seconds: np.ndarray,
) -> np.ndarray:
    """Return the totals of one event type, for one person in one recording."""
    seconds, moments = confusion_seconds.sum(), [0.0] * 6
    if seconds >= MIN_RATE_SECONDS:
        x, y = 60 * len(reference) / seconds, 60 * len(predicted) / seconds
        moments = [1, x, y, x * x, y * y, x * y]
    counts = len(reference), len(predicted), len(onset_errors)
    errors = sum(map(abs, onset_errors)), sum(onset_errors)
    durations = (sum(event.duration for event in side) for side in (reference, predicted))
    return np.array([*counts, *errors, *durations, *confusion_seconds, *moments])


def compute_statistics(totals: np.ndarray) -> dict[str, np.ndarray]:
    """Score (..., type_count, total_count) `totals`, with NaN where a statistic is undefined.

    Each result has shape (..., type_count + 1). The last entry pools the types, and has no rates.
    """
    sums = dict(zip(TOTAL_NAMES, np.moveaxis(totals, -1, 0), strict=True))
    tn, fp, fn, tp = (sums[name] for name in ("neither", "found_only", "coded_only", "both"))
    seconds = tn + fp + fn + tp
    expected = (fp + tp) * (tn + fp) + (fn + tp) * (tn + fn)
    sums["disagreement"] = np.nan_to_num(compute_ratio(fp + fn, seconds))
    sums["chance_disagreement"] = np.nan_to_num(compute_ratio(expected, seconds**2))
    sums = {
        name: np.concatenate([values, values.sum(-1, keepdims=True)], -1)
        for name, values in sums.items()
    }
    sums["rate_count"][..., -1] = np.nan
    coded, found, matched = sums["coded"], sums["found"], sums["matched"]
    has_points = (coded > 0) & (sums["coded_duration"] == 0)
    has_points |= (found > 0) & (sums["found_duration"] == 0)
    kappa = 1 - compute_ratio(sums["disagreement"], sums["chance_disagreement"])
    return {
        "coded": coded,
        "found": found,
        "matched": matched,
        "precision": compute_ratio(matched, found),
        "recall": compute_ratio(matched, coded),
        "f1": compute_ratio(2 * matched, found + coded),
        "onset_error": compute_ratio(sums["absolute_error"], matched),
        "onset_bias": compute_ratio(sums["signed_error"], matched),
        "kappa": np.where(has_points, np.nan, kappa),
        **_compute_rate_statistics(*(sums[name] for name in TOTAL_NAMES[-6:])),
    }


def _compute_rate_statistics(
    count: np.ndarray, x: np.ndarray, y: np.ndarray, xx: np.ndarray, yy: np.ndarray, xy: np.ndarray
) -> dict[str, np.ndarray]:
    """Return ICC(2,1), and the mean and the limits of agreement of the difference y - x."""
    bias = compute_ratio(y - x, count)
    difference_variance = compute_ratio(xx - 2 * xy + yy - count * bias**2, count - 1).clip(0)
    sum_variance = compute_ratio(
        xx + 2 * xy + yy - compute_ratio((x + y) ** 2, count), count - 1
    ).clip(0)
    # The mean squares of a two-way analysis of variance with two raters.
    subjects, raters, residual = sum_variance / 2, count * bias**2 / 2, difference_variance / 2
    total = subjects + residual + 2 * compute_ratio(raters - residual, count)
    margin = _LIMIT_DEVIATIONS * np.sqrt(difference_variance)
    return {
        "icc": compute_ratio(subjects - residual, np.where(total > 1e-9, total, 0)),
        "rate_bias": bias,
        "loa_low": bias - margin,
        "loa_high": bias + margin,
    }


def compute_intervals(unit_totals: np.ndarray) -> dict[str, np.ndarray]:
    """Return seeded percentile intervals, resampling axis 0 of (units, types, totals)."""
    unit_count, type_count, _ = unit_totals.shape
    bounds = np.full((len(INTERVAL_STATISTICS), type_count + 1, 2), np.nan)
    if unit_count > 1:
        probabilities = np.full(unit_count, 1 / unit_count)
        weights = np.random.default_rng(0).multinomial(unit_count, probabilities, REPLICATE_COUNT)
        replicates = compute_statistics(np.tensordot(weights, unit_totals, 1))
        for row, column in np.ndindex(bounds.shape[:2]):
            values = replicates[INTERVAL_STATISTICS[row]][:, column]
            if len(values := values[~np.isnan(values)]):
                bounds[row, column] = np.quantile(
                    values, [0.5 - CONFIDENCE / 2, 0.5 + CONFIDENCE / 2]
                )
    return {
        f"{name}_{side}": bounds[row, :, index]
        for row, name in enumerate(INTERVAL_STATISTICS)
        for index, side in enumerate(("low", "high"))
    }
