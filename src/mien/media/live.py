"""Live frame sources: cameras, network streams, standard input and files played in real time."""

import itertools
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import av
import cv2
import numpy as np
from av.container import InputContainer

from mien.core.errors import MienError
from mien.core.settings import PathLike
from mien.media.audio import SAMPLE_RATE, AudioDecoder, read_audio_blocks
from mien.media.containers import Clock, open_input
from mien.media.frame import Frame, FrameSource
from mien.media.sources import open_video
from mien.media.video import DecodedFrame, Video

# `file` is excluded, so that a stream cannot reference a local file.
PROTOCOLS = "http,https,tls,tcp,udp,rtp,rtsp,rtsps,rtmp,rtmps,srt,crypto"
TIMEOUT_SECONDS = 10.0  # a source that sends nothing for this long is disconnected
# Untimed frames that sustain a higher rate come from a recording, not from a camera.
MAX_ARRIVAL_RATE, MIN_ARRIVAL_COUNT = 250, 30
STALE_SECONDS = 0.05  # a frame queued for longer is dropped if a newer one has arrived
MAX_QUEUED_FRAMES = 32
PIPE_FRAMES = 16  # at this queue length, a pipe is not read, which blocks its writer

LiveSource = int | PathLike


class Camera:
    """A camera, by number or device name.

    Create it on the main thread, where macOS requests the permission. Any thread may read it.
    """

    def __init__(self, device: int | str) -> None:
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        self._device, self._capture = device, cv2.VideoCapture(device)
        if not self._capture.isOpened():
            self._capture.release()
            advice = "check that it is connected, not in use, and permitted for this program"
            raise MienError(f"camera {device}: cannot be opened; {advice}")

    def read_frames(self) -> Generator[Frame]:
        """Yield RGB frames, timed by their arrival, and finally release the camera."""
        start = None
        try:
            for index in itertools.count():
                has_frame, bgr = self._capture.read()
                if not has_frame:
                    raise MienError(f"camera {self._device}: read failed; it may be unplugged")
                now = time.perf_counter()
                start = start or now
                yield Frame.from_rgb(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), index, now - start)
        finally:
            self._capture.release()


class Stream(Video):
    """A video at a URL, or `-`. Messages name only its host: the rest may contain a password.

    Frames without timestamps, as from an MJPEG camera, are timed by their arrival. `on_audio` is
    called with blocks in the format of `read_audio_blocks`.
    """

    def __init__(
        self, url: str, fps: float | None, on_audio: Callable[[np.ndarray], None] | None = None
    ) -> None:
        self._url, self._on_audio = url, on_audio
        try:
            host = urlsplit(url).netloc.rpartition("@")[2]
        except ValueError as error:
            raise MienError("the stream's address is not a valid URL") from error
        super().__init__(host or "standard input", fps=fps)
        self._stream.codec_context.thread_type = "SLICE"  # frame threading adds latency
        self._clock = Clock[DecodedFrame].from_container(self._container, lookahead=1)
        self.is_recorded = bool(self.duration) or self._container.format.name in ("hls", "dash")

    def _open_container(self, stack: ExitStack) -> InputContainer:
        url, protocols = ("pipe:0", "pipe") if self._url == "-" else (self._url, PROTOCOLS)
        options = {
            "analyzeduration": "500000",  # microseconds
            "fpsprobesize": "0",  # frames buffered to probe the rate would arrive in one burst
        }
        try:
            container = open_input(url, protocols, TIMEOUT_SECONDS, options)
        except av.FFmpegError as error:
            cause = "no answer" if isinstance(error, av.ExitError) else str(error.strerror).lower()
            raise MienError(f"{self.path}: cannot open the stream ({cause})") from None
        return stack.enter_context(container)

    def _is_video_format(self, name: str) -> bool:
        return name == "jpeg_pipe" or super()._is_video_format(name)

    def _demux_packets(self) -> Iterator[av.Packet]:
        decoder = AudioDecoder(self._container)
        for packet in super()._demux_packets():
            if self._on_audio and self.player_scale == 1:
                for block in decoder.decode_packet(packet):
                    self._on_audio(block[0])
            yield packet

    def _read_timed_frames(self) -> Iterator[tuple[float, DecodedFrame]]:
        if self.has_clock:
            yield from super()._read_timed_frames()
            return
        if self._url == "-" and self._container.format.name != "mpjpeg":  # it may be a recording
            raise MienError(f"{self.path}: does not state its frame rate; give it with --fps")
        start = None
        for index, item in enumerate(self._decode_frames()):
            now = time.perf_counter()
            start = start or now
            if index >= MIN_ARRIVAL_COUNT and index > MAX_ARRIVAL_RATE * (now - start):
                problem = "has no clock, and arrives faster than a camera would send it"
                raise MienError(f"{self.path}: {problem}; give its frame rate with --fps")
            yield now - start, item


