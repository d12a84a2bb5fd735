"""The default backend: a detector proposes faces, and a network fits landmarks and pose."""

import cmath
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np

from mien import models
from mien.core import ibug
from mien.core.face import IBUG_PARTS, Face
from mien.core.numerics import scalar_sigmoid
from mien.face.backend import DeferredFace, get_ibug_anchors
from mien.face.network import layout
from mien.face.network.calibration import calibrate_rotation
from mien.face.network.features import FeatureExtractor
from mien.face.network.layout import DETECTOR_OUTPUTS, FACE_OUTPUTS
from mien.face.network.runtime import Network, load_network
from mien.geometry.transforms import HALF_PIXEL, Window, as_complex, as_pairs

# The geometric mean side of the finest pyramid level, where a face window must span 21 pixels.
QUICK_SIDE, THOROUGH_SIDE = 160, 480
PYRAMID_STEP = 2.5
# The detector was not trained on images that a face fills, so small levels are also scanned with
# padding. Only the unpadded scan detects a face that the image border truncates.
SMALL_LEVEL_PIXELS, PADDING_PIXELS = 96, 24
BLACK_LEVEL, WHITE_LEVEL = 25, 230
MIN_LOGIT = -1.0
# A short (cosine, sine) vector means an uncertain roll. A probable face is then tried in all four
# orientations. Any other rolled face is also tried upright.
PROBABLE_LOGIT, MIN_ROLL_NORM = 0.5, 0.85
MAX_PROPOSALS = 100

OCCLUDED_CONFIDENCE = 0.55  # of a face behind a hand: low, but above the tracking threshold
EARLY_REJECTION_PRESENCE, MIN_PRESENCE = 0.2, 0.99
# False positives on hair and cloth are mostly small or rolled, so those need a higher presence.
STRICT_MIN_PRESENCE, MIN_TYPICAL_WIDTH, MAX_TYPICAL_ROLL = 0.998, 60, math.radians(45)
DECISIVE_PRESENCE = 0.9995  # a face that is fitted upside down stays below this
MAX_WINDOW_ERROR = 0.1  # window widths; a closer initialization barely improves the points
FLOW_NOISE = 0.004  # window widths: the ridge parameter of the shape constraint


def normalize_contrast(luma: np.ndarray) -> np.ndarray:
    """Rescale the intensity range of `luma` to [BLACK_LEVEL, WHITE_LEVEL]."""
    return cv2.normalize(luma, np.empty_like(luma), BLACK_LEVEL, WHITE_LEVEL, cv2.NORM_MINMAX)


def _build_pyramid(luma: np.ndarray, finest_side: int) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each level with its scale relative to `luma`."""
    height, width = luma.shape
    scale = min(finest_side / math.sqrt(height * width), 1)
    level, level_scale = luma, 1.0
    while min(height, width) * scale >= layout.DETECTOR_WIDTH / layout.DETECTOR_RANGE:
        columns, rows, step = round(width * scale), round(height * scale), level_scale / scale
        window = Window(complex(columns, rows) * step / 2 - HALF_PIXEL, columns * step)
        level, level_scale = window.crop(level, columns, rows), scale
        yield normalize_contrast(level), scale
        scale /= PYRAMID_STEP


def _decode_detections(cells: np.ndarray) -> Iterator[tuple[float, Window]]:
    """Yield the logit and the window at each local maximum of the detector's output."""
    outputs = DETECTOR_OUTPUTS
    logits = cells[outputs["presence_logit"]]
    is_peak = (logits > MIN_LOGIT) & (logits == cv2.dilate(logits, np.ones((3, 3), np.uint8)))
    for row, column in np.argwhere(is_peak).tolist():
        cell = cells[:, row, column].tolist()
        logit, log_width = cell[outputs["presence_logit"]], cell[outputs["log_width"]]
        (dx, dy), (cosine, sine) = cell[outputs["offset"]], cell[outputs["roll"]]
        center = layout.DETECTOR_STRIDE * complex(column + dx, row + dy)
        center += layout.DETECTOR_ORIGIN * (1 + 1j)
        axis = cmath.rect(layout.DETECTOR_WIDTH * math.exp(log_width), math.atan2(sine, cosine))
        yield logit, Window(center, axis)
        if logit > PROBABLE_LOGIT and math.hypot(cosine, sine) < MIN_ROLL_NORM:
            yield from ((MIN_LOGIT, Window(center, axis * rotation)) for rotation in (-1, 1j, -1j))
        elif logit > 0 and abs(cmath.phase(axis)) > MAX_TYPICAL_ROLL:
            yield MIN_LOGIT, Window(center, abs(axis))


