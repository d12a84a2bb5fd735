"""Combine the teachers' outputs into labels: python -m training.labels DATA WORK."""

import re
import sys
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import Ridge

from mien.face.network import layout
from training import mesh_topology, poses
from training.gaze_labels import refine_gaze
from training.teachers.shards import Arrays, save_arrays
from training.units import UNITS

HELD_OUT_FRACTION = 0.08
# The scatter of the teacher's fits: up to the first a mesh has full weight, from the second it has
# none, and beyond the third it does not even locate the face.
FULL_WEIGHT_SCATTER, ZERO_WEIGHT_SCATTER, MAX_SCATTER = 0.009, 0.032, 0.06
EXPRESSION_YAW_LIMITS = np.radians([40, 80])  # a mesh's expression weight falls between these
PROFILE_YAW_LIMITS = np.radians([30, 70])
ABSENT_LOGIT = -7.0
POSED_SMILE_LOGIT = 1.5  # the evidence of a posed set's own label
POSED_FROWN_LOGIT = -5.0
MIN_LAUGH_LOGIT = 2.0  # the captions take some laughs for distress, but also call them smiles
RARE_UNITS = "au01", "au15", "au17", "au20"
LIP_CENTERS = slice(4, 7)
LID_CENTERS = slice(3, 6)


def build_labels(data_directory: Path, work_directory: Path) -> Arrays:
    """Return one row for each face that the teacher located.

    `meshes`, `rotations` and `gaze` are in the image's axes. Two columns are left and right.
    `smile`, `frown` and `action_units` are logits.
    """
    fits = {**np.load(work_directory / "meshes.npz"), **np.load(work_directory / "readings.npz")}
    mirror = np.load(work_directory / "mirror.npz")["indices"]
    rest_mesh = poses.compute_rest_mesh(fits["names"], fits["meshes"], mirror)
    fits = {key: values[fits["scatter"] < MAX_SCATTER] for key, values in fits.items()}
    names, meshes, scatter = fits["names"], fits["meshes"], fits["scatter"]
    mesh_rotations = poses.estimate_mesh_rotations(meshes, rest_mesh)
    frontal = poses.frontalize_meshes(meshes, mesh_rotations)
    rotations = poses.calibrate_rotations(mesh_rotations).as_matrix()
    meshes[..., 2] = (frontal @ rotations.mT)[..., 2] * poses.compute_eye_spans(meshes)[:, None]
    yaw = np.arcsin(np.abs(rotations[:, 2, 0]).clip(max=1))

    captions = pd.DataFrame(dict(np.load(work_directory / "captions.npz"))).set_index("names")
    captions = captions.reindex(names).fillna(ABSENT_LOGIT)
    ages = pd.read_csv(data_directory / "train/fairface.csv", index_col="file").age
    ages = ages.reindex([Path(name).name for name in names]).to_numpy()
    is_posed = ~np.char.startswith(names, "fairface")
    checksums = np.array([zlib.crc32(name.encode()) for name in names])
    mesh_weight = (FULL_WEIGHT_SCATTER / scatter).clip(max=1)
    mesh_weight *= np.interp(scatter, (0.7 * ZERO_WEIGHT_SCATTER, ZERO_WEIGHT_SCATTER), (1, 0))
    labels = {
        "names": names,
        "meshes": meshes,
        "rotations": rotations,
        "person": pd.factorize(np.array([_get_person(name) for name in names]))[0],
        "is_posed": is_posed,
        "is_infant": ages == "0-2",
        "is_held_out": ~is_posed & (checksums < HELD_OUT_FRACTION * 2**32),
        "mesh_weight": mesh_weight,
        "pose_weight": np.maximum(mesh_weight, 0.25 * (yaw > EXPRESSION_YAW_LIMITS[0])),
        "expression_weight": mesh_weight * np.interp(yaw, EXPRESSION_YAW_LIMITS, (1, 0.25)),
        "aperture": _measure_apertures(frontal),
        "mouth_open": _measure_lip_gaps(frontal) / layout.MAX_LIP_GAP,
        "brow_raise": _measure_brows(frontal),
        "action_units": fits["action_units"],
    }
    occlusion = expit(captions.occlusion.to_numpy())
    mouth_occlusion = expit(captions.mouth_occlusion.to_numpy())
    frown = captions.frown.to_numpy().clip(ABSENT_LOGIT)
    labels["sunglasses"] = expit(captions.sunglasses.to_numpy())
    labels["occlusion"] = occlusion
    labels["mouth_occlusion"] = np.maximum(mouth_occlusion, 0.8 * occlusion**4)
    labels["frown"] = np.where(is_posed, POSED_FROWN_LOGIT, frown)
    labels["smile"] = _combine_smile_logits(labels, frontal, captions, yaw)
    _remove_pose_trends(labels)
    _share_posed_labels(labels, yaw)
    is_narrow = np.interp(labels["aperture"].max(1), (0.08, 0.16), (1, 0))
    labels["closure"] = is_narrow * expit(captions.closure.to_numpy())
    has_visible_irises = (labels["aperture"].min(1) > 0.15) & (labels["sunglasses"] < 0.2)
    is_reliable = (mesh_weight > 0.8) & has_visible_irises
    smile, eye_contact = expit(labels["smile"]), captions.eye_contact.to_numpy()
    gaze, gaze_weight = refine_gaze(names, fits["gaze"], rotations, smile, eye_contact, is_reliable)
    labels |= {"gaze": np.column_stack([gaze.real, gaze.imag]), "gaze_weight": gaze_weight}
    is_child, is_distressed = ages == "3-9", captions.distress.to_numpy() > 0
    labels["sampling_weight"] = _compute_sampling_weights(labels, yaw, is_child, is_distressed)
    return labels


