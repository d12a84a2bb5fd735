"""Read a result directory, with any edits that were made in a spreadsheet or in ELAN."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from mien.annotation.detections import Detections
from mien.annotation.log import (
    AnnotationLog,
    Record,
    SetEvent,
    ViewSource,
    format_revision,
    parse_revision,
)
from mien.annotation.operations import reassign_events
from mien.annotation.replay import View, build_view
from mien.annotation.state import Coding
from mien.core.errors import MienError, report_read_errors, warn
from mien.core.events import Events
from mien.core.intervals import Interval
from mien.core.settings import is_table
from mien.core.summary import Correction, Summary
from mien.core.tracks import Tracks
from mien.events.detection import add_event_context
from mien.io.elan import ElanDocument, read_document
from mien.io.event_files import EventTableEncoder
from mien.io.files import compute_file_digest
from mien.statistics.summaries import (
    omit_unobserved_speech,
    recount_events,
    summarize_faces,
    update_person,
)
from mien.storage.directory import (
    EVENTS_FILE,
    REVIEW_FILE,
    SUMMARY_FILE,
    TRACKS_FILE,
    get_original_name,
    get_source_path,
    list_editable_files,
    read_summary,
)
from mien.storage.legacy_reviews import (
    LegacyReview,
    freeze_events,
    migrate_review,
    read_legacy_review,
    read_legacy_table,
)
from mien.storage.log_files import LOG_DIRECTORY, get_log_sizes, read_log
from mien.storage.manifest import Manifest, finish_pending_commit, has_pending_commit
from mien.storage.migrations import get_imported_digest, infer_detected_events, read_legacy_tracks
from mien.storage.view_edits import SYNC_ADVICE, ViewImporter, read_stored_detections

MAX_ATTEMPTS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The data of one input's analysis. `Analysis` documents the fields."""

    source: Path
    tracks: Tracks
    events: Events
    summary: dict[str, Any]
    rejected: Events = Events()  # noqa: RUF009 - a tuple
    checked: tuple[Interval, ...] = ()
    coders: Mapping[str, Coding] = field(default_factory=dict)
    read_found: Callable[[], Events] | None = None

    @property
    def summary_record(self) -> Summary:
        """`summary`, validated and with attribute access."""
        return Summary.from_dict(self.summary)

    @property
    def found(self) -> Events:
        """The events as they were detected, before any correction."""
        return self.read_found() if self.read_found else self.events

    @property
    def is_unrecorded(self) -> bool:
        """Whether the frames came from a camera or a stream, so that `source` is only a name."""
        return self.summary_record.is_unrecorded

    @property
    def video(self) -> Path | None:
        """The video's path. None if the input was a table or a camera, or has been replaced."""
        is_unavailable = self.is_unrecorded or self.summary_record.input_replaced
        return None if is_table(self.source) or is_unavailable else self.source


@dataclass(frozen=True)
class Snapshot:
    """The content of a result directory at one time."""

    manifest: Manifest
    stored_summary: Summary  # as on disk, where it may lag behind `log`
    summary: Summary
    detections: Detections
    log: AnnotationLog
    view: View
    digests: Mapping[str, str] = field(default_factory=dict)  # of the editable files
    log_sizes: Mapping[str, int] = field(default_factory=dict)
    pending_records: Sequence[Record] = ()  # in `log`, from edited views, but not yet stored

    @property
    def directory(self) -> Path:
        """The result directory."""
        return self.manifest.directory

    @property
    def elan_name(self) -> str:
        """The name of the ELAN file."""
        return f"{self.summary.stem}.eaf"

    @property
    def result(self) -> Result:
        """The snapshot as a `Result`."""
        review = self.view.review
        return Result(
            source=get_source_path(self.directory, self.summary),
            tracks=self.view.tracks,
            events=review.events.kept,
            summary=self.summary.to_dict(),
            rejected=Events(event for event in review.events if event.review == "rejected"),
            checked=review.checked,
            coders=review.coders,
            read_found=partial(reassign_events, self.detections.events, review.reassignments),
        )

    def with_log(self, log: AnnotationLog, view: View | None = None) -> Snapshot:
        """Return a copy with `log`, its `view`, and the summary of that."""
        view = view or build_view(self.detections, log)
        summary = summarize_view(self.summary, self.detections, log, view)
        return replace(self, summary=summary, log=log, view=view)


