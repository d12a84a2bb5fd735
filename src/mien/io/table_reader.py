"""Read user-made tables, with any delimiter, encoding, letter case, title or time unit."""

import csv
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, time, timedelta
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from mien.core.errors import MienError, report_read_errors

Row = tuple[int, list[str]]  # 1-based line number, and cells
MAX_WORKBOOK_BYTES = 50 << 20
MAX_WORKBOOK_CELLS = 5_000_000
MAX_CELL_LINES = 200
_NUMERAL = re.compile(r'[\s"]*-?\d[\d.,:]*[\s"]*')

BLOCK_ROWS = 10_000
HEAD_BYTES = 1 << 17
HEAD_ROWS = 100  # the header must be within these rows
MAX_NUMERIC_TABLE_BYTES = 8 << 30
MAX_TEXT_TABLE_BYTES = 200 << 20
DELIMITERS = "\t;,|"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")  # the last two get an error message
MISSING_VALUES = ["", "n/a", "N/A", "NA", "NaN", "nan", "-nan", "-nan(ind)", "#N/A"]
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "cp1252"]
# Outside ASCII, only these mean the same in Windows-1252 and Windows-1250 and are not Mac letters.
_AMBIGUOUS_LETTER = re.compile("[^\x00-\x7f\xa0°µÁÂÄÇÉËÍÎÓÔÖÚÜÝßáâäçéëíîóôöúüý]")
_LINE_END = re.compile(r"\r\n|\r|\n")

# Accepted column names, in order of priority. Each may be followed by `time` and a unit.
TIME_NAMES = {
    "onset": ("onset", "start", "begin"),
    "duration": ("duration",),
    "end": ("end", "stop", "offset"),
}
CLOCK_PATTERN = r"^\s*(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)\s*$"
ROUNDING_TOLERANCE_SECONDS = 0.0215  # between a rounded end and a rounded onset plus duration
_MILLISECOND_UNITS = ("ms", "msec", "milliseconds")
_UNITS = "|".join(["s", "secs?", "seconds", r"ss\.msec", r"hh:mm:ss\.ms", *_MILLISECOND_UNITS])
_TIME_NAME = re.compile(rf"([a-z]+?)(?:_?time)?(?:[_(\[]+({_UNITS})[)\]]?)?")


def split_lines(lines: list[str], delimiter: str) -> Iterator[Row]:
    """Parse `lines` into rows. A quoted cell may span lines, unless they look like data rows."""
    index = 0
    while index < len(lines):
        line, line_count = lines[index], 1
        if '"' not in line:
            cells = line.split(delimiter)
        else:
            # The extra line shows whether a quote is still open at the end.
            lookahead = [*lines[index : index + MAX_CELL_LINES], ""]
            terminated = (f"{text}\n" for text in lookahead)
            reader = csv.reader(terminated, delimiter=delimiter, skipinitialspace=True)
            cells, line_count = next(reader), reader.line_num
            if line_count == len(lookahead) or _has_data_rows(lookahead[:line_count], delimiter):
                cells, line_count = [cell.strip().strip('"') for cell in line.split(delimiter)], 1
        yield index + 1, cells
        index += line_count


def _has_data_rows(lines: list[str], delimiter: str) -> bool:
    """Return whether a later line has numbers in the same columns as the first line."""
    first_columns, *later_columns = (
        {index for index, cell in enumerate(line.split(delimiter)) if _NUMERAL.fullmatch(cell)}
        for line in lines
    )
    min_count = min(len(first_columns), 2)
    return min_count > 0 and any(len(first_columns & later) >= min_count for later in later_columns)


