"""Eigentracking: fit a model to each frame of a video, and write the parameters as a table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from mien.appearance.model import Model
from mien.core.errors import MienError, warn
from mien.core.face import Face
from mien.core.settings import PathLike, Progress, Settings, ignore_progress
from mien.core.tracks import Tracks
from mien.face.detection import create_backend
from mien.geometry.transforms import compute_bounding_box, compute_fill_transform
from mien.identity.people import Choice
from mien.io.files import write_file_atomically
from mien.io.track_files import format_csv_rows
from mien.media.frame import Frame
from mien.media.video import Video
from mien.subspace.color_fitting import AFFINE_DOF, GAIN_COUNT, Fit, fit_image
from mien.subspace.eigentracking import ObjectFinder
from mien.subspace.solver import Parameters
from mien.subspace.warps import compute_scale, warp_points
from mien.tracking.online import FaceObservation, MultiFaceTracker, select_observations
from mien.tracking.tracker import track_faces

# Multipliers of the robust scale, one per iteration of a fit.
WARM_SCHEDULE, COLD_SCHEDULE, COARSE_SCHEDULE = [1.0] * 2, [1.0] * 9, [4.0] * 9
MOMENTUM = 0.9  # fraction of the last frame's landmark correction or velocity that is reused
MIN_AGREEMENT = 0.5  # to acquire a face or an object
# A fit is reused while the face's thumbnail changes by no more than these gray levels.
THUMBNAIL_SIZE = 24, 24
MAX_RMS_CHANGE, MAX_PEAK_CHANGE = 1.0, 5
MAX_REUSE_SECONDS, MAX_EXTRAPOLATION_SECONDS = 0.27, 0.21
# Limits for fitting without the landmark tracker. Speed is in grid steps per frame.
MAX_SPEED, MAX_LAST_STEP, MAX_RESIDUAL_RATIO, MAX_GAIN_CHANGE = 1.5, 0.7, 3.0, 0.1
SEARCH_AGREEMENT_DROP, SEARCH_OCCLUSION, MAX_OCCLUSION = 0.08, 0.15, 0.7
OBJECT_STEP_TOLERANCE = 0.03  # in grid steps; with no landmarks, a fit converges slowly
MIN_BASELINE_FRACTION = 0.65  # of an object's baseline agreement
BASELINE_DECAY = 0.002  # per frame

MIN_PRESENCE_FRACTION = 0.2  # a face present for less of the main face's time is ignored
SAME_PERSON_AGREEMENT = 0.65  # other people rarely reach this, the model's person nearly always
IDENTITY_CHECK_STRIDE = 10
EARLY_CHECK_FRAME_COUNT = 900  # an unsuitable video is rejected here, not only at its end


@dataclass(frozen=True, eq=False)
class Reading:
    """The result of fitting a model to one frame. `fit` is None if nothing was found."""

    frame: Frame
    fit: Fit | None
    face: Face | None = None  # from the landmark tracker, if it ran

    @property
    def parameters(self) -> Parameters | None:
        """The parameters that render this frame, or None."""
        return self.fit.parameters if self.fit else None


create_default_backend = partial(create_backend, Settings())


class _LandmarkFit(NamedTuple):
    """An observation, the initial parameters from its landmarks, and the resulting fit."""

    observation: FaceObservation
    start: Parameters
    fit: Fit


class FaceEigentracker:
    """Initializes each fit from the landmark tracker, which also recovers a lost face.

    With `reuse_fits`, an unchanged face keeps its fit. With `extrapolate`, the tracker is skipped
    for a few frames while the face moves slowly, and those readings have no `face`.
    """

    def __init__(self, model: Model, choice: Choice, reuse_fits: bool, extrapolate: bool) -> None:
        self._model, self._choice = model, choice
        self._reuses_fits, self._extrapolates = reuse_fits, extrapolate
        self._tracker = MultiFaceTracker(create_default_backend())
        self._tracked: _LandmarkFit | None = None
        self._latest: Reading | None = None  # the last reading, if it has a fit
        self._velocity = np.zeros(AFFINE_DOF)
        self._tracked_time, self._has_multiple_faces = -np.inf, False
        self.multi_face_count = 0  # frames with several candidate faces
        self.mismatch_count = 0  # frames with other people only

    def step(self, frame: Frame) -> Reading:
        """Fit the next frame."""
        self.multi_face_count += self._has_multiple_faces
        latest, grid = self._latest, self._model.canvas.grid
        if latest and self._is_unchanged(frame):
            self._velocity[:] = 0
            return replace(latest, frame=frame)
        reading = self._extrapolate_fit(frame) or self._track_and_fit(frame)
        self._latest = reading if reading.fit else None
        if reading.parameters and latest and latest.parameters:
            motion = grid.compute_motion(
                latest.parameters.transform, reading.parameters.transform, AFFINE_DOF
            )
            self._velocity = motion / max(frame.index - latest.frame.index, 1)
        if reading.parameters and self._reuses_fits:
            corners = warp_points(grid.corners, reading.parameters.transform)
            self._box = compute_bounding_box(corners, 0, frame.luma.shape)
            self._thumbnail = _crop_thumbnail(frame, self._box)
        return reading

    def _is_unchanged(self, frame: Frame) -> bool:
        if not self._reuses_fits or frame.time - self._tracked_time > MAX_REUSE_SECONDS:
            return False
        change = cv2.absdiff(_crop_thumbnail(frame, self._box), self._thumbnail)
        max_norm = MAX_RMS_CHANGE * change.size**0.5
        return change.max() <= MAX_PEAK_CHANGE and cv2.norm(change) <= max_norm

    def _extrapolate_fit(self, frame: Frame) -> Reading | None:
        tracked, solver = self._tracked, self._model.solver
        latest = self._latest and self._latest.fit
        is_recent = frame.time - self._tracked_time < MAX_EXTRAPOLATION_SECONDS
        if not (self._extrapolates and tracked and latest and is_recent):
            return None
        step = np.zeros_like(latest.solution.steps[0])
        step[:AFFINE_DOF] = MOMENTUM * self._velocity
        if solver.warp.measure_steps(step) > MAX_SPEED:
            return None
        start = solver.warp.apply_steps(latest.parameters, step)
        fit = fit_image(solver, frame.to_rgb(), start, WARM_SCHEDULE, tracked.start, latest)
        gain_changes = np.abs(fit.parameters.coefficients - start.coefficients)[:GAIN_COUNT]
        gain_changed = gain_changes.max() > MAX_GAIN_CHANGE
        residual_grew = (
            fit.solution.mean_squared_error
            > MAX_RESIDUAL_RATIO * tracked.fit.solution.mean_squared_error
        )
        if (
            gain_changed
            or residual_grew
            or solver.warp.measure_steps(fit.solution.steps) > MAX_LAST_STEP
        ):
            return None
        return Reading(frame, fit)

    def _track_and_fit(self, frame: Frame) -> Reading:
        observations = self._tracker.process_frame(frame.luma, frame.time)
        current_ids = [self._tracked.observation.tracklet_id] if self._tracked else []
        observations = select_observations(observations, self._choice, current_ids)
        self._has_multiple_faces, self._tracked_time = len(observations) > 1, frame.time
        candidates = [self._fit_face(frame.to_rgb(), observation) for observation in observations]
        candidates = [
            candidate
            for candidate in candidates
            if candidate.observation.tracklet_id in current_ids
            or candidate.fit.agreement >= MIN_AGREEMENT
        ]
        if len(candidates) > 1:  # `agreement` is computed lazily
            candidates.sort(key=lambda candidate: -candidate.fit.agreement)
        self._tracked = candidates[0] if candidates else None
        if not self._tracked:
            self.mismatch_count += bool(observations)
            return Reading(frame, None)
        return Reading(frame, self._tracked.fit, self._tracked.observation.face)

    def _fit_face(self, image: np.ndarray, observation: FaceObservation) -> _LandmarkFit:
        model, previous, latest = self._model, self._tracked, self._latest and self._latest.fit
        assert model.canvas.landmarks
        points = observation.face.points.astype(float)
        transform, bend = model.canvas.landmarks.estimate_warp(points)
        start = Parameters(transform, bend, np.zeros(model.size))
        if not (previous and latest) or previous.observation.tracklet_id != observation.tracklet_id:
            fit = fit_image(model.solver, image, start, COLD_SCHEDULE)
            return _LandmarkFit(observation, start, fit)
        correction = MOMENTUM * model.solver.warp.compute_steps(
            previous.start, previous.fit.parameters
        )
        initial = model.solver.warp.apply_steps(start, correction)
        initial = replace(initial, coefficients=latest.parameters.coefficients)
        fit = fit_image(model.solver, image, initial, WARM_SCHEDULE, start, latest)
        return _LandmarkFit(observation, start, fit)


def _crop_thumbnail(frame: Frame, box: list[int]) -> np.ndarray:
    left, top, right, bottom = box
    crop = frame.luma[top:bottom, left:right]
    return cv2.resize(crop, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)


class ObjectEigentracker:
    """Initializes each fit from the last, and searches the image if agreement drops."""

    multi_face_count = mismatch_count = 0

    def __init__(self, model: Model) -> None:
        assert model.canvas.finder
        self._model, self._finder = model, ObjectFinder(model.canvas.finder)
        self._last: Parameters | None = None
        self._baseline = np.inf

    def step(self, frame: Frame) -> Reading:
        """Fit the next frame."""
        model, image = self._model, frame.to_rgb()
        refine_fit = partial(fit_image, model.solver, image, tolerance=OBJECT_STEP_TOLERANCE)
        fits = [refine_fit(self._last, COLD_SCHEDULE)] if self._last else []
        if not fits or not self._is_confident(fits[0]):
            to_image = compute_fill_transform(model.scene_shape, image.shape)
            base_transform = to_image @ model.base_transform
            start = self._last or Parameters(base_transform, np.zeros(0), np.zeros(model.size))
            poses = [start.transform, base_transform] if self._last else [base_transform]
            for pose in self._finder.iterate_candidates(image, poses):
                candidate = replace(start, transform=pose)
                coarse_fit = refine_fit(candidate, COARSE_SCHEDULE)
                fits.append(refine_fit(coarse_fit.parameters, COLD_SCHEDULE))
                if self._is_confident(fits[-1]):
                    break
        best = max(fits, key=lambda fit: fit.agreement * (1 - fit.hidden / 2), default=None)
        min_agreement = max(MIN_AGREEMENT, MIN_BASELINE_FRACTION * min(self._baseline, 1))
        if best is None or best.agreement < min_agreement or best.hidden > MAX_OCCLUSION:
            return Reading(frame, None)
        self._baseline = max(best.agreement, self._baseline - BASELINE_DECAY if self._last else 0)
        self._last = best.parameters
        return Reading(frame, best)

    def _is_confident(self, fit: Fit) -> bool:
        min_agreement = self._baseline - SEARCH_AGREEMENT_DROP
        return fit.agreement >= min_agreement and fit.hidden < SEARCH_OCCLUSION


FrameEigentracker = FaceEigentracker | ObjectEigentracker


def follower(
    model: Model, choice: Choice | None = None, thrifty: bool = False
) -> FrameEigentracker:
    """Create a tracker that fits `model` to consecutive frames.

    Parameters
    ----------
    model, choice
        As in `eigentrack`. Of several faces, the one with the highest agreement is used.
    thrifty
        Skip work while the face is static or slow. Some readings then have no `face`.

    Returns
    -------
    FrameEigentracker
        Its `step(frame)` returns a `Reading`.
    """
    if model.canvas.landmarks:
        return FaceEigentracker(model, choice or Choice(), reuse_fits=thrifty, extrapolate=thrifty)
    return ObjectEigentracker(model)


def read_frames(path: PathLike, progress: Progress, quiet: bool = False) -> Iterator[Frame]:
    """Yield a video's frames, then warn of any damage unless `quiet`."""
    with Video(path) as video:
        for frame in video.read_ahead():
            if frame.index % 30 == 0:
                progress(frame.time, video.duration)
            yield frame
    for warning in () if quiet else video.warnings:
        warn(path, warning)


