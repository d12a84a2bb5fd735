"""Split a recording at key frames, track the parts in any number of processes, and join them.

The parts depend only on the file, and each is tracked from scratch, so the result does not depend
on which process tracks which.
"""

import hashlib
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mien.core.errors import MienError
from mien.core.settings import Progress, Settings
from mien.face.backend import get_stateless_fitter
from mien.face.detection import create_backend
from mien.io.files import make_absolute
from mien.media.frame import Frame, FrameSource
from mien.media.video import SeekPoint, Video
from mien.pipeline.checkpoints import PartResult, load_checkpoint, lock_checkpoint, save_checkpoint
from mien.pipeline.workers import Parallelism
from mien.storage.directory import get_stage_keys
from mien.tracking.seams import OVERLAP_SECONDS, TIME_TOLERANCE_SECONDS, SegmentJoiner, track_bridge
from mien.tracking.tracker import track_segment

# A part is this fraction of the remaining time, within the limits. Long parts overlap less, and
# short ones at the end let all processes finish together.
PART_FRACTION, MIN_PART_SECONDS, MAX_PART_SECONDS = 0.2, 15.0, 90.0
PROGRESS_INTERVAL_FRAMES = 30
CHECKSUM_STRIDE = 16  # pixels
LOCK_TIMEOUT_SECONDS = 600  # then a part is tracked again, in case its process is suspended


class SeamError(Exception):
    """A part decodes differently after a seek than it does from the start of the file."""


class Part(NamedTuple):
    """The frames from `start_point`, or from the first, to `OVERLAP_SECONDS` after `end`."""

    start_point: SeekPoint | None
    end: float  # seconds: where the next part starts

    @property
    def start(self) -> float:
        """The time of `start_point`, in seconds."""
        return self.start_point.time if self.start_point else 0.0


def plan_parts(seek_points: list[SeekPoint], duration: float) -> list[Part]:
    """Split a recording of `duration` seconds at some of its `seek_points`."""
    starts: list[SeekPoint | None] = [None]
    time, times = 0.0, np.array([point.time for point in seek_points])
    while True:
        length = min(max(PART_FRACTION * (duration - time), MIN_PART_SECONDS), MAX_PART_SECONDS)
        is_usable = (times > time + length / 2) & (times < duration - MIN_PART_SECONDS / 2)
        if not is_usable.any() or not _is_divisible(duration - time):
            break
        point = seek_points[np.where(is_usable, np.abs(times - time - length), np.inf).argmin()]
        starts.append(point)
        time = point.time
    return [Part(start, end.time if end else math.inf) for start, end in pairwise([*starts, None])]


def _is_divisible(seconds: float) -> bool:
    return seconds >= 1.75 * MIN_PART_SECONDS


def track_recording(
    video: FrameSource,
    digest: str | None,
    settings: Settings,
    progress: Progress,
    parallelism: Parallelism,
) -> PartResult:
    """Track all of `video`, whose fingerprint is `digest`, and record its damage in `video`."""
    if len(parts := _split_video(video, settings)) > 1:
        settings = replace(settings, detectors=())  # another process may be unable to load them
        stage_key = get_stage_keys()["tracking"]
        key = repr((digest, stage_key, parts, settings.method, settings.rules, settings.fps))
        directory = parallelism.directory / hashlib.sha256(key.encode()).hexdigest()[:16]
        queue = PartQueue(make_absolute(video.path), settings, parts, directory, stage_key)
        with suppress(SeamError):
            result = queue.track_all_parts(parallelism, lambda time: progress(time, video.duration))
            for interval in result.damaged_intervals:
                video.record_damage(*interval)
            video.truncated_at = result.truncated_at
            return result
    return _track_frames(video, settings, math.inf, lambda time: progress(time, video.duration))


def _split_video(video: FrameSource, settings: Settings) -> list[Part]:
    is_long = isinstance(video, Video) and _is_divisible(video.duration or 0)
    # A fitter that adapts to each face cannot continue in another part.
    if not is_long or not get_stateless_fitter(create_backend(settings)):
        return []
    with Video(video.path, fps=settings.fps) as scanned_video:
        return plan_parts(scanned_video.list_seek_points(), video.duration or 0)


def _track_frames(
    video: FrameSource, settings: Settings, end: float, on_time: Callable[[float], None]
) -> PartResult:
    checksums, size = [], (0, 0)

    def read_frames() -> Iterator[Frame]:
        nonlocal size
        for frame in _read_until(video, end):
            if frame.index % PROGRESS_INTERVAL_FRAMES == 0:
                on_time(frame.time)
            size = frame.display.size
            checksums.append(zlib.crc32(frame.luma[::CHECKSUM_STRIDE, ::CHECKSUM_STRIDE].tobytes()))
            yield frame
        if not checksums:
            raise SeamError

    segment = track_segment(read_frames(), create_backend(settings))
    return PartResult(segment, size, checksums, video.damaged_intervals, video.truncated_at)


