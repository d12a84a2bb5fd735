"""Track all faces frame by frame: detect them, track each, and recover from losses."""

import math
from collections.abc import Callable, Container, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mien.core.face import Face
from mien.core.tracks import MAX_GAP_SECONDS, compute_positions
from mien.face.backend import LandmarkBackend
from mien.face.detection import MAX_FACES, Detection, is_duplicate, is_in_image, is_same_face
from mien.identity.clustering import IdentityFeatures, IdentityResolver
from mien.identity.features import COLOR_BINS, compute_color_histograms, compute_face_descriptor
from mien.identity.people import Choice
from mien.tracking.camera_motion import CameraRollEstimator
from mien.tracking.change_detection import (
    FORWARD_SCHEDULE,
    DetectionScheduler,
    SearchSchedule,
    is_shot_boundary,
)
from mien.tracking.face_tracker import FaceTracker

# After a discontinuity, a face must be this similar to the previous frame's, or to its tracklet.
MIN_FRAME_SIMILARITY, MIN_TRACKLET_SIMILARITY = 0.52, 0.62
FULL_QUALITY_PIXELS = 90  # a narrower window gives a less reliable descriptor
VERIFIED_CONFIDENCE = 0.97

type RgbGetter = Callable[[], np.ndarray]


class FaceObservation(NamedTuple):
    """A face in one frame. `MultiFaceTracker.identities` maps `tracklet_id` to a person."""

    tracklet_id: int
    face: Face


def select_observations(
    observations: list[FaceObservation], choice: Choice, selected_ids: Container[int]
) -> list[FaceObservation]:
    """Apply `choice` to one frame. `selected_ids` holds the previous frame's selected tracklets."""
    if not choice or not observations:
        return observations
    positions = compute_positions(np.array([face.points for _, face in observations]))
    was_selected = np.array([tracklet_id in selected_ids for tracklet_id, _ in observations])
    return [observations[index] for index in choice.of_frame(positions, was_selected)]


