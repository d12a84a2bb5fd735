"""Train 24 custom landmarks on the portrait's negative, which the detector does not detect."""

import re
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest

import mien
from mien.core import ibug
from mien.core.errors import MienError
from mien.demo.scripts import ScriptedEvent, render_script
from mien.face.asm.storage import load_model
from mien.media.images import write_image
from mien.media.writing import write_video

POINT_INDICES = [*range(36, 48), 30, 31, 35, 48, 54, 51, 57, 19, 24, 3, 13, 8]
SCRIPT = (
    ScriptedEvent("blink", 0.6, 0.3),
    ScriptedEvent("nod", 1.2, 1, 10, 2),
    ScriptedEvent("shake", 2.8, 1, 16, 2),
)
VIEW_YAWS = {"frontal": 0, "right": 30}


def write_pts(path, points):
    rows = "".join(f"{x + 1:.2f} {y + 1:.2f}\n" for x, y in points)
    path.write_text(f"version: 1\nn_points: {len(points)}\n{{\n{rows}}}\n")


def write_dataset(puppet, directory):
    rng = np.random.default_rng(0)
    for view, yaw in VIEW_YAWS.items():
        (directory / view).mkdir()
        for index in range(20):
            rgb = puppet.render(rng.uniform(-8, 8, 3) + np.array([0, yaw, 0]))
            write_image(directory / view / f"{index}.png", 255 - rgb)
            points = mien.find_faces(rgb)[0].points[POINT_INDICES]
            write_pts(directory / view / f"{index}.pts", points)
    mirror = [POINT_INDICES.index(ibug.MIRROR[point]) for point in POINT_INDICES]
    parts = {
        "right_eye": [*range(6)],
        "left_eye": [*range(6, 12)],
        "nose_tip": [12, 13, 14],
        "mirror": [[*pair] for pair in enumerate(mirror) if pair[0] < pair[1]],
    }
    (directory / "parts.toml").write_text("\n".join(f"{name} = {parts[name]}" for name in parts))


@pytest.fixture(scope="module")
def dataset(puppet, build_shared_directory):
    return build_shared_directory("asm-dataset", lambda directory: write_dataset(puppet, directory))


@pytest.fixture(scope="module")
def model_path(dataset, run_cli, build_shared_directory):
    """A model trained through the CLI. Its standard output is in report.txt, beside it."""

    def train_model(directory):
        options = "-o", directory / "model.npz", "--parts", dataset / "parts.toml"
        process = run_cli("train", dataset, *options)
        assert (process.returncode, process.stderr) == (0, "")
        (directory / "report.txt").write_text(process.stdout, "utf-8")

    return build_shared_directory("asm-model", train_model) / "model.npz"


def test_training_reports_holdout_error(model_path):
    report = model_path.with_name("report.txt").read_text("utf-8")
    match = re.search(r"on 6 images left out: ([\d.]+)%.*shape: ([\d.]+)%", report)
    error, baseline_error = map(float, match.groups())
    assert error < min(3, baseline_error / 3)
    assert "40 images of 24 points (20 frontal, 0 left, 20 right)" in report
    # The left view is trained on mirrored images of the right one.
    assert list(load_model(model_path).views) == ["frontal", "left", "right"]


@pytest.mark.parametrize("feature", ["gradients", "profiles"])
def test_both_local_models_fit_unseen_image(model_path, puppet, feature):
    box = cv2.boundingRect(puppet.points.astype(np.float32))
    (face,) = mien.find_faces(255 - puppet.portrait, "asm", model_path, box, feature)
    assert np.linalg.norm(face.points - puppet.points[POINT_INDICES], axis=1).mean() < 2


