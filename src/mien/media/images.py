"""Read and write images at their native bit depth: one file, a directory, a TIFF or a video."""

import io
import logging
import re
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from PIL import Image

from mien.core.errors import MienError, report_read_errors
from mien.core.settings import PathLike
from mien.media import tiff
from mien.media.hyperstack import Hyperstack
from mien.media.image_series import IMAGE_SUFFIXES, TIFF_SUFFIXES

MAX_SET_BYTES = 32 << 30
MAX_IN_MEMORY_BYTES = 256 << 20
MAX_DEVIATION_SAMPLES = 8  # time points
_TIFF_SIGNATURES = (b"II", b"MM")
_IMAGECODECS_DECODERS = {"PNG": "png_decode", "JPEG2000": "jpeg2k_decode", "AVIF": "avif_decode"}
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")

# libpng logs harmless warnings, such as for a known incorrect color profile.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


class ImageStore(Sequence[np.ndarray]):
    """A list of images. Those beyond `max_memory_bytes` spill to a temporary file until `close`."""

    def __init__(self, max_memory_bytes: int) -> None:
        self.nbytes, self._max_memory_bytes = 0, max_memory_bytes
        self._entries: list[np.ndarray | tuple[int, tuple[int, ...], np.dtype]] = []
        self._spill_file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self.close = weakref.finalize(self, self._spill_file.close)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        if isinstance(entry := self._entries[index], np.ndarray):
            return entry
        offset, shape, dtype = entry
        return np.asarray(np.memmap(self._spill_file, dtype, "r", offset, shape))

    def append(self, image: np.ndarray) -> None:
        """Add `image`. Raise `MienError` if the temporary directory is full."""
        self.nbytes += image.nbytes
        if self.nbytes <= self._max_memory_bytes:
            self._entries.append(image)
            return
        offset = self._spill_file.seek(0, io.SEEK_END)
        self._entries.append((offset, image.shape, image.dtype))
        try:
            self._spill_file.write(np.ascontiguousarray(image).data)
            self._spill_file.flush()
        except OSError as error:
            problem = "no space for the decoded images; set TMPDIR"
            raise MienError(f"{tempfile.gettempdir()}: {problem}") from error


class ImageSet(ImageStore):
    """The images at `path`, greyscale (height, width) or RGB, upright, at their native bit depth.

    Decoded images beyond `MAX_IN_MEMORY_BYTES` spill to a temporary file until the set is closed.
    """

    def __init__(self, path: PathLike) -> None:
        super().__init__(MAX_IN_MEMORY_BYTES)
        self.path = Path(path)
        self.names: list[str] = []
        self.warnings: list[str] = []
        self.hyperstacks: dict[int, tuple[Path, Hyperstack]] = {}  # by the first plane's index
        try:
            with report_read_errors(self.path):
                for name, image in self._read_images():
                    self._check_size(self.nbytes + image.nbytes)
                    self.names.append(name)
                    self.append(image)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_size(self, nbytes: float) -> None:
        if nbytes > MAX_SET_BYTES:
            limit = f"the limit of {MAX_SET_BYTES >> 30} GB"
            raise MienError(f"{self.path}: decodes to more than {limit}; use a subset")

    def _read_images(self) -> Iterator[tuple[str, np.ndarray]]:
        if self.path.is_dir():
            return self._read_directory()
        if self.path.suffix.lower() in IMAGE_SUFFIXES:
            return self._read_file(self.path)
        return self._read_video()

    def _read_directory(self) -> Iterator[tuple[str, np.ndarray]]:
        entries = {file for file in self.path.iterdir() if not file.name.startswith(".")}
        files = {file for file in entries if not file.is_dir()}
        images = {file for file in files if file.suffix.lower() in IMAGE_SUFFIXES}
        if not images:
            raise MienError(f"{self.path}: holds no images ({', '.join(IMAGE_SUFFIXES)})")
        if skipped := files - images:
            message = f"left out {len(skipped)} file(s) of other kinds"
            self.warnings.append(f"{message}, such as {min(skipped).name}")
        for file in sorted(images, key=_make_natural_sort_key):
            yield from self._read_file(file)

    def _read_file(self, path: Path) -> Iterator[tuple[str, np.ndarray]]:
        if path.suffix.lower() not in TIFF_SUFFIXES:
            yield path.name, read_image(path)
            return
        with tiff.TiffStack(path) as stack:
            self._check_size(stack.nbytes)
            if hyperstack := stack.read_hyperstack():
                self.hyperstacks[len(self)] = path, hyperstack
            is_single = len(stack) == 1
            for index, image in enumerate(stack):
                yield path.name if is_single else f"{path.stem}_{index:05d}.tif", image

    def _read_video(self) -> Iterator[tuple[str, np.ndarray]]:
        from mien.media.video import Video

        with Video(self.path) as video:
            for frame in video:
                image = frame.to_rgb()
                if not frame.index:
                    self._check_size(image.nbytes * video.frame_rate * (video.duration or 0))
                yield f"{frame.index:06d}.png", image
            self.warnings += video.warnings


