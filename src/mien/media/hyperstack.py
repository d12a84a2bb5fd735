"""TIFF files whose planes have time, depth and channel axes, as ImageJ and OME-TIFF store them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import tifffile

# The ImageJ metadata that alignment does not invalidate: calibration, colors and labels.
IMAGEJ_KEYS = "unit", "spacing", "finterval", "fps", "tunit", "mode", "LUTs", "Ranges", "Labels"


@dataclass(frozen=True)
class Hyperstack:
    """The `axes` over a file's planes, such as "TC", their `shape`, and its tifffile `options`."""

    axes: str
    shape: tuple[int, ...]
    options: dict[str, Any]
    metadata: dict[str, Any]

    @classmethod
    def from_tiff(cls, tiff: tifffile.TiffFile, plane_count: int) -> Self | None:
        """Return the layout of `tiff`, or None if it has no axes over `plane_count` planes."""
        if not (tiff.is_imagej or tiff.is_ome or tiff.is_shaped):
            return None
        series, page = tiff.series[0], tiff.pages.first
        sizes = zip(series.axes, series.shape, strict=True)
        plane_sizes = {axis: size for axis, size in sizes if axis not in "YXS"}
        if not plane_sizes or plane_sizes.keys() - set("TZC"):
            return None
        if math.prod(plane_sizes.values()) != plane_count:
            return None
        options = {"imagej": tiff.is_imagej and not tiff.is_ome, "ome": tiff.is_ome}
        options |= {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
        imagej_metadata = tiff.imagej_metadata or {} if options["imagej"] else {}
        metadata = {key: imagej_metadata[key] for key in IMAGEJ_KEYS if key in imagej_metadata}
        return cls("".join(plane_sizes), tuple(plane_sizes.values()), options, metadata)

    @property
    def plane_count(self) -> int:
        """The number of planes in the file."""
        return math.prod(self.shape)

    def group_planes(self) -> np.ndarray:
        """Return (time points, planes) plane indices. Without a time axis, slices take its role."""
        indices = np.arange(self.plane_count).reshape(self.shape)
        for axis in "TZ":
            if axis in self.axes:
                indices = np.moveaxis(indices, self.axes.index(axis), 0)
                return indices.reshape(len(indices), -1)
        return indices[None]

    def write_planes(self, path: Path, planes: Iterator[np.ndarray]) -> None:
        """Stream the next `plane_count` of `planes` into a file with this layout."""
        first = next(planes)
        tifffile.imwrite(
            path,
            chain([first], islice(planes, self.plane_count - 1)),
            shape=self.shape + first.shape,
            dtype=first.dtype,
            photometric="rgb" if first.ndim == 3 else "minisblack",
            metadata={"axes": self.axes + "YXS"[: first.ndim], **self.metadata},
            **self.options,
        )
