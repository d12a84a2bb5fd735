"""Test whether one person's events follow another's more often than chance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LAG_SECONDS = 1.0
SHIFT_COUNT, POOLED_DRAW_COUNT = 199, 1999
RESPONSE_EDGES = np.linspace(-3, 3, 25)  # the bins of the response curve, in lags
MIN_OBSERVED_FRACTION = 0.8  # of the lag; leader events with less follower exposure are excluded
COOCCURRENCE_COLUMNS = (
    *("input", "leader", "follower", "leader_kind", "follower_kind", "lag"),
    *("events", "followed", "share", "chance", "p", "note"),
)


@dataclass(frozen=True)
class Timeline:
    """One person's onsets of the two event types, and their cumulative observed time."""

    person: str
    leader_onsets: np.ndarray
    follower_onsets: np.ndarray
    time: np.ndarray
    observed_seconds: np.ndarray  # cumulative, at each `time`

    def to_observed_time(self, time: np.ndarray) -> np.ndarray:
        """Return the cumulative observed seconds at each `time`."""
        return np.interp(time, self.time, self.observed_seconds)


@dataclass(frozen=True)
class Trial:
    """The leader's events in one session, as windows in the follower's observed time."""

    starts: np.ndarray
    ends: np.ndarray
    onsets: np.ndarray  # the follower's
    seconds: float  # for which the follower was observed

    @classmethod
    def from_timelines(cls, leader: Timeline, follower: Timeline, lag: float) -> Trial:
        """Keep the leader's events after which the follower was observed."""
        starts = follower.to_observed_time(leader.leader_onsets)
        ends = follower.to_observed_time(leader.leader_onsets + lag)
        is_observed = ends - starts >= MIN_OBSERVED_FRACTION * lag
        onsets = follower.to_observed_time(follower.follower_onsets)
        return cls(starts[is_observed], ends[is_observed], onsets, follower.observed_seconds[-1])

    def count_followed(self, shift: float) -> int:
        """Count the windows with an onset, after a circular `shift` of the onsets in seconds."""
        onsets = np.sort((self.onsets + shift) % (self.seconds + 1e-9))
        stops = np.searchsorted(onsets, self.ends, "right")
        return int((stops > np.searchsorted(onsets, self.starts)).sum())


def measure_cooccurrence(
    trials: Sequence[Trial], lag: float
) -> tuple[int, int, float, float, float, str | None]:
    """Return the columns of `COOCCURRENCE_COLUMNS` from `events` on, pooled over `trials`.

    The null distribution comes from circular shifts of the follower's observed time, which preserve
    the intervals between their events. Each trial is shifted independently.
    """
    trials = [trial for trial in trials if len(trial.starts)]
    if not trials:
        return 0, 0, np.nan, np.nan, np.nan, "the leader has no event with the follower in view"
    count = sum(len(trial.starts) for trial in trials)
    observed = sum(trial.count_followed(0) for trial in trials)
    if len(trials) > 1:
        rng, null_counts = np.random.default_rng(0), np.zeros(POOLED_DRAW_COUNT)
        for trial in trials:
            shifts = np.linspace(0, trial.seconds, SHIFT_COUNT, endpoint=False)
            null_counts += rng.choice([*map(trial.count_followed, shifts)], POOLED_DRAW_COUNT)
        effective_count: float = POOLED_DRAW_COUNT
    elif (seconds := trials[0].seconds) < 4 * lag:
        note = "the follower is in view for under 4 lags; pool trials with --by"
        return count, observed, observed / count, np.nan, np.nan, note
    else:
        shifts = np.linspace(lag, seconds - lag, SHIFT_COUNT)
        null_counts = np.array([*map(trials[0].count_followed, shifts)], float)
        # A short recording has few shifts that differ by a full lag, which bounds p from below.
        effective_count = min(SHIFT_COUNT, (seconds - 2 * lag) / lag)
    p = (1 + effective_count * np.mean(null_counts >= observed)) / (1 + effective_count)
    return count, observed, observed / count, float(null_counts.mean() / count), float(p), None


def measure_response(leader: Timeline, follower: Timeline, lag: float) -> np.ndarray:
    """Return the follower's onset counts and observed seconds, (2, bins), around leader onsets."""
    edges = leader.leader_onsets[:, None] + lag * RESPONSE_EDGES
    cumulative = np.searchsorted(follower.follower_onsets, edges), follower.to_observed_time(edges)
    return np.diff(cumulative).sum(1)
