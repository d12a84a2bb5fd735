"""`mien rates`, `follows`, `turns`, `methods` and `share`."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from mien.cli.coding import Labels, parse_label_map
from mien.cli.common import (
    PLOT_SUFFIXES,
    Overwrite,
    escape_text,
    open_output,
    print_error,
    show_progress,
    summarize_flags,
)
from mien.core.errors import MienError

if TYPE_CHECKING:
    import pandas as pd


_RESULTS = Argument(help="A result directory, or a directory of them.", show_default=False)
_TABLE = Option("--output", "-o", help="A .tsv, .csv or .xlsx to write.", show_default="print it")
_RECORDINGS = Option(metavar="FILE", help="A sheet with each input's offset, and its session.")
_WINDOWS = Option(metavar="FILE", help="A sheet of window, start and end; or an ELAN file.")
_TIER = Option(help="The ELAN tier of windows: in --windows, or else in each result's own file.")
_EVERY = Option(metavar="SECONDS", help="Split each recording into windows this long.")
_BY_SPEECH = Option("--by-speech", help="Split each row into speaking, listening and silence.")
_PLOT = Option(metavar="FILE", help="Also draw the rates over time, as .png, .pdf or .svg.")
_RESPONSE_PLOT = Option(metavar="FILE", help="Also draw the response, as .png, .pdf or .svg.")
_CODINGS = Option(
    metavar="PATH",
    help="Report the agreement with this coding, as in compare.",
    show_default="the intervals checked in mien review",
)
_LAG = Option(help="The maximum delay, in seconds.", show_default="1")

Results = Annotated[Path, _RESULTS]
Table = Annotated[Path | None, _TABLE]
Recordings = Annotated[Path | None, _RECORDINGS]
By = Annotated[str | None, Option(metavar="A,B", help="Pool within these columns of --recordings.")]


def rates(
    results: Results,
    output: Table = None,
    windows: Annotated[Path | None, _WINDOWS] = None,
    tier: Annotated[str | None, _TIER] = None,
    every: Annotated[float | None, _EVERY] = None,
    by_speech: Annotated[bool, _BY_SPEECH] = False,
    recordings: Recordings = None,
    by: By = None,
    plot: Annotated[Path | None, _PLOT] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one long table of rates, for each recording, person, window and kind."""
    from mien.io.table_writer import TABLE_SUFFIXES
    from mien.storage.corpus_table import find_duplicates, read_summaries
    from mien.study.tables import rates as rates_

    if by and plot:
        raise BadParameter("--plot draws rates over time, so it cannot be used with --by")
    with ExitStack() as stack:
        table_file = open_output(stack, output, TABLE_SUFFIXES, overwrite)
        plot_file = open_output(stack, plot, PLOT_SUFFIXES, overwrite)
        with show_progress(results.name):
            table = rates_(
                results,
                windows,
                every=every,
                tier=tier,
                by_speech=by_speech,
                recordings=recordings,
                by=by or (),
            )
        if plot_file:
            from mien.visualization.plots import plot_rates

            plot_rates(table).savefig(plot_file, dpi=150)
        _emit_table(table, table_file, hidden_columns=["face_id", "usual_x", "usual_y", "flags"])
    copies = find_duplicates(all_summaries := read_summaries(results))
    summaries = [summary for path, summary in all_summaries.items() if path not in copies]
    recording_count = table.input.nunique() if "input" in table else len(summaries)
    if output:
        print(escape_text(f"{len(table)} rows, from {recording_count} recordings -> {output}"))
    for line in summarize_flags(summaries):
        print_error(line)


def follows(
    results: Results,
    leader_kind: Annotated[str, Argument(help="The kind that comes first, such as nod.")],
    follower_kind: Annotated[str, Argument(help="The kind that follows it, in another person.")],
    output: Table = None,
    lag: Annotated[float | None, _LAG] = None,
    recordings: Recordings = None,
    by: By = None,
    plot: Annotated[Path | None, _RESPONSE_PLOT] = None,
    overwrite: Overwrite = False,
) -> None:
    """Count how often one person's event follows another's, compared with chance."""
    from mien.io.table_writer import TABLE_SUFFIXES
    from mien.statistics.cooccurrence import LAG_SECONDS
    from mien.study.tables import compute_responses
    from mien.study.tables import follows as follows_

    lag = LAG_SECONDS if lag is None else lag
    with ExitStack() as stack:
        file = open_output(stack, output, TABLE_SUFFIXES, overwrite)
        plot_file = open_output(stack, plot, PLOT_SUFFIXES, overwrite)
        with show_progress(results.name):
            kinds = leader_kind, follower_kind
            table = follows_(results, *kinds, lag=lag, recordings=recordings, by=by or ())
        if plot_file:
            from mien.visualization.plots import plot_responses

            responses = compute_responses(results, kinds, lag, recordings, by or ())
            plot_responses(*responses, *kinds).savefig(plot_file, dpi=150)
        _emit_table(table, file, hidden_columns=["leader_kind", "follower_kind", "lag", "note"])
    for note, count in table.note.value_counts().items():
        print_error(f"p is missing in {count} of {len(table)} rows: {note}")
    if output:
        print(escape_text(f"{len(table)} rows -> {output}"))


def turns(
    results: Results,
    output: Table = None,
    recordings: Recordings = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a row for each conversational turn and backchannel, with its gap or overlap."""
    from mien.io.table_writer import TABLE_SUFFIXES
    from mien.study.turn_table import turns as turns_

    with ExitStack() as stack:
        file = open_output(stack, output, TABLE_SUFFIXES, overwrite)
        with show_progress(results.name):
            table = turns_(results, recordings=recordings)
        _emit_table(table, file, hidden_columns=[])
    if output:
        print(escape_text(f"{len(table)} rows -> {output}"))


def methods(
    results: Results, codings: Annotated[Path | None, _CODINGS] = None, label: Labels = None
) -> None:
    """Print the methods for a paper: the settings, the study's own agreement, and what to cite."""
    from mien.study.methods import methods as methods_

    text = methods_(results, codings, parse_label_map(label or []))
    print(*map(escape_text, text.splitlines()), sep="\n")


def share(
    results: Results,
    output: Annotated[Path, Option("--output", "-o", help="The directory to write.")],
    recordings: Recordings = None,
    overwrite: Overwrite = False,
) -> None:
    """Write events and curves under pseudonyms, with no landmarks, images or paths."""
    from mien.study.sharing import share as share_

    with show_progress(results.name):
        key = share_(results, output, recordings=recordings, overwrite=overwrite)
    print(escape_text(f"Share {output}. Keep {key} private: it maps pseudonyms to names."))


def _emit_table(table: pd.DataFrame, file: Path | None, hidden_columns: list[str]) -> None:
    """Write `table` to `file`, or else print it without `hidden_columns`."""
    from mien.io.table_writer import write_table

    if file:
        write_table(table, file)
    elif not table.empty:
        visible = (
            table.drop(columns=hidden_columns, errors="ignore")
            .astype(object)
            .fillna("n/a")
            .map(escape_text)
        )
        try:
            print(visible.to_string(index=False), flush=True)
        except BrokenPipeError:
            raise
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
            raise MienError(f"cannot write to standard output ({error.strerror})") from error
