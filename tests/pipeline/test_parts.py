"""One recording in several parts: the plan, the seams, helper processes, and resuming."""

import math
import multiprocessing
from itertools import pairwise
from time import sleep
from unittest.mock import Mock

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mien
from mien.core.settings import Settings
from mien.demo.scripts import ScriptedEvent, render_script
from mien.face.network.backend import NetworkBackend
from mien.media.video import SeekPoint, Video
from mien.pipeline import parts
from mien.pipeline.batch import run_batch
from mien.pipeline.checkpoints import lock_checkpoint

FRAME_RATE = 20
# Parts start at 2 and 4 s, and the seams are a second later. An event spans each seam.
SCRIPT = [ScriptedEvent("nod", 2.4, 1.2, degrees=10, cycles=2), ScriptedEvent("blink", 4.85, 0.3)]


def write_clip(path, images, key_interval, codec="libx264", frame_rate=FRAME_RATE, **options):
    with av.open(path, "w") as container:
        options = {"g": str(key_interval), "sc_threshold": "1000000000", **options}
        if codec == "libx264":
            options |= {"sc_threshold": "0", "crf": "18", "preset": "veryfast"}
        height, width = images[0].shape[:2]
        stream = container.add_stream(codec, frame_rate, options, width=width, height=height)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="module")
def clip(build_shared_directory, puppet):
    def write_files(directory):
        frames = render_script(puppet, SCRIPT, np.arange(6 * FRAME_RATE) / FRAME_RATE)
        write_clip(directory / "v.mp4", [rgb[:256, :256].copy() for _, rgb in frames], FRAME_RATE)

    return build_shared_directory("parts_clip", write_files) / "v.mp4"


@pytest.fixture(scope="module")
def unsplit(clip):
    return mien.analyze(clip)


@pytest.fixture
def track_spy(monkeypatch, unsplit):
    """Make parts of 2 s. The mock counts the parts that this process tracks."""
    monkeypatch.setattr(parts, "MIN_PART_SECONDS", 2)
    monkeypatch.setattr(parts, "track_segment", Mock(wraps=parts.track_segment))
    return parts.track_segment


def assert_equivalent(result, expected):
    np.testing.assert_array_equal(result.tracks.frame, expected.tracks.frame)
    np.testing.assert_allclose(result.tracks.time, expected.tracks.time, atol=1e-9)
    assert set(result.tracks.stretch) == set(result.tracks.face_id) == {0}
    difference = result.tracks.pose - expected.tracks.pose
    assert np.abs(difference).max() < 2
    assert np.abs(np.diff(difference, axis=0)).max() < 1
    assert [event.trial_type for event in result.events] == ["look_at_camera", "nod", "blink"]
    for event, expected_event in zip(result.events, expected.events, strict=True):
        assert event.onset == pytest.approx(expected_event.onset, abs=0.11)
        assert event.end == pytest.approx(expected_event.end, abs=0.11)


@given(st.floats(1, 4000), st.floats(0.5, 300))
def test_parts_cover_the_recording_from_key_frames(duration, key_interval):
    times = np.arange(0, duration, key_interval).tolist()
    points = [SeekPoint(time, index, index) for index, time in enumerate(times)]
    plan = parts.plan_parts(points, duration)
    assert (plan[0].start_point, plan[-1].end) == (None, math.inf)
    for earlier, later in pairwise(plan):
        assert later.start_point in points
        assert earlier.end == later.start > earlier.start + parts.MIN_PART_SECONDS / 2
        assert earlier.end - earlier.start <= parts.MAX_PART_SECONDS + key_interval


