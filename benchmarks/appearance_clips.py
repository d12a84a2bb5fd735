"""Shared benchmark code: clips, split into two thirds for training and one for testing."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure

from mien.appearance import Choice, Model, Reading, Settings, follower
from mien.appearance.learning import build_model, register_frames
from mien.appearance.tracking import track_single_face
from mien.appearance.training_frames import TrainingFrames, select_face_frames
from mien.core.settings import ignore_progress
from mien.media.frame import Frame
from mien.media.video import Video
from mien.media.writing import write_video

FILES = (
    "clips/nodding.mp4",
    "clips/acting.mp4",
    "clips/expressions_d9.mp4",
    "eval/blinks/talking_face.webm",
)


@dataclass
class Split:
    """One clip, and the models of its first two thirds."""

    path: Path

    def __post_init__(self) -> None:
        self._training_cache: dict[int, TrainingFrames] = {}
        with Video(self.path) as video:
            self.rate = video.frame_rate
            self.split_time = 2 / 3 * video.duration

    @cached_property
    def frames(self) -> list[Frame]:
        """The last third."""
        with Video(self.path) as video:
            return [frame for frame in video if frame.time >= self.split_time]

    @cached_property
    def model(self) -> Model:
        """The model with the default settings."""
        return self.learn_model(Settings())

    def learn_model(self, settings: Settings) -> Model:
        """Do what `mien.learn` does, but register the frames once for all ranks."""
        return build_model(self.get_training_frames(settings.bends), settings)

    def get_training_frames(self, bends: int = Settings.bends) -> TrainingFrames:
        """Return the first two thirds, registered."""
        if bends not in self._training_cache:
            settings = Settings(bends=bends, end=self.split_time)
            training = select_face_frames(self.path, settings, Choice(), ignore_progress)
            self._training_cache[bends] = register_frames(training)
        return self._training_cache[bends]

    def track_test_frames(self, model: Model, thrifty: bool = False) -> list[Reading]:
        """Eigentrack the last third."""
        return list(map(follower(model, Choice(largest=True), thrifty).step, self.frames))


def parse_arguments(description: str | None) -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--plot", type=Path, help="a PNG file to draw")
    cv2.setNumThreads(1)
    return parser.parse_args()


def load_splits(data: Path) -> Iterator[Split]:
    """Yield the four clips."""
    return (Split(data / name) for name in FILES)


def create_figure(rows: int = 1) -> tuple:
    """Return a figure with a column of axes for each clip."""
    figure = Figure(figsize=(11, 0.7 + 2 * rows), dpi=80, layout="constrained")
    axes = figure.subplots(rows, len(FILES))
    for panel, name in zip(np.atleast_2d(axes)[0], FILES, strict=True):
        panel.set_title(Path(name).stem)
    return figure, axes


def write_images(path: Path, images: Iterator[np.ndarray], rate: float) -> Path:
    """Write `images` as a high-quality video."""
    frames = ((index / rate, image) for index, image in enumerate(images))
    write_video(path, frames, rate, crf=15)
    return path


def read_small_frames(split: Split, count: int) -> list[np.ndarray]:
    """Return the first frames at 320x240, with the face about 90 pixels across, in the middle."""
    with Video(split.path) as video:
        frames = list(islice(video, count))
    x, y, size = np.nanmedian(track_single_face(split.path, frames, Choice(largest=True)).place, 0)
    scale = 90 / size
    images = []
    for frame in frames:
        downscaled = cv2.resize(
            frame.to_rgb(), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA
        )
        images.append(
            cv2.getRectSubPix(downscaled, (320, 240), (round(scale * x), round(scale * y)))
        )
    return images


def save_figure(figure: Figure, plot: Path | None) -> None:
    """Add the legend, and write the figure if `plot` is given."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if labels:
        figure.legend(handles, labels, loc="outside right center")
    if plot:
        figure.savefig(plot)
