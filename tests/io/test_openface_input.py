"""OpenFace's tables go through the same detectors as video."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mien
from mien import models
from mien.demo.scripts import ScriptedEvent, synthesize_motion
from mien.identity.slots import assign_people
from mien.io.openface import read_openface

SCRIPT = (
    ScriptedEvent("nod", 0.5, 1, 8, 2),
    ScriptedEvent("blink", 2, 0.3),
    ScriptedEvent("shake", 3, 1, 16, 2),
)
EVENT_TYPES = [event.kind for event in SCRIPT]
ONSETS = pytest.approx([event.onset for event in SCRIPT], abs=0.05)
UPPER_LIDS, LOWER_LIDS = [37, 38, 43, 44], [41, 40, 47, 46]


def make_table(landmarks=True, script=SCRIPT, x=200, slot=0):
    time = np.arange(150) / 30
    pose, openness = synthesize_motion(script, time)
    columns = {"frame": np.arange(1, 151), "face_id": slot, "timestamp": time.round(3)}
    columns |= {"confidence": 0.98, "success": 1, "pose_Tx": x - 500, "pose_Ty": 0, "pose_Tz": 900}
    angles = np.radians(pose).round(3).T
    columns |= dict(zip(("pose_Rx", "pose_Ry", "pose_Rz"), angles, strict=True))
    if not landmarks:
        return pd.DataFrame(columns)
    points = np.tile(300 * models.load_arrays("shape")["mean"][:, :2] + (x, 200), (150, 1, 1))
    gaps = points[:, UPPER_LIDS] - points[:, LOWER_LIDS]
    points[:, UPPER_LIDS] = points[:, LOWER_LIDS] + gaps * openness[:, None, None]
    for name, values in ("x", points[..., 0]), ("y", points[..., 1]), ("X", -points[..., 1]):
        columns |= {f"{name}_{point}": column.round(1) for point, column in enumerate(values.T)}
    return pd.DataFrame(columns)


def analyze_table(rows, directory, **settings):
    rows.to_csv(directory / "tracks.csv", index=False)
    return mien.analyze(directory / "tracks.csv", **settings)


@settings(max_examples=12)
@given(
    st.sampled_from([",.", ";,", ";.", "\t,"]),
    st.sampled_from(["utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "Séance 3\r\n\r\n"]),
)
def test_spreadsheet_formats_give_the_same_events(tmp_path_factory, separators, encoding, title):
    path = tmp_path_factory.mktemp("sheet") / "Sheet.CSV"
    rows = make_table()
    text = rows.to_csv(index=False, sep=separators[0], decimal=separators[1], lineterminator="\r\n")
    path.write_bytes((title + text + separators[0] * 5 + "\r\n").encode(encoding))
    result = mien.analyze(path)
    assert [event.trial_type for event in result.events] == EVENT_TYPES
    assert [event.onset for event in result.events] == ONSETS
    assert result.tracks.frame[0] == 0
    assert result.tracks.points[0, 30, 0] == pytest.approx(rows.x_30[0])


def test_the_aperture_is_not_rescaled(tmp_path):
    rows = make_table().assign(x_42=0, y_42=0, x_45=40, y_45=0)
    rows = rows.assign(x_43=10, x_47=10, x_44=30, x_46=30, y_43=-4, y_44=-4, y_46=4, y_47=4)
    assert analyze_table(rows, tmp_path).tracks.curve("aperture_left") == pytest.approx(0.2)


@pytest.mark.filterwarnings("ignore:.*no landmarks")
def test_pose_only_table_gives_gestures_and_no_blink_rate(tmp_path):
    result = analyze_table(make_table(landmarks=False), tmp_path)
    actual = [(event.trial_type, event.direction) for event in result.events]
    assert actual == [("nod", "down"), ("shake", "right")]
    assert result.summary["faces"][0]["per_minute"]["blink"] is None


def test_failed_rows_become_a_gap_without_events(tmp_path):
    rows = make_table()
    rows.loc[130:135, ["success", "pose_Rx"]] = 0, 0.4
    result = analyze_table(rows, tmp_path)
    assert len(result.events) == len(SCRIPT) and result.tracks.face_ids == [0]
    assert np.isnan(result.tracks.pose[130:136]).all()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda rows: rows.assign(timestamp=rows.timestamp.round()), "rounded"),
        (lambda rows: rows.assign(timestamp=0), "no times"),
        (lambda rows: rows.drop(columns="timestamp"), "no times"),
        (lambda rows: rows.drop(columns=["timestamp", "frame"]), "no times"),
        (lambda rows: rows.assign(timestamp=rows.frame / 1000), "imply 1,000 frames a second"),
        (lambda rows: rows.assign(timestamp=1000 * rows.timestamp), "imply 0.03 frames a second"),
    ],
)
def test_invalid_timestamps_raise_unless_fps_is_given(corrupt, message, tmp_path):
    with pytest.raises(mien.MienError, match=f"{message}.*--fps"):
        analyze_table(corrupt(make_table()), tmp_path)
    assert [
        event.onset for event in analyze_table(corrupt(make_table()), tmp_path, fps=30).events
    ] == ONSETS


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda rows: rows.assign(pose_Rx=1000 * rows.pose_Rx), "not in radians"),
        (lambda rows: rows.drop(columns=["pose_Rx", "x_0", "X_0"]), "no header"),
        (lambda rows: rows[:0], "no rows"),
    ],
)
def test_corrupted_table_raises_with_its_cause(corrupt, message, tmp_path):
    with pytest.raises(mien.MienError, match=message):
        analyze_table(corrupt(make_table()), tmp_path)


def assign_face_ids(parts, path, people=None):
    """Tag each of `parts` with a distinct yaw, and return the face ids assigned to each."""
    tagged = [part.assign(pose_Ry=index / 10) for index, part in enumerate(parts)]
    pd.concat(tagged).to_csv(path, index=False)
    tracks = assign_people(*read_openface(path), people)
    tags = np.rint(10 * np.radians(tracks.pose[:, 1]))
    return [sorted(set(tracks.face_id[tags == index].tolist())) for index in range(len(parts))]


@pytest.mark.parametrize("landmarks", [True, False])
@pytest.mark.parametrize("gap", [0, 20])
def test_slot_swap_preserves_identities(landmarks, gap, tmp_path):
    is_swapped = np.arange(150) >= 70
    left = make_table(landmarks, x=200, slot=np.where(is_swapped, 1, 0)).drop(range(70, 70 + gap))
    right = make_table(landmarks, x=800, slot=np.where(is_swapped, 0, 1)).drop(range(70, 70 + gap))
    assert assign_face_ids([left, right], tmp_path / "t.csv") == [[0], [1]]


def test_reused_slot_is_two_people_unless_count_is_one(tmp_path):
    parts = [make_table(x=200)[:60], make_table(x=800)[80:]]
    assert assign_face_ids(parts, tmp_path / "t.csv") == [[0], [1]]
    assert assign_face_ids(parts, tmp_path / "t.csv", people=1) == [[0], [0]]


def test_return_in_another_slot_keeps_the_face_id(tmp_path):
    parts = [make_table()[:60], make_table(x=260, slot=3)[100:]]
    assert assign_face_ids(parts, tmp_path / "t.csv") == [[0], [0]]


def test_person_count_drops_no_concurrent_face(tmp_path):
    parts = [make_table(x=200), make_table(x=1400, slot=1)[20:50], make_table(x=800, slot=2)]
    assert assign_face_ids(parts, tmp_path / "t.csv", people=2) == [[0], [2], [1]]


def test_real_table_with_millisecond_timestamps_raises(data):
    with pytest.raises(mien.MienError, match="imply 1,000 frames a second"):
        mien.analyze(data / "clips/openface_full.csv")


@pytest.mark.parametrize("has_angles", [True, False])
def test_gaze_is_relative_to_the_lens(has_angles, tmp_path):
    x = np.where(np.arange(150) < 100, np.arctan2(300, 900), -0.3)  # the face is at (-300, 0, 900)
    vectors = {"x": np.sin(x), "y": 0, "z": -np.cos(x)}
    columns = {f"gaze_{eye}_{axis}": vectors[axis] for eye in "01" for axis in "xyz"}
    columns = {"gaze_angle_x": x, "gaze_angle_y": 0} if has_angles else columns
    result = analyze_table(make_table(script=()).assign(**columns), tmp_path)
    assert result.tracks.curve("gaze_yaw")[[0, -1]] == pytest.approx([0, 35.6], abs=0.1)
    assert [event.trial_type for event in result.events] == ["look_at_camera", "look_away"]


def test_gaze_in_degrees_is_rejected(tmp_path):
    with pytest.raises(mien.MienError, match="line 2: the gaze angle is not in radians"):
        analyze_table(make_table(False).assign(gaze_angle_x=20, gaze_angle_y=0), tmp_path)


def test_table_of_action_units_keeps_them_all_and_gives_frowns(tmp_path):
    time = np.arange(150) / 30
    units = {"AU04_r": 3.0 * (abs(time - 2) < 0.5), "AU09_r": 1.5, "AU04_c": 1, "AU28_c": 0}
    with pytest.warns(mien.MienWarning, match="no landmarks"):
        result = analyze_table(pd.DataFrame({"timestamp": time, **units}), tmp_path)
    (frown,) = result.events
    assert (frown.trial_type, frown.strength) == ("frown", pytest.approx(0.6))
    result.save(tmp_path / "out", exports="openface")
    exported = pd.read_csv(tmp_path / "out/openface.csv")
    for name, expected in units.items():
        np.testing.assert_allclose(exported[name], expected, atol=1e-4)
