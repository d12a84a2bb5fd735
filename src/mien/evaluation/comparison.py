"""Compare two codings: select the event types, faces and intervals, and score them."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import NamedTuple

from mien.core.errors import MienError, warn
from mien.core.events import EVENT_TYPES, Event, Events
from mien.core.intervals import Interval, intersect_intervals
from mien.core.settings import PathLike
from mien.core.summary import Summary
from mien.core.tracks import NO_FACE
from mien.evaluation.agreement import Agreement, Sample, score_samples
from mien.evaluation.samples import RecordingContext, build_samples
from mien.io.codings import CODED_LABEL, build_label_map, format_names, read_coding, read_events
from mien.io.table_reader import normalize_name
from mien.storage.analysis import Analysis
from mien.storage.directory import EVENTS_FILE, list_result_files, read_summary
from mien.storage.results import load

EventSource = PathLike | Analysis | Iterable[Event]


class Options(NamedTuple):
    """The arguments of `mien.compare` that select and match events."""

    labels: Mapping[str, str] | None
    kinds: list[str]
    face_id: int | None
    start: float | None
    end: float | None
    tolerance: float
    min_overlap: float
    tiers: Sequence[str] = ()
    found_tiers: Sequence[str] = ()
    video: str | None = None
    subject: str | None = None

    def list_event_types(self, summaries: Iterable[Summary]) -> list[str]:
        """Return the types that the results of `summaries` can hold, or that the user names."""
        detected = (name for summary in summaries for name in summary.kinds)
        names = *EVENT_TYPES, *detected, *(self.labels or {}).values(), *self.kinds
        return list(dict.fromkeys(names))

    def score_samples(self, samples: Iterable[Sample], event_types: list[str]) -> Agreement:
        """Score `samples`, and raise if they have no time to compare."""
        agreement = score_samples(samples, event_types, self.tolerance, self.min_overlap)
        if not agreement.intervals:
            raise MienError("there is nothing to compare: no face is tracked in the coded time")
        return agreement


class _Operand(NamedTuple):
    name: str
    path: Path | None = None  # set if the file has not been read yet
    events: Events = Events()
    summary: Summary | None = None  # set if the source is a result of `mien analyze`
    context: RecordingContext | None = None


def compare_recording(found: EventSource, coded: EventSource, options: Options) -> Agreement:
    """Score one recording's events, as `mien.compare` does."""
    predicted, reference = _resolve_source(found, "found"), _resolve_source(coded, "coded")
    summary = predicted.summary or reference.summary
    available = options.list_event_types([summary] if summary else [])

    def read_operand(operand: _Operand, tier_names: Sequence[str]) -> Events:
        if operand.path is None:
            if tier_names:
                raise MienError(f"{operand.name}: has no tiers to choose from")
            return relabel_events(operand.events.kept, build_label_map(options.labels, available))
        return read_coding(
            operand.path,
            options.labels,
            tier_names=tier_names,
            video=options.video or (summary.input if summary else None),
            subject=None if operand.summary else options.subject,
            face_ids_by_name=get_face_ids_by_name(summary) if summary else {},
            event_types=available,
        )

    try:
        predicted_events = read_operand(predicted, options.found_tiers)
    except MienError as error:
        raise MienError(str(error).replace("with --tier", "with --found-tier")) from error
    predicted_events, predicted_marks = split_coded_intervals(predicted_events)
    available += sorted({event.trial_type for event in predicted_events})
    predicted_events = relabel_events(predicted_events, build_label_map(None, available))
    reference_events, marks = split_coded_intervals(read_operand(reference, options.tiers))
    scored, ignored = select_event_types(reference_events, available, options.kinds, reference.name)
    sides = predicted_events.of_kind(*scored), reference_events.of_kind(*scored)
    bounds = compute_bounds(*sides, summary, options, reference.name)
    intervals = _restrict_to_checked(found, coded, bounds)
    if predicted_marks:
        intervals = intersect_intervals(intervals, predicted_marks)
    coded_ids = set[int]()
    if reference.path and all(event.person for event in sides[1]):
        coded_ids = {event.face_id for event in sides[1]}
    context = predicted.context or reference.context or RecordingContext()
    intervals = restrict_to_coded(intervals, marks)
    samples = build_samples(context, *sides, intervals, options.face_id, coded_ids)
    return replace(options.score_samples(samples, scored), ignored=ignored)


def split_coded_intervals(events: Events) -> tuple[Events, list[Interval]]:
    """Separate the events labeled `CODED_LABEL`, which mark the time that was coded."""
    marks = [
        Interval(event.onset, event.end, None if event.face_id == NO_FACE else event.face_id)
        for event in events
        if normalize_name(event.trial_type) == CODED_LABEL
    ]
    if marks:
        events = Events(e for e in events if normalize_name(e.trial_type) != CODED_LABEL)
    return events, marks


