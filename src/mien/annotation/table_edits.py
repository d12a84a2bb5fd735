"""Read an event table that was saved in a spreadsheet, and find what its user changed."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mien.annotation.diff import match_events
from mien.annotation.external_edits import mark_edit
from mien.annotation.state import ReviewState
from mien.core.errors import MienError
from mien.core.events import EVENT_COLUMNS, Event, Events
from mien.core.settings import check_names
from mien.core.tracks import NO_FACE, Tracks
from mien.io.event_files import VIEW_COLUMNS
from mien.io.table_writer import unescape_cell


class EditedTable(NamedTuple):
    """The events in a table, and the revision that it was written from, if it has that column."""

    path: Path
    events: list[Event]  # with their `event_id`, `person` and `notes`; `face_id` may be `NO_FACE`
    revision: str | None
    has_reviews: bool = False  # whether it has that column

    def assign_faces(self, tracks: Tracks) -> Events:
        """Return `events`. One without a `face_id` gets its person's, or that of the only face."""
        face_ids = {tracks.person_columns(key)["person"]: key for key in tracks.people}
        default_id = None if len(face_ids) > 1 else next(iter(face_ids.values()), 0)
        events = [event for event in self.events if event.face_id != NO_FACE]
        for event in (event for event in self.events if event.face_id == NO_FACE):
            if (face_id := face_ids.get(event.person, default_id)) is None:
                problem = f"the event at {event.onset:g} s has no face_id"
                raise MienError(f"{self.path}: {problem}, and there are several faces")
            events.append(replace(event, face_id=face_id))
        return Events(events)


def read_edited_table(path: Path) -> EditedTable:
    """Read an event table in any layout. Other columns than mien's become `notes`."""
    from mien.io.coding_tables import read_coded_events
    from mien.io.codings import read_events
    from mien.io.table_reader import MISSING_VALUES, NoHeaderError, read_table

    _require_complete_rows(path)
    try:
        table = read_table(
            path,
            _is_view_header,
            lambda name: True,
            "mien's columns",
            as_text=True,
            allow_ambiguous_letters=True,
        )
    except NoHeaderError:
        return EditedTable(path, [*read_events(path)], None)
    rows, table = (
        read_coded_events(path, allow_ambiguous_letters=True),
        table.dropna(subset="onset").fillna(""),
    )
    note_names = sorted({*table.columns} - {*EVENT_COLUMNS, *VIEW_COLUMNS})
    text_names = ["person", "target", *VIEW_COLUMNS, *note_names]
    columns = table.reindex(columns=text_names, fill_value="")
    events, revisions = [], Counter[str]()
    for row, cells in zip(rows, columns.to_numpy().tolist(), strict=True):
        texts = ["" if cell in MISSING_VALUES[:3] else unescape_cell(cell) for cell in cells]
        person, target, event_id, revision, *note_texts = texts
        notes = tuple(note for note in zip(note_names, note_texts, strict=True) if note[1])
        event = replace(row.event, person=person or None, target=target or None)
        events.append(replace(event, event_id=event_id or None, notes=notes))
        revisions[revision] += bool(revision)
    modal_revision = max(+revisions, key=revisions.__getitem__, default=None)
    return EditedTable(path, events, modal_revision, "review" in table)


def _is_view_header(names: set[str]) -> bool:
    return {"onset", "trial_type"} <= names and bool(names & {"score", "revision"})


def apply_table(
    table: EditedTable, base: ReviewState, tracks: Tracks, coder: str | None
) -> ReviewState:
    """Return `base`, from which `table` was written, with the changes made in it."""
    coding = base.get_coding(coder)
    pairs = match_events([*coding.events], [*table.assign_faces(tracks)])
    names = _find_renamed_faces(pairs) if coder is None else {}
    people = {key: str(tracks.person_columns(key)["person"]) for key in tracks.people}
    # One other face's name on all rows of a face is a reassignment, unless the two are swapped.
    kept_names = {name for key, name in people.items() if key not in names}
    names = {key: name for key, name in names.items() if name not in kept_names}
    face_ids = {name: key for key, name in (people | names).items()}
    events = []
    for old, edited in pairs:
        new = edited
        if old and new and not table.has_reviews:
            new = replace(new, review=new.review or old.review)
        if old and new and new.face_id == old.face_id and new.person not in (None, old.person):
            if new.person not in face_ids:
                problem = f"the event at {new.onset:g} s is of {new.person!r}, who has no face"
                advice = "to rename a person, change every row of that face"
                raise MienError(f"{table.path}: {problem}; {advice}")
            new = replace(new, face_id=face_ids[new.person])
        event = mark_edit(old, new)
        events.append(replace(event, notes=_list_notes(old, new)) if new else event)
    check_names([*(all_names := {**base.names, **names}).values()])
    all_names = {key: name for key, name in all_names.items() if name != f"face{key}"}
    return replace(base.with_coding(coder, coding._replace(events=Events(events))), names=all_names)


def _list_notes(old: Event | None, new: Event) -> tuple[tuple[str, str], ...]:
    """Return the notes of `new`. A `target` that the user typed is stored as one of them."""
    is_derived = old and old.target == new.target and "target" not in dict(old.notes)
    if not new.target or is_derived:
        return new.notes
    return tuple(sorted([*new.notes, ("target", new.target)]))


def _find_renamed_faces(pairs: list[tuple[Event | None, Event | None]]) -> dict[int, str]:
    """Return the new name of each face whose rows all have that name."""
    changes = defaultdict[int, set[str | None]](set)
    for old, new in pairs:
        if old and new and new.person and old.face_id == new.face_id:
            changes[old.face_id].add(None if new.person == old.person else new.person)
    return {
        key: name for key, names in changes.items() if len(names) == 1 and (name := names.pop())
    }


def _require_complete_rows(path: Path) -> None:
    """Raise if a table of mien's ends inside a row, as during a sync or after a failed save."""
    header, *lines = path.read_bytes().split(b"\n")
    last_line = lines[-1] if lines else header
    if not header.startswith(b"onset\tduration\t") or not last_line.strip():
        return
    is_cut_header = not lines and b"\r" not in header  # Excel for Mac can end lines with CR alone
    is_short = is_cut_header or last_line.count(b"\t") < header.count(b"\t")
    revision = last_line.rpartition(b"\t")[2].strip() if lines else b""
    is_cut_revision = header.strip().endswith(b"\trevision") and revision[:1] == b"r"
    if is_short or (is_cut_revision and not revision.endswith(b"z")):
        advice = "wait until it has synced, or delete it and run mien export"
        raise MienError(f"{path}: is cut off in line {len(lines) + 1}; {advice}")
