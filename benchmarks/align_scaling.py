"""Time and memory of `mien align`: python benchmarks/align_scaling.py DATA [COUNTxSIDE ...].

The stacks are views of one portrait from DATA/train/london.zip, translated by up to 3% of a side
and rotated by up to 8 degrees. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from mien.media.tiff import write_tiff_stack
from mien.subspace import warp_image, warp_points


def generate_transforms(count: int, side: int) -> np.ndarray:
    """Return the transform from each view into the scene."""
    rng, transforms = np.random.default_rng(0), np.tile(np.eye(3), (count, 1, 1))
    for transform in transforms:
        rotation, scale = rng.uniform(-8, 8), rng.uniform(0.97, 1.03)
        transform[:2] = cv2.getRotationMatrix2D((side / 2, side / 2), rotation, scale)
        transform[:2, 2] += side * (0.25 + rng.uniform(-0.03, 0.03, 2))
    return transforms


def render_views(portrait: np.ndarray, transforms: np.ndarray, side: int) -> Iterator[np.ndarray]:
    """Yield the views, with random lighting and noise."""
    rng = np.random.default_rng(1)
    scene = cv2.resize(portrait, (side * 3 // 2,) * 2, interpolation=cv2.INTER_AREA)
    for transform in transforms:
        gain = rng.uniform(0.6, 0.9) + rng.uniform(-0.1, 0.1) * np.linspace(-1, 1, side)
        image = warp_image(scene, transform, (side, side)) * gain
        yield np.uint8((image + rng.normal(0, 2, (side, side))).clip(0, 255))


def measure_command(portrait: np.ndarray, count: int, side: int, directory: Path) -> str:
    """Run the command on one stack, and return a line with its cost and error."""
    transforms = generate_transforms(count, side)
    write_tiff_stack(
        directory / "stack.tif", render_views(portrait, transforms, side), count * side**2
    )
    command = [sys.executable, "-m", "mien", "align", "stack.tif", "-o", "out"]
    child = subprocess.Popen(command, cwd=directory)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("mien align failed")
    points = side * np.array([[1, 1], [1, 3], [3, 1], [3, 3]]) / 4
    positions = warp_points(points, transforms @ np.load(directory / "out/transforms.npy"))
    error = np.median(np.linalg.norm(positions - np.median(positions, 0), axis=2).mean(1))
    seconds = usage.ru_utime + usage.ru_stime
    cost = f"{seconds:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB"
    return f"{count} of {side}x{side}: {cost}, median {error:.3f} px"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sizes", nargs="*", default=["100x96", "1000x96", "10000x96", "200x1024"])
    arguments = parser.parse_args()
    with zipfile.ZipFile(arguments.data / "train/london.zip") as archive:
        encoded = np.frombuffer(archive.read(archive.namelist()[0]), np.uint8)
    first_portrait = cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            count, side = map(int, size.split("x"))
            line = measure_command(first_portrait, count, side, Path(temporary_directory))
            print(line, flush=True)
