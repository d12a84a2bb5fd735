"""A study's tables of rates and co-occurrence, and the time windows for the rates."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, permutations
from operator import attrgetter, eq, ne
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mien.annotation.intervals import IntervalSet
from mien.core.errors import MienError, warn
from mien.core.events import EVENT_TYPES, Events, normalize_label
from mien.core.intervals import Interval
from mien.core.settings import PathLike
from mien.statistics.cooccurrence import (
    COOCCURRENCE_COLUMNS,
    LAG_SECONDS,
    RESPONSE_EDGES,
    Timeline,
    Trial,
    measure_cooccurrence,
    measure_response,
)
from mien.statistics.mutual_gaze import MUTUAL_GAZE
from mien.statistics.rates import RATE_COLUMNS, WEIGHT_COLUMNS, RateScope, compute_rate_columns
from mien.statistics.roles import find_voice_intervals
from mien.statistics.summaries import Exposure
from mien.storage.analysis import Analysis
from mien.study.pooling import find_grouped_recordings, pool_rates, pool_views
from mien.study.recordings import (
    RECORDING_COLUMNS,
    Recording,
    build_recording_index,
    get_text_cells,
    unify_spellings,
)
from mien.study.sessions import group_sessions, iterate_distinct_views, label_people

if TYPE_CHECKING:
    import pandas as pd

NAME_COLUMNS = "window", "condition", "phase", "name", "label", "trial_type", "block", "task"
PERSON_LOOK = "look_at_person"
MAX_WINDOWS = 100_000  # per recording
MARGIN_SECONDS = 1.0  # a window may exceed its recording by this without a warning


def rates(
    results: PathLike,
    windows: PathLike | None = None,
    *,
    every: float | None = None,
    tier: str | None = None,
    by_speech: bool = False,
    recordings: PathLike | None = None,
    by: Sequence[str] | str = (),
) -> pd.DataFrame:
    """Compute the table of `mien rates`.

    Parameters
    ----------
    results
        A result directory, or a directory of them.
    windows
        A sheet or an ELAN file of time windows. By default, each recording is one window.
    every
        The length of fixed windows, in seconds.
    tier
        The ELAN tier of windows: in `windows`, or else in each result's own document.
    by_speech
        Whether to split each row by role: speaking, listening, silence or unknown.
    recordings
        A sheet of clock offsets and sessions.
    by
        Columns of `recordings`, such as participant and condition, within which to pool.

    Returns
    -------
    pandas.DataFrame
        One row per recording, person, window and event type.
    """
    import pandas as pd

    study, groups = find_grouped_recordings(results, recordings, by, [*RATE_COLUMNS, "recordings"])
    columns: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    all_windows = _build_windows(study, windows, tier, every)
    spellings = _LabelSpellings(study)
    windows_by_name = {item.name: spans for item, spans in zip(study, all_windows, strict=True)}
    voices: dict[str, np.ndarray] = {}
    sessions = group_sessions(item for item in study if windows_by_name[item.name])
    for session_name, session in sessions.items():
        for view in spellings.iterate_views(session):
            recording, result, detected_labels = view.recording, view.result, view.detected_labels
            labels = {"input": recording.name, "session": recording.metadata.session}
            labels["session_person"] = ascii((session_name, view.person))
            if len(session) > 1 and not view.person.endswith(f"/face{view.face_id}"):
                labels["person"] = view.person
            if by_speech and recording.name not in voices:
                voices[recording.name] = find_voice_intervals(result.tracks)
            coded_labels = [label for label in spellings.labels if label not in detected_labels]
            summary = result.summary_record
            scope = RateScope(
                [*filter(view.counts_label, detected_labels)],
                [*filter(view.counts_label, coded_labels)],
                result.checked,
                summary.get_region,
            )
            face = next(item for item in summary.faces if item.face_id == view.face_id)
            for block in compute_rate_columns(
                result.tracks,
                result.events,
                face,
                windows_by_name[recording.name],
                voices.get(recording.name),
                scope,
            ):
                block |= {name: np.array(label, object) for name, label in labels.items()}
                for name, values in zip(block, np.broadcast_arrays(*block.values()), strict=True):
                    columns[name].append(values.ravel())
    table = pd.DataFrame(
        {
            name: np.concatenate(columns[name] or [np.empty(0)])
            for name in (*RATE_COLUMNS, *WEIGHT_COLUMNS, "session_person")
        }
    )
    table = table.astype({"count": "Int64", "face_id": int, "usual_x": float, "usual_y": float})
    if len(sessions) < len(study):
        table = pool_views(table)
    table = table.drop(columns="session_person")
    unused = ["session"] if table.session.isna().all() else []
    table = table.drop(columns=unused if by_speech else [*unused, "role"])
    return pool_rates(table, groups) if groups else table.drop(columns=list(WEIGHT_COLUMNS))


def follows(
    results: PathLike,
    leader_kind: str,
    follower_kind: str,
    *,
    lag: float = LAG_SECONDS,
    recordings: PathLike | None = None,
    by: Sequence[str] | str = (),
) -> pd.DataFrame:
    """Count how often one person's event follows another's, and compare that with chance.

    Parameters
    ----------
    results
        A result directory, or a directory of them.
    leader_kind, follower_kind
        The event types of the leader and of the follower.
    lag
        The maximum delay between the two onsets, in seconds.
    recordings
        A sheet of clock offsets and sessions. Recordings of one session are combined.
    by
        Columns of `recordings`, such as participant and condition, within which to pool.

    Returns
    -------
    pandas.DataFrame
        One row per ordered pair of people per recording or session. `share` is `followed` over the
        leader's `events`. `chance` is its mean over circular shifts of the follower's timeline, and
        `p` is the one-sided p-value. `note` says why they are missing, if they are.
    """
    import pandas as pd

    event_types = normalize_label(leader_kind), normalize_label(follower_kind)
    trials = defaultdict(list)
    names = ["input"]
    for cells, leader, follower in _iterate_pairs(results, event_types, lag, recordings, by):
        names, key = list(cells), (*cells.values(), leader.person, follower.person)
        trials[key].append(Trial.from_timelines(leader, follower, lag))
    rows = [(*key, *event_types, lag, *measure_cooccurrence(trials[key], lag)) for key in trials]
    return pd.DataFrame(rows, columns=[*names, *COOCCURRENCE_COLUMNS[1:]]).round(4)


def compute_responses(
    results: PathLike,
    event_types: tuple[str, str],
    lag: float,
    recordings: PathLike | None,
    by: Sequence[str] | str,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return bin edges in seconds, and `measure_response` by pair and last column of `by`."""
    event_types = normalize_label(event_types[0]), normalize_label(event_types[1])
    totals: dict[str, np.ndarray] = {}
    for cells, leader, follower in _iterate_pairs(results, event_types, lag, recordings, by):
        name = f"{leader.person} → {follower.person}" + (f", {[*cells.values()][-1]}" if by else "")
        totals[name] = totals.get(name, 0) + measure_response(leader, follower, lag)
    return lag * RESPONSE_EDGES, totals


