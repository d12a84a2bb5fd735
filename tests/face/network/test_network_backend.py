"""The bundled networks, on known transformations of the demo portrait."""

import cmath
import math
import zipfile

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mien
from mien import models
from mien.core import ibug
from mien.core.pose import convert_pose_to_rotation
from mien.demo import portrait
from mien.events.expressions import BrowDetector
from mien.face.network import layout
from mien.face.network.backend import NetworkBackend
from mien.geometry.transforms import Window, as_complex, as_pairs


@pytest.fixture(scope="module")
def luma():
    return cv2.cvtColor(portrait(), cv2.COLOR_RGB2GRAY)


@pytest.fixture(scope="module")
def face(luma):
    (detected,) = mien.find_faces(luma)
    return detected


def compute_point_error(points, reference):
    eye_span = np.linalg.norm(reference[36] - reference[45])
    return np.linalg.norm(points - reference, axis=1)[ibug.INNER].mean() / eye_span


def refit_face(image, face):
    """Fit and measure `image` as the tracker would, starting from `face`."""
    backend = NetworkBackend()
    predicted = backend.fit_landmarks(image, face.points)
    return backend.measure_features(image, predicted, backend.compute_window(predicted.points))()


@given(yaw=st.floats(-100, 100), roll=st.floats(-180, 180))
def test_window_is_upright_at_any_yaw_and_roll(yaw, roll):
    rotation = convert_pose_to_rotation(np.array([0, yaw, 0]))
    rotated = models.load_arrays("shape")["mean"] @ rotation.T
    similarity = cmath.rect(200, math.radians(roll))
    window = layout.compute_face_window(as_pairs(as_complex(rotated[:, :2]) * similarity))
    assert window.axis / similarity == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("degrees", [0, 45, 90, 180, -120])
def test_face_is_detected_at_any_roll(luma, face, degrees):
    center = layout.compute_face_window(face.points).center
    view = Window(center, cmath.rect(400, -math.radians(degrees)))
    (predicted,) = mien.find_faces(view.crop(luma, 400))
    assert compute_point_error(predicted.points, view.to_local(face.points) * 400 + 199.5) < 0.03
    rotation_vector = np.degrees(cv2.Rodrigues(predicted.rotation @ face.rotation.T)[0].ravel())
    assert np.abs(rotation_vector) == pytest.approx([0, 0, abs(degrees)], abs=4)


def test_mirroring_swaps_eyes_and_keeps_curves(luma, face):
    (predicted,) = mien.find_faces(luma[:, ::-1])
    assert predicted.aperture[::-1] == pytest.approx(face.aperture, abs=0.02)
    curves = [(fit.smile, fit.brow_raise, fit.mouth_open) for fit in (predicted, face)]
    assert curves[0] == pytest.approx(curves[1], abs=0.15)


def test_cropped_mouth_is_nan_and_eyes_are_measured(luma, face):
    (predicted,) = mien.find_faces(luma[: round(face.points[33, 1])])
    assert np.isnan([predicted.smile, predicted.mouth_open]).all()
    assert predicted.aperture == pytest.approx(face.aperture, abs=0.05)


def test_face_mask_invalidates_only_the_mouth(luma, face):
    outline = np.int32(face.points[[*range(2, 15), 29]])
    predicted = refit_face(cv2.fillPoly(luma.copy(), [outline], 215), face)
    assert np.isnan([predicted.smile, predicted.mouth_open]).all()
    assert predicted.aperture == pytest.approx(face.aperture, abs=0.05)
    assert predicted.confidence > 0.85


def test_sunglasses_invalidate_eyes_and_brows(luma, face):
    image, radius = luma.copy(), round(0.14 * layout.compute_face_window(face.points).width)
    for eye in layout.EYES:
        cv2.circle(image, np.int32(face.points[eye].mean(0)), radius, 20, -1)
    predicted = refit_face(image, face)
    assert np.isnan([*predicted.aperture, *predicted.openness, predicted.brow_raise]).all()
    assert predicted.mouth_open == pytest.approx(face.mouth_open, abs=0.05)


def test_occlusion_lowers_confidence_but_keeps_the_face(luma, face):
    image = luma.copy()
    x, y = np.int32(face.points[29])
    image[y:, : x + 20] = 60
    assert face.confidence > 0.95
    assert 0.5 < refit_face(image, face).confidence < 0.8


def test_blurred_eyes_are_nan(luma, face):
    sigma = 0.04 * layout.compute_face_window(face.points).width
    assert np.isnan(refit_face(cv2.GaussianBlur(luma, (0, 0), sigma), face).aperture).all()


def test_low_brightness_does_not_change_measurements(luma, face):
    (predicted,) = mien.find_faces(luma // 6 + 16)
    assert compute_point_error(predicted.points, face.points) < 0.02
    assert predicted.aperture == pytest.approx(face.aperture, abs=0.03)


def test_bundled_models_are_under_8_mb():
    assert sum(path.stat().st_size for path in models.WEIGHTS_DIRECTORY.glob("*.*")) < 8e6


@pytest.mark.parametrize("name", ["london_004", "london_025", "london_101", "london_142"])
def test_profile_has_large_yaw_and_only_the_near_eye(data, name):
    image = cv2.VideoCapture(str(data / "eval/profile" / f"{name}.mp4")).read()[1]
    (predicted,) = mien.find_faces(image[..., ::-1])
    assert abs(predicted.rotation[2, 0]) > math.sin(math.radians(70))  # the line from ear to ear
    near, far = predicted.aperture if predicted.pose[1] > 0 else predicted.aperture[::-1]
    assert near > 0.15
    assert math.isnan(far)


def test_smile_agrees_with_genki_labels(data):
    paths = sorted((data / "eval/smiles").glob("*.webp"))[::8]
    faces = [mien.find_faces(cv2.imread(str(path))[..., ::-1]) for path in paths]
    is_smile = [bool(detections) and detections[0].smile >= 0.5 for detections in faces]
    assert np.mean(np.equal(is_smile, [path.name.startswith("smile") for path in paths])) > 0.88


def measure_portraits(data, view):
    """Return the faces of every third person in one directory of the London Set."""
    with zipfile.ZipFile(data / "train/london.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.startswith(f"{view}/"))[::3]
        encoded = [np.frombuffer(archive.read(name), np.uint8) for name in names]
    return [mien.find_faces(cv2.imdecode(image, cv2.IMREAD_GRAYSCALE))[0] for image in encoded]


def test_brows_in_profile_agree_with_the_frontal_view(data):
    """Uses training images, so it guards the preprocessing and not the generalization."""
    frontal, profile = (
        np.array([face.brow_raise for face in measure_portraits(data, view)])
        for view in ("neutral_front", "neutral_left_profile")
    )
    assert np.median(np.abs(profile - frontal)) < BrowDetector.least_rise / 2


def test_smiles_are_found_as_often_in_profile_as_from_the_front(data):
    """Uses training images. Many of these posed smiles are slight."""
    frontal, profile, neutral = (
        np.mean([face.smile >= 0.6 for face in measure_portraits(data, view)])
        for view in ("smiling_front", "smiling_left_profile", "neutral_left_profile")
    )
    assert profile >= max(frontal - 0.05, 0.6)
    assert neutral < 0.1
