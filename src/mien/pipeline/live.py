"""Track live frames, report events as they end, and record the session."""

import itertools
import math
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Self

import numpy as np
from msgspec import structs

from mien.core.errors import MienError
from mien.core.events import Detector, Event, Events
from mien.core.face import Face, Parts
from mien.core.settings import Box, PathLike, Settings
from mien.core.signals import OPENNESS_NAMES, POSE_NAMES
from mien.core.summary import InputMetadata
from mien.core.tracks import Tracks, pack_faces
from mien.events.detection import assign_detectors
from mien.face.backend import LandmarkBackend
from mien.face.detection import convert_to_luma, create_backend, limit_opencv_threads
from mien.identity.people import Choice
from mien.media.frame import Frame
from mien.media.live import LiveFeed, LiveSource
from mien.media.voice_meter import VoiceMeter
from mien.pipeline.analysis import build_analysis
from mien.pipeline.online_detection import OnlineDetector
from mien.storage.analysis import Analysis
from mien.storage.directory import identify_input
from mien.storage.live_log import SessionLog
from mien.storage.manifest import require_writable
from mien.tracking.online import FaceObservation, MultiFaceTracker, select_observations
from mien.tracking.rows import TracksBuilder, assign_face_ids

# A killed process loses at most this much of the tracks. Events are saved before they are yielded.
SAVE_INTERVAL_SECONDS = 2.0
MAX_STEM_LENGTH = 60


@dataclass(frozen=True)
class Begun:
    """An event in progress since `onset`, in seconds. An `Event` follows when it ends."""

    trial_type: str
    face_id: int
    onset: float
    score: float


@dataclass(frozen=True)
class FrameFaces:
    """The faces in the frame at `time` seconds, by face id. It follows that frame's events."""

    time: float
    faces: dict[int, Face]
    frame: Frame

    def records(self) -> list[dict[str, object]]:
        """Return each face's id, position and signals, named as in `tracks.csv`. NaN is None."""
        records: list[dict[str, object]] = []
        for face_id, face in sorted(self.faces.items()):
            row = pack_faces([(self.frame.index, self.time, 0, face)], Parts())
            values = dict(zip(("x", "y", "size"), row.place[0], strict=True))
            for name in ("confidence", *POSE_NAMES, *OPENNESS_NAMES, *row.curves):
                values[name] = row.curve(name)[0]
            record: dict[str, object] = {"face_id": face_id}
            for name, value in values.items():
                record[name] = None if np.isnan(value) else round(float(value), 3)
            records.append(record)
        return records


type FrameLike = Frame | np.ndarray | tuple[float, np.ndarray]
type LiveItem = Event | Begun | FrameFaces


def _convert_to_frames(items: Iterable[FrameLike]) -> Iterator[Frame]:
    """Validate each item, and timestamp a bare image with its arrival time."""
    start_time, previous_time = None, -math.inf
    for index, item in enumerate(items):
        now = time.perf_counter()
        start_time = start_time or now
        if isinstance(item, np.ndarray):
            item = now - start_time, item
        frame = item if isinstance(item, Frame) else _make_frame(index, *item)
        if not frame.time > previous_time:
            raise MienError(f"frame {index} is at {frame.time} s, not after {previous_time} s")
        previous_time = frame.time
        yield frame


def _make_frame(index: int, seconds: float, image: np.ndarray) -> Frame:
    convert_to_luma(image)  # raises `MienError` for an invalid shape or dtype
    image = np.asarray(image)
    return Frame.from_image(image if image.ndim == 2 else image[..., :3], index, float(seconds))


