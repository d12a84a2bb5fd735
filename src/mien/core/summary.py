"""The typed record behind `summary.json`.

The fields of these structs are the file's keys. A field that defaults to None or UNSET is omitted
while it has that value. To rename a field, keep its key with `msgspec.field(name=...)`.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import UNSET, Struct, UnsetType

from mien.core.events import get_event_type
from mien.core.settings import Settings, is_table
from mien.core.signals import LOOK_REGIONS

_OBSERVED_SECONDS_KEY = re.compile(r"seconds_(?:(\w+)_)?seen")
_LEADING_KEYS = "mien_version", "input", "settings", "stages", "corrected", "frames", "start", "end"


class SettingsRecord(Struct, frozen=True):
    """`Settings` as they are stored. Files are recorded by name and digest, without a directory."""

    method: str
    min_score: int | float | None
    largest: bool | int
    region: list[int | float] | None
    rules: str
    model: str | None
    box: list[int | float] | None
    feature: str
    people: int | float | None
    names: list[str]
    fps: int | float | None
    coder: str | None
    detectors: list[dict[str, Any]]  # each detector's "class", and its thresholds
    name_order: str = Settings.name_order
    portraits: str | None = None
    portraits_digest: str | UnsetType | None = UNSET
    model_digest: str | UnsetType | None = UNSET
    coder_digest: str | UnsetType | None = UNSET

    @classmethod
    def from_settings(cls, settings: Settings, **digests: str | None) -> Self:
        """Record `settings`, with the `digests` of the files that they name."""
        return msgspec.convert(settings.to_dict() | digests, cls)


class Correction(Struct, frozen=True):
    """Where the latest corrections came from."""

    origin: str = msgspec.field(name="from")
    digest: str | UnsetType = UNSET  # of that file; written only by release 0.1


class TrainingRecord(Struct, frozen=True):
    """The event types that a taught coder detected, and where in this input it was taught."""

    kinds: list[str]
    intervals: list[tuple[float, float]]


class SessionRecord(Struct, frozen=True):
    """The session over which this recording's speech was attributed."""

    name: str
    offset: float | None  # the shared clock's time at time 0; None if it could not be estimated
    is_estimated: bool = msgspec.field(name="offset_from_sound")
    key: str  # a digest of the session's recordings, analyses and given offsets


class FaceSummary(Struct, frozen=True):
    """The totals for one face."""

    face_id: int
    person: str
    usual_x: float | None
    usual_y: float | None
    observed_seconds: dict[str, float]  # by face region; stored as a key for each
    perclos: float | None
    quality: dict[str, float | None]
    flags: list[str]
    counts: dict[str, int] = {}
    per_minute: dict[str, float | None] = {}

    def to_dict(self) -> dict[str, object]:
        """Return the face's entry in `summary.json`."""
        content: dict[str, object] = {}
        for key, value in msgspec.to_builtins(self).items():
            if key == "observed_seconds":
                content |= {_format_seconds_key(region): value[region] for region in value}
            else:
                content[key] = value
        return content

    def to_row(self) -> dict[str, object]:
        """Return the face as one flat row of a table."""
        items = self.to_dict().items()
        row = {key: value for key, value in items if not isinstance(value, dict | list)}
        row |= {f"{label}_count": count for label, count in self.counts.items()}
        row |= {f"{label}_per_minute": rate for label, rate in self.per_minute.items()}
        return {**row, **self.quality, "flags": "; ".join(self.flags) or None}


class InputMetadata(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What reading an input reveals about it."""

    live: str | None = None  # "file" or "unrecorded", for a live session
    began: str | None = None  # when that session started, in ISO 8601
    input_digest: str | None
    input_bytes: int | UnsetType | None = UNSET
    width: int | None = None
    height: int | None = None
    dropped_frames: int | None = None
    cut_short_at: float | UnsetType | None = UNSET
    damaged: list[tuple[float, float]] | None = None
    sound: bool | None = None
    warnings: list[str]
    # Player seconds per result second, if that is not 1. None if no player can show the input.
    player_scale: float | UnsetType | None = UNSET


class Summary(InputMetadata, frozen=True, kw_only=True, omit_defaults=True):
    """The provenance and the totals of one analysis."""

    mien_version: str
    input: str
    settings: SettingsRecord
    stages: dict[str, str] = {}  # the cache key of each stage
    corrected: Correction | bool
    frames: int
    start: float
    end: float
    speaking_from: str | None = None
    input_warnings: list[str] | None = None  # the `warnings` that tracking raised
    kinds: list[str]
    training: TrainingRecord | None = None
    session: SessionRecord | None = None
    faces: list[FaceSummary]
    source: str | UnsetType | None = UNSET  # the input's path, relative to the result directory
    input_replaced: bool = False  # another recording is now at that path
    revision: str | None = None  # the analysis and the annotations that the totals are of
    identities: str | None = None  # a digest of the identity edits, if there are any
    unknown_keys: dict[str, Any] = {}  # added by a user, and written back unchanged

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        """Validate the content of `summary.json`. Raises ValueError, KeyError or TypeError."""
        faces = []
        for face in content["faces"]:
            matches = filter(None, map(_OBSERVED_SECONDS_KEY.fullmatch, face))
            seconds = {match[1] or "face": face[match[0]] for match in matches}
            faces.append({**face, "observed_seconds": seconds})
        unknown = {key: content[key] for key in content if key not in cls.__struct_encode_fields__}
        return msgspec.convert({**content, "faces": faces, "unknown_keys": unknown}, cls)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `summary.json`."""
        content = msgspec.to_builtins(msgspec.structs.replace(self, faces=[], unknown_keys={}))
        leading = {key: content[key] for key in _LEADING_KEYS if key in content}
        faces = [face.to_dict() for face in self.faces]
        return leading | content | {"faces": faces} | self.unknown_keys

    def get_region(self, label: str) -> str:
        """Return the region whose observed time is the denominator of the rate of `label`.

        Coders can see frowns and looks that mien cannot measure, such as at a person off screen.
        So if those were coded or taught, as in releases 0.1 and 0.2, the region is the face.
        """
        region = get_event_type(label).region
        is_taught = self.training is not None and label in self.training.kinds
        is_custom = is_taught or self.mien_version.startswith(("0.1.", "0.2."))
        if region in ("frown", *LOOK_REGIONS) and (is_custom or label not in self.kinds):
            return "face"
        return region

    @property
    def stem(self) -> str:
        """The base name of the result's ELAN and Praat files."""
        return Path(self.input).stem

    @property
    def recording_key(self) -> str:
        """A digest of the input's contents, its analysed region and its clock, not of its path."""
        settings, content = self.settings, self.input_digest or (self.began, self.input)
        numbers = [*(settings.region or ()), 0, *(settings.box or ()), settings.fps or 0]
        return hashlib.sha256(ascii([content, *map(float, numbers)]).encode()).hexdigest()[:16]

    @property
    def is_table(self) -> bool:
        """Whether the input was a table of tracks."""
        return is_table(Path(self.input))

    @property
    def is_unrecorded(self) -> bool:
        """Whether the frames came from a camera or a stream."""
        return self.live == "unrecorded"

    @property
    def is_on_player_clock(self) -> bool:
        """Whether a player shows the input's frames at the times that the result gives them."""
        return self.player_scale is UNSET

    @property
    def frame_duration(self) -> float:
        """The mean time between frames, in seconds."""
        return (self.end - self.start) / max(self.frames - 1, 1)


def _format_seconds_key(region: str) -> str:
    return "seconds_seen" if region == "face" else f"seconds_{region}_seen"
