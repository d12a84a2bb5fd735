"""Import and validate events that were corrected in ELAN, or selected with `--events`."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from math import isnan
from pathlib import Path

from mien.annotation.diff import match_events
from mien.annotation.intervals import EventIndex
from mien.core.errors import MienError
from mien.core.events import TIME_INVARIANT_MEASURES, Event, Events
from mien.core.intervals import Interval
from mien.core.summary import Summary
from mien.io.elan import ElanDocument, decode_annotations, encode_annotations, read_document
from mien.io.files import compute_file_digest
from mien.io.tiers import (
    convert_annotation_to_event,
    count_face_annotations,
    list_face_annotations,
    make_face_annotation,
    parse_tier_name,
)

type Annotations = Counter[Interval]

_DOWNLOAD_NAME = re.compile(r"events( ?\(\d+\)|-\d+)?\.tsv")
_OVERWRITE_ADVICE = "to use it anyway, pass --overwrite"
_UNRELATED_MESSAGE = f"its events are from another video or analysis; {_OVERWRITE_ADVICE}"


class ConflictError(MienError):
    """Two concurrent edits are incompatible. Neither has replaced the other."""


def merge_elan_edits(
    path: Path, events: Events, summary: Summary, editions: Mapping[str, str], is_table_edited: bool
) -> Events:
    """Merge the changes made in ELAN into `events`, for a file of release 0.1 or 0.2.

    The base of the three-way merge is the file's entry in `editions`, or else what mien wrote in
    it. So a document that was open in ELAN during other edits does not undo them.
    """
    document = read_document(path)
    _require_same_input(document, summary, path, "choose a file with mien export --events")
    in_elan, in_table = _count_annotations(document), count_face_annotations(events)
    edition = document.properties.get("mien_edition", "")
    encoded_base = editions.get(edition) or document.properties.get("mien_marks")
    problem = f"{path.parent}: events.tsv and {path.name} were both edited"
    advice = "choose one with mien export --events"
    if not encoded_base and is_table_edited and in_elan != in_table:
        raise ConflictError(f"{problem}; {advice}")
    base = Counter(decode_annotations(encoded_base, path)) if encoded_base else in_table
    _require_tiers(document, base, in_elan, path)
    if conflict := _find_conflict(base, in_elan, in_table):
        detail = f"differ on the {conflict.label} at {conflict.start:g} s"
        raise ConflictError(f"{problem}, and {detail}; {advice}")
    removed, added = (base - in_elan) | (base - in_table), (in_elan - base) | (in_table - base)
    return _convert_to_events(base - removed + added, events)


def apply_elan_document(
    document: ElanDocument, path: Path, base_events: Events, summary: Summary
) -> Events:
    """Return `base_events`, from which `document` was written, with the changes made in ELAN."""
    _require_same_input(document, summary, path, "choose a file with mien export --events")
    annotations = _count_annotations(document)
    _require_tiers(document, count_face_annotations(base_events), annotations, path)
    return _convert_to_events(annotations, base_events)


def import_elan_events(path: Path, old_events: Events, summary: Summary, trusted: bool) -> Events:
    """Return the events in an ELAN file, with `review` set by how they differ from `old_events`."""
    document = read_document(path)
    new = _count_annotations(document)
    if document.tiers and not document.event_tiers:
        raise MienError(f"{path}: has no tier named as mien names them, such as face0_blink")
    if not trusted:
        _require_same_input(document, summary, path, _OVERWRITE_ADVICE)
        old, has_digest = count_face_annotations(old_events), "mien_input" in document.properties
        if not has_digest and 2 * (new & old).total() < min(new.total(), old.total()):
            raise MienError(f"{path}: {_UNRELATED_MESSAGE}")
        _require_tiers(document, old, new, path)
    return _convert_to_events(new, old_events)


def read_elan_edition(path: Path) -> tuple[str, str] | None:
    """Return an ELAN file's edition and its encoded annotations, or None if it cannot be read."""
    with suppress(MienError):
        document = read_document(path)
        annotations = list_face_annotations(document.event_tiers)
        return document.properties.get("mien_edition", ""), encode_annotations(annotations)
    return None


