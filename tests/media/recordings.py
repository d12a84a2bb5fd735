"""Write small test recordings in any container and codec."""

from fractions import Fraction

import av
import numpy as np

TIME_BASE = Fraction(1, 3000)


def write_test_video(
    path,
    frames,
    codec="libx264",
    pixel_format="yuv420p",
    configure=None,
    options=None,
    has_cover_art=False,
    title=None,
    container_options=None,
):
    """Write (seconds, RGB image) pairs. `configure` is called with the stream before encoding."""
    with av.open(path, "w", container_options=container_options) as container:
        if title:
            container.metadata["title"] = title
        if has_cover_art:
            cover_stream = container.add_stream("mjpeg", width=64, height=64, pix_fmt="yuvj420p")
            cover_stream.disposition = av.stream.Disposition.attached_pic.value
        stream = container.add_stream(codec, 30, options or {}, pix_fmt=pixel_format)
        context = stream.codec_context
        context.height, context.width = frames[0][1].shape[:2]
        if path.suffix not in (".avi", ".h264"):
            context.time_base = TIME_BASE
        if configure:
            configure(stream)
        if has_cover_art:
            black = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
            container.mux(cover_stream.encode(black) + cover_stream.encode())
        for time, rgb in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb))
            frame.time_base, frame.pts = TIME_BASE, round(time / TIME_BASE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_gray_frames(times):
    """Return (time, image) pairs of 48x32 pixels, each 2 levels brighter than the previous."""
    return [
        (time, np.full((32, 48, 3), 2 * index % 256, np.uint8)) for index, time in enumerate(times)
    ]


def write_tone_video(path, codec, intervals, rate=48_000, layout="stereo", frame_times=None):
    """Write a video with a 440 Hz tone that has packets only in the (start, end) `intervals`."""
    with av.open(path, "w") as container:
        video = container.add_stream("mpeg2video", 25, width=48, height=32)
        audio = container.add_stream(codec, rate, layout=layout)
        packets = []
        size = 1152  # samples in a frame of MPEG audio
        times = np.arange(50) / 25 if frame_times is None else frame_times
        for time, rgb in make_gray_frames(times):
            frame = av.VideoFrame.from_ndarray(rgb)
            frame.time_base, frame.pts = Fraction(1, 25), round(25 * time)
            packets += video.encode(frame)
        packets += video.encode()
        for start, end in intervals:
            for offset in range(round(start * rate), round(end * rate), size):
                tone = 0.5 * np.sin(2 * np.pi * 440 * (offset + np.arange(size)) / rate)
                samples = np.tile(tone.astype(np.float32), (av.AudioLayout(layout).nb_channels, 1))
                audio_frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
                audio_frame.sample_rate, audio_frame.time_base, audio_frame.pts = (
                    rate,
                    Fraction(1, rate),
                    offset,
                )
                packets += audio.encode(audio_frame)
        packets += audio.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path