def summarize_view(
    summary: Summary, detections: Detections, log: AnnotationLog, view: View
) -> Summary:
    """Return `summary` with the totals and the revision of `view`."""
    if (revision := format_revision(detections.key, log.heads)) == summary.revision:
        return summary
    review, events = view.review, view.review.events.kept
    identities = None
    if view.tracks is not detections.tracks:
        content = repr([review.reassignments, sorted(review.names.items())])
        identities = hashlib.sha256(content.encode()).hexdigest()[:12]
    face_ids = [face.face_id for face in summary.faces]
    is_migrated = all(record.kind == "import" for record in log.records.values())
    is_legacy = not summary.revision and is_migrated and face_ids == [*view.tracks.people]
    if is_legacy or (summary.revision and identities == summary.identities):
        faces = [update_person(face, view.tracks) for face in summary.faces]
        events = omit_unobserved_speech(events, view.tracks)
        faces = recount_events(faces, events, summary.kinds, summary.get_region)
    else:
        faces = summarize_faces(view.tracks, events, summary.kinds, summary.get_region)
    corrections = (
        Correction(record.origin)
        for record in reversed(log.list_active())
        if any(isinstance(item, SetEvent) and item.coder is None for item in record.operations)
    )
    corrected = next(corrections, None) or False
    changes = {"faces": faces, "revision": revision, "identities": identities}
    return structs.replace(summary, corrected=corrected, **changes)


@dataclass(frozen=True)
class ReadOptions:
    """How `read_snapshot` treats the views of a result."""

    events_path: Path | None = None  # a table or ELAN file that replaces the main coding
    trusted: bool = False  # accept that file if it seems unrelated, and accept missing log files
    for_writing: bool = False  # also migrate the undo stacks of release 0.2, which is slower
    ignore_views: bool = False
    summary: Summary | None = None  # to use if `summary.json` is missing


def read_snapshot(directory: Path, options: ReadOptions = ReadOptions()) -> Snapshot:
    """Read `directory`, with the edits in its views."""
    for _ in range(MAX_ATTEMPTS - 1):  # readers take no lock, so retry after a concurrent write
        manifest = Manifest.read(directory)
        try:
            snapshot = _read_snapshot(directory, options)
        except MienError:
            if _is_current(manifest):
                raise
        else:
            if _is_current(manifest):
                return snapshot
    return _read_snapshot(directory, options)


def describe_unplaced(view: View) -> str:
    """Return the warning for the annotations that `view` could not apply."""
    problem = (
        f"{view.unplaced_count} annotations are of faces that this analysis tracks differently"
    )
    return f"{problem} or not at all; they are kept, but not applied"


def read_elan_if_valid(directory: Path, summary: Summary) -> ElanDocument | None:
    """Return a result's ELAN file, or None if it is missing or invalid."""
    with suppress(MienError):
        return read_document(directory / f"{summary.stem}.eaf")
    return None


def compute_editable_digests(directory: Path, summary: Summary) -> dict[str, str]:
    """Return the digests of the files that can hold a user's edits, by name."""
    with report_read_errors(directory):
        names = list_editable_files(directory, summary)
        return {name: compute_file_digest(directory / name) for name in names}


def _is_current(manifest: Manifest) -> bool:
    directory = manifest.directory
    return not has_pending_commit(directory) and Manifest.read(directory) == manifest


def _read_snapshot(directory: Path, options: ReadOptions) -> Snapshot:
    finish_pending_commit(directory)
    manifest = Manifest.read(directory)
    if not (summary := read_summary(directory) or options.summary):
        is_damaged = (directory / TRACKS_FILE).exists()
        problem = f"its {SUMMARY_FILE} is damaged or missing" if is_damaged else "holds no results"
        raise MienError(f"{directory}: {problem}; run mien analyze")
    log_sizes, digests = get_log_sizes(directory), compute_editable_digests(directory, summary)
    log = stored_log = read_log(directory)
    with report_read_errors(directory):
        detections = _read_detections(manifest, summary)
        if missing_ids := log.find_missing(parse_revision(summary.revision or "")[1]):
            if not options.trusted:
                raise MienError(f"{directory}: files in {LOG_DIRECTORY} are missing; {SYNC_ADVICE}")
            log = log.merge(
                Record(format_version=1, id=key, kind="placeholder") for key in missing_ids
            )
            options = replace(options, events_path=options.events_path or directory / EVENTS_FILE)
        log = _import_views(manifest, summary, detections, log, digests, options)
    pending_records = [item for key, item in log.records.items() if key not in stored_log.records]
    view = build_view(detections, log)
    if view.unplaced_count:
        warn(directory, describe_unplaced(view))
    summaries = summary, summarize_view(summary, detections, log, view)
    return Snapshot(
        manifest, *summaries, detections, log, view, digests, log_sizes, pending_records
    )


