"""Analysis of one video or OpenFace table: tracking, event detection and the summary."""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec import UNSET, structs

from mien.core.errors import MienError, warn
from mien.core.events import Detector, Events
from mien.core.settings import Box, PathLike, Progress, Settings, ignore_progress, is_table
from mien.core.summary import InputMetadata, Summary, TrainingRecord
from mien.core.tracks import Tracks
from mien.core.version import __version__
from mien.events.detection import (
    DetectorAssignment,
    add_event_context,
    assign_detectors,
    list_assigned_event_types,
    run_detectors,
)
from mien.identity.liveness import find_still_faces
from mien.identity.naming import assign_names
from mien.identity.people import Choice, renumber_faces
from mien.pipeline.workers import Parallelism, provide_helpers
from mien.statistics.summaries import update_totals
from mien.storage.analysis import Analysis
from mien.storage.directory import get_stage_keys, identify_input, record_settings

if TYPE_CHECKING:
    from mien.media.frame import FrameSource
    from mien.media.voice_meter import VoiceMeter

AUDIO_BLOCK_SECONDS = 32.0  # long enough for batched voice activity detection
MIN_PLAUSIBLE_FPS, MAX_PLAUSIBLE_FPS = 1, 500


def analyze(
    path: PathLike,
    progress: Progress | None = None,
    *,
    method: str = Settings.method,
    min_score: float | None = Settings.min_score,
    largest: bool = Settings.largest,
    region: Box | None = Settings.region,
    rules: str = Settings.rules,
    model: PathLike | None = Settings.model,
    box: Box | None = Settings.box,
    feature: str = Settings.feature,
    people: int | None = Settings.people,
    names: Sequence[str] = Settings.names,
    name_order: str = Settings.name_order,
    portraits: PathLike | None = Settings.portraits,
    fps: float | None = Settings.fps,
    coder: PathLike | None = Settings.coder,
    detectors: Sequence[Detector] = Settings.detectors,
    jobs: int | None = None,
) -> Analysis:
    """Track the faces in one recording, and detect their events.

    Raises `MienError` if `path` gives no result, and warns with `MienWarning` if part of it is
    unusable.

    Parameters
    ----------
    path
        A video, a directory of numbered images, or an OpenFace table.
    progress
        Called with the processed seconds and the total seconds.
    method
        The landmark backend: "network" or "asm".
    min_score
        The score, from 0 to 1, below which events are discarded. None uses each type's threshold.
    largest
        Whether to keep only the largest face.
    region
        Keep only the faces centred in this (x, y, width, height), in pixels.
    rules
        The detection rules: "mien", or "paper" for those of Kanaujia et al. (2006).
    model, box, feature
        For the method "asm": a model file from `train`; the face's (x, y, width, height) in the
        first frame, in pixels; and the local feature, "gradients" or "profiles".
    people, names
        The exact number of people, and their names.
    name_order
        The order of `names`: "position" is from left to right or, if faces share a column, by
        rows. "rows" and "columns" start at the top left. "appearance" is by first appearance.
    portraits
        A directory with an image of each person, such as `Ada.jpg`, by which faces are named.
    fps
        The true frame rate, which overrides the timestamps of `path`.
    coder
        A classifier file from `teach`.
    detectors
        Additional detectors. Each replaces the default detector for its `kinds`.
    jobs
        The number of processes that track a long recording. None uses one per core, except in a
        worker of your own process pool. The result does not depend on it.

    Returns
    -------
    Analysis
        The tracks, the events and the summary. Nothing is written until it is saved.
    """
    settings = Settings.from_arguments(locals())
    with _provide_parallelism(jobs) as parallelism:
        analysis = analyze_with_settings(Path(path), settings, progress, parallelism)
    for message in analysis.summary_record.warnings:
        warn(path, message)
    return analysis


@contextmanager
def _provide_parallelism(worker_count: int | None = None) -> Iterator[Parallelism]:
    with (
        tempfile.TemporaryDirectory(prefix="mien-", ignore_cleanup_errors=True) as directory,
        provide_helpers(worker_count) as request_helpers,
    ):
        yield Parallelism(Path(directory), request_helpers)


