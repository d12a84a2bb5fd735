"""Read the zipped training sets."""

import zipfile
from collections.abc import Container, Iterator
from pathlib import Path

import cv2
import numpy as np

FACE_SETS = ("fairface", "london", "pointing")
NamedImages = Iterator[tuple[str, np.ndarray]]


def read_images(
    data_directory: Path,
    set_name: str,
    grayscale: bool = False,
    names: Container[str] | None = None,
) -> NamedImages:
    """Yield ("set/file", RGB or greyscale image) in sorted order, only for `names` if given."""
    conversion = cv2.COLOR_BGR2GRAY if grayscale else cv2.COLOR_BGR2RGB
    for path in sorted(data_directory.glob(f"{set_name}*.zip")):
        with zipfile.ZipFile(path) as archive:
            for member in sorted(archive.namelist()):
                name = f"{set_name}/{member}"
                if names is None or name in names:
                    encoded = np.frombuffer(archive.read(member), np.uint8)
                    yield name, cv2.cvtColor(cv2.imdecode(encoded, cv2.IMREAD_COLOR), conversion)


def read_face_images(
    data_directory: Path, grayscale: bool = False, names: Container[str] | None = None
) -> NamedImages:
    """Yield the results of `read_images` for each of `FACE_SETS`."""
    for set_name in FACE_SETS:
        yield from read_images(data_directory, set_name, grayscale, names)
