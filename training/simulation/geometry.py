"""Batched windows, image sampling and rotations."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from mien.face.network import layout
from training.simulation.sampler import Sampler, build_unit_vectors


class Windows(NamedTuple):
    """A batch of `mien.geometry.transforms.Window`."""

    center: Tensor
    axis: Tensor

    def build_grid(self, width: int, height: int) -> Tensor:
        """Return the position of each pixel of the windows' patches."""
        return self.center + self.axis * build_pixel_grid(width, height)

    def to_local(self, positions: Tensor) -> Tensor:
        """Convert `positions` to window coordinates."""
        return (positions - self.center) * (1 / self.axis)

    def add_jitter(self, rng: Sampler, sigma: float | Tensor) -> Windows:
        """Add normal noise: `sigma` widths of translation, and proportional scale and roll."""
        similarity = rng.normal(2 * sigma).exp() * build_unit_vectors(rng.normal(3.5 * sigma))
        return Windows(self.center + self.axis * rng.complex_normal(sigma), self.axis * similarity)

    def where(self, condition: Tensor, default: Windows) -> Windows:
        """Return these windows where `condition` holds, and `default` elsewhere."""
        return Windows(*(torch.where(condition, *pair) for pair in zip(self, default, strict=True)))


def build_pixel_grid(width: int, height: int) -> Tensor:
    """Return (height, width) pixel positions in window coordinates."""
    x = torch.arange(width) - (width - 1) / 2
    y = torch.arange(height) - (height - 1) / 2
    return (x + 1j * y[:, None]) / width


def compute_face_windows(points: Tensor) -> Windows:
    """Return `layout.compute_face_window` for each face of a batch."""
    roll = (points * torch.as_tensor(layout.ROLL_WEIGHTS).to(points)).sum(2, keepdim=True).sgn()
    upright = torch.view_as_real(points / roll)
    low, high = upright.aminmax(dim=2, keepdim=True)
    width = layout.FACE_MARGIN * (high - low).amax(3)
    return Windows(torch.view_as_complex((low + high) / 2) * roll, width * roll)


def sample_images(images: Tensor, positions: Tensor, padding_mode: str = "border") -> Tensor:
    """Sample (patches, [channels,] height, width) `images` at `positions` in window coordinates."""
    height, width = images.shape[-2:]
    grid = torch.view_as_real(positions) * torch.tensor([2, 2 * width / height])
    channels = images if images.ndim == 4 else images[:, None]
    values = grid_sample(channels.float(), grid, padding_mode=padding_mode, align_corners=False)
    return values if images.ndim == 4 else values[:, 0]


def compute_power(values: Tensor, exponents: Tensor) -> Tensor:
    """Raise positive `values` to `exponents`, several times as fast as `**`."""
    return (values.clamp(min=1e-4).log() * exponents).exp()


def compute_ramp(values: Tensor, width: float | Tensor) -> Tensor:
    """Map `values` linearly from [-width / 2, width / 2] to [0, 1], and clamp."""
    return (values / width + 0.5).clamp(0, 1)


def convert_vectors_to_rotations(vectors: Tensor) -> Tensor:
    """Convert (patches, 3) rotation vectors to matrices (Rodrigues' formula)."""
    x, y, z = vectors.unbind(1)
    zero = torch.zeros_like(x)
    skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], 1).view(-1, 3, 3)
    angle_over_pi = vectors.norm(dim=1)[:, None, None] / math.pi
    quadratic_term = (angle_over_pi / 2).sinc() ** 2 / 2 * skew @ skew
    return torch.eye(3) + angle_over_pi.sinc() * skew + quadratic_term


def convert_rotations_to_vectors(rotations: Tensor) -> Tensor:
    """Convert (patches, 3, 3) rotations of less than 180° to rotation vectors."""
    skew = (rotations - rotations.mT) / 2
    axis = torch.stack([skew[:, 2, 1], skew[:, 0, 2], skew[:, 1, 0]], 1)
    sine = axis.norm(dim=1, keepdim=True) + 1e-8
    cosine = (rotations.diagonal(dim1=1, dim2=2).sum(1, keepdim=True) - 1) / 2
    return axis * torch.atan2(sine, cosine) / sine


def remove_window_roll(rotations: Tensor, windows: Windows) -> Tensor:
    """Express (patches, 3, 3) `rotations` relative to the roll of `windows`."""
    vectors = -windows.axis.angle().view(-1, 1) * torch.tensor([0, 0, 1.0])
    return convert_vectors_to_rotations(vectors) @ rotations
