"""Sampling grids: the points of the aligned frame at which images are compared."""

from functools import cached_property
from itertools import pairwise
from typing import Self

import cv2
import numpy as np

from mien.subspace.warps import (
    Bends,
    build_pixel_grid,
    build_resize_transform,
    build_scaling,
    compute_corners,
    resample_image,
    to_matrices,
    to_parameters,
    warp_points,
)

MIN_SIDE = 8
CENTER_WEIGHT_SIGMA = 0.55  # in unit coordinates
MIN_CENTER_WEIGHT = 0.02

CHROMA_STRIDE = 7
# RGB to luminance and two chroma channels. The rows are orthonormal, so errors keep their norm.
RGB_TO_OPPONENT = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
RGB_TO_OPPONENT = RGB_TO_OPPONENT.astype(np.float32)
# Each chroma sample is weighted to compensate for the subsampling.
_TO_SAMPLES = (
    np.sqrt(np.array([[1], [CHROMA_STRIDE], [CHROMA_STRIDE]], np.float32)) * RGB_TO_OPPONENT
)


class Grid:
    """A regular grid of `shape` over the bounding box of (regions, height, width) `frame_masks`.

    An image on the grid is a row of *samples*, ordered by region, point and channel. Motion
    parameters use *unit* coordinates, which run from about -1 to 1 across the bounding box.
    `region_weights` weights each region in motion estimation.
    """

    def __init__(
        self,
        frame_masks: np.ndarray,
        shape: tuple[int, ...],
        channels: int = 1,
        bends: Bends | None = None,
        region_weights: np.ndarray | None = None,
    ) -> None:
        self.frame_masks = frame_masks
        self.shape = int(shape[0]), int(shape[1])
        self.channels = channels
        self.bends = bends or Bends.create_empty(frame_masks.shape[1:])
        self.region_weights = (
            np.ones(len(frame_masks)) if region_weights is None else region_weights
        )

        left, top, width, height = cv2.boundingRect(frame_masks.any(0).astype(np.uint8))
        self.to_frame = build_scaling(1, (left, top)) @ build_resize_transform(
            shape, (height, width)
        )
        self.step = float(np.sqrt(width * height / (shape[0] * shape[1])))
        self.corners = compute_corners((height, width)) + np.array([left, top])
        self.from_unit = build_scaling(np.hypot(width, height) / 8**0.5, self.corners.mean(0))
        self.to_unit = np.linalg.inv(self.from_unit)

        crops = frame_masks[:, top : top + height, left : left + width].astype(np.float32)
        resized = [
            cv2.resize(crop, self.shape[::-1], interpolation=cv2.INTER_AREA) for crop in crops
        ]
        self.masks = np.stack([coverage >= coverage.max() / 2 for coverage in resized])
        region_indices = [self._compute_flat_indices(np.flatnonzero(mask)) for mask in self.masks]
        boundaries = np.cumsum([0, *map(len, region_indices)]).tolist()
        self.regions = [slice(*pair) for pair in pairwise(boundaries)]
        self.size: int = boundaries[-1]
        # The index of each sample in a flattened image, with and without its channel axis.
        self.flat_indices = np.concatenate(region_indices)
        self.point_indices = self.flat_indices // channels

    def _compute_flat_indices(self, point_indices: np.ndarray) -> np.ndarray:
        return (self.channels * point_indices[:, None] + np.arange(self.channels)).ravel()

    @classmethod
    def from_masks(cls, frame_masks: np.ndarray, max_points: float, channels: int = 1) -> Self:
        """Return the finest grid of up to about `max_points` points, at least 1 pixel apart."""
        _, _, width, height = cv2.boundingRect(frame_masks.any(0).astype(np.uint8))
        step = max(1, np.sqrt(width * height / max_points))
        shape = tuple(max(round(side / step), min(side, MIN_SIDE)) for side in (height, width))
        return cls(frame_masks, shape, channels)

    @cached_property
    def frame_coordinates(self) -> np.ndarray:
        """(*shape, 2): the position of each point in the aligned frame."""
        return warp_points(build_pixel_grid(self.shape), self.to_frame).astype(np.float32)

    @cached_property
    def flows(self) -> np.ndarray:
        """(bends, 2 * points): the displacement of `frame_coordinates` by each bend."""
        coordinates = self.frame_coordinates
        return self.bends.sample_flows(coordinates).reshape(len(self.bends), coordinates.size)

    @cached_property
    def unit_coordinates(self) -> np.ndarray:
        """(samples, 2): the position of each sample in unit coordinates."""
        coordinates = self.frame_coordinates.reshape(-1, 2)[self.point_indices]
        return warp_points(coordinates, self.to_unit).astype(np.float32)

    @cached_property
    def motion_weights(self) -> np.ndarray:
        """(samples,): the weight of each sample in motion estimation.

        Without a mask it is a centered Gaussian, because the border shows hair and background.
        """
        if self.frame_masks.all():
            squared_radii = np.square(self.unit_coordinates).sum(1)
            return np.exp(-squared_radii / (2 * CENTER_WEIGHT_SIGMA**2)) + MIN_CENTER_WEIGHT
        sizes = [region.stop - region.start for region in self.regions]
        return self.region_weights.astype(np.float32).repeat(sizes)

    def gather_samples(self, images: np.ndarray) -> np.ndarray:
        """Convert (images, *shape, channels) to (images, samples)."""
        flat = images.reshape(len(images), self.masks[0].size * self.channels)
        if len(self.masks) == 1 and self.size == flat.shape[1]:
            return flat
        return flat.take(self.flat_indices, 1)

    def scatter_samples(self, rows: np.ndarray, region_index: int, fill: float) -> np.ndarray:
        """Convert (images, samples of one region) to (images, *shape, channels)."""
        flat = np.full((len(rows), self.masks[0].size * self.channels), fill, np.float32)
        flat[:, self.flat_indices[self.regions[region_index]]] = rows
        return flat.reshape(len(rows), *self.shape, self.channels)

    def render_frames(self, rows: np.ndarray) -> np.ndarray:
        """Convert (images, samples) to aligned frames: averaged in overlaps, NaN if unmasked."""
        layers = [
            self.scatter_samples(rows[:, region], index, 0)
            for index, region in enumerate(self.regions)
        ]
        from_frame = np.linalg.inv(self.to_frame)
        shape = self.frame_masks.shape[1:]
        coverage = resample_image(self.masks.sum(0, np.float32), from_frame, shape, None)
        coverage[~self.frame_masks.any(0) | (coverage == 0)] = np.nan
        frames = np.stack(
            [resample_image(image, from_frame, shape, None) for image in np.sum(layers, 0)]
        )
        return frames / (coverage if self.channels == 1 else coverage[..., None])

    @cached_property
    def _neighbors(self) -> np.ndarray:
        """(2, 2, samples): the previous and next sample in x and y, or itself at a boundary."""
        sample_indices = np.arange(self.size)
        blocks = []
        for index, region in enumerate(self.regions):
            lookup = self.scatter_samples(sample_indices[None, region], index, -1)[0].astype(int)
            lookup = np.pad(lookup, ((1, 1), (1, 1), (0, 0)), constant_values=-1)
            adjacent = lookup[1:-1, :-2], lookup[1:-1, 2:], lookup[:-2, 1:-1], lookup[2:, 1:-1]
            blocks.append(np.reshape(adjacent, (2, 2, -1))[..., self.flat_indices[region]])
        neighbors = np.concatenate(blocks, 2)
        return np.where(neighbors.min(1, keepdims=True) < 0, sample_indices, neighbors)

    def compute_gradients(self, rows: np.ndarray, region: slice) -> np.ndarray:
        """Return (2, images, samples): central differences in unit x and y, over whole regions."""
        spacings = 2 * np.diag(self.to_unit @ self.to_frame).astype(np.float32)
        gradients = np.empty((2, *rows.shape), np.float32)
        for axis, (before, after) in enumerate(self._neighbors[..., region] - region.start):
            gradients[axis] = (rows.take(after, 1) - rows.take(before, 1)) / spacings[axis]
        return gradients

    def compose_motion(self, transforms: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Compose `transforms` with the motion of the aligned frame that `parameters` give."""
        composed = transforms @ self.from_unit @ to_matrices(parameters) @ self.to_unit
        return composed / composed[..., 2:, 2:]

    def compute_motion(self, source: np.ndarray, target: np.ndarray, dof: int) -> np.ndarray:
        """Return the parameters for which `compose_motion` maps `source` to `target`."""
        return to_parameters(self.to_unit @ np.linalg.solve(source, target) @ self.from_unit, dof)


class ColorGrid(Grid):
    """A grid whose regions hold the luminance of every point, followed by subsampled chroma."""

    def _compute_flat_indices(self, point_indices: np.ndarray) -> np.ndarray:
        chroma_indices = 3 * point_indices[::CHROMA_STRIDE]
        return np.concatenate([3 * point_indices, chroma_indices + 1, chroma_indices + 2])

    @cached_property
    def is_luminance(self) -> np.ndarray:
        """(samples,): whether each sample is a luminance sample."""
        return self.flat_indices % 3 == 0

    @cached_property
    def union_mask(self) -> np.ndarray:
        """Whether each point belongs to any region, as an image of `shape`."""
        return np.any(self.masks, 0)

    def gather_samples(self, images: np.ndarray) -> np.ndarray:
        """Convert (images, *shape, 3) RGB to (images, samples)."""
        opponent = cv2.transform(images.reshape(-1, self.shape[1], 3), _TO_SAMPLES)
        return super().gather_samples(opponent.reshape(images.shape))

    def sum_per_point(self, row: np.ndarray) -> np.ndarray:
        """Return the sum of the samples at each point, as an image of `shape`."""
        sums = np.bincount(self.point_indices, row, self.union_mask.size)
        return sums.astype(np.float32).reshape(self.shape)

    def compute_mean_colors(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return (images, 3): the weighted mean RGB of (images, samples) `values`."""
        channels = np.eye(3, dtype=np.float32)[self.flat_indices % 3]
        means = (values * weights) @ channels / (weights @ channels + 1e-6)
        return means @ np.linalg.inv(_TO_SAMPLES).T
