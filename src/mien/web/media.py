"""Media for the pages: the source video, a browser-playable copy, and face thumbnails."""

import threading
from concurrent.futures import CancelledError
from functools import lru_cache
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
from platformdirs import user_cache_path

from mien.core.errors import MienError
from mien.core.summary import Summary
from mien.core.tracks import Tracks
from mien.io.files import report_write_errors, write_file_atomically
from mien.media.sources import open_video
from mien.media.writing import write_playable_copy
from mien.storage.directory import compute_fingerprint, get_source_path
from mien.visualization.report import PLAYABLE_FILE

MAX_CACHE_BYTES = 10 << 30  # of converted videos; the oldest are deleted first
THUMBNAIL_SIZE = 128, 128  # pixels
THUMBNAIL_SCALE = 1.6  # the crop's side divided by the extent of the landmarks
THUMBNAIL_SEARCH_SECONDS = 20  # from a face's first frame, because some files seek slowly

PROBE_FRACTIONS = 0.7, 0.45, 0.2  # of the duration
PROBE_FRAME_COUNT, PROBE_SIZE = 7, (32, 32)


def has_video(summary: Summary) -> bool:
    """Return whether the input was a video file or an image series."""
    return not summary.is_table and not summary.is_unrecorded


def find_video(directory: Path, summary: Summary) -> Path:
    """Return the input's path. The digest must match, so an edited summary exposes no file."""
    source = get_source_path(directory, summary)
    if has_video(summary) and source.exists():
        status = source.stat()
        digest = _compute_cached_digest(source, status.st_size, status.st_mtime_ns)
        if digest and digest == summary.input_digest:
            return source
    advice = "give its path with mien export RESULTS --source VIDEO"
    raise MienError(f"the video {summary.input} has moved or changed; {advice}")


def find_playable_copies(directory: Path, summary: Summary) -> dict[str, Path]:
    """Return the converted videos that exist, by location: "cache", and "result" if exported."""
    paths = {"cache": _get_cache_path(summary), "result": directory / PLAYABLE_FILE}
    return {key: path for key, path in paths.items() if path.is_file() and not path.is_symlink()}


def _get_cache_path(summary: Summary) -> Path:
    return user_cache_path("mien", appauthor=False) / "videos" / f"{summary.recording_key}.mp4"


def read_probes(video: Path, summary: Summary) -> list[dict[str, object]]:
    """Return short runs of frames, with which a page verifies that a seek shows the right one.

    Each has the `time` of its middle frame, and `frames` as flat, downscaled luma images.
    """
    probes: list[dict[str, object]] = []
    for fraction in PROBE_FRACTIONS:
        with open_video(video) as source:
            source.read_frame_at(summary.start + fraction * (summary.end - summary.start))
            frames = islice(source, PROBE_FRAME_COUNT)  # those that follow
            images = {frame.time: _downscale_luma(frame.to_rgb()) for frame in frames}
        if images:
            probes.append({"time": [*images][len(images) // 2], "frames": [*images.values()]})
    return probes


def _downscale_luma(rgb: np.ndarray) -> list[float]:
    luma = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32)
    image = cv2.resize(luma, PROBE_SIZE, interpolation=cv2.INTER_AREA)
    return image.astype(float).round(1).ravel().tolist()


def _prepare_cache(directory: Path) -> None:
    """Create the cache `directory` for this user only, and shrink it to `MAX_CACHE_BYTES`."""
    with report_write_errors(directory):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        total_bytes = 0
        for path in sorted(directory.glob("*.mp4"), key=lambda path: -path.stat().st_mtime):
            total_bytes += path.stat().st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()


@lru_cache(maxsize=4096)
def _compute_cached_digest(source: Path, size: int, modification_time: int) -> str | None:
    return compute_fingerprint(source)


class Conversion:
    """A thread that writes a browser-playable copy of the video to the user's cache."""

    def __init__(self, directory: Path, summary: Summary) -> None:
        self.completed_fraction = 0.0
        self.error: str | None = None
        self._summary = summary
        self._video = find_video(directory, summary)
        self._cancel_event = threading.Event()
        self._thread = threading.Thread(target=self._convert_video, daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        """Whether it has neither finished nor failed."""
        return self._thread.is_alive()

    def cancel(self) -> None:
        """Stop the conversion, and leave no file."""
        self._cancel_event.set()
        self._thread.join()

    def _convert_video(self) -> None:
        fps, progress = self._summary.settings.fps, self._report_progress
        try:
            _prepare_cache((cache_path := _get_cache_path(self._summary)).parent)
            with write_file_atomically(cache_path, overwrite=True) as path:
                write_playable_copy(self._video, path, fps, fast=True, progress=progress)
        except CancelledError:
            pass
        except (MienError, OSError, av.FFmpegError) as error:
            self.error = f"the video could not be converted: {error}"

    def _report_progress(self, seconds: float) -> None:
        if self._cancel_event.is_set():
            raise CancelledError
        self.completed_fraction = min(seconds / (self._summary.end or 1), 1)


def select_thumbnails(tracks: Tracks) -> dict[int, list[float]]:
    """Return (time, x, y, size) of a frontal view with open eyes, for each face with landmarks."""
    locations = {}
    for face_id in tracks.face_ids:
        rows = np.flatnonzero((tracks.face_id == face_id) & np.isfinite(tracks.place[:, 2]))
        if not len(rows):
            continue
        rows = rows[tracks.time[rows] <= tracks.time[rows[0]] + THUMBNAIL_SEARCH_SECONDS]
        degrees = np.nan_to_num(np.abs(tracks.pose[rows]).sum(1))
        closure = np.nan_to_num(1 - tracks.openness[rows].min(1), nan=1).clip(0)
        uncertainty = np.nan_to_num(1 - tracks.confidence[rows])
        best_row = rows[np.argmin(degrees + 100 * (closure + uncertainty))]
        location = tracks.time[best_row], *tracks.place[best_row]
        locations[face_id] = [round(float(value), 3) for value in location]
    return locations


def render_thumbnail(video: Path, fps: float | None, location: tuple[float, ...]) -> bytes:
    """Return a JPEG of the face at a `location` from `select_thumbnails`."""
    time, x, y, size = location
    with open_video(video, fps=fps) as source:
        rgb = source.read_frame_at(time).to_rgb()
    side = int(np.clip(THUMBNAIL_SCALE * size, 8, 2 * max(rgb.shape)))
    crop = cv2.getRectSubPix(rgb, (side, side), (x, y - 0.1 * size))
    return encode_jpeg(cv2.resize(crop, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA))


def encode_jpeg(rgb: np.ndarray) -> bytes:
    """Encode an RGB image as JPEG."""
    bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
