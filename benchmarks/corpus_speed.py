"""Time a batch on two cores against one: python benchmarks/corpus_speed.py DATA.

The short ZJU clips are repeated to make 40. This needs Linux, for CPU affinity, and an idle
machine. Each time is the minimum over the repeats.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

CLIP_COUNT = 40


def time_batch(source: str, core_count: int) -> float:
    set_affinity = partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:core_count])
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "mien", "analyze", source, "-o", output_directory]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, preexec_fn=set_affinity)
        return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        clips = itertools.cycle(sorted((arguments.data / "eval/blinks").glob("zju*.mp4")))
        for index, clip in zip(range(CLIP_COUNT), clips, strict=False):
            shutil.copyfile(clip, Path(directory, f"{index}.mp4"))
        repeats = range(arguments.repeats)
        runs = [(time_batch(directory, 1), time_batch(directory, 2)) for _ in repeats]
    serial_seconds, parallel_seconds = map(min, zip(*runs, strict=True))
    print(f"{serial_seconds:.1f} s on one core, {parallel_seconds:.1f} s on two")
    print(f"speedup on {CLIP_COUNT} clips: {serial_seconds / parallel_seconds:.2f}x")


if __name__ == "__main__":
    main()
