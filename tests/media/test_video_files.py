"""The same frames give the same events in every container, codec and orientation."""

import io
import os
import struct
import sys
from fractions import Fraction
from functools import partial

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import write_test_video
from support.factories import exclude_looks

import mien
from mien import cli
from mien.demo.scripts import ScriptedEvent, render_script
from mien.media.video import Video

SCRIPT = (
    ScriptedEvent("blink", 0.5, 0.3),
    ScriptedEvent("nod", 1.1, 0.8, 9, 2),
    ScriptedEvent("shake", 2.5, 0.9, 16, 2),
)


@pytest.fixture(scope="module")
def frames(puppet):
    return list(render_script(puppet, SCRIPT, np.arange(120) / 30))


def map_frames(frames, transform):
    return [(time, transform(rgb)) for time, rgb in frames]


def set_display_matrix(path, a, b, c, d):
    """Write an MP4's display matrix, as a phone does."""
    content = bytearray(path.read_bytes())
    offset = content.rindex(b"tkhd") + 44
    struct.pack_into(">5i", content, offset, a << 16, b << 16, 0, c << 16, d << 16)
    path.write_bytes(content)


def make_rotated_writer(quarter_turns):
    def write(path, frames):
        stored = map_frames(frames, lambda rgb: np.rot90(rgb, -quarter_turns))
        sine, cosine = (
            round(np.sin(quarter_turns * np.pi / 2)),
            round(np.cos(quarter_turns * np.pi / 2)),
        )
        set_display_matrix(write_test_video(path, stored), cosine, -sine, sine, cosine)

    return write


def write_mirrored(path, frames):
    set_display_matrix(write_test_video(path, map_frames(frames, np.fliplr)), -1, 0, 0, 1)


def write_anamorphic(path, frames):
    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    write_test_video(
        path,
        map_frames(frames, lambda rgb: cv2.resize(rgb, None, fx=0.75, fy=1)),
        configure=set_pixel_aspect,
    )


def write_interlaced(path, frames):
    blended = [(time, rgb.copy()) for time, rgb in frames]
    for (_, rgb), (_, later) in zip(blended, frames[1:], strict=False):
        rgb[1::2] = rgb[1::2] // 2 + later[1::2] // 2
    write_test_video(path, blended, options={"flags": "+ildct+ilme"})


def write_resized_midway(path, frames):
    larger = map_frames(frames[65:], lambda rgb: cv2.resize(rgb, None, fx=1.5, fy=1.5))
    parts = [
        write_test_video(path, part, options={"bf": "0"}).read_bytes()
        for part in (frames[:65], larger)
    ]
    path.write_bytes(b"".join(parts))


def write_variable_rate(path, frames):
    write_test_video(
        path, [frame for index, frame in enumerate(frames) if index < 20 or index % 5 not in (1, 3)]
    )


def write_without_duration(path, frames):
    write_test_video(path, frames, "libvpx-vp9", options=FAST_VP9, container_options={"live": "1"})


def write_with_late_start(path, frames):
    write_test_video(path, [(time + 7, rgb) for time, rgb in frames])


def write_odd_size(path, frames):
    write_test_video(path, map_frames(frames, lambda rgb: rgb[:-1, :-3]), pixel_format="yuv444p")


