"""Landmark error in hard conditions: PYTHONPATH=. python benchmarks/asm_conditions.py DATA WORK.

WORK has the teacher model's labels, as `training/` writes them. Only FairFace is scored on those.
"""

from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from asm_common import MAX_ERROR, load_lfpw, measure_capped_error, parse_arguments

import mien
from mien.core import ibug
from mien.face.asm.training.datasets import Example
from mien.geometry.transforms import Window, compute_enclosing_window
from training.datasets import read_scenes
from training.faces import load_faces

# Numbers of lfpw-test images, model-labelled.
BEARDS = "28 33 50 72 91 95 101 113 115 121 126 143 146 155 175 190 207 214 221 225 239"
GLASSES = "39 59 76 77 88 100 109 111 119 139 165 168 175 177 188 190 194 207 222 230"
OCCLUSIONS = {"chin": np.r_[6:11, 55:60, 64:68], "eye": np.r_[0:3, 17:22, 36:42]}  # 14 points each
SIDE = 320
GROUP_SIZE = 100


def report_errors(
    name: str,
    examples: Iterable[Example],
    feature: str = "gradients",
    indices: np.ndarray = ibug.INNER,
) -> None:
    """Detect the faces without a box, and print the error of the landmarks at `indices`."""
    errors, counts = [], []
    for example in examples:
        faces = mien.find_faces(example.image, "asm", feature=feature)
        errors.append(measure_capped_error(faces, example.points, indices))
        counts.append(len(faces))
    miss_rate = np.mean(np.equal(errors, MAX_ERROR))
    extra_face_rate = np.mean(np.greater(counts, 1))
    print(
        f"{name}: {len(errors)} faces, error {np.mean(errors):.2f},",
        f"median {np.median(errors):.2f}, missed {miss_rate:.1%},",
        f"extra faces in {extra_face_rate:.1%}",
        flush=True,
    )


def crop_example(example: Example, degrees: float = 0, widths: float = 2) -> Example:
    """Crop a square of `widths` face widths, rotated by `degrees`."""
    face = compute_enclosing_window(example.points, 0)
    crop = Window(face.center, widths * face.axis * np.exp(1j * np.radians(degrees)))
    points = crop.to_local(example.points) * SIDE + (SIDE - 1) / 2
    return Example(crop.crop(example.image, SIDE), points)


def replace_background(example: Example, scene: np.ndarray) -> Example:
    """Replace everything outside the head's outline with `scene`."""
    face = crop_example(example, widths=3)
    forehead = face.points[ibug.BROWS] - (0, 0.2 * SIDE / 3)
    mask = cv2.fillConvexPoly(
        np.zeros_like(face.image), _compute_hull(np.r_[face.points, forehead]), 255
    )
    return Example(cv2.copyTo(face.image, mask, cv2.resize(scene, (SIDE, SIDE))), face.points)


def occlude_points(example: Example, occluded: np.ndarray, intensity: int) -> Example:
    """Fill the convex hull of the landmarks at `occluded` with `intensity`."""
    face = crop_example(example)
    outline = _compute_hull(face.points[occluded])
    cv2.fillConvexPoly(face.image, outline, intensity)
    cv2.polylines(face.image, [outline], True, intensity, 5)
    return face


def _compute_hull(points: np.ndarray) -> np.ndarray:
    return cv2.convexHull(np.rint(points).astype(np.int32))


def main() -> None:
    """Print a line for each condition."""
    arguments = parse_arguments(__doc__, "work")
    faces, train = load_lfpw(arguments.data, "test"), arguments.data / "train"
    report_errors("lfpw-test", faces.values())
    report_errors("lfpw-test, profiles", faces.values(), "profiles")
    for name, numbers in (("beard", BEARDS), ("glasses", GLASSES)):
        report_errors(name, (faces[f"image_{number:0>4}"] for number in numbers.split()))
    subset = list(faces.values())[:GROUP_SIZE]
    for degrees in (0, 30, 45):
        angles = np.resize([degrees, -degrees], GROUP_SIZE)
        report_errors(f"rolled {degrees}", map(crop_example, subset, angles, strict=False))
    for name, occluded in OCCLUSIONS.items():
        examples = (
            occlude_points(face, occluded, 25 + 2 * index) for index, face in enumerate(subset)
        )
        report_errors(f"{name} occluded", examples, indices=np.setdiff1d(ibug.INNER, occluded))
    report_errors(
        "clutter",
        map(
            replace_background,
            subset,
            read_scenes(arguments.data, arguments.work)[-GROUP_SIZE:],
            strict=False,
        ),
    )
    race = pd.read_csv(train / "fairface.csv", index_col="file").race
    held_out = [face for face in load_faces(arguments.data, arguments.work) if face.is_held_out]
    for group in ("Black", "Indian", "East Asian", "White"):
        members = [face for face in held_out if race[Path(face.name).name] == group][
            : 2 * GROUP_SIZE
        ]
        examples = (Example(face.image, face.points[:, :2]) for face in members)
        report_errors(f"FairFace {group}", map(crop_example, examples))


if __name__ == "__main__":
    main()
