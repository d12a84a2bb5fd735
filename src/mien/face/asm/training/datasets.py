"""Read labelled images, iBUG `.pts` files and TOML parts files, and augment the examples."""

import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from charset_normalizer import from_bytes
from numpy.random import Generator

from mien.core.errors import MienError, report_read_errors
from mien.core.face import PART_KEYS, Parts
from mien.face.asm.features import AlignedShape
from mien.face.asm.model import FRONTAL, MIRRORED_VIEWS
from mien.geometry.transforms import Window, align_shapes, as_complex, compute_enclosing_window
from mien.io.files import list_visible_files
from mien.media.image_series import IMAGE_SUFFIXES
from mien.media.images import read_image

MAX_TEXT_BYTES = 1 << 20
MAX_COORDINATE = 1e6
MIN_IMAGES, MAX_IMAGES = 20, 50_000
MIN_POINTS, MAX_POINTS = 4, 500
MIN_FACE_PIXELS = 12
MISSING_COORDINATES = (-1, -2)  # a file's "0 0" and "-1 -1", converted to 0-based pixels
MAX_ASYMMETRY = 0.16  # face widths, per landmark; a set with only one yaw direction has less

BACKGROUND_PIXELS = 320
CROP_PIXELS = 208
CROP_SCALE = 1.7  # relative to the face's window
AUGMENTATION_PROBABILITIES = 0.5, 0.3, 0.35, 0.25  # mirroring, shading, blur and noise
OCCLUSION_PROBABILITY = 0.4


def _read_lines(path: Path) -> list[str]:
    """Return the lines of a small text file in UTF-8, UTF-16 or Windows-1252."""
    with report_read_errors(path), path.open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise MienError(f"{path}: is larger than the limit of 1 MB")
    decodings = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1)
    return str(decodings.best() or "").splitlines()


def read_pts(path: Path) -> np.ndarray:
    """Return (points, 2) pixels, with (0, 0) at the center of the top-left pixel."""
    points, declared_count, braces = [], None, ""
    for line_number, line in enumerate(_read_lines(path), 1):
        line = line.partition("#")[0].strip(" \t\xa0\ufeff\x1a,;")
        if match := re.fullmatch(r"n_points\W+([0-9]{1,9})", line, re.IGNORECASE):
            declared_count = int(match[1])
        elif line in ("{", "}"):
            braces += line
        elif line and not line.lower().startswith("version"):
            if not (point := _parse_point(line)) or "}" in braces:
                raise MienError(f"{path}: line {line_number}: expected x and y, not {line[:40]!r}")
            points.append(point)
    if not points:
        raise MienError(f"{path}: has no points")
    if declared_count not in (None, len(points)):
        raise MienError(f"{path}: n_points is {declared_count}, but it has {len(points)} points")
    if braces not in ("", "{}"):
        raise MienError(f"{path}: is truncated, or its braces are unbalanced")
    return np.array(points) - 1


def _parse_point(line: str) -> list[float] | None:
    """Parse "1.5 2", "1.5, 2" or "1,5 2"."""
    cells = re.split(r"\s*[,;]\s+|\s*;|\s+,?\s*", line.replace("\u2212", "-"))
    if len(cells) == 1:
        cells = cells[0].split(",")
    try:
        point = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return None
    is_valid = len(point) == 2 and all(abs(value) < MAX_COORDINATE for value in point)
    return point if is_valid else None


def read_labels(directory: Path) -> dict[Path, np.ndarray]:
    """Return the (points, 2) of every image under `directory`. All must have the same count."""
    label_paths = _pair_label_files(directory)
    if not MIN_IMAGES <= len(label_paths) <= MAX_IMAGES:
        limits = f"training requires {MIN_IMAGES} to {MAX_IMAGES:,}"
        raise MienError(f"{directory}: has {len(label_paths)} labelled images; {limits}")
    labels = {image: read_pts(path) for image, path in label_paths.items()}
    point_count, file_count = Counter(map(len, labels.values())).most_common(1)[0]
    for image, points in labels.items():
        if len(points) != point_count:
            expected = f"{file_count} other files have {point_count}"
            raise MienError(f"{label_paths[image]}: has {len(points)} points, but {expected}")
    if not MIN_POINTS <= point_count <= MAX_POINTS:
        limits = f"training requires {MIN_POINTS} to {MAX_POINTS}"
        raise MienError(f"{directory}: its images have {point_count} points; {limits}")
    return labels


