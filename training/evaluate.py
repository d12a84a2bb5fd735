"""Print the model card's tables for the held-out faces: python -m training.evaluate DATA WORK.

Every figure measures agreement with the teachers' labels, not with ground truth. The faces are
those of `training.faces`, so profiles and unreliable meshes are excluded.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from scipy.special import expit

import mien
from mien.core import ibug
from mien.core.face import Face, convert_aperture_to_openness
from mien.core.pose import convert_gaze_to_vector
from mien.core.signals import ACTION_UNIT_NAMES, BILATERAL_UNITS
from training.faces import LabeledFace, load_faces, load_reliable_labels
from training.teachers.shards import Arrays
from training.units import UNITS

PADDING = 40
MAX_POINT_ERROR = 0.3  # in eye spans; a detection with a larger error is of another face
# A gaze label is scored if the teacher could see both irises.
MIN_GAZE_WEIGHT, MIN_GAZE_APERTURE, MAX_SUNGLASSES_PROBABILITY = 0.5, 0.15, 0.2
SCORED_UNITS = [name for name in ACTION_UNIT_NAMES if name not in BILATERAL_UNITS]
# Each metric's column heading, and its number of decimals.
GROUP_COLUMNS = {
    "found": ("Found, %", 1),
    "point_error": ("Point error, %", 2),
    "eyes_read": ("Eyes read, %", 1),
    "openness_error": ("Openness error", 3),
    "smile_agreement": ("Smile agrees, %", 1),
    "gaze_error": ("Gaze error, °", 1),
}


def match_face(reference: LabeledFace) -> tuple[Face, float] | None:
    """Return the detection nearest to `reference` and its point error, or None if it is missed.

    The error is in eye spans. The span is taken in 3D, so that it does not shrink with yaw.
    """
    padded = cv2.copyMakeBorder(reference.image, *[PADDING] * 4, cv2.BORDER_REPLICATE)
    eye_span = np.linalg.norm(np.subtract(*reference.points[list(ibug.OUTER_EYE_CORNERS)]))
    expected = reference.points[ibug.INNER, :2] + PADDING
    faces = mien.find_faces(padded)
    distances = [np.linalg.norm(face.points[ibug.INNER] - expected, axis=1) for face in faces]
    errors = [distance.mean() / eye_span for distance in distances]
    if min(errors, default=np.inf) > MAX_POINT_ERROR:
        return None
    return faces[np.argmin(errors)], min(errors)


def measure_gaze_error(face: Face, label: Arrays) -> float:
    """Return the angle in degrees between the two gazes, or NaN if either is unavailable."""
    is_occluded = label["sunglasses"] > MAX_SUNGLASSES_PROBABILITY
    is_closed = label["aperture"].min() < MIN_GAZE_APERTURE
    if is_occluded or is_closed or label["gaze_weight"] < MIN_GAZE_WEIGHT:
        return np.nan
    predicted = convert_gaze_to_vector(*face.gaze)
    angle = np.linalg.norm(label["gaze"])  # from the lens, as in `training.gaze_labels`
    expected = [*(label["gaze"] * np.sinc(angle / np.pi)), -np.cos(angle)]
    return np.degrees(np.arccos(np.dot(predicted, expected).clip(-1, 1)))


def score_face(reference: LabeledFace, label: Arrays) -> dict[str, float]:
    """Return the metrics of `GROUP_COLUMNS` and the predicted action units for one face."""
    if (match := match_face(reference)) is None:
        return {"found": 0}
    face, point_error = match
    openness_errors = np.abs(face.openness - convert_aperture_to_openness(label["aperture"]))
    is_smile_correct = (face.smile >= 0.5) == (label["smile"] >= 0)
    return {
        "found": 100,
        "point_error": 100 * point_error,
        "eyes_read": 100 * np.isfinite(openness_errors).any(),
        "openness_error": pd.Series(openness_errors).mean(),
        "smile_agreement": np.nan if np.isnan(face.smile) else 100 * is_smile_correct,
        "gaze_error": measure_gaze_error(face, label),
        **face.action_units,
    }


def compute_teacher_units(labels: Arrays) -> pd.DataFrame:
    """Return the labels of `SCORED_UNITS`, by file name. That of `au25` is the lip gap."""
    file_names = [Path(name).name for name in labels["names"]]
    units = pd.DataFrame(expit(labels["action_units"]), file_names, UNITS)
    return units.assign(au05=(units.au05_left + units.au05_right) / 2, au25=labels["mouth_open"])


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    """Print a Markdown table, and an empty line."""
    for cells in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def print_group_table(scores: pd.DataFrame, groups: pd.DataFrame) -> None:
    """Print the mean of each metric over all faces, and over each of FairFace's `groups`."""
    table, rows = scores.join(groups).assign(all="All"), []
    for attribute in ("all", "age", "gender", "race"):
        for name, group in table.groupby(attribute):
            means = group.mean(numeric_only=True)
            cells = [f"{means[key]:.{digits}f}" for key, (_, digits) in GROUP_COLUMNS.items()]
            rows.append([name, str(len(group)), *cells])
    print_table(["Group", "Faces", *(heading for heading, _ in GROUP_COLUMNS.values())], rows)


def print_unit_table(scores: pd.DataFrame, teacher_units: pd.DataFrame) -> None:
    """Print each action unit's correlations with the teacher, over the faces where it is read."""
    rows = []
    for unit in SCORED_UNITS:
        predicted, expected = scores[unit], teacher_units[unit]
        correlations = [predicted.corr(expected, method) for method in ("pearson", "spearman")]
        rows.append([f"`{unit}`", str(predicted.count()), *(f"{r:.2f}" for r in correlations)])
    print_table(["Action unit", "Faces", "Pearson correlation", "Spearman correlation"], rows)


def main(data_directory: Path, work_directory: Path) -> None:
    """Print the table by group, and the table by action unit."""
    labels, scores_by_file = load_reliable_labels(work_directory), {}
    for row, reference in enumerate(load_faces(data_directory, work_directory)):
        if reference.is_held_out:
            label = {key: values[row] for key, values in labels.items()}
            scores_by_file[Path(reference.name).name] = score_face(reference, label)
    scores = pd.DataFrame(list(scores_by_file.values()), list(scores_by_file))
    print_group_table(scores, pd.read_csv(data_directory / "train/fairface.csv", index_col="file"))
    print_unit_table(scores, compute_teacher_units(labels)[labels["is_held_out"]])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
