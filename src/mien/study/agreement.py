"""`mien.compare` and `compare_coders`: agreement for one recording or a whole study."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mien.core.errors import MienError, warn
from mien.core.events import Events
from mien.core.intervals import Interval, intersect_intervals, make_bounds
from mien.core.settings import PathLike
from mien.evaluation.agreement import Agreement, Sample
from mien.evaluation.comparison import (
    EventSource,
    Options,
    compare_recording,
    compute_bounds,
    get_face_ids_by_name,
    relabel_events,
    restrict_to_coded,
    select_event_types,
    split_coded_intervals,
)
from mien.evaluation.metrics import MIN_OVERLAP, TOLERANCE_SECONDS
from mien.evaluation.samples import RecordingContext, build_samples
from mien.io.codings import CODED_LABEL, build_label_map, format_names, resolve_rows
from mien.io.table_reader import normalize_name
from mien.storage.results import load
from mien.study.codings import read_study_codings
from mien.study.recordings import Recording, find_recordings

MIEN, FIRST = "mien", "first"  # the uncorrected detections, and the first coder's events


def compare(
    found: EventSource,
    coded: EventSource,
    labels: Mapping[str, str] | None = None,
    *,
    kinds: Iterable[str] | None = None,
    tiers: Iterable[str] | None = None,
    found_tiers: Iterable[str] | None = None,
    video: str | None = None,
    subject: str | None = None,
    face_id: int | None = None,
    start: float | None = None,
    end: float | None = None,
    tolerance: float = TOLERANCE_SECONDS,
    min_overlap: float = MIN_OVERLAP,
) -> Agreement:
    """Score predicted events against a reference coding, matching them one to one.

    Parameters
    ----------
    found, coded
        The predicted and the reference events: each a result directory, a coding file, an
        `Analysis` or an iterable of events. If `found` is a directory of results, `coded` is a
        table that names each row's video, or a directory of codings.
    labels
        Maps the coder's labels or tiers to event types.
    kinds
        The event types to score. By default, those of `coded` that `found` could contain.
    tiers, found_tiers
        The tiers to read from `coded` and from `found`.
    video, subject, face_id
        The video, subject and face that were coded, if there are several.
    start, end
        The interval to compare, in seconds.
    tolerance
        Blinks and point events also match within this many seconds.
    min_overlap
        The minimum intersection over union of a match, from 0 to 1.

    Returns
    -------
    Agreement
        Has the scores in `table` and `by_person`, the `confusion` matrix, the matches in `pairs`,
        and the false negatives in `missed`.
    """
    options = Options(labels, list(kinds or ()), face_id, start, end, tolerance, min_overlap)
    options = options._replace(tiers=list(tiers or ()), found_tiers=list(found_tiers or ()))
    options = options._replace(video=video, subject=subject)
    if not any(map(_is_collection, (found, coded))):
        return compare_recording(found, coded, options)
    if not isinstance(found, str | os.PathLike) or not isinstance(coded, str | os.PathLike):
        raise MienError("to compare a study, found and coded must both be paths")
    if options.found_tiers:
        raise MienError(f"{found}: has no tiers to choose from")
    return _compare_study(find_recordings(found), Path(coded), options)


def _is_collection(source: EventSource) -> bool:
    """Return whether `source` is a directory other than the result of one input."""
    if not isinstance(source, str | os.PathLike):
        return False
    return Path(source).is_dir() and not Path(source, "events.tsv").exists()


def _compare_study(recordings: list[Recording], path: Path, options: Options) -> Agreement:
    summaries = [recording.summary for recording in recordings]
    faces = [face for summary in summaries for face in summary.faces]
    available = options.list_event_types(summaries)
    available += sorted({label for face in faces for label in face.counts} - {*available})
    people = {normalize_name(face.person) for face in faces}
    codings = read_study_codings(recordings, path, options.tiers, options.video)
    subjects = {normalize_name(row.subject) for _, rows in codings.values() for row in rows} - {""}
    if options.subject is not None and subjects:
        if normalize_name(options.subject) not in subjects:
            problem = f"has no events of the subject {options.subject!r}"
            raise MienError(f"{path}: {problem}; its subjects are {format_names(sorted(subjects))}")
        subjects = {normalize_name(options.subject)}
    references = []
    for index in sorted(codings):
        recording, (source, rows) = recordings[index], codings.pop(index)
        face_ids = get_face_ids_by_name(recording.summary)
        names = {normalize_name(name): face_id for name, face_id in face_ids.items()}
        # A person who is named in other recordings but not tracked in this one is out of view.
        absent = people - names.keys() if recording.summary.settings.names else set()
        if absent_names := {row.subject for row in rows if normalize_name(row.subject) in absent}:
            warn(recording.name, f"has no face named {format_names(absent_names)}, who is left out")
            rows = [row for row in rows if row.subject not in absent_names]
        if options.subject is not None and subjects:
            rows = [row for row in rows if normalize_name(row.subject) in subjects]
        # A subject who was coded anywhere, and has no row here, did nothing here.
        coded_ids = {face_id for name, face_id in names.items() if name in subjects}
        if not rows and subjects and not coded_ids:
            continue
        types = [*available, CODED_LABEL]
        events = resolve_rows(rows, source, options.labels, options.tiers, None, face_ids, types)
        references.append((recording, source, coded_ids, *split_coded_intervals(events)))
    all_events = (event for *_, events, _ in references for event in events)
    scored, ignored = select_event_types(all_events, available, options.kinds, str(path))
    label_map = build_label_map(options.labels, available)

    def generate_samples() -> Iterator[Sample]:
        while references:  # each is released once it has been scored
            recording, source, coded_ids, events, marks = references.pop(0)
            result = load(recording.directory)
            context = RecordingContext.from_result(result, recording.name)
            predicted = relabel_events(result.events, label_map)
            sides = predicted.of_kind(*scored), events.of_kind(*scored)
            try:
                bounds = compute_bounds(*sides, recording.summary, options, str(source))
                intervals = restrict_to_coded([bounds], marks)
                yield from build_samples(context, *sides, intervals, options.face_id, coded_ids)
            except MienError as error:
                raise MienError(f"{recording.name}: {error}") from error

    return replace(options.score_samples(generate_samples(), scored), ignored=ignored)


class Review(NamedTuple):
    """The codings of one result: each coder's events and checked intervals, by name."""

    context: RecordingContext
    extent: Interval
    codings: dict[str, tuple[Events, Sequence[Interval]]]


