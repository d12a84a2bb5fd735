"""The layers that the networks share. On a CPU, dense convolutions run fastest per operation."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mien.face.network.layout import OutputTable


class Convolution(nn.Sequential):
    """A convolution with batch normalization, and a ReLU unless `is_linear`."""

    def __init__(
        self, inputs: int, outputs: int, stride: int = 1, size: int = 3, is_linear: bool = False
    ) -> None:
        padding = (size - stride + 1) // 2
        layers = [nn.Conv2d(inputs, outputs, size, stride, padding, bias=False)]
        super().__init__(*layers, nn.BatchNorm2d(outputs), *[] if is_linear else [nn.ReLU()])


class Residual(nn.Module):
    """A 3x3 convolution with a skip connection, after a 1x1 `bottleneck` if one is given."""

    def __init__(self, channels: int, bottleneck: int | None = None) -> None:
        super().__init__()
        reduction = [Convolution(channels, bottleneck, size=1)] if bottleneck else []
        expansion = Convolution(bottleneck or channels, channels, is_linear=True)
        self.branch = nn.Sequential(*reduction, expansion)

    def forward(self, features: Tensor) -> Tensor:
        """Apply the block."""
        return (features + self.branch(features)).relu()


class Regressor(nn.Module):
    """Maps (batch, 1, height, width) bytes to a row of `outputs`, whatever their contrast.

    `layers` must leave `feature_count` numbers. `statistics` gives the mean and the spread of the
    outputs that are not logits, so that all start near their targets and learn at one rate.
    """

    def __init__(
        self,
        layers: list[nn.Module],
        feature_count: int,
        hidden_count: int,
        outputs: OutputTable,
        statistics: Mapping[str, tuple[Tensor | float, float]],
    ) -> None:
        super().__init__()
        dense = nn.Linear(feature_count, hidden_count, bias=False)
        self.body = nn.Sequential(*layers, nn.Flatten(), dense, nn.BatchNorm1d(hidden_count))
        self.facing = nn.Linear(2, hidden_count, bias=False)
        self.mixer = nn.Linear(hidden_count, hidden_count)
        self.head = nn.Linear(hidden_count, outputs.size)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("mean", torch.zeros(outputs.size))
        self.register_buffer("spread", torch.ones(outputs.size))
        for name, (mean, spread) in statistics.items():
            self.mean[outputs[name]], self.spread[outputs[name]] = mean, spread

    def forward(self, patches: Tensor, facing: Tensor | None = None) -> Tensor:
        """Read `patches`. `facing`, (batch, 2), is the direction of the head."""
        return self.mean + self.spread * self.head(self.compute_features(patches, facing))

    def compute_features(self, patches: Tensor, facing: Tensor | None) -> Tensor:
        """Return the (batch, hidden_count) input of the output layer."""
        features = standardize_patches(patches)
        with use_low_precision(self, features):
            features = self.body(features)
        features = features.float() if facing is None else features.float() + self.facing(facing)
        features = features.relu()
        return features + self.mixer(features).relu()


def standardize_patches(patches: Tensor) -> Tensor:
    """Normalize by each patch's center, so that a bright window behind a face has no effect."""
    levels = (patches.float() + 4).sqrt()
    rows, columns = int(levels.shape[2]) // 6, int(levels.shape[3]) // 4
    center = levels[:, :, rows:-rows, columns:-columns]
    mean = center.mean((2, 3), keepdim=True)
    return (levels - mean) * (1 / ((center - mean).abs().mean((2, 3), keepdim=True) + 0.15))


def use_low_precision(network: nn.Module, features: Tensor) -> torch.autocast:
    """Return a context in which a network in training uses bfloat16, if it is on a GPU."""
    is_enabled = network.training and features.is_cuda
    return torch.autocast(features.device.type, torch.bfloat16, is_enabled, cache_enabled=False)
