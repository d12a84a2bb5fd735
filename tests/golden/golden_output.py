"""Compute each stage's output on frozen inputs, and compare it with the stored golden output.

Run this file to update the golden output after a change of `ALGORITHM_VERSIONS` or of the weights:

    python3 run.py python tests/golden/golden_output.py

The inputs are never regenerated, so that the output does not depend on an encoder or a renderer:

clip.mp4
    Two renderings of the demo portrait, with audio, an occlusion and a rolling camera.
openface.csv.xz
    The tracks of that clip, as an OpenFace table.
curves.npz
    Synthetic curves of three faces, with events whose amplitudes and durations cross the detectors'
    thresholds in small steps.
"""

import lzma
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import pandas as pd

import mien

GOLDEN_DIRECTORY = Path(__file__).parent
CLIP_PATH = GOLDEN_DIRECTORY / "clip.mp4"
LANDMARK_ROW_STEP = 5
# The shape model diverges between processors at the occlusion, so it stops before that.
SHAPE_MODEL_FRAME_COUNT = 50
MAX_ABSOLUTE_ERROR = 1e-3
# The tracker feeds its output back, which amplifies the rounding differences between AVX2 and
# AVX-512. Tables from the video are therefore compared by each column's mean absolute error.
VIDEO_TABLES = "network", "asm"
MAX_MEAN_ERRORS = {"points": 0.03, "pitch": 0.08, "yaw": 0.08, "roll": 0.06}  # pixels or degrees
DEFAULT_MAX_MEAN_ERROR = 0.01
MAX_NAN_MISMATCH_FRACTION = 0.02


@dataclass(frozen=True)
class StageOutput:
    """A stage's output arrays, and its cache key: its algorithm version and weight checksum."""

    cache_key: str
    arrays: dict[str, np.ndarray]


def compute_outputs():
    """Return the `StageOutput` of each stage under the current code."""
    analyses = {"network": mien.analyze(CLIP_PATH), "asm": track_with_shape_model()}
    with TemporaryDirectory() as temporary_directory:
        table_path = Path(temporary_directory) / "openface.csv"
        table_path.write_bytes(lzma.decompress((GOLDEN_DIRECTORY / "openface.csv.xz").read_bytes()))
        analyses["openface"] = table_analysis = mien.analyze(table_path)

    tracking_arrays = {}
    for name, analysis in analyses.items():
        tracking_arrays |= convert_table(name, analysis.tracks.table.filter(regex=r"^(?![xy]_\d)"))
        tracking_arrays[f"{name}.points"] = analysis.tracks.points[::LANDMARK_ROW_STEP]

    event_tables = compute_event_tables() | {
        "openface": table_analysis.events.table,
        "openface_faces": table_analysis.faces.drop(columns="flags"),
        "openface_paper_rules": mien.find_events(table_analysis.tracks, rules="paper").table,
    }
    event_arrays = {}
    for name, table in event_tables.items():
        event_arrays |= convert_table(name, table)

    cache_keys = table_analysis.summary["stages"]
    return {
        "tracking": StageOutput(cache_keys["tracking"], tracking_arrays),
        "events": StageOutput(cache_keys["events"], event_arrays),
    }


def track_with_shape_model():
    with av.open(CLIP_PATH) as container:
        frames = islice(container.decode(video=0), SHAPE_MODEL_FRAME_COUNT)
        timed_images = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in frames]
    with mien.watch(timed_images, record=True, method="asm") as watch:
        list(watch)
    return watch.result()


def compute_event_tables(detectors=()):
    """Return the events in `curves.npz`: by default, at any score, and without the audio curves."""
    with np.load(GOLDEN_DIRECTORY / "curves.npz") as archive:
        curves = dict(archive)
    audio_curves = {name: curves.pop(name).astype(np.float32) for name in ("loudness", "voicing")}
    silent_tracks = mien.Tracks.from_arrays(**curves)
    tracks = silent_tracks.with_curves(audio_curves)
    return {
        "default": mien.find_events(tracks, detectors=detectors).table,
        "any_score": mien.find_events(tracks, min_score=0, detectors=detectors).table,
        "silent": mien.find_events(silent_tracks, detectors=detectors).table,
    }