def read_size_and_rate(path: PathLike) -> tuple[tuple[int, int], float]:
    """Return a video's display (width, height) and its nominal frame rate."""
    with Video(path) as video:
        return next(iter(video)).display.size, video.frame_rate


def track_single_face(path: PathLike, frames: Iterable[Frame], choice: Choice) -> Tracks:
    """Return the tracks of the main face in `frames`. Raise if there is none, or several."""
    tracks = choice.of_tracks(track_faces(frames, create_default_backend()))
    faces = sorted(map(tracks.of_face, tracks.face_ids), key=len)
    if not faces:
        raise _make_no_face_error(path, choice)
    if len(faces) > 1 and len(faces[-2]) >= MIN_PRESENCE_FRACTION * len(faces[-1]):
        raise _make_multi_face_error(path)
    return faces[-1]


def eigentrack(
    path: PathLike,
    model: Model,
    choice: Choice | None = None,
    progress: Progress = ignore_progress,
    following: FrameEigentracker | None = None,
) -> Iterator[Reading]:
    """Fit a model to every frame of a video.

    Parameters
    ----------
    path, model
        The video, and the model of the face or object in it.
    choice
        Selects one of several faces.
    progress
        Called with the seconds processed and the duration.
    following
        A tracker from `follower`. By default, a new one.

    Yields
    ------
    Reading
        One per frame. `MienError` is raised for no face, several, or one unlike the model's.
    """
    path, choice = Path(path), choice or Choice()
    following = following or follower(model, choice)
    min_agreement = SAME_PERSON_AGREEMENT if model.canvas.landmarks else MIN_AGREEMENT
    fit_count = match_count = 0

    def validate_counts() -> None:
        if following.multi_face_count > MIN_PRESENCE_FRACTION * fit_count:
            raise _make_multi_face_error(path)
        if match_count <= MIN_PRESENCE_FRACTION * fit_count:
            advice = "learn a model from this video"
            raise MienError(f"{path}: the face does not look like the model's; {advice}")

    for reading in map(following.step, read_frames(path, progress)):
        if reading.fit:
            if fit_count % IDENTITY_CHECK_STRIDE == 0 and reading.fit.agreement >= min_agreement:
                match_count += IDENTITY_CHECK_STRIDE
            fit_count += 1
            if fit_count == EARLY_CHECK_FRAME_COUNT:
                validate_counts()
        yield reading
    if not fit_count and not model.canvas.landmarks:
        raise MienError(f"{path}: the model's object was not found")
    if not fit_count and not following.mismatch_count:
        raise _make_no_face_error(path, choice)
    validate_counts()


