"""Cluster tracklets into people. Evidence is the log odds that two clusters are one person."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from mien.geometry.transforms import Window

# The similarity of clear face descriptors: its means for one person and for two people in one
# video, and its standard deviation.
GENUINE_SIMILARITY, IMPOSTOR_SIMILARITY, SIMILARITY_STD = 0.8, 0.22, 0.16
MIN_FACE_EVIDENCE = -6.0
# Interpolation tables from histogram overlap to evidence. Many people have similar hair.
HEAD_EVIDENCE = (0.5, 0.86, 0.95), (-4.0, 0.0, 1.0)
CLOTHES_EVIDENCE = (0.25, 0.6, 0.85), (-3.0, 0.0, 2.5)
POSITION_EVIDENCE = 1.5
CONTINUITY_EVIDENCE, CONTINUITY_SECONDS = 3.5, 8.0  # for reappearing where a face was just lost
SHOT_BOUNDARY_SECONDS = 0.2  # after a shot boundary, another person often has the same position
MAX_CONTEXT_EVIDENCE = 5.0  # colors and position never outweigh two clearly different faces
PRIOR_EVIDENCE = (1.0, 8.0), (0.0, -1.0)  # by duration: a short tracklet is rarely a new person

MIN_SAMPLE_SECONDS, MAX_SAMPLE_SECONDS = 0.15, 6.0  # the sampling interval grows with duration
# The evidence that a merge needs in each pass. Confident merges come first, and inform the later
# ones. All are above 0, because a false merge is worse than a split.
MERGE_THRESHOLDS = 6.0, 3.0, 1.5, 0.5
# These passes run only with `person_count`. They never merge two clusters whose descriptors alone
# give less than `DISTINCT_FACE_EVIDENCE`.
FORCED_MERGE_THRESHOLDS, DISTINCT_FACE_EVIDENCE = (0.0, -2.0, -4.0), -2.0
MIN_FACE_SCORE = 0.45
MAX_CANDIDATES = 80  # a cluster is compared with this many others: those of longest duration
# The next shorter clusters also compete with a match, above this fraction of the query's duration.
MAX_SHORTER_COMPETITORS, MIN_COMPETITOR_FRACTION = 4, 0.5

_get_start = attrgetter("start")


@dataclass
class Extent:
    """The times and the windows at which a tracklet starts and ends."""

    start: float
    end: float
    first_window: Window  # where the face was confirmed
    last_window: Window
    backward_seconds: float = 0.0  # from `start` to the confirmation


@dataclass(frozen=True)
class IdentityFeatures:
    """Sums over the samples of one face. Adding two instances pools their samples."""

    descriptor: np.ndarray  # each sample is weighted by its quality
    histograms: np.ndarray  # (2, bins): the colors of head and clothes; zeros without color
    position: np.ndarray  # x, y and window width
    quality: float
    face_score: float  # each sample's is from 0 for a false positive to 1 for a verified face
    sample_count: int = 1

    def __add__(self, other: IdentityFeatures) -> IdentityFeatures:
        return IdentityFeatures(
            self.descriptor + other.descriptor,
            self.histograms + other.histograms,
            self.position + other.position,
            self.quality + other.quality,
            self.face_score + other.face_score,
            self.sample_count + other.sample_count,
        )

    @cached_property
    def mean_descriptor(self) -> np.ndarray:
        """The mean descriptor, as a unit vector."""
        return self.descriptor / (np.linalg.norm(self.descriptor) + 1e-9)

    @cached_property
    def reliability(self) -> float:
        """The reliability of `mean_descriptor`, from 0 to 1. It rises with quality and count."""
        return math.sqrt(self.quality / self.sample_count) * self.quality / (self.quality + 0.7)

    @cached_property
    def mean_colors(self) -> list[tuple[np.ndarray, float]]:
        """For head and clothes: the square root of the histogram, and a weight from 0 to 1."""
        totals = self.histograms.sum(1).tolist()
        return [
            (np.sqrt(histogram / (total + 1e-9)), min(1.5 * total / self.sample_count, 1))
            for histogram, total in zip(self.histograms, totals, strict=True)
        ]

    @cached_property
    def mean_window(self) -> Window:
        """The mean position and size of the face."""
        x, y, width = (self.position / self.sample_count).tolist()
        return Window(complex(x, y), width)


class Cluster:
    """The tracklets of one person. No two of them overlap in time."""

    def __init__(self, tracklet_id: int, extent: Extent, features: IdentityFeatures) -> None:
        self.tracklet_ids, self.extents, self.features = [tracklet_id], [extent], features

    @property
    def duration(self) -> float:
        """The total length of the tracklets, in seconds."""
        return sum(extent.end - extent.start for extent in self.extents)

    def merge_cluster(self, cluster: Cluster) -> None:
        """Add the tracklets of `cluster` to this one."""
        self.tracklet_ids += cluster.tracklet_ids
        self.features += cluster.features
        for extent in cluster.extents:
            insort(self.extents, extent, key=_get_start)

    def find_neighbors(self, extent: Extent) -> list[Extent]:
        """Return the last extent that starts before `extent`, and the first that does not."""
        index = bisect_left(self.extents, extent.start, key=_get_start)
        return self.extents[max(index - 1, 0) : index + 1]

    def is_concurrent(self, cluster: Cluster) -> bool:
        """Return whether the two clusters overlap in time, and so are different people."""
        return any(
            neighbor.start <= extent.end and extent.start <= neighbor.end
            for extent in cluster.extents
            for neighbor in self.find_neighbors(extent)
        )


def compute_evidence(query: Cluster, candidate: Cluster) -> float:
    """Return the log odds that the two clusters are one person."""
    if candidate.is_concurrent(query):
        return -math.inf
    first, second = query.features, candidate.features
    continuities = [
        max(_score_continuity(extent, neighbor) for neighbor in candidate.find_neighbors(extent))
        for extent in query.extents
    ]
    distance = _compute_distance(first.mean_window, second.mean_window)
    position = POSITION_EVIDENCE * (math.exp(-(distance**2)) - 0.2)
    continuity = sum(continuities) / len(continuities) - 0.3
    context = _score_colors(first, second) + max(position, continuity)
    if context > 0:
        context = MAX_CONTEXT_EVIDENCE * math.tanh(context / MAX_CONTEXT_EVIDENCE)
    prior = float(np.interp(query.duration, *PRIOR_EVIDENCE))
    return _score_descriptors(first, second) + context + prior


def _score_descriptors(first: IdentityFeatures, second: IdentityFeatures) -> float:
    """Return the log likelihood ratio of two Gaussians, whose means scale with the reliability."""
    reliability = math.sqrt(first.reliability * second.reliability)
    similarity = float(first.mean_descriptor @ second.mean_descriptor)
    slope = reliability * (GENUINE_SIMILARITY - IMPOSTOR_SIMILARITY) / SIMILARITY_STD**2
    midpoint = reliability * (GENUINE_SIMILARITY + IMPOSTOR_SIMILARITY) / 2
    return max(slope * (similarity - midpoint), MIN_FACE_EVIDENCE)


def _score_colors(first: IdentityFeatures, second: IdentityFeatures) -> float:
    total = 0.0
    regions = first.mean_colors, second.mean_colors, (HEAD_EVIDENCE, CLOTHES_EVIDENCE)
    for (roots, weight), (second_roots, second_weight), table in zip(*regions, strict=True):
        overlap = float(roots @ second_roots)  # the Bhattacharyya coefficient
        total += min(weight, second_weight) * float(np.interp(overlap, *table))
    return total


def _score_continuity(first: Extent, second: Extent) -> float:
    earlier, later = sorted((first, second), key=_get_start)
    gap_seconds = later.start + later.backward_seconds - earlier.end
    radius = 0.8 + min(gap_seconds, 1)  # window widths; people move while they are not visible
    distance = _compute_distance(earlier.last_window, later.first_window) / radius
    proximity = math.exp(-(distance**2) - gap_seconds / CONTINUITY_SECONDS)
    return CONTINUITY_EVIDENCE * proximity * (1 if gap_seconds > SHOT_BOUNDARY_SECONDS else 0.5)


def _compute_distance(first: Window, second: Window) -> float:
    """Return the lateral plus the depth displacement, in window widths."""
    lateral = abs(first.center - second.center) / max(first.width, second.width)
    return lateral + 2 * abs(math.log(first.width / second.width))


@dataclass
class Tracklet:
    """The extent and the identity features of one tracklet."""

    extent: Extent
    features: IdentityFeatures
    last_descriptor: np.ndarray
    sample_time: float
    confident_time: float


class IdentityResolver:
    """Accumulates each tracklet's identity features, and assigns face ids from 0."""

    def __init__(self, tracklets: Iterable[Tracklet] = ()) -> None:
        self.tracklets = list(tracklets)  # by tracklet id
        self._cluster_by_tracklet: dict[int, Cluster] = {}  # filled by `assign_face_id`
        self._online_clusters: list[Cluster] = []

    def open_tracklet(self, time: float, window: Window, features: IdentityFeatures) -> int:
        """Start a tracklet, and return its id."""
        extent = Extent(time, time, window, window)
        self.tracklets.append(Tracklet(extent, features, features.mean_descriptor, time, time))
        return len(self.tracklets) - 1

    def extend_tracklet(
        self, tracklet_id: int, time: float, window: Window, is_confident: bool
    ) -> None:
        """Extend the tracklet to the frame at `time`."""
        tracklet = self.tracklets[tracklet_id]
        tracklet.extent.end, tracklet.extent.last_window = time, window
        if is_confident:
            tracklet.confident_time = time

    def extend_backward(self, tracklet_id: int, time: float) -> None:
        """Move the start of a new tracklet back to `time`."""
        extent = self.tracklets[tracklet_id].extent
        extent.start, extent.backward_seconds = time, extent.start - time

    def close_tracklet(self, tracklet_id: int) -> None:
        """End the tracklet at its last confident frame: later, the face may have been elsewhere."""
        tracklet = self.tracklets[tracklet_id]
        tracklet.extent.end = tracklet.confident_time

    def is_sample_due(self, tracklet_id: int, time: float) -> bool:
        """Return whether the tracklet's sampling interval has elapsed at `time`."""
        tracklet = self.tracklets[tracklet_id]
        age = time - tracklet.extent.start - tracklet.extent.backward_seconds
        interval = max(age / 4, MIN_SAMPLE_SECONDS)
        return time - tracklet.sample_time >= min(interval, MAX_SAMPLE_SECONDS)

    def add_sample(self, tracklet_id: int, time: float, features: IdentityFeatures) -> None:
        """Add `features` to the tracklet, and to its cluster if it has one."""
        tracklet = self.tracklets[tracklet_id]
        tracklet.features += features
        tracklet.last_descriptor, tracklet.sample_time = features.mean_descriptor, time
        if cluster := self._cluster_by_tracklet.get(tracklet_id):
            cluster.features += features

    def get_duration(self, tracklet_id: int) -> float:
        """Return the tracklet's length in seconds."""
        extent = self.tracklets[tracklet_id].extent
        return extent.end - extent.start

    def compute_similarity(self, tracklet_id: int, descriptor: np.ndarray) -> float:
        """Return the higher cosine similarity to the tracklet's mean and last descriptors."""
        tracklet = self.tracklets[tracklet_id]
        mean_similarity = tracklet.features.mean_descriptor @ descriptor
        return float(max(mean_similarity, tracklet.last_descriptor @ descriptor))

    def assign_face_id(self, tracklet_id: int) -> int:
        """Return the tracklet's face id online. The first call fixes it, from the data so far."""
        clusters = self._online_clusters
        if tracklet_id not in self._cluster_by_tracklet:
            query = self._create_cluster(tracklet_id)
            if match := _find_best_match(query, clusters, MERGE_THRESHOLDS[-1]):
                match.merge_cluster(query)
            else:
                clusters.append(query)
            self._cluster_by_tracklet[tracklet_id] = match or query
        return clusters.index(self._cluster_by_tracklet[tracklet_id])

    def cluster_tracklets(
        self, tracklet_ids: Iterable[int], person_count: int | None = None
    ) -> dict[int, int]:
        """Map `tracklet_ids` to face ids offline, numbered by first appearance.

        With `person_count` there are that many ids, unless more faces are concurrent or clearly
        differ, or fewer do. False positives get no id, unless there is no other face.
        """
        clusters = [self._create_cluster(tracklet_id) for tracklet_id in tracklet_ids]
        clusters = _merge_clusters(clusters, MERGE_THRESHOLDS[0], min_count=1)
        for threshold in MERGE_THRESHOLDS[1:]:
            clusters = _merge_clusters(clusters, threshold, min_count=person_count or 1)
        clusters = list(filter(_is_real_face, clusters)) or clusters
        for threshold in FORCED_MERGE_THRESHOLDS if person_count else ():
            clusters = _merge_clusters(clusters, threshold, min_count=person_count or 1)
        members = sorted((cluster.tracklet_ids for cluster in clusters), key=min)
        return {tracklet_id: face_id for face_id, ids in enumerate(members) for tracklet_id in ids}

    def _create_cluster(self, tracklet_id: int) -> Cluster:
        tracklet = self.tracklets[tracklet_id]
        return Cluster(tracklet_id, tracklet.extent, tracklet.features)


