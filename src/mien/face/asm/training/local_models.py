"""Train the supervised descent maps, and the profile costs of section 3.2."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from mien.face.asm.features import LEVELS, AlignedShape, compute_point_descriptors, fit_window
from mien.face.asm.local_models import (
    SEARCH_RADIUS,
    DescentMap,
    DescriptorExtractor,
    ProfileModel,
    sample_profiles,
)
from mien.face.asm.training.classifiers import solve_float32_ridge
from mien.face.asm.training.datasets import Example, jitter_window
from mien.geometry.shape_models import ShapeSpace
from mien.geometry.transforms import as_complex, sample_farthest_points

# Per level: the landmarks with a descriptor (at coarse levels, neighbors are redundant), the map's
# rank, and the noise added to the previous level's result: translation, log scale and radians.
MAX_DESCRIPTOR_POINTS = (36, 52, 68, 68)
RANKS = (20, 30, 40, 48)
START_NOISE = ((0.06, 0.1, 0.2), (0.015, 0.025, 0.04), (0.007, 0.01, 0.015), (0.003, 0.005, 0.007))
RANDOM_VIEW_PROBABILITY = 0.15  # of starting from any view's mean, as after a misclassification
TRUE_START_PROBABILITY = 0.1  # of starting from the labelled shape, as during tracking
COMPONENT_COUNT = 24  # of each landmark's 128 features
MAX_EXTRACTOR_SAMPLES = 2000
RIDGES = (0.02, 0.1, 0.5, 2.5)  # relative to the mean of the Gram matrix's diagonal
SHAPE_GAIN = 8.0  # scales coordinates like the descriptors, so that one ridge suits both

QUADRATIC_AXIS_COUNT = 7
FEATURE_NOISE = 2e-3  # added to the variance of every profile feature


class DescentTrainer:
    """Trains the levels in order. Each starts from the `points` that the previous one fitted."""

    def __init__(
        self,
        samples: Sequence[Example],
        image_indices: np.ndarray,
        reference: np.ndarray,
        spaces: Mapping[str, ShapeSpace],
        rng: Generator,
    ) -> None:
        """`image_indices` identifies the image that each sample is an augmented copy of."""
        self._samples, self._image_indices = samples, image_indices
        self._reference, self._rng = reference, rng
        self.extractors: list[DescriptorExtractor] = []
        self.descent_maps: dict[str, list[DescentMap]] = {view: [] for view in spaces}
        self.points: list[np.ndarray] = []
        self._view_masks = {view: np.zeros(len(samples), bool) for view in spaces}
        for row, sample in enumerate(samples):
            start_view = sample.views[0]
            if rng.random() < RANDOM_VIEW_PROBABILITY:
                start_view = rng.choice(list(spaces))
            self.points.append(
                fit_window(reference, sample.points).to_image(spaces[start_view].mean)
            )
            for view in (start_view, *sample.views):
                self._view_masks[view][row] = True

    def train_level(self, level: int) -> None:
        """Append the extractor and each view's descent map for `level`, and update `points`."""
        starts = [self._perturb_shape(row, level) for row in range(len(self._samples))]
        indices = sample_farthest_points(as_complex(self._reference), MAX_DESCRIPTOR_POINTS[level])
        extractor = _fit_extractor(starts[:MAX_EXTRACTOR_SAMPLES], indices, level)
        self.extractors.append(extractor)

        shapes = np.array([start.local_points for start in starts])
        pairs = zip(starts, self._samples, strict=True)
        targets = np.array([start.window.to_local(sample.points) for start, sample in pairs])
        descriptors = np.array([extractor(start, level) for start in starts])
        regression = _Regression(
            descriptors, shapes, targets - shapes, self._image_indices % 2 == 0
        )
        for view, mask in self._view_masks.items():
            image_count = len(np.unique(self._image_indices[mask]))
            weight = min(image_count / 200, 8)  # a view with few images relies on the other views
            self.descent_maps[view].append(regression.fit_descent_map(mask, weight, RANKS[level]))
        results = zip(starts, shapes + regression.out_of_fold_predictions, strict=True)
        self.points = [start.window.to_image(points) for start, points in results]

    def _perturb_shape(self, row: int, level: int) -> AlignedShape:
        """Apply a random similarity transform to a sample's current points."""
        sample, points = self._samples[row], self.points[row]
        if level and self._rng.random() < TRUE_START_PROBABILITY:
            points = sample.points
        window = fit_window(self._reference, points)
        perturbed_window = jitter_window(window, self._rng, *START_NOISE[level])
        points = perturbed_window.to_image(window.to_local(points))
        return AlignedShape.from_points(sample.image, self._reference, points)


def _fit_extractor(
    shapes: list[AlignedShape], indices: np.ndarray, level: int
) -> DescriptorExtractor:
    crops = (shape.crop_level(level) for shape in shapes)
    histograms = np.stack([compute_point_descriptors(patch, xy[indices]) for patch, xy in crops], 1)
    mean = histograms.mean(1)
    histograms -= mean[:, None]
    _, axes = np.linalg.eigh(histograms.mT @ histograms)
    return DescriptorExtractor(indices, mean, axes[..., -COMPONENT_COUNT:].copy())


class _NormalEquations(NamedTuple):
    gram: np.ndarray
    moments: np.ndarray

    def add_equations(self, addend: _NormalEquations, weight: float = 1) -> _NormalEquations:
        gram = self.gram + weight * addend.gram
        return _NormalEquations(gram, self.moments + weight * addend.moments)

    def solve_ridge(self, ridge: float) -> np.ndarray:
        return solve_float32_ridge(self.gram, self.moments, ridge * self.gram.diagonal().mean())


