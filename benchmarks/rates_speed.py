"""Time `rates` and `compare` on many results of ten minutes: python benchmarks/rates_speed.py DATA.

One clip's tracks are repeated to ten minutes, and the result's files are hard-linked per directory.
The coding for `compare` is one sheet with every result's events, at jittered times.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import mien
from mien.core.settings import Settings
from mien.core.summary import InputMetadata
from mien.pipeline.analysis import build_analysis

ROW_COUNT = 10 * 60 * 30


def make_results(video: Path, output: Path, count: int) -> None:
    clip_tracks = mien.analyze(video).tracks
    tracks = clip_tracks[np.arange(ROW_COUNT) % len(clip_tracks)]
    tracks = replace(tracks, frame=np.arange(ROW_COUNT), time=np.arange(ROW_COUNT) / 30)
    metadata = InputMetadata(input_digest=None, warnings=[])
    build_analysis(video, Settings(), tracks, metadata).save(output / "0")
    events, rng = mien.load(output / "0").events, np.random.default_rng(0)
    rows = [
        f"{index},{event.onset + rng.uniform(0, 0.3):.3f},{event.duration:.3f},{event.trial_type}\n"
        for index in range(count)
        for event in events
    ]
    (output.parent / "coding.csv").write_text("video,onset,duration,label\n" + "".join(rows))
    print(f"{count} results, {len(rows)} coded events")
    summary = json.loads((output / "0/summary.json").read_text())
    for index in range(1, count):
        directory = Path(shutil.copytree(output / "0", output / str(index), copy_function=os.link))
        (directory / "summary.json").unlink()
        (directory / "summary.json").write_text(json.dumps(summary | {"input_digest": str(index)}))


def time_command(arguments: list[str], directory: str) -> None:
    command, start = [sys.executable, "-m", "mien", *arguments], time.perf_counter()
    child = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    seconds, megabytes = time.perf_counter() - start, usage.ru_maxrss / 1024
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"{arguments[0]}: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {megabytes:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--count", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        make_results(
            args.data / "clips/acting.mp4", Path(temporary_directory, "results"), args.count
        )
        for arguments in ("rates results --every 60 -o r.tsv", "compare results coding.csv"):
            time_command(arguments.split(), temporary_directory)


if __name__ == "__main__":
    main()
