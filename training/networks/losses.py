"""Loss terms. Rows 2k and 2k + 1 of a batch are a pair: two renderings of one photograph."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def flatten_targets(targets: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert each batch of values or complex positions to a (patches, values) float tensor."""
    return {
        name: (torch.view_as_real(values) if values.is_complex() else values.float()).flatten(1)
        for name, values in targets.items()
    }


def compute_distances(offsets: Tensor) -> Tensor:
    """Return the Euclidean norms of (patches, 2 * points) `offsets`, smoothed at zero."""
    return (offsets.unflatten(1, (-1, 2)).square().sum(2) + 1e-6).sqrt()


def compute_l1_loss(errors: Tensor, weights: Tensor) -> Tensor:
    """Return the mean of absolute (patches, values) `errors` times (patches, 1) `weights`."""
    return (weights * errors.abs()).mean()


def compute_pair_loss(errors: Tensor, weights: Tensor) -> Tensor:
    """Return the L1 difference of `errors` within each pair, in which label noise cancels."""
    return compute_l1_loss(errors[::2] - errors[1::2], torch.minimum(weights[::2], weights[1::2]))


def compute_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the cross-entropy of (patches,) `logits` against (patches, 1) probabilities."""
    return binary_cross_entropy_with_logits(logits[:, None], targets, weights)
