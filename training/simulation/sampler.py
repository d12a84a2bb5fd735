"""Random values for a batch of patches."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampler:
    """Draws one value per patch. Each run of `group_size` patches, like video frames, shares it."""

    patch_count: int
    group_size: int = 1

    @property
    def independent(self) -> Sampler:
        """A sampler that draws a separate value for every patch."""
        return Sampler(self.patch_count)

    def uniform(self, low: float = 0, high: float = 1) -> Tensor:
        """Draw uniformly between `low` and `high`."""
        return low + (high - low) * self._repeat_in_groups(torch.rand(self._group_count, 1, 1))

    def log_uniform(self, low: float, high: float) -> Tensor:
        """Draw log-uniformly between `low` and `high`."""
        return self.uniform(math.log(low), math.log(high)).exp()

    def normal(self, sigma: float | Tensor) -> Tensor:
        """Draw from a zero-mean normal distribution."""
        return sigma * self._repeat_in_groups(torch.randn(self._group_count, 1, 1))

    def complex_normal(self, sigma: float | Tensor) -> Tensor:
        """Draw a 2D offset with the standard deviation `sigma` on each axis."""
        return torch.complex(self.normal(sigma), self.normal(sigma))

    def bernoulli(self, probability: float | Tensor) -> Tensor:
        """Draw True with `probability`."""
        return self.uniform() < probability

    def integers(self, high: int) -> Tensor:
        """Draw (patches,) indices below `high`."""
        return self._repeat_in_groups(torch.randint(high, (self._group_count,)))

    def multinomial(self, weights: Tensor) -> Tensor:
        """Draw (patches,) indices with probabilities proportional to `weights`."""
        indices = torch.multinomial(weights, self._group_count, replacement=True)
        return self._repeat_in_groups(indices)

    def choose(self, probability: float, value: Tensor, default: Tensor | float = 0) -> Tensor:
        """Return `value` with `probability`, and `default` otherwise."""
        return torch.where(self.bernoulli(probability), value, default)

    def draw_direction(self) -> Tensor:
        """Draw a unit vector."""
        return build_unit_vectors(self.uniform(0, math.tau))

    def draw_field(self, grid_size: int, like: Tensor) -> Tensor:
        """Draw noise in [-1, 1] on a square grid, and interpolate it to the shape of `like`."""
        grid = self._repeat_in_groups(2 * torch.rand(self._group_count, grid_size, grid_size) - 1)
        y_weights, x_weights = (_build_interpolation(grid_size, size) for size in like.shape[1:])
        return y_weights @ (grid @ x_weights.T)

    @property
    def _group_count(self) -> int:
        return self.patch_count // self.group_size

    def _repeat_in_groups(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(self.group_size, 0)


def _build_interpolation(input_size: int, output_size: int) -> Tensor:
    offsets = torch.linspace(0, input_size - 1, output_size)[:, None] - torch.arange(input_size)
    return (1 - offsets.abs()).clamp(min=0)


def build_unit_vectors(radians: Tensor) -> Tensor:
    """Return the complex numbers of length 1 at the angles `radians`."""
    return torch.complex(radians.cos(), radians.sin())
