"""The direction in which a face looks: from the eyes where they are readable, else from the head.

A direction is a complex number in degrees. Its modulus is the angle from the lens, and its phase is
the bearing in the image, with x to the right and y down. NaN is unknown.
"""

from typing import NamedTuple

import numpy as np

from mien.core.pose import convert_gaze_to_vector
from mien.core.signals import GAZE_NAMES
from mien.core.tracks import Tracks
from mien.events.curves import find_runs, get_visible_curve
from mien.events.eyes import CLOSED_OPENNESS, MIN_CLOSURE, REOPENED_OPENNESS
from mien.events.head_motion import has_reliable_pose

# Shorter gaps are interpolated. The longest blink fits in the first.
MAX_GAZE_GAP_SECONDS, MAX_HEAD_GAP_SECONDS = 1.1, 0.5
# The radii of the moving averages. The head's is longer, to attenuate nods and shakes.
GAZE_SMOOTHING_SECONDS, HEAD_SMOOTHING_SECONDS = 0.08, 0.25
# Lids that hide the irises for this long, while they are not closed and the face does not smile,
# mean a gaze this far below the head's direction.
MIN_LOWERED_SECONDS, LOWERED_GAZE_DEGREES, MAX_LOWERED_SMILE = 0.5, 30.0, 0.5
MAX_BLINK_SECONDS = 0.6  # narrow lids bias the gaze downward, so it is ignored for up to this long
UNKNOWN = complex(np.nan, np.nan)


class Directions(NamedTuple):
    """The smoothed directions of one tracklet. Each array has shape (rows,)."""

    gaze: np.ndarray
    head: np.ndarray
    eye_offset: np.ndarray  # of the gaze from the head, as inferred from lowered lids; else 0

    @property
    def has_gaze(self) -> np.ndarray:
        """The mask of rows in which the eyes decide."""
        return ~np.isnan(self.gaze)

    @property
    def combined(self) -> np.ndarray:
        """The gaze, or the estimate from the head where the gaze is unknown."""
        return np.where(self.has_gaze, self.gaze, self.head + self.eye_offset)


class _RowMasks(NamedTuple):
    """The rows that are measured, and those that are measured or interpolated."""

    gaze_measured: np.ndarray
    gaze_known: np.ndarray
    head_measured: np.ndarray
    head_known: np.ndarray
    is_lowered: np.ndarray


def estimate_directions(tracklet: Tracks) -> Directions:
    """Return the directions of `tracklet`. All are unknown during a closure longer than a blink."""
    time, masks = tracklet.time, _classify_rows(tracklet)
    gaze = _project_vectors(*convert_gaze_to_vector(*map(tracklet.curve, GAZE_NAMES)))
    pitch, yaw, _ = np.radians(tracklet.pose.T)
    facing = -np.sin(yaw), np.sin(pitch) * np.cos(yaw), -np.cos(pitch) * np.cos(yaw)
    head = _project_vectors(*facing)
    return Directions(
        _smooth_direction(
            time, gaze, masks.gaze_measured, masks.gaze_known, GAZE_SMOOTHING_SECONDS
        ),
        _smooth_direction(
            time, head, masks.head_measured, masks.head_known, HEAD_SMOOTHING_SECONDS
        ),
        1j * LOWERED_GAZE_DEGREES * masks.is_lowered,
    )


def has_known_direction(tracklet: Tracks) -> np.ndarray:
    """Return the mask of rows in which `Directions.combined` is not NaN."""
    masks = _classify_rows(tracklet)
    return masks.gaze_known | masks.head_known


def _classify_rows(tracklet: Tracks) -> _RowMasks:
    time, closure = tracklet.time, tracklet.curve("eye_closure")
    openness = np.fmax(*tracklet.openness.T)
    is_closed = np.where(np.isnan(closure), openness <= CLOSED_OPENNESS, closure >= MIN_CLOSURE)
    is_narrow = openness < REOPENED_OPENNESS
    is_blink = is_narrow & ~_keep_long_runs(is_narrow, time, MAX_BLINK_SECONDS)
    has_gaze = ~np.isnan(get_visible_curve(tracklet, "gaze_pitch") + tracklet.curve("gaze_yaw"))
    is_lowered = is_narrow & ~has_gaze & (closure < MIN_CLOSURE)
    is_lowered &= ~(tracklet.curve("smile") > MAX_LOWERED_SMILE)
    is_lowered = _keep_long_runs(is_lowered, time, MIN_LOWERED_SECONDS)
    is_open = ~_keep_long_runs(is_closed, time, MAX_GAZE_GAP_SECONDS)
    has_gaze &= ~(is_closed | is_blink)
    has_head = has_reliable_pose(tracklet)
    gaze_known = ~_keep_long_runs(~has_gaze, time, MAX_GAZE_GAP_SECONDS) & has_gaze.any()
    head_known = ~_keep_long_runs(~has_head, time, MAX_HEAD_GAP_SECONDS) & has_head.any()
    return _RowMasks(has_gaze, gaze_known & ~is_lowered, has_head, head_known & is_open, is_lowered)


def _keep_long_runs(mask: np.ndarray, time: np.ndarray, min_seconds: float) -> np.ndarray:
    """Return `mask` without its runs of True that are shorter than `min_seconds`."""
    kept = np.zeros(len(mask), bool)
    for start, stop in find_runs(mask) if mask.any() else ():
        kept[start:stop] = time[stop - 1] - time[start] >= min_seconds
    return kept


def _project_vectors(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Convert the components of unit vectors, on axes right, down and away, to directions."""
    sine = np.hypot(x, y)
    return (x + 1j * y) * (np.degrees(np.arctan2(sine, -z)) / np.maximum(sine, 1e-9))


def _smooth_direction(
    time: np.ndarray,
    direction: np.ndarray,
    is_measured: np.ndarray,
    is_known: np.ndarray,
    radius_seconds: float,
) -> np.ndarray:
    """Return the moving average of the measured rows, interpolated over the other known rows."""
    if not is_measured.any():
        return np.full(len(time), UNKNOWN)
    measured_time = time[is_measured]
    starts = np.searchsorted(measured_time, measured_time - radius_seconds)
    stops = np.searchsorted(measured_time, measured_time + radius_seconds, "right")
    sums = np.concatenate([[0], direction[is_measured].cumsum(dtype=complex)])
    means = (sums[stops] - sums[starts]) / (stops - starts)
    return np.where(is_known, np.interp(time, measured_time, means), UNKNOWN)
