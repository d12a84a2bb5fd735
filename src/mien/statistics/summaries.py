"""Per-face statistics: the time each signal was observed, data quality, counts and rates."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec import structs

from mien.core.events import EVENT_TYPES, Event, Events, get_event_type
from mien.core.intervals import Interval
from mien.core.pose import compute_local_rotation_steps
from mien.core.signals import SIGNALS, list_regions
from mien.core.summary import FaceSummary, Summary
from mien.core.tracks import Tracks
from mien.events.curves import get_visible_curve
from mien.events.eyes import CLOSED_OPENNESS, combine_openness
from mien.events.gaze import has_known_direction
from mien.events.head_motion import has_measurable_motion
from mien.events.looks import has_lens_reference, has_target

Quality = dict[str, float | None]
type RegionGetter = Callable[[str], str]  # from a label to the region of its exposure

# docs/benchmarks/teaching.md gives the measurements behind these limits.
MIN_OBSERVED_SECONDS = 30.0
MIN_OBSERVED_FRACTION = 0.5
MIN_FACE_PIXELS = 45
MIN_FRAME_RATE = 9.5
MAX_YAW_DEGREES = 50
MAX_POSE_NOISE_DEGREES = 0.6
MAX_OPENNESS_NOISE = 0.1
MAX_NOISE_ROWS = 20_000  # sufficient for a stable median
_MAD_TO_SIGMA = 1.4826  # for a normal distribution


def get_default_region(label: str) -> str:
    """Return the region in which the built-in detector of `label` searches."""
    return get_event_type(label).region


@dataclass(frozen=True)
class Exposure:
    """The `seconds` that each row adds to each region's observed time, and to three other totals.

    These are "closed", "aperture_valid", and "aperture", which is weighted by the aperture.
    """

    time: np.ndarray
    seconds: dict[str, np.ndarray]

    @classmethod
    def from_tracks(cls, tracks: Tracks, face_id: int) -> Self:
        """Compute the exposure of one face. `tracks` must include the faces that it can look at."""
        face = select_face(tracks, face_id)
        names = [*list_regions(), "closed", "aperture", "aperture_valid"]
        seconds = {name: np.zeros(len(face)) for name in names}
        for rows in map(_convert_to_slice, face.stretch_rows()):
            tracklet = face[rows]
            steps = np.gradient(tracklet.time) if len(tracklet) > 1 else np.zeros(1)
            for name, weights in _compute_row_weights(tracklet).items():
                seconds[name][rows] = steps * weights
        seconds["partner"] = seconds["gaze"] * has_target(tracks, face_id)
        seconds["camera"] = seconds["gaze"] * has_lens_reference(tracks)
        return cls(face.time, seconds)

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the exposure of `rows` only."""
        seconds = {name: values[rows] for name, values in self.seconds.items()}
        return type(self)(self.time[rows], seconds)

    def find_checked_rows(self, checked: Iterable[Interval], face_id: int) -> np.ndarray:
        """Return a mask of the rows in the `checked` intervals that apply to `face_id`."""
        is_checked, time = np.zeros(len(self.time), bool), self.time.round(4)
        for interval in checked:
            if interval.face_id in (None, face_id):
                is_checked[slice(*time.searchsorted(np.round(interval[:2], 4)))] = True
        return is_checked

    def sum_windows(self, edges: np.ndarray) -> dict[str, np.ndarray]:
        """Sum over half-open windows. `edges` has shape (2, window_count): starts and ends."""
        sum_rows = self.make_window_sum(edges)
        return {name: sum_rows(values) for name, values in self.seconds.items()}

    def make_window_sum(self, edges: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from (rows,) values to their sums over the windows `edges`."""
        row_edges = np.searchsorted(self.time.round(4), edges.round(4))
        starts = np.unique(row_edges[row_edges < len(self.time)])
        first, last = starts.searchsorted(row_edges)

        def sum_rows(values: np.ndarray) -> np.ndarray:
            cumulative = np.concatenate([[0], np.add.reduceat(values, starts).cumsum()])
            return cumulative[last] - cumulative[first]

        return sum_rows


def select_face(tracks: Tracks, face_id: int) -> Tracks:
    """Like `Tracks.of_face`, but the result shares memory with `tracks` where it can."""
    return tracks[_convert_to_slice(np.flatnonzero(tracks.face_id == face_id))]


def _convert_to_slice(rows: np.ndarray) -> slice | np.ndarray:
    """Return the ascending `rows` as a slice if they are contiguous, which avoids a copy."""
    is_contiguous = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
    return slice(rows[0], rows[-1] + 1) if is_contiguous else rows


def _compute_row_weights(tracklet: Tracks) -> dict[str, np.ndarray]:
    """Return each row's weight in each total of `Exposure`."""
    openness = combine_openness(tracklet)
    left, right = tracklet.curve("aperture_left"), tracklet.curve("aperture_right")
    aperture = (np.fmax(left, right) + np.fmin(left, right)) / 2  # one eye's, if the other is NaN
    aperture_valid = ~np.isnan(openness + aperture)
    observed: dict[str, np.ndarray] = {}
    for name, signal in SIGNALS.items():
        if region := signal.exposure:
            is_visible = ~np.isnan(get_visible_curve(tracklet, name))
            observed[region] = observed.get(region, False) | is_visible
    return {
        "face": np.ones(len(tracklet)),
        "head": has_measurable_motion(tracklet),
        "eyes": ~np.isnan(openness),
        **observed,
        "gaze": has_known_direction(tracklet),
        "closed": openness <= CLOSED_OPENNESS,
        "aperture": np.where(aperture_valid, aperture, 0),
        "aperture_valid": aperture_valid,
    }


def measure_quality(tracks: Tracks, face_id: int, seconds: Mapping[str, float]) -> Quality:
    """Measure one face's data quality, given each region's observed `seconds`. NaN becomes None."""
    face = tracks.of_face(face_id)
    steps = np.diff(face.time)
    frame_steps = steps[np.diff(face.stretch) == 0]
    frame_seconds = float(frame_steps.mean()) if frame_steps.any() else np.nan
    duration = float(tracks.time[-1] - tracks.time[0]) + frame_seconds
    sample = face[max((len(face) - MAX_NOISE_ROWS) // 2, 0) :][:MAX_NOISE_ROWS]
    pose_acceleration = np.diff(compute_local_rotation_steps(sample.pose)[1:, :2], axis=0)
    return {
        "face_pixels": _round_or_none(_compute_median(face.place[:, 2]), 0),
        "frame_rate": _round_or_none(1 / frame_seconds, 1),
        "share_head_seen": _round_or_none(np.minimum(seconds["head"] / duration, 1), 3),
        "share_eyes_seen": _round_or_none(np.minimum(seconds["eyes"] / duration, 1), 3),
        "side_on_degrees": _round_or_none(_compute_median(np.abs(face.curve("yaw"))), 0),
        "pose_noise_degrees": _round_or_none(_estimate_noise(pose_acceleration), 3),
        "openness_noise": _round_or_none(_estimate_noise(np.diff(sample.openness, 2, axis=0)), 3),
    }


def list_quality_flags(quality: Quality, seconds: Mapping[str, float]) -> list[str]:
    """Return a warning for each quality limit that is exceeded. The text is stored in results."""
    values = {name: np.nan if value is None else value for name, value in quality.items()}
    flags = []
    if seconds["face"] < MIN_OBSERVED_SECONDS:
        flags.append(f"seen for only {seconds['face']:.0f} s: rates are rough")
    for region, events in (("head", "gestures"), ("eyes", "blinks")):
        ratio = values[f"share_{region}_seen"]
        if seconds[region] == 0:
            flags.append(f"{region} never seen: no {events} could be found")
        elif ratio < MIN_OBSERVED_FRACTION:
            flags.append(f"{region} seen {ratio:.0%} of the time: counts of {events} are too low")
    if values["face_pixels"] < MIN_FACE_PIXELS:
        flags.append(f"face of {values['face_pixels']:.0f} pixels: blinks and speech are unsure")
    if values["frame_rate"] < MIN_FRAME_RATE:
        flags.append(f"{values['frame_rate']:.0f} frames a second: quick events are missed")
    if values["side_on_degrees"] > MAX_YAW_DEGREES:
        flags.append(f"{values['side_on_degrees']:.0f} degrees side-on: amplitudes read low")
    if values["pose_noise_degrees"] > MAX_POSE_NOISE_DEGREES:
        flags.append("noisy pose: small gestures are unsure")
    if values["openness_noise"] > MAX_OPENNESS_NOISE:
        flags.append("noisy eyes: blinks are unsure")
    return flags


def _round_or_none(value: float, digits: int) -> float | None:
    return None if np.isnan(value) else round(float(value), digits)


def _compute_median(values: np.ndarray) -> float:
    valid = values[~np.isnan(values)]
    return float(np.median(valid)) if len(valid) else np.nan


def _estimate_noise(second_differences: np.ndarray) -> float:
    """Estimate white noise from second differences, whose variance is six times the noise's."""
    return _MAD_TO_SIGMA * _compute_median(np.abs(second_differences)) / np.sqrt(6)


def summarize_faces(
    tracks: Tracks,
    events: Events,
    event_types: Iterable[str] = EVENT_TYPES,
    get_region: RegionGetter = get_default_region,
) -> list[FaceSummary]:
    """Summarize each face, with counts for `event_types` and for every other label in `events`."""
    faces = []
    for face_id in tracks.face_ids:
        exposure = Exposure.from_tracks(tracks, face_id)
        totals = {name: float(seconds.sum()) for name, seconds in exposure.seconds.items()}
        seconds = {region: round(totals[region], 3) for region in list_regions()}
        perclos = round(totals["closed"] / totals["eyes"], 4) if totals["eyes"] else None
        quality = measure_quality(tracks, face_id, totals)
        flags = list_quality_flags(quality, totals)
        face = FaceSummary(face_id, "", None, None, seconds, perclos, quality, flags)
        faces.append(update_person(face, tracks))
    return recount_events(faces, omit_unobserved_speech(events, tracks), event_types, get_region)


def omit_unobserved_speech(events: Events, tracks: Tracks) -> Events:
    """Omit unreviewed speech during which the mouth was never visible: it has no exposure."""
    if "mouth_open" not in tracks.curves:  # the speech is from another detector
        return events
    is_visible = ~np.isnan(get_visible_curve(tracks, "mouth_open"))
    face_ids = {event.face_id for event in events if event.trial_type == "speaking"}
    times = {key: tracks.time[is_visible & (tracks.face_id == key)] for key in face_ids}

    def is_counted(event: Event) -> bool:
        if event.trial_type != "speaking" or event.review:
            return True
        time = times[event.face_id]
        return bool(time.searchsorted(event.onset) < time.searchsorted(event.end, "right"))

    return Events(filter(is_counted, events))


def recount_events(
    faces: list[FaceSummary], events: Events, event_types: Iterable[str], get_region: RegionGetter
) -> list[FaceSummary]:
    """Return `faces` with updated counts and rates. It is fast, because it needs no tracks.

    A rate is None if its region was never observed, or if its label is not in `event_types`: only
    the checked intervals give the exposure of such a label.
    """
    event_types = [*event_types]
    labels = list(dict.fromkeys([*event_types, *sorted({event.trial_type for event in events})]))
    event_counts = Counter((event.face_id, event.trial_type) for event in events)
    updated = []
    for face in faces:
        counts = {label: event_counts[face.face_id, label] for label in labels}
        rates = {}
        for label, count in counts.items():
            seconds = face.observed_seconds.get(get_region(label))
            rates[label] = (
                round(60 * count / seconds, 2) if seconds and label in event_types else None
            )
        updated.append(structs.replace(face, counts=counts, per_minute=rates))
    return updated


def update_person(face: FaceSummary, tracks: Tracks) -> FaceSummary:
    """Return `face` with the name and the median position that `tracks` give it."""
    person, x, y = tracks.person_columns(face.face_id).values()
    return structs.replace(face, person=person, usual_x=x, usual_y=y)


def update_totals(summary: Summary, tracks: Tracks, events: Events) -> Summary:
    """Return `summary` with its frame count, time range and faces computed from scratch."""
    return structs.replace(
        summary,
        frames=int(tracks.frame.max() - tracks.frame.min()) + 1,
        start=round(float(tracks.time[0]), 4),
        end=round(float(tracks.time[-1]), 4),
        faces=summarize_faces(tracks, events, summary.kinds, summary.get_region),
    )
