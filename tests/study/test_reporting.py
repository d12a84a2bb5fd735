"""Co-occurrence, sharing, the methods paragraph, and MNE annotations."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from support.synthetic_study import make_events, save_result

import mien

LEADER_ONSETS = np.sort(np.random.default_rng(0).uniform(0, 230, 30))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    detections = make_events("nod", LEADER_ONSETS) + make_events(
        "smile", LEADER_ONSETS[::2] + 0.4, 1
    )
    root = tmp_path_factory.mktemp("Ann_Secret")
    return save_result(root, "Secret_visit", detections, names="Secret,Bo", seconds=240)


def test_synthetic_dependency_is_above_chance(results):
    forward, backward = mien.follows(results, "nod", "smile", lag=0.5).to_dict("records")
    assert (forward["leader"], forward["follower"], forward["events"]) == ("Secret", "Bo", 30)
    assert forward["share"] == pytest.approx(0.5, abs=0.07) and forward["p"] < 0.01
    assert forward["chance"] == pytest.approx(15 * 0.5 / 240, abs=0.015)
    assert backward["events"] == 0 and np.isnan(backward["share"])


def test_unrelated_timelines_are_at_chance(tmp_path):
    follower_onsets = np.random.default_rng(1).uniform(0, 240, 60)
    results = save_result(
        tmp_path,
        "v",
        make_events("nod", LEADER_ONSETS) + make_events("nod", follower_onsets, 1),
        seconds=240,
    )
    table = mien.follows(results, "nod", "nod", lag=2)
    assert (table.p > 0.05).all() and table.share.tolist() == pytest.approx(table.chance, abs=0.15)


def test_recordings_of_one_session_are_combined(tmp_path):
    save_result(tmp_path, "one", make_events("nod", [10, 20, 30]), positions=[(100, 80)], names="A")
    results = save_result(
        tmp_path, "two", make_events("nod", [3.5, 13.5]), positions=[(100, 80)], names="B"
    )
    (tmp_path / "clocks.csv").write_text("input,offset,session\none,0,s\ntwo,7,s\n")
    table = mien.follows(results, "nod", "nod", recordings=tmp_path / "clocks.csv")
    assert table[["leader", "events", "followed"]].values.tolist() == [["A", 3, 2], ["B", 2, 0]]


def test_unknown_event_type_raises(results):
    with pytest.raises(mien.MienError, match="no result has the kind 'nood'"):
        mien.follows(results, "nood", "nod")


def test_shared_data_has_no_name_path_or_landmark(results, tmp_path):
    key = mien.share(results, tmp_path / "shared")
    for path in (tmp_path / "shared").rglob("*"):
        text = path.read_text(encoding="utf-8") if path.is_file() else ""
        assert "Secret" not in path.name + text and "x_0" not in text
    shared = pd.read_csv(tmp_path / "shared/recording1/events.tsv", sep="\t")
    assert shared.person.value_counts().to_dict() == {"person1": 30, "person2": 15}
    assert {"pitch", "mouth_open"} <= set(pd.read_csv(tmp_path / "shared/recording1/curves.csv"))
    key_rows = pd.read_csv(key, sep="\t")[["person", "name"]].values.tolist()
    assert key_rows[0] == ["person1", "Secret"]


def test_share_rejects_directory_with_other_files(results):
    with pytest.raises(mien.MienError, match="would be shared too"):
        mien.share(results, results, overwrite=True)


def test_methods_text_reflects_settings(results, tmp_path):
    text = mien.methods(results)
    assert "1 recording (4.0 minutes)" in text and "lips alone" in text and "F1 was" in text
    path = tmp_path / "pose.csv"
    path.write_text("timestamp,pose_Rx,pose_Ry,pose_Rz\n0,0,0,0\n0.04,0,0,0\n0.08,0,0,0\n")
    with pytest.warns(mien.MienWarning, match="no landmarks"):
        mien.analyze(path, min_score=0.8).save(tmp_path / "out")
    text = mien.methods(tmp_path / "out")
    assert "OpenFace" in text and "scored 0.8 or more" in text
    assert "blink" not in text and "F1 was" not in text


def test_events_become_annotations_that_mne_can_epoch(results):
    mne = pytest.importorskip("mne")
    raw = mne.io.RawArray(np.zeros((1, 30_000)), mne.create_info(1, 100.0, "eeg"), verbose=False)
    raw.set_annotations(mien.load(results / "Secret_visit").events.shifted(12.5).to_annotations())
    mne_events, ids = mne.events_from_annotations(raw, verbose=False)
    epochs = mne.Epochs(raw, mne_events, ids, event_repeated="drop", verbose=False)
    assert epochs["nod"].events[:, 0] / 100 == pytest.approx(LEADER_ONSETS + 12.5, abs=0.011)
    assert len(epochs["Bo"].events) == 15


def read_all_text(directory):
    return "".join(path.read_text("utf-8") for path in directory.rglob("*") if path.is_file())


def test_overwritten_share_keeps_no_earlier_file(tmp_path):
    save_result(tmp_path, "a", make_events("nod", [1]), names="Ana,Bo", seconds=5)
    results = save_result(tmp_path, "b", make_events("withdrawn", [2]), seconds=5)
    mien.share(results, shared := tmp_path / "shared")
    for path in (shared / "people.tsv", shared / "recording2/events.tsv"):
        path.write_text(path.read_text("utf-8") + "Ana\n", "utf-8")
    shutil.rmtree(results / "b")
    with pytest.warns(mien.MienWarning, match="shared-replaced"):
        mien.share(results, shared, overwrite=True)
    assert [path.name for path in shared.glob("*/")] == ["recording1"]
    assert not re.search("Ana|withdrawn", read_all_text(shared))
    assert "Ana" in (tmp_path / "shared-replaced/people.tsv").read_text("utf-8")


def test_share_removes_names_in_labels_dates_and_detector_paths(tmp_path):
    labels = "looks_at_ana", "toAna", "banana", "=1+1"
    events = [event for label in labels for event in make_events(label, [1])]
    results = save_result(tmp_path, "a", events, names="Ana,Bo", seconds=5)
    summary = json.loads((results / "a/summary.json").read_text("utf-8"))
    summary["settings"]["detectors"] = [{"class": "Custom", "weights": "/home/lab/w.npz"}]
    (results / "a/summary.json").write_text(json.dumps(summary), "utf-8")
    (sheet := tmp_path / "clocks.csv").write_text("input,offset\na,1700000000\n")
    mien.share(results, shared := tmp_path / "shared", recordings=sheet)
    table = pd.read_csv(shared / "recording1/events.tsv", sep="\t")
    assert {*table.trial_type} == {"looks_at_person1", "toperson1", "banana", "'=1+1"}
    assert {*table.onset} == {1}
    assert not re.search(r"_ana|Ana|/home|1700000|\t=", read_all_text(shared))
