"""Live detection from images, files, standard input, a mock camera and a local stream."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from operator import attrgetter

import av
import cv2
import numpy as np
import pandas as pd
import pytest
from support.factories import exclude_looks

import mien
from mien.core.face import IBUG_PARTS
from mien.core.pose import convert_pose_to_rotation
from mien.core.settings import Settings
from mien.core.tracks import pack_faces
from mien.demo import ALL_EVENTS
from mien.demo.scripts import ScriptedEvent, render_script, synthesize_motion
from mien.events.detection import assign_detectors
from mien.media.live import LiveFeed
from mien.media.video import Video
from mien.media.writing import write_video
from mien.pipeline.online_detection import OnlineDetector

FRAME_COUNT = 54


@pytest.fixture(scope="module")
def nod_frames(puppet):
    """(seconds, image) pairs of one nod of 10 degrees."""
    script = [ScriptedEvent("nod", 0.3, 0.8, degrees=10, cycles=2)]
    return list(render_script(puppet, script, np.arange(FRAME_COUNT) / 30))


def list_labels(events):
    return [event.trial_type for event in exclude_looks(events)]


def write_transport_stream(file, frames, frame_delay_seconds=0):
    with av.open(file, "w", "mpegts", {"flush_packets": "1"}) as container:
        stream = container.add_stream("libx264", 30, {"tune": "zerolatency"}, width=256, height=224)
        for _, rgb in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
            time.sleep(frame_delay_seconds)


def test_live_events_match_offline_events_with_low_latency(demo_clip):
    with Video(demo_clip) as video:
        watch, report_times = mien.watch(video), {}
        for event in watch:
            report_times[event] = watch.time
    events = sorted(report_times, key=attrgetter("trial_type", "onset"))
    assert [event.trial_type for event in events] == sorted(item.kind for item in ALL_EVENTS)
    offline_events = sorted(mien.analyze(demo_clip).events, key=attrgetter("trial_type", "onset"))
    max_latencies = {"blink": 0.15, "turn": 1.0}
    for event, expected in zip(events, offline_events, strict=True):
        assert (event.onset, event.end) == pytest.approx((expected.onset, expected.end), abs=0.1)
        assert report_times[event] - event.end <= max_latencies.get(event.trial_type, 0.6)


@pytest.mark.parametrize("fps", [15, 30, 60])
def test_long_and_repeated_events_are_reported_once_at_full_duration(fps):
    script = [
        ScriptedEvent("blink", 2, 0.25),
        ScriptedEvent("blink", 2.4, 0.25),
        ScriptedEvent("nod", 4, 6, degrees=20, cycles=4),
        ScriptedEvent("tilt", 12, 4, degrees=14),
        ScriptedEvent("eyes_closed", 18, 25),
        ScriptedEvent("shake", 45, 1.5, degrees=15, cycles=2),
    ]
    times, detector, events = np.arange(48 * fps) / fps, None, []
    for now, pose, openness in zip(times.tolist(), *synthesize_motion(script, times), strict=True):
        rotation = convert_pose_to_rotation(pose)
        face = mien.Face(np.zeros((68, 2)), np.zeros(68), rotation, 1, (openness, openness))
        row = pack_faces([(0, now, 0, face)], IBUG_PARTS)
        detector = detector or OnlineDetector(assign_detectors(Settings()), None, row)
        detector.buffer.append_row(row)
        events += detector.update_events().finished
    events, expected_events = exclude_looks(events), [item.to_event() for item in script]
    assert list_labels([*events, *detector.flush_events()]) == list_labels(expected_events)
    expected_durations = pytest.approx([item.duration for item in script], rel=0.15, abs=0.1)
    assert [event.duration for event in events] == expected_durations


def test_watch_accepts_timestamped_images_and_a_region(nod_frames):
    assert list_labels(mien.watch(nod_frames)) == ["nod"]
    assert list(mien.watch(nod_frames, region=(0, 0, 20, 20))) == []


def test_watch_rejects_decreasing_timestamps(nod_frames):
    with pytest.raises(mien.MienError, match=r"frame 1 is at 0\.0 s, not after 0\.03"):
        list(mien.watch(nod_frames[1::-1]))


def test_result_is_none_before_the_first_frame():
    assert mien.watch([], record=True).result() is None


def test_slow_consumer_drops_stale_frames(nod_frames, tmp_path):
    write_video(tmp_path / "nod.mp4", nod_frames)
    feed, indices = LiveFeed(tmp_path / "nod.mp4"), []
    for frame in feed:
        indices.append(frame.index)
        time.sleep(0.3)
    assert indices[-1] == FRAME_COUNT - 1 and len(indices) < FRAME_COUNT / 2
    assert feed.dropped_frame_count == FRAME_COUNT - len(indices)


def test_sigint_saves_the_printed_events(demo_clip, tmp_path):
    command = [sys.executable, "-m", "mien", "live", demo_clip, "-o", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        first_line = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        records = [json.loads(line) for line in (first_line, *process.stdout)]
    assert process.returncode == 0
    (directory,) = tmp_path.iterdir()
    saved_onsets = pd.read_csv(directory / "events.tsv", sep="\t").onset.tolist()
    assert saved_onsets == sorted(record["onset"] for record in records)
    assert records[0]["reported_at"] <= mien.load(directory).summary["end"] < 11


def test_killed_session_keeps_the_printed_events(demo_clip, tmp_path):
    command = [sys.executable, "-m", "mien", "live", demo_clip, "-o", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        record = json.loads(process.stdout.readline())
        process.kill()
    (directory,) = tmp_path.iterdir()
    assert record["onset"] in [event.onset for event in mien.load(directory).events]


def test_begun_is_reported_within_one_cycle(puppet):
    shake = ScriptedEvent("shake", 1, 3, degrees=20, cycles=3)
    watch = mien.watch(render_script(puppet, [shake], np.arange(150) / 30), begun=True)
    reports = [(item, watch.time) for item in watch if item.trial_type == "shake"]
    (begun, report_time), (event, _) = reports
    assert isinstance(begun, mien.Begun) and report_time <= shake.onset + 1 + 0.2
    assert (event.onset, event.end) == pytest.approx((shake.onset, shake.end), abs=0.2)


def test_faces_option_prints_every_frame(nod_frames, run_cli, tmp_path):
    # Standard input drops no frames, so the output does not depend on the machine's load.
    write_transport_stream(stream_path := tmp_path / "nod.ts", nod_frames)
    with stream_path.open("rb") as file:
        process = run_cli("live", "-", "--faces", "--begun", "--no-save", cwd=tmp_path, stdin=file)
    records = [json.loads(line) for line in process.stdout.splitlines()]
    assert [record["frame"] for record in records if "frame" in record] == [*range(FRAME_COUNT)]
    faces = [face for record in records for face in record.get("faces", ())]
    assert {face["face_id"] for face in faces} == {0}
    assert np.ptp([face["pitch"] for face in faces]) == pytest.approx(10, abs=4)
    labels = [record["trial_type"] for record in records if "trial_type" in record]
    assert [label for label in labels if not label.startswith("look_")] == ["nod"]
    assert "nod" in [record.get("begun") for record in records]
    assert list(tmp_path.iterdir()) == [stream_path]


def test_watch_supports_the_shape_model_and_the_paper_rules(nod_frames):
    assert "nod" in list_labels(mien.watch(nod_frames, method="asm", rules="paper"))


def test_live_file_uses_its_audio(data):
    watch = mien.watch(data / "clips/grid_swiz3n.mpg", record=True)
    assert len(mien.Events(watch).of_kind("speaking")) == 1
    assert watch.result().summary["speaking_from"] == "sound and lips"


class FakeCamera:
    """A `cv2.VideoCapture` that returns `frames` at 30 fps, and then fails."""

    def __init__(self, frames):
        self.frames, self.is_released = list(frames), False

    def isOpened(self):
        return bool(self.frames)

    def read(self):
        time.sleep(1 / 30)
        return (True, self.frames.pop(0)[1][..., ::-1]) if self.frames else (False, None)

    def release(self):
        self.is_released = True


def test_missing_camera_error_names_its_index(monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", lambda device: FakeCamera([]))
    with pytest.raises(mien.MienError, match="camera 3: cannot be opened"):
        next(mien.watch(3))


def test_unplugged_camera_raises_and_keeps_the_session(nod_frames, monkeypatch, tmp_path):
    camera = FakeCamera(nod_frames)
    monkeypatch.setattr(cv2, "VideoCapture", lambda device: camera)
    watch = mien.watch(0, record=True)
    with pytest.raises(mien.MienError, match=r"camera 0: .* unplugged"):
        list(watch)
    assert camera.is_released
    watch.result().save(tmp_path)
    analysis = mien.load(tmp_path)
    assert analysis.video is None and list_labels(analysis.events) == ["nod"]


def test_watch_reads_a_tcp_stream(nod_frames):
    def serve_stream():
        with server.accept()[0] as connection, connection.makefile("wb", 0) as file:
            write_transport_stream(file, nod_frames, frame_delay_seconds=1 / 30)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_stream, daemon=True).start()
        assert list_labels(mien.watch(f"tcp://127.0.0.1:{server.getsockname()[1]}")) == ["nod"]


def test_stream_error_omits_credentials(run_cli, tmp_path):
    with socket.socket() as bound_socket:  # does not listen, so it refuses connections
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        process = run_cli("live", f"rtsp://me:secret@{address}/a?key=secret", cwd=tmp_path)
    assert process.returncode == 1
    assert process.stderr == f"mien: {address}: cannot open the stream (connection refused)\n"
    assert not any(tmp_path.iterdir())
