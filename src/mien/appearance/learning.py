"""Learn a model from a video: choose frames, register them, and solve for the modes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import cv2
import numpy as np

from mien.appearance.background import estimate_background, separate_body, sort_views
from mien.appearance.canvas import Canvas, compress_images
from mien.appearance.model import (
    BODY_STEP,
    MEAN_STEP,
    MODE_STEP,
    SCENE_STEP,
    STRAIN_UNIT,
    Body,
    Model,
    Settings,
)
from mien.appearance.packets import compute_code_axes
from mien.appearance.training_frames import (
    Mask,
    TrainingFrames,
    select_face_frames,
    select_object_frames,
)
from mien.core.numerics import solve_ridge
from mien.core.settings import Box, PathLike, Progress, ignore_progress
from mien.geometry.transforms import fit_similarity_matrix
from mien.identity.people import Choice
from mien.subspace.alignment import raise_mmap_threshold
from mien.subspace.color_fitting import (
    AFFINE_DOF,
    CROP_MARGIN,
    DETAIL_FILTER,
    PRIOR_DEVIATIONS,
    SINGLE_INDEX,
    SMOOTHING_FILTER,
    build_level,
    detect_occlusions,
)
from mien.subspace.eigenspaces import fit_modular_coefficients
from mien.subspace.factorization import (
    compute_max_rank,
    compute_weighted_mean,
    solve_blended_modes,
    subsample_evenly,
)
from mien.subspace.grid import Grid
from mien.subspace.pyramid import Filter, Level, Samples, Tone
from mien.subspace.registration import Priors, Registration, register_images
from mien.subspace.solver import Parameters
from mien.subspace.warps import Bends, resample_image, warp_points

MIN_NOISE = 4.0  # gray levels
MIN_WEIGHT = 1e-3  # keeps pixels that no frame shows defined
BORDER_WEIGHT = 0.15  # of replicated border pixels; at 0, modes diverge outside the image
FEATHER = 0.012  # of the canvas's width

# Each stage lists iterations as (rank per region, robust scale in standard deviations). Bends are
# refined between stages. A high rank too early would absorb the misalignment.
STAGES = [[(1, 6.0)] * 2, [(3, 6.0)] * 2, [(5, 6.0)] * 2 + [(8, 6.0)] * 2]
FILTER = SMOOTHING_FILTER._replace(shading_fraction=0.5)
CONTRAST = Tone(0, 0.2)
FLOW_FRAMES, FLOW_DOWNSCALE, FLOW_RIDGE = 150, 2, 0.15
MAX_FLOW_RESIDUAL = 0.04  # of the canvas's width


def learn(
    path: PathLike,
    masks: Sequence[Mask] | None = None,
    *,
    energy: float = Settings.energy,
    coefficients: int | None = Settings.coefficients,
    shared: int = Settings.shared,
    bends: int = Settings.bends,
    size: int = Settings.size,
    frames: int = Settings.frames,
    start: float = Settings.start,
    end: float | None = Settings.end,
    largest: bool = False,
    region: Box | None = None,
    progress: Progress = ignore_progress,
) -> Model:
    """Learn an appearance model of the face or object in a video.

    Parameters
    ----------
    path
        The video file.
    masks
        One image file or array per region of an object, in the first frame. Disables face tracking.
    energy, coefficients
        The fraction of each region's variance to keep, or instead a total coefficient count.
    shared
        The number of coefficients that span all regions.
    bends
        The number of non-rigid warp modes. With 0 the motion is affine, as in the paper.
    size, frames
        The maximum width of the face or masks in pixels, and the maximum training frame count.
    start, end
        The interval to learn from, in seconds.
    largest, region
        Select one of several faces: the largest, or the one in (x, y, width, height).

    Returns
    -------
    Model
    """
    settings = Settings(energy, coefficients, shared, bends, size, frames, start, end)
    raise_mmap_threshold()
    if masks is None:
        training = select_face_frames(path, settings, Choice(largest, region), progress)
    else:
        training = select_object_frames(path, masks, settings, progress)
    return build_model(register_frames(training), settings)


def build_model(training: TrainingFrames, settings: Settings) -> Model:
    """Solve for the coefficients on the grid, then for their modes on the full canvas."""
    canvas, state, grid = training.canvas, training.state, training.canvas.grid
    samples = _sample_on_grid(training, training.crops, SMOOTHING_FILTER)
    inlier_maps, noise = detect_occlusions(grid, samples, MIN_NOISE)
    weights = inlier_maps.reshape(len(inlier_maps), -1)[:, grid.point_indices] * samples.valid
    mean_color = grid.compute_mean_colors(compute_weighted_mean(samples.values, weights), weights)
    gains = np.maximum(
        (grid.compute_mean_colors(samples.values, weights) + 1) / (mean_color + 1), 0.2
    )
    detail = _sample_on_grid(
        training, _divide_by_gains(training.crops, gains), DETAIL_FILTER
    ).values
    rank_settings = settings.energy, settings.coefficients, settings.shared
    layers = fit_modular_coefficients(grid, detail, weights, *rank_settings)
    del samples, weights, detail  # lowers the peak memory
    warped_frames = _warp_to_canvas(training, _divide_by_gains(training.crops, gains), inlier_maps)
    mean, modes = solve_blended_modes(warped_frames, layers, _compute_region_weights(canvas))

    coefficients = np.hstack([gains - 1, *layers])
    parameters = Parameters(training.to_scene @ state.transforms, state.bends, coefficients)
    arrays: dict[str, Any] = dict(canvas.to_arrays())
    views = sort_views([(image, parameters[row]) for row, image in training.scenes.items()])
    view_body = body = Body.from_arrays(arrays, canvas)
    if canvas.landmarks:
        view_body, body = separate_body(canvas, views, mean)
        mean = body.colors[body.canvas_box]
        arrays["body"] = compress_images(body.colors[None] * body.support[..., None], BODY_STEP)
        arrays |= {"body_opacity": body.opacity, "body_origin": body.origin}
    opacity = body.support[body.canvas_box] * (canvas.outline if body.is_articulated else 1)
    boxes = []
    for index, layer in enumerate(modes):
        layer *= opacity[..., None].repeat(3, 2)
        x, y, width, height = box = _compute_support_box(layer)
        boxes.append(box)
        cropped = layer[:, y : y + height, x : x + width]
        arrays[f"modes_{index}"] = compress_images(cropped, MODE_STEP)
    scene = estimate_background(views, view_body)
    arrays |= {
        "mean": compress_images(mean[None], MEAN_STEP),
        "boxes": boxes,
        "frames": training.frames,
        "sample_strains": _measure_strains(grid, state.transforms).astype(np.float16),
        "sample_bends": state.bends.astype(np.float16),
        "sample_mixes": coefficients.astype(np.float16),
        "expressions": training.expressions.astype(np.float16),
        "stand_ins": training.sample_indices,
        "scene": compress_images(scene[None].astype(np.float32), SCENE_STEP),
        "scene_shape": scene.shape[:2],
        "home": views[0][1].transform,
        "noise": noise.astype(np.float16),
        "code_axes": np.eye(AFFINE_DOF + len(canvas.bends) + coefficients.shape[1]),
        "settings": json.dumps(asdict(settings)),
    }
    del modes, layer, cropped
    arrays |= {f"signal_{name}": np.float16(values) for name, values in training.signals.items()}
    code_axes = compute_code_axes(Model(arrays), parameters)
    return Model(arrays | {"code_axes": code_axes.astype(np.float32)})


def _measure_strains(grid: Grid, transforms: np.ndarray) -> np.ndarray:
    """Return the stretch and shear that each of `transforms` adds to the nearest similarity."""
    similarities = fit_similarity_matrix(grid.corners, warp_points(grid.corners, transforms))
    return grid.compute_motion(similarities, transforms, AFFINE_DOF)[:, -2:] / STRAIN_UNIT


def _divide_by_gains(crops: Iterable[np.ndarray], gains: np.ndarray) -> Iterator[np.ndarray]:
    return map(cv2.transform, crops, map(np.diag, 1 / gains), strict=True)


def _sample_on_grid(
    training: TrainingFrames, crops: Iterable[np.ndarray], image_filter: Filter
) -> Samples:
    rows, state = [], training.state
    for crop, transform, bend in zip(crops, state.transforms, state.bends, strict=True):
        level = build_level(training.canvas.grid, [crop], transform[None], image_filter)
        rows.append(level.sample_images(SINGLE_INDEX, transform[None], bend[None]))
    return Samples(*np.concatenate(rows, 1))


def _warp_to_canvas(
    training: TrainingFrames, crops: Iterable[np.ndarray], inlier_maps: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each frame on the canvas, with the weight of each pixel."""
    canvas, state = training.canvas, training.state
    to_grid = np.linalg.inv(canvas.grid.to_frame)
    for row, (crop, inliers) in enumerate(zip(crops, inlier_maps, strict=True)):
        transform, bend = state.transforms[row], state.bends[row]
        ones = np.ones(crop.shape[:2], np.float32)
        coverage = resample_image(ones, transform, canvas.shape, BORDER_WEIGHT)
        weights = coverage * resample_image(inliers, to_grid, canvas.shape, 1)
        yield canvas.bends.unwarp_image(crop, transform, bend), np.maximum(weights, MIN_WEIGHT)


