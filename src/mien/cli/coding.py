"""`mien compare` and `teach`."""

import shlex
from contextlib import ExitStack
from functools import partial
from math import isnan
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from mien.cli import common
from mien.cli.agreement_output import print_agreement, print_agreement_json
from mien.cli.common import PLOT_SUFFIXES, Overwrite, escape_text, open_output, show_progress
from mien.core.settings import Settings

if TYPE_CHECKING:
    from mien.learning.teaching import TeachingResult
    from mien.learning.training import LabelResult

_SELECTION_PANEL, _MATCHING_PANEL = "Choosing what to compare", "Matching"

LOW_F1 = 0.2
_INPUTS = Argument(help="Videos, OpenFace tables, results, or directories.", show_default=False)
_OUTPUT = Option("--output", "-o", help="The coder file to write.", show_default=False)
_CODINGS = Option(
    metavar="DIR",
    help="Holds a coding for each input, under the same stem.",
    show_default="the reviewed events",
)
_LABEL = Option(metavar="THEIRS=OURS", help="Rename a label or a tier. Repeatable.")
_KIND = Option(help="Learn only this label. Repeatable.", show_default="all that were coded")
_TIER = Option(help="Read only this tier. Repeatable.")
_SUBJECT = Option(help="Read only this subject's events.")
_FACE = Option(min=0, help="The face that was coded.")
_START = Option(min=0, help="Where the coded part of each input starts, in seconds.")
_END = Option(min=0, help="Where it ends, in seconds.")
_NAMES = Option(metavar="A,B", help="Their names, left to right, as the codings give them.")


def _make_selector(text: str, metavar: str) -> typer.models.OptionInfo:
    return Option(help=text, metavar=metavar, rich_help_panel=_SELECTION_PANEL)


def _make_number_option(
    text: str, panel: str = _SELECTION_PANEL, maximum: float | None = None
) -> typer.models.OptionInfo:
    return Option(min=0, max=maximum, help=text, rich_help_panel=panel)


