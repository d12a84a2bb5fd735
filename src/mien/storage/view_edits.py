"""Import edited views, each as its difference from the revision that it was written from.

So a table that lay open during a review, or a sync program's conflicted copy, undoes nothing.
"""

import hashlib
import platform
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from mien.annotation import external_edits
from mien.annotation.detections import Detections
from mien.annotation.diff import diff_changes, list_changed_events
from mien.annotation.log import AnnotationLog, Record, ViewSource, parse_revision
from mien.annotation.operations import validate_events
from mien.annotation.replay import View, build_view
from mien.annotation.state import ReviewState, normalize_coder_name
from mien.annotation.table_edits import EditedTable, apply_table, read_edited_table
from mien.core.errors import MienError
from mien.core.summary import Summary
from mien.io.elan import read_document
from mien.io.track_files import load_detections, load_tracks
from mien.storage import history
from mien.storage.directory import EVENTS_FILE, TRACKS_FILE, get_original_name
from mien.storage.manifest import Manifest

REVISION_PROPERTY = "mien_revision"  # of an ELAN file
SYNC_ADVICE = "wait until they have synced, or run mien export --overwrite to continue without them"


def read_stored_detections(directory: Path) -> Detections:
    """Read the `tracks.npz` of a result, or of a version in its history."""
    return Detections(
        load_tracks(directory / TRACKS_FILE), load_detections(directory / TRACKS_FILE)
    )


class ViewImporter:
    """Extends `log` with the edits in the views of one result. It writes nothing."""

    def __init__(
        self, manifest: Manifest, summary: Summary, detections: Detections, log: AnnotationLog
    ) -> None:
        self.log, self._manifest, self._directory = log, manifest, manifest.directory
        self._summary, self._detections = summary, detections

    def import_view(self, name: str, digest: str, has_conflicts: bool) -> None:
        """Import the table or ELAN file `name`. With `has_conflicts`, it has several copies."""
        path, original_name = self._directory / name, get_original_name(name, self._summary)
        if path.suffix == ".eaf":
            document = read_document(path)
            if not (revision := document.properties.get(REVISION_PROPERTY)):
                self._import_legacy_document(path, digest)
                return

            def edit_state(view: View) -> ReviewState:
                arguments = document, path, view.review.events, self._summary
                return replace(view.review, events=external_edits.apply_elan_document(*arguments))

        else:
            table = read_edited_table(path)
            coder = None if original_name == EVENTS_FILE else Path(original_name).stem
            revision, edit_state = table.revision, partial(_apply_table, table, coder)
        replica = hashlib.sha256(ascii([platform.node(), self._directory.resolve()]).encode())
        source = ViewSource(name, revision or "", digest, replica.hexdigest()[:8])
        candidates = [
            (self._make_record(path, [source], detections, base_log, edit_state), base_log.heads)
            for detections, base_log in self._list_bases(source, has_conflicts)
        ]
        record, parents = min(candidates, key=lambda item: len(item[0].operations))
        if record.operations:
            self.log = self.log.extend(record, parents)

    def import_selected_file(self, path: Path, trusted: bool, superseded: list[ViewSource]) -> None:
        """Replace the main coding with the events in `path`, ignoring the `superseded` files."""
        trusted = trusted or path.parent == self._directory

        def edit_state(view: View) -> ReviewState:
            old_events = view.review.events
            if path.suffix.lower() == ".eaf":
                events = external_edits.import_elan_events(path, old_events, self._summary, trusted)
            else:
                events = read_edited_table(path).assign_faces(view.tracks)
            if not trusted:
                external_edits.check_selected_file(path, events, old_events + view.detected_events)
            return replace(view.review, events=events)

        record = self._make_record(path, superseded, self._detections, self.log, edit_state)
        self.log = self.log.extend(record)

    def _import_legacy_document(self, path: Path, digest: str) -> None:
        """Import an ELAN file that an earlier release wrote, whose base is in the file itself."""

        def edit_state(view: View) -> ReviewState:
            editions, events = self._manifest.metadata.elan_editions, view.review.events
            events = external_edits.merge_elan_edits(path, events, self._summary, editions, False)
            return replace(view.review, events=events)

        sources = [ViewSource(path.name, "", digest)]
        record = self._make_record(path, sources, self._detections, self.log, edit_state)
        if record.operations:
            self.log = self.log.extend(record)

    def _make_record(
        self,
        path: Path,
        sources: list[ViewSource],
        detections: Detections,
        base_log: AnnotationLog,
        edit_state: Callable[[View], ReviewState],
    ) -> Record:
        view = build_view(detections, base_log)
        state = edit_state(view)
        for coder, coding in state.codings.items():
            old_events = view.review.get_coding(coder).events
            added = list_changed_events(old_events, coding.events)[1]
            validate_events(added, view.tracks, path, lambda: old_events + view.detected_events)  # noqa: B023
        operations = diff_changes(view.review, state, view.locator, view.detected_events)[0]
        record = Record(kind="import", origin=path.name, operations=operations, sources=sources)
        return structs.replace(
            record, analysis=detections.key, input_digest=self._summary.input_digest
        )

    def _list_bases(
        self, source: ViewSource, has_conflicts: bool
    ) -> Iterator[tuple[Detections, AnnotationLog]]:
        """Yield each analysis and log from which a view may have been written."""
        analysis_key, heads = parse_revision(source.revision)
        if self.log.find_missing(heads):
            problem = "shows annotations that are not in the annotations directory"
            raise MienError(f"{self._directory / source.name}: {problem}; {SYNC_ADVICE}")
        # A file that stays open is saved repeatedly, and each save builds on the previous one.
        earlier_saves = [
            (record, item.replica == source.replica)
            for record in self.log.records.values()
            for item in record.sources
            if (item.name, item.revision) == (source.name, source.revision)
        ]
        local_ids = [record.id for record, is_local in earlier_saves if is_local]
        candidates = [local_ids]
        if not source.revision:  # it is from an earlier release, and so follows the migration
            analysis_key = earlier_saves[0][0].analysis if earlier_saves else ""
            candidates = [[record.id for record, _ in earlier_saves]]
        elif has_conflicts and local_ids:  # the earlier save may be of the other copy
            candidates.insert(0, [])
        detections = self._find_detections(analysis_key, source.name)
        for record_ids in candidates:
            yield detections, self.log.select_ancestors([*heads, *record_ids])
        if not source.revision and self._summary.revision:  # its user removed that column
            yield (
                self._detections,
                self.log.select_ancestors(parse_revision(self._summary.revision)[1]),
            )

    def _find_detections(self, analysis_key: str, name: str) -> Detections:
        if analysis_key in ("", self._detections.key) or not self._detections.is_stored:
            return self._detections
        for version in history.read_versions(self._directory):
            if (
                TRACKS_FILE in version.files
                and parse_revision(version.revision or "")[0] == analysis_key
            ):
                return read_stored_detections(version.path)
        problem = "was written from an analysis that is neither this result nor in its history"
        advice = "delete it, or replace all events with it by mien export --events"
        raise MienError(f"{self._directory / name}: {problem}; {advice}")


def _apply_table(table: EditedTable, coder: str | None, view: View) -> ReviewState:
    coder = coder and normalize_coder_name(coder, view.review.coders)
    return apply_table(table, view.review, view.tracks, coder)