def _get_person(name: str) -> str:
    match = re.search(r"london.*/(\d+)_|(person\d\d)", name)
    return match[1] or match[2] if match else name


def _measure_apertures(frontal: np.ndarray) -> np.ndarray:
    upper, lower = frontal[:, mesh_topology.UPPER_LIDS], frontal[:, mesh_topology.LOWER_LIDS]
    gaps = (lower - upper)[:, :, LID_CENTERS, 1].mean(2).clip(0)
    return gaps / np.linalg.norm(upper[:, :, 0] - upper[:, :, -1], axis=2)


def _measure_lip_gaps(frontal: np.ndarray) -> np.ndarray:
    gaps = frontal[:, mesh_topology.LOWER_LIP, 1] - frontal[:, mesh_topology.UPPER_LIP, 1]
    return gaps[:, LIP_CENTERS].mean(1).clip(0)


def _measure_brows(frontal: np.ndarray) -> np.ndarray:
    corners = [[lid[0], lid[-1]] for lid in mesh_topology.UPPER_LIDS]
    brow_y = frontal[:, mesh_topology.BROW_CENTERS, 1].mean((1, 2))
    heights = frontal[:, corners, 1].mean((1, 2)) - brow_y
    low, high = layout.BROW_HEIGHT_RANGE
    return (heights - low) / (high - low)


