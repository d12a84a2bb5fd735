"""Continuous measures of a window: head energy, expressiveness and lid asymmetry."""

import numpy as np

from mien.core.pose import convert_pose_to_rotation
from mien.core.tracks import Tracks
from mien.events.curves import get_visible_curve
from mien.statistics.summaries import Exposure

SPEED_SECONDS = 0.1  # a fixed baseline, so that neither frame rate nor jitter dominates the speed
MAX_ASYMMETRY_YAW_DEGREES = 20  # beyond this, perspective makes the eyes differ
EXPRESSION_CURVES = "smile", "brow_raise", "mouth_open"
Ratio = tuple[np.ndarray, np.ndarray]  # numerator and denominator, both additive over windows


def add_movement_totals(exposure: Exposure, face: Tracks) -> Exposure:
    """Return `exposure`, of the rows of `face`, with the totals for `compute_movement_ratios`."""
    seconds = dict(exposure.seconds)
    rows = np.arange(len(face))
    step = max(float(np.median(seconds["face"])), 1e-3)
    earlier = (rows - max(round(SPEED_SECONDS / step), 1)).clip(0)
    unreliable_counts = np.r_[0, np.cumsum(seconds["head"] == 0)]
    elapsed = face.time - face.time[earlier]
    is_valid = unreliable_counts[rows + 1] == unreliable_counts[earlier]
    is_valid &= (face.stretch == face.stretch[earlier]) & (elapsed > 0)
    rotation = convert_pose_to_rotation(np.nan_to_num(face.pose).astype(np.float32))
    elements = np.moveaxis(rotation, 0, -1).reshape(9, -1)  # contiguous, so fast to index
    difference = elements - elements.take(earlier, 1)  # its squared norm is 8 sin²(angle / 2)
    sine = np.sqrt(np.einsum("in,in->n", difference, difference) / 8).clip(max=1)
    speed = np.degrees(2 * np.arcsin(sine)) / np.where(is_valid, elapsed, np.inf)
    seconds["speed_valid"] = seconds["head"] * is_valid
    seconds["squared_speed"] = seconds["speed_valid"] * speed**2
    for name in EXPRESSION_CURVES:
        values = get_visible_curve(face, name)
        is_missing = np.isnan(values)
        values[is_missing] = 0
        for power, weights in enumerate((~is_missing, values, values**2)):
            seconds[f"{name}^{power}"] = seconds["face"] * weights
    left, right = face.curve("aperture_left"), face.curve("aperture_right")
    is_frontal = (np.abs(face.curve("yaw")) <= MAX_ASYMMETRY_YAW_DEGREES) & ~np.isnan(left + right)
    seconds["aperture_difference"] = seconds["eyes"] * np.where(is_frontal, abs(left - right), 0)
    seconds["aperture_sum"] = seconds["eyes"] * np.where(is_frontal, left + right, 0)
    return Exposure(exposure.time, seconds)


def compute_movement_ratios(totals: dict[str, np.ndarray]) -> dict[str, Ratio]:
    """Return each measure by its column name, from the (windows,) `totals` of an exposure."""
    moments = np.array(
        [[totals[f"{name}^{power}"] for name in EXPRESSION_CURVES] for power in range(3)]
    )
    seconds, first, second = moments
    weighted_deviations = np.sqrt((seconds * second - first**2).clip(0))  # seconds times the SD
    return {
        "head_energy": (totals["squared_speed"], totals["speed_valid"]),
        "expressiveness": (weighted_deviations.sum(0), seconds.sum(0)),
        "lid_asymmetry": (totals["aperture_difference"], totals["aperture_sum"]),
    }
