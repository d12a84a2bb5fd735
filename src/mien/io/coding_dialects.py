"""Convert the exports of BORIS, Datavyu and a non-English ELAN to plain coding tables."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from mien.core.errors import MienError
from mien.io.table_reader import (
    HEAD_ROWS,
    check_rows,
    normalize_name,
    parse_numbers,
    parse_seconds,
    read_rows,
)

BORIS_OFFSET, BORIS_SOURCE, BORIS_DURATIONS = "time_offset_(s)", "source", "media_duration_(s)"
BORIS_COLUMNS = BORIS_OFFSET, BORIS_SOURCE, BORIS_DURATIONS
BORIS_FILE_COLUMNS = "media_file", "media_file_name", "media_file_path"
ELAN_TIME = re.compile(r"(.+?)_(hh:mm:ss.*|ss\.msec|msec|pal(?:_.*)?|ntsc)")
_ELAN_TIME_NAMES = "begin_time", "end_time", "duration"  # in the order in which ELAN writes them
_GERMAN_TIME_NAMES = "anfangszeit", "endzeit", "dauer"
_DATAVYU_FIELDS = "ordinal", "onset", "offset"


def is_translated_elan(names: Iterable[str]) -> bool:
    """Return whether `names` have ELAN's time notations, under names that are not English."""
    prefixes = _list_elan_prefixes(names)
    english_names = {*_ELAN_TIME_NAMES, "onset", "start", "start_time", "begin"}
    return len(prefixes) in (2, 3) and not english_names & {*prefixes}


def translate_elan_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Rename the time columns by their German names or their order, and ELAN's file columns."""
    english = dict(zip(_list_elan_prefixes(table.columns), _ELAN_TIME_NAMES, strict=False))
    english |= zip(_GERMAN_TIME_NAMES, _ELAN_TIME_NAMES, strict=True)
    matches = filter(None, map(ELAN_TIME.fullmatch, table.columns))
    names = {match[0]: f"{english[match[1]]}_{match[2]}" for match in matches}
    is_file = table.apply(lambda column: column.fillna("").str.lower().str.endswith(".eaf").all())
    names |= zip(table.columns[is_file], ("file", "file_path"), strict=False)
    return table.rename(columns=names)


def _list_elan_prefixes(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(match[1] for match in map(ELAN_TIME.fullmatch, names) if match))


def list_datavyu_columns(names: Iterable[str]) -> list[str]:
    """Return each COLUMN for which `names` have both `COLUMN.onset` and `COLUMN.offset`."""
    names = list(names)
    columns = (name.removesuffix(".onset") for name in names if name.endswith(".onset"))
    return [column for column in columns if f"{column}.offset" in names]


def melt_datavyu_columns(table: pd.DataFrame, id_columns: list[str], path: Path) -> pd.DataFrame:
    """Return a row per cell and code. The tier is COLUMN, or COLUMN.CODE if it has several."""
    blocks = []
    for column in list_datavyu_columns(table.columns):
        names = [name for name in table.columns if name.startswith(f"{column}.")]
        # An export of nested columns repeats the outer cell on each row.
        cells = table.dropna(how="all", subset=names).drop_duplicates([*names, *id_columns])
        onset, end = (
            _parse_datavyu_times(cells, f"{column}.{field}", path) for field in ("onset", "offset")
        )
        end = np.where(end == 0, onset, end)  # 0 is an offset that was never set
        times = cells[id_columns].assign(onset=onset, end=end).astype("string")
        codes = cells[[name for name in names if name[len(column) + 1 :] not in _DATAVYU_FIELDS]]
        codes = codes.replace(r"^<.*>$", None, regex=True)  # the placeholder of an empty code
        blocks.append(times.assign(tier=column)[codes.isna().all(axis=1)])
        for name, values in codes.items():
            tier = column if len(codes.columns) == 1 else str(name)
            blocks.append(times.assign(tier=tier, annotation=values)[values.notna()])
    return pd.concat(blocks)


def _parse_datavyu_times(cells: pd.DataFrame, name: str, path: Path) -> np.ndarray:
    """Parse milliseconds, or `hh:mm:ss:mmm`."""
    text = cells[name].str.replace(r"^(\d+:\d+:\d+):(\d{3})$", r"\1.\2", regex=True)
    unit_name = f"{name.rpartition('.')[2]}_ms"
    return parse_seconds(text.to_frame(unit_name), unit_name, path)


def read_boris_offsets(table: pd.DataFrame, path: Path) -> np.ndarray:
    """Return the seconds that BORIS has added to each row's times."""
    if BORIS_OFFSET in table:
        offsets = parse_numbers(table[BORIS_OFFSET], path)
        if np.nan_to_num(offsets).any():
            check_rows(~np.isnan(offsets), table, path, "has no Time offset (s), but other rows do")
        return np.nan_to_num(offsets)
    if "status" in table:  # BORIS 7 writes the offset above the header
        for rows in read_rows(path, read_all=False).values():
            for line, cells in islice(rows, HEAD_ROWS):
                if len(cells) > 1 and normalize_name(cells[0]) == BORIS_OFFSET:
                    cell = pd.Series([cells[1]], [line], name=BORIS_OFFSET)
                    return np.full(len(table), np.nan_to_num(parse_numbers(cell, path)[0]))
    return np.zeros(len(table))


def has_boris_playlists(table: pd.DataFrame) -> bool:
    """Return whether `table` lists each observation's files and their durations."""
    return BORIS_SOURCE in table and BORIS_DURATIONS in table


def check_single_file_observations(table: pd.DataFrame, path: Path) -> None:
    """Raise if an observation spans several files whose durations are not given."""
    name = next((name for name in BORIS_FILE_COLUMNS if name in table), None)
    if name and "observation_id" in table and not has_boris_playlists(table):
        first_files = table.groupby("observation_id", dropna=False)[name].transform("first")
        is_valid = (table[name] == first_files).fillna(True).to_numpy(bool)
        problem = "its observation spans several files, so the columns Source and Media duration"
        check_rows(
            is_valid, table, path, f"{problem} (s) are needed; export it from BORIS 8 or later"
        )


def parse_boris_playlist(source: str, durations: str, path: Path) -> Iterator[tuple[str, float]]:
    """Yield each file of the first player, and the observation's time at which it starts."""
    first_player = re.split(r"(?i)[;|\s]*player #\d+:", source)[:2][-1]
    start, texts = 0.0, re.split("[;|]", durations)
    names = [name.strip() for name in first_player.split(";") if name.strip()]
    for index, name in enumerate(names):
        if index:
            try:
                start += float(texts[index - 1].replace(",", "."))
            except (IndexError, ValueError) as error:
                problem = f"Media duration (s) is {durations!r}, not a number for each of {names}"
                raise MienError(f"{path}: {problem}") from error
        yield name, start
