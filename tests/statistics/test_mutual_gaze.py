"""The targets of looks, through identity edits and sharing, and mutual gaze in the rates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import factories

import mien
from mien.annotation import operations
from mien.core.settings import Settings
from mien.core.summary import InputMetadata
from mien.pipeline.analysis import build_analysis
from mien.storage.editor import Editor

TIME = np.arange(0, 12, 0.1)
# Ann, Ben and Cy sit from left to right. Each look is (start, end, gaze yaw).
LOOKS = [(2, 6, -70)], [(4, 7, 70), (7, 9, -70)], []


@pytest.fixture
def directory(tmp_path):
    square, yaws = np.resize([(0, 0), (80, 80.0)], (68, 2)), np.zeros((3, len(TIME)))
    for face_id, looks in enumerate(LOOKS):
        for start, end, yaw in looks:
            yaws[face_id, (start <= TIME) & (end > TIME)] = yaw
    face_ids, zeros = np.repeat([0, 1, 2], len(TIME)), np.zeros(yaws.size)
    offsets = np.array([(0, 0), (300, 0), (600, 400)])[face_ids]
    pitch = np.where(face_ids == 1, -yaws.ravel().clip(max=0) * 0.7, 0)
    signals = {"gaze_pitch": pitch, "gaze_yaw": yaws.ravel()}
    tracks = mien.Tracks.from_arrays(
        np.tile(TIME, 3), None, 1 + zeros, square + offsets[:, None], face_ids, signals=signals
    )
    settings, metadata = Settings(names="Ann,Ben,Cy"), InputMetadata(input_digest="0", warnings=[])
    build_analysis(tmp_path / "v.mp4", settings, tracks, metadata).save(tmp_path / "out/v")
    return tmp_path / "out/v"


def list_targets(directory):
    events = mien.load(directory).events.of_kind("look_at_person")
    return [(event.person, event.target) for event in events]


def test_each_look_names_its_target(directory):
    assert list_targets(directory) == [("Ann", "Ben"), ("Ben", "Ann"), ("Ben", "Cy")]


def test_mutual_gaze_is_the_overlap_of_two_looks(directory):
    table = mien.rates(directory).query("trial_type == 'mutual_gaze'")
    assert table["count"].tolist() == [1, 1, 0]
    assert table.seconds_observed.tolist() == pytest.approx([12] * 3)
    assert table.time_fraction.tolist() == pytest.approx([2 / 12, 2 / 12, 0], abs=0.02)


@pytest.mark.parametrize("inputs", [("close", "v"), ("close", "v", "wide")])
def test_close_up_does_not_hide_the_looks_of_a_wide_view(directory, tmp_path, inputs):
    wide, metadata = mien.load(directory).tracks, InputMetadata(input_digest="0", warnings=[])
    cameras = {"close": (wide.keeping(wide.face_id == 0), "Ann"), "wide": (wide, "Ann,Ben,Cy")}
    for name in cameras.keys() & inputs:
        tracks, names = cameras[name]
        result = build_analysis(tmp_path / f"{name}.mp4", Settings(names=names), tracks, metadata)
        result.save(tmp_path / "out" / name)
    sheet = tmp_path / "sheet.csv"
    sheet.write_text("input,session,offset\n" + "".join(f"{name},s,0\n" for name in inputs))
    table = mien.rates(tmp_path / "out", recordings=sheet).query("person == 'Ann'")
    table = table.set_index("trial_type").loc[["look_at_person", "mutual_gaze", "look_away"]]
    assert table["count"].tolist() == [1, 1, 1]
    assert table.seconds_observed.tolist() == pytest.approx([12] * 3)
    follows = mien.follows(tmp_path / "out", "look_at_person", "look_away", recordings=sheet)
    assert follows.query("leader == 'Ann'").events.tolist() == [1, 1]


def test_single_face_has_no_rate_of_looks_at_a_person(tmp_path):
    factories.make_analysis(tmp_path / "v.mp4", mien.Events(), face_count=1).save(tmp_path / "out")
    counts = mien.rates(tmp_path / "out").set_index("trial_type")["count"]
    assert counts[["look_at_person", "mutual_gaze"]].isna().all() and counts["look_away"] == 0


def test_targets_follow_identity_edits(directory):
    editor, tracks = Editor(directory), mien.load(directory).tracks
    editor.apply_edit(lambda state: operations.name_face(state, tracks, 1, "Bo"))
    editor.apply_edit(lambda state: operations.discard_face(state, tracks, 2))
    assert list_targets(directory) == [("Ann", "Bo"), ("Bo", "Ann"), ("Bo", None)]


def test_target_that_is_corrected_in_the_table_is_kept(directory):
    table = pd.read_csv(directory / "events.tsv", sep="\t")
    table.loc[table.target == "Cy", "target"] = "a toy"
    table.to_csv(directory / "events.tsv", sep="\t", index=False)
    mien.export(directory)
    assert [target for _, target in list_targets(directory)] == ["Ben", "Ann", "a toy"]
    header = (directory / "events.tsv").read_text().splitlines()[0].split("\t")
    assert header.count("target") == 1


def test_shared_targets_are_pseudonyms(directory, tmp_path):
    mien.share(directory, tmp_path / "shared")
    table = pd.read_csv(tmp_path / "shared/recording1/events.tsv", sep="\t").dropna(subset="target")
    assert table.target.str.fullmatch(r"person\d").all()
    assert table.target.tolist()[:2] == table.person.tolist()[1::-1]


def test_frown_that_was_coded_before_it_was_detectable_keeps_its_rate(tmp_path):
    events = mien.Events([mien.Event(1, 1, "frown", 0, 0.9)])
    result = factories.make_analysis(tmp_path / "v.mp4", events, face_count=1)
    replace(result, summary=result.summary | {"mien_version": "0.2.0"}).save(tmp_path / "out")
    rates = mien.rates(tmp_path / "out").set_index("trial_type")
    assert rates.per_minute["frown"] == pytest.approx(60 / 4.5, abs=0.01)
