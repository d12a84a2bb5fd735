"""Measure the position, roll and size of a head, by registering each frame to the head's mean.

Landmarks move with expression. The robust scale of each pixel is learned from the video, so the
registration relies on the pixels that expression does not move. No frame depends on its neighbors,
so nothing drifts and the frame rate does not matter.

*Head coordinates* are in face widths, from the point between the eyes and the nose.
"""

from collections.abc import Iterable
from functools import cache

import cv2
import numpy as np

from mien import models
from mien.appearance.canvas import RIGID_POINTS
from mien.core.pose import convert_pose_to_rotation
from mien.geometry.transforms import as_complex, build_similarity_matrix, compute_bounding_box
from mien.media.frame import Frame
from mien.media.images import ImageStore
from mien.subspace.color_fitting import AFFINE_DOF
from mien.subspace.factorization import PixelOutlierModel, subsample_evenly
from mien.subspace.grid import Grid
from mien.subspace.pyramid import Level, crop_and_downsample, iterate_batches
from mien.subspace.registration import Priors, Registration, RobustFactors, register_images
from mien.subspace.solver import Parameters, Solver, Warp
from mien.subspace.warps import (
    Bends,
    build_pixel_grid,
    build_scaling,
    compute_corners,
    compute_scale,
    resample_image,
    warp_points,
)

ORIGIN_POINTS = [27, 28, 29, 31, 35, 36, 39, 42, 45]
PATCH_SHAPE, FACE_PIXELS = (88, 88), 56
TO_PATCH = build_scaling(FACE_PIXELS, (43.5, 48))  # from head coordinates
FROM_PATCH = np.linalg.inv(TO_PATCH)
MAX_PATCH_BYTES = 64 << 20  # in memory
GRID_POINTS = 1800
TEMPLATE_FRAME_COUNT = 150
ROBUST_DEVIATIONS = 3.0
SCHEDULE = [(1, 4.0)] * 2 + [(1, ROBUST_DEVIATIONS)] * 2
ANNEALING, STEP_TOLERANCE = [2.0] * 6, 0.02
# Around the landmarks' estimate: the affine parameters, then the parallax per unit of depth.
PRIOR_DEVIATIONS = np.repeat([0.1, 0.3], [AFFINE_DOF, 2])
# The standard errors of the log width and height, and of the tracker's angles in radians.
SIZE_ERROR, ANGLE_ERROR = 0.007, 0.05
# Between these angles from frontal, in degrees, the landmarks replace the registration.
FADE_DEGREES = 45, 60


def locate_heads(
    frames: Iterable[Frame], indices: np.ndarray, points: np.ndarray, poses: np.ndarray
) -> np.ndarray:
    """Return the (len(indices), 3, 3) similarities from head coordinates to the frames.

    `points` holds the complex `RIGID_POINTS` in the frames at `indices`, and `poses` the angles.
    """
    rotations = convert_pose_to_rotation(np.nan_to_num(poses))
    similarities, projections = _fit_mean_shape(points, rotations)
    angles = np.degrees(np.arccos(rotations[:, 2, 2].clip(-1, 1)))
    weights = np.interp(angles, FADE_DEGREES, (1, 0))
    rows = np.flatnonzero(weights)
    if len(rows) < 2:
        return similarities
    patches = ImageStore(MAX_PATCH_BYTES)
    to_frames = dict(zip(indices[rows].tolist(), similarities[rows], strict=True))
    for frame in frames:
        if frame.index in to_frames:
            patches.append(_crop_patch(frame.luma, to_frames.pop(frame.index)))
    rows = rows[: len(patches)]
    affines = _register_patches(patches, projections[rows])
    translations = as_complex(affines[:, :2, 2])
    log_factors = _measure_log_scales(affines, projections[rows]) + 1j * _measure_rolls(affines)
    factors = np.exp(weights[rows] * log_factors)
    similarities[rows] @= build_similarity_matrix(weights[rows] * translations, factors)
    return similarities


