"""Transfer ICT-FaceKit's expression shapes to the mesh: python -m training.head_model DATA WORK."""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.interpolate import RBFInterpolator
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from training import mesh_topology, poses
from training.point_mapping import load_point_weights
from training.teachers.blendshapes import compute_unit_logits
from training.teachers.shards import save_arrays
from training.units import UNITS

MODEL_DIRECTORY = "ICT-FaceKit/FaceXModel"
FACE_VERTEX_COUNT = 9409
AXIS_SIGNS = np.array([1, -1, -1])
CENTRAL_SHAPES = "jawOpen", "mouthPucker", "mouthShrugLower"
SIDED_SHAPES = "browInnerUp", "browOuterUp", "browDown", "mouthSmile", "mouthFrown"
SIDED_SHAPES += "mouthStretch", "mouthUpperUp", "mouthLowerDown"
MATCHING_JAW_WEIGHT = 0.25  # the meshes are matched with the lips apart, so that none is mistaken
PROBE_WEIGHT, PROBE_FACE_COUNT = 0.5, 150


def read_vertices(data_directory: Path, name: str) -> np.ndarray:
    """Return the face's vertices in one of the model's OBJ files, in mien's axes."""
    lines = (data_directory / MODEL_DIRECTORY / f"{name}.obj").read_text().splitlines()
    vertex_lines = [line for line in lines if line.startswith("v ")][:FACE_VERTEX_COUNT]
    return np.loadtxt(vertex_lines, usecols=(1, 2, 3)) * AXIS_SIGNS


def transfer_shapes(data_directory: Path, open_mesh: np.ndarray) -> dict[str, np.ndarray]:
    """Return each shape's (478, 3) offsets in eye spans, given a mean mesh with parted lips."""
    neutral = read_vertices(data_directory, "generic_neutral_mesh")
    names = [*CENTRAL_SHAPES, *(f"{name}_{side}" for name in SIDED_SHAPES for side in "LR")]
    offsets = {name: read_vertices(data_directory, name) - neutral for name in names}
    indices = json.loads((data_directory / MODEL_DIRECTORY / "vertex_indices.json").read_text())
    opened = neutral + MATCHING_JAW_WEIGHT * offsets["jawOpen"]
    landmarks = opened[indices["idx_to_landmark_verts"]]
    warp = RBFInterpolator(load_point_weights() @ open_mesh, landmarks, kernel="linear", degree=1)
    _, nearest = KDTree(opened).query(warp(open_mesh))
    # The lids and irises are edited separately.
    is_moved = np.arange(len(open_mesh)) < mesh_topology.SKIN_VERTEX_COUNT
    is_moved[np.r_[*mesh_topology.UPPER_LIDS, *mesh_topology.LOWER_LIDS]] = False
    eye_span = np.linalg.norm(landmarks[36] - landmarks[45])
    return {name: shape[nearest] * is_moved[:, None] / eye_span for name, shape in offsets.items()}


def measure_effects(
    data_directory: Path, shapes: dict[str, np.ndarray], meshes: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the change in the teacher's logits of `UNITS` for each unit of a shape's weight.

    The teacher hardly separates the sides of a face. So a shape is applied to both, and the change
    on each side is assigned to that side's shape.
    """
    baseline, effects = compute_unit_logits(data_directory, 100 * meshes), {}

    def measure_effect(offsets: np.ndarray) -> np.ndarray:
        logits = compute_unit_logits(data_directory, 100 * (meshes + PROBE_WEIGHT * offsets))
        return (logits - baseline).mean(0) / PROBE_WEIGHT

    sides = [unit.partition("_")[2] for unit in UNITS]
    left_fractions = np.array([{"left": 1, "right": 0, "": 0.5}[side] for side in sides])
    for name in CENTRAL_SHAPES:
        effects[name] = measure_effect(shapes[name])
    for name in SIDED_SHAPES:
        effect = measure_effect(shapes[f"{name}_L"] + shapes[f"{name}_R"])
        effects[f"{name}_L"] = effect * left_fractions
        effects[f"{name}_R"] = effect * (1 - left_fractions)
    return effects


def main(data_directory: Path, work_directory: Path) -> None:
    """Write WORK/shapes.npz. Its last shape leads from the mean adult to the mean infant."""
    labels = dict(np.load(work_directory / "labels.npz"))
    is_frontal = (labels["rotations"][:, 2, 2] > 0.95) & (labels["mesh_weight"] == 1)
    labels = {key: values[is_frontal] for key, values in labels.items()}
    meshes = poses.frontalize_meshes(labels["meshes"], Rotation.from_matrix(labels["rotations"]))
    is_neutral, lip_gap = labels["smile"] < -1, labels["mouth_open"]
    has_parted_lips = is_neutral & (lip_gap > 0.15) & (lip_gap < 0.4)
    shapes = transfer_shapes(data_directory, meshes[has_parted_lips].mean(0))
    effects = measure_effects(data_directory, shapes, meshes[is_neutral][:PROBE_FACE_COUNT])
    is_resting = is_neutral & (lip_gap < 0.08)
    shapes["infant"] = meshes[is_resting & labels["is_infant"]].mean(0) - meshes[is_resting].mean(0)
    effects["infant"] = np.zeros(len(UNITS))
    arrays = {
        "names": np.array(list(shapes)),
        "offsets": np.array(list(shapes.values()))[:, : mesh_topology.SKIN_VERTEX_COUNT],
        "effects": np.array([effects[name] for name in shapes]),
    }
    save_arrays(work_directory / "shapes.npz", arrays)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
