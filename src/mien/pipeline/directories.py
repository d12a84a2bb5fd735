"""Assign each input a unique result directory, which persists across runs, moves and renames."""

import hashlib
import itertools
import os
import unicodedata
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mien.core.errors import MienError, warn
from mien.core.summary import Summary
from mien.io.files import make_absolute, report_write_errors
from mien.pipeline.inputs import has_inputs
from mien.storage.corpus_table import CORPUS_FILE, list_result_directories
from mien.storage.directory import (
    compute_fingerprint,
    get_source_path,
    is_same_recording,
    read_summary,
)

MAX_PARENT_COUNT = 6
MAX_NAME_BYTES = 240

type DigestFunction = Callable[[Path], str | None]


def archive_replaced_results(
    sources: list[Path], output_directory: Path, get_digest: DigestFunction
) -> dict[Path, MienError]:
    """Rename a result to `<name>_earlier` if a different recording now has its input's path.

    This happens because cameras reuse file names. Returns the errors, by source.
    """
    sources_by_path, errors = {make_absolute(source): source for source in sources}, {}
    for directory, summary in _read_summaries(output_directory).items():
        source = sources_by_path.get(get_source_path(directory, summary))
        is_archived = summary.input_replaced and "_earlier" in directory.name
        if not source or is_archived or not get_digest(source):
            continue
        if is_same_recording(source, get_digest(source), summary):
            continue
        suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
        paths = (directory.with_name(f"{directory.name}_earlier{suffix}") for suffix in suffixes)
        archive_path = next(path for path in paths if not os.path.lexists(path))
        try:
            if has_inputs(directory):
                message = f"is a new recording, and {directory} has the previous one's results"
                raise MienError(f"{source}: {message}; choose another output directory")
            _unlink_source(directory)
            with report_write_errors(directory):
                directory.rename(archive_path)
        except MienError as error:
            errors[source] = error
        else:
            warn(source, f"is a new recording; the previous results are now in {archive_path}")
    return errors


def assign_directories(
    sources: list[Path], output_directory: Path, get_digest: DigestFunction = compute_fingerprint
) -> dict[Path, Path]:
    """Map each source to a directory named after its stem, or a longer name if stems collide.

    A source that has a result keeps that directory, even if the source has moved.
    """
    candidates = {source: _list_candidate_names(make_absolute(source)) for source in sources}
    summaries = _read_summaries(output_directory)
    directories = _match_existing_results(candidates, summaries, get_digest)
    new_sources = [source for source in sources if source not in directories]
    entries = output_directory.glob("*")
    existing_names = [path.name for path in entries if not path.is_dir() or read_summary(path)]
    reserved_names = set(map(_normalize_name, [CORPUS_FILE, "history", *existing_names]))
    all_sources = {get_source_path(directory, summary) for directory, summary in summaries.items()}
    all_sources |= set(map(make_absolute, sources))
    stem_counts = Counter(_normalize_name(candidates[source][0]) for source in new_sources)
    name_counts: Counter[str] = Counter()
    for source in all_sources:
        name_counts.update(set(map(_normalize_name, _list_candidate_names(source))))
    for source in new_sources:
        stem, *longer_names = candidates[source]
        unique_names = [name for name in longer_names if name_counts[_normalize_name(name)] == 1]
        if stem_counts[_normalize_name(stem)] == 1:
            unique_names.insert(0, stem)
        free_names = (name for name in unique_names if _normalize_name(name) not in reserved_names)
        directories[source] = output_directory / next(free_names, longer_names[-1])
    return {source: directories[source] for source in sources}


def apply_renames(directories: dict[Path, Path]) -> dict[Path, Path]:
    """Rename the directory of each renamed source if the name is free, and return the new map."""
    reserved_names = {_normalize_name(directory.name) for directory in directories.values()}
    new_directories = dict(directories)
    for source, directory in directories.items():
        summary = read_summary(directory)
        if not summary or (summary.input == source.name and not summary.input_replaced):
            continue
        new_path = directory.with_name(_list_candidate_names(make_absolute(source))[0])
        new_name = _normalize_name(new_path.name)
        if not (new_name in reserved_names or os.path.lexists(new_path) or has_inputs(directory)):
            with suppress(OSError):  # a file in `directory` is open, and the old name still works
                new_directories[source] = directory.rename(new_path)
                reserved_names.add(new_name)
    return new_directories


def _read_summaries(output_directory: Path) -> dict[Path, Summary]:
    """Return the summary of each result below `output_directory`, except for live sessions."""
    summaries = {path: read_summary(path) for path in list_result_directories(output_directory)}
    summaries.pop(output_directory, None)
    return {path: summary for path, summary in summaries.items() if summary and not summary.live}


def _match_existing_results(
    candidates: dict[Path, list[str]], summaries: dict[Path, Summary], get_digest: DigestFunction
) -> dict[Path, Path]:
    """Match sources to results by path, and then by digest to results whose input is missing."""
    results_by_source: dict[Path, list[Path]] = {}
    orphans_by_digest: dict[str | None, list[Path]] = {}
    for directory, summary in summaries.items():
        source = get_source_path(directory, summary)
        if not summary.input_replaced:
            results_by_source.setdefault(source.resolve(), []).append(directory)
        if summary.input_replaced or not source.exists():
            orphans_by_digest.setdefault(summary.input_digest or "none", []).append(directory)
    matches: dict[Path, Path] = {}

    def match_source(source: Path, directories: list[Path], require_same_name: bool) -> None:
        if require_same_name:
            directories = [path for path in directories if summaries[path].input == source.name]
        names = set(map(_normalize_name, candidates[source]))
        if unmatched := [path for path in directories if path not in matches.values()]:
            # Among copies of a result, prefer the one that is named after `source`.
            matches[source] = min(
                unmatched,
                key=lambda path: (_normalize_name(path.name) not in names, len(path.name)),
            )

    for source in candidates:
        match_source(source, results_by_source.get(source.resolve(), []), require_same_name=True)
    for require_same_name, source in itertools.product((True, False), candidates):
        if orphans_by_digest and source not in matches:
            match_source(source, orphans_by_digest.get(get_digest(source), []), require_same_name)
    return matches


def _unlink_source(directory: Path) -> None:
    """Detach a result from its input's path, so that its pages do not play the new recording."""
    from mien.storage.editor import Editor

    editor = Editor(directory)
    editor.unlink_input()
    with suppress(MienError):  # the manifest still marks the derived files as stale
        editor.refresh_files(update_corpus=False)


def _list_candidate_names(path: Path) -> list[str]:
    """Return directory names for `path`: its stem, then with parents or suffix, then a hash."""
    stem = (path.name if os.path.isdir(path) else path.stem).lstrip(".") or "video"  # noqa: PTH112
    parents = [part.lstrip(".") for part in path.parent.parts[1:][-MAX_PARENT_COUNT:]]
    names = [
        "_".join([*parents[len(parents) - depth :], last_part])
        for last_part in (stem, f"{stem}_{path.suffix[1:]}")
        for depth in range(len(parents) + 1)
    ]
    hashed_name = f"{stem[:40]}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    longer_names = [name for name in names[1:] if len(os.fsencode(name)) <= MAX_NAME_BYTES]
    return [stem, *longer_names, hashed_name]


def _normalize_name(name: str) -> str:
    """Remove what many file systems ignore: case, Unicode composition, trailing dots and spaces."""
    return unicodedata.normalize("NFC", name).casefold().rstrip(". ")
