"""Expand files, directories and glob patterns into a batch's input files."""

import glob
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from mien.core.errors import MienError, warn
from mien.core.settings import is_table
from mien.io.files import make_absolute
from mien.media.image_series import list_numbered_images
from mien.storage.directory import compute_fingerprint, get_source_path, read_summary
from mien.storage.history import is_version_directory
from mien.storage.manifest import Manifest, has_manifest

VIDEO_SUFFIXES = {
    *(".264", ".265", ".3g2", ".3gp", ".asf", ".avi", ".divx", ".dv", ".f4v", ".flv", ".gif"),
    *(".h264", ".h265", ".hevc", ".ivf", ".m2t", ".m2ts", ".m2v", ".m4v", ".mj2", ".mjpeg"),
    *(".mjpg", ".mkv", ".mod", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".nut", ".ogv"),
    *(".qt", ".rm", ".rmvb", ".tod", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
}
HEADER_BYTES = 1 << 16


def find_inputs(
    inputs: list[Path], output_directory: Path, accept_images: bool = False
) -> tuple[list[Path], list[str]]:
    """Return the distinct input files, and a message for each empty or unreadable location.

    A directory of numbered images is one input if it is in `inputs`, or if `accept_images` is set.
    """
    sources: dict[Path, Path] = {}  # by absolute path
    scanner = _InputScanner(output_directory, accept_images)
    for path in inputs:
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
            files = scanner.scan_directory(path)
        elif not os.path.lexists(path) and re.search(r"[*?[]", str(path)):
            files = list(scanner.expand_glob(str(path)))
        else:
            files = [path]
        if not files:
            scanner.error_messages.append(f"{path}: found no video or OpenFace CSV there")
        for file in files:
            absolute_path = make_absolute(file)
            sources.setdefault(absolute_path, absolute_path if file.name in ("", "..") else file)
    skipped = [path for path in scanner.skipped_directories if make_absolute(path) not in sources]
    if skipped:
        suffix = f", as were {len(skipped) - 1} more directories" if len(skipped) > 1 else ""
        warn(skipped[0], f"contains numbered images, and was skipped without --fps{suffix}")
    return list(sources.values()), scanner.error_messages


def has_inputs(directory: Path) -> bool:
    """Return whether the result `directory` also contains recordings."""
    return bool(_InputScanner(directory, accept_images=True).scan_directory(directory))


def find_moved_inputs(directories: list[Path], search_path: Path) -> dict[Path, Path]:
    """Map each result directory to its input, if that is the file `search_path` or is below it."""
    if not search_path.is_dir() and len(directories) == 1:
        return {directories[0]: search_path}  # relinking verifies the file's digest
    summaries = {path: stored for path in directories if (stored := read_summary(path))}
    candidates, _ = find_inputs([search_path], search_path, accept_images=True)
    get_digest, sources = cache(compute_fingerprint), {}
    for directory, summary in summaries.items():
        size, digest = summary.input_bytes, summary.input_digest or "none"
        size_matches = [path for path in candidates if not size or _get_size(path) == size]
        size_matches.sort(key=lambda path: path.name != summary.input)
        if source := next((path for path in size_matches if get_digest(path) == digest), None):
            sources[directory] = source
    if not sources:
        raise MienError(f"{search_path}: contains none of the files that were analysed")
    for directory, summary in summaries.items():
        if directory not in sources and not get_source_path(directory, summary).exists():
            warn(directory, f"its input, {summary.input}, is not in {search_path} either")
    return sources


def _get_size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


class _InputScanner:
    """A recursive search that ignores hidden files, `output_directory` and mien's outputs."""

    def __init__(self, output_directory: Path, accept_images: bool) -> None:
        self.error_messages: list[str] = []
        self.skipped_directories: list[Path] = []  # of numbered images
        self._output_directory, self._accept_images = output_directory.resolve(), accept_images

    def scan_directory(self, directory: Path) -> list[Path]:
        files = list(self._walk_directory(directory))
        return [directory] if not files and directory in self.skipped_directories else files

    def expand_glob(self, pattern: str) -> Iterator[Path]:
        for name in sorted(glob.glob(str(Path(pattern).expanduser()), recursive=True)):  # noqa: PTH207
            path = Path(name)
            if _is_output(path) or _is_output(path.parent):
                continue
            if path.is_dir():
                yield from self._walk_directory(path)
            elif not pattern.endswith("*") or _is_input(path):
                yield path

    def _walk_directory(self, root: Path) -> Iterator[Path]:
        def record_error(error: OSError) -> None:
            self.error_messages.append(f"{error.filename}: {str(error.strerror).lower()}")

        visited = {self._output_directory} - {root.resolve()}
        for path, subdirectories, filenames in os.walk(
            root, onerror=record_error, followlinks=True
        ):
            directory = Path(path)
            if directory.resolve() in visited or is_version_directory(directory):
                subdirectories.clear()
                continue
            visited.add(directory.resolve())
            output_names = _list_output_names(directory)
            for names in (subdirectories, filenames):
                names[:] = sorted(name for name in {*names} - output_names if name[0] != ".")
            files = [directory / name for name in filenames if _is_input(directory / name)]
            yield from files
            if not files and list_numbered_images(directory):
                if self._accept_images:
                    yield directory
                else:
                    self.skipped_directories.append(directory)


def _list_output_names(directory: Path) -> set[str]:
    """Return the names of mien's outputs in `directory` that could be mistaken for inputs."""
    names = set()
    if read_summary(directory):
        names = {"tracks.csv", "openface.csv", "overlay.mp4", "playable.mp4"}
    if has_manifest(directory):
        names |= {name.split("/")[0] for name in Manifest.read(directory).digests.get("align", ())}
    return names


def _is_output(path: Path) -> bool:
    return is_version_directory(path) or path.name in _list_output_names(path.parent)


def _is_input(path: Path) -> bool:
    """Return whether `path` has a video suffix, or is a table with OpenFace's column names."""
    if not is_table(path):
        return path.suffix.lower() in VIDEO_SUFFIXES
    try:
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES).replace(b"\0", b"").lower()
    except OSError:
        return True  # its job reports the error
    has_time_column = b"timestamp" in header or b"frame" in header
    is_mien_table = b"openness_left" in header
    has_measures = re.search(rb"pose.rx|\bx.67|gaze.(0.x|angle.x)|\bau\d\d.[rc]\b", header)
    return has_time_column and not is_mien_table and bool(has_measures)
