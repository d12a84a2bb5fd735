"""Options and terminal output that several commands share."""

import io
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from typer import BadParameter, Option

from mien.core.errors import MienError, MienWarning
from mien.core.settings import Box

if TYPE_CHECKING:
    from mien.core.summary import Summary

PLOT_SUFFIXES = ".png", ".pdf", ".svg"

MAX_FLAGGED_NAMES = 3
_MIN_SCORE = Option(
    min=0, max=1, help="Discard events that score below this.", show_default="per event type"
)
_PEOPLE = Option(min=1, help="The exact number of people in each recording.")
_REGION = Option(metavar="X Y WIDTH HEIGHT", help="Keep only the faces centred here, in pixels.")
_EXPORTS = Option(
    "--export",
    "--to",
    metavar="FORMATS",
    help="Extra formats, comma-separated: textgrid, boris, openface, parquet, overlay, playable.",
)

Method = Annotated[str, Option(help="The landmark backend: network or asm.")]
MinScore = Annotated[float | None, _MIN_SCORE]
People = Annotated[int | None, _PEOPLE]
Largest = Annotated[bool, Option("--largest", help="Keep only the largest face.")]
Region = Annotated[Box | None, _REGION]
Exports = Annotated[list[str] | None, _EXPORTS]
Coder = Annotated[Path | None, Option(metavar="FILE", help="A classifier from mien teach.")]
Fps = Annotated[
    float | None,
    Option(help="The true frame rate, for slow motion, numbered images or no timestamps."),
]

_MODEL = Option(metavar="FILE", help="With --method asm: a model from mien train.")
_BOX = Option(
    metavar="X Y WIDTH HEIGHT",
    help="With --method asm: track the face in this box of the first frame.",
)
_FEATURE = Option(
    help="With --method asm: gradients (supervised descent), or profiles, as in the paper."
)
_RULES = Option(help="The detection rules: mien, or paper (eye texture and the nose tip).")

Model = Annotated[str | None, _MODEL]
InitialBox = Annotated[Box | None, _BOX]
Feature = Annotated[str, _FEATURE]
Rules = Annotated[str, _RULES]

Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing files, even edited ones.")]


@contextmanager
def report_usage_errors() -> Iterator[None]:
    """Convert a `MienError` in this context into a usage error, with exit status 2."""
    try:
        yield
    except MienError as error:
        raise BadParameter(str(error)) from error


def open_output(
    stack: ExitStack, path: Path | None, suffixes: tuple[str, ...], overwrite: bool
) -> Path | None:
    """Validate the output `path` before any computation, and return its temporary path."""
    from mien.io.files import write_file_atomically
    from mien.io.table_writer import check_suffix

    if path is None:
        return None
    with report_usage_errors():
        check_suffix(path, suffixes)
    return stack.enter_context(write_file_atomically(path, overwrite))


def configure_terminal() -> None:
    """Print each `MienWarning` as one line, and escape characters that the encoding lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    show_default_warning, printed_messages = warnings.showwarning, set[str]()

    def show_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if not issubclass(category, MienWarning):
            show_default_warning(message, category, *location)
        elif str(message) not in printed_messages:  # a command may list a study several times
            printed_messages.add(str(message))
            print_error(message)

    warnings.showwarning = show_warning  # type: ignore[assignment]


def escape_text(text: object) -> str:
    """Escape control characters, so that `text` cannot inject newlines or terminal sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def print_error(message: object) -> None:
    """Print `message` as one line on standard error."""
    print(f"mien: {escape_text(message)}", file=sys.stderr)


def print_summary(
    summary: Summary, directory: Path, file: TextIO | None = None, show_flags: bool = True
) -> None:
    """Print each face's event counts and quality flags, and the input's warnings."""
    dropped_count = summary.dropped_frames or 0
    frames_text = f"{summary.frames - dropped_count} frames, to {summary.end:.1f} s"
    if dropped_count:
        frames_text += f" ({dropped_count} more were dropped)"
    lines = [f"{summary.input}: {frames_text} -> {directory}"]
    for face in summary.faces:
        face_label = f"face {face.face_id}"
        if face.person != f"face{face.face_id}":
            face_label += f" ({face.person})"
        counts = ", ".join(f"{count} {label}" for label, count in face.counts.items() if count)
        visible_seconds = face.observed_seconds["face"]
        lines.append(f"  {face_label}, seen for {visible_seconds:.1f} s: {counts or 'no events'}")
        if face.counts.get("speaking") and not summary.sound:
            lines.append("    there is no audio, so speech was detected from the lips alone")
        lines += [f"    ! {flag}" for flag in face.flags if show_flags]
    lines += [f"  {warning}" for warning in summary.warnings]
    print(*map(escape_text, lines), sep="\n", file=file, flush=True)


def summarize_flags(summaries: Iterable[Summary]) -> list[str]:
    """Return one line per type of quality flag in `summaries`, with the rarest first."""
    faces = ((summary.input, face) for summary in summaries for face in summary.faces)
    flags = ((f"{name}, {face.person}", flag) for name, face in faces for flag in face.flags)
    groups = defaultdict[str, list[tuple[str, list[int]]]](list)
    for person, flag in flags:
        numbers = [*map(int, re.findall(r"\d+", flag))]
        groups[re.sub(r"\d+", "#", flag)].append((person, numbers))
    lines = []
    for text, members in sorted(groups.items(), key=lambda item: len(item[1])):
        for values in zip(*(numbers for _, numbers in members), strict=False):
            low, high = min(values), max(values)
            text = text.replace("#", f"{low} to {high}" if low < high else str(low), 1)
        people = "; ".join(person for person, _ in members[:MAX_FLAGGED_NAMES])
        if len(members) > MAX_FLAGGED_NAMES:
            people += f"; and {len(members) - MAX_FLAGGED_NAMES} more"
        lines.append(f"{text} ({people})")
    return lines


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[float, float | None], None]]:
    """Yield a callback of (completed, total) that updates a bar, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda completed, total: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = Progress(
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        # Terminal output is printed above the bar. Redirected output must stay on stdout.
        redirect_stdout=sys.stdout.isatty(),
    )
    with bar:
        task = bar.add_task(escape(escape_text(label)), total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)
