"""The Open Model Zoo's gaze network as a labeller, averaged over a face and its mirror image."""

import cmath
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from training import mesh_topology
from training.teachers.landmarker import Crop, sample_crop
from training.teachers.runtime import load_gaze_model

PATCH_SIZE, PATCH_WIDTH = 60, 1.8  # in pixels, and in eye widths


class GazeLabeler:
    """Estimates where one face looks."""

    def __init__(self, data_directory: Path) -> None:
        self._model = load_gaze_model(data_directory)

    def estimate_gaze(self, rgb: np.ndarray, mesh: np.ndarray, rotation: np.ndarray) -> np.ndarray:
        """Return unit vectors from the image and from its mirror image, in the image's axes."""
        positions = mesh[:, 0] + 1j * mesh[:, 1]
        roll = cmath.phase(np.diff(positions[mesh_topology.OUTER_EYE_CORNERS]).item())
        leveling = Rotation.from_rotvec([0, 0, -roll])
        pitch, yaw, _ = (leveling * Rotation.from_matrix(rotation)).as_euler("XYZ", degrees=True)
        patches = []
        for lid in mesh_topology.UPPER_LIDS[::-1]:  # from the image's left
            outer, inner = positions[[lid[0], lid[-1]]]
            crop = Crop((outer + inner) / 2, cmath.rect(PATCH_WIDTH * abs(outer - inner), roll))
            patches.append(sample_crop(rgb, crop, PATCH_SIZE)[..., ::-1].transpose(2, 0, 1))
        direct = self._run_model(patches, pitch, yaw)
        mirrored = self._run_model([patch[..., ::-1] for patch in patches[::-1]], pitch, -yaw)
        return leveling.inv().apply([direct, mirrored * (-1, 1, 1)])

    def _run_model(self, patches: list[np.ndarray], pitch: float, yaw: float) -> np.ndarray:
        inputs = {
            "left_eye_image": np.float32(patches[0][None]),
            "right_eye_image": np.float32(patches[1][None]),
            "head_pose_angles": np.float32([[-yaw, pitch, 0]]),
        }
        x, y, z = self._model(inputs)[0].ravel()
        return np.array([x, -y, -abs(z)]) / np.linalg.norm([x, y, z])
