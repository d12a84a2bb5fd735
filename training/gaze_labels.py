"""Refine the teacher's gaze with what is known of where people in photographs look.

A gaze is a complex number: its phase is the direction in the image, and its magnitude is the angle
from the lens, in radians.
"""

import re

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

EM_STEPS = 25
TEACHER_YAW_LIMITS = np.radians([35, 65])  # its weight falls from 1 to 0 between these
POINTING_WEIGHT, SIDE_VIEW_WEIGHT, MIN_WEIGHT = 0.4, 0.3, 0.08


def encode_directions(vectors: np.ndarray) -> np.ndarray:
    """Convert (..., 3) vectors to complex gaze."""
    offsets = vectors[..., 0] + 1j * vectors[..., 1]
    return np.sign(offsets) * np.arctan2(np.abs(offsets), -vectors[..., 2])


def refine_gaze(
    names: np.ndarray,
    teacher_vectors: np.ndarray,
    rotations: np.ndarray,
    smile: np.ndarray,
    eye_contact: np.ndarray,
    is_reliable: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each face's gaze, and the weight of that label.

    `teacher_vectors` has shape (faces, 2, 3). `smile` is a probability, and `eye_contact` is the
    captions' logit. The teacher's bias is estimated on the faces that are `is_reliable`.
    """
    forward = encode_directions(-rotations[..., 2])
    weights = np.interp(np.abs(forward.real), TEACHER_YAW_LIMITS, (1, 0))
    is_fitted = is_reliable & (weights > 0.5) & np.char.startswith(names, "fairface")
    teacher_gaze = encode_directions(teacher_vectors.mean(1))
    gaze = _shrink_to_lens(teacher_gaze, forward, smile, eye_contact, is_fitted)
    gaze = np.where(weights > 0, gaze, forward)
    weights = weights.clip(MIN_WEIGHT)
    for row, name in enumerate(names):
        if name.startswith("pointing"):  # these people look at a marker in a known direction
            tilt, pan = np.radians([int(angle) for angle in re.findall(r"[+-]\d+", name)])
            vector = [-np.sin(pan) * np.cos(tilt), -np.sin(tilt), -np.cos(pan) * np.cos(tilt)]
            gaze[row], weights[row] = encode_directions(np.array(vector)), POINTING_WEIGHT
        elif "_front/" in name:
            gaze[row], weights[row] = 0, 1
        elif name.startswith("london"):
            gaze[row], weights[row] = forward[row].real, SIDE_VIEW_WEIGHT
    return gaze, weights


def _shrink_to_lens(
    gaze: np.ndarray,
    forward: np.ndarray,
    smile: np.ndarray,
    eye_contact: np.ndarray,
    is_fitted: np.ndarray,
) -> np.ndarray:
    """Return the expected gaze under a mixture: into the lens, or anywhere around the head's axis.

    About half of all people in photographs look into the lens. Their gaze is exactly zero, so they
    show how the teacher's bias depends on the pose and on smiling. The mixture is fitted by EM.
    """
    terms = np.column_stack([np.ones(len(gaze)), forward.real, forward.imag, smile])
    covariates = np.column_stack([eye_contact, smile, np.abs(forward)])
    at_lens = (np.abs(gaze) < 0.15).astype(float)
    for _ in range(EM_STEPS):
        residual, variance = _fit_normal(terms, gaze, at_lens * is_fitted)
        away_residual, away_variance = _fit_normal(terms, gaze, (1 - at_lens) * is_fitted)
        rows, weights = covariates[is_fitted], at_lens[is_fitted]
        classes = np.repeat([True, False], len(rows))
        prior = LogisticRegression().fit(np.r_[rows, rows], classes, np.r_[weights, 1 - weights])
        log_odds = np.abs(away_residual) ** 2 / away_variance - np.abs(residual) ** 2 / variance
        log_variance_ratio = np.log(away_variance / variance)
        at_lens = expit(prior.decision_function(covariates) + log_odds + log_variance_ratio)
    fraction, error = at_lens[is_fitted].mean(), np.degrees(variance**0.5)
    print(f"{fraction:.0%} look into the lens, where the teacher's RMS error is {error:.1f}°")
    return (1 - at_lens) * residual


def _fit_normal(
    terms: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the residuals of a weighted linear regression, and their variance."""
    root = np.sqrt(weights)
    residuals = values - terms @ np.linalg.lstsq(terms * root[:, None], values * root)[0]
    return residuals, np.average(np.abs(residuals) ** 2, weights=weights)
