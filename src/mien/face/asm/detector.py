"""Propose faces with a cascade of boosted trees, after Viola and Jones.

The features are sums of gradient strength over small cells, like Dollár et al.'s channel features.
A square is a sliding window of `CELLS` x `CELLS` cells. The trainer is `training/asm_detector.py`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Self

import cv2
import numpy as np

from mien import models
from mien.face.asm.features import compute_orientation_maps, get_image_center
from mien.geometry.transforms import Window

# The image's mean side in pixels at the first level. A face's box must span BOX_PIXELS there.
QUICK_SIDE = 120
THOROUGH_SIDE = 270
BOX_PIXELS = 21
CELL_PIXELS = 3
CELLS = 8  # per side of a square
CHANNELS = 9  # 8 gradient directions, and intensity
LEVEL_STEP = 1.26  # the scale between consecutive pyramid levels
MARGIN_CELLS = 2  # padding, for faces that fill the image
MAX_BOXES = 80
MERGE_WIDTHS, MERGE_LOG_SCALE = 0.3, 0.25  # boxes that differ by less are of the same face


@dataclass(frozen=True, eq=False)
class Stage:
    """Oblivious trees: each has one split per depth, so NumPy evaluates all splits at once."""

    features: np.ndarray  # (depth, trees): flat indices into a square's (CELLS, CELLS, CHANNELS)
    thresholds: np.ndarray  # (depth, trees)
    leaves: np.ndarray  # (trees, 2 ** depth): each leaf's score
    min_score: float  # the cumulative score that a square must exceed to pass this stage

    def score_squares(self, cells: np.ndarray, corners: np.ndarray) -> np.ndarray:
        """Score the squares at flat indices `corners` of (rows, columns, CHANNELS) `cells`."""
        offsets = _compute_feature_offsets(cells)[self.features]
        decisions = cells.take(offsets[..., None] + corners) > self.thresholds[..., None]
        leaf_indices = np.zeros(decisions.shape[1:], np.uint8)
        for decision in decisions:
            leaf_indices += leaf_indices + decision
        tree_starts = np.arange(0, self.leaves.size, self.leaves.shape[1])
        return self.leaves.take(tree_starts[:, None] + leaf_indices).sum(0)


@dataclass(frozen=True, eq=False)
class Pyramid:
    """An image's cells at every scale, with the levels stacked vertically."""

    cells: np.ndarray  # (rows, columns, CHANNELS)
    corners: np.ndarray  # (squares,): each square's first flat index in `cells`
    centers: np.ndarray  # (squares,): in the image, as x + iy
    widths: np.ndarray  # (squares,): of each square's box, in image pixels

    @classmethod
    def from_image(cls, luma: np.ndarray, side: int) -> Self:
        """Scale `luma` to a mean `side` in pixels, then downscale until it fits in one square."""
        step = max(math.sqrt(luma.size) / side, 0.5)  # image pixels per pixel of the level
        level, scale = luma, step
        levels: list[tuple[np.ndarray, float]] = []
        while not levels or min(luma.shape) / step >= 0.8 * BOX_PIXELS:
            rows, columns = (_count_cells(length / step) for length in luma.shape)
            width, height = CELL_PIXELS * columns, CELL_PIXELS * rows
            level = Window(get_image_center(level), width * scale).crop(level, width, height)
            levels.append((compute_cell_channels(level), step))
            step, scale = step * LEVEL_STEP, LEVEL_STEP
        return cls._from_levels(levels, get_image_center(luma))

    @classmethod
    def _from_levels(cls, levels: list[tuple[np.ndarray, float]], image_center: complex) -> Self:
        stride = levels[0][0].shape[1]
        cells = np.zeros((sum(len(level) for level, _ in levels), stride, CHANNELS), np.uint8)
        corners, centers, widths, top = [], [], [], 0
        for level, step in levels:
            rows, columns = level.shape[:2]
            cells[top : top + rows, :columns] = level
            y, x = np.arange(rows - CELLS + 1)[:, None], np.arange(columns - CELLS + 1)
            offsets = x + 1j * y - complex(columns - CELLS, rows - CELLS) / 2
            corners.append(((top + y) * stride + x).ravel() * CHANNELS)
            centers.append(image_center + offsets.ravel() * CELL_PIXELS * step)
            widths.append(np.full(offsets.size, BOX_PIXELS * step))
            top += rows
        return cls(cells, *map(np.concatenate, (corners, centers, widths)))


