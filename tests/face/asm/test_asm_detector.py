import cv2
import numpy as np
import pytest

import mien
from mien.core import ibug
from mien.face.asm.detector import QUICK_SIDE, THOROUGH_SIDE, Stage, load_detector
from mien.face.asm.training.local_models import (
    FEATURE_NOISE,
    QUADRATIC_AXIS_COUNT,
    fit_log_odds_cost,
)
from mien.geometry.transforms import Window


def test_face_is_detected_under_random_similarity_transforms(puppet):
    luma = cv2.cvtColor(puppet.portrait, cv2.COLOR_RGB2GRAY)
    transforms = np.random.default_rng(0).uniform(
        (0.4, -0.5, -40, -40), (1.6, 0.5, 40, 40), (20, 4)
    )
    fit_count = 0
    for scale, radians, x, y in transforms:
        camera = Window(128 + 112j + complex(x, y) / scale, 400 / scale * np.exp(1j * radians))
        expected = camera.to_local(puppet.points) * 400 + 199.5
        max_error = 0.06 * np.linalg.norm(expected[36] - expected[45])
        for face in mien.find_faces(camera.crop(luma, 400), "asm"):
            fit_count += (
                np.linalg.norm(face.points - expected, axis=1)[ibug.INNER].mean() < max_error
            )
    assert fit_count >= 18


@pytest.mark.parametrize("shape", [(1, 1), (2, 3000), (3000, 2), (20, 20), (480, 640)])
@pytest.mark.parametrize("side", [QUICK_SIDE, THOROUGH_SIDE])
def test_uniform_image_of_any_shape_has_no_detections(shape, side):
    assert load_detector().detect_boxes(np.full(shape, 90, np.uint8), side) == {}


def test_stage_scores_leaf_indexed_by_split_decisions():
    cells = np.zeros((9, 10, 9), np.uint8)
    cells[1, 3, 4] = 50  # feature 13 of the square at row 1, column 2
    stage = Stage(np.array([[13], [0]]), np.uint8([[49], [0]]), np.array([[1, 2, 3, 4]]), 0)
    assert stage.score_squares(cells, np.array([0, (10 + 2) * 9])).tolist() == [1, 3]


def test_profile_cost_is_twice_gaussian_log_odds():
    rng = np.random.default_rng(0)
    mixing = rng.normal(0, 0.3, (2, 1, QUADRATIC_AXIS_COUNT, QUADRATIC_AXIS_COUNT))
    positives, negatives = rng.normal(0, 1, (2, 1, 500, QUADRATIC_AXIS_COUNT)) @ mixing + [
        [[[0.4]]],
        [[[-0.1]]],
    ]

    def compute_mahalanobis(samples, queries):
        covariance = np.cov(samples.T, bias=True) + FEATURE_NOISE * np.eye(QUADRATIC_AXIS_COUNT)
        offsets = queries - samples.mean(0)
        return (offsets @ np.linalg.inv(covariance) * offsets).sum(1)

    (axes,), (quadratic_weights,), (linear_weights,) = fit_log_odds_cost(positives, negatives)
    queries = rng.normal(0, 1, (9, QUADRATIC_AXIS_COUNT))
    costs = (queries @ axes) ** 2 @ quadratic_weights + queries @ linear_weights
    expected = compute_mahalanobis(positives[0], queries) - compute_mahalanobis(
        negatives[0], queries
    )
    assert np.diff(costs) == pytest.approx(np.diff(expected))
