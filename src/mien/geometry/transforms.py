"""Similarity and affine transforms, Procrustes analysis, and windows onto an image.

Where a shape is complex, x + iy, a similarity transform is `translation + factor * shape`.
"""

import cmath
from typing import NamedTuple

import cv2
import numpy as np

HALF_PIXEL = 0.5 + 0.5j
ALIASING_STEP = 2.0  # bilinear sampling skips pixels when its step is larger than this
_WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


class Window(NamedTuple):
    """A similarity transform in complex numbers: an image point is `center + axis * local`.

    Local coordinates run from -0.5 to 0.5 across the window, so `abs(axis)` is its width in pixels.
    """

    center: complex
    axis: complex

    @property
    def width(self) -> float:
        """The width in pixels."""
        return abs(self.axis)

    @property
    def radians(self) -> float:
        """The rotation angle, positive clockwise on the screen."""
        return cmath.phase(self.axis)

    def to_image(self, local: np.ndarray) -> np.ndarray:
        """Map (..., 2) points from local coordinates to pixels."""
        return as_pairs(self.center + self.axis * as_complex(local))

    def to_local(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 2) points from pixels to local coordinates."""
        return as_pairs((as_complex(points) - self.center) / self.axis)

    def is_near(self, window: Window, widths: float) -> bool:
        """Return whether the centers are closer than `widths` times the larger width."""
        return abs(self.center - window.center) < widths * max(self.width, window.width)

    def crop(self, image: np.ndarray, width: int, height: int | None = None) -> np.ndarray:
        """Resample the window to `width` by `height` pixels, replicating the image border."""
        height = height or width
        center, step = self.center, self.axis / width
        if abs(step) > ALIASING_STEP:
            image, center, step = _downsample_window(image, center, step, width, height)
        origin = center - step * complex(width - 1, height - 1) / 2
        matrix = np.array((step.real, -step.imag, origin.real, step.imag, step.real, origin.imag))
        return cv2.warpAffine(
            image, matrix.reshape(2, 3), (width, height), None, _WARP_FLAGS, cv2.BORDER_REPLICATE
        )


def _downsample_window(
    image: np.ndarray, center: complex, step: complex, width: int, height: int
) -> tuple[np.ndarray, complex, complex]:
    """Crop and downsample to avoid aliasing. Return the image with its `center` and `step`."""
    cosine, sine = abs(step.real), abs(step.imag)
    half_width = int(cosine * (width / 2 + 2) + sine * (height / 2 + 2))
    half_height = int(sine * (width / 2 + 2) + cosine * (height / 2 + 2))
    x, y = int(center.real), int(center.imag)
    left, top = max(x - half_width, 0), max(y - half_height, 0)
    crop = image[top : max(y + half_height, 0), left : max(x + half_width, 0)]
    if not crop.size:
        return image, center, step
    center -= complex(left, top)
    while abs(step) > ALIASING_STEP and min(crop.shape[:2]) >= 4:
        factor = 4 if abs(step) > 2 * ALIASING_STEP else 2  # a factor of 4 reads only half the rows
        rows, columns = crop.shape[0] // factor, crop.shape[1] // factor
        crop = cv2.resize(crop[: factor * rows, : factor * columns], (columns, rows))
        center, step = (center + HALF_PIXEL) / factor - HALF_PIXEL, step / factor
    return crop, center, step


def compute_enclosing_window(points: np.ndarray, radians: float, margin: float = 1.3) -> Window:
    """Return the square around (n, 2) `points`, rotated by `radians` and scaled by `margin`."""
    rotation = cmath.rect(1, radians)
    unrotated = as_pairs(as_complex(points) / rotation)
    (left, top), (right, bottom) = unrotated.min(0).tolist(), unrotated.max(0).tolist()
    width = margin * max(right - left, bottom - top, 1)
    return Window(complex(left + right, top + bottom) / 2 * rotation, width * rotation)


def is_inside(positions: np.ndarray, image: np.ndarray, margin: float = 0) -> np.ndarray:
    """Return which complex `positions` lie more than `margin` pixels inside `image`."""
    height, width = image.shape[:2]
    is_inside_x = np.abs(positions.real - width / 2) < width / 2 - margin
    return is_inside_x & (np.abs(positions.imag - height / 2) < height / 2 - margin)


def as_complex(points: np.ndarray) -> np.ndarray:
    """View (..., 2) points as (...) complex numbers."""
    return np.ascontiguousarray(points, np.float64).view(np.complex128)[..., 0]


def as_pairs(numbers: np.ndarray) -> np.ndarray:
    """View (...) complex numbers as (..., 2) points."""
    return numbers[..., None].view(np.float64)


def fit_similarity(reference: np.ndarray, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least-squares translation and factor from `reference` to each of `shapes`."""
    centroid = reference.sum() / len(reference)
    centered = reference - centroid
    factor = shapes @ centered.conj() / np.vdot(centered, centered).real
    return shapes.sum(-1) / len(reference) - factor * centroid, factor


