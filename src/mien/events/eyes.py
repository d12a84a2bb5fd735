"""Detect blinks and long eye closures from the openness of each eye."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mien.core.events import Detector, Event
from mien.core.pose import convert_pose_to_rotation
from mien.core.tracks import MIN_CONFIDENCE, Tracks
from mien.events.curves import (
    convert_evidence_to_score,
    fill_short_gaps,
    find_crossing_time,
    find_extrema,
    find_runs,
)

CLOSED_OPENNESS = 0.2  # PERCLOS counts eyes that are at least 80% closed
REOPENED_OPENNESS = 0.45  # a long closure lasts until the openness exceeds this
MAX_GAP_SECONDS = 0.11  # shorter gaps, such as the motion blur of a blink, are interpolated
# The eyes are unreliable if, within this radius, too many rows are missing, or the difference
# between the eyes changes by more than `MAX_MEAN_JUMP` per frame.
RELIABILITY_RADIUS_SECONDS, MAX_MISSING_FRACTION, MAX_MEAN_JUMP = 1.0, 0.5, 0.3
# A single eye has no second eye to expose its errors, so it needs an unoccluded face, and its blink
# must fall below `REOPENED_OPENNESS`.
MIN_SINGLE_EYE_CONFIDENCE = 0.75
# On a small moving face, blur and compression cause errors that last as long as a blink.
SMALL_FACE_PIXELS, MAX_SMALL_FACE_SPEED = 70, 0.15  # face sizes per second
# With the head lowered, low eyelids can hide open eyes: a closure then needs `CONTACT_OPENNESS`.
LOWERED_DEGREES, CONTACT_OPENNESS = 10.0, 0.05
MIN_DOWNWARD_GAZE_SECONDS = 0.6  # anything shorter is a blink
MAX_REOPENING_SECONDS = 0.2  # lids that stay narrow for longer after a closure are lowered
# Where `eye_closure` is known, it decides instead: its mean within this radius must reach this.
MIN_CLOSURE, CLOSURE_RADIUS_SECONDS = 0.5, 0.3
# A lowered head makes a downward gaze likely, so that minimum rises with its degrees.
CLOSURE_BY_LOWERING = (0, LOWERED_DEGREES), (MIN_CLOSURE, 0.72)

MIN_DIP_DEPTH = 0.08
MIN_PARTIAL_BLINK_SECONDS = 0.055  # at half depth; a shallow dip that is briefer is a lid twitch
MIN_REOPENING = 0.3  # oscillation below this openness belongs to one blink
EDGE_FRACTIONS = 0.92, 0.9  # the onset and end levels, from the minimum (0) to open (1)
CLOSING_SECONDS, REOPENING_SECONDS = 0.2, 0.35  # search range for the open level, from half depth

NOISE_RADIUS_SECONDS = 5
# Both eyes move together, so their difference estimates the error. A blink must exceed a multiple.
ASYMMETRY_FACTOR, ASYMMETRY_RADIUS_SECONDS = 2.5, 1.5
FULL_BLINK_DEPTH = 0.55  # deeper dips calibrate the openness of this person's closed eyes
PRIOR_DEPTH = 0.7  # the assumed blink depth, until deeper blinks are observed
SLOW_FRAME_SECONDS = 0.2  # halves the depth threshold: a low frame rate can miss the minimum
# Live, detection is skipped unless an eye's openness has risen by this much in this time.
ACTIVITY_OPENNESS, ACTIVITY_SECONDS = 0.14, 0.4
MAX_LATENCY_SECONDS = 0.14  # live, a blink is reported early if the next frame would come later


def combine_openness(tracklet: Tracks) -> np.ndarray:
    """Return the (rows,) openness of both eyes together, with NaN where it is unreliable."""
    time = tracklet.time
    rotation = convert_pose_to_rotation(np.nan_to_num(tracklet.pose))
    openness = _average_eyes(tracklet, rotation)
    if len(tracklet) < 3:
        return openness
    is_valid = ~np.isnan(openness)
    is_gap = fill_short_gaps(is_valid, time, MAX_GAP_SECONDS) & ~is_valid
    if is_gap.any():
        openness[is_gap] = np.interp(time[is_gap], time[is_valid], openness[is_valid])
    openness[_is_unreliable(tracklet, ~is_valid)] = np.nan
    openness[_is_downward_gaze(tracklet, openness, rotation)] = np.nan
    return openness


def find_observed_eyes(tracks: Tracks) -> np.ndarray:
    """Return the mask of the rows, of any face, in which a blink can be detected."""
    is_observed = np.zeros(len(tracks), bool)
    for rows in tracks.stretch_rows():
        is_observed[rows] = ~np.isnan(combine_openness(tracks[rows]))
    return is_observed


def _average_eyes(tracklet: Tracks, rotation: np.ndarray) -> np.ndarray:
    """Return the weighted mean openness. The far eye's weight falls as the head turns."""
    left_away_degrees = np.degrees(np.arcsin(rotation[:, 2, 0].clip(-1, 1)))  # at any roll
    weights = ((45 - left_away_degrees * [[1], [-1]]) / 25).clip(0.05, 1)
    openness = np.ascontiguousarray(tracklet.openness.T)  # (2, rows) is faster to sum over eyes
    weights[np.isnan(openness) | (tracklet.confidence < MIN_CONFIDENCE)] = 0
    with np.errstate(invalid="ignore"):
        return (weights * np.nan_to_num(openness)).sum(0) / weights.sum(0)


