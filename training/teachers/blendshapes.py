"""MediaPipe's blendshape model, which reads expressions from a mesh, as a labeller."""

from pathlib import Path

import numpy as np
from scipy.special import logit

from training import mesh_topology
from training.teachers.runtime import load_landmarker_model
from training.units import BLENDSHAPES_BY_UNIT

MIN_ACTIVATION = 0.002
# The model takes these vertices, in ascending order.
INPUT_VERTICES = np.unique(
    np.r_[
        mesh_topology.OUTLINE,
        mesh_topology.NOSE_RIDGE,
        mesh_topology.BROW_ENDS,
        *mesh_topology.BROW_CENTERS,
        *mesh_topology.UPPER_LIDS,
        *mesh_topology.LOWER_LIDS,
        mesh_topology.UPPER_LIP,
        mesh_topology.LOWER_LIP,
        mesh_topology.OUTER_LIPS,
        mesh_topology.SKIN_VERTEX_COUNT : mesh_topology.VERTEX_COUNT,
    ]
)


def compute_unit_logits(data_directory: Path, meshes: np.ndarray) -> np.ndarray:
    """Return the (faces, UNITS) logits of the action units of (faces, 478, 2 or 3) meshes."""
    model = load_landmarker_model(data_directory, "face_blendshapes")
    inputs = np.float32(meshes[:, None, INPUT_VERTICES, :2])
    blendshapes = np.array([model(np.ascontiguousarray(points))[0] for points in inputs])
    units = np.column_stack([blendshapes[:, at].mean(1) for at in BLENDSHAPES_BY_UNIT.values()])
    return logit(units.clip(MIN_ACTIVATION, 1 - MIN_ACTIVATION))