def _iterate_pairs(
    results: PathLike,
    event_types: tuple[str, str],
    lag: float,
    sheet: PathLike | None,
    by: Sequence[str] | str,
) -> Iterator[tuple[dict[str, str], Timeline, Timeline]]:
    """Yield the key columns, the leader and the follower, for each ordered pair of each session."""
    if not 0 < lag < np.inf:
        raise MienError(f"lag must be above 0 seconds, not {lag}")
    study, groups = find_grouped_recordings(results, sheet, by, COOCCURRENCE_COLUMNS)
    spellings = _LabelSpellings(study)
    event_types = spellings.unify_label(event_types[0]), spellings.unify_label(event_types[1])
    for name, session in group_sessions(study).items():
        cells, *other_cells = (groups.get(item.name, {"input": name}) for item in session)
        if any(other != cells for other in other_cells):
            raise MienError(
                f"{sheet}: the recordings of session {name!r} differ in the --by columns"
            )
        views = groupby(spellings.iterate_views(session), attrgetter("person"))
        timelines = [_build_timeline(person, items, event_types) for person, items in views]
        if len(timelines) < 2:
            warn(name, "is skipped, because it has fewer than two people")
        for leader, follower in permutations(timelines, 2):
            yield cells, leader, follower
    for event_type in event_types:
        if spellings.labels and event_type not in spellings.labels:
            listing = ", ".join(sorted(spellings.labels))
            raise MienError(f"no result has the kind {event_type!r}; they have {listing}")


class _PersonView(NamedTuple):
    """One person in one recording, less the time for which another camera counts."""

    person: str
    recording: Recording
    face_id: int
    result: Analysis
    detected_labels: list[str]
    counts_label: Callable[[str], bool]  # other views of the person count the remaining labels


