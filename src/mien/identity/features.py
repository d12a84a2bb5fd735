"""Compute the face descriptors and color histograms that distinguish the people in one video."""

import cv2
import numpy as np

from mien import models
from mien.geometry.transforms import Window, is_inside

PATCH_PIXELS, GRID_CELLS, ANGLE_BINS = 64, 8, 8
# Each region's center and width in face window coordinates, and its (columns, rows) of samples.
type Region = tuple[complex, float, tuple[int, int]]
HAIR = -0.47j, 0.5, (16, 6)
SKIN = 0.02j, 0.4, (10, 10)
CLOTHES = 1.05j, 1.3, (24, 12)
LUMA_BINS, CHROMA_BINS = 8, 7
COLOR_BINS = LUMA_BINS * CHROMA_BINS**2
CHROMA_STEP = 0.14  # the bin width, in log ratios of the primaries

_CELL_OF_PIXEL = np.arange(PATCH_PIXELS) // (PATCH_PIXELS // GRID_CELLS)
_BIN_OFFSETS = (_CELL_OF_PIXEL[:, None] * GRID_CELLS + _CELL_OF_PIXEL) * ANGLE_BINS
_MIRRORED_BINS = (ANGLE_BINS // 2 - np.arange(ANGLE_BINS)) % ANGLE_BINS


def compute_face_descriptor(luma: np.ndarray, window: Window) -> np.ndarray:
    """Return a unit vector. Dot products are high within a person, and near 0 between people."""
    model = models.load_arrays("identity")
    vector = (extract_face_features(luma, window) - model["mean"]) @ model["projection"]
    return (vector / np.linalg.norm(vector)).astype(np.float32)


def extract_face_features(luma: np.ndarray, window: Window) -> np.ndarray:
    """Return histograms of oriented gradients and a thumbnail, both invariant to mirroring."""
    head_window = Window(window.center - 0.08j * window.axis, window.axis)  # includes some hair
    patch = head_window.crop(luma, PATCH_PIXELS).astype(np.float32)
    magnitude, angle = cv2.cartToPolar(cv2.Sobel(patch, -1, 1, 0), cv2.Sobel(patch, -1, 0, 1))
    bins = _BIN_OFFSETS + (angle * (ANGLE_BINS / (2 * np.pi)) + 0.5).astype(int) % ANGLE_BINS
    hog = np.bincount(bins.ravel(), magnitude.ravel(), GRID_CELLS**2 * ANGLE_BINS)
    hog = hog.reshape(GRID_CELLS, GRID_CELLS, ANGLE_BINS)
    hog = (hog + hog[:, ::-1, _MIRRORED_BINS])[:, : GRID_CELLS // 2]
    hog = np.sqrt(hog / (hog.sum(2, keepdims=True) + hog.mean() * ANGLE_BINS / 2 + 1e-6))
    thumbnail = cv2.resize(patch + patch[:, ::-1], (16, 16), interpolation=cv2.INTER_AREA)
    log_intensity = np.log(thumbnail[:, :8] + 20)
    return np.r_[hog.ravel(), 0.5 * (log_intensity - log_intensity[5:13, 4:].mean()).ravel()]


def compute_color_histograms(
    rgb: np.ndarray, window: Window, occluders: list[Window]
) -> np.ndarray:
    """Return the (2, COLOR_BINS) histograms of the head and of the clothes.

    Each sums to the fraction of its region that is inside the image and outside `occluders`.
    """
    hair, skin, clothes = (
        _compute_histogram(rgb, window, occluders, region) for region in (HAIR, SKIN, CLOTHES)
    )
    return np.array([(hair + skin) / 2, clothes])


def _compute_histogram(
    rgb: np.ndarray, window: Window, occluders: list[Window], region: Region
) -> np.ndarray:
    center, width, (columns, rows) = region
    row_offsets = np.linspace(-0.5j, 0.5j, rows) * rows / columns
    grid = np.linspace(-0.5, 0.5, columns) + row_offsets[:, None]
    positions = window.center + window.axis * (center + width * grid.ravel())
    is_visible = is_inside(positions, rgb)
    for occluder in occluders:
        is_visible &= np.abs(positions - occluder.center) > 0.6 * occluder.width
    pixels = rgb[positions.imag[is_visible].astype(int), positions.real[is_visible].astype(int)]
    red, green, blue = np.log(pixels + np.float32(20)).T
    luma = (red + green + blue - 3 * np.log(20)) / (3 * np.log(275 / 20)) * (LUMA_BINS - 1)
    chroma = np.array([red - green, (red + green) / 2 - blue]) / CHROMA_STEP + (CHROMA_BINS - 1) / 2
    # Soft binning makes the histogram continuous under small changes of illumination.
    red_green, yellow_blue = (_compute_bin_weights(axis, CHROMA_BINS) for axis in chroma)
    joint = (red_green[:, :, None] * yellow_blue[:, None]).reshape(len(luma), CHROMA_BINS**2)
    histogram = _compute_bin_weights(luma, LUMA_BINS).T @ joint
    return histogram.ravel().astype(np.float32) / len(positions)


def _compute_bin_weights(values: np.ndarray, bin_count: int) -> np.ndarray:
    return np.maximum(1 - np.abs(values.clip(0, bin_count - 1)[:, None] - np.arange(bin_count)), 0)
