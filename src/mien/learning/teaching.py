"""`mien.teach`: read recordings with their codings, and train an event classifier on them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from math import inf
from operator import eq
from os import PathLike as OsPath
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mien.annotation.intervals import IntervalSet
from mien.core.errors import MienError, warn
from mien.core.events import Events
from mien.core.intervals import Interval, intersect_intervals, make_bounds
from mien.core.settings import Box, PathLike, Progress, Settings
from mien.core.tracks import NO_FACE, Tracks
from mien.evaluation.comparison import relabel_events
from mien.events.classifier import EventClassifier, TrainingIntervals, save_classifier
from mien.io.codings import CODED_LABEL, CODING_SUFFIXES, build_label_map, format_names, read_coding
from mien.io.files import list_visible_files
from mien.io.table_reader import normalize_name
from mien.learning.segments import LabeledTrack, compute_max_gap, infer_labeled_intervals
from mien.learning.training import LabelResult, train_classifier
from mien.pipeline.analysis import analyze_with_settings
from mien.pipeline.inputs import find_inputs
from mien.storage.analysis import Analysis
from mien.storage.directory import read_summary
from mien.storage.results import load
from mien.storage.study_index import list_distinct_results

if TYPE_CHECKING:
    import pandas as pd

RESULT_COLUMNS = ["label", "examples", "untaught_f1", "taught_f1", "is_taught", "signals"]
MAX_MULTI_FACE_FRACTION = 0.1  # of frames; up to this, a recording counts as showing one face


@dataclass(frozen=True, eq=False)
class TeachingResult:
    """A trained classifier, and its cross-validated agreement with the codings."""

    classifier: EventClassifier
    label_results: list[LabelResult]
    labeled_seconds: float
    tracked_seconds: float
    group_count: int  # named people, plus unnamed files; with only one, the folds divide its time

    @property
    def table(self) -> pd.DataFrame:
        """The results, with one row per label."""
        import pandas as pd

        return pd.DataFrame(self.label_results, columns=RESULT_COLUMNS).set_index("label")

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the classifier to `path`, for `mien analyze --coder`."""
        save_classifier(self.classifier, path, overwrite)


def teach(
    inputs: PathLike | Iterable[PathLike],
    codings: PathLike | None = None,
    labels: Mapping[str, str] | None = None,
    *,
    kinds: Collection[str] = (),
    tiers: Collection[str] = (),
    subject: str | None = None,
    face_id: int | None = None,
    start: float | None = None,
    end: float | None = None,
    people: int | None = Settings.people,
    names: Sequence[str] = Settings.names,
    largest: bool = Settings.largest,
    region: Box | None = Settings.region,
    fps: float | None = Settings.fps,
    method: str = Settings.method,
    progress: Progress | None = None,
) -> TeachingResult:
    """Train an event classifier on manual codings. Raises `MienError` if no label can be learned.

    Parameters
    ----------
    inputs
        Videos, OpenFace tables, result directories, or directories of these.
    codings
        One coding file, or a directory with a coding for each input under the same stem. If None,
        `inputs` must be results, and the events of their checked intervals are used.
    labels, kinds, tiers, subject, face_id, start, end
        Select within each coding, as for `compare`.
    people, names, largest, region, fps, method
        As for `analyze`.
    progress
        Called with the number of inputs read and the total.

    Returns
    -------
    TeachingResult
        Has the cross-validated scores in `table`; `save(path)` writes the classifier.
    """
    settings = Settings.from_arguments(locals())
    if (bounds := make_bounds(start, end)) and not bounds.start < bounds.end:
        raise MienError(f"start must be before end, but they are {start or 0} s and {end} s")
    selection = _Selection(labels or {}, kinds, tiers, subject, face_id, bounds)
    paths = [inputs] if isinstance(inputs, str | OsPath) else inputs
    sources = _find_sources([Path(path) for path in paths])
    coding_files = _find_codings(sources, None if codings is None else Path(codings))
    recordings = []
    for index, (source, coding) in enumerate(zip(sources, coding_files, strict=True)):
        if progress:
            progress(index, len(sources))
        recordings.append(_read_recording(source, coding, settings, selection))
    if not any(recording.events for recording in recordings):
        if codings is None:
            raise MienError(
                f"{sources[0]}: has no reviewed events in a checked interval; see mien review"
            )
        qualifier = " of those kinds" if kinds else ""
        raise MienError(f"{codings}: the codings hold no events{qualifier}")
    spellings = sorted({event.trial_type for item in recordings for event in item.events})
    label_map = build_label_map(None, spellings)
    recordings = [
        replace(item, events=relabel_events(item.events, label_map)) for item in recordings
    ]
    tracks, training_intervals = _build_labeled_tracks(recordings, selection)
    classifier, label_results, labeled_seconds, group_count = train_classifier(tracks)
    classifier = replace(classifier, training_intervals=training_intervals)
    tracked_seconds = sum(recording.tracked_seconds for recording in recordings)
    return TeachingResult(classifier, label_results, labeled_seconds, tracked_seconds, group_count)


