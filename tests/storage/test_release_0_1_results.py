"""Results that release 0.1 wrote open completely, with their corrections.

Never regenerate `release_0_1.tar.xz`. It has one clip's results four times: unedited, with the
nod relabelled in `events.tsv`, with edits in the ELAN file, and with those edits exported. The
absolute path in them was replaced with a fictitious one, and the manifests' digests updated.
"""

import tarfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pympi
import pytest
from support import factories

import mien
from mien.annotation import operations
from mien.core.events import Events
from mien.io.elan import read_elan_tiers
from mien.storage.editor import Editor

EXPECTED_LABELS = {
    "clip": ["blink", "nod", "blink"],
    "table": ["blink", "tilt", "blink"],
    "elan": ["blink", "blink", "shake"],
    "exported": ["blink", "blink", "shake"],
}


@pytest.fixture
def results(tmp_path):
    with tarfile.open(Path(__file__).with_name("release_0_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "results"


def list_labels(result):
    return [event.trial_type for event in factories.exclude_looks(result.events)]


@pytest.mark.parametrize("name", EXPECTED_LABELS)
def test_result_loads_and_is_migrated_on_export(results, name):
    directory, old_contents = results / name, factories.read_directory(results)
    tracks, result = pd.read_csv(directory / "tracks.csv"), mien.load(directory)
    assert (
        list_labels(result) == EXPECTED_LABELS[name]
        and factories.read_directory(results) == old_contents
    )
    assert bool(result.summary["corrected"]) == (name != "clip")
    assert result.events[0].depth == 0.8729 and result.faces.person.tolist() == ["face0"]
    mien.export(directory)
    result = mien.load(directory)
    assert list_labels(result) == EXPECTED_LABELS[name] and result.faces.blink_count.tolist() == [2]
    pd.testing.assert_frame_equal(result.tracks.table, tracks, check_dtype=False, atol=1e-3)
    assert ("words" in read_elan_tiers(directory / "clip.eaf")) == (name in ("elan", "exported"))
    assert not any(b"someone" in path.read_bytes() for path in directory.glob("*.*"))
    assert bool(mien.history(directory)) == (name != "clip")


@pytest.mark.parametrize("name", ["table", "elan", "exported"])
def test_repeated_analysis_keeps_corrections(results, name):
    directory = (results / name).rename(results.with_name("out"))
    (directory.parent / "new").mkdir()
    directory = directory.rename(directory.parent / "new/clip")
    assert not mien.analyze_all(results.with_name("clip.mp4"), directory.parent).failures
    assert list_labels(mien.load(directory)) == EXPECTED_LABELS[name]


def test_result_without_manifest_is_not_marked_corrected(results):
    for name in ("clip", "table"):
        (results / name / ".mien.json").unlink()
    assert not mien.load(results / "clip").summary["corrected"]
    assert not mien.export(results / "clip").result.summary["corrected"]
    with pytest.raises(mien.MienError, match="choose one"):
        mien.load(results / "table")


def test_outdated_elan_document_does_not_undo_edits(results):
    directory = results / "clip"
    document, editor = pympi.Eaf(str(directory / "clip.eaf")), Editor(directory)
    rejected = replace(editor.review.events[0], review="rejected")
    editor.apply_edit(lambda state: replace(state, events=state.events[1:] + Events([rejected])))
    editor.apply_edit(lambda state: operations.name_face(state, editor.tracks, 0, "Ana"))
    editor.refresh_files()
    document.add_annotation("face0_shake", 2300, 2500, "shake")
    factories.save_in_elan(document, directory / "clip.eaf")
    assert list_labels(mien.load(directory)) == ["nod", "blink", "shake"]
    assert list_labels(mien.restore(directory, 0)) == EXPECTED_LABELS["clip"]