class TimePoints(Sequence[np.ndarray]):
    """One image per time point of `planes`. The channels and slices of a hyperstack are averaged.

    `groups` holds the plane indices of each time point. Each channel and slice is divided by its
    standard deviation, so that a dim channel counts as much as a bright one.
    """

    def __init__(self, planes: ImageSet) -> None:
        self._planes = planes
        groups = {index: [index] for index in range(len(planes))}
        names = dict(enumerate(planes.names))
        for start, (path, hyperstack) in planes.hyperstacks.items():
            rows = (start + hyperstack.group_planes()).tolist()
            if len(rows[0]) == len(planes):  # the channels are all that there is to align
                break
            for number, row in enumerate(rows):
                groups[row[0]] = row
                names[row[0]] = f"{path.stem}_{number:05d}.tif" if len(rows) > 1 else path.name
                for index in row[1:]:
                    del groups[index]
        self.groups, self.names = list(groups.values()), [names[index] for index in groups]
        self._deviations: dict[int, list[float]] = {}  # by the plane count of a time point

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: Any) -> Any:
        group = self.groups[index]
        if len(group) == 1:
            return self._planes[group[0]]
        pairs = zip(group, self._estimate_deviations(len(group)), strict=True)
        total = sum(self._planes[plane].astype(np.float32) / std for plane, std in pairs)
        return total / len(group)

    def _estimate_deviations(self, plane_count: int) -> list[float]:
        if plane_count not in self._deviations:
            groups = [group for group in self.groups if len(group) == plane_count]
            deviations = [
                [np.nan_to_num(self._planes[plane]).std() for plane in group]
                for group in groups[:: len(groups) // MAX_DEVIATION_SAMPLES + 1]
            ]
            self._deviations[plane_count] = [float(std) or 1 for std in np.mean(deviations, 0)]
        return self._deviations[plane_count]


def read_image(path: Path) -> np.ndarray:
    """Read an image, or a stack's first: greyscale or RGB, upright, at its native bit depth."""
    with report_read_errors(path), path.open("rb") as file:
        signature = file.read(2)
        if signature not in _TIFF_SIGNATURES:
            return _decode_image(signature + file.read(), path)
        with tiff.TiffStack(path) as stack:
            return next(iter(stack))


def write_image(path: Path, image: np.ndarray) -> None:
    """Write a greyscale or RGB `image` as TIFF (any bit depth) or PNG, by the suffix of `path`."""
    if path.suffix.lower() in TIFF_SUFFIXES:
        tiff.write_tiff_stack(path, [image], image.nbytes)
        return
    if image.ndim == 3:
        image = np.ascontiguousarray(image[..., 2::-1])  # OpenCV expects BGR
    path.write_bytes(cv2.imencode(".png", image)[1].data)


def _make_natural_sort_key(path: Path) -> tuple[list[Any], str]:
    """Return a key that sorts frame2 before frame10."""
    parts = re.split(r"([0-9]+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def _decode_image(data: bytes, path: Path) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore"):  # about large images and malformed EXIF
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            exif = Image.Exif()
            exif.load(image.info.get("exif", b""))
            orientation = exif.get(tiff.ORIENTATION_TAG, 1)
        pixels = _decode_pixels(image, data)
    except Image.DecompressionBombError as error:
        raise MienError(f"{path}: has too many pixels for this format; save it as TIFF") from error
    except Exception as error:  # each codec has a different exception type
        raise MienError(f"{path}: is damaged, or is not an image") from error
    return tiff.apply_orientation(tiff.drop_alpha(pixels), orientation)


def _decode_pixels(image: Image.Image, data: bytes) -> np.ndarray:
    """Use Pillow only for 8-bit formats, as it does not preserve greater bit depths."""
    if image.format == "PPM":
        return _decode_netpbm(data)
    if image.format in _IMAGECODECS_DECODERS:
        import imagecodecs

        return getattr(imagecodecs, _IMAGECODECS_DECODERS[image.format])(data)
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    image.info.pop("transparency", None)
    return np.array(image.convert(mode))


def _decode_netpbm(data: bytes) -> np.ndarray:
    import av

    with av.open(io.BytesIO(data), "r") as container:
        frame = next(container.decode(video=0))
    is_gray = len(frame.format.components) == 1
    if frame.format.components[0].bits > 8:
        return frame.to_ndarray(format="gray16le" if is_gray else "rgb48le")
    return frame.to_ndarray(format="gray" if is_gray else "rgb24")


def read_mask(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Threshold the image at half its maximum, which ignores soft edges and JPEG noise."""
    brightness = np.nan_to_num(np.atleast_3d(read_image(path)).max(2))
    if brightness.shape != shape:
        size, expected = format_size(brightness.shape), format_size(shape)
        raise MienError(f"{path}: is {size}, but the image is {expected}")
    if brightness.max() <= 0:
        raise MienError(f"{path}: the mask is empty; paint the region white on black")
    return brightness > brightness.max() / 2


def format_size(shape: tuple[int, ...]) -> str:
    """Format an array's (height, width) `shape` as WIDTHxHEIGHT."""
    return f"{shape[1]}x{shape[0]}"