FAST_VP9 = {"deadline": "realtime", "cpu-used": "8", "b": "1M"}
FAST_HEVC = {"preset": "ultrafast", "crf": "20"}
WRITERS = {
    "h264.mp4": write_test_video,
    "h264.avi": write_test_video,
    "raw.h264": write_test_video,
    "hevc-10-bit.mp4": partial(
        write_test_video, codec="libx265", pixel_format="yuv420p10le", options=FAST_HEVC
    ),
    "vp9.webm": partial(write_test_video, codec="libvpx-vp9", options=FAST_VP9),
    "no-duration.webm": write_without_duration,
    "mjpeg.avi": partial(
        write_test_video, codec="mjpeg", pixel_format="yuvj422p", options={"b": "4M"}
    ),
    "prores.mov": partial(write_test_video, codec="prores", pixel_format="yuv422p10le"),
    "rgb.mov": partial(write_test_video, codec="qtrle", pixel_format="rgb24"),
    "packed.mkv": partial(write_test_video, codec="rawvideo", pixel_format="yuyv422"),
    "rotated-90.mp4": make_rotated_writer(1),
    "rotated-180.mp4": make_rotated_writer(2),
    "rotated-270.mp4": make_rotated_writer(3),
    "mirrored.mp4": write_mirrored,
    "variable-rate.mp4": write_variable_rate,
    "late.ts": write_with_late_start,
    "late.mkv": write_with_late_start,
    "odd-size.mkv": write_odd_size,
    "wide-pixels.mp4": write_anamorphic,
    "interlaced.ts": write_interlaced,
    "cover-art.mp4": partial(write_test_video, has_cover_art=True),
    "resized.ts": write_resized_midway,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_encoding_gives_same_events(name, frames, puppet, tmp_path):
    WRITERS[name](tmp_path / name, frames)
    result = mien.analyze(tmp_path / name)
    assert [event.trial_type for event in exclude_looks(result.events)] == [
        scripted.kind for scripted in SCRIPT
    ]
    onsets = [event.onset for event in exclude_looks(result.events)]
    assert onsets == pytest.approx([scripted.onset for scripted in SCRIPT], abs=0.07)
    assert exclude_looks(result.events)[2].direction == "right"
    assert np.abs(result.tracks.points[0] - puppet.points).mean() < 1.5
    assert result.tracks.time[[0, -1]] == pytest.approx((0, 119 / 30), abs=0.002)
    assert (result.tracks.face_ids, result.summary["warnings"]) == ([0], [])


@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.mp4"])
def test_truncated_file_is_analyzed_and_reports_end_time(name, frames, tmp_path):
    index_first = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = write_test_video(
        tmp_path / name, frames, "mjpeg", "yuvj420p", container_options=index_first
    )
    path.write_bytes(path.read_bytes()[: int(0.65 * path.stat().st_size)])
    result = mien.analyze(path)
    assert [event.trial_type for event in exclude_looks(result.events)] == ["blink", "nod"]
    assert 1.9 < result.summary["cut_short_at"] < 3
    assert "cut short" in result.summary["warnings"][-1]


@pytest.mark.filterwarnings("ignore:.*damaged")
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_corrupt_interval_is_skipped_and_reported(name, frames, tmp_path):
    path = write_test_video(tmp_path / name, frames, options={"g": "5"})
    content = bytearray(path.read_bytes())
    start, stop = int(0.5 * len(content)), int(0.56 * len(content))
    content[start:stop] = bytes(stop - start)
    path.write_bytes(content)
    result = mien.analyze(path)
    assert [event.trial_type for event in exclude_looks(result.events)] == ["blink", "nod", "shake"]
    assert result.summary["damaged"]
    assert all(1.6 < start < end < 2.7 for start, end in result.summary["damaged"])
    assert result.summary["cut_short_at"] is None


@pytest.mark.parametrize(("gop_size", "resume_index"), [(20, 40), (50, 80)])
def test_frames_predicted_from_corrupt_frame_are_skipped(gop_size, resume_index, frames, tmp_path):
    options = {"g": str(gop_size), "bf": "0", "sc_threshold": "0", "qp": "10", "threads": "1"}
    intact_path = write_test_video(tmp_path / "intact.mp4", frames, options=options)
    with av.open(intact_path) as container:
        packet = list(container.demux())[gop_size]
    content = bytearray(intact_path.read_bytes())
    half = packet.size // 2
    content[packet.pos + half : packet.pos + half + 500] = bytes(500)
    (tmp_path / "corrupt.mp4").write_bytes(content)
    with Video(tmp_path / "corrupt.mp4") as video:
        indices = [round(30 * frame.time) for frame in video]
    assert indices[:gop_size] == list(range(gop_size))
    assert indices[gop_size] == pytest.approx(resume_index, abs=1)
    assert video.damaged_intervals[-1][1] == pytest.approx(2 * gop_size / 30, abs=0.01)


HUGE_HEADER = b"YUV4MPEG2 W12000 H9000 F30:1 Cmono\nFRAME\n"


def write_silent_audio(path):
    with av.open(path, "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        audio_frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        audio_frame.sample_rate = 8000
        container.mux(stream.encode(audio_frame) + stream.encode())


@pytest.mark.parametrize(
    ("name", "write_file", "message"),
    [
        ("missing.mp4", lambda path: None, "no such file"),
        ("empty.mp4", lambda path: path.touch(), "empty"),
        ("sound.m4a", write_silent_audio, "sound but no video"),
        ("notes.txt", lambda path: path.write_text("plain text\n" * 900), "not a video"),
        ("words.mp4", lambda path: path.write_text("plain text\n" * 900), "not a video"),
        (
            "photo.png",
            lambda path: cv2.imwrite(str(path), np.zeros((9, 9), np.uint8)),
            "not a video",
        ),
        ("huge.y4m", lambda path: path.write_bytes(HUGE_HEADER), "limit"),
    ],
)
def test_non_video_file_gives_one_line_error(
    name, write_file, message, tmp_path, capfd, monkeypatch
):
    write_file(tmp_path / name)
    arguments = ["mien", "analyze", str(tmp_path / name), "-o", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", arguments)
    monkeypatch.setattr(cli, "configure_terminal", lambda: None)  # it changes process-wide state
    with pytest.raises(SystemExit) as exit_info:
        cli.main()
    assert exit_info.value.code == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert name in line and message in line
    assert not (tmp_path / "out").exists()


def test_subprocess_prints_one_line_for_non_video_file(tmp_path, run_cli):
    (path := tmp_path / "words.mp4").write_text("plain text\n" * 900)
    process = run_cli("analyze", path, "-o", tmp_path / "out")
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1 and "words.mp4: not a video" in line


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n"),
        ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
    ],
)
def test_playlist_cannot_reference_other_files(name, text, frames, tmp_path):
    (tmp_path / name).write_text(text.format(write_test_video(tmp_path / "other.ts", frames[:5])))
    with pytest.raises(mien.MienError, match="not a video"):
        mien.analyze(tmp_path / name)


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no colon in a name")
@pytest.mark.parametrize("name", ["frame%d.mp4", "concat:a.mp4", "pipe:0"])
def test_file_name_is_not_parsed_as_pattern_or_protocol(name, frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_test_video(tmp_path / "plain.mp4", frames[:5]).rename(name)
    with Video(name) as video:
        assert len(list(video)) == 5


@pytest.fixture(scope="module")
def small_files(frames, tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    small = map_frames(frames[:12], lambda rgb: rgb[::4, ::4])
    return [
        write_test_video(directory / f"a.{suffix}", small) for suffix in ("mp4", "mkv", "ts", "avi")
    ]


@given(st.integers(0, 3), st.floats(0, 1), st.binary(min_size=1, max_size=40))
def test_corrupt_file_gives_monotonic_frames_or_mien_error(
    small_files, file_index, fraction, replacement
):
    content = io.BytesIO(small_files[file_index].read_bytes())
    content.seek(int(fraction * len(content.getvalue())))
    content.write(replacement)
    (path := small_files[file_index].with_stem("damaged")).write_bytes(content.getvalue())
    try:
        with Video(path) as video:
            times, shapes = zip(*((frame.time, frame.luma.shape) for frame in video), strict=True)
    except mien.MienError as error:
        assert path.name in str(error)
    else:
        assert (np.diff(times) > 0).all() and len(set(shapes)) == 1


def test_non_ascii_path_and_non_utf8_title_are_accepted(frames, tmp_path):
    (directory := tmp_path / "José 頷き").mkdir()
    path = write_test_video(directory / "Zoë.avi", frames[:5], title="Jose")
    path.write_bytes(path.read_bytes().replace(b"Jose", "José".encode("cp1252"), 1))
    with Video(path) as video:
        assert len(list(video)) == 5
