"""The joint Gauss-Newton step in motion and coefficients (equations 6 and 7).

Registration, `Eigentracker` and the appearance models all use this solver.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from mien.subspace.factorization import (
    MIN_DEVIATION,
    OutlierModel,
    compute_weighted_grams,
    solve_coefficients,
    solve_systems,
)
from mien.subspace.grid import Grid
from mien.subspace.pyramid import Level, Samples, iterate_batches
from mien.subspace.warps import compute_flow_polynomials

MAX_STEP_LENGTH = 2.0  # in grid steps: the range in which a linearization is valid
STEP_TOLERANCE = 0.05  # in grid steps
DAMPING = 5e-4  # suppresses unobservable motion, such as translation along a stripe
# Adjacent residuals are correlated, so this many count as one observation against the priors.
SAMPLES_PER_OBSERVATION = 2.5
# A Jacobian is reused until the reconstruction, or the weights, change by these fractions.
MAX_RECONSTRUCTION_CHANGE = 0.08
MAX_WEIGHT_CHANGE = 0.02
MAX_VECDOT_MOTIONS = 8  # up to this size, `np.vecdot` takes under half the time of `np.matmul`


@dataclass(frozen=True, eq=False)
class Parameters:
    """The parameters from which a model renders an image. A batch adds a leading axis to each.

    Parameters
    ----------
    transform : ndarray, shape (3, 3)
        Maps the deformed aligned frame to the image, in pixels.
    bend : ndarray, shape (bend_count,)
        The coefficients of the non-rigid deformation.
    coefficients : ndarray, shape (coefficient_count,)
        The appearance coefficients.
    """

    transform: np.ndarray
    bend: np.ndarray
    coefficients: np.ndarray

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.transform[index], self.bend[index], self.coefficients[index])


@dataclass(frozen=True, eq=False)
class Warp:
    """A motion model. A *step* is `size` motion parameters, followed by the coefficients."""

    grid: Grid
    dof: int

    @property
    def size(self) -> int:
        """The number of motion parameters: those of the matrix, then the bends."""
        return self.dof + len(self.grid.bends)

    @cached_property
    def fields(self) -> np.ndarray:
        """(2, size, samples): the derivatives of each sample's unit x and y by each parameter."""
        grid = self.grid
        x, y = grid.unit_coordinates.T
        terms = np.stack([x, y, np.ones_like(x), x * x, x * y, y * y])
        polynomials = compute_flow_polynomials(self.dof)
        matrix_fields = polynomials.swapaxes(1, 2) @ terms[: polynomials.shape[1]]
        flows = grid.flows.reshape(len(grid.bends), grid.masks[0].size, 2)[:, grid.point_indices]
        bend_fields = flows.transpose(2, 0, 1) * grid.to_unit[0, 0]
        return np.ascontiguousarray(np.concatenate([matrix_fields, bend_fields], 1), np.float32)

    @cached_property
    def _grid_steps_per_unit(self) -> np.ndarray:
        bend_rms = np.sqrt(np.square(self.fields[:, self.dof :]).sum(0).mean(1))
        return np.r_[np.ones(self.dof), bend_rms] * self.grid.from_unit[0, 0] / self.grid.step

    def measure_steps(self, steps: np.ndarray) -> np.ndarray:
        """Return the approximate displacement of a typical point by each step, in grid steps."""
        return np.sqrt(np.square(steps[..., : self.size] * self._grid_steps_per_unit).sum(-1))

    def clip_steps(self, steps: np.ndarray) -> np.ndarray:
        """Scale down the steps that are longer than `MAX_STEP_LENGTH`."""
        return steps / np.maximum(1, self.measure_steps(steps) / MAX_STEP_LENGTH)[..., None]

    def apply_steps(self, start: Parameters, steps: np.ndarray) -> Parameters:
        """Return `start` updated by `steps`."""
        transform = self.grid.compose_motion(start.transform, steps[..., : self.dof])
        bend = start.bend + steps[..., self.dof : self.size]
        return Parameters(transform, bend, start.coefficients + steps[..., self.size :])

    def compute_steps(self, source: Parameters, target: Parameters) -> np.ndarray:
        """Return the steps that lead from `source` to `target`."""
        motion = self.grid.compute_motion(source.transform, target.transform, self.dof)
        differences = target.bend - source.bend, target.coefficients - source.coefficients
        return np.concatenate([motion, *differences], -1)


class NormalEquations(NamedTuple):
    """The system `hessians @ step = gradients` of each image."""

    hessians: np.ndarray
    gradients: np.ndarray


