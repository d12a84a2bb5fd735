"""Head pose: (pitch, yaw, roll) in degrees. R = Rx Ry Rz, on axes right, down and away."""

import numpy as np


def convert_pose_to_rotation(pose: np.ndarray) -> np.ndarray:
    """Convert (..., 3) angles to (..., 3, 3) rotations."""
    radians = np.radians(np.moveaxis(pose, -1, 0), order="C")  # contiguous, for SIMD
    (sx, sy, sz), (cx, cy, cz) = np.sin(radians), np.cos(radians)
    rows = [
        [cy * cz, -cy * sz, sy],
        [cx * sz + sx * sy * cz, cx * cz - sx * sy * sz, -sx * cy],
        [sx * sz - cx * sy * cz, sx * cz + cx * sy * sz, cx * cy],
    ]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def convert_rotation_to_pose(rotation: np.ndarray) -> np.ndarray:
    """Convert (..., 3, 3) rotations to (..., 3) angles."""
    pitch = np.arctan2(-rotation[..., 1, 2], rotation[..., 2, 2])
    yaw = np.arcsin(rotation[..., 0, 2].clip(-1, 1))
    roll = np.arctan2(-rotation[..., 0, 1], rotation[..., 0, 0])
    return np.degrees(np.stack([pitch, yaw, roll], axis=-1))


def convert_gaze_to_vector(pitch: np.ndarray, yaw: np.ndarray) -> np.ndarray:
    """Convert (rows,) gaze angles in degrees to (3, rows) unit vectors. Zero gives (0, 0, -1)."""
    pitch, yaw = np.radians(pitch), np.radians(yaw)
    return np.array([-np.cos(pitch) * np.sin(yaw), np.sin(pitch), -np.cos(pitch) * np.cos(yaw)])


def rotate_to_line_of_sight(vectors: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Rotate (3, rows) `vectors` by the rotation that takes the camera's axis to `position`.

    `position` is (rows, 3), and rows in which it is unknown are not rotated. Negating its x and y
    gives the inverse rotation.
    """
    position = np.where(position[:, 2:] > 0, np.nan_to_num(position), (0, 0, 1))
    x, y, z = position.T / np.linalg.norm(position, axis=1)
    axis = np.array([-y, x, 0 * z])  # its norm is the sine of the angle (Rodrigues)
    cross = np.cross(axis, vectors, axis=0)
    return vectors + cross + np.cross(axis, cross, axis=0) / (1 + z)


def find_nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    """Return the rotations closest to (..., 3, 3) matrices."""
    u, _, vt = np.linalg.svd(matrix)
    u[..., 2] *= np.sign(np.linalg.det(u @ vt))[..., None]
    return u @ vt


def fit_rotation(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the rotations from (points, 3) `source` to (..., points, 3) `target` (Kabsch)."""
    return find_nearest_rotation(target.swapaxes(-1, -2) @ (source - source.mean(0)))


def compute_local_rotation(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the (rows, 3) degrees by which a head pitched, yawed and rolled about its own axes.

    `before` and `after` are (rows, 3, 3) rotations. The result is independent of the camera's
    orientation, and free of gimbal lock and wraparound.
    """
    relative = before.swapaxes(1, 2) @ after
    # The rotation vector (Rodrigues): the skew part is the axis times the angle's sine.
    skew = (relative - relative.swapaxes(1, 2))[:, (2, 0, 1), (1, 2, 0)] / 2
    sine = np.linalg.norm(skew, axis=1)
    cosine = (np.trace(relative, axis1=1, axis2=2) - 1) / 2
    return np.degrees(skew * (np.arctan2(sine, cosine) / np.maximum(sine, 1e-12))[:, None])


def compute_local_rotation_steps(pose: np.ndarray) -> np.ndarray:
    """Return `compute_local_rotation` between consecutive (rows, 3) poses. The first row is 0."""
    rotation = convert_pose_to_rotation(pose)
    return compute_local_rotation(np.concatenate([rotation[:1], rotation[:-1]]), rotation)
