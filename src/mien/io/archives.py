"""Save and load models as `.npz` archives that record their kind and format version. No pickle."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mien.core.errors import MienError, check_format_version
from mien.core.settings import PathLike
from mien.core.version import __version__
from mien.io.files import write_file_atomically

MAX_BYTES = 2 << 30
Arrays = dict[str, np.ndarray]
_READ_CHUNK_BYTES = 1 << 24
# Parsing a header with NumPy's parser takes longer than reading a 10-minute curve.
_NPY_HEADER = re.compile(
    r"\{'descr': '([<>|][biufSU]\d+)', 'fortran_order': (True|False), 'shape': \(([\d, ]*)\)"
)
_CORRUPTION_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError


def save_archive(
    path: PathLike,
    kind: str,
    format_version: int,
    arrays: Mapping[str, Any],
    overwrite: bool = False,
) -> None:
    """Write numeric and string `arrays` atomically to `path`, without appending a suffix."""
    contents = {name: np.asarray(value) for name, value in arrays.items()}
    if sum(array.nbytes for array in contents.values()) > MAX_BYTES:
        raise MienError(f"{path}: the model is larger than the limit of {MAX_BYTES >> 30} GB")
    metadata = {"kind": kind, "format_version": format_version, "mien_version": __version__}
    contents |= {name: np.array(value) for name, value in metadata.items()}
    with (
        write_file_atomically(Path(path), overwrite) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        for name, array in contents.items():
            # A default ZipInfo has a fixed date, which makes the output reproducible.
            entry = zipfile.ZipInfo(f"{name}.npy")
            if array.dtype.kind != "f":
                entry.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(entry, "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def load_archive[T](
    path: PathLike, kind: str, max_format_version: int, build_model: Callable[[Arrays], T]
) -> T:
    """Read an archive of `kind`, up to `max_format_version`, and return `build_model(arrays)`.

    `build_model` validates the arrays, which include "format_version". Its LookupError, TypeError
    or ValueError is reported as a corrupt file.
    """
    try:
        arrays = read_arrays(Path(path))
        if "kind" not in arrays:
            raise MienError(f"{path}: is not a model written by mien")
        if (stored_kind := str(arrays["kind"])) != kind:
            problem = f"holds a model of kind {stored_kind[:60]!r}, but {kind!r} is needed"
            raise MienError(f"{path}: {problem}")
        check_format_version(path, int(arrays["format_version"]), max_format_version)
        return build_model(arrays)
    except OSError as error:
        raise MienError(f"{path}: cannot be read ({error.strerror or error})") from error
    except (*_CORRUPTION_ERRORS, LookupError, TypeError, ValueError) as error:
        raise MienError(f"{path}: is damaged, or is not a mien model ({error})") from error


def read_arrays(path: Path) -> Arrays:
    """Read every array in an `.npz` file of up to `MAX_BYTES`."""
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
            raise MienError(f"{path}: unpacks to more than the limit of {MAX_BYTES >> 30} GB")
        return {name.removesuffix(".npy"): read_array(archive, name) for name in archive.namelist()}


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read the `.npy` entry `name`, and verify its checksum. Pickled objects raise ValueError."""
    with archive.open(name) as file:
        prefix = file.read(10)
        header = file.read(int.from_bytes(prefix[8:], "little")).decode("latin-1")
        if not prefix.startswith(b"\x93NUMPY\x01") or not (match := _NPY_HEADER.match(header)):
            raise ValueError(f"{name} is not an array of numbers or text")
        dtype, shape = np.dtype(match[1]), [*map(int, re.findall(r"\d+", match[3]))]
        byte_count = math.prod(shape) * dtype.itemsize
        # Validate before allocating, because a corrupt header can specify any size.
        if byte_count != archive.getinfo(name).file_size - file.tell():
            raise ValueError(f"{name} is not a whole array of numbers or text")
        buffer, offset = np.empty(byte_count, np.uint8), 0
        while chunk := file.read(_READ_CHUNK_BYTES):
            buffer[offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)
            offset += len(chunk)
    if offset < byte_count:
        raise ValueError(f"{name} is truncated")
    return np.ndarray(shape, dtype, buffer, order="F" if match[2] == "True" else "C")
