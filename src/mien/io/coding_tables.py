"""Parse tabular codings: a row per event, a row per START and STOP, or a column per tier.

ELAN's tab-delimited export has no header by default. Its row is a tier, a participant, some times,
the annotation, and the file's name and path. All but the times are optional, and each of start, end
and duration may appear in up to four notations.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import dropwhile, pairwise
from math import inf, nan
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mien.core.errors import MienError
from mien.core.events import EVENT_COLUMNS, REVIEW_STATES, Event, build_event, normalize_label
from mien.core.tracks import NO_FACE
from mien.io import coding_dialects as dialects
from mien.io.event_files import REJECTED_PREFIX
from mien.io.table_reader import (
    MISSING_VALUES,
    ROUNDING_TOLERANCE_SECONDS,
    NoHeaderError,
    Row,
    build_text_table,
    check_letters,
    check_rows,
    find_time_column,
    has_onset_column,
    is_time_column,
    normalize_name,
    parse_numbers,
    parse_seconds,
    parse_times,
    read_rows,
    read_table,
)
from mien.io.table_writer import unescape_cell

# Accepted column names, in order of priority.
LABEL_COLUMNS = (
    *("trial_type", "label", "behavior", "behaviour"),
    *("code", "annotation", "event", "type"),
)
FACE_COLUMNS = "face_id", "face"
SUBJECT_COLUMNS = "subject", "participant", "person", "subject_id", "participant_id"
RECORDING_COLUMNS = (
    *("observation_id", "media_file", "media_file_name", "media_file_path"),
    *("video", "video_id", "recording", "input", "file", "file_name", "filename", "file_path"),
)
STATUS_COLUMNS = "status", "behavior_type"  # BORIS's START, STOP and POINT
_ELAN_TIME = re.compile(r"(begin_time|end_time|duration)_(hh:mm:ss.*|ss\.msec|msec|pal.*|ntsc)")
_MEASURE_COLUMNS = [
    name for name, dtype in EVENT_COLUMNS.items() if dtype is float and not is_time_column(name)
]
_USED_COLUMNS = {*LABEL_COLUMNS, *FACE_COLUMNS, *SUBJECT_COLUMNS, *RECORDING_COLUMNS}
_USED_COLUMNS |= {*STATUS_COLUMNS, *_MEASURE_COLUMNS, "tier", "direction", "review"}
_USED_COLUMNS |= {*dialects.BORIS_COLUMNS}
_ID_COLUMNS = *RECORDING_COLUMNS, *SUBJECT_COLUMNS, "face_id"
_HEADER_DESCRIPTION = (
    "a column for the start (onset, start or begin)"
    " and one for the label (trial_type, label or behavior)"
)

_TIME = re.compile(r"\s*\d+(:\d+){0,3}([.,]\d+)?\s*")
_TIMECODE = r"\d+(:\d+){3}"  # ends in a frame count, at an unspecified frame rate
MAX_TITLE_LINES = 20
MIN_MEDIAN_DURATION_MS = 20  # with a shorter median duration, integers are not milliseconds


class CodedEvent(NamedTuple):
    """A manually coded event and its context. The label is empty if only the tier provides one."""

    event: Event
    tier: str = ""
    subject: str = ""
    recording_names: tuple[str, ...] = ()  # alternative identifiers of its video


def read_coded_events(path: Path, allow_ambiguous_letters: bool = False) -> list[CodedEvent]:
    """Read a coding table, in each video's time. `face_id` defaults to `NO_FACE`."""
    table = _read_coding_table(path, allow_ambiguous_letters)
    if table.empty:
        return []
    if dialects.is_translated_elan(table.columns):
        table = dialects.translate_elan_columns(table)
    dialects.check_single_file_observations(table, path)
    if dialects.list_datavyu_columns(table.columns):
        id_columns = [name for name in table.columns if name in _ID_COLUMNS]
        table = dialects.melt_datavyu_columns(table, id_columns, path)
    elif not has_onset_column(table.columns):
        table = _pair_start_stop_rows(table, path)
    elif _has_column_per_tier(table.columns):
        table = _melt_tier_columns(table)
    onset, duration = parse_times(table, path)
    if (offsets := dialects.read_boris_offsets(table, path)).any():
        onset = (onset - offsets).round(6)
    tiers = _get_cells(table, "tier")
    labels, reviews = _parse_labels(table, tiers, path)
    columns: dict[str, list[Any]] = {
        "onset": onset.tolist(),
        "duration": duration.tolist(),
        "trial_type": labels,
        "face_id": _parse_face_ids(table, path),
        "score": [np.nan] * len(table),
        "direction": [text.lower() or None for text in _get_cells(table, "direction")],
        "review": reviews,
    }
    for name in table.columns.intersection(_MEASURE_COLUMNS):
        columns[name] = parse_numbers(table[name], path).tolist()
    rows = zip(*columns.values(), strict=True)
    events = [build_event(**dict(zip(columns, row, strict=True))) for row in rows]
    subjects = _get_cells(table, *SUBJECT_COLUMNS)
    coded = [*map(CodedEvent, events, tiers, subjects, _get_recording_names(table), strict=True)]
    return [*_split_by_file(coded, table, path)] if dialects.has_boris_playlists(table) else coded