def _fit_mean_shape(points: np.ndarray, rotations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit the rotated 3D mean shape to `points`, so that a head turn does not change the scale.

    Return the similarities, and the (frames, 2, 3) projections that precede them.
    """
    shape = models.load_arrays("shape")["mean"]
    shape = (shape[RIGID_POINTS] - shape[ORIGIN_POINTS].mean(0)) / np.ptp(shape[:, 0])
    unrolling = build_similarity_matrix(
        np.zeros(len(points), complex), np.exp(-1j * _measure_rolls(rotations))
    )
    projections = unrolling[:, :2, :2] @ rotations[:, :2]
    projected = (projections[:, 0] + 1j * projections[:, 1]) @ shape.T
    centered = projected - projected.mean(1, keepdims=True)
    factors = np.vecdot(centered, points) / np.vecdot(centered, centered)
    translations = points.mean(1) - factors * projected.mean(1)
    return build_similarity_matrix(translations, factors), projections


def _measure_rolls(matrices: np.ndarray) -> np.ndarray:
    """Return the angle of the rotation that is nearest to each upper left 2x2 block."""
    return np.arctan2(matrices[:, 1, 0] - matrices[:, 0, 1], matrices[:, 0, 0] + matrices[:, 1, 1])


def _measure_log_scales(affines: np.ndarray, projections: np.ndarray) -> np.ndarray:
    """Average the width and the height relative to `projections`, by their inverse variances."""
    measured, cosines = (np.linalg.norm(m[:, :2, :2], axis=1) for m in (affines, projections))
    weights = 1 / (SIZE_ERROR**2 + ANGLE_ERROR**2 * (cosines**-2 - 1))
    return np.average(np.log(measured / cosines), 1, weights)


def _crop_patch(luma: np.ndarray, to_frame: np.ndarray) -> np.ndarray:
    to_frame = to_frame @ FROM_PATCH
    box = compute_bounding_box(warp_points(compute_corners(PATCH_SHAPE), to_frame), 4, luma.shape)
    crop, to_crop = crop_and_downsample(luma, box, compute_scale(to_frame))
    blurred = cv2.GaussianBlur(crop, (0, 0), 0.45 * compute_scale(to_crop @ to_frame))
    return resample_image(blurred, to_crop @ to_frame, PATCH_SHAPE, None)


@cache
def _build_grid() -> Grid:
    """Return a grid from the hairline to the lips, whose two bends are the parallax of a head."""
    x, y = np.moveaxis(warp_points(build_pixel_grid(PATCH_SHAPE), FROM_PATCH), -1, 0)
    mask = ((np.hypot(x / 0.55, (y + 0.05) / 0.72) < 1) & (y < 0.55))[None]
    skull = 0.42 * (1 - np.sqrt(np.maximum(1 - (x / 0.52) ** 2 - (y / 0.85) ** 2, 0.05)))
    nose = 0.13 * np.exp(-((x / 0.08) ** 2) - ((y - 0.1) / 0.12) ** 2)
    flows = FACE_PIXELS * (skull - nose)[..., None] * np.eye(2)[:, None, None]
    bends = Bends(PATCH_SHAPE, flows.astype(np.float32))
    return Grid(mask, Grid.from_masks(mask, GRID_POINTS).shape, 1, bends)


def _register_patches(patches: ImageStore, projections: np.ndarray) -> np.ndarray:
    """Return the affine part of each patch's projection, in head coordinates."""
    affines = np.tile(np.eye(3), (len(patches), 1, 1))
    affines[:, :2, :2] = projections[..., :2]
    transforms = TO_PATCH @ affines @ FROM_PATCH
    bends = np.linalg.solve(projections[..., :2], projections[..., 2:])[..., 0]
    grid, all_rows = _build_grid(), np.arange(len(patches))
    rows = subsample_evenly(all_rows, TEMPLATE_FRAME_COUNT)
    state = Registration.from_initial(transforms[rows], bends[rows])
    solver = _learn_template([patches[row] for row in rows], state)
    for rows in iterate_batches(all_rows, solver.warp.fields.size):
        level = Level([patches[row] for row in rows], grid, transforms[rows])
        indices = np.arange(len(rows))
        gains = solver.project_samples(level.sample_images(indices, transforms[rows], bends[rows]))
        start = Parameters(transforms[rows], bends[rows], gains)
        solution = solver.refine_parameters(
            level, indices, start, ANNEALING, tolerance=STEP_TOLERANCE
        )
        transforms[rows] = solution.parameters.transform
    return FROM_PATCH @ transforms @ TO_PATCH


def _learn_template(patches: list[np.ndarray], state: Registration) -> Solver:
    """Return a solver for the mean local contrast of `patches`, with each pixel's robust scale."""
    grid = _build_grid()
    level = Level(patches, grid, state.transforms)
    priors = Priors(state, PRIOR_DEVIATIONS)
    state = register_images(level, state, AFFINE_DOF, SCHEDULE, priors=priors)
    samples = state.sample_images(level, np.arange(len(patches)))
    factors = RobustFactors(samples)
    for _ in range(2):
        factors.run_iteration(samples, 1, ROBUST_DEVIATIONS)
    outlier_model, deviations = PixelOutlierModel(factors.scale), np.r_[PRIOR_DEVIATIONS, np.inf]
    return Solver(Warp(grid, AFFINE_DOF), [factors.basis], outlier_model, priors=deviations)
