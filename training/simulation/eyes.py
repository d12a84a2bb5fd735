"""Edit the eyes in a photograph: close the lids, and move the irises by a known angle."""

from typing import NamedTuple

import torch
from torch import Tensor

from training.simulation.geometry import (
    compute_ramp,
    convert_directions_to_vectors,
    convert_vectors_to_directions,
    sample_images,
)
from training.simulation.library import Library
from training.simulation.sampler import Sampler

# The distance from an eye's center of rotation to its iris, in iris radii: 10.5 mm and 5.9 mm.
EYEBALL_RADIUS = 1.78
# The fractions of the iris's vertical movement that the upper and the lower lid follow.
UPPER_LID_GAINS, LOWER_LID_GAINS = (0.65, 1.05), (0.15, 0.45)
MIN_EDITABLE_APERTURE = 0.19
CLOSED_APERTURE = 0.045
MAX_WARPABLE_RADIANS = 0.25  # an iris further to one side has no sclera beside it to stretch
UPPER_LID_POINTS, LOWER_LID_POINTS = [37, 38, 43, 44], [40, 41, 46, 47]


class Contours(NamedTuple):
    """The lids of the nearer eye and the inner edges of the lips, at some values of x."""

    upper_lid: Tensor
    lower_lid: Tensor
    lid_profile: Tensor  # the opening over its maximum: 0 at the corners
    corner_distance: Tensor  # negative outside the eye
    side: Tensor  # 0 for the left eye, and 1 for the right
    upper_lip: Tensor
    lower_lip: Tensor


