"""Time whole commands, start-up included: python benchmarks/appearance_speed.py DATA."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
from appearance_clips import Split, load_splits, parse_arguments, read_small_frames, write_images

import mien
from mien.appearance.training_frames import build_face_masks

FRAMES = 320


def time_command(label: str, duration: float, *command: object) -> None:
    """Print the ratio of the video's `duration` to the command's CPU and wall time."""
    before, start = os.times(), time.perf_counter()
    argv = [sys.executable, "-m", "mien", *map(str, command)]
    subprocess.run(argv, check=True, capture_output=True)
    wall, after = time.perf_counter() - start, os.times()
    cpu = sum(after[2:4]) - sum(before[2:4])
    print(f"  {label}: {duration / cpu:.1f} by CPU time, {duration / wall:.1f} by the clock")


def measure_clip(split: Split, directory: Path) -> None:
    """Time each command on one clip."""
    images, masks = read_small_frames(split, FRAMES), []
    small = write_images(directory / "small.mp4", images, split.rate)
    for index, mask in enumerate(
        build_face_masks(mien.find_faces(images[0])[0].points, (240, 320))
    ):
        cv2.imwrite(file := str(directory / f"{index}.png"), 255 * mask.astype("uint8"))
        masks += ["--masks", file]
    time_command(
        "learn, 320x240", FRAMES / split.rate, "learn", small, "-o", directory / "small.npz"
    )
    time_command(
        "with masks", FRAMES / split.rate, "learn", small, "-o", directory / "masked.npz", *masks
    )
    model, clip, duration = directory / "model.npz", directory / "clip", 1.5 * split.split_time
    split.model.save(model)
    time_command("encode", duration, "encode", split.path, "--model", model, "-o", clip)
    time_command(
        "decode", duration, "decode", clip, "--model", model, "-o", directory / "decoded.mp4"
    )
    time_command("stabilize", duration, "stabilize", split.path, "-o", directory / "still.mp4")


def main(data: Path) -> None:
    """Measure every clip."""
    for split in load_splits(data):
        print(split.path.name)
        with TemporaryDirectory() as directory:
            measure_clip(split, Path(directory))


if __name__ == "__main__":
    main(parse_arguments(__doc__).data)
