"""The protocol between the tracker and the landmark backends, and the optical flow anchors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Protocol, runtime_checkable

import numpy as np

from mien.core import ibug
from mien.core.face import Face, Parts
from mien.geometry.transforms import Window

# Returns a face with its eyes and mouth measured. Deferring the call allows batched inference.
type DeferredFace = Callable[[], Face]

# The anchors on the midline and the right side; the left side is mirrored. Depths are from the mean
# face. No anchor is near an eye, where a blink would be measured as a nod.
_ANCHOR_ROWS: tuple[tuple[dict[int, float], float, float, float], ...] = (
    # weights by point index, rigidity, depth_offset, depth_gradient
    ({27: 1}, 1, 0, 0),
    ({28: 0.5, 29: 0.5}, 1, 0, 0),
    ({30: 1}, 1, 0.02, 0),
    ({33: 1}, 0.5, -0.015, 0),
    ({31: 1}, 0.7, -0.015, -0.6),
    ({39: 0.25, 31: 0.35, 29: 0.4}, 0.5, 0, -0.8),
    ({1: 0.55, 31: 0.25, 36: 0.2}, 0.7, -0.09, -1.1),
    ({0: 0.5, 1: 0.2, 36: 0.3}, 0.35, -0.01, -1.8),
    ({1: 1}, 1, 0, -8),  # in front of the ear; visible only from the side
    ({2: 0.4, 31: 0.4, 41: 0.2}, 0.6, -0.085, -0.5),
    ({19: 1.6, 41: -0.6}, 0.3, 0.035, -0.6),
    ({27: 2.3, 29: -1.3}, 0.4, -0.06, 0),
    ({18: 1}, 0.15, 0, -1.0),
    ({21: 0.6, 20: 0.4}, 0.1, 0, -0.3),
    ({4: 0.8, 48: 0.2}, 0.02, -0.045, -1.9),
    ({48: 1}, 0.1, -0.01, -0.6),
    ({51: 1}, 0.1, 0.01, 0),
    ({57: 1}, 0.02, 0.01, 0),
    ({8: 0.85, 57: 0.15}, 0.02, -0.015, 0),
)


@dataclass(frozen=True)
class Anchors:
    """The positions that optical flow tracks. The arrays after `weights` have shape (anchors,)."""

    weights: np.ndarray  # (anchors, points): each anchor is a weighted mean of the landmarks
    rigidity: np.ndarray  # from 0 for independent motion, to 1 for motion with the skull
    depth_offset: np.ndarray  # of the skin behind that mean, in window widths
    depth_gradient: np.ndarray  # of the skin, along x in a frontal view


@runtime_checkable
class LandmarkFitter(Protocol):
    """Fits the landmarks of one face. It may adapt to that face over time."""

    def fit_landmarks(self, luma: np.ndarray, points: np.ndarray) -> Face:
        """Fit the face, with the (n, 2) `points` as the initial estimate."""

    def constrain_shape(
        self,
        luma: np.ndarray,
        points: np.ndarray,
        flow_residual: np.ndarray,
        is_tracked: np.ndarray,
    ) -> np.ndarray:
        """Return a valid shape after optical flow.

        `points` include the rigid head motion. `flow_residual` is each anchor's remaining
        displacement, (anchors, 2) pixels, and is zero where `is_tracked` is False.
        """

    def measure_features(self, luma: np.ndarray, face: Face, window: Window) -> DeferredFace:
        """Return a getter for `face` with refined lid and lip points, and with its measures."""

    def update_view(self, luma: np.ndarray, points: np.ndarray) -> str | None:
        """Return the current view, or None without views. Called once for each frame."""


class LandmarkBackend(Protocol):
    """Detects faces, and creates a `LandmarkFitter` for each."""

    anchors: Anchors
    parts: Parts
    has_views: bool

    def compute_window(self, points: np.ndarray) -> Window:
        """Return the upright square that frames a face with these points."""

    def propose_windows(self, luma: np.ndarray, thorough: bool) -> list[Window]:
        """Return candidate windows by descending score. Small faces may need `thorough`."""

    def initialize_fitter(
        self, luma: np.ndarray, window: Window
    ) -> tuple[LandmarkFitter, Face] | None:
        """Fit the proposed `window` at full accuracy. Return None if it contains no face."""


def get_stateless_fitter(backend: LandmarkBackend) -> LandmarkFitter | None:
    """Return `backend` if it is its own fitter, and so can fit any face in frames of any order."""
    return backend if isinstance(backend, LandmarkFitter) else None


@cache
def get_ibug_anchors() -> Anchors:
    """Return the anchors of both sides."""
    rows = []
    for weight_by_point, rigidity, offset, gradient in _ANCHOR_ROWS:
        weights = np.zeros(ibug.POINT_COUNT)
        weights[list(weight_by_point)] = list(weight_by_point.values())
        rows.append((weights, rigidity, offset, gradient))
        if not np.array_equal(weights, weights[ibug.MIRROR]):
            rows.append((weights[ibug.MIRROR], rigidity, offset, -gradient))
    return Anchors(*map(np.array, zip(*rows, strict=True)))