def _compute_region_weights(canvas: Canvas) -> np.ndarray:
    """Return the (regions, height, width) blending weight of each region."""
    masks = canvas.masks.copy()
    # hair, ears and neck are not sampled; assign them to the face region
    if canvas.landmarks:
        masks[-1] = ~masks[:-1].any(0)
    sigma = FEATHER * canvas.shape[1]
    blurred = np.array([cv2.GaussianBlur(mask, (0, 0), sigma) for mask in masks.astype(np.float32)])
    return blurred / np.maximum(blurred.sum(0), 0.25)


def _compute_support_box(modes: np.ndarray) -> tuple[int, int, int, int]:
    nonzero = np.maximum(modes.max(0, initial=0), -modes.min(0, initial=0)).max(2) > 0.01
    if nonzero.mean() > 0.3 or not nonzero.any():  # a large layer renders faster at full size
        nonzero[:] = True
    return cv2.boundingRect(nonzero.astype(np.uint8))


def register_frames(training: TrainingFrames) -> TrainingFrames:
    """Refine each frame's motion so that the frames best fit a common subspace."""
    canvas, state = training.canvas, training.state
    priors = Priors(state, np.repeat(PRIOR_DEVIATIONS[:2], [AFFINE_DOF, len(canvas.bends)]))
    max_rank = compute_max_rank(len(training.frames))
    grid = _build_gray_grid(canvas)
    level = Level(training.crops, grid, state.transforms, CONTRAST, CROP_MARGIN, FILTER)
    for stage, rounds in enumerate(STAGES):
        if stage and len(canvas.bends):
            canvas = replace(canvas, bends=_refine_bends(canvas.bends, training.crops, state))
            level.grid = _build_gray_grid(canvas)
        schedule = [(min(rank, max_rank), scale) for rank, scale in rounds]
        state = register_images(level, state, AFFINE_DOF, schedule, priors=priors)
    return replace(training, canvas=canvas, state=state)


