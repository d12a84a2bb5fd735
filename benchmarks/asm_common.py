"""Arguments, data and metrics shared by the benchmarks of the active shape model."""

import argparse
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from mien.core import ibug
from mien.core.face import Face
from mien.face.asm.training.datasets import Example, read_labeled_image, read_labels

MAX_ERROR = 10.0  # the cap on the error, and the error of an undetected face

matplotlib.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})


def parse_arguments(description: str, *directories: str) -> argparse.Namespace:
    """Parse the data directory, further positional `directories`, and `--figures`."""
    cv2.setNumThreads(1)
    parser = argparse.ArgumentParser(description=description)
    for name in ("data", *directories):
        parser.add_argument(name, type=Path)
    parser.add_argument("--figures", type=Path, help="write the figures into this directory")
    return parser.parse_args()


def save_figure(figure: Figure, directory: Path | None, name: str) -> None:
    """Write a figure for the docs, unless `directory` is None."""
    if directory:
        figure.savefig(directory / f"asm-{name}.png", dpi=80, bbox_inches="tight")


def load_lfpw(data: Path, split: str, count: int | None = None) -> dict[str, Example]:
    """Return the first `count` faces of LFPW's "train" or "test" half, by name."""
    labels = list(read_labels(data / f"eval/landmarks/lfpw-{split}").items())[:count]
    return {path.stem: Example(read_labeled_image(path, points), points) for path, points in labels}


def measure_error(
    points: np.ndarray, expected: np.ndarray, indices: np.ndarray = ibug.INNER
) -> float:
    """Return the mean distance in % of the outer eye corners' span."""
    span = np.linalg.norm(np.subtract(*expected[list(ibug.OUTER_EYE_CORNERS)]))
    return float(100 * np.linalg.norm(points - expected, axis=1)[indices].mean() / span)


def measure_capped_error(
    faces: list[Face], expected: np.ndarray, indices: np.ndarray = ibug.INNER
) -> float:
    """Return the smallest error among `faces`, at most `MAX_ERROR`."""
    return min([MAX_ERROR, *(measure_error(face.points, expected, indices) for face in faces)])
