"""The `mien` command. Each module parses one family of commands and calls the library.

Commands import the library inside their functions, so that `mien --help` stays fast.
"""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from mien.cli import appearance, study
from mien.cli.coding import compare, teach
from mien.cli.common import configure_terminal, print_error
from mien.cli.detection import analyze, demo, live
from mien.cli.images import align, train
from mien.cli.review import export, history, review
from mien.core.errors import MienError
from mien.core.version import __version__

COMMAND_GROUPS: dict[str, Iterable[Callable[..., None]]] = {
    "Detect events": (demo, analyze, live),
    "Review and correct events": (review, teach, compare, export, history),
    "Report a study": (study.rates, study.follows, study.turns, study.methods, study.share),
    "Model a face's appearance": appearance.COMMANDS,
    "Process image sets": (align, train),
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for heading, commands in COMMAND_GROUPS.items():
    for command in commands:
        app.command(rich_help_panel=heading)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"mien {__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Print the version."
)


@app.callback()
def _parse_global_options(version: Annotated[bool, _VERSION] = False) -> None:
    """Turn a video of a face into a timeline of events and a compact appearance model."""


def main() -> None:
    """Run the CLI. A `MienError` is printed as one line, and gives exit status 1."""
    # For mien's small matrices, the overhead of a BLAS thread pool exceeds its gain.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    configure_terminal()
    try:
        app()
    except MienError as error:
        print_error(error)
        sys.exit(1)
