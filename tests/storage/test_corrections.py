"""Loading results, and preserving a user's corrections."""

import json
import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pympi
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import factories

import mien
from mien.core.intervals import Interval
from mien.io.codings import read_events
from mien.io.elan import read_elan_tiers
from mien.io.event_files import EventTableEncoder
from mien.io.track_files import load_tracks, read_tracks_csv
from mien.storage.manifest import write_directory_atomically

READERS = {
    "events.tsv": read_events,
    "v.eaf": read_elan_tiers,
    "tracks.csv": read_tracks_csv,
    "tracks.npz": load_tracks,
}
random_bytes = st.binary(max_size=6) | st.text('0-9e.,:\t\n"<>/', max_size=6).map(str.encode)


def write_events(events, path):
    path.write_bytes(EventTableEncoder().encode(events))


@pytest.fixture
def directory(tmp_path):
    factories.make_analysis(tmp_path / "v.mp4").save(tmp_path / "out", exports=["textgrid"])
    return tmp_path / "out"


def edit_table(directory):
    path = directory / "events.tsv"
    path.write_text(path.read_text().replace("\tnod\t", "\ttilt\t"))
    return path.read_bytes()


def edit_elan(directory):
    document = pympi.Eaf(str(directory / "v.eaf"))
    for tier in ("face0_nod", "face1_blink"):
        document.remove_all_annotations_from_tier(tier)
    document.add_annotation("face0_nod", 1100, 2000, "nod")
    document.add_annotation("face0_tilt", 3000, 3500)
    document.add_tier("speech")
    document.add_annotation("speech", 0, 900, "hello")
    (directory / "v.eaf").unlink()
    document.to_file(str(directory / "v.eaf"))
    return (directory / "v.eaf").read_bytes()


def get_records(events):
    return [event.record() for event in events]


def test_result_loads_as_it_was_saved(directory):
    expected, loaded = factories.make_analysis(directory.parent / "v.mp4"), mien.load(directory)
    assert (
        get_records(loaded.events) == get_records(expected.events)
        and loaded.source == expected.source.resolve()
    )
    pd.testing.assert_frame_equal(
        loaded.tracks.table, expected.tracks.table, check_dtype=False, atol=1e-3
    )
    assert loaded.faces[["face_id", "blink_count", "nod_count"]].values.tolist() == [
        [0, 1, 1],
        [1, 1, 0],
    ]
    pose = loaded.plot(1, 3, face_id=1).axes[1]
    assert pose.get_xlim() == (1, 3) and np.nanmax(pose.lines[1].get_ydata()) == pytest.approx(20)


def test_table_corrections_update_every_file(directory):
    edited_bytes = edit_table(directory)
    mien.export(directory, "boris")
    assert (directory / "history/0001/events.tsv").read_bytes() == edited_bytes
    assert read_elan_tiers(directory / "v.eaf")["face0_tilt"] == [Interval(1.0, 2.2, label="tilt")]
    assert 'text = "tilt"' in (directory / "v.TextGrid").read_text()
    assert "nod" not in set(pd.read_excel(directory / "boris.xlsx").code)
    assert json.loads((directory / "summary.json").read_text())["faces"][0]["counts"]["tilt"] == 1


def test_elan_corrections_update_the_table(directory):
    edited_bytes = edit_elan(directory)
    for _ in range(2):
        assert mien.export(directory).copies == []
        table = pd.read_csv(directory / "events.tsv", sep="\t", keep_default_na=False)
        assert table[["onset", "trial_type", "review", "amplitude"]].values.tolist() == [
            [0.5, "blink", "n/a", "n/a"],
            [1.1, "nod", "edited", "9.0"],
            [2.5, "rejected_blink", "rejected", "n/a"],
            [3.0, "tilt", "added", "n/a"],
            [3.0, "shake", "n/a", "12.0"],
        ]
    assert (directory / "v.eaf").read_bytes() == edited_bytes


def test_later_edit_wins_and_earlier_file_is_backed_up(directory):
    edited_bytes = edit_elan(directory)
    mien.export(directory)
    edit_table(directory)
    assert edited_bytes in [copy.read_bytes() for copy in mien.export(directory).copies]
    assert read_elan_tiers(directory / "v.eaf")["face0_nod"] == []


def test_edits_of_one_event_in_two_files_are_merged(directory):
    edit_table(directory)
    edit_elan(directory)
    tilts = mien.export(directory).result.events.of_kind("tilt")
    assert [(event.onset, event.review) for event in tilts] == [(1.1, "edited"), (3.0, "added")]


def test_selected_file_supersedes_the_other(directory):
    table = edit_table(directory)
    edit_elan(directory)
    copies = mien.export(directory, events=directory / "v.eaf").copies
    assert [copy.read_bytes() for copy in copies] == [table]
    assert mien.load(directory).events.of_kind("nod")[0].onset == 1.1


