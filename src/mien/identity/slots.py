"""Assign face ids by position alone, where a tracker's ids are slots reused between people."""

from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from mien.core.tracks import NO_FACE, Tracks, number_tracklets

# Distances are in face sizes, and speeds in face sizes per second of elapsed time. Two people
# side by side are typically more than 1.5 apart.
MAX_STEP, MAX_STEP_SPEED = 0.5, 5.0  # between consecutive rows of a tracklet
MATCH_RADIUS, MATCH_RADIUS_SPEED, MAX_MATCH_RADIUS = 0.75, 2.0, 1.5  # around a lost face
MIN_PERSON_SECONDS = 0.3  # a shorter face is a false positive, unless there is no other


@dataclass
class _Cluster:
    tracklets: list[np.ndarray] = field(default_factory=list)  # the row indices of each
    position_sum: np.ndarray = field(default_factory=lambda: np.zeros(3))
    row_count: int = 0

    def add_tracklet(self, rows: np.ndarray, positions: np.ndarray) -> None:
        self.tracklets.append(rows)
        self.position_sum += positions[rows].sum(0)
        self.row_count += len(rows)

    def compute_duration(self, time: np.ndarray) -> float:
        return sum(time[rows[-1]] - time[rows[0]] for rows in self.tracklets)

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate(self.tracklets)

    @property
    def mean_position(self) -> np.ndarray:
        return self.position_sum / self.row_count


def assign_people(tracks: Tracks, positions: np.ndarray, person_count: int | None = None) -> Tracks:
    """Replace the slot numbers in `tracks.face_id` with face ids, and normalize eye openness.

    `positions` is (rows, 3): x, y and size, in any one unit. If it is NaN, each slot is one person.
    With `person_count`, faces that share no frame are merged down to that many, and are numbered
    from left to right.
    """
    time, slots = tracks.time, tracks.face_id
    positions = _fill_positions(positions, slots)
    tracklets = _split_tracklets(tracks, positions)
    if np.isnan(positions).all():
        clusters_by_slot: dict[int, _Cluster] = {}
        for rows in tracklets:
            clusters_by_slot.setdefault(slots[rows[0]], _Cluster()).add_tracklet(rows, positions)
        clusters = list(clusters_by_slot.values())
    else:
        clusters = _cluster_by_position(tracklets, time, positions)
    while person_count and len(clusters) > person_count:
        if not _merge_nearest_clusters(clusters, tracks.frame, positions):
            break
    if person_count:
        clusters.sort(key=lambda cluster: np.nan_to_num(cluster.mean_position[0]))
    face_ids, tracklet_ids = np.full((2, len(time)), NO_FACE)
    for face_id, cluster in enumerate(clusters):
        face_ids[cluster.rows] = face_id
    for tracklet_id, rows in enumerate(tracklets):
        tracklet_ids[rows] = tracklet_id
    tracks = replace(tracks, face_id=face_ids, stretch=tracklet_ids)
    return tracks.keeping(face_ids != NO_FACE).with_own_openness()


def _compute_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the translation plus the size change between (..., 3) positions, in face sizes."""
    translation = np.linalg.norm(first[..., :2] - second[..., :2], axis=-1)
    mean_size = (first[..., 2] + second[..., 2]) / 2
    return (translation + np.abs(first[..., 2] - second[..., 2])) / mean_size


def _fill_positions(positions: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Fill invalid `positions` from the same slot. Return all NaN if a slot has no valid one."""
    is_valid = np.isfinite(positions).all(1) & (positions[:, 2] > 0)
    filled = np.full(positions.shape, np.nan)
    for slot in np.unique(slots[slots != NO_FACE]):
        rows = np.flatnonzero(slots == slot)
        if not len(valid_rows := rows[is_valid[rows]]):
            return np.full(positions.shape, np.nan)
        indices = np.searchsorted(valid_rows, rows).clip(max=len(valid_rows) - 1)
        filled[rows] = positions[valid_rows[indices]]
    return filled


def _split_tracklets(tracks: Tracks, positions: np.ndarray) -> list[np.ndarray]:
    """Return the rows of each run in which one slot stays on one face, ordered by start."""
    tracklet_ids = number_tracklets(tracks.time, tracks.frame, tracks.face_id)
    order = np.argsort(tracklet_ids, kind="stable")
    order = order[tracks.face_id[order] != NO_FACE]
    steps = _compute_distance(positions[order[:-1]], positions[order[1:]])
    is_jump = steps > MAX_STEP + MAX_STEP_SPEED * np.diff(tracks.time[order])
    runs = np.split(order, np.flatnonzero(is_jump | (np.diff(tracklet_ids[order]) != 0)) + 1)
    return sorted((rows for rows in runs if len(rows)), key=lambda rows: rows[0])


def _cluster_by_position(
    tracklets: list[np.ndarray], time: np.ndarray, positions: np.ndarray
) -> list[_Cluster]:
    """Add each tracklet to the nearest inactive cluster or a new one, then drop false positives."""
    clusters: list[_Cluster] = []
    for rows in tracklets:
        nearest, min_distance = None, np.inf
        for cluster in clusters:
            last_row = cluster.tracklets[-1][-1]
            gap_seconds = time[rows[0]] - time[last_row]
            if gap_seconds <= 0:
                continue
            references = np.array([positions[last_row], cluster.mean_position])
            distance = _compute_distance(positions[rows[0]], references).min()
            radius = MATCH_RADIUS + MATCH_RADIUS_SPEED * gap_seconds
            if distance < min(min_distance, radius, MAX_MATCH_RADIUS):
                nearest, min_distance = cluster, distance
        if nearest is None:
            clusters.append(nearest := _Cluster())
        nearest.add_tracklet(rows, positions)
    people = [item for item in clusters if item.compute_duration(time) >= MIN_PERSON_SECONDS]
    return people or clusters


def _merge_nearest_clusters(
    clusters: list[_Cluster], frame: np.ndarray, positions: np.ndarray
) -> bool:
    """Merge the nearest two `clusters` that share no frame. Return False if no two qualify."""

    def measure_separation(pair: tuple[int, ...]) -> float:
        distance = _compute_distance(*(clusters[index].mean_position for index in pair))
        return float(np.nan_to_num(distance))

    frames = [frame[cluster.rows] for cluster in clusters]
    for first, second in sorted(combinations(range(len(clusters)), 2), key=measure_separation):
        if not np.isin(frames[first], frames[second]).any():
            for rows in clusters.pop(second).tracklets:
                clusters[first].add_tracklet(rows, positions)
            return True
    return False