def check_selected_file(path: Path, events: Events, old_events: Events) -> None:
    """Raise if `events` are of another video, or if `path` is a download with a newer sibling."""
    from mien.io.codings import read_events

    if not _has_matching_onsets(events, old_events):
        raise MienError(f"{path}: {_UNRELATED_MESSAGE}")
    if not _DOWNLOAD_NAME.fullmatch(path.name):
        return
    for sibling in path.parent.glob("events*.tsv"):
        if (
            _DOWNLOAD_NAME.fullmatch(sibling.name)
            and sibling.stat().st_mtime > path.stat().st_mtime
            and compute_file_digest(sibling) != compute_file_digest(path)
            and _has_matching_onsets(read_events(sibling), old_events)
        ):
            problem = f"{sibling.name} beside it is a later save of the same review"
            raise MienError(f"{path}: {problem}; {_OVERWRITE_ADVICE}")


def _count_annotations(document: ElanDocument) -> Annotations:
    return Counter(list_face_annotations(document.event_tiers))


def _has_matching_onsets(events: Events, old_events: Events) -> bool:
    """Return whether at least half of the unedited, detected `events` start as old ones did."""
    scored = (event for event in events if not isnan(event.score))
    onsets = {round(event.onset, 2) for event in scored if event.review not in ("edited", "added")}
    old_onsets = {round(event.onset, 2) for event in old_events}
    return 2 * len(onsets & old_onsets) >= min(len(onsets), len(old_onsets))


def _require_same_input(document: ElanDocument, summary: Summary, path: Path, advice: str) -> None:
    digest = document.properties.get("mien_input")
    if digest and summary.input_digest and digest != summary.input_digest:
        raise MienError(f"{path}: its events are from another video; {advice}")


def _require_tiers(document: ElanDocument, old: Annotations, new: Annotations, path: Path) -> None:
    """Raise if a tier was renamed or deleted, which is more often a mistake than a rejection."""
    if encoded := document.properties.get("mien_marks"):
        old = Counter(decode_annotations(encoded, path)) & old
    tier_keys, times = {*map(parse_tier_name, document.event_tiers)}, {item[:2] for item in new}
    old_counts = Counter((item.face_id, item.label) for item in old)
    lost_counts = Counter((item.face_id, item.label) for item in old if item[:2] not in times)
    for face_id, label in sorted(old_counts.keys() - tier_keys):
        if 2 * lost_counts[face_id, label] > old_counts[face_id, label]:
            problem = f"the tier face{face_id}_{label} is missing, with all its events"
            raise MienError(f"{path}: {problem}; restore it, empty if they are all false")


def _find_conflict(base: Annotations, left: Annotations, right: Annotations) -> Interval | None:
    """Return an annotation that `left` and `right`, both edits of `base`, changed differently."""
    left_only, right_only = left - base - right, right - base - left
    changed = [*left_only, *right_only]
    index = EventIndex(map(convert_annotation_to_event, changed))
    faceless = {item._replace(face_id=None) for item in changed}
    for old in (base - left) & (base - right):
        event = convert_annotation_to_event(old)
        if old._replace(face_id=None) in faceless or any(index.find_overlapping(event)):
            return old
    index = EventIndex(map(convert_annotation_to_event, right_only))
    for new in left_only:
        event = convert_annotation_to_event(new)
        if any(item.trial_type == event.trial_type for item in index.find_overlapping(event)):
            return new
    return None


def _convert_to_events(annotations: Annotations, old_events: Events) -> Events:
    """Match `annotations` to `old_events`, and set `review` for those added, edited or removed.

    An unchanged event keeps all its measures.
    """
    events, unmatched = [], annotations.copy()
    removed: list[Event] = []
    for event in old_events:
        if event.review == "rejected":
            events.append(event)
        elif unmatched[annotation := make_face_annotation(event)] > 0:
            unmatched[annotation] -= 1
            events.append(event)
        else:
            removed.append(event)
    added = [*map(convert_annotation_to_event, sorted(unmatched.elements()))]
    return Events([*events, *(mark_edit(*pair) for pair in match_events(removed, added))])


def mark_edit(old: Event | None, new: Event | None) -> Event:
    """Return `new` with the id of `old`, its valid measures, and a `review` for the change."""
    if old is None or new is None:
        event = old or new
        assert event
        is_rejected = new is None or new.review == "rejected"
        return replace(event, review="rejected" if is_rejected else "added")
    if make_face_annotation(old) == make_face_annotation(new):
        # A table that stays open lacks the marks that importing its previous save gave.
        is_marked = old.review in ("added", "edited")
        return replace(old, review=new.review or (old.review if is_marked else None))
    names = TIME_INVARIANT_MEASURES if old.trial_type == new.trial_type else ()
    measures = {name: getattr(old, name) for name in (*names, "score", "event_id", "notes")}
    review = "added" if old.review == "added" else "edited"
    position = new.onset, new.duration, new.trial_type, new.face_id
    return Event(*position, review="rejected" if new.review == "rejected" else review, **measures)
