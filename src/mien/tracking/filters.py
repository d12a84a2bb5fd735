"""Temporal filters for one tracklet: pose, landmarks and sharpness."""

import math

import cv2
import numpy as np

from mien.core.face import Face
from mien.geometry.transforms import as_complex, as_pairs
from mien.tracking.optical_flow import FlowResult

# Arrays refer to the window's three axes: pitch, yaw and roll, for a frontal face. The flow's
# estimate decays towards a reliable fit with these constants of time, rotation and residual.
DRIFT_SECONDS = np.array([1.6, 0.5, 0.4])
DRIFT_RADIANS = np.array([0.12, 0.08, 0.08])
DRIFT_RESIDUAL, DRIFT_PARALLAX = 0.032, 0.004
# A fit with this much noise gets half the weight. The noise is an exponential moving average.
REFERENCE_NOISE_RADIANS, NOISE_UPDATE_RATE = np.radians(0.5), 0.15
STATIC_RADIANS = 0.02  # below this rotation the flow is exact, and the innovation is fit noise
# Interpolation tables that down-weight a fit that is defocused, in profile or occluded.
WEIGHT_BY_SHARPNESS = (0.75, 0.9), (0.1, 1)
WEIGHT_BY_FRONTALITY = (0.6, 0.9), (0.2, 1)
WEIGHT_BY_CONFIDENCE = (0.65, 0.95), (0.2, 1)
# The gains from the flow's shear to pitch and yaw depend on the depth of the face. They are
# regressed on the fits, with a prior that has the weight of one rotation of PRIOR_RADIANS.
PRIOR_GAINS, PRIOR_RADIANS = np.array([1.0, 0.8]), np.radians(4)
GAIN_LIMITS = 0.7, 1.4  # relative to the prior
GROSS_ERROR_RADIANS = np.radians(12)  # an error this large is not noise, and is corrected quickly

POINT_NOISE = 0.006  # window widths

RISE_SECONDS, FALL_SECONDS = 0.3, 2.0  # the time constants of the sharpness baseline
MAX_STEP_SECONDS = 0.15  # held frames do not count as elapsed time
BLURRED_SHARPNESS = 0.78  # relative to the baseline


class PoseFilter:
    """A complementary filter: optical flow is precise but drifts, and the fit is only noisy."""

    def __init__(self) -> None:
        self.gains = PRIOR_GAINS
        self._shear_squares = np.full(2, PRIOR_RADIANS**2)  # the sums of a least-squares slope
        self._shear_products = self._shear_squares * PRIOR_GAINS
        self._fit_variance = np.zeros(3)
        self._uncorrected_error = np.zeros(3)

    def fuse_rotation(
        self, flow: FlowResult, fit: Face, elapsed_seconds: float, relative_sharpness: float
    ) -> np.ndarray:
        """Return the (3, 3) rotation, given a `fit` made `elapsed_seconds` after the last."""
        if np.isnan(fit.rotation[0, 0]):
            return fit.rotation
        window_rotation = cv2.Rodrigues(np.array([0, 0, flow.window.radians]))[0]
        error = cv2.Rodrigues(fit.rotation @ flow.rotation.T)[0].ravel() @ window_rotation
        innovation = error - self._uncorrected_error
        weight = np.interp(relative_sharpness, *WEIGHT_BY_SHARPNESS)
        is_static = flow.out_of_plane_radians < STATIC_RADIANS and flow.parallax < DRIFT_PARALLAX
        if is_static and weight == 1:
            self._fit_variance += NOISE_UPDATE_RATE * (innovation**2 / 2 - self._fit_variance)

        drift = elapsed_seconds / DRIFT_SECONDS + flow.out_of_plane_radians / DRIFT_RADIANS
        drift += (flow.residual_rms / DRIFT_RESIDUAL) ** 2
        weight *= np.interp(fit.rotation[2, 2], *WEIGHT_BY_FRONTALITY)
        weight *= np.interp(fit.confidence, *WEIGHT_BY_CONFIDENCE)
        self._update_gains(np.array(flow.pitch_yaw), innovation[:2], weight**2)
        decay = drift * weight / (1 + self._fit_variance / REFERENCE_NOISE_RADIANS**2)
        decay[1] += (flow.parallax / DRIFT_PARALLAX) ** 2 * weight**0.5
        decay += 4 * (1 - flow.tracked_fraction) ** 3 + (error / GROSS_ERROR_RADIANS) ** 4
        self._uncorrected_error = error * np.exp(-decay)
        return cv2.Rodrigues(window_rotation @ (error - self._uncorrected_error))[0] @ flow.rotation

    def _update_gains(self, pitch_yaw: np.ndarray, innovation: np.ndarray, weight: float) -> None:
        shear = pitch_yaw / self.gains
        self._shear_squares += weight * shear * shear
        self._shear_products += weight * shear * (pitch_yaw + innovation)
        relative_gains = self._shear_products / self._shear_squares / PRIOR_GAINS
        self.gains = PRIOR_GAINS * relative_gains.clip(*GAIN_LIMITS)


class LandmarkSmoother:
    """A causal, motion-compensated filter for landmarks."""

    _previous: np.ndarray

    def smooth_points(
        self, points: np.ndarray, rigid_motion: np.ndarray | float | None, window_width: float
    ) -> np.ndarray:
        """Return the next frame's (n, 2) `points`, smoothed.

        `rigid_motion` is each point's displacement by head motion since the previous frame, as
        x + iy. It is None if there is no flow, as in the first frame.
        """
        positions = as_complex(points)
        if rigid_motion is not None:
            predicted, noise = self._previous + rigid_motion, POINT_NOISE * window_width
            positions = predicted + attenuate_noise(positions - predicted, noise, min_gain=0.065)
        self._previous = positions
        return as_pairs(positions)


def attenuate_noise(offsets: np.ndarray, noise: float, min_gain: float) -> np.ndarray:
    """Scale the `offsets` below `noise` by about `min_gain`, and pass larger ones unchanged."""
    return offsets * (1 - (1 - min_gain) / (1 + np.abs(offsets / noise) ** 4))


class SharpnessMonitor:
    """Tracks `relative_sharpness`: the latest sharpness over its running baseline."""

    def __init__(self) -> None:
        self.relative_sharpness, self._baseline, self._time = 1.0, 0.0, -math.inf

    def add_sample(self, sharpness: float, time: float) -> None:
        """Update the baseline and `relative_sharpness`."""
        time_constant = RISE_SECONDS if sharpness > self._baseline else FALL_SECONDS
        rate = min(time - self._time, MAX_STEP_SECONDS) / time_constant if self._baseline else 1
        self._baseline += rate * (sharpness - self._baseline)
        self.relative_sharpness, self._time = sharpness / self._baseline, time

    @property
    def is_blurred(self) -> bool:
        """Whether the face is too blurred to measure its eyes."""
        return self.relative_sharpness <= BLURRED_SHARPNESS
