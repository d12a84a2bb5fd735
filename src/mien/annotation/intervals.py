"""Indexes for the time queries that applying annotations makes for every event."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import frexp
from operator import attrgetter

from mien.core.events import Event
from mien.core.intervals import Interval, merge_intervals

_get_onset = attrgetter("onset")


class IntervalSet:
    """Checked intervals. One whose `face_id` is None applies to every face."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self._intervals = defaultdict[int | None, list[Interval]](list)
        for interval in merge_intervals(intervals):
            self._intervals[interval.face_id].append(interval)

    def has_event(self, event: Event) -> bool:
        """Return whether the midpoint of `event` is in an interval of its face."""
        for face_id in (None, event.face_id):
            if intervals := self._intervals.get(face_id):
                index = bisect_right(intervals, event.middle, key=attrgetter("start"))
                if index and event.middle <= intervals[index - 1].end:
                    return True
        return False


class EventIndex:
    """Finds overlapping events. Grouping by duration keeps one long event from slowing a search."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._groups = defaultdict[int, dict[float, list[Event]]](dict)
        for event in sorted(events, key=_get_onset):
            max_duration = 2.0 ** max(frexp(event.duration)[1], 0)
            self._groups[event.face_id].setdefault(max_duration, []).append(event)

    def find_overlapping(self, event: Event) -> Iterator[Event]:
        """Yield the events of the same face that share a time of positive length with `event`."""
        for max_duration, group in self._groups[event.face_id].items():
            first = bisect_left(group, event.onset - max_duration, key=_get_onset)
            last = bisect_left(group, event.end, key=_get_onset)
            yield from (item for item in group[first:last] if item.overlap(event) > 0)
