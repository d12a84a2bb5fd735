"""Detect looks away, at another face and at the camera, and find the face that a look is at."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mien.core.events import Detector, Event
from mien.core.signals import GAZE_NAMES
from mien.core.tracks import NO_FACE, Tracks
from mien.events.baselines import add_deviations
from mien.events.curves import compute_range, convert_evidence_to_score, fill_short_gaps, find_runs
from mien.events.gaze import estimate_directions

EDGE_EVIDENCE = 0.85  # the level at a look's onset and end, as a multiple of the threshold
MAX_GAP_SECONDS = 0.25  # a shorter excursion does not end a look
HEAD_SCORE_WEIGHT = 0.4  # scales the score's excess over 0.5 where the head decides
ACTIVITY_DEGREES = 5.0  # live, looks away are not searched for below this range of angles
# The camera's target is the segment from the lens to this far below it, where a screen would be.
SCREEN_DEGREES = 8.0
# The depth of another face follows from its relative size, given this distance from the camera in
# face sizes. Real faces differ in size by up to this factor, so the direction is a range.
CAMERA_DISTANCE, MAX_SIZE_RATIO = 8.0, 1.5
TARGET_TIMEOUT_SECONDS = 2.0  # a face that is lost, as when it turns away, is still a target
MAX_TARGET_JUMP = 1.0  # in face sizes between rows; a larger jump is a change of target
MAX_TARGET_DEGREES = 45.0  # a detected look that is further from every face has no target


@dataclass(frozen=True)
class LookAwayDetector(Detector):
    """Detects intervals in which the gaze leaves the direction in which the person mostly looks.

    Parameters
    ----------
    min_gaze_degrees : float
        Minimum angle of the gaze from its mode.
    min_head_degrees : float
        Minimum angle of the head from its mode, where the eyes are unreadable.
    min_seconds : float
        Minimum duration.
    """

    min_gaze_degrees: float = 12.0
    min_head_degrees: float = 12.0
    min_seconds: float = 0.3

    kinds = ("look_away",)
    history_seconds = 60.0
    interval_seconds = 0.3

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield each look away."""
        tracklet = add_deviations(stretch)
        gaze_evidence = tracklet.curve("gaze_deviation") / self.min_gaze_degrees
        head_evidence = tracklet.curve("head_deviation") / self.min_head_degrees
        has_gaze = ~np.isnan(gaze_evidence)
        evidence = np.where(has_gaze, gaze_evidence, head_evidence)
        return _build_looks("look_away", tracklet.time, evidence, has_gaze, self.min_seconds)

    def is_stirring(self, recent: Tracks) -> bool:
        """Return whether the gaze, the head or the eyes' readability changes in `recent`."""
        ranges = (compute_range(recent.curve(name)) for name in (*GAZE_NAMES, "pitch", "yaw"))
        is_intermittent = np.ptp(np.isnan(recent.curve("gaze_yaw")).astype(int)) > 0
        return bool(is_intermittent) or any(degrees > ACTIVITY_DEGREES for degrees in ranges)


