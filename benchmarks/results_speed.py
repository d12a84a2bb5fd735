"""Time loading, editing and exporting long synthetic results. No video is needed.

python benchmarks/results_speed.py NEW_DIRECTORY
"""

import re
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import mien
from mien.annotation.operations import split_face
from mien.core.events import Event, Events
from mien.core.points import BLOCK_ROWS, PointFile, PointRows
from mien.core.settings import Settings
from mien.core.summary import InputMetadata
from mien.core.tracks import Tracks
from mien.pipeline.analysis import build_analysis
from mien.storage.editor import Editor

FRAME_RATE = 30
CURVE_NAMES = "aperture_left", "aperture_right", "smile", "brow_raise", "mouth_open"
LABELS = "blink", "blink", "nod", "speaking", "smile"


def save_result(directory: Path, minutes: int, event_count: int) -> None:
    """Save one face that is tracked throughout, with `event_count` events."""
    row_count, rng = minutes * 60 * FRAME_RATE, np.random.default_rng(0)
    points, shape = PointFile(68), rng.uniform(200, 400, (68, 2))
    for start in range(0, row_count, BLOCK_ROWS):
        points.append(shape + rng.normal(size=(min(BLOCK_ROWS, row_count - start), 68, 2)))
    tracks = Tracks(
        frame=np.arange(row_count, dtype=np.int32),
        time=np.arange(row_count) / FRAME_RATE,
        face_id=np.zeros(row_count, np.int32),
        stretch=np.zeros(row_count, np.int32),
        confidence=np.ones(row_count, np.float32),
        pose=rng.normal(size=(row_count, 3)).astype(np.float32),
        openness=rng.uniform(0.9, 1.1, (row_count, 2)).astype(np.float32),
        place=np.full((row_count, 3), 300, np.float32),
        point_rows=PointRows(points, np.arange(row_count)),
        curves={name: rng.random(row_count, np.float32) for name in CURVE_NAMES},
    )
    onsets = np.linspace(0, minutes * 60 - 2, event_count).tolist()
    events = Events(
        Event(onset, 0.4, LABELS[index % len(LABELS)], 0, 0.9, depth=0.8, amplitude=5.0)
        for index, onset in enumerate(onsets)
    )
    metadata = InputMetadata(input_digest=None, width=640, height=480, warnings=[])
    build_analysis(directory.with_suffix(".mp4"), Settings(), tracks, metadata, events).save(
        directory
    )


def time_call(call, repeat_count: int) -> str:
    """Return the median time of a call, as CPU time and wall time."""
    times = []
    for repeat in range(repeat_count):
        start_times = time.process_time(), time.perf_counter()
        call(repeat)
        times.append(np.subtract((time.process_time(), time.perf_counter()), start_times))
    return "{:.1f} ms CPU, {:.1f} ms wall".format(*1000 * np.median(times, axis=0))


def accept_event(editor: Editor, index: int) -> None:
    """Accept the event at `index`."""
    events = list(editor.review.events)
    events[index] = replace(events[index], review="accepted")
    editor.apply_edit(lambda state: replace(state, events=Events(events)))


def measure_large_edits(directory: Path) -> None:
    """Time the edits that touch every event of a result."""
    editor = Editor(directory)
    print("edit, 50,000 events:", time_call(lambda index: accept_event(editor, index), 5))
    split = partial(split_face, tracks=editor.tracks, face_id=0, time=editor.summary.end / 2)
    print("split, 50,000 events:", time_call(lambda _: editor.apply_edit(split), 1))


def measure_shifted_document(directory: Path) -> None:
    """Time loading a result after every annotation in its ELAN file was shifted by 50 ms."""
    path = next(directory.glob("*.eaf"))
    pattern, text = r'(?<=TIME_VALUE=")\d+', path.read_text("utf-8")
    path.write_text(re.sub(pattern, lambda match: str(int(match[0]) + 50), text), "utf-8")
    print("load, 16,000 shifted annotations:", time_call(lambda _: mien.load(directory), 1))


def measure_peak_mb(code: str, directory: Path) -> int:
    """Run `code` with `directory` as its argument, and return its peak memory. This needs Linux."""
    peak = "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    command = [sys.executable, "-c", f"import mien, sys; {code}; {peak}", directory]
    return int(subprocess.check_output(command)) >> 10


def main(root: Path) -> None:
    """Print each figure."""
    short_path, long_path = root / "short", root / "long"
    for directory, minutes, event_count in ((short_path, 10, 400), (long_path, 120, 5000)):
        save_result(directory, minutes, event_count)
    print("load, ten minutes:", time_call(lambda _: mien.load(short_path), 30))
    print("open, two hours:", time_call(lambda _: Editor(long_path), 3))
    editor = Editor(long_path)
    print("edit, two hours:", time_call(lambda index: accept_event(editor, index), 20))
    print("refresh, two hours:", time_call(lambda _: editor.refresh_files(), 1))
    print("load, two hours:", measure_peak_mb("mien.load(sys.argv[1])", long_path), "MB")
    (long_path / "tracks.csv").unlink()
    export = "mien.export(sys.argv[1], 'textgrid,boris,openface,parquet')"
    print("export, two hours:", measure_peak_mb(export, long_path), "MB")
    (long_path / "tracks.npz").unlink()  # as release 0.1 left it
    print("load from tracks.csv:", measure_peak_mb("mien.load(sys.argv[1])", long_path), "MB")
    save_result(root / "dense", 120, 50_000)
    measure_large_edits(root / "dense")
    save_result(root / "shifted", 60, 16_000)
    measure_shifted_document(root / "shifted")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
