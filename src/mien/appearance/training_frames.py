"""Select the training frames and lay out the canvas, for a face or for a masked object."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mien.appearance.canvas import (
    DEFORMABLE_POINTS,
    MEASURE_SCALES,
    RIGID_POINTS,
    SIGNAL_SCALES,
    Canvas,
    MeanShape,
    fill_gaps,
    measure_expression,
    refit_lips,
)
from mien.appearance.model import MIN_FRAME_COUNT, Settings
from mien.appearance.tracking import create_default_backend, read_frames, track_single_face
from mien.core import ibug
from mien.core.errors import MienError, warn
from mien.core.settings import PathLike, Progress, ignore_progress
from mien.core.tracks import Tracks
from mien.geometry.transforms import compute_bounding_box, fit_affine_matrix, fit_similarity_matrix
from mien.identity.people import Choice
from mien.media.frame import Frame
from mien.media.images import ImageStore, read_mask
from mien.subspace.alignment import Alignment, align
from mien.subspace.eigentracking import Eigentracker, ObjectFinder
from mien.subspace.factorization import (
    compute_principal_axes,
    select_diverse_rows,
    subsample_evenly,
)
from mien.subspace.inputs import validate_masks
from mien.subspace.pyramid import crop_and_downsample, iterate_batches
from mien.subspace.registration import Registration
from mien.subspace.warps import (
    Bends,
    build_pixel_grid,
    build_resize_transform,
    build_scaling,
    compute_corners,
    compute_scale,
    resample_image,
    warp_points,
)

MAX_SCENE_SIDE = 1280

REGIONS = ("left_eye", "right_eye", "mouth", "face")
MIN_FACE_WIDTH = 80
# Around the landmarks, in face widths: left and top, then right and bottom.
MARGINS = np.array([[0.3, 0.7], [0.3, 0.25]])
MESH_SHAPE = (48, 40)
SPLINE_SMOOTHING = 2e-3
BORDER_GAIN = 0.8
MIN_DEVIATION = 0.015  # in face widths; limits noise gain for a nearly rigid face

SCENE_COUNT = 20
MAX_CROP_BYTES = 8 << 20  # in memory
# A face is occluded below this fraction of the video's top decile of confidence, and for a margin.
MIN_CONFIDENCE_RATIO, OCCLUSION_MARGIN_SECONDS = 0.9, 0.3
MIN_UNOCCLUDED_FRACTION = 0.1

OBJECT_PIXELS, OBJECT_RANK = 72 * 72, 8  # of the subspace that locates an object
MAX_MASK_COUNT = 16
MAX_FRAME_BYTES = 768 << 20
FEATHER = 0.02  # of the masks' size
Mask = str | Path | np.ndarray


@dataclass(frozen=True, eq=False)
class TrainingFrames:
    """The selected frames, cropped to the object, and the canvas's registration in each."""

    canvas: Canvas
    frames: np.ndarray  # indices in the video
    crops: Sequence[np.ndarray]
    # (frames, 3, 3), from each crop to its frame in `scenes` coordinates
    to_scene: np.ndarray
    state: Registration  # of the canvas in the crops
    expressions: np.ndarray  # (frames, measures); no measures without a tracker
    signals: dict[str, np.ndarray]  # (frames,) each
    sample_indices: np.ndarray  # per video frame, the index of the nearest sample, or -1
    scenes: dict[int, np.ndarray]  # a few uncropped frames, by sample index


def read_interval(path: PathLike, settings: Settings, progress: Progress) -> Iterator[Frame]:
    """Yield the frames from `settings.start` to `settings.end`."""
    frames = dropwhile(lambda frame: frame.time < settings.start, read_frames(path, progress))
    count = 0
    for frame in takewhile(lambda frame: settings.end is None or frame.time < settings.end, frames):
        count += 1
        yield frame
    qualifier = " between start and end" if settings.start or settings.end else ""
    check_frame_count(path, count, "frames" + qualifier)


