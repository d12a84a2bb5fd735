"""Export results for Praat and BORIS, and as Parquet."""

import io
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from mien.core.events import EVENT_COLUMNS, Events
from mien.core.intervals import Interval
from mien.core.tracks import Tracks
from mien.io.tiers import get_milliseconds, make_tier_annotation

COMMENT_COLUMNS = "score", "review", "speaking", "usual_x", "usual_y", "target"
PARQUET_GROUP_ROWS = 8192


def write_textgrid(tiers: dict[str, list[Interval]], duration: float, path: Path) -> None:
    """Write a Praat TextGrid with an interval tier for each of `tiers`, from 0 to `duration`."""
    from praatio import textgrid  # type: ignore[import-untyped]

    tiers = tiers or {"no face": []}  # Praat rejects a TextGrid without tiers
    tier_ends = (intervals[-1].end for intervals in tiers.values() if intervals)
    end = max(round(1000 * duration) / 1000, 0.001, *tier_ends)
    grid = textgrid.Textgrid(0, end)
    for name, intervals in tiers.items():
        entries = [(interval.start, interval.end, interval.label) for interval in intervals]
        grid.addTier(textgrid.IntervalTier(name, entries, 0, end))
    grid.save(str(path), "long_textgrid", includeBlankSpaces=True)


def write_boris(events: Events, path: Path) -> None:
    """Write each event as a BORIS state event, with a start row and a stop row."""
    import xlsxwriter

    header = "time", "subject", "code", "modifier", "comment"
    options = {"strings_to_formulas": False, "strings_to_urls": False, "in_memory": True}
    with xlsxwriter.Workbook(content := io.BytesIO(), options) as workbook:
        workbook.set_properties({"created": datetime(2000, 1, 1)})  # for reproducible output
        sheet = workbook.add_worksheet("events")
        for row_index, row in enumerate([header, *sorted(_make_boris_rows(events))]):
            for column, value in enumerate(row):
                write = sheet.write_string if isinstance(value, str) else sheet.write_number
                write(row_index, column, value)
    path.write_bytes(content.getvalue())


def _make_boris_rows(events: Events) -> Iterator[tuple[float, str, str, str, str]]:
    last_ends = dict[tuple[str, str], int]()
    for event in events:
        annotation, subject = make_tier_annotation(event), f"face {event.face_id}"
        if event.person not in (None, f"face{event.face_id}"):
            subject = str(event.person)
        # BORIS pairs rows in order, so states of one subject and code need distinct times.
        start, end = get_milliseconds(annotation)
        start = max(start, last_ends.get((subject, annotation.label), -1) + 1)
        last_ends[subject, annotation.label] = end = max(end, start + 1)
        row = event.record()
        comments = [f"{name} {row[name]}" for name in COMMENT_COLUMNS if row[name] is not None]
        yield start / 1000, subject, annotation.label, "", ", ".join(comments)
        yield end / 1000, subject, annotation.label, "", ""


def write_events_parquet(events: Events, path: Path) -> None:
    """Write the columns of `events.tsv`, with their types."""
    import pyarrow as pa
    from pyarrow import parquet

    types = {float: pa.float64(), int: pa.int64(), str: pa.string()}
    columns = [(name, types[dtype]) for name, dtype in EVENT_COLUMNS.items()]
    table = pa.Table.from_pylist([event.record() for event in events], pa.schema(columns))
    with path.open("wb") as file:
        parquet.write_table(table, file)


def write_tracks_parquet(tracks: Tracks, path: Path) -> None:
    """Write the columns of `tracks.csv`, one row group at a time."""
    import pyarrow as pa
    from pyarrow import parquet

    schema = pa.Schema.from_pandas(tracks[:1].table, preserve_index=False)
    with path.open("wb") as file, parquet.ParquetWriter(file, schema, use_dictionary=False) as out:
        for start in range(0, len(tracks), PARQUET_GROUP_ROWS):
            group = tracks[start : start + PARQUET_GROUP_ROWS].table
            out.write_table(pa.Table.from_pandas(group, schema, preserve_index=False))
