"""Assign a sheet of codings, or a directory of them, to the recordings of a study."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

from mien.core.errors import MienError, warn
from mien.io.coding_tables import CodedEvent
from mien.io.codings import CODING_SUFFIXES, format_names, read_coding_rows, remove_file_suffix
from mien.io.files import list_visible_files
from mien.io.table_reader import NoHeaderError
from mien.study.recordings import Recording, RecordingIndex, build_recording_index

Coding = tuple[Path, list[CodedEvent]]


def read_study_codings(
    recordings: list[Recording], path: Path, tier_names: Sequence[str], video: str | None
) -> dict[int, Coding]:
    """Return the coding of each recording that has one, by its index in `recordings`.

    A table's rows go to the video that they name. Other rows, and ELAN files, go to the recording
    with the file's stem. `video` keeps only the rows that have that video or observation name.
    """
    recording_index = build_recording_index(recordings)
    codings, unmatched = dict[int, Coding](), list[str]()
    owners: dict[int, tuple[Path, tuple[str, ...]]] = {}
    for file in _list_coding_files(path):
        name = file.parent if file.name == "events.tsv" else file.with_suffix("")
        file_index = _find_recording(recording_index, [str(name)], file)
        if file == path and len(recordings) == 1:
            file_index = 0
        is_elan = file.suffix.lower() == ".eaf"
        groups = defaultdict[tuple[str, ...], list[CodedEvent]](list)
        if file_index is not None or not is_elan:
            linked_video = None if file_index is None else recordings[file_index].summary.input
            try:
                for row in read_coding_rows(file, tier_names, linked_video, all_videos=True):
                    groups[row.recording_names].append(row)
            except NoHeaderError:  # a directory may also hold other tables
                if file == path or file_index is not None:
                    raise
        if () in groups and len(groups) > 1:
            onset = groups[()][0].event.onset
            raise MienError(f"{file}: the event at {onset:g} s names none of its videos")
        for names, rows in (groups or {(): []}).items():
            index = _find_recording(recording_index, names[::-1], file)
            if index is None and len(groups) < 2:
                index = file_index
            if video is not None and names and not _has_name(names, video):
                continue
            if index is None:
                unmatched.append(names[-1] if names else file.name)
                continue
            owner = file, names[:-1]  # the file and the observation
            if (previous := owners.setdefault(index, owner)) != owner:
                listing = format_names(" / ".join([str(f), *ids]) for f, ids in (previous, owner))
                raise MienError(
                    f"{recordings[index].name}: has several codings ({listing}); keep one"
                )
            codings.setdefault(index, (file, []))[1].extend(rows)
    if not codings:
        advice = "name each row's video in a column `video`, or give each file its video's stem"
        listing = format_names(unmatched) or "nothing"
        raise MienError(f"{path}: matches none of the results (it has {listing}); {advice}")
    if unmatched:
        warn(path, f"{len(unmatched)} codings match no result: {format_names(unmatched)}")
    if uncoded := [item.name for index, item in enumerate(recordings) if index not in codings]:
        counts = f"{len(uncoded)} of {len(recordings)} recordings"
        warn(path, f"has no coding of {counts}, which are left out: {format_names(uncoded)}")
    return codings


def _list_coding_files(path: Path) -> Iterator[Path]:
    """Yield `path`, or the codings in it. A result directory contributes only its `events.tsv`."""
    if not path.is_dir():
        if not path.exists():
            raise MienError(f"{path}: no such file or directory")
        yield path
        return
    files = [file for file in list_visible_files(path) if file.suffix.lower() in CODING_SUFFIXES]
    results = {file.parent for file in files if (file.parent / "summary.json").exists()}
    for file in files:
        is_events_table = file.parent in results and file.name == "events.tsv"
        if is_events_table or results.isdisjoint(file.parents):
            yield file


def _find_recording(index: RecordingIndex, names: Sequence[str], source: Path) -> int | None:
    """Return the recording that one of `names` refers to, with another directory or suffix."""
    for name in names:
        parts = PureWindowsPath(name).parts
        for start in range(len(parts)):
            tail = "/".join(parts[start:])
            for text in dict.fromkeys([tail, remove_file_suffix(tail)]):
                if (match := index.find_index(text, str(source))) is not None:
                    return match
    return None


def _has_name(names: Sequence[str], video: str) -> bool:
    stems = {remove_file_suffix(PureWindowsPath(name).name).casefold() for name in names}
    return remove_file_suffix(video).casefold() in stems
