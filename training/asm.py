"""Train the bundled active shape model: python -m training.asm DATA WORK.

The procedure is that of `mien train`. This script only selects the faces, and assigns their
backgrounds and views.
"""

import re
import sys
from pathlib import Path
from random import Random

import cv2
import numpy as np

from mien.core.face import IBUG_PARTS
from mien.core.pose import convert_rotation_to_pose
from mien.face.asm.model import classify_pose
from mien.face.asm.storage import save_model
from mien.face.asm.training.datasets import Example
from mien.face.asm.training.model import fit_model
from mien.face.network.layout import compute_face_window
from mien.geometry.transforms import Window
from training import augmentation
from training.datasets import read_scenes
from training.faces import LabeledFace, load_faces

PATCH_SIZE = 160
PATCH_SPAN = 1.5  # in widths of the face's window
# The posed sets are small, and only they have large pitch with a ground-truth angle.
POSED_COPY_COUNT = 5


def create_example(face: LabeledFace, scenes: list[np.ndarray], random: Random) -> Example:
    """Crop `face`, with random background replacement and camera effects."""
    window = compute_face_window(face.points[:, :2])
    crop = Window(window.center, PATCH_SPAN * window.width)
    patch = crop.crop(face.image, PATCH_SIZE)
    if random.random() < (0.5 if face.is_posed else 0.8):
        background = augmentation.crop_random_patch(random.choice(scenes), random, PATCH_SIZE)
        patch = augmentation.replace_background(patch, crop, window, background, random)
    if random.random() < 0.35:
        patch = augmentation.degrade_image(patch, random, max_downscale=2)
    if face.name.startswith("pointing"):
        tilt, yaw = map(int, re.findall(r"[+-]\d+", face.name))
        pitch = -tilt
    else:
        pitch, yaw, _ = convert_rotation_to_pose(face.rotation)
    points = crop.to_local(face.points[:, :2]) * PATCH_SIZE + (PATCH_SIZE - 1) / 2
    return Example(patch, points, classify_pose(pitch, yaw))


def load_examples(
    data_directory: Path, work_directory: Path
) -> tuple[list[Example], list[np.ndarray]]:
    """Return the training examples and the face-free scenes."""
    scenes, random, examples = read_scenes(data_directory, work_directory), Random(0), []
    for face in load_faces(data_directory, work_directory):
        if not face.is_held_out:
            copy_count = POSED_COPY_COUNT if face.is_posed else 1
            examples += [create_example(face, scenes, random) for _ in range(copy_count)]
    return examples, scenes


def main(data_directory: Path, work_directory: Path) -> None:
    """Write WORK/asm.npz."""
    cv2.setNumThreads(1)
    examples, scenes = load_examples(data_directory, work_directory)
    model = fit_model(examples, IBUG_PARTS, is_ibug=True, backgrounds=scenes)
    save_model(model, work_directory / "asm.npz", overwrite=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
