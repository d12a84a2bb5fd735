"""Measure `mien.align` on real sets: python benchmarks/align_sets.py DATA [--overviews DIR].

DATA holds image-sets/<name>/ directories, and train/london.zip (the Face Research Lab London Set).
"""

import argparse
import time
import zipfile
from pathlib import Path

import cv2
import numpy as np

import mien
from mien.media.images import ImageSet, write_image
from mien.pipeline.align import render_overview
from mien.subspace import Alignment, warp_image
from mien.subspace.pyramid import to_intensities

RANK = 5
PORTRAIT_SIDE = 128


def make_misaligned_portraits(data: Path) -> list[np.ndarray]:
    """Return portraits with random motion of up to 14 px, 20° and 10% in scale."""
    rng, portraits = np.random.default_rng(0), []
    with zipfile.ZipFile(data / "train/london.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.startswith("neutral_front/"))
        for name in names:
            encoded = np.frombuffer(archive.read(name), np.uint8)
            portrait = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
            scale = 0.62 * len(portrait) / PORTRAIT_SIDE * np.exp(rng.uniform(-0.1, 0.1))
            transform = np.eye(3)
            transform[:2] = cv2.getRotationMatrix2D((0, 0), rng.uniform(-20, 20), scale)
            center = PORTRAIT_SIDE / 2 + rng.uniform(-14, 14, 2)
            transform[:2, 2] = len(portrait) / 2 - transform[:2, :2] @ center
            blurred = cv2.GaussianBlur(portrait, (0, 0), scale / 3)
            portraits.append(warp_image(blurred, transform, (PORTRAIT_SIDE, PORTRAIT_SIDE), None))
    return portraits


def compute_metrics(result: Alignment, transforms: np.ndarray) -> np.ndarray:
    """Return the RMS gradient of the mean, and the relative PCA error, over the central 80%."""
    height, width = shape = result.model.shape
    pairs = zip(result.images, transforms, strict=True)
    stack = np.stack(
        [warp_image(to_intensities(image, 1), matrix, shape, None) for image, matrix in pairs]
    )
    stack = stack[:, height // 10 : -(height // 10), width // 10 : -(width // 10)]
    rows = stack.reshape(len(stack), -1)
    discarded_values = np.linalg.svd(rows - rows.mean(0), compute_uv=False)[RANK:]
    gradient_rms = np.sqrt(np.square(np.gradient(stack.mean(0))).sum(0).mean())
    return np.array([255 * gradient_rms, np.linalg.norm(discarded_values) / np.linalg.norm(rows)])


def report_set(name: str, images: list[np.ndarray], overviews: Path | None) -> None:
    """Align one set, and print its metrics before and after."""
    start_time = time.process_time()
    result = mien.align(images)
    seconds = time.process_time() - start_time
    before, after = (
        compute_metrics(result, stack) for stack in (result.initial, result.transforms)
    )
    areas = np.linalg.det(result.transforms) / np.linalg.det(result.initial)
    scale = np.exp(np.log(areas).mean() / 2)
    print(f"{name}: sharpness {before[0]:.2f} -> {after[0]:.2f}, scale {scale:.3f}")
    print(f"  error {before[1]:.3f} -> {after[1]:.3f}")
    print(f"  converged {result.converged.sum()} of {len(images)}, {seconds:.2f} s")
    if overviews:
        overviews.mkdir(parents=True, exist_ok=True)
        write_image(overviews / f"{name}.png", render_overview(result))


def main(data: Path, overviews: Path | None) -> None:
    for directory in sorted((data / "image-sets").iterdir()):
        with ImageSet(directory) as images:
            report_set(directory.name, list(images), overviews)
    report_set("london", make_misaligned_portraits(data), overviews)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--overviews", type=Path, help="write each set's mean and bases here")
    main(**vars(parser.parse_args()))
