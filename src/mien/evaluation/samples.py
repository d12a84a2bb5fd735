"""Build the samples of a comparison: which faces, and which of their time, to score."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from mien.core.errors import MienError
from mien.core.events import Events, replace_columns
from mien.core.intervals import Interval, intersect_intervals, merge_intervals
from mien.core.summary import TrainingRecord
from mien.core.tracks import NO_FACE
from mien.evaluation.agreement import Sample
from mien.evaluation.metrics import select_events
from mien.storage.analysis import Analysis


@dataclass(frozen=True)
class RecordingContext:
    """What a comparison needs of a result besides its events. It does not hold the tracks."""

    name: str = ""  # empty unless the recording is part of a study
    people: Mapping[int, str] = field(default_factory=dict)  # the faces that have names
    tracked: Mapping[int, list[Interval]] | None = None  # by face id; None if there are no tracks
    training: TrainingRecord | None = None

    @classmethod
    def from_result(cls, result: Analysis, name: str = "") -> Self:
        """Collect the names, the tracked intervals and the training intervals of `result`."""
        tracks, summary = result.tracks, result.summary_record
        tracked: dict[int, list[Interval]] = {}
        for rows in tracks.stretch_rows():
            time = tracks.time[rows]
            step = np.median(np.diff(time)) if len(rows) > 1 else summary.frame_duration
            # A frame lasts until the next. The first also stands for the time before it.
            start = time[0] if time[0] > max(tracks.time[0], 0) else min(time[0], 0)
            interval = Interval(round(float(start), 4), round(float(time[-1] + step), 4))
            tracked.setdefault(int(tracks.face_id[rows[0]]), []).append(interval)
        tracked = {face_id: merge_intervals(tracked[face_id]) for face_id in sorted(tracked)}
        people = {key: person.name for key, person in tracks.people.items() if person.name}
        return cls(name, people, tracked, summary.training)

    def build_sample(
        self, face_id: int, predicted: Events, reference: Events, intervals: Sequence[Interval]
    ) -> Sample:
        """Restrict `intervals` to the face's tracked time and, for taught types, held-out time."""
        observed = list(intervals)
        if self.tracked is not None:
            observed = intersect_intervals(intervals, self.tracked.get(face_id, ()))
        observed_ids = {*map(id, select_events(reference, observed))}
        unobserved = [e for e in select_events(reference, intervals) if id(e) not in observed_ids]
        held_out = {}
        if self.training and self.training.intervals:
            remainder = observed
            for start, end in self.training.intervals:
                remainder = [p for item in remainder for p in item.subtract(Interval(start, end))]
            held_out = dict.fromkeys(self.training.kinds, remainder)
        person = self.people.get(face_id) or f"{self.name}/face{face_id}".lstrip("/")
        return Sample(predicted, reference, observed, self.name, person, unobserved, held_out)


def build_samples(
    context: RecordingContext,
    predicted: Events,
    reference: Events,
    intervals: Sequence[Interval],
    face_id: int | None,
    coded_ids: Collection[int],
) -> Iterator[Sample]:
    """Yield a sample per face. `coded_ids`, unless empty, are the only faces that were coded.

    Faces are matched by id if all events have one. Otherwise `face_id`, or the only face, is used.
    """
    face_ids = {event.face_id for events in (predicted, reference) for event in events}
    if face_id is not None:
        if context.tracked is not None and face_id not in context.tracked:
            raise MienError(f"there is no face {face_id}; the faces are {list(context.tracked)}")
        selected = [face_id]
    elif NO_FACE in face_ids:
        selected = sorted(face_ids - {NO_FACE} or context.tracked or [0])
        if len(selected) > 1 and face_ids != {NO_FACE}:
            problem = f"there are events of faces {selected}"
            raise MienError(f"{problem}; say which one was coded with --face")
        selected = selected[:1]
    else:
        selected = sorted(coded_ids or face_ids | {*(context.tracked or ())} or [0])
    for selected_id in selected:
        face_predicted, face_reference = (
            Events(
                replace_columns(event, face_id=selected_id) if event.face_id == NO_FACE else event
                for event in events
                if event.face_id in (selected_id, NO_FACE)
            )
            for events in (predicted, reference)
        )
        face_intervals = [item for item in intervals if item.face_id in (None, selected_id)]
        face_intervals = merge_intervals(Interval(*item[:2]) for item in face_intervals)
        yield context.build_sample(selected_id, face_predicted, face_reference, face_intervals)