@dataclass(frozen=True)
class LookAtDetector(Detector):
    """Detects looks at the camera and at other tracked faces. The better match takes each frame.

    Parameters
    ----------
    max_camera_degrees, max_person_degrees : float
        Maximum angle between the gaze and each type of target.
    max_head_camera_degrees, max_head_person_degrees : float
        The same for the head's direction, where the eyes are unreadable.
    min_seconds : float
        Minimum duration.
    """

    max_camera_degrees: float = 12.0
    max_person_degrees: float = 25.0
    max_head_camera_degrees: float = 25.0
    max_head_person_degrees: float = 25.0
    min_seconds: float = 0.3

    kinds = "look_at_person", "look_at_camera"
    history_seconds = 20.0
    interval_seconds = 0.3

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield the looks at the camera of a face with no other face in view."""
        return self.find_in_company(stretch, ())

    def find_in_company(self, stretch: Tracks, company: Iterable[Tracks]) -> Iterator[Event]:
        """Yield the looks at the camera and at the faces in `company`."""
        time, directions = stretch.time, estimate_directions(stretch)
        direction, has_gaze = directions.combined, directions.has_gaze
        camera_angle = np.abs(direction - 1j * direction.imag.clip(0, SCREEN_DEGREES))
        camera_angle *= 1 if has_lens_reference(stretch) else np.nan
        camera_limit = np.where(has_gaze, self.max_camera_degrees, self.max_head_camera_degrees)
        person_angle, target_position = _find_nearest_targets(stretch, direction, company)
        person_limit = np.where(has_gaze, self.max_person_degrees, self.max_head_person_degrees)
        camera, person = 2 - camera_angle / camera_limit, 2 - person_angle / person_limit
        if (camera[~has_gaze] > EDGE_EVIDENCE).any():
            camera[~has_gaze & _is_head_leaving_camera(stretch, camera_angle)] = 0
        camera, person = np.where(person > camera, 0, camera), np.where(camera >= person, 0, person)
        yield from _build_looks("look_at_camera", time, camera, has_gaze, self.min_seconds)
        for rows in _split_by_target(target_position, person > EDGE_EVIDENCE):
            arrays = time[rows], person[rows], has_gaze[rows]
            yield from _build_looks("look_at_person", *arrays, self.min_seconds)


def has_lens_reference(tracks: Tracks) -> bool:
    """Return whether zero degrees is into the lens. Another tracker's bare pose has any zero."""
    return GAZE_NAMES[0] in tracks.curves


def _is_head_leaving_camera(tracklet: Tracks, camera_angle: np.ndarray) -> np.ndarray:
    """Return the rows in which the head is turned away from a mode that is near the camera.

    The head's tolerance is so wide that those would be both a look away and a look at the camera.
    """
    deviation = add_deviations(tracklet).curve("head_deviation")
    is_mode_near_camera = np.abs(deviation - camera_angle) < SCREEN_DEGREES
    return is_mode_near_camera & (deviation > EDGE_EVIDENCE * LookAwayDetector.min_head_degrees)


def _build_looks(
    event_type: str,
    time: np.ndarray,
    evidence: np.ndarray,
    has_gaze: np.ndarray,
    min_seconds: float,
) -> Iterator[Event]:
    """Yield the runs of `evidence`, each scored by the level that it exceeds for `min_seconds`."""
    is_looking = fill_short_gaps(evidence > EDGE_EVIDENCE, time, MAX_GAP_SECONDS)
    for start, stop in find_runs(is_looking & ~np.isnan(evidence)):
        duration = float(time[stop - 1] - time[start])
        if duration < max(min_seconds, 1e-6):
            continue
        level = np.quantile(evidence[start:stop], 1 - min_seconds / duration, method="higher")
        score = convert_evidence_to_score(float(level))
        weight = np.interp(has_gaze[start:stop].mean(), (0, 1), (HEAD_SCORE_WEIGHT, 1))
        score = min(score, 0.5 + float(weight) * (score - 0.5))
        yield Event(float(time[start]), duration, event_type, 0, score)


