"""Eigentracking of color video frames: the solver with gains, priors and an occlusion model."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from mien.subspace.factorization import (
    compute_max_rank,
    compute_principal_axes,
    compute_quantile,
    compute_robust_weights,
    compute_weighted_grams,
    subsample_evenly,
)
from mien.subspace.grid import ColorGrid, Grid
from mien.subspace.pyramid import Filter, Images, Level, Samples, Tone
from mien.subspace.solver import Parameters, Solution, Solver, Warp
from mien.subspace.warps import MOTION_DOF, build_scaling

OUTLIER_DEVIATIONS = 2.8
PATCH_SIZE = (9, 9)  # in grid steps
MIN_REFIT_OUTLIER_FRACTION = 0.08  # of a region: above it, the coefficients are refitted
MAX_REMAINING_OUTLIER_RATIO = 0.1  # a refit that leaves fewer outliers rules out an occlusion
REFIT_RIDGE = 1e3
IMPUTATION_RANKS = (5, 16)
MAX_NOISE_IMAGES = 60

AFFINE_DOF = MOTION_DOF["affine"]
GAIN_COUNT = 3  # one gain per color channel
SINGLE_INDEX = np.zeros(1, int)  # the indices of a level with a single image
GRAY_LEVELS = Tone(0, 1 / 255)
SMOOTHING_FILTER = Filter(smoothing_sigma=0.42, shading_fraction=0, pixel_spacing=0.67)
# For learning: low-frequency shading has most of the energy, and would displace lids and teeth.
DETAIL_FILTER = SMOOTHING_FILTER._replace(shading_sigma=1.4, shading_fraction=0.82)
CROP_MARGIN = 0.12  # in box sizes: the maximum displacement of a fit from its start
STEP_TOLERANCE = 0.15  # in grid steps
# The prior standard deviations of an affine parameter, a bend, a gain and a coefficient.
PRIOR_DEVIATIONS = [0.03, 1.0, 0.5, 2.0]


def _compute_visibility(grid: ColorGrid, residuals: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return a map of the grid, from 1 where one image's `residuals` are small to 0 if occluded.

    `noise` is a map of the residual magnitude that is expected without occlusion.
    """
    squares = cv2.blur(grid.sum_per_point(np.square(residuals)) / np.square(noise), PATCH_SIZE)
    # Scale by the median, so that a uniformly poor fit does not count as an occlusion.
    median = max(compute_quantile(squares.ravel()[grid.point_indices[::11]]), 1)
    scale = np.array(OUTLIER_DEVIATIONS * median**0.5, np.float32)
    weights = compute_robust_weights(np.sqrt(np.abs(squares)), scale, np.array(2, np.float32))
    return np.minimum(weights * scale**2, 1)


def _remove_interior_occlusions(grid: ColorGrid, visibility: np.ndarray) -> np.ndarray:
    """Keep only occlusions that touch the boundary of the regions: a hand, but not a rare blink."""
    mask = grid.union_mask.astype(np.uint8)
    boundary = mask > cv2.erode(mask, None, iterations=2, borderValue=0)
    _, labels = cv2.connectedComponents(np.where(visibility < 0.7, mask, 0))
    occluded = np.isin(labels, labels[boundary & (labels > 0)]).astype(np.uint8)
    return np.where(cv2.dilate(occluded, None, iterations=2), visibility, 1)


