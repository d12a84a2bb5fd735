"""How well an avatar follows its driver: python benchmarks/appearance_avatar.py DATA."""

import warnings
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from appearance_clips import (
    Split,
    create_figure,
    load_splits,
    parse_arguments,
    save_figure,
    write_images,
)

import mien
from mien.appearance import Choice, Model, animate, decode, encode
from mien.appearance.canvas import MOUTH_OPENING, SIGNAL_SCALES, measure_expression, refit_lips
from mien.appearance.tracking import create_default_backend, read_frames, track_single_face
from mien.core.settings import ignore_progress

MAX_FRAMES = 750
EXPRESSIVE = ("expressions_d9", "expressions_d10", "expressions_d12")
SERIES = ("eyes", "mouth", *SIGNAL_SCALES)


def measure_openings(path: Path) -> np.ndarray:
    """Return (`SERIES`, frames): eye openness, the lip gap and the signals, by the tracker."""
    tracks = track_single_face(path, read_frames(path, ignore_progress), Choice(largest=True))
    points = dict(zip(tracks.frame, tracks.points, strict=True))
    backend = create_default_backend(is_still_image=True)
    frames = (frame for frame in read_frames(path, ignore_progress) if frame.index in points)
    refitted = np.array([refit_lips(backend, frame.luma, points[frame.index]) for frame in frames])
    mouth = measure_expression(refitted, tracks.openness, tracks.pose)[:, MOUTH_OPENING]
    signals = (tracks.curves.get(name, np.full(len(tracks), np.nan)) for name in SIGNAL_SCALES)
    series = np.full((len(SERIES), max(MAX_FRAMES, tracks.frame[-1] + 1)), np.nan)
    series[:, tracks.frame] = tracks.openness.mean(1), mouth, *signals
    return series[:, :MAX_FRAMES]


def correlate_series(first: np.ndarray, second: np.ndarray) -> float:
    """Correlate two series where both are finite."""
    is_valid = np.isfinite(first + second)
    return np.corrcoef(first[is_valid], second[is_valid])[0, 1]


def evaluate_avatar(
    video: Path, driver: np.ndarray, source: Model, target: Model, label: str
) -> np.ndarray:
    """Animate `target`, or encode and decode `source`. Print the correlations with `driver`."""
    with TemporaryDirectory() as directory, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        clip, output = Path(directory) / "clip", Path(directory) / "out.mp4"
        if target is source:
            encode(video, source, clip)
            decode(clip, source, output)
        else:
            animate(video, source, target, output)
        rendered = measure_openings(output)
    scores = [
        f"{name} {correlate_series(expected, series):.2f}"
        for name, expected, series in zip(SERIES, driver, rendered, strict=True)
        if np.isfinite(expected).any()
    ]
    missing = [str(warning.message).split("never showed ")[-1].split(",")[0] for warning in caught]
    print(f"  {label}: {', '.join(scores)}; warns of {missing}")
    return rendered


def measure_held_out(split: Split, all_splits: list[Split], column: np.ndarray) -> None:
    """Drive every model with the last third of one clip."""
    with TemporaryDirectory() as directory:
        images = (frame.to_rgb() for frame in split.frames[:MAX_FRAMES])
        video = write_images(Path(directory) / "driver.mp4", images, split.rate)
        driver = measure_openings(video)
        print(f"{split.path.name}: the lips' deviation is {np.nanstd(driver[1]):.3f}")
        for panel, series in zip(column, driver[:2], strict=True):
            panel.plot(series, "k", label="driver")
        for index, target in enumerate(all_splits):
            rendered = evaluate_avatar(video, driver, split.model, target.model, target.path.stem)
            for panel, series in zip(column, rendered[:2], strict=True):
                panel.plot(series, f"C{index}", linewidth=0.8, label=target.path.stem)
    column[1].set_xlabel("frame")


def main(data: Path, plot: Path | None) -> None:
    """Measure the four clips on their last thirds, and then three whole ones."""
    figure, axes = create_figure(rows=2)
    all_splits = list(load_splits(data))
    for split, column in zip(all_splits, axes.T, strict=True):
        measure_held_out(split, all_splits, column)
    axes[0, 0].set_ylabel("eyes")
    axes[1, 0].set_ylabel("mouth")
    save_figure(figure, plot)
    measure_expressive_clips(data)


def measure_expressive_clips(data: Path) -> None:
    """Drive the other `EXPRESSIVE` models, and one of Talking Face, with each of those clips."""
    videos = {name: data / f"clips/{name}.mp4" for name in EXPRESSIVE}
    models = {name: mien.learn(video) for name, video in videos.items()}
    models["talking_face"] = mien.learn(data / "eval/blinks/talking_face.webm", frames=200, end=40)
    drivers = {name: measure_openings(video) for name, video in videos.items()}
    for source, target in permutations(models, 2):
        if source not in videos:
            continue
        label = f"{source} (widest {np.nanmax(drivers[source][1]):.2f}) to {target}"
        evaluate_avatar(videos[source], drivers[source], models[source], models[target], label)


if __name__ == "__main__":
    main(**vars(parse_arguments(__doc__)))