def _read_detections(manifest: Manifest, summary: Summary) -> Detections:
    """Read `tracks.npz`. Release 0.1 did not write it, so estimate the detections without it."""
    if (manifest.directory / TRACKS_FILE).exists():
        return read_stored_detections(manifest.directory)
    if summary.revision:  # its views have annotations applied, so they do not give the detections
        advice = "wait until it has synced, or run mien analyze, which keeps the annotations"
        raise MienError(f"{manifest.directory / TRACKS_FILE}: is missing; {advice}")
    path = manifest.directory / "tracks.csv"
    tracks = read_legacy_tracks(path, summary, path.exists() and not manifest.is_edited(path.name))
    events = infer_detected_events(read_legacy_table(manifest, EVENTS_FILE, tracks))
    encoded_events = EventTableEncoder().encode(add_event_context(events, tracks))
    return Detections(tracks, encoded_events, is_stored=False)


def _import_views(
    manifest: Manifest,
    summary: Summary,
    detections: Detections,
    log: AnnotationLog,
    digests: Mapping[str, str],
    options: ReadOptions,
) -> AnnotationLog:
    """Return `log` with a record for each view whose edits it lacks."""
    sources = [source for record in log.records.values() for source in record.sources]
    imported = {source.name: source.digest for source in sources}
    legacy_digest = get_imported_digest(summary)
    edited = {
        name: digest
        for name, digest in digests.items()
        if digest not in (manifest.get_digest(name), imported.get(name), legacy_digest)
        and digest != manifest.metadata.imported_digests.get(name)
    }
    main_names = {EVENTS_FILE, f"{summary.stem}.eaf"}
    superseded = [ViewSource(name, "-", digest) for name, digest in edited.items()]
    if options.ignore_views:
        return log.extend(Record(kind="import", sources=superseded)) if superseded else log
    if not summary.revision and not log.records:
        elan_name = next(iter((main_names - {EVENTS_FILE}) & edited.keys()), None)
        log = _migrate_result(manifest, summary, detections, digests, elan_name, options)
        edited = {}
    importer = ViewImporter(manifest, summary, detections, log)
    copies = {name: get_original_name(name, summary) for name in digests}
    conflicted_names = {original for name, original in copies.items() if name != original}
    for name, digest in edited.items():
        is_imported_copy = copies[name] != name and any(item.digest == digest for item in sources)
        is_superseded = options.events_path and name in main_names
        if not (is_imported_copy or is_superseded or copies[name] == REVIEW_FILE):
            importer.import_view(name, digest, copies[name] in conflicted_names)
    if options.events_path:
        superseded = [source for source in superseded if source.name in main_names]
        importer.import_selected_file(options.events_path, options.trusted, superseded)
    return importer.log


def _migrate_result(
    manifest: Manifest,
    summary: Summary,
    detections: Detections,
    digests: Mapping[str, str],
    elan_name: str | None,
    options: ReadOptions,
) -> AnnotationLog:
    """Return the log for the corrections of release 0.1 or 0.2."""
    elan_name = None if options.events_path else elan_name
    review = read_legacy_review(manifest, summary, detections, elan_name)
    stored_origin = summary.corrected.origin if isinstance(summary.corrected, Correction) else None
    template = Record(
        kind="import",
        time=(manifest.directory / EVENTS_FILE).stat().st_mtime,
        analysis=detections.key,
        input_digest=summary.input_digest,
        origin=review.origin or stored_origin or "review",
    )
    log = migrate_review(review, detections, template, options.for_writing)
    if not detections.is_stored and _has_unmarked_edits(manifest, summary, review):
        log = freeze_events(log, detections, template)
    sources = [ViewSource(name, "", digest) for name, digest in digests.items()]
    return log.extend(structs.replace(template, sources=sources)) if log.records else log


def _has_unmarked_edits(manifest: Manifest, summary: Summary, review: LegacyReview) -> bool:
    """Return whether a table of release 0.1 was edited, and not only copied without a manifest."""
    if isinstance(summary.corrected, Correction) and not summary.corrected.origin.endswith(".eaf"):
        return True
    if manifest.digests:
        return review.origin == EVENTS_FILE
    kept_events = review.state.events.kept
    faces = recount_events(summary.faces, kept_events, summary.kinds, summary.get_region)
    return [face.counts for face in faces] != [face.counts for face in summary.faces]
