"""Run the detectors over whole tracks, and fill in each event's person and speech context."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import nan
from typing import NamedTuple

import numpy as np

from mien.core.events import EVENT_TYPES, Detector, Event, Events, get_event_type, replace_columns
from mien.core.settings import PathLike, Settings
from mien.core.tracks import Tracks
from mien.events.audio_lag import remove_audio_lag
from mien.events.baselines import add_deviations, add_frown_baselines
from mien.events.expressions import BrowDetector, SmileDetector
from mien.events.eyes import EyeDetector
from mien.events.frowns import FrownDetector
from mien.events.head_gestures import HeadDetector, TiltDetector
from mien.events.looks import LookAtDetector, LookAwayDetector, find_target_name
from mien.events.paper_rules import EyeStateDetector, NoseDetector
from mien.events.speech import SpeechDetector
from mien.face.landmark_curves import add_landmark_curves

DEFAULT_DETECTORS: tuple[Detector, ...] = (
    EyeDetector(),
    HeadDetector(),
    TiltDetector(),
    BrowDetector(),
    SmileDetector(),
    SpeechDetector(),
    FrownDetector(),
    LookAwayDetector(),
    LookAtDetector(),
)


class DetectorAssignment(NamedTuple):
    """A detector, and those of its event types that no detector of higher priority provides."""

    detector: Detector
    event_types: tuple[str, ...]

    def detect_events(
        self, tracklet: Tracks, other_tracklets: Iterable[Tracks], min_score: float | None
    ) -> Iterator[Event]:
        """Yield the events of `tracklet` that reach `min_score`, or the default if it is None."""
        events = self.detector.find_in_company(tracklet, other_tracklets)
        return self.select_events(events, int(tracklet.face_id[0]), min_score)

    def select_events(
        self, events: Iterable[Event], face_id: int, min_score: float | None
    ) -> Iterator[Event]:
        """Yield those of `events` that `detect_events` reports, with their `face_id`."""
        for event in events:
            event_type = event.trial_type
            if event_type not in self.event_types:
                continue
            threshold = self.detector.min_score(event_type) if min_score is None else min_score
            if event.score >= threshold:
                yield replace(event, face_id=face_id)


def find_events(
    tracks: Tracks,
    min_score: float | None = Settings.min_score,
    rules: str = Settings.rules,
    *,
    coder: PathLike | None = Settings.coder,
    detectors: Sequence[Detector] = Settings.detectors,
) -> Events:
    """Detect the events in tracks from any source.

    Parameters
    ----------
    tracks : Tracks
        The measurements of one or more faces.
    min_score, rules, coder, detectors
        As in `mien.analyze`.

    Returns
    -------
    Events
        The events of all faces, with times in seconds on the clock of `tracks`.
    """
    settings = Settings(min_score=min_score, rules=rules, coder=coder, detectors=detectors)
    return run_detectors(assign_detectors(settings), add_landmark_curves(tracks), min_score)


def assign_detectors(settings: Settings) -> list[DetectorAssignment]:
    """Assign each event type to one detector. Priority: `detectors`, `coder`, `rules`, defaults."""
    detectors = list(settings.detectors)
    if settings.coder is not None:
        from mien.events.classifier import load_classifier

        detectors.append(load_classifier(settings.coder))
    if settings.rules == "paper":
        detectors += [EyeStateDetector(), NoseDetector()]
    detectors += DEFAULT_DETECTORS
    assignments, assigned_types = [], set[str]()
    for detector in detectors:
        if event_types := tuple(name for name in detector.kinds if name not in assigned_types):
            assignments.append(DetectorAssignment(detector, event_types))
            assigned_types.update(event_types)
    return assignments


def list_assigned_event_types(assignments: list[DetectorAssignment]) -> list[str]:
    """Return the assigned event types: those of `EVENT_TYPES` in its order, then the others."""
    assigned = [name for assignment in assignments for name in assignment.event_types]
    return [name for name in dict.fromkeys([*EVENT_TYPES, *assigned]) if name in assigned]


def run_detectors(
    assignments: list[DetectorAssignment], tracks: Tracks, min_score: float | None
) -> Events:
    """Run each assigned detector on each tracklet, but the speech detector on all of `tracks`."""
    tracks = add_frown_baselines(add_deviations(remove_audio_lag(tracks)))
    tracklets = list(tracks.stretches())
    starts = np.array([tracklet.time[0] for tracklet in tracklets])
    ends = np.array([tracklet.time[-1] for tracklet in tracklets])
    events: list[Event] = []
    if speech := find_speech_assignment(assignments):
        assignment, detector = speech
        assignments = [item for item in assignments if item is not assignment]
        people: dict[int, list[Tracks]] = {}
        for tracklet in tracklets:
            people.setdefault(int(tracklet.face_id[0]), []).append(tracklet)
        utterances = detector.find_speech([tracks], list(people.values()))
        for face_id, face_events in zip(people, utterances, strict=True):
            events += assignment.select_events(face_events, face_id, min_score)
    for index, tracklet in enumerate(tracklets):
        is_concurrent = (starts <= ends[index]) & (ends >= starts[index])
        is_concurrent[index] = False
        concurrent_indices = np.flatnonzero(is_concurrent)
        for assignment in assignments:
            other_tracklets = (
                _slice_by_time(tracklets[other_index], starts[index], ends[index])
                for other_index in concurrent_indices
            )
            events += assignment.detect_events(tracklet, other_tracklets, min_score)
    return Events(events)


def find_speech_assignment(
    assignments: list[DetectorAssignment],
) -> tuple[DetectorAssignment, SpeechDetector] | None:
    """Return the assignment of `SpeechDetector`. A subclass runs by tracklet, like any detector."""
    matches = (
        (item, item.detector) for item in assignments if type(item.detector) is SpeechDetector
    )
    return next(matches, None)


def _slice_by_time(tracklet: Tracks, start: float, end: float) -> Tracks:
    first_row = np.searchsorted(tracklet.time, start)
    return tracklet[first_row : np.searchsorted(tracklet.time, end, "right")]


def add_event_context(events: Events, tracks: Tracks) -> Events:
    """Fill `person`, `usual_x`, `usual_y`, `speaking` and `target`. Call it after any change."""
    face_ids = {event.face_id for event in events}
    person_fields = {face_id: _get_person_fields(tracks, face_id) for face_id in face_ids}
    speech = {face_id: SpeechIntervals(events, tracks, face_id) for face_id in face_ids}
    updated_events = []
    for event in events:
        is_gesture = "speaking" in get_event_type(event.trial_type).measures
        speaking = speech[event.face_id].classify_event(event) if is_gesture else None
        fields = person_fields[event.face_id]
        target = dict(event.notes).get("target")  # a coder's correction
        if not target and event.trial_type == "look_at_person":
            target = find_target_name(event, tracks)
        if (speaking, target, *fields.values()) != (
            event.speaking,
            event.target,
            event.person,
            event.usual_x,
            event.usual_y,
        ):
            event = replace_columns(event, speaking=speaking, target=target, **fields)
        updated_events.append(event)
    return Events(updated_events)


def _get_person_fields(tracks: Tracks, face_id: int) -> dict:
    columns = tracks.person_columns(face_id)
    return {name: nan if value is None else value for name, value in columns.items()}


class SpeechIntervals:
    """The `speaking` intervals of one face, and the times at which its mouth was visible."""

    def __init__(self, events: Events, tracks: Tracks, face_id: int) -> None:
        speech_events = events.of_kind("speaking").of_face(face_id).kept
        self._onsets = np.array([event.onset for event in speech_events])
        self._ends = np.array([event.end for event in speech_events])
        is_visible = (tracks.face_id == face_id) & ~np.isnan(tracks.curve("mouth_open"))
        self._visible_time = tracks.time[is_visible]

    def is_speaking_at(self, time: np.ndarray) -> np.ndarray:
        """Return whether each element of `time` lies in a `speaking` interval."""
        onset_count = np.searchsorted(self._onsets, time, "right")
        return onset_count > np.searchsorted(np.sort(self._ends), time, "right")

    def classify_event(self, event: Event) -> str | None:
        """Return "yes" if speech covers half of `event`, else "no", or None with no mouth data."""
        overlaps = np.minimum(self._ends, event.end) - np.maximum(self._onsets, event.onset)
        if (overlaps >= 0).any() and overlaps.clip(0).sum() >= event.duration / 2:
            return "yes"
        margin = max(0.06 - event.duration / 2, 0)  # an instant lies between two frames
        start, stop = np.searchsorted(
            self._visible_time, (event.onset - margin, event.end + margin)
        )
        return "no" if stop > start else None
