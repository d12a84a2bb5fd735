"""Write and parse `events.tsv`, and write its BIDS sidecar, `events.json`."""

import csv
import io
import json
from math import nan
from pathlib import Path

from mien.core.events import (
    EVENT_COLUMNS,
    EVENT_TYPES,
    Event,
    Events,
    build_event,
    get_event_type,
    make_event_id,
)
from mien.io.table_writer import format_rows, unescape_cell

REJECTED_PREFIX = "rejected_"

_LEVELS = {
    "direction": {
        "down": "Chin down.",
        "up": "Chin up.",
        "left": "To the person's own left.",
        "right": "To the person's own right.",
    },
    "speaking": {
        "yes": "The person spoke for half of the gesture or more.",
        "no": "The person's mouth was seen, and they did not.",
    },
    "review": {
        "accepted": "A person confirmed it.",
        "rejected": "A person found it false. Its trial_type starts with rejected_.",
        "edited": "A person moved or relabelled it.",
        "added": "A person added it.",
    },
}
_COLUMNS = {
    "onset": ("When the event starts, on the clock of a video player.", "s"),
    "duration": ("How long the event lasts.", "s"),
    "trial_type": ("The kind of event.", None),
    "face_id": ("Whose event it is. People are numbered from 0 within one recording.", None),
    "score": ("From 0 to 1: how likely the event is to be real.", None),
    "closing_time": ("How long the lids take to close.", "s"),
    "shut_time": ("How long the lids stay at their lowest.", "s"),
    "reopening_time": ("How long the lids take to reopen.", "s"),
    "depth": ("The share of the eyes' opening that was lost, from 0 to 1.", None),
    "depth_left": ("The depth for the person's left eye alone.", None),
    "depth_right": ("The depth for the person's right eye alone.", None),
    "duration_left": ("The duration for the person's left eye alone.", "s"),
    "duration_right": ("The duration for the person's right eye alone.", "s"),
    "cycles": ("How many times the head went out and back.", None),
    "amplitude": ("The size of the head's swing, peak to peak.", "deg"),
    "frequency": ("Cycles per second.", "Hz"),
    "peak_speed": ("The head's greatest angular speed.", "deg/s"),
    "direction": ("The way the head moved first.", None),
    "review": ("What a person did with the event; n/a if nobody has reviewed it.", None),
    "strength": ("The peak of the smile, brow_raise or frown curve, from 0 to 1.", None),
    "speaking": ("Whether the person was speaking during a head gesture.", None),
    "person": ("The person's name, or face0, face1 and so on.", None),
    "usual_x": ("How far from the picture's left the person's face usually is.", "px"),
    "usual_y": ("How far from the picture's top the person's face usually is.", "px"),
    "target": ("The person at whom a look_at_person is directed.", None),
    "event_id": ("Identifies the event through every edit. Leave it empty in a new row.", None),
    "revision": ("The state that the table was written from. Do not edit it.", None),
}
VIEW_COLUMNS = "event_id", "revision"  # only a result's own tables have them


def _make_row(event: Event) -> dict[str, object]:
    """Return the row. A rejected label is prefixed, so scripts that ignore `review` skip it."""
    row = event.record()
    if event.review == "rejected":
        row["trial_type"] = REJECTED_PREFIX + event.trial_type
    return row


class EventTableEncoder:
    """Encodes events as `events.tsv`, and caches each event's line for the next call."""

    def __init__(self) -> None:
        # Keyed by `id(event)`. The reference to the event prevents reuse of its id.
        self._lines: dict[int, tuple[Event, bytes]] = {}

    def encode(self, events: Events) -> bytes:
        """Return the complete table as UTF-8."""
        cache = self._lines
        self._lines = {
            id(event): cache.get(id(event)) or (event, format_rows([_make_row(event).values()]))
            for event in events
        }
        lines = [self._lines[id(event)][1] for event in events]
        return format_rows([EVENT_COLUMNS]) + b"".join(lines)


def encode_view(events: Events, revision: str) -> bytes:
    """Return a result's own table: `EVENT_COLUMNS`, `VIEW_COLUMNS` and the user's columns."""
    note_names = sorted({name for event in events for name, _ in event.notes} - {"target"})
    rows = (
        [
            *_make_row(event).values(),
            event.event_id,
            revision,
            *map(dict(event.notes).get, note_names),
        ]
        for event in events
    )
    return format_rows([[*EVENT_COLUMNS, *VIEW_COLUMNS, *note_names], *rows])


def parse_events(content: bytes, id_salt: str | None = None) -> Events:
    """Parse an unmodified table of any release. With `id_salt`, derive an id for each event."""
    names, *rows = csv.reader(io.StringIO(content.decode(), newline=""), delimiter="\t")
    if not rows:
        return Events()
    cells = dict(zip(names, zip(*rows, strict=True), strict=True))
    missing = ("n/a",) * len(rows)
    columns = {name: _parse_column(name, cells.get(name, missing)) for name in EVENT_COLUMNS}
    columns["trial_type"] = [
        label.removeprefix(REJECTED_PREFIX) if review == "rejected" else label
        for label, review in zip(columns["trial_type"], columns["review"], strict=True)
    ]
    used_ids: set[str | None] = set()
    return Events(
        build_event(*row, event_id=id_salt and make_event_id((id_salt, *row[:4]), used_ids))
        for row in zip(*columns.values(), strict=True)
    )


def _parse_column(name: str, cells: tuple[str, ...]) -> list:
    if EVENT_COLUMNS[name] is float:
        return [nan if cell == "n/a" else float(cell) for cell in cells]
    if EVENT_COLUMNS[name] is int:
        return [*map(int, cells)]
    is_optional = name != "trial_type"
    values = {cell: unescape_cell(cell) for cell in set(cells)}  # few are distinct
    return [*map((values | {"n/a": None} if is_optional else values).get, cells)]


def write_sidecar(events: Events, path: Path, is_view: bool = False) -> None:
    """Write the description of every column, and of every label in `EVENT_TYPES` or `events`."""
    labels = {name: event_type.description for name, event_type in EVENT_TYPES.items()}
    for event in events:
        description = get_event_type(event.trial_type).description
        if event.review == "rejected":
            description = "Found to be false in review."
        labels[str(_make_row(event)["trial_type"])] = description
    levels = _LEVELS | {"trial_type": dict(sorted(labels.items()))}
    sidecar = {}
    for name in [*EVENT_COLUMNS, *(VIEW_COLUMNS if is_view else ())]:
        description, units = _COLUMNS[name]
        entry = {"Description": description, "Units": units, "Levels": levels.get(name)}
        sidecar[name] = {key: value for key, value in entry.items() if value}
    path.write_text(json.dumps(sidecar, indent=2) + "\n", encoding="utf-8")
