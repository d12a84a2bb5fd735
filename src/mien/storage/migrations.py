"""Convert the results of release 0.1 on load. Only `read_legacy_tracks` imports NumPy."""

import json
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from mien.core.events import EVENT_TYPES, Events
from mien.core.settings import Settings
from mien.core.summary import Correction, SettingsRecord, Summary

if TYPE_CHECKING:
    from mien.core.tracks import Tracks

LEGACY_MANIFEST = ".mien.json"  # file names and digests, without the command that wrote them
_COMMANDS_BY_FILE = {"summary.json": "analyze", "transforms.npy": "align", "demo.mp4": "demo"}


def parse_summary(encoded: bytes) -> Summary:
    """Parse `summary.json` of any release.

    Release 0.2 kept the old shape when it updated a result of 0.1, so keys are filled in by their
    absence, not by `mien_version`. Raises ValueError, LookupError or TypeError if it is invalid.
    """
    content = {"corrected": False, "input_digest": None} | json.loads(encoded)
    settings = content["settings"] = Settings().to_dict() | content["settings"]
    if settings["model"]:  # 0.1 stored the whole path
        settings["model"] = PureWindowsPath(settings["model"]).name
    defaults: dict[str, object] = {"usual_x": None, "usual_y": None, "quality": {}, "flags": []}
    content["faces"] = [
        {"person": f"face{face['face_id']}"} | defaults | face for face in content["faces"]
    ]
    if not content.get("kinds"):
        content["kinds"] = list(content["faces"][0]["counts"] if content["faces"] else EVENT_TYPES)
    return Summary.from_dict(content)


def get_default_settings(mien_version: str) -> SettingsRecord:
    """Return the default settings of a release. Release 0.1 had one `min_score` for all types."""
    min_score = 0.5 if mien_version.startswith("0.1.") else Settings.min_score
    return SettingsRecord.from_settings(Settings(min_score=min_score))


def get_imported_digest(summary: Summary) -> str | None:
    """Return the digest of the edited file that release 0.1 last imported, if there is one."""
    return summary.corrected.digest or None if isinstance(summary.corrected, Correction) else None


def read_legacy_manifest(directory: Path) -> dict[str, dict[str, str]]:
    """Return the digests in `LEGACY_MANIFEST`, by command and file name."""
    digests = dict(json.loads((directory / LEGACY_MANIFEST).read_bytes()))
    digests.pop("", None)
    written = {}
    if "corpus.tsv" in digests:
        written["corpus"] = {"corpus.tsv": digests.pop("corpus.tsv")}
    if digests:
        commands = (command for name, command in _COMMANDS_BY_FILE.items() if name in digests)
        written[next(commands, "other")] = digests
    return written


def read_legacy_tracks(path: Path, summary: Summary, is_unmodified: bool) -> Tracks:
    """Read `tracks.csv` for a result that has no `tracks.npz`, with the names in `summary`."""
    from mien.identity.people import attach_people
    from mien.io.track_files import read_tracks_csv

    named_faces = (face for face in summary.faces if face.person != f"face{face.face_id}")
    names = {face.face_id: face.person for face in named_faces}
    return attach_people(read_tracks_csv(path, is_unmodified), names)


def infer_detected_events(reviewed_events: Events) -> Events:
    """Estimate the events before review, which release 0.1 did not store."""
    events = (event for event in reviewed_events if event.review != "added")
    return Events(replace(event, review=None) for event in events)
