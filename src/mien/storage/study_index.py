"""The one list of a study's recordings, from which every study-level command takes them."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from mien.core.errors import MienError, warn
from mien.core.summary import Summary
from mien.storage import corpus_table
from mien.storage.directory import (
    SUMMARY_FILE,
    TRACKS_FILE,
    get_changed_settings,
    has_stale_files,
    has_stored_edits,
    list_editable_files,
    read_summary,
)
from mien.storage.log_files import get_log_sizes
from mien.storage.manifest import Manifest

MAX_LISTED_NAMES = 8
# The settings that choose or name the people, or correct the clock, differ between recordings.
_RECORDING_SETTINGS = (
    *("names", "name_order", "portraits", "portraits_digest", "people"),
    *("largest", "region", "box", "fps", "model", "coder"),
)


def list_distinct_results(root: Path) -> list[Path]:
    """Return one result directory for each recording at or under `root`.

    The annotations of a recording's other copies are first merged into that directory. Raises if a
    result is incomplete, and warns of the recordings whose analysis failed.
    """
    summaries = corpus_table.read_summaries(root)
    if incomplete := list_incomplete_results(root):
        problem = (
            f"{_format_names(incomplete)} cannot be counted: {SUMMARY_FILE} is missing or damaged"
        )
        advice = "wait until it has synced, or run mien analyze again, which keeps the annotations"
        raise MienError(f"{root}: {problem}; {advice}")
    for source, error in corpus_table.read_failures(root, ["failed"]).items():
        warn(source, f"is not in the study, because its analysis failed ({error})")
    copies = merge_copies(summaries)
    directories = [directory for directory in summaries if directory not in copies]
    for directory in directories:
        if has_stale_files(directory) or _has_edited_views(directory, summaries[directory]):
            _refresh_views(directory)
    return directories


def merge_copies(summaries: dict[Path, Summary]) -> set[Path]:
    """Add the annotations of each copy to the result that counts. Return the copies."""
    originals = corpus_table.find_duplicates(summaries)
    for copy, original in originals.items():
        _merge_copy(copy, summaries[copy], original)
    return {*originals}


def list_incomplete_results(root: Path) -> list[Path]:
    """Return the subdirectories of `root` that hold part of a result, but no valid summary."""
    directories = sorted(path for path in root.glob("*/") if not path.name.startswith("."))
    return [path for path in directories if _has_result_files(path) and not read_summary(path)]


def _has_result_files(directory: Path) -> bool:
    is_listed = Manifest.read(directory).get_digest(SUMMARY_FILE)
    return bool(is_listed or (directory / TRACKS_FILE).exists() or get_log_sizes(directory))


def require_one_analysis(root: Path, summaries: dict[Path, Summary]) -> None:
    """Raise unless the same release's detectors and settings made all of `summaries`."""
    groups = defaultdict[str, list[Path]](list)
    for directory, summary in summaries.items():
        settings = get_changed_settings(summary.settings, summary.mien_version)
        items = [
            f"{key}={value}" for key, value in settings.items() if key not in _RECORDING_SETTINGS
        ]
        version = summary.stages.get("events", summary.mien_version)
        groups[", ".join([f"detectors {version}", *items])].append(directory)
    if len(groups) > 1:
        listing = "; ".join(f"{_format_names(paths)} with {key}" for key, paths in groups.items())
        advice = (
            "run mien analyze on all of them with one set of options, which keeps the annotations"
        )
        raise MienError(f"{root}: its results were made in different ways ({listing}); {advice}")


def _format_names(directories: list[Path]) -> str:
    names = ", ".join(path.name for path in directories[:MAX_LISTED_NAMES])
    extra_count = len(directories) - MAX_LISTED_NAMES
    return f"{names} and {extra_count} more" if extra_count > 0 else names


def _has_edited_views(directory: Path, summary: Summary) -> bool:
    """Return whether views of this release have edits that are not imported."""
    manifest = Manifest.read(directory)
    names = list_editable_files(directory, summary)
    return bool(summary.revision) and any(map(manifest.has_pending_edit, names))


def _merge_copy(copy: Path, summary: Summary, original: Path) -> None:
    """Add to the log of `original` the annotations that only `copy` has. `copy` is not changed."""
    from mien.storage.editor import Editor
    from mien.storage.snapshot import ReadOptions, read_snapshot

    edited_names = filter(Manifest.read(copy).is_edited, list_editable_files(copy, summary))
    if not has_stored_edits(copy) and not any(edited_names):
        return
    records = read_snapshot(copy, ReadOptions(for_writing=True)).log.records
    editor = Editor(original)
    if records.keys() - editor.snapshot.log.records.keys():
        editor.update_log(lambda log: log.merge(records.values()), f"merged with {copy.name}")
        with suppress(MienError):  # the views stay marked as stale
            editor.refresh_files()
        warn(copy, f"is the same recording as {original.name}, which now has its annotations too")


def _refresh_views(directory: Path) -> None:
    """Update `summary.json` and the tables, for the commands that read only those."""
    from mien.storage.editor import Editor

    with suppress(MienError):  # a read-only result still loads, and an invalid one raises then
        Editor(directory).refresh_files()
