"""Linear shape models: 2D by NMF or PCA, and 3D fitted under weak perspective.

Equation numbers refer to Kanaujia, Huang and Metaxas (2006), sections 3.1 and 3.3.
"""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from mien.core.numerics import solve_ridge
from mien.geometry.transforms import as_complex

DEFAULT_SPACE = "nmf"
NMF_BASES = 40
NMF_ITERATIONS = 400
PCA_VARIANCE = 0.98
MAX_DEVIATIONS = 4.0  # the limit on the root mean square of the encodings
RIDGE_NOISE = 0.002  # the standard deviation of a located point, in face window widths

POINT_NOISE = 0.02  # in model units; this ridge keeps the modes from absorbing a rotation
GAUSS_NEWTON_ITERATIONS = 4


@dataclass(frozen=True, eq=False)
class ShapeSpace:
    """The set of valid shapes: `mean` plus a bounded linear combination of `bases`."""

    mean: np.ndarray  # (points, 2)
    bases: np.ndarray  # (bases, points, 2), each scaled to one standard deviation of its encoding

    def constrain(self, shape: np.ndarray) -> np.ndarray:
        """Project an aligned (points, 2) `shape` onto the valid shapes (equations 5 and 7)."""
        return self._decode_shape(self._encoder @ (shape - self.mean).ravel())

    def constrain_along(
        self, shape: np.ndarray, normals: np.ndarray, along: np.ndarray, across: float
    ) -> np.ndarray:
        """Return the most probable valid shape, for points that were searched along `normals`.

        This is equation 5 with weights. `normals` are (points,) complex unit vectors. `along` is
        the (points,) error variance along each normal, and `across` the perpendicular variance.
        """
        deviations = np.sqrt(np.column_stack([along, np.full(len(along), across)])).ravel()
        bases = (self._all_bases.view(complex) / normals).view(float) / deviations
        offsets = (as_complex(shape - self.mean) / normals).view(float) / deviations
        return self._decode_shape(solve_ridge(bases @ bases.T, bases @ offsets, 1))

    def clamp(self, shape: np.ndarray) -> np.ndarray:
        """Shrink an aligned `shape` towards the mean if its encodings exceed `MAX_DEVIATIONS`."""
        offsets = shape - self.mean
        return self.mean + offsets * self._compute_shrinkage(self._encoder @ offsets.ravel())

    def compute_interpolation_matrix(self, blend: np.ndarray, noise: float) -> np.ndarray:
        """Return the matrix from observed displacements to valid displacements of all points.

        Each row of `blend` defines an observed position as a weighted mean of the points, with
        standard deviation `noise`. Both displacement arrays are flattened.
        """
        observed_bases = (blend @ self.bases).reshape(len(self.bases), -1)
        encoder = solve_ridge(observed_bases @ observed_bases.T, observed_bases, noise**2)
        return encoder.T @ self.bases.reshape(len(self.bases), -1)

    def _decode_shape(self, encodings: np.ndarray) -> np.ndarray:
        encodings[: len(self.bases)] *= self._compute_shrinkage(encodings)
        return self.mean + (encodings @ self._all_bases).reshape(-1, 2)

    def _compute_shrinkage(self, encodings: np.ndarray) -> float:
        shape_encodings = encodings[: len(self.bases)]
        squared_norm = shape_encodings @ shape_encodings + 1e-12
        return min(MAX_DEVIATIONS * math.sqrt(len(shape_encodings) / squared_norm), 1)

    @cached_property
    def _all_bases(self) -> np.ndarray:
        """The bases, then x, y, scale and rotation, enlarged so that the ridge is negligible."""
        x, y = self.mean.T
        ones, zeros = np.ones_like(x), np.zeros_like(x)
        similarity_bases = np.array([(ones, zeros), (zeros, ones), (x, y), (-y, x)], float).mT
        return np.concatenate([self.bases, 10 * similarity_bases]).reshape(-1, self.mean.size)

    @cached_property
    def _encoder(self) -> np.ndarray:
        return solve_ridge(self._all_bases @ self._all_bases.T, self._all_bases, RIDGE_NOISE**2)