def _is_unreliable(tracklet: Tracks, is_missing: np.ndarray) -> np.ndarray:
    """Return the mask of rows where the openness is intermittent or inconsistent between eyes."""
    difference = tracklet.openness[:, 0] - tracklet.openness[:, 1]
    jumps = np.nan_to_num(np.abs(np.diff(difference, prepend=difference[0])))
    jumps = np.minimum(jumps, 2 * MAX_MEAN_JUMP)  # a wink causes a few large jumps
    mean_jump, missing_fraction = _compute_rolling_means(tracklet.time, jumps, is_missing)
    is_noisy, is_intermittent = mean_jump > MAX_MEAN_JUMP, missing_fraction > MAX_MISSING_FRACTION
    has_one_eye = np.logical_xor(*np.isnan(tracklet.openness).T)
    is_obscured = has_one_eye & (tracklet.confidence < MIN_SINGLE_EYE_CONFIDENCE)
    return is_noisy | is_intermittent | is_obscured | _is_small_and_moving(tracklet)


def _is_small_and_moving(tracklet: Tracks) -> np.ndarray:
    time, (x, y, size) = tracklet.time, tracklet.place.T
    is_small = size < SMALL_FACE_PIXELS
    if not is_small.any():
        return is_small
    speed = np.hypot(np.gradient(x, time), np.gradient(y, time)) / size.clip(1)
    (mean_speed,) = _compute_rolling_means(time, np.nan_to_num(speed))
    return is_small & (mean_speed > MAX_SMALL_FACE_SPEED)


def _compute_rolling_means(
    time: np.ndarray, *curves: np.ndarray, radius_seconds: float = RELIABILITY_RADIUS_SECONDS
) -> list[np.ndarray]:
    starts = np.searchsorted(time, time - radius_seconds)
    stops = np.searchsorted(time, time + radius_seconds)
    cumulative = (np.concatenate([[0], curve.cumsum()]) for curve in curves)
    return [(sums[stops] - sums[starts]) / (stops - starts) for sums in cumulative]


def _select_window(time: np.ndarray, center: float, radius_seconds: float) -> slice:
    return slice(*np.searchsorted(time, (center - radius_seconds, center + radius_seconds)))


