"""Fit the smile and brow models for 68 landmarks: python -m training.landmark_curves DATA WORK.

DATA is the directory of training sets. The smile is fitted to the bundled networks' output on
FairFace images. The six brow weights are fitted on the signers in DATA/../eval/signing.
"""

import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import mien
from mien.face.landmark_curves import compute_brow_features, compute_mouth_features
from mien.identity.slots import assign_people
from mien.io.openface import read_openface
from training import datasets

IMAGE_COUNT, PADDING = 1500, 40
MAX_YAW = 45  # degrees; other trackers give no reliable points beyond this


def fit_smile_classifier(data_directory: Path) -> dict[str, np.ndarray]:
    """Return the weights and the intercept of a logistic regression."""
    faces = []
    for _, image in islice(datasets.read_images(data_directory, "fairface"), IMAGE_COUNT):
        padded = np.pad(image, ((PADDING, PADDING), (PADDING, PADDING), (0, 0)), "edge")
        faces += mien.find_faces(padded)[:1]
    faces = [face for face in faces if abs(face.pose[1]) < MAX_YAW and not np.isnan(face.smile)]
    points = np.array([face.points for face in faces])
    features = compute_mouth_features(points, np.array([face.pose[1] for face in faces]))
    classifier = LogisticRegression(alpha=1 / 30, max_iter=1000)
    classifier.fit(features, [face.smile >= 0.5 for face in faces])
    return {"smile": classifier.coef_[0], "smile_offset": classifier.intercept_[0]}


def fit_brow_weights(table_paths: list[Path]) -> np.ndarray:
    """Regress the labels on the features within each clip, and scale the first weight to 1."""
    features, targets = [], []
    for path in table_paths:
        tracks = assign_people(*read_openface(path)).of_face(0)
        labels = pd.read_csv(path.with_suffix(".tsv"), sep="\t").query("trial_type == 'brow_raise'")
        elapsed = tracks.time[:, None] - labels.onset.to_numpy()
        is_raised = ((elapsed >= 0) & (elapsed < labels.duration.to_numpy())).any(1)
        clip_features = compute_brow_features(tracks.points, tracks.curve("yaw"))
        features.append(clip_features - clip_features.mean(0))
        targets.append(is_raised - is_raised.mean())
    weights = np.linalg.lstsq(np.vstack(features), np.hstack(targets))[0]
    return weights / weights[0]


def main(data_directory: Path, work_directory: Path) -> None:
    """Write WORK/landmark_curves.npz."""
    brows = fit_brow_weights(sorted(data_directory.parent.glob("eval/signing/*.csv")))
    smile = fit_smile_classifier(data_directory)
    np.savez(work_directory / "landmark_curves.npz", brows=brows, **smile)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