def _build_gray_grid(canvas: Canvas) -> Grid:
    return Grid(canvas.masks, canvas.grid.shape, 1, canvas.bends, canvas.grid.region_weights)


def _refine_bends(bends: Bends, crops: Sequence[np.ndarray], state: Registration) -> Bends:
    """Add to each bend the residual optical flow that correlates with its coefficient.

    Landmarks do not cover hair, ears or glasses, and are imprecise elsewhere.
    """
    rows = subsample_evenly(np.arange(len(crops)), FLOW_FRAMES)
    size = bends.shape[1] // FLOW_DOWNSCALE, bends.shape[0] // FLOW_DOWNSCALE
    gray_images = []
    for row in rows:
        gray = cv2.cvtColor(crops[row], cv2.COLOR_RGB2GRAY)
        unwarped = bends.unwarp_image(gray, state.transforms[row], state.bends[row])
        gray_images.append(cv2.resize(unwarped, size, interpolation=cv2.INTER_AREA))
    median = np.median(gray_images, 0).astype(np.uint8)
    estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(1)
    mesh = bends.flows.shape[2:0:-1]
    flows = (cv2.resize(estimator.calc(median, gray, None), mesh) for gray in gray_images)
    residuals = FLOW_DOWNSCALE * np.array([cv2.GaussianBlur(flow, (0, 0), 1) for flow in flows])
    limit = MAX_FLOW_RESIDUAL * bends.shape[1]
    centered = state.bends[rows] - state.bends[rows].mean(0)
    weights = solve_ridge(centered.T @ centered, centered.T, FLOW_RIDGE * len(rows))
    corrections = np.tensordot(weights, residuals.clip(-limit, limit), 1)
    return Bends(bends.shape, (bends.flows + corrections).astype(np.float32))
