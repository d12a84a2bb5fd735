"""Convert the corrections of releases 0.1 and 0.2 to an annotation log.

Those releases stored the corrected events in `events.tsv` and `coders/*.tsv`. Release 0.2 kept the
identity edits, the checked intervals and the undo stacks in `review.json`.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from math import dist, nan
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from mien.annotation import external_edits
from mien.annotation.detections import Detections
from mien.annotation.diff import diff_changes, store_event
from mien.annotation.log import AnnotationLog, Record, SetEvent, StartCoding
from mien.annotation.operations import EventKey, get_names, validate_events
from mien.annotation.replay import View, build_view
from mien.annotation.state import Coding, Reassignment, ReviewState, normalize_coder_name
from mien.annotation.table_edits import read_edited_table
from mien.core.errors import MienError, check_format_version
from mien.core.events import Event, Events
from mien.core.intervals import Interval
from mien.core.summary import Summary
from mien.core.tracks import Tracks
from mien.io.event_files import parse_events
from mien.io.tiers import count_face_annotations
from mien.storage.directory import EVENTS_FILE, REVIEW_FILE, get_table_name, list_conflicted_copies
from mien.storage.manifest import Manifest

FORMAT_VERSION = 1


class _StoredInterval(msgspec.Struct):
    start: float
    end: float
    face_id: int | None


class _StoredReassignment(msgspec.Struct):
    face_id: int
    to: int
    start: float | None = None


class _ReviewFile(msgspec.Struct):
    names: dict[str, str]  # by face id
    moves: list[_StoredReassignment]
    checked: list[_StoredInterval]
    coders: dict[str, list[_StoredInterval]]
    notes: dict[str, list[str]]  # the undo stacks, and the ids of applied requests


class LegacyReview(NamedTuple):
    """The corrected state of a result, and its undo stacks."""

    state: ReviewState
    journal: Mapping[str, list[str]]
    origin: str | None = None  # the file with edits that the release had not imported


def read_legacy_table(manifest: Manifest, name: str, tracks: Tracks) -> Events:
    """Read the event table `name`, as mien wrote it or as a user saved it."""
    if not (path := manifest.directory / name).exists():
        raise MienError(f"{path}: is missing; mien history can restore it")
    if not manifest.is_edited(name):
        return parse_events(path.read_bytes())
    return read_edited_table(path).assign_faces(tracks)


def read_legacy_review(
    manifest: Manifest,
    summary: Summary,
    detections: Detections,
    elan_name: str | None,
    is_version: bool = False,
) -> LegacyReview:
    """Read a result or a version in its history. `elan_name` is an edited ELAN file to merge."""
    directory = manifest.directory
    for name in list_conflicted_copies(directory, summary):
        problem = "is a conflicted copy from an earlier release, which cannot be merged"
        advice = "keep the right one of the two files, and move the other out of the directory"
        raise external_edits.ConflictError(f"{directory / name}: {problem}; {advice}")
    state, journal = _read_review_file(manifest, detections)
    tracks, detected_events = detections.identify(state.reassignments, state.names)
    state = replace(state, events=detected_events)
    coders = {normalize_coder_name(path.stem): path for path in directory.glob("coders/*.tsv")}
    checked = {coder: coding.checked for coder, coding in state.codings.items()}
    for coder in state.coders.keys() - coders.keys():
        if manifest.get_digest(get_table_name(coder)):
            raise MienError(f"{directory / get_table_name(coder)}: {_MISSING_MESSAGE}")
    has_table = not is_version or (directory / EVENTS_FILE).exists()
    for coder_name in [None] * has_table + sorted(coders):
        events = read_legacy_table(manifest, name := get_table_name(coder_name), tracks)
        if manifest.is_edited(name):
            validate_events(events, tracks, directory / name, lambda: detections.events)
            _require_same_people(events, tracks, directory / name)
        state = state.with_coding(coder_name, Coding(events, checked.get(coder_name, ())))
    is_table_edited = manifest.has_pending_edit(EVENTS_FILE)
    origin = EVENTS_FILE if is_table_edited else None
    if elan_name:
        path, editions = directory / elan_name, manifest.metadata.elan_editions
        try:
            events = external_edits.merge_elan_edits(
                path, state.events, summary, editions, is_table_edited
            )
        except external_edits.ConflictError:
            if not is_version:
                raise
            events = external_edits.import_elan_events(path, state.events, summary, trusted=True)
        validate_events(events, tracks, path, lambda: state.events)
        if count_face_annotations(events) != count_face_annotations(state.events):
            state, origin = replace(state, events=events), elan_name
    return LegacyReview(state, journal, origin)


def record_state(
    log: AnnotationLog, detections: Detections, state: ReviewState, template: Record
) -> AnnotationLog:
    """Extend `log`, which has no active record, so that its view of `detections` is `state`."""
    view = build_view(detections, AnnotationLog())
    identities = replace(view.review, names=state.names, reassignments=state.reassignments)
    records = AnnotationLog()
    for target in (identities, state):
        records, view = _record_change(records, detections, view, target, template)
    operations = [operation for item in records.list_active() for operation in item.operations]
    if not (operations or template.disabled):
        return log
    return log.extend(structs.replace(template, operations=operations))


def migrate_review(
    review: LegacyReview, detections: Detections, template: Record, with_undo_stacks: bool
) -> AnnotationLog:
    """Return a log whose view is `review.state`. Each step of its undo stacks becomes a record."""
    journal = review.journal if with_undo_stacks else {}
    state, steps = review.state, list[tuple[str | None, dict[str, Any]]]()
    for coder in [*review.state.coders, None]:
        for step in _list_steps(journal, "undo", coder):
            if not (earlier_state := _apply_step(state, step)):
                break  # it was superseded by an edit in another program
            state = earlier_state
            steps.append((coder, _invert_step(step)))
    log = record_state(AnnotationLog(), detections, state, template)
    view = build_view(detections, log)
    for coder, step in reversed(steps):
        log, view = _record_step(log, detections, view, step, template, coder) or (log, view)
    log, view = _record_change(log, detections, view, review.state, template)
    for coder in review.state.codings:
        redo_view, redo_ids = view, []
        for step in _list_steps(journal, "redo", coder):
            if not (redone := _record_step(log, detections, redo_view, step, template, coder)):
                break
            log, redo_view = redone
            redo_ids += log.heads
        for record_id in reversed(redo_ids):
            log = log.extend(
                structs.replace(template, kind="undo", coder=coder, disabled=[record_id])
            )
    if request_ids := journal.get("edit_ids"):
        log = log.extend(structs.replace(template, request_ids=request_ids))
    return log


def freeze_events(log: AnnotationLog, detections: Detections, template: Record) -> AnnotationLog:
    """Make every event an annotation. Release 0.1 did not record which rows a user had edited."""
    view = build_view(detections, log)
    stored_events = [store_event(event, view.locator) for event in view.review.events]
    operations = [StartCoding(None, True), *(SetEvent(None, item, item) for item in stored_events)]
    return log.extend(structs.replace(template, operations=operations))


_MISSING_MESSAGE = "is missing; wait until it has synced, or restore a version with mien history"


def _read_review_file(
    manifest: Manifest, detections: Detections
) -> tuple[ReviewState, dict[str, list[str]]]:
    def load_intervals(intervals: list[_StoredInterval]) -> tuple[Interval, ...]:
        return tuple(Interval(*structs.astuple(item)) for item in intervals)

    if not (path := manifest.directory / REVIEW_FILE).exists():
        if manifest.get_digest(REVIEW_FILE):
            raise MienError(f"{path}: {_MISSING_MESSAGE}")
        return ReviewState(Events(), names=get_names(detections.tracks)), {}
    try:
        content = json.loads(path.read_bytes())
        check_format_version(path, content["format_version"], FORMAT_VERSION)
        stored = msgspec.convert(content, _ReviewFile)
        names = {int(face_id): name for face_id, name in stored.names.items()}
    except (OSError, ValueError, LookupError, TypeError) as error:
        advice = "restore a version with mien history"
        raise MienError(f"{path}: is damaged ({error}); {advice}") from error
    coders = {
        normalize_coder_name(name): Coding(Events(), load_intervals(intervals))
        for name, intervals in stored.coders.items()
    }
    moves = tuple(Reassignment(*structs.astuple(item)) for item in stored.moves)
    if not detections.is_stored:  # they are already applied in tracks.csv
        moves = ()
    return ReviewState(Events(), load_intervals(stored.checked), coders, names, moves), stored.notes


def _require_same_people(events: Events, tracks: Tracks, path: Path) -> None:
    """Raise if most events of a face were at another face's position, as under other tracks."""
    positions = {
        face_id: (person.usual_x, person.usual_y)
        for face_id, person in tracks.people.items()
        if person.usual_x is not None and person.usual_y is not None
    }
    located = [
        item for item in events if item.usual_x == item.usual_x and item.face_id in positions
    ]
    misplaced = [
        event
        for event in located
        if min(positions, key=lambda key: dist(positions[key], (event.usual_x, event.usual_y)))
        != event.face_id
        and positions[event.face_id] != (event.usual_x, event.usual_y)
    ]
    if 2 * len(misplaced) > len(located):
        problem = "its face ids are those of another analysis"
        advice = (
            "correct its face_id column, clear usual_x, and import it with mien export --events"
        )
        raise MienError(f"{path}: {problem}; {advice}")