def _is_real_face(cluster: Cluster) -> bool:
    return cluster.features.face_score >= MIN_FACE_SCORE * cluster.features.sample_count


def _merge_clusters(clusters: list[Cluster], threshold: float, min_count: int) -> list[Cluster]:
    """Merge each cluster into a longer one, if the evidence exceeds `threshold`."""
    merged: list[Cluster] = []
    merges_left = len(clusters) - min_count
    ordered = sorted(clusters, key=lambda cluster: -cluster.duration)
    for index, cluster in enumerate(ordered, 1):
        candidates = merged[:MAX_CANDIDATES] if merges_left > 0 else []
        shorter_clusters = ordered[index : index + MAX_SHORTER_COMPETITORS]
        if match := _find_best_match(cluster, candidates, threshold, shorter_clusters):
            match.merge_cluster(cluster)
            merges_left -= 1
        else:
            merged.append(cluster)
    return merged


def _find_best_match(
    query: Cluster,
    candidates: list[Cluster],
    threshold: float,
    shorter_clusters: Iterable[Cluster] = (),
) -> Cluster | None:
    """Return the candidate with the most evidence, if its margin exceeds `threshold`.

    `shorter_clusters` cannot be the match, but those of similar duration compete with it.
    """
    if threshold <= 0:
        candidates = [
            candidate
            for candidate in candidates
            if _score_descriptors(query.features, candidate.features) > DISTINCT_FACE_EVIDENCE
        ]
    scores = {candidate: compute_evidence(query, candidate) for candidate in candidates}
    if not scores:
        return None
    best = max(scores, key=scores.__getitem__)
    for cluster in shorter_clusters:
        is_similar = cluster.duration > MIN_COMPETITOR_FRACTION * query.duration
        if is_similar and scores[best] > threshold and best.is_concurrent(cluster):
            scores[cluster] = compute_evidence(query, cluster)
    # `query` can match at most one of two concurrent candidates.
    competing_scores = [
        score
        for candidate, score in scores.items()
        if score > 0 and candidate is not best and best.is_concurrent(candidate)
    ]
    return best if scores[best] - max(competing_scores, default=0) > threshold else None
