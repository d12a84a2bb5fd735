"""Read and write TIFF files, a page at a time, with tifffile."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC, TiffPage

from mien.core.errors import MienError
from mien.media.hyperstack import Hyperstack

MAX_PAGE_BYTES = 4 << 30
MAX_CHANNELS = 4
BIGTIFF_BYTES = 3 << 30
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG)

# Corruption that tifffile logs is also raised here. The log still reaches configured handlers.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

ORIENTATION_TAG = 274  # in EXIF and in TIFF

# For each value of the tag: whether to transpose, then the row step and the column step.
_ORIENTATIONS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class TiffStack:
    """The images in a TIFF file, excluding thumbnails and masks. Opening reads only the index."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._report_corruption("is damaged, or is not a TIFF file"):
            self._tiff = tifffile.TiffFile(path)
        try:
            with self._report_corruption("has a damaged index"):
                self._pages = self._list_full_pages()
                self._unindexed_count = self._count_unindexed_images()
                self._check_pages()
        except BaseException:
            self._tiff.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tiff.close()

    def __len__(self) -> int:
        return sum(page.imagedepth for page in self._pages) + self._unindexed_count

    @property
    def nbytes(self) -> int:
        """The total size of the decoded images."""
        indexed = sum(page.nbytes for page in self._pages)
        return indexed + self._unindexed_count * self._pages[0].nbytes

    def read_hyperstack(self) -> Hyperstack | None:
        """Return the axes over the images, if the file names any."""
        with self._report_corruption("has damaged metadata"):
            return Hyperstack.from_tiff(self._tiff, len(self))

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield each image: greyscale or RGB, upright, at its native bit depth."""
        for number, page in enumerate(self._pages, 1):
            with self._report_corruption(f"page {number} is damaged, or of an unsupported type"):
                images = _convert_page(page, page.asarray(squeeze=False))
            yield from images
        first_page = self._pages[0]
        for number in range(1, self._unindexed_count + 1):
            with self._report_corruption(f"is truncated after {number} images"):
                images = _convert_page(first_page, self._read_unindexed_samples(first_page, number))
            yield from images

    def _list_full_pages(self) -> list[TiffPage]:
        pages = [page.aspage() for page in self._tiff.pages]
        full_pages = [page for page in pages if not page.is_reduced and not page.is_mask]
        return full_pages or pages

    def _count_unindexed_images(self) -> int:
        """Count the images that follow the first with no index, as ImageJ's do past 4 GB."""
        if len(self._tiff.pages) > 1 or not self._pages[0].is_contiguous:
            return 0
        declared_count = (self._tiff.imagej_metadata or {}).get("images", 1)
        return max(declared_count, self._tiff.series[0].size // self._pages[0].size) - 1

    def _read_unindexed_samples(self, first_page: TiffPage, number: int) -> np.ndarray:
        file = self._tiff.filehandle
        file.seek(first_page.dataoffsets[0] + number * first_page.nbytes)
        stored_type = np.dtype(first_page.dtype).newbyteorder(self._tiff.byteorder)
        return file.read_array(stored_type, first_page.size).reshape(first_page.shaped)

    def _check_pages(self) -> None:
        """Reject a truncated file, which would read as a shorter stack, and oversized pages."""
        file, offset_bytes = self._tiff.filehandle, self._tiff.tiff.offsetsize
        file.seek(self._tiff.pages.next_page_offset or 0)
        if file.read(offset_bytes) != bytes(offset_bytes):
            raise MienError(f"{self._path}: is truncated after {len(self._pages)} pages")
        for number, page in enumerate(self._pages, 1):
            if max(np.add(page.dataoffsets, page.databytecounts)) > file.size:
                raise MienError(f"{self._path}: is truncated in page {number}")
            if page.nbytes > MAX_PAGE_BYTES:
                limit = f"{MAX_PAGE_BYTES >> 30} GB"
                raise MienError(f"{self._path}: page {number} is larger than the limit of {limit}")
            if page.samplesperpixel > MAX_CHANNELS:
                problem = f"page {number} has {page.samplesperpixel} channels"
                raise MienError(f"{self._path}: {problem}; save it as greyscale or RGB")

    @contextmanager
    def _report_corruption(self, problem: str) -> Iterator[None]:
        try:
            yield
        except MienError, FileNotFoundError, PermissionError:
            raise
        except Exception as error:  # the exception type depends on the corruption and the codec
            raise MienError(f"{self._path}: {problem} ({str(error)[:100]})") from error


def write_tiff_stack(path: Path, images: Iterable[np.ndarray], nbytes: int) -> None:
    """Stream `images`, of about `nbytes` in total, into a multi-page TIFF."""
    with tifffile.TiffWriter(path, bigtiff=nbytes > BIGTIFF_BYTES) as tiff:
        for image in images:
            photometric = "rgb" if image.ndim == 3 else "minisblack"
            tiff.write(image, photometric=photometric, metadata=None, contiguous=True)


def _convert_page(page: TiffPage, samples: np.ndarray) -> list[np.ndarray]:
    """Convert (planes, slices, height, width, channels) `samples` to one image per slice."""
    if samples.dtype.kind not in "buif" or not samples.size:
        raise ValueError("its samples are empty or not real numbers")
    channels_last = np.moveaxis(samples, 0, -1)
    slices = channels_last.reshape(*samples.shape[1:4], -1)
    orientation = page.tags.valueof(ORIENTATION_TAG, 1)
    return [apply_orientation(_convert_color(page, image), orientation) for image in slices]


def _convert_color(page: TiffPage, samples: np.ndarray) -> np.ndarray:
    """Convert (height, width, channels) `samples` by the page's photometric interpretation."""
    photometric = page.photometric
    if photometric == PHOTOMETRIC.PALETTE:
        return _apply_palette(samples[..., 0], np.asarray(page.colormap))
    samples = _widen_samples(samples, page.bitspersample)
    if photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags:
        return _get_max_value(samples) - drop_alpha(samples)
    if photometric == PHOTOMETRIC.SEPARATED:
        transmittance = 1 - samples / _get_max_value(samples)
        rgb = _get_max_value(samples) * transmittance[..., :3] * transmittance[..., 3:]
        return rgb.astype(samples.dtype)
    if photometric == PHOTOMETRIC.YCBCR and page.compression not in _JPEG:  # its decoder gives RGB
        return cv2.cvtColor(samples[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
    if photometric == PHOTOMETRIC.CIELAB:
        unsigned = samples[..., :3] ^ np.array([0, 128, 128], np.uint8)
        return cv2.cvtColor(unsigned, cv2.COLOR_Lab2RGB)
    return drop_alpha(samples)


def _widen_samples(samples: np.ndarray, bits: int) -> np.ndarray:
    """Widen samples of fewer than 8 `bits` to `uint8`, and `float16` to `float32`."""
    if samples.dtype == np.float16:
        return samples.astype(np.float32)
    if isinstance(bits, int) and bits < 8:
        return samples.astype(np.uint8) * np.uint8(255 // (2**bits - 1))
    return samples


def _get_max_value(samples: np.ndarray) -> int:
    return 1 if samples.dtype.kind == "f" else int(np.iinfo(samples.dtype).max)


def _apply_palette(indices: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """Apply a (3, colors) `palette`. It should have 16 bits, but some programs write 8."""
    if palette.max() > 255:
        palette = palette >> 8
    colors = palette.T.astype(np.uint8)
    is_gray = (colors == colors[:, :1]).all()
    return np.take(colors[:, 0] if is_gray else colors, indices, axis=0)


def apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip `image` by its `orientation` tag. An unknown value is ignored."""
    is_transposed, row_step, column_step = _ORIENTATIONS.get(orientation, _ORIENTATIONS[1])
    if is_transposed:
        image = image.swapaxes(0, 1)
    return np.ascontiguousarray(image[::row_step, ::column_step])


def drop_alpha(image: np.ndarray) -> np.ndarray:
    """Return (height, width) for one or two channels, and (height, width, 3) for three or four."""
    if image.ndim == 2:
        return image
    if image.shape[2] < 3:
        return image[..., 0]
    return image[..., :3]
