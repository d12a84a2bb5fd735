"""Track a face from a key frame by illumination-invariant optical flow.

The motion is split into the rigid motion of the head and the residual from expression.
"""

import cmath
from typing import NamedTuple

import cv2
import numpy as np

from mien.core.face import Face
from mien.face.backend import Anchors
from mien.geometry.transforms import Window, as_complex, as_pairs, is_inside

PATCH_PIXELS = 80
LUCAS_KANADE_PIXELS = 16  # the side of the window that is matched around each anchor
ILLUMINATION_PIXELS = 11  # intensity that varies more slowly than this is illumination
TEXTURE_CONTRAST = 30.0  # the standard deviation of a normalized texture, in grey levels
MAX_SHARPNESS_RATIO, MAX_BLUR_PASSES = 1.1, 8
MAX_MATCH_ERROR = 0.6  # as a fraction of the contrast; an anchor with a larger error is lost
CAUCHY_SCALE, FLOW_NOISE, OUTLIER_RESIDUAL = 0.003, 0.0007, 0.008  # window widths
PROFILE_YAW_SINE = 0.6
PROFILE_GAIN_EXCESS = 0.5  # a turned face shows less shear for each degree of yaw
MIN_TRACKED_FRACTION = 0.3
_STOP_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 0.03)
_LOG_TABLE = np.log(np.arange(256, dtype=np.float32) + 4)
_PATCH_CENTER = (PATCH_PIXELS - 1) / 2 * (1 + 1j)
_RIDGE = np.diag([1e-12] * 4 + [1e-9] * 2)  # a planar model leaves the shear undetermined


def compute_log_intensity(image: np.ndarray) -> np.ndarray:
    """Return the logarithm of a uint8 `image`, in which illumination is additive."""
    return cv2.LUT(image, _LOG_TABLE)


def _extract_texture(luma: np.ndarray, window: Window) -> np.ndarray:
    """Return the high-pass filtered log intensity in `window`.

    Flicker, rolling-shutter bands and exposure changes are smooth gains, so they cancel.
    """
    log_intensity = compute_log_intensity(window.crop(luma, PATCH_PIXELS))
    return log_intensity - cv2.blur(log_intensity, (ILLUMINATION_PIXELS, ILLUMINATION_PIXELS))


def _measure_sharpness(texture: np.ndarray) -> float:
    """Return the standard deviation of the center, which blur lowers and illumination does not."""
    margin = len(texture) // 5
    return max(cv2.meanStdDev(texture[margin:-margin, margin:-margin])[1].item(), 0.005)


def _match_sharpness(texture: np.ndarray, sharpness: float, target: float) -> np.ndarray:
    """Blur `texture` to about the `target` sharpness, and convert it to uint8.

    Blur displaces edges, so matching a sharp face to a blurred one would give a false rotation.
    """
    for _ in range(MAX_BLUR_PASSES):
        if sharpness < MAX_SHARPNESS_RATIO * target:
            break
        texture = cv2.GaussianBlur(texture, (5, 5), 0.9)
        sharpness = _measure_sharpness(texture)
    return cv2.addWeighted(texture, TEXTURE_CONTRAST / sharpness, texture, 0, 128, dtype=cv2.CV_8U)


class FlowResult(NamedTuple):
    """A face after rigid motion since its key frame, and the residual of that motion."""

    points: np.ndarray  # (n, 2)
    depth: np.ndarray  # (n,)
    rotation: np.ndarray  # (3, 3)
    window: Window
    residual: np.ndarray  # (anchors, 2) pixels
    is_tracked: np.ndarray  # (anchors,)
    tracked_fraction: float  # of the anchors, weighted by rigidity
    outlier_fraction: float  # likewise: lost, or beyond OUTLIER_RESIDUAL
    residual_rms: float  # window widths
    out_of_plane_radians: float
    pitch_yaw: tuple[float, float]  # its components about the window's axes
    # In profile a face is nearly fronto-parallel, and yaw may appear only in the horizontal
    # residuals of the rigid anchors. This is their RMS in profile, and 0 for a frontal face.
    parallax: float
    sharpness: float


