"""Robust weighted factorization (equation 5): values = coefficients @ basis.

`values`, `residuals`, `weights` and `valid` are (images, samples), and `basis` is (rank, samples).
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import cv2
import numpy as np

MAX_SCALE_IMAGES = 40
MIN_DEVIATION = 0.01  # as a fraction of `Tone.std`
RIDGE = 1e-5
MAX_GRAM_ELEMENTS = 1 << 22

TILE_SIZE = 4  # in pixels; the pixels of a tile have one weight
TILE_BATCH_SIZE = 32  # in images
MOMENT_CHUNK_SIZE = 4096  # in samples; the product fits in the CPU cache
TILE_RIDGE = 0.2  # in images


class OutlierModel(Protocol):
    """A weighting of residuals that separates inliers from outliers."""

    def compute_weights(
        self, residuals: np.ndarray, valid: np.ndarray, scale_factor: float
    ) -> np.ndarray:
        """Return the weights of `residuals`, with the robust scale multiplied by `scale_factor`."""


class PixelOutlierModel(NamedTuple):
    """The paper's outlier model: each sample is weighted independently, with its own `scale`."""

    scale: np.ndarray

    def compute_weights(
        self, residuals: np.ndarray, valid: np.ndarray, scale_factor: float
    ) -> np.ndarray:
        """Implement `OutlierModel`."""
        return compute_robust_weights(residuals, scale_factor * self.scale, valid)


def compute_quantile(values: np.ndarray, fraction: float = 0.5) -> float:
    """Return a quantile without interpolation. `np.quantile` triggers a slow import."""
    return float(np.sort(values)[int(fraction * len(values))])


def compute_robust_weights(
    residuals: np.ndarray, scale: np.ndarray, valid: np.ndarray
) -> np.ndarray:
    """Return the Geman-McClure IRLS weights psi(e) / 2e, which range from 0 to 1 / scale**2."""
    weights = np.square(residuals)
    weights += scale**2
    np.divide(scale, weights, out=weights)
    weights *= weights
    weights *= valid
    return weights


