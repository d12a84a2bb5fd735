"""Events, the registry of event types, and the protocol for event detectors."""

import hashlib
import unicodedata
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, make_dataclass, replace
from math import isnan, nan
from operator import attrgetter
from typing import (
    TYPE_CHECKING,
    Any,
    NamedTuple,
    Protocol,
    SupportsIndex,
    overload,
    runtime_checkable,
)

if TYPE_CHECKING:
    from datetime import datetime

    import mne
    import pandas as pd

    from mien.core.tracks import Tracks

REVIEW_STATES = ("accepted", "rejected", "edited", "added")


@dataclass(frozen=True, slots=True)
class Event:
    """One row of `events.tsv`. A measure that does not apply is NaN or None.

    Parameters
    ----------
    onset, duration : float
        In seconds.
    trial_type : str
        The event type, such as `blink` or `nod`.
    face_id : int
    score : float
        The confidence that the event is real, from 0 to 1.
    closing_time, shut_time, reopening_time, duration_left, duration_right : float
        The phases of an eye closure, and its duration in each eye, in seconds.
    depth, depth_left, depth_right : float
        The fraction of the eye opening that was lost.
    cycles, amplitude, frequency, peak_speed : float
        Of a head gesture: the cycle count, peak-to-peak degrees, hertz, and degrees per second.
    direction : {"down", "up", "left", "right"} or None
        Of the first movement.
    review : {"accepted", "rejected", "edited", "added"} or None
    strength : float
        The peak of the curve during a smile, a brow raise or a frown.
    speaking : {"yes", "no"} or None
        Whether the person spoke during a head gesture.
    person : str or None
    usual_x, usual_y : float
        The person's median position, in pixels.
    target : str or None
        The `person` at whom a `look_at_person` is directed.
    event_id : str or None
        Identifies a saved event within its recording, through every edit.
    notes : tuple of (str, str)
        The name and the text of each column that a user added to `events.tsv`.
    """

    onset: float
    duration: float
    trial_type: str
    face_id: int
    score: float
    closing_time: float = nan
    shut_time: float = nan
    reopening_time: float = nan
    depth: float = nan
    depth_left: float = nan
    depth_right: float = nan
    duration_left: float = nan
    duration_right: float = nan
    cycles: float = nan
    amplitude: float = nan
    frequency: float = nan
    peak_speed: float = nan
    direction: str | None = None
    review: str | None = None
    strength: float = nan
    speaking: str | None = None
    person: str | None = None
    usual_x: float = nan
    usual_y: float = nan
    target: str | None = None
    event_id: str | None = field(default=None, kw_only=True)
    notes: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)

    def __eq__(self, other: object) -> bool:
        """Compare `EVENT_COLUMNS`, treating NaN as equal to NaN."""
        return isinstance(other, Event) and self._list_values() == other._list_values()

    def __hash__(self) -> int:
        return hash((self.onset, self.duration, self.trial_type, self.face_id))

    def _list_values(self) -> list[object]:
        values = (getattr(self, name) for name in EVENT_COLUMNS)
        return [value if value == value else None for value in values]

    @property
    def end(self) -> float:
        """The end time, in seconds."""
        return self.onset + self.duration

    @property
    def middle(self) -> float:
        """The midpoint time, in seconds."""
        return self.onset + self.duration / 2

    def overlap(self, other: Event) -> float:
        """Return the overlap with `other` in seconds. A gap gives a negative value."""
        return min(self.end, other.end) - max(self.onset, other.onset)

    def record(self) -> dict[str, object]:
        """Return the columns, rounded to 4 decimals as in files, with None for NaN."""
        return {name: _round_value(getattr(self, name)) for name in EVENT_COLUMNS}


def _round_value(value: object) -> object:
    if not isinstance(value, float):
        return value
    return None if isnan(value) else round(float(value), 4)


# The columns of `events.tsv`, with their types. Each is also a public field of `Event`.
EVENT_COLUMNS: dict[str, type] = {
    **{"onset": float, "duration": float, "trial_type": str, "face_id": int, "score": float},
    **dict.fromkeys(("closing_time", "shut_time", "reopening_time"), float),
    **dict.fromkeys(("depth", "depth_left", "depth_right"), float),
    **dict.fromkeys(("duration_left", "duration_right"), float),
    **dict.fromkeys(("cycles", "amplitude", "frequency", "peak_speed"), float),
    **{"direction": str, "review": str, "strength": float, "speaking": str},
    **{"person": str, "usual_x": float, "usual_y": float, "target": str},
}


_COLUMN_INDICES = {name: index for index, name in enumerate(EVENT_COLUMNS)}
_get_columns = attrgetter(*EVENT_COLUMNS)
_UnfrozenEvent = make_dataclass(
    "_UnfrozenEvent", [(item.name, Any, item.default) for item in fields(Event)], slots=True
)


def build_event(*values: object, **named_values: object) -> Event:
    """Like `Event(...)`, but faster: a frozen `__init__` calls `object.__setattr__` per field."""
    event: Any = _UnfrozenEvent(*values, **named_values)
    event.__class__ = Event  # valid, as both classes have the same slots
    return event


