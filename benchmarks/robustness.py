"""Score re-encoded variants of the labelled clips: python benchmarks/robustness.py DATA WORK.

`--peer "PEERS/bin/python benchmarks/peers"` also scores the MediaPipe script, or any command that
writes the same tables when run as `COMMAND analyze CLIP... -o DIR`. The encoded clips and the
peer's tables are cached in the directory WORK.
"""

import argparse
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
from event_matching import (
    EVENT_TYPES_BY_SET,
    compute_f1,
    count_matches,
    extract_spans,
    list_clips,
    read_reference_spans,
)

from mien.io.files import write_file_atomically
from mien.media.video import Video
from mien.media.writing import write_video

Frames = Iterator[tuple[float, np.ndarray]]


def drop_frames(frames: Frames, rate: int) -> Frames:
    """Subsample `frames` to `rate` frames per second."""
    index = -1
    for time, rgb in frames:
        if int(time * rate + 0.01) > index:
            index = int(time * rate + 0.01)
            yield time, rgb


def interpolate_frames(frames: Frames, rate: int) -> Frames:
    """Upsample `frames` to `rate` frames per second, by blending adjacent frames."""
    (start, before), index = next(frames), 0
    for end, after in frames:
        while index / rate < end:
            fraction = max(index / rate - start, 0) / (end - start)
            yield index / rate, cv2.addWeighted(before, 1 - fraction, after, fraction, 0)
            index += 1
        start, before = end, after


def darken_frames(frames: Frames) -> Frames:
    """Scale the intensity to 30%, and add Gaussian noise."""
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 5, (1200, 1200, 3)).astype(np.float32)
    for time, rgb in frames:
        (y, x), (height, width) = rng.integers(0, 400, 2), rgb.shape[:2]
        noise_crop = noise[y : y + height, x : x + width]
        yield time, cv2.addWeighted(rgb, 0.3, noise_crop, 1, 0, dtype=cv2.CV_8U)


def downscale_frames(frames: Frames) -> Frames:
    """Halve the width and the height."""
    for time, rgb in frames:
        yield time, cv2.resize(rgb, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def mirror_frames(frames: Frames) -> Frames:
    """Flip horizontally, as a front camera does."""
    for time, rgb in frames:
        yield time, cv2.flip(rgb, 1)


class Variant(NamedTuple):
    """A transform of the frames, and the settings for encoding them."""

    transform: Callable[[Frames], Frames] = iter
    rate: int = 30
    crf: int = 23  # for x264


VARIANTS = {
    "15-fps": Variant(partial(drop_frames, rate=15), rate=15),
    "8-fps": Variant(partial(drop_frames, rate=8), rate=8),
    "60-fps": Variant(partial(interpolate_frames, rate=60), rate=60),
    "half-size": Variant(downscale_frames),
    "dark-noisy": Variant(darken_frames),
    "compressed": Variant(crf=36),
    "mirrored": Variant(mirror_frames),
}


def encode_variant(clip: Path, name: str, cache_directory: Path) -> Path:
    """Return the path of the variant `name` of `clip`, encoding it unless it is cached."""
    variant, path = VARIANTS[name], cache_directory / name / f"{clip.stem}.mp4"
    if not path.exists():
        with Video(clip) as video, write_file_atomically(path) as temporary_path:
            frames = variant.transform((frame.time, frame.to_rgb()) for frame in video)
            write_video(temporary_path, frames, variant.rate, variant.crf)
    return path


def score_results(
    types_by_clip: dict[Path, tuple[str, ...]], results: Path
) -> dict[str, Counter[str]]:
    """Match the events in the directory `results` to the labels of the original clips."""
    counts = {"blinks": Counter[str](), "gestures": Counter[str]()}
    for clip, event_types in types_by_clip.items():
        events = pd.read_csv(results / clip.stem / "events.tsv", sep="\t")
        end = pd.read_csv(results / clip.stem / "tracks.csv", usecols=["time"]).time.max()
        for event_type in event_types:
            group = "blinks" if event_type == "blink" else "gestures"
            predicted, reference = (
                extract_spans(events, event_type),
                read_reference_spans(clip, event_type),
            )
            counts[group] += count_matches(event_type, predicted, reference, end)
    return counts


def main() -> None:
    """Print each tool's F1 on each variant."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--peer", type=shlex.split)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    arguments = parser.parse_args()
    eval_directory = arguments.data / "eval"
    types_by_clip = {
        clip: EVENT_TYPES_BY_SET[name]
        for name in EVENT_TYPES_BY_SET
        for clip in list_clips(eval_directory / name)
    }
    commands = {"mien": [sys.executable, "-m", "mien", "analyze", "--overwrite"]}
    if arguments.peer:
        commands["peer"] = [*arguments.peer, "analyze"]
    totals = Counter[str]()
    for variant in arguments.only:
        paths = [encode_variant(clip, variant, arguments.work) for clip in types_by_clip]
        for tool, command in commands.items():
            results = arguments.work / variant / tool
            if tool == "mien" or not (results / paths[-1].stem / "events.tsv").exists():
                subprocess.run([*command, *paths, "-o", results], check=True, capture_output=True)
            for group, counts in score_results(types_by_clip, results).items():
                totals[tool] += counts["false"] + counts["missed"]
                print(f"{variant:11} {tool} {group:8} F1 {compute_f1(counts):.3f}, {dict(counts)}")
    print("errors in all:", dict(totals))


if __name__ == "__main__":
    main()