def _split_by_file(rows: list[CodedEvent], table: pd.DataFrame, path: Path) -> Iterator[CodedEvent]:
    """Convert BORIS's times, which continue across an observation's files, to each file's own."""
    columns = "observation_id", dialects.BORIS_SOURCE, dialects.BORIS_DURATIONS
    playlists: dict[tuple[str, ...], list[tuple[str, float]]] = {}
    for row, *cells in zip(rows, *(_get_cells(table, name) for name in columns), strict=True):
        observation, source, durations = key = tuple(cells)
        prefix = (observation,) if observation else ()
        if key not in playlists:
            playlists[key] = list(dialects.parse_boris_playlist(source, durations, path))
            if len(playlists[key]) > 1:
                # A rejected placeholder lists each file as coded, even if it has no event.
                placeholder = Event(0, 0, row.event.trial_type, NO_FACE, nan, review="rejected")
                for name, _ in playlists[key]:
                    yield row._replace(event=placeholder, recording_names=(*prefix, name))
        if len(files := playlists[key]) < 2:
            yield row._replace(recording_names=(*prefix, files[0][0])) if files else row
            continue
        event = row.event
        for (name, start), (_, end) in pairwise([*files, ("", inf)]):
            onset = max(event.onset, start)
            if onset < end and (event.end > start or event.onset == start):
                duration = round(min(event.end, end) - onset, 6)
                part = replace(event, onset=round(onset - start, 6), duration=duration)
                yield row._replace(event=part, recording_names=(*prefix, name))


def _read_coding_table(path: Path, allow_ambiguous_letters: bool) -> pd.DataFrame:
    header: set[str] = set()

    def is_header(names: set[str]) -> bool:
        header.clear()
        header.update(names)
        if _is_dialect(names):
            return True
        has_labels = _find_column(names, *LABEL_COLUMNS, "tier") is not None
        if has_onset_column(names):
            return has_labels or _has_column_per_tier(names)
        has_status = _find_column(names, *STATUS_COLUMNS) is not None
        return has_labels and has_status and bool(find_time_column(names, ["time"]))

    def is_used_column(name: str) -> bool:
        is_time = is_time_column(name) or bool(find_time_column([name], ["time"]))
        is_modifier = name.startswith("modifier")
        uses_all = _has_column_per_tier(header) or _is_dialect(header)
        return is_time or is_modifier or name in _USED_COLUMNS or uses_all

    try:
        return read_table(
            path,
            is_header,
            is_used_column,
            _HEADER_DESCRIPTION,
            as_text=True,
            allow_ambiguous_letters=allow_ambiguous_letters,
        )
    except NoHeaderError:
        if (table := _read_headerless_table(path)) is None:
            raise
        check_letters(table, path)
        return table


def _is_dialect(names: set[str]) -> bool:
    return bool(dialects.list_datavyu_columns(names)) or dialects.is_translated_elan(names)


def _has_column_per_tier(names: Iterable[str]) -> bool:
    has_elan_times = any(_ELAN_TIME.fullmatch(name) for name in names)
    return has_elan_times and not _find_column(names, "annotation", "tier", "trial_type", "label")


