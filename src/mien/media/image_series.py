"""Find series of numbered images in a directory. Imports only the standard library."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

TIFF_SUFFIXES = (".tif", ".tiff")
_NETPBM_SUFFIXES = (".pgm", ".ppm", ".pnm")
_OTHER_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".jp2", ".avif")
IMAGE_SUFFIXES = (*TIFF_SUFFIXES, *_OTHER_SUFFIXES, *_NETPBM_SUFFIXES)
_NUMBER_PATTERN = re.compile(r"(\d+)")


def list_portraits(directory: Path) -> dict[str, list[Path]]:
    """Return each person's images by name: `NAME.jpg`, and any in a subdirectory `NAME`."""
    portraits = defaultdict[str, list[Path]](list)
    for path in sorted([*directory.glob("[!.]*"), *directory.glob("[!.]*/[!.]*")]):
        if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
            name = path.stem if path.parent == directory else path.parent.name
            portraits[unicodedata.normalize("NFC", name)].append(path)
    return dict(portraits)


def list_numbered_images(directory: Path) -> list[Path]:
    """Return the longest series of images in `directory`, in order, or an empty list."""
    return list(next(iter(find_image_series(directory)), {}).values())


def find_image_series(directory: Path) -> list[dict[int, Path]]:
    """Return each series of 2 or more images whose names differ in one number, longest first.

    A series maps those numbers, in ascending order, to the paths.
    """
    try:
        paths = sorted(directory.iterdir())
    except OSError:
        return []
    groups: defaultdict[tuple[int, str], dict[int, Path]] = defaultdict(dict)
    for path in paths:
        if path.suffix.lower() not in IMAGE_SUFFIXES or path.name.startswith("."):
            continue
        parts = _NUMBER_PATTERN.split(path.stem.lower())
        for position in range(1, len(parts), 2):
            pattern = "/".join([*parts[:position], *parts[position + 1 :], path.suffix.lower()])
            groups[position, pattern][int(parts[position])] = path
    assigned_paths: set[Path] = set()
    result = []
    # Between groupings of equal length, the later number in the name is more likely the index.
    for _, group in sorted(groups.items(), key=lambda item: (-len(item[1]), -item[0][0])):
        if len(group) > 1 and assigned_paths.isdisjoint(group.values()):
            assigned_paths.update(group.values())
            result.append(dict(sorted(group.items())))
    return result
