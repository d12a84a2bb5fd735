"""The two local appearance models, which predict each landmark's displacement.

The default is Xiong and De la Torre's "Supervised Descent Method and its Applications to Face
Alignment" (2013): for each pyramid level and view, a linear map from the gradient histograms at all
landmarks to their displacements. The other is the paper's (section 3.2): each landmark searches
along its normal for its profile and texture. Both implement `model.LocalModel`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mien.face.asm.features import (
    LEVEL_PIXELS,
    LEVELS,
    AlignedShape,
    compute_point_descriptors,
    make_grid_offsets,
    sample_image,
)
from mien.geometry.shape_models import ShapeSpace
from mien.geometry.transforms import as_pairs

BIAS_CORRECTION = 0.5  # the fraction of a person's bias that adaptation removes

PROFILE_PIXELS = 9
TEXTURE_OFFSETS = make_grid_offsets(5)
SEARCH_RADIUS = 2  # pixels along the normal, per step
SHIFTS = np.arange(-SEARCH_RADIUS, SEARCH_RADIUS + 1)
SHIFT_PENALTY = 0.3  # the cost of a displacement of one pixel
TEMPLATE_WEIGHT = 8.0  # of the squared distance from a person's profile and texture
# The variance of a match, in square pixels of its level. Along the normal, the variance of the
# shifts adds to the minimum. Along the tangent nothing is measured.
MIN_VARIANCE, VARIANCE_GAIN, TANGENT_VARIANCE = 0.7, 2.25, 22.0


@dataclass(frozen=True, eq=False)
class DescriptorExtractor:
    """Projects the gradient histograms at a subset of the landmarks, for one pyramid level."""

    point_indices: np.ndarray  # (subset,)
    mean: np.ndarray  # (subset, 128)
    axes: np.ndarray  # (subset, 128, components): each landmark's principal axes

    def __call__(self, shape: AlignedShape, level: int) -> np.ndarray:
        """Return a descriptor of length subset * components."""
        patch, positions = shape.crop_level(level)
        histograms = compute_point_descriptors(patch, positions[self.point_indices])
        return ((histograms - self.mean)[:, None] @ self.axes).ravel()


@dataclass(frozen=True, eq=False)
class DescentMap:
    """A low-rank linear map from a descriptor and the current shape to displacements."""

    descriptor_weights: np.ndarray  # (features, rank)
    shape_weights: np.ndarray  # (2 * points, rank)
    basis: np.ndarray  # (rank, 2 * points)
    intercept: np.ndarray  # (2 * points,)

    def __call__(self, descriptor: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the (points, 2) displacements, in window coordinates as `points` are."""
        coefficients = descriptor @ self.descriptor_weights + points.ravel() @ self.shape_weights
        return (coefficients @ self.basis + self.intercept).reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class DescentModel:
    """The supervised descent of one view: an extractor and a map for each pyramid level."""

    extractors: Sequence[DescriptorExtractor]
    descent_maps: Sequence[DescentMap]
    max_steps: ClassVar[int] = 1
    tracking_steps: ClassVar[int] = 1

    def predict_displacements(self, shape: AlignedShape, level: int) -> np.ndarray:
        """Return the (points, 2) displacements, in window coordinates."""
        return self.descent_maps[level](self.extractors[level](shape, level), shape.local_points)

    def update_shape(self, shape: AlignedShape, level: int, space: ShapeSpace) -> np.ndarray:
        """Return the valid shape nearest to the displaced landmarks."""
        return space.constrain(shape.local_points + self.predict_displacements(shape, level))

    def adapt_to_face(self, shape: AlignedShape) -> Self:
        """Treat the displacements at the converged `shape` as the person's bias, and reduce it."""
        descent_maps = []
        for level, descent_map in zip(LEVELS, self.descent_maps, strict=True):
            bias = BIAS_CORRECTION * self.predict_displacements(shape, level).ravel()
            descent_maps.append(replace(descent_map, intercept=descent_map.intercept - bias))
        return replace(self, descent_maps=descent_maps)


