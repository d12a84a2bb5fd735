"""Write a de-identified copy of a study: events and curves, under pseudonyms."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import nan
from pathlib import Path

import numpy as np
from msgspec import structs

from mien.core.errors import MienError, warn
from mien.core.events import EVENT_TYPES, Events
from mien.core.points import PointRows
from mien.core.settings import PathLike
from mien.core.signals import list_curve_names
from mien.core.tracks import Tracks
from mien.io.event_files import EventTableEncoder, write_sidecar
from mien.io.files import report_write_errors, write_file_atomically
from mien.io.table_writer import write_tsv
from mien.io.track_files import write_tracks_csv
from mien.storage.manifest import MANIFEST_FILE, Manifest, write_directory_atomically
from mien.study.methods import methods
from mien.study.recordings import Recording, find_comparable_recordings

FORMAT_VERSION = 1
KEY_COLUMNS = "recording", "face_id", "person", "input", "name"
MAX_OFFSET_SECONDS = 1e6  # a larger clock offset encodes a date, such as a Unix time
_PRIVATE_COLUMNS = "person", "usual_x", "usual_y"


def share(
    results: PathLike,
    output: PathLike,
    *,
    recordings: PathLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a study's events and curves without landmarks, images, audio, paths, dates or names.

    Parameters
    ----------
    results
        A result directory, or a directory of them.
    output
        The directory to write.
    recordings
        A sheet of clock offsets and sessions.
    overwrite
        Whether to replace an existing output.

    Returns
    -------
    Path
        The key that maps pseudonyms to names. It is written next to `output`, not inside it.
    """
    study, output = find_comparable_recordings(results, recordings), Path(output)
    key_path = output.absolute().with_name(f"{output.resolve().name}-key.tsv")
    if output.is_dir() and any(output.iterdir()) and not (output / "dataset.json").exists():
        raise MienError(f"{output}: holds other files, which would be shared too; choose another")
    study, aliases = _remove_clock_epochs(study), _assign_aliases(study)
    sessions, people, key_rows = dict[str, str](), [], []
    with (
        write_file_atomically(key_path, overwrite) as key_file,
        write_directory_atomically(output, overwrite, command="share") as staging_directory,
    ):
        for number, recording in enumerate(study, 1):
            directory = staging_directory / f"recording{number:0{len(str(len(study)))}}"
            session = recording.metadata.session
            for row, name in _write_recording(recording, directory, aliases):
                id_columns = {"recording": directory.name}
                if session:
                    next_alias = f"session{len(sessions) + 1}"
                    id_columns["session"] = sessions.setdefault(session, next_alias)
                people.append(id_columns | row)
                key_rows.append(id_columns | row | {"input": recording.name, "name": name})
        columns = list(dict.fromkeys(name for row in people for name in row))
        write_tsv(staging_directory / "people.tsv", columns or ["recording"], people)
        write_tsv(key_file, KEY_COLUMNS, key_rows)
        methods_text = _remove_paths(methods(results), study)
        for label in _list_custom_labels(study):
            methods_text = methods_text.replace(label, _replace_names(label, aliases))
        (staging_directory / "methods.txt").write_text(methods_text + "\n", encoding="utf-8")
        metadata = {"kind": "mien shared study", "format_version": FORMAT_VERSION}
        metadata_json = json.dumps(metadata, indent=2) + "\n"
        (staging_directory / "dataset.json").write_text(metadata_json, encoding="utf-8")
        if overwrite:
            _move_foreign_files(output)
    for path in sorted(output.rglob("*/"), reverse=True):
        with suppress(OSError):
            path.rmdir()  # succeeds only if it is empty
    return key_path


def _move_foreign_files(output: Path) -> None:
    """Move every file that `share` did not write, or that was edited since, out of `output`."""
    manifest, target = Manifest.read(output), output.resolve()
    while target.exists():
        target = target.with_name(f"{target.name}-replaced")
    with report_write_errors(target):
        for path in sorted(filter(Path.is_file, output.rglob("*"))):
            name = path.relative_to(output).as_posix()
            if name != MANIFEST_FILE and not name.startswith(".mien") and manifest.is_edited(name):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                path.rename(target / name)
    if target.exists():
        warn(output, f"its edited and additional files were moved to {target}; keep that private")


