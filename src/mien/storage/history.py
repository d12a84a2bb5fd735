"""Numbered backups of edited files and earlier analyses: `history/0001`, `history/0002` and so on.

A version names a revision of the annotation log, which restoring it returns to.
"""

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from mien.annotation.log import format_revision
from mien.core.summary import Summary
from mien.io.files import compute_file_digest, create_temporary_directory, sync_file
from mien.storage.log_files import read_log

HISTORY_DIRECTORY = "history"
FORMAT_VERSION = 1
SESSION_INTERVAL = timedelta(minutes=10)  # a review session leaves one version per interval
_METADATA_FILE = "version.json"


@dataclass(frozen=True)
class Version:
    """A backup, in `path`, of some of a directory's files."""

    number: int
    path: Path
    time: datetime
    reason: str
    files: dict[str, str]  # their digests, by name
    input_digest: str | None  # of the recording that they describe
    session: tuple[str, datetime] | None  # the review session's id, and its interval's start
    revision: str | None  # None in releases 0.1 and 0.2


def read_versions(directory: Path) -> list[Version]:
    """Return the versions of `directory`, oldest first."""
    return [version for path in _list_paths(directory) if (version := _read_version(path))]


def read_latest_version(directory: Path) -> Version | None:
    """Return the newest version of `directory`, if there is one."""
    return next(filter(None, map(_read_version, reversed(_list_paths(directory)))), None)


def is_version_directory(directory: Path) -> bool:
    """Return whether `directory` is a version in a history."""
    return directory.parent.name == HISTORY_DIRECTORY and (directory / _METADATA_FILE).exists()


def create_version(
    directory: Path,
    names: Iterable[str],
    reason: str,
    summary: Summary | None = None,
    session_id: str | None = None,
    write_files: Callable[[Path], None] | None = None,
) -> Version | None:
    """Copy the existing files among `names`, unless the newest version has them all.

    `directory` must be locked. Successive versions with one `session_id` replace each other.
    `summary` gives the revision. `write_files` adds files to the new version's directory.
    """
    names = [name for name in sorted(names) if (directory / name).is_file()]
    if not names:
        return None
    revision = summary.revision if summary else None
    if not revision and (heads := read_log(directory).heads):
        revision = format_revision("", heads)
    latest, now = read_latest_version(directory), datetime.now().astimezone()
    is_repeated = latest and latest.revision == revision and not write_files
    if latest and is_repeated and all(_has_copy(latest, name, directory / name) for name in names):
        return latest
    paths = _list_paths(directory)
    path = directory / HISTORY_DIRECTORY / f"{int(paths[-1].name) + 1 if paths else 1:04d}"
    start_time, superseded_path = now, None
    session = latest.session if latest else None
    if latest and session and session[0] == session_id and now - session[1] < SESSION_INTERVAL:
        start_time, superseded_path = session[1], latest.path
    metadata: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "time": now.isoformat(timespec="seconds"),
        "reason": reason,
        "input_digest": summary and summary.input_digest,
        "revision": revision,
        "sitting": session_id and [session_id, start_time.isoformat(timespec="seconds")],
    }
    with create_temporary_directory(path.parent) as staging_path:
        for name in names:
            (staging_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(directory / name, staging_path / name)
            if not session_id:  # in a review session the original is kept too
                sync_file(staging_path / name)
        if write_files:
            write_files(staging_path)
        files = sorted(filter(Path.is_file, staging_path.rglob("*")))
        metadata["files"] = {
            file.relative_to(staging_path).as_posix(): compute_file_digest(file) for file in files
        }
        (staging_path / _METADATA_FILE).write_bytes(json.dumps(metadata, indent=2).encode() + b"\n")
        staging_path.rename(path)
    if superseded_path:
        with suppress(OSError):  # another program has it open, so both versions are kept
            shutil.rmtree(superseded_path)
            path = path.rename(superseded_path)
    return _read_version(path)


def back_up_files(directory: Path, names: Iterable[str]) -> list[Path]:
    """Return a backup of each file in `names`. Those that no version has are copied first."""
    backups: dict[str, Path | None] = dict.fromkeys(names)
    for version in read_versions(directory) if backups else ():
        for name in backups.keys() & version.files.keys():
            if not version.session and _has_copy(version, name, directory / name):
                backups[name] = version.path / name
    missing_names = [name for name, path in backups.items() if not path]
    if new_version := create_version(directory, missing_names, "was in the way"):
        backups |= {name: new_version.path / name for name in missing_names}
    return [path for path in backups.values() if path]


def _has_copy(version: Version, name: str, path: Path) -> bool:
    return (version.path / name).is_file() and version.files.get(name) == compute_file_digest(path)


def _list_paths(directory: Path) -> list[Path]:
    paths = (path for path in (directory / HISTORY_DIRECTORY).glob("*") if path.name.isdecimal())
    return sorted(paths, key=lambda path: int(path.name))


def _read_version(path: Path) -> Version | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        metadata = json.loads((path / _METADATA_FILE).read_bytes())
        time, session = datetime.fromisoformat(metadata["time"]), metadata["sitting"]
        if session:
            session = session[0], datetime.fromisoformat(session[1])
        files, input_digest = dict(metadata["files"]), metadata["input_digest"]
        details = metadata["reason"], files, input_digest, session, metadata.get("revision")
        return Version(int(path.name), path, time, *details)
    return None
