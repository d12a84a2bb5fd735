"""Render photographs with edited eyes and expressions, and with the head rotated in 3D."""

import math
from functools import cached_property

import torch
from torch import Tensor

from training.simulation.expressions import ExpressionEdit
from training.simulation.eyes import EyeEdit
from training.simulation.geometry import (
    Windows,
    build_pixel_grid,
    compute_face_windows,
    compute_ramp,
    convert_directions_to_vectors,
    convert_vectors_to_directions,
    convert_vectors_to_rotations,
    remove_window_roll,
    sample_images,
)
from training.simulation.library import Library
from training.simulation.sampler import Sampler
from training.simulation.surfaces import MAP_SPAN

REPROJECTION_SIZE = 96
MAX_YAW, MAX_ROTATION = math.radians(104), math.radians(48)
TYPICAL_SKIN_LEVEL = 0.5
FACING_SIGMA = 0.05  # about the face network's error
BROW_POINTS, EYE_CORNER_POINTS = [18, 19, 20, 23, 24, 25], [36, 39, 42, 45]
UPPER_LIP_POINTS, LOWER_LIP_POINTS = [61, 62, 63], [65, 66, 67]


class Heads:
    """A batch of the library's faces, edited and then rotated out of the image plane.

    The magnitude of `rotation` is its angle. The side of the face that it points to moves nearer.
    `values` holds the photographs' labels, from before the edits.
    """

    def __init__(
        self,
        library: Library,
        index: Tensor,
        rotation: Tensor,
        sampler: Sampler,
        gaze_probability: float = 0.25,
    ) -> None:
        self.library, self._index = library, index
        self.values = {name: values[index] for name, values in library.values.items()}
        self.eyes = EyeEdit(library, index, sampler, gaze_probability)
        self.expression = ExpressionEdit(library, index, sampler)
        is_infant = (self.expression.weights["infant"] + self.values["is_infant"]) > 0
        self._teeth_removal = sampler.choose(0.1 + 0.6 * is_infant, sampler.uniform(0.7, 1))
        self._mouth_darkness = sampler.uniform(0.15, 0.75)

        geometry = library.geometry[index]
        # An underexposed photograph is brightened, since the simulated camera darkens it again.
        skin_level = self.values["skin_level"]
        self._gain = (TYPICAL_SKIN_LEVEL / skin_level).clamp(min=1) ** sampler.uniform(0.4, 1)
        self.skin_level = self._gain * skin_level
        points = self.expression.move_points(self.eyes.move_points(geometry.points))
        # The distance that each point moved along the head's vertical axis, in eye spans.
        down = torch.complex(geometry.rotation[:, :1, 1:2], geometry.rotation[:, 1:2, 1:2])
        self._descent = ((points - geometry.points) / down).real / self.expression.eye_span

        self._angle, self._direction = rotation.abs(), (rotation + 1e-9).sgn()
        cosine, sine = self._angle.cos(), self._angle.sin()
        along = (points / self._direction).real
        self.points = points + self._direction * (along * (cosine - 1) + geometry.depth * sine)
        depth = geometry.depth * cosine - along * sine
        self.depth = depth - depth.mean(2, keepdim=True)
        vectors = torch.cat([-rotation.imag, rotation.real, 0 * rotation.real], 2)[:, 0]
        self._added_rotation = convert_vectors_to_rotations(vectors)
        self._rotation = self._added_rotation @ geometry.rotation
        self.windows = compute_face_windows(self.points)

    @property
    def brow_lift(self) -> Tensor:
        """How far the edits lifted the brows above the eyes' corners, in eye spans."""
        return self._compute_separation(BROW_POINTS, EYE_CORNER_POINTS)

    @property
    def lip_separation(self) -> Tensor:
        """How far the edits parted the lips, in eye spans."""
        return self._compute_separation(UPPER_LIP_POINTS, LOWER_LIP_POINTS)

    def compute_rotations(self, windows: Windows) -> Tensor:
        """Return the heads' (batch, 3, 3) rotations, in the axes of `windows`."""
        return remove_window_roll(self._rotation, windows)

    def estimate_facing(self, windows: Windows, sampler: Sampler) -> Tensor:
        """Return what `layout.compute_facing` gives, with a simulated error of the pose."""
        rotations = self.compute_rotations(windows)
        facing = torch.complex(rotations[:, :1, 2:], rotations[:, 1:2, 2:])
        facing = facing + sampler.complex_normal(FACING_SIGMA)
        return facing + sampler.independent.complex_normal(FACING_SIGMA / 5)

    def compute_gaze(self, windows: Windows) -> Tensor:
        """Return the gaze as the layout encodes it, in the axes of `windows`."""
        vectors = convert_directions_to_vectors(self.eyes.gaze)[..., None]
        rotated = remove_window_roll(self._added_rotation, windows) @ vectors
        return convert_vectors_to_directions(rotated[..., 0])

    def average_points(self, *indices: int) -> Tensor:
        """Return the mean position of some of the 68 points."""
        return self.points[..., list(indices)].mean(2, keepdim=True)

    def render(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gray level at each of `positions`, and its distance outside the face."""
        map_window = Windows(0 * self._direction, MAP_SPAN * self._direction)
        offsets = sample_images(self._source_offsets, map_window.to_local(positions))
        sources = self.expression.find_sources(positions + self._direction * offsets)
        contours = self.eyes.sample_contours(sources)
        image = self._gain * self.eyes.render(sources, contours)
        upper_lip, lower_lip = contours.upper_lip, contours.lower_lip
        in_mouth = torch.minimum(sources.imag - upper_lip, lower_lip - sources.imag)
        toothless = torch.minimum(image, self._mouth_darkness * self.skin_level)
        removal = self._teeth_removal * (in_mouth / 0.008 + 0.6).clamp(0, 1)
        image = image.lerp(toothless, removal * (lower_lip - upper_lip > 0.01))
        return image, self.library.sample_surfaces(self._index, sources)[1]

    def compute_opacity(self, outside_distance: Tensor, sampler: Sampler) -> Tensor:
        """Return a random matte around the face, so that a photograph's background is no cue."""
        margin = sampler.log_uniform(0.03, 0.3) * (1 + self.values["is_posed"])
        margin = margin * (1 + sampler.draw_field(4, outside_distance))
        width = sampler.uniform(0.01, 0.04) + sampler.uniform(0, 1) * margin
        return compute_ramp(0.015 + margin - outside_distance, width)

    def _compute_separation(self, upper_points: list[int], lower_points: list[int]) -> Tensor:
        upper, lower = self._descent[..., upper_points], self._descent[..., lower_points]
        return lower.mean(2, keepdim=True) - upper.mean(2, keepdim=True)

    @cached_property
    def _source_offsets(self) -> Tensor:
        """How far along the rotation's direction each visible position was, before the rotation.

        In a row along that direction, a position is hidden if a later one projects before it.
        """
        cells = MAP_SPAN * build_pixel_grid(REPROJECTION_SIZE, REPROJECTION_SIZE)
        depth = self.library.sample_surfaces(self._index, self._direction * cells)[0]
        along = cells.real.expand_as(depth).contiguous()
        projected = along * self._angle.cos() + depth * self._angle.sin()
        horizon = projected.flip(2).cummin(2).values.flip(2)
        after = torch.searchsorted(horizon, along).clamp(1, REPROJECTION_SIZE - 1)
        start, end = projected.gather(2, after - 1), projected.gather(2, after)
        fraction = ((along - start) / (end - start).clamp(min=1e-4)).clamp(-20, 20)
        return along.gather(2, after - 1) + fraction * MAP_SPAN / REPROJECTION_SIZE - along


def draw_rotations(
    library: Library, index: Tensor, sampler: Sampler, large_probability: float
) -> Tensor:
    """Draw rotations for `Heads`: a large one that a pair shares, plus a smaller one for each.

    A face that is turned to one side is rotated further that way, since its far side is unknown.
    """
    yaw = compute_yaw(library.geometry.rotation[index])
    side = (yaw + sampler.normal(0.12)).sign()
    max_angle = (MAX_YAW - yaw.abs()).clamp(0, MAX_ROTATION)
    large = torch.complex(side * max_angle * sampler.uniform().sqrt(), sampler.normal(0.15))
    vertical = 1j * sampler.uniform(-0.6, 0.45)
    shared = sampler.choose(large_probability, sampler.choose(0.75, large, vertical))
    sigma = sampler.choose(0.7, sampler.log_uniform(0.02, 0.2)) * (1 - 0.4 * yaw.sin().abs())
    return shared + sampler.independent.complex_normal(sigma)


def compute_yaw(rotations: Tensor) -> Tensor:
    """Return how far upright heads are turned to one side, in radians."""
    return torch.atan2(rotations[:, :1, 2:], rotations[:, :1, :1])