def compare_coders(
    results: PathLike,
    between: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    *,
    kinds: Iterable[str] | None = None,
    face_id: int | None = None,
    start: float | None = None,
    end: float | None = None,
    tolerance: float = TOLERANCE_SECONDS,
    min_overlap: float = MIN_OVERLAP,
) -> Agreement:
    """Score two codings of one result or a study, within the intervals that both coders checked.

    Parameters
    ----------
    results
        A result directory, or a directory of them.
    between
        Two of `mien`, `first` and the second coders' names. By default, the first coder and the
        only second coder.
    start, end
        The interval to compare, in seconds. A coder with no checked intervals is assumed to have
        checked all of it.
    labels, kinds, face_id, tolerance, min_overlap
        As for `compare`.

    Returns
    -------
    Agreement
        As for `compare`, with the second name's coding as the reference.
    """
    options = Options(labels, list(kinds or ()), face_id, start, end, tolerance, min_overlap)
    reviews = read_reviews(find_recordings(results))
    return compare_reviews(
        reviews, _resolve_coder_names(between, reviews, results), options, results
    )


def read_reviews(recordings: list[Recording]) -> list[Review]:
    """Return the codings of the results that were reviewed, or of the only result."""
    reviews = []
    for recording in recordings:
        result = load(recording.directory)
        summary = result.summary_record
        if summary.corrected or result.checked or result.coders or len(recordings) == 1:
            extent = Interval(0.0, summary.end + summary.frame_duration)
            codings: dict[str, tuple[Events, Sequence[Interval]]]
            codings = {MIEN: (result.found, [extent]), FIRST: (result.events, result.checked)}
            codings |= {name: (item.events, item.checked) for name, item in result.coders.items()}
            context = RecordingContext.from_result(result, recording.name * (len(recordings) > 1))
            reviews.append(Review(context, extent, codings))
    return reviews


def compare_reviews(
    reviews: list[Review], names: tuple[str, str], options: Options, source: object
) -> Agreement:
    """Score the coders `names` against each other. Errors cite `source`."""
    codings = (events for review in reviews for events, _ in review.codings.values())
    labels = sorted({event.trial_type for events in codings for event in events})
    label_map = build_label_map(options.labels, labels)
    samples = [
        sample for review in reviews for sample in _build_samples(review, names, options, label_map)
    ]
    if not samples:
        problem = f"no interval is marked as checked by both {names[0]!r} and {names[1]!r}"
        raise MienError(f"{source}: {problem}; mark some in mien review, or give --start, --end")
    events = [event for sample in samples for event in sample.events]
    available = [*sorted({event.trial_type for event in events}), *options.kinds]
    scored, _ = select_event_types(events, available, options.kinds, f"{source}: checked intervals")
    return replace(options.score_samples(samples, scored), sides=names)


def list_second_coders(reviews: list[Review]) -> list[str]:
    """Return one spelling of the name of each coder other than `MIEN` and `FIRST`."""
    names = {name for review in reviews for name in review.codings} - {MIEN, FIRST}
    return list({_normalize_coder_name(name): name for name in sorted(names)}.values())


def _resolve_coder_names(
    between: Sequence[str] | None, reviews: list[Review], results: PathLike
) -> tuple[str, str]:
    second_coders = list_second_coders(reviews)
    names = {_normalize_coder_name(name): name for name in (MIEN, FIRST, *second_coders)}
    if between is None and not second_coders:
        raise MienError(f"{results}: has no second coder; mien review --coder NAME adds one")
    if between is None and len(second_coders) > 1:
        problem = f"has several second coders ({format_names(second_coders)})"
        raise MienError(f"{results}: {problem}; choose two with --between {FIRST},NAME")
    pair = [names.get(_normalize_coder_name(name)) for name in between or (FIRST, *second_coders)]
    if len(pair) != 2 or not pair[0] or not pair[1] or pair[0] == pair[1]:
        raise MienError(f"{results}: name two of {format_names(names.values())} to compare between")
    return pair[0], pair[1]


def _normalize_coder_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


def _build_samples(
    review: Review, names: tuple[str, str], options: Options, label_map: Mapping[str, str]
) -> Iterator[Sample]:
    codings = {_normalize_coder_name(name): coding for name, coding in review.codings.items()}
    if not all(_normalize_coder_name(name) in codings for name in names):
        return
    pair = [codings[_normalize_coder_name(name)] for name in names]
    bounds = make_bounds(options.start, options.end)
    context = review.context if MIEN in names else replace(review.context, training=None)
    for face_id in context.tracked or ():
        intervals = intersect_intervals([review.extent], [bounds or review.extent])
        for _, checked in pair:
            if checked or not bounds:
                face_checked = [item for item in checked if item.face_id in (None, face_id)]
                intervals = intersect_intervals(intervals, face_checked)
        if intervals and options.face_id in (None, face_id):
            predicted, reference = (
                relabel_events(events.kept.of_face(face_id), label_map) for events, _ in pair
            )
            yield context.build_sample(face_id, predicted, reference, intervals)
