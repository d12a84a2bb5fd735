"""Serialized, atomic writes to an output directory.

`mien.json` lists the files that each command wrote, with their digests. A file with another digest
is a user's edit. It is replaced only on request, and only after it is copied to the history.

Files are written to a staging directory without holding the directory lock. Renaming that to
`.mien-commit` is the commit point: if the writer is killed, the next one finishes moving its files.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import msgspec

from mien.core.errors import MienError, check_format_version, warn
from mien.io.files import (
    PARTIAL_PREFIX,
    compute_file_digest,
    create_temporary_directory,
    replace_file,
    report_write_errors,
    require_replaceable,
    sync_file,
)
from mien.storage import history
from mien.storage.migrations import LEGACY_MANIFEST, read_legacy_manifest

MANIFEST_FILE = "mien.json"
FORMAT_VERSION = 2  # release 0.2 refuses it, and would otherwise ignore the annotation log
LOCK_TIMEOUT_SECONDS = 60
_LOCK_FILE, _REMOVALS_FILE = ".mien.lock", ".removals"
_COMMIT_DIRECTORY, _STAGING_PREFIX = ".mien-commit", ".mien-draft-"


class ManifestMetadata(msgspec.Struct, omit_defaults=True):
    """The state of a result's edits. The fields are the keys in `mien.json`."""

    log_sizes: dict[str, int] = {}  # of the annotation log when the views were written
    stale: list[str] = []  # the groups of derived files that are out of date
    imported_digests: dict[str, str] = msgspec.field(default={}, name="taken")  # of edited files
    elan_editions: dict[str, str] = msgspec.field(default={}, name="elan")  # of release 0.2
    is_unlisted: bool = msgspec.field(default=False, name="unlisted")  # the digests were lost


class _ManifestFile(msgspec.Struct):
    format_version: int
    digests: dict[str, dict[str, str]] = msgspec.field(name="written")
    metadata: ManifestMetadata = msgspec.field(name="notes")


