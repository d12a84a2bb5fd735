"""Score the samples of a comparison: pooled, by person, and with confidence intervals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mien.core.events import Event, Events
from mien.core.intervals import Interval, merge_intervals
from mien.evaluation.metrics import (
    MIN_OVERLAP,
    TOLERANCE_SECONDS,
    Pair,
    compute_confusion,
    match_events,
    select_events,
)
from mien.evaluation.statistics import (
    MIN_RATE_SECONDS,
    TOTAL_NAMES,
    compute_intervals,
    compute_statistics,
    compute_totals,
)
from mien.io.table_reader import normalize_name

if TYPE_CHECKING:
    import pandas as pd

SCORE_COLUMNS = (  # in the order of the fields of `Score`
    *("kind", "coded", "found", "matched", "precision", "recall", "f1"),
    *("onset_error", "onset_bias", "kappa", "f1_low", "f1_high", "kappa_low", "kappa_high"),
    *("icc", "icc_low", "icc_high", "rate_bias", "loa_low", "loa_high"),
)
NO_EVENT = "(none)"  # in the confusion matrix
MIN_RESAMPLED_PEOPLE = 5  # fewer give too few distinct bootstrap replicates
PEOPLE, FACES = "people", "person-recordings"


@dataclass(frozen=True)
class Score:
    """Agreement on one event type, or on `all`. Undefined values are NaN."""

    kind: str
    reference_count: int
    predicted_count: int
    matched: int
    precision: float
    recall: float
    f1: float
    onset_error: float  # seconds: the mean absolute difference between matched onsets
    onset_bias: float  # seconds: positive if the predicted events start later
    kappa: float  # Cohen's, over time, on being inside an event or not
    f1_low: float  # each `_low` and `_high` of F1, kappa and the ICC bounds a 95% interval
    f1_high: float
    kappa_low: float
    kappa_high: float
    icc: float  # ICC(2,1) of the rates of each person in each recording
    icc_low: float
    icc_high: float
    rate_bias: float  # per minute: the mean of the predicted minus the reference rate
    loa_low: float  # per minute: the 95% limits of agreement of the rates
    loa_high: float

    def to_dict(self) -> dict[str, object]:
        """Return the values by their column names."""
        return dict(zip(SCORE_COLUMNS, astuple(self), strict=True))


class RatePair(NamedTuple):
    """Both sides' events per minute, for one person in one recording."""

    input: str
    person: str
    kind: str
    coded: float
    found: float


@dataclass(frozen=True)
class Agreement:
    """The scores of a comparison, and the matched and unmatched events."""

    scores: list[Score]  # pooled over people
    scores_by_person: dict[str, list[Score]]
    rates: list[RatePair]
    confusion_counts: dict[tuple[str, str], int]  # by coded and found type
    pairs: list[Pair]
    missed_by_input: dict[str, list[Event]]  # has a key for each compared recording
    extra_by_input: dict[str, list[Event]]
    intervals: list[Interval]  # the union of the compared times over faces and recordings
    seconds: float  # the compared duration, summed over faces and recordings
    resampled: tuple[int, str]  # the number and the name of the bootstrap's units
    unobserved_count: int  # of reference events left out because the face was not tracked
    training_seconds: float  # left out of the taught types, because the coder was taught on them
    ignored: dict[str, int] = field(default_factory=dict)  # labels not scored, and their counts
    sides: tuple[str, str] = ("found", "coded")

    @property
    def missed(self) -> Events:
        """The reference events that have no match."""
        return Events(event for events in self.missed_by_input.values() for event in events)

    @property
    def extra(self) -> Events:
        """The predicted events that have no match."""
        return Events(event for events in self.extra_by_input.values() for event in events)

    @property
    def span(self) -> tuple[float, float]:
        """The first and last time compared, in seconds."""
        return self.intervals[0].start, self.intervals[-1].end

    @property
    def table(self) -> pd.DataFrame:
        """The pooled scores, with one row per event type."""
        import pandas as pd

        return pd.DataFrame(map(Score.to_dict, self.scores)).set_index("kind")

    @property
    def by_person(self) -> pd.DataFrame:
        """The scores, with one row per person and event type."""
        import pandas as pd

        people = self.scores_by_person.items()
        rows = [{"person": name} | score.to_dict() for name, scores in people for score in scores]
        return pd.DataFrame(rows).set_index(["person", "kind"])

    @property
    def confusion(self) -> pd.DataFrame:
        """Event counts, with a row per coded type and a column per found type."""
        import pandas as pd

        names = [*(score.kind for score in self.scores[:-1] or self.scores), NO_EVENT]
        counts = [[self.confusion_counts.get((row, name), 0) for name in names] for row in names]
        return pd.DataFrame(counts, pd.Index(names, name="coded"), pd.Index(names, name="found"))


@dataclass(frozen=True)
class Sample:
    """The events of one face in one recording, and the intervals in which to compare them."""

    predicted: Events
    reference: Events
    intervals: Sequence[Interval]  # sorted and disjoint
    recording: str
    person: str
    unobserved: Sequence[Event] = ()  # reference events at times when the face was not tracked
    held_out: Mapping[str, Sequence[Interval]] = field(default_factory=dict)  # by taught type

    @property
    def events(self) -> list[Event]:
        """The predicted and reference events whose middle is in `intervals`."""
        return select_events((*self.predicted, *self.reference), self.intervals)


