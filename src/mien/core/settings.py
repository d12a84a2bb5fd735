"""The settings that affect an analysis. Each default is defined only here."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Self

from mien.core.errors import MienError
from mien.core.events import Detector

Box = tuple[float, float, float, float]  # x, y, width and height, in pixels
PathLike = str | os.PathLike[str]
Progress = Callable[[float, float | None], None]  # the work done, and the total if it is known
CHOICES = {
    "method": ("network", "asm"),
    "rules": ("mien", "paper"),
    "feature": ("gradients", "profiles"),
    "name_order": ("position", "rows", "columns", "appearance"),
}
# The settings that apply after tracking. If only these change, the saved tracks are reused.
EVENT_SETTINGS = ("min_score", "coder", "detectors", "names", "name_order", "portraits")
TABLE_SUFFIXES = (".csv", ".tsv")
MAX_PEOPLE = 64
MAX_FPS = 100_000
SAMPLE_SECONDS = 10.0  # the length of an interval in a review sample


@dataclass(frozen=True)
class Settings:
    """The analysis settings. An invalid value raises `MienError`."""

    method: str = "network"
    min_score: float | None = None  # by default, each detector sets a threshold per event type
    largest: bool = False  # keep only the person with the largest face area
    region: Box | None = None  # keep only the faces centered in this rectangle
    rules: str = "mien"  # or the paper's: eye texture, and reversals of the nose tip
    # These three are for the method "asm".
    model: PathLike | None = None  # a file from `mien train`, in place of the bundled model
    box: Box | None = None  # the first frame's face
    feature: str = "gradients"  # what is matched at each point; the paper's is "profiles"

    people: int | None = None  # exactly this many are in the recording
    names: Sequence[str] = ()  # in `name_order`; also one string with commas
    fps: float | None = None  # the true frame rate, in place of the source's own clock
    coder: PathLike | None = None  # a file from `mien teach`
    detectors: Sequence[Detector] = ()  # each replaces the built-in detectors of its `kinds`
    name_order: str = "position"  # from left to right, or by rows where faces share a column
    portraits: PathLike | None = None  # a directory with an image NAME.jpg of each person

    def __post_init__(self) -> None:
        names = self.names.split(",") if isinstance(self.names, str) else self.names or ()
        object.__setattr__(self, "names", tuple(str(name).strip() for name in names))
        object.__setattr__(self, "detectors", tuple(self.detectors))
        for name in ("model", "coder", "portraits"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, os.fspath(path))
        self._validate_fields()

    def _validate_fields(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value not in choices:
                raise MienError(f"unknown {name} {value!r}; use {' or '.join(choices)}")
        for name in ("model", "box", "feature"):
            if self.method != "asm" and getattr(self, name) != getattr(Settings, name):
                raise MienError(f"a {name} is for the method asm; add --method asm")
        check_box("box", self.box)
        check_box("region", self.region)
        check_names(self.names)
        if self.portraits is not None and self.name_order != Settings.name_order:
            raise MienError("name_order cannot be combined with portraits, which need no order")
        if self.min_score is not None and not 0 <= self.min_score <= 1:
            raise MienError(f"min_score must be from 0 to 1, not {self.min_score}")
        if self.fps is not None and not 0 < self.fps <= MAX_FPS:
            raise MienError(f"fps must be above 0 and at most {MAX_FPS:,}, not {self.fps}")
        if self.people is not None and self.people not in range(1, MAX_PEOPLE + 1):
            raise MienError(f"people must be from 1 to {MAX_PEOPLE}, not {self.people}")
        if self.people and self.names and self.people != len(self.names):
            raise MienError(f"there are {len(self.names)} names for {self.people} people")
        for detector in self.detectors:
            if not isinstance(detector, Detector) or isinstance(detector, type):
                raise MienError(f"{detector!r} is not an instance of a subclass of mien.Detector")
            if not detector.kinds or isinstance(detector.kinds, str):
                raise MienError(f"{detector!r} needs `kinds`, a non-empty tuple of event types")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Build settings from a function's `locals()`, ignoring the names that are not settings."""
        return cls(**{name: arguments[name] for name in cls.__match_args__ if name in arguments})

    @property
    def person_count(self) -> int | None:
        """The number of people, if `people` or `names` specifies it."""
        return self.people or len(self.names) or None

    def to_dict(self) -> dict[str, object]:
        """Return the settings as stored in `summary.json`, with files by base name."""
        names: tuple[str, ...] = self.__match_args__
        record = {name: _serialize_value(getattr(self, name)) for name in names}
        for name in ("model", "coder", "portraits"):
            if path := getattr(self, name):
                record[name] = Path(path).name
        return record


def check_box(name: str, box: Box | None) -> None:
    """Raise `MienError` unless `box` is None, or a finite rectangle with positive area."""
    if box is not None and not (len(box) == 4 and math.isfinite(sum(box)) and min(box[2:]) > 0):
        raise MienError(
            f"a {name} is x, y, width and height in pixels, with a width and a height above 0, "
            f"not {box}"
        )


def check_names(names: Sequence[str]) -> None:
    """Raise `MienError` unless `names` are distinct, printable and non-empty."""
    if len(names) > MAX_PEOPLE:
        raise MienError(f"there are {len(names)} names, and the limit is {MAX_PEOPLE}")
    if not all(name and name.isprintable() for name in names):
        raise MienError("a name is empty, or holds a control character")
    if len(set(names)) < len(names):
        raise MienError(f"two people have the same name: {', '.join(names)}")


def _serialize_value(value: object) -> object:
    """Convert a setting to JSON types. A detector becomes its class name and its fields."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, tuple | list):
        return [_serialize_value(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "describe_settings"):
        return value.describe_settings()
    names = [field.name for field in fields(value)] if is_dataclass(value) else []
    thresholds = {name: _serialize_value(getattr(value, name)) for name in names}
    return {"class": type(value).__name__} | thresholds


def is_table(path: Path) -> bool:
    """Return whether `path` has the suffix of a table of tracks."""
    return path.suffix.lower() in TABLE_SUFFIXES


def ignore_progress(done: float, total: float | None) -> None:
    """Do nothing: the default `Progress` callback."""