def _is_result_directory(path: Path) -> bool:
    return path.is_dir() and read_summary(path) is not None


def _find_sources(inputs: list[Path]) -> list[Path]:
    """Return each result, video or table once. A directory with results contributes only those."""
    sources: dict[Path, Path] = {}
    for path in inputs:
        if not (paths := list_distinct_results(path) if path.is_dir() else []):
            paths, problems = find_inputs([path], path)
            if problems:
                raise MienError(problems[0])
        for source in paths:
            if not source.exists():
                raise MienError(f"{source}: no such file")
            sources.setdefault(source.resolve(), source)
    if not sources:
        raise MienError("there is no input to teach from")
    return list(sources.values())


def _find_codings(sources: list[Path], codings: Path | None) -> list[Path | None]:
    """Return each source's coding file, or None to use its reviewed events."""
    if codings is None:
        if unanalyzed := [source for source in sources if not _is_result_directory(source)]:
            raise MienError(f"{unanalyzed[0]}: has no results; give its coding with --codings")
        return [None for _ in sources]
    if codings.is_file():
        return [codings for _ in sources]
    if not codings.is_dir():
        raise MienError(f"{codings}: no such file or directory")
    track_tables = set(find_inputs([codings], codings)[0])
    by_stem: dict[str, list[Path]] = {}
    for path in list_visible_files(codings):
        is_coding = path.suffix.lower() in CODING_SUFFIXES and path not in track_tables
        if is_coding and not _is_result_directory(path.parent):
            by_stem.setdefault(normalize_name(path.stem), []).append(path)
    stems = [_get_stem(source) for source in sources]
    if unmatched := [stem for stem in stems if normalize_name(stem) not in by_stem]:
        advice = f"give each coding its input's stem, such as {unmatched[0]}.eaf or .tsv"
        raise MienError(f"{codings}: has no coding for {format_names(unmatched)}; {advice}")
    pairs = zip(sources, stems, strict=True)
    return [_select_coding(source, by_stem[normalize_name(stem)]) for source, stem in pairs]


def _get_stem(source: Path) -> str:
    summary = read_summary(source) if source.is_dir() else None
    return summary.stem if summary else source.stem


def _select_coding(source: Path, codings: list[Path]) -> Path:
    """Return the coding whose path has the most trailing directories in common with `source`."""

    def count_common_parents(coding: Path) -> int:
        parents = (path.resolve().parent.parts[::-1] for path in (source, coding))
        return len(list(takewhile(bool, map(eq, *parents, strict=False))))

    max_count = max(map(count_common_parents, codings))
    best = [coding for coding in codings if count_common_parents(coding) == max_count]
    if len(best) > 1:
        listing = format_names(map(str, best))
        raise MienError(f"{source}: has several codings ({listing}); keep only one")
    return best[0]


class _Selection(NamedTuple):
    """Which part of each coding to learn from."""

    labels: Mapping[str, str]
    kinds: Collection[str]
    tiers: Collection[str]
    subject: str | None
    face_id: int | None
    bounds: Interval | None


@dataclass(frozen=True, eq=False)
class _Recording:
    """One input's tracks and its manual coding."""

    source: Path
    input_digest: str | None
    tracks: Tracks
    tracked_seconds: float
    events: Events  # `face_id` is NO_FACE if the coding names no face
    checked: tuple[Interval, ...] | None  # the labeled intervals, if explicit
    all_events: Events  # all that the coder marked; they imply the intervals otherwise


def _read_recording(
    source: Path, coding: Path | None, settings: Settings, selection: _Selection
) -> _Recording:
    """Analyze or load `source`, and read `coding`, or else use the result's reviewed events."""
    result = (
        load(source) if _is_result_directory(source) else analyze_with_settings(source, settings)
    )
    tracked_seconds = sum(face.observed_seconds["face"] for face in result.summary_record.faces)
    if coding is None:
        events, checked, all_events = _get_reviewed_events(result)
    else:
        events, checked, all_events = _read_coded_events(coding, result, selection)
    events = relabel_events(events, build_label_map(selection.labels, selection.kinds))
    if selection.kinds:
        events = events.of_kind(*selection.kinds)
    digest = result.summary_record.input_digest
    return _Recording(source, digest, result.tracks, tracked_seconds, events, checked, all_events)


