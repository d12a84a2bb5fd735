"""Compare the starts on stacks with known motion: python benchmarks/align_stacks.py DATA.

DATA/eval/stacks holds 96x96 stacks near_*.tif and far_*.tif. Beside each, *.truth.npy maps the face
to each image. `--peer "PEERS/bin/python benchmarks/peers"` compares whole commands instead.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mien
from mien.media.images import ImageSet
from mien.subspace import warp_points

FACE_POINTS = [[28, 30], [68, 30], [34, 70], [62, 70]]
PEER_STACKS = ("near_004", "far_142")


def compute_errors(stack: Path, transforms: np.ndarray) -> np.ndarray:
    """Return each image's mean distance of four face points from their median positions."""
    to_face = np.linalg.inv(np.load(stack.with_suffix(".truth.npy"))) @ transforms
    positions = warp_points(FACE_POINTS, to_face @ np.linalg.inv(np.median(to_face, 0)))
    return np.linalg.norm(positions - np.median(positions, 0), axis=2).mean(1)


def compare_starts(directory: Path) -> None:
    """Print each start's error and processor time, through the library."""
    for motion_range in ("near", "far"):
        stacks = sorted(directory.glob(f"{motion_range}_*.tif"))
        for start in ("auto", "local", "search", "genetic"):
            start_time, errors = time.process_time(), []
            for stack in stacks:
                with ImageSet(stack) as images:
                    errors.extend(compute_errors(stack, mien.align(images, start=start).transforms))
            seconds = (time.process_time() - start_time) / len(stacks)
            scores = f"median {np.median(errors):.3f} px, {np.mean(np.less(errors, 1)):.1%} in 1 px"
            print(f"{motion_range} {start}: {scores}, {seconds:.2f} s")


def compare_commands(directory: Path, peer: list[str]) -> None:
    """Print each aligner's error and processor time, as a whole process."""
    commands = {"mien": [sys.executable, "-m", "mien", "align"]}
    commands |= {name: [*peer, "align", "--method", name] for name in ("ecc", "stackreg", "rasl")}
    for stack in (directory / f"{name}.tif" for name in PEER_STACKS):
        for name, command in commands.items():
            with tempfile.TemporaryDirectory() as output_directory:
                start_time = _get_child_cpu_seconds()
                subprocess.run(
                    [*command, stack, "-o", output_directory], check=True, capture_output=True
                )
                seconds = _get_child_cpu_seconds() - start_time
                error = np.median(
                    compute_errors(stack, np.load(Path(output_directory) / "transforms.npy"))
                )
            print(f"{stack.stem} {name}: median {error:.2f} px, {seconds:.1f} s", flush=True)


def _get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", type=shlex.split)
    arguments = parser.parse_args()
    if arguments.peer:
        compare_commands(arguments.data / "eval/stacks", arguments.peer)
    else:
        compare_starts(arguments.data / "eval/stacks")
