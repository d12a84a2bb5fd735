"""Store a batch's sheet of recordings, and attribute the speech of each session as a whole."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from mien.core.errors import MienError, warn
from mien.core.events import Event, Events
from mien.core.settings import Settings
from mien.core.summary import SessionRecord, Summary
from mien.core.tracks import Tracks
from mien.events.audio_lag import MIN_REPORTED_LAG_SECONDS, remove_audio_lag
from mien.events.detection import add_event_context, assign_detectors, find_speech_assignment
from mien.io.files import make_absolute, write_file_atomically
from mien.io.table_reader import NoHeaderError, parse_numbers, read_table
from mien.io.table_writer import write_tsv
from mien.statistics.summaries import update_totals
from mien.storage.analysis import Analysis, save_result
from mien.storage.directory import (
    STORED_SHEET_FILE,
    get_source_path,
    has_same_settings,
    read_summary,
)
from mien.storage.snapshot import read_stored_detections
from mien.study.recordings import (
    RECORDING_COLUMNS,
    RecordingIndex,
    RecordingMetadata,
    find_stored_sheet,
    get_text_cells,
    read_metadata,
)
from mien.study.sessions import match_people
from mien.study.synchronization import estimate_offsets

# The settings that do not affect how speech is detected, and may differ within a session.
_NAMING_KEYS = (
    "names",
    "name_order",
    "portraits_digest",
    "people",
    "largest",
    "region",
    "box",
    "fps",
)


def store_sheet(sheet: Path, directories: Mapping[Path, Path], output_directory: Path) -> None:
    """Update the stored sheet with the rows of `sheet`, for `directories` by source."""
    names = [directory.name for directory in directories.values()]
    recording_index = RecordingIndex(map(make_absolute, directories), names)
    with suppress(NoHeaderError):  # it has only columns to pool by
        metadata, errors = read_metadata(sheet, recording_index)
        for index, source in enumerate(directories):
            if index not in metadata:
                hint = f" ({errors[0]})" if errors else ""
                raise MienError(f"{sheet}: has no row for {source}{hint}")
    rows = {}
    if stored_sheet := find_stored_sheet(output_directory):
        rows = dict(_read_rows(stored_sheet).values())
    for line, (text, cells) in _read_rows(sheet).items():
        if (match := recording_index.find_index(text, f"{sheet}: line {line}")) is not None:
            rows[names[match]] = cells
    columns = dict.fromkeys(["input", *(name for cells in rows.values() for name in cells)])
    columns |= dict.fromkeys(["session", "offset"])
    records = [
        dict.fromkeys(columns, "")
        | {"offset": "" if cells.get("session") else "0"}
        | cells
        | {"input": name}
        for name, cells in rows.items()
    ]
    with write_file_atomically(output_directory / STORED_SHEET_FILE, overwrite=True) as path:
        write_tsv(path, list(columns), records)


def _read_rows(sheet: Path) -> dict[int, tuple[str, dict[str, str]]]:
    """Return each line's recording, and its other non-empty cells by column."""
    table = read_table(
        sheet,
        lambda names: bool(names & {*RECORDING_COLUMNS}),
        lambda name: True,
        "a column of recordings (input)",
        as_text=True,
    )
    if "offset" in table:  # the stored sheet has decimal points
        table["offset"] = [
            None if np.isnan(x) else str(x) for x in parse_numbers(table["offset"], sheet)
        ]
    columns = {name: get_text_cells(table, [name]) for name in map(str, table)}
    return {
        line: (text, {name: cell for name, cells in columns.items() if (cell := cells[row])})
        for row, (line, text) in enumerate(
            zip(table.index, get_text_cells(table, RECORDING_COLUMNS), strict=True)
        )
        if text
    }


def read_stored_names(
    output_directory: Path, directories: Mapping[Path, Path]
) -> dict[Path, tuple[str, ...]]:
    """Return the names that the stored sheet gives for `directories`, by source."""
    rows = _read_stored_metadata(output_directory, [path.name for path in directories.values()])
    return {
        source: rows[path.name].names for source, path in directories.items() if path.name in rows
    }


def _read_stored_metadata(
    output_directory: Path, names: Sequence[str]
) -> dict[str, RecordingMetadata]:
    """Return the stored sheet's rows for the result directories `names`."""
    if (sheet := find_stored_sheet(output_directory)) is None:
        return {}
    metadata, _ = read_metadata(sheet, RecordingIndex([], names))
    return {names[index]: row for index, row in metadata.items()}


