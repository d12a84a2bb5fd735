"""The fully convolutional network that detects faces, at any roll and in profile."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, pixel_shuffle

from mien.face.network import layout
from mien.face.network.layout import DETECTOR_OUTPUTS
from training.networks.crowds import SCENE_SIZE, Crowds
from training.networks.layers import Conv, use_low_precision
from training.networks.trainer import Batch, Task
from training.simulation import camera
from training.simulation.geometry import Windows
from training.simulation.library import Library
from training.simulation.sampler import Sampler

BATCH_SIZE, EPOCHS_PER_BUFFER = 48, 2
_CELL_COORDINATES = torch.arange(0, SCENE_SIZE, layout.DETECTOR_STRIDE) + layout.DETECTOR_ORIGIN
CELL_CENTERS = _CELL_COORDINATES + 1j * _CELL_COORDINATES[:, None]
REGRESSION_WEIGHTS = torch.tensor([0.5, 0.5, 1.5, 1, 1])[:, None, None]


class Detector(nn.Module):
    """Computes features at a stride of 16, where channels are cheap, and outputs 2x2 cells each."""

    def __init__(self) -> None:
        super().__init__()
        layers = [Conv(1, 16, 4, kernel_size=6), Conv(16, 32, 2), Conv(32, 32), Conv(32, 64, 2)]
        self.body = nn.Sequential(*layers, Conv(64, 64), Conv(64, 64), Conv(64, 128, kernel_size=1))
        self.head = nn.Conv2d(128, 4 * DETECTOR_OUTPUTS.size, 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.head.bias.data[:4] = -4

    def forward(self, images: Tensor) -> Tensor:
        """Apply the network to (n, 1, height, width) uint8 `images`."""
        x = (images.float() + 6).log() - 4.5  # the logarithm preserves contrast in shadow
        with use_low_precision(self):
            x = self.body(x)
        return pixel_shuffle(self.head(x.float()), 2)


def render_samples(crowds: Crowds, count: int) -> Batch:
    """Render scenes with several faces, with each cell's targets and classification weight."""
    scenes, face_windows = zip(*(crowds.render_scene() for _ in range(count)), strict=True)
    targets = torch.zeros(count, DETECTOR_OUTPUTS.size, *CELL_CENTERS.shape)
    weights = torch.ones(count, *CELL_CENTERS.shape)
    windows = torch.as_tensor(np.array(face_windows, np.complex64))[..., None, None]
    for center, axis in windows.permute(1, 2, 0, 3, 4):
        face_targets, is_positive, is_on_face = _encode_windows(Windows(center, axis))
        is_in_range = face_targets[:, 3].abs() < math.log(layout.DETECTOR_RANGE)
        weights = torch.where(is_on_face, (is_positive & is_in_range).float(), weights)
        targets = torch.where(is_positive[:, None], face_targets, targets)
    patches = torch.as_tensor(np.array(scenes))[:, None]
    return {"patches": patches, "targets": targets, "weights": weights}


def _encode_windows(windows: Windows) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's targets, the positive cells, and the cells that are not negatives."""
    offsets = (windows.center - CELL_CENTERS) / layout.DETECTOR_STRIDE
    width_cells = windows.axis.abs() / layout.DETECTOR_STRIDE
    log_scale, roll = (windows.axis.abs() / layout.DETECTOR_WIDTH).log(), windows.axis.sgn()
    score = torch.ones_like(log_scale)
    channels = score, offsets.real, offsets.imag, log_scale, roll.real, roll.imag
    is_positive = offsets.abs() < (0.2 * width_cells).clamp(min=0.75)
    is_on_face = offsets.abs() < 0.4 * width_cells
    return torch.stack(torch.broadcast_tensors(*channels), 1), is_positive, is_on_face


def compute_losses(output: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Return the classification loss of all cells, and the regression loss of positive cells."""
    is_face = batch["targets"][:, 0]
    cross_entropy = binary_cross_entropy_with_logits(output[:, 0], is_face, reduction="none")
    errors = (output[:, 1:] - batch["targets"][:, 1:]).abs() * REGRESSION_WEIGHTS
    positive_count = is_face.sum() + 1
    return {
        "score": 2 * (batch["weights"] * cross_entropy).sum() / positive_count,
        "window": (is_face * errors.sum(1)).sum() / positive_count,
    }


def create_task(library: Library) -> Task:
    """Return the untrained network with its samples and losses."""
    network = Detector()
    render = partial(render_samples, Crowds(library))
    return Task(network, render, compute_losses, BATCH_SIZE, EPOCHS_PER_BUFFER)


@torch.no_grad()
def mine_hard_negatives(
    library: Library, detector: nn.Module, batch_count: int
) -> tuple[Tensor, Windows]:
    """Return the scene indices and windows of the highest-scoring quarter of false positives."""
    rng, detections = Sampler(BATCH_SIZE), []
    for _ in range(batch_count):
        scene_indices, views = library.choose_scene_views(rng, SCENE_SIZE)
        luma = library.sample_scenes(scene_indices, views.build_grid(SCENE_SIZE, SCENE_SIZE))
        cells = detector.eval()(camera.simulate_camera(luma, rng, 1.5)[:, None]).flatten(2)
        best_cell = cells[:, 0].argmax(1)
        logit, dx, dy, log_scale, cosine, sine = cells[torch.arange(BATCH_SIZE), :, best_cell].T
        center = CELL_CENTERS.flatten()[best_cell] + layout.DETECTOR_STRIDE * torch.complex(dx, dy)
        center = center - (SCENE_SIZE - 1) / 2 * (1 + 1j)
        axis = layout.DETECTOR_WIDTH * log_scale.exp() * (torch.complex(cosine, sine) + 1e-6).sgn()
        pixel_axis = views.axis.flatten() / SCENE_SIZE
        scene_center = views.center.flatten() + pixel_axis * center
        detections.append((logit, scene_indices, scene_center, pixel_axis * axis))
    logits, scene_indices, centers, axes = map(torch.cat, zip(*detections, strict=True))
    rows = logits.topk(len(logits) // 4).indices
    return scene_indices[rows], Windows(centers[rows, None, None], axes[rows, None, None])
