"""MediaPipe's face detector and mesh network as a labeller, averaged over several crops."""

import cmath
import math
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import expit

from training import mesh_topology
from training.datasets import read_images
from training.teachers.runtime import load_landmarker_model

DETECTOR_SIZE, MESH_SIZE = 128, 256
ANCHOR_GRIDS = (16, 2), (8, 6)  # cells along a side, and anchors in a cell
CROP_MARGIN = 1.5  # a crop's width over the mesh's
# (mirrored, rotation in degrees, scale) of each crop that is averaged.
CROP_VARIANTS = (False, 3, 1.04), (True, -3, 0.96), (False, -2, 0.97), (True, 2, 1.03)
REFINEMENT_COUNT = 1


class Crop(NamedTuple):
    """A rotated square. Its center and its x axis are pixels, as x + iy."""

    center: complex
    axis: complex


class MeshLabel(NamedTuple):
    """The mean of several fits of one face."""

    mesh: np.ndarray  # (478, 3): x, y and depth, in pixels
    scatter: float  # the fits' mean distance from `mesh`, as a fraction of the face's size
    presence: float  # the fits' mean logit that the crop contains a face


class Landmarker:
    """Labels the most prominent face of an RGB image."""

    def __init__(self, data_directory: Path) -> None:
        self._detector = load_landmarker_model(data_directory, "face_detector")
        self._mesh_network = load_landmarker_model(data_directory, "face_landmarks_detector")
        self._anchors = np.concatenate([_build_anchors(*grid) for grid in ANCHOR_GRIDS])
        london_images = read_images(data_directory, "london")
        portraits = (rgb for name, rgb in london_images if "_front/" in name)
        self.mirror_indices = self._find_mirror_indices(list(islice(portraits, 0, None, 4)))

    def label_face(self, rgb: np.ndarray) -> MeshLabel:
        """Fit the mesh to the detector's best proposal, however low its score is."""
        crop = self._locate_face(rgb)
        meshes, logits = [], []
        for is_mirrored, degrees, scale in CROP_VARIANTS:
            variant = Crop(crop.center, crop.axis * cmath.rect(scale, math.radians(degrees)))
            mesh, logit = self.fit_mesh(rgb, variant, is_mirrored)
            meshes.append(mesh[self.mirror_indices] if is_mirrored else mesh)
            logits.append(logit)
        mean = np.mean(meshes, 0)
        scatter = np.linalg.norm((meshes - mean)[..., :2], axis=2).mean()
        return MeshLabel(mean, scatter / np.ptp(mean[:, :2], axis=0).max(), np.mean(logits))

    def detect_face(self, rgb: np.ndarray, view: Crop) -> tuple[float, Crop]:
        """Return the probability and the crop of the best proposal in `view`."""
        patch = sample_crop(rgb, view, DETECTOR_SIZE)
        boxes, logits = self._detector(np.float32(patch[None]) / 127.5 - 1).to_tuple()
        best = logits.argmax()
        proposal = boxes[0, best].view(np.complex64) / DETECTOR_SIZE
        offset, size, right_eye, left_eye, _, mouth, *_ = proposal
        axis = CROP_MARGIN * size.real * _compute_level_axis(right_eye, left_eye, mouth)
        center = view.center + view.axis * (self._anchors[best] + offset)
        return expit(logits.max()), Crop(center, axis * view.axis)

    def _locate_face(self, rgb: np.ndarray) -> Crop:
        height, width = rgb.shape[:2]
        view = Crop(complex(width - 1, height - 1) / 2, max(height, width, 240))
        _, crop = self.detect_face(rgb, view)
        for _ in range(REFINEMENT_COUNT):
            crop = _frame_mesh(self.fit_mesh(rgb, crop)[0])
        return crop

    def fit_mesh(
        self, rgb: np.ndarray, crop: Crop, is_mirrored: bool = False
    ) -> tuple[np.ndarray, float]:
        """Return the (478, 3) mesh in `crop`, and the logit that it contains a face."""
        patch = sample_crop(rgb, crop, MESH_SIZE)
        patch = patch[:, ::-1] if is_mirrored else patch
        vertices, logit, _ = self._mesh_network(np.float32(patch[None]) / 255).to_tuple()
        x, y, depth = vertices.reshape(-1, 3).T / MESH_SIZE
        x = 1 - x if is_mirrored else x
        positions = crop.center + crop.axis * (x - 0.5 + 1j * (y - 0.5))
        return np.c_[positions.real, positions.imag, depth * abs(crop.axis)], logit.item()

    def _find_mirror_indices(self, portraits: list[np.ndarray]) -> np.ndarray:
        """Return the index that each vertex has in a mirror image."""
        cost = 0
        for rgb in portraits:
            crop = self._locate_face(rgb)
            plain, mirrored = (self.fit_mesh(rgb, crop, flag)[0] for flag in (False, True))
            cost += cdist(plain, mirrored) ** 2
        return linear_sum_assignment(cost + cost.T)[1]


def _build_anchors(cell_count: int, anchor_count: int) -> np.ndarray:
    steps = (np.arange(cell_count) + 0.5) / cell_count - 0.5
    return np.repeat((steps + 1j * steps[:, None]).ravel(), anchor_count)


def _compute_level_axis(right_eye: complex, left_eye: complex, mouth: complex) -> complex:
    """Return a unit vector along the face's x axis. In profile the eyes alone do not give one."""
    axis = left_eye - right_eye - 0.5j * (mouth - (left_eye + right_eye) / 2)
    return axis / abs(axis)


def _frame_mesh(mesh: np.ndarray) -> Crop:
    positions = mesh[:, 0] + 1j * mesh[:, 1]
    mouth = positions[mesh_topology.MOUTH_CORNERS].mean()
    axis = _compute_level_axis(*positions[mesh_topology.OUTER_EYE_CORNERS], mouth)
    x, y = (positions / axis).real, (positions / axis).imag
    center = complex(x.min() + x.max(), y.min() + y.max()) / 2
    return Crop(center * axis, CROP_MARGIN * max(np.ptp(x), np.ptp(y)) * axis)


def sample_crop(rgb: np.ndarray, crop: Crop, size: int) -> np.ndarray:
    """Return `crop` of an image as `size` by `size` pixels, replicating the image's border."""
    step = crop.axis / size
    origin = crop.center - step * (size - 1) / 2 * (1 + 1j)
    matrix = np.array([[step.real, -step.imag, origin.real], [step.imag, step.real, origin.imag]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(rgb, matrix, (size, size), None, flags, cv2.BORDER_REPLICATE)
