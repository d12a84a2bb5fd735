"""`Analysis`, the result for one input, and saving it to a directory."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs

from mien.annotation.detections import Detections
from mien.annotation.log import AnnotationLog, format_revision, parse_revision
from mien.annotation.operations import get_names
from mien.annotation.replay import build_view
from mien.annotation.state import ReviewState
from mien.core.errors import MienError, warn
from mien.core.points import PointRows
from mien.core.settings import PathLike
from mien.core.summary import Summary
from mien.events.detection import add_event_context
from mien.io.elan import CONFIGURATION_FILE
from mien.io.event_files import EventTableEncoder
from mien.io.files import get_relative_path, make_absolute, require_replaceable
from mien.io.track_files import save_tracks
from mien.storage import derived_files, history
from mien.storage.directory import (
    COMMAND,
    EVENTS_FILE,
    EXPORT_FILES,
    REVIEW_FILE,
    SUMMARY_FILE,
    TRACKS_FILE,
    VIDEO_EXPORTS,
    DirectoryInUseError,
    check_exports,
    get_source_path,
    has_stored_edits,
    is_same_recording,
    list_editable_files,
    list_existing_exports,
    list_result_files,
    read_summary,
)
from mien.storage.imports import import_edits
from mien.storage.legacy_reviews import record_state
from mien.storage.log_files import LOG_DIRECTORY, LogWriter, get_log_sizes, read_log
from mien.storage.manifest import (
    Manifest,
    ManifestMetadata,
    begin_transaction,
    finish_pending_commit,
    lock_directory,
)
from mien.storage.snapshot import (
    ReadOptions,
    Result,
    Snapshot,
    compute_editable_digests,
    describe_unplaced,
    read_elan_if_valid,
)
from mien.storage.view_edits import SYNC_ADVICE, read_stored_detections

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Analysis(Result):
    """The tracks, events and summary of one input.

    Parameters
    ----------
    source : Path
        The input's path, or the name of a camera or stream.
    tracks : Tracks
        One row per face and frame.
    events, rejected : Events
        The events after any corrections, and those that a user rejected.
    summary : dict
        The content of `summary.json`.
    checked : tuple
        The intervals marked as fully checked, each with `start` and `end` (s) and `face_id`.
    coders : mapping
        The `events` and `checked` intervals of each second coder, by name.
    read_found : callable, optional
        Returns the events for `found`. By default they are `events`.
    """

    @property
    def faces(self) -> pd.DataFrame:
        """One row per face: the time observed, counts, rates per minute and PERCLOS."""
        import pandas as pd

        return pd.DataFrame([face.to_row() for face in self.summary_record.faces])

    def save(
        self, folder: PathLike, *, overwrite: bool = False, exports: Iterable[str] | str = ()
    ) -> None:
        """Write the tables, the report and the ELAN file, which `mien.load` reads.

        Parameters
        ----------
        folder : path
            The output directory.
        overwrite : bool
            Replace another input's results, or an edited export, which move to the history.
            Annotations of the same input are always kept, and apply to this analysis.
        exports : str or iterable of str
            Any of `textgrid`, `boris`, `openface`, `parquet`, `overlay` and `playable`.
        """
        save_result(self, Path(folder), check_exports(exports), overwrite)

    def plot(
        self, start: float | None = None, end: float | None = None, face_id: int | None = None
    ) -> Figure:
        """Plot the events above the curves.

        Parameters
        ----------
        start, end : float, optional
            The limits of the time axis, in seconds.
        face_id : int, optional
            The face to plot. By default, up to four: those tracked longest.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from mien.visualization.plots import plot_timeline

        return plot_timeline(self.tracks, self.events, start, end, face_id)

    def __repr__(self) -> str:
        face_count, event_count = len(self.summary_record.faces), len(self.events)
        return f"<Analysis of {self.source.name!r}: {face_count} faces, {event_count} events>"


