"""Robust deterministic learning (section 4.2): alternating updates of bases and motion."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mien.subspace.factorization import (
    PixelOutlierModel,
    compute_principal_axes,
    compute_quantile,
    compute_robust_weights,
    compute_weighted_grams,
    compute_weighted_mean,
    estimate_deviations,
    solve_basis,
    solve_coefficients,
    solve_systems,
    subsample_evenly,
)
from mien.subspace.grid import Grid
from mien.subspace.pyramid import Level, Samples, iterate_batches
from mien.subspace.solver import NormalEquations, Parameters, Solver, Warp, join_columns

STEP_TOLERANCE = 0.15  # in grid steps
MAX_ENERGY_FRACTION = 0.9995  # further basis vectors would only absorb residual misalignment
MAX_TRAINING_IMAGES = 500
MAX_TRAINING_SAMPLES = 12 << 20

type _Batch = tuple[np.ndarray, np.ndarray, NormalEquations]  # image indices, coefficients, system


class Dynamics(NamedTuple):
    """The weights of the temporal smoothness terms, relative to a typical frame's data term."""

    motion: float = 0
    appearance: float = 0


NO_DYNAMICS = Dynamics()


def _compute_couplings(hessians: np.ndarray, changes: np.ndarray, strength: float) -> np.ndarray:
    """Return the penalty matrix for each of the (frames - 1, unknowns) `changes`."""
    traces = np.trace(hessians, axis1=1, axis2=2)
    typical_hessian = hessians[traces >= np.median(traces)].mean(0)
    squared_norms = np.einsum("ti,ij,tj->t", changes, typical_hessian, changes)
    return strength * _compute_change_weights(squared_norms)[:, None, None] * typical_hessian


def _compute_change_weights(squared_norms: np.ndarray) -> np.ndarray:
    """Return Cauchy weights at 3 times the median change, which preserve discontinuities."""
    squared_scale = 9 * np.median(squared_norms) + 1e-12 if len(squared_norms) else 1
    return np.maximum(squared_scale / (squared_scale + squared_norms), 1e-3)


def solve_coupled_steps(
    hessians: np.ndarray, gradients: np.ndarray, couplings: np.ndarray, changes: np.ndarray
) -> np.ndarray:
    """Solve the normal equations of all frames jointly, with `couplings` between adjacent frames.

    `changes` is (frames - 1, unknowns): the differences between adjacent frames before the step.
    """
    frame_count, unknown_count = gradients.shape
    diagonal = hessians + 1e-9 * np.eye(unknown_count)
    diagonal[1:] += couplings
    diagonal[:-1] += couplings
    penalty_gradients = np.einsum("tij,tj->ti", couplings, changes)
    steps = gradients.astype(float)
    steps[1:] -= penalty_gradients
    steps[:-1] += penalty_gradients
    # The system is block tridiagonal: forward elimination, then back substitution.
    multipliers = np.empty_like(couplings)
    for frame in range(frame_count - 1):
        inverse = np.linalg.inv(diagonal[frame])
        multipliers[frame] = inverse @ couplings[frame]
        steps[frame] = inverse @ steps[frame]
        diagonal[frame + 1] -= couplings[frame] @ multipliers[frame]
        steps[frame + 1] += couplings[frame] @ steps[frame]
    steps[-1] = np.linalg.solve(diagonal[-1], steps[-1])
    for frame in reversed(range(frame_count - 1)):
        steps[frame] += multipliers[frame] @ steps[frame + 1]
    return steps


def smooth_coefficients(coefficients: np.ndarray, grams: np.ndarray, strength: float) -> np.ndarray:
    """Minimize the cost with dynamics, given each frame's optimal `coefficients` and B' W B."""
    smoothed = coefficients
    for _ in range(2):  # a missing frame counts as two discontinuities until it is interpolated
        changes = np.diff(smoothed, axis=0)
        gradients = np.einsum("tij,tj->ti", grams, coefficients - smoothed)
        couplings = _compute_couplings(grams, changes, strength)
        smoothed = smoothed + solve_coupled_steps(grams, gradients, couplings, changes)
    return smoothed.astype(np.float32)


def smooth_rows(rows: np.ndarray, strength: float) -> np.ndarray:
    """Return rows whose principal axes are the basis that minimizes the cost with dynamics.

    At the optimal coefficients, a basis B reduces the cost by the trace of B D' (I + L)^-1 D B',
    where L is the Laplacian of the couplings. This attenuates high temporal frequencies.
    """
    changes = np.diff(rows, axis=0)
    couplings = strength * _compute_change_weights(np.vecdot(changes, changes))
    difference_operator = np.diff(np.eye(len(rows)), axis=0)
    laplacian = difference_operator.T @ (couplings[:, None] * difference_operator)
    cholesky_factor = np.linalg.cholesky(np.eye(len(rows)) + laplacian)
    return np.linalg.inv(cholesky_factor).astype(np.float32) @ rows


