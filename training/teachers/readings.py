"""Read each mesh's action units and gaze: python -m training.teachers.readings DATA WORK."""

import sys
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from training import poses
from training.datasets import read_face_images
from training.teachers.blendshapes import compute_unit_logits
from training.teachers.gaze import GazeLabeler
from training.teachers.shards import Arrays, label_in_shards


def main(data_directory: Path, work_directory: Path) -> None:
    """Write WORK/readings.npz, whose rows are those of WORK/meshes.npz."""
    cv2.setNumThreads(1)
    fits, gaze_labeler = np.load(work_directory / "meshes.npz"), GazeLabeler(data_directory)
    names, meshes = fits["names"], fits["meshes"]
    mirror = np.load(work_directory / "mirror.npz")["indices"]
    rest_mesh = poses.compute_rest_mesh(names, meshes, mirror)
    mesh_rotations = poses.estimate_mesh_rotations(meshes, rest_mesh)
    rotations = poses.calibrate_rotations(mesh_rotations).as_matrix()
    row_by_name = {name: row for row, name in enumerate(names)}

    def label_shard(images: Sequence[tuple[str, np.ndarray]]) -> Arrays:
        rows = [row_by_name[name] for name, _ in images]
        gaze = [
            gaze_labeler.estimate_gaze(rgb, meshes[row], rotations[row])
            for row, (_, rgb) in zip(rows, images, strict=True)
        ]
        unit_logits = compute_unit_logits(data_directory, meshes[rows])
        return {"action_units": unit_logits, "gaze": np.array(gaze)}

    label_in_shards(read_face_images(data_directory), label_shard, work_directory / "readings.npz")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
