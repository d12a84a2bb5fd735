"""Batch analysis: skip finished inputs, run the others in parallel, and write `corpus.tsv`."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

from mien.core.errors import MienError, MienWarning, warn
from mien.core.events import Detector
from mien.core.settings import Box, PathLike, Progress, Settings, ignore_progress
from mien.pipeline.directories import apply_renames, archive_replaced_results, assign_directories
from mien.pipeline.inputs import find_inputs
from mien.pipeline.jobs import Job, Outcome, get_cached_outcome
from mien.storage.corpus_table import (
    CORPUS_FILE,
    build_corpus_rows,
    order_columns,
    write_corpus_table,
)
from mien.storage.directory import (
    STORED_SHEET_FILE,
    SUMMARY_FILE,
    check_exports,
    compute_fingerprint,
    has_stored_edits,
    read_summary,
)

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Corpus:
    """A batch's output directory, each input's outcome in input order, and all error messages."""

    directory: Path
    outcomes: list[Outcome]
    error_messages: list[str]

    @property
    def failures(self) -> list[Outcome]:
        """The outcomes of the inputs that failed. Each has a `source` and an `error`."""
        return [outcome for outcome in self.outcomes if outcome.error]

    @property
    def path(self) -> Path:
        """The path of `corpus.tsv`."""
        return self.directory / CORPUS_FILE

    @property
    def table(self) -> pd.DataFrame:
        """The contents of `corpus.tsv`: one row per input and face."""
        import pandas as pd

        errors = {outcome.source: outcome.error for outcome in self.outcomes}
        rows = build_corpus_rows(self.directory, errors)
        return pd.DataFrame(rows, columns=order_columns(rows))


def analyze_all(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    exports: Iterable[str] | str = (),
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    recordings: PathLike | None = None,
    method: str = Settings.method,
    min_score: float | None = Settings.min_score,
    largest: bool = Settings.largest,
    region: Box | None = Settings.region,
    rules: str = Settings.rules,
    model: PathLike | None = Settings.model,
    box: Box | None = Settings.box,
    feature: str = Settings.feature,
    people: int | None = Settings.people,
    names: Sequence[str] | PathLike = Settings.names,
    name_order: str = Settings.name_order,
    portraits: PathLike | None = Settings.portraits,
    fps: float | None = Settings.fps,
    coder: PathLike | None = Settings.coder,
    detectors: Sequence[Detector] = Settings.detectors,
) -> Corpus:
    """Analyse many recordings, and save each result in a subdirectory of `output`.

    The parameters from `method` on are those of `analyze`.

    Parameters
    ----------
    inputs
        Files, directories to search recursively, or glob patterns.
    exports
        Additional formats to write, as for `export`.
    overwrite
        Whether to analyse finished inputs again. Their annotations are kept.
    jobs
        The number of worker processes. None uses one per core.
    scheduler
        The address of a Dask scheduler, whose workers then run the jobs.
    recordings
        A sheet of names, sessions and offsets, which is stored in `output` and applies from then
        on. Missing offsets within a session are estimated from the sound.
    names
        As for `analyze`, or the path of a sheet with the names for each recording.

    Returns
    -------
    Corpus
        `table` has the rows of `corpus.tsv`. A failed input raises no exception: `failures` lists
        it, with its message as `error`.
    """
    from mien.study.recordings import is_sheet_path

    names_sheet = Path(cast(PathLike, names)) if is_sheet_path(names) else None
    settings = Settings.from_arguments(locals() | {"names": () if names_sheet else names})
    paths = [Path(inputs)] if isinstance(inputs, str | os.PathLike) else [*map(Path, inputs)]
    formats = check_exports(exports)
    sheet = None if recordings is None else Path(recordings)
    return run_batch(
        paths, Path(output), settings, formats, overwrite, jobs, scheduler, names_sheet, sheet
    )


def run_batch(
    inputs: list[Path],
    output_directory: Path,
    settings: Settings,
    exports: tuple[str, ...] = (),
    overwrite: bool = False,
    worker_count: int | None = None,
    scheduler: str | None = None,
    names_sheet: Path | None = None,
    recordings_sheet: Path | None = None,
    progress: Progress = ignore_progress,
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
) -> Corpus:
    """Implement `analyze_all`. An input fails if `names_sheet` has no names for it.

    `progress` is called with the processed bytes and the total bytes of the inputs.
    """
    sources, messages = find_inputs(inputs, output_directory, accept_images=bool(settings.fps))
    get_settings = None
    if names_sheet:
        from mien.study.recordings import read_input_settings

        get_settings = read_input_settings(settings, names_sheet, sources)
    get_digest = cache(compute_fingerprint)
    outcomes: dict[Path, Outcome] = {}
    pending_jobs: list[Job] = []
    archive_errors = archive_replaced_results(sources, output_directory, get_digest)
    directories = apply_renames(assign_directories(sources, output_directory, get_digest))
    stored_names = {}
    if has_sheet := bool(recordings_sheet or (output_directory / STORED_SHEET_FILE).exists()):
        from mien.pipeline import sessions

        if recordings_sheet:
            sessions.store_sheet(recordings_sheet, directories, output_directory)
        stored_names = sessions.read_stored_names(output_directory, directories)
    for source, directory in directories.items():
        try:
            if source in archive_errors:
                raise archive_errors[source]
            job_settings = get_settings(source) if get_settings else settings
            if source in stored_names and not job_settings.names:
                job_settings = replace(job_settings, names=stored_names[source])
        except MienError as error:
            outcomes[source] = Outcome(source, directory, error=str(error))
            continue
        job = Job(source, directory, job_settings, exports, overwrite)
        if outcome := get_cached_outcome(job, get_digest):
            outcomes[source] = outcome
            on_outcome(outcome)
        else:
            pending_jobs.append(job)
    pending_jobs.sort(key=lambda job: -job.size)  # largest first, to balance the workers' load
    processed_bytes, total_bytes = 0.0, sum(job.size for job in pending_jobs)
    fractions = dict.fromkeys(sources, 0.0)

    def update_progress(job: Job, fraction: float) -> None:
        nonlocal processed_bytes
        processed_bytes += job.size * (fraction - fractions[job.source])
        fractions[job.source] = fraction
        progress(processed_bytes, total_bytes)

    def record_outcome(job: Job, outcome: Outcome) -> None:
        directory = output_directory / outcome.directory.name  # a cluster returns absolute paths
        outcomes[job.source] = outcome._replace(source=job.source, directory=directory)
        update_progress(job, 1)
        on_outcome(outcomes[job.source])
        for message in outcome.warnings:
            warnings.warn(message, MienWarning, stacklevel=2)

    if pending_jobs:
        from mien.pipeline.executors import run_locally, run_on_cluster

        if scheduler:
            run_on_cluster(pending_jobs, scheduler, record_outcome)
        else:
            run_locally(pending_jobs, worker_count, update_progress, record_outcome)
    if has_sheet:
        updated = sessions.update_sessions(output_directory, settings, messages.append)
        for source, outcome in outcomes.items():
            if outcome.summary and outcome.directory in updated:
                outcomes[source] = outcome._replace(summary=read_summary(outcome.directory))
    if settings.coder:
        _warn_of_other_annotations([*outcomes.values()], output_directory, Path(settings.coder))
    errors = {source: outcomes[source].error for source in sources}
    messages += filter(None, errors.values())
    if (output_directory / CORPUS_FILE).exists() or not all(errors.values()):
        try:
            write_corpus_table(output_directory, errors, overwrite)
        except MienError as error:
            messages.append(str(error))
    return Corpus(output_directory, [outcomes[source] for source in sources], messages)


def _warn_of_other_annotations(
    outcomes: list[Outcome], output_directory: Path, coder: Path
) -> None:
    """Warn if a study beside `output_directory` or `coder` has annotations that it lacks."""
    summaries = (item.summary for item in outcomes if not has_stored_edits(item.directory))
    digests = {summary.input_digest for summary in summaries if summary} - {None}
    parents = {output_directory.resolve().parent, coder.resolve().parent} if digests else set()
    paths = {path.parent for parent in parents for path in parent.glob(f"*/*/{SUMMARY_FILE}")}
    counts = Counter(
        path.parent
        for path in sorted(paths)
        if (summary := read_summary(path)) and summary.input_digest in digests
        if has_stored_edits(path)
    )
    for study, count in counts.items():
        problem = f"lacks the corrections that {count} of its recordings have in {study}"
        warn(output_directory, f"{problem}; analyse with -o {study} to keep them")