class EyeEdit:
    """Random edits of a batch of faces' eyes, with the `gaze` and `aperture` that result.

    An iris is either warped, which keeps its texture but suits small movements only, or painted.
    """

    def __init__(
        self, library: Library, index: Tensor, sampler: Sampler, gaze_probability: float
    ) -> None:
        self._library, self._index, self._sampler = library, index, sampler
        self._geometry = geometry = library.geometry[index]
        aperture, independent = library.values["aperture"][index], sampler.independent
        is_editable = aperture.amin(2, keepdim=True) > MIN_EDITABLE_APERTURE
        is_editable = is_editable & (library.values["sunglasses"][index] < 0.3)
        is_moved = is_editable & sampler.bernoulli(gaze_probability)
        forward = convert_vectors_to_directions(-geometry.rotation[..., 2])
        is_centered = (geometry.gaze - forward).real.abs() < MAX_WARPABLE_RADIANS
        self._is_painted = is_moved & ~(is_centered & sampler.bernoulli(0.6))

        change = torch.complex(independent.normal(0.16), independent.normal(0.12))
        center = forward + torch.complex(sampler.normal(0.22), 0.03 + sampler.normal(0.15))
        gaze = torch.where(self._is_painted, center, geometry.gaze) + change * is_moved
        before, after = (convert_directions_to_vectors(value) for value in (geometry.gaze, gaze))
        x, y, _ = (after - before)[:, None, None].unbind(3)
        self.gaze, self._gaze_vector = gaze, after[:, None]
        self._iris_offset = EYEBALL_RADIUS * geometry.iris_radius * torch.complex(x, y)
        self._upper_lid_offset = sampler.uniform(*UPPER_LID_GAINS) * self._iris_offset.imag
        self._lower_lid_offset = sampler.uniform(*LOWER_LID_GAINS) * self._iris_offset.imag

        closure = independent.choose(0.25, independent.uniform(0.1, 1.5).clamp(max=1))
        self._closure = closure * is_editable
        # The fraction of a frame's exposure during which the lid is down.
        self._exposure = independent.choose(0.3, independent.uniform(0.3, 1), 1)
        self.closure = self._closure * self._exposure
        opening = (geometry.contours[:, 1] - geometry.contours[:, 0]).amax(2, keepdim=True)
        widening = (self._lower_lid_offset - self._upper_lid_offset) / (opening + 1e-4)
        aperture = aperture * (1 + widening).clamp(min=0.15)
        self.aperture = aperture + self.closure * (CLOSED_APERTURE - aperture)

    def move_points(self, points: Tensor) -> Tensor:
        """Return the 68 `points` with those on the lids moved."""
        contours = self.sample_contours(points)
        upper, lower = self._compute_lid_offsets(contours, self.closure)
        offsets = torch.zeros_like(upper)
        offsets[..., UPPER_LID_POINTS] = upper[..., UPPER_LID_POINTS]
        offsets[..., LOWER_LID_POINTS] = lower[..., LOWER_LID_POINTS]
        return points + 1j * offsets

    def sample_contours(self, positions: Tensor) -> Contours:
        """Return the photograph's contours at the x of each of `positions`."""
        along_x = torch.complex(positions.real, torch.zeros_like(positions.real))
        return Contours(*sample_images(self._geometry.contours, along_x).unbind(1))

    def render(self, positions: Tensor, contours: Contours) -> Tensor:
        """Return the edited photograph's gray levels at `positions`."""
        sampler, y = self._sampler, positions.imag
        edge = sampler.uniform(0.005, 0.011)
        lash_width = sampler.uniform(0.003, 0.011)
        open_offset, lower_offset = self._compute_lid_offsets(contours, 0 * self._closure)
        closed_offset, _ = self._compute_lid_offsets(contours, self._closure)
        lower_lid = contours.lower_lid + lower_offset
        lower_pull = lower_offset * (1 - (y - lower_lid) / 0.05).clamp(0, 1)
        crease = sampler.uniform(0.02, 0.06) + 2 * (-open_offset).clamp(min=0)
        crease_y = contours.upper_lid - lash_width - crease
        is_below = y > lower_lid + edge
        skin_positions = []
        for offset in (open_offset, closed_offset):
            upper_pull = offset * ((y - crease_y) / (crease + offset)).clamp(0, 1)
            is_on_upper_lid = (y < contours.upper_lid + offset + edge) & ~is_below
            pull = torch.where(is_on_upper_lid, upper_pull, lower_pull)
            skin_positions.append(positions - 1j * pull)

        irises = self._geometry.irises
        iris = irises[..., :1].lerp(irises[..., 1:], contours.side + 0j)
        from_iris = positions - iris - self._iris_offset
        warped_positions = self._warp_eyeball(positions, from_iris, contours)
        layer_positions = torch.cat([*skin_positions, warped_positions], 1)
        layers = self._library.sample_faces(self._index, layer_positions)
        open_skin, closed_skin, eyeball = layers.chunk(3, 1)
        upper_lid = contours.upper_lid + open_offset
        painted = self._paint_eyeball(from_iris, y - upper_lid, contours, edge)
        eyeball = torch.where(self._is_painted, painted, eyeball)
        inside = torch.minimum(y - upper_lid, lower_lid - y)
        is_open = compute_ramp(inside, edge) * compute_ramp(lower_lid - upper_lid - edge / 2, edge)
        covered = compute_ramp(contours.upper_lid + closed_offset + edge / 2 - y, edge)
        closed_weight = covered * self._exposure * (self._closure > 0)
        return open_skin.lerp(eyeball, is_open).lerp(closed_skin, closed_weight)

    def _compute_lid_offsets(self, contours: Contours, closure: Tensor) -> tuple[Tensor, Tensor]:
        opening = contours.lower_lid - contours.upper_lid
        lower = contours.lid_profile * self._lower_lid_offset
        upper = torch.minimum(contours.lid_profile * self._upper_lid_offset, 0.85 * opening + lower)
        return upper + closure * (opening + lower - upper), lower

    def _warp_eyeball(self, positions: Tensor, from_iris: Tensor, contours: Contours) -> Tensor:
        """Return the source of each position: the iris moves rigidly, and the sclera stretches."""
        beside_iris = (from_iris.real.abs() - self._geometry.iris_radius).clamp(min=0)
        to_corner = contours.corner_distance.clamp(min=0)
        sources = positions - self._iris_offset * (to_corner / (to_corner + beside_iris + 1e-4))
        source_contours = self.sample_contours(sources)
        margin = (sources - positions).abs().clamp(max=0.003)
        y = torch.maximum(sources.imag, source_contours.upper_lid + margin)
        y = torch.minimum(y, source_contours.lower_lid - margin)
        return torch.complex(sources.real, torch.where(margin > 0, y, sources.imag))

    def _paint_eyeball(
        self, from_iris: Tensor, below_lid: Tensor, contours: Contours, edge: Tensor
    ) -> Tensor:
        """Paint a sclera, an iris, a pupil and a highlight in the photograph's own gray levels."""
        sampler, radius = self._sampler, self._geometry.iris_radius
        irises = self._geometry.irises[:, 0, :, None]
        iris_probes = irises + radius * torch.tensor([-0.5 + 0.2j, 0.5j, 0.5 + 0.2j])
        sclera_probes = irises + radius * torch.tensor([-1.4 + 0.1j, 1.4 + 0.1j, 1.2 + 0.2j])
        probes = self._library.sample_faces(self._index, torch.cat([iris_probes, sclera_probes], 1))
        iris_levels = probes.mean(2, keepdim=True)[:, :2]
        sclera_levels = probes.amax(2, keepdim=True)[:, 2:]
        iris_level = iris_levels[:, :1].lerp(iris_levels[:, 1:], contours.side)
        sclera_level = sclera_levels[:, :1].lerp(sclera_levels[:, 1:], contours.side)
        iris_level = iris_level * sampler.uniform(0.7, 1.2)
        sclera_level = torch.maximum(sclera_level * sampler.uniform(0.95, 1.3), 1.4 * iris_level)
        sclera = sclera_level * (1 - sampler.uniform(0, 0.4) * (1 - contours.lid_profile))
        foreshortening = (1 - self._gaze_vector[..., :1] ** 2).clamp(min=0.1).sqrt()
        distance = torch.complex(from_iris.real / foreshortening, from_iris.imag).abs()
        radius = radius * sampler.uniform(0.9, 1.05)
        image = sclera.lerp(iris_level, compute_ramp(radius - distance, 1.5 * edge))
        pupil = compute_ramp(sampler.uniform(0.25, 0.6) * radius - distance, 1.5 * edge)
        image = image * (1 - sampler.uniform(0.1, 0.7) * pupil)
        shadow = (1 - below_lid / sampler.uniform(0.008, 0.03)).clamp(0, 1)
        image = image * (1 - sampler.uniform(0.1, 0.6) * shadow)
        # A highlight on the cornea moves half as far as the iris does.
        highlight = from_iris + self._iris_offset / 2 - radius * sampler.complex_normal(0.35)
        brightness = sampler.choose(0.5, sampler.uniform(0, 0.5))
        return image + brightness * (1 - highlight.abs() / edge).clamp(min=0)