def update_sessions(
    output_directory: Path, settings: Settings, on_error: Callable[[str], None]
) -> set[Path]:
    """Update the results whose session has changed, by the stored sheet. Return their paths."""
    paths = sorted(output_directory.glob("*/"))
    summaries = {path: summary for path in paths if (summary := read_summary(path))}
    metadata = _read_stored_metadata(output_directory, [path.name for path in summaries])
    sessions: dict[str | Path, dict[Path, float | None]] = {}
    for path in summaries:
        row = metadata.get(path.name, RecordingMetadata())
        sessions.setdefault(row.session or path, {})[path] = row.offset if row.has_offset else None
    updated = set[Path]()
    for name, offsets in sessions.items():
        members = {path: summaries[path] for path in offsets}
        key = _compute_session_key(name, members, offsets) if len(members) > 1 else None
        if all((item.session and item.session.key) == key for item in members.values()):
            continue
        if not all(has_same_settings(item, settings, _NAMING_KEYS) for item in members.values()):
            warn(name, "is not updated, because its recordings were analysed with other options")
            continue
        try:
            _update_session(str(name), key, members, list(offsets.values()), settings)
        except MienError as error:
            on_error(str(error))
        updated |= members.keys()
    return updated


def _compute_session_key(
    name: str | Path, members: Mapping[Path, Summary], offsets: Mapping[Path, float | None]
) -> str:
    parts = [
        (item.input_digest, item.stages, item.settings, offsets[path])
        for path, item in members.items()
    ]
    return hashlib.sha256(msgspec.json.encode([str(name), parts])).hexdigest()[:16]


def _update_session(
    name: str,
    key: str | None,
    members: Mapping[Path, Summary],
    given_offsets: list[float | None],
    settings: Settings,
) -> None:
    """Save each of `members` with the speech of the whole session. `key` is None for one alone."""
    detections = [read_stored_detections(directory) for directory in members]
    offsets = given_offsets
    if key and None in offsets:
        # The offsets are between the videos. A small lag is mostly the lips' natural lead.
        tracks = [remove_audio_lag(item.tracks, MIN_REPORTED_LAG_SECONDS) for item in detections]
        offsets = estimate_offsets(tracks, offsets)
    events = [item.events for item in detections]
    synchronized = [index for index, offset in enumerate(offsets) if offset is not None]
    others = [[index] for index in range(len(offsets)) if index not in synchronized]
    for group in filter(None, [synchronized, *others]):
        recordings = [(detections[index].tracks, offsets[index] or 0.0) for index in group]
        for index, speech in zip(group, _detect_speech(recordings, settings), strict=False):
            kept = (event for event in events[index] if event.trial_type != "speaking")
            events[index] = Events([*kept, *speech])
    for index, (directory, summary) in enumerate(members.items()):
        offset, is_estimated = offsets[index], given_offsets[index] is None
        record = SessionRecord(name, offset, is_estimated, key) if key else None
        if record and offset is None:
            problem = f"shares no clear sound with the other recordings of session {name!r}"
            warn(summary.input, f"{problem}, so it is kept apart; write its offset in the sheet")
        face_tracks = detections[index].tracks
        face_events = add_event_context(events[index], face_tracks)
        summary = structs.replace(summary, session=record, corrected=False, revision=None)
        content = update_totals(summary, face_tracks, face_events).to_dict()
        analysis = Analysis(get_source_path(directory, summary), face_tracks, face_events, content)
        save_result(analysis, directory, (), overwrite=False, evict=False)


def _detect_speech(recordings: list[tuple[Tracks, float]], settings: Settings) -> list[list[Event]]:
    """Return the speech of each (tracks, offset) on its own clock; none for a custom detector."""
    if not (speech := find_speech_assignment(assign_detectors(settings))):
        return []
    assignment, detector = speech
    origin = min(offset for _, offset in recordings)
    shifted = [
        replace(remove_audio_lag(tracks), time=tracks.time + (offset - origin))
        for tracks, offset in recordings
    ]
    people = match_people(shifted)
    tracklets = [
        [item for index, face_id in views for item in shifted[index].of_face(face_id).stretches()]
        for views in people
    ]
    events: list[list[Event]] = [[] for _ in recordings]
    for views, utterances in zip(people, detector.find_speech(shifted, tracklets), strict=True):
        for index, face_id in views:
            tracks, offset = recordings[index]
            for event in assignment.select_events(utterances, face_id, settings.min_score):
                onset, end = (
                    (np.array([event.onset, event.end]) - (offset - origin))
                    .clip(*tracks.time[[0, -1]])
                    .tolist()
                )
                if end > onset:
                    events[index].append(replace(event, onset=onset, duration=end - onset))
    return events
