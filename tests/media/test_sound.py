"""Audio decodes to contiguous samples on the video's clock, also from faulty files."""

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import make_gray_frames, write_test_video, write_tone_video

from mien.media.audio import SAMPLE_RATE, read_audio_blocks
from mien.media.live import LiveFeed
from mien.media.writing import write_playable_copy


def find_tone_edges(blocks):
    """Return the times at which the tone starts and stops."""
    samples = np.concatenate(list(blocks))
    assert samples.dtype == np.float32
    is_loud = np.abs(samples[: len(samples) // 160 * 160]).reshape(-1, 160).max(1) > 0.1
    return (np.flatnonzero(np.diff(np.r_[False, is_loud, False])) * 160 / SAMPLE_RATE).tolist()


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.mkv", "pcm_s16le", 44_100, "mono"),
        ("a.mkv", "pcm_f32le", 96_000, "5.1"),
        ("a.ts", "mp2", 48_000, "stereo"),
    ],
)
def test_late_start_and_gap_are_padded_with_silence(name, codec, rate, layout, tmp_path):
    path = write_tone_video(tmp_path / name, codec, [(0.3, 0.9), (1.4, 2)], rate, layout)
    edges = pytest.approx([0.3, 0.9, 1.4, 2], abs=0.08)
    assert find_tone_edges(read_audio_blocks(path)) == edges
    write_playable_copy(path, tmp_path / "playable.mp4")
    assert find_tone_edges(read_audio_blocks(tmp_path / "playable.mp4")) == edges


def test_audio_stays_in_sync_across_discontinuity(tmp_path):
    times = np.r_[np.arange(25), np.arange(25) + 15_025] / 25
    path = write_tone_video(tmp_path / "a.ts", "mp2", [(0, 1), (601, 602)], frame_times=times)
    assert find_tone_edges(read_audio_blocks(path))[-1] == pytest.approx(2, abs=0.1)


def test_long_audio_only_gap_is_preserved(tmp_path):
    times = np.arange(25 * 14) / 25
    path = write_tone_video(tmp_path / "a.ts", "mp2", [(0, 1), (13, 14)], frame_times=times)
    assert find_tone_edges(read_audio_blocks(path))[-1] == pytest.approx(14, abs=0.1)


@pytest.mark.parametrize("audio_seconds", [1.5, 3.5])
def test_joined_recordings_stay_in_sync(audio_seconds, tmp_path):
    part = write_tone_video(tmp_path / "part.ts", "mp2", [(0, audio_seconds)])  # 2 s of video
    (path := tmp_path / "joined.ts").write_bytes(3 * part.read_bytes())
    end = find_tone_edges(read_audio_blocks(path))[-1]
    assert end == pytest.approx(4 + audio_seconds, abs=0.06)


def test_audio_that_mp4_rejects_is_transcoded(tmp_path):
    path = write_tone_video(tmp_path / "a.avi", "mp3", [(0, 1)], 11_025, "mono")
    write_playable_copy(path, tmp_path / "playable.mp4")
    start, end = find_tone_edges(read_audio_blocks(tmp_path / "playable.mp4"))
    assert end - start == pytest.approx(1, abs=0.1)


def write_multitrack_video(path, tracks):
    """Write each (layout, per-channel gains, start, end) of `tracks` as a stream with a tone."""
    with av.open(path, "w") as container:
        video = container.add_stream("mpeg2video", 25, width=48, height=32)
        streams = [container.add_stream("pcm_s16le", 8000, layout=track[0]) for track in tracks]
        for stream, (layout, gains, start, end) in zip(streams, tracks, strict=True):
            time = np.arange(round(8000 * end)) / 8000
            samples = np.outer(gains, 0.5 * np.sin(2 * np.pi * 440 * time) * (time >= start))
            frame = av.AudioFrame.from_ndarray(samples.astype(np.float32), "fltp", layout)
            frame.sample_rate, frame.pts = 8000, 0
            container.mux(stream.encode(frame))
        for _, rgb in make_gray_frames(np.arange(5) / 25):
            container.mux(video.encode(av.VideoFrame.from_ndarray(rgb)))
        container.mux(video.encode())
    return path


@pytest.mark.parametrize(
    ("tracks", "expected"),
    [
        ([("mono", [1], 0.2, 0.5), ("stereo", [1, 1], 1, 1.5)], [0.2, 0.5, 1, 1.5]),
        ([("mono", [1], 0.2, 0.5), ("mono", [1], 40, 41)], [0.2, 0.5, 40, 41]),
        ([("stereo", [1, -1], 0.2, 1)], [0.2, 1]),
        ([("mono", [1], 0.2, 1), ("mono", [-1], 0.2, 1)], [0.2, 1]),
        ([("5.1", [0, 0, 0, 1, 0, 0], 0.2, 1)], [0.2, 1]),
    ],
    ids=["two tracks", "one ends early", "inverted channel", "inverted track", "LFE channel"],
)
def test_every_track_and_channel_is_audible(tracks, expected, tmp_path):
    path = write_multitrack_video(tmp_path / "a.mkv", tracks)
    write_playable_copy(path, tmp_path / "playable.mp4")
    for file in (path, tmp_path / "playable.mp4"):
        assert find_tone_edges(read_audio_blocks(file)) == pytest.approx(expected, abs=0.05)


def test_file_without_audio_yields_no_blocks(tmp_path):
    (tmp_path / "words.mp4").write_text("plain text")
    for path in (
        write_test_video(tmp_path / "a.mp4", make_gray_frames([0, 1])),
        tmp_path / "words.mp4",
        tmp_path / "none",
    ):
        assert list(read_audio_blocks(path)) == []


@pytest.fixture(scope="module")
def tone_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tones")
    codecs = {"a.mp4": "aac", "a.ts": "mp2", "a.mkv": "pcm_f32le", "a.avi": "ac3"}
    return [write_tone_video(directory / name, codec, [(0, 1)]) for name, codec in codecs.items()]


@given(st.integers(0, 3), st.floats(0, 1), st.binary(min_size=1, max_size=400))
def test_corrupt_audio_gives_bounded_samples(tone_files, file_index, fraction, replacement):
    content = bytearray(tone_files[file_index].read_bytes())
    start = int(fraction * len(content))
    content[start : start + len(replacement)] = replacement
    (path := tone_files[file_index].with_stem("damaged")).write_bytes(content)
    for block in read_audio_blocks(path):
        assert block.ndim == 1 and np.abs(block).max() < 2


def test_live_feed_delivers_audio(tmp_path):
    path = write_tone_video(tmp_path / "a.mkv", "mp2", [(0.2, 0.4)], frame_times=np.arange(15) / 25)
    feed, blocks = LiveFeed(path, with_audio=True), []
    for _ in feed:
        blocks += feed.drain_audio()
    assert find_tone_edges(blocks) == pytest.approx([0.2, 0.4], abs=0.05)