class SessionRecorder:
    """Accumulates tracks and events, and logs them to a subdirectory of any `output_directory`."""

    def __init__(
        self,
        settings: Settings,
        backend: LandmarkBackend,
        feed: LiveFeed | None,
        meter: VoiceMeter,
        get_face_id: Callable[[int], int],
        output_directory: Path | None,
    ) -> None:
        if output_directory:
            require_writable(output_directory)  # fails early, since a session cannot be repeated
        self.directory: Path | None = None
        self._settings, self._backend, self._feed, self._meter = settings, backend, feed, meter
        self._get_face_id, self._output_directory = get_face_id, output_directory
        self._start_datetime = datetime.now().astimezone()
        self._rows = self._create_builder()
        self._events: list[Event] = []
        self._unsaved_rows: TracksBuilder | None = None
        self._unsaved_events: list[Event] = []
        self._log: SessionLog | None = None
        self._last_save_time = -math.inf
        self.frame_size = 0, 0  # until the first frame

    def add_frame(self, frame: Frame, observations: list[FaceObservation]) -> None:
        """Record the faces of `frame`, and save if there are new events or a save is due."""
        self.frame_size = frame.display.size
        self._rows.add_frame(frame.index, frame.time, observations)
        if not self._output_directory:
            return
        self._unsaved_rows = self._unsaved_rows or self._create_builder()
        self._unsaved_rows.add_frame(frame.index, frame.time, observations)
        if self._unsaved_events or frame.time - self._last_save_time >= SAVE_INTERVAL_SECONDS:
            self._log = self._log or self._open_log(self._output_directory)
            self._log.append_rows(self._build_tracks(self._unsaved_rows), self._unsaved_events)
            self._unsaved_rows, self._unsaved_events, self._last_save_time = None, [], frame.time

    def add_events(self, events: list[Event]) -> None:
        """Record finished `events`. The next `add_frame` or `close` saves them."""
        self._events += events
        self._unsaved_events += events

    def close(self, warnings: list[str]) -> None:
        """Convert the log, if there is one, into a complete result."""
        log, self._log = self._log, None
        if log:
            log.save_result(self.build_result(warnings))

    def build_result(self, warnings: list[str]) -> Analysis:
        """Return the session so far, with `warnings` appended to those of the feed."""
        feed = self._feed
        path = feed.file if feed else None
        metadata = structs.replace(
            identify_input(path) if path else InputMetadata(input_digest=None, warnings=[]),
            live="file" if path else "unrecorded",
            began=self._start_datetime.isoformat(timespec="seconds"),
            width=self.frame_size[0],
            height=self.frame_size[1],
            dropped_frames=feed.dropped_frame_count if feed else 0,
            sound=self._meter.has_audio,
            warnings=[*(feed.warnings if feed else ()), *warnings],
        )
        tracks = self._build_tracks(self._rows).with_own_openness()
        source = path or Path(feed.name if feed else "frames")
        return build_analysis(source, self._settings, tracks, metadata, Events(self._events))

    def _open_log(self, output_directory: Path) -> SessionLog:
        analysis = self.build_result([])
        stem = f"{analysis.source.stem[:MAX_STEM_LENGTH]}-live-{self._start_datetime:%Y%m%d-%H%M%S}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        paths = map(output_directory.joinpath, names)
        self.directory = next(path for path in paths if not path.exists())
        return SessionLog(self.directory, analysis.source, analysis.summary_record)

    def _build_tracks(self, builder: TracksBuilder) -> Tracks:
        tracks = assign_face_ids(builder.build_tracks(), self._get_face_id)
        if self._meter.has_audio:
            return tracks.with_curves(self._meter.sample_curves(tracks.time))
        return tracks

    def _create_builder(self) -> TracksBuilder:
        backend = self._backend
        return TracksBuilder(backend.anchors.weights.shape[1], backend.parts, backend.has_views)


def watch(
    frames: LiveSource | Iterable[FrameLike] = 0,
    record: bool = False,
    *,
    output: PathLike | None = None,
    begun: bool = False,
    faces: bool = False,
    method: str = Settings.method,
    min_score: float | None = Settings.min_score,
    largest: bool = Settings.largest,
    region: Box | None = Settings.region,
    rules: str = Settings.rules,
    model: PathLike | None = Settings.model,
    box: Box | None = Settings.box,
    feature: str = Settings.feature,
    fps: float | None = Settings.fps,
    coder: PathLike | None = Settings.coder,
    detectors: Sequence[Detector] = Settings.detectors,
) -> Watch:
    """Detect events in live frames, and yield each `Event` as soon as it ends.

    The parameters from `method` on are those of `analyze`.

    Parameters
    ----------
    frames
        A camera index, a stream's URL, or a file, which plays in real time; late frames are
        dropped. Or an iterable of uint8 RGB images, shape (height, width, 3), each given alone
        (timestamped on arrival) or as (seconds, image).
    record
        Whether to keep the tracks for `result()`.
    output
        Also save the session continuously, in a new subdirectory of this directory.
    begun
        Whether to yield a `Begun` when an event is first detected.
    faces
        Whether to yield a `FrameFaces` for every frame.

    Returns
    -------
    Watch
        An iterator and a context manager. `stop()` ends it from any thread, and `result()` returns
        the recorded `Analysis`, or None before the first frame.
    """
    settings = Settings.from_arguments(locals())
    return Watch(frames, settings, record, None if output is None else Path(output), begun, faces)


