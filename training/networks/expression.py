"""The network that reads a face's lips, smile, brows and action units, and their reliability."""

from functools import partial

import torch
from torch import Tensor

from mien.core import ibug
from mien.face.network import layout
from training.networks import losses
from training.networks.layers import Convolution, Regressor, Residual
from training.networks.losses import Batch
from training.networks.trainer import Task
from training.simulation import camera, occluders
from training.simulation.geometry import Windows, compute_ramp
from training.simulation.heads import BROW_POINTS, Heads, draw_rotations
from training.simulation.library import Library
from training.simulation.sampler import Sampler
from training.units import UNITS, get_opposite_unit

SIZE = layout.EXPRESSION_PIXELS
# The change of a caption's logit for each unit of a shape's weight.
SMILE_PER_SHAPE, FROWN_PER_SHAPE = 7.0, 3.0


def render_samples(library: Library, count: int) -> Batch:
    """Render pairs that differ as two frames of one video do, by known amounts."""
    sampler = Sampler(count, group_size=2)
    index = library.choose_faces(sampler, 0.7 + library.values["sharpness"])
    heads = Heads(library, index, draw_rotations(library, index, sampler, 0.25), sampler)
    center = heads.average_points(*ibug.INNER.tolist())
    windows = Windows(center, heads.windows.axis * layout.EXPRESSION_WIDTH_FRACTION)
    windows = windows.add_jitter(sampler, sampler.choose(0.15, 0.05, 0.018))
    windows = windows.add_jitter(sampler.independent, 0.012)
    positions = windows.build_grid(SIZE, SIZE)
    image, distance = heads.render(positions)
    image, masked = occluders.add_mask(heads, positions, (image, distance), sampler, 0.04)
    image, shaded = occluders.add_glasses(heads, positions, image, sampler, 0.08, 0.025)
    opacity = sampler.choose(0.5, heads.compute_opacity(distance, sampler), 1)
    background = library.sample_backgrounds(sampler, image, 40)
    image = camera.composite_background(image, background, opacity, sampler)
    near = sampler.choose(0.4, center, heads.average_points(*layout.MOUTH_CORNERS))
    image, blocked = occluders.add_occluder(heads, positions, image, sampler, 0.2, near)
    image = camera.simulate_camera(image, sampler, max_pixel_size=3.5)
    image, cropped = occluders.add_image_border(image, sampler, 0.07, min_distance=-0.05)

    points, hidden = windows.to_local(heads.points), masked + shaded + blocked + cropped
    lips, values = points[..., ibug.MOUTH[0] :], heads.values
    mouth_hidden = occluders.compute_hidden_fraction(hidden, lips)
    brow_hidden = occluders.compute_hidden_fraction(hidden, points[..., [*BROW_POINTS, 37, 44]])
    targets = {
        "facing": heads.estimate_facing(windows, sampler),
        "points": lips,
        "mouth_visibility": compute_ramp(0.5 - mouth_hidden, 0.3) * (1 - values["mouth_occlusion"]),
        "brow_visibility": compute_ramp(0.4 - brow_hidden, 0.3) * (1 - values["sunglasses"]),
        "mesh_weight": values["mesh_weight"],
        "expression_weight": values["expression_weight"],
    }
    targets |= _compute_expression_targets(heads)
    return {"patches": camera.quantize_patches(image)} | losses.flatten_targets(targets)


def _compute_expression_targets(heads: Heads) -> Batch:
    values, weights = heads.values, heads.expression.weights
    low, high = layout.BROW_HEIGHT_RANGE
    units = values["action_units"] + heads.expression.action_unit_offsets
    smile_weight = (weights["mouthSmile_L"] + weights["mouthSmile_R"]) / 2
    smile_weight = smile_weight - (weights["mouthFrown_L"] + weights["mouthFrown_R"]) / 4
    frown_weight = (weights["browDown_L"] + weights["browDown_R"]) / 2
    frown_weight = frown_weight - (weights["browOuterUp_L"] + weights["browOuterUp_R"]) / 2
    mouth_open = values["mouth_open"] + heads.lip_separation / layout.MAX_LIP_GAP
    return {
        "mouth_open": mouth_open.clamp(min=0),
        "brow_raise": values["brow_raise"] + heads.brow_lift / (high - low),
        "smile": values["smile"] + SMILE_PER_SHAPE * smile_weight,
        "frown": values["frown"] + FROWN_PER_SHAPE * frown_weight,
        "action_units": units[..., [UNITS.index(name) for name in layout.EXPRESSION_UNITS]],
    }


