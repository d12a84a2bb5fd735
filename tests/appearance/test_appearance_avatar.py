import av
import cv2
import numpy as np
import pytest
from appearance_scenes import RATE, SCRIPT, render_frames, write_clip
from hypothesis import given
from hypothesis import strategies as st

import mien
from mien.appearance import Model, Parameters, animate
from mien.appearance.avatar import ExpressionTransfer, fit_coupling, read_pairs
from mien.appearance.matching import (
    COLUMNS,
    REGION_WEIGHTS,
    list_missing_expressions,
    match_pairs,
    transfer_measures,
)
from mien.core.errors import MienWarning
from mien.demo.scripts import ScriptedEvent, synthesize_motion


@pytest.fixture(scope="module")
def target(puppet, build_shared_directory):
    """The portrait mirrored and tinted, blinking and nodding five frames after the source."""
    script = ScriptedEvent("blink", 0.6, 0.4), ScriptedEvent("nod", 1.2, 1, 10)

    def write_contents(directory):
        images = (cv2.flip(image, 1)[..., ::-1] for image in render_frames(puppet, script, 50))
        mien.learn(write_clip(directory / "target.mp4", images)).save(directory / "target.npz")

    return Model.load(build_shared_directory("appearance-target", write_contents) / "target.npz")


@pytest.mark.parametrize("paired", [False, True])
def test_target_reproduces_driver_blinks_and_nods(face_clip, face_model, target, tmp_path, paired):
    table, output = tmp_path / "pairs.csv", tmp_path / "out.mp4"
    rows = "".join(f"{frame},{frame + 5}\n" for frame in range(2, 40, 2))
    table.write_text("source_frame,target_frame\n" + rows)
    counts = animate(face_clip, face_model, target, output, pairs=table if paired else None)
    assert counts == (100, 100)
    with av.open(output) as container:
        assert container.metadata["comment"].startswith("Synthetic video")
    tracks = mien.analyze(output).tracks
    pose, openness = synthesize_motion(SCRIPT, np.arange(100) / RATE)
    assert np.corrcoef(tracks.openness.mean(1), openness)[0, 1] > 0.9
    assert np.corrcoef(tracks.pose[:70, 0], pose[:70, 0])[0, 1] > 0.8


def make_measures(**peaks):
    """Return 9 rows of a resting face, and one with the values in `peaks`."""
    rest = {"left_eye": 1, "right_eye": 1, "mouth_width": 0.6, "brow_raise": 0.5}
    rows = [rest] * 9 + [rest | peaks]
    return np.array([[row.get(name, 0.0) for name in COLUMNS] for row in rows])


@pytest.mark.parametrize(
    ("names", "driver", "target", "missing"),
    [
        (["left_eye", "right_eye"], 0.1, 0.8, ["shut eyes"]),
        (["left_eye", "right_eye"], 0.1, 0.2, []),
        (["mouth_opening"], 0.37, 0.087, ["an open mouth"]),  # pursed lips
        (["mouth_opening"], 0.37, 0.12, ["so wide a mouth"]),
        (["mouth_opening"], 0.37, 0.2, []),
        (["mouth_opening"], 0.08, 0.01, []),
        (["smile"], 0.9, 0.3, ["a smile"]),
        (["smile"], 0.9, 0.7, []),
        (["brow_raise"], 0.8, 0.55, ["raised brows"]),
        (["brow_raise"], 0.8, 0.7, []),
        (["gaze_yaw"], -25, 25, ["a look so far to the side"]),
        (["gaze_pitch"], 20, 3, ["a look so far up or down"]),
        (["gaze_pitch"], 20, 15, []),
    ],
)
def test_missing_expression_is_listed(names, driver, target, missing):
    driver, target = (make_measures(**dict.fromkeys(names, peak)) for peak in (driver, target))
    assert list_missing_expressions(driver, driver, target) == missing


def drive_with_signals(source, target, **signals):
    """Return the target's coefficients for a resting driver with the series in `signals`."""
    samples, count = source.samples, len(next(iter(signals.values())))
    measures = np.full((count, len(COLUMNS)), np.nan)
    measures[:, :7] = np.median(samples.expressions, 0)
    for name, values in signals.items():
        measures[:, COLUMNS.index(name)] = values
    rest = source.base_transform, np.median(samples.bends, 0), np.median(samples.coefficients, 0)
    transferred = ExpressionTransfer(source, target, None)(
        {Parameters(*rest): row for row in measures}
    )
    return np.array([parameters.coefficients for parameters in transferred.values()])


@pytest.mark.parametrize(
    ("name", "amplitude", "regions"),
    [
        ("smile", 1, ["mouth"]),
        ("brow_raise", 0.4, ["face"]),
        ("gaze_yaw", 30, ["left_eye", "right_eye"]),
        ("gaze_pitch", 30, ["left_eye", "right_eye"]),
    ],
)
def test_signal_drives_the_coefficients_that_show_it(face_model, name, amplitude, regions):
    values = np.random.default_rng(0).random(len(face_model.samples.frames))
    columns = [face_model.parts[region].stop - 1 for region in regions]
    coefficients = face_model.samples.coefficients.copy()
    coefficients[:, columns] = 3 * values[:, None] - 1.5
    arrays = {f"signal_{name}": amplitude * values, "sample_mixes": coefficients}
    model, expected = Model(face_model.arrays | arrays), np.linspace(0.1, 0.9, 20)
    driven = drive_with_signals(model, model, **{name: amplitude * expected})[:, columns]
    assert np.abs(driven - (3 * expected[:, None] - 1.5)).mean() < 0.3


