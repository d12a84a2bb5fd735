"""Edit a result. Each edit is appended to the annotation log, and the views are refreshed later."""

import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from msgspec import structs

from mien.annotation.diff import diff_changes, list_changed_events
from mien.annotation.log import AnnotationLog, Record, RecordKind, SetEvent, StartCoding
from mien.annotation.operations import InvalidEditError, validate_events
from mien.annotation.replay import View, update_context
from mien.annotation.requests import StepRequest, UndoRequest, select_step_target
from mien.annotation.state import ReviewState, normalize_coder_name
from mien.core.errors import MienError, report_read_errors
from mien.core.events import Events
from mien.core.settings import PathLike, check_names
from mien.core.summary import Summary
from mien.core.tracks import Tracks
from mien.io.elan import CONFIGURATION_FILE
from mien.io.files import get_relative_path, make_absolute
from mien.storage import corpus_table
from mien.storage.analysis import Analysis
from mien.storage.derived_files import encode_json, refresh_derived_files
from mien.storage.directory import (
    COMMAND,
    EXPORT_FILES,
    SUMMARY_FILE,
    TRACKS_FILE,
    compute_fingerprint,
    list_editable_files,
    read_summary,
)
from mien.storage.imports import import_edits
from mien.storage.live_log import recover_session
from mien.storage.log_files import LogWriter, get_log_sizes
from mien.storage.manifest import Manifest, begin_transaction, lock_directory
from mien.storage.snapshot import ReadOptions, Snapshot, compute_editable_digests

MAX_ATTEMPTS = 20


