"""Signal processing on the curves from which events are detected."""

from collections.abc import Iterator

import numpy as np

from mien.core.tracks import MIN_CONFIDENCE, Tracks


def find_runs(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return the (start, stop) indices of each run of True in `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def smooth_curve(values: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a zero-phase Gaussian filter with a standard deviation of `sigma` samples."""
    radius = int(3 * sigma) + 1
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return np.convolve(np.pad(values, radius, "edge"), kernel / kernel.sum(), "valid")


def find_extrema(values: np.ndarray, min_change: float) -> list[int]:
    """Return the indices of alternating maxima and minima that differ by `min_change` or more.

    The first and the last sample can be extrema.
    """
    is_rising = np.diff(values) > 0
    indices = np.r_[0, np.flatnonzero(is_rising[1:] != is_rising[:-1]) + 1, len(values) - 1]
    extrema: list[int] = []
    low = high = (0, float(values[0]))
    direction = 0
    for point in zip(indices.tolist(), values[indices].tolist(), strict=True):
        if point[1] < low[1]:
            low = point
        if point[1] > high[1]:
            high = point
        if direction <= 0 and point[1] - low[1] >= min_change:
            extrema.append(low[0])
            high, direction = point, 1
        elif direction >= 0 and high[1] - point[1] >= min_change:
            extrema.append(high[0])
            low, direction = point, -1
    return [*extrema, (high if direction > 0 else low)[0]]


def find_crossing_time(
    time: np.ndarray, values: np.ndarray, level: float, start: int, stop: int
) -> float:
    """Return when `values` first reaches `level`, from index `start` to `stop` (either order)."""
    step = 1 if stop >= start else -1
    if values[start] >= level:
        return float(time[start])
    for index in range(start + step, stop + step, step):
        if values[index] >= level:
            fraction = (values[index] - level) / (values[index] - values[index - step])
            return float(time[index] + fraction * (time[index - step] - time[index]))
    return float(time[stop])


def convert_evidence_to_score(evidence: float) -> float:
    """Map a multiple of the detection threshold to a score: 1 gives 0.5, and 2 gives 0.94."""
    return 1 - 1 / (1 + max(evidence, 0) ** 4)


def compute_rolling_quantile(
    time: np.ndarray, values: np.ndarray, quantile: float, radius_seconds: float
) -> np.ndarray:
    """Return, for each row, the approximate `quantile` of `values` within `radius_seconds`."""
    knots = np.linspace(time[0], time[-1], int(4 * (time[-1] - time[0]) / radius_seconds) + 1)
    starts = np.searchsorted(time, knots - radius_seconds)
    stops = np.searchsorted(time, knots + radius_seconds, "right")
    has_rows = stops > starts
    levels = []
    for start, stop in zip(starts[has_rows].tolist(), stops[has_rows].tolist(), strict=True):
        rank = int(quantile * (stop - start - 1))
        levels.append(np.partition(values[start:stop], rank)[rank])
    return np.interp(time, knots[has_rows], levels)


def fill_short_gaps(mask: np.ndarray, time: np.ndarray, max_gap_seconds: float) -> np.ndarray:
    """Return `mask` with the gaps between runs of True filled if under `max_gap_seconds`."""
    filled = mask.copy()
    for start, stop in find_runs(~mask):
        if start > 0 and stop < len(mask) and time[stop] - time[start] < max_gap_seconds:
            filled[start:stop] = True
    return filled


def resample_valid_intervals(
    time: np.ndarray, values: np.ndarray, sample_rate: float, max_gap_seconds: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the times and values, at `sample_rate` Hz, of each interval that is not NaN.

    Gaps under `max_gap_seconds` are interpolated. Intervals under five samples are skipped.
    """
    is_valid = ~np.isnan(values)
    for start, stop in find_runs(fill_short_gaps(is_valid, time, max_gap_seconds)):
        rows = start + np.flatnonzero(is_valid[start:stop])
        sample_time = np.arange(time[start], time[stop - 1] + 0.5 / sample_rate, 1 / sample_rate)
        if len(sample_time) > 4:
            yield sample_time, np.interp(sample_time, time[rows], values[rows])


def get_visible_curve(tracks: Tracks, name: str) -> np.ndarray:
    """Return the curve `name`, with NaN where the face is occluded."""
    return np.where(tracks.confidence < MIN_CONFIDENCE, np.nan, tracks.curve(name))


def compute_range(values: np.ndarray) -> float:
    """Return the maximum of `values` minus the minimum, ignoring NaN."""
    return float(np.fmax.reduce(values) - np.fmin.reduce(values))


def find_peak_intervals(
    curve: np.ndarray, min_peak: float, edge_fraction: float
) -> list[tuple[int, int]]:
    """Return the sorted (start, stop) indices of the peaks that reach `min_peak`.

    An interval extends while `curve` is above `edge_fraction` of its peak value.
    """
    intervals, pending = [], find_runs(curve >= min_peak * edge_fraction)
    while pending:
        low, high = pending.pop()
        segment = curve[low:high]
        if not len(segment) or segment[peak := int(segment.argmax())] < min_peak:
            continue
        is_outside = segment < edge_fraction * segment[peak]
        start = peak - _count_leading_false(is_outside[:peak][::-1])
        stop = peak + _count_leading_false(is_outside[peak:])
        intervals.append((low + start, low + stop))
        # Exclude this peak's monotonic flanks from the search for other peaks.
        is_rising = np.diff(segment) > 0
        start -= _count_leading_false(~is_rising[:start][::-1])
        stop += _count_leading_false(is_rising[stop - 1 :])
        pending += [(low, low + start), (low + stop, high)]
    return sorted(intervals)


def _count_leading_false(mask: np.ndarray) -> int:
    return int(mask.argmax()) if mask.any() else len(mask)
