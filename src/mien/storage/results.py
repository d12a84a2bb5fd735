"""The public functions that load, export and restore saved results."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mien.annotation.log import AnnotationLog, parse_revision
from mien.core.errors import MienError
from mien.core.settings import PathLike
from mien.io.files import make_absolute
from mien.storage import corpus_table
from mien.storage.analysis import Analysis
from mien.storage.directory import EVENTS_FILE, TRACKS_FILE, check_exports, read_summary
from mien.storage.editor import Editor
from mien.storage.history import Version, read_versions
from mien.storage.legacy_reviews import read_legacy_review, record_state
from mien.storage.live_log import recover_session
from mien.storage.manifest import Manifest
from mien.storage.snapshot import ReadOptions, Snapshot, read_snapshot
from mien.storage.view_edits import read_stored_detections

DETECTED_VERSION = 0  # the uncorrected events, which tracks.npz holds


class ExportResult(NamedTuple):
    """The return value of `export`."""

    result: Analysis
    copies: list[Path]  # in the history, of edited files that were replaced


def load(folder: PathLike, events: PathLike | None = None) -> Analysis:
    """Read what `mien analyze` or `Analysis.save` wrote, with every correction made since.

    Parameters
    ----------
    folder : path
        The result directory of one input.
    events : path, optional
        A table or ELAN file from which to read the events instead.

    Returns
    -------
    Analysis
    """
    events_path = None if events is None else make_absolute(Path(events))
    recover_session(directory := Path(folder).resolve())
    return Analysis(**vars(read_snapshot(directory, ReadOptions(events_path)).result))


def export(
    folder: PathLike,
    exports: Iterable[str] | str = (),
    events: PathLike | None = None,
    overwrite: bool = False,
    source: PathLike | None = None,
) -> ExportResult:
    """Update every file of a result from its corrected events, and write other formats.

    Parameters
    ----------
    folder, events : path
        As for `load`.
    exports : str or iterable of str
        As for `Analysis.save`.
    overwrite : bool
        Replace edited exports, and accept `events` even if they appear to be of another video.
    source : path, optional
        The input's new path, if it has moved.

    Returns
    -------
    result : Analysis
    copies : list of Path
        The history's copies of the edited files that were replaced.
    """
    return _export_result(Path(folder), check_exports(exports), events, overwrite, source, True)


def export_results(
    directories: Sequence[Path],
    exports: Collection[str],
    events_path: Path | None,
    overwrite: bool,
    sources: Mapping[Path, Path],
) -> Iterator[tuple[Path, ExportResult | MienError]]:
    """Export each directory, and yield its result or error. Then update each corpus table once."""
    for path in directories:
        source = sources.get(path)
        try:
            yield path, _export_result(path, exports, events_path, overwrite, source, False)
        except MienError as error:
            yield path, error
    for directory in {path.resolve().parent: path.resolve() for path in directories}.values():
        corpus_table.update_parent_table(directory, overwrite)


def _export_result(
    directory: Path,
    exports: Collection[str],
    events_path: PathLike | None,
    overwrite: bool,
    source: PathLike | None,
    update_corpus: bool,
) -> ExportResult:
    path = None if events_path is None else make_absolute(Path(events_path))
    editor = Editor(directory, ReadOptions(path, trusted=overwrite))
    if source:
        editor.relink_input(source)
    editor.refresh_files(exports, overwrite, redraw_overlay=True, update_corpus=update_corpus)
    return ExportResult(editor.result, editor.backups)


def history(folder: PathLike) -> list[Version]:
    """List the saved versions of a user's edits.

    Parameters
    ----------
    folder : path
        The result directory of one input.

    Returns
    -------
    list
        The versions, oldest first. Each has a `number`, a `time`, a `reason` and a `path`.
    """
    if not (versions := read_versions(Path(folder))) and not read_summary(Path(folder)):
        raise MienError(f"{folder}: is not the directory of one input's results")
    return versions


def describe_version(version: Version) -> str:
    """Return a one-line summary of the events and the other files in `version`."""
    from mien.io.codings import read_events

    with suppress(MienError):
        if EVENTS_FILE in version.files:
            events = read_events(version.path / EVENTS_FILE)
            reviews = Counter(event.review for event in events if event.review)
            counts = [f"{count} {review}" for review, count in sorted(reviews.items())]
            names = [name for name in version.files if name != EVENTS_FILE]
            names = ["the analysis"] if TRACKS_FILE in names else names
            return ", ".join([f"{len(events.kept)} events", *counts, *names])
    return ", ".join(version.files)


def restore(folder: PathLike, version: int) -> Analysis:
    """Restore an earlier version of a result's annotations. The current one stays in the history.

    Parameters
    ----------
    folder : path
        The result directory of one input.
    version : int
        A `number` from `history`, or 0 for the events as they were detected.

    Returns
    -------
    Analysis
    """
    try:
        editor = Editor(folder)
    except MienError:  # damaged or conflicting files are a reason to restore
        editor = Editor(folder, ReadOptions(ignore_views=True))
    _restore_log(editor.snapshot, editor.snapshot.log, version)  # raises before any change
    with suppress(MienError):
        editor.refresh_files()  # saves the current state as a version
    editor.update_log(
        lambda log: _restore_log(editor.snapshot, log, version), f"restored version {version}"
    )
    editor.refresh_files(redraw_overlay=True)
    return editor.result


def _restore_log(snapshot: Snapshot, log: AnnotationLog, number: int) -> AnnotationLog:
    """Return `log` with a record that restores the annotations of version `number`."""
    if number == DETECTED_VERSION:
        return log.extend(log.make_restore_record([]))
    versions = read_versions(snapshot.directory)
    if not (version := next((item for item in versions if item.number == number), None)):
        raise MienError(f"{snapshot.directory}: has no version {number}; mien history lists them")
    if version.input_digest not in (None, snapshot.summary.input_digest):
        raise MienError(f"{version.path}: is of another recording; copy its files manually")
    if version.revision:
        return log.extend(log.make_restore_record(parse_revision(version.revision)[1]))
    elan_name = next((name for name in version.files if name.endswith(".eaf")), None)
    if EVENTS_FILE not in version.files and not elan_name:
        raise MienError(f"{version.path}: holds no events; copy its files manually")
    # Its face ids are those of the analysis that was replaced next, if any has been since.
    paths = [item.path for item in versions if item.number >= number and TRACKS_FILE in item.files]
    detections = read_stored_detections(paths[0]) if paths else snapshot.detections
    review = read_legacy_review(
        Manifest(version.path), snapshot.summary, detections, elan_name, True
    )
    template = log.make_restore_record([], analysis=detections.key, origin=f"version {number}")
    return record_state(log, detections, review.state, template)