def _get_reviewed_events(result: Analysis) -> tuple[Events, tuple[Interval, ...] | None, Events]:
    """Return the events of the checked intervals. Elsewhere, a missed event is not annotated."""
    events = Events(filter(IntervalSet(result.checked).has_event, result.events))
    return (result.events if events else events), result.checked, events


def _read_coded_events(
    coding: Path, result: Analysis, selection: _Selection
) -> tuple[Events, tuple[Interval, ...] | None, Events]:
    people = result.tracks.people.items()
    events = read_coding(
        coding,
        selection.labels,
        tier_names=selection.tiers,
        video=result.summary_record.input,
        subject=selection.subject,
        face_ids_by_name={person.name: face_id for face_id, person in people if person.name},
        event_types=selection.kinds,
    )
    markers = {event for event in events if normalize_name(event.trial_type) == CODED_LABEL}
    checked = tuple(
        Interval(marker.onset, marker.end, None if marker.face_id == NO_FACE else marker.face_id)
        for marker in markers
    )
    return Events(event for event in events if event not in markers), checked or None, events


def _build_labeled_tracks(
    recordings: list[_Recording], selection: _Selection
) -> tuple[list[LabeledTrack], TrainingIntervals]:
    """Return a labeled track for each coded face, and each input's labeled intervals."""
    max_gap = compute_max_gap([recording.all_events for recording in recordings])
    all_tracks, training_intervals = [], TrainingIntervals()
    for recording in recordings:
        candidates = _split_by_face(recording, selection, max_gap)
        tracks = [track for track in candidates if track.labeled_intervals]
        if not tracks:
            warn(recording.source, "is skipped, because none of its faces has a coded interval")
        all_tracks += tracks
        if recording.input_digest:
            labeled = [interval for track in tracks for interval in track.labeled_intervals]
            extent = Interval(0.0, float(recording.tracks.time[-1]) + 1)
            bounds = training_intervals.setdefault(recording.input_digest, [])
            bounds += [(item.start, item.end) for item in intersect_intervals(labeled, [extent])]
    return all_tracks, training_intervals


def _split_by_face(
    recording: _Recording, selection: _Selection, max_gap: float
) -> Iterator[LabeledTrack]:
    tracks = recording.tracks
    for face_id in _list_coded_faces(recording, selection.face_id):
        events, all_events = (
            Events(event for event in unfiltered if event.face_id in (face_id, NO_FACE))
            for unfiltered in (recording.events, recording.all_events)
        )
        if recording.checked is not None:
            intervals = [item for item in recording.checked if item.face_id in (face_id, None)]
        elif selection.bounds:
            intervals = [selection.bounds]
        else:
            start, end = float(tracks.time[0]), float(tracks.time[-1])
            intervals = infer_labeled_intervals(all_events, start, end, max_gap)
        person = tracks.people[face_id].name if face_id in tracks.people else None
        group = normalize_name(person) if person else str(recording.source)
        intervals = intersect_intervals(intervals, [selection.bounds or Interval(-inf, inf)])
        yield LabeledTrack(group, tracks.of_face(face_id), events, intervals)


def _list_coded_faces(recording: _Recording, face_id: int | None) -> list[int]:
    """Return the ids of the faces that the coding applies to."""
    tracks, source = recording.tracks, recording.source
    coded_ids = {event.face_id for event in recording.all_events} if face_id is None else {face_id}
    if invalid_ids := coded_ids - {*tracks.face_ids, NO_FACE}:
        problem = f"has no face {min(invalid_ids)}"
        raise MienError(f"{source}: {problem}; its faces are {tracks.face_ids}")
    if face_id is not None or (coded_ids and NO_FACE not in coded_ids and not recording.checked):
        return sorted(coded_ids)
    counts = np.unique(tracks.frame[tracks.face_id != NO_FACE], return_counts=True)[1]
    if NO_FACE in coded_ids and np.sum(counts > 1) > MAX_MULTI_FACE_FRACTION * len(counts):
        advice = "choose with --face, --largest or --region, or name the subjects with --names"
        raise MienError(f"{source}: shows several faces, and its coding names none; {advice}")
    return tracks.face_ids
