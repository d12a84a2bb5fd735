"""The network that reads one eye: its lids, its gaze, and the reliability of each."""

import math
from functools import partial

import torch
from torch import Tensor

from mien.face.network import layout
from training.networks import losses
from training.networks.layers import Convolution, Regressor, Residual
from training.networks.losses import Batch
from training.networks.trainer import Task
from training.simulation import camera, occluders
from training.simulation.geometry import Windows, compute_ramp
from training.simulation.heads import Heads, compute_yaw, draw_rotations
from training.simulation.library import Library
from training.simulation.sampler import Sampler
from training.units import UNITS

MAX_FAR_SIDE_YAW = math.radians(55)  # beyond this, the nose hides the far eye
MIN_GAZE_APERTURE = 0.1
AU05_PER_APERTURE = 9.0  # the slope of the teacher's logit


def render_samples(library: Library, count: int) -> Batch:
    """Render pairs of a right eye, or of a left one mirrored, that differ by known amounts."""
    sampler = Sampler(count, group_size=2)
    is_narrow = library.values["aperture"].amax(2, keepdim=True) < 0.12
    quality = (0.1 + library.values["mesh_weight"]) * (0.25 + library.values["sharpness"])
    index = library.choose_faces(sampler, (1 + 0.5 * is_narrow) * quality)
    heads = Heads(library, index, draw_rotations(library, index, sampler, 0.25), sampler, 0.5)
    yaw = compute_yaw(heads.compute_rotations(heads.windows))
    pair_yaw = yaw[::2].repeat_interleave(2, 0)
    is_left = sampler.uniform(-1, 1) * MAX_FAR_SIDE_YAW * 1.15 < pair_yaw * (pair_yaw.abs() > 0.6)

    def select_side(values: Tensor) -> Tensor:
        return torch.where(is_left, *values.chunk(2, 2))

    def mirror_left(positions: Tensor) -> Tensor:
        return torch.where(is_left, -positions.conj(), positions)

    eye_points = select_side(heads.points[..., torch.as_tensor(layout.EYES).flatten()])
    axis = heads.windows.axis * layout.EYE_WIDTH_FRACTION
    center = eye_points[..., [0, 3]].mean(2, keepdim=True) + axis * layout.EYE_OFFSET
    jitter = sampler.choose(0.25, sampler.uniform(0.04, 0.08), 0.025)
    windows = Windows(center, axis).add_jitter(sampler, jitter)
    windows = windows.add_jitter(sampler.independent, 0.02)
    is_misplaced = sampler.bernoulli(0.03)
    offset = windows.axis * sampler.uniform(0.6, 1) * 1j * sampler.normal(1).sign()
    windows = Windows(windows.center + is_misplaced * offset, windows.axis)
    positions = windows.build_grid(*layout.EYE_PIXELS)
    image, distance = heads.render(positions)
    image, _ = occluders.add_mask(heads, positions, (image, distance), sampler, 0.03)
    image, shaded = occluders.add_glasses(heads, positions, image, sampler, 0.2, 0.04)
    opacity = sampler.choose(0.4, heads.compute_opacity(distance - 0.02, sampler), 1)
    background = library.sample_backgrounds(sampler, image, 20)
    image = camera.composite_background(image, background, opacity, sampler)
    image, blocked = occluders.add_occluder(heads, positions, image, sampler, 0.16, windows.center)
    image = camera.simulate_camera(image, sampler, max_pixel_size=4)
    image, cropped = occluders.add_image_border(image, sampler, 0.05, min_distance=-0.3)

    points = windows.to_local(eye_points)
    hidden = occluders.compute_hidden_fraction(shaded + blocked + cropped, points)
    is_near = torch.where(is_left, -yaw, yaw) < MAX_FAR_SIDE_YAW
    values = heads.values
    visibility = (is_near & ~is_misplaced) * compute_ramp(0.4 - hidden, 0.3)
    visibility = visibility * (1 - values["sunglasses"])
    aperture = select_side(heads.eyes.aperture)
    au05 = values["action_units"][..., [UNITS.index("au05_left"), UNITS.index("au05_right")]]
    au05 = select_side(au05) + AU05_PER_APERTURE * (aperture - select_side(values["aperture"]))
    targets = {
        "facing": mirror_left(heads.estimate_facing(windows, sampler)),
        "points": mirror_left(points),
        "aperture": aperture,
        "gaze": mirror_left(heads.compute_gaze(windows)),
        "au05": au05.clamp(min=-6.2),
        "closure": torch.maximum(values["closure"], compute_ramp(heads.eyes.closure - 0.8, 0.3)),
        "visibility": visibility,
        "mesh_weight": visibility * values["mesh_weight"],
        "gaze_visibility": visibility * compute_ramp(aperture - MIN_GAZE_APERTURE, 0.06),
        "gaze_weight": values["gaze_weight"],
    }
    image = torch.where(is_left, image.flip(2), image)
    return {"patches": camera.quantize_patches(image)} | losses.flatten_targets(targets)


def compute_losses(output: Tensor, batch: Batch) -> Batch:
    """Score `output` against the labels, and each residual against that of its pair."""
    predicted = losses.split_outputs(output, layout.EYE_OUTPUTS)
    points, lids, gaze = (predicted[name] - batch[name] for name in ("points", "aperture", "gaze"))
    visibility, mesh_weight = batch["visibility"], batch["mesh_weight"]
    gaze_visibility = batch["gaze_visibility"]
    gaze_weight = gaze_visibility * batch["gaze_weight"]
    aperture_error, gaze_error = predicted["log_aperture_error"], predicted["log_gaze_error"]
    closure_logit = predicted["closure_logit"]
    return {
        "points": 30 * losses.compute_l1_loss(losses.compute_distances(points), mesh_weight),
        "aperture": 40 * losses.compute_l1_loss(lids, mesh_weight),
        "aperture_pair": 40 * losses.compute_pair_loss(lids, visibility),
        "aperture_error": 0.2 * losses.compute_error_loss(aperture_error, lids, visibility, 0.002),
        "gaze": 8 * losses.compute_l1_loss(losses.compute_distances(gaze), gaze_weight),
        "gaze_pair": 14 * losses.compute_pair_loss(gaze, gaze_visibility * mesh_weight),
        "gaze_error": 0.2 * losses.compute_error_loss(gaze_error, gaze, visibility, 0.005),
        "au05": 8 * losses.compute_logit_loss(predicted["au05_logit"], batch["au05"], mesh_weight),
        "closure": 1.5 * losses.compute_cross_entropy(closure_logit, batch["closure"], visibility),
        "visibility": 2 * losses.compute_cross_entropy(predicted["visibility_logit"], visibility),
    }


def create_task(library: Library) -> Task:
    """Return the untrained network, and how to train it."""
    statistics = {
        "points": (render_samples(library, 256)["points"].median(0).values, 0.05),
        "aperture": (0.25, 0.05),
        "gaze": (0, 0.15),
        "au05_logit": (-5, 1),
        "log_aperture_error": (-3.5, 1),
        "log_gaze_error": (-2.5, 1),
    }
    layers = [Convolution(1, 16, 2, size=4), Residual(16)]
    layers += [Convolution(16, 32, 2), Residual(32), Convolution(32, 64, 2), Residual(64)]
    return Task(
        Regressor(layers, 64 * 5 * 3, 128, layout.EYE_OUTPUTS, statistics),
        partial(render_samples, library),
        compute_losses,
        batch_size=1024,
        step_count=40_000,
        reuse_count=3,
        gpu_chunk_size=16384,
    )
