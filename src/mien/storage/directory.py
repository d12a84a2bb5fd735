"""The files of a result directory, and its input's and settings' identity. It imports quickly."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import msgspec

from mien.core.errors import MienError
from mien.core.settings import EVENT_SETTINGS, Settings
from mien.core.summary import InputMetadata, SettingsRecord, Summary
from mien.core.version import ALGORITHM_VERSIONS, __version__
from mien.io.files import make_absolute
from mien.media.image_series import list_numbered_images, list_portraits
from mien.storage.log_files import get_log_sizes
from mien.storage.manifest import Manifest, has_pending_commit
from mien.storage.migrations import get_default_settings, parse_summary

COMMAND = "analyze"  # the owner of a result's files in the manifest
EVENTS_FILE, TRACKS_FILE = "events.tsv", "tracks.npz"
SUMMARY_FILE, REVIEW_FILE = "summary.json", "review.json"  # the second is of release 0.2
STORED_SHEET_FILE = "study-recordings.tsv"  # beside the results, whose directories it names
EXPORT_FILES = {
    "textgrid": "{stem}.TextGrid",
    "boris": "boris.xlsx",
    "openface": "openface.csv",
    "parquet": "events.parquet",
    "overlay": "overlay.mp4",
    "playable": "playable.mp4",
}
VIDEO_EXPORTS = ("overlay", "playable")
_STANDARD_FILES = (
    EVENTS_FILE,
    "{stem}.eaf",
    "events.json",
    "tracks.csv",
    SUMMARY_FILE,
    "report.html",
)
# What Dropbox, Nextcloud, Syncthing, Google Drive, iCloud and OneDrive append to a file's stem.
_CONFLICT_SUFFIX = re.compile(r" \(.*(?i:conflict).*\)|[._](?i:sync-)?(?i:conflict)-.*| \(\d+\)")
_MAIN_CONFLICT_SUFFIX = re.compile(rf"{_CONFLICT_SUFFIX.pattern}| \d+|-[A-Z][A-Z\d-]{{3,}}")
_CHUNK_COUNT, _CHUNK_BYTES = 256, 1 << 18

# The weights that only the event detectors read. Every other file counts for tracking.
EVENT_WEIGHTS = "movement.npz", "gesture_scorer.npz", "gesture_refinement.npz"
WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "models"


class DirectoryInUseError(MienError):
    """A directory holds the results of another recording."""


def check_exports(names: Iterable[str] | str) -> tuple[str, ...]:
    """Split comma-separated export `names`, and raise if one is unknown or unavailable."""
    texts = [names] if isinstance(names, str) else names
    requested = {name.strip().lower() for text in texts for name in text.split(",")} - {""}
    if unknown := sorted(requested - EXPORT_FILES.keys()):
        raise MienError(f"unknown export {unknown[0]!r}; choose from {', '.join(EXPORT_FILES)}")
    if "parquet" in requested and not find_spec("pyarrow"):
        raise MienError("Parquet needs pyarrow: install mien with its parquet extra")
    return tuple(name for name in EXPORT_FILES if name in requested)


def list_result_files(stem: str, exports: Iterable[str] = ()) -> list[str]:
    """Return a result's main files. Users edit the first two: the events and the ELAN file."""
    patterns = [*_STANDARD_FILES, *(EXPORT_FILES[name] for name in exports)]
    return [pattern.format(stem=stem) for pattern in patterns]


def get_table_name(coder: str | None) -> str:
    """Return the name of the event table of a second `coder`, or with None of the main coding."""
    return EVENTS_FILE if coder is None else f"coders/{coder}.tsv"


def list_editable_files(directory: Path, summary: Summary) -> list[str]:
    """Return the names of the files in `directory` that can hold a user's edits."""
    coder_tables = [get_table_name(path.stem) for path in directory.glob("coders/[!.~]*.tsv")]
    names = [*list_result_files(summary.stem)[:2], REVIEW_FILE, *sorted(coder_tables)]
    names += sorted(
        path.name
        for path in directory.glob("*")
        if get_original_name(path.name, summary) != path.name
    )
    return [name for name in names if (directory / name).is_file()]