class _LabelSpellings:
    """The labels of a study. `Lip press` and `lip-press` are one, in its first spelling."""

    def __init__(self, study: list[Recording]) -> None:
        self._canonical = {_normalize_spelling(label): label for label in EVENT_TYPES}
        summaries = [recording.summary for recording in study]
        labels = [label for summary in summaries for label in summary.kinds]
        labels += [
            label for summary in summaries for face in summary.faces for label in face.counts
        ]
        self.labels = dict.fromkeys(map(self.unify_label, labels))

    def unify_label(self, label: str) -> str:
        """Return the study's spelling of `label`."""
        return self._canonical.setdefault(_normalize_spelling(label), label)

    def iterate_views(self, session: list[Recording]) -> Iterator[_PersonView]:
        """Load `session`, and yield all views of each person in turn.

        A close-up cannot show looks at a person, so those are counted in views of their own.
        """
        results, labels = zip(*map(self.load_result, session), strict=True)
        regions = {item.summary.get_region(PERSON_LOOK) for item in session}
        are_looks_measured = regions == {"partner"} and MUTUAL_GAZE not in self.labels
        for person, views in label_people(session, results).items():
            filters: dict[bool, Callable[[str], bool]] = {False: lambda _: True}
            if are_looks_measured and len(views) > 1:
                filters = {False: partial(ne, PERSON_LOOK), True: partial(eq, PERSON_LOOK)}
            for needs_target, counts_label in filters.items():
                for view, result in iterate_distinct_views(results, views, needs_target):
                    index, face_id = view
                    recording = session[index]
                    yield _PersonView(
                        person, recording, face_id, result, labels[index], counts_label
                    )

    def load_result(self, recording: Recording) -> tuple[Analysis, list[str]]:
        """Return the result with unified labels, and the labels that its detectors searched for.

        An event with any other label counts only if it is in a checked interval.
        """
        result = recording.load()
        labels = {
            label: self.unify_label(label) for label in {item.trial_type for item in result.events}
        }
        self.labels |= dict.fromkeys(sorted(labels.values()))
        found_labels = {event.trial_type for event in result.found} - {*recording.summary.kinds}
        detected = [*recording.summary.kinds, *sorted(found_labels)]
        detected, events = [*dict.fromkeys(map(self.unify_label, detected))], []
        checked = IntervalSet(result.checked)
        for event in result.events:
            label = labels[event.trial_type]
            if label in detected or checked.has_event(event):
                events.append(
                    event if label == event.trial_type else replace(event, trial_type=label)
                )
        if excluded_count := len(result.events) - len(events):
            problem = (
                f"{excluded_count} events with your own labels are outside the checked intervals"
            )
            warn(
                recording.name,
                f"{problem}, and are not counted; mark the coded time in mien review",
            )
        return replace(result, events=Events(events)), detected


def _normalize_spelling(label: str) -> str:
    from mien.io.table_reader import normalize_name

    return normalize_name(normalize_label(label))


def _build_windows(
    recordings: list[Recording], file: PathLike | None, tier: str | None, every: float | None
) -> list[list[Interval]]:
    """Return each recording's windows. The default is one window over the entire recording."""
    if every is not None:
        if file or tier:
            raise MienError("--every cannot be combined with --windows or --tier")
        return [_make_fixed_windows(recording, every) for recording in recordings]
    if file is None and tier is None:
        return [[Interval(*recording.span, label="all")] for recording in recordings]
    if file is None:
        source: object = f"tier {tier!r}"
        windows = []
        for recording in recordings:
            document = recording.directory / f"{recording.summary.stem}.eaf"
            windows.append(_read_tier_windows(document, tier, recording.metadata.offset))
    elif Path(file).suffix.lower() == ".eaf":
        # A recording with an offset takes its windows from the shared clock, not from its link.
        videos = [None if item.metadata.offset else item.summary.input for item in recordings]
        source, windows = file, [_read_tier_windows(Path(file), tier, 0, name) for name in videos]
    elif tier:
        raise MienError(f"{file}: only an ELAN file has tiers to choose from")
    else:
        source, windows = file, _read_sheet_windows(Path(file), recordings)
    _check_window_ranges(source, recordings, windows)
    return windows


def _make_fixed_windows(recording: Recording, seconds: float) -> list[Interval]:
    start, end = recording.span
    if not 0 < seconds < math.inf or (end - start) / seconds > MAX_WINDOWS:
        problem = f"--every {seconds:g} must give from 1 to {MAX_WINDOWS:,} windows"
        raise MienError(f"{recording.name}: {problem}")
    indices = range(math.floor(start / seconds), math.ceil(end / seconds - 1e-4))
    windows = [
        Interval(max(i * seconds, start), (i + 1) * seconds, label=str(i + 1)) for i in indices
    ]
    *earlier, last = windows or [Interval(start, end, label="1")]
    return [*earlier, last._replace(end=end)]


