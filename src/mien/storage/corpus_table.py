"""List the results in a directory, and summarize them in `corpus.tsv`."""

import csv
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from mien.annotation.log import TRACKS_KEY_LENGTH, parse_revision
from mien.core.errors import MienError
from mien.core.summary import Summary
from mien.io.files import get_portable_path
from mien.io.table_writer import unescape_cell, write_tsv
from mien.storage.directory import get_changed_settings, get_source_path, read_summary
from mien.storage.live_log import recover_session
from mien.storage.manifest import begin_transaction, lock_directory, make_edited_file_error

CORPUS_FILE = "corpus.tsv"
_LEADING_COLUMNS = ("input", "folder", "status", "corrected", "frames", "end", "face_id")
_TRAILING_COLUMNS = ("flags", "settings", "made_by", "notes")


def list_result_directories(root: Path) -> list[Path]:
    """Return the directories that hold results, among `root` and its subdirectories."""
    return [*read_summaries(root)]


def update_parent_table(directory: Path, overwrite: bool) -> None:
    """Rewrite the corpus table that lists the result in `directory`, if there is one."""
    if (directory.parent / CORPUS_FILE).exists():
        write_corpus_table(directory.parent, overwrite=overwrite)


def write_corpus_table(
    root: Path, errors: Mapping[Path, str | None] | None = None, overwrite: bool = False
) -> None:
    """Write `corpus.tsv`. `errors` maps each input just processed to its error message or None."""
    path = root / CORPUS_FILE
    with begin_transaction(root) as transaction, lock_directory(root) as manifest:
        rows = build_corpus_rows(
            root, errors or {}
        )  # under the lock, to include concurrent results
        write_tsv(transaction.path / CORPUS_FILE, order_columns(rows), rows)
        transaction.compute_digests()
        is_edited = manifest.is_edited(CORPUS_FILE)
        # Without a manifest, only the header identifies the table as mien's.
        if is_edited and not overwrite and (manifest.digests or not _has_corpus_header(path)):
            raise make_edited_file_error(path)
        is_unchanged = (
            transaction.digests[CORPUS_FILE] == manifest.get_digest(CORPUS_FILE) and path.exists()
        )
        if is_edited or not is_unchanged:
            transaction.commit(manifest, "corpus")


def order_columns(rows: list[dict[str, object]]) -> list[str]:
    """Return the columns of all `rows`, with the counts grouped and the rates grouped."""
    names = dict.fromkeys(name for row in rows for name in row)
    measures = [name for name in names if name not in (*_LEADING_COLUMNS, *_TRAILING_COLUMNS)]
    measures.sort(key=lambda name: (name.endswith("_per_minute"), name.endswith("_count")))
    trailing_columns = [name for name in _TRAILING_COLUMNS if name in names or name == "notes"]
    return [*_LEADING_COLUMNS, *measures, *trailing_columns]


def build_corpus_rows(root: Path, errors: Mapping[Path, str | None]) -> list[dict[str, object]]:
    """Return a row for each face in each result under `root`, and for each input with no face."""
    failures = read_failures(root)
    for path, error in errors.items():
        failures[get_portable_path(path, root)] = error and _strip_paths(error, path, root)
    summaries = read_summaries(root, include_root=False)
    originals, rows = find_duplicates(summaries), []
    for directory, summary in summaries.items():
        source = summary.input
        if summary.source:
            source = get_portable_path(get_source_path(directory, summary), root)
        faces, messages = [face.to_row() for face in summary.faces], [*summary.warnings]
        status = "done" if faces else "no face"
        if original := originals.get(directory):
            status, faces, messages = "duplicate", [], [f"is counted as {original.name}"]
        elif summary.input_replaced:
            status = "replaced"
            messages.append("another recording has since taken this one's path")
        elif error := failures.pop(source, None):
            status, messages = "outdated", [error]
        stage_key = summary.stages.get("events")
        common_cells: dict[str, object] = {
            "input": source,
            "folder": directory.name,
            "status": status,
            "corrected": "yes" if summary.corrected else "no",
            "frames": summary.frames,
            "end": summary.end,
            "settings": _format_settings(summary),
            "made_by": f"mien {summary.mien_version}" + (f" ({stage_key})" if stage_key else ""),
            "notes": "; ".join(messages) or None,
        }
        rows += [face | common_cells for face in faces or [{}]]
    for source, error in failures.items():
        if error:
            rows.append({"input": source, "status": "failed", "notes": error})
    return sorted(rows, key=lambda row: str(row["input"]))


