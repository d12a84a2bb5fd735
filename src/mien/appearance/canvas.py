"""A model's reference frame, its expression measures, and its compressed image storage."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from mien.core import ibug
from mien.core.face import convert_aperture_to_openness, measure_aperture
from mien.face.backend import LandmarkBackend
from mien.geometry.transforms import fit_affine_matrix
from mien.io.archives import Arrays
from mien.subspace.grid import RGB_TO_OPPONENT, ColorGrid
from mien.subspace.model import Subspace, read_finite_array
from mien.subspace.warps import Bends, warp_points

BLOCK_SIZE = 16
ROUNDING = 0.35  # under 0.5, so that noise quantizes to zero
_COSINES = np.cos(np.pi / BLOCK_SIZE * np.outer(np.arange(BLOCK_SIZE), np.arange(BLOCK_SIZE) + 0.5))
_COSINES /= np.linalg.norm(_COSINES, axis=1, keepdims=True)
_DCT_BASIS = np.kron(_COSINES, _COSINES).astype(np.float32)

SHARED = "shared"
RIGID_POINTS = np.r_[0, 1, 15, 16, 27:30, 31, 33, 35, 36, 39, 42, 45]  # robust to expression
# Excludes eyelids and inner lips: they touch, which would fold the warp. The modes render them.
DEFORMABLE_POINTS = np.r_[0:36, 36, 39, 42, 45, 48:60]
GRID_POINTS = 8000  # fitting uses a lower resolution than rendering
FEATURE_WEIGHT = 3.0

MEASURES = ("left_eye", "right_eye", "mouth_opening", "mouth_width", "brows", "pitch", "yaw")
EYES, MOUTH_OPENING = slice(0, 2), 2
# A clearly visible change in each of `MEASURES`.
MEASURE_SCALES = np.array([0.15, 0.15, 0.03, 0.04, 0.03, 5, 6])
# The same for the signals that a model stores by name, if the tracks hold them.
SIGNAL_SCALES = {"smile": 0.12, "brow_raise": 0.05, "gaze_pitch": 4.0, "gaze_yaw": 4.0}


def compress_images(images: np.ndarray, step: float) -> np.ndarray:
    """Quantize the block DCT of (count, height, width, 3) RGB images.

    The result has shape (3, BLOCK_SIZE**2, count, block_rows, block_columns).
    """
    count, height, width, _ = images.shape
    padding = 0, -height % BLOCK_SIZE, 0, -width % BLOCK_SIZE
    rows, columns = -(-height // BLOCK_SIZE), -(-width // BLOCK_SIZE)
    quantized = np.empty((3, BLOCK_SIZE**2, count, rows * columns), np.int16)
    for index, image in enumerate(images):  # a single image fits in the CPU cache
        padded = cv2.copyMakeBorder(np.float32(image), *padding, cv2.BORDER_REPLICATE)
        opponent = cv2.transform(padded, RGB_TO_OPPONENT / step)
        blocks = opponent.reshape(rows, BLOCK_SIZE, columns, BLOCK_SIZE, 3).transpose(4, 1, 3, 0, 2)
        spectrum = _DCT_BASIS @ blocks.reshape(3, BLOCK_SIZE**2, -1)
        quantized[:, :, index] = (spectrum + np.copysign(ROUNDING, spectrum)).clip(-32767, 32767)
    dtype = np.int8 if np.abs(quantized).max(initial=0) < 128 else np.int16
    return quantized.astype(dtype).reshape(3, BLOCK_SIZE**2, count, rows, columns)


def decompress_images(quantized: np.ndarray, step: float, shape: tuple[int, ...]) -> np.ndarray:
    """Invert `compress_images`. Raise ValueError if `shape`, (height, width), does not match."""
    _, _, count, rows, columns = quantized.shape
    block_counts = [-(-side // BLOCK_SIZE) for side in shape]
    if quantized.dtype.kind != "i" or min(shape) < 1 or [rows, columns] != block_counts:
        raise ValueError(f"the DCT coefficients do not match the image shape {shape}")
    images = np.empty((count, *shape, 3), np.float32)
    for index, image in enumerate(images):  # a single image fits in the CPU cache
        spectrum = quantized[:, :, index].reshape(3, BLOCK_SIZE**2, -1).astype(np.float32)
        channels = list(spectrum.swapaxes(1, 2) @ _DCT_BASIS)
        blocks = cv2.transform(cv2.merge(channels), step * RGB_TO_OPPONENT.T)
        blocks = blocks.reshape(rows, columns, BLOCK_SIZE, 3 * BLOCK_SIZE).swapaxes(1, 2)
        image[:] = blocks.reshape(rows * BLOCK_SIZE, -1, 3)[: shape[0], : shape[1]]
    return images


@dataclass(frozen=True, eq=False)
class MeanShape:
    """The mean landmarks on the canvas, and the projection from their offsets to bends."""

    points: np.ndarray  # (68, 2)
    to_bend: np.ndarray  # (bends, 2 * len(BENDING))

    def estimate_warp(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the transform and bend that approximately map the mean shape to `points`."""
        transform = fit_affine_matrix(self.points[RIGID_POINTS], points[RIGID_POINTS])
        offsets = warp_points(points, np.linalg.inv(transform)) - self.points
        return transform, self.to_bend @ offsets[DEFORMABLE_POINTS].ravel()

    @cached_property
    def width(self) -> float:
        """The face's width on the canvas."""
        return float(np.ptp(self.points[:, 0]))


