"""Background replacement and camera effects for single images, with OpenCV only.

`training.simulation` has more effects and works on batches, but is several times as slow.
"""

import cmath
import math
from random import Random

import cv2
import numpy as np

from mien.geometry.transforms import Window

NOISE = np.random.default_rng(0).standard_normal((512, 512), np.float32)
LEVELS = np.linspace(0, 1, 256, dtype=np.float32)
MATTE_SIZE = 64


def jitter_window(
    window: Window, random: Random, translation_std: float, log_scale_std: float, degrees_std: float
) -> Window:
    """Add normal noise to `window`. `translation_std` is a fraction of its width."""
    translation = complex(random.gauss(0, translation_std), random.gauss(0, translation_std))
    log_scale, radians = random.gauss(0, log_scale_std), math.radians(random.gauss(0, degrees_std))
    similarity = cmath.exp(complex(log_scale, radians))
    return Window(window.center + translation * window.axis, window.axis * similarity)


def crop_random_patch(image: np.ndarray, random: Random, size: int, scale: float = 1) -> np.ndarray:
    """Return a random square patch of `size` pixels that enlarges `image` by about `scale`."""
    x = random.uniform(0.15, 0.85) * image.shape[1]
    y = random.uniform(0.15, 0.85) * image.shape[0]
    radians = random.gauss(0, 0.15) if random.random() < 0.7 else random.uniform(-3.14, 3.14)
    axis = cmath.rect(size * random.uniform(0.4, 1.9) / scale, radians)
    return Window(complex(x, y), axis).crop(image, size, size)


def _draw_matte(random: Random) -> np.ndarray:
    """Draw a soft, asymmetric superellipse around a face window that is the central half."""
    x, y = np.meshgrid(*[np.linspace(-1, 1, MATTE_SIZE, dtype=np.float32)] * 2)
    x = np.where(x < 0, -x / random.uniform(0.44, 0.7), x / random.uniform(0.44, 0.7))
    y = np.where(y < 0, -y / random.uniform(0.55, 0.85), y / random.uniform(0.45, 0.7))
    exponent = random.uniform(2, 3.5)
    radius = (x**exponent + y**exponent) ** (1 / exponent)
    return ((1 - radius) / random.uniform(0.03, 0.25) + 0.5).clip(0, 1)


MATTES = [_draw_matte(Random(seed)) for seed in range(500)]


def replace_background(
    patch: np.ndarray,
    crop_window: Window,
    face_window: Window,
    background: np.ndarray,
    random: Random,
) -> np.ndarray:
    """Blend the face in `patch` over `background`, so that the photograph's edge is no cue."""
    scale, center = MATTE_SIZE / (2 * face_window.axis), (MATTE_SIZE - 1) / 2 * (1 + 1j)
    offset = crop_window.center - face_window.center
    matte_window = Window(center + offset * scale, crop_window.axis * scale)
    alpha = matte_window.crop(random.choice(MATTES), len(patch))
    return cv2.blendLinear(patch, background, alpha, 1 - alpha)


def degrade_image(patch: np.ndarray, random: Random, max_downscale: float) -> np.ndarray:
    """Simulate a poor camera whose pixels span up to `max_downscale` pixels of `patch`."""
    height, width = patch.shape
    if random.random() < 0.4:
        gains = np.float32([random.uniform(0.45, 1.3) for _ in range(9)]).reshape(3, 3)
        patch = cv2.multiply(patch, cv2.resize(gains, (width, height)), dtype=cv2.CV_8U)
    patch = _blur_or_sharpen_patch(patch, random)
    downscale = max_downscale ** random.random() if random.random() < 0.45 else 1
    if downscale > 2:
        patch = cv2.blur(patch, (3, 3))
    patch = cv2.resize(patch, (round(width / downscale), round(height / downscale)))
    patch = _expose_patch(patch, random)
    if random.random() < 0.3:
        quality = cv2.IMWRITE_JPEG_QUALITY, random.randint(20, 85)
        patch = cv2.imdecode(cv2.imencode(".jpg", patch, quality)[1], cv2.IMREAD_GRAYSCALE)
    return cv2.resize(patch, (width, height))


def _blur_or_sharpen_patch(patch: np.ndarray, random: Random) -> np.ndarray:
    if random.random() < 0.15:
        kernel = np.zeros((7, 7), np.float32)
        dx, dy = random.randint(-3, 3), random.randint(-3, 3)
        cv2.line(kernel, (3 - dx, 3 - dy), (3 + dx, 3 + dy), 1)
        return cv2.filter2D(patch, -1, kernel / kernel.sum())
    if random.random() < 0.25:
        return cv2.addWeighted(patch, 2, cv2.blur(patch, (3, 3)), -1, 0)
    return patch


def _expose_patch(patch: np.ndarray, random: Random) -> np.ndarray:
    gain = random.uniform(0.12, 0.5) if random.random() < 0.2 else random.uniform(0.6, 1.35)
    gamma, offset = random.lognormvariate(0, 0.3), random.uniform(-8, 25)
    lookup_table = LEVELS**gamma * (255 * gain) + offset * gain
    patch = cv2.LUT(patch, lookup_table.clip(0, 255).astype(np.uint8))
    if random.random() >= 0.5:
        return patch
    x, y = random.randrange(256), random.randrange(256)
    noise = NOISE[y : y + patch.shape[0], x : x + patch.shape[1]]
    noise_std = random.uniform(0, 9) * min(gain + 0.25, 1)
    return cv2.addWeighted(patch, 1, noise, noise_std, 0, dtype=cv2.CV_8U)
