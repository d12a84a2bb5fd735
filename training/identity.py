"""Fit the projection of the identity features: python -m training.identity DATA WORK."""

import re
import sys
from collections import defaultdict
from pathlib import Path
from random import Random

import cv2
import numpy as np
from scipy.linalg import eigh

from mien.face.network.layout import FACE_PIXELS, compute_face_window
from mien.geometry.transforms import Window
from mien.identity.features import extract_face_features
from training.augmentation import (
    crop_random_patch,
    degrade_image,
    jitter_window,
    replace_background,
)
from training.faces import LabeledFace, load_faces, load_scenes

DIMENSION_COUNT = 96
PAIR_COUNT = 12_000


def fit_projection(faces: list[LabeledFace], scenes: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Fit a Fisher discriminant, which maximizes total over within-person variance.

    The London and Pointing sets supply the variance due to pose and expression. Pairs of augmented
    copies supply the variance due to cameras.
    """
    random, faces_by_person = Random(0), defaultdict(list)

    def extract_copies(group: list[LabeledFace], copy_count: int) -> np.ndarray:
        copies = [face for face in group for _ in range(copy_count)]
        return np.array([_extract_augmented_features(face, scenes, random) for face in copies])

    for face in faces:
        if match := re.search(r"london.*/(\d+)_|(person\d\d)", face.name):
            faces_by_person[match[1] or match[2]].append(face)
    person_features = [extract_copies(group, 4) for group in faces_by_person.values()]
    pairs = np.array([extract_copies([face], 2) for face in random.sample(faces, PAIR_COUNT)])
    pose_covariance = np.mean([np.cov(features.T) for features in person_features], 0)
    within_covariance = pose_covariance + np.cov((pairs[:, 0] - pairs[:, 1]).T) / 2
    samples = np.concatenate([pairs[:, 0], *(features[:100] for features in person_features)])
    feature_count = len(within_covariance)
    ridge = 0.05 * np.trace(within_covariance) / feature_count * np.eye(feature_count)
    eigenvalues, eigenvectors = eigh(np.cov(samples.T), within_covariance + ridge)
    projection = (eigenvectors / np.sqrt(eigenvalues.clip(1e-9)))[:, -DIMENSION_COUNT:]
    return {"mean": np.float32(samples.mean(0)), "projection": np.float16(projection)}


def _extract_augmented_features(
    face: LabeledFace, scenes: list[np.ndarray], random: Random
) -> np.ndarray:
    face_window = compute_face_window(face.points[:, :2])
    crop_window = Window(face_window.center, 1.25 * face_window.axis)
    size = round(1.25 * FACE_PIXELS)
    patch = crop_window.crop(face.image, size)
    if random.random() < 0.5:
        background = crop_random_patch(random.choice(scenes), random, size)
        patch = replace_background(patch, crop_window, face_window, background, random)
    window = Window((size - 1) / 2 * (1 + 1j), FACE_PIXELS)
    window = jitter_window(
        window, random, translation_std=0.01, log_scale_std=0.02, degrees_std=1.5
    )
    return extract_face_features(degrade_image(patch, random, max_downscale=2.5), window)


def main(data_directory: Path, work_directory: Path) -> None:
    """Write WORK/identity.npz."""
    cv2.setNumThreads(1)
    faces = [face for face in load_faces(data_directory, work_directory) if not face.held_out]
    scenes = load_scenes(data_directory, work_directory)
    np.savez(work_directory / "identity.npz", **fit_projection(faces, scenes))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
