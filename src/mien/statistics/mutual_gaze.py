"""Mutual gaze: the intervals in which two people look at each other."""

from collections import defaultdict
from itertools import combinations
from math import nan

import numpy as np

from mien.core.events import Event, Events
from mien.core.intervals import Interval, intersect_intervals
from mien.core.tracks import Tracks
from mien.events.gaze import has_known_direction

MUTUAL_GAZE = "mutual_gaze"


def find_mutual_gaze(events: Events, tracks: Tracks) -> Events:
    """Return each overlap of two faces' looks at each other, as one event for each of the two."""
    face_ids = {tracks.person_columns(key)["person"]: key for key in tracks.face_ids}
    looks = defaultdict[tuple[int, int], list[Interval]](list)
    for event in events.of_kind("look_at_person").kept:
        if event.target in face_ids:
            looks[event.face_id, face_ids[event.target]].append(Interval(event.onset, event.end))
    return Events(
        Event(overlap.start, overlap.duration, MUTUAL_GAZE, face_id, nan)
        for pair in combinations(sorted({key for key, _ in looks}), 2)
        for overlap in intersect_intervals(looks[pair], looks[pair[1], pair[0]])
        for face_id in pair
    )


def find_observed_rows(tracks: Tracks) -> np.ndarray:
    """Return the mask of rows in which the directions of this face and of another are known."""
    is_known = np.zeros(len(tracks), bool)
    if len(tracks.face_ids) < 2:
        return is_known
    for rows in tracks.stretch_rows():
        is_known[rows] = has_known_direction(tracks[rows]) & ~np.isnan(tracks.place[rows, 0])
    frames, counts = np.unique(tracks.frame[is_known], return_counts=True)
    return is_known & np.isin(tracks.frame, frames[counts > 1])
