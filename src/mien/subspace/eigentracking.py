"""Fitting of new images to a learned model (eigentracking), and incremental model updates."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import cv2
import numpy as np
from numpy.typing import ArrayLike

from mien.subspace.alignment import Alignment, build_alignment
from mien.subspace.eigenspaces import learn_eigenspaces
from mien.subspace.factorization import PixelOutlierModel
from mien.subspace.initialization import SEARCH_MARGIN, locate_template
from mien.subspace.inputs import propose_transforms, validate_images, validate_transforms
from mien.subspace.model import Subspace, is_match
from mien.subspace.pyramid import Images, Level
from mien.subspace.registration import Registration
from mien.subspace.solver import Solver, Warp
from mien.subspace.warps import (
    build_resize_transform,
    build_scaling,
    compute_corners,
    compute_scale,
    resample_image,
    warp_points,
)

MAX_TEMPLATE_STEPS = 8
ANNEALING = (2, 1, 1, 1, 1, 1)
SEARCH_SCORE_RATIO = 0.85  # an image below this fraction of the median score is searched

THUMBNAIL_SIDE = 24  # in pixels
PEAK_COUNT = 2
FINDER_SCORE_RATIO = 0.75  # lowers the threshold: a strong expression matches the mean poorly


class Eigentracker:
    """Estimates the motion and coefficients of images under `model`. Reuse it: it caches."""

    def __init__(self, model: Subspace) -> None:
        self.model = model
        mean, std = model.tone
        # Gain and offset are free, so that lighting absent from the model does not bias the motion.
        bases = [
            np.vstack([(region.mean - mean) / std, np.ones_like(region.mean), region.basis])
            for region in model.regions
        ]
        warp = Warp(model.grid, model.settings.freedom)
        self._solver = Solver(warp, bases, PixelOutlierModel(model.scale))

    def fit(
        self, images: Images, initial: ArrayLike | None = None, *, search: bool = True
    ) -> Alignment:
        """Estimate the motion and coefficients of each image.

        Parameters
        ----------
        images : sequence of ndarray, each of shape (height, width[, channels])
        initial : array_like, shape (image_count, 3, 3) or (3, 3), optional
            Initial transforms. By default the aligned frame is centered on each image.
        search : bool
            Whether to run a template search for images whose local fit scores poorly.

        Returns
        -------
        Alignment
        """
        state = self.register(images, initial, search)
        level = _build_intensity_level(self.model, images, state)
        return build_alignment(level, self.model, state, "search" if search else "local")

    def project(self, images: Images, transforms: ArrayLike) -> Alignment:
        """Like `fit`, but with the motion fixed at the (image_count, 3, 3) `transforms`."""
        count = len(validate_images(images)[0])
        state = Registration.from_initial(validate_transforms(transforms, count, self.model.shape))
        level = _build_intensity_level(self.model, images, state)
        return build_alignment(level, self.model, state, "fixed")

    def track(
        self, frames: Iterable[np.ndarray], initial: ArrayLike | None = None
    ) -> Iterator[Alignment]:
        """Yield the `fit` of each frame, starting from the last match or else from `initial`."""
        last_transform = initial
        for frame in frames:
            result = self.fit([frame], last_transform)
            if not result.matched[0] and last_transform is not initial:
                retry = self.fit([frame], initial)
                result = retry if retry.matched[0] else result
            if result.matched[0]:
                last_transform = result.transforms
            yield result

    def register(self, images: Images, initial: ArrayLike | None, search: bool) -> Registration:
        """Like `fit`, but estimate only the motion."""
        model, dof = self.model, self.model.settings.freedom
        origins, transforms, scores = self._locate_coarsely(images, initial, search)
        indices = np.arange(len(transforms))
        level = Level(images, model.templates[0].grid, transforms)
        for depth, template in enumerate(model.templates[1:], 1):
            level = Level(images, template.grid, transforms)
            transforms = template.refine_transforms(
                level, indices, transforms, dof, MAX_TEMPLATE_STEPS
            )
            if depth == 1:
                scores = template.score_images(level, indices, transforms)
        matched = is_match(scores, model.usual_agreements[-1])

        indices = np.flatnonzero(matched)
        intensity_level = Level(images, model.grid, transforms, model.tone, prefilter=False)
        refined, step_lengths = self._solver.refine_transforms(
            intensity_level, indices, transforms[indices], ANNEALING
        )
        accepted = ~model.templates[-1].is_degraded(level, indices, transforms[indices], refined)
        state = replace(Registration.from_initial(origins), transforms=transforms, matched=matched)
        state.transforms[indices[accepted]] = refined[accepted]
        state.step_lengths[indices[accepted]] = step_lengths[accepted]
        return state.reset_unmatched()

    def _locate_coarsely(
        self, images: Images, initial: ArrayLike | None, search: bool
    ) -> list[np.ndarray]:
        """Return each image's best initial transform, with its result and score at level 0."""
        model, shapes = self.model, validate_images(images)[0]
        template, dof = model.templates[0], model.settings.freedom
        if initial is None:
            proposals = propose_transforms(shapes, model.shape, dof)
        else:
            proposals = [validate_transforms(initial, len(shapes), model.shape)]
        min_score = SEARCH_SCORE_RATIO * model.usual_agreements[0] if search else -np.inf
        candidates = []
        for origins in proposals:
            level = Level(images, template.grid, origins, margin=SEARCH_MARGIN)
            candidates.append((origins, *locate_template(level, template, origins, dof, min_score)))
        columns = [np.stack(column) for column in zip(*candidates, strict=True)]
        best_indices = columns[-1].argmax(0)
        return [column[best_indices, np.arange(len(shapes))] for column in columns]


