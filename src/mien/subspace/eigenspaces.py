"""Learning of eigenspaces from registered images: independent, incremental or modular."""

import numpy as np

from mien.subspace.factorization import (
    compute_max_rank,
    compute_principal_axes,
    compute_weighted_mean,
    estimate_deviations,
    solve_basis,
    solve_coefficients,
)
from mien.subspace.grid import Grid
from mien.subspace.inputs import MAX_RANK, Settings
from mien.subspace.model import Eigenspace, Subspace
from mien.subspace.pyramid import Level, Samples, Tone
from mien.subspace.registration import Registration, RobustFactors, smooth_rows, split_by_region

MIN_IMPUTATION_RANK = 8
MIN_WEIGHT = 0.03  # occluded samples are set to the mean, with this weight


def learn_eigenspaces(
    level: Level, state: Registration, tone: Tone, settings: Settings, prior: Subspace | None
) -> tuple[Eigenspace, ...]:
    """Learn from the training images of `state`, merged with the statistics of a `prior` model."""
    indices = state.select_training_indices(level.grid)
    regions = split_by_region(state.sample_images(level, indices), level.grid)
    dynamics = settings.appearance_dynamics * len(indices) / len(state.transforms)
    spaces = []
    for index, rank in enumerate(settings.ranks(len(regions))):
        previous = (prior.regions[index], prior.count) if prior else (None, 0)
        spaces.append(_learn_eigenspace(regions[index], tone, rank, settings, dynamics, *previous))
    return tuple(spaces)


def _learn_eigenspace(
    samples: Samples,
    tone: Tone,
    rank: int | None,
    settings: Settings,
    dynamics: float,
    prior: Eigenspace | None,
    prior_count: int,
) -> Eigenspace:
    scale_factor = settings.outlier_deviations
    values, scale = _impute_outliers(samples, max(rank or 0, MIN_IMPUTATION_RANK), scale_factor)
    count = len(values) + prior_count
    new_fraction = len(values) / count
    mean = values.mean(0)
    if prior is not None:
        prior_mean = (prior.mean - tone.mean) / tone.std
        unobserved = ~samples.valid.any(0)
        mean[unobserved] = values[:, unobserved] = prior_mean[unobserved]
    values -= mean
    rows = smooth_rows(values, dynamics) if dynamics else values
    discarded_energy = 0.0
    if prior is not None:
        # The prior images enter as rows with the same scatter matrix, plus one for the mean offset.
        scatter = np.sqrt(prior_count * prior.variances)[:, None] / tone.std * prior.basis
        mean_offset = (prior_count * new_fraction) ** 0.5 * (mean - prior_mean)
        rows = np.vstack([rows, scatter, mean_offset], dtype=np.float32)
        discarded_variance = prior.total_variance - float(prior.variances.sum())
        discarded_energy = prior_count * discarded_variance / tone.std**2
        mean = prior_mean + new_fraction * (mean - prior_mean)
    if rank is None:
        axes, energies = compute_principal_axes(rows, MAX_RANK, settings.energy, discarded_energy)
    else:
        axes, energies = compute_principal_axes(rows, rank)
    deviations = estimate_deviations(values - (values @ axes.T) @ axes, samples.valid)
    scale = tone.std * np.maximum(scale, scale_factor * deviations)
    if prior is not None:
        scale = np.sqrt(new_fraction * scale**2 + (1 - new_fraction) * prior.scale**2)
    to_variance = tone.std**2 / count
    return Eigenspace(
        mean=mean * tone.std + tone.mean,
        basis=axes,
        variances=(energies * to_variance).astype(np.float32),
        total_variance=(float(np.vecdot(rows, rows).sum()) + discarded_energy) * to_variance,
        scale=scale,
    )


def _impute_outliers(
    samples: Samples, rank: int, scale_factor: float
) -> tuple[np.ndarray, np.ndarray]:
    """Replace outliers and missing samples by a robust fit, so that no occluder becomes a mode."""
    factors = RobustFactors(samples)
    rank = min(rank, compute_max_rank(len(samples.values)))
    for current_rank in (min(3, rank), rank):
        factors.run_iteration(samples, current_rank, scale_factor)
    fit = np.dot(factors.coefficients, factors.basis)
    inlier_weights = np.minimum(2 * (factors.weights * factors.scale**2), 1)
    return fit + inlier_weights * (samples.values - fit), factors.scale


def fit_modular_coefficients(
    grid: Grid,
    values: np.ndarray,
    weights: np.ndarray,
    energy: float,
    total_rank: int | None = None,
    shared_rank: int = 0,
) -> list[np.ndarray]:
    """Return the shared coefficients of registered images, followed by those of each region.

    Each block is (images, rank) and whitened. A region retains the fraction `energy` of its
    variance, unless `total_rank` is given: that is allocated by relative reduction of the error.
    """
    count = len(values)
    centered = (values - compute_weighted_mean(values, weights)) * weights
    weights = np.maximum(weights, MIN_WEIGHT)
    for region, region_weight in zip(grid.regions, grid.region_weights, strict=True):
        centered[:, region] *= region_weight / (region.stop - region.start) ** 0.5  # size-invariant
    shared = np.zeros((count, 0), np.float32)
    if shared_rank:
        axes, _ = compute_principal_axes(centered, min(shared_rank, total_rank or shared_rank))
        shared = _fit_whitened_coefficients(centered, weights, axes)
    residuals = centered - shared @ (shared.T @ centered / count)

    bases, gains, ranks = [], [], []
    for region, region_weight in zip(grid.regions, grid.region_weights, strict=True):
        axes, energies = compute_principal_axes(
            residuals[:, region], min(MAX_RANK, 2 * compute_max_rank(count))
        )
        errors = np.square(residuals[:, region]).sum() - np.cumsum(energies) + energies
        bases.append(axes)
        gains.append(np.minimum.accumulate(region_weight * energies / np.maximum(errors, energies)))
        ranks.append(np.count_nonzero(errors > (1 - energy) * np.square(centered[:, region]).sum()))
    if total_rank is not None:
        region_indices = np.repeat(np.arange(len(gains)), [len(gain) for gain in gains])
        selected = np.argsort(-np.hstack(gains), kind="stable")[: total_rank - shared.shape[1]]
        ranks = list(np.bincount(region_indices[selected], minlength=len(gains)))
    blocks = [
        _fit_whitened_coefficients(residuals[:, region], weights[:, region], axes[:rank])
        for region, axes, rank in zip(grid.regions, bases, ranks, strict=True)
    ]
    return [shared, *blocks]


def _fit_whitened_coefficients(
    weighted_values: np.ndarray, weights: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    """Alternate the solves of equation 5, starting from the principal axes of `weighted_values`."""
    coefficients = weighted_values @ basis.T
    occluded = np.flatnonzero(weights.min(1) < 1)
    if len(occluded) and len(basis):
        values = weighted_values / weights
        coefficients[occluded] = solve_coefficients(values[occluded], weights[occluded], basis)
        basis = solve_basis(values, weights, coefficients, basis)
        coefficients[occluded] = solve_coefficients(values[occluded], weights[occluded], basis)
    # Convert the coefficients to the principal components of their reconstructions.
    orthonormal_coefficients = (coefficients - coefficients.mean(0)) @ np.linalg.qr(basis.T).R.T
    components = np.linalg.svd(orthonormal_coefficients, full_matrices=False)[0]
    return (components * len(components) ** 0.5).astype(np.float32)
