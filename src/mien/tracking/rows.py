"""Collect observations into `Tracks`, and label their rows with face ids."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mien.core.face import IBUG_PARTS, Face, Parts
from mien.core.points import PointFile, PointRows
from mien.core.tracks import NO_FACE, Row, Tracks, concatenate_tracks, pack_faces
from mien.tracking.online import FaceObservation

BLOCK_ROWS = 256


class TracksBuilder:
    """Packs observations into arrays, one block at a time."""

    def __init__(
        self, point_count: int, parts: Parts = IBUG_PARTS, has_views: bool = False
    ) -> None:
        self._points, self._parts, self._has_views = PointFile(point_count), parts, has_views
        nan_points = np.full((point_count, 2), np.nan)
        nan_face = Face(nan_points, nan_points[:, 0], np.full((3, 3), np.nan), np.nan)
        self._empty_frame = [FaceObservation(NO_FACE, nan_face)]
        self._pending: list[Row] = []
        self._blocks: list[Tracks] = []

    def add_frame(self, frame: int, time: float, observations: list[FaceObservation]) -> None:
        """Add one row for each of `observations`, or one row of NaN if there are none."""
        self._pending += [(frame, time, *row) for row in observations or self._empty_frame]
        if len(self._pending) >= BLOCK_ROWS:
            self._flush_rows()

    def add_block(self, block: Tracks) -> None:
        """Add rows that are already packed."""
        self._points.append(block.point_rows.load_points())
        self._blocks.append(replace(block, point_rows=PointRows(self._points, block.frame[:0])))

    def build_tracks(self) -> Tracks:
        """Return all rows, of at least one frame. They have no valid `face_id` yet."""
        self._flush_rows()
        tracks = concatenate_tracks(self._blocks, self._points)
        return tracks if self._has_views else replace(tracks, view=None)

    def _flush_rows(self) -> None:
        if self._pending:
            self.add_block(pack_faces(self._pending, self._parts))
            self._pending.clear()


def assign_face_ids(tracks: Tracks, get_face_id: Callable[[int], int]) -> Tracks:
    """Set `face_id` in each row of `tracks`. `get_face_id` maps a tracklet id to a face id.

    Tracklets that map to `NO_FACE` are removed. If two rows share `frame` and `face_id`, as when a
    face is redetected during an occlusion, the later tracklet's is kept.
    """
    unique_ids, inverse = np.unique(tracks.stretch, return_inverse=True)
    face_ids = [NO_FACE if key == NO_FACE else get_face_id(key) for key in unique_ids.tolist()]
    tracks = replace(tracks, face_id=np.array(face_ids, np.int32)[inverse])

    order = np.lexsort((tracks.stretch, tracks.face_id, tracks.frame))
    is_duplicate = (np.diff(tracks.frame[order]) == 0) & (np.diff(tracks.face_id[order]) == 0)
    is_removed = (tracks.face_id == NO_FACE) & (tracks.stretch != NO_FACE)
    is_removed[order[:-1][is_duplicate]] = True
    return tracks.keeping(~is_removed) if is_removed.any() else tracks
