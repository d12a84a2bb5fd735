"""Write TSV, CSV and XLSX tables whose text cells are never interpreted as formulas."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from mien.core.errors import MienError

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"'*[=+\-@\t\r]")

TABLE_SUFFIXES = ".tsv", ".csv", ".xlsx"
MAX_SHEET_ROWS = 1_048_575
WRITE_BLOCK_ROWS = 50_000


def format_rows(rows: Iterable[Iterable[object]], delimiter: str = "\t") -> bytes:
    """Format `rows` as UTF-8 lines. None becomes `n/a` in a TSV, and an empty cell otherwise."""
    missing = "n/a" if delimiter == "\t" else ""
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    escape_text = cache(_escape_text)  # a long table repeats a few labels
    for row in rows:
        writer.writerow(
            [
                escape_text(cell) if isinstance(cell, str) else missing if cell is None else cell
                for cell in row
            ]
        )
    return text.getvalue().encode(errors="backslashreplace")


def write_tsv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write a header, and these `columns` of each row."""
    path.write_bytes(format_rows([columns, *(map(row.get, columns) for row in rows)]))


def _escape_text(cell: str) -> str:
    """Prefix text that a spreadsheet would evaluate as a formula with an apostrophe."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `_escape_text` added."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def check_suffix(path: Path, suffixes: tuple[str, ...] = TABLE_SUFFIXES) -> None:
    """Raise `MienError` unless the suffix of `path` is one of `suffixes`."""
    if path.suffix.lower() not in suffixes:
        raise MienError(f"{path}: its name must end in {' or '.join(suffixes)}")


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write `table` in the format of the suffix. Missing values are `n/a` in a TSV, else empty."""
    if path.suffix.lower() == ".xlsx":
        if len(table) > MAX_SHEET_ROWS:
            raise MienError(f"{path.name}: {len(table):,} rows are too many for Excel; write a TSV")
        # In memory, because XlsxWriter wraps a failed write in an error of its own.
        options = {"strings_to_formulas": False, "strings_to_urls": False, "in_memory": True}
        content = io.BytesIO()
        table.to_excel(
            content, index=False, engine="xlsxwriter", engine_kwargs={"options": options}
        )
        path.write_bytes(content.getvalue())
        return
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with path.open("wb") as file:
        file.write(format_rows([table.columns], delimiter))
        for start in range(0, len(table), WRITE_BLOCK_ROWS):
            block = table[start : start + WRITE_BLOCK_ROWS]
            cells = block.astype(object).where(block.notna(), None)
            file.write(format_rows(cells.to_numpy().tolist(), delimiter))
