"""Distinguish a picture of a face, such as a poster or an avatar, from a person."""

import numpy as np

from mien.core.tracks import MIN_POSE_CONFIDENCE, Tracks

MIN_STILL_SECONDS = 5.0  # a person can be motionless for less time
# The ranges within which a picture's measurements vary by noise: in degrees, and from 0 to 1.
MAX_POSE_RANGE, MAX_EXPRESSION_RANGE, RANGE_QUANTILES = 1.5, 0.06, (0.01, 0.99)
MIN_OPENNESS = 0.7  # an eye that closes further has blinked


def find_still_faces(tracks: Tracks) -> list[int]:
    """Return the ids of the faces that never turn, blink or change expression, if another does."""
    if len(face_ids := tracks.face_ids) < 2 or not tracks.point_count:
        return []
    faces = {}
    for face_id in face_ids:
        is_clear = (tracks.face_id == face_id) & ~(tracks.confidence < MIN_POSE_CONFIDENCE)
        faces[face_id] = tracks[np.flatnonzero(is_clear)]
    still_ids = [face_id for face_id, face in faces.items() if not _has_movement(face)]
    if len(still_ids) == len(face_ids):
        return []
    return [key for key in still_ids if _compute_duration(faces[key]) >= MIN_STILL_SECONDS]


def _has_movement(face: Tracks) -> bool:
    """Return whether `face` moves. Roll and position are ignored, as a camera can change them."""
    limits = dict.fromkeys(("pitch", "yaw"), MAX_POSE_RANGE)
    limits |= dict.fromkeys(("mouth_open", "smile", "brow_raise"), MAX_EXPRESSION_RANGE)
    for name, limit in limits.items():
        values = face.curve(name)[~np.isnan(face.curve(name))]
        if len(values) and np.ptp(np.quantile(values, RANGE_QUANTILES)) > limit:
            return True
    return bool((np.fmax(*face.openness.T) < MIN_OPENNESS).any())


def _compute_duration(face: Tracks) -> float:
    return float(np.diff(face.time)[np.diff(face.stretch) == 0].sum())