def _melt_tier_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Convert a table with one column per tier to one row per annotation."""
    id_columns = [
        name for name in table.columns if _ELAN_TIME.fullmatch(name) or name in _ID_COLUMNS
    ]
    stacked = table.melt(id_columns, var_name="tier", value_name="annotation", ignore_index=False)
    return stacked.dropna(subset="annotation")


def _pair_start_stop_rows(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Join each START row to its STOP row. A POINT row has zero duration."""
    time = parse_seconds(table, find_time_column(table.columns, ["time"]), path)
    check_rows(~np.isnan(time), table, path, "has no time")
    status = np.char.upper(_get_cells(table, *STATUS_COLUMNS))
    is_valid = np.isin(status, ["START", "STOP", "POINT"])
    check_rows(is_valid, table, path, "is none of START, STOP and POINT")
    modifiers = [_get_cells(table, name) for name in table.columns if name.startswith("modifier")]
    labels = [normalize_name(normalize_label(label)) for label in _get_cells(table, *LABEL_COLUMNS)]
    subjects = _get_cells(table, *SUBJECT_COLUMNS)
    recordings = _get_recording_names(table)
    if dialects.has_boris_playlists(table):  # a state may stop in a later file
        columns = (_get_cells(table, name) for name in ("observation_id", dialects.BORIS_SOURCE))
        recordings = [*zip(*columns, strict=True)]
    keys = [*zip(recordings, subjects, labels, *modifiers, strict=True)]
    end = time.copy()
    open_rows: dict[tuple, int] = {}
    # At equal times, a STOP sorts before a START, regardless of the row order.
    for row in np.lexsort([status != "STOP", time]).tolist():
        if status[row] == "START" and open_rows.setdefault(keys[row], row) != row:
            break
        if status[row] == "STOP":
            if keys[row] not in open_rows:
                raise MienError(f"{path}: line {table.index[row]}: this STOP has no START")
            end[open_rows.pop(keys[row])] = time[row]
    if open_rows:
        row = open_rows.get(keys[row], min(open_rows.values()))
        raise MienError(f"{path}: line {table.index[row]}: this START has no STOP")
    intervals = pd.DataFrame({"onset": time, "end": end}, table.index).astype("string")
    other_columns = [name for name in table.columns if not is_time_column(name)]
    return table[other_columns].join(intervals)[status != "STOP"]


def _parse_labels(
    table: pd.DataFrame, tiers: list[str], path: Path
) -> tuple[list[str], list[str | None]]:
    """Return the labels and review states. `REJECTED_PREFIX` implies the state "rejected"."""
    name = _find_column(table.columns, *LABEL_COLUMNS)
    texts = [
        *map(cache(unescape_cell), table[name].fillna("").tolist() if name else [""] * len(table))
    ]
    has_label = np.array([bool(text or tier) for text, tier in zip(texts, tiers, strict=True)])
    check_rows(has_label, table, path, "has no label")
    reviews = [text.lower() or None for text in _get_cells(table, "review")]
    is_valid = np.array([review is None or review in REVIEW_STATES for review in reviews])
    check_rows(is_valid, table, path, f"review is none of {', '.join(REVIEW_STATES)} and n/a")
    for row, text in enumerate(texts):
        if text.lower().startswith(REJECTED_PREFIX) and reviews[row] is None:
            reviews[row] = "rejected"
    labels = {
        text: normalize_label(re.sub(f"(?i)^{REJECTED_PREFIX}(?=.)", "", text))
        for text in set(texts)
    }
    return [labels[text] for text in texts], reviews


def _parse_face_ids(table: pd.DataFrame, path: Path) -> list[int]:
    if not (name := _find_column(table.columns, *FACE_COLUMNS)):
        return [NO_FACE] * len(table)
    face_ids = parse_numbers(table[name], path)
    is_index = (face_ids >= 0) & (face_ids < 1e9) & (face_ids == face_ids.round())
    check_rows(is_index | np.isnan(face_ids), table, path, f"{name} is not a non-negative integer")
    return np.nan_to_num(face_ids, nan=NO_FACE).astype(int).tolist()


