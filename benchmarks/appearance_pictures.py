"""Render the manual's images: python benchmarks/appearance_pictures.py OUTPUT_DIRECTORY."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

import mien
from mien.appearance import decode, encode, mode_sheet, stabilize
from mien.demo import write_demo_clip
from mien.media.video import Video

FRAMES = (0, 27, 63, 156, 240, 282)


def tile_frames(path: Path) -> np.ndarray:
    """Put a few frames side by side."""
    with Video(path) as video:
        images = [frame.to_rgb()[20:400, 90:430] for frame in video if frame.index in FRAMES]
    return cv2.resize(np.hstack(images), None, fx=0.42, fy=0.42, interpolation=cv2.INTER_AREA)


def main(output_directory: Path) -> None:
    """Learn, encode, decode and stabilise the demo clip."""
    with TemporaryDirectory() as name:
        demo, decoded, stabilized = (
            Path(name) / f"{stem}.mp4" for stem in ("demo", "decoded", "still")
        )
        clip = Path(name) / "clip"
        write_demo_clip(demo)
        model = mien.learn(demo)
        print(model.ranks, f"{encode(demo, model, clip).kilobits_per_second:.2f} kbit/s")
        decode(clip, model, decoded)
        stabilize(demo, stabilized)
        frames = np.vstack([tile_frames(video) for video in (demo, decoded, stabilized)])
    for name, rgb in (("frames", frames), ("modes", mode_sheet(model))):
        path = output_directory / f"appearance-{name}.jpg"
        cv2.imwrite(str(path), rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    main(parser.parse_args().output_directory)