def align_shapes(reference: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Remove the similarity transform of each shape, into the tangent space of `reference`."""
    translation, factor = fit_similarity(reference, shapes)
    return (shapes - translation[..., None]) / factor[..., None]


def compute_mean_shape(shapes: np.ndarray) -> np.ndarray:
    """Return the Procrustes mean of (shapes, points): centered, unit norm, mean rotation."""
    centered = shapes - shapes.mean(1, keepdims=True)
    normalized = centered / np.linalg.norm(centered, axis=1, keepdims=True)
    mean = np.linalg.eigh(normalized.T @ normalized.conj())[1][:, -1]
    rotation = (normalized @ mean.conj()).sum()
    return mean * np.exp(1j * np.angle(rotation))


def sample_farthest_points(shape: np.ndarray, count: int) -> np.ndarray:
    """Return the sorted indices of up to `count` points, by farthest-point sampling."""
    selected, distances = [], np.abs(shape - shape.mean()) + 1e6
    for _ in range(min(count, len(shape))):
        selected.append(int(distances.argmax()))
        distances = np.minimum(distances, np.abs(shape - shape[selected[-1]]))
        distances[selected] = -1
    return np.sort(selected)


def compute_bounding_box(points: np.ndarray, margin: float, shape: tuple[int, ...]) -> list[int]:
    """Return a non-empty [left, top, right, bottom] around `points`, clipped to `shape`."""
    size = np.array(shape[1::-1])
    low = np.clip(points.min(0) - margin, 0, size - 1).astype(int)
    high = np.clip(points.max(0) + margin + 1, low + 1, size).astype(int)
    return low.tolist() + high.tolist()


def build_similarity_matrix(
    translation: complex | np.ndarray, factor: complex | np.ndarray
) -> np.ndarray:
    """Return the (..., 3, 3) matrices that map z = x + iy to `translation + factor * z`."""
    row = np.stack([factor, 1j * factor, translation], -1)
    return np.stack([row.real, row.imag, np.broadcast_to([0, 0, 1], row.shape)], -2)


def fit_similarity_matrix(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the least-squares 3x3 similarity from (points, 2) `source` to `target`."""
    return build_similarity_matrix(*fit_similarity(source @ (1, 1j), target @ (1, 1j)))


def fit_affine_matrix(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the least-squares 3x3 affine transform from (points, 2) `source` to `target`."""
    rows = np.column_stack([source, np.ones(len(source))])
    return np.vstack([np.linalg.solve(rows.T @ rows, rows.T @ target).T, (0, 0, 1)])


def compute_fill_transform(shape: tuple[int, ...], target: tuple[int, ...]) -> np.ndarray:
    """Return the transform that centers an image of `shape` and scales it to cover `target`."""
    scale = max(target[0] / shape[0], target[1] / shape[1])
    x, y = (np.array(target[1::-1]) - 1 - scale * (np.array(shape[1::-1]) - 1)) / 2
    return build_similarity_matrix(complex(x, y), scale)
