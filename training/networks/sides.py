"""Refit the difference between the left and the right output of each bilateral action unit.

The teacher reports nearly the same value for both sides, and the trained network follows it. The
difference is therefore refitted, as a linear function of the last hidden layer, on synthetic pairs
whose one-sided change is known. The mean of the two sides' logits stays the same.
"""

import torch
from torch import Tensor

from mien.face.network import layout
from training.networks.expression import mirror_batch, render_samples
from training.networks.layers import Regressor
from training.simulation.library import Library

CHUNK_COUNT, CHUNK_SIZE = 80, 64
# The weight of the single images' labels relative to the pairs' changes, and the ridge parameter.
SINGLE_WEIGHT, RIDGE = 0.2, 0.01
# Least squares shrinks each difference by its own amount. With these gains, a one-sided movement
# changes the other side by about a fifth as much.
GAINS = {"au02": 0.9, "au04": 0.75, "au12": 1.5}


@torch.no_grad()
def separate_sides(network: Regressor, library: Library) -> None:
    """Update the rows of the output layer of `network`, in place."""
    features, labels = _collect_pairs(network.eval(), library)
    mean = features.mean(0)
    singles, changes = features - mean, features[1::2] - features[::2]
    gram = changes.T @ changes / len(changes) + SINGLE_WEIGHT * singles.T @ singles / len(singles)
    gram += RIDGE * torch.eye(len(gram))
    for unit, gain in GAINS.items():
        left, right = (
            layout.EXPRESSION_UNITS.index(f"{unit}_{side}") for side in ("left", "right")
        )
        target = (labels[:, left] - labels[:, right]) / 2
        moments = changes.T @ (target[1::2] - target[::2]) / len(changes)
        moments += SINGLE_WEIGHT * singles.T @ target / len(singles)
        weights = gain * torch.linalg.solve(gram, moments)
        rows = layout.EXPRESSION_OUTPUTS["action_unit_logits"].start + torch.tensor([left, right])
        for parameter, difference in zip(
            network.head.parameters(), (weights, -mean @ weights), strict=True
        ):
            parameter[rows] = parameter[rows].mean(0) + torch.stack([difference, -difference])


def _collect_pairs(network: Regressor, library: Library) -> tuple[Tensor, Tensor]:
    """Return the hidden features and the unit logits of unoccluded pairs and their reflections."""
    features, labels = [], []
    library.is_favoring_sides = True
    for _ in range(CHUNK_COUNT):
        batch = render_samples(library, CHUNK_SIZE)
        visibility = torch.minimum(batch["mouth_visibility"], batch["brow_visibility"])
        rows = (visibility.view(-1, 2).amin(1) > 0.9).repeat_interleave(2)
        for view in (batch, mirror_batch(batch)):
            features.append(network.compute_features(view["patches"][rows], view["facing"][rows]))
            labels.append(view["action_units"][rows])
    library.is_favoring_sides = False
    return torch.cat(features), torch.cat(labels)