class NetworkFit(NamedTuple):
    """The face network's output for one window, laid out as `FACE_OUTPUTS`."""

    window: Window
    output: np.ndarray

    @property
    def presence(self) -> float:
        """The probability that the window contains a face, occluded or not."""
        return scalar_sigmoid(self.output[FACE_OUTPUTS["presence_logit"]])

    @property
    def points(self) -> np.ndarray:
        """The (68, 2) landmarks, in pixels."""
        return self.window.to_image(self.output[FACE_OUTPUTS["points"]].reshape(-1, 3)[:, :2])

    def to_face(self) -> Face:
        """Convert the output to image coordinates."""
        depth = self.output[FACE_OUTPUTS["points"]][2::3] * self.window.width
        roll = cv2.Rodrigues(np.array([0, 0, self.window.radians]))[0]
        vector = calibrate_rotation(self.output[FACE_OUTPUTS["rotation"]])
        rotation = roll @ cv2.Rodrigues(vector)[0]
        occlusion = scalar_sigmoid(self.output[FACE_OUTPUTS["occlusion_logit"]])
        confidence = min(self.presence, 1 - (1 - OCCLUDED_CONFIDENCE) * occlusion)
        return Face(self.points, depth, rotation, confidence)


def fit_window(network: Network, luma: np.ndarray, window: Window) -> NetworkFit:
    """Run the face network on `window`."""
    return NetworkFit(window, network(window.crop(luma, layout.FACE_PIXELS)[None])[0].astype(float))


def fit_mirrored_window(network: Network, luma: np.ndarray, window: Window) -> NetworkFit:
    """Run the face network on the mirrored `window`, which gives partly independent errors."""
    output = network(cv2.flip(window.crop(luma, layout.FACE_PIXELS), 1)[None])[0].astype(float)
    points = output[FACE_OUTPUTS["points"]].reshape(-1, 3)
    points[:] = points[ibug.MIRROR] * (-1, 1, 1)
    output[FACE_OUTPUTS["rotation"]] *= (1, -1, -1)
    return NetworkFit(window, output)


def average_fits(first: NetworkFit, second: NetworkFit) -> NetworkFit:
    """Average two fits of the same window."""
    return NetworkFit(first.window, (first.output + second.output) / 2)


