"""One face in one frame, the parts of a landmark scheme, and the scale of eye openness."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from mien.core import ibug
from mien.core.pose import convert_rotation_to_pose
from mien.core.signals import ACTION_UNIT_NAMES, BILATERAL_UNITS, GAZE_NAMES

# Aperture is the gap between the lids over the eye's width. It is above 0 even for a closed eye.
CLOSED_APERTURE = 0.06
TYPICAL_APERTURE = 0.29

BASELINE_QUANTILE = 0.7
# Relative to a typical eye. A baseline below the minimum means lowered lids throughout, and an
# opening above the maximum is a stare.
MIN_BASELINE, MAX_SUSTAINED_OPENNESS = 0.5, 1.1
# An opening is sustained if it is the median of enough blocks, each about a second long: this
# fraction of all blocks, within these limits.
BLOCK_ROWS = 30
SUSTAINED_FRACTION, MIN_BLOCKS, MAX_BLOCKS = 0.02, 2, 15
ALERT_FRACTION = 0.85  # of the largest sustained opening


@dataclass(frozen=True, slots=True)
class Face:
    """The landmarks, pose and expression of one face in one frame.

    A measure is NaN if that region is not visible, or if the backend does not measure it.

    Parameters
    ----------
    points : ndarray, shape (n, 2)
        The landmarks as (x, y) pixels.
    depth : ndarray, shape (n,)
        Pixels behind the mean of the points. Zeros for a 2D model.
    rotation : ndarray, shape (3, 3)
        The head's rotation matrix. NaN if the model has no pose.
    confidence : float
        From 0 to 1, that this is a face with enough of it visible to measure.
    openness : (float, float)
        Left and right eye: 0 is closed, and 1 is a typical open eye.
    view : {"frontal", "left", "right", "up", "down"} or None
        Set only by a multi-view backend.
    aperture : (float, float)
        Left and right eye: the gap between the lids over the eye's width, in a frontal view.
    smile, brow_raise, mouth_open : float
        From 0 to 1. A `smile` of 0.5 or more is a smile. The `brow_raise` at rest differs between
        people. `mouth_open` is 0 with the lips together.
    camera_roll : float
        The camera's roll since the start of the video, in degrees with the sign of head roll.
    signals : mapping of str to float
        The other measured columns of `tracks.csv`, such as `frown`, by name.
    """

    points: np.ndarray
    depth: np.ndarray
    rotation: np.ndarray
    confidence: float
    openness: tuple[float, float] = (np.nan, np.nan)
    view: str | None = None
    aperture: tuple[float, float] = (np.nan, np.nan)
    smile: float = np.nan
    brow_raise: float = np.nan
    mouth_open: float = np.nan
    camera_roll: float = np.nan
    signals: Mapping[str, float] = field(default_factory=dict)

    @property
    def pose(self) -> np.ndarray:
        """(pitch, yaw, roll) in degrees."""
        return convert_rotation_to_pose(self.rotation)

    @property
    def gaze(self) -> np.ndarray:
        """(pitch, yaw) in degrees, with the signs of `pose`. Zero is into the lens."""
        return np.array([self.signals.get(name, np.nan) for name in GAZE_NAMES])

    @property
    def action_units(self) -> dict[str, float]:
        """The intensities from 0 to 1, by their names in `tracks.csv`, such as `au12_left`."""
        units = {name: self.signals.get(name, np.nan) for name in ACTION_UNIT_NAMES}
        for unit, (left, right) in BILATERAL_UNITS.items():
            units[unit] = self.signals.get(unit, (units[left] + units[right]) / 2)
        return units

    def get_curve_values(self) -> dict[str, float]:
        """Return the measures other than pose and openness, by their names in `tracks.csv`."""
        return {
            "aperture_left": self.aperture[0],
            "aperture_right": self.aperture[1],
            "smile": self.smile,
            "brow_raise": self.brow_raise,
            "mouth_open": self.mouth_open,
            "camera_roll": self.camera_roll,
            **self.signals,
            **self.action_units,
        }


PART_KEYS = "left_eye", "right_eye", "nose_tip", "mirror"  # in the order of the fields of `Parts`


@dataclass(frozen=True)
class Parts:
    """Zero-based point indices. A part that the scheme lacks is empty."""

    left_eye: tuple[int, ...] = ()
    right_eye: tuple[int, ...] = ()
    nose_tip: tuple[int, ...] = ()  # the tip is their mean
    mirror: tuple[int, ...] = ()  # the index of each point's mirror image

    @property
    def eyes(self) -> tuple[tuple[int, ...], ...]:
        """The left and the right eye; empty unless the scheme has both."""
        return (self.left_eye, self.right_eye) if self.left_eye and self.right_eye else ()

    def to_dict(self) -> dict[str, tuple[int, ...]]:
        """Return the parts by their keys in stored files and TOML parts files."""
        parts = self.left_eye, self.right_eye, self.nose_tip, self.mirror
        return dict(zip(PART_KEYS, parts, strict=True))


IBUG_PARTS = Parts(
    left_eye=tuple(ibug.LEFT_EYE.tolist()),
    right_eye=tuple(ibug.RIGHT_EYE.tolist()),
    nose_tip=tuple(ibug.NOSE[-6:].tolist()),
    mirror=tuple(ibug.MIRROR.tolist()),
)


def convert_aperture_to_openness(aperture: np.ndarray) -> np.ndarray:
    """Rescale `aperture` so that 0 is closed and 1 is a typical open eye."""
    return np.maximum((aperture - CLOSED_APERTURE) / (TYPICAL_APERTURE - CLOSED_APERTURE), 0)


def measure_aperture(eyes: np.ndarray) -> np.ndarray:
    """Return the eye aspect ratio of `eyes`, (..., 6, 2) points in iBUG order."""
    gaps = np.linalg.norm(eyes[..., [1, 2, 0], :] - eyes[..., [5, 4, 3], :], axis=-1)
    width = np.where(gaps[..., 2] > 0, gaps[..., 2], np.nan)
    return (gaps[..., 0] + gaps[..., 1]) / (2 * width)


def normalize_openness(openness: np.ndarray) -> np.ndarray:
    """Divide each eye of one person's (rows, 2) `openness` by that eye's baseline."""
    normalized = openness.copy()
    for eye in normalized.T:
        valid = eye[~np.isnan(eye)]
        if len(valid):
            eye /= max(_estimate_baseline(valid), MIN_BASELINE)
    return normalized


def _estimate_baseline(openness: np.ndarray) -> float:
    """Return the median `openness` near its largest sustained value.

    Unlike a plain quantile, this is not lowered by lids that droop for most of a recording.
    """
    ordered = np.sort(openness)
    quantile = float(ordered[int(BASELINE_QUANTILE * len(openness))])
    block_count = len(openness) // BLOCK_ROWS
    if block_count < 2 * MIN_BLOCKS:
        return quantile
    blocks = np.sort(openness[: block_count * BLOCK_ROWS].reshape(block_count, BLOCK_ROWS))
    rank = min(max(round(SUSTAINED_FRACTION * block_count), MIN_BLOCKS), MAX_BLOCKS)
    sustained = min(np.sort(blocks[:, BLOCK_ROWS // 2])[-rank], MAX_SUSTAINED_OPENNESS)
    alert = ordered[np.searchsorted(ordered, ALERT_FRACTION * sustained) :]
    return max(quantile, float(alert[len(alert) // 2])) if len(alert) else quantile
