"""Combine the recordings of a session, so that a person whom several cameras show is one person."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from mien.core.events import Events
from mien.core.tracks import MIN_CONFIDENCE, Tracks
from mien.events.looks import has_target
from mien.events.syllables import SAMPLE_RATE, resample_syllable_band
from mien.storage.analysis import Analysis
from mien.study.recordings import Recording

type View = tuple[int, int]  # a recording's index in its session, and a face id in it

# Two views show one person if the fast movements of the lips and lids correlate this well, in
# the mean, over at least `MIN_SHARED_SECONDS`.
MIN_VIEW_CORRELATION, MIN_SHARED_SECONDS = 0.45, 3.0
MATCHED_SIGNALS = "mouth_open", "openness_left", "openness_right"
MAX_FRAME_GAP_SECONDS = 0.25


def group_sessions(recordings: Iterable[Recording]) -> dict[str, list[Recording]]:
    """Group `recordings` by session. One with no session is a group of its own, under its name."""
    sessions: dict[str, list[Recording]] = {}
    for recording in recordings:
        sessions.setdefault(recording.metadata.session or recording.name, []).append(recording)
    return sessions


def match_people(recordings: Sequence[Tracks]) -> list[list[View]]:
    """Return each person's views in `recordings`, which share a clock, from the longest down.

    Views with equal names are one person. A face with no name is matched by its movements.
    """
    views = [(index, key) for index, tracks in enumerate(recordings) for key in tracks.face_ids]
    if len(recordings) == 1:
        return [[view] for view in views]
    faces = {(index, key): recordings[index].of_face(key) for index, key in views}
    names = {view: _get_name(recordings, [view]) for view in views}
    signals = {}
    if not all(names.values()):
        signals = {view: _resample_signals(face) for view, face in faces.items()}
    scores = {}
    for first, second in combinations(views, 2):
        if first[0] == second[0]:
            continue
        if names[first] and names[second]:
            scores[first, second] = 2.0 * (names[first] == names[second])
        else:
            scores[first, second] = _correlate_signals(signals[first], signals[second])
    people: dict[View, tuple[View, ...]] = {view: (view,) for view in views}
    for (first, second), score in sorted(scores.items(), key=lambda item: -item[1]):
        merged = people[first] + people[second]
        is_consistent = len({names[view] for view in merged} - {None}) < 2
        if score >= MIN_VIEW_CORRELATION and is_consistent and len(dict(merged)) == len(merged):
            people |= dict.fromkeys(merged, merged)
    return [
        sorted(person, key=lambda view: -_compute_visible_seconds(faces[view]))
        for person in dict.fromkeys(people.values())
    ]


def label_people(
    session: Sequence[Recording], results: Sequence[Analysis]
) -> dict[str, list[View]]:
    """Return `match_people` by each person's name, or by a label that is unique in `session`."""
    recordings, people = [result.tracks for result in results], {}
    for views in match_people(recordings):
        index, face_id = views[0]
        prefix = f"{session[index].name}/" if len(session) > 1 else ""
        people[_get_name(recordings, views) or f"{prefix}face{face_id}"] = views
    return people


def iterate_distinct_views(
    results: Sequence[Analysis], views: Sequence[View], needs_target: bool = False
) -> Iterator[tuple[View, Analysis]]:
    """Yield each view with its result, less the face's rows and events that an earlier view shows.

    `speaking` events stay, because they also give the role of the rows that remain. With
    `needs_target`, a view shows only the rows in which another face is there to be looked at.
    """
    earlier_faces: list[Tracks] = []
    for index, face_id in views:
        result = results[index]
        tracks, events = result.tracks, result.events
        if earlier_faces:
            is_duplicate = (tracks.face_id == face_id) & _is_visible_at(earlier_faces, tracks.time)
            is_shown = _is_visible_at(earlier_faces, np.array([event.onset for event in events]))
            kept = Events(
                event
                for event, is_event_shown in zip(events, is_shown, strict=True)
                if not is_event_shown or event.face_id != face_id or event.trial_type == "speaking"
            )
            result = replace(result, tracks=tracks.keeping(~is_duplicate), events=kept)
        if not earlier_faces or np.count_nonzero(result.tracks.face_id == face_id) > 1:
            yield (index, face_id), result
        if len(views) > 1:
            face = tracks.of_face(face_id)
            rows = np.flatnonzero(has_target(tracks, face_id)) if needs_target else slice(None)
            earlier_faces.append(face[rows])


def _get_name(recordings: Sequence[Tracks], views: Iterable[View]) -> str | None:
    people = (recordings[index].people.get(face_id) for index, face_id in views)
    return next((person.name for person in people if person and person.name), None)


def _find_visible_steps(face: Tracks) -> np.ndarray:
    """Return whether `face` is visible from each row to the next."""
    is_continuous = (np.diff(face.stretch) == 0) & (np.diff(face.time) <= MAX_FRAME_GAP_SECONDS)
    return is_continuous & ~(face.confidence[:-1] < MIN_CONFIDENCE)


def _compute_visible_seconds(face: Tracks) -> float:
    return round(float(np.diff(face.time) @ _find_visible_steps(face)), 3)


def _is_visible_at(faces: Sequence[Tracks], time: np.ndarray) -> np.ndarray:
    masks = [
        np.r_[False, _find_visible_steps(face), False][face.time.searchsorted(time, side)]
        for face in faces
        for side in ("left", "right")
    ]
    return np.any(masks, 0)


def _resample_signals(face: Tracks) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the sample indices on the shared clock, and the values, of `MATCHED_SIGNALS`."""
    signals = []
    for name in MATCHED_SIGNALS:
        tracklets = face.stretches()
        intervals = [item for part in tracklets for item in resample_syllable_band(part, name)]
        time, values = np.hstack([np.empty((2, 0)), *intervals])
        signals.append((np.floor(time * SAMPLE_RATE + 0.49).astype(np.int64), values))
    return signals


def _correlate_signals(
    first: list[tuple[np.ndarray, np.ndarray]], second: list[tuple[np.ndarray, np.ndarray]]
) -> float:
    correlations = []
    for (indices, values), (second_indices, second_values) in zip(first, second, strict=True):
        _, rows, second_rows = np.intersect1d(indices, second_indices, return_indices=True)
        scale = np.linalg.norm(values[rows]) * np.linalg.norm(second_values[second_rows])
        if len(rows) >= MIN_SHARED_SECONDS * SAMPLE_RATE and scale > 1e-6:
            correlations.append(values[rows] @ second_values[second_rows] / scale)
    return float(np.mean(correlations)) if correlations else 0.0