@dataclass(frozen=True, eq=False)
class ProfileModel:
    """One view's quadratic cost of each landmark's features: gradient profile, then texture.

    The cost is twice the log odds that the features were sampled off the landmark rather than on
    it, under a Gaussian model of each case.
    """

    neighbors: np.ndarray  # (2, points): the indices of the landmarks that define the tangent
    axes: np.ndarray  # (levels, points, features, axes)
    quadratic_weights: np.ndarray  # (levels, points, axes)
    linear_weights: np.ndarray  # (levels, points, features)
    template: np.ndarray | None = None  # (levels, points, features): one person's, once adapted
    max_steps: ClassVar[int] = 6
    tracking_steps: ClassVar[int] = 2

    def predict_displacements(self, shape: AlignedShape, level: int) -> np.ndarray:
        """Return the (points, 2) displacements, in window coordinates."""
        normals, shifts, _ = self._match_profiles(shape, level)
        return as_pairs(normals * shifts / LEVEL_PIXELS[level])

    def update_shape(self, shape: AlignedShape, level: int, space: ShapeSpace) -> np.ndarray:
        """Return the valid shape that best fits the matches, weighted by inverse variance."""
        pixel = 1 / LEVEL_PIXELS[level]
        normals, shifts, shift_variances = self._match_profiles(shape, level)
        matches = shape.local_points + as_pairs(normals * shifts * pixel)
        variances = (MIN_VARIANCE + VARIANCE_GAIN * shift_variances) * pixel**2
        return space.constrain_along(matches, normals, variances, TANGENT_VARIANCE * pixel**2)

    def adapt_to_face(self, shape: AlignedShape) -> Self:
        """Add to the cost the distance from the features at the converged `shape`."""
        features = [sample_profiles(self.neighbors, shape, level)[1] for level in LEVELS]
        return replace(self, template=np.array(features)[:, :, SEARCH_RADIUS])

    def _match_profiles(self, shape: AlignedShape, level: int) -> tuple[np.ndarray, ...]:
        """Return each landmark's normal, and the mean and the variance of its shift along it."""
        normals, features = sample_profiles(self.neighbors, shape, level)
        quadratic = (features @ self.axes[level]) ** 2 @ self.quadratic_weights[level][..., None]
        linear = features @ self.linear_weights[level][..., None]
        costs = (quadratic + linear)[..., 0] + SHIFT_PENALTY * SHIFTS**2
        if self.template is not None:
            costs += TEMPLATE_WEIGHT * ((features - self.template[level][:, None]) ** 2).sum(2)
        probabilities = np.exp((costs.min(1, keepdims=True) - costs) / 2)
        probabilities /= probabilities.sum(1, keepdims=True)
        shifts = probabilities @ SHIFTS
        return normals, shifts, probabilities @ SHIFTS**2 - shifts**2


def sample_profiles(
    neighbors: np.ndarray, shape: AlignedShape, level: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the complex normals, and the (points, shifts, features) sampled along them."""
    patch, positions = shape.crop_level(level)
    patch = patch.astype(np.float32)
    tangents = positions[neighbors[1]] - positions[neighbors[0]]
    normals = 1j * np.exp(1j * np.angle(tangents))

    length = PROFILE_PIXELS + 2 * SEARCH_RADIUS
    lines = positions[:, None] + normals[:, None] * (np.arange(length + 1) - length / 2)
    profiles = sliding_window_view(np.diff(sample_image(patch, lines)), PROFILE_PIXELS, 1)

    centers = positions[:, None] + normals[:, None] * SHIFTS
    textures = sample_image(patch, centers.reshape(-1, 1) + TEXTURE_OFFSETS)
    textures = textures.reshape(*centers.shape, -1)
    textures -= textures.mean(2, keepdims=True)

    epsilon = 0.1 * float(patch.std()) + 1e-3  # avoids amplifying the noise on flat skin
    blocks = profiles, textures
    normalized = [block / (np.linalg.norm(block, axis=2)[..., None] + epsilon) for block in blocks]
    return normals, np.concatenate(normalized, axis=2)
