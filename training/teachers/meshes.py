"""Fit a mesh to every training face: python -m training.teachers.meshes DATA WORK.

It also finds the faces in the scenes, which must not be trained on as background.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from training.datasets import read_face_images, read_images
from training.teachers.landmarker import CROP_MARGIN, Crop, Landmarker
from training.teachers.shards import Arrays, label_in_shards, save_arrays

SCENE_VIEW_FRACTIONS = 1, 1 / 2, 1 / 4  # of a scene's longer side
# Between these detector probabilities, the mesh network decides whether a proposal is a face.
MIN_FACE_PROBABILITY, CERTAIN_FACE_PROBABILITY = 0.5, 0.85


def label_faces(landmarker: Landmarker, images: Sequence[tuple[str, np.ndarray]]) -> Arrays:
    """Return the name and the fields of `MeshLabel` for each RGB image."""
    meshes, scatter, presence = zip(*(landmarker.label_face(rgb) for _, rgb in images), strict=True)
    return {
        "names": np.array([name for name, _ in images]),
        "meshes": np.float32(meshes),
        "scatter": np.float32(scatter),
        "presence": np.float32(presence),
    }


def find_face_circles(landmarker: Landmarker, rgb: np.ndarray) -> Iterator[tuple[float, ...]]:
    """Yield the (x, y, radius) in pixels of everything in a scene that may be a face."""
    height, width = rgb.shape[:2]
    for fraction in SCENE_VIEW_FRACTIONS:
        size = fraction * max(height, width)
        columns, rows = (np.arange(size / 2, max(side, size), size / 2) for side in (width, height))
        for x, y in product(columns, rows):
            probability, crop = landmarker.detect_face(rgb, Crop(complex(x, y), size))
            if probability < MIN_FACE_PROBABILITY:
                continue
            if probability > CERTAIN_FACE_PROBABILITY or landmarker.fit_mesh(rgb, crop)[1] > -3:
                yield crop.center.real, crop.center.imag, abs(crop.axis) / CROP_MARGIN / 2


def main(data_directory: Path, work_directory: Path) -> None:
    """Write WORK/scene_faces.npz, WORK/mirror.npz and WORK/meshes.npz."""
    cv2.setNumThreads(1)
    landmarker = Landmarker(data_directory)
    save_arrays(work_directory / "mirror.npz", {"indices": landmarker.mirror_indices})
    if not (path := work_directory / "scene_faces.npz").exists():
        circles = [
            (index, *circle)
            for index, (_, rgb) in enumerate(read_images(data_directory, "scenes"))
            for circle in find_face_circles(landmarker, rgb)
        ]
        save_arrays(path, {"circles": np.float32(circles)})
    images = read_face_images(data_directory)
    label_in_shards(images, partial(label_faces, landmarker), work_directory / "meshes.npz")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