def mirror_batch(batch: Batch) -> Batch:
    """Return the values of `batch` that change in a mirror image."""
    order, signs = torch.as_tensor(ibug.MIRROR[ibug.MOUTH] - ibug.MOUTH[0]), torch.tensor([-1, 1])
    units = layout.EXPRESSION_UNITS
    opposite = [units.index(get_opposite_unit(name)) for name in units]
    return {
        "patches": batch["patches"].flip(3),
        "facing": batch["facing"] * signs,
        "points": (batch["points"].unflatten(1, (-1, 2))[:, order] * signs).flatten(1),
        "action_units": batch["action_units"][:, opposite],
    }


def compute_losses(output: Tensor, batch: Batch) -> Batch:
    """Score `output` against the labels, and each residual against that of its pair."""
    predicted = losses.split_outputs(output, layout.EXPRESSION_OUTPUTS)
    mouth, brows = batch["mouth_visibility"], batch["brow_visibility"]
    weight, lip_weight = batch["expression_weight"], mouth * batch["mesh_weight"]
    points, lips, lift = (
        predicted[name] - batch[name] for name in ("points", "mouth_open", "brow_raise")
    )
    smile = predicted["smile_logit"].sigmoid() - batch["smile"].sigmoid()
    frown = predicted["frown_logit"].sigmoid() - batch["frown"].sigmoid()
    units, unit_targets = predicted["action_unit_logits"], batch["action_units"]
    unit_residuals = (units - unit_targets) * (0.03 + 0.15 * unit_targets.sigmoid().sqrt())
    brow_count, mouth_count = len(layout.BROW_UNITS), len(layout.MOUTH_UNITS)
    visibility = torch.cat([brows.expand(-1, brow_count), mouth.expand(-1, mouth_count)], 1)
    error_loss = (
        losses.compute_error_loss(predicted["log_mouth_open_error"], lips, mouth, 0.003)
        + losses.compute_error_loss(predicted["log_brow_raise_error"], lift, brows, 0.005)
        + losses.compute_error_loss(predicted["log_smile_error"], smile, mouth, 0.02)
    )
    visibility_loss = sum(
        losses.compute_cross_entropy(predicted[f"{name}_logit"], batch[name])
        for name in ("mouth_visibility", "brow_visibility")
    )
    return {
        "points": 70 * losses.compute_l1_loss(losses.compute_distances(points), lip_weight),
        "points_pair": 30 * losses.compute_pair_loss(points, lip_weight),
        "visibility": visibility_loss,
        "mouth_open": 10 * losses.compute_l1_loss(lips, lip_weight),
        "mouth_open_pair": 10 * losses.compute_pair_loss(lips, mouth),
        "brow_raise": 4 * losses.compute_l1_loss(lift, brows * weight),
        "brow_raise_pair": 7 * losses.compute_pair_loss(lift, brows),
        "smile": 4 * losses.compute_logit_loss(predicted["smile_logit"], batch["smile"], mouth),
        "smile_pair": 1.5 * losses.compute_pair_loss(smile, mouth),
        "frown": 2 * losses.compute_logit_loss(predicted["frown_logit"], batch["frown"], brows),
        "frown_pair": losses.compute_pair_loss(frown, brows),
        "units": 14 * losses.compute_logit_loss(units, unit_targets, visibility * weight),
        "units_pair": 10 * losses.compute_pair_loss(unit_residuals, visibility),
        "errors": 0.1 * error_loss,
    }


def create_task(library: Library) -> Task:
    """Return the untrained network, and how to train it."""
    outputs = layout.EXPRESSION_OUTPUTS
    statistics = {
        "points": (render_samples(library, 256)["points"].median(0).values, 0.04),
        "mouth_open": (0.1, 0.1),
        "brow_raise": (0.4, 0.15),
        "action_unit_logits": (-3, 1),
    }
    statistics |= {name: (-3, 1) for name in outputs.slices if name.endswith("_error")}
    layers = [Convolution(1, 32, 4, size=6), Convolution(32, 64, 2), Residual(64, 32)]
    layers += [Convolution(64, 96, 2), Residual(96, 48)]
    return Task(
        Regressor(layers, 96 * 4 * 4, 192, outputs, statistics),
        partial(render_samples, library),
        compute_losses,
        batch_size=1024,
        step_count=30_000,
        reuse_count=4,
        gpu_chunk_size=8192,
        mirror_batch=mirror_batch,
    )