@dataclass
class Manifest:
    """The digests of the files that mien wrote in `directory`, by command and file name."""

    directory: Path
    digests: dict[str, dict[str, str]] = field(default_factory=dict)
    metadata: ManifestMetadata = field(default_factory=ManifestMetadata)
    format_version: int = 0

    @classmethod
    def read(cls, directory: Path) -> Manifest:
        """Return the manifest of `directory`, or an empty one if it is missing or invalid."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            if not (directory / MANIFEST_FILE).exists():
                return cls(directory, read_legacy_manifest(directory))
            content = json.loads((directory / MANIFEST_FILE).read_bytes())
            check_format_version(directory, content["format_version"], FORMAT_VERSION)
            stored = msgspec.convert(content, _ManifestFile)
            return cls(directory, stored.digests, stored.metadata, stored.format_version)
        return cls(directory)

    def get_digest(self, name: str) -> str | None:
        """Return the digest that the file `name` had when mien wrote it."""
        return next((files[name] for files in self.digests.values() if name in files), None)

    def is_edited(self, name: str) -> bool:
        """Return whether the file `name` exists and differs from what mien wrote."""
        path = self.directory / name
        return path.exists() and not _has_digest(path, self.get_digest(name))

    def has_pending_edit(self, name: str) -> bool:
        """Return whether the file `name` holds an edit that has not been imported."""
        imported_digest = self.metadata.imported_digests.get(name)
        return self.is_edited(name) and not _has_digest(self.directory / name, imported_digest)

    def require_unedited(self, names: Iterable[str]) -> None:
        """Raise if any file in `names` was edited, or was not written by mien."""
        for name in filter(self.is_edited, names):
            problem = "was edited, or not written by mien"
            advice = "choose another directory, or pass --overwrite, which keeps a copy"
            raise MienError(f"{self.directory / name}: {problem}; {advice}")


class Transaction:
    """Staged files. Write them in `path`, then call `compute_digests`, then `commit`."""

    def __init__(self, path: Path) -> None:
        self.path, self.digests = path, dict[str, str]()

    def compute_digests(self, fsync: bool = False) -> None:
        """Fill `digests`. It is slow, so call it before locking the directory if possible."""
        for file in sorted(filter(Path.is_file, self.path.rglob("*"))):
            self.digests[file.relative_to(self.path).as_posix()] = compute_file_digest(file)
            if fsync:
                sync_file(file)

    def unstage_file(self, name: str) -> None:
        """Remove the file `name` from the transaction."""
        del self.digests[name]
        (self.path / name).unlink()

    def commit(
        self, manifest: Manifest, command: str, removals: Collection[str] = ()
    ) -> list[Path]:
        """Move the staged files and `manifest` into its directory, which must be locked.

        Returns the history's copies of the edited files that were replaced or removed.
        """
        directory = manifest.directory
        removals = [name for name in removals if _is_contained(name) and name not in self.digests]
        names = [*self.digests, *removals]
        for name in names:
            if (directory / name).is_dir():
                raise MienError(f"{directory / name}: is a directory, where mien needs a file")
            require_replaceable(directory / name)
        backups = history.back_up_files(directory, filter(manifest.is_edited, names))
        manifest.digests.setdefault(command, {})
        replaced_names = set(names)
        digests = {
            owner: {name: digest for name, digest in files.items() if name not in replaced_names}
            for owner, files in sorted(manifest.digests.items())
        }
        digests[command] = dict(sorted((digests[command] | self.digests).items()))
        content = msgspec.to_builtins(_ManifestFile(FORMAT_VERSION, digests, manifest.metadata))
        (self.path / MANIFEST_FILE).write_bytes(json.dumps(content, indent=1).encode() + b"\n")
        (self.path / _REMOVALS_FILE).write_bytes(json.dumps([*removals, LEGACY_MANIFEST]).encode())
        replace_file(self.path, directory / _COMMIT_DIRECTORY)
        _apply_commit(directory)
        manifest.digests, manifest.format_version = digests, FORMAT_VERSION
        return backups


@contextmanager
def lock_directory(directory: Path) -> Iterator[Manifest]:
    """Acquire the write lock of `directory`, and yield its manifest. Hold the lock briefly."""
    from filelock import FileLock, Timeout

    with report_write_errors(directory):
        lock = FileLock(directory / _LOCK_FILE)
        try:
            lock.acquire(LOCK_TIMEOUT_SECONDS, poll_interval=0.005)
        except Timeout as error:
            problem = f"another mien process has locked it for over {LOCK_TIMEOUT_SECONDS:g} s"
            raise MienError(f"{directory}: {problem}; try again later") from error
        try:
            if has_pending_commit(directory):
                _recover_commit(directory)
            yield Manifest.read(directory)
        finally:
            lock.release()


@contextmanager
def begin_transaction(directory: Path) -> Iterator[Transaction]:
    """Yield a transaction, and clean it up on exit. `directory` must not be locked."""
    from filelock import FileLock

    existed = os.path.lexists(directory)
    try:
        with report_write_errors(directory), ExitStack() as stack:
            with lock_directory(directory):
                _remove_unlocked_staging(directory)
                root = stack.enter_context(create_temporary_directory(directory, _STAGING_PREFIX))
                stack.enter_context(FileLock(root / _LOCK_FILE))  # held while the writer runs
            (root / "files").mkdir()
            yield Transaction(root / "files")
    finally:
        remove_if_empty(directory, keep_directory=existed)


@contextmanager
def write_directory_atomically(
    directory: Path, overwrite: bool = False, *, command: str
) -> Iterator[Path]:
    """Yield a staging directory, and move its files into `directory` if the block succeeds.

    They replace everything that `command` wrote there before. Replacing an edited file is an error
    unless `overwrite` is set. All other files are kept.
    """
    with begin_transaction(directory) as transaction:
        yield transaction.path
        transaction.compute_digests()
        with lock_directory(directory) as manifest:
            if not overwrite:
                manifest.require_unedited(transaction.digests)
            obsolete_names = manifest.digests.get(command, {}).keys() - transaction.digests.keys()
            removals = [name for name in obsolete_names if not manifest.is_edited(name)]
            transaction.commit(manifest, command, removals)


def require_overwritable(directory: Path, names: Collection[str]) -> None:
    """Raise if the files `names` cannot be written in `directory`. Call it before slow work."""
    finish_pending_commit(directory)
    Manifest.read(directory).require_unedited(names)
    for name in names:
        require_replaceable(directory / name)


def require_writable(directory: Path) -> None:
    """Raise unless files can be created in `directory`."""
    with create_temporary_directory(directory):
        pass


def has_manifest(directory: Path) -> bool:
    """Return whether mien has written in `directory`."""
    return any(os.path.lexists(directory / name) for name in (MANIFEST_FILE, LEGACY_MANIFEST))


def has_pending_commit(directory: Path) -> bool:
    """Return whether a commit is in progress, or was when its writer was killed."""
    return os.path.lexists(directory / _COMMIT_DIRECTORY)


def finish_pending_commit(directory: Path) -> None:
    """Wait for or complete a pending commit, so that the files in `directory` are consistent."""
    if has_pending_commit(directory):
        with lock_directory(directory):
            pass


def remove_abandoned_transactions(directory: Path) -> None:
    """Remove the staging directories of writers that were killed."""
    if any(directory.glob(f"{_STAGING_PREFIX}*")):
        with lock_directory(directory):
            _remove_unlocked_staging(directory)


def remove_if_empty(directory: Path, keep_directory: bool = False) -> None:
    """If `directory` holds only its lock file, remove both, or with `keep_directory` the file."""
    with suppress(OSError):
        if all(path.name == _LOCK_FILE for path in directory.iterdir()):
            (directory / _LOCK_FILE).unlink(missing_ok=True)
            if not keep_directory:
                directory.rmdir()


def make_edited_file_error(path: Path) -> MienError:
    """Return the error for a derived file that is not updated because a user edited it."""
    advice = "rename it, or run mien export --overwrite, which keeps a copy"
    return MienError(f"{path}: was edited, so it was not updated; {advice}")


def _has_digest(path: Path, digest: str | None) -> bool:
    return path.is_file() and compute_file_digest(path) == digest


def _remove_unlocked_staging(directory: Path) -> None:
    from filelock import FileLock, Timeout

    for path in directory.glob(f"{_STAGING_PREFIX}*"):
        with suppress(Timeout, OSError):
            with FileLock(path / _LOCK_FILE, blocking=False):
                pass
            shutil.rmtree(path)
    for path in (directory / history.HISTORY_DIRECTORY).glob(f"{PARTIAL_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


def _read_pending_commit(directory: Path) -> tuple[list[str], list[str]]:
    """Return the names of the files that the pending commit has yet to move, and to remove."""
    root = directory / _COMMIT_DIRECTORY
    names = [file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file()]
    if MANIFEST_FILE not in names:  # it is moved last, so the commit is complete
        return [], []
    removals = [*filter(_is_contained, json.loads((root / _REMOVALS_FILE).read_bytes()))]
    return [*sorted(set(names) - {MANIFEST_FILE, _REMOVALS_FILE}), MANIFEST_FILE], removals


def _apply_commit(directory: Path) -> None:
    names, removals = _read_pending_commit(directory)
    for name in removals:
        if (directory / name).parent.resolve().is_relative_to(directory.resolve()):
            (directory / name).unlink(missing_ok=True)
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(directory / _COMMIT_DIRECTORY / name, directory / name)
    shutil.rmtree(directory / _COMMIT_DIRECTORY)


def _recover_commit(directory: Path) -> None:
    """Complete a killed writer's commit, after backing up any file that was edited since."""
    names, removals = _read_pending_commit(directory)
    affected_names = {*names, *removals} - {MANIFEST_FILE, LEGACY_MANIFEST}
    previous_version = history.read_latest_version(directory)
    history.back_up_files(directory, filter(Manifest.read(directory).is_edited, affected_names))
    if (version := history.read_latest_version(directory)) and version != previous_version:
        warn(directory, f"completed an interrupted write; edited files are now in {version.path}")
    _apply_commit(directory)


def _is_contained(name: str) -> bool:
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.is_absolute() and ".." not in path.parts and not Path(name).drive