Names = list[str] | None
Coded = Annotated[
    Path | None,
    Argument(
        help="A person's coding: ELAN, BORIS, Datavyu or a table; or a directory of them.",
        show_default="the intervals checked in mien review",
    ),
]
Coders = Annotated[
    bool, Option("--coders", help="Score the two coders of mien review against each other.")
]
Between = Annotated[
    str | None, _make_selector("Two of: mien, first, and the names of second coders.", "A,B")
]
Labels = Annotated[
    Names,
    Option(
        "--label", "--map", metavar="THEIRS=KIND", help="Map a label or tier to a kind. Repeatable."
    ),
]
Kinds = Annotated[Names, _make_selector("Score only this kind, coded or not. Repeatable.", "KIND")]
Tiers = Annotated[Names, _make_selector("Read only this tier of the coding. Repeatable.", "NAME")]
FoundTiers = Annotated[Names, _make_selector("The same for the first file.", "NAME")]
Video = Annotated[
    str | None, _make_selector("The video or observation, in a file of several.", "NAME")
]
Subject = Annotated[str | None, _make_selector("The subject, in a file of several.", "NAME")]
Face = Annotated[int | None, _make_number_option("The face that was coded.")]
Start = Annotated[float | None, _make_number_option("Where the coded part starts, in seconds.")]
End = Annotated[float | None, _make_number_option("Where the coded part ends, in seconds.")]
Tolerance = Annotated[
    float | None,
    _make_number_option("The tolerance for blinks and point events, in seconds.", _MATCHING_PANEL),
]
MinOverlap = Annotated[
    float | None,
    _make_number_option("The minimum intersection over union of a match.", _MATCHING_PANEL, 1),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, with the missed and the extra events.")]
ScoreTable = Annotated[
    Path | None,
    Option("--output", "-o", help="Also write the scores by person, as .tsv, .csv or .xlsx."),
]
Plot = Annotated[
    Path | None, Option(metavar="FILE", help="Also draw the agreement, as .png, .pdf or .svg.")
]


def compare(
    found: Annotated[Path, Argument(help="Results, or a coding.")],
    coded: Coded = None,
    coders: Coders = False,
    between: Between = None,
    label: Labels = None,
    kind: Kinds = None,
    tier: Tiers = None,
    found_tier: FoundTiers = None,
    video: Video = None,
    subject: Subject = None,
    face: Face = None,
    start: Start = None,
    end: End = None,
    tolerance: Tolerance = None,
    min_overlap: MinOverlap = None,
    as_json: AsJson = False,
    output: ScoreTable = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
) -> None:
    """Score one result or a study against a person's coding: F1, kappa and ICC, with intervals."""
    from mien.evaluation.metrics import MIN_OVERLAP, TOLERANCE_SECONDS
    from mien.io.table_writer import TABLE_SUFFIXES, write_table
    from mien.study.agreement import FIRST, MIEN, compare_coders
    from mien.study.agreement import compare as compare_

    labels = parse_label_map(label or [])
    if coded is None:
        if tier or found_tier or video or subject:
            raise typer.BadParameter("--tier, --found-tier, --video and --subject need a coding")
        default_names = None if coders else (MIEN, FIRST)
        names = between.split(",") if between else default_names
        score = partial(compare_coders, found, names, labels)
    elif coders or between:
        raise typer.BadParameter("--coders and --between cannot be used with a coding")
    else:
        compare_files = partial(compare_, found, coded, labels, video=video, subject=subject)
        score = partial(compare_files, tiers=tier, found_tiers=found_tier)
    with ExitStack() as stack:
        table_file = open_output(stack, output, TABLE_SUFFIXES, overwrite)
        plot_file = open_output(stack, plot, PLOT_SUFFIXES, overwrite)
        result = score(
            kinds=kind,
            face_id=face,
            start=start,
            end=end,
            tolerance=TOLERANCE_SECONDS if tolerance is None else tolerance,
            min_overlap=MIN_OVERLAP if min_overlap is None else min_overlap,
        )
        if table_file:
            import pandas as pd

            pooled = pd.concat({"all": result.table}, names=["person"])
            write_table(pd.concat([pooled, result.by_person]).reset_index().round(4), table_file)
        if plot_file:
            from mien.visualization.agreement import plot_agreement

            plot_agreement(result.table, result.confusion, result.rates).savefig(plot_file, dpi=150)
    (print_agreement_json if as_json else print_agreement)(result)


def parse_label_map(texts: list[str]) -> dict[str, str]:
    """Parse the values of --label."""
    labels = {}
    for text in texts:
        label, _, event_type = (part.strip() for part in text.rpartition("="))
        if not label or not event_type:
            raise typer.BadParameter(f"write --label THEIRS=KIND, not {text!r}")
        labels[label] = event_type
    return labels


def teach(
    inputs: Annotated[list[Path], _INPUTS],
    output: Annotated[Path, _OUTPUT],
    codings: Annotated[Path | None, _CODINGS] = None,
    label: Annotated[list[str] | None, _LABEL] = None,
    kind: Annotated[list[str] | None, _KIND] = None,
    tier: Annotated[list[str] | None, _TIER] = None,
    subject: Annotated[str | None, _SUBJECT] = None,
    face: Annotated[int | None, _FACE] = None,
    start: Annotated[float | None, _START] = None,
    end: Annotated[float | None, _END] = None,
    people: common.People = Settings.people,
    names: Annotated[str | None, _NAMES] = None,
    largest: common.Largest = Settings.largest,
    region: common.Region = Settings.region,
    fps: common.Fps = Settings.fps,
    method: common.Method = Settings.method,
    overwrite: Overwrite = False,
) -> None:
    """Learn how your lab codes, from its codings or from reviewed results, for analyze --coder."""
    from mien.io.files import write_file_atomically
    from mien.learning.teaching import teach as teach_

    labels = parse_label_map(label or [])
    with write_file_atomically(output, overwrite) as path, show_progress("reading") as progress:
        result = teach_(
            inputs,
            codings,
            labels,
            kinds=kind or (),
            tiers=tier or (),
            subject=subject,
            face_id=face,
            start=start,
            end=end,
            people=people,
            names=names or (),
            largest=largest,
            region=region,
            fps=fps,
            method=method,
            progress=progress,
        )
        result.save(path)
    for line in _format_report(result, output):
        print(escape_text(line))


def _format_report(result: TeachingResult, output: Path) -> list[str]:
    minutes = f"{result.labeled_seconds / 60:.1f} of {result.tracked_seconds / 60:.1f} minutes"
    folds = f"over {result.group_count} people, a file without names counting as one"
    if result.group_count == 1:
        folds = "on fifths of one person's time; expect less on other people"
    width = max(len("label"), *(len(row.label) for row in result.label_results))
    lines = [
        f"{minutes} were coded -> {output}",
        f"Agreement with the coding (F1), cross-validated {folds}:",
        f"  {'label':{width}}  examples  untaught  taught",
    ]
    for row in result.label_results:
        builtin_f1, f1 = map(_format_f1, (row.untaught_f1, row.taught_f1))
        columns = f"{row.example_count:8}  {builtin_f1:>8}  {f1:>6}"
        lines.append(f"  {row.label:{width}}  {columns}  {_format_remarks(row)}".rstrip())
    lines.append("These guide teaching. To publish, check other intervals and run mien compare.")
    return [*lines, f"Use it: mien analyze INPUT --coder {shlex.quote(str(output))}"]


def _format_f1(f1: float) -> str:
    return "n/a" if isnan(f1) else f"{f1:.2f}"


def _format_remarks(row: LabelResult) -> str:
    from mien.learning.training import RECOMMENDED_EXAMPLES

    if row.is_taught:
        remarks = [f"from the {' and '.join(row.feature_groups)}"]
        if row.taught_f1 < LOW_F1:
            remarks.append("agrees poorly")
    elif isnan(row.untaught_f1):
        remarks = ["left out"]
    else:
        remarks = ["no clear gain, so found as usual"]
    if row.example_count < RECOMMENDED_EXAMPLES:
        remarks.append(f"too few examples: code {RECOMMENDED_EXAMPLES} or more")
    return "; ".join(remarks)