@dataclass(frozen=True)
class Registration:
    """The current motion estimate of each image."""

    transforms: np.ndarray
    initial: np.ndarray  # the transforms that define the frame of reference
    matched: np.ndarray  # only these images contribute to the bases and the frame of reference
    reference: int | None  # the image that keeps its initial transform; None fixes the mean warp
    step_lengths: np.ndarray  # of the last iteration, in grid steps
    bends: np.ndarray  # (images, bends of the grid)

    @classmethod
    def from_initial(cls, initial: np.ndarray, bends: np.ndarray | None = None) -> Self:
        """Return the state in which every image is matched and has its `initial` transform."""
        count = len(initial)
        bends = np.zeros((count, 0)) if bends is None else bends
        return cls(initial, initial, np.ones(count, bool), None, np.zeros(count), bends)

    def remove_drift(self, grid: Grid, dof: int) -> Self:
        """Remove the motion common to all images, or the set would converge on a uniform patch."""
        if not self.matched.any():
            return self
        anchors = np.flatnonzero(self.matched)
        if self.reference is not None and self.matched[self.reference]:
            anchors = np.array([self.reference])
        drift = grid.compute_motion(self.initial[anchors], self.transforms[anchors], dof).mean(0)
        return replace(self, transforms=grid.compose_motion(self.transforms, -drift))

    def reset_unmatched(self) -> Self:
        """Return the state in which unmatched images have their initial transforms."""
        transforms = np.where(self.matched[:, None, None], self.transforms, self.initial)
        return replace(self, transforms=transforms)

    def select_training_indices(self, grid: Grid) -> np.ndarray:
        """Return the matched images that the bases are learned from, within the memory limit."""
        max_count = min(MAX_TRAINING_IMAGES, max(16, MAX_TRAINING_SAMPLES // grid.size))
        return subsample_evenly(np.flatnonzero(self.matched), max_count)

    def sample_images(self, level: Level, indices: np.ndarray) -> Samples:
        """Sample the images at `indices` under their current motion."""
        return level.sample_images(indices, self.transforms[indices], self.bends[indices])

    def to_parameters(self) -> Parameters:
        """Return the motion as `Parameters` with no coefficients."""
        return Parameters(self.transforms, self.bends, np.zeros((len(self.bends), 0)))


class Priors(NamedTuple):
    """A Gaussian prior on motion: each image's mean, and each parameter's standard deviation."""

    mean: Registration
    deviations: np.ndarray


class RobustFactors:
    """The basis, coefficients, robust weights and robust scale of one region.

    A nonzero `dynamics` weights the appearance smoothness term, for images in time order.
    """

    def __init__(self, samples: Samples, dynamics: float = 0) -> None:
        self.basis = compute_weighted_mean(*samples)[None]
        self.weights = samples.valid
        self.coefficients = np.ones((len(samples.values), 1), np.float32)
        self.scale = np.ones(self.basis.shape[1], np.float32)
        self._rank = 1
        self._dynamics = dynamics

    def run_iteration(self, samples: Samples, rank: int, scale_factor: float | None) -> None:
        """Update the coefficients, scale, weights and basis, in that order.

        The scale becomes `scale_factor` robust standard deviations. None leaves it unchanged.
        """
        values, valid = samples
        self.coefficients = solve_coefficients(values, self.weights * valid, self.basis)
        if rank > self._rank:
            self._increase_rank(samples, rank, scale_factor)
        if self._dynamics:
            grams = compute_weighted_grams(self.weights * valid, self.basis)
            self.coefficients = smooth_coefficients(self.coefficients, grams, self._dynamics)
        self._update_weights(samples, scale_factor)
        self.basis = solve_basis(values, self.weights, self.coefficients, self.basis)

    def _update_weights(self, samples: Samples, scale_factor: float | None) -> np.ndarray:
        residuals = samples.values - np.dot(self.coefficients, self.basis)
        if scale_factor is not None:
            self.scale = scale_factor * estimate_deviations(residuals, samples.valid)
        self.weights = compute_robust_weights(residuals, self.scale, samples.valid)
        return residuals

    def _increase_rank(self, samples: Samples, rank: int, scale_factor: float | None) -> None:
        """Reinitialize by PCA, with outliers and missing samples imputed from the current fit."""
        self._rank = rank
        residuals = self._update_weights(samples, scale_factor)
        imputed = samples.values - residuals * (1 - self.weights * self.scale**2)
        axes, _ = compute_principal_axes(imputed, rank, MAX_ENERGY_FRACTION)
        if len(axes):
            self.basis = axes
            self.coefficients = imputed @ axes.T


def split_by_region(samples: Samples, grid: Grid) -> list[Samples]:
    """Return a view of `samples` for each region of `grid`."""
    return [Samples(samples.values[:, region], samples.valid[:, region]) for region in grid.regions]


def register_images(
    level: Level,
    state: Registration,
    dof: int,
    schedule: Sequence[tuple[int, float]],
    max_extra_iterations: int = 0,
    dynamics: Dynamics = NO_DYNAMICS,
    momentum: float = 0,
    priors: Priors | None = None,
) -> Registration:
    """Iterate once per (rank, scale factor) of `schedule`. Repeat the last until convergence."""
    grid, image_count = level.grid, len(state.transforms)
    warp = Warp(grid, dof)
    training_indices = state.select_training_indices(grid)
    factors: list[RobustFactors] = []
    steps = np.zeros((image_count, warp.size))
    full_schedule = [*schedule, *[schedule[-1]] * max_extra_iterations]
    for iteration, (rank, scale_factor) in enumerate(full_schedule, 1):
        samples = state.sample_images(level, training_indices)
        regions = split_by_region(samples, grid)
        if not factors:  # subsampling in time weakens the correlation of adjacent images
            strength = dynamics.appearance * len(training_indices) / image_count
            factors = [RobustFactors(region, strength) for region in regions]
        for factor, region in zip(factors, regions, strict=True):
            factor.run_iteration(region, rank, scale_factor)

        equation_batches = _iterate_equations(warp, level, state, samples, factors, priors)
        newton_steps = _solve_motion_steps(warp, state, equation_batches, dynamics)
        # The bases partly absorb motion that correlates with lighting, so it converges slowly.
        same_direction = np.vecdot(newton_steps, steps)[:, None] > 0
        steps = warp.clip_steps(newton_steps + np.where(same_direction, momentum * steps, 0))
        motion = warp.apply_steps(state.to_parameters(), steps)
        lengths = warp.measure_steps(newton_steps)
        state = replace(state, transforms=motion.transform, bends=motion.bend, step_lengths=lengths)
        state = state.remove_drift(grid, dof)
        is_last_stage = iteration >= len(schedule)
        if is_last_stage and compute_quantile(lengths[state.matched], 0.98) < STEP_TOLERANCE:
            break
    return state


def _iterate_equations(
    warp: Warp,
    level: Level,
    state: Registration,
    training_samples: Samples,
    factors: list[RobustFactors],
    priors: Priors | None,
) -> Iterator[_Batch]:
    """Yield the normal equations of all images in batches, starting with the training images."""
    bases = [factor.basis for factor in factors]
    image_count, rank = len(state.transforms), sum(map(len, bases))
    outlier_model = PixelOutlierModel(np.hstack([factor.scale for factor in factors]))
    deviations = np.r_[priors.deviations, np.full(rank, np.inf)] if priors else None
    solver = Solver(warp, bases, outlier_model, priors=deviations)
    offsets = np.zeros((image_count, warp.size + rank))
    if priors:
        offsets[:, : warp.size] = warp.compute_steps(
            priors.mean.to_parameters(), state.to_parameters()
        )

    def build_batch(
        indices: np.ndarray, values: np.ndarray, coefficients: np.ndarray, weights: np.ndarray
    ) -> _Batch:
        weights = weights * warp.grid.motion_weights
        linearization = solver.linearize_cost(coefficients, weights)
        residuals = values - linearization.reconstructions
        equations = solver.build_equations(linearization, residuals, weights, offsets[indices])
        return indices, coefficients, equations

    training_indices = state.select_training_indices(warp.grid)
    coefficients = join_columns([factor.coefficients for factor in factors])
    weights = join_columns([factor.weights for factor in factors])
    for rows in iterate_batches(np.arange(len(training_indices)), warp.fields.size):
        values = training_samples.values[rows]
        yield build_batch(training_indices[rows], values, coefficients[rows], weights[rows])
    for indices in iterate_batches(
        np.delete(np.arange(image_count), training_indices), warp.fields.size
    ):
        values, valid = samples = state.sample_images(level, indices)
        coefficients = solver.project_samples(samples)
        residuals = values - solver.reconstruct_samples(coefficients)
        weights = outlier_model.compute_weights(residuals, valid, 1)
        yield build_batch(indices, values, coefficients, weights)


def _solve_motion_steps(
    warp: Warp, state: Registration, equation_batches: Iterator[_Batch], dynamics: Dynamics
) -> np.ndarray:
    """Solve the equations of each image independently, or jointly if there are `dynamics`."""
    if not any(dynamics):
        steps = np.empty((len(state.transforms), warp.size))
        for indices, _, equations in equation_batches:
            steps[indices] = solve_systems(*equations)[:, : warp.size]
        return steps
    rows = ((indices, block, *equations) for indices, block, equations in equation_batches)
    order, *columns = map(np.concatenate, zip(*rows, strict=True))
    coefficients, hessians, gradients = (column[np.argsort(order)] for column in columns)
    if dynamics.motion:  # unmatched images are interpolated from their neighbors
        hessians[~state.matched] = 0
        gradients[~state.matched] = 0
    current = Parameters(state.transforms, state.bends, coefficients)
    changes = warp.compute_steps(current[:-1], current[1:])
    couplings = np.zeros_like(hessians[1:])
    for block, strength in zip((slice(warp.size), slice(warp.size, None)), dynamics, strict=True):
        diagonal_block = np.s_[:, block, block]
        couplings[diagonal_block] = _compute_couplings(
            hessians[diagonal_block], changes[:, block], strength
        )
    return solve_coupled_steps(hessians, gradients, couplings, changes)[:, : warp.size]
