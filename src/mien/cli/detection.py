"""`mien demo`, `analyze` and `live`."""

import json
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from mien.cli import common
from mien.cli.common import Overwrite, escape_text, print_error, print_summary, show_progress
from mien.core.settings import Settings

if TYPE_CHECKING:
    from mien.core.events import Event
    from mien.pipeline.batch import Corpus
    from mien.pipeline.jobs import Outcome
    from mien.pipeline.live import LiveItem, Watch

_DEMO_OUTPUT = Option("--output", "-o", help="The directory for the clip and its results.")
_STUDY = Option("--study", help="Render a small study instead: two people in two conditions.")
COLUMN_WIDTH = 34

_INPUTS = Argument(
    help="Videos, OpenFace tables, directories of them, or globs.", show_default=False
)
_OUTPUT = Option("--output", "-o", help="Each input gets a subdirectory of this.")
_NAMES = Option(
    metavar="A,B", help="The people's names from left to right, or a sheet of them by recording."
)
_NAME_ORDER = Option(help="The order of the names: position, rows, columns or appearance.")
_PORTRAITS = Option(metavar="DIRECTORY", help="Name faces by these images, such as Ada.jpg.")
_RECORDINGS = Option(
    metavar="FILE", help="A sheet of names, sessions and offsets, to store with the results."
)
_OVERLAY = Option("--overlay", help="Also write the video with the results drawn on it.")
_JOBS = Option("--jobs", "-j", min=1, help="Worker processes.", show_default="one per core")
_SCHEDULER = Option(metavar="ADDRESS", help="Run the files on this Dask scheduler's workers.")
_OVERWRITE = Option("--overwrite", help="Analyse finished files again. Corrections go to history.")

_SOURCE = Argument(help="A camera index, a stream URL, - for standard input, or a file.")
_LIVE_OUTPUT = Option("--output", "-o", help="The session gets a subdirectory of this.")
_SAVE = Option(help="Save the events and tracks continuously. Frames are never saved.")
_BEGUN = Option("--begun", help="Also print a line when an event is first detected.")
_FACES = Option("--faces", help="Also print a line for each frame, with its faces' signals.")
_PREVIEW = Option("--preview", help="Show the video, with points and events, in the browser.")


def demo(
    output: Annotated[Path, _DEMO_OUTPUT] = Path("mien-demo"),
    study: Annotated[bool, _STUDY] = False,
    overwrite: Overwrite = False,
) -> None:
    """Render a short clip with known gestures, and analyse it."""
    from mien.demo import ALL_EVENTS, run_demo
    from mien.demo.scripts import write_study

    if study:
        with show_progress("demo"):
            write_study(output, overwrite)
        print(escape_text(f"Wrote {output / 'recordings'}, with names.csv and conditions.csv."))
        return
    with show_progress("demo"):
        analysis, directory = run_demo(output, overwrite)
    _print_row("scripted", "detected")
    unmatched = list(analysis.events)
    for scripted_event in sorted(ALL_EVENTS, key=lambda event: event.onset):
        expected = scripted_event.to_event()
        candidates = [event for event in unmatched if event.trial_type == expected.trial_type]
        match = next((event for event in candidates if event.overlap(expected) > 0), None)
        unmatched = [event for event in unmatched if event is not match]
        _print_row(_format_event(expected), _format_event(match))
    for event in unmatched:
        _print_row(_format_event(None), _format_event(event))
    print()
    print_summary(analysis.summary_record, directory)
    print(escape_text(f"To watch and correct the events, run: mien review {directory}"))


def _print_row(left: str, right: str) -> None:
    print(f"{left:<{COLUMN_WIDTH}}{right}")


def _format_event(event: Event | None) -> str:
    return f"{event.trial_type:<15}{event.onset:5.2f} to {event.end:5.2f} s" if event else "-"


def analyze(
    inputs: Annotated[list[Path], _INPUTS],
    output: Annotated[Path, _OUTPUT] = Path("mien-results"),
    people: common.People = Settings.people,
    names: Annotated[str | None, _NAMES] = None,
    name_order: Annotated[str, _NAME_ORDER] = Settings.name_order,
    portraits: Annotated[Path | None, _PORTRAITS] = None,
    recordings: Annotated[Path | None, _RECORDINGS] = None,
    coder: common.Coder = None,
    min_score: common.MinScore = Settings.min_score,
    largest: common.Largest = Settings.largest,
    region: common.Region = Settings.region,
    fps: common.Fps = Settings.fps,
    export: common.Exports = None,
    overlay: Annotated[bool, _OVERLAY] = False,
    jobs: Annotated[int | None, _JOBS] = None,
    scheduler: Annotated[str | None, _SCHEDULER] = None,
    method: common.Method = Settings.method,
    model: common.Model = None,
    box: common.InitialBox = Settings.box,
    feature: common.Feature = Settings.feature,
    rules: common.Rules = Settings.rules,
    overwrite: Annotated[bool, _OVERWRITE] = False,
) -> None:
    """Detect blinks, gestures, smiles and speech in videos. Finished files are skipped."""
    from mien.pipeline.batch import run_batch
    from mien.storage.directory import check_exports

    names_sheet = _get_sheet_path(names) if names else None
    with common.report_usage_errors():
        settings = Settings.from_arguments(locals() | {"names": () if names_sheet else names or ()})
        exports = check_exports([*(export or []), "overlay" if overlay else ""])
    label = inputs[0].name if len(inputs) == 1 else f"{len(inputs)} inputs"
    with show_progress(label) as progress:
        corpus = run_batch(
            inputs,
            output,
            settings,
            exports,
            overwrite=overwrite,
            worker_count=jobs,
            scheduler=scheduler,
            progress=progress,
            on_outcome=_print_outcome,
            names_sheet=names_sheet,
            recordings_sheet=recordings,
        )
    for summary in filter(None, (outcome.summary for outcome in corpus.outcomes)):
        if (session := summary.session) and session.is_estimated and session.offset is not None:
            offset = f"offset {session.offset:.3f} s in session {session.name}"
            print(escape_text(f"{summary.input}: {offset}, from the shared sound"))
    summaries = [item.summary for item in corpus.outcomes if item.summary and not item.skipped]
    for line in common.summarize_flags(summaries):
        print(escape_text(f"! {line}"))
    if len(corpus.outcomes) > 1:
        _print_totals(corpus)
    for message in corpus.error_messages:
        print_error(message)
    raise Exit(1 if corpus.error_messages else 0)


