"""Live sources are timed correctly, and a piped recording drops no frame."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import cv2
import numpy as np
import pytest
from recordings import make_gray_frames, write_test_video, write_tone_video

import mien
from mien.media import live
from mien.media.live import LiveFeed

PART_TEMPLATE = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
HTTP_HEADER = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n"
SLOW_READER = """
import json, time
from mien.media.live import LiveFeed
feed = LiveFeed("-", with_audio=True)
times = [(frame.time, time.sleep(0.015))[0] for frame in feed]
print(json.dumps([times, feed.dropped_frame_count, sum(map(len, feed.drain_audio()))]))
"""


@contextmanager
def serve_mjpeg(frame_count, rate, send_times):
    """Serve MJPEG over HTTP, like a network camera. Append each frame's time to `send_times`."""

    def send_frames():
        with server.accept()[0] as connection, suppress(ConnectionError):
            connection.recv(4096)
            connection.sendall(HTTP_HEADER)
            for _, rgb in make_gray_frames(range(frame_count)):
                jpeg = cv2.imencode(".jpg", cv2.resize(rgb, (320, 240)))[1].tobytes()
                send_times.append(time.perf_counter())
                connection.sendall(PART_TEMPLATE % (len(jpeg), jpeg))
                time.sleep(1 / rate)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send_frames, daemon=True).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}/video"


def read_until_disconnect(feed):
    frames = []
    with pytest.raises(mien.MienError, match="interrupted"):
        frames.extend(feed)
    return frames


@pytest.mark.parametrize("rate", [10, 60])
def test_mjpeg_frames_are_timed_by_arrival(rate):
    send_times = []
    with serve_mjpeg(round(1.5 * rate), rate, send_times) as url:
        frames = read_until_disconnect(LiveFeed(url))
    delays = np.array([frame.time - send_times[frame.index] for frame in frames])
    assert frames[-1].index == len(send_times) - 1
    assert np.quantile(np.abs(delays - np.median(delays)), 0.75) < 0.05


def test_burst_of_untimed_frames_requires_fps(monkeypatch):
    monkeypatch.setattr(live, "MAX_ARRIVAL_RATE", 10)  # a busy machine decodes slowly
    with serve_mjpeg(100, 1e6, []) as url, pytest.raises(mien.MienError, match="--fps"):
        list(LiveFeed(url))
    with serve_mjpeg(100, 1e6, []) as url:
        assert read_until_disconnect(LiveFeed(url, fps=20))[-1].time == pytest.approx(99 / 20)


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "a.h264"])
def test_piped_recording_drops_no_frame(name, tmp_path):
    times, path = np.arange(75) / 25, tmp_path / name
    if name == "a.h264":
        write_test_video(path, make_gray_frames(times := np.arange(75) / 30))
    else:
        write_tone_video(path, "mp2", [(0, 3)], frame_times=times)
    command = [sys.executable, "-c", SLOW_READER]
    process = subprocess.run(command, input=path.read_bytes(), capture_output=True, check=True)
    frame_times, dropped_count, sample_count = json.loads(process.stdout)
    assert (frame_times, dropped_count) == (pytest.approx(times, abs=0.05), 0)
    assert sample_count / 16_000 == pytest.approx(0 if name == "a.h264" else 3, abs=0.1)


def test_piped_stream_without_timestamps_requires_fps(tmp_path):
    path = write_test_video(
        tmp_path / "a.mjpeg", make_gray_frames(np.arange(9) / 30), "mjpeg", "yuvj420p"
    )
    command = [sys.executable, "-c", SLOW_READER]
    process = subprocess.run(command, input=path.read_bytes(), capture_output=True)
    assert b"does not state its frame rate; give it with --fps" in process.stderr


def test_camera_opens_on_calling_thread_and_yields_rgb(monkeypatch):
    class FakeCapture:
        def __init__(self, device):
            threads.append(threading.current_thread())

        def isOpened(self):
            return True

        def read(self):
            time.sleep(0.01)
            return True, np.full((8, 8, 3), (255, 0, 0), np.uint8)

        def release(self):
            pass

    threads = []
    monkeypatch.setattr(cv2, "VideoCapture", FakeCapture)
    frame = next(iter(LiveFeed(0)))
    assert threads == [threading.main_thread()]
    assert frame.to_rgb()[0, 0].tolist() == [0, 0, 255] and frame.luma[0, 0] == 29