@pytest.mark.parametrize("edit", [edit_table, edit_elan])
@pytest.mark.parametrize("is_exported", [False, True])
def test_new_analysis_keeps_corrections(directory, edit, is_exported):
    edit(directory)
    expected = [event for event in mien.load(directory).events if event.review]
    if is_exported:
        mien.export(directory)
    factories.make_analysis(directory.parent / "v.mp4", factories.EVENTS.shifted(0.02)).save(
        directory
    )
    events = mien.load(directory).events
    assert [event for event in events if event.review] == expected
    assert len(events) == 4 and events.of_kind("shake")[0].onset == 3.02


def test_imported_table_is_protected(directory, tmp_path, run_cli):
    rejected = replace(factories.EVENTS[0], review="rejected")
    write_events(mien.Events([*factories.EVENTS[1:], rejected]), tmp_path / "e.tsv")
    assert run_cli("export", directory, "--events", tmp_path / "e.tsv").returncode == 0
    (tmp_path / "e.tsv").unlink()
    factories.make_analysis(tmp_path / "v.mp4").save(directory)
    assert [event.onset for event in mien.load(directory).rejected] == [0.5]


def test_table_of_another_video_is_refused(directory, tmp_path):
    write_events(
        mien.Events(replace(event, onset=event.onset + 0.13) for event in factories.EVENTS),
        tmp_path / "e.tsv",
    )
    with pytest.raises(mien.MienError, match="another video"):
        mien.export(directory, events=tmp_path / "e.tsv")


def test_older_download_is_refused(directory, tmp_path):
    write_events(factories.EVENTS, tmp_path / "events.tsv")
    write_events(mien.Events(factories.EVENTS[1:]), tmp_path / "events (1).tsv")
    os.utime(tmp_path / "events.tsv", (1, 1))
    with pytest.raises(mien.MienError, match="later save"):
        mien.export(directory, events=tmp_path / "events.tsv")
    assert len(mien.export(directory, events=tmp_path / "events (1).tsv").result.events) == 3


def test_edited_export_is_skipped_and_others_are_updated(directory):
    (directory / "v.TextGrid").write_text("user text")
    edit_table(directory)
    with pytest.raises(mien.MienError, match=r"v\.TextGrid: was edited, so it was not updated"):
        mien.export(directory)
    assert (directory / "v.TextGrid").read_text() == "user text"
    assert read_elan_tiers(directory / "v.eaf")["face0_tilt"]
    copies = mien.export(directory, overwrite=True).copies
    assert [copy.read_text() for copy in copies] == ["user text"]


def test_second_import_backs_up_the_first(directory, tmp_path):
    for name, event in zip("ab", factories.EVENTS, strict=False):
        other_events = [item for item in factories.EVENTS if item is not event]
        write_events(
            mien.Events([*other_events, replace(event, review="rejected")]), tmp_path / name
        )
    mien.export(directory, events=tmp_path / "a")
    assert [
        event.onset for event in mien.export(directory, events=tmp_path / "b").result.rejected
    ] == [1.0]
    assert [event.onset for event in mien.restore(directory, 1).rejected] == [0.5]


def test_cli_lists_and_restores_history(directory, run_cli):
    edit_table(directory)
    mien.restore(directory, 0)
    lines = run_cli("history", directory).stdout.splitlines()
    assert len(lines) == 3 and lines[1].endswith("taken from events.tsv: 4 events")
    assert "1 tilt" in run_cli("history", directory, "--restore", 1).stdout
    assert read_elan_tiers(directory / "v.eaf")["face0_tilt"] == [Interval(1.0, 2.2, label="tilt")]
    process = run_cli("history", directory, "--restore", 9)
    assert process.returncode == 1 and "has no version 9" in process.stderr


def test_damaged_table_can_be_restored(directory):
    edit_table(directory)
    mien.export(directory)
    (directory / "events.tsv").write_bytes(b"PK\0\0")
    assert mien.restore(directory, 1).events.of_kind("tilt")
    assert b"PK\0\0" in [path.read_bytes() for path in directory.glob("history/*/events.tsv")]


