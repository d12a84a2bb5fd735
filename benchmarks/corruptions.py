"""Frame corruptions. Each takes an RGB image, its time in seconds, and the face's box."""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

type Box = tuple[float, float, float]  # the face's center x, y and size in the first frame
type Corruption = Callable[[np.ndarray, float, Box], np.ndarray]

_RNG = np.random.default_rng(1)
_NOISE = _RNG.normal(size=(1400, 2200)).astype(np.float32)
_SHAKE_HERTZ = _RNG.uniform(0.15, 3, (3, 8))
_SHAKE_PHASES = _RNG.uniform(0, 2 * np.pi, (3, 8))


def rotate_image(rgb: np.ndarray, time: float, box: Box, degrees: float) -> np.ndarray:
    """Rotate the image about the face."""
    transform = cv2.getRotationMatrix2D(box[:2], degrees, 0.85)
    return cv2.warpAffine(rgb, transform, rgb.shape[1::-1], borderValue=(70, 70, 70))


def crop_cheek(rgb: np.ndarray, time: float, box: Box) -> np.ndarray:
    """Crop the image at one eye."""
    return rgb[:, : round(box[0] + 0.15 * box[2])]


def crop_chin(rgb: np.ndarray, time: float, box: Box) -> np.ndarray:
    """Crop the image above the mouth."""
    return rgb[: round(box[1] + 0.08 * box[2])]


def add_camera_shake(rgb: np.ndarray, time: float, box: Box) -> np.ndarray:
    """Simulate a handheld camera's translation, roll and scale change."""
    waves = np.sin(2 * np.pi * _SHAKE_HERTZ * time + _SHAKE_PHASES) / (0.3 + _SHAKE_HERTZ)
    x, y, roll = waves.sum(1)
    transform = cv2.getRotationMatrix2D(box[:2], 3.5 * roll, 1.15 + 0.08 * np.sin(time))
    transform[:, 2] += 0.05 * box[2] * x, 0.05 * box[2] * y
    return cv2.warpAffine(rgb, transform, rgb.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


def add_exposure_steps(rgb: np.ndarray, time: float, box: Box) -> np.ndarray:
    """Change the gain abruptly every 0.9 s."""
    return cv2.convertScaleAbs(rgb, alpha=(1, 0.45, 1.3, 0.7)[int(time / 0.9) % 4])


def add_flicker_bands(rgb: np.ndarray, time: float, box: Box) -> np.ndarray:
    """Simulate a flickering lamp under a rolling shutter."""
    phase = 2 * np.pi * (6.7 * time + np.arange(len(rgb)) / box[2] / 0.9)
    return _apply_gain(rgb, 1 + 0.15 * np.sin(phase)[:, None])


def add_shadows(rgb: np.ndarray, time: float, box: Box) -> np.ndarray:
    """Move soft shadows horizontally, as in a car under trees."""
    phase = np.arange(rgb.shape[1]) / box[2] * 2.5 - 5 * time
    return _apply_gain(rgb, 0.72 + 0.28 * np.tanh(3 * np.sin(phase))[None])


def add_glare(rgb: np.ndarray, time: float, box: Box) -> np.ndarray:
    """Reduce the contrast to a fifth, and add noise."""
    return _add_noise(cv2.convertScaleAbs(rgb, alpha=0.2, beta=90), time, 2.5)


def downscale_face(rgb: np.ndarray, time: float, box: Box) -> np.ndarray:
    """Downscale the face to 40 pixels in a 960x540 image, and add noise."""
    scale = min(40 / box[2], 0.5)
    inset = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)[:400, :800]
    image = np.full((540, 960, 3), 90, np.uint8)
    image[100 : 100 + len(inset), 130 : 130 + inset.shape[1]] = _add_noise(inset, time, 3)
    return image


def add_defocus(rgb: np.ndarray, time: float, box: Box) -> np.ndarray:
    """Simulate autofocus hunting, with a period of 1.7 s."""
    sigma = 0.025 * box[2] * max(np.sin(2 * np.pi * time / 1.7), 0) ** 4
    return cv2.GaussianBlur(rgb, (0, 0), sigma) if sigma > 0.3 else rgb


def draw_hand(rgb: np.ndarray, time: float, box: Box) -> np.ndarray:
    """Move four skin-colored fingers over the mouth and nose and back, every 4 s."""
    x, y, size = box
    height = max(np.sin(2 * np.pi * (time - 2) / 4), 0) ** 2
    occluded = rgb.copy()
    for finger in range(4):
        tip = np.array([x + (finger - 1.2) * 0.13 * size, y + (1.1 - 1.15 * height) * size])
        endpoints = np.rint([tip, tip + np.array([0.2, 1.0]) * size]).astype(int).tolist()
        cv2.line(occluded, *endpoints, (110, 80, 70), round(0.15 * size), cv2.LINE_AA)
        cv2.line(occluded, *endpoints, (190, 145, 125), round(0.11 * size), cv2.LINE_AA)
    return occluded


def _apply_gain(rgb: np.ndarray, gain: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(rgb * np.float32(gain)[..., None])


def _add_noise(rgb: np.ndarray, time: float, std: float) -> np.ndarray:
    top, left = np.random.default_rng(round(1000 * time)).integers(0, 250, 2)
    noise = _NOISE[top : top + len(rgb), left : left + rgb.shape[1]]
    return cv2.add(rgb, cv2.merge([std * noise] * 3), dtype=cv2.CV_8U)


CORRUPTIONS: dict[str, Corruption] = {
    "none": lambda rgb, time, box: rgb,
    "rolled-65": partial(rotate_image, degrees=65),
    "rolled-150": partial(rotate_image, degrees=-150),
    "cheek-out": crop_cheek,
    "chin-out": crop_chin,
    "shaky": add_camera_shake,
    "exposure": add_exposure_steps,
    "bands": add_flicker_bands,
    "shadows": add_shadows,
    "glare": add_glare,
    "small": downscale_face,
    "hunting": add_defocus,
    "hand": draw_hand,
}
