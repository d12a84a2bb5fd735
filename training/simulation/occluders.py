"""Occlude faces with masks, glasses, hands, objects and the image border.

Each `add_` function returns the new patches and each pixel's occlusion, from 0 to 1.
"""

import torch
from torch import Tensor

from mien.face.network import layout
from training.simulation import sprites
from training.simulation.geometry import (
    Windows,
    build_pixel_grid,
    compute_power,
    compute_ramp,
    sample_images,
)
from training.simulation.heads import Heads, compute_yaw
from training.simulation.sampler import Sampler, build_unit_vectors

EDGE_WIDTH = 0.012  # in widths of the face's window
OccludedPatches = tuple[Tensor, Tensor]


def add_mask(
    heads: Heads,
    positions: Tensor,
    luma: Tensor,
    distance: Tensor,
    rng: Sampler,
    probability: float,
) -> OccludedPatches:
    """Draw a mask or scarf over the nose and mouth, given `Heads.render`'s luma and distance."""
    bridge = heads.average_points(28)
    top = bridge + (heads.average_points(33) - bridge) * rng.uniform() ** 2
    local = Windows(top, heads.windows.axis).to_local(positions)
    abs_x = local.real.abs()
    # Each boundary is a signed distance, which is positive inside the mask.
    top_edge = local.imag - rng.uniform(0, 0.35) * abs_x - rng.uniform(-0.2, 0.5) * abs_x**2
    tight_edge = rng.uniform(0.01, 0.06) - distance
    mouth_offset = (heads.average_points(4, 12, 48, 54) - top) / heads.windows.axis
    lateral_distance = (local - mouth_offset).real.abs()
    loose_edge = rng.uniform(0.28, 0.5) - lateral_distance - rng.uniform(0, 1) * local.imag**2
    loose_edge = torch.minimum(loose_edge, rng.uniform(0.45, 0.9) - local.imag)
    edge = torch.minimum(top_edge, rng.choose(0.55, tight_edge, loose_edge))
    occlusion = rng.choose(probability, compute_ramp(edge, EDGE_WIDTH))
    pleats = rng.choose(0.6, rng.uniform(0, 0.15)) * (top_edge * rng.uniform(40, 110)).sin()
    folds = rng.choose(0.7, rng.uniform(0, 0.3)) * rng.draw_field(6, luma)
    cloth = rng.uniform(0.05, 0.95) * (1 + pleats + folds)
    return luma.lerp(cloth, occlusion), occlusion


def add_glasses(
    heads: Heads,
    positions: Tensor,
    luma: Tensor,
    rng: Sampler,
    clear_probability: float,
    dark_probability: float,
) -> OccludedPatches:
    """Draw clear or dark glasses, with rims and reflections. Only dark lenses occlude."""
    left, right = (heads.average_points(*corners) for corners in layout.EYE_CORNERS)
    yaw = compute_yaw(heads.compute_rotations(heads.windows))
    translation = rng.complex_normal(0.008) - 0.05 * yaw.sin() + 0.015j
    local = Windows((left + right) / 2, heads.windows.axis).to_local(positions) - translation
    lens_x = ((left - right) / heads.windows.axis).real / 2
    half_width = rng.uniform(0.11, 0.17) * yaw.cos().clamp(min=0.5)
    half_height, exponent = rng.uniform(0.06, 0.125), rng.uniform(2, 4)
    x_term = compute_power((local.real.abs() - lens_x).abs() / half_width, exponent)
    y_term = compute_power(local.imag.abs() / half_height, exponent)
    lens_distance = (compute_power(x_term + y_term, 1 / exponent) - 1) * half_height
    bar_distance = torch.maximum((local.imag + 0.4 * half_height).abs(), local.real.abs() - 0.37)
    rim_distance = torch.minimum(lens_distance.abs(), torch.maximum(bar_distance, -lens_distance))
    selector = rng.uniform()
    has_glasses = selector < clear_probability + dark_probability
    is_dark = selector < dark_probability
    lens = torch.where(has_glasses, compute_ramp(-lens_distance, EDGE_WIDTH), 0)
    tint = torch.where(is_dark, rng.uniform(0.92, 1.2).clamp(max=1), rng.uniform(0, 0.7) ** 2)
    glare = rng.choose(0.5, rng.uniform(0, 1.2)) * (rng.draw_field(9, luma) - 0.35).clamp(min=0)
    luma = luma.lerp(rng.uniform(0, 0.5) ** 2, lens * tint) + lens * glare
    rim = compute_ramp(rng.log_uniform(0.001, 0.016) - rim_distance, EDGE_WIDTH)
    luma = luma.lerp(rng.uniform() ** 2.5, torch.where(has_glasses, rim, 0))
    return luma, torch.where(is_dark, lens, 0)