def _get_sheet_path(names: str) -> Path | None:
    from mien.study.recordings import is_sheet_path

    return Path(names) if is_sheet_path(names) else None


def _print_outcome(outcome: Outcome) -> None:
    if outcome.skipped:
        line = f"{outcome.source.name}: already finished -> {outcome.directory}"
        print(escape_text(line), flush=True)
    elif outcome.summary:
        print_summary(outcome.summary, outcome.directory, show_flags=False)


def _print_totals(corpus: Corpus) -> None:
    skipped_count = sum(outcome.skipped for outcome in corpus.outcomes)
    failed_count = len(corpus.failures)
    new_count = len(corpus.outcomes) - skipped_count - failed_count
    totals = f"{new_count} analysed, {skipped_count} already finished, {failed_count} failed"
    print(escape_text(f"{totals} -> {corpus.path}"), flush=True)


def live(
    source: Annotated[str, _SOURCE] = "0",
    output: Annotated[Path, _LIVE_OUTPUT] = Path("mien-results"),
    save: Annotated[bool, _SAVE] = True,
    begun: Annotated[bool, _BEGUN] = False,
    faces: Annotated[bool, _FACES] = False,
    preview: Annotated[bool, _PREVIEW] = False,
    coder: common.Coder = None,
    min_score: common.MinScore = Settings.min_score,
    largest: common.Largest = Settings.largest,
    region: common.Region = Settings.region,
    fps: common.Fps = Settings.fps,
    method: common.Method = Settings.method,
    model: common.Model = None,
    box: common.InitialBox = Settings.box,
    feature: common.Feature = Settings.feature,
    rules: common.Rules = Settings.rules,
) -> None:
    """Print a line of JSON for each event, as it happens. Ctrl-C stops it."""
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # OpenCV's idle threads busy-wait
    from mien.pipeline.live import Begun, FrameFaces, Watch
    from mien.storage.directory import read_summary

    with common.report_usage_errors():
        settings = Settings.from_arguments(locals())
    is_printed = {Begun: begun, FrameFaces: faces}
    hidden_types = tuple(item_type for item_type in is_printed if not is_printed[item_type])
    watch = Watch(
        source,
        settings,
        output_directory=output if save else None,
        yield_begun=begun,
        yield_faces=faces or preview,
    )
    try:
        with watch:
            _print_items(watch, hidden_types, preview)
    finally:
        if watch.directory and (summary := read_summary(watch.directory)):
            print_summary(summary, watch.directory, sys.stderr)


def _print_items(watch: Watch, hidden_types: tuple[type, ...], preview: bool) -> None:
    """Print each item not of `hidden_types` as JSON, until the source ends or stdout closes."""
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], lambda *_: watch.stop())
    with ExitStack() as stack:
        items: Iterable[LiveItem] = watch
        if preview:
            from mien.web.preview import Preview

            page = stack.enter_context(Preview(open_browser=True))
            print(f"The preview is at {page.address}", file=sys.stderr, flush=True)
            items = page.show_items(watch)
        try:
            for item in items:
                if not isinstance(item, hidden_types):
                    print(json.dumps(_serialize_item(item, watch.time)), flush=True)
        except BrokenPipeError:  # the reading process has exited
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _serialize_item(item: LiveItem, now: float) -> dict[str, object]:
    """Return the JSON object for `item`. Only a finished event has the key `trial_type`."""
    from mien.pipeline.live import Begun, FrameFaces

    if isinstance(item, FrameFaces):
        return {"frame": item.frame.index, "time": round(now, 4), "faces": item.records()}
    if isinstance(item, Begun):
        values = {"onset": round(item.onset, 4), "score": round(item.score, 4)}
        record = {"begun": item.trial_type, "face_id": item.face_id, **values}
    else:
        record = {name: value for name, value in item.record().items() if value is not None}
    return record | {"reported_at": round(now, 4)}
