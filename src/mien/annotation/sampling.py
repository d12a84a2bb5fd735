"""Random samples of intervals to check. The fields of the structs are the keys of `sample.json`."""

import random
from collections.abc import Callable, Iterator
from operator import attrgetter

import numpy as np
from msgspec import Struct

from mien.annotation.anchors import FaceLocator
from mien.annotation.log import Anchor
from mien.core.errors import MienError
from mien.core.intervals import Interval

FORMAT_VERSION = 1
MIN_TRACKED_SECONDS = 0.5  # an interval with less of its face is not sampled
MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 1, 3600


class SampleDesign(Struct, frozen=True):
    """The `percent` of all intervals to draw, their length in `seconds`, and the random `seed`."""

    percent: float
    seconds: float
    seed: int

    def __post_init__(self) -> None:
        if not 0 < self.percent <= 100:
            raise MienError(f"the sample must be above 0 and at most 100%, not {self.percent:g}")
        if not MIN_INTERVAL_SECONDS <= self.seconds <= MAX_INTERVAL_SECONDS:
            limits = f"{MIN_INTERVAL_SECONDS} to {MAX_INTERVAL_SECONDS} s"
            raise MienError(f"a sampled interval must last {limits}, not {self.seconds:g}")


class SampledInterval(Struct, frozen=True):
    """An interval of the face at the anchors `face`, which are from the analysis `analysis`."""

    start: float
    end: float
    face: list[Anchor]
    analysis: str


class Sample(Struct, frozen=True):
    """One recording's part of a study's sample."""

    format_version: int
    recording: str  # `Summary.recording_key`
    design: SampleDesign
    intervals: list[SampledInterval]


def rank_intervals(
    locator: FaceLocator, face_id: int, frame_seconds: float, seconds: float, seed: str
) -> Iterator[tuple[float, Interval]]:
    """Divide a face's tracked time into intervals of `seconds`, and yield each with a priority.

    Each priority is uniform on [0, 1), and those of one face are evenly spaced. Selecting the
    lowest priorities of a study is therefore a sample that is stratified by recording and person.
    """
    times, intervals = locator.get_times(face_id), []
    cells, first_rows, row_counts = np.unique(
        times // seconds, return_index=True, return_counts=True
    )
    for cell, first_row, row_count in zip(cells, first_rows, row_counts, strict=True):
        if row_count * frame_seconds >= MIN_TRACKED_SECONDS:
            start = max(cell * seconds, times[first_row] - frame_seconds, 0)
            end = min((cell + 1) * seconds, times[first_row + row_count - 1] + frame_seconds)
            intervals.append(Interval(round(float(start), 3), round(float(end), 3), face_id))
    generator = random.Random(f"{seed} {face_id}")  # `random()` is stable across Python versions
    offset = generator.random()
    for rank, interval in enumerate(sorted(intervals, key=lambda _: generator.random())):
        yield (rank + offset) / len(intervals), interval


def locate_intervals(
    sample: Sample, locator: FaceLocator, has_tracks_of: Callable[[str], bool]
) -> list[Interval]:
    """Return the intervals of `sample` with their current face ids, by face and then by time.

    An interval of a discarded face is omitted. One that a split divides is given for both faces.
    """
    intervals = {
        Interval(item.start, item.end, face_id)
        for item in sample.intervals
        for face_id in locator.count_faces(item.face, has_tracks_of(item.analysis))
    }
    return sorted(intervals, key=attrgetter("face_id", "start", "end"))