class KeyFrame:
    """A face at its last fit. Matching against it, not the previous frame, limits drift."""

    def __init__(
        self, luma: np.ndarray, face: Face, window: Window, anchors: Anchors, gains: np.ndarray
    ) -> None:
        """`gains` holds the radians of pitch and of yaw per unit of shear."""
        self._face, self._window, self._gains = face, window, gains.tolist()
        rotation = np.eye(3) if np.isnan(face.rotation[0, 0]) else face.rotation
        # Under weak perspective, a small motion maps a point p at depth z to
        # translation + scale p + shear z, with complex coefficients.
        local = (as_complex(face.points) - window.center) / window.axis
        self._terms = np.array([np.ones(len(local)), local, face.depth / window.width]).T
        inward = 0, complex(*rotation[:2, 2]) * window.width / window.axis, rotation[2, 2]
        anchor_terms = anchors.weights @ self._terms + anchors.depth_offset[:, None] * inward
        self._positions = positions = anchor_terms[:, 1]

        self._profile_weight = min(abs(rotation[2, 0]) / PROFILE_YAW_SINE, 1) ** 2
        self._gains[1] *= 1 + PROFILE_GAIN_EXCESS * self._profile_weight
        # Where the skin faces away from the camera, the matching window is mostly background.
        gradient = anchors.depth_gradient
        view_cosine = (rotation[2, 2] - gradient * rotation[2, 0]) / np.hypot(1, gradient)
        rigidity = anchors.rigidity * (2 * view_cosine - 0.3).clip(0.02, 1)
        margin = window.width * LUCAS_KANADE_PIXELS / 3 / PATCH_PIXELS
        self._is_in_image = is_inside(window.center + window.axis * positions, luma, margin)
        rigidity[~self._is_in_image] = 0
        self._rigidity = rigidity / (rigidity.sum() + 1e-9)

        self._texture = _extract_texture(luma, window)
        self._sharpness = _measure_sharpness(self._texture)
        self._patch_points = as_pairs(positions * PATCH_PIXELS + _PATCH_CENTER).astype(np.float32)
        # The real design matrix has an x row and a y row for each anchor.
        conjugate = anchor_terms.conj()
        self._design = np.hstack([conjugate, 1j * conjugate]).view(float).reshape(-1, 6)
        self._robust_weights = np.ones(len(positions))

    def track_face(
        self, luma: np.ndarray, predicted: Window, is_long_range: bool = False
    ) -> FlowResult | None:
        """Locate the face near the `predicted` window. Return None if most anchors are lost.

        `is_long_range` doubles the search range, and takes 1.5 times as long.
        """
        texture = _extract_texture(luma, predicted)
        sharpness = _measure_sharpness(texture)
        target_sharpness = min(sharpness, self._sharpness)
        patch_points, status, errors = cv2.calcOpticalFlowPyrLK(
            _match_sharpness(self._texture, self._sharpness, target_sharpness),
            _match_sharpness(texture, sharpness, target_sharpness),
            self._patch_points,
            None,
            winSize=(LUCAS_KANADE_PIXELS, LUCAS_KANADE_PIXELS),
            maxLevel=2 if is_long_range else 1,
            criteria=_STOP_CRITERIA,
        )
        match_errors = np.where(status, errors, np.inf).ravel() / TEXTURE_CONTRAST
        is_tracked = (match_errors < MAX_MATCH_ERROR) & self._is_in_image
        prior = self._rigidity * is_tracked
        tracked_fraction = float(prior.sum())
        if tracked_fraction < MIN_TRACKED_FRACTION:
            return None
        positions = (as_complex(patch_points) - _PATCH_CENTER) / PATCH_PIXELS
        displacements = positions * (predicted.axis / self._window.axis) - self._positions
        weights = _compute_equation_weights(as_pairs(displacements), prior)
        motion, residual = self._fit_rigid_motion(positions, weights)
        translation, scale, shear = motion.tolist()
        window = Window(predicted.center + predicted.axis * translation, predicted.axis * scale)
        points = predicted.center + predicted.axis * (self._terms @ motion)

        # The shear, in image axes, is a rotation about its perpendicular in the image plane.
        shear /= scale
        pitch, yaw = -self._gains[0] * shear.imag, self._gains[1] * shear.real
        shear = complex(yaw, -pitch) * window.axis / window.width
        size_ratio, roll = cmath.polar(window.axis / self._window.axis)
        rotation = cv2.Rodrigues(np.array([-shear.imag, shear.real, roll]))[0]
        depth_change = ((points - window.center) * shear.conjugate()).real
        residual[~is_tracked] = 0
        return FlowResult(
            points=as_pairs(points),
            depth=self._face.depth * size_ratio - depth_change,
            rotation=rotation @ self._face.rotation,
            window=window,
            residual=as_pairs(residual * predicted.axis),
            is_tracked=is_tracked,
            tracked_fraction=tracked_fraction,
            outlier_fraction=1 - float(prior @ (np.abs(residual) < OUTLIER_RESIDUAL)),
            residual_rms=(np.vdot(residual, residual).real / len(residual)) ** 0.5,
            out_of_plane_radians=abs(shear),
            pitch_yaw=(pitch, yaw),
            sharpness=sharpness,
            parallax=self._profile_weight * float(prior @ residual.real**2) ** 0.5,
        )

    def _fit_rigid_motion(
        self, positions: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit (translation, scale, shear) by IRLS, which rejects lids, lips and occluders."""
        observed = positions.view(float)
        for _ in range(2):  # warm-started from the previous frame's robust weights
            weighted = self._design.T * (weights * self._robust_weights[:, None]).ravel()
            # On so small a system, the overhead of `np.linalg.solve` is most of the time.
            hessian, gradient = weighted @ self._design + _RIDGE, weighted @ observed[:, None]
            motion = cv2.solve(hessian, gradient)[1].ravel()
            residual = (observed - self._design @ motion).view(complex)
            self._robust_weights = 1 / (1 + np.abs(residual / CAUCHY_SCALE) ** 2)
        return motion.view(complex), residual


def _compute_equation_weights(displacements: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return the (anchors, 2) weights of the x and y equations.

    An error in an anchor's depth appears only along the direction of the shear, so the axis on
    which `displacements` have less variance gets more weight.
    """
    fractions = prior / prior.sum()
    variances = fractions @ (displacements - fractions @ displacements) ** 2 + FLOW_NOISE**2
    return prior[:, None] * (variances.min() / variances)
