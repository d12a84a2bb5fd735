"""The job for one input. It runs unchanged in this process, in a worker or on a cluster."""

import os
import shutil
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from mien.core.errors import MienError, MienWarning
from mien.core.settings import Settings, is_table
from mien.core.summary import InputMetadata, Summary
from mien.io.files import make_absolute
from mien.pipeline.directories import DigestFunction, assign_directories
from mien.pipeline.workers import HelperRequester, Parallelism
from mien.storage.directory import (
    EVENTS_FILE,
    TRACKS_FILE,
    VIDEO_EXPORTS,
    DirectoryInUseError,
    check_exports,
    compute_fingerprint,
    get_source_path,
    get_stage_keys,
    has_same_settings,
    has_same_tracks,
    has_stale_files,
    list_editable_files,
    list_existing_exports,
    list_result_files,
    read_summary,
)
from mien.storage.manifest import Manifest, finish_pending_commit, remove_abandoned_transactions

if TYPE_CHECKING:
    from mien.storage.analysis import Analysis

MAX_SAVE_ATTEMPTS = 20
CHECKPOINT_PREFIX = ".mien-parts-"


class Outcome(NamedTuple):
    """The outcome of a job: the `summary` of its result, or an `error` message."""

    source: Path
    directory: Path
    summary: Summary | None = None
    error: str | None = None
    skipped: bool = False  # the result was already up to date
    warnings: tuple[str, ...] = ()  # about `directory`; those about `source` are in `summary`


@dataclass(frozen=True)
class Job:
    """An input, its result directory and the options for analysing it."""

    source: Path
    directory: Path
    settings: Settings
    exports: tuple[str, ...]
    overwrite: bool

    @cached_property
    def size(self) -> int:
        """The size of `source` in bytes, plus 1. It is a proxy for the running time."""
        with suppress(OSError):
            files = self.source.iterdir() if self.source.is_dir() else [self.source]
            return sum(file.stat().st_size for file in files) + 1
        return 1

    @property
    def checkpoint_directory(self) -> Path:
        """A hidden directory beside the result, which holds the parts that have been tracked."""
        name_checksum = zlib.crc32(ascii(self.directory.name).encode())
        return self.directory.parent.resolve() / f"{CHECKPOINT_PREFIX}{name_checksum:08x}"

    def make_failure(self, cause: str) -> Outcome:
        """Return a failed outcome whose message names `source` and `cause`."""
        return Outcome(self.source, self.directory, error=f"{self.source}: {cause}")


def get_cached_outcome(job: Job, get_digest: DigestFunction) -> Outcome | None:
    """Return a skipped outcome if the result and exports of `job` are up to date, or else None."""
    with suppress(MienError):  # `run_job` reports it
        summary = _read_current_summary(job, get_digest)
        if summary and not _has_outdated_exports(job, summary):
            remove_abandoned_transactions(job.directory)
            return Outcome(job.source, job.directory, summary, skipped=True)
    return None


def run_job(
    job: Job, progress: Callable[[float], None], request_helpers: HelperRequester
) -> Outcome:
    """Run the outdated stages of `job`. `progress` is called with the completed fraction."""
    directory = job.checkpoint_directory
    outcome = _run_stages(job, progress, Parallelism(directory, request_helpers))
    # An interrupted job does not get here, so its checkpoints remain. The rename is atomic, so that
    # a late helper finds either all of the parts or no directory.
    with suppress(OSError):
        shutil.rmtree(directory.rename(f"{directory}-{os.urandom(4).hex()}"))
    return outcome


def _run_stages(job: Job, progress: Callable[[float], None], parallelism: Parallelism) -> Outcome:
    try:
        with warnings.catch_warnings(record=True) as records:
            warnings.simplefilter("always", MienWarning)
            check_exports(job.exports)  # a Dask worker may lack an optional dependency
            get_digest = cache(compute_fingerprint)
            if _read_current_summary(job, get_digest):
                outcome = Outcome(job.source, job.directory, _refresh_exports(job))
            else:
                analysis = _compute_analysis(job, get_digest, progress, parallelism)
                outcome = _save_analysis(job, analysis)
    except MienError as error:
        return Outcome(job.source, job.directory, error=str(error))
    except Exception as error:  # an unexpected error in one job must not abort the batch
        return job.make_failure(f"could not be analysed ({type(error).__name__}: {error})")
    mien_records = (record for record in records if issubclass(record.category, MienWarning))
    return outcome._replace(warnings=tuple(str(record.message) for record in mien_records))