class _Regression:
    """One level's ridge regressions, from descriptors and shapes to displacements."""

    def __init__(
        self, descriptors: np.ndarray, shapes: np.ndarray, targets: np.ndarray, fold: np.ndarray
    ) -> None:
        """`fold` is a mask of the samples of half of the images."""
        self._feature_count = descriptors.shape[1]
        self._mean_shape = shapes.mean(0).ravel()
        offsets = SHAPE_GAIN * (shapes.reshape(len(shapes), -1) - self._mean_shape)
        constant = np.ones((len(shapes), 1))
        self._inputs = np.concatenate([descriptors, offsets, constant], 1, dtype=np.float32)
        self._targets = targets.reshape(len(targets), -1).astype(np.float32)
        folds = self._build_equations(fold), self._build_equations(~fold)
        self._equations = folds[0].add_equations(folds[1])
        # Two-fold cross-validation selects the ridge. Its predictions give the next level the
        # error distribution of unseen faces.
        min_error = np.inf
        for ridge in RIDGES:
            first, second = (self._inputs @ equations.solve_ridge(ridge) for equations in folds)
            predictions = np.where(fold[:, None], second, first)
            if (error := np.abs(predictions - self._targets).mean()) < min_error:
                min_error, self._ridge = error, ridge
                self.out_of_fold_predictions = predictions.reshape(targets.shape)

    def fit_descent_map(self, mask: np.ndarray, extra_weight: float, rank: int) -> DescentMap:
        """Fit all samples with a weight of 1, plus `extra_weight` for those in `mask`."""
        equations = self._equations.add_equations(self._build_equations(mask), extra_weight)
        weights = equations.solve_ridge(0.6 * self._ridge)  # both folds need less than one did
        basis = np.linalg.eigh(weights.T @ equations.moments)[1][:, -rank:].T
        projected = weights[:-1] @ basis.T
        shape_weights = SHAPE_GAIN * projected[self._feature_count :]
        intercept = weights[-1] - self._mean_shape @ shape_weights @ basis
        return DescentMap(projected[: self._feature_count], shape_weights, basis, intercept)

    def _build_equations(self, mask: np.ndarray) -> _NormalEquations:
        inputs = self._inputs[mask]
        return _NormalEquations(inputs.T @ inputs, inputs.T @ self._targets[mask])


def train_profile_model(samples: Sequence[Example], reference: np.ndarray) -> ProfileModel:
    """Fit one view's costs, for the landmark scheme whose mean shape is `reference`."""
    neighbors = _find_contour_neighbors(reference)
    shapes = [sample.align_shape(reference) for sample in samples]
    costs = []
    for level in LEVELS:
        profiles = [sample_profiles(neighbors, shape, level)[1] for shape in shapes]
        features = np.stack(profiles, axis=2)  # (points, shifts, samples, features)
        negatives = np.concatenate([features[:, 0], features[:, -1]], axis=1)
        costs.append(fit_log_odds_cost(features[:, SEARCH_RADIUS], negatives))
    axes, quadratic_weights, linear_weights = map(np.array, zip(*costs, strict=True))
    return ProfileModel(neighbors, axes, quadratic_weights, linear_weights)


def fit_log_odds_cost(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the axes, quadratic and linear weights of twice the log odds of a negative.

    Inputs are (points, samples, features). The distance from the positives' mean alone would be
    minimal on flat skin. Only the most discriminative axes keep their quadratic term.
    """
    positive_mean, positive_covariance = _fit_gaussian(positives)
    negative_mean, negative_covariance = _fit_gaussian(negatives)
    # The axes diagonalize both covariances: the positives' to 1, and the negatives' to `ratios`.
    whitening = np.linalg.inv(np.linalg.cholesky(positive_covariance)).mT
    ratios, rotation = np.linalg.eigh(whitening.mT @ negative_covariance @ whitening)
    axes = whitening @ rotation
    differences = ((negative_mean - positive_mean) @ axes)[:, 0]
    gradient_at_mean = 2 * axes @ (differences / ratios)[..., None]

    selected = np.argsort(ratios + 1 / ratios)[:, -QUADRATIC_AXIS_COUNT:]
    axes = np.take_along_axis(axes, selected[:, None], axis=2)
    quadratic_weights = 1 - 1 / np.take_along_axis(ratios, selected, axis=1)
    quadratic_gradient = 2 * axes @ (quadratic_weights[:, None] * (positive_mean @ axes)).mT
    return axes, quadratic_weights, (gradient_at_mean - quadratic_gradient)[..., 0]


def _fit_gaussian(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = features.mean(1, keepdims=True)
    centered = features - mean
    covariance = centered.mT @ centered / features.shape[1]
    return mean, covariance + FEATURE_NOISE * np.eye(features.shape[2])


def _find_contour_neighbors(mean: np.ndarray) -> np.ndarray:
    """Return (2, points) indices. Consecutive landmarks that are close lie on one contour."""
    shape, indices = as_complex(mean), np.arange(len(mean))
    gaps = np.r_[np.inf, np.abs(np.diff(shape)), np.inf]
    before, after = gaps[:-1], gaps[1:]
    max_gap = 1.8 * np.minimum(before, after)
    first = np.where(before < max_gap, indices - 1, indices)
    last = np.where(after < max_gap, indices + 1, indices)
    distances = np.abs(shape - shape[:, None])
    np.fill_diagonal(distances, np.inf)
    return np.array([first, np.where(first == last, distances.argmin(1), last)])
