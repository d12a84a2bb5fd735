"""The network that gives a face's points and pose, and rejects what is not a face."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from mien.core import ibug
from mien.face.network import layout
from training.networks import losses
from training.networks.layers import Convolution, Regressor, Residual
from training.networks.losses import Batch
from training.networks.trainer import Task
from training.simulation import camera, occluders
from training.simulation.geometry import Windows, compute_ramp, convert_rotations_to_vectors
from training.simulation.heads import Heads, draw_rotations
from training.simulation.library import Library
from training.simulation.sampler import Sampler, build_unit_vectors

SIZE = layout.FACE_PIXELS
JAW_WEIGHT = 0.4
HardNegatives = tuple[Tensor, Windows]  # scenes, and windows in them that the detector proposed


def render_samples(library: Library, hard_negatives: HardNegatives, count: int) -> Batch:
    """Render pairs that differ as two frames of one video do, by known amounts."""
    sampler = Sampler(count, group_size=2)
    index = library.choose_faces(sampler, 0.7 + library.values["sharpness"])
    heads = Heads(library, index, draw_rotations(library, index, sampler, 0.3), sampler)
    variant = sampler.uniform()
    # Only the posed sets show hair, ears and necks.
    is_misplaced = variant < 0.04 + 0.14 * heads.values["is_posed"]
    is_scene, is_printed = variant > 0.92, (variant > 0.916) & (variant < 0.92)
    # The detector frames a face loosely, and the tracker closely.
    jitter = sampler.choose(0.35, sampler.uniform(0.04, 0.1), 0.025)
    windows = heads.windows.add_jitter(sampler.independent, jitter)
    windows = _draw_negative_windows(heads.windows, sampler.independent).where(
        is_misplaced, windows
    )
    positions = windows.build_grid(SIZE, SIZE)
    image, distance = heads.render(positions)
    scene = _sample_hard_negatives(library, hard_negatives, sampler.independent)
    image = torch.where(is_scene, scene, image)
    image, masked = occluders.add_mask(heads, positions, (image, distance), sampler, 0.05)
    image, shaded = occluders.add_glasses(heads, positions, image, sampler, 0.08, 0.04)
    opacity = sampler.choose(0.6, heads.compute_opacity(distance, sampler), 1)
    opacity = torch.where(is_misplaced, opacity.maximum(heads.values["is_posed"]), opacity)
    background = library.sample_backgrounds(sampler, image, 60)
    image = camera.composite_background(image, background, opacity.maximum(is_scene), sampler)
    image = torch.where(is_printed, _binarize_image(image, sampler), image)
    near = sampler.choose(0.5, heads.windows.center, heads.average_points(*layout.MOUTH_CORNERS))
    image, blocked = occluders.add_occluder(heads, positions, image, sampler, 0.25, near)
    image = camera.simulate_camera(image, sampler, max_pixel_size=4.5)
    image, cropped = occluders.add_image_border(image, sampler, 0.14, min_distance=-0.08)

    points = windows.to_local(heads.points)
    inner, hidden = points[..., ibug.INNER[0] :], masked + shaded + blocked + cropped
    is_hidden = occluders.compute_hidden_fraction(hidden, inner) > 0.85
    is_face = ~(is_misplaced | is_scene | is_printed | is_hidden)
    blocked_fraction = occluders.compute_hidden_fraction(blocked * (1 - cropped), inner)
    occlusion = compute_ramp(blocked_fraction - 0.14, 0.2)
    values = heads.values
    targets = {
        "points": points,
        "depth": heads.depth / windows.axis.abs(),
        "rotation": convert_rotations_to_vectors(heads.compute_rotations(windows)),
        "presence": is_face,
        "occlusion": torch.maximum(occlusion, values["occlusion"]),
        "mesh_weight": is_face * values["mesh_weight"],
        "pose_weight": is_face * values["pose_weight"],
    }
    return {"patches": camera.quantize_patches(image)} | losses.flatten_targets(targets)


def _draw_negative_windows(windows: Windows, sampler: Sampler) -> Windows:
    """Return windows near faces that do not frame them: beside, inside or upside down."""
    width = sampler.log_uniform(0.25, 1.2)
    distance = sampler.uniform(0, 0.5) + torch.where(width < 0.45, 0, 0.25 + 0.35 * width)
    center = windows.center + distance * sampler.draw_direction()
    beside = Windows(center, width * sampler.draw_direction())
    axis = windows.axis * build_unit_vectors(sampler.uniform(1.5, 4.8))
    inverted = Windows(windows.center + sampler.complex_normal(0.08), axis)
    return beside.where(sampler.bernoulli(0.75), inverted)


def _sample_hard_negatives(
    library: Library, hard_negatives: HardNegatives, sampler: Sampler
) -> Tensor:
    scenes, proposals = hard_negatives
    rows = sampler.integers(len(scenes))
    windows = Windows(proposals.center[rows], proposals.axis[rows]).add_jitter(sampler, 0.08)
    return library.sample_scenes(scenes[rows], windows.build_grid(SIZE, SIZE))


def _binarize_image(image: Tensor, sampler: Sampler) -> Tensor:
    """Render a face in two tones, as it is printed on a shirt."""
    local_mean = avg_pool2d(avg_pool2d(image, 8), 3, 1, 1, count_include_pad=False)
    local_mean = local_mean.repeat_interleave(8, 1).repeat_interleave(8, 2)
    return torch.where(image > local_mean * sampler.uniform(0.8, 1), 0.8, 0.15)


def mirror_batch(batch: Batch) -> Batch:
    """Return the values of `batch` that change in a mirror image."""
    order = torch.as_tensor(ibug.MIRROR)
    points = batch["points"].unflatten(1, (-1, 2))[:, order] * torch.tensor([-1, 1])
    return {
        "patches": batch["patches"].flip(3),
        "points": points.flatten(1),
        "depth": batch["depth"][:, order],
        "rotation": batch["rotation"] * torch.tensor([1, -1, -1]),
    }


def compute_losses(output: Tensor, batch: Batch) -> Batch:
    """Score `output` against the labels, and each residual against that of its pair."""
    predicted = losses.split_outputs(output, layout.FACE_OUTPUTS)
    points = predicted["points"].unflatten(1, (-1, 3))
    point_residuals = points[..., :2].flatten(1) - batch["points"]
    distances = losses.compute_distances(point_residuals)
    jaw_count = len(ibug.JAW)
    distances = torch.cat([JAW_WEIGHT * distances[:, :jaw_count], distances[:, jaw_count:]], 1)
    rotation = predicted["rotation"] - batch["rotation"]
    is_face, mesh_weight = batch["presence"], batch["mesh_weight"]
    rotation_pair_weight = is_face * (0.3 + 0.7 * mesh_weight)
    occlusion_logit = predicted["occlusion_logit"]
    return {
        "points": 150 * losses.compute_l1_loss(distances, mesh_weight),
        "points_pair": 50 * losses.compute_pair_loss(point_residuals, mesh_weight),
        "depth": 20 * losses.compute_l1_loss(points[..., 2] - batch["depth"], mesh_weight),
        "rotation": 10 * losses.compute_l1_loss(rotation, batch["pose_weight"]),
        "rotation_pair": 50 * losses.compute_pair_loss(rotation, rotation_pair_weight),
        "presence": 4 * losses.compute_cross_entropy(predicted["presence_logit"], is_face),
        "occlusion": losses.compute_cross_entropy(occlusion_logit, batch["occlusion"], is_face),
    }


def create_task(library: Library, hard_negatives: HardNegatives) -> Task:
    """Return the untrained network, and how to train it."""
    mean = library.geometry.points.mean(0)[0]
    mean_points = torch.stack([mean.real, mean.imag, library.geometry.depth.mean(0)[0]], 1)
    statistics = {"points": (mean_points.flatten(), 0.04), "rotation": (0, 0.15)}
    layers = [Convolution(1, 32, 4, size=6)]
    layers += [Convolution(32, 64, 2), Residual(64, 32), Residual(64, 32)]
    layers += [Convolution(64, 128, 2), Residual(128, 64)]
    layers += [Convolution(128, 128, 2), Residual(128)]
    return Task(
        Regressor(layers, 128 * 3 * 3, 384, layout.FACE_OUTPUTS, statistics),
        partial(render_samples, library, hard_negatives),
        compute_losses,
        batch_size=512,
        step_count=60_000,
        reuse_count=4,
        gpu_chunk_size=4096,
        mirror_batch=mirror_batch,
    )
