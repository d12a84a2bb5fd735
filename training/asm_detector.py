"""Train the active shape models' detector: python -m training.asm_detector DATA WORK.

Each stage is trained on the positives and negatives that all previous stages accept.
"""

import cmath
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from mien.core.numerics import solve_ridge
from mien.face.asm import detector
from mien.face.asm.detector import BOX_PIXELS, CELL_PIXELS, CELLS, CHANNELS, Pyramid, Stage
from mien.face.asm.features import compute_reference_shape, fit_window
from mien.face.asm.training.datasets import Example, occlude_example
from mien.geometry.transforms import Window
from training.asm import load_examples

# Each stage's tree count, and its required recall on the positives that reach it.
STAGES = ((12, 0.98), (36, 0.985), (120, 0.985), (300, 0.98), (600, 1))
MIN_SCORE = -0.5  # of the last stage; chosen on LFPW's training half, as scores here overfit
DEPTH, BIN_COUNT, CANDIDATE_COUNT = 6, 16, 40
LEARNING_RATE, LEAF_RIDGE = 0.35, 8.0
POSITIVE_COUNT, MAX_NEGATIVES, ROWS_PER_TREE = 120_000, 160_000, 20_000
# Negatives come from the scenes, and from the face parts and backgrounds of some portraits.
SCENE_SIDE, PORTRAIT_SIDE, PORTRAIT_COUNT = 220, 120, 2500
# The centre and width of the 68 points' window, in box coordinates. Saved models position their
# windows relative to this box, so it must never change: it is that of OpenCV's frontal cascade.
WINDOW_CENTER, WINDOW_WIDTH = -0.015 + 0.139j, 1.016
CONTEXT_CELLS = 3  # around a square, from which its contrast is measured
PATCH_CELLS = CELLS + 2 * CONTEXT_CELLS


