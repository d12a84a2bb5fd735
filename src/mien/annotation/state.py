"""The annotations of a result: corrected events, checked intervals, identities, second codings."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mien.core.errors import MienError
from mien.core.events import Events
from mien.core.intervals import Interval

_CODER_NAME = re.compile(r"(?i)(?!(con|prn|aux|nul|com\d|lpt\d)\b)\w([\w .'-]{0,38}[\w.])?")


class Reassignment(NamedTuple):
    """From `start` (s), the rows of `face_id` belong to `target_id`. `NO_FACE` discards them."""

    face_id: int
    target_id: int
    start: float | None = None


class Coding(NamedTuple):
    """One coder's events, including the rejected ones, and fully checked intervals."""

    events: Events = Events()
    checked: tuple[Interval, ...] = ()


@dataclass(frozen=True)
class ReviewState:
    """A result's events, including the rejected ones, and all its other annotations."""

    events: Events
    checked: tuple[Interval, ...] = ()
    coders: Mapping[str, Coding] = field(default_factory=dict)  # the second coders, by name
    names: Mapping[int, str] = field(default_factory=dict)  # by face id
    reassignments: tuple[Reassignment, ...] = ()

    @property
    def codings(self) -> dict[str | None, Coding]:
        """Every coding by its coder's name. The main coding comes first, under None."""
        return dict([(None, self.get_coding()), *self.coders.items()])

    def get_coding(self, coder: str | None = None) -> Coding:
        """Return the main coding, or that of a second `coder`, which starts empty."""
        if coder is None:
            return Coding(self.events, self.checked)
        return self.coders.get(normalize_coder_name(coder, self.coders), Coding())

    def with_coding(self, coder: str | None, coding: Coding) -> ReviewState:
        """Return a copy in which the main coding, or that of a second `coder`, is `coding`."""
        if coder is None:
            return replace(self, events=coding.events, checked=tuple(coding.checked))
        name = normalize_coder_name(coder, self.coders)
        return replace(self, coders={**self.coders, name: coding})


def normalize_coder_name(text: str, existing_names: Iterable[str] = ()) -> str:
    """Return a coder's name as it is stored. Like many file systems, matching ignores case."""
    name = unicodedata.normalize("NFC", text.strip())
    if not _CODER_NAME.fullmatch(name):
        raise MienError(f"{text!r} cannot be a coder's name; use up to 40 letters and digits")
    return next((stored for stored in existing_names if stored.casefold() == name.casefold()), name)