def save_result(
    result: Result, directory: Path, exports: Collection[str], overwrite: bool, evict: bool = True
) -> None:
    """Replace the analysis in `directory`, and apply its annotations to the new one.

    The earlier analysis moves to the history, and existing exports are regenerated. `overwrite`
    replaces edited exports and, with `evict`, another recording's results.
    """
    source, summary = result.source, result.summary_record
    digest = summary.input_digest
    require_savable(directory, source, digest, exports, overwrite, evict)
    previous = read_summary(directory)
    is_same_input = _holds_recording(directory, source, digest, previous)
    keep_playable = "playable" not in exports and previous and _has_same_playback(previous, summary)
    exports = {*exports, *(_list_saved_exports(result, directory, previous) if previous else ())}
    kept_exports = exports & {"playable"} if keep_playable else set()
    relative_source = None if result.is_unrecorded else get_relative_path(source, directory)
    summary = structs.replace(summary, input=source.name, source=relative_source)
    if is_same_input:
        _import_pending_edits(directory, previous or summary, overwrite)
    old_digests = compute_editable_digests(directory, previous or summary)
    snapshot = _build_snapshot(result, directory, summary, is_same_input, overwrite)
    result = replace(snapshot.result, source=source)
    with begin_transaction(directory) as transaction:
        detections = snapshot.detections
        save_tracks(detections.tracks, transaction.path / TRACKS_FILE, detections.encoded_events)
        derived_files.write_tables(snapshot, transaction.path)
        derived_files.write_track_files(result, transaction.path, exports)
        derived_files.write_event_files(result, transaction.path, directory, exports)
        derived_files.write_videos(result, transaction.path, exports - kept_exports)
        document = read_elan_if_valid(directory, previous or summary) if is_same_input else None
        derived_files.write_elan_file(result, transaction.path, directory, document)
        (writer := LogWriter(transaction.path)).append_records(snapshot.pending_records)
        transaction.compute_digests()
        with lock_directory(directory) as manifest:
            _check_conflicts(manifest, source, digest, transaction.digests, overwrite, evict)
            digests = compute_editable_digests(directory, previous or summary)
            if any(
                old_digests.get(key) != digests[key] != manifest.get_digest(key) for key in digests
            ):
                raise MienError(f"{directory}: a table was saved meanwhile; run the analysis again")
            kept_names = {*get_log_sizes(directory), *(EXPORT_FILES[name] for name in kept_exports)}
            old_names = manifest.digests.get(COMMAND, {})
            removals = [name for name in old_names if name not in kept_names]
            removals = [*digests, *(name for name in removals if not manifest.is_edited(name))]
            if previous := read_summary(directory):
                _archive_analysis(directory, previous, detections.key if is_same_input else None)
            if not is_same_input:
                removals += get_log_sizes(directory)
            manifest.metadata = ManifestMetadata({**snapshot.log_sizes, **writer.sizes})
            transaction.commit(manifest, COMMAND, removals)


def _holds_recording(
    directory: Path, source: Path, digest: str | None, summary: Summary | None
) -> bool:
    """Return whether the result or, without a `summary`, the log in `directory` is of `source`."""
    if summary:
        return is_same_recording(source, digest, summary)
    digests = {record.input_digest for record in read_log(directory).records.values()} - {None}
    return not digests or digest in digests


def _import_pending_edits(directory: Path, summary: Summary, overwrite: bool) -> None:
    """Store the edits that are not yet in the log, while their analysis is still there."""
    manifest = Manifest.read(directory)
    names = list_editable_files(directory, summary)
    has_legacy_edits = REVIEW_FILE in names or (
        not summary.revision and has_stored_edits(directory)
    )
    if (
        manifest.get_digest(REVIEW_FILE)
        or has_legacy_edits
        or any(map(manifest.has_pending_edit, names))
    ):
        if not any((directory / name).exists() for name in (TRACKS_FILE, "tracks.csv")):
            return  # `_check_conflicts` protects files that are no part of a result
        fallback = structs.replace(summary, faces=[], revision=_guess_revision(directory))
        try:
            import_edits(directory, ReadOptions(summary=fallback))
        except MienError as error:
            if not overwrite:
                raise
            warn(directory, f"its edited files were not imported, and are in the history ({error})")


def _guess_revision(directory: Path) -> str | None:
    """Return a revision for a result that lost its summary, or None if it is from release 0.2."""
    with suppress(OSError), (directory / EVENTS_FILE).open("rb") as file:
        if b"revision" not in file.readline():
            return None
    return format_revision("", [])


def _build_snapshot(
    result: Result, directory: Path, summary: Summary, is_same_input: bool, overwrite: bool
) -> Snapshot:
    """Return `result` with the annotations in `directory`, or with its own if it has any."""
    detected_events = add_event_context(result.found, result.tracks)
    detections = Detections(result.tracks, EventTableEncoder().encode(detected_events))
    log_sizes = get_log_sizes(directory) if is_same_input else {}
    log = stored_log = read_log(directory) if is_same_input else AnnotationLog()
    previous = read_summary(directory) if is_same_input else None
    if log.find_missing(parse_revision((previous and previous.revision) or "")[1]):
        raise MienError(f"{directory}: files in {LOG_DIRECTORY} are missing; {SYNC_ADVICE}")
    if previous and log.list_active() and _has_other_frame_rate(previous, summary):
        fps = previous.settings.fps
        problem = f"its annotations were timed {f'with --fps {fps:g}' if fps else 'without --fps'}"
        advice = "keep that setting, or discard them with mien history --restore 0"
        raise MienError(f"{directory}: {problem}, and would mark other frames; {advice}")
    events = result.events + result.rejected
    if result.checked or result.coders or (result.read_found and events != detected_events):
        if log.list_active() and not overwrite:
            problem = "holds annotations, which those of this result would replace"
            raise MienError(f"{directory}: {problem}; choose another directory, or pass overwrite")
        state = ReviewState(events, result.checked, result.coders, get_names(result.tracks))
        context = {"analysis": detections.key, "input_digest": summary.input_digest}
        log = record_state(log, detections, state, log.make_restore_record([], **context))
    view = build_view(detections, log)
    pending_records = [item for key, item in log.records.items() if key not in stored_log.records]
    summary = structs.replace(
        summary, revision=format_revision(detections.key, []), identities=None
    )
    snapshot = Snapshot(
        Manifest(directory), summary, summary, detections, log, view, {}, log_sizes, pending_records
    )
    if view.unplaced_count:
        warn(directory, describe_unplaced(view))
    return snapshot.with_log(log, view)