class Editor:
    """A result directory that is open for editing. Several can be open at once, on any machine.

    Edits made in a spreadsheet or in ELAN are imported first, as `options` specify.
    """

    def __init__(self, directory: PathLike, options: ReadOptions | None = None) -> None:
        self.directory = Path(directory).resolve()
        self.backups: list[Path] = []  # the history's copies of edited files that were replaced
        self._lock, self._writer = threading.RLock(), LogWriter(self.directory)
        self._session_id = uuid4().hex[:8]
        self._reason: str | None = None
        recover_session(self.directory)
        self._file_statuses: object = None
        self.snapshot = import_edits(self.directory, options or ReadOptions())

    @property
    def review(self) -> ReviewState:
        """The events and all other annotations."""
        return self.snapshot.view.review

    @property
    def tracks(self) -> Tracks:
        """The tracks, with the identity edits applied."""
        return self.snapshot.view.tracks

    @property
    def summary(self) -> Summary:
        """The content of `summary.json`, once the views are refreshed."""
        return self.snapshot.summary

    @property
    def result(self) -> Analysis:
        """The result, as `mien.load` returns it."""
        return Analysis(**vars(self.snapshot.result))

    def read_detections(self) -> Events:
        """Return the detected events, with the identity edits applied."""
        return self.snapshot.view.detected_events

    def import_changes(self) -> bool:
        """Load what other programs changed in the directory. Return whether there was anything."""
        with self._lock:
            old_revision = self.summary.revision
            if not self._revalidate_snapshot():
                self.snapshot = import_edits(self.directory, ReadOptions())
            return self.summary.revision != old_revision

    def apply_edit(
        self,
        edit: Callable[[ReviewState], ReviewState],
        coder: str | None = None,
        request_id: str | None = None,
    ) -> ReviewState:
        """Apply `edit` to the latest state, store the difference, and return the new state.

        The edit goes on the undo stack of `coder`. A `request_id` that is in the log is ignored.
        """
        with self._begin_edit() as old:
            if request_id and old.log.find_request(request_id):
                return self.review
            view, state = old.view, edit(old.view.review)
            _validate_state(view, state, self.directory)
            operations, state = diff_changes(view.review, state, view.locator, view.detected_events)
            record = Record(kind="edit", coder=coder, operations=operations)
            if operations:
                log = self._append_record(record, request_id)
                is_incremental = all(isinstance(item, SetEvent) for item in operations)
                self._set_log(log, _update_view(view, state) if is_incremental else None)
            return self.review

    def apply_step(self, request: StepRequest, coder: str | None = None) -> None:
        """Undo or redo the edit of `coder` that `request` selects."""
        kind: RecordKind = "undo" if isinstance(request, UndoRequest) else "redo"
        with self._begin_edit() as old:
            if old.log.find_request(request.request_id):
                return
            if not (record_id := select_step_target(old.log, request, coder)):
                raise InvalidEditError(f"this tab has nothing to {kind}")
            disabled, enabled = ([record_id], []) if kind == "undo" else ([], [record_id])
            record = Record(kind=kind, coder=coder, disabled=disabled, enabled=enabled)
            self._set_log(self._append_record(record, request.request_id))

    def start_coding(self, coder: str, is_blank: bool) -> None:
        """Start the coding of a second `coder`, unless it exists. No undo removes it."""
        with self._begin_edit() as old:
            if normalize_coder_name(coder, old.view.review.coders) not in old.view.review.coders:
                record = Record(kind="import", operations=[StartCoding(coder, is_blank)])
                self._set_log(self._append_record(record, None))

    def update_log(self, update: Callable[[AnnotationLog], AnnotationLog], reason: str) -> None:
        """Store the records that `update` adds to the log. `reason` labels the next version."""
        with self._begin_edit() as old:
            log = update(old.log)
            self._writer.append_records(
                item for key, item in log.records.items() if key not in old.log.records
            )
            self._set_log(log)
            self._reason = reason

    def relink_input(self, source: PathLike) -> None:
        """Record `source` as the input's new path. Raises if the file there is a different one."""
        source = make_absolute(Path(source))
        if compute_fingerprint(source) != (self.summary.input_digest or "none"):
            raise MienError(f"{source}: is missing, or is not the file that was analysed")
        self._set_input(input=source.name, source=get_relative_path(source, self.directory))

    def unlink_input(self) -> None:
        """Record that another recording now has the input's path."""
        self._set_input(input_replaced=True)

    def refresh_files(
        self,
        exports: Collection[str] = (),
        overwrite: bool = False,
        redraw_overlay: bool = False,
        update_corpus: bool = True,
    ) -> None:
        """Update the views and the corpus table, and add `exports`, without blocking edits.

        A file that is locked by another program, or is edited while `overwrite` is not set, is
        skipped. Its error is raised after the other files are written.
        """
        with self._lock:
            self._file_statuses = None  # compare the contents, as timestamps can be coarse
            self.import_changes()
            snapshot, reason, self._reason = self.snapshot, self._reason, None
        version = (reason, None) if reason else ("edited in review", self._session_id)
        backups, errors = refresh_derived_files(
            snapshot, exports, overwrite, redraw_overlay, version
        )
        self.backups += backups
        if update_corpus:
            corpus_table.update_parent_table(self.directory, overwrite)
        if errors:
            raise errors[0]

    def _append_record(self, record: Record, request_id: str | None) -> AnnotationLog:
        context = {
            "analysis": self.snapshot.detections.key,
            "input_digest": self.summary.input_digest,
        }
        record = structs.replace(record, request_ids=[request_id] if request_id else [], **context)
        log = self.snapshot.log.extend(record)
        self._writer.append_records(log.records[key] for key in log.heads)
        return log

    def _set_log(self, log: AnnotationLog, view: View | None = None) -> None:
        # Another machine's file may have just arrived, so take only the size of this writer's.
        log_sizes = {**self.snapshot.log_sizes, **self._writer.sizes}
        self.snapshot = replace(self.snapshot.with_log(log, view), log_sizes=log_sizes)

    def _revalidate_snapshot(self) -> bool:
        """Return whether the snapshot is still current. Views that mien rewrote are no change."""
        directory, snapshot = self.directory, self.snapshot
        if get_log_sizes(directory) != snapshot.log_sizes:
            return False
        with report_read_errors(directory):
            names = [*list_editable_files(directory, snapshot.summary), SUMMARY_FILE, TRACKS_FILE]
            statuses = [path.stat() for path in map(directory.joinpath, names) if path.exists()]
        file_statuses = [(item.st_ino, item.st_mtime_ns, item.st_size) for item in statuses]
        if file_statuses == self._file_statuses:
            return True
        manifest, summary = Manifest.read(directory), read_summary(directory)
        if not summary or _get_provenance(summary) != _get_provenance(snapshot.summary):
            return False
        if manifest.get_digest(TRACKS_FILE) != snapshot.manifest.get_digest(TRACKS_FILE):
            return False
        digests = compute_editable_digests(directory, summary)
        for name, digest in digests.items():
            if digest not in (snapshot.digests.get(name), manifest.get_digest(name)):
                return False
        self.snapshot = replace(
            snapshot, manifest=manifest, stored_summary=summary, digests=digests
        )
        self._file_statuses = file_statuses
        return True

    @contextmanager
    def _begin_edit(self) -> Iterator[Snapshot]:
        """Lock the directory, and yield a snapshot with no pending edits."""
        with self._lock:
            for _ in range(MAX_ATTEMPTS):
                if not (self.directory / SUMMARY_FILE).exists():
                    raise MienError(f"{self.directory}: no longer holds results")
                with lock_directory(self.directory):
                    if self._revalidate_snapshot():
                        yield self.snapshot
                        return
                self.snapshot = import_edits(self.directory, ReadOptions())
            raise MienError(f"{self.directory}: keeps changing; is another program writing there?")

    def _set_input(self, input_replaced: bool = False, **location: str) -> None:
        with begin_transaction(self.directory) as transaction, self._begin_edit() as old:
            summary = structs.replace(old.stored_summary, input_replaced=input_replaced, **location)
            if summary == old.stored_summary:
                return
            (transaction.path / SUMMARY_FILE).write_bytes(encode_json(summary.to_dict()))
            manifest, removals = Manifest.read(self.directory), []
            stale_groups = {"events", "links", *manifest.metadata.stale}
            if summary.stem != old.summary.stem:
                removals = _stage_renamed_files(old, summary, transaction.path)
                stale_groups.add("tracks")
            manifest.metadata.stale = sorted(stale_groups)
            transaction.compute_digests(fsync=True)
            transaction.commit(manifest, COMMAND, removals)
        self.import_changes()