def _has_corpus_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(1000).startswith("\t".join(_LEADING_COLUMNS).encode())


def read_summaries(root: Path, include_root: bool = True) -> dict[Path, Summary]:
    """Return the summary of each result among `root` and its subdirectories."""
    subdirectories = sorted(path for path in root.glob("*/") if not path.name.startswith("."))
    summaries = {}
    for directory in [root, *subdirectories] if include_root else subdirectories:
        with suppress(MienError):  # a live session that is still running has no results yet
            recover_session(directory)
        if summary := read_summary(directory):
            summaries[directory] = summary
    return summaries


def find_duplicates(summaries: dict[Path, Summary]) -> dict[Path, Path]:
    """Map each further copy of a recording's result to the one that counts.

    Copies have the same input digest or, as after stripping a video's metadata, identical tracks.
    The one that counts is the one that `mien analyze` keeps up to date.
    """

    def get_rank(directory: Path) -> tuple[bool, bool, bool, int]:
        summary = summaries[directory]
        has_input = not summary.input_replaced and get_source_path(directory, summary).exists()
        is_renamed = not directory.name.endswith(summary.stem)
        return bool(summary.live), not has_input, is_renamed, len(directory.name)

    owners, originals = dict[object, Path](), {}
    for directory in sorted(summaries, key=get_rank):
        summary, keys = summaries[directory], list[object]()
        if summary.input_digest:  # two regions of one video are different people
            keys.append(
                (summary.input_digest, str(summary.settings.region), str(summary.settings.box))
            )
            if summary.revision and summary.faces and summary.input_bytes:  # it is a file
                keys.append(parse_revision(summary.revision)[0][:TRACKS_KEY_LENGTH])
        elif summary.began:
            keys.append((summary.began, summary.input))
        owner = next((owners[key] for key in keys if key in owners), directory)
        owners |= dict.fromkeys(keys, owner)
        if owner != directory:
            originals[directory] = owner
    return originals


def _format_settings(summary: Summary) -> str:
    """List the non-default settings, except `names`, which the `person` column shows."""
    settings = get_changed_settings(summary.settings, summary.mien_version)
    settings.pop("names", None)
    for name in ("model", "coder", "portraits"):
        if digest := settings.pop(f"{name}_digest", None):
            settings[name] = f"{settings.get(name)} ({str(digest)[:8]})"
    return "; ".join(f"{name}={value}" for name, value in settings.items()) or "default"


def _strip_paths(message: str, source: Path, root: Path) -> str:
    for directory in (root.resolve(), source.parent.resolve(), root, source.parent):
        if directory.is_absolute() and directory != directory.parent:
            message = message.replace(f"{directory}{os.sep}", "")
    return message


def read_failures(
    root: Path, statuses: Collection[str] = ("failed", "outdated")
) -> dict[str, str | None]:
    """Return the failures in the existing table. One is kept until its input is done or removed."""
    with (
        suppress(OSError, ValueError, LookupError, AttributeError, csv.Error),
        (root / CORPUS_FILE).open(encoding="utf-8", newline="") as file,
    ):
        rows = csv.DictReader(file, delimiter="\t")
        failed_rows = [row for row in rows if row["status"] in statuses]
        errors = {unescape_cell(row["input"]): unescape_cell(row["notes"]) for row in failed_rows}
        return {source: error for source, error in errors.items() if (root / source).exists()}
    return {}
