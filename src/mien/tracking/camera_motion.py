"""Measure camera roll, by aligning the edges of the background and bodies to a key frame."""

import cmath
import math

import cv2
import numpy as np

from mien.geometry.transforms import HALF_PIXEL, Window, as_pairs, is_inside
from mien.tracking.optical_flow import compute_log_intensity

# The geometric mean side of the thumbnail that is aligned. Pixel units below refer to it.
THUMBNAIL_PIXELS = 128
BORDER_PIXELS = 3
FILTER_RADIUS_PIXELS = 2
# Edge weights rise from 0 to 1 between these distances from a head's center, in window widths.
HEAD_RADIUS, HAIR_RADIUS = 0.68, 1.1
MIN_EDGE_COUNT, MAX_EDGE_COUNT = 20, 500
MIN_GRADIENT, FULL_WEIGHT_GRADIENT = 0.003, 0.015  # log intensity per pixel
CAUCHY_SCALE_PIXELS = 0.3
MAX_ITERATIONS, TOLERANCE_PIXELS = 8, 0.02
DAMPING = 0.05 * np.eye(4)  # keeps unconstrained parameters at their initial values
MIN_AGREEMENT = 0.45
STATIC_AGREEMENT = 0.75  # the camera is static if zero motion reaches this relative agreement

# Camera roll also rotates the heads, so alignment runs only after they have rolled this far.
# A camera that has been static for FIXED_SECONDS is probably fixed, and gets the larger threshold.
TRIGGER_DEGREES, FIXED_TRIGGER_DEGREES, FIXED_SECONDS = 0.5, 1.5, 5.0
MIN_ROLL_DEGREES, ROLL_RELATIVE_TOLERANCE = 0.1, 0.3
MOVING_SECONDS = 1.5  # after a roll, every frame is aligned for this long
RETRY_SECONDS = 0.5  # the delay before a key frame without edges is replaced
# A key frame is replaced after this much motion, as a fraction of the image width, or at this age.
MAX_KEY_FRAME_MOTION, MAX_KEY_FRAME_SECONDS = 0.12, 3.0

type HeadWindows = dict[int, Window]  # by tracklet id


