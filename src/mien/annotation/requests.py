"""The edit requests that the review page sends as JSON, and applying them to the review state."""

import math
from dataclasses import dataclass

import msgspec

from mien.annotation import operations
from mien.annotation.log import AnnotationLog
from mien.annotation.operations import END_TOLERANCE_SECONDS, EventKey, InvalidEditError
from mien.annotation.state import Coding, ReviewState
from mien.core.errors import MienError
from mien.core.events import Event, Events, normalize_label
from mien.core.intervals import Interval
from mien.core.tracks import NO_FACE, Tracks
from mien.io.event_files import REJECTED_PREFIX

MAX_TEXT_LENGTH = 200
INVALID_REQUEST = "the edit request is invalid"


class EventReference(msgspec.Struct, frozen=True):
    """An event as the page identifies it."""

    onset: float
    duration: float
    trial_type: str
    face_id: int
    review: str | None = None


class EditRequest(msgspec.Struct, frozen=True, tag_field="action"):
    """The base class of requests. A resent request has the same `request_id`."""

    request_id: str = msgspec.field(name="id")


class StepRequest(EditRequest, frozen=True):
    """The base class of undo and redo. `target` is the id of the edit's request.

    Without one, it applies to the coder's next edit that was stored by `max_time` (Unix time), and
    whose request id does not end with one of `excluded_tabs`.
    """

    target: str | None = None
    max_time: float = math.inf
    excluded_tabs: tuple[str, ...] = ()


class UndoRequest(StepRequest, frozen=True, tag="undo"):
    """Undo an edit."""


class RedoRequest(StepRequest, frozen=True, tag="redo"):
    """Redo an undone edit."""


class EventRequest(EditRequest, frozen=True, tag="event"):
    """Replace the event `before` with `after`, or add `after` if `before` is None."""

    before: EventReference | None
    after: EventReference


class CheckRequest(EditRequest, frozen=True, tag="check"):
    """Mark an interval as checked or unchecked, for one face or, with None, for all."""

    start: float
    end: float
    face_id: int | None
    is_checked: bool = msgspec.field(name="checked")


class NameRequest(EditRequest, frozen=True, tag="name"):
    """Name a face. If another face has `name`, the two exchange names."""

    face_id: int
    name: str


class MergeRequest(EditRequest, frozen=True, tag="merge"):
    """Merge a face into another."""

    face_id: int
    target_face_id: int = msgspec.field(name="into")


class SplitRequest(EditRequest, frozen=True, tag="split"):
    """Assign a face to a new person from `time` on."""

    face_id: int
    time: float = msgspec.field(name="at")


class DiscardRequest(EditRequest, frozen=True, tag="discard"):
    """Remove a face and its events."""

    face_id: int


IdentityRequest = NameRequest | MergeRequest | SplitRequest | DiscardRequest
AnyRequest = UndoRequest | RedoRequest | EventRequest | CheckRequest | IdentityRequest


@dataclass(frozen=True)
class EditContext:
    """The recording against which a request is validated."""

    name: str
    tracks: Tracks
    detected_events: Events


