"""Editing a result concurrently with other editors, spreadsheets and ELAN."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pympi
import pytest
from support import factories

import mien
from mien.annotation import operations
from mien.annotation.requests import UndoRequest
from mien.annotation.state import Coding
from mien.core.events import Event, Events
from mien.core.intervals import Interval
from mien.io.elan import read_document, read_elan_tiers
from mien.storage.corpus_table import write_corpus_table
from mien.storage.directory import has_stale_files
from mien.storage.editor import Editor


@pytest.fixture
def directory(tmp_path):
    factories.make_analysis(tmp_path / "v.mp4").save(tmp_path / "out/v", exports=["textgrid"])
    write_corpus_table(tmp_path / "out")
    return tmp_path / "out/v"


def make_addition(onset, label="nod", face_id=0, duration=0.2):
    event = Event(onset, duration, label, face_id, np.nan, review="added")
    return lambda state: replace(state, events=state.events + Events([event]))


def make_update(onset, **changes):
    def edit_state(state):
        events = (
            replace(item, **changes) if item.onset == onset else item for item in state.events
        )
        return replace(state, events=Events(events))

    return edit_state


def read_tsv(path):
    return pd.read_csv(path, sep="\t")


def load_onsets(directory, label):
    return [event.onset for event in mien.load(directory).events.of_kind(label)]


def test_edit_is_stored_at_once_and_derived_files_on_refresh(directory):
    editor = Editor(directory)
    editor.apply_edit(make_addition(3.2, "lip_press"))
    editor.apply_edit(make_update(0.5, review="rejected"))
    assert has_stale_files(directory)
    assert mien.load(directory).summary["faces"][0]["counts"]["lip_press"] == 1
    Editor(directory).refresh_files()  # as after a kill
    rows = read_tsv(directory / "events.tsv")
    assert rows.trial_type.tolist() == ["rejected_blink", "nod", "blink", "shake", "lip_press"]
    assert rows.person.tolist()[-1] == "face0" and rows.event_id.is_unique
    assert not has_stale_files(directory) and not editor.import_changes()
    assert read_elan_tiers(directory / "v.eaf")["face0_lip_press"] == [
        Interval(3.2, 3.4, label="lip_press")
    ]
    assert "lip_press" in (directory / "v.TextGrid").read_text()
    corpus = read_tsv(directory.parent / "corpus.tsv")
    assert corpus[["corrected", "blink_count", "lip_press_count"]].values.tolist() == [
        ["yes", 0, 1],
        ["yes", 1, 0],
    ]
    assert len(editor.read_detections()) == 4 and not any(
        event.review for event in editor.read_detections()
    )


def test_two_editors_keep_each_others_edits(directory):
    first_editor, second_editor = Editor(directory), Editor(directory)
    first_editor.apply_edit(make_addition(3.2))
    second_editor.apply_edit(make_addition(3.6))
    assert first_editor.import_changes() and load_onsets(directory, "nod") == [1.0, 3.2, 3.6]


def test_outdated_elan_document_does_not_undo_edits(directory):
    editor, document = Editor(directory), pympi.Eaf(str(directory / "v.eaf"))
    editor.apply_edit(make_addition(3.2))
    editor.refresh_files()
    document.add_annotation("face1_nod", 100, 300, "nod")
    document.add_tier("words")
    document.add_annotation("words", 0, 900, "hello")
    factories.save_in_elan(document, directory / "v.eaf")
    assert editor.import_changes() and load_onsets(directory, "nod") == [0.1, 1.0, 3.2]
    editor.apply_edit(make_addition(3.6))
    editor.refresh_files()
    tiers = read_elan_tiers(directory / "v.eaf")
    assert tiers["words"] == [Interval(0, 0.9, label="hello")] and len(tiers["face0_nod"]) == 3
    document.remove_all_annotations_from_tier("face1_nod")  # still the same window in ELAN
    factories.save_in_elan(document, directory / "v.eaf")
    assert load_onsets(directory, "nod") == [1.0, 3.2, 3.6]


def test_later_of_two_moves_wins_and_the_earlier_can_be_restored(directory):
    editor, document = Editor(directory), pympi.Eaf(str(directory / "v.eaf"))
    editor.apply_edit(make_update(1.0, duration=0.9, review="edited"))
    editor.refresh_files()
    document.remove_all_annotations_from_tier("face0_nod")
    document.add_annotation("face0_nod", 1200, 2200, "nod")
    factories.save_in_elan(document, directory / "v.eaf")
    assert editor.import_changes() and load_onsets(directory, "nod") == [1.2]
    [nod] = mien.restore(directory, 1).events.of_kind("nod")
    assert (nod.onset, nod.duration) == (1.0, 0.9)


def test_dependent_annotations_follow_their_event(directory):
    document = pympi.Eaf(str(directory / "v.eaf"))
    document.constraints = dict(document.CONSTRAINTS)
    document.add_linguistic_type("note", "Symbolic_Association", timealignable=False)
    for label, milliseconds in (("nod", 1500), ("blink", 600)):
        document.add_tier(f"face0_{label}_size", "note", parent=f"face0_{label}")
        document.add_ref_annotation(f"face0_{label}_size", f"face0_{label}", milliseconds, "big")
    factories.save_in_elan(document, directory / "v.eaf")
    editor = Editor(directory)
    assert len(editor.review.events) == 4
    editor.apply_edit(make_update(1.0, duration=0.9, review="edited"))
    editor.apply_edit(make_update(0.5, review="rejected"))
    editor.refresh_files()
    tiers = read_elan_tiers(directory / "v.eaf")
    assert (tiers["face0_nod_size"], tiers["face0_blink_size"]) == (
        [Interval(1.0, 1.9, label="big")],
        [],
    )
    assert pympi.Eaf(str(directory / "v.eaf")).get_annotation_data_for_tier("face1_shake")


@pytest.mark.parametrize(
    "edit",
    [make_addition(-1), make_addition(9), make_addition(1, face_id=7), make_addition(np.nan)],
)
def test_invalid_edit_changes_nothing(directory, edit):
    old_contents = factories.read_directory(directory)
    with pytest.raises(mien.MienError, match="the nod at"):
        Editor(directory).apply_edit(edit)
    assert factories.read_directory(directory) == old_contents


def test_speech_edits_update_event_context(directory):
    editor = Editor(directory)
    editor.apply_edit(make_addition(0.9, "speaking", duration=2))
    assert editor.review.events.of_kind("nod")[0].speaking == "yes"
    editor.apply_edit(make_update(0.9, review="rejected"))
    assert mien.load(directory).events.of_kind("nod")[0].speaking is None


def test_identity_edits_update_every_table(directory):
    editor = Editor(directory)
    coding = Coding(editor.read_detections(), (Interval(0, 4, 1),))
    editor.apply_edit(lambda state: state.with_coding("Ana", coding))
    editor.apply_edit(lambda state: operations.split_face(state, editor.tracks, 1, 2.9))
    editor.apply_edit(lambda state: operations.name_face(state, editor.tracks, 2, "=José"))
    editor.apply_edit(lambda state: operations.discard_face(state, editor.tracks, 0))
    editor.refresh_files()
    result = mien.load(directory)
    assert [(event.trial_type, event.person) for event in result.events] == [
        ("blink", "face1"),
        ("shake", "=José"),
    ]
    assert [event.face_id for event in result.coders["Ana"].events + result.found] == [1, 1, 2, 2]
    assert result.coders["Ana"].checked == (Interval(0, 2.9, 1), Interval(2.9, 4, 2))
    assert read_tsv(directory.parent / "corpus.tsv").person.tolist() == ["face1", "'=José"]
    assert set(pd.read_csv(directory / "tracks.csv").person.dropna()) == {"face1", "'=José"}
    assert read_document(directory / "v.eaf").participants["face2_shake"] == "=José"
    assert not (directory / "curves_face0.csv").exists()
    editor.apply_edit(lambda state: operations.merge_faces(state, editor.tracks, 2, 1))
    (face,) = mien.load(directory).summary["faces"]
    assert (face["person"], face["counts"]["shake"]) == ("=José", 1)
    assert face["seconds_seen"] == pytest.approx(4.5, abs=0.1)
    for _ in range(4):
        editor.apply_step(UndoRequest(f"undo {len(editor.snapshot.log.records)}"))
    assert mien.load(directory).tracks.face_ids == [0, 1] and len(mien.load(directory).events) == 4


def test_overlapping_faces_cannot_be_merged(directory):
    editor = Editor(directory)
    with pytest.raises(mien.MienError, match="two people"):
        operations.merge_faces(editor.review, editor.tracks, 0, 1)


def test_second_coding_is_protected_but_not_a_correction(directory, tmp_path):
    coding = Coding(Events([Event(1.1, 1, "nod", 0, np.nan, review="added")]), (Interval(0, 4),))
    Editor(directory).apply_edit(lambda state: state.with_coding("Ana", coding))
    assert not mien.export(directory).result.summary["corrected"]
    assert mien.compare(directory, directory / "coders/Ana.tsv").table.f1["nod"] == 1
    factories.make_analysis(tmp_path / "v.mp4", factories.EVENTS.shifted(0.1)).save(directory)
    events, checked = mien.load(directory).coders["Ana"]
    assert [event.onset for event in events] == [1.1] and checked == coding.checked


@pytest.mark.parametrize("name", ["", "../x", "a/b", "NUL", "com1.x", "x-", "a" * 41])
def test_coder_name_must_be_a_valid_file_name(directory, name):
    with pytest.raises(mien.MienError, match="coder's name"):
        Editor(directory).review.with_coding(name, Coding())


def test_outdated_table_does_not_undo_edits(directory, tmp_path):
    shutil.copy(directory / "events.tsv", tmp_path / "open.tsv")
    editor = Editor(directory)
    for onset in (3.2, 3.5, 3.8):
        editor.apply_edit(make_addition(onset))
        editor.refresh_files()
    assert [version.number for version in mien.history(directory)] == [1]
    (directory / "events.tsv").write_text(
        (tmp_path / "open.tsv").read_text().replace("shake", "tilt")
    )
    assert editor.import_changes()
    assert len(load_onsets(directory, "nod")) == 4 and load_onsets(directory, "tilt") == [3.0]
    assert not mien.restore(directory, 1).events.of_kind("tilt")
    assert mien.restore(directory, 2).events.of_kind("tilt")
    assert not mien.restore(directory, 0).summary["corrected"] and load_onsets(
        directory, "shake"
    ) == [3.0]