def _read_current_summary(job: Job, get_digest: DigestFunction) -> Summary | None:
    """Return the stored summary, or None if the input must be analysed again."""
    finish_pending_commit(job.directory)
    summary = read_summary(job.directory)
    # The code of custom detectors has no version, so they always run.
    if not summary or job.overwrite or job.settings.detectors:
        return None
    if not has_same_settings(summary, job.settings):
        return None
    if summary.input_digest != (get_digest(job.source) or "unreadable"):
        return None
    is_complete = all((job.directory / name).exists() for name in (EVENTS_FILE, TRACKS_FILE))
    return summary if is_complete and summary.stages == get_stage_keys() else None


def _has_outdated_exports(job: Job, summary: Summary) -> bool:
    directory, manifest = job.directory, Manifest.read(job.directory)
    if get_source_path(directory, summary) != make_absolute(job.source) or summary.input_replaced:
        return True
    if not all((directory / name).exists() for name in list_result_files(job.source.stem)):
        return True
    if job.exports and any(map(manifest.has_pending_edit, list_editable_files(directory, summary))):
        return True
    is_overlay_stale = "overlay" in job.exports and "overlay" in manifest.metadata.stale
    return is_overlay_stale or bool(_find_missing_exports(job)) or has_stale_files(directory)


def _find_missing_exports(job: Job) -> set[str]:
    unsupported_exports = VIDEO_EXPORTS if is_table(job.source) else ()
    return {*job.exports} - {
        *list_existing_exports(job.directory, job.source.stem),
        *unsupported_exports,
    }


def _refresh_exports(job: Job) -> Summary:
    from mien.storage.editor import Editor

    editor = Editor(job.directory)
    editor.relink_input(job.source)
    editor.refresh_files(
        _find_missing_exports(job), redraw_overlay="overlay" in job.exports, update_corpus=False
    )
    return editor.summary


def _compute_analysis(
    job: Job,
    get_digest: DigestFunction,
    progress: Callable[[float], None],
    parallelism: Parallelism,
) -> Analysis:
    """Analyse `job.source`, reusing the stored tracks if they are up to date."""
    from mien.io.track_files import load_tracks
    from mien.pipeline.analysis import analyze_with_settings, build_analysis
    from mien.storage.analysis import require_savable

    source, directory, settings = job.source, job.directory, job.settings
    summary = read_summary(directory)
    digest = get_digest(source) if summary else None
    with suppress(DirectoryInUseError):  # `_save_analysis` handles a conflict with a concurrent run
        require_savable(directory, source, digest, job.exports, job.overwrite, evict=False)
    is_reusable = summary and digest and summary.input_digest == digest and not job.overwrite
    if summary and is_reusable and has_same_tracks(summary, settings):
        try:
            tracks = load_tracks(directory / TRACKS_FILE)
        except MienError:
            pass  # tracking replaces the missing or corrupted file
        else:
            return build_analysis(source, settings, tracks, _extract_input_metadata(summary))

    def report_progress(seconds: float, duration: float | None) -> None:
        progress(min(seconds / duration, 1) if duration else 0)

    return analyze_with_settings(source, settings, report_progress, parallelism)


def _extract_input_metadata(summary: Summary) -> InputMetadata:
    values = {name: getattr(summary, name) for name in InputMetadata.__struct_fields__}
    return structs.replace(InputMetadata(**values), warnings=summary.input_warnings or [])


def _save_analysis(job: Job, analysis: Analysis) -> Outcome:
    """Save `analysis`, in another directory if a concurrent run has taken `job.directory`."""
    from mien.storage.analysis import save_result

    for _ in range(MAX_SAVE_ATTEMPTS):
        try:
            save_result(analysis, job.directory, job.exports, job.overwrite, evict=False)
        except DirectoryInUseError:
            directory = assign_directories([job.source], job.directory.parent)[job.source]
            if directory == job.directory:
                raise
            job = replace(job, directory=directory)
        else:
            return Outcome(job.source, job.directory, read_summary(job.directory))
    return job.make_failure("concurrent runs took every candidate directory; run it again")
