"""The training faces with their labels, the scenes and the occluder sprites, as tensors."""

from dataclasses import dataclass, fields
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from training import mesh_topology
from training.datasets import read_face_images, read_scenes
from training.point_mapping import load_point_weights
from training.simulation import surfaces
from training.simulation.geometry import (
    Windows,
    compute_face_windows,
    remove_window_roll,
    sample_images,
)
from training.simulation.sampler import Sampler, build_unit_vectors
from training.simulation.sprites import draw_sprites

IMAGE_SIZE, SCENE_SIZE = 288, 320
CHUNK_SIZE = 250
CONTOUR_SIZE = 128  # samples of a contour, across the face's window
MAX_EYE_YAW = np.radians(55)  # beyond this, the nose hides the far eye
SKIN_PROBES = [28, 29, 31, 35, 31, 35], [29, 30, 2, 14, 41, 46]  # midway between these points
VERTEX_DEPTH_TOLERANCE = 0.04  # a vertex further behind the depth map is hidden


@dataclass(frozen=True)
class Geometry:
    """The geometry of each face, in its window's coordinates."""

    points: Tensor  # (faces, 1, 68)
    depth: Tensor  # (faces, 1, 68)
    rotation: Tensor  # (faces, 3, 3)
    vertices: Tensor  # (faces, 1, skin vertices)
    vertex_visibility: Tensor  # the same shape, 0 to 1
    irises: Tensor  # (faces, 1, 2): the centers, left then right
    iris_radius: Tensor  # (faces, 1, 1)
    gaze: Tensor  # (faces, 1, 1), as the layout encodes it
    # (faces, 7, 1, CONTOUR_SIZE), as functions of x: see `Contours`
    contours: Tensor

    def __getitem__(self, index: Tensor) -> Geometry:
        return Geometry(*(getattr(self, field.name)[index] for field in fields(self)))