class LiveFeed:
    """Reads a source on a background thread, and drops frames if the consumer is too slow.

    A source is a camera's number or device, a URL, `-` for standard input, or a file. A camera is
    opened here, so create the feed on the main thread. `fps` is the true rate of a file or stream.
    `with_audio` enables `drain_audio`. Standard input drops no frame: it may be a recording, and
    its writer can block.
    """

    def __init__(
        self, source: LiveSource, fps: float | None = None, with_audio: bool = False
    ) -> None:
        text = str(source) if isinstance(source, int) else os.fspath(source)
        self.file: Path | None = None
        self.dropped_frame_count = 0
        self.warnings: list[str] = []
        self._fps, self._with_audio, self._is_pipe = fps, with_audio, text == "-"
        if isinstance(source, int) or (re.fullmatch(r"\d{1,3}", text) and not Path(text).is_file()):
            self.name, self._frames = f"camera{text}", Camera(int(text)).read_frames()
        elif text.startswith(("/dev/video", "/dev/v4l/")):
            self.name, self._frames = Path(text).name, Camera(text).read_frames()
        elif self._is_pipe or re.match(r"[A-Za-z]\w+://", text):
            self.name, self._frames = "stream", self._read_stream(text)
        else:
            self.file = Path(text)
            self.name, self._frames = self.file.name, self._play_file(self.file)
        self._queue: deque[tuple[float, Frame]] = deque(maxlen=MAX_QUEUED_FRAMES)
        self._audio_blocks: deque[np.ndarray] = deque()
        self._condition, self._closed = threading.Condition(), threading.Event()
        self._error: Exception | None = None
        self._is_stopped = False

    def stop(self) -> None:
        """End the iteration. Safe to call from a signal handler or another thread."""
        self._is_stopped = True

    def drain_audio(self) -> list[np.ndarray]:
        """Return the audio blocks received since the last call. No block is ever dropped.

        They have the format of `read_audio_blocks`, and may lead or lag the frames slightly.
        """
        return [self._audio_blocks.popleft() for _ in range(len(self._audio_blocks))]

    def __iter__(self) -> Iterator[Frame]:
        reader, next_index = threading.Thread(target=self._run_reader, daemon=True), 0
        reader.start()
        try:
            while frame := self._dequeue_frame(reader):
                self.dropped_frame_count += frame.index - next_index
                next_index = frame.index + 1
                yield frame
        finally:
            self._closed.set()
            reader.join(1)
        if self._error and not self._is_stopped:
            raise self._error

    def _dequeue_frame(self, reader: threading.Thread) -> Frame | None:
        with self._condition:
            while not self._queue and not self._is_stopped and reader.is_alive():
                self._condition.wait(0.1)
            while len(self._queue) > 1 and not self._is_pipe and self._is_stale():
                self._queue.popleft()
            self._condition.notify()
            return self._queue.popleft()[1] if self._queue and not self._is_stopped else None

    def _is_stale(self) -> bool:
        return time.monotonic() - self._queue[0][0] > STALE_SECONDS

    def _run_reader(self) -> None:
        try:
            with closing(self._frames) as frames:
                for frame in frames:
                    self._enqueue_frame(frame)
                    if self._closed.is_set():
                        return
        except Exception as error:  # re-raised on the consumer's thread
            self._error = error

    def _enqueue_frame(self, frame: Frame) -> None:
        with self._condition:
            while self._is_pipe and len(self._queue) >= PIPE_FRAMES and not self._closed.is_set():
                self._condition.wait(0.1)
            self._queue.append((time.monotonic(), frame))
            self._condition.notify()

    def _play_file(self, path: Path) -> Generator[Frame]:
        with open_video(path, fps=self._fps) as video:
            has_audio = self._with_audio and video.player_scale == 1
            blocks, sample_count = read_audio_blocks(path, seconds=0), 0
            for frame in self._pace_frames(video):
                while has_audio and sample_count < frame.time * SAMPLE_RATE:
                    if (block := next(blocks, None)) is None:
                        break
                    self._audio_blocks.append(block)
                    sample_count += len(block)
                yield frame
            self.warnings = video.warnings

    def _read_stream(self, url: str) -> Generator[Frame]:
        on_audio = self._audio_blocks.append if self._with_audio else None
        with Stream(url, self._fps, on_audio) as stream:
            is_paced = stream.is_recorded and not self._is_pipe
            yield from self._pace_frames(stream) if is_paced else stream
            if stream.truncated_at is not None:
                problem = f"the stream was interrupted at {stream.truncated_at:.1f} s"
                raise MienError(f"{stream.path}: {problem}")
            self.warnings = stream.warnings

    def _pace_frames(self, video: FrameSource) -> Iterator[Frame]:
        start = None
        for frame in video:
            start = start or time.monotonic() - frame.time
            self._closed.wait(start + frame.time - time.monotonic())
            yield frame