def fit_nmf_space(shapes: np.ndarray, bases: int = NMF_BASES) -> ShapeSpace:
    """Learn local deformations of aligned (shapes, points, 2) by NMF (equations 3 and 4)."""
    from sklearn.decomposition import NMF
    from sklearn.exceptions import ConvergenceWarning

    # Subtracting the minimum of each coordinate makes the bases sparse. "mu" is Lee and Seung's.
    rows = shapes.reshape(len(shapes), -1)
    non_negative = (rows - np.quantile(rows, 0.005, axis=0)).clip(0) * 100 + 1e-3
    factors = NMF(
        min(bases, *rows.shape),
        init="nndsvda",
        solver="mu",
        beta_loss="kullback-leibler",
        max_iter=NMF_ITERATIONS,
        tol=0,
        random_state=0,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        encodings = factors.fit_transform(non_negative)
    components = encodings.std(0)[:, None] * factors.components_ / 100
    return ShapeSpace(shapes.mean(0), components.reshape(-1, *shapes.shape[1:]))


def fit_pca_space(shapes: np.ndarray, variance: float = PCA_VARIANCE) -> ShapeSpace:
    """Learn the modes that hold the fraction `variance` of aligned (shapes, points, 2)."""
    centered = (shapes - shapes.mean(0)).reshape(len(shapes), -1)
    _, singular_values, modes = np.linalg.svd(centered, full_matrices=False)
    energies = singular_values**2
    count = int(np.searchsorted(np.cumsum(energies), variance * np.sum(energies))) + 1
    modes = (singular_values[:, None] * modes)[:count] / np.sqrt(len(shapes))
    return ShapeSpace(shapes.mean(0), modes.reshape(-1, *shapes.shape[1:]))


class ShapeFit3D(NamedTuple):
    """A 3D shape fitted to 2D points."""

    rotation: np.ndarray  # (3, 3)
    depth: np.ndarray  # (points,), relative to their mean
    residual_rms: float  # of the 2D reprojection error


def fit_shape_3d(points: np.ndarray, mean: np.ndarray, modes: np.ndarray) -> ShapeFit3D:
    """Fit a 3D shape by Gauss-Newton to (points, 2) of about the same scale and rotation.

    `mean` is (points, 3). `modes` is (modes, points, 3), scaled to one standard deviation.
    """
    target = points - points.mean(0)
    mean = mean - mean.mean(0)
    modes = modes - modes.mean(1, keepdims=True)
    # The unknowns are a rotation vector, the log scale, and the weights of the modes.
    ridge = np.r_[np.full(4, 1e-9), np.full(len(modes), POINT_NOISE**2)]
    rotation, scale, weights = np.eye(3), 1.0, np.zeros(len(modes))
    posed = mean
    for _ in range(GAUSS_NEWTON_ITERATIONS):
        jacobian = _compute_jacobian(posed, modes, scale * rotation)
        moments = jacobian @ (target - posed[:, :2]).ravel()
        moments[4:] -= ridge[4:] * weights
        step = solve_ridge(jacobian @ jacobian.T, moments, ridge)
        rotation = cv2.Rodrigues(step[:3])[0] @ rotation
        scale *= float(np.exp(min(step[3], 1)))
        weights += step[4:]
        deformation = (weights @ modes.reshape(len(modes), -1)).reshape(-1, 3)
        posed = (mean + deformation) @ (scale * rotation.T)
    residual_rms = np.linalg.norm(target - posed[:, :2]) / np.sqrt(len(points))
    return ShapeFit3D(rotation, posed[:, 2], float(residual_rms))


def _compute_jacobian(posed: np.ndarray, modes: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """Return the derivatives of the 2D points by each unknown, as (4 + modes, 2 * points)."""
    x, y, z = posed.T
    jacobian = np.zeros((4 + len(modes), len(posed), 2))
    jacobian[0, :, 1] = -z
    jacobian[1, :, 0] = z
    jacobian[2, :, 0] = -y
    jacobian[2, :, 1] = x
    jacobian[3] = posed[:, :2]
    jacobian[4:] = (modes.reshape(-1, 3) @ pose[:2].T).reshape(len(modes), -1, 2)
    return jacobian.reshape(len(jacobian), -1)
