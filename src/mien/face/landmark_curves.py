"""Estimate the expression curves from 68 landmarks, for tracks imported from another tracker."""

from dataclasses import replace

import numpy as np

from mien import models
from mien.core import ibug
from mien.core.face import convert_aperture_to_openness, measure_aperture
from mien.core.numerics import sigmoid
from mien.core.points import BLOCK_ROWS
from mien.core.tracks import Tracks
from mien.geometry.transforms import as_complex

EYE_CORNERS = [36, 39, 42, 45]
# Each feature is the mean height of a group of points. The nose and the ears encode head pitch,
# which lets a linear model cancel it.
BROW_GROUPS = (
    ibug.BROWS,
    [37, 38, 43, 44],  # upper lids
    [40, 41, 46, 47],  # lower lids
    [31, 32, 33, 34, 35],  # nostrils
    [30],  # nose tip
    [0, 1, 15, 16],  # ears
)
MOUTH_GROUPS = [48, 54], [51], [62], [66], [57], *BROW_GROUPS[1:]
INNER_LIP_GROUPS = [61, 62, 63], [65, 66, 67]
MAX_BROW_RAISE, MAX_LIP_GAP = 0.2, 0.5  # eye spans that map to a curve value of 1
BASELINE_QUANTILE = 0.1
BLINK_OPENNESS = 0.6  # below this, the lids displace the brow points


def add_landmark_curves(tracks: Tracks) -> Tracks:
    """Estimate `smile`, `brow_raise`, `mouth_open` and openness, where `tracks` lacks them."""
    is_complete = tracks.curves.keys() >= {"smile", "brow_raise", "mouth_open"}
    if is_complete or tracks.point_count != ibug.POINT_COUNT or not tracks.face_ids:
        return tracks
    starts = range(0, len(tracks), BLOCK_ROWS)
    blocks = [_measure_block(tracks[start : start + BLOCK_ROWS]) for start in starts]
    smile, brow_height, mouth_open, openness = map(np.concatenate, zip(*blocks, strict=True))
    if np.isnan(tracks.openness).all():
        tracks = replace(tracks, openness=openness).with_own_openness()
    brow_raise = _compute_brow_raise(brow_height, tracks)
    curves = {"smile": smile, "brow_raise": brow_raise, "mouth_open": mouth_open}
    return tracks.with_curves({name: curves[name] for name in curves if name not in tracks.curves})


def compute_brow_features(points: np.ndarray, yaw: np.ndarray) -> np.ndarray:
    """Return the (rows, features) input of the linear model of brow height."""
    return _compute_heights(_normalize_points(points, yaw), BROW_GROUPS)


def compute_mouth_features(points: np.ndarray, yaw: np.ndarray) -> np.ndarray:
    """Return the (rows, features) input of the logistic model of smiling."""
    normalized = _normalize_points(points, yaw)
    mouth_width = (normalized[:, 54] - normalized[:, 48]).real
    nose_width = (normalized[:, 35] - normalized[:, 31]).real
    return np.column_stack([mouth_width, nose_width, _compute_heights(normalized, MOUTH_GROUPS)])


def _measure_block(block: Tracks) -> tuple[np.ndarray, ...]:
    weights, points, yaw = models.load_arrays("landmark_curves"), block.points, block.curve("yaw")
    smile_logit = compute_mouth_features(points, yaw) @ weights["smile"] + weights["smile_offset"]
    brow_height = compute_brow_features(points, yaw) @ weights["brows"]
    upper_lip, lower_lip = _compute_heights(_normalize_points(points, yaw), INNER_LIP_GROUPS).T
    mouth_open = ((upper_lip - lower_lip) / MAX_LIP_GAP).clip(0, 1)
    aperture = measure_aperture(points[:, [ibug.LEFT_EYE, ibug.RIGHT_EYE]])
    return sigmoid(smile_logit), brow_height, mouth_open, convert_aperture_to_openness(aperture)


def _normalize_points(points: np.ndarray, yaw: np.ndarray) -> np.ndarray:
    """Return `points` as x + iy in eye spans, centered between the eyes and corrected for `yaw`."""
    positions = as_complex(points)
    right, left = ibug.OUTER_EYE_CORNERS
    eye_span = positions[:, [left]] - positions[:, [right]]
    with np.errstate(invalid="ignore", divide="ignore"):
        aligned = (positions - positions[:, EYE_CORNERS].mean(1, keepdims=True)) / eye_span
    aligned[~np.isfinite(aligned)] = np.nan
    return aligned.real + 1j * aligned.imag * np.cos(np.radians(np.nan_to_num(yaw)))[:, None]


def _compute_heights(normalized: np.ndarray, groups: tuple) -> np.ndarray:
    return np.column_stack([-normalized[:, group].imag.mean(1) for group in groups])


def _compute_brow_raise(brow_height: np.ndarray, tracks: Tracks) -> np.ndarray:
    """Interpolate `brow_height` across blinks, and subtract each person's baseline."""
    brow_raise = np.full(len(brow_height), np.nan)
    is_blink = (tracks.openness < BLINK_OPENNESS).all(1)
    for face_id in tracks.face_ids:
        is_face = (tracks.face_id == face_id) & ~np.isnan(brow_height)
        is_valid = is_face & ~is_blink
        if is_valid.any():
            height = np.interp(tracks.time[is_face], tracks.time[is_valid], brow_height[is_valid])
            brow_raise[is_face] = (height - np.quantile(height, BASELINE_QUANTILE)) / MAX_BROW_RAISE
    return brow_raise.clip(0, 1)