def _get_provenance(summary: Summary) -> Summary:
    """Return `summary` without the fields that annotations change."""
    return structs.replace(summary, faces=[], corrected=False, revision=None, identities=None)


def _validate_state(view: View, state: ReviewState, directory: Path) -> None:
    old = view.review
    check_names([*state.names.values()])
    if state.reassignments[: len(old.reassignments)] != old.reassignments:
        raise InvalidEditError("an edit cannot remove a reassignment; undo it instead")
    for coder, (events, checked) in state.codings.items():
        old_events, old_checked = old.get_coding(coder)
        if events is not old_events:
            added = list_changed_events(old_events, events)[1]
            validate_events(added, view.tracks, directory, lambda: view.detected_events)
        for start, end, face_id, _ in {*checked} - {*old_checked}:
            if not start < end or face_id not in (None, *view.tracks.people):
                interval = f"the checked interval from {start:g} to {end:g} s for face {face_id}"
                raise MienError(f"{directory}: {interval} is empty, or has no such face")


def _update_view(view: View, state: ReviewState) -> View:
    """Return what `build_view` would after edits of events only, without replaying the log."""
    for coder, coding in state.codings.items():
        events = update_context(coding.events, view.review.get_coding(coder).events, view.tracks)
        state = state.with_coding(coder, coding._replace(events=events))
    return view._replace(review=state)


def _stage_renamed_files(old: Snapshot, summary: Summary, staging_path: Path) -> list[str]:
    """Stage the files that are named after the input under its new name. Return their old names."""
    old_names = []
    for pattern in ("{stem}.eaf", CONFIGURATION_FILE, EXPORT_FILES["textgrid"]):
        name, new_name = (pattern.format(stem=item.stem) for item in (old.summary, summary))
        is_user_file = name != old.elan_name and old.manifest.is_edited(name)
        if (old.directory / name).is_file() and not is_user_file:
            shutil.copyfile(old.directory / name, staging_path / new_name)
            old_names.append(name)
    return old_names
