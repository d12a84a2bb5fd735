"""Scenes with several heads, for the detector.

Rendering a head costs much more than pasting it, so each head of a pool is pasted many times.
"""

import cmath
import math
from random import Random

import cv2
import numpy as np
import torch
from torch import Tensor

from mien.face.network import layout
from mien.face.network.backend import normalize_contrast
from mien.geometry.transforms import Window
from training import augmentation
from training.simulation import occluders
from training.simulation.geometry import Windows, build_pixel_grid, compute_power, compute_ramp
from training.simulation.heads import Heads, choose_heads
from training.simulation.library import Library
from training.simulation.sampler import Sampler, build_unit_vectors

SCENE_SIZE = 128
MAX_HEADS_PER_SCENE = 7
HEAD_SIZE = 96
HEAD_SPAN = 1.8  # a rendered head's width, in widths of the face's window
POOL_SIZE, CHUNK_SIZE = 16_000, 50
DECOY_PROBABILITY = 0.2  # of pasting background instead of a head, so that a seam is no cue
ABSENT_WINDOW = Window(10 * SCENE_SIZE, layout.DETECTOR_WIDTH)


class Crowds:
    """Renders scenes, with the window of each face."""

    def __init__(self, library: Library) -> None:
        rng = Sampler(CHUNK_SIZE)
        chunks = [_render_heads(library, rng) for _ in range(POOL_SIZE // CHUNK_SIZE)]
        self._heads = torch.cat(chunks).numpy()
        self._scenes = list(library.scenes.numpy())
        self._random = Random(0)

    def render_scene(self) -> tuple[np.ndarray, list[Window]]:
        """Return a scene and its face windows, padded to `MAX_HEADS_PER_SCENE` with absent ones."""
        random, pasted_windows, face_windows = self._random, [], []
        scene = self._crop_background()
        if random.random() < 0.25:  # a nearly uniform background, often dark
            scene = scene // 16 + random.choice((0, 0, 240, random.randrange(240)))
        for _ in range(MAX_HEADS_PER_SCENE):
            window = _draw_window(random)
            if any(_is_overlapping(window, pasted) for pasted in pasted_windows):
                continue
            layers = _compute_source_window(window).crop(random.choice(self._heads), SCENE_SIZE)
            head, opacity = layers.transpose(2, 0, 1)
            if random.random() < DECOY_PROBABILITY:
                head = self._crop_background()
            else:
                face_windows.append(window)
            # The first head may fill the scene, so that not every face has a seam around it.
            if not pasted_windows and random.random() < 0.25:
                opacity = np.full_like(opacity, 255)
            alpha = opacity * np.float32(1 / 255)
            scene = cv2.blendLinear(np.ascontiguousarray(head), scene, alpha, 1 - alpha)
            pasted_windows.append(window)
        if random.random() < 0.7:
            scene = augmentation.degrade_image(scene, random, max_downscale=1.6)
        if random.random() < 0.7:  # in a full frame, extreme pixels elsewhere may prevent it
            scene = normalize_contrast(scene)
        return scene, face_windows + [ABSENT_WINDOW] * (MAX_HEADS_PER_SCENE - len(face_windows))

    def _crop_background(self) -> np.ndarray:
        scene = self._random.choice(self._scenes)
        return augmentation.crop_random_patch(scene, self._random, SCENE_SIZE, scale=0.9)


def _draw_window(random: Random) -> Window:
    width = layout.DETECTOR_WIDTH * (1.1 * layout.DETECTOR_RANGE) ** random.uniform(-1, 1)
    roll = random.gauss(0, 0.25) if random.random() < 0.35 else random.uniform(0, math.tau)
    center = complex(random.uniform(0, SCENE_SIZE), random.uniform(0, SCENE_SIZE))
    return Window(center, cmath.rect(width, roll))


def _is_overlapping(first: Window, second: Window) -> bool:
    return abs(first.center - second.center) < 0.6 * (first.width + second.width)


def _compute_source_window(target: Window) -> Window:
    """Return the window on a rendered head whose crop has the face at `target`."""
    scale = HEAD_SIZE / HEAD_SPAN / target.axis
    offset = (SCENE_SIZE - 1) / 2 * (1 + 1j) - target.center
    return Window((HEAD_SIZE - 1) / 2 * (1 + 1j) + offset * scale, SCENE_SIZE * scale)


def _render_heads(library: Library, rng: Sampler) -> Tensor:
    """Return (heads, HEAD_SIZE, HEAD_SIZE, 2) uint8: luma and opacity."""
    attributes = library.labels.attributes
    weights = attributes["sampling_weight"] * (1 + attributes["is_posed"])
    heads = choose_heads(library, rng, weights.flatten(), 0.2)
    windows = Windows(heads.windows.center, HEAD_SPAN * heads.windows.axis)
    positions = windows.build_grid(HEAD_SIZE, HEAD_SIZE)
    luma, distance = heads.render(positions, use_thumbnails=True)
    luma = occluders.add_mask(heads, positions, luma, distance, rng, 0.07)[0]
    luma = occluders.add_glasses(heads, positions, luma, rng, 0.02, 0.04)[0]
    anchor = windows.center + 0.5 * rng.draw_direction()
    luma = occluders.add_occluder(heads, positions, luma, rng, 0.1, anchor)[0]
    luma = rng.choose(0.35, _add_hard_light(luma, heads, rng), luma)
    luma = luma * rng.choose(0.1, rng.log_uniform(0.2, 0.7), 1)
    vignette = compute_ramp(0.45 - build_pixel_grid(HEAD_SIZE, HEAD_SIZE).abs(), 0.06)
    layers = torch.stack([luma, vignette * heads.compute_opacity(distance, rng)], 3)
    return (255 * layers).round().clamp(0, 255).byte()


def _add_hard_light(luma: Tensor, heads: Heads, rng: Sampler) -> Tensor:
    """Simulate directional light: raise the contrast, and shade one side of the face."""
    x = (build_pixel_grid(HEAD_SIZE, HEAD_SIZE) * build_unit_vectors(rng.normal(0.5))).real
    shadow = compute_ramp(rng.normal(1).sign() * x + rng.normal(0.04), rng.log_uniform(0.03, 0.3))
    gain, gamma = rng.uniform(0.45, 1), rng.uniform(1, 2.2)
    luma = gain * compute_power(luma / (heads.skin_level + 0.05), gamma)
    return (luma * (1 - rng.choose(0.6, rng.uniform(0.4, 0.97)) * shadow)).clamp(max=1)
