"""Track one face: apply optical flow, constrain the shape, and refit the landmarks when due."""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from mien.core.face import Face
from mien.core.tracks import MIN_CONFIDENCE, MIN_POSE_CONFIDENCE
from mien.face.backend import DeferredFace, LandmarkBackend, LandmarkFitter
from mien.geometry.transforms import Window, as_complex, as_pairs
from mien.tracking.change_detection import FaceSnapshot
from mien.tracking.filters import LandmarkSmoother, PoseFilter, SharpnessMonitor, attenuate_noise
from mien.tracking.optical_flow import FlowResult, KeyFrame

# The refit intervals for a moving and a static face. Flow beyond a limit below refits at once.
REFIT_SECONDS, STATIC_REFIT_SECONDS = 0.29, 1.0
MAX_RESIDUAL_RMS, MAX_PARALLAX, MAX_ROTATION_RADIANS = 0.012, 0.002, 0.05
MIN_CONTINUOUS_FRACTION = 0.7  # tracking fewer of the rigid anchors is a discontinuity
MAX_CONTINUOUS_OUTLIER_FRACTION = 0.6  # the flow can lock onto another face at the same position
FIT_NOISE, FLOW_NOISE = 0.02, 0.0008  # window widths; smaller differences are attenuated
# A face with low confidence, as behind a book, is kept while the flow tracks it: for at most this
# long, and for no longer than it had been confident.
OCCLUSION_TIMEOUT_SECONDS = 1.0
# An occluder that appears, leaves or moves makes the pose unreliable. The reported confidence is
# then capped at UNRELIABLE_CONFIDENCE for UNRELIABLE_SECONDS.
MIN_UNOCCLUDED_CONFIDENCE, MAX_CONFIDENCE_CHANGE, MAX_OUTLIER_FRACTION = 0.72, 0.15, 0.3
UNRELIABLE_SECONDS, UNRELIABLE_CONFIDENCE = 0.4, (MIN_CONFIDENCE + MIN_POSE_CONFIDENCE) / 2
# The test for a static face is skipped above this speed, in window widths per frame, and is run
# only rarely on a face that has not been static for MOVING_SECONDS.
MAX_STATIC_SPEED, MOVING_SECONDS = 0.004, 1.0
CLOSED_OPENNESS = 0.3  # blur lowers the openness of open eyes, but not below this


class PartialObservation(NamedTuple):
    """A face in one frame, before its eyes and mouth have been measured."""

    head: Face  # unsmoothed points, and no measures
    get_features: DeferredFace
    rigid_motion: np.ndarray | float | None  # see `LandmarkSmoother.smooth_points`
    window_width: float
    smoother: LandmarkSmoother

    def build_face(self, camera_roll: float) -> Face:
        """Return the complete face. Call once for each observation of a tracklet, in order."""
        face = self.get_features()
        return replace(
            face,
            points=self.smoother.smooth_points(face.points, self.rigid_motion, self.window_width),
            view=self.head.view,
            confidence=self.head.confidence,
            camera_roll=camera_roll,
        )


