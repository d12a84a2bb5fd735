"""Measure accuracy on degraded input, to set the limits of the quality flags.

    python benchmarks/quality_limits.py DATA

Eight ZJU clips and 30 s of two synthetic-gesture clips are downscaled, subsampled or given noise.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from event_matching import compute_f1, list_clips
from tracking_robustness import count_outcomes, read_corrupted_frames

import mien
from mien.core.settings import Settings
from mien.face.detection import create_backend
from mien.tracking.tracker import track_faces

SECONDS = 30
PIXELS, RATES = (80, 60, 45, 35, 28), (15, 10, 7.5, 5)
POSE_NOISES, OPENNESS_NOISES = (0.1, 0.2, 0.4, 0.8), (0.02, 0.04, 0.08, 0.16)


def track_clip(clip: Path, pixels: float | None = None) -> mien.Tracks:
    def downscale(rgb: np.ndarray, time: float, box: tuple[float, float, float]) -> np.ndarray:
        scale = pixels / box[2] if pixels else 1
        return cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)

    return track_faces(read_corrupted_frames(clip, downscale, SECONDS), create_backend(Settings()))


def generate_degraded_tracks(clip: Path) -> Iterator[tuple[str, mien.Tracks]]:
    clean, rng = track_clip(clip), np.random.default_rng(0)
    yield "unmodified", clean
    for pixels in PIXELS:
        yield f"face of {pixels} pixels", track_clip(clip, pixels)
    for rate in RATES:
        ticks = np.floor(clean.time * rate + 0.01)
        yield f"{rate} frames a second", clean[np.unique(ticks, return_index=True)[1]]
    for noise in POSE_NOISES:
        yield f"pose noise {noise}", replace(clean, pose=rng.normal(clean.pose, noise))
    for noise in OPENNESS_NOISES:
        openness = clean.openness + rng.normal(0, noise, clean.openness.shape)
        yield f"openness noise {noise}", replace(clean, openness=openness)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    directory = parser.parse_args().data / "eval"
    sets = {
        "blinks": sorted(directory.glob("blinks/zju*.mp4"))[::5],
        "gestures": list_clips(directory / "gestures-planted")[:2],
    }
    totals: dict[str, dict[str, Counter[str]]] = {}
    for name, videos in sets.items():
        for clip in videos:
            for condition, tracks in generate_degraded_tracks(clip):
                row = totals.setdefault(condition, {set_name: Counter() for set_name in sets})
                row[name] += count_outcomes(clip, tracks)
    for condition, row in totals.items():
        scores = (f"{name} F1 {compute_f1(counts):.2f}" for name, counts in row.items())
        print(f"{condition}:", ", ".join(scores))


if __name__ == "__main__":
    main()
