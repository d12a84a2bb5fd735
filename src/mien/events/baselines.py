"""Each person's modal direction and resting brows, estimated across their tracklets.

A tracklet is often too short for that: it may consist of one look away or one frown.
"""

from collections.abc import Callable

import numpy as np

from mien.core.tracks import Tracks
from mien.events.curves import compute_rolling_quantile, get_visible_curve
from mien.events.gaze import UNKNOWN, estimate_directions

RADIUS_SECONDS = 120.0
FROWN_QUANTILE = 0.5
# The mode is estimated at this interval, from samples at the second interval.
KNOT_SECONDS, SAMPLE_SECONDS = 20.0, 0.25
MODE_BANDWIDTH_DEGREES, MODE_CANDIDATE_COUNT, MEAN_SHIFT_STEPS = 12.0, 24, 3
# Another tracklet may be from another camera. Its samples are weighted by a Gaussian of the
# difference in the face's position, in face sizes, and in the logarithm of its size.
POSITION_SIGMA, LOG_SIZE_SIGMA = 1.5, 0.25
PITCH_WEIGHT = 1.0  # of a vertical deviation, relative to a horizontal one


def add_deviations(tracks: Tracks) -> Tracks:
    """Add `gaze_deviation` and `head_deviation`: the degrees from the person's modal direction."""
    return _add_person_curves(tracks, ("gaze_deviation", "head_deviation"), _compute_deviations)


def add_frown_baselines(tracks: Tracks) -> Tracks:
    """Add the person's `frown_baseline`, and `pitch_baseline`, their median pitch."""
    return _add_person_curves(tracks, ("frown_baseline", "pitch_baseline"), _compute_baselines)


def _add_person_curves(
    tracks: Tracks, names: tuple[str, ...], compute: Callable[[Tracks], tuple[np.ndarray, ...]]
) -> Tracks:
    """Return `tracks` with the curves that `compute` gives for each face, unless it has them."""
    if names[0] in tracks.curves:
        return tracks
    curves = np.full((len(names), len(tracks)), np.nan, np.float32)
    for face_id in tracks.face_ids:
        rows = np.flatnonzero(tracks.face_id == face_id)
        curves[:, rows] = compute(tracks if len(rows) == len(tracks) else tracks[rows])
    return tracks.with_curves(dict(zip(names, curves, strict=True)))


def _compute_baselines(face: Tracks) -> tuple[np.ndarray, np.ndarray]:
    frown = get_visible_curve(face, "frown")
    pitch = np.where(np.isnan(frown), np.nan, face.curve("pitch"))
    median_pitch = _compute_quantile(face.time, pitch, 0.5)
    return _compute_quantile(face.time, frown, FROWN_QUANTILE), median_pitch


def _compute_quantile(time: np.ndarray, values: np.ndarray, quantile: float) -> np.ndarray:
    is_valid = ~np.isnan(values)
    if not is_valid.any():
        return values
    levels = compute_rolling_quantile(time[is_valid], values[is_valid], quantile, RADIUS_SECONDS)
    return np.interp(time, time[is_valid], levels)


def _compute_deviations(face: Tracks) -> tuple[np.ndarray, np.ndarray]:
    """Return the deviation of the gaze, and that of the estimate from the head."""
    gaze, head, eye_offset = np.full((3, len(face)), UNKNOWN)
    tracklet_rows = list(face.stretch_rows())
    for rows in tracklet_rows:
        gaze[rows], head[rows], eye_offset[rows] = estimate_directions(face[rows])
    gaze_offset = gaze - _estimate_modes(face, tracklet_rows, gaze)
    head_offset = head + eye_offset - _estimate_modes(face, tracklet_rows, head)
    # If the eyes are readable only while the head is turned from its mode, as when a person in
    # profile glances at the camera, their own mode is not where this person mostly looks.
    is_typical = np.abs(head_offset) < 2 * MODE_BANDWIDTH_DEGREES
    if np.isnan(gaze[is_typical]).sum() > is_typical.sum() / 2:
        gaze_offset = np.where(np.isnan(gaze), UNKNOWN, head_offset + gaze - head)
    return _measure_offset(gaze_offset), _measure_offset(head_offset)


def _measure_offset(offset: np.ndarray) -> np.ndarray:
    return np.hypot(offset.real, PITCH_WEIGHT * offset.imag)


def _estimate_modes(
    face: Tracks, tracklet_rows: list[np.ndarray], direction: np.ndarray
) -> np.ndarray:
    """Return the mode of `direction` within `RADIUS_SECONDS`, for each row of one `face`."""
    modes, is_known = np.full(len(face), UNKNOWN), ~np.isnan(direction)
    samples = np.flatnonzero(is_known)
    sample_keys = face.time[samples] // SAMPLE_SECONDS + 1j * face.stretch[samples]
    samples = samples[np.diff(sample_keys, prepend=np.inf) != 0]
    sample_time = face.time[samples]
    for rows in tracklet_rows:
        if not len(rows := rows[is_known[rows]]):
            continue
        time = face.time[rows]
        weights = _compute_view_similarity(face.place[samples], np.median(face.place[rows], 0))
        weights[face.stretch[samples] == face.stretch[rows[0]]] = 1
        knots = time[np.unique(time // KNOT_SECONDS, return_index=True)[1]]
        starts = np.searchsorted(sample_time, knots - RADIUS_SECONDS)
        stops = np.searchsorted(sample_time, knots + RADIUS_SECONDS)
        windows = map(slice, starts, stops, strict=True)
        levels = [_find_mode(direction[samples[window]], weights[window]) for window in windows]
        # A mode can switch between two targets, and a direction between them is neither.
        modes[rows] = np.array(levels)[np.searchsorted(knots, time, "right") - 1]
    return modes


def _compute_view_similarity(positions: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return a weight from 0 to 1 for each of the (rows, 3) `positions`; 1 without a position."""
    size = np.maximum(reference[2], 1)
    distance = np.hypot(*(positions[:, :2] - reference[:2]).T) / size / POSITION_SIGMA
    log_ratio = np.log(np.maximum(positions[:, 2], 1) / size) / LOG_SIZE_SIGMA
    return np.nan_to_num(np.exp(-(distance**2 + log_ratio**2) / 2), nan=1)


def _find_mode(directions: np.ndarray, weights: np.ndarray) -> complex:
    """Return the highest peak of the weighted kernel density of `directions`, by mean shift."""

    def compute_kernel(centers: np.ndarray) -> np.ndarray:
        distances = np.abs(directions - centers[..., None]) / MODE_BANDWIDTH_DEGREES
        return weights * np.exp(-(distances**2) / 2)

    cumulative = weights.cumsum()
    levels = (np.arange(MODE_CANDIDATE_COUNT) + 0.5) / MODE_CANDIDATE_COUNT * cumulative[-1]
    candidates = directions[np.searchsorted(cumulative, levels)]
    mode = candidates[compute_kernel(candidates).sum(1).argmax()]
    for _ in range(MEAN_SHIFT_STEPS):
        mode = np.average(directions, weights=compute_kernel(mode))
    return complex(mode)
