"""Write frames as H.264 in MP4, which browsers and common players support."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from io import BytesIO
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer, OutputContainer

from mien.media.audio import AudioDecoder, list_audio_streams, read_packets
from mien.media.containers import is_broadcast_format, open_container
from mien.media.sources import open_video

TIME_BASE = Fraction(1, 90_000)
# The color matrix that FFmpeg converts RGB with. Without the tag, players assume another for HD.
BT601 = 6
COPIED_AUDIO_CODECS = ("aac", "mp3")  # MP4 and browsers support these without transcoding
OUTPUT_SAMPLE_RATE = 48_000
MAX_FAST_SIDE = 1920


def write_video(
    path: Path,
    frames: Iterable[tuple[float, np.ndarray]],
    frame_rate: float = 30,
    crf: int = 20,
    audio_source: Path | None = None,
    fast: bool = False,
    metadata: dict[str, str] | None = None,
) -> None:
    """Write (seconds, RGB image) pairs as H.264 in MP4, keeping their times.

    `crf` is x264's CRF. The audio of `audio_source` is included, on that file's clock.
    `fast` takes a third of the time, and gives a larger file. `metadata` holds the file's tags.
    """
    with ExitStack() as stack:
        container = stack.enter_context(av.open(path.absolute(), "w", format="mp4"))
        container.metadata.update(metadata or {})
        options = {"crf": str(crf), "preset": "ultrafast" if fast else "veryfast"}
        rate = Fraction(frame_rate).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, options)
        context = stream.codec_context
        context.time_base, context.colorspace, context.thread_type = TIME_BASE, BT601, "AUTO"
        audio_packets: Iterator[av.Packet] = iter(())
        if audio_source:
            audio_packets = _add_audio_stream(open_container(audio_source, stack), container)
        packet, last_pts = next(audio_packets, None), -1
        for time, rgb in frames:
            av_frame = _convert_to_av_frame(rgb, fast)
            if last_pts < 0:
                context.height, context.width = av_frame.height, av_frame.width
            last_pts = max(round(time * TIME_BASE.denominator), last_pts + 1)
            av_frame.time_base, av_frame.pts = TIME_BASE, last_pts
            container.mux(stream.encode(av_frame))
            while packet is not None and (packet.dts or 0) * (packet.time_base or 0) <= time:
                container.mux(packet)
                packet = next(audio_packets, None)
        container.mux(stream.encode())
        while packet is not None:
            container.mux(packet)
            packet = next(audio_packets, None)


def write_playable_copy(
    source: Path,
    path: Path,
    fps: float | None = None,
    fast: bool = False,
    progress: Callable[[float], None] = lambda seconds: None,
) -> None:
    """Transcode `source` for any browser, on the clock that its events are on.

    The audio is kept unless `fps` changes the frames' clock. A `fast` copy has a lower quality,
    and at most `MAX_FAST_SIDE` pixels per side. `progress` is called with each frame's time.
    """

    def read_frames() -> Iterator[tuple[float, np.ndarray]]:
        for frame in video:
            progress(frame.time)
            rgb = frame.to_rgb()
            yield frame.time, downscale_image(rgb, MAX_FAST_SIDE) if fast else rgb

    with open_video(source, fps=fps) as video:
        audio_source = source if video.player_scale == 1 else None
        write_video(path, read_frames(), video.frame_rate, 26 if fast else 24, audio_source, fast)


def downscale_image(image: np.ndarray, max_side: int) -> np.ndarray:
    """Downscale `image` if a side exceeds `max_side` pixels."""
    scale = max_side / max(image.shape[:2])
    if scale >= 1:
        return image
    return cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def _convert_to_av_frame(rgb: np.ndarray, fast: bool) -> av.VideoFrame:
    height, width = rgb.shape[:2]
    if height % 2 or width % 2:  # 4:2:0 needs even sides
        rgb = np.pad(rgb, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
    if fast:
        yuv = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
        return av.VideoFrame.from_numpy_buffer(yuv, format="yuv420p")
    return av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(rgb), format="rgb24")


def _add_audio_stream(source: InputContainer, target: OutputContainer) -> Iterator[av.Packet]:
    """Add one stream with all the audio of `source` to `target`, and return its packets."""
    streams = list_audio_streams(source)
    if not streams:
        return iter(())
    stream, is_single = streams[0], len(streams) == 1
    if is_single and not is_broadcast_format(source) and _can_copy_stream(stream):
        return _copy_packets(source, stream, target.add_stream_from_template(stream))
    stereo = is_single and stream.codec_context.channels == 2
    output = target.add_stream("aac", OUTPUT_SAMPLE_RATE, layout="stereo" if stereo else "mono")
    return _encode_blocks(AudioDecoder(source, OUTPUT_SAMPLE_RATE, stereo).read_blocks(), output)


def _can_copy_stream(stream: av.AudioStream) -> bool:
    """Return whether the MP4 muxer accepts `stream`. It rejects MP3 below 16 kHz, for example."""
    if stream.codec_context.codec.canonical_name not in COPIED_AUDIO_CODECS:
        return False
    try:
        with av.open(BytesIO(), "w", format="mp4") as container:
            container.add_stream_from_template(stream)
            container.start_encoding()
    except av.FFmpegError, ValueError:
        return False
    return True


def _copy_packets(
    source: InputContainer, stream: av.AudioStream, output: av.AudioStream
) -> Iterator[av.Packet]:
    """Yield the packets whose timestamps increase, on a player's clock."""
    start = Fraction(source.start_time or 0, av.time_base)
    offset, last_dts = round(start / (stream.time_base or 1)), None
    for packet in read_packets(source):
        if packet.stream_index != stream.index or packet.dts is None:
            continue
        if last_dts is None or packet.dts > last_dts:
            last_dts = packet.dts
            packet.pts = packet.dts = last_dts - offset
            packet.stream = output
            yield packet


def _encode_blocks(blocks: Iterator[np.ndarray], output: av.AudioStream) -> Iterator[av.Packet]:
    sample_count = 0
    for block in blocks:
        samples = np.ascontiguousarray(block)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", output.codec_context.layout.name)
        frame.sample_rate, frame.time_base = OUTPUT_SAMPLE_RATE, Fraction(1, OUTPUT_SAMPLE_RATE)
        frame.pts = sample_count
        sample_count += frame.samples
        yield from output.encode(frame)
    yield from output.encode()
