"""Image warps: groups of 3x3 matrices, and bends (linear combinations of smooth flow fields)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from numpy.typing import ArrayLike

MOTION_DOF = {"translation": 2, "euclidean": 3, "similarity": 4, "affine": 6, "projective": 8}
FLOW_INVERSION_ITERATIONS = 5

_IDENTITY = np.eye(3)
_UNIT_MATRICES = np.eye(9).reshape(3, 3, 3, 3)  # [i, j] is 1 at (i, j), and 0 elsewhere
# Flattened Lie algebra generators. A motion with `dof` degrees of freedom uses the first `dof`.
_GENERATORS = np.stack(
    [
        _UNIT_MATRICES[0, 2],  # translation
        _UNIT_MATRICES[1, 2],
        _UNIT_MATRICES[1, 0] - _UNIT_MATRICES[0, 1],  # rotation
        _UNIT_MATRICES[0, 0] + _UNIT_MATRICES[1, 1],  # isotropic scale
        _UNIT_MATRICES[0, 0] - _UNIT_MATRICES[1, 1],  # aspect ratio
        _UNIT_MATRICES[0, 1] + _UNIT_MATRICES[1, 0],  # shear
        _UNIT_MATRICES[2, 0],  # perspective
        _UNIT_MATRICES[2, 1],
    ]
).reshape(-1, 9)
_DUAL_GENERATORS = _GENERATORS.T / np.square(_GENERATORS).sum(1)


def to_matrices(parameters: np.ndarray) -> np.ndarray:
    """Convert (..., dof) motion parameters to (..., 3, 3) transforms with the Cayley map.

    Unlike I + A it stays exactly in the group, and unlike exp(A) it inverts in closed form.
    """
    *batch_shape, dof = parameters.shape
    half_tangent = (parameters @ _GENERATORS[:dof]).reshape(*batch_shape, 3, 3) / 2
    return np.linalg.solve(_IDENTITY - half_tangent, _IDENTITY + half_tangent)


def to_parameters(transforms: np.ndarray, dof: int) -> np.ndarray:
    """Invert `to_matrices`, and project the result onto the first `dof` parameters."""
    transforms = transforms / transforms[..., 2:, 2:]
    # The 1e-12 keeps the result finite at the pole of the map, a rotation by 180 degrees.
    tangent = 2 * np.linalg.solve(transforms + (1 + 1e-12) * _IDENTITY, transforms - _IDENTITY)
    return tangent.reshape(*transforms.shape[:-2], 9) @ _DUAL_GENERATORS[:, :dof]


def compute_flow_polynomials(dof: int) -> np.ndarray:
    """Return (2, terms, dof): the derivatives of x and y by each parameter (equation 7).

    The polynomial terms are x, y and 1, and for projective motion also xx, xy and yy.
    """
    generators = _GENERATORS[:dof].reshape(-1, 3, 3)
    flows = np.zeros((2, 6, dof))
    flows[:, :3] = generators[:, :2].transpose(1, 2, 0)
    flows[0, 3:5] = flows[1, 4:6] = -generators[:, 2, :2].T
    return flows if dof > MOTION_DOF["affine"] else flows[:, :3]


def build_scaling(factors: ArrayLike, translation: ArrayLike = (0, 0)) -> np.ndarray:
    """Return the transform that multiplies (x, y) by `factors` and then adds `translation`."""
    transform = _IDENTITY.copy()
    transform.flat[0:5:4] = factors
    transform[:2, 2] = translation
    return transform


def build_resize_transform(
    source_shape: tuple[int, ...], target_shape: tuple[int, ...]
) -> np.ndarray:
    """Return the pixel transform of resizing an image from `source_shape` to `target_shape`."""
    factors = np.array([target_shape[1] / source_shape[1], target_shape[0] / source_shape[0]])
    return build_scaling(factors, (factors - 1) / 2)


def compute_scale(transform: np.ndarray) -> float:
    """Return the geometric mean of the two scale factors of an affine transform."""
    determinant = transform[0, 0] * transform[1, 1] - transform[0, 1] * transform[1, 0]
    return abs(float(determinant)) ** 0.5


def compute_corners(shape: tuple[int, ...]) -> np.ndarray:
    """Return the (4, 2) outer corners of an image of `shape`, in row-major order."""
    height, width = shape[:2]
    return np.array([[0, 0], [width, 0], [0, height], [width, height]]) - 0.5


def build_pixel_grid(shape: tuple[int, ...]) -> np.ndarray:
    """Return (height, width, 2): the x and y coordinates of each pixel."""
    coordinates = np.empty((*shape[:2], 2), np.float32)
    coordinates[..., 0] = np.arange(shape[1])
    coordinates[..., 1] = np.arange(shape[0])[:, None]
    return coordinates


def warp_points(points: ArrayLike, transform: np.ndarray) -> np.ndarray:
    """Map points through a homogeneous transform, or through each of several.

    Parameters
    ----------
    points : array_like, shape (point_count, 2)
        Coordinates (x, y) in pixels.
    transform : ndarray, shape (3, 3) or (image_count, 3, 3)

    Returns
    -------
    ndarray, shape (point_count, 2) or (image_count, point_count, 2)
    """
    homogeneous = np.asarray(points, float) @ transform[..., :2].swapaxes(-1, -2)
    homogeneous += transform[..., None, :, 2]
    return homogeneous[..., :2] / homogeneous[..., 2:]


def remap_image(
    image: np.ndarray, coordinates: np.ndarray, interpolation: int = cv2.INTER_LINEAR
) -> np.ndarray:
    """Interpolate `image` at (rows, columns, 2) float32 `coordinates`, replicating its border."""
    return cv2.remap(image, coordinates, None, interpolation, borderMode=cv2.BORDER_REPLICATE)


def resample_image(
    image: np.ndarray, transform: np.ndarray, shape: tuple[int, ...], fill: float | None
) -> np.ndarray:
    """Like `warp_image`, but only for the dtypes that OpenCV supports."""
    size = shape[1], shape[0]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    border_mode = cv2.BORDER_REPLICATE if fill is None else cv2.BORDER_CONSTANT
    border_value = (fill or 0,) * 4
    if transform[2, 0] or transform[2, 1] or transform[2, 2] != 1:
        return cv2.warpPerspective(image, transform, size, None, flags, border_mode, border_value)
    return cv2.warpAffine(image, transform[:2], size, None, flags, border_mode, border_value)


def warp_image(
    image: np.ndarray, transform: np.ndarray, shape: tuple[int, ...], fill: float | None = 0
) -> np.ndarray:
    """Warp an image into the aligned frame, with bilinear interpolation.

    Parameters
    ----------
    image : ndarray, shape (height, width[, channels])
    transform : ndarray, shape (3, 3)
        Maps aligned coordinates to those of `image`.
    shape : tuple of int
        The (height, width) of the aligned frame.
    fill : float or None
        The value outside `image`. None replicates its border.

    Returns
    -------
    ndarray
        An image of `shape`, with the dtype and channels of `image`.
    """
    is_supported = image.dtype in (np.uint8, np.uint16, np.int16, np.float32, np.float64)
    warped = resample_image(image if is_supported else image.astype(float), transform, shape, fill)
    if not is_supported:
        warped = (warped if image.dtype.kind == "f" else np.rint(warped)).astype(image.dtype)
    return warped.reshape(*shape[:2], *image.shape[2:])


@dataclass(frozen=True, eq=False)
class Bends:
    """A basis of non-rigid deformations of an aligned frame, applied before its transform."""

    shape: tuple[int, ...]  # of the aligned frame
    flows: np.ndarray  # (bends, rows, columns, 2): displacements in pixels, on a coarse mesh

    @classmethod
    def create_empty(cls, shape: tuple[int, ...]) -> Self:
        """Return the empty basis, for a planar frame of `shape`."""
        return cls(shape, np.zeros((0, 2, 2, 2), np.float32))

    def __len__(self) -> int:
        return len(self.flows)

    @cached_property
    def to_mesh(self) -> np.ndarray:
        """The transform from frame coordinates to mesh coordinates."""
        return build_resize_transform(self.shape, self.flows.shape[1:3])

    def sample_flows(self, points: np.ndarray) -> np.ndarray:
        """Interpolate each flow at (..., 2) `points` of the frame. Return (bends, ..., 2)."""
        mesh_points = warp_points(points, self.to_mesh).astype(np.float32)
        mesh_points = mesh_points.reshape(-1, points.shape[-2], 2)
        flows = np.array([remap_image(flow, mesh_points) for flow in self.flows], np.float32)
        return flows.reshape(len(self), *points.shape)

    def compute_field(self, bend: np.ndarray) -> np.ndarray:
        """Return the displacement field on the mesh for the coefficients `bend`."""
        return np.einsum("k,k...->...", bend.astype(np.float32), self.flows)

    def compute_inverse_field(self, bend: np.ndarray) -> np.ndarray:
        """Return the inverse displacement field on the mesh, by fixed-point iteration."""
        field = self.compute_field(bend)
        mesh = build_pixel_grid(field.shape)
        inverse = -field
        for _ in range(FLOW_INVERSION_ITERATIONS):
            forward = remap_image(field, mesh + cv2.transform(inverse, self.to_mesh[:2, :2]))
            # Without damping, the iteration does not converge at a local scale factor of 2.
            inverse = cv2.addWeighted(inverse, 0.3, forward, -0.7, 0)
        return inverse

    def unwarp_image(
        self, image: np.ndarray, transform: np.ndarray, bend: np.ndarray
    ) -> np.ndarray:
        """Warp `image` into the aligned frame, replicating its border."""
        coordinates = build_pixel_grid(self.shape) + cv2.resize(
            self.compute_field(bend), self.shape[::-1]
        )
        return remap_image(image, cv2.transform(coordinates, transform[:2]), cv2.INTER_CUBIC)