def estimate_deviations(residuals: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Estimate the standard deviation of each sample from its median absolute residual.

    The mean over all samples is a lower bound, or a uniform background would dominate the motion.
    """
    stride = -(-len(residuals) // MAX_SCALE_IMAGES)
    is_valid = valid[::stride] > 0
    magnitudes = np.where(is_valid, np.abs(residuals[::stride]), np.inf).T.copy()
    magnitudes.sort()
    counts = is_valid.sum(0)
    medians = np.where(counts > 0, magnitudes[np.arange(len(magnitudes)), counts // 2], 0)
    deviations = 1.4826 * medians
    lower_bound = max(deviations.sum() / max(np.count_nonzero(counts), 1), MIN_DEVIATION)
    return np.maximum(deviations, lower_bound).astype(np.float32)


def compute_weighted_grams(weights: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return B' W B for each image, with a small ridge that keeps blank images solvable."""
    rank = len(basis)
    if len(weights) < rank or rank**2 * basis.shape[1] > 4 * MAX_GRAM_ELEMENTS:
        grams = np.array([(basis * row) @ basis.T for row in weights], float)
    else:
        grams = _sum_pair_products(basis, weights).transpose(2, 0, 1).astype(float)
    diagonal = np.arange(rank)
    grams[:, diagonal, diagonal] = grams[:, diagonal, diagonal] * (1 + RIDGE) + 1e-12
    return grams


def solve_coefficients(values: np.ndarray, weights: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Solve (B' W B) c = B' W d for each image."""
    moments = (weights * values) @ basis.T
    return solve_systems(compute_weighted_grams(weights, basis), moments).astype(np.float32)


def solve_basis(
    values: np.ndarray, weights: np.ndarray, coefficients: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    """Solve (C W C') b = C W d for each sample, damped towards the previous `basis`."""
    rank = len(basis)
    solution = np.empty_like(basis)
    chunk_size = MAX_GRAM_ELEMENTS // max(rank, 1) ** 2
    mean_squares = np.square(coefficients).mean(0)[:, None]
    for start in range(0, basis.shape[1], chunk_size):
        chunk = slice(start, start + chunk_size)
        damping = 1e-3 * mean_squares * weights[:, chunk].sum(0) + 1e-10
        grams = _sum_pair_products(coefficients.T, weights[:, chunk].T)
        grams[np.arange(rank), np.arange(rank)] += damping
        moments = coefficients.T @ (weights[:, chunk] * values[:, chunk])
        solution[:, chunk] = _solve_by_elimination(grams, moments + damping * basis[:, chunk])
    return solution


def solve_systems(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Solve a stack of linear systems."""
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]


def compute_principal_axes(
    values: np.ndarray, rank: int, energy_fraction: float | None = None, discarded_energy: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `rank` orthonormal rows that best span `values`, and the energy along each.

    Stop once they hold `energy_fraction` of the total energy, which includes `discarded_energy`.
    """
    energies, eigenvectors = np.linalg.eigh((values @ values.T).astype(float))
    energies, eigenvectors = energies[::-1], eigenvectors.T[::-1]
    if energy_fraction is not None:
        target_energy = energy_fraction * (energies.sum() + discarded_energy)
        rank = min(rank, int(np.searchsorted(np.cumsum(energies), target_energy)) + 1)
    energies, eigenvectors = energies[:rank], eigenvectors[:rank]
    nonzero = energies > max(1e-6 * energies.max(initial=0), 1e-9 * values.size)
    axes = (eigenvectors[nonzero] / np.sqrt(energies[nonzero, None])).astype(np.float32) @ values
    return axes, energies[nonzero]


def compute_weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of each sample over the images."""
    return (values * weights).sum(0) / (weights.sum(0) + np.float32(1e-10))


def _sum_pair_products(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (rank, rank, len(weights)): the weighted inner products of all pairs of `rows`."""
    first, second = np.triu_indices(len(rows))
    pair_indices = np.empty((len(rows), len(rows)), int)
    pair_indices[first, second] = pair_indices[second, first] = np.arange(len(first))
    return ((rows[first] * rows[second]) @ weights.T)[pair_indices]


def _solve_by_elimination(grams: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Solve (rank, rank, samples) positive definite systems in place. LAPACK would loop."""
    for pivot in range(len(vectors)):
        ratios = grams[pivot, pivot + 1 :] / grams[pivot, pivot]
        for row, ratio in enumerate(ratios, pivot + 1):
            grams[row, row:] -= ratio * grams[pivot, row:]
        vectors[pivot + 1 :] -= ratios * vectors[pivot]
    for pivot in reversed(range(len(vectors))):
        vectors[pivot] -= (grams[pivot, pivot + 1 :] * vectors[pivot + 1 :]).sum(0)
        vectors[pivot] /= grams[pivot, pivot]
    return vectors


class TiledBasis:
    """Solves (C W C' + ridge) b = C W d for a stream of images that does not fit in memory.

    `weighted_images` yields (height, width, 3) images with their (height, width) weights.
    `coefficients` has one row per image, and a first column of ones for the mean.
    """

    def __init__(
        self, weighted_images: Iterable[tuple[np.ndarray, np.ndarray]], coefficients: np.ndarray
    ) -> None:
        self._coefficients = coefficients
        tile_weights, kernel = [], np.ones((TILE_SIZE, TILE_SIZE), np.uint8)
        for row, (image, weights) in enumerate(weighted_images):
            if not row:
                self._shape = image.shape
                self._moments = np.zeros((coefficients.shape[1], image.size), np.float32)  # C W d
                batch = np.empty((TILE_BATCH_SIZE, *image.shape), np.float32)
            tiles = cv2.erode(weights, kernel, anchor=(0, 0))[::TILE_SIZE, ::TILE_SIZE].copy()
            tile_weights.append(tiles)
            position = row % TILE_BATCH_SIZE
            batch[position] = image
            if tiles.min() < 1:
                repeated = tiles.repeat(3 * TILE_SIZE, 1).repeat(TILE_SIZE, 0)
                flat = batch[position].reshape(len(image), -1)
                flat *= repeated[: flat.shape[0], : flat.shape[1]]
            if position == TILE_BATCH_SIZE - 1 or row == len(coefficients) - 1:
                self._add_moments(coefficients[row - position : row + 1], batch[: position + 1])
        self._weights = np.array(tile_weights)

    def _add_moments(self, coefficients: np.ndarray, weighted_images: np.ndarray) -> None:
        values = weighted_images.reshape(len(coefficients), -1)
        for start in range(0, values.shape[1], MOMENT_CHUNK_SIZE):
            chunk = slice(start, start + MOMENT_CHUNK_SIZE)
            self._moments[:, chunk] += coefficients.T @ values[:, chunk]

    def solve_images(self, columns: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return the basis images for the coefficient `columns`, in the tiles under `mask`."""
        tile_mask = _to_tiles(mask[None, ..., None])[0].any(2)
        coefficients = self._coefficients[:, columns]
        ridge = np.diag(np.where(columns == 0, 0, TILE_RIDGE))
        all_moments = self._moments.reshape(-1, *self._shape)
        basis = np.zeros((len(columns), *self._shape), np.float32)
        for row in np.flatnonzero(tile_mask.any(1)):
            band = slice(row * TILE_SIZE, (row + 1) * TILE_SIZE)
            tiles = _to_tiles(all_moments[columns, band])[:, 0].swapaxes(0, 1)
            weights = self._weights[:, row, tile_mask[row]]
            grams = _sum_pair_products(coefficients.T, weights.T).transpose(2, 0, 1)
            solution = np.zeros(tiles.shape, np.float32)
            inverses = np.linalg.inv(grams + ridge).astype(np.float32)
            solution[tile_mask[row]] = inverses @ tiles[tile_mask[row]]
            pixels = solution.reshape(len(tiles), len(columns), TILE_SIZE, -1).transpose(1, 2, 0, 3)
            target = basis[:, band]
            pixels = pixels.reshape(len(columns), TILE_SIZE, -1, 3)
            target[:] = pixels[:, : target.shape[1], : target.shape[2]]
        return basis


def solve_blended_modes(
    weighted_images: Iterable[tuple[np.ndarray, np.ndarray]],
    coefficient_blocks: list[np.ndarray],
    blend_weights: np.ndarray,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the mean image and the modes of each block, blended between the regions.

    `coefficient_blocks` holds the shared coefficients, followed by those of each region.
    """
    intercept = np.ones((len(coefficient_blocks[0]), 1), np.float32)
    coefficients = np.hstack([intercept, *coefficient_blocks])
    basis = TiledBasis(weighted_images, coefficients)
    ends = np.cumsum([block.shape[1] for block in coefficient_blocks])
    shared_columns, *region_columns = np.split(np.arange(coefficients.shape[1]), 1 + ends[:-1])
    mean = basis.solve_images(shared_columns[:1], np.ones(blend_weights.shape[1:], bool))
    mean *= 1 - blend_weights.sum(0)[..., None]
    shared_modes = np.zeros((len(shared_columns) - 1, *mean.shape[1:]), np.float32)
    region_modes = []
    for columns, alpha in zip(region_columns, blend_weights, strict=True):
        modes = basis.solve_images(np.r_[shared_columns, columns], alpha > 1e-3)
        modes *= alpha[..., None].repeat(3, 2)
        mean += modes[:1]
        shared_modes += modes[1 : len(shared_columns)]
        region_modes.append(modes[len(shared_columns) :])
    return mean[0], [shared_modes, *region_modes]


def _to_tiles(images: np.ndarray) -> np.ndarray:
    """Convert (images, height, width, channels) to (images, rows, columns, samples per tile)."""
    count, height, width, channels = images.shape
    padding = (0, 0), (0, -height % TILE_SIZE), (0, -width % TILE_SIZE), (0, 0)
    padded = np.pad(images, padding, "edge")
    rows, columns = padded.shape[1] // TILE_SIZE, padded.shape[2] // TILE_SIZE
    tiles = padded.reshape(count, rows, TILE_SIZE, columns, TILE_SIZE * channels).swapaxes(2, 3)
    return tiles.reshape(count, rows, columns, -1)


def compute_max_rank(image_count: int) -> int:
    """Return the highest rank at which no basis vector overfits a single image."""
    return max(1, image_count // 5)


def subsample_evenly(indices: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced elements of `indices`."""
    return indices[np.linspace(0, len(indices) - 1, min(count, len(indices))).round().astype(int)]


def select_diverse_rows(features: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Select `count` rows: half evenly spaced, and the remainder by farthest-point sampling.

    Return their sorted indices, and for each row the position of its nearest selected row.
    """
    all_rows = np.arange(len(features))
    if len(features) <= count:
        return all_rows, all_rows
    even_rows = subsample_evenly(all_rows, count // 2).tolist()
    selected: list[int] = []
    min_distances, nearest = np.full(len(features), np.inf), np.zeros(len(features), int)
    while len(selected) < count:
        selected.append(row := even_rows.pop() if even_rows else int(min_distances.argmax()))
        distances = np.square(features - features[row]).sum(1)
        distances[row] = -1
        nearest[distances < min_distances] = row
        min_distances = np.minimum(min_distances, distances)
    return np.sort(selected), np.searchsorted(np.sort(selected), nearest)
