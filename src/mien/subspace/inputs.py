"""The settings of `align`, and validation of its images, masks and initial transforms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mien.core.errors import MienError
from mien.subspace.grid import MIN_SIDE
from mien.subspace.pyramid import Images
from mien.subspace.registration import Dynamics
from mien.subspace.warps import MOTION_DOF, build_scaling, compute_corners, warp_points

START_METHODS = ("auto", "local", "search", "genetic", "fixed")
MAX_RANK = 64
MAX_MODEL_PIXELS = 1024 * 1024
MAX_IMAGES = 200_000
MAX_SIDE = 16_384
MIN_REGION_PIXELS = 16


@dataclass(frozen=True)
class Settings:
    """The options of `mien.align`. A value outside its range raises `MienError`.

    Parameters
    ----------
    motion : {"translation", "euclidean", "similarity", "affine", "projective"}
    rank : int, sequence of int or None
        The number of modes, up to 64, for all regions or for each. If None, `energy` sets it.
    energy : float
        The fraction of each region's variance that its modes retain.
    start : {"auto", "local", "search", "genetic", "fixed"}
        The initialization. "local" has no global search, and "fixed" estimates no motion.
    starts, seed : int
        The number of global initializations, of which the best is kept, and their random seed.
    motion_dynamics, appearance_dynamics : float
        For images in time order, the weight of an adjacent frame relative to the pixels of a
        typical frame. 0 omits the term.
    outlier_deviations : float
        The model's Geman-McClure scale, in standard deviations of each pixel's residuals. Increase
        it to keep rare appearances in the model.
    model_pixels : int
        Larger regions are aligned and modeled on a grid of this many points.
    """

    motion: str = "affine"
    rank: int | Sequence[int] | None = None
    energy: float = 0.95
    start: str = "auto"
    starts: int = 2
    seed: int = 0
    motion_dynamics: float = 0.0
    appearance_dynamics: float = 0.0
    outlier_deviations: float = 4.0
    model_pixels: int = 256 * 256

    def __post_init__(self) -> None:
        ranks = np.asarray(0 if self.rank is None else self.rank)
        is_rank_valid = ranks.dtype.kind in "iu" and ((ranks >= 0) & (ranks <= MAX_RANK)).all()
        is_size_valid = 256 <= self.model_pixels <= MAX_MODEL_PIXELS
        constraints = {
            "motion": (self.motion in MOTION_DOF, f"one of {', '.join(MOTION_DOF)}"),
            "rank": (is_rank_valid, f"from 0 to {MAX_RANK}"),
            "energy": (0 < self.energy <= 1, "above 0 and at most 1"),
            "start": (self.start in START_METHODS, f"one of {', '.join(START_METHODS)}"),
            "starts": (1 <= self.starts <= 100, "from 1 to 100"),
            "seed": (self.seed >= 0, "0 or more"),
            "motion_dynamics": (0 <= self.motion_dynamics <= 1000, "from 0 to 1000"),
            "appearance_dynamics": (0 <= self.appearance_dynamics <= 1000, "from 0 to 1000"),
            "outlier_deviations": (1 <= self.outlier_deviations <= 1000, "from 1 to 1000"),
            "model_pixels": (is_size_valid, f"from 256 to {MAX_MODEL_PIXELS}"),
        }
        for name, (is_valid, requirement) in constraints.items():
            if not is_valid:
                raise MienError(f"{name} must be {requirement}, not {getattr(self, name)!r}")

    @property
    def freedom(self) -> int:
        """The degrees of freedom of `motion`."""
        return MOTION_DOF[self.motion]

    @property
    def dynamics(self) -> Dynamics:
        """The pair (`motion_dynamics`, `appearance_dynamics`)."""
        return Dynamics(self.motion_dynamics, self.appearance_dynamics)

    def ranks(self, regions: int) -> list[int | None]:
        """Return `rank` broadcast to a list of length `regions`."""
        if self.rank is None:
            return [None] * regions
        if np.size(self.rank) not in (1, regions):
            problem = f"{np.size(self.rank)} ranks were given for {regions} regions"
            raise MienError(f"{problem}; give one rank, or one per region")
        return np.broadcast_to(np.ravel(self.rank), regions).tolist()


def validate_images(images: Images) -> tuple[np.ndarray, int]:
    """Return the (height, width) of each image, and 3 if any is in color, else 1."""
    if isinstance(images, np.ndarray) and images.ndim == 2:
        raise MienError(f"images has shape {images.shape}: one image, not a stack; pass [image]")
    if not 0 < len(images) <= MAX_IMAGES:
        raise MienError(f"there are {len(images)} images; from 1 to {MAX_IMAGES:,} can be aligned")
    shapes, channels = np.empty((len(images), 2), int), 1
    for index, image in enumerate(images):
        if not isinstance(image, np.ndarray) or image.dtype.kind not in "biuf":
            raise MienError(f"image {index} is not an array of real numbers")
        if image.ndim not in (2, 3) or image.shape[2:] not in [(), (1,), (2,), (3,), (4,)]:
            expected = "(height, width) or (height, width, channels) with 1 to 4 channels"
            raise MienError(f"image {index} has shape {image.shape}, not {expected}")
        height, width = shapes[index] = image.shape[:2]
        if min(height, width) < MIN_SIDE or max(height, width) > MAX_SIDE:
            requirement = f"each side must be from {MIN_SIDE} to {MAX_SIDE} pixels"
            raise MienError(f"image {index} is {width}x{height}; {requirement}")
        if image.shape[2:] >= (3,):
            channels = 3
    return shapes, channels


def resolve_layout(
    shapes: np.ndarray,
    masks: ArrayLike | None,
    initial: ArrayLike | None,
    reference: int | None,
    dof: int,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the region masks of the aligned frame, and one or two sets of initial transforms."""
    if reference is None:
        reference = int(np.argsort(shapes.prod(1))[len(shapes) // 2])
    elif not 0 <= reference < len(shapes):
        raise MienError(f"reference must be from 0 to {len(shapes) - 1}, not {reference}")
    frame_shape = tuple(shapes[reference].tolist())
    regions = np.ones((1, *frame_shape), bool) if masks is None else validate_masks(masks)
    _, height, width = regions.shape
    if initial is not None:
        return regions, [validate_transforms(initial, len(shapes), (height, width))]
    if (height, width) != frame_shape:
        expected = f"the reference image is {frame_shape[1]}x{frame_shape[0]}"
        raise MienError(f"the mask is {width}x{height}, but {expected}; they must be equal")
    return regions, propose_transforms(shapes, frame_shape, dof)


def validate_masks(masks: ArrayLike) -> np.ndarray:
    """Validate one mask or several, and return them as (regions, height, width) booleans."""
    try:
        stack = np.asarray(masks) > 0
    except (TypeError, ValueError) as error:
        raise MienError("masks must be numeric arrays of equal shape") from error
    if stack.ndim not in (2, 3) or not stack.size:
        expected = "(height, width) or (regions, height, width)"
        raise MienError(f"masks has shape {stack.shape}, not {expected}")
    stack = stack.reshape(-1, *stack.shape[-2:])
    for index, area in enumerate(stack.sum((1, 2))):
        if area < MIN_REGION_PIXELS:
            problem = f"has {area} pixels" if area else "is empty"
            raise MienError(f"mask {index} {problem}; the minimum is {MIN_REGION_PIXELS} pixels")
    if min(stack.any((0, 1)).sum(), stack.any((0, 2)).sum()) < MIN_SIDE:
        raise MienError(f"the region to align must be at least {MIN_SIDE} pixels wide and high")
    return stack


def validate_transforms(transforms: ArrayLike, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return (count, 3, 3) normalized transforms of an aligned frame of `shape`."""
    matrices = np.asarray(transforms, float)
    if matrices.shape not in [(3, 3), (count, 3, 3)]:
        raise MienError(f"the initial transforms have shape {matrices.shape}, not ({count}, 3, 3)")
    with np.errstate(all="ignore"):
        matrices = np.broadcast_to(matrices / matrices[..., 2:, 2:], (count, 3, 3)).copy()
        is_bounded = (np.abs(warp_points(compute_corners(shape), matrices)) < 100 * MAX_SIDE).all(
            (1, 2)
        )
        is_valid = is_bounded & (np.abs(np.linalg.det(matrices)) > 1e-8)
    if not is_valid.all():
        raise MienError(f"initial transform {np.argmin(is_valid)} is not finite and invertible")
    return matrices


def propose_transforms(shapes: np.ndarray, shape: tuple[int, ...], dof: int) -> list[np.ndarray]:
    """Return sets of initial transforms that center an aligned frame of `shape` on each image.

    An image of another size may be a different crop (the first set) or a resized copy (the second).
    """
    scale_sets = [np.ones(len(shapes))]
    if dof >= MOTION_DOF["similarity"] and (shapes != shape).any():
        scale_sets.append(np.sqrt(shapes.prod(1) / np.prod(shape)))
    frame_center = (np.array(shape[::-1]) - 1) / 2
    image_centers = (shapes[:, ::-1] - 1) / 2
    proposals = []
    for scales in scale_sets:
        translations = image_centers - np.outer(scales, frame_center)
        proposals.append(np.stack(list(map(build_scaling, scales, translations, strict=True))))
    return proposals