def _read_until(video: FrameSource, end: float) -> Iterator[Frame]:
    return takewhile(lambda frame: frame.time < end + OVERLAP_SECONDS, video.read_ahead())


@dataclass(frozen=True)
class PartQueue:
    """The parts of one recording. Processes share them through locks and files in `directory`."""

    path: Path
    settings: Settings
    parts: list[Part]
    directory: Path
    stage_key: str

    def track_all_parts(
        self, parallelism: Parallelism, on_progress: Callable[[float], None]
    ) -> PartResult:
        """Return the joined result. `on_progress` is called with the seconds that are tracked."""
        tracked_indices, max_seconds = set[int](), 0.0

        def report_time(index: int, time: float) -> None:
            nonlocal max_seconds
            tracked_indices.update(self._list_finished_parts())
            # The last part has no known end. It counts only in the process that tracks it.
            others = (self.parts[i] for i in tracked_indices - {index, len(self.parts) - 1})
            seconds = sum(part.end - part.start for part in others)
            own_seconds = min(time, self.parts[index].end) - self.parts[index].start
            max_seconds = max(max_seconds, seconds + own_seconds)
            on_progress(max_seconds)

        with suppress(OSError):  # the parts are then tracked below, in this process alone
            self.directory.mkdir(parents=True, exist_ok=True)
            helper_count = len(self.parts) - len(self._list_finished_parts()) - 1
            parallelism.request_helpers(self.track_unclaimed_parts, helper_count)
        self.track_unclaimed_parts(report_time)
        return self._join_results(
            self._get_result(index, partial(report_time, index)) for index in range(len(self.parts))
        )

    def track_unclaimed_parts(
        self, on_time: Callable[[int, float], None] = lambda index, time: None
    ) -> None:
        """Track and save each part that is neither finished nor locked by another process."""
        if self.stage_key != get_stage_keys()["tracking"]:  # on a cluster with mixed versions
            return
        for index in range(len(self.parts)):
            path = self._get_path(index)
            if path.exists() or not self.directory.is_dir():
                continue
            with lock_checkpoint(path, timeout=0) as is_locked:
                if is_locked and not path.exists():
                    result = self._track_part(index, partial(on_time, index))
                    if not save_checkpoint(result, path):
                        return

    def _get_result(self, index: int, on_time: Callable[[float], None]) -> PartResult:
        """Wait for a part and load it. Track it if its process died, or its file is damaged."""
        path = self._get_path(index)
        with lock_checkpoint(path, LOCK_TIMEOUT_SECONDS):
            if not (result := load_checkpoint(path)):
                result = self._track_part(index, on_time)
                save_checkpoint(result, path)
        return result

    def _join_results(self, results: Iterator[PartResult]) -> PartResult:
        previous = first = next(results)
        joiner, damaged_intervals = SegmentJoiner(first.segment), list(first.damaged_intervals)
        for part, result in zip(self.parts[1:], results, strict=True):
            tracks, seam_time = result.segment.tracks, joiner.end_time
            frames = tracks.frame[np.abs(tracks.time - seam_time) < TIME_TOLERANCE_SECONDS]
            if not len(frames) or result.checksums[frames[0]] != previous.checksums[-1]:
                raise SeamError
            if len(unmatched_rows := joiner.find_unmatched_rows(result.segment)):
                with self._open_part(part) as video:
                    arguments = create_backend(self.settings), unmatched_rows, tracks
                    joiner.add_segment(track_bridge(_read_until(video, part.end), *arguments))
            joiner.add_segment(result.segment)
            damaged_intervals = [item for item in damaged_intervals if item[0] < seam_time]
            damaged_intervals += [item for item in result.damaged_intervals if item[1] > seam_time]
            previous = result
        segment = joiner.build_segment()
        return PartResult(segment, first.size, [], damaged_intervals, previous.truncated_at)

    def _track_part(self, index: int, on_time: Callable[[float], None]) -> PartResult:
        part = self.parts[index]
        with self._open_part(part) as video:
            return _track_frames(video, self.settings, part.end, on_time)

    @contextmanager
    def _open_part(self, part: Part) -> Iterator[Video]:
        try:
            with Video(self.path, fast_decode=True, fps=self.settings.fps) as video:
                if part.start_point:
                    video.seek_key_frame(part.start_point)
                yield video
        except MienError as error:
            raise SeamError from error

    def _list_finished_parts(self) -> list[int]:
        names = {path.name for path in self.directory.glob("*.part")}
        return [index for index in range(len(self.parts)) if f"{index}.part" in names]

    def _get_path(self, index: int) -> Path:
        return self.directory / f"{index}.part"
