"""Alignment of the images in a directory, a TIFF or a video, and its output files."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import cv2
import numpy as np

from mien.core.errors import MienError, warn
from mien.core.settings import Progress, ignore_progress
from mien.media.image_series import TIFF_SUFFIXES
from mien.media.images import ImageSet, TimePoints, format_size, read_mask, write_image
from mien.media.tiff import write_tiff_stack
from mien.storage.manifest import require_overwritable, write_directory_atomically
from mien.subspace.alignment import Alignment, align
from mien.subspace.factorization import (
    compute_principal_axes,
    compute_weighted_mean,
    subsample_evenly,
)
from mien.subspace.grid import Grid
from mien.subspace.inputs import Settings
from mien.subspace.pyramid import Level
from mien.subspace.registration import split_by_region

OUTPUT_NAMES = ("transforms.npy", "model.npz", "images.csv", "overview.png")
ALIGNED_DIRECTORY, ALIGNED_TIFF = "aligned", "aligned.tif"
MAX_LISTED_NAMES = 3  # in one warning
Box = tuple[int, int, int, int]

TILE_SIZE, GAP, LEFT_MARGIN, TOP_MARGIN = 160, 4, 64, 24  # of the overview, in pixels
OVERVIEW_RANK = 5
MAX_OVERVIEW_IMAGES = 100


@dataclass(frozen=True)
class StackSummary:
    """The number of images, the rank of each region, and the start method that was used."""

    count: int
    ranks: tuple[int, ...]
    start: str


def align_files(
    input_path: Path,
    output_directory: Path,
    boxes: Sequence[Box] = (),
    mask_paths: Sequence[Path] = (),
    *,
    settings: Settings | None = None,
    reference: int | None = None,
    weights: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> StackSummary:
    """Align the images at `input_path`, and write the results to `output_directory`.

    Each box (x, y, width, height) and each mask file is one region of the `reference` image.
    `weights` also writes the outlier weights.
    """
    if not overwrite:
        require_overwritable(output_directory, OUTPUT_NAMES)
    target = output_directory.resolve()
    if input_path.resolve() in (target, target / ALIGNED_DIRECTORY, target / ALIGNED_TIFF):
        raise MienError(
            f"{output_directory}: the output would mix with the input; choose another directory"
        )
    with ImageSet(input_path) as planes:
        images = TimePoints(planes)
        shape = images[reference if reference in range(len(images)) else 0].shape[:2]
        masks = [_build_box_mask(box, shape) for box in boxes]
        masks += [read_mask(file, shape) for file in mask_paths]
        options = asdict(settings or Settings())
        try:
            result = align(images, masks or None, reference=reference, progress=progress, **options)
        except MienError as error:
            raise MienError(f"{input_path}: {error}") from error
        with write_directory_atomically(output_directory, overwrite, command="align") as directory:
            np.save(directory / "transforms.npy", result.transforms)
            result.model.save(directory / "model.npz")
            _write_table(directory / "images.csv", images.names, result)
            write_image(directory / "overview.png", render_overview(result))
            _write_aligned(directory, planes, images.groups, result)
            if weights:
                _write_weights(directory / "weights.tif", result)
    for message in planes.warnings + _collect_warnings(images.names, result):
        warn(input_path, message)
    return StackSummary(len(images), result.model.ranks, result.start)


def _build_box_mask(box: Box, shape: tuple[int, ...]) -> np.ndarray:
    x, y, width, height = box
    if min(x, y) < 0 or min(width, height) < 1 or x + width > shape[1] or y + height > shape[0]:
        region = f"{x},{y},{width},{height}"
        raise MienError(f"the region {region} does not lie inside the {format_size(shape)} image")
    mask = np.zeros(shape, bool)
    mask[y : y + height, x : x + width] = True
    return mask


def _write_table(path: Path, names: list[str], result: Alignment) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["index", "name", "error", "matched", "converged"])
        rows = zip(names, result.errors, result.matched, result.converged, strict=True)
        for index, (name, error, matched, converged) in enumerate(rows):
            error_text = "" if np.isnan(error) else f"{error:.5f}"
            writer.writerow([index, name, error_text, int(matched), int(converged)])


def _write_weights(path: Path, result: Alignment) -> None:
    count = len(result.transforms)
    pages = ((255 * result.weights_of(index) + 0.5).astype(np.uint8) for index in range(count))
    write_tiff_stack(path, pages, count * result.model.masks[0].size)


def _write_aligned(
    directory: Path, planes: ImageSet, groups: list[list[int]], result: Alignment
) -> None:
    """Warp each plane by the transform of its group, and write it in the layout of the input."""
    group_indices = {plane: index for index, group in enumerate(groups) for plane in group}
    aligned = (result.warp(group_indices[index], plane) for index, plane in enumerate(planes))
    if not planes.path.is_dir() and planes.path.suffix.lower() in TIFF_SUFFIXES:
        if planes.hyperstacks:
            planes.hyperstacks[0][1].write_planes(directory / ALIGNED_TIFF, aligned)
        else:
            nbytes = sum(plane[0, 0].nbytes for plane in planes) * result.model.masks[0].size
            write_tiff_stack(directory / ALIGNED_TIFF, aligned, nbytes)
        return
    (directory / ALIGNED_DIRECTORY).mkdir()
    names = dict(enumerate(map(Path, planes.names)))
    for start, (path, hyperstack) in planes.hyperstacks.items():
        names[start] = path
        for index in range(start + 1, start + hyperstack.plane_count):
            del names[index]
    stems = Counter(name.stem.casefold() for name in names.values())
    for index, name in names.items():
        stem = name.stem if stems[name.stem.casefold()] == 1 else f"{name.name}.{index}"
        if index in planes.hyperstacks:
            hyperstack = planes.hyperstacks[index][1]
            hyperstack.write_planes(directory / ALIGNED_DIRECTORY / f"{stem}.tif", aligned)
            continue
        image = next(aligned)
        is_png = image.dtype in (np.uint8, np.uint16) and name.suffix.lower() not in TIFF_SUFFIXES
        suffix = ".png" if is_png else ".tif"
        write_image(directory / ALIGNED_DIRECTORY / f"{stem}{suffix}", image)


def _collect_warnings(names: list[str], result: Alignment) -> list[str]:
    messages = ["there is only one image, so no motion was estimated"] if len(names) == 1 else []
    problems = {
        "did not match the other images": ~result.matched,
        "did not converge": result.matched & ~result.converged,
    }
    for problem, flags in problems.items():
        if flagged := [names[index] for index in np.flatnonzero(flags)]:
            listed = ", ".join(flagged[:MAX_LISTED_NAMES])
            suffix = ", ... (see images.csv)" if len(flagged) > MAX_LISTED_NAMES else ""
            messages.append(f"{len(flagged)} of {len(names)} images {problem}: {listed}{suffix}")
    return messages


def render_overview(result: Alignment) -> np.ndarray:
    """Render the mean and principal components before and after alignment, in two rows."""
    grid = Grid.from_masks(result.model.masks, TILE_SIZE**2, result.model.grid.channels)
    indices = subsample_evenly(np.flatnonzero(result.matched), MAX_OVERVIEW_IMAGES)
    rows = {
        "before": _compute_mean_and_bases(result, grid, indices, result.initial),
        "after": _compute_mean_and_bases(result, grid, indices, result.transforms),
    }
    mean_range = np.nanmin(rows["after"][0]), np.nanmax(rows["after"][0])
    height, width = (max(1, round(side * TILE_SIZE / max(grid.shape))) for side in grid.shape)
    column_count = max(map(len, rows.values()))
    lefts = [LEFT_MARGIN + column * (TILE_SIZE + GAP) for column in range(column_count + 1)]
    canvas = np.full((TOP_MARGIN + 2 * (height + GAP), lefts[-1], grid.channels), 255, np.uint8)
    for column in range(column_count):
        _draw_label(canvas, f"basis {column}" if column else "mean", lefts[column], 17)
    for row, (name, (mean, *bases)) in enumerate(rows.items()):
        top = TOP_MARGIN + row * (height + GAP)
        _draw_label(canvas, name, GAP, top + height // 2 + 4)
        tiles = [_to_uint8(mean, *mean_range), *map(_render_basis, bases)]
        for left, tile in zip(lefts, tiles, strict=False):
            resized = cv2.resize(tile, (width, height))
            canvas[top : top + height, left : left + width] = np.atleast_3d(resized)
    return canvas if grid.channels == 3 else canvas[..., 0]


def _compute_mean_and_bases(
    result: Alignment, grid: Grid, indices: np.ndarray, transforms: np.ndarray
) -> np.ndarray:
    """Return (1 + bases, height, width, channels), with NaN outside the regions."""
    level = Level(result.images, grid, transforms, result.model.tone, margin=0, prefilter=False)
    samples = level.sample_images(indices, transforms[indices])
    images = np.full((1 + OVERVIEW_RANK, *grid.shape, grid.channels), np.nan, np.float32)
    count = 1
    for region, (values, valid) in enumerate(split_by_region(samples, grid)):
        mean = compute_weighted_mean(values, valid)
        axes, _ = compute_principal_axes(np.where(valid, values - mean, 0), OVERVIEW_RANK)
        region_images = grid.scatter_samples(
            np.vstack([mean, axes * len(mean) ** 0.5]), region, np.nan
        )
        np.copyto(images[: len(region_images)], region_images, where=~np.isnan(region_images))
        count = max(count, len(region_images))
    return images[:count]


def _to_uint8(image: np.ndarray, black: float, white: float) -> np.ndarray:
    normalized = (image - black) / (white - black + 1e-12)
    return (255 * np.nan_to_num(normalized, nan=1).clip(0, 1)).astype(np.uint8)


def _render_basis(basis: np.ndarray) -> np.ndarray:
    limit = 3 * np.sqrt(np.nanmean(basis**2)) + 1e-12
    return _to_uint8(basis, -limit, limit)


def _draw_label(canvas: np.ndarray, text: str, x: int, y: int) -> None:
    cv2.putText(canvas, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (40, 40, 40), 1, cv2.LINE_AA)
