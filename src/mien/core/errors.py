"""The exception and the warning for problems that a user can correct."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class MienError(Exception):
    """An input or an output cannot be used. The message is one line that names it and the cause."""


class MienWarning(UserWarning):
    """A result was produced, but part of the input was missing or unreliable."""


def warn(source: object, message: str) -> None:
    """Issue a `MienWarning` about `source`. The command line prints each as one line."""
    warnings.warn(f"{source}: {message}", MienWarning, stacklevel=3)


@contextmanager
def report_read_errors(path: object) -> Iterator[None]:
    """Convert an OSError to a `MienError` that names its file, or else `path`."""
    try:
        yield
    except OSError as error:
        cause = str(error.strerror or error).lower()
        raise MienError(f"{error.filename or path}: {cause}") from error


def check_format_version(path: object, version: int, max_version: int) -> None:
    """Raise `MienError` if the `version` of the file at `path` is above `max_version`."""
    if version > max_version:
        raise MienError(f"{path}: was written by a newer mien; upgrade to read it")