def read_workbook(path: Path) -> dict[str, list[Row]]:
    """Return each visible sheet of an `.xlsx` file. Formulas give their last saved values."""
    import openpyxl

    if path.stat().st_size > MAX_WORKBOOK_BYTES:
        raise MienError(f"{path}: workbooks are limited to {MAX_WORKBOOK_BYTES >> 20} MB")
    sheets: dict[str, list[Row]] = {}
    cell_count = 0
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles
        try:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state != "visible":
                    continue
                sheet.reset_dimensions()  # many programs write incorrect dimensions
                sheets[sheet.title] = []
                for line_number, cells in enumerate(islice(sheet.rows, 1 << 20), 1):
                    cell_count += len(cells)
                    if cell_count > MAX_WORKBOOK_CELLS:
                        raise MienError(f"{path}: has over {MAX_WORKBOOK_CELLS:,} cells")
                    texts = [_format_cell(cell.value, cell.number_format) for cell in cells]
                    sheets[sheet.title].append((line_number, texts))
        except MienError:
            raise
        except Exception as error:  # zipfile, the XML parser and openpyxl raise unrelated types
            raise MienError(f"{path}: not a readable workbook; save it as .xlsx or CSV") from error
    return sheets


def _format_cell(value: object, number_format: str | None) -> str:
    if isinstance(value, time):
        value = datetime.combine(datetime.min, value) - datetime.min
    if isinstance(value, timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        text = f"{minutes // 60:.0f}:{minutes % 60:02.0f}"
        if re.fullmatch(r"(?i)\[?h+\]?:mm(;@)?", number_format or ""):
            # Excel stores a typed 0:08 as 8 minutes. It is read as displayed, as in a CSV file.
            return f"{text}:{seconds:02.0f} in the cell format h:mm" if seconds else text
        return f"{text}:{seconds:06.3f}"
    if isinstance(value, float):
        return f"{value:.15g}"
    return "" if value is None else str(value)


class NoHeaderError(MienError):
    """No line of a table has the required column names."""


def read_table(
    path: Path,
    is_header: Callable[[set[str]], bool],
    is_used_column: Callable[[str], bool],
    header_description: str,
    repeatable_columns: Collection[str] = (),
    as_text: bool = False,
    allow_ambiguous_letters: bool = False,
    reduce_block: Callable[[pd.DataFrame], pd.DataFrame] = lambda block: block,
) -> pd.DataFrame:
    """Return the used columns, with normalized names, indexed by line number, without empty rows.

    The header is the first line whose names satisfy `is_header`; the error for a missing one quotes
    `header_description`. Only `repeatable_columns` may occur twice, and the first occurrence is
    read. `as_text`, for tables typed by hand, keeps each cell as a stripped string, and applies
    `check_letters` unless `allow_ambiguous_letters` is set.
    `reduce_block` is applied to each block of rows as it is read, to limit the memory used.
    """
    is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
    as_text = as_text or is_workbook
    with _report_table_errors(path):
        headers = _find_headers(read_rows(path, read_all=as_text), is_header)
        if (header := next(headers, None)) is None:
            raise NoHeaderError(f"{path}: found no header with {header_description}")
        key, line, names, rows = header
        if is_workbook and (second_header := next(headers, None)):
            problem = f"the sheets {key!r} and {second_header[0]!r} both hold such a table"
            raise MienError(f"{path}: {problem}; save the one to use as a separate file")
        columns = {name: names.index(name) for name in names if name and is_used_column(name)}
        for name in columns:
            if name not in repeatable_columns and names.count(name) > 1:
                raise MienError(f"{path}: has two columns named {name}")
        if as_text:
            table = build_text_table(rows, columns).dropna(how="all")
            if not allow_ambiguous_letters:
                check_letters(table, path)
            return reduce_block(table)
        blocks = _read_numeric_blocks(path, key, line, columns)
        return pd.concat([reduce_block(block.dropna(how="all")) for block in blocks])


def read_rows(path: Path, read_all: bool = True) -> dict[str, Iterable[Row]]:
    """Return the candidate parses, keyed by delimiter or sheet name.

    Unless `read_all` is set, only the first `HEAD_BYTES` of a text file are read.
    """
    with _report_table_errors(path):
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            return dict(read_workbook(path))
        max_bytes = MAX_TEXT_TABLE_BYTES if read_all else MAX_NUMERIC_TABLE_BYTES
        if path.stat().st_size > max_bytes:
            raise MienError(f"{path}: such a table is limited to {max_bytes >> 20:,} MB")
        with path.open("rb") as file:
            content = file.read(None if read_all else HEAD_BYTES)
    if not content:
        raise MienError(f"{path}: the file is empty")
    text = content.decode(_detect_encoding(content), "replace").lstrip("\ufeff")
    lines = _LINE_END.split(unicodedata.normalize("NFC", text))  # macOS may write NFD
    return {delimiter: split_lines(lines, delimiter) for delimiter in DELIMITERS}


def build_text_table(rows: Iterable[Row], columns: dict[str, int]) -> pd.DataFrame:
    """Build a table from `columns`, which maps names to cell indices. Blank cells become NA."""
    cells = {
        line: [(row[i].strip() or None) if i < len(row) else None for i in columns.values()]
        for line, row in rows
    }
    return pd.DataFrame(list(cells.values()), list(cells), list(columns), dtype="string")


def check_letters(table: pd.DataFrame, path: Path) -> None:
    """Raise if the file is not Unicode, and a cell of `table` depends on its code page."""
    texts = (text for name, column in table.items() for text in (name, *column.dropna().unique()))
    text = next(filter(_AMBIGUOUS_LETTER.search, map(str, texts)), None)
    if text is None or path.suffix.lower() in WORKBOOK_SUFFIXES:
        return
    if "\ufffd" in text or _detect_encoding(path.read_bytes()) == "cp1252":
        problem = f"its encoding is not UTF-8, so the letters of {text!r} are ambiguous"
        causes = "Windows-1252, Windows-1250 and Mac Roman differ"
        raise MienError(f"{path}: {problem} ({causes}); save it as CSV UTF-8 or .xlsx")


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Convert `name` to lower case, with one underscore for each run of spaces and hyphens."""
    composed = unicodedata.normalize("NFKC", name)
    return re.sub(r"[\s_-]+", "_", composed.strip().strip("\ufeff\"'").lower())


def parse_numbers(column: pd.Series, path: Path) -> np.ndarray:
    """Read a column as floats, with decimal points or decimal commas but not both."""
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype("string").str.normalize("NFKC").str.strip()
        text = text.str.replace("\u2212", "-").replace(MISSING_VALUES, None)
        if not text.str.contains(".", regex=False).any():
            text = text.str.replace(",", ".")
        parsed = pd.to_numeric(text, errors="coerce")
        if len(invalid := column[parsed.isna() & text.notna()]):
            problem = f"{column.name} is {invalid.iloc[0]!r}, not a plain number"
            raise MienError(f"{path}: line {invalid.index[0]}: {problem}")
        column = parsed
    values = column.to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def check_rows(is_valid: np.ndarray, table: pd.DataFrame, path: Path, problem: str) -> None:
    """Raise `MienError` with `problem` and the line of the first row where `is_valid` is false."""
    if not is_valid.all():
        raise MienError(f"{path}: line {table.index[~is_valid][0]}: {problem}")


@contextmanager
def _report_table_errors(path: Path) -> Iterator[None]:
    try:
        with report_read_errors(path):
            yield
    except (ValueError, csv.Error) as error:
        raise MienError(f"{path}: not a readable table ({str(error).strip()})") from error


def _detect_encoding(content: bytes) -> str:
    match = from_bytes(content, cp_isolation=_ENCODINGS, threshold=1).best()
    return match.encoding if match else "utf_8"


def _find_headers(
    parses: dict[str, Iterable[Row]], is_header: Callable[[set[str]], bool]
) -> Iterator[tuple[str, int, list[str], Iterator[Row]]]:
    """Yield (key, header line, column names, remaining rows) for each parse that has a header."""
    for key, rows in parses.items():
        remaining = iter(rows)
        for line, cells in islice(remaining, HEAD_ROWS):
            names = [normalize_name(cell) for cell in cells]
            if is_header(set(names)):
                yield key, line, names, remaining
                break


def _read_numeric_blocks(
    path: Path, delimiter: str, line: int, columns: dict[str, int]
) -> Iterator[pd.DataFrame]:
    """Read the rows below the header `line` with pandas, which is faster and uses less memory."""
    with path.open("rb") as file:
        encoding = _detect_encoding(file.read(HEAD_BYTES))
    with path.open(encoding=encoding, errors="replace") as lines, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        for _ in range(line - 1):
            lines.readline()
        blocks = pd.read_csv(
            lines,
            sep=delimiter,
            usecols=list(columns.values()),
            index_col=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=MISSING_VALUES,
            chunksize=BLOCK_ROWS,
        )
        for block in blocks:
            block.columns, block.index = pd.Index(list(columns)), block.index + line + 1
            yield block


def has_onset_column(names: Iterable[str]) -> bool:
    """Return whether the normalized `names` include an onset column."""
    return find_time_column(names, TIME_NAMES["onset"]) is not None


def is_time_column(name: str) -> bool:
    """Return whether the normalized `name` is that of an onset, duration or end column."""
    return any(find_time_column([name], words) for words in TIME_NAMES.values())


def find_time_column(names: Iterable[str], words: Iterable[str]) -> str | None:
    """Return the name that is one of `words`, with or without a unit."""
    matches = [match for name in sorted(names) if (match := _TIME_NAME.fullmatch(name))]
    return next((match[0] for word in words for match in matches if match[1] == word), None)


def parse_times(table: pd.DataFrame, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's onset and duration in seconds. The duration defaults to 0."""
    onset, duration, end = (
        parse_seconds(table, find_time_column(table.columns, words), path)
        for words in TIME_NAMES.values()
    )
    check_rows(~np.isnan(onset), table, path, "has no start time")
    is_inconsistent = np.abs(onset + duration - end) > ROUNDING_TOLERANCE_SECONDS
    check_rows(~is_inconsistent, table, path, "its duration is inconsistent with its start and end")
    duration = np.nan_to_num(np.where(np.isnan(duration), end - onset, duration))
    check_rows(duration >= 0, table, path, "ends before it starts")
    in_range = np.abs(onset) + duration < 1e9
    check_rows(in_range, table, path, "its times are not seconds from the start of a video")
    return onset, duration


def parse_seconds(table: pd.DataFrame, name: str | None, path: Path) -> np.ndarray:
    """Parse seconds, h:mm:ss.sss or mm:ss.sss; or milliseconds, if `name` has that unit."""
    if name is None:
        return np.full(len(table), np.nan)
    cells = table[name]
    clock_seconds = np.full(len(table), np.nan)
    if cells.str.contains(":", regex=False).any():
        parts = cells.str.extract(CLOCK_PATTERN).set_axis([name] * 3, axis=1)
        hours, minutes, seconds = (parse_numbers(parts.iloc[:, index], path) for index in range(3))
        clock_seconds = 3600 * np.nan_to_num(hours) + 60 * minutes + seconds
    numbers = parse_numbers(cells.where(np.isnan(clock_seconds)), path)
    if (match := _TIME_NAME.fullmatch(name)) and match[2] in _MILLISECOND_UNITS:
        if cells.dropna().str.fullmatch(r"\d{1,3}([.,]\d{3})*").all():
            problem = f"{name} may have a thousands separator; write plain milliseconds"
            check_rows(~(numbers % 1 > 0), table, path, problem)
        numbers = numbers / 1000
    return np.where(np.isnan(clock_seconds), numbers, clock_seconds)