def parse_request(body: object) -> AnyRequest:
    """Convert decoded JSON to a request. Raises `InvalidEditError` if it is not a valid one."""
    try:
        return msgspec.convert(body, AnyRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidEditError(f"{INVALID_REQUEST} ({error})") from error


def select_step_target(log: AnnotationLog, request: StepRequest, coder: str | None) -> str | None:
    """Return the id of the record of `coder` that `request` undoes or redoes, if there is one."""
    is_undo = isinstance(request, UndoRequest)
    undo_ids, redo_ids = log.get_stacks(coder)
    if request.target is not None:
        record = log.find_request(request.target)
        if not record or record.kind != "edit" or not record.belongs_to(coder):
            return None
        # An edit in another tab empties `redo_ids`, but does not prevent this tab's redo.
        return record.id if (record.id in undo_ids) == is_undo else None
    for record_id in reversed(undo_ids if is_undo else redo_ids):
        record = log.records[record_id]
        is_excluded = any(item.endswith(request.excluded_tabs) for item in record.request_ids)
        if record.time <= request.max_time and not is_excluded:
            return record_id
    return None


def has_unverified_face(request: AnyRequest) -> bool:
    """Return whether `request` has a face id that no existing event in it confirms."""
    if isinstance(request, EventRequest):
        return request.before is None or request.before.face_id != request.after.face_id
    return not isinstance(request, StepRequest) and request.face_id is not None


def apply_request(
    state: ReviewState,
    request: EventRequest | CheckRequest | IdentityRequest,
    coder: str | None,
    context: EditContext,
) -> ReviewState:
    """Return `state` after `request`. Raises `InvalidEditError` on failure."""
    try:
        coding = state.get_coding(coder)
        if isinstance(request, EventRequest):
            return state.with_coding(coder, _edit_event(coding, request, context))
        if isinstance(request, CheckRequest):
            face_ids = [request.face_id]
            has_discards = any(item.target_id == NO_FACE for item in state.reassignments)
            if coder and has_discards and request.is_checked and request.face_id is None:
                # If the first coder undoes a discard, this coder has not checked that face.
                face_ids = [*context.tracks.face_ids]
            for face_id in face_ids:
                face_request = msgspec.structs.replace(request, face_id=face_id)
                coding = _edit_check(coding, face_request, context)
            return state.with_coding(coder, coding)
        if coder is not None:
            raise InvalidEditError("a second coder cannot edit identities")
        return _edit_identity(state, request, context.tracks)
    except MienError as error:
        raise InvalidEditError(str(error)) from error
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise InvalidEditError(INVALID_REQUEST) from error


def _edit_event(coding: Coding, request: EventRequest, context: EditContext) -> Coding:
    before = _make_event_key(request.before) if request.before else None
    after = _make_event_key(request.after)
    if before is None or before.trial_type != after.trial_type:
        after = after._replace(trial_type=_normalize_label(after.trial_type))
    if before is None or before[:4] != after[:4]:
        event = Event(*after[:4], score=math.nan)
        operations.validate_events([event], context.tracks, context.name)
        if duplicate := next(filter(after.is_key_of, coding.events), None):
            if before:
                problem = f"there is already such a {after.trial_type} at {after.onset:g} s"
                raise InvalidEditError(problem)
            before = EventKey.from_event(duplicate)  # adding it again confirms it
    return operations.set_event(coding, before, after, context.detected_events)


def _edit_check(coding: Coding, request: CheckRequest, context: EditContext) -> Coding:
    face_ids, last_time = context.tracks.face_ids, context.tracks.time[-1]
    interval = Interval(_round_seconds(request.start), _round_seconds(request.end), request.face_id)
    if request.face_id not in (None, *face_ids):
        raise InvalidEditError(f"there is no face {request.face_id}")
    if not 0 <= interval.start < interval.end <= last_time + END_TOLERANCE_SECONDS:
        problem = f"the interval from {interval.start:g} to {interval.end:g} s is empty"
        raise InvalidEditError(f"{problem}, or is not within the recording")
    return operations.set_checked(coding, interval, request.is_checked, face_ids)


def _edit_identity(state: ReviewState, request: IdentityRequest, tracks: Tracks) -> ReviewState:
    match request:
        case NameRequest(face_id=face_id, name=name):
            return _assign_name(state, tracks, face_id, _normalize_text(name))
        case MergeRequest():
            return operations.merge_faces(state, tracks, request.face_id, request.target_face_id)
        case SplitRequest():
            return operations.split_face(
                state, tracks, request.face_id, _round_seconds(request.time)
            )
        case DiscardRequest():
            return operations.discard_face(state, tracks, request.face_id)


def _assign_name(state: ReviewState, tracks: Tracks, face_id: int, name: str) -> ReviewState:
    holder_id = next((key for key, value in state.names.items() if value == name), face_id)
    previous_name = state.names.get(face_id)
    state = operations.name_face(state, tracks, holder_id, None)
    state = operations.name_face(state, tracks, face_id, name)
    if holder_id == face_id:
        return state
    return operations.name_face(state, tracks, holder_id, previous_name)


def _make_event_key(event: EventReference) -> EventKey:
    verdict = event.review if event.review in (None, "rejected") else "kept"
    onset, duration = _round_seconds(event.onset), _round_seconds(event.duration)
    return EventKey(onset, duration, event.trial_type, event.face_id, verdict)


def _round_seconds(seconds: float) -> float:
    if not math.isfinite(seconds):
        raise ValueError(seconds)
    return round(seconds, 4)


def _normalize_text(text: str) -> str:
    text = " ".join(text.split())
    if len(text) > MAX_TEXT_LENGTH or any(ord(character) < 32 for character in text):
        raise InvalidEditError(f"use at most {MAX_TEXT_LENGTH} characters, all printable")
    return text.encode().decode()  # raises for a lone surrogate, which cannot be written


def _normalize_label(text: str) -> str:
    label = normalize_label(_normalize_text(text))
    if label in ("", "n/a") or label.startswith(REJECTED_PREFIX):
        raise InvalidEditError(f"{label!r} is reserved in events.tsv; choose another label")
    return label