class Watch(Iterator[LiveItem]):
    """The live session that `watch` returns. `time` is the newest frame's timestamp, in seconds."""

    def __init__(
        self,
        frames: LiveSource | Iterable[FrameLike],
        settings: Settings,
        record: bool = False,
        output_directory: Path | None = None,
        yield_begun: bool = False,
        yield_faces: bool = False,
    ) -> None:
        self.time = 0.0
        self._settings, self._yield_begun, self._yield_faces = settings, yield_begun, yield_faces
        self._assignments, self._backend = assign_detectors(settings), create_backend(settings)
        self._selection = Choice(settings.largest, settings.region)
        self._tracker = MultiFaceTracker(self._backend)
        self._meter = VoiceMeter()
        self._detectors: dict[int, OnlineDetector] = {}  # by tracklet id
        self._is_stopped = False
        self._feed = self._recorder = None
        if isinstance(frames, int | str | os.PathLike):
            self._feed = LiveFeed(frames, settings.fps, with_audio=True)
            self._items = self._generate_items(self._feed)
        else:
            self._items = self._generate_items(_convert_to_frames(frames))
        if record or output_directory:
            self._recorder = SessionRecorder(
                settings,
                self._backend,
                self._feed,
                self._meter,
                self._get_face_id,
                output_directory,
            )

    def __next__(self) -> LiveItem:
        return next(self._items)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._items.close()

    def stop(self) -> None:
        """Stop after the current frame. This is safe in a signal handler or another thread."""
        self._is_stopped = True
        if self._feed:
            self._feed.stop()

    @property
    def directory(self) -> Path | None:
        """The directory in which the session is saved, or None before the first frame."""
        return self._recorder.directory if self._recorder else None

    def list_active_events(self) -> list[tuple[int, str]]:
        """Return the face id and the type of each event that is in progress at `time`."""
        return [
            (self._get_face_id(tracklet_id), trial_type)
            for tracklet_id, detector in self._detectors.items()
            for trial_type in detector.list_active_types()
        ]

    def result(self) -> Analysis | None:
        """Return the recorded tracks and the yielded events, or None before the first frame."""
        if not self._recorder:
            raise MienError("the session was not recorded; pass record=True to watch")
        if not any(self._recorder.frame_size):
            return None
        return self._recorder.build_result(self._tracker.warnings)

    def _generate_items(self, frames: Iterable[Frame]) -> Generator[LiveItem]:
        try:
            for frame in frames:
                yield from self._process_frame(frame)
                if self._is_stopped:
                    break
            yield from self._end_tracklets(self._detectors)
        except MienError:
            yield from self._end_tracklets(self._detectors)
            raise
        finally:
            if self._recorder:
                self._recorder.close(self._tracker.warnings)

    def _process_frame(self, frame: Frame) -> list[LiveItem]:
        self.time = frame.time
        with limit_opencv_threads():
            observations = self._tracker.process_frame(frame.luma, frame.time, frame.to_rgb)
        observations = select_observations(observations, self._selection, self._detectors)
        if self._feed:
            self._meter.add_blocks(self._feed.drain_audio())
        lost_ids = self._detectors.keys() - {tracklet_id for tracklet_id, _ in observations}
        items: list[LiveItem] = [*self._end_tracklets(lost_ids)]
        for tracklet_id, face in observations:
            row = pack_faces([(frame.index, frame.time, tracklet_id, face)], self._backend.parts)
            row = row.with_curves(self._meter.sample_curves(row.time))
            if tracklet_id not in self._detectors:
                min_score = self._settings.min_score
                self._detectors[tracklet_id] = OnlineDetector(self._assignments, min_score, row)
            self._detectors[tracklet_id].buffer.append_row(row)
        for tracklet_id in self._detectors:
            items += self._update_events(tracklet_id)
        if self._recorder:
            self._recorder.add_frame(frame, observations)
        if self._yield_faces:
            faces = {self._get_face_id(tracklet_id): face for tracklet_id, face in observations}
            items.append(FrameFaces(frame.time, faces, frame))
        return items

    def _update_events(self, tracklet_id: int) -> list[LiveItem]:
        buffers = {key: item.buffer for key, item in self._detectors.items() if key != tracklet_id}
        updates = self._detectors[tracklet_id].update_events(buffers)
        begun_items = [
            Begun(event.trial_type, self._get_face_id(tracklet_id), event.onset, event.score)
            for event in (updates.begun if self._yield_begun else ())
        ]
        return [*begun_items, *self._finalize_events(tracklet_id, updates.finished)]

    def _end_tracklets(self, tracklet_ids: Iterable[int]) -> list[Event]:
        """Remove the detectors of `tracklet_ids`, and return their events in progress."""
        events = []
        for tracklet_id in sorted(tracklet_ids):
            unreported_events = self._detectors[tracklet_id].flush_events()
            events += self._finalize_events(tracklet_id, unreported_events)
            del self._detectors[tracklet_id]
        return events

    def _finalize_events(self, tracklet_id: int, events: list[Event]) -> list[Event]:
        """Return `events` with the face id of `tracklet_id` and their targets, and record them."""
        events = [replace(event, face_id=self._get_face_id(tracklet_id)) for event in events]
        for index, event in enumerate(events):
            if event.trial_type != "look_at_person":
                continue
            if (target_id := self._detectors[tracklet_id].find_target_tracklet(event)) is not None:
                events[index] = replace(event, target=f"face{self._get_face_id(target_id)}")
        if self._recorder:
            self._recorder.add_events(events)
        return events

    def _get_face_id(self, tracklet_id: int) -> int:
        return 0 if self._settings.box else self._tracker.identities.assign_face_id(tracklet_id)
