"""Read one recording's events from mien's own table or from a manual coding in any format."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from mien.core.errors import MienError
from mien.core.events import EVENT_TYPES, Events, normalize_label
from mien.core.tracks import NO_FACE
from mien.io.coding_tables import CodedEvent, read_coded_events
from mien.io.elan import read_document, read_elan_tiers
from mien.io.table_reader import normalize_name
from mien.io.tiers import convert_annotation_to_event, parse_tier_name

CODING_SUFFIXES = (".eaf", ".tsv", ".csv", ".txt", ".xlsx")
MAX_LISTED_NAMES = 8
CODED_LABEL = "coded"  # events with this label mark the intervals that were coded
# Other text after a period is part of the name, as in `6c6MZQ.joke1.rep3`.
_FILE_SUFFIX = re.compile(
    r"(?i)\.(mp4|m4v|mov|avi|mkv|webm|wmv|asf|flv|ogv|mpe?g|m2?ts|ts|mxf|vob|3gp|dv|h26[45]|mjpe?g"
    r"|wav|eaf|opf|csv|tsv|txt|xlsx)$"
)


def read_events(path: Path) -> Events:
    """Read one recording's event table without filtering, so including rejected events."""
    rows = _select_video(read_coded_events(path, allow_ambiguous_letters=True), None, path)
    return Events(
        replace(row.event, trial_type=row.event.trial_type or normalize_label(row.tier))
        for row in rows
    )


def read_coding(
    path: Path,
    label_map: Mapping[str, str] | None = None,
    *,
    tier_names: Collection[str] = (),
    video: str | None = None,
    subject: str | None = None,
    face_ids_by_name: Mapping[str, int] | None = None,
    event_types: Collection[str] = (),
) -> Events:
    """Read an ELAN file or a table, excluding rejected events.

    `label_map` maps the file's labels or tiers to event types. If the file has several tiers for
    one label, videos or subjects, `tier_names`, `video` and `subject` must select among them; the
    last two are ignored otherwise. `face_ids_by_name` maps subjects to face ids. If `event_types`
    is given, events of other types are returned without these ambiguity checks.
    """
    rows = read_coding_rows(path, tier_names, video)
    return resolve_rows(rows, path, label_map, tier_names, subject, face_ids_by_name, event_types)


def read_coding_rows(
    path: Path, tier_names: Collection[str], video: str | None, all_videos: bool = False
) -> list[CodedEvent]:
    """Read the rows of `tier_names`, and of `video` unless `all_videos` is set."""
    if _is_elan_file(path):
        return _select_tiers(_read_elan_events(path, tier_names, video), tier_names, path)
    rows = read_coded_events(path)
    return _select_tiers(rows if all_videos else _select_video(rows, video, path), tier_names, path)


def resolve_rows(
    rows: list[CodedEvent],
    path: Path,
    label_map: Mapping[str, str] | None,
    tier_names: Collection[str],
    subject: str | None,
    face_ids_by_name: Mapping[str, int] | None,
    event_types: Collection[str],
) -> Events:
    """Give one video's `rows` their event types and faces. See `read_coding`."""
    normalized_map = build_label_map(label_map, event_types)
    rows = [row for row in rows if row.event.review != "rejected"]
    labeled = [_resolve_label(row, normalized_map) for row in rows]
    selected = [row for row in labeled if not event_types or row.event.trial_type in event_types]
    unselected = [row for row in labeled if event_types and row.event.trial_type not in event_types]
    selected = _remove_duplicates(_select_subject(selected, subject, face_ids_by_name or {}, path))
    if not tier_names:
        _check_single_tier(selected, [*map(normalize_name, label_map or ())], path)
    return Events(row.event for row in selected + unselected)


def build_label_map(labels: Mapping[str, str] | None, event_types: Iterable[str]) -> dict[str, str]:
    """Map each normalized label to its event type. The first spelling of a type is canonical."""
    labels = labels or {}
    canonical: dict[str, str] = {}
    for event_type in (*EVENT_TYPES, *event_types, *labels.values()):
        canonical.setdefault(normalize_name(event_type), event_type)
    return canonical | {
        normalize_name(label): canonical[normalize_name(event_type)]
        for label, event_type in labels.items()
    }


def format_names(names: Iterable[str]) -> str:
    """Quote up to `MAX_LISTED_NAMES` distinct names for an error message."""
    quoted = [repr(name) for name in dict.fromkeys(names)]
    if len(quoted) > MAX_LISTED_NAMES:
        quoted[MAX_LISTED_NAMES:] = ["..."]
    return ", ".join(quoted)


def remove_file_suffix(name: str) -> str:
    """Remove the suffix of a video or a coding from `name`, and no other text after a period."""
    return _FILE_SUFFIX.sub("", name)


def _is_elan_file(path: Path) -> bool:
    return path.suffix.lower() == ".eaf"


def _read_elan_events(
    path: Path, tier_names: Collection[str], video: str | None
) -> list[CodedEvent]:
    """Read all tiers. Copies of mien's tiers are skipped unless `tier_names` is given."""
    document = read_document(path, video)
    if video and document.is_origin_ambiguous:
        problem = f"links several files with different offsets, and none is {video!r}"
        raise MienError(f"{path}: {problem}; name the one that was analysed with --video")
    participants = document.participants
    copies = {*filter(parse_tier_name, document.tiers)} - {*document.event_tiers}
    return [
        CodedEvent(convert_annotation_to_event(interval), tier, participants.get(tier, ""))
        for tier, intervals in document.tiers.items()
        if tier_names or tier not in copies
        for interval in intervals
    ]