def convert_table(table_name, table):
    """Return an array of floats or of strings for each column, named `table_name.column`."""
    return {
        f"{table_name}.{name}": (
            column.to_numpy(float, na_value=np.nan)
            if pd.api.types.is_numeric_dtype(column)
            else column.to_numpy(object, na_value="").astype(str)
        )
        for name, column in table.items()
    }


def find_differences(actual_arrays, golden_arrays):
    """Yield a message for each array that was added, removed or changed beyond its tolerance."""
    for name in sorted(actual_arrays.keys() ^ golden_arrays.keys()):
        yield f"{name}: {'added' if name in actual_arrays else 'removed'}"
    for name in sorted(actual_arrays.keys() & golden_arrays.keys()):
        is_from_video = name.partition(".")[0] in VIDEO_TABLES
        actual, golden = actual_arrays[name], golden_arrays[name]
        if actual.shape != golden.shape:
            yield f"{name}: shape {actual.shape}, expected {golden.shape}"
        elif not actual.dtype.kind == golden.dtype.kind == "f":
            yield from describe_mismatches(
                name, actual, golden, actual.astype(str) != golden.astype(str)
            )
        elif is_from_video:
            yield from compare_video_column(name, actual, golden)
        else:
            is_close = np.isclose(actual, golden, rtol=0, atol=MAX_ABSOLUTE_ERROR, equal_nan=True)
            yield from describe_mismatches(name, actual, golden, ~is_close)


def compare_video_column(name, actual, golden):
    has_nan_mismatch = np.isnan(actual) != np.isnan(golden)
    if has_nan_mismatch.mean() > MAX_NAN_MISMATCH_FRACTION:
        yield from describe_mismatches(name, actual, golden, has_nan_mismatch)
    mean_error = np.nan_to_num(np.abs(actual - golden)).mean()
    max_mean_error = MAX_MEAN_ERRORS.get(name.partition(".")[2], DEFAULT_MAX_MEAN_ERROR)
    if mean_error > max_mean_error:
        yield f"{name}: mean absolute error {mean_error:.4f}, maximum {max_mean_error}"


def describe_mismatches(name, actual, golden, is_mismatch):
    if is_mismatch.any():
        example = f"{actual[is_mismatch][0]}, expected {golden[is_mismatch][0]}"
        yield f"{name}: {is_mismatch.sum()} of {is_mismatch.size} values differ, first {example}"


def load_golden_output(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    return StageOutput(str(arrays.pop("cache_key")), arrays)


def get_golden_path(stage, directory=GOLDEN_DIRECTORY):
    return directory / f"golden_{stage}.npz"


def describe_unversioned_change(stage, output, golden_output):
    """Return an error message if the output changed and the cache key did not, or else None."""
    differences = list(find_differences(output.arrays, golden_output.arrays))
    if not differences or output.cache_key != golden_output.cache_key:
        return None
    summary = (
        f"The output of stage {stage!r} changed, but its cache key is still {output.cache_key!r}. "
        f"If the change is intended, increment ALGORITHM_VERSIONS[{stage!r}] in "
        "mien/core/version.py, and run tests/golden/golden_output.py."
    )
    return "\n".join([summary, *differences[:10]])


def update_golden_outputs(outputs, directory=GOLDEN_DIRECTORY):
    """Store the output of each stage whose cache key changed, and return those stages.

    Raises `SystemExit`, and stores nothing, if any output changed under the same cache key.
    """
    outdated_stages = []
    for stage, output in outputs.items():
        golden_output = load_golden_output(get_golden_path(stage, directory))
        if message := describe_unversioned_change(stage, output, golden_output):
            sys.exit(message)
        if output.cache_key != golden_output.cache_key:
            outdated_stages.append(stage)
    for stage in outdated_stages:
        save_golden_output(outputs[stage], get_golden_path(stage, directory))
    return outdated_stages


def save_golden_output(output, path):
    np.savez_compressed(path, cache_key=output.cache_key, **output.arrays)


if __name__ == "__main__":
    print(f"Updated stages: {', '.join(update_golden_outputs(compute_outputs())) or 'none'}")
