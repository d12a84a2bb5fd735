"""Render the teacher's meshes as depth maps, with which a photograph can be rotated in 3D."""

import cv2
import numpy as np
import torch
from scipy.spatial import Delaunay
from torch import Tensor

MAP_SIZE = 96  # cells per side
MAP_SPAN = 1.8  # a map's width, in widths of the face's window
OUTSIDE_GRADIENT = 0.4  # of the depth, outside the mesh
SUBDIVISION_COUNT = 6


def build_subdivision_weights(frontal_mesh: np.ndarray) -> Tensor:
    """Return the (samples, vertices) barycentric weights of a regular grid on each triangle."""
    triangles = Delaunay(frontal_mesh[:, :2]).simplices
    barycentric = [
        (a, b, SUBDIVISION_COUNT - a - b)
        for a in range(SUBDIVISION_COUNT + 1)
        for b in range(SUBDIVISION_COUNT + 1 - a)
    ]
    corners = np.eye(len(frontal_mesh), dtype=np.float32)[triangles]
    weights = np.float32(barycentric) @ corners / SUBDIVISION_COUNT
    return torch.as_tensor(weights).flatten(0, 1)


def render_surface_maps(meshes: Tensor, weights: Tensor) -> Tensor:
    """Return (faces, 2, MAP_SIZE, MAP_SIZE): the depth, and the distance outside the mesh.

    `meshes` is (faces, vertices, 3). All lengths are in widths of the face's window.
    """
    samples = (meshes.mT.flatten(0, 1) @ weights.T).unflatten(0, (-1, 3)).mT
    x, y = ((samples[..., :2] / MAP_SPAN + 0.5) * MAP_SIZE).long().clamp(0, MAP_SIZE - 1).unbind(2)
    z_buffer = torch.full((len(meshes), MAP_SIZE**2), torch.inf)
    z_buffer = z_buffer.scatter_reduce(1, y * MAP_SIZE + x, samples[..., 2], "amin")
    depths = z_buffer.view(-1, MAP_SIZE, MAP_SIZE).numpy()
    return torch.as_tensor(np.array([_extrapolate_depth(depth) for depth in depths]))


def _extrapolate_depth(depth: np.ndarray) -> np.ndarray:
    """Fill `depth` outside the mesh, where it is infinite, and stack it with the distance."""
    is_outside = np.isinf(depth)
    cell_distance, nearest_label = cv2.distanceTransformWithLabels(
        np.uint8(is_outside), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    depth = depth[~is_outside][nearest_label - 1]
    depth = np.where(cell_distance > 1.5, cv2.blur(depth, (7, 7)), depth)
    distance = (cell_distance - 0.5).clip(0) * MAP_SPAN / MAP_SIZE
    channels = depth + OUTSIDE_GRADIENT * distance, distance
    return np.array([cv2.blur(channel, (3, 3)) for channel in channels])