def _is_downward_gaze(tracklet: Tracks, openness: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Return the mask of long intervals in which the lids are lowered with the gaze, not closed.

    Without `eye_closure`, those have a lowered head and nearly, but not fully, closed eyes.
    """
    time, mask = tracklet.time, np.zeros(len(tracklet), bool)
    is_narrow = openness < REOPENED_OPENNESS
    long_runs = [
        (start, stop)
        for start, stop in find_runs(is_narrow)
        if time[stop - 1] - time[start] > MIN_DOWNWARD_GAZE_SECONDS
    ]
    if not long_runs:
        return mask
    lowering = np.zeros(len(time))
    if not is_narrow.all():
        mean_down_axis = rotation[:, :, 1].mean(0, where=~is_narrow[:, None])
        lowering = np.degrees(np.arcsin((-rotation[:, :, 2] @ mean_down_axis).clip(-1, 1)))
    closure = tracklet.curve("eye_closure")
    for start, stop in long_runs:
        if not np.isnan(closure[start:stop]).all():
            min_closure = np.interp(lowering[start:stop].max(), *CLOSURE_BY_LOWERING)
            margin = closure[start:stop] - min_closure
            mask[start:stop] = _is_merely_lowered(time[start:stop], margin)
            continue
        rows = start + np.flatnonzero(lowering[start:stop] > LOWERED_DEGREES)
        if len(rows) > (stop - start) / 3:
            mask[start:stop] = np.median(openness[rows]) > CONTACT_OPENNESS
    return mask


def _is_merely_lowered(time: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """Return the rows of one interval of narrow lids that are not part of a closure.

    `margin` is the excess of `eye_closure` over its minimum.
    """
    if not (margin >= 0).any():
        return np.ones(len(time), bool)
    votes = np.where(np.isnan(margin), 0, margin)
    (mean_votes,) = _compute_rolling_means(time, votes, radius_seconds=CLOSURE_RADIUS_SECONDS)
    mask = mean_votes < 0
    for start, stop in find_runs(mask):  # the lids' descent and reopening belong to a closure
        max_seconds = MAX_REOPENING_SECONDS if stop == len(mask) else MIN_DOWNWARD_GAZE_SECONDS
        mask[start:stop] = time[stop - 1] - time[start] > max_seconds
    return mask


class ClosureRows(NamedTuple):
    """The row indices that delimit the phases of an eye closure."""

    open_before: int
    first_closed: int
    last_closed: int
    open_after: int


class Dip(NamedTuple):
    """A local minimum of the openness, with its flanks."""

    rows: ClosureRows
    minimum: float
    depth: float  # as a fraction of the surrounding openness
    width_seconds: float  # at half depth


@dataclass
class OpennessSegment:
    """An interval in which the combined openness is valid."""

    time: np.ndarray
    openness: np.ndarray
    eye_openness: np.ndarray  # (rows, 2): left and right

    def find_dips(self) -> Iterator[Dip]:
        """Yield every dip of at least `MIN_DIP_DEPTH`, of any duration."""
        openness = self.openness
        extrema = find_extrema(openness.clip(MIN_REOPENING), MIN_DIP_DEPTH)
        for before, extremum, after in zip(extrema, extrema[1:], extrema[2:], strict=False):
            if openness[extremum] > openness[before]:
                continue
            bottom = before + int(openness[before:after].argmin())
            minimum = openness[bottom]
            half_level = (minimum + min(openness[before], openness[after])) / 2
            left = bottom + 1 - int(np.argmax(openness[before : bottom + 1][::-1] >= half_level))
            right = bottom - 1 + int(np.argmax(openness[bottom : after + 1] >= half_level))
            first, last = self.find_open_before(left, before), self.find_open_after(right, after)
            open_level = min(max(openness[first], openness[last], 0.6), 1.1)
            depth = np.sqrt((openness[first] - minimum) * (openness[last] - minimum)) / open_level
            start = find_crossing_time(self.time, openness, half_level, left, before)
            end = find_crossing_time(self.time, openness, half_level, right, after)
            yield Dip(ClosureRows(first, bottom, bottom, last), minimum, depth, end - start)

    def find_open_before(self, row: int, min_row: int) -> int:
        """Return the row of maximum openness within `CLOSING_SECONDS` before `row`."""
        start = int(np.searchsorted(self.time, self.time[row] - CLOSING_SECONDS))
        start = max(min(start, row - 2), min_row)
        return start + int(self.openness[start : row + 1].argmax())

    def find_open_after(self, row: int, max_row: int) -> int:
        """Return the row of maximum openness within `REOPENING_SECONDS` after `row`."""
        stop = int(np.searchsorted(self.time, self.time[row] + REOPENING_SECONDS))
        stop = min(max(stop, row + 2), max_row)
        return row + int(self.openness[row : stop + 1].argmax())

    def compute_asymmetry(self, time: float) -> float:
        """Return half the interquartile range of the difference between the eyes near `time`."""
        left, right = self.eye_openness[_select_window(self.time, time, ASYMMETRY_RADIUS_SECONDS)].T
        difference = left - right
        difference = np.sort(difference[~np.isnan(difference)])
        count = len(difference)
        return float(difference[3 * count // 4] - difference[count // 4]) / 2 if count else 0

    def build_event(self, event_type: str, rows: ClosureRows, evidence: float) -> Event:
        """Return the event at `rows`, measured for both eyes together and for each eye."""
        onset, end = self._find_edge_times(self.openness, rows, *EDGE_FRACTIONS)
        closed_start, closed_end = self._find_edge_times(self.openness, rows, 0.1, 0.1)
        depth = _compute_depth(event_type, self.openness, rows)
        depths = [_compute_depth(event_type, eye, rows) for eye in self.eye_openness.T]
        durations = [np.nan, np.nan]
        for side, eye in enumerate(self.eye_openness.T):
            if depths[side] >= depth / 2:
                eye_onset, eye_end = self._find_edge_times(eye, rows, *EDGE_FRACTIONS)
                durations[side] = eye_end - eye_onset
        return Event(
            onset,
            end - onset,
            event_type,
            0,
            convert_evidence_to_score(float(evidence)),
            closing_time=closed_start - onset,
            shut_time=closed_end - closed_start,
            reopening_time=end - closed_end,
            depth=depth,
            depth_left=depths[0],
            depth_right=depths[1],
            duration_left=durations[0],
            duration_right=durations[1],
        )

    def _find_edge_times(
        self, curve: np.ndarray, rows: ClosureRows, start_fraction: float, end_fraction: float
    ) -> tuple[float, float]:
        """Return when `curve` crosses these fractions of the range from its minimum to open."""
        minimum = curve[rows.first_closed : rows.last_closed + 1].min()
        start_level = minimum + start_fraction * (curve[rows.open_before] - minimum)
        end_level = minimum + end_fraction * (curve[rows.open_after] - minimum)
        return (
            find_crossing_time(self.time, curve, start_level, rows.first_closed, rows.open_before),
            find_crossing_time(self.time, curve, end_level, rows.last_closed, rows.open_after),
        )


def _compute_depth(event_type: str, curve: np.ndarray, rows: ClosureRows) -> float:
    baseline = max(curve[rows.open_before], curve[rows.open_after]) if event_type == "blink" else 1
    minimum = curve[rows.open_before : rows.open_after + 1].min()
    return float(np.clip(1 - minimum / max(baseline, 1e-3), 0, 1))


@dataclass(frozen=True)
class EyeDetector(Detector):
    """Detects blinks and long closures. No event spans an interval with occluded eyes.

    Parameters
    ----------
    longest_blink_seconds : float
        Maximum duration of a `blink`. A longer closure is `eyes_closed`.
    share_of_usual_depth : float
        Minimum depth, as a fraction of the person's deepest nearby blinks, which glasses or a low
        camera can make shallow.
    usual_seconds : float
        Radius of the window that contains those nearby blinks.
    flickers_in_a_blink : float
        Minimum depth, as a multiple of the median change in openness between frames.
    longest_partial_blink_seconds : float
        Maximum duration of an incomplete blink. A longer one is a downward gaze or a squint.
    """

    longest_blink_seconds: float = 1.0
    share_of_usual_depth: float = 0.42
    usual_seconds: float = 20.0
    flickers_in_a_blink: float = 3.0
    longest_partial_blink_seconds: float = 0.38

    kinds = "blink", "eyes_closed"
    history_seconds = 20.0
    interval_seconds = 0.0
    settle_seconds = 0.06
    is_exclusive = True

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield the long closures, and the blinks that overlap none of them."""
        openness = combine_openness(stretch)
        for start, stop in find_runs(~np.isnan(openness)):
            if stop - start <= 2:
                continue
            rows = slice(start, stop)
            segment = OpennessSegment(stretch.time[rows], openness[rows], stretch.openness[rows])
            dips = list(segment.find_dips())
            closures = list(self._detect_closures(segment, dips))
            yield from closures
            for blink in self._detect_blinks(segment, dips):
                if not any(blink.overlap(closure) > 0 for closure in closures):
                    yield blink

    def is_stirring(self, recent: Tracks) -> bool:
        """Return whether an eye is reopening at the end of `recent`."""
        latest = recent.openness[np.searchsorted(recent.time, recent.time[-1] - ACTIVITY_SECONDS) :]
        return bool((latest[-1] - np.fmin.reduce(latest) > ACTIVITY_OPENNESS).any())

    def is_over(self, event: Event, recent: Tracks) -> bool:
        """Return whether `event` is final. It is not while it may be part of a long closure."""
        is_closed = combine_openness(recent[-1:])[0] < REOPENED_OPENNESS
        if is_closed and event.duration > self.longest_blink_seconds / 2:
            return False
        frame_seconds = float(np.ptp(recent.time[-2:]))
        delay = min(self.settle_seconds, MAX_LATENCY_SECONDS - frame_seconds)
        return bool(event.end <= recent.time[-1] - delay)

    def _compute_effective_depth(self, dip: Dip) -> float:
        """Return the depth of `dip`, attenuated if it lasts too long for a blink."""
        limits = self.longest_blink_seconds, self.longest_partial_blink_seconds
        max_seconds = np.interp(dip.minimum, (CLOSED_OPENNESS / 2, REOPENED_OPENNESS), limits)
        return float(dip.depth / np.hypot(1, (dip.width_seconds / max_seconds) ** 4))

    def _detect_closures(self, segment: OpennessSegment, dips: list[Dip]) -> Iterator[Event]:
        # With glasses or a low camera, closed eyes can measure above `CLOSED_OPENNESS`.
        full_blinks = [dip for dip in dips if self._compute_effective_depth(dip) > FULL_BLINK_DEPTH]
        threshold = CLOSED_OPENNESS
        if len(full_blinks) > 1:
            threshold = max(threshold, min(dip.minimum for dip in full_blinks) + MIN_DIP_DEPTH)
        for start, stop in find_runs(segment.openness < REOPENED_OPENNESS):
            closed = (start + np.flatnonzero(segment.openness[start:stop] < threshold)).tolist()
            closed_fraction = len(closed) / (stop - start)
            if closed_fraction > 0.3:
                first = segment.find_open_before(closed[0], 0)
                last = segment.find_open_after(closed[-1], len(segment.time) - 1)
                rows = ClosureRows(first, closed[0], closed[-1], last)
                event = segment.build_event("eyes_closed", rows, 1.5 * closed_fraction + 0.55)
                if event.duration > self.longest_blink_seconds:
                    yield event

    def _detect_blinks(self, segment: OpennessSegment, dips: list[Dip]) -> Iterator[Event]:
        times = segment.time[[dip.rows.first_closed for dip in dips]]
        depths = np.array([self._compute_effective_depth(dip) for dip in dips])
        steps = np.abs(np.diff(segment.openness, append=segment.openness[-2]))
        for dip, time, depth in zip(dips, times.tolist(), depths.tolist(), strict=True):
            has_one_eye = np.isnan(segment.eye_openness[dip.rows.first_closed]).any()
            is_twitch = dip.width_seconds < MIN_PARTIAL_BLINK_SECONDS
            if (has_one_eye or is_twitch) and dip.minimum > REOPENED_OPENNESS:
                continue
            nearby_depths = depths[_select_window(times, time, self.usual_seconds)]
            deepest = np.sort(np.append(nearby_depths, PRIOR_DEPTH))[-3:]
            full_depth = deepest[deepest >= deepest[-1] / 2].mean()
            nearby_steps = steps[_select_window(segment.time, time, NOISE_RADIUS_SECONDS)]
            noise_depth = self.flickers_in_a_blink * float(np.median(nearby_steps))
            threshold = np.hypot(self.share_of_usual_depth * full_depth, noise_depth)
            threshold = np.hypot(threshold, ASYMMETRY_FACTOR * segment.compute_asymmetry(time))
            first, last = dip.rows.open_before, dip.rows.open_after
            frame_seconds = (segment.time[last] - segment.time[first]) / (last - first)
            threshold /= 1 + frame_seconds / SLOW_FRAME_SECONDS
            event = segment.build_event("blink", dip.rows, depth / threshold)
            if event.duration <= self.longest_blink_seconds:
                yield event
