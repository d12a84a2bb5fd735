"""Train the kernel machines for views and eyelids, and the classifier of fit confidence."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from mien.core.face import CLOSED_APERTURE, TYPICAL_APERTURE
from mien.core.numerics import sigmoid, solve_ridge
from mien.face.asm import eyes
from mien.face.asm.detector import QUICK_SIDE, load_detector
from mien.face.asm.eyes import EYE_PIXELS, EYE_WINDOW_SCALE, EyeGeometry, EyelidRegressor
from mien.face.asm.features import (
    LEVELS,
    KernelMachine,
    compute_box_descriptor,
    fit_window,
    get_image_center,
    sample_image,
)
from mien.face.asm.model import FRONTAL, ActiveShapeModel, convert_boxes_to_windows
from mien.face.asm.training.datasets import Example, jitter_window
from mien.geometry.transforms import Window, compute_enclosing_window

RVM_ITERATIONS = 40
MAX_RVM_ROWS = 12_000
PRUNING_PRECISION = 1e3

VIEW_FRACTION = 0.1  # of the sample count, drawn for each view
BOX_NOISE = (0.025, 0.05, 0.08)  # translation, log scale and radians
VIEW_AXIS_COUNT, MAX_VIEW_CENTERS, VIEW_RIDGE = 48, 400, 10.0

CLOSED_FRACTION = 0.3  # of eye patches get a synthetic closure, as closed eyes are rarely labelled
NEGATIVE_FRACTION = 0.12  # of eye patches are cropped from another part of the face
CLOSED_HEIGHT = CLOSED_APERTURE / TYPICAL_APERTURE
LID_AXIS_COUNT, MAX_LID_CENTERS, PROJECTION_RIDGE, LID_RIDGE = 48, 600, 10.0, 0.3

# The pixel positions of an eye patch, as x + iy in window widths.
_COLUMNS, _ROWS = (np.arange(side) - (side - 1) / 2 for side in EYE_PIXELS)
_PIXEL_POSITIONS = (_COLUMNS + 1j * _ROWS[:, None]) / EYE_PIXELS[0]

MAX_FITS = 9000
POSITIVE_ERROR, NEGATIVE_ERROR = 0.035, 0.1  # thresholds on the mean error, in window widths
TARGET_LOG_ODDS = 4.5  # of the median positive fit
INPUT_SCALE = 0.1**0.5  # gives ten times the default ridge, in every version of scikit-learn


def solve_float32_ridge(gram: np.ndarray, moments: np.ndarray, ridge: float) -> np.ndarray:
    """Solve a ridge regression from `float32` sums, adding their rounding error to `ridge`."""
    rounding = 1e-6 * gram.diagonal().max() + 1e-9
    return solve_ridge(gram.astype(np.float64), moments, ridge + rounding).astype(np.float32)


def initialize_machine(
    descriptors: np.ndarray, targets: np.ndarray, axis_count: int, center_count: int, ridge: float
) -> KernelMachine:
    """Choose a projection and centers, but no weights, for shuffled (rows, features) descriptors.

    The projection has `axis_count` principal axes, and the axes that predict the (rows, outputs)
    `targets`, which PCA would miss. `ridge` is relative to the mean squared centered norm.
    """
    from sklearn.utils.extmath import randomized_svd

    mean = descriptors.mean(0)
    centered = descriptors - mean
    rank = min(axis_count, len(centered) - 1)
    _, _, principal_axes = randomized_svd(centered[:4000], rank, n_iter=2, random_state=0)
    gram, moments = centered.T @ centered, centered.T @ (targets - targets.mean(0))
    predictive_axes = solve_float32_ridge(gram, moments, ridge * np.trace(gram) / len(centered))
    blocks = []
    for axes in (predictive_axes, principal_axes.T):
        deviation = np.sqrt((centered @ axes).var(0).sum()) + 1e-9
        blocks.append(0.5 * axes / deviation)
    projection = np.concatenate(blocks, 1).astype(np.float32)
    return KernelMachine(mean, projection, centered[:center_count] @ projection, np.empty((0, 0)))


def fit_one_vs_rest(
    machine: KernelMachine, descriptors: np.ndarray, labels: np.ndarray
) -> KernelMachine:
    """Fit a relevance vector machine to each column of one-hot `labels`. Outputs are log odds."""
    design = machine.compute_design_matrix(descriptors[:MAX_RVM_ROWS]).astype(np.float64)
    columns = [fit_relevance_weights(design, column) for column in labels[:MAX_RVM_ROWS].T]
    weights = np.stack(columns, 1).astype(np.float32)
    linear_weights, kernel_weights = np.split(weights, [-len(machine.centers)])
    is_relevant = kernel_weights.any(1)
    weights = np.concatenate([linear_weights, kernel_weights[is_relevant]])
    return replace(machine, centers=machine.centers[is_relevant], weights=weights)


def fit_relevance_weights(design: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fit sparse logistic weights, as in Tipping's "Sparse Bayesian Learning".

    Each weight has a prior precision. Maximizing the evidence drives most of those to infinity.
    """
    count = design.shape[1]
    active, weights, precisions = np.arange(count), np.zeros(count), np.full(count, 0.1)
    for iteration in range(RVM_ITERATIONS):
        probabilities = sigmoid(design @ weights)
        scaled = design * np.sqrt(probabilities * (1 - probabilities) + 1e-4)[:, None]
        covariance = np.linalg.inv(scaled.T @ scaled + np.diag(precisions))
        step = covariance @ (design.T @ (labels - probabilities) - precisions * weights)
        weights = weights + step / max(1, np.abs(design @ step).mean() / 2)
        if 5 <= iteration < RVM_ITERATIONS - 2:  # the other iterations let Newton's method converge
            determinedness = (1 - precisions * covariance.diagonal()).clip(1e-12)
            precisions = (determinedness / (weights**2 + 1e-18)).clip(1e-4)
            if not (is_active := precisions < PRUNING_PRECISION).all():
                design, active = design[:, is_active], active[is_active]
                weights, precisions = weights[is_active], precisions[is_active]
    return np.bincount(active, weights, count)


