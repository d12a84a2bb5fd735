"""Convert between events and ELAN or Praat tiers, with one tier per face and event type.

An annotation is an `Interval` whose bounds are whole milliseconds. Within a tier it has no
`face_id`. A face annotation includes `face_id`, and is all that the tiers store of an event.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from math import nan

from mien.core.events import EVENT_TYPES, Event, Events, normalize_label
from mien.core.intervals import Interval
from mien.core.tracks import NO_FACE

_TIER_NAME = re.compile(r"face(\d{1,9})_(.+?)(?: \(\d+\))?", re.DOTALL)
_COPIED_TIER_NAME = re.compile(r".*-cp\d*", re.DOTALL)  # as ELAN's Copy Tier names it
INVALID_XML_CHARACTERS = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def make_tier_annotation(event: Event) -> Interval:
    """Convert `event`, rounding first as `events.tsv` does, so that a round trip is stable."""
    onset, duration = round(float(event.onset), 4), round(float(event.duration), 4)
    start = max(round(1000 * onset), 0)
    end = max(round(1000 * (onset + duration)), start + 1)
    label = INVALID_XML_CHARACTERS.sub(" ", event.trial_type).strip() or "_"
    return make_annotation(start, end, label)


def make_annotation(start_ms: int, end_ms: int, label: str, face_id: int | None = None) -> Interval:
    """Convert an annotation's bounds from milliseconds to seconds."""
    return Interval(start_ms / 1000, end_ms / 1000, face_id, label)


def get_milliseconds(annotation: Interval) -> tuple[int, int]:
    """Return the start and the end of `annotation` in milliseconds."""
    return round(1000 * annotation.start), round(1000 * annotation.end)


def make_face_annotation(event: Event) -> Interval:
    """Return the annotation for `event`, with its `face_id`."""
    return make_tier_annotation(event)._replace(face_id=event.face_id)


def count_face_annotations(events: Events) -> Counter[Interval]:
    """Return the multiset of face annotations of the events that are not rejected."""
    return Counter(map(make_face_annotation, events.kept))


def build_tiers(
    events: Events, face_ids: Iterable[int], event_types: Iterable[str] = ()
) -> dict[str, list[Interval]]:
    """Build a tier, even if empty, for each face and each built-in type or type in `event_types`.

    A tier cannot contain overlaps, so an overlapping event goes to an additional, numbered tier.
    """
    labels = [*EVENT_TYPES, *(INVALID_XML_CHARACTERS.sub(" ", name) for name in event_types)]
    groups: dict[tuple[int, str], list[list[Interval]]]
    groups = {(face_id, label): [[]] for face_id in face_ids for label in labels}
    for event in events:
        annotation = make_tier_annotation(event)
        tiers = groups.setdefault((event.face_id, annotation.label), [])
        tier = next((tier for tier in tiers if not tier or tier[-1].end <= annotation.start), None)
        if tier is None:
            tiers.append(tier := [])
        tier.append(annotation)
    return {
        f"face{face_id}_{label} ({number})" if number > 1 else f"face{face_id}_{label}": tier
        for (face_id, label), tiers in sorted(groups.items(), key=lambda item: item[0][0])
        for number, tier in enumerate(tiers, 1)
    }


def parse_tier_name(tier: str) -> tuple[int, str] | None:
    """Return (face_id, label) for a name in the format of `build_tiers`, or else None."""
    match = _TIER_NAME.fullmatch(tier)
    return (int(match[1]), match[2]) if match else None


def select_event_tiers(tiers: Mapping[str, list[Interval]]) -> dict[str, list[Interval]]:
    """Return the tiers with names in mien's format, excluding the user's copies.

    A copy has ELAN's suffix, or mostly the labels of another tier of the same face.
    """
    keys = {name: key for name in tiers if (key := parse_tier_name(name))}
    key_set, event_tiers = set(keys.values()), {}
    for name, (face_id, tier_label) in keys.items():
        labels = [normalize_label(annotation.label) for annotation in tiers[name]]
        foreign_count = sum(label != tier_label and (face_id, label) in key_set for label in labels)
        has_copy_name = _COPIED_TIER_NAME.fullmatch(name) and tier_label not in labels
        is_copy = 2 * foreign_count > len(labels) or has_copy_name
        if normalize_label(tier_label) in EVENT_TYPES or not is_copy:
            event_tiers[name] = tiers[name]
    return event_tiers


def list_face_annotations(tiers: Mapping[str, list[Interval]]) -> list[Interval]:
    """Return the annotations of mien's tiers. An empty label defaults to the tier's event type."""
    return [
        annotation._replace(face_id=key[0], label=normalize_label(annotation.label or key[1]))
        for name, annotations in tiers.items()
        if (key := parse_tier_name(name))
        for annotation in annotations
    ]


def convert_annotation_to_event(annotation: Interval) -> Event:
    """Convert `annotation` to an event whose score is NaN."""
    face_id = NO_FACE if annotation.face_id is None else annotation.face_id
    label = normalize_label(annotation.label)
    return Event(annotation.start, round(annotation.duration, 3), label, face_id, nan)