def _list_steps(
    journal: Mapping[str, list[str]], stack: str, coder: str | None
) -> Iterator[dict[str, Any]]:
    """Yield the steps of the `undo` or `redo` stack, from the top."""
    with suppress(ValueError):
        key = stack if coder is None else f"{stack} {coder.casefold()}"
        yield from map(json.loads, reversed(journal.get(key, [])))


def _invert_step(step: dict[str, Any]) -> dict[str, Any]:
    codings = [
        entry | {"events": entry["events"][::-1], "checked": entry["checked"][::-1]}
        for entry in step["codings"]
    ]
    return {"codings": codings, "people": step["people"] and step["people"][::-1]}


def _apply_step(state: ReviewState, step: dict[str, Any]) -> ReviewState | None:
    """Apply a stored diff of (removed, added) pairs. Return None if it no longer applies."""
    for entry in step["codings"]:
        coding = state.get_coding(entry["coder"])
        events, checked = [*coding.events], coding.checked
        removed, added = (
            [Event(**{"score": nan} | row) for row in side] for side in entry["events"]
        )
        for key in map(EventKey.from_event, removed):
            matches = (index for index, event in enumerate(events) if key.is_key_of(event))
            if (index := next(matches, None)) is None:
                return None
            del events[index]
        unchecked, intervals = ([Interval(*row) for row in side] for side in entry["checked"])
        intervals = [*(item for item in checked if item not in unchecked), *intervals]
        state = state.with_coding(entry["coder"], Coding(Events([*events, *added]), (*intervals,)))
    if step["people"]:
        old, new = ([Reassignment(*row) for row in side["moves"]] for side in step["people"])
        removed_ids = {item.target_id for item in old[len(new) :] if item.start is not None}
        used_ids = {
            item.face_id for coding in state.codings.values() for side in coding for item in side
        }
        if (*old,) != state.reassignments or removed_ids & used_ids:
            return None
        state = replace(state, names=dict(step["people"][1]["names"]), reassignments=(*new,))
    return state


def _record_step(
    log: AnnotationLog,
    detections: Detections,
    view: View,
    step: dict[str, Any],
    template: Record,
    coder: str | None,
) -> tuple[AnnotationLog, View] | None:
    if step["people"]:  # replaying an identity edit changes the codings
        step = step | {"codings": []}
    if not (state := _apply_step(view.review, step)):
        return None
    template = structs.replace(template, kind="edit", coder=coder)
    return _record_change(log, detections, view, state, template)


def _record_change(
    log: AnnotationLog, detections: Detections, view: View, state: ReviewState, template: Record
) -> tuple[AnnotationLog, View]:
    operations, state = diff_changes(view.review, state, view.locator, view.detected_events)
    if operations or template.kind == "edit":
        log = log.extend(structs.replace(template, operations=operations))
    if (state.reassignments, state.names) == (view.review.reassignments, view.review.names):
        return log, view._replace(review=state)
    return log, build_view(detections, log)
