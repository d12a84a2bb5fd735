"""Event counts and rates per person, time window and event type."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mien.core.events import Event, Events
from mien.core.intervals import Interval
from mien.core.numerics import compute_ratio
from mien.core.summary import FaceSummary
from mien.core.tracks import Tracks
from mien.statistics.movement import add_movement_totals, compute_movement_ratios
from mien.statistics.mutual_gaze import MUTUAL_GAZE, find_mutual_gaze, find_observed_rows
from mien.statistics.roles import ROLES, RoleClassifier
from mien.statistics.summaries import (
    Exposure,
    RegionGetter,
    get_default_region,
    omit_unobserved_speech,
    select_face,
)

RATE_COLUMNS = (
    *("input", "person", "window", "start", "end", "role", "trial_type"),
    *("count", "seconds_observed", "per_minute", "mean_duration", "perclos", "mean_aperture"),
    *("face_id", "usual_x", "usual_y", "session", "flags"),
    *("time_fraction", "head_energy", "expressiveness", "lid_asymmetry"),
)
# These columns are weighted means. Pooling needs their weights, which are not in the table.
MEAN_COLUMNS = "mean_duration", "perclos", "mean_aperture", *RATE_COLUMNS[-4:]
WEIGHT_COLUMNS = tuple(f"{name} weight" for name in MEAN_COLUMNS)


class RateScope(NamedTuple):
    """The labels to count: those detected throughout, and those coded only within `checked`."""

    detected_labels: list[str]
    coded_labels: list[str]
    checked: Sequence[Interval]
    get_region: RegionGetter = get_default_region


def compute_rate_columns(
    tracks: Tracks,
    all_events: Events,
    face: FaceSummary,
    windows: list[Interval],
    voice: np.ndarray | None,
    scope: RateScope,
) -> Iterator[dict[str, np.ndarray]]:
    """Yield one face's columns, which broadcast to (windows, kinds).

    With `voice`, the result of `find_voice_intervals`, there is one set for each role.
    """
    starts, ends, _, names = zip(*windows, strict=True)
    edges = np.array([starts, ends])
    window_columns = {
        "window": np.array(names, object)[:, None],
        "start": edges[0, :, None].round(4),
        "end": edges[1, :, None].round(4),
    }
    face_id, labels = face.face_id, [*scope.detected_labels, *scope.coded_labels]
    mutual_time = None
    if "look_at_person" in scope.detected_labels and MUTUAL_GAZE not in labels:
        labels.append(MUTUAL_GAZE)
        all_events += find_mutual_gaze(all_events, tracks)
        mutual_time = tracks.time[find_observed_rows(tracks) & (tracks.face_id == face_id)]
    person = tracks.person_columns(face_id)
    face_columns = {name: _to_object_array(value) for name, value in person.items()}
    flags = "; ".join(face.flags) or None
    face_columns |= {"face_id": np.array(face_id), "flags": _to_object_array(flags)}
    if voice is not None:
        labels = [label for label in labels if label != "speaking"]
    for role, exposure, events in _split_by_role(tracks, all_events, face_id, voice):
        checked_rows = exposure.find_checked_rows(scope.checked, face_id)
        label_rows = dict.fromkeys(scope.coded_labels, checked_rows)
        if mutual_time is not None:
            label_rows[MUTUAL_GAZE] = np.isin(exposure.time, mutual_time)
        label_seconds = {
            label: exposure.seconds[scope.get_region(label)] * label_rows.get(label, True)
            for label in labels
        }
        statistics = _compute_statistics(
            exposure, events, label_seconds, edges, all_events.of_face(face_id)
        )
        if role != "unknown" or statistics["seconds_observed"].any() or events:
            yield window_columns | face_columns | statistics | {"role": _to_object_array(role)}


def _split_by_role(
    tracks: Tracks, all_events: Events, face_id: int, voice: np.ndarray | None
) -> Iterator[tuple[str | None, Exposure, list[Event]]]:
    """Partition one face's exposure and events into `ROLES`, unless `voice` is None."""
    face, events = select_face(tracks, face_id), all_events.of_face(face_id)
    exposure = add_movement_totals(Exposure.from_tracks(tracks, face_id), face)
    if voice is None:
        yield None, exposure, list(omit_unobserved_speech(events, face))
        return
    classifier = RoleClassifier(all_events, tracks, face_id, voice)
    row_roles = classifier.classify_times(exposure.time, exposure.seconds["mouth"] > 0)
    classified = [
        (classifier.classify_event(event), event)
        for event in events
        if event.trial_type != "speaking"
    ]
    for role in ROLES:
        role_events = [event for event_role, event in classified if event_role == role]
        yield role, exposure.select_rows(row_roles == role), role_events


def _compute_statistics(
    exposure: Exposure,
    events: list[Event],
    label_seconds: dict[str, np.ndarray],
    edges: np.ndarray,
    face_events: Events,
) -> dict[str, np.ndarray]:
    """Count each event in the window that contains its onset, so never twice at a boundary.

    `time_fraction` uses `face_events`, of every role, as an event may span a change of role.
    `label_seconds` has, for each label to count, the observed time that each row adds.
    """
    labels = list(label_seconds)
    totals, sum_rows = exposure.sum_windows(edges), exposure.make_window_sum(edges)
    count, duration, seconds, active = np.zeros((4, edges.shape[1], len(labels)))
    for column, label in enumerate(labels):
        timings = [(event.onset, event.duration) for event in events if event.trial_type == label]
        onsets, durations = np.reshape(timings, (-1, 2)).T
        first, last = np.searchsorted(onsets.round(4), edges.round(4))
        cumulative = np.concatenate([[0], durations.cumsum()])
        count[:, column], duration[:, column] = last - first, cumulative[last] - cumulative[first]
        weights = label_seconds[label]
        seconds[:, column] = sum_rows(weights)
        if labeled_events := face_events.of_kind(label):
            weights = weights * _compute_event_mask(exposure.time, labeled_events)
            active[:, column] = sum_rows(weights)
    window_ratios = compute_movement_ratios(totals) | {
        "perclos": (totals["closed"], totals["eyes"]),
        "mean_aperture": (totals["aperture"], totals["aperture_valid"]),
    }
    ratios = {name: (a[:, None], b[:, None]) for name, (a, b) in window_ratios.items()}
    ratios |= {"mean_duration": (duration, count), "time_fraction": (active, seconds)}
    return {
        "trial_type": np.array(labels, object),
        "count": np.where((seconds > 0) | (count > 0), count, np.nan),
        "seconds_observed": seconds.round(4),
        "per_minute": _compute_rounded_ratio(60 * count, seconds),
        **{name: _compute_rounded_ratio(*ratio) for name, ratio in ratios.items()},
        **{f"{name} weight": ratio[1] for name, ratio in ratios.items()},
    }


def _compute_event_mask(time: np.ndarray, events: Events) -> np.ndarray:
    """Return whether each of the sorted `time` is inside one of `events`."""
    mask = np.zeros(len(time), bool)
    spans = np.array([(event.onset, event.end) for event in events])
    for start, stop in np.searchsorted(time, spans - 1e-6).tolist():
        mask[start:stop] = True
    return mask


def _compute_rounded_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.round(compute_ratio(numerator, denominator), 4)


def _to_object_array(value: object) -> np.ndarray:
    return np.array(value, object)
