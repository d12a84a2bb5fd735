"""The inputs and outputs of the image networks, shared by training and inference."""

import cmath
from typing import Any

import numpy as np

from mien.core import ibug
from mien.geometry.transforms import Window, as_complex, compute_enclosing_window


class OutputTable:
    """A network's named outputs, in order along its channel axis.

    Each keyword is an output's name and its number of channels. `table[name]` indexes that output
    in an array or a tensor: it is an int for one channel, and otherwise a slice. `slices` keeps
    the channel axis of every output.
    """

    def __init__(self, **channel_counts: int) -> None:
        self.size = 0
        self.slices: dict[str, slice] = {}
        self._indices: dict[str, int | slice] = {}
        for name, count in channel_counts.items():
            self.slices[name] = slice(self.size, self.size + count)
            self._indices[name] = self.size if count == 1 else self.slices[name]
            self.size += count

    def __getitem__(self, name: str) -> Any:
        return self._indices[name]


# The face network takes a square patch. Its points are (x, y, depth) in the window's coordinates.
FACE_PIXELS = 96
FACE_MARGIN = 1.3  # the window's width over the points'
FACE_OUTPUTS = OutputTable(
    points=3 * ibug.POINT_COUNT,
    rotation=3,  # a rotation vector, relative to the window
    presence_logit=1,
    occlusion_logit=1,
)

# The expression network takes the face from the forehead to the chin, and the result of
# `compute_facing`. Each `log_*_error` predicts the frame-to-frame error of one output. They and
# `frown_logit` are only auxiliary training targets.
EXPRESSION_PIXELS = 64
EXPRESSION_WIDTH_FRACTION = 0.8  # of the face window's width
BROW_UNITS = "au01", "au02_left", "au02_right", "au04_left", "au04_right"
# Units 15, 17 and 20 are not reported, because they agree too little with their teacher.
MOUTH_UNITS = "au12_left", "au12_right", "au15", "au17", "au20", "au26"
EXPRESSION_UNITS = BROW_UNITS + MOUTH_UNITS
EXPRESSION_OUTPUTS = OutputTable(
    points=2 * len(ibug.MOUTH),
    mouth_visibility_logit=1,
    brow_visibility_logit=1,
    mouth_open=1,
    brow_raise=1,
    smile_logit=1,
    frown_logit=1,
    action_unit_logits=len(EXPRESSION_UNITS),
    log_mouth_open_error=1,
    log_brow_raise_error=1,
    log_smile_error=1,
)
# The distances at which `brow_raise` is 0 and 1, and `mouth_open` is 1, in outer eye corner spans.
BROW_HEIGHT_RANGE = 0.16, 0.38
MAX_LIP_GAP = 0.5
MOUTH_CORNERS = (48, 54)

# The eye network takes a right eye or a mirrored left eye, and the result of `compute_facing`.
EYE_PIXELS = (40, 24)
EYE_WIDTH_FRACTION = 0.28  # of the face window's width
EYE_OFFSET = -0.03j  # from the corners' midpoint to the patch's center, in patch widths
EYE_OUTPUTS = OutputTable(
    points=12,
    aperture=1,
    gaze=2,  # points along the gaze in the window; its norm is the angle from the lens, in radians
    au05_logit=1,
    closure_logit=1,  # the lids are closed, and not merely lowered with the gaze
    visibility_logit=1,
    log_aperture_error=1,
    log_gaze_error=1,
)
# Each eye's points in the order of the network's output, left eye first.
EYES = np.array([ibug.MIRROR[ibug.RIGHT_EYE], ibug.RIGHT_EYE])
EYE_CORNERS = ((42, 45), (36, 39))

# The detector has outputs for each cell. It finds windows whose width is within a factor of
# DETECTOR_RANGE of DETECTOR_WIDTH.
DETECTOR_STRIDE = 8
DETECTOR_ORIGIN = -3.5  # the first cell's center
DETECTOR_WIDTH = 36.0
DETECTOR_RANGE = 1.7
DETECTOR_OUTPUTS = OutputTable(
    presence_logit=1,
    offset=2,  # from the cell to the center of the face's window, in cells
    log_width=1,  # relative to DETECTOR_WIDTH
    roll=2,  # the cosine and the sine
)


def _compute_roll_weights() -> np.ndarray:
    """Return complex weights whose sum over the points is the face's horizontal direction.

    The interocular vector vanishes in profile, so it is combined with the vector from the eyes to
    the mouth, rotated by 90 degrees.
    """
    weights = np.zeros(ibug.POINT_COUNT, complex)
    weights[ibug.LEFT_EYE] = (1 + 1j) / len(ibug.LEFT_EYE)
    weights[ibug.RIGHT_EYE] = (-1 + 1j) / len(ibug.RIGHT_EYE)
    weights[list(MOUTH_CORNERS)] = -1j
    weights.imag /= 2
    return weights


ROLL_WEIGHTS = _compute_roll_weights()


def compute_face_window(points: np.ndarray) -> Window:
    """Return the window that frames (68, 2) points upright, from the front or in profile."""
    roll = cmath.phase(as_complex(points) @ ROLL_WEIGHTS)
    return compute_enclosing_window(points, roll, FACE_MARGIN)


def compute_eye_windows(points: list[complex], face_window: Window) -> list[Window]:
    """Return the left and right eye windows, placed by the corners and independent of the lids."""
    axis = face_window.axis * EYE_WIDTH_FRACTION
    midpoints = [(points[first] + points[second]) / 2 for first, second in EYE_CORNERS]
    return [Window(midpoint + axis * EYE_OFFSET, axis) for midpoint in midpoints]


def compute_expression_window(points: np.ndarray, face_window: Window) -> Window:
    """Return the window that is centered on the brows, eyes, nose and lips of (68, 2) `points`."""
    center = complex(as_complex(points)[ibug.INNER[0] :].mean())
    return Window(center, face_window.axis * EXPRESSION_WIDTH_FRACTION)


def compute_facing(rotation: np.ndarray, window: Window) -> complex:
    """Return the head's depth axis in `window` coordinates: sin(yaw) - i sin(pitch)."""
    return complex(rotation[0, 2], rotation[1, 2]) * window.width / window.axis