def update(model: Subspace, images: Images, initial: ArrayLike | None = None) -> Alignment:
    """Align new images to a model and update it incrementally, without its training images.

    Parameters
    ----------
    model : Subspace
    images, initial
        As in `Eigentracker.fit`.

    Returns
    -------
    Alignment
        Its `model` is the updated model. The argument is not modified.
    """
    state = Eigentracker(model).register(images, initial, search=True)
    level = _build_intensity_level(model, images, state)
    if count := len(state.select_training_indices(model.grid)):
        spaces = learn_eigenspaces(level, state, model.tone, model.settings, model)
        model = replace(model, regions=spaces, count=model.count + count)
    return build_alignment(level, model, state, "search")


def _build_intensity_level(model: Subspace, images: Images, state: Registration) -> Level:
    return Level(images, model.grid, state.transforms, model.tone, margin=0, prefilter=False)


class ObjectFinder:
    """Searches whole `uint8` RGB images, beyond the search range of an `Eigentracker`."""

    def __init__(self, model: Subspace) -> None:
        *coarse_scores, median_score = model.usual_agreements
        relaxed_scores = (*coarse_scores, FINDER_SCORE_RATIO * median_score)
        self._tracker = Eigentracker(replace(model, usual_agreements=relaxed_scores))
        mean = model.reconstruct([np.zeros((1, rank)) for rank in model.ranks])[0]
        gray = np.atleast_3d(mean).mean(2)
        self._template = 255 * np.nan_to_num(gray, nan=np.nanmean(gray)).astype(np.float32)

    def iterate_candidates(
        self, image: np.ndarray, poses: list[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yield transforms that match: near each of `poses`, then at any translation of them."""
        translated = (peak for pose in poses for peak in self._search_translations(image, pose))
        for initial in chain(poses, translated):
            state = self._tracker.register([image], initial, search=True)
            if state.matched[0]:
                yield state.transforms[0]

    def _search_translations(self, image: np.ndarray, pose: np.ndarray) -> Iterator[np.ndarray]:
        step = np.sqrt(self._template.size) / THUMBNAIL_SIDE
        size = np.ceil(np.array(image.shape[1::-1]) / max(1, compute_scale(pose) * step)).astype(
            int
        )
        resized = cv2.resize(image, size, interpolation=cv2.INTER_AREA).mean(2, np.float32)
        to_resized = build_resize_transform(image.shape, resized.shape)
        corners = warp_points(compute_corners(self._template.shape), to_resized @ pose)
        shape = np.ceil(np.ptp(corners, axis=0)[::-1]).astype(int)
        if (shape > resized.shape).any():
            return
        to_thumbnail = build_scaling(1, -corners.min(0) - 0.5) @ to_resized @ pose
        blurred = cv2.GaussianBlur(self._template, (0, 0), 0.4 * step)
        thumbnail = resample_image(blurred, np.linalg.inv(to_thumbnail), tuple(shape), None)
        scores = cv2.matchTemplate(resized, thumbnail, cv2.TM_CCOEFF_NORMED)
        for _ in range(PEAK_COUNT):
            peak = cv2.minMaxLoc(scores)[3]
            cv2.circle(scores, peak, THUMBNAIL_SIDE // 3, -1, cv2.FILLED)  # non-maximum suppression
            yield np.linalg.inv(to_resized) @ build_scaling(1, peak) @ to_thumbnail