@dataclass(frozen=True, eq=False)
class CascadeDetector:
    """The stages of the cascade, and a linear box regression on a square's features."""

    stages: list[Stage]
    box_weights: np.ndarray  # (features + 1, 4): to translation in x and y, log scale and radians

    def detect_boxes(self, luma: np.ndarray, side: int) -> dict[Window, float]:
        """Return the boxes in `luma`, scanned at a mean `side`, and their votes, descending.

        A box's votes are the summed margins of its squares over the last stage's threshold.
        """
        pyramid = Pyramid.from_image(luma, side)
        squares = np.arange(len(pyramid.corners))
        scores = np.zeros(len(squares), np.float32)
        for stage in self.stages:
            scores += stage.score_squares(pyramid.cells, pyramid.corners[squares])
            is_accepted = scores > stage.min_score
            squares, scores = squares[is_accepted], scores[is_accepted]
        features = extract_square_features(pyramid.cells, pyramid.corners[squares])
        corrections = (features @ self.box_weights[:-1] + self.box_weights[-1]).astype(float)
        translations, log_axes = corrections.view(complex).T
        widths = pyramid.widths[squares]
        centers, axes = pyramid.centers[squares] + widths * translations, widths * np.exp(log_axes)
        boxes = _merge_boxes(centers, axes, scores - self.stages[-1].min_score)
        return dict(sorted(boxes, key=lambda pair: -pair[1])[:MAX_BOXES])


@cache
def load_detector() -> CascadeDetector:
    """Return the bundled detector of human faces, which every active shape model uses."""
    arrays = models.load_arrays("asm_detector")
    stages = [
        Stage(
            arrays[f"features{index}"].astype(np.intp),
            arrays[f"thresholds{index}"].astype(np.uint8),
            arrays[f"leaves{index}"].astype(np.float32),
            min_score,
        )
        for index, min_score in enumerate(arrays["least_scores"].tolist())
    ]
    return CascadeDetector(stages, arrays["placing"].astype(np.float32))


def compute_cell_channels(image: np.ndarray) -> np.ndarray:
    """Return (rows, columns, CHANNELS) `uint8` features, normalized by the local contrast."""
    rows, columns = (length // CELL_PIXELS for length in image.shape)
    pooled = cv2.blur(compute_orientation_maps(image), (4, 4))[2::CELL_PIXELS, 2::CELL_PIXELS]
    edges = np.concatenate([pooled[:rows], pooled[rows:]], axis=2)
    contrast = cv2.blur(edges @ np.ones(8, np.float32), (5, 5)) + 0.5
    intensity = cv2.resize(image.astype(np.float32), (columns, rows), interpolation=cv2.INTER_AREA)
    intensity -= cv2.blur(intensity, (5, 5))
    channels = np.empty((rows, columns, CHANNELS), np.float32)
    channels[..., :8] = 200 * np.sqrt(np.abs(edges) / contrast[..., None])
    channels[..., 8] = 128 + 25 * intensity / contrast
    return channels.clip(0, 255).astype(np.uint8)


def extract_square_features(cells: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return (squares, features) for the squares at flat indices `corners` of `cells`."""
    return cells.take(corners[:, None] + _compute_feature_offsets(cells))


def _compute_feature_offsets(cells: np.ndarray) -> np.ndarray:
    """Return the flat offset in `cells` of each feature from its square's corner."""
    row_starts = np.arange(CELLS) * cells[0].size
    return (row_starts[:, None] + np.arange(CELLS * CHANNELS)).ravel()


def _count_cells(pixels: float) -> int:
    return max(round(pixels / CELL_PIXELS) + 2 * MARGIN_CELLS, CELLS)


def _merge_boxes(
    centers: np.ndarray, axes: np.ndarray, votes: np.ndarray
) -> Iterator[tuple[Window, float]]:
    """Cluster the boxes greedily by `votes`. Yield each cluster's weighted mean and total votes."""
    while len(votes):
        best = votes.argmax()
        is_near = np.abs(centers - centers[best]) < MERGE_WIDTHS * abs(axes[best])
        cluster = is_near & (np.abs(np.log(np.abs(axes / axes[best]))) < MERGE_LOG_SCALE)
        total = float(votes[cluster].sum())
        weights = votes[cluster] / total
        yield Window(complex(centers[cluster] @ weights), complex(axes[cluster] @ weights)), total
        centers, axes, votes = centers[~cluster], axes[~cluster], votes[~cluster]
