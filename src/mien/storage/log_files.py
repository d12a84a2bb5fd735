"""The files of the annotation log. Each has one writer, so synced copies merge without conflict."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from mien.annotation.log import FORMAT_VERSION, AnnotationLog, Record
from mien.core.errors import MienError, check_format_version, report_read_errors
from mien.io.files import report_write_errors

LOG_DIRECTORY = "annotations"


class _VersionedRecord(msgspec.Struct):
    format_version: int


def get_log_sizes(directory: Path) -> dict[str, int]:
    """Return the size of each log file, by its name in `directory`. Any new record changes it."""
    with report_read_errors(directory):
        paths = sorted((directory / LOG_DIRECTORY).glob("[!.]*.jsonl"))
        return {f"{LOG_DIRECTORY}/{path.name}": path.stat().st_size for path in paths}


def read_log(directory: Path) -> AnnotationLog:
    """Read every log file. A last line without its line break was never stored, and is skipped."""
    records = []
    for path in map(directory.joinpath, get_log_sizes(directory)):
        with report_read_errors(path):
            lines = path.read_bytes().split(b"\n")[:-1]
        for number, line in enumerate(lines, 1):
            try:
                version = msgspec.json.decode(line, type=_VersionedRecord).format_version
                check_format_version(path, version, FORMAT_VERSION)
                records.append(msgspec.json.decode(line, type=Record))
            except ValueError as error:
                advice = "restore the file from a backup, or delete that line"
                raise MienError(f"{path}: line {number} is damaged ({error}); {advice}") from error
    return AnnotationLog().merge(records)


class LogWriter:
    """Appends to a new log file in a result `directory`."""

    def __init__(self, directory: Path) -> None:
        self.sizes: dict[str, int] = {}  # of its current file, as `get_log_sizes` gives them
        self._directory, self._path, self._size = directory, Path(), -1

    def append_records(self, records: Iterable[Record]) -> None:
        """Write `records` and flush them to disk. If that fails, none of them is stored."""
        if not (content := b"".join(msgspec.json.encode(item) + b"\n" for item in records)):
            return
        with report_write_errors(self._directory):
            if self._path.is_file() and self._path.stat().st_size == self._size:
                self._append_content(self._path, content)
            else:
                self._create_file(content)
        self.sizes = {f"{LOG_DIRECTORY}/{self._path.name}": self._size}

    def _create_file(self, content: bytes) -> None:
        """Make the file appear whole, so that the records of a migration are stored together."""
        self._path = self._directory / LOG_DIRECTORY / f"{os.urandom(8).hex()}.jsonl"
        self._path.parent.mkdir(exist_ok=True)
        partial_path, self._size = self._path.with_name(f".{self._path.name}"), 0
        try:
            self._append_content(partial_path, content)
            partial_path.rename(self._path)
        finally:
            partial_path.unlink(missing_ok=True)

    def _append_content(self, path: Path, content: bytes) -> None:
        try:
            with path.open("ab") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(path, self._size)
            raise
        self._size += len(content)
