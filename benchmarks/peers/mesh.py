"""Landmarks, pose, eye aspect ratio and smile from MediaPipe Face Mesh."""

import json
from pathlib import Path

import av
import cv2
import numpy as np
import pandas as pd
from mediapipe.python.solutions.face_mesh import FaceMesh
from rules import POINT_COLUMNS, POSE_COLUMNS
from scipy.spatial.transform import Rotation
from scipy.special import expit

BLEND_WEIGHTS_PATH = Path(__file__).parents[2] / "training/point_mapping.json"
VERTEX_COUNT = 478
# The vertex for each of the 68 points: the nearest on each of the mesh's contours.
RIGHT_EYE = [33, 160, 158, 133, 153, 144]
LEFT_EYE = [362, 385, 387, 263, 373, 380]
JAW = [127, 234, 177, 215, 172, 136, 149, 148, 152, 377, 378, 365, 397, 435, 401, 454, 356]
BROWS = [70, 63, 105, 66, 107, 336, 296, 334, 293, 300]
NOSE = [168, 197, 5, 4, 75, 97, 2, 326, 305]
OUTER_LIPS = [61, 39, 37, 0, 267, 269, 291, 405, 314, 17, 84, 181]
INNER_LIPS = [78, 82, 13, 312, 308, 317, 14, 87]
POINT_VERTICES = JAW + BROWS + NOSE + RIGHT_EYE + LEFT_EYE + OUTER_LIPS + INNER_LIPS
FOREHEAD, CHIN, UPPER_LIP = 10, 152, 13
MOUTH_CORNERS = [61, 291]
MIDLINE = [10, 151, 9, 8, 168, 6, 197, 195, 5, 4, 1, 2]
SKULL = [*MIDLINE, 33, 263, 133, 362, 127, 356, 234, 454, 116, 345, 67, 297]


class Mesh:
    """Finds one face's (478, 3) vertices, in pixels."""

    def __init__(self, is_static: bool) -> None:
        self._graph = FaceMesh(static_image_mode=is_static, refine_landmarks=True)

    def find_vertices(self, rgb: np.ndarray) -> np.ndarray | None:
        """Return the vertices, or None if there is no face."""
        faces = self._graph.process(rgb).multi_face_landmarks
        if faces is None:
            return None
        normalized = np.array([[vertex.x, vertex.y, vertex.z] for vertex in faces[0].landmark])
        vertices = normalized * (rgb.shape[1], rgb.shape[0], rgb.shape[1])
        vertices[:, :2] -= 0.5  # moves the origin to the centre of the top-left pixel
        return vertices


def build_point_weights(blended: bool) -> np.ndarray:
    """Return the (68, 478) weights of mien's blends of vertices, or of single ones."""
    if not blended:
        return np.eye(VERTEX_COUNT)[POINT_VERTICES]
    weights = np.zeros((68, VERTEX_COUNT))
    for point, blend in enumerate(json.loads(BLEND_WEIGHTS_PATH.read_text())):
        for vertex, weight in blend.items():
            weights[point, int(vertex)] = weight
    return weights / weights.sum(1, keepdims=True)


def track_video(video: Path) -> pd.DataFrame:
    """Return a row for each frame. The pose is relative to the first frame with a face."""
    mesh, weights = Mesh(is_static=False), build_point_weights(blended=False)
    reference, rows = None, []
    columns = ["frame", "time", "face_id", "aspect_ratio", *POSE_COLUMNS, *POINT_COLUMNS]
    with av.open(str(video)) as container:
        for index, frame in enumerate(container.decode(video=0)):
            row = np.full(len(columns), np.nan)
            row[:3] = index, frame.time, 0
            vertices = mesh.find_vertices(np.ascontiguousarray(frame.to_ndarray(format="rgb24")))
            if vertices is not None:
                skull = vertices[SKULL] - vertices[SKULL].mean(0)
                if reference is None:
                    reference = skull
                points = weights @ vertices[:, :2]
                pose = _estimate_pose(skull, reference)
                row[3:] = _compute_aspect_ratio(vertices), *pose, *points.T.ravel()
            rows.append(row)
    return pd.DataFrame(rows, columns=columns).astype({"frame": int, "face_id": int})


def measure_stills(images: list[Path], blended: bool) -> pd.DataFrame:
    """Return a row for each image in which a face is found."""
    mesh, weights, rows = Mesh(is_static=True), build_point_weights(blended), []
    for path in images:
        vertices = mesh.find_vertices(cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB))
        if vertices is None:
            continue
        x_axis = vertices[LEFT_EYE[3]] - vertices[RIGHT_EYE[0]]
        y_axis = vertices[CHIN] - vertices[FOREHEAD]
        pose = _estimate_pose(np.array([x_axis, y_axis]), np.eye(2, 3))
        points = weights @ vertices[:, :2]
        smile = _estimate_smile(vertices, x_axis, y_axis)
        rows.append([path.stem, *pose, smile, *points.T.ravel()])
    return pd.DataFrame(rows, columns=["name", *POSE_COLUMNS, "smile", *POINT_COLUMNS])


def _estimate_pose(rotated: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return Rotation.align_vectors(rotated, reference)[0].as_euler("XYZ", degrees=True)


def _compute_aspect_ratio(vertices: np.ndarray) -> float:
    eyes = vertices[[RIGHT_EYE, LEFT_EYE], :2]
    gaps = np.linalg.norm(eyes[:, [1, 2]] - eyes[:, [5, 4]], axis=2).mean(1)
    widths = np.linalg.norm(eyes[:, 0] - eyes[:, 3], axis=1)
    return float(np.mean(gaps / widths))


def _estimate_smile(vertices: np.ndarray, x_axis: np.ndarray, y_axis: np.ndarray) -> float:
    """Return the probability of a smile: a logistic model of mouth width and corner height."""
    corners, span = vertices[MOUTH_CORNERS], np.linalg.norm(x_axis)
    width = np.linalg.norm(corners[0] - corners[1]) / span
    corners_rise = (vertices[UPPER_LIP] - corners.mean(0)) @ y_axis / np.linalg.norm(y_axis) / span
    return float(expit(40.2 * width - 3.5 * corners_rise - 24.5))