class OcclusionModel:
    """Down-weights patches of large residuals, unless `basis` explains them after a refit."""

    def __init__(self, grid: ColorGrid, noise: np.ndarray, basis: np.ndarray) -> None:
        self._grid = grid
        self._noise = noise
        self._basis = basis
        gram = compute_weighted_grams(grid.motion_weights[None], basis)[0] + REFIT_RIDGE * np.eye(
            len(basis)
        )
        self._inverse_gram = np.linalg.inv(gram).astype(np.float32)
        self._region_starts = np.array([region.start for region in grid.regions])
        self._region_sizes = np.diff(self._region_starts, append=grid.size)

    def compute_weights(
        self, residuals: np.ndarray, valid: np.ndarray, scale_factor: float
    ) -> np.ndarray:
        """Implement `OutlierModel`, with weights from 0 to 1."""
        rows = zip(residuals * valid, valid, strict=True)
        return np.array([self._weight_image(*row, scale_factor * self._noise) for row in rows])

    def _weight_image(
        self, residuals: np.ndarray, valid: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        grid = self._grid

        def measure_outliers(residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            weights = _compute_visibility(grid, residuals, noise).take(grid.point_indices) * valid
            outlier_counts = np.add.reduceat(valid - weights, self._region_starts)
            return weights, outlier_counts / self._region_sizes

        weights, outlier_fractions = measure_outliers(residuals)
        if outlier_fractions.max() <= MIN_REFIT_OUTLIER_FRACTION:
            return weights
        step = self._inverse_gram @ (self._basis @ (residuals * grid.motion_weights))
        _, remaining_fractions = measure_outliers((residuals - step @ self._basis) * valid)
        is_explained = remaining_fractions < MAX_REMAINING_OUTLIER_RATIO * outlier_fractions
        return np.where(is_explained.repeat(self._region_sizes), valid, weights)


def detect_occlusions(
    grid: ColorGrid, samples: Samples, min_noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """Detect occlusions in registered images, by robust fits of increasing rank.

    Return the visibility map of each image, and the noise map that it was computed with.
    """
    values, valid = samples
    subset = subsample_evenly(np.arange(len(values)), MAX_NOISE_IMAGES)
    fit = np.median(values[subset], 0)
    for rank in (*IMPUTATION_RANKS, None):
        residuals = (values - fit) * valid
        magnitudes = np.sqrt([grid.sum_per_point(np.square(row)) for row in residuals[subset]])
        deviations = 1.5 * cv2.blur(np.median(magnitudes, 0), (3, 3))
        noise = np.hypot(deviations, max(float(deviations[grid.union_mask].mean()), min_noise))
        for mask, region_weight in zip(grid.masks, grid.region_weights, strict=True):
            noise[mask] *= region_weight  # the regions with more weight also vary more
        maps = (_compute_visibility(grid, row, noise) for row in residuals)
        visibility = np.array([_remove_interior_occlusions(grid, image) for image in maps])
        if rank is None:
            break
        imputed = fit + visibility.reshape(len(visibility), -1)[:, grid.point_indices] * residuals
        mean = imputed.mean(0)
        axes, _ = compute_principal_axes(imputed - mean, min(rank, compute_max_rank(len(values))))
        fit = mean + (imputed - mean) @ axes.T @ axes
    return visibility, noise


def build_level(
    grid: Grid, images: Images, transforms: np.ndarray, prefilter: Filter = SMOOTHING_FILTER
) -> Level:
    """Prepare `uint8` images for sampling on `grid`, in gray levels from 0 to 255."""
    return Level(images, grid, transforms, GRAY_LEVELS, CROP_MARGIN, prefilter)


def sample_aligned_images(grid: Grid, images: np.ndarray, box: tuple[slice, slice]) -> np.ndarray:
    """Sample `images`, which cover `box` of the aligned frame, with the filter used for frames."""
    to_box = build_scaling(1, [-side.start for side in box[::-1]])[None]
    levels = (Level([image], grid, to_box, Tone(0, 1), 0, SMOOTHING_FILTER) for image in images)
    rows = [level.sample_images(SINGLE_INDEX, to_box).values for level in levels]
    return np.array(rows, np.float32).reshape(-1, grid.size)


def build_solver(grid: ColorGrid, mean: np.ndarray, basis: np.ndarray, noise: np.ndarray) -> Solver:
    """Return the solver for a `basis` whose first rows correspond to the gains."""
    priors = np.repeat(
        PRIOR_DEVIATIONS, [AFFINE_DOF, len(grid.bends), GAIN_COUNT, len(basis) - GAIN_COUNT]
    )
    warp, outlier_model = Warp(grid, AFFINE_DOF), OcclusionModel(grid, noise, basis)
    return Solver(warp, [basis], outlier_model, mean=mean, priors=priors, fixed_gram=True)


@dataclass(frozen=True, eq=False)
class Fit:
    """The `parameters` of a model for one image, and measures of the quality of the fit."""

    parameters: Parameters
    grid: ColorGrid
    solver: Solver
    solution: Solution

    @cached_property
    def _observed_and_predicted(self) -> tuple[np.ndarray, np.ndarray]:
        values, valid = self.solution.samples
        last_step = self.solution.steps[0, : self.solver.warp.size].astype(np.float32)
        observed = values[0] + last_step @ self.solution.linearization.jacobians[0]
        predicted = self.solver.reconstruct_samples(self.parameters.coefficients[None])[0]
        return observed * valid[0], predicted * valid[0]

    @cached_property
    def errors(self) -> np.ndarray:
        """|d - Bc| / |d| over all regions, then over each region: shape (1 + region_count,)."""
        observed, predicted = self._observed_and_predicted
        residuals, regions = observed - predicted, [slice(None), *self.grid.regions]
        squared_errors = [residuals[region] @ residuals[region] for region in regions]
        energies = [observed[region] @ observed[region] for region in regions]
        return np.sqrt(squared_errors / np.maximum(energies, 1))

    @property
    def hidden(self) -> float:
        """The fraction of the regions that is occluded or outside the image."""
        return 1 - float(self.solution.robust_weights.mean())

    @cached_property
    def agreement(self) -> float:
        """The correlation of the high-pass luminance of image and model, where it is visible."""
        grid, solution = self.grid, self.solution
        rows = solution.samples.valid[0], solution.robust_weights[0], *self._observed_and_predicted
        valid, weights, *images = (
            grid.sum_per_point(np.where(grid.is_luminance, row, 0)) for row in rows
        )
        coverage = cv2.blur(valid, PATCH_SIZE) + 1e-6
        observed, predicted = (
            (image - cv2.blur(image, PATCH_SIZE) / coverage) * weights for image in images
        )
        energy_product = (np.vdot(observed, observed) + 1) * (np.vdot(predicted, predicted) + 1)
        return float(np.vdot(observed, predicted) / np.sqrt(energy_product))


def fit_image(
    solver: Solver,
    image: np.ndarray,
    start: Parameters,
    annealing: list[float],
    prior_mean: Parameters | None = None,
    previous_fit: Fit | None = None,
    tolerance: float = STEP_TOLERANCE,
) -> Fit:
    """Refine `start` on one image, reusing the linearization of `previous_fit` while it is valid.

    `prior_mean` defaults to the motion of `start` with zero coefficients.
    """
    grid = solver.warp.grid
    assert isinstance(grid, ColorGrid)
    level = build_level(grid, [image], start.transform[None])
    if prior_mean is None:
        prior_mean = Parameters(start.transform, start.bend, np.zeros_like(start.coefficients))
    linearization = previous_fit.solution.linearization if previous_fit else None
    solution = solver.refine_parameters(
        level, SINGLE_INDEX, start[None], annealing, prior_mean[None], linearization, tolerance
    )
    return Fit(solution.parameters[0], grid, solver, solution)