def get_original_name(name: str, summary: Summary) -> str:
    """Return the name of the file of which `name` is a conflicted copy, or else `name`."""
    stem, _, suffix = name.rpartition(".")  # `Path` is too slow for every file of a study
    if name.startswith("coders/"):
        match = _CONFLICT_SUFFIX.search(coder := stem.removeprefix("coders/"))
        return get_table_name(coder[: match.start()]) if match else name
    for original in (EVENTS_FILE, REVIEW_FILE, f"{summary.stem}.eaf"):
        original_stem, _, original_suffix = original.rpartition(".")
        is_related = suffix == original_suffix and name.startswith(original_stem)
        if is_related and _MAIN_CONFLICT_SUFFIX.fullmatch(stem, len(original_stem)):
            return original
    return name


def list_conflicted_copies(directory: Path, summary: Summary) -> list[str]:
    """Return the names of the copies that a sync program made of the editable files."""
    names = list_editable_files(directory, summary)
    return [name for name in names if get_original_name(name, summary) != name]


def has_stored_edits(directory: Path) -> bool:
    """Return whether mien has stored any annotation."""
    if get_log_sizes(directory) or ((summary := read_summary(directory)) and summary.corrected):
        return True
    if not (directory / REVIEW_FILE).exists():
        return False
    try:
        content = json.loads((directory / REVIEW_FILE).read_bytes())
        return bool(content["checked"] or content["coders"])
    except OSError, ValueError, LookupError, TypeError:
        return True


def list_existing_exports(directory: Path, stem: str) -> list[str]:
    """Return the names of the exports whose files exist in `directory`."""
    items = EXPORT_FILES.items()
    return [name for name, pattern in items if (directory / pattern.format(stem=stem)).exists()]


