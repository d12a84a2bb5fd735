"""Stabilize a video on a face or an object."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mien.appearance.canvas import RIGID_POINTS
from mien.appearance.head_registration import locate_heads
from mien.appearance.learning import learn
from mien.appearance.model import Model
from mien.appearance.tracking import eigentrack, read_frames, read_size_and_rate, track_single_face
from mien.core.settings import PathLike, Progress, ignore_progress
from mien.face.detection import limit_opencv_threads
from mien.geometry.transforms import as_complex, build_similarity_matrix, fit_similarity
from mien.identity.people import Choice
from mien.io.files import write_file_atomically
from mien.media.writing import write_video
from mien.subspace.pyramid import iterate_batches
from mien.subspace.warps import resample_image, warp_points

OUTPUT_CRF = 19


def steadying_transforms(
    video: PathLike,
    model: Model | None = None,
    choice: Choice | None = None,
    progress: Progress = ignore_progress,
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the transforms that keep a face or object at its median position.

    The parameters are as in `eigentrack`. Without a `model`, the main face is used.

    Returns
    -------
    transforms : ndarray of shape (frame_count, 3, 3)
        From the stabilized image to each frame, in pixels. Interpolated where there is no face.
    visible : ndarray of bool, shape (frame_count,)
        Whether the face was found.
    """
    with limit_opencv_threads():
        count, indices, points, poses = _track_points(video, model, choice or Choice(), progress)
        if model and not model.canvas.landmarks:
            corners = as_complex(model.canvas.grid.corners)
            translations, factors = fit_similarity(corners - corners.mean(), points)
        else:
            heads = locate_heads(read_frames(video, progress, quiet=True), indices, points, poses)
            translations, factors = as_complex(heads[:, :2, 2]), as_complex(heads[:, :2, 0])
    log_factors = np.log(np.abs(factors)) + 1j * np.unwrap(np.angle(factors))
    median_translation, median_log_factor = (
        np.median(values.real) + 1j * np.median(values.imag)
        for values in (translations, log_factors)
    )
    all_indices = np.arange(count)
    factors = np.exp(np.interp(all_indices, indices, log_factors) - median_log_factor)
    translations = np.interp(all_indices, indices, translations) - factors * median_translation
    return build_similarity_matrix(translations, factors), np.isin(all_indices, indices)


def _track_points(
    video: PathLike, model: Model | None, choice: Choice, progress: Progress
) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """Return the frame count, and the index, complex points and pose of each frame with the face.

    The points are a face's `RIGID_POINTS`, or an object's corners.
    """
    if model is None:
        tracks = track_single_face(video, read_frames(video, progress), choice)
        blocks = (tracks[rows].points for rows in iterate_batches(np.arange(len(tracks)), 136))
        points = np.vstack([block[:, RIGID_POINTS] for block in blocks]) @ np.array([1, 1j])
        return tracks.frame[-1] + 1, tracks.frame, points, tracks.pose
    rows = []
    for reading in eigentrack(video, model, choice, progress):
        if face := reading.face:
            rows.append((reading.frame.index, face.points[RIGID_POINTS] @ (1, 1j), face.pose))
        elif reading.parameters:
            corners = warp_points(model.canvas.grid.corners, reading.parameters.transform)
            rows.append((reading.frame.index, corners @ (1, 1j), np.zeros(3)))
    indices, points, poses = map(np.array, zip(*rows, strict=True))
    return reading.frame.index + 1, indices, points, poses


def stabilize(
    video: PathLike,
    output: PathLike,
    model: Model | None = None,
    *,
    masks: list[Path] | None = None,
    choice: Choice | None = None,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> tuple[int, int]:
    """Write a stabilized copy of a video, with its timestamps and audio.

    Parameters
    ----------
    video, model, choice, progress
        As in `steadying_transforms`.
    output, masks
        The MP4 file to write, and masks of an object to stabilize if there is no `model`.

    Returns
    -------
    frame_count, visible_count : int
        The number of frames, and of those in which the face was found.
    """

    def warp_frames() -> Iterator[tuple[float, np.ndarray]]:
        for frame, transform in zip(read_frames(video, progress, True), transforms, strict=False):
            yield frame.time, resample_image(frame.to_rgb(), transform, size[::-1], 0)

    with write_file_atomically(Path(output), overwrite) as temporary_path:
        if masks and not model:
            model = learn(video, masks, progress=progress)
        transforms, visible = steadying_transforms(video, model, choice, progress)
        size, rate = read_size_and_rate(video)
        with limit_opencv_threads():
            write_video(temporary_path, warp_frames(), rate, OUTPUT_CRF, Path(video), fast=True)
    return len(visible), int(visible.sum())
