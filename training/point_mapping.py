"""Map the mesh to the 68 points: python -m training.point_mapping DATA LFPW_TRAIN.

Each point is a convex combination of a few neighbouring vertices, symmetric across the face. The
result is stored in `point_mapping.json`, so that retraining needs only the training sets.
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
from scipy.optimize import nnls

from mien.core import ibug

MAPPING_PATH = Path(__file__).with_name("point_mapping.json")
NEIGHBOR_COUNT = 16
# A point on a lid blends only that lid's edge, so that the points meet when the eye closes.
UPPER_LID = [33, 246, 161, 160, 159, 158, 157, 173, 133]
LOWER_LID = [33, 7, 163, 144, 145, 153, 154, 155, 133]
FACE_VERTEX_COUNT = 468  # the remaining vertices are the irises, which move with the gaze


def load_point_weights() -> np.ndarray:
    """Return the (68, 478) weights that map the teacher's mesh to the 68 points."""
    matrix = np.zeros((ibug.POINT_COUNT, 478))
    for point, weights in enumerate(json.loads(MAPPING_PATH.read_text())):
        matrix[point, list(map(int, weights))] = list(weights.values())
    return matrix / matrix.sum(1, keepdims=True)


def fit_point_weights(
    meshes: np.ndarray, references: np.ndarray, mirror_indices: np.ndarray
) -> np.ndarray:
    """Return the weights that best map `meshes` to the human-labelled points `references`."""
    eye_spans = np.linalg.norm(references[:, 36] - references[:, 45], axis=1)[:, None, None]
    matrix = np.zeros((ibug.POINT_COUNT, len(mirror_indices)))
    for point, mirror_point in enumerate(ibug.MIRROR):
        if mirror_point < point:
            matrix[point] = matrix[mirror_point, mirror_indices]
            continue
        direct = (meshes[..., :2] - references[:, [point]]) / eye_spans
        mirrored = (meshes[:, mirror_indices, :2] - references[:, [mirror_point]]) / eye_spans
        residuals = np.r_[direct, mirrored]
        distances = np.linalg.norm(residuals, axis=2)
        vertices = np.argsort(np.median(distances[:, :FACE_VERTEX_COUNT], axis=0))[:NEIGHBOR_COUNT]
        vertices = {37: UPPER_LID, 38: UPPER_LID, 40: LOWER_LID, 41: LOWER_LID}.get(point, vertices)
        matrix[point, vertices] = _solve_convex_weights(residuals[:, vertices])
        if mirror_point == point:
            matrix[point] = (matrix[point] + matrix[point, mirror_indices]) / 2
    return matrix


def _solve_convex_weights(residuals: np.ndarray) -> np.ndarray:
    """Return the convex weights that minimize the norms of (faces, vertices, 2) `residuals`."""
    row_weights, sum_to_one = np.ones(len(residuals)), np.full((1, residuals.shape[1]), 1e3)
    for _ in range(6):  # IRLS, to minimize the sum of distances
        weighted = residuals * row_weights[:, None, None]
        rows = weighted.transpose(0, 2, 1).reshape(-1, residuals.shape[1])
        weights = nnls(np.r_[rows, sum_to_one], np.r_[np.zeros(len(rows)), 1e3])[0]
        row_weights = np.linalg.norm(weights @ residuals, axis=1).clip(0.01) ** -0.5
    return weights


def save_point_weights(matrix: np.ndarray) -> None:
    """Write the weights above 0.005, one point per line."""
    blends = [{int(v): round(row[v], 3) for v in np.flatnonzero(row > 0.005)} for row in matrix]
    MAPPING_PATH.write_text("[\n" + ",\n".join(map(json.dumps, blends)) + "\n]\n")


def main(data_directory: Path, labeled_directory: Path) -> None:
    """Label a directory of images that have `.pts` files, and rewrite `MAPPING_PATH`."""
    from training.label import create_teacher

    teacher, meshes, references = create_teacher(data_directory), [], []
    for path in sorted(labeled_directory.glob("*.pts")):
        image_path = next(file for file in labeled_directory.glob(f"{path.stem}.*") if file != path)
        rgb = cv2.cvtColor(cv2.imread(str(image_path)), cv2.COLOR_BGR2RGB)
        if label := teacher.label_face(rgb):
            meshes.append(label[0])
            references.append(np.loadtxt(path, skiprows=3, max_rows=ibug.POINT_COUNT) - 1)
    weights = fit_point_weights(np.array(meshes), np.array(references), teacher.mirror_indices)
    save_point_weights(weights)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
