"""Training data: labeled tracks, their labeled intervals, and cross-validation folds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from mien.core.events import Event, Events
from mien.core.intervals import Interval
from mien.core.tracks import Tracks
from mien.events.classifier_features import (
    BASELINE_SECONDS,
    FeatureSet,
    TrackletFeatures,
    extract_features,
)
from mien.events.curves import find_runs
from mien.events.head_motion import MIN_MOTION_SECONDS

MAX_FOLDS = 5
# A gap between events is unlabeled if it exceeds both this duration and this many median gaps.
UNLABELED_GAP_SECONDS, UNLABELED_GAP_FACTOR = 20.0, 15
MARGIN_SECONDS = 0.5  # the time on each side of an event that is assumed to be labeled


@dataclass(frozen=True, eq=False)
class LabeledTrack:
    """One face's tracks and its manually coded events."""

    group: str  # the person, or else the file; cross-validation holds out whole groups
    tracks: Tracks
    events: Events
    labeled_intervals: Sequence[Interval]  # within these, a time without an event is a negative


@dataclass(frozen=True, eq=False)
class TrainingSegment:
    """The features and reference events of a contiguous part of a `LabeledTrack`."""

    group: str
    features: TrackletFeatures
    is_labeled: np.ndarray  # (samples,)
    events: Events

    def is_in_labeled_time(self, event: Event) -> bool:
        """Return whether the middle of `event` is at a labeled sample."""
        return _is_middle_in_mask(event, self.features.time, self.is_labeled)


def compute_max_gap(codings: Sequence[Events]) -> float:
    """Return the longest gap between events, in seconds, that counts as labeled in `codings`."""
    gaps = [gap for events in codings for gap in _compute_gaps(events) if gap > 0]
    if not gaps:
        return inf
    return max(UNLABELED_GAP_SECONDS, UNLABELED_GAP_FACTOR * float(np.median(gaps)))


def infer_labeled_intervals(
    events: Events, start: float, end: float, max_gap: float
) -> list[Interval]:
    """Return the intervals from `start` to `end`, excluding gaps longer than `max_gap` seconds."""
    intervals, interval_start, latest_end = [], start, start
    for event in (*events, Event(end, 0, "", 0, 0)):
        if event.onset - latest_end > max_gap:
            if latest_end > start:
                intervals.append(Interval(interval_start, latest_end + MARGIN_SECONDS))
            interval_start = event.onset - MARGIN_SECONDS
        latest_end = max(latest_end, event.end)
    if interval_start < end - MARGIN_SECONDS or interval_start <= start:
        intervals.append(Interval(interval_start, end))
    return intervals


def extract_segments(
    track: LabeledTrack, feature_groups: Sequence[str], feature_set: FeatureSet
) -> Iterator[TrainingSegment]:
    """Extract features for the labeled parts of `track`, with context for their baselines."""
    intervals = track.labeled_intervals
    for tracklet in track.tracks.stretches():
        has_context = _compute_interval_mask(tracklet.time, intervals, 2 * BASELINE_SECONDS)
        for start, stop in find_runs(has_context):
            if tracklet.time[stop - 1] - tracklet.time[start] < MIN_MOTION_SECONDS:
                continue
            features = extract_features(tracklet[start:stop], feature_groups, feature_set)
            time, is_valid = features.time, features.compute_valid_mask(feature_groups)
            is_labeled = _compute_interval_mask(time, intervals, 0) & is_valid
            if is_labeled.any():
                events = Events(e for e in track.events if _is_middle_in_mask(e, time, is_labeled))
                yield TrainingSegment(track.group, features, is_labeled, events)


def assign_folds(segments: Sequence[TrainingSegment]) -> list[np.ndarray]:
    """Return each segment's fold per sample: by group, or by labeled time if there is one group."""
    groups = sorted({segment.group for segment in segments})
    if len(groups) > 1:
        # Adjacent names are often one person's files, so they share a fold.
        fold_count = min(len(groups), MAX_FOLDS)
        folds = {group: index * fold_count // len(groups) for index, group in enumerate(groups)}
        return [np.full(len(segment.is_labeled), folds[segment.group]) for segment in segments]
    labeled_counts = np.cumsum(np.concatenate([segment.is_labeled for segment in segments]))
    by_time = (labeled_counts - 1).clip(0) * MAX_FOLDS // labeled_counts[-1]
    return np.split(by_time, np.cumsum([len(segment.is_labeled) for segment in segments])[:-1])


def _compute_gaps(events: Events) -> np.ndarray:
    ends = np.maximum.accumulate([event.end for event in events])
    return np.array([event.onset for event in events[1:]]) - ends[:-1]


def _compute_interval_mask(
    time: np.ndarray, intervals: Sequence[Interval], margin: float
) -> np.ndarray:
    mask = np.zeros(len(time), bool)
    for start, end, *_ in intervals:
        first = np.searchsorted(time, start - margin)
        mask[first : np.searchsorted(time, end + margin, "right")] = True
    return mask


def _is_middle_in_mask(event: Event, time: np.ndarray, mask: np.ndarray) -> bool:
    is_in_range = time[0] <= event.middle <= time[-1]
    return bool(is_in_range and mask[np.searchsorted(time, event.middle)])
