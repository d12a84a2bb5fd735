"""`mien review`, `export` and `history`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from mien.cli.common import (
    Exports,
    escape_text,
    print_error,
    print_summary,
    report_usage_errors,
    show_progress,
)
from mien.core.errors import MienError
from mien.core.settings import SAMPLE_SECONDS

_RESULTS_HELP = "A result directory, or a directory of them."
_CODER = Option(help="Code as this second coder, blind to the other codings.", metavar="NAME")
_BLANK = Option("--blank", help="Start the second coder from no events, not from the detections.")
_SAMPLE = Option(help="Check this much of each person's time, drawn at random.", metavar="PERCENT")
_EVENTS = Option(help="The corrected table or .eaf.", show_default="the result's edited files")
_SOURCE = Option(help="The input's new path, or a directory to search.", show_default=False)
_OVERWRITE = Option("--overwrite", help="Replace edited files, keeping copies in the history.")
_RESTORE = Option(min=0, help="Restore this version. 0 is the detections.", show_default=False)


def review(
    results: Annotated[Path, Argument(help=_RESULTS_HELP)] = Path("mien-results"),
    coder: Annotated[str | None, _CODER] = None,
    blank: Annotated[bool, _BLANK] = False,
    sample: Annotated[float | None, _SAMPLE] = None,
    sample_seconds: Annotated[float, Option(help="A sampled interval's length.")] = SAMPLE_SECONDS,
    seed: Annotated[int, Option(help="The seed of the sample.")] = 0,
    port: Annotated[int | None, Option(help="The port to listen on.", min=1, max=65535)] = None,
    browser: Annotated[bool, Option(help="Open the page in your browser.")] = True,
) -> None:
    """Check and correct results in the browser. Every edit is saved as you make it."""
    from mien.web.review import review as serve_review

    sys.setswitchinterval(0.0005)  # so that the thread that writes derived files delays no edit
    for name in {"SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], signal.default_int_handler)
    serve_review(
        results,
        coder,
        blank=blank,
        sample=sample,
        sample_seconds=sample_seconds,
        seed=seed,
        port=port,
        open_browser=browser,
    )


def export(
    directories: Annotated[list[Path], Argument(help=_RESULTS_HELP, show_default=False)],
    to: Exports = None,
    events: Annotated[Path | None, _EVENTS] = None,
    source: Annotated[Path | None, _SOURCE] = None,
    overwrite: Annotated[bool, _OVERWRITE] = False,
) -> None:
    """Update every file of a result from its corrected events, and write other formats."""
    from mien.pipeline.inputs import find_moved_inputs
    from mien.storage.corpus_table import list_result_directories
    from mien.storage.directory import check_exports
    from mien.storage.results import export_results

    paths = [path for root in directories for path in list_result_directories(root) or [root]]
    with report_usage_errors():
        exports = check_exports(to or [])
        if events and len(paths) > 1:
            raise MienError(f"--events applies to one result, not {len(paths)}; name its directory")
    sources = find_moved_inputs(paths, source) if source else {}
    outcomes, has_failed = export_results(paths, exports, events, overwrite, sources), False
    with show_progress(directories[0].name) as report_progress:
        for completed_count, (directory, outcome) in enumerate(outcomes, 1):
            report_progress(completed_count, len(paths))
            if isinstance(outcome, MienError):
                print_error(outcome)
                has_failed = True
                continue
            summary = outcome.result.summary_record
            print_summary(summary, directory)
            if not isinstance(summary.corrected, bool):
                print(escape_text(f"  with the corrections from {summary.corrected.origin}"))
            for backup in outcome.copies:
                print(escape_text(f"  the earlier {backup.name} is kept in {backup.parent}"))
    raise Exit(int(has_failed))


def history(
    directory: Annotated[Path, Argument(help="A result directory.", show_default=False)],
    restore: Annotated[int | None, _RESTORE] = None,
) -> None:
    """List the saved versions of a result's corrections, or restore one."""
    from mien.storage import results

    if restore is not None:
        print_summary(results.restore(directory, restore).summary_record, directory)
        print(f"  restored version {restore}; the previous state is in the history")
        return
    lines = [f"{results.DETECTED_VERSION:>4}  {'':16}  as detected"]
    for version in results.history(directory):
        description = f"{version.reason}: {results.describe_version(version)}"
        lines.append(f"{version.number:>4}  {version.time:%Y-%m-%d %H:%M}  {description}")
    print(*map(escape_text, lines), sep="\n")
