"""Head motion about the head's axes, independent of the camera, and the measures of a gesture."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, floor, nan
from weakref import WeakKeyDictionary

import numpy as np

from mien.core.events import Event
from mien.core.pose import compute_local_rotation, convert_pose_to_rotation
from mien.core.tracks import MIN_POSE_CONFIDENCE, Tracks
from mien.events.curves import find_extrema, find_runs, smooth_curve
from mien.events.movement_network import (
    SAMPLE_RATE,
    STRIDE,
    MovementPrediction,
    load_bundled_weights,
    predict_movement,
)

NOSE_DEPTH = 0.15  # of the nose tip in front of the mean landmark, in face sizes

PITCH, YAW, ROLL = range(3)
SHOT_BOUNDARY_SPEED = 150  # degrees per second
MIN_MOTION_SECONDS = 0.2
# On a face that is both smaller and more turned than this, tracking noise looks like gestures.
SMALL_FACE_PIXELS, MAX_SMALL_FACE_YAW = 45, 35.0
SYLLABLE_OPENING = 0.15  # the typical change in `mouth_open`

AXES = {"nod": PITCH, "up_nod": PITCH, "shake": YAW, "turn": YAW, "tilt": ROLL}
DIRECTIONS = ("up", "down"), ("left", "right"), ("right", "left")  # by axis: decrease, increase
MEASUREMENT_RATE = 60  # Hz
SMOOTHING_SECONDS = 0.018  # passes 6 Hz
MIN_STROKE_FRACTION = 0.18  # of the amplitude; a smaller stroke is the head settling


def has_only_landmarks(tracks: Tracks) -> bool:
    """Return whether `tracks` has landmarks but no pose."""
    return bool(tracks.point_count and np.isnan(tracks.pose).all())


def _approximate_pose(tracklet: Tracks) -> np.ndarray:
    """Return roll from the eyes, and pitch and yaw from the nose tip's offset from the centroid.

    A camera translation moves all landmarks equally, so it changes none of these.
    """
    points, parts = tracklet.points @ (1, 1j), tracklet.parts
    roll = offset = np.zeros(len(points))
    if parts.eyes:
        roll = np.angle(points[:, parts.left_eye].mean(1) - points[:, parts.right_eye].mean(1))
    if parts.nose_tip:
        # Eyes with more than their two corners have eyelid landmarks, which a blink moves.
        eyelids = [index for eye in parts.eyes if len(eye) > 2 for index in eye]
        offset = points[:, parts.nose_tip].mean(1) - np.delete(points, eyelids, axis=1).mean(1)
        offset = offset / tracklet.place[:, 2] / NOSE_DEPTH
    return np.degrees(np.column_stack([offset.imag, -offset.real, roll]))


@dataclass(frozen=True, eq=False)
class Motion:
    """The head's rotation during an interval in which its pose is reliable."""

    frames: Tracks
    rotation: np.ndarray  # (frames, 3, 3), with the camera's roll removed
    is_approximate: bool  # the pose comes from 2D landmarks, and only its roll is in true degrees

    @cached_property
    def frame_angles(self) -> np.ndarray:
        """(frames, 3) degrees: the cumulative rotation about the head's axes."""
        steps = compute_local_rotation(self.rotation[:-1], self.rotation[1:])
        return np.vstack([np.zeros(3), np.cumsum(steps, axis=0)])

    @cached_property
    def time(self) -> np.ndarray:
        """(samples,) seconds, at `SAMPLE_RATE`."""
        return compute_sample_times(self.frames.time)

    @cached_property
    def angles(self) -> np.ndarray:
        """(samples, 3) degrees: `frame_angles` at `time`."""
        return resample_columns(self.frame_angles, self.frames.time, self.time)

    @cached_property
    def view_degrees(self) -> np.ndarray:
        """(samples,) degrees from a frontal view (0) to a profile (90), at any camera roll."""
        sine = np.abs(self.rotation[:, 2, 0]).clip(0, 1)
        return np.interp(self.time, self.frames.time, np.degrees(np.arcsin(sine)))

    @cached_property
    def prediction(self) -> MovementPrediction:
        """The bundled network's output for `angles`."""
        return predict_movement(self.angles, load_bundled_weights())

    @cached_property
    def face_curves(self) -> np.ndarray:
        """(samples, 2) eye and mouth opening, scaled so that a blink or a syllable is about 1."""
        eyes, mouth = np.fmax(*self.frames.openness.T), self.frames.curve("mouth_open")
        curves = np.zeros((len(self.time), 2))
        for column, curve in enumerate((eyes, mouth / SYLLABLE_OPENING)):
            if (valid := ~np.isnan(curve)).any():
                curves[:, column] = np.interp(self.time, self.frames.time[valid], curve[valid])
        return curves


def compute_sample_times(frame_time: np.ndarray) -> np.ndarray:
    """Return times at `SAMPLE_RATE` that span `frame_time`.

    The grid is anchored at time 0, so a live window is sampled like the whole recording.
    """
    first = floor(frame_time[0] * SAMPLE_RATE / STRIDE + 1e-6) * STRIDE
    last = ceil(frame_time[-1] * SAMPLE_RATE - 1e-6)
    return (np.arange(first, last + 1) / SAMPLE_RATE).clip(frame_time[0], frame_time[-1])