class FaceTracker:
    """Tracks one face for the length of one tracklet."""

    observation: PartialObservation
    window: Window
    _key_frame: KeyFrame
    _get_features: DeferredFace
    _snapshot: FaceSnapshot | None

    def __init__(
        self,
        backend: LandmarkBackend,
        fitter: LandmarkFitter,
        luma: np.ndarray,
        time: float,
        face: Face,
    ) -> None:
        self._backend, self._fitter = backend, fitter
        self._pose_filter, self._smoother = PoseFilter(), LandmarkSmoother()
        self._sharpness = SharpnessMonitor()
        self._time = self._start_time = self._confident_time = self._static_time = time
        self._static_frame_count, self._velocity, self._occlusion_time = 0, 0j, -math.inf
        self.is_discontinuous = False  # the flow failed here: a shot boundary or abrupt motion
        self._head = face  # the last measurement, without features or smoothing
        self._set_key_frame(luma, face)
        self._record_measurement(luma, face, None)

    @property
    def is_confident(self) -> bool:
        """Whether the last fit reached `MIN_CONFIDENCE`."""
        return self._head.confidence >= MIN_CONFIDENCE

    @property
    def was_recently_occluded(self) -> bool:
        """Whether an occluder appeared or moved within `OCCLUSION_TIMEOUT_SECONDS`."""
        return self._time - self._occlusion_time < OCCLUSION_TIMEOUT_SECONDS

    @property
    def head_window(self) -> Window:
        """The face window, moved up and back to the center of the whole head."""
        window, rotation = self.window, self._head.rotation
        backward = 0 if np.isnan(rotation[0, 0]) else complex(rotation[0, 2], rotation[1, 2])
        center = window.center - 0.12j * window.axis + 0.3 * window.width * backward
        return Window(center, window.axis)

    def process_frame(self, luma: np.ndarray, time: float) -> bool:
        """Update `observation` from the next frame. Return False if the face is lost."""
        self._time, fitter = time, self._fitter
        can_hold = not self._is_fit_stale(STATIC_REFIT_SECONDS)
        if can_hold and self._snapshot and self._snapshot.is_unchanged(luma):
            self._static_frame_count += 1
            self._static_time = time
            self._update_observation(luma, 0)
            return True
        flow = self._compute_flow(luma)
        if flow is None:
            face = fitter.fit_landmarks(luma, fitter.fit_landmarks(luma, self._head.points).points)
        else:
            points = fitter.constrain_shape(luma, flow.points, flow.residual, flow.is_tracked)
            face = Face(points, flow.depth, flow.rotation, self._head.confidence)
            if not self._is_refit_due(flow):
                self._record_measurement(luma, face, flow)
                return True
            face = self._fuse_estimates(face, fitter.fit_landmarks(luma, points), flow)
        timeout = min(OCCLUSION_TIMEOUT_SECONDS, self._confident_time - self._start_time)
        if face.confidence >= MIN_CONFIDENCE:
            self._confident_time = time
        elif self.is_discontinuous or time - self._confident_time > timeout:
            return False
        is_clear = min(face.confidence, self._head.confidence) >= MIN_UNOCCLUDED_CONFIDENCE
        if flow and is_clear and flow.outlier_fraction > MAX_CONTINUOUS_OUTLIER_FRACTION:
            self.is_discontinuous = True
        self._record_measurement(luma, face, flow)
        self._set_key_frame(luma, face)
        return True

    def _compute_flow(self, luma: np.ndarray) -> FlowResult | None:
        """Track from a constant-velocity prediction or, if that fails, from the last window."""
        previous = self.window
        predicted = Window(previous.center + self._velocity, previous.axis)
        flow = self._key_frame.track_face(luma, predicted)
        if _is_discontinuity(flow):
            flow = self._key_frame.track_face(luma, previous, is_long_range=True)
        self.is_discontinuous = _is_discontinuity(flow)
        self.window = previous if flow is None else flow.window
        self._velocity = self.window.center - previous.center
        if flow:
            self._sharpness.add_sample(flow.sharpness, self._time)
        return flow

    def _is_fit_stale(self, max_seconds: float) -> bool:
        age = self._time - self._start_time  # a new face may be a false positive
        return self._time - self._fit_time >= min(max_seconds, age / 3)

    def _is_refit_due(self, flow: FlowResult) -> bool:
        return (
            flow.residual_rms > MAX_RESIDUAL_RMS
            or flow.out_of_plane_radians > MAX_ROTATION_RADIANS
            or flow.parallax > MAX_PARALLAX
            or self.is_discontinuous
            or self._is_fit_stale(REFIT_SECONDS)
        )

    def _fuse_estimates(self, predicted: Face, fit: Face, flow: FlowResult) -> Face:
        """Correct the face that `flow` has `predicted` towards `fit`."""
        if fit.confidence < MIN_CONFIDENCE:
            return replace(predicted, confidence=fit.confidence)
        offsets = as_complex(fit.points - predicted.points)
        offsets = attenuate_noise(offsets, FIT_NOISE * self.window.width, min_gain=0.4)
        elapsed, sharpness = self._time - self._fit_time, self._sharpness.relative_sharpness
        rotation = self._pose_filter.fuse_rotation(flow, fit, elapsed, sharpness)
        return Face(predicted.points + as_pairs(offsets), fit.depth, rotation, fit.confidence)

    def _set_key_frame(self, luma: np.ndarray, face: Face) -> None:
        self._fit_time, self.window = self._time, self._backend.compute_window(face.points)
        gains = self._pose_filter.gains
        self._key_frame = KeyFrame(luma, face, self.window, self._backend.anchors, gains)
        self._rigid_points = as_complex(face.points)

    def _record_measurement(self, luma: np.ndarray, head: Face, flow: FlowResult | None) -> None:
        """Store `head`, which is held until the pixels of the face change."""
        low, high = sorted((head.confidence, self._head.confidence))
        has_outliers = flow is None or flow.outlier_fraction > MAX_OUTLIER_FRACTION
        if low < MIN_UNOCCLUDED_CONFIDENCE and (has_outliers or high - low > MAX_CONFIDENCE_CHANGE):
            self._occlusion_time = self._time
        # Cached, because every held frame requests the same features.
        get_features = cache(self._fitter.measure_features(luma, head, self.window))
        self._head, self._get_features = head, get_features
        if self._sharpness.is_blurred:
            self._get_features = lambda: _mask_open_eyes(get_features())
        self._snapshot = FaceSnapshot(luma, self.window) if self._is_possibly_static() else None
        self._update_observation(luma, None if flow is None else self._update_rigid_motion(flow))
        self._static_frame_count = 0

    def _is_possibly_static(self) -> bool:
        if self.is_discontinuous or abs(self._velocity) > MAX_STATIC_SPEED * self.window.width:
            return False
        is_moving = self._time - self._static_time > MOVING_SECONDS
        return not is_moving or self._is_fit_stale(REFIT_SECONDS)

    def _update_rigid_motion(self, flow: FlowResult) -> np.ndarray:
        """Return each point's displacement in this frame by head motion alone."""
        previous, self._rigid_points = self._rigid_points, as_complex(flow.points)
        # After held frames, the smoother makes up the remaining displacement gradually.
        motion = (self._rigid_points - previous) / (1 + self._static_frame_count)
        return attenuate_noise(motion, FLOW_NOISE * self.window.width, min_gain=0.6)

    def _update_observation(self, luma: np.ndarray, motion: np.ndarray | float | None) -> None:
        head, confidence = self._head, self._head.confidence
        view = self._fitter.update_view(luma, head.points)
        if self._time - self._occlusion_time < UNRELIABLE_SECONDS:
            confidence = min(confidence, UNRELIABLE_CONFIDENCE)
        head = Face(head.points, head.depth, head.rotation, confidence, view=view)
        self.observation = PartialObservation(
            head, self._get_features, motion, self.window.width, self._smoother
        )


def _is_discontinuity(flow: FlowResult | None) -> bool:
    return flow is None or flow.tracked_fraction < MIN_CONTINUOUS_FRACTION


def _mask_open_eyes(face: Face) -> Face:
    """Set the eye measures of a blurred `face` to NaN, unless both eyes are clearly closed."""
    if all(openness < CLOSED_OPENNESS for openness in face.openness):
        return face
    return replace(face, openness=(math.nan, math.nan), aperture=(math.nan, math.nan))
