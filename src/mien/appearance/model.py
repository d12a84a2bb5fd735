"""A person-specific appearance model: its settings, its body layer, and its file format."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import cv2
import numpy as np

from mien.appearance.canvas import MEASURES, SHARED, SIGNAL_SCALES, Canvas, decompress_images
from mien.core.errors import MienError
from mien.core.settings import PathLike
from mien.geometry.transforms import build_similarity_matrix
from mien.io.archives import Arrays, load_archive, save_archive
from mien.subspace.color_fitting import AFFINE_DOF, GAIN_COUNT, build_solver, sample_aligned_images
from mien.subspace.model import read_finite_array
from mien.subspace.solver import Parameters, Solver
from mien.subspace.warps import compute_scale, warp_points

MIN_FRAME_COUNT = 15
MAX_TRAINING_PIXELS = 400 * 384**2  # total over all training crops in memory
DEFAULT_QUALITY = 75
LIMITS = {
    "energy": (0.01, 1),
    "coefficients": (1, 256),
    "shared": (0, 64),
    "bends": (0, 32),
    "size": (48, 384),
    "frames": (MIN_FRAME_COUNT, 2000),
}

BODY_STEP = 10.0  # quantization step, in gray levels
EARS = [2, 14]  # the landmarks that yaw and pitch displace least
CHIN, BRIDGE = 8, 27
NECK_WIDTH = 0.5  # in face widths; head motion blends into body motion over this distance
# The body takes this fraction of a small head motion. Its lag is bounded, in ear distances for
# translation and in log scale.
BODY_MOTION_GAIN = 0.4
MAX_TRANSLATION_LAG, MAX_SCALE_LAG = 0.15, 0.08

STRAIN_UNIT = 0.02  # a typical affine stretch or shear
KIND = "appearance"
FORMAT = 2  # format 1 has no body
# Quantization steps, in gray levels. Changing one requires a new format.
MEAN_STEP, MODE_STEP, SCENE_STEP = 3.0, 2.0, 16.0


@dataclass(frozen=True)
class Settings:
    """Training settings. `mien.learn` documents each field."""

    energy: float = 0.85
    coefficients: int | None = None
    shared: int = 0
    bends: int = 16
    size: int = 160
    frames: int = 400
    start: float = 0.0
    end: float | None = None

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in LIMITS.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                raise MienError(f"{name} must be from {minimum} to {maximum}, not {value}")
        if self.frames > (maximum := MAX_TRAINING_PIXELS // self.size**2):
            raise MienError(f"frames is {self.frames}; size {self.size} allows {maximum}")
        if not self.start >= 0 or not (self.end is None or self.end > self.start):
            raise MienError(f"start={self.start} and end={self.end} must satisfy 0 <= start < end")


@dataclass(frozen=True, eq=False)
class Body:
    """The layer between the scene and the modes. For an object it is the canvas, and rigid."""

    canvas: Canvas
    colors: np.ndarray  # (height, width, 3)
    opacity: np.ndarray  # (height, width), `uint8`
    origin: np.ndarray  # (x, y) of the canvas in `colors` and `opacity`
    is_articulated: bool = True  # moves independently of the head

    @classmethod
    def from_arrays(cls, arrays: Arrays, canvas: Canvas) -> Body:
        """Read the body from a model's arrays. Raise ValueError or KeyError if inconsistent."""
        if "body" not in arrays:
            opacity = np.rint(255 * canvas.outline).astype(np.uint8)
            return cls(canvas, np.zeros((*canvas.shape, 3)), opacity, np.zeros(2, int), False)
        height, width = arrays["body_opacity"].shape
        opacity = read_finite_array(arrays, "body_opacity", height, width, dtype=np.uint8)
        origin = read_finite_array(arrays, "body_origin", 2, dtype=int)
        margin = np.array([width, height]) - canvas.shape[::-1] - origin
        if not canvas.landmarks or min(*origin, *margin) < 0 or not opacity.any():
            raise ValueError("the canvas lies outside the body")
        colors = decompress_images(arrays["body"], BODY_STEP, opacity.shape)[0]
        return cls(canvas, colors, opacity, origin)

    @property
    def canvas_box(self) -> tuple[slice, slice]:
        """The rows and columns that the canvas covers."""
        (x, y), (height, width) = self.origin, self.canvas.shape
        return np.s_[y : y + height, x : x + width]

    @cached_property
    def support(self) -> np.ndarray:
        """1 in and around the opaque pixels, fading to 0 where no color is needed."""
        dilated = cv2.dilate(np.float32(self.opacity > 0), None, iterations=7)
        return cv2.blur(dilated, (9, 9))

    def compute_head_weights(self, positions: np.ndarray) -> np.ndarray:
        """Return the weight of head motion at (..., 2) canvas positions, 0 on the torso."""
        assert self.canvas.landmarks
        points, width = self.canvas.landmarks.points, self.canvas.landmarks.width
        (center_x, bridge_y), (_, chin_y) = points[[BRIDGE, CHIN]].tolist()
        dy = np.maximum(positions[..., 1] - bridge_y, 0)
        dx = (positions[..., 0] - center_x) * ((chin_y - bridge_y) / width)
        distance = np.sqrt(dy * dy + dx * dx) - (chin_y - bridge_y + 0.05 * width)
        return (1 - distance / (NECK_WIDTH * width)).clip(0, 1)

    def compute_transform(self, head: Parameters, base_transform: np.ndarray) -> np.ndarray:
        """Return the body's canvas-to-image transform, which has no rotation."""
        if not self.is_articulated:
            return head.transform
        ears, flows = self._ear_geometry
        to_base = np.linalg.solve(base_transform, head.transform)
        right, left = warp_points(ears + flows @ head.bend, to_base) @ (1, 1j)
        mean_right, mean_left = ears @ (1, 1j)
        span, center = abs(mean_left - mean_right), (mean_left + mean_right) / 2
        translation = (left + right) / 2 - center
        distance = abs(translation)
        translation *= _attenuate_motion(distance, MAX_TRANSLATION_LAG * span) / (distance + 1e-9)
        scale = np.exp(_attenuate_motion(np.log(abs(left - right) / span + 1e-9), MAX_SCALE_LAG))
        motion = build_similarity_matrix(center + translation - scale * center, scale)
        return base_transform @ motion

    @cached_property
    def _ear_geometry(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.canvas.landmarks
        ears = self.canvas.landmarks.points[EARS]
        return ears, self.canvas.bends.sample_flows(ears).transpose(1, 2, 0)


def _attenuate_motion(motion: float, max_lag: float) -> float:
    return motion - max_lag * np.tanh((1 - BODY_MOTION_GAIN) * motion / max_lag)


@dataclass(frozen=True, eq=False)
class Layer:
    """The modes of one region, or the shared ones. They fade at the border, so layers add."""

    name: str
    box: tuple[slice, slice]  # rows and columns of the canvas
    quantized: np.ndarray  # the modes, from `compress_images`
    indices: slice  # into the model's coefficient vector

    @property
    def modes(self) -> np.ndarray:
        """(rank, height, width, 3) change per standard deviation. Too large to cache."""
        shape = tuple(side.stop - side.start for side in self.box)
        return decompress_images(self.quantized, MODE_STEP, shape)


@dataclass(frozen=True, eq=False)
class TrainingSamples:
    """The training frames' indices, model parameters and expression measures."""

    frames: np.ndarray
    strains: np.ndarray  # (frames, 2) stretch and shear; no columns in a model from before 0.3.0
    bends: np.ndarray
    coefficients: np.ndarray
    expressions: np.ndarray
    signals: dict[str, np.ndarray]  # empty for an object, and in a model from before 0.3.0
    sample_indices: np.ndarray  # per video frame, the index of the nearest sample, or -1


class Model:
    """The appearance model of one person or object, as returned by `mien.learn`.

    Its `size` coefficients are the red, green and blue gains minus 1, then each layer's in standard
    deviations. `parts` maps a region's name to its slice of them.

    Parameters
    ----------
    arrays
        The arrays of a model file. They are kept, so `save` is lossless. Inconsistent arrays raise
        ValueError or KeyError.
    """

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self.arrays = arrays = {name: np.asarray(value) for name, value in arrays.items()}
        read_array = partial(read_finite_array, arrays, dtype=float)
        self.canvas = canvas = Canvas.from_arrays(arrays)
        self.mean = decompress_images(arrays["mean"], MEAN_STEP, canvas.shape)[0]
        boxes = read_array("boxes", len(canvas.names) + 1, 4).astype(int)
        if boxes.min() < 0 or (boxes[:, :2] + boxes[:, 2:] > canvas.shape[::-1]).any():
            raise ValueError("a layer lies outside the canvas")
        self.layers, self.size = [], GAIN_COUNT
        for index, name in enumerate([SHARED, *canvas.names]):
            x, y, width, height = boxes[index].tolist()
            quantized = arrays[f"modes_{index}"]
            decompress_images(quantized[:, :, :1], MODE_STEP, (height, width))  # checks the shape
            indices = slice(self.size, self.size + quantized.shape[2])
            box = np.s_[y : y + height, x : x + width]
            self.layers.append(Layer(name, box, quantized, indices))
            self.size = indices.stop
        self.parts = {layer.name: layer.indices for layer in self.layers}

        sample_count = len(arrays["frames"])
        empty = np.zeros((sample_count, 0))
        signal_names = [name for name in SIGNAL_SCALES if f"signal_{name}" in arrays]
        self.samples = TrainingSamples(
            read_array("frames", sample_count).astype(int),
            read_array("sample_strains", sample_count, 2) if "sample_strains" in arrays else empty,
            read_array("sample_bends", sample_count, len(canvas.bends)),
            read_array("sample_mixes", sample_count, self.size),
            read_array("expressions", sample_count, len(MEASURES) if canvas.landmarks else 0),
            {name: read_array(f"signal_{name}", sample_count) for name in signal_names},
            read_array("stand_ins", len(arrays["stand_ins"])).astype(int),
        )
        self.scene_shape = tuple(read_array("scene_shape", 2).astype(int).tolist())
        scene = decompress_images(arrays["scene"], SCENE_STEP, self.scene_shape)[0]
        self.scene = scene.clip(0, 255).round().astype(np.uint8)
        self.body = Body.from_arrays(arrays, canvas)
        self.base_transform = read_array("home", 3, 3)  # canvas to scene, in a typical frame
        self.code_axes = read_array("code_axes", *[AFFINE_DOF + len(canvas.bends) + self.size] * 2)
        self.noise = read_finite_array(arrays, "noise", *canvas.grid.shape)
        has_invalid_index = self.samples.sample_indices.max() >= sample_count
        if has_invalid_index or self.noise.min() <= 0 or not compute_scale(self.base_transform):
            raise ValueError("stand_ins, noise or home is out of range")

    @property
    def ranks(self) -> dict[str, int]:
        """The coefficient count of each layer, by name."""
        ranks = {layer.name: layer.quantized.shape[2] for layer in self.layers}
        return {name: rank for name, rank in ranks.items() if rank or name != SHARED}

    @cached_property
    def fingerprint(self) -> bytes:
        """An 8-byte hash that identifies the model."""
        digest = hashlib.sha256()
        for name in ("mean", "code_axes", "sample_mixes"):
            digest.update(self.arrays[name].astype("<f8").tobytes())
        return digest.digest()[:8]

    @cached_property
    def solver(self) -> Solver:
        """The solver that fits the model to images."""
        grid = self.canvas.grid
        mean, *gain_modes = sample_aligned_images(grid, self._stack_mean_and_gains(), np.s_[0:, 0:])
        modes = [sample_aligned_images(grid, layer.modes, layer.box) for layer in self.layers]
        return build_solver(grid, mean, np.vstack([*gain_modes, *modes]), self.noise)

    def _stack_mean_and_gains(self) -> np.ndarray:
        mean = self.mean
        image = mean * self.canvas.outline[..., None] if self.body.is_articulated else mean
        return np.array([mean, *(image * gain for gain in np.eye(GAIN_COUNT, dtype=np.float32))])

    def draw(self, coefficients: np.ndarray) -> np.ndarray:
        """Render (..., size) coefficients as unwarped (..., height, width, 3) float RGB images."""
        coefficients = coefficients.astype(np.float32)
        full_modes, columns, local_modes = self._dense_modes
        images = np.tensordot(np.insert(coefficients[..., columns], 0, 1, -1), full_modes, 1)
        for layer, modes in local_modes:
            images[..., *layer.box, :] += np.tensordot(coefficients[..., layer.indices], modes, 1)
        return images

    @cached_property
    def _dense_modes(self) -> tuple[np.ndarray, list[int], list[tuple[Layer, np.ndarray]]]:
        """The mean and full-canvas modes, their coefficient indices, and the other layers."""
        full_modes, columns, local_modes = (
            [self._stack_mean_and_gains()],
            list(range(GAIN_COUNT)),
            [],
        )
        for layer in self.layers:
            if (modes := layer.modes).shape[1:] == self.mean.shape:
                full_modes.append(modes)
                columns += range(layer.indices.start, layer.indices.stop)
            else:
                local_modes.append((layer, modes))
        return np.concatenate(full_modes), columns, local_modes

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the model to `path` atomically, as plain arrays."""
        save_archive(path, KIND, FORMAT, self.arrays, overwrite)

    @classmethod
    def load(cls, path: PathLike) -> Model:
        """Read a model file of this or an earlier format. No code is executed."""
        return load_archive(path, KIND, FORMAT, cls)