def _find_nearest_targets(
    tracklet: Tracks, direction: np.ndarray, company: Iterable[Tracks]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's angle to the nearest face in `company`, and that face's (x, y, size)."""
    angles, positions = np.full(len(tracklet), np.nan), np.full((len(tracklet), 3), np.nan)
    for target in company:
        if len(target):
            rows = _select_target_rows(tracklet.time, target.time[0], target.time[-1])
            position = _interpolate_position(target, tracklet.time[rows])
            angle = _measure_target_angle(direction[rows], tracklet.place[rows], position)
            is_nearer = angle < np.nan_to_num(angles[rows], nan=np.inf)
            angles[rows][is_nearer] = angle[is_nearer]
            positions[rows][is_nearer] = position[is_nearer]
    return angles, positions


def _select_target_rows(time: np.ndarray, start: float, end: float) -> slice:
    """Return the rows of `time` in which a face tracked from `start` to `end` is a target."""
    bounds = start - TARGET_TIMEOUT_SECONDS, end + TARGET_TIMEOUT_SECONDS
    return slice(*np.searchsorted(time, bounds))


def _interpolate_position(face: Tracks, time: np.ndarray) -> np.ndarray:
    return np.column_stack([np.interp(time, face.time, column) for column in face.place.T])


def _measure_target_angle(
    direction: np.ndarray, position: np.ndarray, target_position: np.ndarray
) -> np.ndarray:
    """Return the degrees between `direction` and the nearest in which the target can lie."""
    size, target_size = position[:, 2].clip(1), target_position[:, 2].clip(1)
    offset = (target_position[:, :2] - position[:, :2]) / size[:, None] @ (1, 1j)
    relative_depths = size / target_size * np.array([[1 / MAX_SIZE_RATIO], [MAX_SIZE_RATIO]])
    limits = np.arctan2(relative_depths * np.abs(offset), (1 - relative_depths) * CAMERA_DISTANCE)
    eccentricity = np.radians(np.abs(direction))
    nearest = eccentricity.clip(*limits)
    bearing_cosine = np.cos(np.angle(direction) - np.angle(offset))
    cosine = np.cos(eccentricity) * np.cos(nearest)
    cosine += np.sin(eccentricity) * np.sin(nearest) * bearing_cosine
    return np.degrees(np.arccos(cosine.clip(-1, 1)))


def _split_by_target(target_position: np.ndarray, is_looking: np.ndarray) -> Iterator[slice]:
    """Yield the row ranges between the changes of target."""
    rows = np.flatnonzero(is_looking)
    x, y, size = target_position[rows].T
    changes = rows[1:][np.hypot(np.diff(x), np.diff(y)) > MAX_TARGET_JUMP * size[1:]]
    return map(slice, [0, *changes], [*changes, None], strict=True)


def find_target(event: Event, tracklet: Tracks, faces: Mapping[int, Tracks]) -> int | None:
    """Return the key of the one of `faces` that `tracklet` looks at during `event`, if any.

    A look that a coder added or edited takes the nearest face at any angle, or else the only one.
    """
    first, last = np.searchsorted(tracklet.time, (event.onset, event.end))
    rows = slice(min(first, len(tracklet) - 1), last + 1)
    direction, angles = estimate_directions(tracklet).combined[rows], {}
    for key, face in faces.items():
        angle, _ = _find_nearest_targets(tracklet[rows], direction, [face])
        if not np.isnan(angle).all():
            angles[key] = np.nan_to_num(angle, nan=180).mean(), np.nanmin(angle)
    if event.review not in ("added", "edited"):
        angles = {key: pair for key, pair in angles.items() if pair[1] <= MAX_TARGET_DEGREES}
    elif len(faces) == 1:
        return next(iter(faces))
    return min(angles, key=angles.__getitem__, default=None)


def find_target_name(event: Event, tracks: Tracks) -> str | None:
    """Return the `person` that `event`, a look at a person, is at in a recording's `tracks`."""
    nearby = tracks[_select_target_rows(tracks.time, event.onset, event.end)]
    face = nearby.of_face(event.face_id)
    if not len(face):
        return None
    tracklet_id = face.stretch[np.abs(face.time - event.middle).argmin()]
    tracklet = face[face.stretch == tracklet_id]
    nearby = nearby[(nearby.time >= tracklet.time[0]) & (nearby.time <= tracklet.time[-1])]
    faces = {key: nearby.of_face(key) for key in nearby.face_ids if key != event.face_id}
    face_id = find_target(event, tracklet, faces)
    return None if face_id is None else str(tracks.person_columns(face_id)["person"])


def has_target(tracks: Tracks, face_id: int) -> np.ndarray:
    """Return, for each row of `face_id`, whether another face is there to be looked at."""
    is_face = tracks.face_id == face_id
    is_other = ~is_face & (tracks.face_id != NO_FACE) & ~np.isnan(tracks.place[:, 0])
    time, tracklet_ids = tracks.time[is_face], tracks.stretch[is_face]
    is_shared = np.isin(tracks.frame[is_face], tracks.frame[is_other])
    mask = np.zeros(len(time), bool)
    for start, stop in find_runs(is_shared):
        rows = _select_target_rows(time, time[start], time[stop - 1])
        mask[rows] |= np.isin(tracklet_ids[rows], tracklet_ids[start:stop])
    return mask
