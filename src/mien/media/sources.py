"""Open a recording: a video file, or a directory of numbered images."""

from collections.abc import Iterator
from itertools import pairwise
from math import gcd
from pathlib import Path

import numpy as np

from mien.core.errors import MienError
from mien.media.frame import Frame, FrameSource
from mien.media.image_series import find_image_series
from mien.media.video import Video

SECOND_SERIES_FRACTION = 0.1  # a series of this relative length is a second recording
MIN_PRESENT_FRACTION = 0.5  # if fewer of the numbers are present, they are not frame indices


class ImageDirectory(FrameSource):
    """Numbered images at `fps` frames per second. A missing number leaves a gap in time.

    If the numbers have a common step, as 10, 20, 30 do, each step is one frame.
    """

    player_scale = None

    def __init__(self, path: Path, fps: float | None) -> None:
        super().__init__(path)
        self._images = _find_single_series(path)
        if not fps:
            raise MienError(f"{path}: an image series has no clock; give its frame rate with --fps")
        self._max_value = 1.0
        self.frame_rate = fps
        self.duration = (max(self._images) + 1) / fps

    def __iter__(self) -> Iterator[Frame]:
        from mien.media.images import read_image  # Pillow and tifffile are slow to import

        display, index, previous = None, 0, -1
        for number, path in self._images.items():
            time = number / self.frame_rate
            try:
                image = self._convert_to_uint8(read_image(path))
            except MienError:
                continue
            frame = Frame.from_image(image, index, time, display)
            if number > previous + 1:
                self.record_damage(max(previous, 0) / self.frame_rate, time)
            yield frame
            display, index, previous = frame.display, index + 1, number
        if display is None:
            raise MienError(f"{self.path}: none of its images can be read")
        if previous < max(self._images):
            self.record_damage(previous / self.frame_rate, max(self._images) / self.frame_rate)

    def read_frame_at(self, seconds: float) -> Frame:
        """Return the first frame at or after `seconds`, or the last. This consumes the source."""
        first = min(seconds * self.frame_rate, max(self._images))
        self._images = {number: path for number, path in self._images.items() if number >= first}
        return next(iter(self))

    @property
    def warnings(self) -> list[str]:
        """One message that lists the gaps, if there are any."""
        gaps = [f"from {start:.2f} s to {end:.2f} s" for start, end in self.damaged_intervals]
        if len(gaps) > 3:
            gaps[3:] = [f"and in {len(gaps) - 3} more places"]
        return [f"images are missing or damaged {', '.join(gaps)}"] if gaps else []

    def _convert_to_uint8(self, image: np.ndarray) -> np.ndarray:
        """Scale `image` by the maximum value so far: 10-bit and 12-bit cameras save 16 bits."""
        if image.dtype == np.uint8:
            return image
        values = np.nan_to_num(image.astype(np.float32), posinf=0).clip(0)
        self._max_value = max(self._max_value, float(values.max()))
        full_scale = 2 ** np.ceil(np.log2(self._max_value))
        return (values * (255 / full_scale)).astype(np.uint8)


def _find_single_series(directory: Path) -> dict[int, Path]:
    """Return the images in `directory` by frame index, from 0."""
    if not (series := find_image_series(directory)):
        raise MienError(f"{directory}: is a directory with no numbered images")
    images, *shorter_series = series
    if shorter_series and len(shorter_series[0]) >= SECOND_SERIES_FRACTION * len(images):
        names = " and ".join(next(iter(group.values())).name for group in series[:2])
        problem = f"has several series of images, starting at {names}; use one directory for each"
        raise MienError(f"{directory}: {problem}")
    first = min(images)
    step = gcd(*(later - earlier for earlier, later in pairwise(images)))
    frames = {(number - first) // step: path for number, path in images.items()}
    if len(frames) < MIN_PRESENT_FRACTION * (max(frames) + 1):  # for example, milliseconds
        return dict(enumerate(images.values()))
    return frames


def open_video(path: Path, fast_decode: bool = False, fps: float | None = None) -> FrameSource:
    """Open `path`, which must have a clock or an `fps`. The options are those of `Video`."""
    if path.is_dir():
        return ImageDirectory(path, fps)
    video = Video(path, fast_decode, fps)
    if video.has_clock:
        return video
    with video:
        raise MienError(f"{path}: does not state its frame rate; give it with --fps")
