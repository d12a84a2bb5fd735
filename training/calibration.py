"""Fit the scales of the pose and the gaze: python -m training.calibration DATA WORK.

The teachers' angles are only approximately in degrees. Two pose gains are fitted on the portraits
that DATA/eval/gestures-planted rotates by known angles. Three gaze coefficients are fitted on
DATA/eval/gaze, and on the London Set's frontal portraits, whose gaze is zero.
"""

import re
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

import mien
from mien import models
from training.datasets import read_images

IDENTITY = {"pose_gains": np.ones(2), "gaze_coefficients": np.array([1.0, 0, 0])}


def fit_pose_gains(video_paths: list[Path]) -> np.ndarray:
    """Return the least-squares factors from the measured pitch and yaw to the true ones."""
    measured, expected = [], []
    for path in video_paths:
        tracks = mien.analyze(path).tracks.of_face(0)
        truth = pd.read_csv(path.with_suffix(".pose.csv"), index_col="frame").loc[tracks.frame]
        measured.append(tracks.pose[:, :2] - tracks.pose[:, :2].mean(0))
        expected.append((truth - truth.mean())[["pitch", "yaw"]].to_numpy())
    x, y = np.concatenate(measured), np.concatenate(expected)
    return (x * y).sum(0) / (x * x).sum(0)


def measure_gazes(data_directory: Path) -> pd.DataFrame:
    """Return each image's person, and its true gaze, measured gaze and head yaw in radians."""
    portraits = read_images(data_directory, "london")
    images = [("london", (0, 0), image) for name, image in portraits if "neutral_front/" in name]
    for path in sorted(data_directory.glob("eval/gaze/*.webp")):
        angles = tuple(map(int, re.findall(r"[+-]\d+", path.stem)[-2:]))
        images.append((path.stem.split("_")[0], angles, cv2.imread(path, cv2.IMREAD_COLOR_RGB)))
    rows = [
        (person, *np.radians([*angles, *face.gaze, face.pose[1]]))
        for person, angles, image in images
        for face in mien.find_faces(image)[:1]
    ]
    columns = ["person", "true_pitch", "true_yaw", "pitch", "yaw", "head_yaw"]
    return pd.DataFrame(rows, columns=columns).dropna()


def fit_gaze_coefficients(table: pd.DataFrame) -> np.ndarray:
    """Return the gain, the head's coefficient and the pitch offset, and print held-out errors."""
    zeros = np.zeros(len(table))
    pitch_terms, yaw_terms = [table.pitch, zeros, 1 + zeros], [table.yaw, zeros, zeros]
    yaw_terms[1] = -np.sin(table.head_yaw) * np.cos(table.head_yaw)
    terms = np.array([pitch_terms, yaw_terms]).transpose(2, 0, 1)
    expected = table[["true_pitch", "true_yaw"]].to_numpy()

    def solve_rows(rows: np.ndarray) -> np.ndarray:
        return np.linalg.lstsq(terms[rows].reshape(-1, 3), expected[rows].ravel())[0]

    for person in sorted(set(table.person) - {"london"}):
        rows = (table.person == person).to_numpy()
        errors = np.linalg.norm(terms[rows] @ solve_rows(~rows) - expected[rows], axis=1)
        print(f"gaze error of {person}, fitted without them: {np.degrees(errors.mean()):.1f}°")
    return solve_rows(np.ones(len(table), bool))


def main(data_directory: Path, work_directory: Path) -> None:
    """Write WORK/calibration.npz."""
    calibration = models.load_arrays("calibration")  # cached, so mien applies these changes
    calibration.update(IDENTITY)
    video_paths = sorted(data_directory.glob("eval/gestures-planted/*.mp4"))
    calibration["pose_gains"] = fit_pose_gains(video_paths)
    calibration["gaze_coefficients"] = fit_gaze_coefficients(measure_gazes(data_directory))
    np.savez(work_directory / "calibration.npz", **calibration)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