def test_signal_that_one_model_lacks_is_skipped(face_model, target):
    arrays = {key: value for key, value in target.arrays.items() if key != "signal_smile"}
    driven = drive_with_signals(face_model, Model(arrays), smile=[0, np.nan, 1])
    assert np.allclose(driven, driven[0])


def test_model_without_signals_is_animated_with_a_warning(face_frames, face_model, tmp_path):
    added = ("signal_", "sample_strains")
    arrays = {key: value for key, value in face_model.arrays.items() if not key.startswith(added)}
    driver = write_clip(tmp_path / "driver.mp4", face_frames[:8])
    with pytest.warns(MienWarning, match="learn it again"):
        assert animate(driver, face_model, Model(arrays), tmp_path / "out.mp4") == (8, 8)


def test_animate_warns_of_missing_expressions(face_clip, face_model, tmp_path):
    open_eyed_model = mien.learn(face_clip, start=1, end=2)
    with pytest.warns(MienWarning, match="never showed shut eyes"):
        animate(face_clip, face_model, open_eyed_model, tmp_path / "out.mp4")


def test_object_model_requires_pairs_and_equal_region_count(
    face_clip, face_model, object_model, tmp_path
):
    with pytest.raises(mien.MienError, match="4 regions and the target 2"):
        animate(face_clip, face_model, object_model, tmp_path / "out.mp4")
    with pytest.raises(mien.MienError, match="give --pairs"):
        animate(face_clip, object_model, object_model, tmp_path / "out.mp4")


@given(st.integers(0, 99))
def test_coupling_recovers_low_rank_map(seed):
    rng = np.random.default_rng(seed)
    source = rng.normal(size=(90, 8))
    mapping = np.linalg.qr(rng.normal(size=(8, 2)))[0] @ np.eye(2, 12)
    target = source[:60] @ mapping + 3 + rng.normal(0, 0.01, (60, 12))
    coupling = fit_coupling(source[:60], target, 1e-4)
    assert len(coupling.synthesis) == 2
    assert np.abs(coupling.predict(source[60:]) - source[60:] @ mapping - 3).max() < 0.05


@pytest.mark.parametrize("region", REGION_WEIGHTS)
def test_matched_pairs_preserve_driver_pose(region):
    """The target's mouth opens as their head lowers, and the driver's does not."""
    rng = np.random.default_rng(0)
    source, target = rng.uniform(0, [1, 1, 0.3, 0.1, 0.1, 20, 20, 0, 0, 0, 0], (2, 200, 11))
    target[:, 5] = 50 * target[:, 2] + rng.uniform(0, 5, 200)
    queries, _, target_rows = match_pairs(source, source, target, target, region)
    assert np.corrcoef(queries[:, 5], target_rows[:, 5])[0, 1] > 0.9


def test_smile_is_extrapolated_from_frames_with_the_same_lip_gap():
    """The target's smile raises a coefficient with closed lips, and lowers it with open ones."""
    gap, smile = map(COLUMNS.index, ("mouth_opening", "smile"))
    target = np.zeros((200, len(COLUMNS)))
    target[100:, gap] = 0.3
    target[:, smile] = np.r_[np.linspace(0, 0.6, 100), np.linspace(0, 1, 100)]
    rows = np.c_[target[:, gap], np.where(target[:, gap], -1, 1) * target[:, smile]]
    source = target.copy()
    source[0, smile] = 1
    _, _, target_rows = match_pairs(source, source, target, rows, "mouth")
    assert target_rows[0, 0] == pytest.approx(0, abs=0.005)
    assert target_rows[0, 1] > 0.6


@given(st.integers(0, 99))
def test_transferred_measures_are_monotonic_and_in_target_range(seed):
    measures = np.random.default_rng(seed).uniform(0, [[[1]], [[0.4]]], (2, 30, len(COLUMNS)))
    source, target = np.sort(measures, 1)
    result = transfer_measures(source, source, target)
    assert (np.diff(result, axis=0) >= 0).all()
    assert (result >= target[0]).all() and (result <= target[-1]).all()


@given(
    st.lists(st.tuples(st.integers(0, 49), st.integers(0, 49)), min_size=3, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_pairs_are_read_with_any_separator_and_encoding(
    target, tmp_path_factory, pairs, separator, encoding
):
    rows = [("Note", "Target Frame", "Source Frame")]
    rows += [("smile", str(second), str(first)) for first, second in pairs]
    path = tmp_path_factory.getbasetemp() / "pairs.csv"
    path.write_text("\r\n".join(map(separator.join, rows)), encoding)
    frames = target.samples.frames[read_pairs(path, target, target)]
    assert frames.tolist() == list(map(list, pairs))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3,50", "line 4: target_frame 50 is not"),
        ("1.000,2", "no separators"),
        (",2", "empty"),
        ("", "2 pairs"),
    ],
)
def test_invalid_pairs_raise_with_cause(target, tmp_path, row, message):
    (tmp_path / "pairs.csv").write_text(f"source_frame,target_frame\n1,1\n2,2\n{row}\n")
    with pytest.raises(mien.MienError, match=message):
        read_pairs(tmp_path / "pairs.csv", target, target)