def _make_no_face_error(path: PathLike, choice: Choice) -> MienError:
    return MienError(f"{path}: no face was found" + (" in the region" if choice.region else ""))


def _make_multi_face_error(path: PathLike) -> MienError:
    return MienError(f"{path}: shows several faces; choose one with --largest or --region")


def _list_columns(model: Model) -> list[str]:
    names = ["x", "y", "scale", "angle", "a_00", "a_01", "a_02", "a_10", "a_11", "a_12"]
    names += ["agreement", "hidden", "error", *(f"error_{name}" for name in model.canvas.names)]
    names += ["light_red", "light_green", "light_blue"]
    counts = {"bend": len(model.canvas.bends)} | model.ranks
    return names + [f"{name}_{index}" for name, count in counts.items() for index in range(count)]


def _build_row(fit: Fit) -> np.ndarray:
    transform, bend = fit.parameters.transform, fit.parameters.bend
    (a, b, _), (c, d, _) = transform[:2]
    center = transform[:2] @ fit.grid.from_unit[:, 2]
    motion = np.r_[
        center, compute_scale(transform), np.degrees(np.arctan2(c - b, a + d)), *transform[:2]
    ]
    gains, coefficients = np.split(fit.parameters.coefficients, [GAIN_COUNT])
    return np.r_[motion, fit.agreement, fit.hidden, fit.errors, 1 + gains, bend, coefficients]


def write_table(
    video: PathLike,
    model: Model,
    table: PathLike,
    *,
    choice: Choice | None = None,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> tuple[int, int]:
    """Write the fit of each frame of `video` to the CSV file `table`.

    `model`, `choice` and `progress` are as in `eigentrack`.

    Returns
    -------
    frame_count, fit_count : int
        The number of frames, and of those with a fit.
    """
    names = _list_columns(model)
    frame_count = fit_count = 0
    with write_file_atomically(Path(table), overwrite) as path, path.open("wb") as file:
        file.write(",".join(["frame", "time", *names]).encode() + b"\n")
        for reading in eigentrack(video, model, choice, progress):
            row = _build_row(reading.fit) if reading.fit else np.full(len(names), np.nan)
            cells = format_csv_rows(row[None], 5)[0]
            file.write(b"%d,%.4f,%b\n" % (reading.frame.index, reading.frame.time, cells))
            frame_count += 1
            fit_count += bool(reading.fit)
    return frame_count, fit_count
