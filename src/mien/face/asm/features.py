"""Image features: the patch pyramid, gradient histograms, and a kernel machine on them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import cv2
import numpy as np

from mien.geometry.transforms import (
    Window,
    align_shapes,
    as_complex,
    as_pairs,
    compute_enclosing_window,
    compute_mean_shape,
    fit_similarity,
)

LEVEL_PIXELS = (28, 44, 68, 96)  # the window's width at each pyramid level
LEVELS = range(len(LEVEL_PIXELS))
BORDER_PIXELS = 4
CELL_PIXELS = 3.0
BOX_PIXELS = 80

# An orientation bin is the gradient's projection on its direction minus 0.65 of the magnitude, so
# it responds within 50 degrees. Weights on (x, y, magnitude), with shape (2, 3, 4 directions).
_ANGLES = np.arange(8).reshape(2, 4) * np.pi / 4
_BINS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES), np.full((2, 4), -0.65)], 1, dtype=np.float32)


class AlignedShape(NamedTuple):
    """Landmarks in window coordinates, with their image and window."""

    luma: np.ndarray
    window: Window
    local_points: np.ndarray  # (points, 2)

    @classmethod
    def from_points(cls, luma: np.ndarray, reference: np.ndarray, points: np.ndarray) -> Self:
        """Align `points`, in pixels of `luma`, to the `reference` shape."""
        window = fit_window(reference, points)
        return cls(luma, window, window.to_local(points))

    def crop_level(self, level: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the patch of a pyramid level, and the landmarks in its pixels, as x + iy."""
        pixels = LEVEL_PIXELS[level]
        side = pixels + 2 * BORDER_PIXELS
        patch = Window(self.window.center, self.window.axis * side / pixels).crop(self.luma, side)
        return patch, as_complex(self.local_points) * pixels + (side - 1) / 2 * (1 + 1j)


def compute_reference_shape(shapes: np.ndarray) -> np.ndarray:
    """Return the mean of `shapes`, (count, points, 2), scaled so its window is the unit square."""
    mean = as_pairs(1000 * compute_mean_shape(as_complex(shapes)))
    return compute_enclosing_window(mean, 0).to_local(mean)


def fit_window(reference: np.ndarray, points: np.ndarray) -> Window:
    """Return the window in whose coordinates `points` are closest to `reference`."""
    center, axis = fit_similarity(as_complex(reference), as_complex(points))
    return Window(complex(center), complex(axis) or 1)


def align_to_reference(reference: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Convert each of `shapes`, (..., points, 2), to the coordinates of its window."""
    return as_pairs(align_shapes(as_complex(reference), as_complex(shapes)))


def get_image_center(luma: np.ndarray) -> complex:
    """Return the center of `luma`, as x + iy."""
    return complex(luma.shape[1] - 1, luma.shape[0] - 1) / 2


def make_grid_offsets(side: int, spacing: float = 1.0) -> np.ndarray:
    """Return the complex offsets of a centered `side` x `side` grid, in row-major order."""
    steps = (np.arange(side) - (side - 1) / 2) * spacing
    return (steps + 1j * steps[:, None]).ravel()


_CELL_OFFSETS = make_grid_offsets(4, CELL_PIXELS)


def sample_image(image: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate `image` bilinearly at a 2D array of complex `positions`."""
    pairs = positions.astype(np.complex64, order="C")[..., None].view(np.float32)
    return cv2.remap(image, pairs, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def compute_orientation_maps(patch: np.ndarray) -> np.ndarray:
    """Return the gradient strength in 8 directions, with shape (2 * height, width, 4).

    Two sets of 4 directions are stacked vertically, because OpenCV is fastest on 4 channels.
    """
    planes = np.empty((3, *patch.shape), np.float32)
    cv2.Sobel(patch, cv2.CV_32F, 1, 0, planes[0], ksize=1)
    cv2.Sobel(patch, cv2.CV_32F, 0, 1, planes[1], ksize=1)
    np.sqrt(planes[0] ** 2 + planes[1] ** 2, out=planes[2])  # OpenCV's is not deterministic
    maps = (planes.reshape(3, -1).T @ _BINS).reshape(2 * len(patch), -1, 4)
    return cv2.threshold(maps, 0, 0, cv2.THRESH_TOZERO, maps)[1]


def normalize_histograms(histograms: np.ndarray) -> np.ndarray:
    """Apply L1-sqrt normalization, which damps strong edges. Low-contrast rows stay small."""
    sums = histograms.sum(1, keepdims=True)
    epsilon = 0.15 * sums.sum() / len(sums) + 1e-3
    return np.sqrt(histograms / (sums + epsilon))


def compute_point_descriptors(patch: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return (points, 128) histograms at complex `positions`: 4x4 cells of 8 directions."""
    maps = cv2.GaussianBlur(compute_orientation_maps(patch), (5, 5), 1.5)
    cells = positions[:, None] + _CELL_OFFSETS
    halves = sample_image(maps[: len(patch)], cells), sample_image(maps[len(patch) :], cells)
    return normalize_histograms(np.concatenate(halves, 1).reshape(len(positions), -1))


def compute_cell_histograms(patch: np.ndarray) -> np.ndarray:
    """Return the histograms of cells of 4x4 pixels, with shape (2, rows, columns, 4)."""
    rows, columns = patch.shape[0] // 4, patch.shape[1] // 4
    halved = cv2.blur(cv2.resize(compute_orientation_maps(patch), (2 * columns, 4 * rows)), (2, 2))
    return cv2.resize(halved, (columns, 2 * rows)).reshape(2, rows, columns, 4)


def compute_box_descriptor(luma: np.ndarray, box: Window) -> np.ndarray:
    """Return the 3,200 features of section 7: 5x5 blocks of 4x4 cells of 8 directions."""
    cells = compute_cell_histograms(box.crop(luma, BOX_PIXELS))
    blocks = cells.reshape(2, 5, 4, 5, 16).transpose(1, 3, 0, 2, 4)
    return normalize_histograms(blocks.reshape(25, -1)).ravel()


@dataclass(frozen=True, eq=False)
class KernelMachine:
    """A linear model on a descriptor's projection and on Gaussian kernels of that projection."""

    mean: np.ndarray  # (features,)
    projection: np.ndarray  # (features, components)
    centers: np.ndarray  # (centers, components)
    weights: np.ndarray  # (1 + components + centers, outputs)

    def __call__(self, descriptors: np.ndarray) -> np.ndarray:
        """Return (rows, outputs) predictions for (rows, features) `descriptors`."""
        return self.compute_design_matrix(descriptors) @ self.weights

    def compute_design_matrix(self, descriptors: np.ndarray) -> np.ndarray:
        """Return a row per descriptor: a constant, the components, and the kernel values."""
        components = (descriptors - self.mean) @ self.projection
        squared_norms = (components * components).sum(1, keepdims=True)
        kernels = np.exp(2 * components @ self.centers.T - self._squared_norms - squared_norms)
        return np.concatenate([np.ones((len(components), 1), np.float32), components, kernels], 1)

    @cached_property
    def _squared_norms(self) -> np.ndarray:
        return (self.centers**2).sum(1)