def score_samples(
    samples: Iterable[Sample],
    event_types: Sequence[str],
    tolerance: float = TOLERANCE_SECONDS,
    min_overlap: float = MIN_OVERLAP,
) -> Agreement:
    """Match events within each of `samples`, which are consumed one at a time."""
    totals_by_person = defaultdict[str, list[np.ndarray]](list)
    spellings: dict[str, str] = {}
    missed, extra = defaultdict[str, list[Event]](list), defaultdict[str, list[Event]](list)
    pairs, rates, intervals = list[Pair](), list[RatePair](), list[Interval]()
    confusion = Counter[tuple[str, str]]()
    seconds, training_seconds, unobserved_count = 0.0, 0.0, 0
    for sample in samples:
        unobserved_count += sum(event.trial_type in event_types for event in sample.unobserved)
        if not sample.intervals:
            continue
        person = spellings.setdefault(normalize_name(sample.person), sample.person)
        totals, matches, sample_extra, sample_missed = _match_sample(
            sample, event_types, tolerance, min_overlap
        )
        totals_by_person[person].append(totals)
        pairs += matches
        extra[sample.recording] += sample_extra
        missed[sample.recording] += sample_missed
        confusion.update(
            _list_confusions(matches, sample_extra, sample_missed, tolerance, min_overlap)
        )
        durations = [
            sum(item.duration for item in sample.held_out.get(name, sample.intervals))
            for name in event_types
        ]
        for name, row, duration in zip(event_types, totals, durations, strict=True):
            if duration >= MIN_RATE_SECONDS:
                rates.append(RatePair(sample.recording, person, name, *60 * row[:2] / duration))
        sample_seconds = sum(interval.duration for interval in sample.intervals)
        seconds += sample_seconds
        training_seconds += sample_seconds - min(durations)
        intervals = merge_intervals([*intervals, *sample.intervals])
    people = {name: np.array(totals) for name, totals in totals_by_person.items()}
    shape = -1, len(event_types), len(TOTAL_NAMES)
    units, unit_name = np.reshape([totals.sum(0) for totals in people.values()], shape), PEOPLE
    if 0 < len(people) < MIN_RESAMPLED_PEOPLE and any(len(rows) > 1 for rows in people.values()):
        units, unit_name = np.concatenate(list(people.values())), FACES
    return Agreement(
        scores=_build_scores(units, event_types),
        scores_by_person={name: _build_scores(rows, event_types) for name, rows in people.items()},
        rates=rates,
        confusion_counts=dict(confusion),
        pairs=pairs,
        missed_by_input=dict(missed),
        extra_by_input=dict(extra),
        intervals=intervals,
        seconds=seconds,
        resampled=(len(units), unit_name),
        unobserved_count=unobserved_count,
        training_seconds=training_seconds,
    )


def _match_sample(
    sample: Sample, event_types: Sequence[str], tolerance: float, min_overlap: float
) -> tuple[np.ndarray, list[Pair], list[Event], list[Event]]:
    """Return the (types, totals) array, the matches, and each side's unmatched events."""
    by_type = defaultdict[tuple[int, str], list[Event]](list)
    for side, events in enumerate((sample.predicted, sample.reference)):
        for event in events:
            by_type[side, event.trial_type].append(event)
    totals, all_pairs, extra, missed = [], [], [], []
    for name in event_types:
        intervals = sample.held_out.get(name, sample.intervals)
        predicted, reference = (select_events(by_type[side, name], intervals) for side in (0, 1))
        all_pairs += (pairs := match_events(predicted, reference, tolerance, min_overlap))
        predicted_ids, reference_ids = ({id(pair[side]) for pair in pairs} for side in (0, 1))
        extra += [event for event in predicted if id(event) not in predicted_ids]
        missed += [event for event in reference if id(event) not in reference_ids]
        errors = [first.onset - second.onset for first, second in pairs]
        confusion_seconds = compute_confusion(predicted, reference, intervals)
        totals.append(compute_totals(predicted, reference, errors, confusion_seconds))
    return np.array(totals), all_pairs, extra, missed


def _list_confusions(
    pairs: list[Pair], extra: list[Event], missed: list[Event], tolerance: float, min_overlap: float
) -> list[tuple[str, str]]:
    """Return (coded type, found type) per match, after matching the remainder across types."""
    substitutions = match_events(extra, missed, tolerance, min_overlap)
    extra_ids, missed_ids = ({id(pair[side]) for pair in substitutions} for side in (0, 1))
    return [
        *((coded.trial_type, found.trial_type) for found, coded in pairs + substitutions),
        *((event.trial_type, NO_EVENT) for event in missed if id(event) not in missed_ids),
        *((NO_EVENT, event.trial_type) for event in extra if id(event) not in extra_ids),
    ]


def _build_scores(unit_totals: np.ndarray, event_types: Sequence[str]) -> list[Score]:
    """Score the sum of (units, types, totals) `unit_totals`, resampling its units."""
    columns = compute_statistics(unit_totals.sum(0)) | compute_intervals(unit_totals)
    scores = []
    for index, name in enumerate([*event_types, "all"] if len(event_types) > 1 else event_types):
        coded, found, matched, *values = (float(columns[key][index]) for key in SCORE_COLUMNS[1:])
        scores.append(Score(name, int(coded), int(found), int(matched), *values))
    return scores