def restrict_to_coded(intervals: list[Interval], marks: list[Interval]) -> list[Interval]:
    """Intersect `intervals` with each of `marks`, if there are any, keeping its `face_id`."""
    parts = ((mark, part) for mark in marks for part in intersect_intervals(intervals, [mark]))
    return [part._replace(face_id=mark.face_id) for mark, part in parts] if marks else intervals


def relabel_events(events: Events, label_map: Mapping[str, str]) -> Events:
    """Replace each label that `label_map`, from `build_label_map`, has an entry for."""
    labels = (label_map.get(normalize_name(event.trial_type), event.trial_type) for event in events)
    return Events(
        event if label == event.trial_type else replace(event, trial_type=label)
        for event, label in zip(events, labels, strict=True)
    )


def select_event_types(
    reference: Iterable[Event], available: Iterable[str], requested: Iterable[str], source_name: str
) -> tuple[list[str], dict[str, int]]:
    """Return the event types to score, in registry order, and the counts of unavailable labels."""
    label_map = build_label_map(None, available)
    event_types = list(dict.fromkeys([*EVENT_TYPES, *label_map.values()]))
    counts = Counter(event.trial_type for event in reference)
    selected = {label_map.get(normalize_name(name), name) for name in requested} or counts.keys()
    ignored = {label: count for label, count in counts.items() if label not in event_types}
    if scored := [name for name in event_types if name in selected]:
        return scored, ignored
    if not ignored:
        raise MienError(f"{source_name}: has no events")
    problem = f"its labels are {format_names(ignored)}; map them with --label THEIRS=KIND"
    raise MienError(f"{source_name}: has no event type in common with the other side: {problem}")


def _resolve_source(source: EventSource, role: str) -> _Operand:
    if isinstance(source, Analysis):
        context = RecordingContext.from_result(source)
        return _Operand(role, None, source.events, source.summary_record, context)
    if not isinstance(source, str | os.PathLike):
        return _Operand(role, events=Events(source))
    path = Path(source)
    if path.is_dir():
        path /= EVENTS_FILE
        if not path.exists():
            raise MienError(f"{source}: has no events.tsv; name the result directory of one input")
    summary = read_summary(path.parent)
    if not summary or path.name not in list_result_files(summary.stem):
        return _Operand(str(path), path)
    try:
        context = RecordingContext.from_result(load(path.parent))
    except MienError as error:
        warn(error, "time out of view is therefore not excluded")
        context = RecordingContext(training=summary.training)
    if path.suffix == ".tsv":
        return _Operand(str(path), None, read_events(path), summary, context)
    return _Operand(str(path), path, Events(), summary, context)


def get_face_ids_by_name(summary: Summary) -> dict[str, int]:
    """Return the face id for each name by which a coding may refer to a face."""
    return {
        name: face.face_id
        for face in summary.faces
        for name in (f"face{face.face_id}", f"face {face.face_id}", face.person)
        if name
    }


def compute_bounds(
    predicted: Events, reference: Events, summary: Summary | None, options: Options, name: str
) -> Interval:
    """Return the time to compare. Raises if the coding `name` runs past the end of the video."""
    start, end = options.start, options.end
    if not summary:
        end_time = max((event.end for event in (*predicted, *reference)), default=1.0)
    else:
        end_time = summary.end + summary.frame_duration
        late = [event for event in reference if event.onset > end_time + 1]
        if late and end is None:
            raise MienError(
                f"{name}: has an event at {late[0].onset:g} s, but the video ends at "
                f"{end_time:.1f} s. If its times are milliseconds, name the columns as onset_ms; "
                "if the coding is longer than the video, pass --end"
            )
    bounds = Interval(start or 0.0, end_time if end is None else end)
    if not bounds.start < bounds.end < inf:
        raise MienError(f"there is nothing to compare from {bounds.start:g} s to {bounds.end:g} s")
    return bounds


def _restrict_to_checked(
    predicted: EventSource, reference: EventSource, bounds: Interval
) -> list[Interval]:
    """Restrict `bounds` to the checked intervals, if either source is a second coder's table."""
    paths = [Path(item) for item in (predicted, reference) if isinstance(item, str | os.PathLike)]
    tables = [path for path in paths if path.parent.name == "coders"]
    if not tables or not read_summary(directory := tables[0].parent.parent):
        return [bounds]
    result, intervals = load(directory), [bounds]
    coders = result.coders
    checked_sets = [coders[path.stem].checked for path in tables if path.stem in coders]
    if {directory, directory / EVENTS_FILE} & {*paths}:
        checked_sets.append(result.checked)
    for checked in filter(None, checked_sets):
        intervals = intersect_intervals(intervals, checked)
    if not intervals:
        raise MienError(f"{directory}: no interval is marked as checked by both coders")
    return intervals