def _assign_aliases(study: list[Recording]) -> dict[str, str]:
    """Map each name in `study` to a pseudonym."""
    faces = (face for recording in study for face in recording.summary.faces)
    names = dict.fromkeys(face.person for face in faces if face.person != f"face{face.face_id}")
    return {name: f"person{number}" for number, name in enumerate(names, 1)}


def _list_custom_labels(study: list[Recording]) -> list[str]:
    """Return the custom labels of every detector and coder, longest first."""
    labels = set[str]()
    for recording in study:
        labels.update(recording.summary.kinds, *(face.counts for face in recording.summary.faces))
        if (recording.directory / "coders").exists():
            codings = recording.load().coders.values()
            labels.update(event.trial_type for coding in codings for event in coding.events)
    return sorted(sorted(labels - EVENT_TYPES.keys()), key=len, reverse=True)


def _replace_names(text: str, aliases: dict[str, str]) -> str:
    """Replace each name that is a word of `text`, in any letter case, or a part in camel case."""
    for name in sorted(aliases, key=len, reverse=True):
        words = r"[\W_]*".join(map(re.escape, name.split()))
        start, end = r"(?:(?<![^\W\d_])|(?<=[a-z])(?=[A-Z]))", r"(?:(?![^\W\d_])|(?=[A-Z]))"
        text = re.sub(f"{start}(?i:{words}){end}", aliases[name], text)
    return text


def _remove_paths(text: str, study: list[Recording]) -> str:
    """Remove the values of the detectors' parameters that contain a path separator."""
    detectors = (item for recording in study for item in recording.summary.settings.detectors)
    values = {str(value) for detector in detectors for value in detector.values()}
    for value in sorted(values, key=len, reverse=True):
        if "/" in value or "\\" in value:
            text = text.replace(value, "(omitted)")
    return text


def _remove_clock_epochs(study: list[Recording]) -> list[Recording]:
    """Make offsets above `MAX_OFFSET_SECONDS` relative to the earliest one of their session."""
    sessions, shifted = defaultdict(list), []
    for recording in study:
        sessions[recording.metadata.session or recording.directory].append(recording.metadata)
    for recording in study:
        metadata = recording.metadata
        offsets = [item.offset for item in sessions[metadata.session or recording.directory]]
        epoch = min((item for item in offsets if abs(item) > MAX_OFFSET_SECONDS), default=0)
        if abs(metadata.offset) > MAX_OFFSET_SECONDS:
            metadata = metadata._replace(offset=round(metadata.offset - epoch, 6))
        shifted.append(replace(recording, metadata=metadata))
    return shifted


def _write_recording(
    recording: Recording, directory: Path, aliases: dict[str, str]
) -> Iterator[tuple[dict, str | None]]:
    """Write one recording, and yield each face's row and real name."""
    result, face_aliases = recording.load(), {}
    faces, kinds = result.summary_record.faces, {event.trial_type for event in result.events}
    labels = {
        label: label if label in EVENT_TYPES else _replace_names(label, aliases)
        for label in kinds.union(*(face.counts for face in faces))
    }
    for face in faces:
        face_id = face.face_id
        name, face_aliases[face_id] = result.tracks.people[face_id].name, f"face{face_id}"
        if name:
            face_aliases[face_id] = aliases.get(name, face_aliases[face_id])
        face = structs.replace(
            face,
            counts={labels[label]: count for label, count in face.counts.items()},
            per_minute={labels[label]: rate for label, rate in face.per_minute.items()},
        )
        values = {key: value for key, value in face.to_row().items() if key not in _PRIVATE_COLUMNS}
        yield {"person": face_aliases[face_id]} | values, name
    target_aliases = {face.person: face_aliases[face.face_id] for face in faces}
    events = Events(
        replace(
            event,
            target=target_aliases.get(event.target or ""),
            trial_type=labels[event.trial_type],
            person=face_aliases.get(event.face_id),
            usual_x=nan,
            usual_y=nan,
        )
        for event in result.events
    )
    directory.mkdir()
    (directory / "events.tsv").write_bytes(EventTableEncoder().encode(events))
    write_sidecar(events, directory / "events.json")
    write_tracks_csv(_strip_private_data(result.tracks), directory / "curves.csv")


def _strip_private_data(tracks: Tracks) -> Tracks:
    shared_names = list_curve_names("face", "import")
    return replace(
        tracks,
        point_rows=PointRows.from_array(np.empty((len(tracks), 0, 2))),
        view=None,
        curves={name: tracks.curves[name] for name in tracks.curves if name in shared_names},
        people={},
        speaker_features={},
    )
