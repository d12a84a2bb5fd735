"""Track the faces in a recording. Unlike a live source, it can also be tracked backwards."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mien.core.face import Face
from mien.core.tracks import MIN_CONFIDENCE, NO_FACE, Tracks, compute_positions
from mien.face.backend import LandmarkBackend, get_stateless_fitter
from mien.face.detection import MAX_FACES, is_same_face, limit_opencv_threads
from mien.geometry.transforms import Window
from mien.identity.clustering import IdentityResolver, Tracklet
from mien.media.frame import Frame
from mien.tracking.change_detection import BIDIRECTIONAL_SCHEDULE, FORWARD_SCHEDULE
from mien.tracking.face_tracker import FaceTracker, PartialObservation
from mien.tracking.online import FaceObservation, MultiFaceTracker
from mien.tracking.rows import TracksBuilder, assign_face_ids

MIN_TRACKLET_SECONDS = 0.15  # a face that is lost sooner is a false positive
LAG_FRAMES = 256  # enough for a batch of eyes or mouths to fill and run, even on a static face
# A new face is tracked backwards through the frames of the current shot, within these limits.
MAX_BACKWARD_SECONDS, MAX_BACKWARD_PIXELS = 3.0, 24_000_000


class Segment(NamedTuple):
    """Consecutive tracked frames, whose tracklets have not been clustered into people."""

    tracks: Tracks  # `stretch` is an index into `tracklets`, or `NO_FACE`
    tracklets: list[Tracklet]
    warnings: list[str]

    def identify_people(self, person_count: int | None = None) -> Tracks:
        """Return the tracks with their face ids. `person_count` is the number of people."""
        tracks = self.tracks
        open_ids = tracks.stretch[tracks.frame == tracks.frame[-1]].tolist()
        resolver = IdentityResolver(self.tracklets)
        tracklet_ids = [
            tracklet_id
            for tracklet_id in range(len(self.tracklets))
            if tracklet_id in open_ids or resolver.get_duration(tracklet_id) >= MIN_TRACKLET_SECONDS
        ]
        face_ids = resolver.cluster_tracklets(tracklet_ids, person_count)
        tracks = assign_face_ids(tracks, lambda tracklet_id: face_ids.get(tracklet_id, NO_FACE))
        return tracks.with_own_openness()


@dataclass
class _PendingFrame:
    """A frame whose eyes and mouths are being measured, in batches on another thread."""

    index: int
    time: float
    camera_roll: float
    windows: dict[int, Window]  # by tracklet id, like the next two
    observations: dict[int, PartialObservation]
    backward_faces: dict[int, Face] = field(default_factory=dict)

    def build_observations(self) -> list[FaceObservation]:
        faces = {key: item.build_face(self.camera_roll) for key, item in self.observations.items()}
        return [FaceObservation(*item) for item in (faces | self.backward_faces).items()]


class OfflineTracker:
    """Adds batched inference and backward tracking to `MultiFaceTracker`."""

    def __init__(self, backend: LandmarkBackend) -> None:
        self._backend, self._fitter = backend, get_stateless_fitter(backend)
        schedule = BIDIRECTIONAL_SCHEDULE if self._fitter else FORWARD_SCHEDULE
        self._tracker = MultiFaceTracker(backend, schedule)
        point_count = backend.anchors.weights.shape[1]
        self._builder = TracksBuilder(point_count, backend.parts, backend.has_views)
        self._pending: deque[_PendingFrame] = deque()
        self._recent: deque[tuple[_PendingFrame, np.ndarray]] = deque()  # with each one's luma

    @property
    def positions(self) -> list[np.ndarray]:
        """The center x and y and the size of each face in the last frame, as in `Tracks.place`."""
        heads = (tracker.observation.head for tracker in self._tracker.trackers.values())
        return [compute_positions(head.points[None])[0] for head in heads]

    def add_frame(self, frame: Frame, known_points: Sequence[np.ndarray] = ()) -> None:
        """Track the next `frame`. `known_points` are the landmarks of faces known to be in it."""
        tracker, luma, known_faces = self._tracker, frame.luma, []
        if fitter := self._fitter:
            faces = (fitter.fit_landmarks(luma, points) for points in known_points)
            known_faces = [(fitter, face) for face in faces if face.confidence >= MIN_CONFIDENCE]
        first_new_id = len(tracker.identities.tracklets)
        tracker.update_trackers(luma, frame.time, frame.to_rgb, known_faces)
        windows = {key: item.window for key, item in tracker.trackers.items()}
        observations = {key: item.observation for key, item in tracker.trackers.items()}
        pending = _PendingFrame(frame.index, frame.time, tracker.camera_roll, windows, observations)

        if tracker.is_shot_boundary:
            self._recent.clear()
        for tracklet_id in range(first_new_id, len(tracker.identities.tracklets)):
            self._track_backward(tracklet_id, luma, frame.time)
        self._pending.append(pending)
        self._recent.append((pending, luma))
        max_count = min(MAX_BACKWARD_PIXELS // luma.size, LAG_FRAMES)
        while self._recent and (
            len(self._recent) > max_count
            or frame.time - self._recent[0][0].time > MAX_BACKWARD_SECONDS
        ):
            self._recent.popleft()
        self._flush_frames(LAG_FRAMES)

    def build_segment(self) -> Segment:
        """Return the result for all frames. There must be at least one."""
        self._flush_frames(0)
        tracker = self._tracker
        return Segment(self._builder.build_tracks(), tracker.identities.tracklets, tracker.warnings)

    def _flush_frames(self, remaining_count: int) -> None:
        while len(self._pending) > remaining_count:
            frame = self._pending.popleft()
            self._builder.add_frame(frame.index, frame.time, frame.build_observations())

    def _track_backward(self, tracklet_id: int, luma: np.ndarray, time: float) -> None:
        """Track a new face back until it is lost, or until it reaches another tracklet's face."""
        if not self._fitter or not self._recent:
            return
        face = self._tracker.trackers[tracklet_id].observation.head
        tracker = FaceTracker(self._backend, self._fitter, luma, -time, face)
        first_observation, steps, confident_count = tracker.observation, [], 0
        for frame, earlier_luma in reversed(self._recent):
            if not self._tracker.track_face(tracklet_id, tracker, luma, earlier_luma, -frame.time):
                break
            if self._is_occupied(frame, tracker.window):
                break
            steps.append((frame, tracker.window, tracker.observation))
            luma = earlier_luma
            if tracker.is_confident:
                confident_count = len(steps)
        if not confident_count:
            return
        first_observation.build_face(0)  # initializes the landmark smoother
        for frame, window, observation in steps[:confident_count]:
            frame.windows[tracklet_id] = window
            frame.backward_faces[tracklet_id] = observation.build_face(frame.camera_roll)
        self._tracker.identities.extend_backward(tracklet_id, frame.time)

    def _is_occupied(self, frame: _PendingFrame, window: Window) -> bool:
        """Return whether `frame` is full, or has a tracklet at `window` that will be kept."""
        tracker = self._tracker
        return len(frame.windows) >= MAX_FACES or any(
            key in tracker.trackers or tracker.identities.get_duration(key) >= MIN_TRACKLET_SECONDS
            for key, face_window in frame.windows.items()
            if is_same_face(window, face_window)
        )


def track_segment(frames: Iterable[Frame], backend: LandmarkBackend) -> Segment:
    """Track every face in `frames`."""
    tracker = OfflineTracker(backend)
    with limit_opencv_threads():
        for frame in frames:
            tracker.add_frame(frame)
    return tracker.build_segment()


def track_faces(
    frames: Iterable[Frame],
    backend: LandmarkBackend,
    person_count: int | None = None,
    warnings: list[str] | None = None,
) -> Tracks:
    """Track every face in `frames`, and cluster the tracklets into people.

    `person_count` is the number of people, if known. Warnings are appended to `warnings`.
    """
    segment = track_segment(frames, backend)
    if warnings is not None:
        warnings += segment.warnings
    return segment.identify_people(person_count)