class Squares:
    """Sliding windows of cells, each with its cumulative score."""

    def __init__(self, cells: np.ndarray, corners: np.ndarray) -> None:
        self.cells, self.corners = cells, corners
        self.scores = np.zeros(len(corners), np.float32)

    def add_scores(self, stage: Stage) -> None:
        """Add the scores of `stage`."""
        comparison_count = len(self.corners) * stage.features.size
        batches = np.array_split(self.corners, comparison_count // 500_000 + 1)
        self.scores += np.concatenate([stage.score_squares(self.cells, batch) for batch in batches])

    def filter_by_score(self, min_score: float) -> None:
        """Remove the squares whose score is at most `min_score`."""
        is_accepted = self.scores > min_score
        self.corners, self.scores = self.corners[is_accepted], self.scores[is_accepted]

    def sample_features(
        self, fraction: float, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and the scores of a random `fraction` of the squares."""
        is_selected = random.random(len(self.corners)) < fraction
        features = detector.extract_square_features(self.cells, self.corners[is_selected])
        return features, self.scores[is_selected]


def crop_squares(views: Sequence[tuple[np.ndarray, Window]]) -> Squares:
    """Crop a square around each (image, box), slightly blurred like a pyramid level."""
    pixels, patches = PATCH_CELLS * CELL_PIXELS, []
    for index, (image, box) in enumerate(views):
        sampled_size = (pixels, round(pixels * detector.LEVEL_STEP), 2 * pixels)[index % 3]
        patch = Window(box.center, box.axis * pixels / BOX_PIXELS).crop(image, sampled_size)
        patches.append(cv2.resize(patch, (pixels, pixels)))
    strips = [np.vstack(patches[start : start + 20]) for start in range(0, len(patches), 20)]
    cells = np.concatenate([detector.compute_cell_channels(strip) for strip in strips])
    rows = np.arange(len(views)) * PATCH_CELLS + CONTEXT_CELLS
    return Squares(cells, (rows * PATCH_CELLS + CONTEXT_CELLS) * CHANNELS)


def sample_positives(
    examples: Sequence[Example], boxes: Sequence[Window], random: np.random.Generator
) -> tuple[Squares, np.ndarray]:
    """Return face squares, some occluded, with each one's (x, y, log scale, roll) to its box."""
    views, offsets = [], []
    for index in np.arange(POSITIVE_COUNT) % len(examples):
        example, box = examples[index], boxes[index]
        if random.random() < 0.4:
            example = occlude_example(example, examples[index - 1], random)
        image = example.image
        if random.random() < 0.5:
            image = cv2.flip(image, 1)
            box = Window(image.shape[1] - 1 - box.center.conjugate(), box.axis.conjugate())
        translation = complex(*random.uniform(-0.085, 0.085, 2))
        radians = random.normal(0, 0.15) if random.random() < 0.5 else random.uniform(-0.75, 0.75)
        log_similarity = complex(random.uniform(-0.14, 0.14), radians)
        axis = box.axis / cmath.exp(log_similarity)
        views.append((image, Window(box.center - translation * axis, axis)))
        offsets.append((translation, log_similarity))
    return crop_squares(views), np.array(offsets).view(float)


def extract_negatives(image: np.ndarray, side: int, face: Window | None = None) -> Squares:
    """Return the squares of `image`, except those that contain most of `face`."""
    pyramid = Pyramid.from_image(image, side)
    if face is None:
        return Squares(pyramid.cells, pyramid.corners)
    is_too_small = pyramid.widths < 0.55 * face.width
    is_off_center = np.abs(pyramid.centers - face.center) > 0.35 * face.width
    return Squares(pyramid.cells, pyramid.corners[is_too_small | is_off_center])


def grow_tree(
    binned: np.ndarray, gradients: np.ndarray, hessians: np.ndarray, random: np.random.Generator
) -> list[tuple[int, int]]:
    """Return a tree's splits, each (feature, bin), from the (features, rows) matrix `binned`."""
    splits, leaf = [], np.zeros(binned.shape[1], np.intp)
    for depth in range(DEPTH):
        candidates = random.choice(len(binned), CANDIDATE_COUNT, replace=False)
        sums = np.empty((2, CANDIDATE_COUNT, 2**depth * BIN_COUNT))
        for candidate_index, feature in enumerate(candidates):
            bins = BIN_COUNT * leaf + binned[feature]
            sums[0, candidate_index] = np.bincount(bins, gradients, sums.shape[2])
            sums[1, candidate_index] = np.bincount(bins, hessians, sums.shape[2])
        cumulative = sums.reshape(2, CANDIDATE_COUNT, -1, BIN_COUNT).cumsum(3)
        children = cumulative, cumulative[..., -1:] - cumulative
        gains = sum(gradient**2 / (hessian + LEAF_RIDGE) for gradient, hessian in children).sum(1)
        candidate_index, bin_index = divmod(int(gains[:, :-1].argmax()), BIN_COUNT - 1)
        splits.append((int(candidates[candidate_index]), bin_index))
        leaf = 2 * leaf + (binned[candidates[candidate_index]] > bin_index)
    return splits


def fit_stage(
    features: np.ndarray,
    is_face: np.ndarray,
    scores: np.ndarray,
    tree_count: int,
    random: np.random.Generator,
) -> Stage:
    """Fit trees that improve the log odds `scores` of (rows, features), by Newton boosting."""
    quantiles = np.arange(1, BIN_COUNT) / BIN_COUNT
    edges = np.quantile(features[::20], quantiles, axis=0).astype(np.uint8).T
    tables = [np.searchsorted(row, np.arange(256)).astype(np.uint8) for row in edges]
    binned = np.array([table[values] for table, values in zip(tables, features.T, strict=True)])
    tree_splits, leaves = [], []
    for _ in range(tree_count):
        probabilities = 1 / (1 + np.exp(-scores.astype(float)))
        gradients, hessians = is_face - probabilities, probabilities * (1 - probabilities)
        # The splits are chosen on an importance sample, weighted by the absolute gradient.
        sampling_rates = np.minimum(ROWS_PER_TREE * np.abs(gradients) / np.abs(gradients).sum(), 1)
        rows = np.flatnonzero(random.random(len(sampling_rates)) < sampling_rates)
        weighted = gradients[rows] / sampling_rates[rows], hessians[rows] / sampling_rates[rows]
        splits = grow_tree(binned.take(rows, axis=1), *weighted, random)
        leaf = np.zeros(len(scores), np.intp)
        for feature, bin_index in splits:
            leaf = 2 * leaf + (binned[feature] > bin_index)
        gradient, hessian = (np.bincount(leaf, terms, 2**DEPTH) for terms in (gradients, hessians))
        leaves.append(LEARNING_RATE * (gradient / (hessian + LEAF_RIDGE)).clip(-3, 3))
        tree_splits.append([(feature, edges[feature, bin_index]) for feature, bin_index in splits])
        scores = scores + leaves[-1][leaf]
    feature_indices, thresholds = np.array(tree_splits).T
    rounded_leaves = np.float16(leaves).astype(np.float32)
    return Stage(feature_indices, thresholds.astype(np.uint8), rounded_leaves, 0)


def fit_cascade(
    positives: Squares, negatives: Sequence[Squares], random: np.random.Generator
) -> list[Stage]:
    """Fit the stages, and remove from `positives` and `negatives` what each stage rejects."""
    stages = []
    for tree_count, recall in STAGES:
        negative_fraction = MAX_NEGATIVES / sum(len(squares.corners) for squares in negatives)
        samples = [
            positives.sample_features(1, random),
            *(squares.sample_features(negative_fraction, random) for squares in negatives),
        ]
        features, scores = map(np.concatenate, zip(*samples, strict=True))
        is_face = np.arange(len(scores)) < len(positives.corners)
        stage = fit_stage(features, is_face, scores, tree_count, random)
        for squares in (positives, *negatives):
            squares.add_scores(stage)
        stages.append(replace(stage, min_score=np.quantile(positives.scores, 1 - recall)))
        for squares in (positives, *negatives):
            squares.filter_by_score(stages[-1].min_score)
        negative_count = sum(len(squares.corners) for squares in negatives)
        counts = f"{len(positives.corners)} positives and {negative_count} negatives"
        print(f"the stage of {tree_count} trees accepts {counts}", flush=True)
    return [*stages[:-1], replace(stages[-1], min_score=MIN_SCORE)]


def fit_box_regressor(features: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the affine map from (rows, features) to the (rows, 4) box `offsets`."""
    mean = features.mean(0, dtype=np.float64).astype(np.float32)
    centered = features - mean
    gram = (centered.T @ centered).astype(float)
    ridge = 0.01 * gram.diagonal().mean()
    weights = solve_ridge(gram, centered.T @ offsets.astype(np.float32), ridge)
    return np.vstack([weights, offsets.mean(0) - mean @ weights])


def fit_detector(examples: Sequence[Example], scenes: Sequence[np.ndarray]) -> dict:
    """Return the arrays of asm_detector.npz, from 68-point `examples` and face-free `scenes`."""
    random = np.random.default_rng(0)
    examples = [examples[index] for index in random.permutation(len(examples))]
    reference = compute_reference_shape(np.array([example.points for example in examples]))
    boxes = []
    for example in examples:
        window = fit_window(reference, example.points)
        axis = window.axis / WINDOW_WIDTH
        boxes.append(Window(window.center - WINDOW_CENTER * axis, axis))
    positives, offsets = sample_positives(examples, boxes, random)
    box_weights = fit_box_regressor(positives.sample_features(1, random)[0], offsets)
    negatives = [extract_negatives(scene, SCENE_SIDE) for scene in scenes]
    for index in range(min(PORTRAIT_COUNT, len(examples))):
        negatives.append(extract_negatives(examples[index].image, PORTRAIT_SIDE, boxes[index]))
    stages = fit_cascade(positives, negatives, random)
    arrays = {
        "placing": np.float32(box_weights),
        "least_scores": [stage.min_score for stage in stages],
    }
    for index, stage in enumerate(stages):
        arrays[f"features{index}"] = stage.features.astype(np.int16)
        arrays[f"thresholds{index}"] = stage.thresholds
        arrays[f"leaves{index}"] = stage.leaves.astype(np.float16)
    return arrays


def main(data_directory: Path, work_directory: Path) -> None:
    """Write WORK/asm_detector.npz."""
    cv2.setNumThreads(1)
    examples, scenes = load_examples(data_directory, work_directory)
    np.savez(work_directory / "asm_detector.npz", **fit_detector(examples, scenes))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
