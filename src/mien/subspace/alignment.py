"""The stages of robust parameterized component analysis (De la Torre and Black, 2003)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from mien.core.errors import MienError
from mien.core.settings import Progress, ignore_progress
from mien.subspace.eigenspaces import learn_eigenspaces
from mien.subspace.factorization import (
    PixelOutlierModel,
    compute_max_rank,
    compute_quantile,
    subsample_evenly,
)
from mien.subspace.grid import Grid
from mien.subspace.initialization import SEARCH_MARGIN, locate_template, register_coarsely
from mien.subspace.inputs import Settings, resolve_layout, validate_images
from mien.subspace.model import Subspace, Template, build_template, is_match, score_leave_one_out
from mien.subspace.pyramid import Images, Level, Tone, iterate_batches
from mien.subspace.registration import Registration, register_images, smooth_coefficients
from mien.subspace.solver import Solver, Warp
from mien.subspace.warps import build_resize_transform, warp_image, warp_points

MAX_CONVERGED_STEP = 0.25  # in grid steps
MIN_TOP_DECILE_SCORE = 0.45  # for unrelated photographs, the 90th percentile is below 0.4
COARSEST_PIXELS = 24 * 24
# Iterations of (rank, robust scale in standard deviations).
CONTRAST_SCHEDULE = [(1, 4.0), (1, 3.0)]
INTENSITY_SCHEDULE = [(4, 4.0), (8, 3.0)]
MAX_EXTRA_ITERATIONS = 12
MOMENTUM = 0.5


@dataclass(frozen=True, eq=False)
class Alignment:
    """The motion and coefficients of a set of images under a model.

    Parameters
    ----------
    transforms, initial : ndarray, shape (image_count, 3, 3)
        Map aligned (x, y, 1) to input coordinates, after and before alignment.
    model : Subspace
    coefficients : tuple of ndarray
        One (image_count, rank) array per region.
    errors : ndarray, shape (image_count,)
        |d - Bc| / |d| over the pixels that the image covers, or NaN if it covers none.
    region_errors : ndarray, shape (image_count, region_count)
        The same error for each region.
    matched : ndarray of bool, shape (image_count,)
        Whether the image shows the modeled object. The model is learned from these images only.
    converged : ndarray of bool, shape (image_count,)
        Whether the image matched and its motion converged.
    start : {"local", "search", "genetic", "fixed"}
        The initialization that was used.
    images : sequence of ndarray
        The input images.
    """

    transforms: np.ndarray
    initial: np.ndarray
    model: Subspace
    coefficients: tuple[np.ndarray, ...]
    errors: np.ndarray
    region_errors: np.ndarray
    matched: np.ndarray
    converged: np.ndarray
    start: str
    images: Images = field(repr=False)
    _point_weights: np.ndarray = field(repr=False)  # of each grid point, 0 to 255

    @cached_property
    def aligned(self) -> np.ndarray:
        """The aligned images, (image_count, height, width[, channels]), with 0 outside an input."""
        formats = {(image.shape[2:], image.dtype) for image in self.images}
        channels, pixel_dtype = next(iter(formats))
        dtype: np.dtype = np.dtype((pixel_dtype, (*self.model.shape, *channels)))
        if len(formats) > 1:  # each image keeps its dtype and channels
            dtype = np.dtype(object)
        count = len(self.transforms)
        return np.fromiter(map(self.warp, range(count)), dtype, count)

    @cached_property
    def weights(self) -> np.ndarray:
        """Aligned (image_count, height, width) weights: 1 for an inlier, 0 if outlier or unused."""
        count = len(self.transforms)
        dtype = np.dtype((np.float32, self.model.shape))
        return np.fromiter(map(self.weights_of, range(count)), dtype, count)

    def weights_of(self, index: int) -> np.ndarray:
        """Return `weights[index]` without computing the weights of the other images."""
        row = self._point_weights[index : index + 1].repeat(self.model.grid.channels, 1)
        weights = np.nan_to_num(self.model.grid.render_frames(row / np.float32(255))[0])
        return weights if weights.ndim == 2 else weights[..., 0]

    def warp(
        self, index: int, image: np.ndarray | None = None, fill: float | None = 0
    ) -> np.ndarray:
        """Warp an input image, or another version of it, into the aligned frame.

        Parameters
        ----------
        index : int
            The index of the input image.
        image : ndarray, optional
            A version of that image with any channels and resolution.
        fill : float or None
            The value outside the image. None replicates its border.

        Returns
        -------
        ndarray
            The aligned image, scaled by the ratio of the size of `image` to that of the input.
        """
        original = self.images[index]
        image = original if image is None else image
        sides = zip(self.model.shape, image.shape, original.shape, strict=False)
        shape = tuple(round(side * new / old) for side, new, old in sides)
        to_original = self.transforms[index] @ build_resize_transform(shape, self.model.shape)
        return warp_image(
            image, build_resize_transform(original.shape, image.shape) @ to_original, shape, fill
        )

    def to_aligned(self, index: int, points: np.ndarray) -> np.ndarray:
        """Map (point_count, 2) `points` from image `index` to the aligned frame, in pixels."""
        return warp_points(points, np.linalg.inv(self.transforms[index]))

    def to_input(self, index: int, points: np.ndarray) -> np.ndarray:
        """Map (point_count, 2) `points` from the aligned frame to image `index`, in pixels."""
        return warp_points(points, self.transforms[index])


def build_alignment(
    level: Level, model: Subspace, state: Registration, start: str, dynamics: float = 0
) -> Alignment:
    """Project registered images onto `model`. `level` holds their unfiltered intensities."""
    grid, tone, count = model.grid, model.tone, len(state.transforms)
    mean = (np.hstack([region.mean for region in model.regions]) - tone.mean) / tone.std
    bases = [region.basis for region in model.regions]
    solver = Solver(Warp(grid, 0), bases, PixelOutlierModel(model.scale), mean=mean)
    region_starts = [region.start for region in grid.regions]

    rank = sum(model.ranks)
    coefficients = np.zeros((count, rank), np.float32)
    grams = np.zeros((count if dynamics else 0, rank, rank))
    squared_errors, energies = np.zeros((2, count, len(bases)))
    point_weights = np.empty((count, grid.size // grid.channels), np.uint8)
    for batch in iterate_batches(np.arange(count), grid.size):
        values, valid = samples = state.sample_images(level, batch)
        coefficients[batch] = solver.project_samples(samples)
        residuals = values - solver.reconstruct_samples(coefficients[batch])
        weights = solver.outlier_model.compute_weights(residuals, valid, 1)
        squared_errors[batch] = np.add.reduceat(np.square(residuals) * valid, region_starts, 1)
        uncentered = values + tone.mean / tone.std
        energies[batch] = np.add.reduceat(np.square(uncentered) * valid, region_starts, 1)
        unit_weights = (weights * model.scale**2).reshape(len(batch), -1, grid.channels)
        point_weights[batch] = 255 * unit_weights.min(2) + 0.5
        if dynamics:
            grams[batch] = solver.compute_grams(weights)
    if dynamics:
        grams[~state.matched] = 0
        coefficients = smooth_coefficients(coefficients, grams, dynamics)

    energies[energies < 1e-6] = np.nan
    with np.errstate(all="ignore"):
        errors = np.sqrt(squared_errors.sum(1) / np.nansum(energies, 1))
    return Alignment(
        transforms=state.transforms,
        initial=state.initial,
        model=model,
        coefficients=tuple(tone.std * coefficients[:, columns] for columns in solver.columns),
        errors=np.where(np.isfinite(errors), errors, np.nan),
        region_errors=np.sqrt(squared_errors / energies),
        matched=state.matched,
        converged=state.matched & (state.step_lengths < MAX_CONVERGED_STEP),
        start=start,
        images=level.images,
        _point_weights=point_weights,
    )


def align(
    images: Images,
    masks: ArrayLike | None = None,
    *,
    initial: ArrayLike | None = None,
    reference: int | None = None,
    motion: str = Settings.motion,
    rank: int | Sequence[int] | None = Settings.rank,
    energy: float = Settings.energy,
    start: str = Settings.start,
    starts: int = Settings.starts,
    seed: int = Settings.seed,
    motion_dynamics: float = Settings.motion_dynamics,
    appearance_dynamics: float = Settings.appearance_dynamics,
    outlier_deviations: float = Settings.outlier_deviations,
    model_pixels: int = Settings.model_pixels,
    progress: Progress = ignore_progress,
) -> Alignment:
    """Jointly estimate a linear subspace of `images` and the transform of each image.

    `mien.subspace.Settings` documents the keywords from `motion` to `model_pixels`.

    Parameters
    ----------
    images : sequence of ndarray, each of shape (height, width[, channels])
        Images of any real dtype and size. NaN marks a missing pixel.
    masks : array_like, shape (height, width) or (region_count, height, width), optional
        The regions, which may overlap. Their shape is that of the aligned frame. Without `initial`
        they are in the coordinates of the `reference` image, which then defaults to 0.
    initial : array_like, shape (image_count, 3, 3) or (3, 3), optional
        Initial transforms, from aligned to input coordinates.
    reference : int, optional
        The index of the image that keeps its initial transform. By default the mean warp is fixed.
    progress : callable
        Receives the completed and the total number of stages.

    Returns
    -------
    Alignment
    """
    settings = Settings(
        motion=motion,
        rank=rank,
        energy=energy,
        start=start,
        starts=starts,
        seed=seed,
        motion_dynamics=motion_dynamics,
        appearance_dynamics=appearance_dynamics,
        outlier_deviations=outlier_deviations,
        model_pixels=model_pixels,
    )
    dof, dynamics = settings.freedom, settings.dynamics
    shapes, channels = validate_images(images)
    if masks is not None and initial is None and reference is None:
        reference = 0
    regions, proposals = resolve_layout(shapes, masks, initial, reference, dof)
    settings.ranks(len(regions))  # raises for a wrong number of ranks, before any work is done
    raise_mmap_threshold()
    grid = Grid.from_masks(regions, model_pixels, channels)
    pyramid = _build_pyramid(grid)
    stage_count = len(pyramid) + 3

    progress(0, stage_count)
    level, state, start_method = _initialize_state(
        images, pyramid[0], proposals, reference, settings
    )
    has_motion = start != "fixed" and len(shapes) > 1
    usable = state.matched
    templates, median_scores = [], []
    for depth, level_grid in enumerate(pyramid):
        progress(depth + 1, stage_count)
        if depth:
            level = Level(images, level_grid, state.transforms)
        if has_motion and (depth or len(pyramid) == 1):
            state = register_images(
                level, state, dof, CONTRAST_SCHEDULE, MAX_EXTRA_ITERATIONS, dynamics
            )
        if depth < 2:  # noise can dominate the scores at finer levels
            state, median_score = _update_matches(level, state, usable, has_motion)
            median_scores.append(median_score)
        templates.append(build_template(level, state))

    progress(stage_count - 2, stage_count)
    tone = _estimate_tone(images, Grid(regions, pyramid[0].shape, channels), state)
    if has_motion:
        state = _refine_on_intensities(level, templates[-1], grid, tone, state, settings)
    if not motion_dynamics:
        state = state.reset_unmatched()

    progress(stage_count - 1, stage_count)
    level = Level(images, grid, state.transforms, tone, margin=0, prefilter=False)
    spaces = learn_eigenspaces(level, state, tone, settings, None)
    count = len(state.select_training_indices(grid))
    model = Subspace(grid, spaces, tuple(templates), tuple(median_scores), tone, count, settings)
    return build_alignment(level, model, state, start_method, appearance_dynamics)


def raise_mmap_threshold() -> None:
    """Free a 30 MiB block, which raises glibc's dynamic mmap threshold to that size.

    Temporary arrays then reuse heap memory. Mapping each one separately doubles the run time.
    """
    np.empty(30 << 20, np.uint8)


def _build_pyramid(grid: Grid) -> list[Grid]:
    """Return grayscale grids over all regions, coarse to fine, at most about an octave apart."""
    union = np.any(grid.frame_masks, 0, keepdims=True)
    finest_pixels = grid.shape[0] * grid.shape[1]
    count = max(0, int(np.ceil(np.log(finest_pixels / COARSEST_PIXELS) / np.log(4) - 0.1)))
    sizes = np.geomspace(COARSEST_PIXELS, finest_pixels, count + 1)[:-1]
    return [*(Grid.from_masks(union, size) for size in sizes), Grid(union, grid.shape)]


def _initialize_state(
    images: Images,
    grid: Grid,
    proposals: list[np.ndarray],
    reference: int | None,
    settings: Settings,
) -> tuple[Level, Registration, str]:
    """Register from each of `proposals` and keep the best. Single images may use the other one."""
    indices = np.arange(len(images))
    candidates = []
    for initial in proposals:
        level = Level(images, grid, initial, margin=SEARCH_MARGIN)
        state = Registration.from_initial(initial)
        sampled = (
            state.sample_images(level, batch) for batch in iterate_batches(indices, grid.size)
        )
        usable = np.hstack([samples.values.any(1) for samples in sampled])
        if not usable.any():
            raise MienError("there is nothing to align: every image is blank or NaN in the region")
        state = replace(state, matched=usable, reference=reference)
        if settings.start == "fixed" or usable.sum() == 1:
            return level, state, "fixed"
        candidates.append((level, *register_coarsely(level, state, settings)))
    if len(candidates) == 1:
        return candidates[0]
    mean_scores = [score_leave_one_out(level, state).mean() for level, state, _ in candidates]
    level, state, method = candidates.pop(int(np.argmax(mean_scores)))
    fallback_level, fallback, _ = candidates[0]
    template = build_template(level, state)
    fallback_transforms, fallback_scores = locate_template(
        fallback_level, template, fallback.initial, settings.freedom, np.inf
    )
    scores = template.score_images(level, indices, state.transforms)
    use_fallback = (fallback_scores > scores + 0.1)[:, None, None]
    state = replace(
        state,
        transforms=np.where(use_fallback, fallback_transforms, state.transforms),
        initial=np.where(use_fallback, fallback.initial, state.initial),
    )
    return Level(images, grid, state.transforms), state, method


def _update_matches(
    level: Level, state: Registration, usable: np.ndarray, has_motion: bool
) -> tuple[Registration, float]:
    """Return `state` with `matched` recomputed, and the median score of the `usable` images."""
    if usable.sum() == 1:
        return state, 1.0
    scores = score_leave_one_out(level, state)
    median_score = compute_quantile(scores[usable])
    matched = usable & is_match(scores, median_score) if has_motion else usable
    top_decile_score = compute_quantile(scores[usable], 0.9)
    if has_motion and (matched.sum() < 2 or top_decile_score < MIN_TOP_DECILE_SCORE):
        raise MienError(
            "the images have nothing in common to align, or their motion exceeds the search "
            f"range (median correlation {median_score:.2f}); give a region around the object"
        )
    return replace(state, matched=matched), median_score


def _refine_on_intensities(
    contrast_level: Level,
    template: Template,
    grid: Grid,
    tone: Tone,
    state: Registration,
    settings: Settings,
) -> Registration:
    """Refine the motion at increasing rank, except where that degrades the match to `template`."""
    max_rank = compute_max_rank(int(state.matched.sum()))
    if max_rank < 3:  # too low to model the lighting
        return state
    level = Level(contrast_level.images, grid, state.transforms, tone)
    schedule = [(min(rank, max_rank), scale_factor) for rank, scale_factor in INTENSITY_SCHEDULE]
    dof, dynamics = settings.freedom, settings.dynamics
    refined = register_images(level, state, dof, schedule, MAX_EXTRA_ITERATIONS, dynamics, MOMENTUM)
    indices = np.arange(len(state.transforms))
    degraded = template.is_degraded(contrast_level, indices, state.transforms, refined.transforms)
    transforms = np.where(degraded[:, None, None], state.transforms, refined.transforms)
    step_lengths = np.where(degraded, state.step_lengths, refined.step_lengths)
    return replace(refined, transforms=transforms, step_lengths=step_lengths)


def _estimate_tone(images: Images, grid: Grid, state: Registration) -> Tone:
    level = Level(images, grid, state.transforms, Tone(0, 1), margin=0, prefilter=False)
    values, valid = state.sample_images(level, subsample_evenly(np.flatnonzero(state.matched), 16))
    intensities = values[valid > 0].astype(float)
    std = max(intensities.std(), 1e-6 * abs(intensities.mean()), 1e-18)
    return Tone(*np.array([intensities.mean(), std], np.float32).tolist())
