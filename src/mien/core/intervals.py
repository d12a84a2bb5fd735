"""Time intervals, and set operations on them."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple


class Interval(NamedTuple):
    """The time from `start` to `end`, in seconds.

    Attributes
    ----------
    start, end : float
        The bounds, in seconds.
    face_id : int or None
        The face to which it applies. None means every face.
    label : str
        The annotation's text or the window's name, if it has one.
    """

    start: float
    end: float
    face_id: int | None = None
    label: str = ""

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.end - self.start

    def overlaps(self, other: Interval) -> bool:
        """Return whether the two share a time of positive length."""
        return self.start < other.end and other.start < self.end

    def touches(self, other: Interval) -> bool:
        """Return whether the two overlap or share a bound."""
        return self.start <= other.end and other.start <= self.end

    def subtract(self, other: Interval) -> list[Interval]:
        """Return the parts of this interval that are outside `other`."""
        before = self._replace(end=min(self.end, other.start))
        after = self._replace(start=max(self.start, other.end))
        return [part for part in (before, after) if part.start < part.end]


def merge_intervals(intervals: Iterable[Interval]) -> list[Interval]:
    """Merge the `intervals` of each `face_id` that touch. Sort by `face_id`, then by time."""

    def get_sort_key(interval: Interval) -> tuple[int, float]:
        return -1 if interval.face_id is None else interval.face_id, interval.start

    merged: list[Interval] = []
    for interval in sorted(intervals, key=get_sort_key):
        if merged and merged[-1].face_id == interval.face_id and merged[-1].touches(interval):
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, interval.end))
        else:
            merged.append(interval)
    return merged


def intersect_intervals(first: Iterable[Interval], second: Iterable[Interval]) -> list[Interval]:
    """Return the time that is in both `first` and `second`, merged, without faces or labels."""
    left, right = (
        merge_intervals(Interval(*item[:2]) for item in side) for side in (first, second)
    )
    overlaps = []
    while left and right:
        a, b = left[-1], right[-1]
        if a.overlaps(b) and a.duration > 0 and b.duration > 0:
            overlaps.append(Interval(max(a.start, b.start), min(a.end, b.end)))
        (left if a.start > b.start else right).pop()
    return overlaps[::-1]


def make_bounds(start: float | None, end: float | None) -> Interval | None:
    """Return the interval that a user's optional `start` and `end` select, or None for neither."""
    if start is None and end is None:
        return None
    return Interval(start or 0.0, inf if end is None else end)