def analyze_with_settings(
    path: Path,
    settings: Settings,
    progress: Progress | None = None,
    parallelism: Parallelism | None = None,
) -> Analysis:
    """Like `analyze`, but warnings are only recorded in the summary, and not emitted."""
    assign_detectors(settings)  # rejects an invalid `settings.coder` before tracking starts
    if settings.portraits:
        from mien.pipeline.portraits import load_portraits

        load_portraits(path, settings)  # likewise
    return build_analysis(path, settings, *compute_tracks(path, settings, progress, parallelism))


def build_analysis(
    path: Path,
    settings: Settings,
    tracks: Tracks,
    metadata: InputMetadata,
    events: Events | None = None,
) -> Analysis:
    """Name the people in `tracks`, detect events if `events` is None, and build the summary."""
    assignments = assign_detectors(settings)
    if events is None:
        tracks = renumber_faces(tracks, settings.person_count)
    if settings.portraits:
        from mien.pipeline.portraits import assign_portrait_names

        tracks, naming_warning = assign_portrait_names(tracks, path, settings)
    else:
        naming = settings.names, settings.person_count, settings.name_order
        tracks, naming_warning = assign_names(tracks, *naming)
    if events is None:
        events = run_detectors(assignments, tracks, settings.min_score)
    events = add_event_context(events, tracks)
    warnings = [*metadata.warnings, naming_warning] if naming_warning else metadata.warnings
    summary = Summary(
        **structs.asdict(structs.replace(metadata, warnings=warnings)),
        mien_version=__version__,
        input=path.name,
        settings=record_settings(settings),
        stages=get_stage_keys(),
        speaking_from="sound and lips" if metadata.sound else "lips alone",
        input_warnings=metadata.warnings,
        kinds=list_assigned_event_types(assignments),
        training=_record_training(assignments, metadata.input_digest, bool(settings.coder)),
        corrected=False,
        frames=0,
        start=0.0,
        end=0.0,
        faces=[],
    )
    return Analysis(path, tracks, events, update_totals(summary, tracks, events).to_dict())


def _record_training(
    assignments: list[DetectorAssignment], input_digest: str | None, has_coder: bool
) -> TrainingRecord | None:
    event_types, intervals = list[str](), list[tuple[float, float]]()
    for detector, assigned_types in assignments:
        if (by_digest := getattr(detector, "training_intervals", None)) is not None:
            event_types += assigned_types
            intervals += by_digest.get(input_digest, ())
    return TrainingRecord(event_types, intervals) if event_types or has_coder else None


def compute_tracks(
    path: Path,
    settings: Settings,
    progress: Progress | None,
    parallelism: Parallelism | None = None,
) -> tuple[Tracks, InputMetadata]:
    """Return the tracks of the faces that `settings` selects, and the input's metadata."""
    metadata = identify_input(path)
    if is_table(path):
        tracks = _read_table(path, settings)
        if not tracks.point_count:
            metadata.warnings.append("the table has no landmarks, so no blinks")
    else:
        with nullcontext(parallelism) if parallelism else _provide_parallelism() as parallelism:
            tracks, metadata = _track_video(path, settings, progress, metadata, parallelism)
    if still_ids := find_still_faces(tracks):
        positions = (np.nanmedian(tracks.of_face(key).place[:, :2], 0) for key in still_ids)
        listing = ", ".join(f"({x:.0f}, {y:.0f})" for x, y in positions)
        problem = "a face that never moves or blinks is a picture, and is not reported"
        metadata.warnings.append(f"{problem}: at {listing} px")
        tracks = tracks.keeping(~np.isin(tracks.face_id, still_ids))
    selection = Choice(settings.largest, settings.region)
    if selection and not tracks.point_count:
        raise MienError(f"{path}: has no landmarks, so --largest and --region cannot select a face")
    selected_tracks = selection.of_tracks(tracks)
    if not selected_tracks.face_ids:
        metadata.warnings.append(f"no face was found{' in the region' if tracks.face_ids else ''}")
    return selected_tracks, metadata