def _get_recording_names(table: pd.DataFrame) -> list[tuple[str, ...]]:
    columns = [_get_cells(table, name) for name in RECORDING_COLUMNS if name in table]
    remove_blanks = cache(lambda names: tuple(filter(None, names)))  # rows share their tuples
    return [*map(remove_blanks, zip(*columns, strict=True))] if columns else [()] * len(table)


def _get_cells(table: pd.DataFrame, *candidates: str) -> list[str]:
    """Return the first existing column of `candidates`, with "" for missing values."""
    name = _find_column(table.columns, *candidates)
    cells = table[name].fillna("").tolist() if name else [""] * len(table)
    texts = {cell: "" if cell in MISSING_VALUES else unescape_cell(cell) for cell in set(cells)}
    return [texts[cell] for cell in cells]


def _find_column(names: Iterable[str], *candidates: str) -> str | None:
    return next((name for name in candidates if name in names), None)


def _read_headerless_table(path: Path) -> pd.DataFrame | None:
    """Read ELAN's headerless export and name its columns. Return None for any other layout."""
    for rows in read_rows(path).values():
        try:
            nonempty_rows = [row for row in rows if any(cell.strip() for cell in row[1])]
        except csv.Error:
            continue
        body = list(dropwhile(lambda row: not _find_time_indices(row), nonempty_rows))
        titles = nonempty_rows[: len(nonempty_rows) - len(body)]
        if not body or len(titles) > MAX_TITLE_LINES:
            continue
        if any(len([cell for cell in cells if cell.strip()]) > 2 for _, cells in titles):
            continue  # not a title, but a corrupt row or an unrecognized header
        width = max(len(cells) for _, cells in body)
        table = build_text_table(body, {f"column {index + 1}": index for index in range(width)})
        return _infer_columns(table, _find_time_indices(body[0]), path)
    return None


def _find_time_indices(row: Row) -> range:
    """Return the indices of the first run of two or more time cells that starts by index 2."""
    cell_types = "".join("t" if _TIME.fullmatch(cell) else "-" for cell in row[1])
    runs = [range(*run.span()) for run in re.finditer("tt+", cell_types) if run.start() <= 2]
    return runs[0] if runs else range(0)


def _infer_columns(table: pd.DataFrame, time_indices: range, path: Path) -> pd.DataFrame:
    times: list[np.ndarray] = []
    start, stop = time_indices.start, time_indices.stop
    for index in time_indices:
        column = table.iloc[:, index]
        if column.str.fullmatch(_TIMECODE).all():
            continue
        if len(times) >= 2 and not column.str.fullmatch(_TIME.pattern).fillna(False).all():
            stop = index  # the annotation column, whose first cell is numeric
            break
        seconds = parse_seconds(table, str(column.name), path)
        if column.str.isdigit().all() and not (times and _is_same_time(seconds, times[-1])):
            seconds = seconds / 1000
        if times and _is_same_time(seconds, times[-1]):
            continue
        if len(times) >= 2 and not _is_same_time(seconds, times[1] - times[0]):
            stop = index
            break
        times.append(seconds)
    if len(times) < 2 or (len(times) == 2 and not (times[1] >= times[0]).all()):
        problem = "has no header, and no plain starts and ends in seconds or milliseconds"
        raise MienError(f"{path}: {problem}; add a line that names its columns")
    if 1000 * np.median(times[1] - times[0]) < MIN_MEDIAN_DURATION_MS:
        problem = "has no header, and the unit of its times is unclear"
        raise MienError(f"{path}: {problem}; add a line that names its columns")
    indices = dict(zip(("tier", "participant"), range(start), strict=False))
    indices |= zip(("annotation", "file"), range(stop, len(table.columns)), strict=False)
    named = table.iloc[:, :0].assign(**{name: table.iloc[:, i] for name, i in indices.items()})
    if named.columns.empty:
        raise MienError(f"{path}: has no header, and no column of labels")
    if "file" in named and not named.file.str.lower().str.endswith(".eaf").all():
        del named["file"]
    intervals = pd.DataFrame({"onset": times[0], "end": times[1]}, table.index)
    return named.join(intervals.astype("string"))


def _is_same_time(first_times: np.ndarray, second_times: np.ndarray) -> bool:
    return bool((np.abs(first_times - second_times) <= ROUNDING_TOLERANCE_SECONDS / 10).all())