def _select_video(rows: list[CodedEvent], video: str | None, path: Path) -> list[CodedEvent]:
    recordings = list(dict.fromkeys(row.recording_names for row in rows if row.recording_names))
    if len(recordings) < 2:
        return rows
    matches = recordings
    if video is not None:
        stem = _normalize_video_name(video)
        matches = [names for names in recordings if video in names] or [
            names for names in recordings if stem in map(_normalize_video_name, names)
        ]
    if len(matches) != 1:
        listing = format_names(" / ".join(names[:2]) for names in matches or recordings)
        problem = f"holds the codings of several videos or observations ({listing})"
        raise MienError(f"{path}: {problem}; choose one by either name with --video")
    if unassigned := [row.event for row in rows if not row.recording_names]:
        raise MienError(f"{path}: the event at {unassigned[0].onset:g} s names none of its videos")
    return [row for row in rows if row.recording_names == matches[0]]


def _normalize_video_name(name: str) -> str:
    """Normalize a video's name, without its Windows or POSIX directory and its suffix."""
    return normalize_name(remove_file_suffix(PureWindowsPath(name).name))


def _select_tiers(
    rows: list[CodedEvent], tier_names: Collection[str], path: Path
) -> list[CodedEvent]:
    if not tier_names:
        return rows
    available = list(read_elan_tiers(path)) if _is_elan_file(path) else [row.tier for row in rows]
    if not any(available):
        raise MienError(f"{path}: has no tiers to choose from")
    normalized = {*map(normalize_name, available)}
    if missing := [tier for tier in tier_names if normalize_name(tier) not in normalized]:
        listing = format_names(available)
        raise MienError(f"{path}: has no tier {missing[0]!r}; its tiers are {listing}")
    selected = {*map(normalize_name, tier_names)}
    return [row for row in rows if normalize_name(row.tier) in selected]


def _resolve_label(row: CodedEvent, label_map: Mapping[str, str]) -> CodedEvent:
    """Label `row` from its text, or else from its tier name."""
    event, tier = row.event, row.tier
    face_id, tier_label = parse_tier_name(tier) or (event.face_id, tier)
    label = label_map.get(normalize_name(event.trial_type)) or label_map.get(normalize_name(tier))
    label = label or event.trial_type or label_map.get(normalize_name(tier_label), tier_label)
    if (label, face_id) == (event.trial_type, event.face_id):
        return row
    return row._replace(event=replace(event, trial_type=label, face_id=face_id))


def _select_subject(
    rows: list[CodedEvent], subject: str | None, face_ids_by_name: Mapping[str, int], path: Path
) -> list[CodedEvent]:
    """Keep the rows of `subject`, and assign each subject the face of the same name."""
    subjects = [row.subject for row in rows if row.subject]
    if subject is not None and subjects:
        rows = [row for row in rows if normalize_name(row.subject) == normalize_name(subject)]
        if not rows:
            listing = f"its subjects are {format_names(subjects)}"
            raise MienError(f"{path}: has no events of the subject {subject!r}; {listing}")
    face_ids = {normalize_name(name): face_id for name, face_id in face_ids_by_name.items()}
    unassigned = [row for row in rows if row.event.face_id == NO_FACE]
    names = {normalize_name(row.subject) for row in unassigned if row.subject}
    if len(names) > 1 and not names <= face_ids.keys():
        problem = f"holds several subjects ({format_names(subjects)})"
        raise MienError(f"{path}: {problem}; choose one with --subject")
    return [_assign_face(row, face_ids) for row in rows]


def _assign_face(row: CodedEvent, face_ids: Mapping[str, int]) -> CodedEvent:
    if row.event.face_id != NO_FACE or not row.subject:
        return row
    face_id = face_ids.get(normalize_name(row.subject), NO_FACE)
    event = replace(row.event, face_id=face_id, person=row.subject)
    return row._replace(event=event)


def _remove_duplicates(rows: list[CodedEvent]) -> list[CodedEvent]:
    """Remove events that duplicate another tier's, as in a dependent or copied tier."""
    first_tiers: dict[tuple[int, float, float, str], str] = {}
    unique_rows = []
    for row in rows:
        key = row.event.face_id, row.event.onset, row.event.duration, row.event.trial_type
        if first_tiers.setdefault(key, row.tier) == row.tier:
            unique_rows.append(row)
    return unique_rows


def _check_single_tier(rows: list[CodedEvent], mapped_names: list[str], path: Path) -> None:
    """Raise if a label occurs in several user tiers, which usually means two people or coders."""
    tiers_by_label: defaultdict[tuple[int, str], dict[str, str]] = defaultdict(dict)
    for event, tier, _, _ in rows:
        is_mapped = normalize_name(tier) in mapped_names
        is_generated = parse_tier_name(tier) and not normalize_name(tier).endswith("_cp")
        tier_key = "" if is_mapped or is_generated else normalize_name(tier)
        tiers_by_label[event.face_id, event.trial_type][tier_key] = tier
    for (_, label), tiers in tiers_by_label.items():
        if len(tiers) > 1:
            problem = f"{label!r} is in several tiers ({format_names(tiers.values())})"
            raise MienError(f"{path}: {problem}; choose one or more with --tier")
