"""Head poses of the teacher's meshes, on the true scale."""

import numpy as np
from scipy.spatial.transform import Rotation

from training import mesh_topology

# The mesh rotates less than the head does. Its pitch is 0.64 of a rendered head's, and its yaw is
# 38° and 71° for the London Set's views at 45° and 90°.
PITCH_GAIN, YAW_GAIN, YAW_CUBIC_GAIN = 1.55, 1.16, 0.075
MAX_YAW, MAX_PITCH = np.radians(98), np.radians(65)
MIRROR_SIGNS = np.array([-1, 1, 1])


def compute_rest_mesh(names: np.ndarray, meshes: np.ndarray, mirror: np.ndarray) -> np.ndarray:
    """Return the mesh whose pose is zero: the symmetric mean of the London Set's frontal views."""
    mean = meshes[np.char.startswith(names, "london/neutral_front")].mean(0)
    mean = mean - mean.mean(0)
    return (mean + mean[mirror] * MIRROR_SIGNS) / 2


def estimate_mesh_rotations(meshes: np.ndarray, rest_mesh: np.ndarray) -> Rotation:
    """Return the rotations from `rest_mesh` to `meshes` (Kabsch), by their rigid vertices."""
    rest = rest_mesh[mesh_topology.RIGID_VERTICES]
    covariances = meshes[:, mesh_topology.RIGID_VERTICES].mT @ (rest - rest.mean(0))
    left, _, right = np.linalg.svd(covariances)
    left[..., 2] *= np.sign(np.linalg.det(left @ right))[:, None]
    return Rotation.from_matrix(left @ right)


def calibrate_rotations(rotations: Rotation) -> Rotation:
    """Scale the components of `rotations` that are out of the image plane to the true ones.

    A component in the image plane is seen directly, as a roll is from the front and a nod is in
    profile, and the teacher gets it right.
    """
    roll, pitch, yaw = rotations.as_euler("ZXY").T
    yaw = (YAW_GAIN * yaw + YAW_CUBIC_GAIN * yaw**3).clip(-MAX_YAW, MAX_YAW)
    pitch = (pitch * (1 + (PITCH_GAIN - 1) * np.cos(yaw).clip(0))).clip(-MAX_PITCH, MAX_PITCH)
    return Rotation.from_euler("ZXY", np.column_stack([roll, pitch, yaw]))


def frontalize_meshes(meshes: np.ndarray, rotations: Rotation) -> np.ndarray:
    """Return `meshes` without their rotation, centered, in spans of the outer eye corners."""
    centers = meshes[:, mesh_topology.RIGID_VERTICES].mean(1, keepdims=True)
    meshes = (meshes - centers) @ rotations.as_matrix()
    return np.float32(meshes / compute_eye_spans(meshes)[:, None, None])


def compute_eye_spans(meshes: np.ndarray) -> np.ndarray:
    """Return the distance between each mesh's outer eye corners."""
    return np.linalg.norm(np.diff(meshes[:, mesh_topology.OUTER_EYE_CORNERS], axis=1), axis=(1, 2))