def _read_tier_windows(
    path: Path, tier: str | None, offset: float, video: str | None = None
) -> list[Interval]:
    from mien.io.elan import read_elan_tiers

    tiers = read_elan_tiers(path, video)
    nonempty = [name for name, annotations in tiers.items() if annotations]
    if tier is None and len(nonempty) == 1:
        tier = nonempty[0]
    if tier not in tiers:
        problem = "choose a tier with --tier" if tier is None else f"has no tier {tier!r}"
        raise MienError(f"{path}: {problem}; its tiers are {', '.join(map(repr, nonempty))}")
    return [
        Interval(offset + annotation.start, offset + annotation.end, label=annotation.label or tier)
        for annotation in tiers[tier]
    ]


def _read_sheet_windows(path: Path, recordings: list[Recording]) -> list[list[Interval]]:
    """Read windows from a sheet. If no row names a recording, all rows apply to every recording."""
    from mien.io.table_reader import has_onset_column, is_time_column, parse_times, read_table

    table = read_table(
        path,
        has_onset_column,
        lambda name: name in (*NAME_COLUMNS, *RECORDING_COLUMNS) or is_time_column(name),
        "the columns window, start and end",
        as_text=True,
    )
    if table.empty:
        raise MienError(f"{path}: has no windows")
    starts, durations = parse_times(table, path)
    names = unify_spellings(get_text_cells(table, NAME_COLUMNS))
    input_names = get_text_cells(table, RECORDING_COLUMNS)
    recording_index = build_recording_index(recordings)
    windows = [list[Interval]() for _ in recordings]
    for row, line in enumerate(table.index):
        location, input_name = f"{path}: line {line}", input_names[row]
        if not durations[row] > 0:
            raise MienError(f"{location}: the window has no end, or no length")
        if names[row] is None and any(names):
            raise MienError(f"{location}: the window has no name")
        end = round(float(starts[row] + durations[row]), 6)
        window = Interval(float(starts[row]), end, label=names[row] or str(row + 1))
        if input_name is None and any(input_names):  # merged cells are saved as blanks
            raise MienError(f"{location}: names no recording; write one, or all")
        index = None if input_name is None else recording_index.find_index(input_name, location)
        if index is not None:
            windows[index].append(window)
        elif input_name is None or input_name.lower() == "all":
            for recording_windows in windows:
                recording_windows.append(window)
        else:
            raise MienError(f"{location}: there is no recording {input_name!r} among the results")
    return windows


def _check_window_ranges(
    source: object, recordings: list[Recording], windows: list[list[Interval]]
) -> None:
    """Raise for a window outside all of its recordings, and warn if it exceeds one of them."""
    pairs = list(zip(recordings, windows, strict=True))
    overlapping = set[Interval]()
    for recording, intervals in pairs:
        start, end = recording.span
        overlapping.update(
            window for window in intervals if window.start < end and window.end > start
        )
    for recording, intervals in pairs:
        if not intervals:
            warn(source, f"has no window for {recording.name}, which is skipped")
        start, end = recording.span
        for window in intervals:
            problem = (
                f"window {window.label!r} runs from {window.start:g} to {window.end:g} s, but "
                f"{recording.name} from {start:g} to {end:.1f} s"
            )
            if window not in overlapping:
                raise MienError(f"{source}: {problem}")
            if window.start < start - MARGIN_SECONDS or window.end > end + MARGIN_SECONDS:
                warn(source, problem)


def _build_timeline(
    person: str, views: Iterable[_PersonView], event_types: tuple[str, str]
) -> Timeline:
    onsets, exposures = (list[float](), list[float]()), []
    for _, _, face_id, result, detected_labels, counts_label in views:
        for type_onsets, name in zip(onsets, event_types, strict=True):
            if counts_label(name):
                type_onsets += [item.onset for item in result.events.of_face(face_id).of_kind(name)]
        if not counts_label(event_types[1]):
            continue
        exposure = Exposure.from_tracks(result.tracks, face_id)
        seconds = exposure.seconds[result.summary_record.get_region(event_types[1])]
        if event_types[1] not in detected_labels:  # its absence was observed only where checked
            seconds = seconds * exposure.find_checked_rows(result.checked, face_id)
        exposures.append([exposure.time, seconds])
    time, seconds = np.hstack(exposures)
    order = np.argsort(time, kind="stable")
    leader_onsets, follower_onsets = map(np.unique, onsets)
    return Timeline(person, leader_onsets, follower_onsets, time[order], seconds[order].cumsum())
