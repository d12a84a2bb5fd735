"""Image stacks with ground-truth motion, rendered from random textures."""

import cv2
import numpy as np

from mien.subspace import warp_image, warp_points
from mien.subspace.warps import MOTION_DOF, build_scaling, to_matrices

SIDE = 64


def make_texture(seed, side=3 * SIDE, sigmas=(1.5, 3, 6)):
    rng = np.random.default_rng(seed)
    noises = rng.normal(size=(len(sigmas), side, side))
    pairs = zip(sigmas, noises, strict=True)
    layers = sum(sigma * cv2.GaussianBlur(noise, (0, 0), sigma) for sigma, noise in pairs)
    return (0.5 + 0.12 * layers / layers.std()).astype(np.float32)


def render_view(scene, parameters, side=SIDE):
    """Return a view of `scene` and its transform into it. Translations are in half sides."""
    to_scene_pixels, to_view_pixels = (
        build_scaling(side / 2, [(size - 1) / 2] * 2) for size in (len(scene), side)
    )
    to_scene = (
        to_scene_pixels @ to_matrices(np.asarray(parameters, float)) @ np.linalg.inv(to_view_pixels)
    )
    return warp_image(scene, to_scene, (side, side), None), to_scene


def make_stack(
    count=20,
    motion="affine",
    translation=0.08,
    rotation=0.08,
    seed=0,
    scene=None,
    noise=0.004,
    side=SIDE,
):
    """Return relit images and their transforms into the scene. The first has zero motion."""
    rng, scene = np.random.default_rng(seed), make_texture(seed) if scene is None else scene
    limits = np.array([translation, translation, rotation, 0.04, 0.03, 0.03, 0.03, 0.03])[
        : MOTION_DOF[motion]
    ]
    motions = rng.uniform(-1, 1, (count, len(limits))) * limits
    motions[0] = 0
    images, truth = map(
        np.array,
        zip(
            *(render_view(scene, motion_parameters, side) for motion_parameters in motions),
            strict=True,
        ),
    )
    ramp = np.linspace(-1, 1, side)
    for image in images:
        gain = rng.uniform(0.7, 1.1) + rng.uniform(-0.2, 0.2) * ramp
        gain = gain + rng.uniform(-0.2, 0.2) * ramp[:, None]
        image *= gain if image.ndim == 2 else gain[..., None]
        image += rng.normal(0, noise, image.shape)
    return images, truth


def compute_errors(transforms, truth, side=SIDE):
    """Return each image's mean distance of four points from their median positions, in pixels."""
    positions = warp_points(
        side * np.array([[1, 1], [1, 3], [3, 1], [3, 3]]) / 4, truth @ transforms
    )
    return np.linalg.norm(positions - np.median(positions, 0), axis=2).mean(1)


def to_uint8(images):
    return np.rint(255 * np.clip(images, 0, 1)).astype(np.uint8)