def test_elan_file_of_another_video_is_refused(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.mp4").write_text(name)
        factories.make_analysis(tmp_path / f"{name}.mp4").save(tmp_path / name)
    with pytest.raises(mien.MienError, match="another video"):
        mien.export(tmp_path / "a", events=tmp_path / "b/b.eaf")
    shutil.copy(tmp_path / "b/b.eaf", tmp_path / "a/a.eaf")
    with pytest.raises(mien.MienError, match="another video"):
        mien.export(tmp_path / "a")


@pytest.mark.parametrize("name", ["face0_nod-cp", "face0_nod_anna"])
def test_tier_copied_in_elan_is_not_counted(directory, name):
    document = pympi.Eaf(str(directory / "v.eaf"))
    document.add_tier(name)
    document.add_annotation(name, 1050, 2200, "nod")
    factories.save_in_elan(document, directory / "v.eaf")
    result = mien.export(directory).result
    assert len(result.events) == 4 and not result.summary["corrected"]


def test_tier_renamed_in_elan_rejects_nothing(directory):
    path = directory / "v.eaf"
    path.write_text(path.read_text().replace('"face0_nod"', '"Nods"'))
    with pytest.raises(mien.MienError, match="the tier face0_nod is missing"):
        mien.export(directory)
    path.write_text(path.read_text().replace('"Nods"', '"face0_head"'))
    assert len(mien.export(directory).result.events) == 4


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("3.0\t0.75", "30.7\t0.75", "misread the decimal points"),
        ("0.5\t0.25", "-0.5\t0.25", "starts before the recording"),
        ("shake\t1", "shake\t5", "no such face"),
    ],
)
def test_invalid_event_is_refused(directory, old, new, cause):
    path = directory / "events.tsv"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(mien.MienError, match=cause):
        mien.export(directory)


@pytest.mark.parametrize("ignored_pattern", [".*", "mien.json"])
def test_copied_directory_is_not_marked_corrected(directory, ignored_pattern):
    ignore = shutil.ignore_patterns(ignored_pattern)
    copy = shutil.copytree(directory, directory.with_name("copy"), ignore=ignore)
    assert not mien.load(copy).summary["corrected"]
    factories.make_analysis(directory.parent / "v.mp4").save(copy)


def test_align_and_analyze_keep_each_others_files(directory):
    edit_table(directory)
    mien.export(directory)
    edited_bytes = (directory / "events.tsv").read_bytes()
    for name in ("old.npy", "transforms.npy"):
        with write_directory_atomically(directory, command="align") as staging_path:
            (staging_path / name).touch()
    assert (directory / "events.tsv").read_bytes() == edited_bytes and mien.load(directory).events
    factories.make_analysis(directory.parent / "v.mp4").save(directory, overwrite=True)
    assert [path.name for path in directory.glob("*.npy")] == ["transforms.npy"]


def test_tracks_round_trip_exactly_and_points_load_lazily(directory):
    saved = factories.make_analysis(directory.parent / "v.mp4")
    tracks = saved.tracks.with_curves({"voicing": np.sin(saved.tracks.time)})
    replace(saved, tracks=tracks).save(directory)
    loaded = mien.load(directory).tracks
    pd.testing.assert_frame_equal(loaded.table, tracks.table, check_exact=True)
    assert (loaded.stretch == tracks.stretch).all() and loaded.people == tracks.people
    np.testing.assert_array_equal(np.load(directory / "tracks.npz")["points"], tracks.points)
    factories.make_analysis(directory.parent / "v.mp4", seconds=6).save(directory)
    with pytest.raises(mien.MienError, match="load it again"):
        loaded.point_rows.load_points()


def test_loaded_result_can_be_pickled(directory):
    new_result = pickle.loads(pickle.dumps(mien.load(directory)))
    assert (
        get_records(new_result.found) == get_records(new_result.events)
        and new_result.tracks.points.shape[1] == 68
    )


def test_results_of_another_input_are_not_replaced(directory):
    with pytest.raises(mien.MienError, match="holds the results of"):
        factories.make_analysis(directory.parent / "w.mp4").save(directory)


@given(factories.event_lists)
def test_any_label_round_trips_as_text(tmp_path_factory, events):
    write_events(events, path := tmp_path_factory.getbasetemp() / "any.tsv")
    assert get_records(read_events(path)) == get_records(events)
    assert not any(
        label.startswith("=")
        for label in pd.read_csv(path, sep="\t", dtype=str, na_filter=False).trial_type
    )


@pytest.fixture(scope="module")
def small_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    result = factories.make_analysis(root / "v.mp4")
    replace(result, tracks=result.tracks[:4]).save(root / "out")
    return shutil.copytree(root / "out", root / "copy")


@pytest.mark.parametrize("name", READERS)
@given(st.floats(0, 1), st.integers(0, 40), random_bytes)
def test_damaged_file_is_read_or_named_in_the_error(
    small_directory, name, position, deleted_count, insertion
):
    read = READERS[name]
    content, path = (small_directory / name).read_bytes(), small_directory / f"damaged-{name}"
    offset = round(position * len(content))
    path.write_bytes(content[:offset] + insertion + content[offset + deleted_count :])
    try:
        assert len(read(path)) <= len(read(small_directory / name)) + insertion.count(b"\n")
    except mien.MienError as error:
        assert str(error).startswith(str(path))