def test_boxed_face_is_redetected_by_template(model_path, puppet, run_cli, tmp_path):
    def render_frames():
        for time, rgb in render_script(puppet, SCRIPT, np.arange(180) / 30):
            scene = np.full((240, 400, 3), 200, np.uint8)
            if not 4.2 <= time < 4.6:  # the face disappears, and reappears elsewhere
                left = 140 if time > 4.2 else 0
                scene[:224, left : left + 256] = 255 - rgb
            yield time, scene

    write_video(tmp_path / "clip.mp4", render_frames(), 30)
    box = cv2.boundingRect(puppet.points.astype(np.float32))
    options = "--method", "asm", "--model", model_path, "--box", *box
    assert run_cli("analyze", tmp_path / "clip.mp4", "-o", tmp_path, *options).returncode == 0
    tracks = pd.read_csv(tmp_path / "clip/tracks.csv")
    events = pd.read_csv(tmp_path / "clip/events.tsv", sep="\t")
    events = events[~events.trial_type.str.startswith("look_")]
    assert events.trial_type.tolist() == [scripted.kind for scripted in SCRIPT]
    assert list(tracks.filter(regex="^x_")) == [f"x_{point}" for point in range(24)]
    assert tracks.face_id.dropna().unique().tolist() == [0] and len(tracks) == 180
    assert tracks.view[128:138].isna().all() and tracks.view[150:].notna().all()
    expected_x = puppet.points[POINT_INDICES, 0] + 140
    assert np.abs(tracks.filter(regex="^x_").iloc[-1] - expected_x).mean() < 1.5


def replace_labels(points):
    return lambda directory: write_pts(directory / "right/3.pts", points)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: (directory / "right/3.pts").unlink(), "3.png: has no 3.pts"),
        (lambda directory: (directory / "right/3.png").unlink(), "3.pts: has 0 images"),
        (lambda directory: (directory / "right/3.png").write_text("text"), "3.png: is damaged"),
        (lambda directory: (directory / "right/3.pts").write_text("1 2\n3 x"), "3.pts: line 2"),
        (replace_labels(np.ones((23, 2))), "3.pts: has 23 points, but 39 .* 24"),
        (replace_labels(np.eye(24, 2) * 0.9), "3.pts: .* must be in pixels"),
        (replace_labels(np.eye(24, 2) * 50 + 900), "3.pts: .* outside the image"),
        (
            replace_labels(np.r_[np.eye(2) * 50, [[-1, -1]], np.full((21, 2), 30)]),
            "3.pts: point 2 is marked as missing",
        ),
        (lambda directory: [file.unlink() for file in directory.glob("*/1*")], "has 18 labelled"),
    ],
)
def test_invalid_dataset_error_names_file_or_count(dataset, tmp_path, corrupt, message):
    corrupt(shutil.copytree(dataset, tmp_path / "set"))
    with pytest.raises(MienError, match=message):
        mien.train(tmp_path / "set")


def test_failed_cli_run_leaves_directory_unchanged(dataset, run_cli, tmp_path):
    (tmp_path / "existing.npz").write_text("existing")
    for directory, name in ((dataset, "existing.npz"), (tmp_path, "new.npz")):
        process = run_cli("train", directory, "-o", tmp_path / name)
        assert (process.returncode, len(process.stderr.splitlines())) == (1, 1)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "existing.npz": "existing"
    }


def truncate_array(array):
    return array[..., :-1] if array.ndim == 3 else array[:-1]


def fill_with_nan(array):
    return array * np.nan


MODEL_KEYS = ["reference", "judge"]
COMPONENT_KEYS = ["describer1.mean", "left.space.mean", "left.profiles.slopes", "lids.weights"]


@pytest.mark.parametrize("name", MODEL_KEYS + COMPONENT_KEYS)
@pytest.mark.parametrize("corrupt", [truncate_array, fill_with_nan])
def test_model_with_inconsistent_arrays_is_rejected(model_path, tmp_path, name, corrupt):
    with np.load(model_path) as file:
        np.savez(tmp_path / "bad.npz", **{**file, name: corrupt(file[name])})
    with pytest.raises(MienError, match=r"bad\.npz: is damaged"):
        load_model(tmp_path / "bad.npz")