def replace_columns(event: Event, **changes: object) -> Event:
    """Like `dataclasses.replace` for `EVENT_COLUMNS`, which is several times slower."""
    values = [*_get_columns(event)]
    for name, value in changes.items():
        values[_COLUMN_INDICES[name]] = value
    return build_event(*values, event_id=event.event_id, notes=event.notes)


_get_sort_key = attrgetter("onset", "face_id", "trial_type")


class Events(tuple[Event, ...]):
    """A tuple of `Event`, sorted by onset. Slicing and `+` also return `Events`."""

    def __new__(cls, events: Iterable[Event] = ()) -> Events:
        """Sort `events` by onset, face id and type."""
        return super().__new__(cls, sorted(events, key=_get_sort_key))

    @overload
    def __getitem__(self, index: SupportsIndex) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> Events: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Event | Events:
        if isinstance(index, slice):
            return tuple.__new__(Events, super().__getitem__(index))  # [::-1] stays reversed
        return super().__getitem__(index)

    def __add__(self, other: tuple[Event, ...]) -> Events:  # type: ignore[override]
        return Events((*self, *other))

    def of_kind(self, *kinds: str) -> Events:
        """Return the events whose `trial_type` is in `kinds`."""
        return Events([event for event in self if event.trial_type in kinds])

    def of_face(self, face_id: int) -> Events:
        """Return the events with this `face_id`."""
        return Events([event for event in self if event.face_id == face_id])

    def shifted(self, seconds: float) -> Events:
        """Return the events with `seconds` added to each onset, to align with another clock."""
        return Events(replace(event, onset=event.onset + seconds) for event in self)

    def to_annotations(self, orig_time: datetime | None = None) -> mne.Annotations:
        """Convert to MNE annotations, each described as `person/trial_type`. Requires `mne`.

        `orig_time` is passed to MNE, as the origin of the onsets. MNE discards descriptions that
        start with `bad` or `edge`, so such a name gets a leading tag, as in `person/Badr/nod`.
        """
        import mne

        people = [event.person or f"face{event.face_id}" for event in self]
        people = [
            f"person/{name}" if name.lower().startswith(("bad", "edge")) else name
            for name in people
        ]
        return mne.Annotations(
            onset=[event.onset for event in self],
            duration=[event.duration for event in self],
            description=[f"{people[index]}/{event.trial_type}" for index, event in enumerate(self)],
            orig_time=orig_time,
        )

    @property
    def kept(self) -> Events:
        """The events that were not rejected in review."""
        return Events(event for event in self if event.review != "rejected")

    @property
    def table(self) -> pd.DataFrame:
        """The columns of `events.tsv`."""
        import pandas as pd

        dtypes = EVENT_COLUMNS.items()
        types = {name: "string" if dtype is str else dtype for name, dtype in dtypes}
        rows = [[getattr(event, name) for name in EVENT_COLUMNS] for event in self]
        return pd.DataFrame(rows, columns=list(EVENT_COLUMNS)).astype(types)


def describe_event(event: Event) -> dict[str, object]:
    """Return the non-empty columns of `event` that the web pages display."""
    record, omitted = event.record(), ("person", "usual_x", "usual_y")
    return {key: value for key, value in record.items() if value is not None and key not in omitted}


def make_event_id(content: object, used_ids: set[str | None]) -> str:
    """Return an id that depends on `content` and is not in `used_ids`, and add it to them."""
    event_id = str(content)
    while True:  # the letters keep a spreadsheet from reading a number
        event_id = (
            f"v{hashlib.blake2s(event_id.encode(errors='replace'), digest_size=6).hexdigest()}z"
        )
        if event_id not in used_ids:
            used_ids.add(event_id)
            return event_id


class EventType(NamedTuple):
    """The metadata of one event type, for tables, exports, plots and pages."""

    name: str
    description: str
    color: str
    region: str = "face"  # one of `list_regions()`; its observed time is the rate's denominator
    measures: tuple[str, ...] = ()  # the columns of events.tsv that it fills


