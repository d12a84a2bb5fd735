"""Video frames, and the base class for frame sources."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import av
import cv2
import numpy as np

# The pixel formats whose first plane is 8-bit luma, and so needs no conversion.
_PLANAR_LUMA_FORMATS = {"gray", "nv12", "nv21", "yuva420p"} | {
    f"{family}{sampling}p"
    for family in ("yuv", "yuvj")
    for sampling in (410, 411, 420, 422, 440, 444)
}

BATCH_FRAMES, BATCH_PIXELS = 16, 6_000_000  # limits on one batch of read-ahead
TRUNCATION_TOLERANCE_SECONDS = 0.5


@dataclass(frozen=True)
class DisplayTransform:
    """Maps stored to displayed pixels: a resize to square pixels, then a rotation or flip."""

    scaled_size: tuple[int, int]
    pixel_aspect: float = 1.0
    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def from_frame(cls, frame: av.VideoFrame, pixel_aspect: float) -> DisplayTransform:
        """Read the display matrix of `frame`. `pixel_aspect` is a pixel's width over its height."""
        scaled_size = max(round(frame.width * pixel_aspect), 1), frame.height
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls(scaled_size, pixel_aspect)
        # x' = a x + c y; y' = b x + d y
        a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
        transpose = abs(b) > abs(a)
        x_factor, y_factor = (c, b) if transpose else (a, d)
        return cls(scaled_size, pixel_aspect, transpose, x_factor < 0, y_factor < 0)

    @property
    def size(self) -> tuple[int, int]:
        """The displayed width and height."""
        return self.scaled_size[::-1] if self.transpose else self.scaled_size

    def transform_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert stored `pixels` to displayed ones."""
        if pixels.shape[1::-1] != self.scaled_size:
            pixels = self._letterbox_pixels(pixels)
        if self.transpose:
            pixels = cv2.transpose(pixels)
        if self.flip_x or self.flip_y:
            pixels = cv2.flip(pixels, -1 if self.flip_x and self.flip_y else int(self.flip_x))
        return pixels

    def _letterbox_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Resize to the first frame's size, with black bars if the aspect ratio has changed."""
        shape = np.array([pixels.shape[1] * self.pixel_aspect, pixels.shape[0]])
        size = np.rint(shape * (self.scaled_size / shape).min()).astype(int).clip(1)
        size = np.where(self.scaled_size - size <= 2, self.scaled_size, size)
        padding = self.scaled_size - size
        (left, top), (right, bottom) = padding // 2, (padding + 1) // 2
        resized = cv2.resize(pixels, size)
        return cv2.copyMakeBorder(resized, top, bottom, left, right, cv2.BORDER_CONSTANT)


@dataclass(frozen=True)
class Frame:
    """An image, its `index` from 0, and its `time` in seconds. Pixels are converted lazily."""

    index: int
    time: float
    av_frame: av.VideoFrame
    display: DisplayTransform

    @classmethod
    def from_rgb(cls, rgb: np.ndarray, index: int, time: float) -> Frame:
        """Wrap `rgb`, a (height, width, 3) `uint8` image, as frame `index` at `time` seconds."""
        return cls.from_image(rgb, index, time)

    @classmethod
    def from_image(
        cls, image: np.ndarray, index: int, time: float, display: DisplayTransform | None = None
    ) -> Frame:
        """Wrap a greyscale or RGB `uint8` image, letterboxed to the size of `display` if given."""
        pixel_format = "gray" if image.ndim == 2 else "rgb24"
        av_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format=pixel_format)
        display = display or DisplayTransform((av_frame.width, av_frame.height))
        return cls(index, time, av_frame, display)

    @cached_property
    def luma(self) -> np.ndarray:
        """(height, width) `uint8` luma, in the file's range: black may be 0 or 16."""
        av_frame = self.av_frame
        if av_frame.format.name == "rgb24":  # OpenCV converts this faster than FFmpeg
            return self.display.transform_pixels(
                cv2.cvtColor(av_frame.to_ndarray(), cv2.COLOR_RGB2GRAY)
            )
        if av_frame.format.name not in _PLANAR_LUMA_FORMATS:
            av_frame = av_frame.reformat(format="gray")
        plane = av_frame.planes[0]
        rows = np.frombuffer(memoryview(plane), np.uint8, plane.line_size * plane.height)
        luma = rows.reshape(plane.height, -1)[:, : plane.width]
        if self.av_frame.interlaced_frame:  # suppresses combing where the face moves
            luma = cv2.GaussianBlur(luma, (1, 3), 0)
        return self.display.transform_pixels(luma)

    def to_rgb(self) -> np.ndarray:
        """Return a (height, width, 3) `uint8` RGB image."""
        return self.display.transform_pixels(self.av_frame.to_ndarray(format="rgb24"))


class FrameSource(ABC):
    """A single-pass sequence of timed frames.

    Corrupt data is skipped. After iteration, `warnings` reports what was missing.
    """

    frame_rate: float  # nominal, in frames per second
    duration: float | None  # as declared by the source, in seconds
    has_clock = True  # if False, the times rest on an assumed frame rate
    player_scale: float | None = 1.0  # player seconds per second of `time`; None if unplayable

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged_intervals: list[tuple[float, float]] = []  # start and end, in seconds
        self.truncated_at: float | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @abstractmethod
    def __iter__(self) -> Iterator[Frame]: ...

    def read_frame_at(self, seconds: float) -> Frame:
        """Return the first frame at or after `seconds`, or the last. This consumes the source."""
        for frame in self:
            if frame.time >= seconds:
                break
        return frame

    def read_ahead(self) -> Iterator[Frame]:
        """Yield the frames while a background thread decodes the next batch."""
        frames = iter(self)
        reader = self._stack.enter_context(ThreadPoolExecutor(1))  # joined before the file closes

        def read_batch() -> list[Frame]:
            batch = []
            for frame in frames:
                batch.append(frame)
                # Accessing `luma` also moves its conversion onto this thread.
                if len(batch) >= min(BATCH_FRAMES, BATCH_PIXELS / frame.luma.size):
                    break
            return batch

        future = reader.submit(read_batch)
        while batch := future.result():
            future = reader.submit(read_batch)
            yield from batch

    @property
    def warnings(self) -> list[str]:
        """One message for each problem that was found while reading."""
        messages = [
            f"the file is damaged from {start:.2f} s to {end:.2f} s"
            for start, end in self.damaged_intervals
        ]
        if self.truncated_at is not None:
            message = f"the file is cut short: it ends at {self.truncated_at:.2f} s"
            if (self.duration or 0) > self.truncated_at + TRUNCATION_TOLERANCE_SECONDS:
                message += f" of {self.duration:.2f} s"
            messages.append(message)
        return messages

    def record_damage(self, start: float, end: float) -> None:
        """Add an interval, in seconds, to the end of `damaged_intervals`."""
        if self.damaged_intervals and start <= self.damaged_intervals[-1][1]:
            start = self.damaged_intervals.pop()[0]
        self.damaged_intervals.append((start, end))
