"""Locate the eyes in any landmark scheme, and measure their openness.

The default is kernel ridge regression. The paper's method (section 6.1) is a two-state automaton on
the eyes' texture.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from mien import models
from mien.core.face import TYPICAL_APERTURE, Face, convert_aperture_to_openness
from mien.face.asm.features import KernelMachine, compute_cell_histograms
from mien.face.backend import DeferredFace, LandmarkBackend, LandmarkFitter
from mien.geometry.transforms import Window, as_complex, as_pairs

EYE_PIXELS = (32, 24)
EYE_WINDOW_SCALE = 2.0  # the width of an eye's window, in eye widths
MIN_OUTLINE_POINTS = 4  # an eye with fewer landmarks has a position but no lids
UPPER_LID_FRACTION = 0.85  # of the motion as an eye closes
MIN_EYE_WIDTH, DEFAULT_EYE_WIDTH = 0.15, 0.42  # fractions of the interocular distance
MIN_EYE_SCORE = 0.25
MIN_EYE_PIXELS = 6  # on a narrower eye the lids are less than 2 pixels apart

INITIAL_OPEN_FRAMES = 5  # the automaton assumes that the eyes are open in these first frames
INITIAL_CLOSED_COST = 0.2  # the cost, 1 - correlation, above which an eye first counts as closed
TEMPLATE_UPDATE_RATE = 0.05  # each state's template adapts to illumination and pose
_TEMPLATE_REGION = np.s_[6:-6, 6:-6]
_SEARCH_REGION = np.s_[4:-4, 4:-4]  # allows an offset of 2 pixels


@dataclass(frozen=True, eq=False)
class EyeGeometry:
    """The eyes of a landmark scheme. Rows are the left eye, then the right; units, face widths."""

    center_weights: np.ndarray  # (2, points): the weighted sum of landmarks is the eye's center
    gap_weights: np.ndarray  # (2, points): the weighted sum of their y is the gap between the lids
    lid_motion: np.ndarray  # (2, points): the derivative of each landmark's y by that gap
    mean_size: np.ndarray  # the width and the height of the mean open eye

    def compute_windows(self, points: np.ndarray, face_window: Window) -> list[Window]:
        """Return the windows of the left and the right eye."""
        axis = face_window.axis * EYE_WINDOW_SCALE * float(self.mean_size[0])
        centers = self.center_weights @ as_complex(points)
        return [Window(center, axis) for center in centers.tolist()]

    def crop_eyes(self, luma: np.ndarray, points: np.ndarray, face_window: Window) -> np.ndarray:
        """Return (2, height, width) patches, with the left eye mirrored."""
        left, right = (
            eye.crop(luma, *EYE_PIXELS) for eye in self.compute_windows(points, face_window)
        )
        return np.array([left[:, ::-1], right])

    def measure_heights(self, local_points: np.ndarray) -> np.ndarray:
        """Return each eye's lid gap as a fraction of the mean gap, or 1 if it has no lids."""
        heights = local_points[..., 1] @ self.gap_weights.T / self.mean_size[1]
        return np.where(self.gap_weights.any(1), heights, 1)


def compute_eye_geometry(mean: np.ndarray, eyes: tuple[tuple[int, ...], ...]) -> EyeGeometry:
    """Find the corners and lids among the landmark indices `eyes`, in an upright `mean` shape."""
    shape = as_complex(mean)
    center_weights, gap_weights, lid_motion = np.zeros((3, 2, len(mean)))
    widths = []
    for side, eye in enumerate(map(np.array, eyes)):
        corners = eye[[mean[eye, 0].argmin(), mean[eye, 0].argmax()]]
        np.add.at(center_weights[side], corners, 0.5)
        start, end = shape[corners]
        widths.append(abs(end - start))
        if len(eye) < MIN_OUTLINE_POINTS or start == end:
            continue
        offsets = ((shape[eye] - start) / (end - start)).imag  # below the line through the corners
        upper = eye[offsets < 0.3 * offsets.min() - 1e-6]
        lower = eye[offsets > 0.3 * offsets.max() + 1e-6]
        if len(upper) and len(lower):
            gap_weights[side, upper], gap_weights[side, lower] = -1 / len(upper), 1 / len(lower)
            lid_motion[side, upper] = -UPPER_LID_FRACTION
            lid_motion[side, lower] = 1 - UPPER_LID_FRACTION
    distance = abs((center_weights[0] - center_weights[1]) @ shape)
    has_corners = min(widths) > MIN_EYE_WIDTH * distance
    width = float(np.mean(widths)) if has_corners else DEFAULT_EYE_WIDTH * distance
    height = (gap_weights @ mean[:, 1]).mean()
    if not gap_weights.any(1).all():
        gap_weights = lid_motion = np.zeros_like(gap_weights)
        height = TYPICAL_APERTURE * width
    return EyeGeometry(center_weights, gap_weights, lid_motion, np.array([width, height]))


@dataclass(frozen=True, eq=False)
class EyelidRegressor:
    """Predicts the lid gap from eye patches."""

    geometry: EyeGeometry
    machine: KernelMachine  # outputs: the gap over the mean gap, and an eye score from 0 to 1

    def measure_eyes(self, luma: np.ndarray, face: Face, window: Window) -> Face:
        """Return `face` with updated lids, `openness` and `aperture`: NaN for an occluded eye."""
        mean_width, mean_gap = self.geometry.mean_size
        if window.width * mean_width < MIN_EYE_PIXELS:
            return replace(face, openness=(np.nan, np.nan), aperture=(np.nan, np.nan))
        patches = self.geometry.crop_eyes(luma, face.points, window)
        heights, eye_scores = self.machine(compute_eye_descriptors(patches)).T
        heights = np.where(eye_scores > MIN_EYE_SCORE, heights.clip(0), np.nan)
        change = heights - self.geometry.measure_heights(window.to_local(face.points))
        y_offsets = np.where(np.isnan(change), 0, change * mean_gap) @ self.geometry.lid_motion
        aperture = heights * TYPICAL_APERTURE
        return replace(
            face,
            points=as_pairs(as_complex(face.points) + 1j * window.axis * y_offsets),
            openness=tuple(convert_aperture_to_openness(aperture).tolist()),
            aperture=tuple(aperture.tolist()),
        )


