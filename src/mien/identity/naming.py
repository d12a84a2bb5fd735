"""Assign a list of names to a recording's faces, by their layout or their order of appearance."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mien.core.tracks import Tracks
from mien.identity.people import attach_people, compute_median_positions

MIN_GAP = 0.4  # face sizes; below this, the order of two neighbors is ambiguous
MIN_LINE_GAP = 1.0  # face sizes, between two rows or two columns
MIN_APPEARANCE_GAP_SECONDS = 0.5


class _AmbiguousOrderError(Exception):
    """The faces have no clear order. The message gives the cause."""


def assign_names(
    tracks: Tracks, names: Sequence[str], person_count: int | None, order: str = "position"
) -> tuple[Tracks, str | None]:
    """Assign `names` in `order`, and return any warning. If that is ambiguous, assign none."""
    face_ids, warning = tracks.face_ids, None
    try:
        if person_count and len(face_ids) != person_count:
            problem = f"found {len(face_ids)} face(s), where {person_count} were expected"
            raise _AmbiguousOrderError(problem)
        if len(names) > 1 and order == "appearance":
            face_ids = _sort_by_appearance(tracks)
        elif len(names) > 1:
            face_ids, warning = _sort_by_layout(compute_median_positions(tracks), order)
    except _AmbiguousOrderError as error:
        advice = "; nobody was named, so name them in mien review" if names else ""
        return attach_people(tracks, {}), f"{error}{advice}"
    return attach_people(tracks, dict(zip(face_ids, names, strict=False))), warning


def _sort_by_appearance(tracks: Tracks) -> list[int]:
    starts = sorted((tracks.time[np.argmax(tracks.face_id == key)], key) for key in tracks.face_ids)
    for (first_start, first), (second_start, second) in pairwise(starts):
        if second_start - first_start < MIN_APPEARANCE_GAP_SECONDS:
            problem = f"faces {first} and {second} both appear at {first_start:.1f} s"
            raise _AmbiguousOrderError(problem)
    return [face_id for _, face_id in starts]


def _sort_by_layout(positions: dict[int, np.ndarray], order: str) -> tuple[list[int], str | None]:
    """Return the face ids in `order`, and a warning if "position" had to mean by rows."""
    if np.isnan(np.array(list(positions.values()))).any():
        problem = "the input has no face positions, so there is no left-to-right order"
        raise _AmbiguousOrderError(problem)
    if order != "position":
        return _sort_grid(positions, line_axis=int(order == "rows")), None
    try:
        return _sort_line(positions, axis=0), None
    except _AmbiguousOrderError:
        warning = "faces share a column, so they were named by rows, from the top left"
        return _sort_grid(positions, line_axis=1), warning


def _sort_grid(positions: dict[int, np.ndarray], line_axis: int) -> list[int]:
    """Split the faces into lines along `line_axis`, 1 for rows, and sort within each line."""
    face_ids = sorted(positions, key=lambda face_id: positions[face_id][line_axis])
    lines = [{face_ids[0]: positions[face_ids[0]]}]
    for previous, face_id in pairwise(face_ids):
        gap, size = positions[face_id] - positions[previous], positions[face_id][2]
        if gap[line_axis] >= MIN_LINE_GAP * min(size, positions[previous][2]):
            lines.append({})
        lines[-1][face_id] = positions[face_id]
    return [face_id for line in lines for face_id in _sort_line(line, 1 - line_axis)]


def _sort_line(positions: dict[int, np.ndarray], axis: int) -> list[int]:
    face_ids = sorted(positions, key=lambda face_id: positions[face_id][axis])
    for first, second in pairwise(face_ids):
        gap, min_gap = (positions[second] - positions[first])[axis], MIN_GAP * positions[second][2]
        if gap < min_gap:
            raise _AmbiguousOrderError(
                f"faces {first} and {second} are about as {('far to the left', 'high')[axis]}: "
                f"their median {'xy'[axis]} differs by {gap:.0f} px, below the minimum of "
                f"{min_gap:.0f} px (see --name-order and --portraits)"
            )
    return face_ids
