"""Deform a photograph by the 3D head model's expression shapes, and towards an infant's face."""

import torch
from torch import Tensor

from training.simulation.geometry import sample_images
from training.simulation.library import Library
from training.simulation.sampler import Sampler

FIELD_SIZE, FIELD_SPAN = 64, 1.1  # cells on a side, and that side in widths of the face's window
KERNEL_SIGMA = 0.018
MIN_EXPONENT = -20  # keeps products of kernel weights out of the slow subnormal range
FIELD_DAMPING = 0.03  # the kernel weight at which the field has faded to half, outside the mesh
INVERSION_STEPS = 4
# For each action: its shapes, its probability, and the range of its weight.
ACTIONS = (
    (("browInnerUp", "browOuterUp"), 0.14, (-0.2, 1.0)),
    (("browInnerUp",), 0.05, (0, 1.0)),
    (("browOuterUp",), 0.07, (0, 1.0)),
    (("browDown",), 0.14, (-0.2, 1.0)),
    (("mouthSmile",), 0.12, (-0.25, 0.8)),
    (("mouthFrown",), 0.06, (0, 0.9)),
    (("mouthStretch",), 0.06, (0, 0.7)),
    (("mouthShrugLower",), 0.05, (0, 0.8)),
    (("mouthUpperUp",), 0.04, (0, 0.4)),
    (("mouthLowerDown",), 0.05, (0, 0.5)),
    (("mouthPucker",), 0.06, (0, 0.6)),
    (("jawOpen",), 0.2, (-0.2, 0.3)),
)
ONE_SIDED_PROBABILITY = 0.3
# With `Library.is_favoring_sides`: these actions' probability, and that of any being one-sided.
BILATERAL_ACTIONS = ("browOuterUp",), ("browDown",), ("mouthSmile",)
FAVORED_PROBABILITY, FAVORED_ONE_SIDED_PROBABILITY = 0.4, 0.8
INFANT_PROBABILITY, MAX_INFANT_WEIGHT = 0.15, 1.4


class ExpressionEdit:
    """A random, smooth displacement field for each of a batch of faces.

    `weights` maps the name of each shape to its (batch, 1, 1) weight.
    """

    def __init__(self, library: Library, index: Tensor, sampler: Sampler) -> None:
        self.weights = _draw_weights(library, index, sampler)
        weights = torch.cat([self.weights[name] for name in library.shape_names], 2)
        self.action_unit_offsets = weights @ library.shape_effects
        geometry = library.geometry[index]
        corners = torch.cat([torch.view_as_real(geometry.points), geometry.depth[..., None]], 3)
        self.eye_span = (corners[:, :, 36:37] - corners[:, :, 45:46]).norm(dim=3)
        offsets = (weights[:, 0] @ library.shapes.flatten(1)).unflatten(1, (-1, 3))
        offsets = self.eye_span * offsets @ geometry.rotation[:, :2].mT
        targets = torch.view_as_real(geometry.vertices)[:, 0] + offsets
        self._field = _splat_offsets(targets, offsets, geometry.vertex_visibility.mT)

    def find_sources(self, positions: Tensor) -> Tensor:
        """Return the position in the photograph that is shown at each of `positions`."""
        offsets = sample_images(self._field, positions * (1 / FIELD_SPAN), "zeros")
        return positions - torch.complex(*offsets.unbind(1))

    def move_points(self, points: Tensor) -> Tensor:
        """Invert `find_sources`, by fixed-point iteration."""
        moved = points
        for _ in range(INVERSION_STEPS):
            moved = moved + 0.9 * (points - self.find_sources(moved))
        return moved


def _draw_weights(library: Library, index: Tensor, sampler: Sampler) -> dict[str, Tensor]:
    independent = sampler.independent
    weights = dict.fromkeys(library.shape_names, torch.zeros(len(index), 1, 1))
    is_edited = sampler.bernoulli(0.6)
    is_favoring = library.is_favoring_sides
    one_sided_probability = FAVORED_ONE_SIDED_PROBABILITY if is_favoring else ONE_SIDED_PROBABILITY
    for shapes, probability, weight_range in ACTIONS:
        if is_favoring and shapes in BILATERAL_ACTIONS:
            probability = FAVORED_PROBABILITY
        weight = independent.choose(probability, independent.uniform(*weight_range)) * is_edited
        side = independent.uniform() / one_sided_probability
        for shape in shapes:
            if shape in weights:
                weights[shape] = weights[shape] + weight
                continue
            weights[f"{shape}_L"] = weights[f"{shape}_L"] + weight * (side > 0.5)
            weights[f"{shape}_R"] = weights[f"{shape}_R"] + weight * ((side < 0.5) | (side > 1))
    min_jaw_weight = -0.5 * library.values["mouth_open"][index]
    weights["jawOpen"] = torch.maximum(weights["jawOpen"], min_jaw_weight)
    infant = sampler.choose(INFANT_PROBABILITY, sampler.uniform(0.3, MAX_INFANT_WEIGHT))
    weights["infant"] = infant * (1 - library.values["is_infant"][index])
    return weights


def _splat_offsets(targets: Tensor, offsets: Tensor, visibility: Tensor) -> Tensor:
    """Interpolate (batch, vertices, 2) `offsets` at `targets` onto a grid, by a Gaussian kernel."""
    cells = FIELD_SPAN * ((torch.arange(FIELD_SIZE) + 0.5) / FIELD_SIZE - 0.5)
    exponents = (targets[..., None] - cells).square_().mul_(-0.5 / KERNEL_SIGMA**2)
    kernel_x, kernel_y = exponents.clamp_(min=MIN_EXPONENT).exp_().unbind(2)
    rows = (kernel_y * visibility).mT
    total = rows @ kernel_x + FIELD_DAMPING
    return torch.stack([rows @ (kernel_x * axis) / total for axis in offsets.split(1, 2)], 1)
