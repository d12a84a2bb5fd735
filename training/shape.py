"""Fit the 3D mean shape and its principal modes: python -m training.shape DATA WORK."""

import sys
from pathlib import Path

import numpy as np

from mien.core import ibug
from mien.face.network.layout import compute_face_window
from training.faces import LabeledFace, load_faces

MODE_COUNT = 30


def compute_principal_modes(shapes: np.ndarray, mode_count: int) -> np.ndarray:
    """Return the principal modes of (faces, points, 3) `shapes`, one standard deviation long."""
    centered = (shapes - shapes.mean(0)).reshape(len(shapes), -1)
    _, singular_values, modes = np.linalg.svd(centered, full_matrices=False)
    modes = singular_values[:mode_count, None] * modes[:mode_count]
    return modes.reshape(mode_count, -1, 3) / np.sqrt(len(shapes))


def fit_shape_model(faces: list[LabeledFace]) -> dict[str, np.ndarray]:
    """Return the mean and the principal modes of the frontalized `faces`."""
    points = np.array([face.points - face.points[ibug.INNER].mean(0) for face in faces])
    shapes = points @ np.array([face.rotation for face in faces])
    shapes /= np.linalg.norm(shapes[:, 0] - shapes[:, 16], axis=1)[:, None, None]
    shapes /= compute_face_window(shapes.mean(0)[:, :2]).width
    modes = compute_principal_modes(shapes, MODE_COUNT)
    return {"mean": np.float32(shapes.mean(0)), "modes": np.float32(modes)}


def main(data_directory: Path, work_directory: Path) -> None:
    """Write WORK/shape.npz."""
    faces = [face for face in load_faces(data_directory, work_directory) if not face.held_out]
    faces += [face.flip_horizontally() for face in faces]
    np.savez(work_directory / "shape.npz", **fit_shape_model(faces))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