def add_occluder(
    heads: Heads, positions: Tensor, luma: Tensor, rng: Sampler, probability: float, anchor: Tensor
) -> OccludedPatches:
    """Draw a hand or an object near the position `anchor`. It moves within a group of patches."""
    is_hand = rng.bernoulli(0.55)
    first_index = torch.where(is_hand[:, 0, 0], 0, sprites.SPRITES_PER_TYPE)
    index = first_index + rng.integers(sprites.SPRITES_PER_TYPE)
    roll = rng.choose(0.6, rng.normal(0.6), rng.normal(3))
    axis = sprites.SPRITE_SPAN * rng.log_uniform(0.85, 1.3) * build_unit_vectors(roll)
    center = anchor + rng.complex_normal(0.27) + rng.independent.complex_normal(0.025) + 0.1j
    selected_sprites = heads.library.sprites.index_select(0, index)
    layers = sample_images(selected_sprites, Windows(center, axis).to_local(positions)) / 255
    shading, opacity, shadow = layers.unbind(1)
    is_present = rng.bernoulli(probability)
    occlusion, shadow = torch.where(is_present, opacity, 0), torch.where(is_present, shadow, 0)
    texture = heads.library.sample_backgrounds(rng, luma, luma.shape[2] / 2)
    skin = heads.skin_level * rng.uniform(0.8, 1.4) * (0.85 + 0.3 * texture)
    skin = skin * (1 + rng.uniform(0, 0.2) * rng.draw_field(12, luma))
    material = texture.lerp(rng.uniform(), rng.uniform(-0.5, 1.2).clamp(0, 1))
    foreground = 1.15 * shading * torch.where(is_hand, skin, material)
    return (luma * (1 - rng.uniform(0, 0.7) * shadow)).lerp(foreground, occlusion), occlusion


def add_image_border(
    luma: Tensor, rng: Sampler, probability: float, min_distance: float
) -> OccludedPatches:
    """End the image `min_distance` or more patch widths from the centre, and replicate its edge."""
    positions = build_pixel_grid(luma.shape[2], luma.shape[1])
    side_index = rng.choose(0.6, rng.uniform(0, 4).floor(), 1)  # most often the bottom
    roll = rng.choose(0.8, rng.normal(0.1), rng.normal(2))
    normal = build_unit_vectors(side_index * torch.pi / 2 + roll)
    border_distance = rng.uniform(min_distance, 0.5) + rng.independent.normal(0.015)
    border_distance = rng.choose(probability, border_distance, 2)
    overshoot = ((positions * (1 / normal)).real - border_distance).clamp(min=0)
    occlusion = (overshoot * luma.shape[2]).clamp(max=1)
    padded = sample_images(luma, positions - overshoot * normal)
    return rng.choose(0.2, padded.lerp(rng.uniform() ** 3, occlusion), padded), occlusion


def compute_occluded_fraction(occlusion: Tensor, points: Tensor) -> Tensor:
    """Return the mean of `occlusion` at `points`, which are in patch coordinates."""
    return sample_images(occlusion, points).mean(2, keepdim=True)
