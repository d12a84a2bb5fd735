"""Compute a view: apply the annotation log to the detections of any analysis of the recording."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import inf, nan
from typing import NamedTuple

from mien.annotation import log, operations
from mien.annotation.anchors import FaceLocator
from mien.annotation.detections import Detections
from mien.annotation.diff import list_changed_events, replace_events
from mien.annotation.intervals import EventIndex, IntervalSet
from mien.annotation.state import Coding, Reassignment, ReviewState, normalize_coder_name
from mien.core.events import EVENT_TYPES, Event, Events
from mien.core.intervals import Interval, merge_intervals
from mien.core.tracks import NO_FACE, Tracks
from mien.events.detection import add_event_context

MAX_INCREMENTAL_UTTERANCES = 20  # if more change, updating every event's context is no slower
MIN_OVERLAP = 0.2  # the intersection over union from which a verdict applies to a detection


class View(NamedTuple):
    """Detections with annotations applied."""

    review: ReviewState
    tracks: Tracks
    detected_events: Events  # with only the identity edits applied
    locator: FaceLocator
    unplaced_count: int = 0  # of annotations whose face this analysis does not track as one person


@dataclass
class _Annotation:
    """What people made of one event. `event` is None if it is deleted."""

    detected: Event | None
    event: Event | None
    analysis: str


@dataclass
class _CodingState:
    is_blank: bool = False
    annotations: dict[str, _Annotation] = field(default_factory=dict)  # by event id
    confirmed: dict[str, Event] = field(default_factory=dict)
    checked: list[Interval] = field(default_factory=list)
    has_foreign_checks: bool = False  # whether any was made on another analysis


def build_view(detections: Detections, annotation_log: log.AnnotationLog) -> View:
    """Apply the active records of `annotation_log` to `detections`."""
    replay = _Replay(detections)
    for record in annotation_log.list_active():
        replay.apply_record(record)
    reassignments, names = replay.locator.reassignments, replay.names
    tracks, detected_events = detections.identify(reassignments, names)
    review = ReviewState(detected_events, names=names, reassignments=reassignments)
    for coder, coding in replay.codings.items():
        events = _apply_coding(coding, detected_events, detections.key)
        events = update_context(events, detected_events, tracks)
        review = review.with_coding(coder, Coding(events, tuple(coding.checked)))
    return View(review, tracks, detected_events, replay.locator, replay.unplaced_count)


def update_context(events: Events, old_events: Events, tracks: Tracks) -> Events:
    """Apply `add_event_context` to the `events` that differ from `old_events`, or are affected."""
    if events is old_events:
        return events
    removed, added = list_changed_events(old_events, events)
    utterances = [event for event in (*removed, *added) if event.trial_type == "speaking"]
    if len(utterances) > MAX_INCREMENTAL_UTTERANCES:
        return add_event_context(events, tracks)
    affected = {id(event): event for event in added}
    for utterance in utterances:
        affected |= {id(event): event for event in events if event.overlap(utterance) >= 0}
    # An event's context depends on the speech that overlaps it, and on no other event.
    start = min((event.onset for event in affected.values()), default=0)
    end = max((event.end for event in affected.values()), default=0)
    speech = (event for event in events if event.trial_type == "speaking")
    affected |= {id(event): event for event in speech if event.onset <= end and start <= event.end}
    old_affected = Events(affected.values())
    updated = dict(zip(map(id, old_affected), add_event_context(old_affected, tracks), strict=True))
    return replace_events(events, updated)


class _Replay:
    """The annotations so far, with the face ids of one analysis."""

    def __init__(self, detections: Detections) -> None:
        self.detections, self.locator = detections, FaceLocator(detections.tracks)
        self.names = operations.get_names(detections.tracks)
        self.codings: dict[str | None, _CodingState] = {None: _CodingState()}
        self.unplaced_count = 0
        self._analysis, self._has_same_tracks = "", True  # of the current record

    def apply_record(self, record: log.Record) -> None:
        self._analysis = record.analysis
        self._has_same_tracks = self.detections.has_tracks_of(record.analysis)
        unchecked_codings = []
        for operation in record.operations:
            match operation:
                case log.StartCoding():
                    self._get_coding(operation.coder).is_blank = operation.is_blank
                case log.SetEvent():
                    self._set_event(operation)
                case log.ConfirmEvents():
                    self._confirm_events(operation)
                case log.SetChecked():
                    self._set_checked(operation)
                    if not operation.is_checked:
                        unchecked_codings.append(self._get_coding(operation.coder))
                case _:
                    self._edit_identity(operation)
        for coding in unchecked_codings:
            checked, items = IntervalSet(coding.checked), coding.confirmed.items()
            coding.confirmed = {key: event for key, event in items if checked.has_event(event)}

    def _get_coding(self, coder: str | None) -> _CodingState:
        name = coder and normalize_coder_name(coder, filter(None, self.codings))
        return self.codings.setdefault(name, _CodingState())

    def _load_event(self, stored: log.StoredEvent | None) -> Event | None:
        if stored is None:
            return None
        face_id = self.locator.find_face(stored.anchor, self._has_same_tracks)
        if face_id is None or face_id == NO_FACE:
            self.unplaced_count += face_id is None
            return None
        columns: dict = {"score": nan} | stored.columns
        return Event(**columns, face_id=face_id, event_id=stored.id, notes=stored.notes)

    def _find_face(self, anchors: list[log.Anchor]) -> int | None:
        """Return the face at most of `anchors`, and count the annotation if there is none."""
        counts = self.locator.count_faces(anchors, self._has_same_tracks)
        face_id, count = max(counts.items(), key=lambda item: item[1], default=(None, 0))
        is_found = 2 * count > counts.total() and 3 * count >= len(anchors)
        self.unplaced_count += not self._has_same_tracks and not is_found
        return face_id if is_found else None

    def _set_event(self, operation: log.SetEvent) -> None:
        before, after = self._load_event(operation.before), self._load_event(operation.after)
        if not (stored := operation.before or operation.after):
            return
        annotations = self._get_coding(operation.coder).annotations
        if not (annotation := annotations.get(stored.id)):
            annotations[stored.id] = _Annotation(before, after, self._analysis)
        elif before and after and annotation.event:
            annotation.event = _merge_changes(annotation.event, before, after)
        else:
            annotation.event = after

    def _confirm_events(self, operation: log.ConfirmEvents) -> None:
        coding = self._get_coding(operation.coder)
        checked = IntervalSet(coding.checked)
        for stored in operation.events:  # one in a checked interval is from a concurrent check
            if (event := self._load_event(stored)) and not checked.has_event(event):
                coding.confirmed[stored.id] = event

    def _set_checked(self, operation: log.SetChecked) -> None:
        coding, face_id = self._get_coding(operation.coder), None
        if operation.face and (face_id := self._find_face(operation.face)) is None:
            return
        target = Interval(operation.start, operation.end, face_id)
        intervals = [target] if operation.is_checked else []
        for interval in coding.checked:
            intervals += interval.subtract(target) if interval.face_id == face_id else [interval]
        coding.checked = merge_intervals(intervals)
        coding.has_foreign_checks |= self._analysis != self.detections.key

    def _edit_identity(self, operation: log.IdentityOperation) -> None:
        if (face_id := self._find_face(operation.face)) is None:
            return
        locator, times = self.locator, self.locator.get_times(face_id)
        match operation:
            case log.NameFace(name=name):
                items = self.names.items()
                self.names = {key: text for key, text in items if key != face_id and text != name}
                if name:
                    self.names[face_id] = name
            case log.SplitFace(start=start) if times[0] < start <= times[-1]:
                target_id = operations.make_face_id(locator.tracks, locator.reassignments)
                self._apply_reassignment(Reassignment(face_id, target_id, start))
            case log.MergeFaces(target=target):
                if (found_id := self._find_face(target)) is None or found_id == face_id:
                    return
                arguments = locator.tracks, locator.face_ids, face_id, found_id
                if self._has_same_tracks or operations.find_coappearance(*arguments) is None:
                    self._apply_reassignment(Reassignment(face_id, found_id))
                else:
                    self.unplaced_count += 1
            case log.DiscardFace(face=[first, *_] as anchors):
                # If other tracks join a passer-by to a participant, keep the participant.
                is_annotated = (times >= first.time - 1) & (times <= anchors[-1].time + 1)
                if is_annotated.mean() >= 0.5:
                    self._apply_reassignment(Reassignment(face_id, NO_FACE))
                else:
                    self.unplaced_count += 1

    def _apply_reassignment(self, change: Reassignment) -> None:
        self.locator = self.locator.reassign(change)
        self.names = operations.transfer_names(self.names, change)
        for coding in self.codings.values():
            coding.checked = [*_reassign_intervals(coding.checked, change)]
            for annotation in coding.annotations.values():
                annotation.detected, annotation.event = (
                    event and operations.reassign_event(event, change)
                    for event in (annotation.detected, annotation.event)
                )
            confirmed = (
                operations.reassign_event(item, change) for item in coding.confirmed.values()
            )
            coding.confirmed = {event.event_id or "": event for event in confirmed if event}


def _reassign_intervals(intervals: Iterable[Interval], change: Reassignment) -> Iterable[Interval]:
    boundary = -inf if change.start is None else change.start
    for start, end, face_id, _ in intervals:
        if face_id != change.face_id:
            yield Interval(start, end, face_id)
            continue
        if start < boundary:
            yield Interval(start, min(end, boundary), face_id)
        if end > boundary and change.target_id != NO_FACE:
            yield Interval(max(start, boundary), end, change.target_id)


def _merge_changes(current: Event, before: Event, after: Event) -> Event:
    """Apply to `current` the fields that an edit changed. A concurrent one may have set others."""
    fields = "onset", "duration", "trial_type", "face_id"
    changes = {
        key: getattr(after, key) for key in fields if getattr(after, key) != getattr(before, key)
    }
    if "onset" in changes or "duration" in changes:
        changes |= {"onset": after.onset, "duration": after.duration}
    position = {key: getattr(current, key) for key in fields} | changes
    review = current.review if after.review == before.review else after.review
    if current.review == "rejected" != before.review and changes:
        review = "rejected"  # a move made in ignorance of the verdict does not revoke it
    elif review == "accepted" and position != {key: getattr(after, key) for key in fields}:
        review = current.review
    notes = {*current.notes} - ({*before.notes} - {*after.notes})
    new_notes = dict(sorted(notes)) | dict({*after.notes} - {*before.notes})
    source = after if changes else current
    return replace(source, **position, review=review, notes=tuple(sorted(new_notes.items())))


def _apply_coding(coding: _CodingState, detected_events: Events, analysis_key: str) -> Events:
    """Return the annotated events, with the detections that no annotation replaces."""
    if not (coding.annotations or coding.has_foreign_checks or coding.is_blank):
        return detected_events
    detections = Events() if coding.is_blank else detected_events
    events = {event.event_id: event for event in detections}
    if any(annotation.analysis != analysis_key for annotation in coding.annotations.values()):
        index = EventIndex(detections)
    else:
        index = EventIndex([])
    confirmed: dict[str, Event] = {}
    if coding.has_foreign_checks:
        checked, confirmed = IntervalSet(coding.checked), coding.confirmed
        events = {key: event for key, event in events.items() if not checked.has_event(event)}
    owners: dict[str | None, _Annotation] = {}  # the annotation that replaces each detection
    annotated: dict[int, Event] = {}
    for event_id, annotation in coding.annotations.items():
        replaced_ids: list[str | None] = [event_id]
        if annotation.analysis != analysis_key:
            replaced_ids += (item.event_id for item in _find_detections(annotation, index))
        for replaced_id in replaced_ids:
            events.pop(replaced_id, None)
            owner, owners[replaced_id] = owners.get(replaced_id), annotation
            if owner and owner.analysis != annotation.analysis and _is_duplicate(owner, annotation):
                annotated.pop(id(owner), None)  # copies with different analyses both reviewed it
        if annotation.event:
            annotated[id(annotation)] = annotation.event
    kept = [event for key, event in confirmed.items() if key not in coding.annotations]
    return Events(
        [*(events[key] for key in events if key not in confirmed), *kept, *annotated.values()]
    )


def _find_detections(annotation: _Annotation, index: EventIndex) -> Iterable[Event]:
    """Yield the detections that an annotation from another analysis is about."""
    for event in filter(None, (annotation.detected, annotation.event)):
        for item in index.find_overlapping(event):
            if _is_same_label(item.trial_type, event.trial_type) and _is_same_movement(item, event):
                yield item


def _is_same_label(first: str, second: str) -> bool:
    """Return whether two labels are equal, or are spellings of one custom label."""
    if first == second or first in EVENT_TYPES or second in EVENT_TYPES:
        return first == second
    from mien.io.table_reader import normalize_name  # imports pandas

    return normalize_name(first) == normalize_name(second)


def _is_same_movement(detection: Event, event: Event) -> bool:
    overlap = detection.overlap(event)
    union = detection.duration + event.duration - overlap
    return overlap >= min(detection.duration / 2, MIN_OVERLAP * union)


def _is_duplicate(first: _Annotation, second: _Annotation) -> bool:
    return bool(first.detected and second.detected and first.detected.overlap(second.detected) > 0)
