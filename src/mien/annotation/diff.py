"""Express the difference between two review states as operations of the annotation log."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import compress, count
from operator import attrgetter, is_not

from mien.annotation import log
from mien.annotation.anchors import FaceLocator
from mien.annotation.intervals import EventIndex, IntervalSet
from mien.annotation.operations import EventKey, transfer_names
from mien.annotation.state import Coding, ReviewState
from mien.core.events import Event, Events, describe_event, make_event_id
from mien.core.intervals import Interval
from mien.core.tracks import NO_FACE

type EventPair = tuple[Event | None, Event | None]  # before and after


def diff_changes(
    old: ReviewState, new: ReviewState, locator: FaceLocator, detected_events: Events
) -> tuple[list[log.Operation], ReviewState]:
    """Return the operations that turn `old` into `new`, and `new` with an id for each event.

    The codings of both must have the face ids of `old`, which `locator` gives.
    """
    operations, new = _diff_codings(old, new, locator, detected_events)
    return [*operations, *_diff_identities(old, new, locator)], new


def _diff_identities(
    old: ReviewState, new: ReviewState, locator: FaceLocator
) -> list[log.Operation]:
    """Return the identity edits from `old` to `new`, whose `reassignments` extend the old ones."""
    operations, names = list[log.Operation](), old.names
    for reassignment in new.reassignments[len(old.reassignments) :]:
        face_id, target_id, start = reassignment
        if start is not None:
            operations.append(log.SplitFace(locator.sample_anchors(face_id, start), start))
        elif target_id == NO_FACE:
            operations.append(log.DiscardFace(locator.sample_anchors(face_id)))
        else:
            operations.append(log.MergeFaces(*map(locator.sample_anchors, (face_id, target_id))))
        locator, names = locator.reassign(reassignment), transfer_names(names, reassignment)
    for face_id in sorted({*names, *new.names}):
        if (name := new.names.get(face_id)) != names.get(face_id):
            operations.append(log.NameFace(locator.sample_anchors(face_id), name))
    return operations


def _diff_codings(
    old: ReviewState, new: ReviewState, locator: FaceLocator, detected_events: Events
) -> tuple[list[log.Operation], ReviewState]:
    operations: list[log.Operation] = []
    for coder, coding in new.codings.items():
        old_coding = old.get_coding(coder)
        if coder is not None and coder not in old.coders:
            is_blank = all(event.review for event in coding.events)
            operations.append(log.StartCoding(coder, is_blank))
            old_coding = Coding(Events() if is_blank else detected_events)
        events = coding.events
        if events is not old_coding.events:
            pairs, events = _diff_events(old_coding.events, events)
            for pair in pairs:
                before, after = (store_event(event, locator) if event else None for event in pair)
                operations.append(log.SetEvent(coder, before, after))
        if coding.checked != old_coding.checked:
            operations += _diff_checked(coder, old_coding, Coding(events, coding.checked), locator)
        new = new.with_coding(coder, Coding(events, coding.checked))
    return operations, new


def list_changed_events(old: Events, new: Events) -> tuple[list[Event], list[Event]]:
    """Return the objects that are only in `old`, and only in `new`. An edit shares all others."""
    start = next(compress(count(), map(is_not, old, new, strict=False)), min(len(old), len(new)))
    old, new = old[start:], new[start:]
    suffix_flags = map(is_not, old[::-1], new[::-1], strict=False)
    suffix_length = next(compress(count(), suffix_flags), min(len(old), len(new)))
    old, new = old[: len(old) - suffix_length], new[: len(new) - suffix_length]
    old_ids, new_ids = {*map(id, old)}, {*map(id, new)}
    removed = [event for event in old if id(event) not in new_ids]
    return removed, [event for event in new if id(event) not in old_ids]


def replace_events(events: Events, replacements: dict[int, Event]) -> Events:
    """Replace objects by their `id`. The order must hold, as this skips the sort of `Events`."""
    return tuple.__new__(Events, map(replacements.get, map(id, events), events, strict=True))


def match_events(old: list[Event], new: list[Event]) -> list[EventPair]:
    """Pair events that are equal, then those that have one id, and then those that overlap."""
    pairs: list[EventPair] = []
    keys: list[Callable[[Event], Hashable]] = [
        lambda event: (event.event_id, _get_position(event)),
        attrgetter("event_id"),
        lambda event: (_get_position(event), event.review),
        _get_position,
    ]
    for get_key in keys:
        groups, unmatched = defaultdict[Hashable, list[Event]](list), []
        for event in old:
            groups[get_key(event)].append(event)
        for event in new:
            if (key := get_key(event)) and groups.get(key):
                pairs.append((groups[key].pop(0), event))
            else:
                unmatched.append(event)
        old, new = [event for group in groups.values() for event in group], unmatched
    index, matched_ids = EventIndex(old), set[int]()
    for event in new:
        candidates = [item for item in index.find_overlapping(event) if id(item) not in matched_ids]
        best = min(candidates, key=lambda item: _measure_distance(item, event), default=None)
        matched_ids.add(id(best))
        pairs.append((best, event))
    return [*pairs, *((event, None) for event in old if id(event) not in matched_ids)]


def is_same_annotation(first: Event, second: Event) -> bool:
    """Return whether two events are equal in every field that a person sets."""
    is_same_review = (first.review, first.notes) == (second.review, second.notes)
    return is_same_review and _get_position(first) == _get_position(second)


def store_event(event: Event, locator: FaceLocator) -> log.StoredEvent:
    """Convert `event` to its form in the log."""
    columns: dict = describe_event(event)
    for name in ("speaking", "target"):  # `add_event_context` restores them
        columns.pop(name, None)
    anchor = locator.make_anchor(columns.pop("face_id"), event.middle)
    return log.StoredEvent(event.event_id or "", anchor, columns, event.notes)


def _get_position(event: Event) -> tuple[object, ...]:
    return EventKey.from_event(event)[:4]


def _measure_distance(first: Event, second: Event) -> tuple[bool, float]:
    seconds = abs(first.onset - second.onset) + abs(first.end - second.end)
    return first.trial_type != second.trial_type, seconds


def _diff_events(old: Events, new: Events) -> tuple[list[EventPair], Events]:
    removed, added = list_changed_events(old, new)
    pairs, replacements = list[EventPair](), dict[int, Event]()
    used_ids: set[str | None] = set()
    for before, after in match_events(removed, added):
        if after is None:
            pairs.append((before, None))
        elif before and is_same_annotation(before, after):
            replacements[id(after)] = before
        else:
            if not before:
                used_ids = used_ids or {None, *(event.event_id for event in old)}
            event_id = before.event_id if before else make_event_id(_get_position(after), used_ids)
            replacements[id(after)] = replace(after, event_id=event_id)
            pairs.append((before, replacements[id(after)]))
    return pairs, replace_events(new, replacements)


def _diff_checked(
    coder: str | None, old: Coding, new: Coding, locator: FaceLocator
) -> Iterator[log.Operation]:
    old_set, new_set = IntervalSet(old.checked), IntervalSet(new.checked)
    added = [*_subtract_intervals(new.checked, old.checked)]
    if added:
        start, end = min(item.start for item in added), max(item.end for item in added)
        events = (event for event in new.events if start <= event.middle <= end)
        events = (
            item for item in events if new_set.has_event(item) and not old_set.has_event(item)
        )
        stored_events = [store_event(event, locator) for event in events if not event.review]
        yield log.ConfirmEvents(coder, stored_events)
    for is_checked, intervals in (
        (False, _subtract_intervals(old.checked, new.checked)),
        (True, added),
    ):
        for start, end, face_id, _ in intervals:
            face = None if face_id is None else locator.sample_anchors(face_id, start, end)
            yield log.SetChecked(coder, float(start), float(end), face, is_checked)


def _subtract_intervals(
    intervals: Iterable[Interval], removals: tuple[Interval, ...]
) -> Iterator[Interval]:
    """Subtract from each of `intervals` the `removals` that have the same `face_id`."""
    for interval in sorted({*intervals} - {*removals}, key=attrgetter("start", "end")):
        parts = [interval]
        for removal in (item for item in removals if item.face_id == interval.face_id):
            parts = [part for item in parts for part in item.subtract(removal)]
        yield from parts