def check_frame_count(path: PathLike, count: int, subject: str) -> None:
    """Raise `MienError` if `count` is below `MIN_FRAME_COUNT`."""
    if count < MIN_FRAME_COUNT:
        counts = f"{count}, below the minimum of {MIN_FRAME_COUNT}"
        raise MienError(f"{path}: too few {subject} to learn from: {counts}")


def downscale_image(image: np.ndarray, side: int = MAX_SCENE_SIDE) -> tuple[np.ndarray, np.ndarray]:
    """Downscale `image` to at most `side` pixels per side. Return it and the transform."""
    size = np.ceil(np.array(image.shape[1::-1]) * min(1, side / max(image.shape))).astype(int)
    downscaled = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    return downscaled, build_resize_transform(image.shape, downscaled.shape)


def build_face_canvas(points: np.ndarray, settings: Settings) -> Canvas:
    """Return a canvas around the upright mean of (frames, 68, 2) points."""
    width = np.median(np.linalg.norm(points[:, 16] - points[:, 0], axis=1))
    width = min(max(width, MIN_FACE_WIDTH), settings.size)
    level_eyes, eyes = np.array([[-1.0, 0], [1, 0]]), list(ibug.OUTER_EYE_CORNERS)
    upright = [warp_points(face, fit_similarity_matrix(face[eyes], level_eyes)) for face in points]
    anchors = np.mean(upright, 0)[RIGID_POINTS]
    faces = [warp_points(face, fit_affine_matrix(face[RIGID_POINTS], anchors)) for face in points]
    mean = np.mean(faces, 0)
    mean = (mean - mean.min(0)) * width / np.ptp(mean[:, 0]) + MARGINS[0] * width
    shape = tuple(np.ceil(mean.max(0) + MARGINS[1] * width).astype(int).tolist()[::-1])
    masks, positions = build_face_masks(mean, shape), build_pixel_grid(shape)
    # The outline is a feathered rounded box. It narrows below the ears, because the neck and
    # shoulders do not move with the head.
    radius = (np.abs((2 * positions + 1) / shape[::-1] - 1) ** 3).sum(2) ** (1 / 3)
    distance = cv2.distanceTransform(np.uint8(~masks.any(0)), cv2.DIST_L2, 5) / width
    margin = np.interp(positions[..., 1], mean[[2, 4], 1], (0.5, 0.3))
    outline = np.minimum(np.interp(radius, (0.82, 0.98), (1, 0)), (margin - distance) / 0.1)
    landmarks, bends = _learn_bends(points, mean, shape, settings.bends)
    return Canvas(REGIONS, masks, outline.clip(0, 1).astype(np.float32), bends, landmarks)