def train_view_classifier(
    samples: Sequence[Example], views: tuple[str, ...], reference: np.ndarray, rng: Generator
) -> KernelMachine:
    """Return a machine with an output for each of `views`."""
    balanced = _sample_balanced_views(samples, views, rng)
    descriptors = np.empty((len(balanced), 3200), np.float32)
    for row, (sample, _) in enumerate(balanced):
        box = compute_enclosing_window(sample.points, fit_window(reference, sample.points).radians)
        descriptors[row] = compute_box_descriptor(sample.image, jitter_window(box, rng, *BOX_NOISE))
    labels = np.array([[label == view for view in views] for _, label in balanced], np.float32)
    center_count = min(len(balanced) // 10, MAX_VIEW_CENTERS)
    machine = initialize_machine(descriptors, labels, VIEW_AXIS_COUNT, center_count, VIEW_RIDGE)
    return fit_one_vs_rest(machine, descriptors, labels)


def _sample_balanced_views(
    samples: Sequence[Example], views: tuple[str, ...], rng: Generator
) -> list[tuple[Example, str]]:
    """Draw equally many samples per view, from outside the overlaps if over a quarter are.

    `FRONTAL` borders all other views, so it is drawn twice, to be the default in ambiguous cases.
    """
    pairs = []
    for view in (*views, FRONTAL):
        members = [sample for sample in samples if view in sample.views]
        unambiguous = [sample for sample in members if len(sample.views) == 1]
        if len(unambiguous) > len(members) / 4:
            members = unambiguous
        indices = np.resize(rng.permutation(len(members)), round(VIEW_FRACTION * len(samples)))
        pairs += [(members[index], view) for index in indices]
    return [pairs[index] for index in rng.permutation(len(pairs))]


def train_eyelid_regressor(
    samples: Sequence[Example], reference: np.ndarray, geometry: EyeGeometry, rng: Generator
) -> EyelidRegressor:
    """Regress an eye's height, as a fraction of the mean, and whether a patch contains an eye."""
    descriptors, heights = [], []
    for sample in samples:
        _, face_window, local_points = sample.align_shape(reference)
        windows = geometry.compute_windows(sample.points, face_window)
        for side, labeled_height in enumerate(geometry.measure_heights(local_points).tolist()):
            patch, height = _augment_eye(sample.image, windows[side], labeled_height, geometry, rng)
            if side == 0:  # the left eye
                patch = patch[:, ::-1].copy()
            descriptors.append(eyes.compute_eye_descriptors(patch[None])[0])
            heights.append(height)
    inputs, is_eye = np.array(descriptors), ~np.isnan(heights)
    targets = np.column_stack([np.nan_to_num(heights, nan=1).clip(0, 1.4), is_eye])
    targets = targets.astype(np.float32)
    center_count = min(len(inputs) // 30, MAX_LID_CENTERS)
    machine = initialize_machine(inputs, targets, LID_AXIS_COUNT, center_count, PROJECTION_RIDGE)
    design = machine.compute_design_matrix(inputs).astype(np.float64)
    problems = (design[is_eye], targets[is_eye, 0]), (design, targets[:, 1])
    weights = [solve_float32_ridge(x.T @ x, x.T @ y, LID_RIDGE) for x, y in problems]
    return EyelidRegressor(geometry, replace(machine, weights=np.stack(weights, 1)))


def _augment_eye(
    image: np.ndarray, eye: Window, height: float, geometry: EyeGeometry, rng: Generator
) -> tuple[np.ndarray, float]:
    """Return a jittered patch, possibly closed, and its height: NaN for a negative example."""
    variate = rng.random()
    if variate < NEGATIVE_FRACTION:
        offset = rng.uniform(0.6, 2) * np.exp(1j * rng.uniform(0.5, 2.6))
        negative = Window(eye.center + eye.axis * offset, eye.axis)
        return jitter_window(negative, rng, 0, 0.4, 1.5).crop(image, *EYE_PIXELS), np.nan
    window = jitter_window(eye, rng, 0.04, 0.07, 0.07)
    if variate > NEGATIVE_FRACTION + CLOSED_FRACTION or height < 0.7:
        return window.crop(image, *EYE_PIXELS), height
    closure = min(rng.uniform(0.3, 1.5), 1)
    gap = 1.1 * height * geometry.mean_size[1] / geometry.mean_size[0] / EYE_WINDOW_SCALE
    closed_height = height + closure * (0.5 * CLOSED_HEIGHT - height)
    return _synthesize_closure(image, eye, window, gap, closure), closed_height


def _synthesize_closure(
    image: np.ndarray, eye: Window, window: Window, gap: float, closure: float
) -> np.ndarray:
    """Crop `window`, with the upper lid and lashes warped over the fraction `closure` of `gap`.

    Lengths are in widths of the `eye` window.
    """
    positions = (window.center + window.axis * _PIXEL_POSITIONS - eye.center) / eye.axis
    arch = (1 - (positions.real * EYE_WINDOW_SCALE * 1.8) ** 2).clip(0) * gap
    lashes = -0.62 * arch
    crease, edge = lashes - 0.12, lashes + closure * arch
    # The band just above the edge is translated rigidly, so that the lashes keep their thickness.
    y_offsets = closure * arch * ((positions.imag - crease) / (edge - 0.035 - crease)).clip(0, 1)
    lid = sample_image(image, eye.center + eye.axis * (positions - 1j * y_offsets)).astype(float)
    original = sample_image(image, eye.center + eye.axis * positions)
    alpha = ((edge - positions.imag) * EYE_PIXELS[0] + 0.5).clip(0, 1)
    return (original + alpha * (lid - original)).astype(np.uint8)


def train_confidence_weights(
    model: ActiveShapeModel,
    samples: Sequence[Example],
    fits: Sequence[np.ndarray],
    backgrounds: Sequence[np.ndarray],
    rng: Generator,
) -> np.ndarray:
    """Return logistic weights and an intercept. `fits` has the points fitted to each sample."""
    count = min(len(samples) // 3, MAX_FITS)
    errors = [_measure_error(model, samples[index], fits[index]) for index in range(count)]
    threshold = max(POSITIVE_ERROR, float(np.median(errors)))
    indices = [index for index, error in enumerate(errors) if error <= threshold]
    positives = [model.describe_fit(samples[index].image, fits[index]) for index in indices]
    negatives = []
    for sample in samples[: count // 3]:
        window = jitter_window(model.compute_window(sample.points), rng, 0.35, 0.5, 1.2)
        points = _fit_random_view(model, sample.image, window, rng)
        if _measure_error(model, sample, points) > max(NEGATIVE_ERROR, 2 * threshold):
            negatives.append(model.describe_fit(sample.image, points))
    for luma, window in _sample_backgrounds(model, backgrounds[:count], 2 * count // 3, rng):
        negatives.append(model.describe_fit(luma, _fit_random_view(model, luma, window, rng)))
    return _fit_logistic_weights(positives, negatives)


def _measure_error(model: ActiveShapeModel, sample: Example, points: np.ndarray) -> float:
    distance = float(np.linalg.norm(points - sample.points, axis=1).mean())
    return distance / model.compute_window(sample.points).width


def _fit_random_view(
    model: ActiveShapeModel, luma: np.ndarray, window: Window, rng: Generator
) -> np.ndarray:
    view = str(rng.choice(list(model.views)))
    points = model.initialize_points(window, view)
    return model.refine_points(
        luma, points, view, model.get_local_model(view, "gradients"), LEVELS, 1
    )


def _sample_backgrounds(
    model: ActiveShapeModel, backgrounds: Sequence[np.ndarray], total: int, rng: Generator
) -> Iterator[tuple[np.ndarray, Window]]:
    """Yield about `total` windows: hard negatives of a truncated cascade, then random ones."""
    detector = replace(load_detector(), stages=load_detector().stages[:-1])
    for luma in backgrounds:
        count = math.ceil(total / len(backgrounds))
        boxes = list(detector.detect_boxes(luma, QUICK_SIDE))[: count // 2 + 1]
        central = Window(get_image_center(luma), min(luma.shape) / 3)
        windows = [jitter_window(central, rng, 0.7, 0.4, 0.3) for _ in range(count - len(boxes))]
        for window in convert_boxes_to_windows(model, boxes) + windows:
            yield luma, window


def _fit_logistic_weights(positives: list[np.ndarray], negatives: list[np.ndarray]) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression

    inputs = INPUT_SCALE * np.array(positives + negatives)
    is_positive = np.arange(len(inputs)) < len(positives)
    logistic = LogisticRegression(class_weight="balanced", max_iter=300).fit(inputs, is_positive)
    # With few landmarks or images, the ridge shrinks the log odds below the backend's thresholds.
    median_log_odds = max(np.median(logistic.decision_function(inputs[is_positive])), 1e-3)
    gain = np.clip(TARGET_LOG_ODDS / median_log_odds, 1, 4)
    return (gain * np.r_[INPUT_SCALE * logistic.coef_[0], logistic.intercept_]).astype(np.float32)