def compute_fingerprint(path: Path, size: int | None = None) -> str | None:
    """Hash a file, or its first `size` bytes: fully up to 64 MB, else 256 evenly spaced chunks.

    For a directory of numbered images, hash their names and sizes, and the contents of 16 of them.
    """
    try:
        if path.is_dir():
            images = list_numbered_images(path)
            listing = [(image.name, image.stat().st_size) for image in images]
            sample = [*map(compute_fingerprint, images[:: max(len(images) // 16, 1)])]
            return hashlib.sha256(ascii([listing, sample]).encode()).hexdigest() if images else None
        if not path.is_file():
            return None
        size = path.stat().st_size if size is None else size
        step = max((size - _CHUNK_BYTES) / (_CHUNK_COUNT - 1), _CHUNK_BYTES)
        digest = hashlib.sha256(b"%d" % size)
        with path.open("rb") as file:
            for offset in (round(index * step) for index in range(_CHUNK_COUNT)):
                if offset < size:
                    file.seek(offset)
                    digest.update(file.read(min(_CHUNK_BYTES, size - offset)))
    except OSError:
        return None  # the code that next reads the file reports the error
    return digest.hexdigest()


def identify_input(path: Path) -> InputMetadata:
    """Return an input's digest and size. Call it before reading, because the file may grow."""
    size = None
    with suppress(OSError):
        size = path.stat().st_size if path.is_file() else None
    return InputMetadata(
        input_digest=compute_fingerprint(path, size), input_bytes=size, warnings=[]
    )


def record_settings(settings: Settings) -> SettingsRecord:
    """Return `settings` as `summary.json` holds them, with the digests of their files."""
    paths = {"model_digest": settings.model, "coder_digest": settings.coder}
    digests = {key: compute_fingerprint(Path(path)) for key, path in paths.items() if path}
    if settings.portraits:
        images = list_portraits(Path(settings.portraits)).items()
        listing = [(name, [*map(compute_fingerprint, paths)]) for name, paths in images]
        digests["portraits_digest"] = hashlib.sha256(ascii(listing).encode()).hexdigest()
    return SettingsRecord.from_settings(settings, **digests)


def get_changed_settings(settings: SettingsRecord, mien_version: str) -> dict[str, object]:
    """Return the recorded `settings` that differ from the defaults of that release, by key."""
    defaults = msgspec.to_builtins(get_default_settings(mien_version))
    items = msgspec.to_builtins(settings).items()
    return {key: value for key, value in items if value != defaults.get(key)}


def read_summary(directory: Path) -> Summary | None:
    """Return the summary in `directory`, or None if it is missing or invalid."""
    try:
        return parse_summary((directory / SUMMARY_FILE).read_bytes())
    except OSError, ValueError, LookupError, TypeError:
        return None


def get_source_path(directory: Path, summary: Summary) -> Path:
    """Return the input's path, assuming that it has not moved relative to `directory`."""
    return make_absolute(directory / str(summary.source or summary.input))


def is_same_recording(source: Path, digest: str | None, summary: Summary) -> bool:
    """Return whether `source`, with fingerprint `digest`, is the analysed input or extends it."""
    if summary.input_digest == digest:
        return True
    size = summary.input_bytes
    return compute_fingerprint(source, size) == summary.input_digest if size else False


def has_stale_files(directory: Path) -> bool:
    """Return whether any derived file except the overlay is out of date."""
    metadata = Manifest.read(directory).metadata
    has_new_records = metadata.log_sizes != get_log_sizes(directory)
    return has_new_records or bool({*metadata.stale} - {"overlay"}) or has_pending_commit(directory)


def has_same_settings(
    summary: Summary, settings: Settings, ignored_keys: Iterable[str] = ()
) -> bool:
    """Return whether the result was made with `settings`. Files are compared by their digests."""
    saved = get_changed_settings(summary.settings, summary.mien_version)
    requested = get_changed_settings(record_settings(settings), __version__)
    keys = (saved.keys() | requested.keys()) - {"model", "coder", "portraits", *ignored_keys}
    return all(saved.get(key) == requested.get(key) for key in keys)


def has_same_tracks(summary: Summary, settings: Settings) -> bool:
    """Return whether tracking the same input with `settings` would give the saved tracks."""
    ignored_keys = [*EVENT_SETTINGS, "coder_digest", "portraits_digest"]
    if summary.is_table:  # in a video, the paper's rules measure the eyes differently
        ignored_keys.append("rules")
    return (
        summary.stages.get("tracking") == get_stage_keys()["tracking"]
        and not summary.live
        and has_same_settings(summary, settings, ignored_keys)
        and (summary.settings.people or len(summary.settings.names) or None)
        == settings.person_count
    )


def get_stage_keys() -> dict[str, str]:
    """Return each stage's cache key: its algorithm version, and a checksum of its weights.

    The key for `events` also changes whenever the key for `tracking` does.
    """
    tracking, events = ALGORITHM_VERSIONS["tracking"], ALGORITHM_VERSIONS["events"]
    tracking_checksum, events_checksum = _checksum_weights(WEIGHTS_DIRECTORY)
    return {
        "tracking": f"{tracking}-{tracking_checksum:08x}",
        "events": f"{tracking}.{events}-{events_checksum:08x}",
    }


@cache
def _checksum_weights(directory: Path) -> tuple[int, int]:
    """Return the CRC-32 of the tracking weights, and of all weights. SHA-256 is far slower."""
    paths = sorted([*directory.glob("*.npz"), *directory.glob("*.onnx")])
    tracking = events = 0
    for path in paths:
        if path.name in EVENT_WEIGHTS:
            events = zlib.crc32(path.read_bytes(), events)
        else:
            tracking = zlib.crc32(path.read_bytes(), tracking)
    return tracking, tracking ^ events