def _has_other_frame_rate(old: Summary, new: Summary) -> bool:
    """Return whether a change of `fps` moved the last frame by more than one frame's duration."""
    return old.settings.fps != new.settings.fps and abs(old.end - new.end) > old.frame_duration


def _archive_analysis(directory: Path, summary: Summary, new_key: str | None) -> None:
    """Copy the result to the history without its landmarks, unless its key is `new_key`."""

    def write_detections(detections: Detections, version_path: Path) -> None:
        no_points = PointRows.from_array(np.empty((len(detections.tracks), 0, 2)))
        tracks = replace(detections.tracks, point_rows=no_points)
        save_tracks(tracks, version_path / TRACKS_FILE, detections.encoded_events)

    names = [*list_editable_files(directory, summary), SUMMARY_FILE, *get_log_sizes(directory)]
    if not Manifest.read(directory).is_edited(elan_name := f"{summary.stem}.eaf"):
        names = [name for name in names if name != elan_name]
    write_files = None
    with suppress(MienError):  # the tracks are missing or damaged
        if (detections := read_stored_detections(directory)).key == new_key:
            return
        write_files = partial(write_detections, detections)
        summary = structs.replace(
            summary, revision=format_revision(detections.key, read_log(directory).heads)
        )
    history.create_version(
        directory, names, "replaced by a new analysis", summary, None, write_files
    )


def require_savable(
    directory: Path,
    source: Path,
    digest: str | None,
    exports: Collection[str],
    overwrite: bool,
    evict: bool,
) -> None:
    """Raise if `save_result` would refuse the results of `source`. Call it before slow work."""
    finish_pending_commit(directory)
    names = [*list_result_files(source.stem, exports), TRACKS_FILE]
    _check_conflicts(Manifest.read(directory), source, digest, names, overwrite, evict)
    for name in names:
        require_replaceable(directory / name)


def _check_conflicts(
    manifest: Manifest,
    source: Path,
    digest: str | None,
    names: Collection[str],
    overwrite: bool,
    evict: bool,
) -> None:
    if overwrite and evict:
        return
    directory, summary = manifest.directory, read_summary(manifest.directory)
    advice = "choose another directory, or pass --overwrite"
    if summary and not _is_result_of(source, digest, directory, summary):
        raise DirectoryInUseError(
            f"{directory}: holds the results of another {summary.input}; {advice}"
        )
    if not summary and not _holds_recording(directory, source, digest, None):
        raise DirectoryInUseError(f"{directory}: holds another recording's annotations; {advice}")
    if overwrite:
        return
    if (COMMAND in manifest.digests and not manifest.metadata.is_unlisted) or not summary:
        # ELAN rewrites its configuration whenever it has had to locate the curve files.
        replaceable_names = {CONFIGURATION_FILE.format(stem=source.stem)}
        if summary or (directory / TRACKS_FILE).exists():  # edits of these are imported
            replaceable_names |= {SUMMARY_FILE, *list_result_files(source.stem)[:2]}
            replaceable_names |= {name for name in names if name.startswith("coders/")}
        manifest.require_unedited({*names} - replaceable_names)


def _is_result_of(source: Path, digest: str | None, directory: Path, summary: Summary) -> bool:
    saved_path = get_source_path(directory, summary)
    if not is_same_recording(source, digest, summary):
        return False
    if saved_path == make_absolute(source):
        return True
    if not digest or not source.exists():  # a camera, whose sessions are distinct recordings
        return False
    return not saved_path.exists() or saved_path.samefile(source) or bool(summary.input_replaced)


def _has_same_playback(old: Summary, new: Summary) -> bool:
    is_same_input = old.input_digest == new.input_digest
    return is_same_input and (old.player_scale, old.end) == (new.player_scale, new.end)


def _list_saved_exports(result: Result, directory: Path, previous: Summary) -> set[str]:
    """Return the exports that mien wrote in `directory` and can write again."""
    manifest, stem = Manifest.read(directory), previous.stem
    exports = set(list_existing_exports(directory, stem))
    if manifest.digests:
        files = {name: EXPORT_FILES[name].format(stem=stem) for name in exports}
        exports = {name for name, file in files.items() if manifest.get_digest(file)}
    if "parquet" in exports and not find_spec("pyarrow"):
        exports.remove("parquet")
    if exports & {*VIDEO_EXPORTS} and not derived_files.is_video_available(result):
        exports -= {*VIDEO_EXPORTS}
    return exports