@pytest.mark.parametrize("fps", [None, 50])
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("v.mp4", "libx264", {}),
        ("open_gop.mkv", "libx264", {"x264-params": "open-gop=1:b-adapt=0"}),
        ("v.ts", "libx264", {}),
        ("v.avi", "mpeg4", {}),
    ],
)
def test_frames_after_a_seek_equal_those_from_the_start(tmp_path, name, codec, options, fps):
    noise = np.random.default_rng(0).integers(0, 256, (32, 200, 3), np.uint8)
    images = [noise[:, x : x + 48].copy() for x in range(120)]
    path = write_clip(tmp_path / name, images, 30, codec, **options)
    with Video(path, fps=fps) as video, Video(path, fps=fps) as scanned_video:
        expected, point = list(video), scanned_video.list_seek_points()[3]
    with Video(path, fps=fps) as video:
        video.seek_key_frame(point)
        frames = list(video)
    assert (point.frame_index, point.time) == (90, pytest.approx(expected[90].time))
    assert not video.warnings
    for frame, expected_frame in zip(frames, expected[90:], strict=True):
        assert frame.time == pytest.approx(expected_frame.time)
        np.testing.assert_array_equal(frame.luma, expected_frame.luma)


def test_recording_with_a_clock_reset_has_no_seek_points(tmp_path):
    path = write_clip(tmp_path / "v.ts", [np.zeros((32, 48, 3), np.uint8)] * 60, 10)
    path.write_bytes(path.read_bytes() * 2)
    with Video(path) as video:
        assert video.list_seek_points() == []


def test_events_at_seams_are_neither_split_nor_doubled(clip, unsplit, track_spy):
    times = []
    assert_equivalent(mien.analyze(clip, lambda time, _: times.append(time), jobs=1), unsplit)
    assert track_spy.call_count == 3
    assert times == sorted(times) and times[-1] > 5


def test_face_that_only_the_first_part_detects_is_tracked_across_seams(
    clip, unsplit, track_spy, monkeypatch
):
    propose_windows = NetworkBackend.propose_windows

    def propose_in_first_part(*arguments, **options):
        return propose_windows(*arguments, **options) if track_spy.call_count == 1 else []

    monkeypatch.setattr(NetworkBackend, "propose_windows", propose_in_first_part)
    assert_equivalent(mien.analyze(clip, jobs=1), unsplit)


def test_inexact_seek_falls_back_to_one_part(clip, unsplit, track_spy, monkeypatch):
    seek_key_frame = Video.seek_key_frame

    def seek_with_wrong_index(video, point):
        seek_key_frame(video, point._replace(frame_index=point.frame_index - 1))

    monkeypatch.setattr(Video, "seek_key_frame", seek_with_wrong_index)
    assert_equivalent(mien.analyze(clip, fps=FRAME_RATE, jobs=1), unsplit)
    assert track_spy.call_count == 4


def test_result_is_the_same_after_an_interruption_and_with_a_helper(clip, tmp_path, track_spy):
    def analyze_clip(worker_count, progress=lambda done, total: None):
        run_batch([clip], tmp_path, Settings(), (), True, worker_count, progress=progress)
        return (tmp_path / "v/tracks.npz").read_bytes()

    def interrupt_last_part(done, total):
        if track_spy.call_count == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        analyze_clip(1, interrupt_last_part)
    damaged_path, _ = sorted(tmp_path.glob(".mien-parts-*/*/*.part"))
    damaged_path.write_bytes(damaged_path.read_bytes()[:-9] + bytes(9))
    resumed = analyze_clip(1)
    assert track_spy.call_count == 3 + 2

    def wait_for_helper(done, total):
        while done < total and len([*tmp_path.glob(".mien-parts-*/*/*.part")]) < 2:
            assert multiprocessing.active_children()
            sleep(0.02)

    assert analyze_clip(2, wait_for_helper) == resumed
    assert track_spy.call_count == 3 + 2 + 1
    assert not [*tmp_path.glob(".mien-parts-*")]


def test_part_is_locked_by_one_holder_at_a_time(tmp_path):
    path = tmp_path / "0.part"
    with lock_checkpoint(path, 0) as is_locked, lock_checkpoint(path, 0) as is_locked_twice:
        assert is_locked and not is_locked_twice