def compute_eye_descriptors(patches: np.ndarray) -> np.ndarray:
    """Return normalized gradient histograms and a thumbnail per patch of (eyes, height, width)."""
    eye_count = len(patches)
    stacked = patches.reshape(-1, patches.shape[2])
    inner_rows = compute_cell_histograms(stacked).reshape(2, eye_count, 6, -1)[:, :, 1:-1]
    edges = inner_rows.swapaxes(0, 1).reshape(eye_count, -1)
    thumbnails = cv2.resize(stacked, None, fx=0.5, fy=0.5).reshape(eye_count, -1).astype(np.float32)
    thumbnails -= thumbnails.sum(1, keepdims=True) / thumbnails.shape[1]
    thumbnails /= 2 * np.sqrt((thumbnails * thumbnails).sum(1, keepdims=True)) + 10
    return np.concatenate([np.sqrt(edges / (edges.sum(1, keepdims=True) + 1)), thumbnails], 1)


class EyeAutomaton:
    """Classifies one eye as open or closed, by matching a template of each state."""

    def __init__(self) -> None:
        self._open: np.ndarray | None = None
        self._closed: np.ndarray | None = None
        self._frame_count = 0

    def update_state(self, patch: np.ndarray) -> float:
        """Return the openness of the next `patch`, from 0 to 1. Below 0.5 the state is closed."""
        patch = patch.astype(np.float32)
        self._frame_count += 1
        if self._open is None or self._frame_count <= INITIAL_OPEN_FRAMES:
            self._open = _blend_template(self._open, patch, 1 / self._frame_count)
            return 1
        closed = self._closed
        open_cost = _compute_cost(patch, self._open)
        closed_cost = INITIAL_CLOSED_COST if closed is None else _compute_cost(patch, closed)
        if open_cost <= closed_cost:
            self._open = _blend_template(self._open, patch, TEMPLATE_UPDATE_RATE)
        else:
            is_deeper = closed is not None and open_cost > _compute_cost(closed, self._open)
            self._closed = _blend_template(
                closed, patch, 0.5 if is_deeper else TEMPLATE_UPDATE_RATE
            )
        return closed_cost / (closed_cost + open_cost)


def _compute_cost(patch: np.ndarray, template: np.ndarray) -> float:
    patch, template = patch[_SEARCH_REGION], template[_TEMPLATE_REGION]
    return max(1 - float(cv2.matchTemplate(patch, template, cv2.TM_CCOEFF_NORMED).max()), 1e-6)


def _blend_template(template: np.ndarray | None, patch: np.ndarray, rate: float) -> np.ndarray:
    return patch if template is None else template + np.float32(rate) * (patch - template)


class EyeAutomatonBackend:
    """Wraps a backend, taking openness from automata. `geometry` defaults to the 68 points'."""

    def __init__(self, backend: LandmarkBackend, geometry: EyeGeometry | None = None) -> None:
        if geometry is None:
            mean = models.load_arrays("shape")["mean"][:, :2]
            geometry = compute_eye_geometry(mean, backend.parts.eyes)
        self._backend, self._geometry = backend, geometry
        self.anchors, self.parts, self.has_views = backend.anchors, backend.parts, backend.has_views

    def compute_window(self, points: np.ndarray) -> Window:
        """Delegate to the wrapped backend."""
        return self._backend.compute_window(points)

    def propose_windows(self, luma: np.ndarray, thorough: bool) -> list[Window]:
        """Delegate to the wrapped backend."""
        return self._backend.propose_windows(luma, thorough)

    def initialize_fitter(
        self, luma: np.ndarray, window: Window
    ) -> tuple[LandmarkFitter, Face] | None:
        """Initialize the wrapped backend's fitter, and add an automaton for each eye."""
        if (result := self._backend.initialize_fitter(luma, window)) is None:
            return None
        fitter, face = result
        return _EyeAutomatonFitter(fitter, self._geometry), face


class _EyeAutomatonFitter:
    def __init__(self, fitter: LandmarkFitter, geometry: EyeGeometry) -> None:
        self._fitter, self._geometry = fitter, geometry
        self._automata = EyeAutomaton(), EyeAutomaton()

    def fit_landmarks(self, luma: np.ndarray, points: np.ndarray) -> Face:
        return self._fitter.fit_landmarks(luma, points)

    def constrain_shape(
        self,
        luma: np.ndarray,
        points: np.ndarray,
        flow_residual: np.ndarray,
        is_tracked: np.ndarray,
    ) -> np.ndarray:
        return self._fitter.constrain_shape(luma, points, flow_residual, is_tracked)

    def update_view(self, luma: np.ndarray, points: np.ndarray) -> str | None:
        return self._fitter.update_view(luma, points)

    def measure_features(self, luma: np.ndarray, face: Face, window: Window) -> DeferredFace:
        patches = self._geometry.crop_eyes(luma, face.points, window)
        left, right = map(EyeAutomaton.update_state, self._automata, patches, strict=True)
        get_face = self._fitter.measure_features(luma, face, window)
        return lambda: replace(get_face(), openness=(left, right))