class NetworkBackend:
    """Implements `LandmarkBackend`, and also `LandmarkFitter`, since it has no per-face state."""

    compute_window = staticmethod(layout.compute_face_window)
    parts, has_views = IBUG_PARTS, False

    def __init__(
        self, is_still_image: bool = False, weights_directory: Path = models.WEIGHTS_DIRECTORY
    ) -> None:
        self.anchors, self._is_still_image = get_ibug_anchors(), is_still_image
        names = "detector", "face", "expression", "eye"
        self._detector, self._face_network, *region_networks = (
            load_network(name, weights_directory) for name in names
        )
        self._feature_extractor = FeatureExtractor(*region_networks)

    @cached_property
    def _shape_projection(self) -> np.ndarray:
        """The ridge regression from flow residuals, via shape modes, to point displacements."""
        modes = models.load_arrays("shape")["modes"][..., :2]
        anchor_modes = (self.anchors.weights @ modes).reshape(len(modes), -1)
        gram = anchor_modes @ anchor_modes.T + FLOW_NOISE**2 * np.eye(len(modes))
        return modes.reshape(len(modes), -1).T @ np.linalg.solve(gram, anchor_modes)

    def propose_windows(self, luma: np.ndarray, thorough: bool) -> list[Window]:
        """Return candidate windows by descending score. Small faces need `thorough`."""
        proposals = []
        for level, scale in _build_pyramid(luma, THOROUGH_SIDE if thorough else QUICK_SIDE):
            for padding in (0, PADDING_PIXELS) if min(level.shape) < SMALL_LEVEL_PIXELS else (0,):
                padded = cv2.copyMakeBorder(level, *[padding] * 4, cv2.BORDER_REPLICATE)
                for logit, (center, axis) in _decode_detections(self._detector(padded[None])[0]):
                    center = (center - complex(padding, padding) + HALF_PIXEL) / scale - HALF_PIXEL
                    proposals.append((logit, Window(center, axis / scale)))
        proposals.sort(key=lambda proposal: -proposal[0])
        return [window for _, window in proposals[:MAX_PROPOSALS]]

    def initialize_fitter(self, luma: np.ndarray, window: Window) -> tuple[Self, Face] | None:
        """Fit the proposed `window` at full accuracy. Return None if it contains no face."""
        if (fit := self._confirm_window(luma, window)) is None:
            return None
        if fit.presence < DECISIVE_PRESENCE:
            inverted = self._confirm_window(luma, Window(fit.window.center, -fit.window.axis))
            fit = inverted if inverted and inverted.presence >= DECISIVE_PRESENCE else fit
        return self, fit.to_face()

    def _confirm_window(self, luma: np.ndarray, window: Window) -> NetworkFit | None:
        network = self._face_network
        fit = fit_window(network, luma, window)
        if fit.presence < EARLY_REJECTION_PRESENCE:
            return None
        refined = self.compute_window(fit.points)
        error = abs(refined.center - window.center) + abs(refined.axis - window.axis) / 2
        is_misaligned = error > MAX_WINDOW_ERROR * refined.width
        # Video always refines: the pose would drift while later fits corrected an inexact start.
        if not self._is_still_image or is_misaligned or fit.presence < MIN_PRESENCE:
            fit = fit_window(network, luma, refined)
            if fit.presence < EARLY_REJECTION_PRESENCE:
                return None
            refined = self.compute_window(fit.points)
            fit = fit_window(network, luma, refined)
        fit = average_fits(fit, fit_mirrored_window(network, luma, fit.window))
        is_typical = refined.width >= MIN_TYPICAL_WIDTH and abs(refined.radians) <= MAX_TYPICAL_ROLL
        threshold = MIN_PRESENCE if is_typical else STRICT_MIN_PRESENCE
        return fit if fit.presence >= threshold else None

    def fit_landmarks(self, luma: np.ndarray, points: np.ndarray) -> Face:
        """Fit the face, with `points` as the initial estimate."""
        return fit_window(self._face_network, luma, self.compute_window(points)).to_face()

    def constrain_shape(
        self,
        luma: np.ndarray,
        points: np.ndarray,
        flow_residual: np.ndarray,
        is_tracked: np.ndarray,
    ) -> np.ndarray:
        """Displace `points` by the most probable deformation that explains `flow_residual`."""
        horizontal = complex(as_complex(points) @ layout.ROLL_WEIGHTS)
        rotation = horizontal / abs(horizontal)
        deformation = self._shape_projection @ (as_complex(flow_residual) / rotation).view(float)
        return points + as_pairs(deformation.view(complex) * rotation)

    def update_view(self, luma: np.ndarray, points: np.ndarray) -> None:
        """Return None: one network handles all views."""

    def measure_features(self, luma: np.ndarray, face: Face, window: Window) -> DeferredFace:
        """Queue the eyes and the expression of `face` for measurement."""
        return self._feature_extractor.submit_face(luma, face, window)
