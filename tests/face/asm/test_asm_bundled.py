import subprocess
import sys

import cv2
import numpy as np
import pandas as pd
import pytest

import mien
from mien.core import ibug
from mien.core.settings import Settings
from mien.demo import SCRIPT, portrait
from mien.face.asm.features import LEVELS
from mien.face.asm.storage import load_bundled_model
from mien.face.detection import create_backend
from mien.media.frame import Frame
from mien.tracking.tracker import track_faces

CHIN, EYE = np.r_[6:11, 55:60, 64:68], np.r_[0:3, 17:22, 36:42]


@pytest.fixture(scope="module")
def luma():
    return cv2.cvtColor(portrait(), cv2.COLOR_RGB2GRAY)


@pytest.fixture(scope="module")
def face(luma):
    (predicted,) = mien.find_faces(luma, "asm")
    return predicted


def measure_errors(points, expected):
    """Return each point's distance from `expected`, in % of the eye span."""
    return (
        100
        * np.linalg.norm(points - expected, axis=1)
        / np.linalg.norm(expected[36] - expected[45])
    )


@pytest.mark.parametrize(("feature", "max_error"), [("gradients", 4), ("profiles", 4.5)])
def test_fit_agrees_with_network_backend(luma, feature, max_error):
    (predicted,), (network_face,) = (
        mien.find_faces(luma, "asm", feature=feature),
        mien.find_faces(luma),
    )
    assert measure_errors(predicted.points, network_face.points)[ibug.INNER].mean() < max_error
    assert (predicted.view, network_face.view) == ("frontal", None)


OVERSIZED_DETECTION = pytest.mark.xfail(reason="the detector's box includes the hat")


@pytest.mark.parametrize(
    ("occluded_indices", "intensity", "max_error", "has_box"),
    [
        (CHIN, 30, 3, True),
        pytest.param(CHIN, 30, 3, False, marks=OVERSIZED_DETECTION),
        (CHIN, 220, 3, False),
        (EYE, 30, 6, False),
        (EYE, 220, 6, False),
    ],
)
def test_visible_points_fit_with_14_points_occluded(
    luma, face, occluded_indices, intensity, max_error, has_box
):
    image, outline = (
        luma.copy(),
        cv2.convexHull(np.rint(face.points[occluded_indices]).astype(np.int32)),
    )
    cv2.polylines(cv2.fillConvexPoly(image, outline, intensity), [outline], True, intensity, 7)
    assert [image[round(y), round(x)] for x, y in face.points[occluded_indices]] == [intensity] * 14
    box = cv2.boundingRect(face.points.astype(np.float32)) if has_box else None
    (predicted,) = mien.find_faces(image, "asm", box=box)
    assert (
        measure_errors(predicted.points, face.points)[
            np.setdiff1d(ibug.INNER, occluded_indices)
        ].mean()
        < max_error
    )


@pytest.mark.parametrize("degrees", [-30, 30])
def test_rolled_head_is_detected(luma, face, degrees):
    rotation = cv2.getRotationMatrix2D(face.points.mean(0), -degrees, 1)
    (predicted,) = mien.find_faces(cv2.warpAffine(luma, rotation, luma.shape[::-1]), "asm")
    assert measure_errors(predicted.points, np.c_[face.points, np.ones(68)] @ rotation.T).mean() < 2
    assert predicted.pose[2] - face.pose[2] == pytest.approx(degrees, abs=3)


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (240, 320)])
def test_noise_has_no_detections(shape):
    assert mien.find_faces(np.random.default_rng(0).integers(0, 256, shape, np.uint8), "asm") == []


@pytest.mark.parametrize("box", [(900, 900, 50, 50), (400, 50, 100, 100)])
def test_box_without_face_raises(luma, box):
    with pytest.raises(mien.MienError, match="box holds no face"):
        mien.find_faces(luma, "asm", box=box)