def build_face_masks(mean: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return (4, height, width) masks that do not overlap, in the order of `REGIONS`."""
    positions, span = build_pixel_grid(shape), np.linalg.norm(mean[45] - mean[36])

    def build_ellipse(
        points: np.ndarray, margins: tuple[float, float], offset: float
    ) -> np.ndarray:
        center = (points.min(0) + points.max(0)) / 2 - (0, offset * span)
        radii = np.ptp(points, axis=0) / 2 + span * np.array(margins)
        return (np.abs((positions - center) / radii) ** 3).sum(2) <= 1

    left = build_ellipse(mean[ibug.LEFT_EYE], (0.11, 0.13), 0.02)
    right = build_ellipse(mean[ibug.RIGHT_EYE], (0.11, 0.13), 0.02)
    mouth = build_ellipse(mean[ibug.MOUTH], (0.13, 0.11), -0.02)
    hull = cv2.convexHull(np.rint(np.r_[mean, mean[ibug.BROWS] - (0, 0.3 * span)]).astype(np.int32))
    face = dilate_mask(cv2.fillConvexPoly(np.zeros(shape, np.uint8), hull, 1), 0.07 * span)
    return np.stack([left, right & ~left, mouth & ~left & ~right, face & ~(left | right | mouth)])


def dilate_mask(mask: np.ndarray, pixels: float | np.floating | np.ndarray) -> np.ndarray:
    """Return the pixels within a distance of `pixels` from `mask`."""
    return cv2.distanceTransform(np.uint8(mask == 0), cv2.DIST_L2, 5) <= pixels


def _learn_bends(
    points: np.ndarray, mean: np.ndarray, shape: tuple[int, ...], count: int
) -> tuple[MeanShape, Bends]:
    """Compute the principal non-rigid modes of `points`, and interpolate each with a spline."""
    from scipy.interpolate import RBFInterpolator

    full_rank = MeanShape(mean, np.eye(2 * len(DEFORMABLE_POINTS)))
    offsets = np.array([full_rank.estimate_warp(face)[1] for face in points], np.float32)
    axes, energies = compute_principal_axes(offsets, count)
    minimum = MIN_DEVIATION * np.ptp(mean[:, 0])
    deviations = np.maximum(np.sqrt(energies / len(points)), minimum)[:, None]
    if not len(axes):
        return MeanShape(mean, axes), Bends.create_empty(shape)
    displacements = (axes * deviations).reshape(len(axes), -1, 2).swapaxes(0, 1)
    # The canvas border moves with its nearest landmarks.
    corners = compute_corners(shape)
    border = np.r_[corners, (corners + corners[[1, 3, 0, 2]]) / 2]
    weights = np.square(border[:, None] - mean[DEFORMABLE_POINTS]).sum(2) ** -3
    weights = weights / weights.sum(1, keepdims=True)
    values = np.r_[displacements, BORDER_GAIN * np.tensordot(weights, displacements, 1)]
    knots = np.r_[mean[DEFORMABLE_POINTS], border] / shape[1]
    spline = RBFInterpolator(knots, values, smoothing=SPLINE_SMOOTHING)
    mesh = warp_points(
        build_pixel_grid(MESH_SHAPE).reshape(-1, 2), build_resize_transform(MESH_SHAPE, shape)
    )
    flows = spline(mesh / shape[1]).reshape(*MESH_SHAPE, len(axes), 2).transpose(2, 0, 1, 3)
    return MeanShape(mean, axes / deviations), Bends(shape, np.ascontiguousarray(flows, np.float32))


def select_face_frames(
    path: PathLike, settings: Settings, choice: Choice, progress: Progress
) -> TrainingFrames:
    """Track the face, then decode the video again to crop a diverse sample of frames."""
    tracks = track_single_face(path, read_interval(path, settings, progress), choice)
    check_frame_count(path, len(tracks), "frames with the face")
    blocks = (tracks[rows] for rows in iterate_batches(np.arange(len(tracks)), 136))
    measures = [measure_expression(block.points, block.openness, block.pose) for block in blocks]
    expressions = np.nan_to_num(np.vstack(measures))
    curves = {
        name: fill_gaps(tracks.curves[name]) for name in SIGNAL_SCALES if name in tracks.curves
    }
    curves = {name: values for name, values in curves.items() if np.isfinite(values).all()}
    scaled_curves = [values / SIGNAL_SCALES[name] for name, values in curves.items()]
    features = np.column_stack([expressions / MEASURE_SCALES, *scaled_curves]).astype(np.float32)
    unoccluded = _find_unoccluded_rows(tracks)
    positions, nearest = select_diverse_rows(features[unoccluded], settings.frames)
    rows = unoccluded[positions]
    sample_indices = np.full(tracks.frame[-1] + 1, -1, np.int16)
    next_unoccluded = np.searchsorted(unoccluded, np.arange(len(tracks)))
    sample_indices[tracks.frame] = nearest.take(next_unoccluded, mode="clip")

    selected, backend = tracks[rows], create_default_backend(is_still_image=True)
    frames, points = selected.frame, selected.points.astype(float)
    canvas = build_face_canvas(points, settings)
    assert canvas.landmarks
    warps = map(canvas.landmarks.estimate_warp, points)
    transforms, bends = map(np.array, zip(*warps, strict=True))
    scene_rows = subsample_evenly(np.arange(len(rows)), SCENE_COUNT)
    crops, to_crops, scenes = ImageStore(MAX_CROP_BYTES), [], {}
    for frame in read_frames(path, ignore_progress, quiet=True):
        if frame.index == frames[row := len(crops)]:
            image = frame.to_rgb()
            corners = warp_points(compute_corners(canvas.shape), transforms[row])
            box = compute_bounding_box(corners, 8, image.shape)
            crop, to_crop = crop_and_downsample(image, box, compute_scale(transforms[row]) / 1.1)
            crops.append(crop.copy())
            to_crops.append(to_crop)
            points[row] = refit_lips(backend, frame.luma, points[row])
            if row in scene_rows:
                scenes[row], _ = downscale_image(image)
            if row == len(frames) - 1:
                break
    else:
        raise MienError(f"{path}: changed while it was being read")
    to_scene = build_resize_transform(image.shape, scenes[0].shape) @ np.linalg.inv(to_crops)
    state = Registration.from_initial(to_crops @ transforms, bends)
    measured = np.nan_to_num(measure_expression(points, selected.openness, selected.pose))
    signals = {name: values[rows] for name, values in curves.items()}
    return TrainingFrames(
        canvas, frames, crops, to_scene, state, measured, signals, sample_indices, scenes
    )


def _find_unoccluded_rows(tracks: Tracks) -> np.ndarray:
    """Return the rows in which nothing covers the face, or all rows if those are too few.

    A resting hand is no outlier, so the modes would learn it, and show it faintly in other frames.
    """
    threshold = MIN_CONFIDENCE_RATIO * np.quantile(tracks.confidence, 0.9)
    occluded_times = tracks.time[tracks.confidence < threshold]
    before, after = (
        np.searchsorted(occluded_times, tracks.time + sign * OCCLUSION_MARGIN_SECONDS)
        for sign in (-1, 1)
    )
    rows = np.flatnonzero(before == after)
    min_count = max(MIN_FRAME_COUNT, MIN_UNOCCLUDED_FRACTION * len(tracks))
    return rows if len(rows) >= min_count else np.arange(len(tracks))


def select_object_frames(
    path: PathLike, masks: Sequence[Mask], settings: Settings, progress: Progress
) -> TrainingFrames:
    """Align the frames to the first without a face tracker, and keep a diverse sample."""
    masks = [region_mask for mask in masks for region_mask in _expand_mask_directory(mask)]
    if not 0 < len(masks) <= MAX_MASK_COUNT:
        raise MienError(f"there are {len(masks)} masks; give from 1 to {MAX_MASK_COUNT}")
    frames = read_interval(path, settings, progress)
    first = next(frames)
    regions, to_frame = _build_region_masks(masks, first.luma.shape, settings.size)
    step = to_frame[0, 0] / 1.1
    stride, crops, to_crop = _subsample_frames(first, frames, step, 2 * settings.frames)
    try:
        alignment = _align_to_first(crops, regions, to_crop @ to_frame)
    except MienError as error:
        raise MienError(f"{path}: {error}") from error
    matched_rows = np.flatnonzero(alignment.matched)
    check_frame_count(path, len(matched_rows), "frames that show what the masks cover")
    if len(matched_rows) < len(crops):
        warn(path, f"{len(crops) - len(matched_rows)} frames did not show what the masks cover")

    selected, nearest = select_diverse_rows(
        np.hstack(alignment.coefficients)[matched_rows], settings.frames
    )
    rows, sample_indices = matched_rows[selected], np.full(len(crops), -1, np.int16)
    sample_indices[matched_rows] = nearest
    sigma = FEATHER * max(regions.shape)
    blurred = cv2.GaussianBlur(regions.any(0).astype(np.float32), (0, 0), sigma)
    names = tuple(f"region_{number + 1}" for number in range(len(regions)))
    outline, bends = np.minimum(2 * blurred, 1), Bends.create_empty(blurred.shape)
    scene, to_scene = downscale_image(first.to_rgb())
    return TrainingFrames(
        canvas=Canvas(names, regions, outline, bends, finder=alignment.model),
        frames=first.index + stride * rows,
        crops=[crops[row] for row in rows],
        to_scene=np.tile(to_scene @ np.linalg.inv(to_crop), (len(rows), 1, 1)),
        state=Registration.from_initial(alignment.transforms[rows]),
        expressions=np.zeros((len(rows), 0)),
        signals={},
        sample_indices=np.r_[np.full(first.index, -1, np.int16), sample_indices.repeat(stride)],
        scenes={0: scene},
    )


def _expand_mask_directory(mask: Mask) -> Sequence[Mask]:
    """Return the PNG files in `mask` if it is a directory, or else `[mask]`."""
    if isinstance(mask, np.ndarray) or not Path(mask).is_dir():
        return [mask]
    return sorted(Path(mask).glob("[!.]*.[pP][nN][gG]"))


def _align_to_first(images: list[np.ndarray], regions: np.ndarray, first: np.ndarray) -> Alignment:
    """Align `images` to the first, then search the whole of each unmatched image."""
    options: dict[str, Any] = {"model_pixels": OBJECT_PIXELS, "rank": OBJECT_RANK, "starts": 1}
    alignment = align(images, regions, initial=first, reference=0, start="genetic", **options)
    if alignment.matched.all():
        return alignment
    finder = ObjectFinder(alignment.model)
    transforms, matched = alignment.transforms.copy(), alignment.matched.copy()
    for index in np.flatnonzero(~matched):
        previous = transforms[index - 1] if index and matched[index - 1] else first
        transform = next(finder.iterate_candidates(images[index], [previous, first]), None)
        if transform is not None:
            transforms[index], matched[index] = transform, True
    return replace(Eigentracker(alignment.model).project(images, transforms), matched=matched)


def _build_region_masks(
    masks: Sequence[Mask], shape: tuple[int, ...], size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks on a canvas around them, and the canvas-to-frame transform.

    An overlap is assigned to the smaller mask, so a face mask may include the eyes.
    """
    arrays = [
        mask if isinstance(mask, np.ndarray) else read_mask(Path(mask), shape) for mask in masks
    ]
    stacked = validate_masks(arrays)
    if stacked.shape[1:] != shape:
        sizes = f"{stacked.shape[2]}x{stacked.shape[1]}, but the video is {shape[1]}x{shape[0]}"
        raise MienError(f"the masks are {sizes}")
    mask_points = np.argwhere(stacked.any(0))[:, ::-1]
    extent = int(np.ptp(mask_points, axis=0).max()) + 1
    left, top, right, bottom = compute_bounding_box(mask_points, 3 * FEATHER * extent, shape)
    box = bottom - top, right - left
    canvas = tuple(max(round(side * min(1, size / extent)), 1) for side in box)
    to_frame = build_scaling(1, (left, top)) @ build_resize_transform(canvas, box)
    regions = (
        np.array([resample_image(mask, to_frame, canvas, 0) for mask in stacked.astype("f4")]) > 0.5
    )
    assigned = np.zeros(canvas, bool)
    for index in np.argsort(regions.sum((1, 2)), kind="stable"):
        regions[index] &= ~assigned
        assigned |= regions[index]
    return validate_masks(regions), to_frame


def _subsample_frames(
    first: Frame, remaining: Iterable[Frame], step: float, max_count: int
) -> tuple[int, list[np.ndarray], np.ndarray]:
    """Return the stride, evenly spaced downscaled frames, and the downscaling transform."""
    box = 0, 0, *first.display.size
    crop, to_crop = crop_and_downsample(first.to_rgb(), box, step)
    crops, stride = [crop], 1
    max_count = min(max_count, max(MAX_FRAME_BYTES // crop.nbytes, 32))
    for frame in remaining:
        if (frame.index - first.index) % stride == 0:
            crops.append(crop_and_downsample(frame.to_rgb(), box, step)[0])
        if len(crops) > max_count:
            crops, stride = crops[::2], 2 * stride
    return stride, crops, to_crop
