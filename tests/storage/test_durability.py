"""No sequence of commands, edits and crashes loses a correction.

Each correction is an event with a unique label. To simulate a crash, the command runs in a
forked process, which exits without cleanup just before its nth file system operation.
"""

import os
import re
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from dataclasses import replace
from math import nan
from pathlib import Path

import pympi
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support import factories

import mien
from mien.annotation import operations
from mien.core.events import Event, Events
from mien.storage.editor import Editor
from mien.storage.manifest import (
    finish_pending_commit,
    has_pending_commit,
    write_directory_atomically,
)

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="crashes are simulated with fork")
crash_points = st.none() | st.integers(0, 60)
WRITE_AUDIT_EVENTS = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.copyfile"}


def run_command(command, operation_count):
    """Return whether `command` completes, if it crashes after `operation_count` writes."""
    if operation_count is None:
        with suppress(mien.MienError):
            command()
            return True
        return False
    if (process_id := os.fork()) == 0:
        remaining, status = [operation_count], 2

        def count_operation(event, _):
            if event in WRITE_AUDIT_EVENTS:
                remaining[0] -= 1
                if remaining[0] < 0:
                    os._exit(1)

        sys.addaudithook(count_operation)
        try:
            status = 0 if run_command(command, None) else 1
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    assert status in (0, 1), "the command crashed"
    return status == 0


def find_labels(text):
    return set(re.findall(r"mark\d+x", text))


class ResultStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.source, self.output = factories.write_openface(self.root / "v.csv"), self.root / "out"
        self.directory = self.output / "v"
        mien.analyze_all(self.source, self.output)
        self.editor = Editor(self.directory)
        self.event_count = 0
        self.all_labels = set()  # every correction that was saved
        self.expected_labels = set()  # those that no command was asked to replace
        self.open_table = self.open_document = None
        self.warning_filter = warnings.catch_warnings(action="ignore")
        self.warning_filter.__enter__()

    def teardown(self):
        self.warning_filter.__exit__(None, None, None)
        shutil.rmtree(self.root)

    def make_event(self):
        self.event_count += 1
        return Event(
            self.event_count / 20, 0.04, f"mark{self.event_count}x", 0, nan, review="added"
        )

    def record_label(self, label):
        self.all_labels.add(label)
        self.expected_labels.add(label)

    def load_labels(self):
        return {event.trial_type for event in mien.load(self.directory).events} & self.all_labels

    def reset_expected_labels(self):
        """A command was asked to replace the events, and may or may not have."""
        self.expected_labels, self.open_table, self.open_document = self.load_labels(), None, None

    @rule(crash_point=crash_points, reopen=st.booleans())
    def add_event(self, crash_point, reopen):
        event = self.make_event()

        def execute_command():
            editor = Editor(self.directory) if reopen else self.editor
            editor.apply_edit(lambda state: replace(state, events=state.events + Events([event])))

        if run_command(execute_command, crash_point):
            self.record_label(event.trial_type)
        else:
            assert crash_point is not None

    @rule(crash_point=crash_points)
    def rename_and_refresh(self, crash_point):
        def execute_command():
            tracks, name = self.editor.tracks, f"P{self.event_count}"
            self.editor.apply_edit(lambda state: operations.name_face(state, tracks, 0, name))
            self.editor.refresh_files()

        assert run_command(execute_command, crash_point) or crash_point is not None

    @rule()
    def open_in_a_spreadsheet(self):
        self.open_table = (self.directory / "events.tsv").read_text()

    @rule()
    def save_in_a_spreadsheet(self):
        path, event = self.directory / "events.tsv", self.make_event()
        text, self.open_table = self.open_table or path.read_text(), None
        was_interrupted = has_pending_commit(self.directory)
        path.write_text(f"{text}{event.onset}\t0.04\t{event.trial_type}\t0\n")
        self.record_label(event.trial_type)
        if was_interrupted:
            self.reset_expected_labels()

    @rule()
    def open_in_elan(self):
        self.open_document = pympi.Eaf(str(self.directory / "v.eaf"))

    @rule(stays_open=st.booleans())
    def save_in_elan(self, stays_open):
        document = self.open_document or pympi.Eaf(str(self.directory / "v.eaf"))
        event, was_interrupted = self.make_event(), has_pending_commit(self.directory)
        start = round(event.onset * 1000)
        document.add_annotation("face0_tilt", start, start + 40, event.trial_type)
        factories.save_in_elan(document, self.directory / "v.eaf")
        self.record_label(event.trial_type)
        self.open_document = document if stays_open else None
        if was_interrupted:
            self.reset_expected_labels()

    @rule(crash_point=crash_points)
    def export_result(self, crash_point):
        is_complete = run_command(lambda: mien.export(self.directory, "textgrid"), crash_point)
        assert is_complete or crash_point is not None
        if crash_point is None:
            for name in ("events.tsv", "v.eaf", "v.TextGrid", "../corpus.tsv"):
                assert self.expected_labels <= find_labels((self.directory / name).read_text())

    @rule(crash_point=crash_points)
    def import_table(self, crash_point):
        event, path = self.make_event(), self.root / "download.tsv"
        path.write_text(f"onset\tduration\ttrial_type\n{event.onset}\t0.04\t{event.trial_type}\n")
        if run_command(lambda: mien.export(self.directory, events=path), crash_point):
            self.record_label(event.trial_type)
        self.reset_expected_labels()

    @rule(crash_point=crash_points, min_score=st.sampled_from([None, 0.3]), overwrite=st.booleans())
    def repeat_analysis(self, crash_point, min_score, overwrite):
        options = {"min_score": min_score, "overwrite": overwrite}
        run_command(lambda: mien.analyze_all(self.source, self.output, **options), crash_point)

    @rule(crash_point=crash_points)
    def write_alignment(self, crash_point):
        def execute_command():
            with write_directory_atomically(
                self.directory, overwrite=True, command="align"
            ) as path:
                (path / "images.csv").write_text("index\n")

        run_command(execute_command, crash_point)

    @precondition(lambda self: self.all_labels)
    @rule(crash_point=crash_points, index=st.integers(0, 9))
    def restore_version(self, crash_point, index):
        numbers = [0, *(version.number for version in mien.history(self.directory))]
        run_command(
            lambda: mien.restore(self.directory, numbers[index % len(numbers)]), crash_point
        )
        self.reset_expected_labels()

    @rule()
    def load_result(self):
        finish_pending_commit(self.directory)
        assert self.expected_labels <= self.load_labels()

    @invariant()
    def check_corrections(self):
        versions = self.directory.glob("history/[0-9]*")
        roots = self.directory, self.directory / ".mien-commit", *versions
        paths = [root / name for root in roots for name in ("events.tsv", "v.eaf")]
        paths += self.directory.glob("annotations/*.jsonl")
        text = "".join(path.read_text() for path in paths if path.exists())
        assert self.all_labels <= find_labels(text)
        if not has_pending_commit(self.directory):  # the next step must recover a pending commit
            assert self.expected_labels <= self.load_labels()


TestResultStateMachine = ResultStateMachine.TestCase
TestResultStateMachine.settings = settings(
    max_examples=int(os.environ.get("MIEN_EXAMPLES", 12)),
    stateful_step_count=20,
    phases=[Phase.generate],
)