def _read_table(path: Path, settings: Settings) -> Tracks:
    from mien.face.landmark_curves import add_landmark_curves
    from mien.identity.slots import assign_people
    from mien.io.openface import read_openface

    tracks = assign_people(*read_openface(path, settings.fps), settings.person_count)
    if not settings.fps and (message := _describe_implausible_fps(tracks)):
        raise MienError(f"{path}: {message}")
    return add_landmark_curves(tracks)


def _track_video(
    path: Path,
    settings: Settings,
    progress: Progress | None,
    metadata: InputMetadata,
    parallelism: Parallelism,
) -> tuple[Tracks, InputMetadata]:
    from mien.events.audio_lag import MIN_REPORTED_LAG_SECONDS, estimate_audio_lag
    from mien.media.sources import open_video
    from mien.pipeline.parts import track_recording

    person_count = 1 if settings.box else settings.person_count
    with (
        open_video(path, fast_decode=True, fps=settings.fps) as video,
        _measure_audio_in_thread(video) as meter_future,
    ):
        try:
            result = track_recording(
                video, metadata.input_digest, settings, progress or ignore_progress, parallelism
            )
            tracks = result.segment.identify_people(person_count)
        except OSError as error:  # a long video's landmarks are buffered in a temporary file
            message = f"cannot write its tracks to the temporary directory ({error.strerror})"
            raise MienError(f"{path}: {message}") from error
        meter = meter_future.result()
    (width, height), warnings = result.size, list(result.segment.warnings)
    if meter.has_audio:
        tracks = tracks.with_curves(meter.sample_curves(tracks.time))
        tracks = replace(tracks, speaker_features=meter.sample_speaker_features(tracks.time))
        if abs(lag := estimate_audio_lag(tracks)) >= MIN_REPORTED_LAG_SECONDS:
            offset = f"{abs(lag):.2f} s {'behind' if lag > 0 else 'ahead of'} its video"
            warnings.append(f"its audio is {offset}; speech is timed by the video")
    if not settings.fps and (fps_warning := _describe_implausible_fps(tracks)):
        warnings.append(fps_warning)  # not an error, because of high-speed and time-lapse cameras
    return tracks, structs.replace(
        metadata,
        width=width,
        height=height,
        cut_short_at=video.truncated_at,
        damaged=video.damaged_intervals,
        sound=meter.has_audio,
        warnings=video.warnings + warnings,
        player_scale=UNSET if video.player_scale == 1 else video.player_scale,
    )


@contextmanager
def _measure_audio_in_thread(video: FrameSource) -> Iterator[Future[VoiceMeter]]:
    """Measure the audio of `video` until the context exits, unless its frames were retimed."""
    from mien.media.audio import read_audio_blocks
    from mien.media.voice_meter import VoiceMeter

    stop_event = threading.Event()
    blocks = read_audio_blocks(video.path, AUDIO_BLOCK_SECONDS, mix=False)
    blocks_until_stop = takewhile(lambda _: not stop_event.is_set(), blocks)
    meter = VoiceMeter(measure_speakers=True)
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(
                meter.add_blocks, blocks_until_stop if video.player_scale == 1 else ()
            )
        finally:
            stop_event.set()


def _describe_implausible_fps(tracks: Tracks) -> str | None:
    """Return a message if the median frame rate of `tracks` is implausible, or else None."""
    frame_intervals = np.diff(np.unique(tracks.time))
    if not len(frame_intervals):
        return None
    fps = 1 / np.median(frame_intervals)
    if MIN_PLAUSIBLE_FPS <= round(fps, 2) <= MAX_PLAUSIBLE_FPS:
        return None
    fps_text = f"{fps:,.0f}" if fps > 1 else f"{fps:.2g}"
    return f"its times imply {fps_text} frames a second; give the true rate with --fps"