class MultiFaceTracker:
    """Tracks every face in a stream of frames. `warnings` reports faces beyond `MAX_FACES`."""

    def __init__(
        self, backend: LandmarkBackend, schedule: SearchSchedule = FORWARD_SCHEDULE
    ) -> None:
        self.identities = IdentityResolver()
        self.warnings: list[str] = []
        self._backend, self._scheduler = backend, DetectionScheduler(backend, schedule)
        self._camera = CameraRollEstimator()
        self.trackers: dict[int, FaceTracker] = {}  # by tracklet id
        self.is_shot_boundary = False  # whether the last frame started a shot, or followed a gap
        self._time = -math.inf
        self._luma = np.empty((0, 0), np.uint8)

    def process_frame(
        self, luma: np.ndarray, time: float, get_rgb: RgbGetter | None = None
    ) -> list[FaceObservation]:
        """Return the faces in the next (height, width) uint8 frame.

        `get_rgb` returns the frame in color. It is called only to sample identity features.
        """
        self.update_trackers(luma, time, get_rgb)
        return [
            FaceObservation(tracklet_id, tracker.observation.build_face(self.camera_roll))
            for tracklet_id, tracker in self.trackers.items()
        ]

    @property
    def camera_roll(self) -> float:
        """The camera's roll since the first frame, in degrees."""
        return self._camera.roll

    def update_trackers(
        self,
        luma: np.ndarray,
        time: float,
        get_rgb: RgbGetter | None = None,
        known_faces: Sequence[Detection] = (),
    ) -> None:
        """Advance `trackers` to the next frame, without waiting for the eye and mouth measures.

        `known_faces` are faces in this frame that need no confirmation.
        """
        previous_luma, is_gap = self._luma, time - self._time > MAX_GAP_SECONDS
        self._luma, self._time = luma, time
        for tracklet_id, tracker in list(self.trackers.items()):
            if is_gap or not self.track_face(tracklet_id, tracker, previous_luma, luma, time):
                self._close_tracklet(tracklet_id)
            else:
                self.identities.extend_tracklet(
                    tracklet_id, time, tracker.window, tracker.is_confident
                )
        self._close_duplicates()
        # Continuous flow on any face rules out a shot boundary, at no cost.
        has_flow = any(not tracker.is_discontinuous for tracker in self.trackers.values())
        self.is_shot_boundary = is_gap or (not has_flow and is_shot_boundary(previous_luma, luma))
        if self.is_shot_boundary:
            self._scheduler.record_shot_boundary(time)
        self._sample_identities(self._detect_new_faces(known_faces), get_rgb)
        heads = {tracklet_id: tracker.head_window for tracklet_id, tracker in self.trackers.items()}
        self._camera.process_frame(luma, time, heads)

    def track_face(
        self,
        tracklet_id: int,
        tracker: FaceTracker,
        previous_luma: np.ndarray,
        luma: np.ndarray,
        time: float,
    ) -> bool:
        """Advance `tracker` to `luma`. Return False if the face is lost or is another person's."""
        previous_window = tracker.window
        if not tracker.process_frame(luma, time) or not is_in_image(tracker.window, luma):
            return False
        if not tracker.is_discontinuous:
            return True
        descriptor = compute_face_descriptor(luma, tracker.window)
        frame_similarity = descriptor @ compute_face_descriptor(previous_luma, previous_window)
        similarity = self.identities.compute_similarity(tracklet_id, descriptor)
        return frame_similarity >= MIN_FRAME_SIMILARITY or similarity >= MIN_TRACKLET_SIMILARITY

    def _close_tracklet(self, tracklet_id: int) -> None:
        self.identities.close_tracklet(tracklet_id)
        self._scheduler.record_loss(self._time, self.trackers.pop(tracklet_id).window)

    def _close_duplicates(self) -> None:
        """Close one of two tracklets that are on the same face, as after two heads cross.

        The one that was not occluded is kept or, in a tie, the one with the more similar face.
        """
        for pair in combinations(list(self.trackers), 2):
            first, second = map(self.trackers.get, pair)
            if first and second and is_same_face(first.window, second.window):
                descriptor = compute_face_descriptor(self._luma, second.window)
                priorities = {
                    tracklet_id: (
                        not self.trackers[tracklet_id].was_recently_occluded,
                        self.identities.compute_similarity(tracklet_id, descriptor),
                    )
                    for tracklet_id in pair
                }
                self._close_tracklet(min(pair, key=priorities.__getitem__))

    def _detect_new_faces(self, known_faces: Sequence[Detection]) -> list[FaceTracker]:
        luma, time = self._luma, self._time
        windows = [tracker.window for tracker in self.trackers.values()]
        capacity = MAX_FACES - len(windows)
        detections = []
        for fitter, face in known_faces:
            if not is_duplicate(window := self._backend.compute_window(face.points), windows):
                windows.append(window)
                detections.append((fitter, face))
        detections += self._scheduler.detect_faces(luma, time, windows)
        if len(detections) > capacity and not self.warnings:
            self.warnings.append(
                f"more than {MAX_FACES} faces were in view at {time:.1f} s, and only "
                f"{MAX_FACES} at a time are tracked; crop the video to track the others"
            )
        return [
            FaceTracker(self._backend, fitter, luma, time, face)
            for fitter, face in detections[:capacity]
        ]

    def _sample_identities(
        self, new_trackers: list[FaceTracker], get_rgb: RgbGetter | None
    ) -> None:
        """Add a sample to each tracklet that is due, and open one for each of `new_trackers`."""
        identities, time = self.identities, self._time
        due_trackers = {
            tracklet_id: tracker
            for tracklet_id, tracker in self.trackers.items()
            if tracker.is_confident and identities.is_sample_due(tracklet_id, time)
        }
        if not due_trackers and not new_trackers:
            return
        rgb = get_rgb() if get_rgb else None
        all_trackers = [*self.trackers.values(), *new_trackers]
        for tracklet_id, tracker in due_trackers.items():
            features = _extract_identity_features(self._luma, rgb, tracker, all_trackers)
            identities.add_sample(tracklet_id, time, features)
        for tracker in new_trackers:
            features = _extract_identity_features(self._luma, rgb, tracker, all_trackers)
            self.trackers[identities.open_tracklet(time, tracker.window, features)] = tracker


def _extract_identity_features(
    luma: np.ndarray, rgb: np.ndarray | None, tracker: FaceTracker, all_trackers: list[FaceTracker]
) -> IdentityFeatures:
    head, window = tracker.observation.head, tracker.window
    occluders = [neighbor.window for neighbor in all_trackers if neighbor is not tracker]
    frontality = 1.0 if np.isnan(head.rotation[2, 2]) else max(head.rotation[2, 2], 0.3)
    quality = frontality**3 * min(window.width / FULL_QUALITY_PIXELS, 1) * head.confidence**4
    if any(window.is_near(occluder, 0.8) for occluder in occluders):
        quality /= 4
    histograms = np.zeros((2, COLOR_BINS), np.float32)
    if rgb is not None:
        histograms = compute_color_histograms(rgb, window, occluders)
    face_score = 1.0
    if head.confidence < VERIFIED_CONFIDENCE:  # a false positive rarely has eyes or a mouth
        face = tracker.observation.get_features()
        face_score = float(np.isfinite([*face.openness, face.mouth_open]).mean())
    position = np.array([window.center.real, window.center.imag, window.width])
    descriptor = compute_face_descriptor(luma, window)
    return IdentityFeatures(descriptor * quality, histograms, position, quality, face_score)