class BackgroundModel:
    """The edges outside all `heads` in a key frame. `window` spans that whole frame."""

    def __init__(self, luma: np.ndarray, heads: list[Window]) -> None:
        height, width = luma.shape
        scale = min(THUMBNAIL_PIXELS / math.sqrt(width * height), 1)
        self._size = max(round(width * scale), 1), max(round(height * scale), 1)
        self._pixel_size = width / self._size[0]
        self._center = complex(*self._size) / 2 - HALF_PIXEL
        self.window = Window(complex(width, height) / 2 - HALF_PIXEL, width)

        texture = self._compute_texture(luma)
        dx, dy = (cv2.Sobel(texture, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
        magnitude = cv2.magnitude(dx, dy)
        rows, columns, self._weights = self._select_edges(magnitude, heads)
        self.is_textureless = len(rows) < MIN_EDGE_COUNT
        if self.is_textureless:
            return
        self._positions = (columns + 1j * rows - self._center) / self._size[0]
        self._values, self._magnitudes = texture[rows, columns], magnitude[rows, columns]
        normals = (dx[rows, columns] + 1j * dy[rows, columns]) / self._magnitudes
        # The normal displacement of each edge, per unit of translation, scale and rotation.
        self._jacobian = np.array([normals, normals * self._positions.conj()]).T.copy().view(float)

    def align_frame(self, luma: np.ndarray, initial_windows: list[Window]) -> Window | None:
        """Locate `window` in the later frame `luma`. Return None below `MIN_AGREEMENT`."""
        if self.is_textureless:
            return None
        texture = self._compute_texture(luma)
        static_agreement = self._compute_agreement(texture, self.window)
        if static_agreement > STATIC_AGREEMENT:
            return self.window
        view = max(initial_windows, key=lambda window: self._compute_agreement(texture, window))
        for iteration in range(MAX_ITERATIONS):  # inverse compositional Gauss-Newton
            residuals, weights = self._compute_residuals(texture, view)
            cauchy_scale = CAUCHY_SCALE_PIXELS * max(3 - iteration, 1)
            weighted = self._jacobian.T * (weights / (1 + (residuals / cauchy_scale) ** 2))
            update = np.linalg.solve(weighted @ self._jacobian + DAMPING, -weighted @ residuals)
            translation, axis_change = (update.view(complex) / self._size[0]).tolist()
            view = Window(view.center + view.axis * translation, view.axis * (1 + axis_change))
            if np.abs(update).max() < TOLERANCE_PIXELS:
                break
        agreement = self._compute_agreement(texture, view)
        if max(agreement, static_agreement) < MIN_AGREEMENT:
            return None
        return self.window if static_agreement > STATIC_AGREEMENT * agreement else view

    def _compute_texture(self, luma: np.ndarray) -> np.ndarray:
        columns, rows = self._size
        log_intensity = compute_log_intensity(cv2.resize(luma, (2 * columns, 2 * rows)))
        thumbnail = cv2.GaussianBlur(cv2.resize(log_intensity, self._size), (5, 5), 0)
        return thumbnail - cv2.blur(thumbnail, (9, 9))

    def _select_edges(self, magnitude: np.ndarray, heads: list[Window]) -> tuple[np.ndarray, ...]:
        """Return the rows, columns and weights of the pixels near local maxima of `magnitude`."""
        threshold = 0.85 * cv2.dilate(magnitude, np.ones((3, 3), np.uint8))
        rows, columns = np.nonzero(magnitude > np.maximum(threshold, MIN_GRADIENT))
        positions = columns + 1j * rows
        weights = np.minimum(magnitude[rows, columns] / FULL_WEIGHT_GRADIENT, 1) ** 2
        weights[~is_inside(positions, magnitude, BORDER_PIXELS)] = 0
        for head in heads:
            distance = np.abs(positions - head.center / self._pixel_size) - FILTER_RADIUS_PIXELS
            relative_distance = distance * self._pixel_size / head.width
            weights *= np.interp(relative_distance, (HEAD_RADIUS, HAIR_RADIUS), (0, 1)) ** 2
        indices = np.flatnonzero(weights > 0.05 * weights.max(initial=0))
        indices = indices[:: 1 + len(indices) // MAX_EDGE_COUNT]
        return rows[indices], columns[indices], weights[indices] / weights.max(initial=1e-9)

    def _compute_residuals(self, texture: np.ndarray, view: Window) -> tuple[np.ndarray, ...]:
        """Return each edge's normal displacement in pixels, and its weight: 0 outside the image."""
        offsets = view.center - self.window.center + view.axis * self._positions
        positions = offsets / self._pixel_size + self._center
        coordinates = as_pairs(positions)[None].astype(np.float32)
        values = cv2.remap(texture, coordinates, None, cv2.INTER_LINEAR)
        is_visible = is_inside(positions, texture, BORDER_PIXELS - 1)
        return (values[0] - self._values) / self._magnitudes, np.where(is_visible, self._weights, 0)

    def _compute_agreement(self, texture: np.ndarray, view: Window) -> float:
        residuals, weights = self._compute_residuals(texture, view)
        cauchy_weights = 1 / (1 + (residuals / CAUCHY_SCALE_PIXELS) ** 2)
        return float(weights @ cauchy_weights / (weights.sum() + 1))


class CameraRollEstimator:
    """Accumulates `roll`: the rotation of the whole image, in degrees clockwise on the screen."""

    _background: BackgroundModel
    _view: Window  # the key frame's window in the current frame
    _key_time: float
    _key_heads: HeadWindows
    _key_roll: float

    def __init__(self) -> None:
        self.roll = 0.0
        self._heads: HeadWindows = {}  # at the last measurement
        self._start_time, self._motion_time = math.inf, -math.inf

    def process_frame(self, luma: np.ndarray, time: float, heads: HeadWindows) -> None:
        """Update `roll` from the next frame and the `heads` in it."""
        rolls = {
            tracklet_id: _measure_roll(self._heads[tracklet_id], heads[tracklet_id])
            for tracklet_id in heads.keys() & self._heads
        }
        if not rolls:
            self._heads = heads
            if heads:
                self._set_key_frame(luma, time)
            return
        # The head with the smallest roll is the most likely to have rolled only with the camera.
        reference_id = min(rolls, key=lambda tracklet_id: abs(rolls[tracklet_id]))
        previous_head, head = self._heads[reference_id], heads[reference_id]
        self._start_time = min(self._start_time, time)
        is_fixed = time - max(self._motion_time, self._start_time) > FIXED_SECONDS
        threshold = FIXED_TRIGGER_DEGREES if is_fixed else TRIGGER_DEGREES
        if time - self._motion_time >= MOVING_SECONDS and abs(rolls[reference_id]) < threshold:
            self._heads = heads | self._heads
            return
        self._heads = heads
        view = self._background.align_frame(luma, _predict_views(self._view, previous_head, head))
        if view is None:
            if time - self._motion_time < RETRY_SECONDS:  # assume that the camera is still rolling
                self.roll += rolls[reference_id]
            if not self._background.is_textureless or time - self._key_time > RETRY_SECONDS:
                self._set_key_frame(luma, time)
            return

        origin = self._background.window
        view_roll = _measure_roll(origin, view)
        head_roll = _measure_roll(self._key_heads.get(reference_id, head), head)
        step_matches = _is_camera_roll(_measure_roll(self._view, view), rolls[reference_id])
        if step_matches or _is_camera_roll(view_roll, head_roll):
            self._motion_time = time
        if time - self._motion_time < MOVING_SECONDS:
            self.roll = self._key_roll + view_roll
        self._view = view
        distance = abs(view.center - origin.center) + abs(view.axis - origin.axis) / 2
        is_stale = time - self._key_time > MAX_KEY_FRAME_SECONDS
        if is_stale or distance > MAX_KEY_FRAME_MOTION * origin.width:
            self._set_key_frame(luma, time)

    def _set_key_frame(self, luma: np.ndarray, time: float) -> None:
        self._background = BackgroundModel(luma, list(self._heads.values()))
        self._view, self._key_time = self._background.window, time
        self._key_heads, self._key_roll = self._heads, self.roll


def _predict_views(view: Window, previous_head: Window, head: Window) -> list[Window]:
    """Return `view` unchanged, translated with the head, and also rotated and scaled with it."""
    similarity = head.axis / previous_head.axis
    translated = Window(view.center + head.center - previous_head.center, view.axis)
    center = head.center + (view.center - previous_head.center) * similarity
    return [view, translated, Window(center, view.axis * similarity)]


def _is_camera_roll(view_roll: float, head_roll: float) -> bool:
    """Return whether the two rolls are equal. Hair and torso follow a head's tilt only partly."""
    tolerance = ROLL_RELATIVE_TOLERANCE * abs(view_roll)
    return abs(view_roll) > MIN_ROLL_DEGREES and abs(view_roll - head_roll) < tolerance


def _measure_roll(before: Window, after: Window) -> float:
    return math.degrees(cmath.phase(after.axis / before.axis))
