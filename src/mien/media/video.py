"""Stream the frames of a video file, with their true times."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from mien.core.errors import MienError
from mien.core.settings import PathLike
from mien.media import containers
from mien.media.containers import MAX_FRAME_PIXELS, Clock, Discontinuity, is_broadcast_format
from mien.media.frame import TRUNCATION_TOLERANCE_SECONDS, DisplayTransform, Frame, FrameSource

LARGE_FRAME_PIXELS = 1_500_000  # above this, `fast_decode` skips part of the deblocking
SMALL_FRAME_PIXELS = 500_000  # up to this, tracking costs more than decoding and gets one core
# A corrupt frame can resemble a blink. After this long, corrupt frames are better than none.
MAX_SKIPPED_SECONDS = 1.0
MAX_RAW_FRAME_RATE = 500  # a raw stream that declares more has declared its time base
RATE_TOLERANCE = 0.002  # an `fps` within this fraction of the file's rate keeps its clock
# FFmpeg would play a text file as scrolling text, and a photograph as one frame.
NON_VIDEO_FORMATS = ("tty", "bin", "adf", "idf", "xbin", "image2", "_pipe")
# These have no timestamps. FFmpeg assigns 25 frames per second, whatever the true rate.
_UNTIMED_FORMATS = ("mpjpeg", "jpeg_pipe")
# FFmpeg converts no frame with another matrix, such as YCgCo or ICtCp. Luma does not depend on it.
_CONVERTIBLE_COLORSPACES = 0, 1, 2, 4, 5, 6, 7, 9
_UNSPECIFIED_COLORSPACE = 2
DecodedFrame = tuple[av.VideoFrame, bool]  # the flag is True if data before the frame was lost
SEEK_MARGIN_SECONDS = 2  # in a format without an index, a seek can end after its target


class SeekPoint(NamedTuple):
    """A key frame, from which a video can be decoded."""

    time: float
    frame_index: int
    timestamp: int  # of its packet, in the stream's time base


class Video(FrameSource):
    """A video file, as a context manager and an iterable of `Frame`.

    Parameters
    ----------
    path
        The video file.
    fast_decode
        Decode for tracking, not display: large frames decode faster, with faint block artifacts.
    fps
        The true frame rate. If given, frames are timed by their index, not their timestamps.
    """

    def __init__(self, path: PathLike, fast_decode: bool = False, fps: float | None = None) -> None:
        super().__init__(Path(path))
        self._fast_decode, self._fps = fast_decode, fps
        self._start_point: SeekPoint | None = None
        self._first_key_dts: int | None = None
        self._decoder_delay: int | None = None
        with ExitStack() as stack:
            self._container = self._open_container(stack)
            self._stream = self._select_stream()
            self._stack = stack.pop_all()
        self._clock = Clock[DecodedFrame].from_container(self._container)
        is_raw = self._container.format.flags & av.format.Flags.no_timestamps.value
        self._has_timestamps = not is_raw and self._container.format.name not in _UNTIMED_FORMATS
        declared_rate = self._get_declared_rate()
        self._native_rate = declared_rate or 25.0
        self._native_duration = self._get_declared_duration()
        self.frame_rate = fps or self._native_rate
        self.has_clock = bool(fps or declared_rate)
        scale = self.frame_rate / self._native_rate
        self.player_scale = 1.0 if abs(scale - 1) < RATE_TOLERANCE else scale
        self.duration = self._native_duration and self._native_duration / scale

    def __iter__(self) -> Iterator[Frame]:
        display, index, previous_time = None, 0, 0.0
        corrupt_since: float | None = None
        for time, (av_frame, follows_loss) in self._read_timed_frames():
            time = max(time, previous_time + 1e-6 if index else 0.0)
            if follows_loss or av_frame.is_corrupt or corrupt_since is not None:
                self.record_damage(previous_time, time)
            previous_time = time
            # FFmpeg flags only the corrupt frame, not the frames that are predicted from it.
            if av_frame.is_corrupt and corrupt_since is None:
                corrupt_since = time
            elif av_frame.key_frame and not av_frame.is_corrupt:
                corrupt_since = None
            if index and corrupt_since is not None and time < corrupt_since + MAX_SKIPPED_SECONDS:
                continue
            display = display or DisplayTransform.from_frame(av_frame, self._get_pixel_aspect())
            yield Frame(index, time, av_frame, display)
            index += 1
        if display is None:
            problem = "no frame could be decoded; it is damaged, or its frames are too large"
            raise MienError(f"{self.path}: {problem}")
        missing_seconds = (self._native_duration or 0) - self._end_time
        tolerance = max(TRUNCATION_TOLERANCE_SECONDS, 3 / self._native_rate)
        has_reset = any(jump.seconds < 0 for jump in self._clock.discontinuities)
        if self._has_data_loss or (missing_seconds > tolerance and not has_reset):
            self.truncated_at = previous_time

    @property
    def warnings(self) -> list[str]:
        """One message for each problem that was found while reading."""
        forward_jumps = [jump for jump in self._clock.discontinuities if jump.seconds > 0]
        return [*map(_describe_discontinuity, forward_jumps[:3]), *super().warnings]

    @property
    def can_seek(self) -> bool:
        """Whether `read_frame_at` can skip the frames before its time."""
        return self._has_timestamps and not self._fps and not is_broadcast_format(self._container)

    def read_frame_at(self, seconds: float) -> Frame:
        """Return the first frame at or after `seconds`, or the last. Seeks if the format allows."""
        if self.can_seek:
            start = self._container.start_time or 0
            with suppress(av.FFmpegError):
                self._container.seek(start + int(seconds * av.time_base))
        return super().read_frame_at(seconds)

    def list_seek_points(self) -> list[SeekPoint]:
        """Return the key frames, without decoding. This consumes the source.

        The list is empty if a frame's time depends on all earlier frames: if the file has no
        timestamps, or its clock has a discontinuity.
        """
        if not self._has_timestamps:
            return []
        timestamps, key_timestamps = [], []
        try:
            for packet in self._container.demux(self._stream):
                timestamp = self._get_packet_timestamp(packet)
                if timestamp is not None and not packet.is_discard:
                    timestamps.append(timestamp)
                    if packet.is_keyframe:
                        key_timestamps.append(timestamp)
        except av.FFmpegError, OSError, IndexError:
            return []
        steps = np.diff(timestamps) * self._time_base
        if ((steps <= -containers.RESET_SECONDS) | (steps >= containers.JUMP_SECONDS)).any():
            return []
        indices = np.searchsorted(np.sort(timestamps), key_timestamps).tolist()
        start = (self._container.start_time or 0) / av.time_base
        return [
            SeekPoint(index / self._fps if self._fps else key * self._time_base - start, index, key)
            for index, key in zip(indices, key_timestamps, strict=True)
        ]

    def seek_key_frame(self, point: SeekPoint) -> None:
        """Start the iteration at `point`. Frames keep their times, but are indexed from 0."""
        self._start_point = point
        timestamp = point.timestamp - round(SEEK_MARGIN_SECONDS / self._time_base)
        with suppress(av.FFmpegError):  # the earlier packets are then read and skipped
            self._container.seek(timestamp, stream=self._stream)

    def _open_container(self, stack: ExitStack) -> InputContainer:
        return containers.open_container(self.path, stack)

    def _is_video_format(self, name: str) -> bool:
        return not name.endswith(NON_VIDEO_FORMATS)

    def _select_stream(self) -> av.VideoStream:
        cover_art, candidates = av.stream.Disposition.attached_pic, self._container.streams.video
        streams = [stream for stream in candidates if not stream.disposition & cover_art]
        if not self._is_video_format(self._container.format.name):
            raise MienError(f"{self.path}: not a video file")
        if not streams:
            contents = "sound but no video" if self._container.streams.audio else "no video"
            raise MienError(f"{self.path}: has {contents}")
        stream = streams[0]
        if (codec := stream.codec_context) is None:
            raise MienError(f"{self.path}: its video is in a codec that FFmpeg cannot decode")
        pixels = codec.width * codec.height
        if pixels > MAX_FRAME_PIXELS:
            size = f"{codec.width}x{codec.height}"
            raise MienError(f"{self.path}: frames of {size} exceed the limit of 8192x4608")
        codec.thread_type = "AUTO"
        core_count = os.process_cpu_count() or 1
        is_small = self._fast_decode and pixels <= SMALL_FRAME_PIXELS
        codec.thread_count = min(max(core_count - 1, 1) if is_small else core_count + 1, 8)
        options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        if self._fast_decode and pixels > LARGE_FRAME_PIXELS:
            # Only on non-reference frames, so that the error cannot accumulate.
            options["skip_loop_filter"] = "noref"
        codec.options = {**options}
        self._time_base = float(stream.time_base or 0)
        return stream

    def _get_declared_rate(self) -> float | None:
        stream, codec = self._stream, self._stream.codec_context
        if self._has_timestamps and self._container.format.name != "dv":
            return float(stream.average_rate or codec.framerate or stream.guessed_rate or 30)
        # A raw stream's other rates are placeholders. This is the encoder's, if it wrote one.
        rate = float(codec.framerate or 0)
        return rate if 0 < rate <= MAX_RAW_FRAME_RATE and codec.name != "mjpeg" else None

    def _get_declared_duration(self) -> float | None:
        if self._container.format.name == "avi" and self._stream.frames:
            return self._stream.frames * self._time_base  # FFmpeg's estimate hides truncation
        if self._container.duration and self._has_timestamps:
            return self._container.duration / av.time_base
        return None

    def _get_pixel_aspect(self) -> float:
        aspect = float(self._stream.sample_aspect_ratio or 1)
        return aspect if 0.25 <= aspect <= 4 else 1.0

    def _read_timed_frames(self) -> Iterator[tuple[float, DecodedFrame]]:
        if self._fps or not self._has_timestamps:
            first_index = self._start_point.frame_index if self._start_point else 0
            for index, item in enumerate(self._decode_frames(), first_index):
                yield index / self.frame_rate, item
            return
        for item in self._decode_frames():
            frame, follows_loss = item
            follows_loss |= frame.is_corrupt
            timestamp = self._get_timestamp(frame)
            yield from self._clock.add_item(item, timestamp, 1 / self.frame_rate, follows_loss)
        yield from self._clock.flush_items()

    def _get_packet_timestamp(self, packet: av.Packet) -> int | None:
        return packet.dts if self._container.format.name == "avi" else packet.pts

    def _precedes_start(self, packet: av.Packet) -> bool:
        if self._start_point is None:
            return False
        is_video = packet.stream_index == self._stream.index
        return not is_video or self._get_packet_timestamp(packet) != self._start_point.timestamp

    def _get_timestamp(self, av_frame: av.VideoFrame) -> float | None:
        if self._container.format.name != "avi":
            return None if av_frame.pts is None else av_frame.pts * self._time_base
        if av_frame.dts is None:
            return None
        # AVI stores only decoding times, which lag by the decoder's reordering delay.
        # The first frame gives that delay.
        if self._decoder_delay is None:
            self._decoder_delay = av_frame.dts - (self._first_key_dts or 0)
        if not self._stream.codec_context.has_b_frames:
            return av_frame.dts * self._time_base
        return (av_frame.dts - self._decoder_delay) * self._time_base

    def _decode_frames(self) -> Iterator[DecodedFrame]:
        """Yield each frame that can be decoded."""
        self._has_data_loss = False
        for packet in self._read_video_packets():
            try:
                av_frames = self._stream.decode(packet)
            except av.FFmpegError:
                self._has_data_loss = True
                continue
            for av_frame in av_frames:
                if av_frame.colorspace not in _CONVERTIBLE_COLORSPACES:
                    av_frame.colorspace = _UNSPECIFIED_COLORSPACE
                yield av_frame, self._has_data_loss
                self._has_data_loss = False

    def _demux_packets(self) -> Iterator[av.Packet]:
        return (packet for packet in self._container.demux() if packet.size)

    def _read_video_packets(self) -> Iterator[av.Packet | None]:
        """Yield the video packets, then None. Record where the longest stream of any type ends."""
        self._end_time = 0.0
        last_packets: dict[int, av.Packet] = {}
        latest_packets: dict[int, av.Packet] = {}
        try:
            for packet in dropwhile(self._precedes_start, self._demux_packets()):
                stream_index = packet.stream_index
                last_packets[stream_index] = packet
                latest = latest_packets.get(stream_index, packet)
                latest_packets[stream_index] = max(packet, latest, key=_get_end_timestamp)
                if stream_index != self._stream.index:
                    continue
                if self._first_key_dts is None and packet.is_keyframe:
                    self._first_key_dts = packet.dts
                yield packet
        except av.FFmpegError, OSError, IndexError:
            last_packets.clear()
        yield None
        packets = latest_packets.values()
        ends = [_get_end_timestamp(packet) * (packet.time_base or 0) for packet in packets]
        # Some containers measure their duration from their start time, and others from 0.
        start = (self._container.start_time or 0) / av.time_base
        self._end_time = float(max(ends, default=0)) - min(start, 0)
        has_corrupt_end = any(packet.is_corrupt for packet in last_packets.values())
        self._has_data_loss |= not last_packets or has_corrupt_end


def _get_end_timestamp(packet: av.Packet) -> int:
    """Return the timestamp at which `packet` ends, in its time base."""
    return (packet.pts or packet.dts or 0) + (packet.duration or 0)


def _describe_discontinuity(jump: Discontinuity) -> str:
    if jump.is_removed:
        message = f"its clock jumps by {jump.seconds:.0f} s at {jump.time:.2f} s"
        return f"{message}; the times here run on without that jump"
    return f"it has no frames from {jump.time:.2f} s to {jump.time + jump.seconds:.2f} s"
