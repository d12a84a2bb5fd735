"""One pyramid level: the images, cropped and filtered for sampling on a grid."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from mien.subspace.grid import Grid
from mien.subspace.warps import build_scaling, resample_image, warp_points

CACHE_BYTES = 400 << 20
BATCH_SAMPLES = 1 << 19
CONTRAST_SIGMA = 1.5  # in grid steps
CONTRAST_FLOOR = 0.3  # added in quadrature to the local deviation, as a fraction of its RMS
NAN_BORDER = (np.nan,) * 4
Images = Sequence[np.ndarray] | np.ndarray


class Samples(NamedTuple):
    """Images on a grid, as (images, samples)."""

    values: np.ndarray
    valid: np.ndarray  # 1 for a valid sample; 0 for a missing one, whose value is 0


class Filter(NamedTuple):
    """A difference of Gaussians, in grid steps. It is linear, so it preserves subspaces."""

    smoothing_sigma: float = 0.6  # sigma
    shading_sigma: float = 3.0
    shading_fraction: float = 1  # the fraction of the low-pass image that is subtracted
    pixel_spacing: float = 1  # images are first downsampled to about this spacing


class Tone(NamedTuple):
    """The intensity statistics of an image set. Solvers use (intensity - mean) / std."""

    mean: float
    std: float


def to_intensities(image: np.ndarray, channels: int) -> np.ndarray:
    """Convert to float32 with 1 or 3 `channels`. Integers are divided by their dtype's maximum."""
    values = image.astype(np.float32).reshape(*image.shape[:2], -1)
    if image.dtype.kind in "iu":
        values *= np.float32(1 / np.iinfo(image.dtype).max)
    elif not np.isfinite(values).all():
        values[np.isinf(values)] = np.nan
    if values.shape[2] in (2, 4):  # composite the alpha channel over mid-gray
        values = 0.5 + (values[..., :-1] - 0.5) * values[..., -1:].clip(0, 1)
    if values.shape[2] == 1:
        return values[..., 0] if channels == 1 else values.repeat(3, 2)
    return cv2.transform(values, np.full((1, 3), 1 / 3)) if channels == 1 else values


def iterate_batches(indices: np.ndarray, samples_per_image: int) -> Iterator[np.ndarray]:
    """Split image `indices` into batches, to bound the size of temporary arrays."""
    batch_size = max(1, BATCH_SAMPLES // samples_per_image)
    return (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))