@dataclass(frozen=True, eq=False)
class Canvas:
    """The reference frame of a model: with `landmarks` for a face, or `finder` for an object."""

    names: tuple[str, ...]
    masks: np.ndarray  # (regions, height, width)
    outline: np.ndarray  # (height, width) opacity, from 0 to 1
    bends: Bends
    landmarks: MeanShape | None = None
    finder: Subspace | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Height and width."""
        return self.masks.shape[1:]

    @cached_property
    def grid(self) -> ColorGrid:
        """The sample points of a fit. All regions but the largest have `FEATURE_WEIGHT`."""
        emphasis = np.full(len(self.names), FEATURE_WEIGHT)
        emphasis[self.masks.sum((1, 2)).argmax()] = 1
        shape = ColorGrid.from_masks(self.masks, GRID_POINTS).shape
        return ColorGrid(self.masks, shape, 3, self.bends, emphasis)

    def to_arrays(self) -> Arrays:
        """Return the canvas as named arrays, for a model's file."""
        arrays = {
            "names": np.array(self.names),
            "masks": self.masks,
            "outline": np.rint(255 * self.outline).astype(np.uint8),
            "flows": self.bends.flows.astype(np.float16),
        }
        if self.landmarks:
            arrays["mean_points"] = self.landmarks.points
            arrays["to_bend"] = self.landmarks.to_bend.astype(np.float32)
        if self.finder:
            arrays |= {f"finder_{name}": array for name, array in self.finder.to_arrays().items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Canvas:
        """Invert `to_arrays`. Inconsistent arrays raise ValueError or KeyError."""
        names = tuple(map(str, arrays["names"]))
        _, height, width = arrays["masks"].shape
        count, rows, columns, _ = arrays["flows"].shape
        masks = read_finite_array(arrays, "masks", len(names), height, width) > 0
        outline = read_finite_array(arrays, "outline", height, width) / 255
        bends = Bends((height, width), read_finite_array(arrays, "flows", count, rows, columns, 2))
        has_unique_names = len({SHARED, *names}) == len(names) + 1
        if not (names and has_unique_names and masks.any((1, 2)).all() and min(rows, columns) > 1):
            raise ValueError("names, masks or flows are invalid")
        if "mean_points" in arrays:
            points = read_finite_array(arrays, "mean_points", ibug.POINT_COUNT, 2, dtype=float)
            offset_count = 2 * len(DEFORMABLE_POINTS)
            to_bend = read_finite_array(arrays, "to_bend", count, offset_count, dtype=float)
            return cls(names, masks, outline, bends, MeanShape(points, to_bend))
        finder_arrays = {key[7:]: arrays[key] for key in arrays if key.startswith("finder_")}
        return cls(names, masks, outline, bends, finder=Subspace.from_arrays(finder_arrays))


def refit_lips(backend: LandmarkBackend, luma: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return `points` with the lips refitted to `luma`; tracked lips lag between fits."""
    initialized = backend.initialize_fitter(luma, backend.compute_window(points))
    points = points.copy()
    if initialized:
        points[ibug.MOUTH] = initialized[1].points[ibug.MOUTH]
    return points


def measure_expression(points: np.ndarray, openness: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """Return (..., 7) `MEASURES` from (..., 68, 2) points. Lengths are in eye spans."""
    positions = points @ np.array([1, 1j])
    right, left = (positions[..., corner, None] for corner in ibug.OUTER_EYE_CORNERS)
    normalized = (positions - right) / (left - right)
    opening = np.abs(normalized[..., 61:64] - normalized[..., 67:64:-1]).mean(-1)
    width = np.abs(normalized[..., 54] - normalized[..., 48])
    brows = -normalized[..., ibug.BROWS].imag.mean(-1)
    if np.isnan(openness).any():  # NaN for small or occluded eyes
        apertures = measure_aperture(points[..., [ibug.LEFT_EYE, ibug.RIGHT_EYE], :])
        openness = np.where(np.isnan(openness), convert_aperture_to_openness(apertures), openness)
    lengths = np.stack([opening, width, brows], -1)
    return np.concatenate([openness, lengths, pose[..., :2]], -1).astype(np.float32)


def fill_gaps(values: np.ndarray, default: float = np.nan) -> np.ndarray:
    """Interpolate the NaN in a series. If it has no finite value, return `default` throughout."""
    indices = np.flatnonzero(np.isfinite(values))
    if not len(indices):
        return np.full(len(values), default)
    return np.interp(np.arange(len(values)), indices, values[indices])