def _combine_smile_logits(
    labels: Arrays, frontal: np.ndarray, captions: pd.DataFrame, yaw: np.ndarray
) -> np.ndarray:
    """Average the captions' logit with the part of it that the shape of the lips explains.

    Captions take some open mouths for smiles. The lips are free of that noise, but they miss the
    cheeks and eyes, are unreliable in profile, and cannot tell a smile from crying.
    """
    lip_vertices = mesh_topology.OUTER_LIPS + mesh_topology.UPPER_LIP + mesh_topology.LOWER_LIP
    lips = frontal[:, lip_vertices, :2]
    features = np.column_stack([lips.reshape(len(lips), -1), labels["action_units"]])
    features = (features - features.mean(0)) / features.std(0)
    captioned = captions.smile.to_numpy()
    is_fitted = ~labels["is_posed"] & (labels["expression_weight"] > 0.8)
    from_lips = Ridge(10).fit(features[is_fitted], captioned[is_fitted]).predict(features)
    lip_weight = 0.5 * labels["expression_weight"]
    # The captions' logit is lower and flatter in profile.
    profile = np.interp(yaw, PROFILE_YAW_LIMITS, (0, 1))
    captioned = (captioned + profile) * (1 + 0.4 * profile)
    logits = 1.2 * (lip_weight * from_lips + (1 - lip_weight) * captioned)
    is_distressed = (captions.distress > 0) & (captions.smile < MIN_LAUGH_LOGIT)
    logits = np.where(is_distressed, np.minimum(logits, -3), logits)
    is_smiling = np.char.startswith(labels["names"], "london/smiling")
    posed = from_lips + np.where(is_smiling, POSED_SMILE_LOGIT, -POSED_SMILE_LOGIT)
    return np.where(labels["is_posed"], posed, logits).clip(ABSENT_LOGIT, -ABSENT_LOGIT)


def _remove_pose_trends(labels: Arrays) -> None:
    """Subtract from the brows and the action units whatever the pose predicts of them.

    People who face a camera smile more, so the smile is held fixed in that regression.
    """
    across, down = labels["rotations"][:, 2, 0], labels["rotations"][:, 2, 1]
    quadratic_terms = across, down, across**2, down**2, across * down
    pose_terms = np.column_stack([*quadratic_terms, across**3, across**4])
    covariates = np.ones(len(down)), expit(labels["smile"]), labels["mouth_open"]
    terms = np.column_stack([pose_terms, *covariates])
    for name in ("brow_raise", "action_units"):
        coefficients = np.linalg.lstsq(terms, labels[name])[0]
        labels[name] = labels[name] - pose_terms @ coefficients[: pose_terms.shape[1]]


def _share_posed_labels(labels: Arrays, yaw: np.ndarray) -> None:
    """Give each view of a posed person the expression labels of their near-frontal views.

    These are the only real photographs of one expression at several poses.
    """
    is_smiling = np.char.startswith(labels["names"], "london/smiling")
    groups = 2 * labels["person"] + is_smiling
    is_frontal = (yaw < np.radians(25)) & (np.abs(labels["rotations"][:, 2, 1]) < 0.3)
    for group in np.unique(groups[labels["is_posed"] & is_frontal]):
        rows = groups == group
        for name in ("brow_raise", "action_units", "smile"):
            labels[name][rows] = np.median(labels[name][rows & is_frontal], axis=0)
        labels["expression_weight"][rows] = 1


def _compute_sampling_weights(
    labels: Arrays, yaw: np.ndarray, is_child: np.ndarray, is_distressed: np.ndarray
) -> np.ndarray:
    """Favor what is rare in photographs and common in video."""
    is_turned, is_smiling = yaw > np.radians(50), labels["smile"] > 0
    units = labels["action_units"][:, [UNITS.index(name) for name in RARE_UNITS]]
    rare_conditions = [
        np.abs(labels["rotations"][:, 2, 1]) > np.sin(np.radians(25)),
        is_turned,
        is_turned & is_smiling,
        is_turned & is_smiling,
        labels["aperture"].max(1) < 0.12,
        labels["mouth_open"] > 0.45,
        (units > np.quantile(units, 0.97, axis=0)).any(1),
        labels["occlusion"] > 0.5,
        is_child,
    ]
    weights = 1 + 0.7 * np.sum(rare_conditions, axis=0) + 3 * is_distressed
    is_london = np.char.startswith(labels["names"], "london")
    return weights * np.where(labels["is_infant"], 2.5, 1) * np.where(is_london, 1.5, 1)


def main(data_directory: Path, work_directory: Path) -> None:
    """Write WORK/labels.npz."""
    save_arrays(work_directory / "labels.npz", build_labels(data_directory, work_directory))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