class Library:
    """Holds what `training.labels` wrote, on PyTorch's default device.

    `values` maps each label to (faces, 1, columns), where two columns are left and right.
    """

    def __init__(self, data_directory: Path, work_directory: Path) -> None:
        labels = dict(np.load(work_directory / "labels.npz"))
        names = labels.pop("names").tolist()
        images = [image for _, image in read_face_images(data_directory, True, set(names))]
        tensors = {key: _to_tensor(values) for key, values in labels.items()}
        meshes, rotations, gaze = map(tensors.pop, ("meshes", "rotations", "gaze"))
        self.values = {key: values.view(len(names), 1, -1) for key, values in tensors.items()}
        self.is_validating = False
        self.is_favoring_sides = False  # whether most expression edits are one-sided

        point_weights = _to_tensor(load_point_weights())
        windows = compute_face_windows(_to_positions(point_weights @ meshes))
        meshes[..., 2] -= (point_weights @ meshes)[..., 2].mean(1, keepdim=True)
        planar = torch.view_as_real(windows.to_local(_to_positions(meshes)))[:, 0]
        meshes = torch.cat([planar, meshes[..., 2:] / windows.axis.abs()], 2)
        self._images, self._image_windows = _crop_images(images, windows)
        self._surfaces = _render_surfaces(meshes, windows, images)
        gaze = _to_positions(gaze[:, None]) * windows.axis.sgn().conj()
        self.geometry = self._build_geometry(meshes, remove_window_roll(rotations, windows), gaze)
        self.values |= self._measure_photographs()

        scenes = read_scenes(data_directory, work_directory)
        size = SCENE_SIZE, SCENE_SIZE
        self.scenes = torch.as_tensor(np.array([cv2.resize(scene, size) for scene in scenes]))
        self.sprites = torch.as_tensor(draw_sprites())
        shapes = np.load(work_directory / "shapes.npz")
        self.shape_names = shapes["names"].tolist()
        self.shapes = _to_tensor(shapes["offsets"])
        self.shape_effects = _to_tensor(shapes["effects"])

    def choose_faces(self, sampler: Sampler, weights: Tensor | float = 1) -> Tensor:
        """Draw indices of training faces or, if `is_validating`, of held-out faces."""
        is_eligible = self.values["is_held_out"] == self.is_validating
        weights = weights * self.values["sampling_weight"] * is_eligible
        return sampler.multinomial(weights.flatten())

    def sample_faces(self, index: Tensor, positions: Tensor) -> Tensor:
        """Return the gray levels of these faces at `positions` in their windows."""
        windows = self._image_windows
        positions = windows.center[index] + windows.axis[index] * positions
        return sample_images(self._images.index_select(0, index), positions) / 255

    def sample_surfaces(self, index: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """Return the depth and the distance outside the face at `positions`."""
        maps = self._surfaces.index_select(0, index)
        return sample_images(maps, positions * (1 / surfaces.MAP_SPAN)).unbind(1)

    def sample_scenes(self, index: Tensor, positions: Tensor) -> Tensor:
        """Return the gray levels of these scenes, which repeat by reflection."""
        return sample_images(self.scenes.index_select(0, index), positions, "reflection") / 255

    def choose_scene_views(self, sampler: Sampler, pixel_count: float) -> tuple[Tensor, Windows]:
        """Choose scenes, and windows in them that are about `pixel_count` pixels wide."""
        radians = sampler.choose(0.6, sampler.normal(0.15), sampler.normal(3))
        width = sampler.log_uniform(0.4, 2) * pixel_count / SCENE_SIZE
        windows = Windows(sampler.complex_normal(0.35), width * build_unit_vectors(radians))
        return sampler.integers(len(self.scenes)), windows

    def sample_backgrounds(self, sampler: Sampler, like: Tensor, pixel_count: float) -> Tensor:
        """Return random patches of scenes, shaped as `like`."""
        index, windows = self.choose_scene_views(sampler, pixel_count)
        return self.sample_scenes(index, windows.build_grid(like.shape[2], like.shape[1]))

    def _measure_photographs(self) -> dict[str, Tensor]:
        """Return each face's `skin_level`, and the rank of its eyes' `sharpness` from 0 to 1."""
        levels, sharpness = [], []
        for rows in torch.arange(len(self._images)).split(CHUNK_SIZE):
            points = self.geometry.points[rows]
            probes = (points[..., SKIN_PROBES[0]] + points[..., SKIN_PROBES[1]]) / 2
            levels.append(self.sample_faces(rows, probes).mean(2, keepdim=True) + 0.01)
            eyes = Windows(points[..., 36:48].mean(2, keepdim=True), torch.tensor(0.6))
            patches = self.sample_faces(rows, eyes.build_grid(64, 16))
            sharpness.append(patches.diff(2, 1).abs().mean((1, 2)) / (patches.std((1, 2)) + 0.01))
        ranks = torch.cat(sharpness).argsort().argsort() / len(self._images)
        return {"skin_level": torch.cat(levels), "sharpness": ranks.view(-1, 1, 1)}

    def _build_geometry(self, meshes: Tensor, rotations: Tensor, gaze: Tensor) -> Geometry:
        points = _to_tensor(load_point_weights()) @ meshes
        positions = _to_positions(meshes)
        vertices = positions[..., : mesh_topology.SKIN_VERTEX_COUNT]
        chunks = torch.arange(len(meshes)).split(CHUNK_SIZE)
        surface = torch.cat([self.sample_surfaces(rows, vertices[rows])[0] for rows in chunks])
        behind = meshes[:, None, : mesh_topology.SKIN_VERTEX_COUNT, 2] - surface
        irises = positions[..., mesh_topology.IRIS_CENTERS]
        rims = positions[..., torch.tensor(mesh_topology.IRIS_RIMS)] - irises[..., None]
        return Geometry(
            points=_to_positions(points),
            depth=points[:, None, :, 2],
            rotation=rotations,
            vertices=vertices,
            vertex_visibility=(2 - behind / VERTEX_DEPTH_TOLERANCE).clamp(0, 1),
            irises=irises,
            iris_radius=rims.abs().amax(3).mean(2, keepdim=True),
            gaze=gaze,
            contours=_build_contours(positions, rotations),
        )


def _crop_images(images: list[np.ndarray], windows: Windows) -> tuple[Tensor, Windows]:
    """Return a square of each image around the face, unscaled, and the face's window in it."""
    centers = torch.view_as_real(windows.center).floor() + 0.5
    crops = np.empty((len(images), IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    for image, center, crop in zip(images, centers[:, 0, 0].tolist(), crops, strict=True):
        crop[:] = cv2.getRectSubPix(image, crop.shape, center)
    offsets = windows.center - torch.view_as_complex(centers)
    return torch.as_tensor(crops), Windows(offsets / IMAGE_SIZE, windows.axis / IMAGE_SIZE)


def _render_surfaces(meshes: Tensor, windows: Windows, images: list[np.ndarray]) -> Tensor:
    meshes = meshes[:, : mesh_topology.SKIN_VERTEX_COUNT]
    is_frontal = meshes[:, mesh_topology.OUTER_EYE_CORNERS, 2].diff().abs().flatten() < 0.1
    weights = surfaces.build_subdivision_weights(meshes[is_frontal].mean(0).cpu().numpy())
    sizes = _to_tensor([image.shape[::-1] for image in images])[:, None, None]
    maps = []
    for rows in torch.arange(len(meshes)).split(CHUNK_SIZE):
        surface = surfaces.render_surface_maps(meshes[rows], weights)
        # What lies beyond a photograph's border counts as far from the face, and is replaced.
        mapped = Windows(windows.center[rows], surfaces.MAP_SPAN * windows.axis[rows])
        pixels = torch.view_as_real(mapped.build_grid(surfaces.MAP_SIZE, surfaces.MAP_SIZE))
        beyond = torch.maximum(-pixels, pixels - sizes[rows]).amax(3).clamp(min=0)
        surface[:, 1] *= 1 + beyond / 3
        maps.append(surface.half())
    return torch.cat(maps)


def _build_contours(positions: Tensor, rotations: Tensor) -> Tensor:
    """Tabulate the lids and lips along x. Each column describes the nearer visible eye."""
    x = (torch.arange(CONTOUR_SIZE) + 0.5) / CONTOUR_SIZE - 0.5
    eyes, distances = [], []
    for side, sign in enumerate((-1, 1)):
        upper = positions[..., mesh_topology.UPPER_LIDS[side]]
        lower = positions[..., mesh_topology.LOWER_LIDS[side]]
        left, right = upper.real.aminmax(dim=2, keepdim=True)
        top, bottom = _interpolate_line(upper, x), _interpolate_line(lower, x)
        corner_distance = torch.minimum(x - left, right - x)
        opening = (bottom - top).clamp(min=0) * (corner_distance > 0)
        profile = opening / (opening.amax(2, keepdim=True) + 1e-4)
        eyes.append(torch.stack([top, top + opening, profile, corner_distance, side + 0 * top], 1))
        is_hidden = sign * rotations[:, :1, 2:] > np.sin(MAX_EYE_YAW)
        distances.append(torch.where(is_hidden, torch.inf, -corner_distance))
    nearer_eye = torch.where((distances[0] < distances[1])[:, None], *eyes)
    top = _interpolate_line(positions[..., mesh_topology.UPPER_LIP], x)
    bottom = _interpolate_line(positions[..., mesh_topology.LOWER_LIP], x)
    return torch.cat([nearer_eye, top[:, None], bottom[:, None]], 1)


def _interpolate_line(line: Tensor, x: Tensor) -> Tensor:
    """Return the y of (faces, 1, vertices) polylines at each `x`, constant beyond their ends."""
    line_x, order = line.real.sort(2)
    line_y = line.imag.gather(2, order)
    progress = (x[:, None] - line_x[..., :-1]) / line_x.diff().clamp(min=1e-4)
    return line_y[..., :1] + (progress.clamp(0, 1) * line_y.diff()).sum(2)[:, None]


def _to_tensor(values: object) -> Tensor:
    return torch.as_tensor(np.array(values, np.float32))


def _to_positions(points: Tensor) -> Tensor:
    """Convert (faces, points, 2 or 3) coordinates to (faces, 1, points) positions."""
    return torch.complex(points[..., 0], points[..., 1])[:, None]
