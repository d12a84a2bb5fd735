"""A study's recordings, and the sheet that gives their names, sessions and clock offsets."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mien.core.errors import MienError, warn
from mien.core.numerics import retain_freed_memory
from mien.core.settings import PathLike, Settings, check_names
from mien.core.summary import Summary
from mien.io.files import make_absolute
from mien.io.table_writer import unescape_cell
from mien.storage.analysis import Analysis
from mien.storage.directory import STORED_SHEET_FILE, get_source_path, read_summary
from mien.storage.results import load
from mien.storage.study_index import list_distinct_results, require_one_analysis

if TYPE_CHECKING:
    import pandas as pd

RECORDING_COLUMNS = "input", "recording", "file", "video", "filename", "file_name"
SHEET_SUFFIXES = ".csv", ".tsv", ".txt", ".xlsx"
SEAT_COLUMNS = "left", "middle", "right"
_METADATA_COLUMNS = "names", *SEAT_COLUMNS, "offset", "session"


class RecordingMetadata(NamedTuple):
    """One row of the recordings sheet."""

    names: tuple[str, ...] = ()  # from left to right
    offset: float = 0.0  # the shared clock's time at this recording's time 0, in seconds
    session: str | None = None  # recordings of one session are simultaneous
    has_offset: bool = False  # whether the sheet gives `offset`; a blank cell is NaN


class RecordingIndex:
    """Looks up a recording by trailing path components, with or without the file suffix."""

    def __init__(self, paths: Iterable[Path], directory_names: Iterable[str] = ()) -> None:
        self._indices: defaultdict[str, set[int]] = defaultdict(set)
        for index, path in enumerate(paths):
            for start in range(len(path.parts)):
                tail = PurePosixPath(*path.parts[start:])
                for key in (tail, tail.parent / tail.stem):
                    self._indices[_normalize_key(str(key))].add(index)
        self._by_directory = {_normalize_key(name): i for i, name in enumerate(directory_names)}

    def find_index(self, text: str, location: str) -> int | None:
        """Return the index of the recording that `text` names, or None. Errors cite `location`."""
        key = _normalize_key(text)
        while key.startswith(("./", "../")):
            key = key.partition("/")[2]
        if key.isdigit() and key not in self._indices:  # spreadsheets strip leading zeros
            padded = [name for name in self._indices if name.isdigit() and name.lstrip("0") == key]
            key = padded[0] if len(padded) == 1 else key
        indices = self._indices.get(key, set())
        if len(indices) > 1:
            problem = f"{text!r} matches several recordings"
            raise MienError(f"{location}: {problem}; add its directory or suffix")
        return next(iter(indices), self._by_directory.get(key))


def read_metadata(
    path: Path, recording_index: RecordingIndex
) -> tuple[dict[int, RecordingMetadata], list[str]]:
    """Return the metadata by recording index, and an error message for each unmatched row."""
    from mien.io.table_reader import parse_numbers, read_table

    table = read_table(
        path,
        lambda names: bool(names & {*RECORDING_COLUMNS} and names & {*_METADATA_COLUMNS}),
        lambda name: name in (*RECORDING_COLUMNS, *_METADATA_COLUMNS),
        "a column of recordings (input), and names, left and right, offset or session",
        as_text=True,
    )
    recordings = get_text_cells(table, RECORDING_COLUMNS)
    offsets = parse_numbers(table["offset"], path) if "offset" in table else np.zeros(len(table))
    seats = zip(*(get_text_cells(table, [name]) for name in SEAT_COLUMNS), strict=True)
    sessions = unify_spellings(get_text_cells(table, ["session"]))
    columns = recordings, get_text_cells(table, ["names"]), seats, offsets, sessions
    has_offsets = "offset" in table
    metadata, errors = dict[int, RecordingMetadata](), []
    for line, text, name_list, seat_names, offset, session in zip(
        table.index, *columns, strict=True
    ):
        location = f"{path}: line {line}"
        if text is None:
            if name_list or any(seat_names) or session:
                raise MienError(f"{location}: names no recording")
            continue
        if np.isnan(offset) and not session:
            raise MienError(f"{location}: has no offset; write 0 if the clocks agree")
        if (index := recording_index.find_index(text, location)) is None:
            errors.append(f"{location}: there is no recording {text!r}")
        elif index in metadata:
            raise MienError(f"{location}: {text!r} already has a row")
        else:
            names = _parse_names(name_list, seat_names, location)
            has_offset = has_offsets and not np.isnan(offset)
            metadata[index] = RecordingMetadata(names, float(offset), session, has_offset)
    return metadata, errors


def is_sheet_path(names: object) -> bool:
    """Return whether the `names` argument is the path of a sheet rather than a list of names."""
    is_path = isinstance(names, os.PathLike)
    return is_path or (isinstance(names, str) and names.lower().endswith(SHEET_SUFFIXES))


def read_input_settings(
    settings: Settings, sheet: Path, sources: list[Path]
) -> Callable[[Path], Settings]:
    """Return a function from a source to `settings` with its names, which raises if it has none."""
    metadata, errors = read_metadata(sheet, RecordingIndex(map(make_absolute, sources)))
    rows = {sources[index]: row for index, row in metadata.items()}

    def get_settings(source: Path) -> Settings:
        if source not in rows or not rows[source].names:
            hint = f" ({errors[0]})" if errors and source not in rows else ""
            raise MienError(f"{source}: {sheet.name} gives no names for it{hint}")
        return replace(settings, names=rows[source].names)

    return get_settings


def get_text_cells(table: pd.DataFrame, names: Iterable[str]) -> list[str | None]:
    """Return the first existing column of `names`, with None for blank cells."""
    name = next((name for name in names if name in table), None)
    if name is None:
        return [None] * len(table)
    return [unescape_cell(cell.strip()) or None for cell in table[name].fillna("")]


def unify_spellings(cells: list[str | None]) -> list[str | None]:
    """Replace variants such as `Play`, `play` and `play.` with the first spelling in `cells`."""
    canonical: dict[str, str] = {}
    return [cell and canonical.setdefault(_normalize_key(cell).rstrip("."), cell) for cell in cells]


def _parse_names(
    name_list: str | None, seat_names: Iterable[str | None], location: str
) -> tuple[str, ...]:
    cells = name_list.split(",") if name_list else seat_names
    names = tuple(cell.strip() for cell in cells if cell)
    try:
        check_names(names)
    except MienError as error:
        raise MienError(f"{location}: {error}") from error
    return names


def _normalize_key(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\\", "/")


@dataclass(frozen=True)
class Recording:
    """A result that has not been loaded yet."""

    directory: Path
    summary: Summary
    name: str  # the input's file name, prefixed with its result directory if not unique
    metadata: RecordingMetadata

    @property
    def span(self) -> tuple[float, float]:
        """The start and end on the shared clock: time 0, and the end of the last frame."""
        summary, offset = self.summary, self.metadata.offset
        end = offset + summary.end + max(summary.frame_duration, 1e-3)
        return offset + min(summary.start, 0), end

    def load(self) -> Analysis:
        """Load the corrected result, with times shifted to the shared clock."""
        result, offset = load(self.directory), self.metadata.offset
        if not offset:
            return result
        tracks = replace(result.tracks, time=result.tracks.time + offset)
        checked = tuple(
            item._replace(start=item.start + offset, end=item.end + offset)
            for item in result.checked
        )
        return replace(result, tracks=tracks, events=result.events.shifted(offset), checked=checked)


def find_recordings(results: PathLike, sheet: PathLike | None = None) -> list[Recording]:
    """List the results at or under `results`. `sheet` provides their offsets and sessions."""
    retain_freed_memory()  # the callers compute on the tracks of one recording after another
    directories = list_distinct_results(Path(results))
    summaries = {path: summary for path in directories if (summary := read_summary(path))}
    if not summaries:
        raise MienError(f"{Path(results)}: holds no results of mien analyze")
    for path, summary in summaries.items():
        if summary.corrected and not summary.revision:  # release 0.2 set that for a name too
            summaries[path] = load(path).summary_record
    input_counts = Counter(summary.input for summary in summaries.values())
    recordings = []
    for directory, summary in summaries.items():
        name = summary.input
        if input_counts[name] > 1:
            name = f"{directory.name}/{name}"
        recordings.append(Recording(directory, summary, name, RecordingMetadata()))
    return recordings if sheet is None else _attach_metadata(recordings, Path(sheet))


def find_comparable_recordings(results: PathLike, sheet: PathLike | None) -> list[Recording]:
    """Like `find_recordings`, but raise unless the same detectors and settings made all.

    `sheet` defaults to the one that `analyze` stored.
    """
    recordings = find_recordings(results, sheet or find_stored_sheet(results))
    require_one_analysis(Path(results), {item.directory: item.summary for item in recordings})
    return recordings


def find_stored_sheet(results: PathLike) -> Path | None:
    """Return the sheet that `analyze` stored in the directory `results`, if there is one."""
    path = Path(results) / STORED_SHEET_FILE
    return path if path.is_file() else None


def build_recording_index(recordings: list[Recording], sheet: Path | None = None) -> RecordingIndex:
    """Index `recordings` by result directory name and, except for a stored `sheet`, input path."""
    sources = [get_source_path(recording.directory, recording.summary) for recording in recordings]
    is_stored = sheet is not None and sheet.name == STORED_SHEET_FILE
    return RecordingIndex(
        [] if is_stored else sources, [item.directory.name for item in recordings]
    )


def _attach_metadata(recordings: list[Recording], sheet: Path) -> list[Recording]:
    metadata, errors = read_metadata(sheet, build_recording_index(recordings, sheet))
    is_stored = sheet.name == STORED_SHEET_FILE  # results may have been added or removed since
    if errors and len(recordings) > 1 and not is_stored:
        raise MienError(errors[0])
    attached = []
    for index, recording in enumerate(recordings):
        if index not in metadata and not is_stored:
            raise MienError(f"{sheet}: has no row for {recording.name}")
        row, record = metadata.get(index, RecordingMetadata()), recording.summary.session
        if not row.has_offset and record and record.name == row.session:
            if record.offset is None:
                warn(recording.name, f"has no offset, so it is not part of {row.session!r}")
                row = row._replace(session=None)
            row = row._replace(offset=record.offset or 0.0)
        elif np.isnan(row.offset) and is_stored:  # it is alone in its session
            row = row._replace(offset=0.0)
        elif np.isnan(row.offset):
            advice = "write 0 if the clocks agree, or estimate it with mien analyze --recordings"
            raise MienError(f"{sheet}: {recording.name} has no offset; {advice}")
        attached.append(replace(recording, metadata=row))
    return attached
