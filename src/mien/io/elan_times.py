"""The times of an ELAN document: media offsets, unaligned slots and dependent annotations."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import PureWindowsPath
from unicodedata import normalize
from urllib.parse import unquote
from xml.etree.ElementTree import Element

import numpy as np

from mien.core.intervals import Interval
from mien.io.tiers import make_annotation

SLOT_ATTRIBUTES = "TIME_SLOT_REF1", "TIME_SLOT_REF2"
Span = tuple[float, float]  # start and end, in milliseconds


def find_time_origin(root: Element, video: str) -> tuple[int, bool]:
    """Return the time of `video`, in milliseconds, at which the annotations' time is 0.

    If `video` is not linked, the first file's is returned, and the flag is set if others differ.
    """
    target = PureWindowsPath(normalize("NFC", video))  # compares without case, on any system
    candidates = []
    for media in root.iter("MEDIA_DESCRIPTOR"):
        path = PureWindowsPath(normalize("NFC", unquote(media.get("MEDIA_URL", ""))))
        has_stem = path.stem.lower() == target.stem.lower()
        is_video = not media.get("MIME_TYPE", "").startswith("audio")
        rank = path.name.lower() == target.name.lower(), has_stem and is_video, has_stem
        candidates.append((rank, int(media.get("TIME_ORIGIN", 0))))
    matches, origin = max(candidates, key=lambda item: item[0], default=((), 0))
    return origin, not any(matches) and any(other != origin for _, other in candidates)


def list_descendant_tiers(root: Element, name: str | None) -> list[Element]:
    """Return the tiers below the tier `name`, or all tiers for None. Parents come first."""
    children = defaultdict(list)
    for tier in root.iter("TIER"):
        children[tier.get("PARENT_REF")].append(tier)
    tiers = children.pop(name, [])
    for tier in tiers:  # the list grows while it is iterated
        tiers += children.pop(tier.get("TIER_ID"), [])
    return tiers


def read_slot_times(root: Element) -> dict[str, float]:
    """Return each slot's time in milliseconds. Unaligned slots are spread within their tier."""
    slots = [slot.attrib for slot in root.iter("TIME_SLOT")]
    times: dict[str, float] = {
        slot["TIME_SLOT_ID"]: int(slot["TIME_VALUE"]) for slot in slots if "TIME_VALUE" in slot
    }
    if len(times) in (0, len(slots)):
        return times
    for tier in list_descendant_tiers(root, None):
        elements = tier.iter("ALIGNABLE_ANNOTATION")
        successors = dict([element.attrib[key] for key in SLOT_ATTRIBUTES] for element in elements)
        for start in [slot for slot in successors if slot in times]:
            chain = [start, successors.pop(start)]
            while chain[-1] not in times and chain[-1] in successors:
                chain.append(successors.pop(chain[-1]))
            if chain[-1] in times:
                spread = np.linspace(times[start], times[chain[-1]], len(chain))
                times |= zip(chain, spread.tolist(), strict=True)
    # A slot that is in no chain between aligned slots has only its position in the document.
    slot_ids = [slot["TIME_SLOT_ID"] for slot in slots]
    known = [(index, times[slot]) for index, slot in enumerate(slot_ids) if slot in times]
    interpolated = np.interp(range(len(slots)), *np.array(known, float).T).tolist()
    return dict(zip(slot_ids, interpolated, strict=True))


def read_tiers(root: Element, origin: int) -> dict[str, list[Interval]]:
    """Return each tier's annotations, with `origin` milliseconds added to their times."""
    times, spans = read_slot_times(root), dict[str, Span]()
    for element in root.iter("ALIGNABLE_ANNOTATION"):
        annotation_id = element.attrib["ANNOTATION_ID"]
        start, end = (times[element.attrib[name]] for name in SLOT_ATTRIBUTES)
        if end < start:
            raise ValueError(f"annotation {annotation_id} ends before it starts")
        spans[annotation_id] = start, end
    for tier in list_descendant_tiers(root, None):
        for parent_id, child_ids in _group_references(tier):
            edges = np.linspace(*spans[parent_id], len(child_ids) + 1).tolist()
            spans |= zip(child_ids, pairwise(edges), strict=True)

    def parse_annotation(element: Element) -> Interval:
        start, end = spans[element.attrib["ANNOTATION_ID"]]
        label = (element.findtext("ANNOTATION_VALUE") or "").strip()
        return make_annotation(round(start) + origin, round(end) + origin, label)

    return {
        tier.attrib["TIER_ID"]: [*map(parse_annotation, tier.iterfind("ANNOTATION/*"))]
        for tier in root.iter("TIER")
    }


def _group_references(tier: Element) -> Iterator[tuple[str, list[str]]]:
    """Yield each parent annotation's id, and the ids of its children in `tier`, in time order."""
    groups = defaultdict(list)
    for element in tier.iter("REF_ANNOTATION"):
        link = element.get("PREVIOUS_ANNOTATION"), element.attrib["ANNOTATION_ID"]
        groups[element.attrib["ANNOTATION_REF"]].append(link)
    for parent_id, links in groups.items():
        successors, ordered = dict(links), list[str]()
        while child_id := successors.pop(ordered[-1] if ordered else None, None):
            ordered.append(child_id)
        yield parent_id, ordered if len(ordered) == len(links) else [link[1] for link in links]


def update_dependents(
    root: Element, name: str, changes: list[tuple[Element, Element | None]], times: dict[str, float]
) -> None:
    """Keep the time-aligned annotations below the tier `name` inside their changed parents.

    `changes` pairs each old parent with its replacement, or with None if it was deleted. Dependents
    keep their times if these fit in the replacement, and are scaled to it otherwise.
    """
    tiers = list_descendant_tiers(root, name)
    if not tiers:
        return
    old_times, slots = (
        dict(times),
        {slot.get("TIME_SLOT_ID"): slot for slot in root.iter("TIME_SLOT")},
    )

    def get_span(element: Element) -> Span:
        return old_times[element.attrib["TIME_SLOT_REF1"]], old_times[
            element.attrib["TIME_SLOT_REF2"]
        ]

    dependents = [
        (tier, wrapper, *get_span(wrapper[0]))
        for tier in tiers
        for wrapper in tier.iterfind("ANNOTATION[ALIGNABLE_ANNOTATION]")
    ]
    for old, new in changes:
        old_start, old_end = get_span(old)
        children = [item[:2] for item in dependents if old_start <= item[2] < item[3] <= old_end]
        if new is None:
            for tier, wrapper in children:
                tier.remove(wrapper)
            continue
        shared_slots = {old.attrib[key]: new.attrib[key] for key in SLOT_ATTRIBUTES}
        inner_slots = set()
        for _, wrapper in children:
            for key in SLOT_ATTRIBUTES:
                if (slot := wrapper[0].attrib[key]) in shared_slots:
                    wrapper[0].set(key, shared_slots[slot])
                else:
                    inner_slots.add(slot)
        start, end = get_span(new)
        is_inside = all(start < old_times[slot] < end for slot in inner_slots)
        for slot in () if is_inside else inner_slots:
            times[slot] = round(np.interp(old_times[slot], (old_start, old_end), (start, end)))
            if "TIME_VALUE" in slots[slot].attrib:
                slots[slot].set("TIME_VALUE", str(times[slot]))