def read_labeled_image(path: Path, points: np.ndarray) -> np.ndarray:
    """Read an image as `uint8` luma, and check that `points` are plausible labels for it."""
    image = read_image(path)
    if image.dtype != np.uint8:
        values = np.nan_to_num(image.astype(np.float32))
        image = cv2.normalize(values, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    luma = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    _check_points(path.with_suffix(".pts"), points, *luma.shape)
    return luma


def extract_background(luma: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return a downscaled copy of `luma`, with the face at `points` filled with the mean value."""
    scale = min(BACKGROUND_PIXELS / max(luma.shape), 1)
    size = [max(round(length * scale), 1) for length in luma.shape[::-1]]
    image = cv2.resize(luma, size, interpolation=cv2.INTER_AREA)
    window = compute_enclosing_window(points, 0, margin=1)
    corners = np.rint(window.to_image(np.array([[-0.5, -0.5], [0.5, 0.5]])) * scale)
    return cv2.rectangle(image, *corners.astype(int).tolist(), float(image.mean()), cv2.FILLED)


def _pair_label_files(directory: Path) -> dict[Path, Path]:
    """Map each image to its `.pts` file. An unpaired file of either type is an error."""
    if not directory.is_dir():
        raise MienError(f"{directory}: is not a directory")
    files = list_visible_files(directory)
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    labels = {file.with_suffix(""): file for file in files if file.suffix.lower() == ".pts"}
    for image in images:
        if image.with_suffix("") not in labels:
            raise MienError(f"{image}: has no {image.stem}.pts in its directory")
    counts = Counter(image.with_suffix("") for image in images)
    for stem, file in labels.items():
        if counts[stem] != 1:
            raise MienError(f"{file}: has {counts[stem]} images with the same stem; expected 1")
    return {image: labels[image.with_suffix("")] for image in images}


def _check_points(path: Path, points: np.ndarray, height: int, width: int) -> None:
    size = np.ptp(points, axis=0).max()
    if size < MIN_FACE_PIXELS:
        advice = "they must be in pixels, not fractions of the image"
        raise MienError(f"{path}: its points span {size:.1f} pixels; {advice}")
    excess = np.maximum(-points, points - (width, height)).max(1)
    if np.median(excess) > 0 or excess.max() > size / 2:
        raise MienError(f"{path}: its points lie outside the image, which is {width}x{height}")
    for index, (x, y) in enumerate(points.tolist()):
        if x == y and x in MISSING_COORDINATES:
            advice = "give occluded points their estimated position"
            raise MienError(f"{path}: point {index} is marked as missing; {advice}")


def read_parts(path: Path, mean: np.ndarray) -> Parts:
    """Read a parts file, and check it against `mean`, the scheme's mean shape in its window."""
    table = _read_parts_table(path)

    def parse_indices(key: str, value: Any) -> tuple[int, ...]:
        for index in _to_list(value):
            if type(index) is not int or not 0 <= index < len(mean):
                expected = f"a point from 0 to {len(mean) - 1}"
                raise MienError(f"{path}: {key} contains {str(index)[:40]!r}, not {expected}")
        return tuple(dict.fromkeys(_to_list(value)))

    keys = "left_eye", "right_eye", "nose_tip"
    left, right, nose = (parse_indices(key, table.get(key, [])) for key in keys)
    if bool(left) != bool(right) or set(left) & set(right):
        raise MienError(f"{path}: give both eyes or neither, with no point in common")
    if left and mean[left, 0].mean() <= mean[right, 0].mean():
        raise MienError(f"{path}: left_eye must be on the image's right; swap the two eyes")
    pairs = [parse_indices("mirror", pair) for pair in _to_list(table.get("mirror", []))]
    return Parts(left, right, nose, _build_mirror(pairs, mean, path) if pairs else ())


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_parts_table(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads("\n".join(_read_lines(path)))
    except (ValueError, RecursionError) as error:
        expected = "TOML, with lines like left_eye = [4, 5, 6, 7]"
        raise MienError(f"{path}: is not {expected} ({error})") from error
    unknown_keys = table.keys() - PART_KEYS
    if unknown_keys or not table:
        problem = f"has the unknown key {min(unknown_keys)!r}" if unknown_keys else "is empty"
        raise MienError(f"{path}: {problem}; the keys are {', '.join(PART_KEYS)}")
    return table


def _build_mirror(pairs: list[tuple[int, ...]], mean: np.ndarray, path: Path) -> tuple[int, ...]:
    """Return the permutation that swaps `pairs`. `mean` must be symmetric under it."""
    mirror = np.arange(len(mean))
    for pair in pairs:
        if len(pair) != 2 or (mirror[list(pair)] != pair).any():
            expected = "pairs like [0, 16], with each point at most once"
            raise MienError(f"{path}: mirror contains {list(pair)}; expected {expected}")
        mirror[list(pair)] = pair[::-1]
    shape = as_complex(mean)
    flipped = -shape[mirror].conj()
    with np.errstate(all="ignore"):
        distances = np.nan_to_num(np.abs(align_shapes(shape, flipped) - shape), nan=1)
    if distances.max() > MAX_ASYMMETRY:
        worst_index = int(np.abs(flipped - flipped.mean() - shape + shape.mean()).argmax())
        advice = "list every pair, and index points from 0"
        raise MienError(f"{path}: mirror misplaces point {worst_index}; {advice}")
    return tuple(mirror.tolist())


@dataclass(frozen=True, eq=False)
class Example:
    """One labelled face."""

    image: np.ndarray  # luma, uint8
    points: np.ndarray  # (points, 2)
    views: tuple[str, ...] = (FRONTAL,)  # the views that contain it, the nearest first

    def crop_face(self) -> Self:
        """Crop the face and its surroundings to `CROP_PIXELS`."""
        face = compute_enclosing_window(self.points, 0)
        window = Window(face.center, face.axis * CROP_SCALE)
        points = window.to_local(self.points) * CROP_PIXELS + (CROP_PIXELS - 1) / 2
        return replace(self, image=window.crop(self.image, CROP_PIXELS), points=points)

    def flip_horizontally(self, mirror: Sequence[int]) -> Self:
        """Return the mirror image, with the landmarks permuted by `mirror`."""
        points = self.points[list(mirror)] * (-1, 1) + (self.image.shape[1] - 1, 0)
        views = tuple(MIRRORED_VIEWS.get(view, view) for view in self.views)
        return replace(self, image=cv2.flip(self.image, 1), points=points, views=views)

    def align_shape(self, reference: np.ndarray) -> AlignedShape:
        """Align the labelled points to the `reference` shape."""
        return AlignedShape.from_points(self.image, reference, self.points)


def jitter_window(
    window: Window, rng: Generator, translation: float, log_scale: float, radians: float
) -> Window:
    """Add Gaussian noise with these standard deviations. `translation` is in window widths."""
    deviations = translation, translation, log_scale, radians
    offset, log_axis = (rng.standard_normal(4) * deviations).view(complex)
    return Window(window.center + offset * window.axis, window.axis * np.exp(log_axis))


def augment_example(example: Example, mirror: Sequence[int], rng: Generator) -> Example:
    """Return a copy that is randomly mirrored, shaded, blurred or noisy."""
    is_mirrored, is_shaded, is_blurred, is_noisy = rng.random(4) < AUGMENTATION_PROBABILITIES
    if is_mirrored and mirror:
        example = example.flip_horizontally(mirror)
    image, size = example.image, example.image.shape[::-1]
    if is_shaded:
        illumination = cv2.resize(rng.uniform(0.4, 1.2, (3, 3)), size)
        image = cv2.multiply(image, illumination, dtype=cv2.CV_8U)
    if is_blurred:
        factor = max(size[0] / 160 * rng.uniform(1.2, 2.8), 1)
        downscaled_size = [max(round(side / factor), 1) for side in size]
        image = cv2.resize(cv2.blur(image, (round(factor),) * 2), downscaled_size)
    if is_noisy:
        noise = rng.integers(-127, 128, image.shape, np.int8)
        image = cv2.addWeighted(image, 1, noise, rng.uniform(0, 0.06), 0, dtype=cv2.CV_8U)
    return replace(example, image=cv2.resize(image, size) if is_blurred else image)


def occlude_example(example: Example, source: Example, rng: Generator) -> Example:
    """With `OCCLUSION_PROBABILITY`, occlude the face with a random patch of `source`."""
    if rng.random() > OCCLUSION_PROBABILITY:
        return example
    face, image = compute_enclosing_window(example.points, 0), example.image
    mask = _draw_occlusion_mask(image, face, rng)
    window = Window(complex(*rng.uniform(0, source.image.shape[::-1])), face.width)
    patch = jitter_window(window, rng, 0, 0.6, 3).crop(source.image, *image.shape[::-1])
    contrast = max(rng.uniform(-0.3, 1.3), 0)
    brightness = rng.uniform(10, 245) - contrast * cv2.mean(patch, mask)[0]
    patch = cv2.addWeighted(patch, contrast, patch, 0, brightness)
    return replace(example, image=cv2.copyTo(patch, mask, image.copy()))


def _draw_occlusion_mask(image: np.ndarray, face: Window, rng: Generator) -> np.ndarray:
    """Draw a rectangle on or beside `face`, with a bias towards small and upright ones."""
    max_size = 0.6 if rng.random() < 0.6 else 1
    size = face.width * rng.uniform(0.2, max_size, 2)
    max_offset = 0.2 * face.width + 0.35 * size.mean()
    center = face.center + complex(*rng.uniform(-1, 1, 2)) * max_offset
    degrees = rng.normal(0, 10 if rng.random() < 0.4 else 90)
    corners = cv2.boxPoints(((center.real, center.imag), size.tolist(), degrees))
    return cv2.fillConvexPoly(np.zeros_like(image), corners.astype(np.int32), 255)