@pytest.mark.parametrize("margin", [-10, 20, 70])
def test_tight_and_loose_boxes_give_same_fit(luma, face, margin):
    x, y, width, height = cv2.boundingRect(face.points.astype(np.float32))
    box = x - margin, y - 1.4 * margin, width + 2 * margin, height + 2 * margin
    (predicted,) = mien.find_faces(luma, "asm", box=box)
    assert measure_errors(predicted.points, face.points).mean() < 2


def test_adapted_profile_model_converges_to_first_fit(luma, face):
    model = load_bundled_model()
    generic = model.get_local_model("frontal", "profiles")
    adapted = generic.adapt_to_face(model.align_shape(luma, face.points))
    errors = []
    for local_model in (generic, adapted):
        points = model.refine_points(luma, face.points + 4, "frontal", local_model, LEVELS, 2)
        errors.append(measure_errors(points, face.points).mean())
    before, after = errors
    assert after < 0.6 * before


def test_constrain_shape_searches_for_untracked_anchors(luma, face):
    backend = create_backend(Settings(method="asm"))
    fitter, _ = backend.initialize_fitter(luma, backend.compute_window(face.points))
    displaced, is_mouth = face.points.copy(), backend.anchors.weights[:, ibug.MOUTH].sum(1) > 0.9
    displaced[ibug.MOUTH, 1] += 4
    zero_flow = np.zeros((len(is_mouth), 2))
    unchanged = fitter.constrain_shape(luma, displaced, zero_flow, np.ones_like(is_mouth))
    assert unchanged == pytest.approx(displaced)
    corrected = fitter.constrain_shape(luma, displaced, zero_flow, ~is_mouth)
    assert (
        measure_errors(corrected, face.points).mean()
        < measure_errors(displaced, face.points).mean()
    )


@pytest.mark.parametrize(("side", "step"), [("right", 1), ("left", -1)])
def test_view_switches_with_yaw(puppet, side, step):
    yaws = np.interp(np.arange(75), (0, 5, 20, 32, 62, 74), (0, 0, 42, 42, 0, 0))
    images = (puppet.render(np.array([0, yaw, 0]))[:, ::step] for yaw in yaws)
    frames = (Frame.from_rgb(rgb, index, index / 30) for index, rgb in enumerate(images))
    views = track_faces(frames, create_backend(Settings(method="asm"))).table.view
    assert views[views != views.shift()].tolist() == ["frontal", side, "frontal"]


def test_cli_detects_demo_events_without_onnxruntime(demo_clip, tmp_path):
    program = "import sys; sys.modules['onnxruntime'] = None; from mien.cli import main; main()"
    arguments = "analyze", demo_clip, "--method", "asm", "-o", tmp_path
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    events = pd.read_csv(tmp_path / "demo/events.tsv", sep="\t")
    events = events[~events.trial_type.str.startswith("look_") & (events.onset < SCRIPT[-1].end)]
    assert events.trial_type.tolist() == [scripted.kind for scripted in SCRIPT]
    assert events.onset.tolist() == pytest.approx([scripted.onset for scripted in SCRIPT], abs=0.25)
    assert set(pd.read_csv(tmp_path / "demo/tracks.csv").view) == {"frontal"}


@pytest.mark.parametrize("method", ["asm", "network"])
def test_paper_rules_detect_demo_events_with_either_backend(demo_clip, method):
    events = mien.analyze(demo_clip, method=method, rules="paper").events
    for scripted in SCRIPT[:-1]:
        candidates = events.of_kind(scripted.kind)
        assert any(
            event.onset < scripted.end and scripted.onset < event.end for event in candidates
        ), scripted
    assert len(events.of_kind("blink")) == 3


@pytest.mark.parametrize(
    "options", ["--model a.npz", "--box 1 1 9 9", "--method asm --box 1 1 0 9", "--rules x"]
)
def test_inapplicable_options_are_usage_errors(run_cli, demo_clip, tmp_path, options):
    assert run_cli("analyze", demo_clip, "-o", tmp_path, *options.split()).returncode == 2
