"""Match predicted events to reference events, and measure their overlap in time."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from math import inf

import numpy as np

from mien.core.errors import MienError
from mien.core.events import Event
from mien.core.intervals import Interval

Pair = tuple[Event, Event]  # predicted, reference
TOLERANCE_SECONDS, MIN_OVERLAP = 0.1, 0.2
MAX_CANDIDATE_PAIRS = 25_000_000
MIN_CLUSTER_EVENTS = 32  # short chains are matched together, which saves calls into NumPy
_EPSILON = 1e-9  # tolerance for floating-point rounding


def match_events(
    predicted: Sequence[Event],
    reference: Sequence[Event],
    tolerance: float = TOLERANCE_SECONDS,
    min_overlap: float = MIN_OVERLAP,
) -> list[Pair]:
    """Return a maximum one-to-one matching of the events of one face, with the most overlap.

    Two events can match if their intersection over union is at least `min_overlap`. Blinks and
    point events also can if the middle of the shorter is within `tolerance` seconds of the longer.
    """
    from scipy.optimize import linear_sum_assignment

    pairs = []
    for row_events, column_events in _find_clusters(predicted, reference, tolerance):
        if len(row_events) * len(column_events) > MAX_CANDIDATE_PAIRS:
            problem = f"over 5,000 events overlap in one chain from {row_events[0].onset:g} s"
            raise MienError(f"{problem}, which is too many to match")
        overlap, can_match = _compute_overlaps(row_events, column_events, tolerance, min_overlap)
        # The constant term makes one more pair outweigh any total overlap.
        weights = np.where(can_match, 2 * len(row_events) + overlap, 0)
        for row, column in zip(*linear_sum_assignment(weights, maximize=True), strict=True):
            if can_match[row, column]:
                pairs.append((row_events[row], column_events[column]))
    return pairs


def select_events(events: Iterable[Event], intervals: Sequence[Interval]) -> list[Event]:
    """Return the events whose middle is in `intervals`, which are sorted and disjoint."""
    starts, ends = [item.start for item in intervals], [-inf, *(item.end for item in intervals)]
    return [e for e in events if (middle := e.middle) <= ends[bisect_right(starts, middle)]]


def _find_clusters(
    predicted: Sequence[Event], reference: Sequence[Event], tolerance: float
) -> Iterator[tuple[list[Event], list[Event]]]:
    """Yield groups of whole chains of touching events. No match spans two chains."""
    clusters: list[tuple[list[Event], list[Event]]] = [([], [])]
    latest_end = -inf
    tagged = [(0, event) for event in predicted] + [(1, event) for event in reference]
    for side, event in sorted(tagged, key=lambda item: item[1].onset):
        is_new_chain = event.onset > latest_end + tolerance + _EPSILON
        if is_new_chain and len(clusters[-1][0]) >= MIN_CLUSTER_EVENTS:
            clusters.append(([], []))
        clusters[-1][side].append(event)
        latest_end = max(latest_end, event.end)
    return filter(all, clusters)


def _compute_overlaps(
    predicted: list[Event], reference: list[Event], tolerance: float, min_overlap: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return (predicted, reference) matrices: intersection over union, and match eligibility."""
    start_a, end_a = np.array([(event.onset, event.end) for event in predicted]).T[:, :, None]
    start_b, end_b = np.array([(event.onset, event.end) for event in reference]).T
    intersection = np.minimum(end_a, end_b) - np.maximum(start_a, start_b)
    union = np.maximum(end_a, end_b) - np.minimum(start_a, start_b)
    overlap = intersection / (union + _EPSILON)
    middle_distance = np.abs((start_a + end_a) - (start_b + end_b)) / 2
    max_duration = np.maximum(end_a - start_a, end_b - start_b)
    is_near = middle_distance <= max_duration / 2 + tolerance + _EPSILON
    is_blink = ([event.trial_type == "blink" for event in side] for side in (predicted, reference))
    is_brief = np.logical_and.outer(*is_blink) | (start_b == end_b) | (start_a == end_a)
    return overlap, (overlap >= max(min_overlap - 1e-6, _EPSILON)) | (is_near & is_brief)


def compute_confusion(
    predicted: list[Event], reference: list[Event], intervals: Sequence[Interval]
) -> np.ndarray:
    """Return the seconds covered by neither side, predicted only, reference only, and both."""
    sides = [[(event.onset, event.end) for event in side] for side in (reference, predicted)]
    spans = [np.reshape(side, (-1, 2)) for side in (*sides, [item[:2] for item in intervals])]
    edges = np.unique(np.concatenate(spans))

    def compute_mask(bounds: np.ndarray) -> np.ndarray:
        starts, ends = np.sort(bounds, 0).T
        return starts.searchsorted(edges[:-1], "right") > ends.searchsorted(edges[:-1], "right")

    in_reference, in_predicted, is_compared = map(compute_mask, spans)
    return np.bincount(2 * in_reference + in_predicted, np.diff(edges) * is_compared, 4)
