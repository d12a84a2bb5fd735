"""Atomic file writes, file digests and relative links."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from mien.core.errors import MienError

PARTIAL_PREFIX = ".mien-partial-"
_RETRY_DELAYS = (
    0.02,
    0.1,
    0.4,
)  # seconds between retries, for a virus scanner or a reader to close it


@contextmanager
def write_file_atomically(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same file name, and move it to `path` on success."""
    if path.is_dir():
        raise MienError(f"{path}: is a directory; give a file name")
    if path.exists() and not overwrite:
        raise MienError(f"{path}: already exists; choose another name, or pass --overwrite")
    require_replaceable(path)
    with create_temporary_directory(path.parent) as temporary_directory:
        yield temporary_directory / path.name
        replace_file(temporary_directory / path.name, path)


def list_visible_files(directory: Path) -> list[Path]:
    """List `directory` recursively, excluding hidden files and hidden directories."""
    return [
        path
        for path in sorted(directory.rglob("*"))
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def replace_file(source: Path, target: Path) -> None:
    """Atomically rename `source` to `target`, retrying on PermissionError."""
    for delay in _RETRY_DELAYS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    try:
        source.replace(target)
    except PermissionError as error:
        cause = "is open in another program, or read-only; close it and try again"
        raise MienError(f"{target}: {cause}") from error


def require_replaceable(path: Path) -> None:
    """Raise if a file cannot be replaced, as on Windows while Excel has it open."""
    if path.is_file():
        with report_write_errors(path.parent):
            replace_file(path, path)  # a no-op that fails exactly when a real replacement would


def sync_file(path: Path) -> None:
    """Flush `path` to disk, so that it survives a power failure."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def report_write_errors(directory: Path) -> Iterator[None]:
    """Convert an OSError to a `MienError` that names `directory`."""
    try:
        yield
    except OSError as error:
        raise MienError(f"{directory}: cannot write here ({error.strerror or error})") from error


@contextmanager
def create_temporary_directory(parent: Path, prefix: str = PARTIAL_PREFIX) -> Iterator[Path]:
    """Yield a hidden directory in `parent`, and so on the output's file system.

    `tempfile` would restrict its permissions, which on Windows persist on files moved out of it.
    """
    is_new_parent = not os.path.lexists(parent)
    directory = parent / f"{prefix}{os.urandom(4).hex()}"
    try:
        with report_write_errors(parent):
            directory.mkdir(parents=True)
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        if is_new_parent:
            with suppress(OSError):
                parent.rmdir()  # succeeds only if it is empty


def get_relative_path(target: Path, directory: Path) -> str:
    """Return `target` relative to `directory`, or absolute if it is on another Windows drive."""
    try:
        return Path(os.path.relpath(make_absolute(target), directory.resolve())).as_posix()
    except ValueError:
        return make_absolute(target).as_posix()


def get_portable_path(target: Path, directory: Path) -> str:
    """Return `target` relative to `directory`, or its file name if no relative path exists."""
    path = get_relative_path(target, directory)
    return target.name if Path(path).is_absolute() or path[1:3] == ":/" else path


def get_relative_url(target: Path, directory: Path) -> str:
    """Return the URL of `target` for a page in `directory`."""
    path = quote(os.fsencode(get_portable_path(target, directory)))
    return path if path.startswith("../") else f"./{path}"


def make_absolute(path: Path) -> Path:
    """Return an absolute path without resolving a final symlink, whose name the user expects."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
