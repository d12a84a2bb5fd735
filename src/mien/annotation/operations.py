"""Edit operations on events, checked intervals and identities. They are pure functions.

An identity edit sets only `names` and `reassignments`. Replaying the log applies it to the events.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from math import inf, isnan, nan
from typing import NamedTuple

import numpy as np

from mien.annotation.state import Coding, Reassignment, ReviewState
from mien.core.errors import MienError
from mien.core.events import REVIEW_STATES, TIME_INVARIANT_MEASURES, Event, Events, replace_columns
from mien.core.intervals import Interval, merge_intervals
from mien.core.settings import check_names
from mien.core.tracks import NO_FACE, Tracks
from mien.identity.people import attach_people
from mien.io.tiers import count_face_annotations, make_face_annotation

CONCURRENT_EDIT_MESSAGE = "that event was changed meanwhile, in another tab or program"
END_TOLERANCE_SECONDS = 1.0  # a player's time runs past the start of the last frame
MAX_MERGE_OVERLAP_SECONDS = 1.0  # two tracks of one face can overlap briefly at a handover


class InvalidEditError(MienError):
    """An edit is invalid, or no longer applies. Retrying it cannot succeed."""


class EventKey(NamedTuple):
    """The fields of an event that a coder sets. The review page identifies an event by them."""

    onset: float
    duration: float
    trial_type: str
    face_id: int
    verdict: str | None  # "kept", "rejected", or None if it is not reviewed

    @classmethod
    def from_event(cls, event: Event) -> EventKey:
        """Return the key of `event`, with its times rounded as in the files."""
        verdict = event.review if event.review in (None, "rejected") else "kept"
        onset, duration = round(event.onset, 4), round(event.duration, 4)
        return cls(onset, duration, event.trial_type, event.face_id, verdict)

    def is_key_of(self, event: Event) -> bool:
        """Return whether `event` has this key, ignoring the verdict."""
        return abs(event.onset - self.onset) < 1e-3 and EventKey.from_event(event)[:4] == self[:4]


def set_event(coding: Coding, old_key: EventKey | None, key: EventKey, detected: Events) -> Coding:
    """Change the event that has `old_key` to `key`, or add an event if `old_key` is None.

    The event becomes `accepted` if it matches a `detected` event, and `edited` if not.
    """
    events = list(coding.events)
    if old_key is None:
        events.append(Event(*key[:4], score=nan, review="added"))
        return coding._replace(events=Events(events))
    for index, event in enumerate(events):
        if old_key.is_key_of(event) and EventKey.from_event(event) == old_key:
            updated = _update_event(event, key, detected)
            events[index] = replace(updated, event_id=event.event_id, notes=event.notes)
            return coding._replace(events=Events(events))
    raise InvalidEditError(CONCURRENT_EDIT_MESSAGE)


def set_checked(coding: Coding, target: Interval, is_checked: bool, face_ids: list[int]) -> Coding:
    """Mark `target` as checked or unchecked, for its face or, if that is None, for all faces."""
    checked = list(coding.checked)
    if not is_checked and target.face_id is not None:
        # An interval that was checked for all faces stays checked for the other `face_ids`.
        shared = [item for item in checked if item.face_id is None and item.touches(target)]
        checked = [item for item in checked if item not in shared]
        checked += [item._replace(face_id=face_id) for item in shared for face_id in face_ids]
    remaining = []
    for interval in checked:
        is_affected = target.face_id in (None, interval.face_id)
        remaining += interval.subtract(target) if is_affected else [interval]
    intervals = merge_intervals([*remaining, target] if is_checked else remaining)
    return coding._replace(checked=tuple(intervals))


def validate_events(
    events: Iterable[Event], tracks: Tracks, name: object, get_exempt: Callable[[], Events] = Events
) -> None:
    """Raise for an event that is outside `tracks` or of no face in them, unless it is exempt."""
    face_ids, start_time, end_time = (
        set(tracks.people or tracks.face_ids),
        min(tracks.time[0], 0),
        tracks.time[-1],
    )
    exempt: Counter[Interval] | None = None
    for event in events:
        if not event.trial_type.strip() or event.review not in (None, *REVIEW_STATES):
            problem = f"has no label, or an unknown review ({event.review!r})"
        elif event.face_id not in face_ids:
            problem = f"is of face {event.face_id}, and there is no such face"
        elif not start_time <= event.onset <= event.end:
            problem = "starts before the recording, or ends before it starts"
        elif event.end > end_time + END_TOLERANCE_SECONDS:
            problem = (
                f"ends at {event.end:g} s, and the recording at {end_time:.2f} s; "
                "did a spreadsheet misread the decimal points?"
            )
        else:
            continue
        if exempt is None:
            unreviewed_events = Events(replace(item, review=None) for item in get_exempt())
            exempt = count_face_annotations(unreviewed_events)
        if isnan(event.end) or make_face_annotation(event) not in exempt:
            raise MienError(f"{name}: the {event.trial_type} at {event.onset:g} s {problem}")


def name_face(state: ReviewState, tracks: Tracks, face_id: int, name: str | None) -> ReviewState:
    """Set the name of `face_id`, or remove it if `name` is None or blank."""
    _require_faces(tracks, face_id)
    names = {key: value for key, value in state.names.items() if key != face_id}
    if name and name.strip():
        names[face_id] = name.strip()
    default_names = {f"face{key}" for key in tracks.face_ids if key not in names}
    check_names([*names.values()])
    if duplicates := default_names & set(names.values()):
        raise MienError(f"{duplicates.pop()} is the default name of another face")
    return replace(state, names=names)


def merge_faces(state: ReviewState, tracks: Tracks, face_id: int, target_id: int) -> ReviewState:
    """Merge `face_id` into `target_id`, which keeps its name if it has one."""
    _require_faces(tracks, face_id, target_id)
    if face_id == target_id:
        raise MienError(f"face {face_id} cannot be merged with itself")
    if (time := find_coappearance(tracks, tracks.face_id, face_id, target_id)) is not None:
        problem = f"faces {face_id} and {target_id} are both in view at {time:.1f} s"
        raise MienError(f"{problem}, so they are two people; split one of them first")
    return _add_reassignment(state, Reassignment(face_id, target_id))


def find_coappearance(
    tracks: Tracks, face_ids: np.ndarray, face_id: int, target_id: int
) -> float | None:
    """Return when two of `face_ids` are first in view together, unless that is only a handover."""
    overlap = _find_overlap(tracks, face_ids, face_id, target_id)
    frame_seconds = float(np.ptp(tracks.time)) / max(int(np.ptp(tracks.frame)), 1)
    is_handover = overlap.sum() * frame_seconds <= MAX_MERGE_OVERLAP_SECONDS
    return None if is_handover else float(tracks.time[overlap][0])


def split_face(state: ReviewState, tracks: Tracks, face_id: int, time: float) -> ReviewState:
    """Assign `face_id` to a new person from `time` (s) on."""
    _require_faces(tracks, face_id)
    times = tracks.time[tracks.face_id == face_id]
    if not times[0] < time <= times[-1]:
        problem = f"face {face_id} is tracked from {times[0]:.2f} to {times[-1]:.2f} s"
        raise MienError(f"{problem}, so it cannot be split at {time:.2f} s")
    target_id = make_face_id(tracks, state.reassignments)
    return _add_reassignment(state, Reassignment(face_id, target_id, float(time)))


def make_face_id(tracks: Tracks, reassignments: Iterable[Reassignment]) -> int:
    """Return an id that neither `tracks` nor `reassignments` use."""
    return (
        max([int(tracks.face_id.max()), *(key for item in reassignments for key in item[:2])]) + 1
    )


def discard_face(state: ReviewState, tracks: Tracks, face_id: int) -> ReviewState:
    """Remove a face that is not a participant, such as a poster, with its events."""
    _require_faces(tracks, face_id)
    return _add_reassignment(state, Reassignment(face_id, NO_FACE))


def get_names(tracks: Tracks) -> dict[int, str]:
    """Return the names of the named people in `tracks`, by face id."""
    return {face_id: person.name for face_id, person in tracks.people.items() if person.name}


def transfer_names(names: Mapping[int, str], change: Reassignment) -> dict[int, str]:
    """Return `names` after `change`. An unnamed face takes the name of one merged into it."""
    names = dict(names)
    name = names.pop(change.face_id, None) if change.start is None else None
    if name and change.target_id != NO_FACE:
        names.setdefault(change.target_id, name)
    return names


def reassign_rows(tracks: Tracks, face_ids: np.ndarray, change: Reassignment) -> np.ndarray:
    """Return `face_ids`, one for each row of `tracks`, after `change`."""
    (face_id, target_id, start), face_ids = change, face_ids.copy()
    rows = (face_ids == face_id) & (tracks.time >= (-inf if start is None else start))
    if target_id != NO_FACE:
        face_ids[rows & _find_overlap(tracks, face_ids, face_id, target_id)] = NO_FACE
    face_ids[rows & (face_ids == face_id)] = target_id
    return face_ids


def reassign_tracks(
    tracks: Tracks, reassignments: tuple[Reassignment, ...], names: Mapping[int, str]
) -> Tracks:
    """Apply identity edits to the unedited `tracks`."""
    if not reassignments:
        return tracks if names == get_names(tracks) else attach_people(tracks, names)
    face_ids = tracks.face_id
    for reassignment in reassignments:
        face_ids = reassign_rows(tracks, face_ids, reassignment)
    pair_keys = tracks.stretch.astype(np.int64) * (int(face_ids.max()) + 2) + face_ids
    tracklet_ids = np.unique(pair_keys, return_inverse=True)[1].astype(np.int32)
    tracks = replace(tracks, face_id=face_ids, stretch=tracklet_ids).keeping(face_ids != NO_FACE)
    return attach_people(tracks, names)


def reassign_event(event: Event, change: Reassignment) -> Event | None:
    """Give `event` to the face that has its midpoint after `change`, or return None for none."""
    face_id, target_id, start = change
    if event.face_id != face_id or (start is not None and event.middle < start):
        return event
    return None if target_id == NO_FACE else replace_columns(event, face_id=target_id)


def reassign_events(events: Events, reassignments: Iterable[Reassignment]) -> Events:
    """Apply `reassignments` to `events`."""
    for change in reassignments:
        events = Events(filter(None, (reassign_event(event, change) for event in events)))
    return events


def _update_event(event: Event, key: EventKey, detected: Events) -> Event:
    """Keep the measures that are still valid: all of them, if `key` matches a detected event."""
    original = next(filter(key.is_key_of, detected), None)
    if isnan(event.score):
        review = "added"
    elif original:
        event, review = original, "accepted"
    else:
        review = "edited"
    if key.verdict == "rejected":
        review = "rejected"
    if key.is_key_of(event):
        return replace(event, review=review)
    is_only_moved = (event.trial_type, event.face_id) == (key.trial_type, key.face_id)
    measures = {name: getattr(event, name) for name in TIME_INVARIANT_MEASURES if is_only_moved}
    return Event(*key[:4], score=event.score, review=review, **measures)


def _add_reassignment(state: ReviewState, reassignment: Reassignment) -> ReviewState:
    names = transfer_names(state.names, reassignment)
    return replace(state, names=names, reassignments=(*state.reassignments, reassignment))


def _find_overlap(tracks: Tracks, face_ids: np.ndarray, face_id: int, target_id: int) -> np.ndarray:
    """Return a mask of the rows of `face_id` whose frames also have `target_id`."""
    return (face_ids == face_id) & np.isin(tracks.frame, tracks.frame[face_ids == target_id])


def _require_faces(tracks: Tracks, *face_ids: int) -> None:
    for face_id in set(face_ids) - set(tracks.face_ids):
        raise MienError(f"there is no face {face_id}")