def crop_and_downsample(
    image: np.ndarray, box: Sequence[int], step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Crop to `box` (left, top, right, bottom), and downsample for sampling every `step` pixels.

    Return the crop, and the transform from image coordinates to crop coordinates.
    """
    left, top, right, bottom = box
    crop = image[top:bottom, left:right]
    factor = max(1, min(int(step + 0.3), *crop.shape[:2]))
    if factor > 1:
        height, width = crop.shape[0] // factor, crop.shape[1] // factor
        crop = crop[: height * factor, : width * factor]
        crop = cv2.resize(crop, (width, height), interpolation=cv2.INTER_AREA)
    return crop, build_scaling(1 / factor, [(0.5 - edge) / factor - 0.5 for edge in (left, top)])


class Level:
    """The images at the resolution of `grid`, cropped to `margin` box sizes around its position.

    Without a `tone` the values are local contrast, which is insensitive to lighting. With one they
    are normalized intensities. `prefilter` is a `Filter`, True for the default, or False for none.
    """

    def __init__(
        self,
        images: Images,
        grid: Grid,
        transforms: np.ndarray,
        tone: Tone | None = None,
        margin: float = 0.25,
        prefilter: bool | Filter = True,
    ) -> None:
        self.images = images
        self.grid = grid
        self._tone = tone
        self._filter = Filter() if prefilter is True else prefilter
        corners = warp_points(grid.corners, transforms)
        low, high = corners.min(1), corners.max(1)
        padding = margin * (high - low) + 4
        boxes = np.hstack([low - padding, high + padding])
        self._boxes = boxes.clip(0, 1 << 30).astype(int).tolist()
        diagonals = corners[:, 2:] - corners[:, 1::-1]
        areas = np.abs(np.linalg.det(diagonals)) / 2
        self._steps = np.sqrt(areas / (grid.shape[0] * grid.shape[1])).tolist()
        self._cache: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._free_cache_bytes = CACHE_BYTES

    def get_crop(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a filtered crop, NaN where missing, and the transform from the input to it."""
        if index in self._cache:
            return self._cache[index]
        crop, from_input = self._prepare_crop(index)
        if crop.nbytes <= self._free_cache_bytes:
            self._free_cache_bytes -= crop.nbytes
            self._cache[index] = crop, from_input
        return crop, from_input

    def warp_images(self, indices: np.ndarray, transforms: np.ndarray, border: int) -> np.ndarray:
        """Warp images onto the grid, extended by `border` points on each side."""
        shape = (self.grid.shape[0] + 2 * border, self.grid.shape[1] + 2 * border)
        to_input = transforms @ self.grid.to_frame @ build_scaling(1, -border)
        images = np.empty((len(indices), *shape, self.grid.channels), np.float32)
        for image, index, transform in zip(images, indices.tolist(), to_input, strict=True):
            crop, from_input = self.get_crop(index)
            image[:] = resample_image(crop, from_input @ transform, shape, np.nan).reshape(
                image.shape
            )
        return images

    def sample_images(
        self, indices: np.ndarray, transforms: np.ndarray, bends: np.ndarray | None = None
    ) -> Samples:
        """Sample images on the grid. `transforms` and `bends` have one entry per index."""
        if bends is None or not bends.size:
            values = self.grid.gather_samples(self.warp_images(indices, transforms, 0))
        else:
            values = self.grid.gather_samples(self._warp_with_bends(indices, transforms, bends))
        missing = np.isnan(values)
        values[missing] = 0
        return Samples(values, (~missing).astype(np.float32))

    def _warp_with_bends(
        self, indices: np.ndarray, transforms: np.ndarray, bends: np.ndarray
    ) -> np.ndarray:
        grid, points = self.grid, self.grid.frame_coordinates
        images = np.empty((len(indices), *grid.shape, grid.channels), np.float32)
        for row, index in enumerate(indices.tolist()):
            crop, from_input = self.get_crop(index)
            flow = (bends[row].astype(np.float32) @ grid.flows).reshape(points.shape)
            coordinates = cv2.transform(points + flow, (from_input @ transforms[row])[:2])
            warped = cv2.remap(crop, coordinates, None, cv2.INTER_LINEAR, borderValue=NAN_BORDER)
            images[row] = warped.reshape(images.shape[1:])
        return images

    def _prepare_crop(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        image, step = self.images[index], self._steps[index]
        left, top, right, bottom = box = self._boxes[index]
        crop = image[top:bottom, left:right]
        if not crop.size or (crop.dtype.kind == "f" and not np.isfinite(crop).any()):
            return np.full((2, 2, self.grid.channels), np.nan, np.float32), np.eye(3)
        holes = None
        spacing = step * self._filter.pixel_spacing if self._filter else step
        if crop.dtype == np.uint8:  # it is faster to downsample before converting to float
            crop, from_input = crop_and_downsample(image, box, spacing)
            values = to_intensities(crop, self.grid.channels)
        else:
            values = to_intensities(crop, self.grid.channels)
            full_box = 0, 0, right - left, bottom - top
            if (missing := np.isnan(values)).any():
                values = _fill_missing(values, (~missing).astype(np.float32), max(step, 1))
                holes = crop_and_downsample(missing.astype(np.float32), full_box, spacing)[0] > 0.5
            values, from_crop = crop_and_downsample(values, full_box, spacing)
            from_input = from_crop @ build_scaling(1, (-left, -top))
        values = self._apply_filter(values, step * from_input[0, 0])
        if holes is not None:
            values[holes] = np.nan
        if self._filter:
            return values, from_input
        # Interpolation loses the outermost pixels. Padding keeps them, unless a filter biased them.
        padded = cv2.copyMakeBorder(values, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
        return padded, build_scaling(1, 1) @ from_input

    def _apply_filter(self, values: np.ndarray, step: float) -> np.ndarray:
        if self._filter:
            values = _blur_image(values, self._filter.smoothing_sigma * step)
        if self._tone is None:
            return _normalize_local_contrast(values, CONTRAST_SIGMA * step)
        if self._tone.mean:
            values = values - self._tone.mean
        if self._filter and self._filter.shading_fraction:
            shading = _blur_image(values, self._filter.shading_sigma * step)
            values = cv2.scaleAdd(shading, -self._filter.shading_fraction, values)
        return values * np.float32(1 / self._tone.std)


def _blur_image(values: np.ndarray, sigma: float) -> np.ndarray:
    kernel_size = 2 * int(2.5 * sigma + 0.75) + 1
    return cv2.GaussianBlur(values, (kernel_size, kernel_size), sigma)


def _fill_missing(values: np.ndarray, valid: np.ndarray, sigma: float) -> np.ndarray:
    """Replace NaN by normalized convolution, so that filters do not propagate it."""
    epsilon = np.float32(1e-4)
    total = _blur_image(np.nan_to_num(values), 2 * sigma) + epsilon * np.nanmean(values)
    return np.where(valid > 0, values, total / (_blur_image(valid, 2 * sigma) + epsilon))


def _normalize_local_contrast(values: np.ndarray, sigma: float) -> np.ndarray:
    """Subtract the local mean and divide by the local deviation, with a floor for uniform areas."""
    low, high = cv2.minMaxLoc(values)[:2]
    if high - low <= 2e-6 * max(abs(low), abs(high)):  # constant, up to rounding error
        return np.zeros_like(values)
    values = (values - low) * (1 / (high - low))
    detail = values - _blur_image(values, sigma)
    variance = _blur_image(detail * detail, sigma)
    return detail / np.sqrt(variance + (CONTRAST_FLOOR**2 * cv2.mean(variance)[0] + 1e-12))