_EYE_MEASURES = (
    *("closing_time", "shut_time", "reopening_time", "duration_left", "duration_right"),
    *("depth", "depth_left", "depth_right"),
)
_OSCILLATION_MEASURES = "cycles", "amplitude", "frequency", "peak_speed", "direction", "speaking"
_ROWS = (
    EventType(
        name="blink",
        description="The lids close and reopen within a second.",
        color="#2b8cde",
        region="eyes",
        measures=_EYE_MEASURES,
    ),
    EventType(
        name="eyes_closed",
        description="The eyes are closed for over a second.",
        color="#8572e0",
        region="eyes",
        measures=_EYE_MEASURES,
    ),
    EventType(
        name="nod",
        description="The head swings down and back, or up and down repeatedly, with no hold.",
        color="#e08214",
        region="head",
        measures=_OSCILLATION_MEASURES,
    ),
    EventType(
        name="shake",
        description="The head swings to both sides, or repeatedly, with no hold.",
        color="#1b9e77",
        region="head",
        measures=_OSCILLATION_MEASURES,
    ),
    EventType(
        name="up_nod",
        description="The chin lifts quickly and comes back.",
        color="#c9a800",
        region="head",
        measures=_OSCILLATION_MEASURES,
    ),
    EventType(
        name="turn",
        description="The head turns briskly to one side.",
        color="#6a9a1f",
        region="head",
        measures=("amplitude", "peak_speed", "direction", "speaking"),
    ),
    EventType(
        name="tilt",
        description="The head leans towards a shoulder by about 8 degrees or more, and returns.",
        color="#c9509e",
        region="head",
        measures=_OSCILLATION_MEASURES,
    ),
    EventType(
        name="brow_raise",
        description="The brows lift above the person's rest.",
        color="#a0693c",
        region="brows",
        measures=("strength",),
    ),
    EventType(
        name="smile",
        description="The lip corners stay raised for at least 0.4 s.",
        color="#e8677a",
        region="mouth",
        measures=("strength",),
    ),
    EventType(
        name="speaking",
        description="This face is talking. A pause of under 0.8 s does not end it.",
        color="#3aa6b9",
        region="mouth",
    ),
    EventType(
        name="frown",
        description="The brows are lowered or drawn together, below the person's rest.",
        color="#9d7fd6",
        region="frown",
        measures=("strength",),
    ),
    EventType(
        name="look_away",
        description="The gaze leaves the direction in which the person mostly looks.",
        color="#d95f4b",
        region="gaze",
    ),
    EventType(
        name="look_at_person",
        description="The gaze rests on another tracked face.",
        color="#4cae6e",
        region="partner",
        measures=("target",),
    ),
    EventType(
        name="look_at_camera",
        description="The gaze rests on the camera, or on a screen just below it.",
        color="#7f9cb8",
        region="camera",
    ),
)
EVENT_TYPES = {event_type.name: event_type for event_type in _ROWS}
# These measures remain valid when an event's onset or end is edited.
TIME_INVARIANT_MEASURES = (
    *("depth", "depth_left", "depth_right", "strength"),
    *("cycles", "amplitude", "peak_speed", "direction"),
)
_CUSTOM_COLORS = "#8c96a8", "#5fa8a0", "#b5838d", "#9aa657", "#7f8fd1", "#c28f5c", "#a67fb5"


def get_event_type(label: str) -> EventType:
    """Return the type of `label`. An unregistered label gets a default, with a stable color."""
    if label in EVENT_TYPES:
        return EVENT_TYPES[label]
    index = zlib.crc32(label.encode(errors="replace")) % len(_CUSTOM_COLORS)
    return EventType(label, "A label of the user's own.", _CUSTOM_COLORS[index])


def list_region_event_types(region: str) -> tuple[str, ...]:
    """Return the names of the event types that are detected in `region`, such as `eyes`."""
    return tuple(name for name, event_type in EVENT_TYPES.items() if event_type.region == region)


def normalize_label(label: str) -> str:
    """Map variants such as `Blink.` and `eyes closed` to registered names. Keep other labels."""
    normalized = unicodedata.normalize("NFKC", label).lower().strip(". \0").replace(" ", "_")
    return normalized if normalized in EVENT_TYPES else label


@runtime_checkable
class Detector(Protocol):
    """The base class of event detectors. A subclass defines `kinds` and `find`.

    If the subclass is a frozen dataclass, its fields are recorded in the result as its thresholds.
    The members after `min_score` are used only by `mien.watch`, which calls `find` repeatedly.
    """

    @property
    def kinds(self) -> tuple[str, ...]:
        """The values of `trial_type` that `find` can yield."""

    def find(self, stretch: Tracks) -> Iterable[Event]:
        """Yield the events in `stretch`, one tracklet of one face, regardless of score."""

    def find_in_company(self, stretch: Tracks, company: Iterable[Tracks]) -> Iterable[Event]:
        """Like `find`, with the other faces' concurrent tracklets in `company`."""
        return self.find(stretch)

    def min_score(self, kind: str) -> float:
        """Return the default score threshold for the event type `kind`."""
        return 0.5

    @property
    def history_seconds(self) -> float:
        """The history that `find` needs. It is extended while an event fills half of it."""
        return 10.0

    @property
    def interval_seconds(self) -> float:
        """The time between calls of `is_stirring`."""
        return 0.2

    @property
    def settle_seconds(self) -> float:
        """The delay after an event's end, beyond which the event cannot be extended."""
        return 0.3

    @property
    def is_exclusive(self) -> bool:
        """Whether `kinds` are mutually exclusive, so that one movement gets only one label."""
        return False

    def is_stirring(self, recent: Tracks) -> bool:
        """Return whether `recent`, the last 2 s, may contain an event. If not, skip `find`."""
        return True

    def is_over(self, event: Event, recent: Tracks) -> bool:
        """Return whether `event` is complete at the last row of `recent`."""
        return bool(event.end <= recent.time[-1] - self.settle_seconds)
