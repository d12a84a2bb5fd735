"""A write-ahead log for live sessions, so that a crash loses only the last few seconds.

`session.log` is a sequence of length-prefixed records: the summary as JSON, then archives in the
format of `tracks.npz` with the newest rows and events. It is converted to a result when the session
ends or, after a crash, when mien next opens the directory.
"""

import io
import json
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from mien.core.errors import MienError, check_format_version
from mien.core.events import Event, Events
from mien.core.summary import Summary
from mien.io.files import create_temporary_directory, get_relative_path, report_write_errors
from mien.storage.directory import get_source_path, read_summary
from mien.storage.manifest import finish_pending_commit

if TYPE_CHECKING:
    from mien.core.tracks import Tracks
    from mien.storage.analysis import Analysis

LOG_FILE, FORMAT_VERSION = "session.log", 1
TRUNCATION_WARNING = "the session was cut off, and these are its results up to then"
_LOCK_FILE, _LENGTH_PREFIX = ".mien-session.lock", struct.Struct("<Q")


class SessionLog:
    """The log of a session in a new `directory`. The totals in `summary` may be provisional."""

    def __init__(self, directory: Path, source: Path, summary: Summary) -> None:
        from filelock import FileLock

        self.directory, self._pending_events = directory, list[Event]()
        relative_source = None if summary.is_unrecorded else get_relative_path(source, directory)
        with report_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            self._file = (directory / LOG_FILE).open("xb")
            self._lock = FileLock(directory / _LOCK_FILE, thread_local=False)  # held while it runs
            self._lock.acquire()
        content = structs.replace(summary, source=relative_source).to_dict()
        header = {"format_version": FORMAT_VERSION, "summary": content}
        self._append_record(json.dumps(header).encode())

    def append_rows(self, rows: Tracks, events: Iterable[Event] = ()) -> None:
        """Append new `rows` and `events`. If `rows` is empty, `events` are buffered."""
        from mien.io.event_files import EventTableEncoder
        from mien.io.track_files import save_tracks

        self._pending_events += events
        if len(rows):
            record = io.BytesIO()
            save_tracks(rows, record, EventTableEncoder().encode(Events(self._pending_events)))
            self._append_record(record.getvalue())
            self._pending_events = []

    def save_result(self, result: Analysis) -> None:
        """Save `result`, and delete the log."""
        try:
            self._file.close()
            result.save(self.directory)
            (self.directory / LOG_FILE).unlink()
        finally:
            self._lock.release()
        with suppress(OSError):
            (self.directory / _LOCK_FILE).unlink()

    def _append_record(self, record: bytes) -> None:
        with report_write_errors(self.directory):
            self._file.write(_LENGTH_PREFIX.pack(len(record)) + record)
            self._file.flush()
            os.fsync(self._file.fileno())


def recover_session(directory: Path) -> None:
    """Convert the log of a killed session to a result. Raises if the session is still running."""
    finish_pending_commit(directory)
    if not (directory / LOG_FILE).is_file() or read_summary(directory):
        return
    from filelock import FileLock, Timeout

    with report_write_errors(directory):
        try:
            with FileLock(directory / _LOCK_FILE, timeout=0):
                if not read_summary(directory):
                    _read_log(directory).save(directory)
                    (directory / LOG_FILE).unlink()
        except Timeout as error:
            raise MienError(f"{directory}: its live session is still running") from error
    with suppress(OSError):
        (directory / _LOCK_FILE).unlink()


def _read_records(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size
    with path.open("rb") as file:
        while len(prefix := file.read(_LENGTH_PREFIX.size)) == _LENGTH_PREFIX.size:
            if not 0 < (length := _LENGTH_PREFIX.unpack(prefix)[0]) <= size - file.tell():
                return  # the writer was killed during this record
            yield file.read(length)


def _read_log(directory: Path) -> Analysis:
    from mien.annotation.operations import get_names
    from mien.events.detection import add_event_context
    from mien.identity.people import attach_people
    from mien.statistics.summaries import update_totals
    from mien.storage.analysis import Analysis

    records = _read_records(directory / LOG_FILE)
    try:
        header = json.loads(next(records))
        check_format_version(directory, header["format_version"], FORMAT_VERSION)
        summary = Summary.from_dict(header["summary"])
        tracks, events = _concatenate_records(records, directory)
    except (StopIteration, ValueError, LookupError, TypeError) as error:
        raise MienError(f"{directory}: its live session ended before its first frame") from error
    tracks = attach_people(tracks.with_own_openness(), get_names(tracks))
    events = add_event_context(events, tracks)
    summary = structs.replace(summary, warnings=[*summary.warnings, TRUNCATION_WARNING])
    summary = update_totals(summary, tracks, events)
    return Analysis(get_source_path(directory, summary), tracks, events, summary.to_dict())


def _concatenate_records(records: Iterator[bytes], directory: Path) -> tuple[Tracks, Events]:
    """Join `records` up to the first corrupted one. The landmarks go to a temporary file."""
    from mien.core.points import PointFile
    from mien.core.tracks import concatenate_tracks
    from mien.io.event_files import parse_events
    from mien.io.track_files import load_detections, load_tracks

    blocks, events, points = [], list[Event](), None
    with create_temporary_directory(directory) as temporary_directory, suppress(MienError):
        for record in records:
            (path := temporary_directory / "block.npz").write_bytes(record)
            block, block_events = load_tracks(path), parse_events(load_detections(path))
            points = points or PointFile(block.point_count)
            points.append(block.point_rows.load_points())
            blocks.append(block)
            events += block_events
    if points is None:
        raise ValueError("the log has no rows")
    return concatenate_tracks(blocks, points), Events(events)