@dataclass(frozen=True, eq=False)
class Linearization:
    """The Jacobians and Hessians at the given `reconstructions` and `weights`."""

    reconstructions: np.ndarray
    weights: np.ndarray
    jacobians: np.ndarray  # (images, motion parameters, samples)
    hessians: np.ndarray

    @cached_property
    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        weight_sums = self.weights.sum(1)
        max_squared_change = (
            MAX_RECONSTRUCTION_CHANGE**2 * self.reconstructions.var(1) * weight_sums
        )
        return max_squared_change, MAX_WEIGHT_CHANGE * weight_sums

    def is_valid_for(self, reconstructions: np.ndarray, weights: np.ndarray) -> bool:
        """Return whether the linearization can be reused at `reconstructions` and `weights`."""
        max_squared_change, max_weight_change = self._limits
        if (np.abs(weights - self.weights).sum(1) > max_weight_change).any():
            return False
        squared_change = np.vecdot(np.square(reconstructions - self.reconstructions), weights)
        return bool((squared_change <= max_squared_change).all())


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of `Solver.refine_parameters`. Only `parameters` includes the last `steps`."""

    parameters: Parameters
    samples: Samples
    robust_weights: np.ndarray
    mean_squared_error: np.ndarray  # the weighted mean squared residual of each image
    linearization: Linearization
    steps: np.ndarray


class Solver:
    """Fits images to fixed `bases`, which cover consecutive ranges of the grid's samples.

    Image gradients come from the reconstruction, which has no noise and no occluder edges. `mean`
    is the reconstruction at zero coefficients. `priors` is the prior standard deviation of each
    entry of a step. `fixed_gram` omits the robust weights from the Hessian of the coefficients,
    which is faster, and keeps the appearance of occluded areas unchanged.
    """

    def __init__(
        self,
        warp: Warp,
        bases: Sequence[np.ndarray],
        outlier_model: OutlierModel,
        *,
        mean: np.ndarray | None = None,
        priors: np.ndarray | None = None,
        fixed_gram: bool = False,
    ) -> None:
        self.warp = warp
        self.bases = bases
        self.outlier_model = outlier_model
        self._mean = mean
        self._priors = priors
        self.columns = _to_slices([len(basis) for basis in bases])  # of the coefficients
        regions = _to_slices([basis.shape[1] for basis in bases])
        self._blocks = list(zip(bases, regions, self.columns, strict=True))
        self._fixed_grams = (
            self.compute_grams(warp.grid.motion_weights[None]) if fixed_gram else None
        )

    def reconstruct_samples(self, coefficients: np.ndarray) -> np.ndarray:
        """Convert (images, coefficients) to (images, samples) reconstructions."""
        return self._combine_bases(coefficients, self.bases, self._mean)

    def project_samples(self, samples: Samples, scale_factor: float = 1) -> np.ndarray:
        """Return robust coefficients: least squares, then one reweighting at twice the scale."""
        values, valid = samples
        centered = values if self._mean is None else values - self._mean
        weights = self.outlier_model.compute_weights(np.zeros_like(values), valid, 1)
        residuals = values - self.reconstruct_samples(self._solve_coefficients(centered, weights))
        weights = self.outlier_model.compute_weights(residuals, valid, 2 * scale_factor)
        return self._solve_coefficients(centered, weights)

    def compute_grams(self, weights: np.ndarray) -> np.ndarray:
        """Return the block-diagonal B' W B for each row of `weights`."""
        rank = self.columns[-1].stop
        grams = np.zeros((len(weights), rank, rank))
        for basis, region, columns in self._blocks:
            grams[:, columns, columns] = compute_weighted_grams(weights[:, region], basis)
        return grams

    def linearize_cost(self, coefficients: np.ndarray, weights: np.ndarray) -> Linearization:
        """Compute the Jacobians, and the Hessians summed over the regions."""
        gradients = np.array([self._combine_bases(coefficients, *axis) for axis in self._gradients])
        jacobians = np.einsum("ams,ans->nms", self.warp.fields, gradients)
        weighted = jacobians * weights[:, None]
        image_count, size, sample_count = weighted.shape
        coupling = -self._correlate_with_bases(weighted.reshape(-1, sample_count))
        coupling = coupling.reshape(image_count, size, -1)

        unknown_count = size + coefficients.shape[1]
        hessians = np.empty((image_count, unknown_count, unknown_count))
        if size <= MAX_VECDOT_MOTIONS:
            hessians[:, :size, :size] = np.vecdot(weighted[:, :, None], jacobians[:, None])
        else:
            hessians[:, :size, :size] = weighted @ jacobians.swapaxes(1, 2)
        hessians[:, :size, size:] = coupling
        hessians[:, size:, :size] = coupling.swapaxes(1, 2)
        grams = self._fixed_grams
        hessians[:, size:, size:] = self.compute_grams(weights) if grams is None else grams
        return Linearization(self.reconstruct_samples(coefficients), weights, jacobians, hessians)

    def build_equations(
        self,
        linearization: Linearization,
        residuals: np.ndarray,
        weights: np.ndarray,
        prior_offsets: np.ndarray,
    ) -> NormalEquations:
        """Return the normal equations. `prior_offsets` are the steps from the prior means."""
        weighted = residuals * weights
        motion_part = -(linearization.jacobians @ weighted[..., None])[..., 0]
        coefficient_part = self._correlate_with_bases(weighted)
        gradients = np.concatenate([motion_part, coefficient_part], 1, dtype=float)
        hessians = linearization.hessians.copy()
        diagonals = np.einsum("nii->ni", hessians)
        if self._priors is None:
            motion_diagonals = diagonals[:, : self.warp.size]
            motion_diagonals += DAMPING * motion_diagonals.mean(1, keepdims=True) + 1e-6
        else:
            variance = np.vecdot(weighted, residuals) + MIN_DEVIATION**2 * weights.sum(1) + 1e-6
            variance *= SAMPLES_PER_OBSERVATION / weights.shape[1]
            prior_weights = variance[:, None] / self._priors**2
            diagonals += prior_weights
            gradients -= prior_weights * prior_offsets
        return NormalEquations(hessians, gradients)

    def refine_parameters(
        self,
        level: Level,
        indices: np.ndarray,
        start: Parameters,
        annealing: Sequence[float],
        prior_mean: Parameters | None = None,
        linearization: Linearization | None = None,
        tolerance: float = STEP_TOLERANCE,
    ) -> Solution:
        """Take one step per scale factor in `annealing`, or until all are shorter than `tolerance`.

        `prior_mean` defaults to `start`. An earlier `linearization` is reused while it is valid.
        """
        warp, parameters = self.warp, start
        prior_offsets = np.zeros((len(indices), warp.size + start.coefficients.shape[1]))
        if prior_mean is not None:
            prior_offsets = warp.compute_steps(prior_mean, start)
        for factor in annealing:
            samples = level.sample_images(indices, parameters.transform, parameters.bend)
            reconstructions = self.reconstruct_samples(parameters.coefficients)
            residuals = samples.values - reconstructions
            robust_weights = self.outlier_model.compute_weights(residuals, samples.valid, factor)
            weights = robust_weights * warp.grid.motion_weights
            if linearization is None or not linearization.is_valid_for(reconstructions, weights):
                linearization = self.linearize_cost(parameters.coefficients, weights)
            equations = self.build_equations(linearization, residuals, weights, prior_offsets)
            steps = warp.clip_steps(solve_systems(*equations))
            prior_offsets += steps
            parameters = warp.apply_steps(parameters, steps)
            if warp.measure_steps(steps).max() < tolerance:
                break
        assert linearization
        mean_squares = np.vecdot(residuals * weights, residuals) / (weights.sum(1) + 1e-6)
        return Solution(parameters, samples, robust_weights, mean_squares, linearization, steps)

    def refine_transforms(
        self, level: Level, indices: np.ndarray, transforms: np.ndarray, annealing: Sequence[float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Refine images without bends, in batches. Return the transforms and last step lengths."""
        transforms = transforms.copy()
        step_lengths = np.zeros(len(indices))
        for batch in iterate_batches(np.arange(len(indices)), self.warp.fields.size):
            samples = level.sample_images(indices[batch], transforms[batch])
            coefficients = self.project_samples(samples, annealing[0])
            start = Parameters(transforms[batch], np.zeros((len(batch), 0)), coefficients)
            solution = self.refine_parameters(level, indices[batch], start, annealing)
            transforms[batch] = solution.parameters.transform
            step_lengths[batch] = self.warp.measure_steps(solution.steps)
        return transforms, step_lengths

    @cached_property
    def _gradients(self) -> list[tuple[list[np.ndarray], np.ndarray | None]]:
        """For x and for y: the spatial gradients of the bases, and of the mean."""
        grid = self.warp.grid
        blocks = [grid.compute_gradients(basis, region) for basis, region, _ in self._blocks]
        mean_gradients = [None, None]
        if self._mean is not None:
            mean_gradients = list(grid.compute_gradients(self._mean[None], slice(0, grid.size)))
        return [([block[axis] for block in blocks], mean_gradients[axis]) for axis in range(2)]

    def _combine_bases(
        self, coefficients: np.ndarray, bases: Sequence[np.ndarray], offset: np.ndarray | None
    ) -> np.ndarray:
        coefficients = coefficients.astype(np.float32)
        pairs = zip(self.columns, bases, strict=True)
        rows = join_columns([np.dot(coefficients[:, columns], basis) for columns, basis in pairs])
        if offset is not None:
            rows += offset
        return rows

    def _correlate_with_bases(self, rows: np.ndarray) -> np.ndarray:
        return join_columns([rows[:, region] @ basis.T for basis, region, _ in self._blocks])

    def _solve_coefficients(self, centered: np.ndarray, weights: np.ndarray) -> np.ndarray:
        blocks = [
            solve_coefficients(centered[:, region], weights[:, region], basis)
            for basis, region, _ in self._blocks
        ]
        return join_columns(blocks)


def join_columns(blocks: list[np.ndarray]) -> np.ndarray:
    """Like `np.hstack`, but without copying a single block."""
    return blocks[0] if len(blocks) == 1 else np.hstack(blocks)


def _to_slices(sizes: list[int]) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]