def resample_columns(values: np.ndarray, time: np.ndarray, new_time: np.ndarray) -> np.ndarray:
    """Interpolate (rows, columns) `values` from `time` to `new_time`."""
    return np.column_stack([np.interp(new_time, time, column) for column in values.T])


# Several detectors read the same tracklet.
_MOTION_CACHE: WeakKeyDictionary[Tracks, list[Motion]] = WeakKeyDictionary()


def extract_motions(tracklet: Tracks) -> list[Motion]:
    """Return a `Motion` for each interval of `tracklet` in which the pose is reliable."""
    if tracklet not in _MOTION_CACHE:
        _MOTION_CACHE[tracklet] = list(_iterate_motions(tracklet))
    return _MOTION_CACHE[tracklet]


def _iterate_motions(tracklet: Tracks) -> Iterator[Motion]:
    if is_approximate := has_only_landmarks(tracklet):
        tracklet = replace(tracklet, pose=_approximate_pose(tracklet))
    camera_pose = np.outer(np.nan_to_num(tracklet.curve("camera_roll")), (0, 0, -1))
    head_rotation = convert_pose_to_rotation(tracklet.pose.astype(float))
    rotation = convert_pose_to_rotation(camera_pose) @ head_rotation
    for start, stop in find_runs(has_measurable_motion(tracklet)):
        if tracklet.time[stop - 1] - tracklet.time[start] >= MIN_MOTION_SECONDS:
            yield Motion(tracklet[start:stop], rotation[start:stop], is_approximate)


def has_reliable_pose(tracks: Tracks) -> np.ndarray:
    """Return the mask of rows that have a pose, and are neither occluded nor a shot boundary."""
    is_reliable = ~np.isnan(tracks.pose.T, order="C").any(0)
    is_reliable &= ~(tracks.confidence < MIN_POSE_CONFIDENCE)
    is_reliable[_find_shot_boundaries(tracks)] = False
    return is_reliable


def has_measurable_motion(tracks: Tracks) -> np.ndarray:
    """Return the mask of rows whose pose is reliable, and precise enough for head gestures."""
    is_turned = np.abs(tracks.curve("yaw")) > MAX_SMALL_FACE_YAW
    is_small = (tracks.place[:, 2] < SMALL_FACE_PIXELS) & (tracks.point_count > 0)
    return has_reliable_pose(tracks) & ~(is_turned & is_small)


def _find_shot_boundaries(tracks: Tracks) -> np.ndarray:
    """Return the rows at which the pose jumps, between two much smaller steps."""
    max_steps = SHOT_BOUNDARY_SPEED * np.diff(tracks.time)
    # The summed change in the Euler angles is a cheap upper bound of the rotation angle.
    candidates = np.flatnonzero(np.abs(np.diff(tracks.pose.T), order="C").sum(0) > max_steps)
    if not len(candidates):
        return candidates
    rows = (candidates + np.arange(-1, 3)[:, None]).clip(0, len(tracks) - 1)
    rotation = convert_pose_to_rotation(tracks.pose[rows])
    previous_step, step, next_step = (
        np.linalg.norm(compute_local_rotation(*rotation[index : index + 2]), axis=1)
        for index in range(3)
    )
    threshold = np.fmax(max_steps[candidates], 8 * np.fmax(previous_step, next_step) + 2)
    return candidates[step > threshold] + 1


def measure_gesture(event: Event, motion: Motion) -> Event:
    """Return `event` with its direction, amplitude, peak speed, cycles and frequency."""
    axis = AXES[event.trial_type]
    step_count = max(round(event.duration * MEASUREMENT_RATE), 2)
    time = np.linspace(event.onset, event.end, step_count + 1)
    angle = np.interp(time, motion.frames.time, motion.frame_angles[:, axis])
    smoothed = smooth_curve(angle, SMOOTHING_SECONDS * MEASUREMENT_RATE)
    strokes = _measure_strokes(smoothed)
    event = replace(event, direction=DIRECTIONS[axis][_is_first_stroke_positive(event, strokes)])
    if axis == ROLL or not motion.is_approximate:
        peak_speed = float(np.abs(np.gradient(smoothed, time)).max())
        event = replace(event, amplitude=float(np.ptp(angle)), peak_speed=peak_speed)
    cycles = nan if event.trial_type == "turn" else _count_cycles(np.abs(strokes))
    return replace(event, cycles=cycles, frequency=cycles / event.duration)


def _measure_strokes(angle: np.ndarray) -> np.ndarray:
    """Return the signed degrees of each monotonic movement. There is always at least one."""
    trend = np.linspace(angle[0], angle[-1], len(angle))
    extrema = find_extrema(angle, max(MIN_STROKE_FRACTION * np.ptp(angle - trend), 0.3))
    return np.diff(angle[extrema if len(extrema) > 1 else [0, -1]])


def _is_first_stroke_positive(event: Event, strokes: np.ndarray) -> bool:
    if event.trial_type == "turn":
        strokes = strokes[np.abs(strokes) >= np.abs(strokes).max() / 2]
    return event.trial_type != "up_nod" and bool(strokes[0] > 0)


def _count_cycles(lengths: np.ndarray) -> float:
    """Count cycles to the nearest half. A first or last stroke counts by its relative length."""
    if len(lengths) <= 2:
        return 1.0
    outer_strokes = min(lengths[0] / lengths[1], 1) + min(lengths[-1] / lengths[-2], 1)
    return max(round(len(lengths) - 2 + outer_strokes) / 2, 1.0)
