"""Concurrent writers, killed writers, and simulated Windows file locking."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import factories

import mien
from mien.core.events import Events
from mien.io import files
from mien.io.elan import read_elan_tiers
from mien.storage import manifest
from mien.storage.corpus_table import list_result_directories
from mien.storage.directory import has_stale_files
from mien.storage.editor import Editor
from mien.storage.live_log import LOG_FILE, SessionLog

WRITER_SCRIPT = """
import sys, dataclasses, mien
from mien.storage.editor import Editor
editor = Editor(sys.argv[1])
for number in range(10):
    new = mien.Events([mien.Event(number / 4, 0.1, sys.argv[2], 0, 1.0, review="added")])
    editor.apply_edit(lambda state: dataclasses.replace(state, events=state.events + new))
editor.refresh_files()
"""


@pytest.fixture
def directory(tmp_path):
    factories.make_analysis(tmp_path / "v.mp4").save(tmp_path / "out", exports="boris")
    return tmp_path / "out"


@pytest.fixture
def locked_names(monkeypatch):
    """The names of files that can be neither moved nor replaced, as while Excel has them open."""
    names, original_replace = set(), Path.replace

    def replace_unless_locked(source, target):
        if Path(target).name in names and Path(target).exists():
            raise PermissionError(13, "The process cannot access the file")
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    monkeypatch.setattr(files, "_RETRY_DELAYS", ())
    return names


def drop_first_event(state):
    return replace(state, events=state.events[1:])


def test_locked_table_aborts_a_write_before_any_change(directory, locked_names):
    old_contents, editor = factories.read_directory(directory), Editor(directory)
    locked_names.add("events.tsv")
    with pytest.raises(mien.MienError, match=r"events\.tsv: is open in another program"):
        factories.make_analysis(directory.parent / "v.mp4", Events()).save(directory)
    assert factories.read_directory(directory) == old_contents and len(editor.review.events) == 4
    assert len(editor.apply_edit(drop_first_event).events) == 3


def test_locked_table_can_be_exported(directory, locked_names):
    path = directory / "events.tsv"
    path.write_text(path.read_text().replace("\tnod\t", "\ttilt\t"))
    locked_names.add("events.tsv")
    assert mien.export(directory).result.events.of_kind("tilt")


def test_locked_export_does_not_block_other_files(directory, locked_names):
    editor = Editor(directory)
    editor.apply_edit(drop_first_event)
    locked_names.add("boris.xlsx")
    with pytest.raises(mien.MienError, match=r"boris\.xlsx: is open"):
        editor.refresh_files()
    assert has_stale_files(directory) and read_elan_tiers(directory / "v.eaf")["face0_blink"] == []
    locked_names.clear()
    editor.refresh_files()
    assert not has_stale_files(directory) and len(pd.read_excel(directory / "boris.xlsx")) == 6


def test_locked_corpus_table_loses_no_result(tmp_path, locked_names):
    mien.analyze_all(factories.write_openface(tmp_path / "a.csv"), tmp_path / "out")
    locked_names.add("corpus.tsv")
    corpus = mien.analyze_all(
        factories.write_openface(tmp_path / "b.csv", "shake"), tmp_path / "out"
    )
    assert (
        "corpus.tsv: is open" in corpus.error_messages[0] and mien.load(tmp_path / "out/b").events
    )


def test_directories_are_created_with_default_permissions(tmp_path, monkeypatch):
    modes, mkdir = set(), os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode=0o777: modes.add(mode) or mkdir(path, mode))
    factories.make_analysis(tmp_path / "v.mp4").save(tmp_path / "out")
    Editor(tmp_path / "out").apply_edit(drop_first_event)
    with files.write_file_atomically(tmp_path / "one.txt") as path:
        path.touch()
    assert modes == {0o777}


def test_no_file_uses_the_locale_encoding(tmp_path):
    source = factories.write_openface(tmp_path / "José 頷き/Zoë.csv")
    script = (
        "import mien, sys, warnings; out = sys.argv[2];"
        "warnings.filterwarnings('error', category=EncodingWarning, module='mien');"
        "warnings.filterwarnings('ignore', module='mien.io.event_files');"  # it writes only ASCII
        "corpus = mien.analyze_all(sys.argv[1], out, names='Đặng', exports='textgrid,boris');"
        "assert not corpus.error_messages, corpus.error_messages; mien.restore(out + '/Zoë', 0)"
    )
    command = [sys.executable, "-X", "warn_default_encoding", "-c", script]
    subprocess.run([*command, source, source.with_name("né")], check=True)
    assert mien.load(source.with_name("né") / "Zoë").events[0].person == "Đặng"


def test_editors_in_several_processes_lose_no_edit(directory):
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, directory, name]) for name in "abc"
    ]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    counts = mien.export(directory).result.summary["faces"][0]["counts"]
    assert [counts[name] for name in "abc"] == [10, 10, 10]


def test_lock_timeout_raises_an_error(directory, monkeypatch):
    monkeypatch.setattr(manifest, "LOCK_TIMEOUT_SECONDS", 0.05)
    script = "import sys, time; from pathlib import Path\n"
    script += "from mien.storage.manifest import lock_directory\n"
    script += "with lock_directory(Path(sys.argv[1])): print(flush=True); time.sleep(60)"
    with subprocess.Popen(
        [sys.executable, "-c", script, directory], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        with pytest.raises(mien.MienError, match="another mien process has locked it"):
            mien.export(directory)
        process.kill()
    assert mien.export(directory).result.events


def test_log_of_killed_session_is_recovered(tmp_path):
    expected = factories.make_analysis(tmp_path / "v.mp4")
    session = SessionLog(tmp_path / "running", expected.source, expected.summary_record)
    for second in range(4):
        rows = expected.tracks[np.flatnonzero(expected.tracks.time // 1 == second)]
        session.append_rows(rows, [event for event in expected.events if event.end // 1 == second])
    with pytest.raises(mien.MienError, match="still running"):
        mien.load(session.directory)
    (tmp_path / "killed").mkdir()
    (tmp_path / "killed" / LOG_FILE).write_bytes((session.directory / LOG_FILE).read_bytes()[:-100])
    assert list_result_directories(tmp_path) == [tmp_path / "killed"]
    result = mien.load(tmp_path / "killed")
    assert [event.trial_type for event in result.events] == ["blink", "nod", "blink"]
    assert result.summary["frames"] == 90 and "cut off" in result.summary["warnings"][0]
    np.testing.assert_array_equal(result.tracks.points, expected.tracks.points[:180])
    session.save_result(expected)
    assert len(mien.load(session.directory).events) == 4 and not list(
        tmp_path.glob(f"*/{LOG_FILE}")
    )
