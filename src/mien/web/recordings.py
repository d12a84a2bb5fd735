"""The recordings under review: their page state, their edits, and background refreshes."""

import threading
import time
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from uuid import uuid4

from mien.annotation.diff import is_same_annotation, list_changed_events
from mien.annotation.log import TRACKS_KEY_LENGTH
from mien.annotation.operations import InvalidEditError, make_face_id
from mien.annotation.requests import (
    AnyRequest,
    EditContext,
    RedoRequest,
    UndoRequest,
    apply_request,
    has_unverified_face,
)
from mien.annotation.sampling import SampleDesign
from mien.annotation.state import Coding, ReviewState, normalize_coder_name
from mien.core.errors import MienError, warn
from mien.core.events import Events, describe_event
from mien.core.intervals import Interval, intersect_intervals
from mien.core.summary import Summary
from mien.storage.corpus_table import read_summaries
from mien.storage.directory import has_stale_files, read_summary
from mien.storage.editor import Editor
from mien.storage.log_files import get_log_sizes
from mien.storage.review_plan import (
    draw_sample,
    is_blank_coder,
    read_sample,
    read_sampled_intervals,
)
from mien.storage.study_index import merge_copies
from mien.visualization import report
from mien.web.media import Conversion, find_playable_copies, has_video, select_thumbnails
from mien.web.study_keys import assign_study_key

MAX_OPEN_RECORDINGS = 3
IDLE_SECONDS = 3.0  # derived files are refreshed after this long without an edit


type Coder = str | None  # the name of a second coder, or None for the first


class _TracksCache:
    """Values that are too slow to compute for each edit, and are valid while `tracks` are."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self.tracks = editor, editor.tracks

    @cached_property
    def thumbnails(self) -> dict[int, list[float]]:
        return select_thumbnails(self.tracks) if has_video(self._editor.summary) else {}

    @cached_property
    def next_face_id(self) -> int:
        return make_face_id(self.tracks, self._editor.review.reassignments) if self.tracks else 0

    @cached_property
    def sampled_intervals(self) -> list[Interval]:
        return read_sampled_intervals(self._editor.snapshot)


class Recording:
    """An open result directory. It is thread-safe."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.editor = directory, Editor(directory)
        self.refresh_error: str | None = None
        self._lock = threading.RLock()
        self._last_cache = _TracksCache(self.editor)
        self._review, self._revision = self.editor.review, uuid4().hex

    def get_state(self, coder: Coder, client_revision: str | None = None) -> dict[str, object]:
        """Return the page's state, or only the error if `client_revision` is still current."""
        with self._lock:
            message = self.refresh_error
            try:
                self.editor.import_changes()
            except MienError as error:
                message = str(error)
            self._update_revision()
            if self._revision == client_revision:
                return {"trouble": message}
            events = [describe_event(event) for event in self._get_coding(coder).events]
            return {"trouble": message, "events": events, **self._describe_metadata(coder)}

    def get_page_data(self, coder: Coder) -> tuple[dict[str, object], Iterable[str]]:
        """Return the page's state and the encoded tracks, consistent with each other."""
        with self._lock:
            state, summary = self.get_state(coder), self.editor.summary
            cached_lines = report.read_encoded_tracks(self.directory / report.REPORT_FILE, summary)
            return state, cached_lines or report.encode_tracks(self.editor.tracks, summary)

    def get_progress(self, coder: Coder) -> dict[str, object]:
        """Return the progress of `coder`, for the study's index page."""
        events, checked = self._get_coding(coder)
        return {
            "people": self._describe_people(),
            "events": len(events),
            "reviewed": sum(event.review is not None for event in events),
            "checked": report.describe_intervals(checked),
            "coders": [] if coder else list(self._review.coders),
        }

    def get_sample_progress(self, coder: Coder) -> dict[str, float]:
        """Return the number of sampled intervals, and those that `coder` has yet to check."""
        checked, intervals = self._get_coding(coder).checked, self._cache.sampled_intervals
        remaining = []
        for interval in intervals:
            face_checked = [item for item in checked if item.face_id in (None, interval.face_id)]
            if intersect_intervals([interval], face_checked) != [Interval(*interval[:2])]:
                remaining.append(interval.duration)
        return {"total": len(intervals), "remaining": len(remaining), "seconds": sum(remaining)}

    def save_edit(
        self, request: AnyRequest, coder: Coder, analysis_key: str | None = None
    ) -> dict[str, object]:
        """Apply and store `request`, and return the diff from the revision under the key `base`.

        `analysis_key` identifies the tracks whose face ids `request` uses. Raises
        `InvalidEditError` if it is invalid, and `MienError` if it cannot be stored now.
        """
        editor = self.editor

        def edit_state(state: ReviewState) -> ReviewState:
            assert not isinstance(request, UndoRequest | RedoRequest)
            detections = editor.snapshot.detections
            is_stale = analysis_key and not detections.has_tracks_of(analysis_key)
            if is_stale and has_unverified_face(request) and len(detections.tracks.face_ids) > 1:
                raise InvalidEditError("the recording was tracked again, so its faces may differ")
            context = EditContext(self.directory.name, editor.tracks, editor.read_detections())
            state = state.with_coding(coder, self._get_coding(coder, state))
            return apply_request(state, request, coder, context)

        with self._lock:
            base_revision, old_events = self._revision, self._get_coding(coder).events
            old_tracks = editor.tracks
            if isinstance(request, UndoRequest | RedoRequest):
                editor.apply_step(request, coder)
            else:
                if coder and not _has_coding(editor.review, coder):
                    edit_state(editor.review)  # an invalid request starts no coding
                    editor.start_coding(coder, is_blank_coder(self.directory, coder))
                editor.apply_edit(edit_state, coder, request.request_id)
            self._update_revision()
            if editor.tracks.face_id is not old_tracks.face_id:  # the page must load all again
                return {"base": None}
            removed, added = _diff_page_events(old_events, self._get_coding(coder).events)
            return {
                "base": base_revision,
                "went": removed,
                "came": added,
                **self._describe_metadata(coder),
            }

    def refresh_files(self) -> None:
        """Update any stale derived files, and set `refresh_error`."""
        try:
            if has_stale_files(self.editor.directory):
                self.editor.refresh_files()
            self.refresh_error = None
        except (MienError, OSError) as error:
            self.refresh_error = str(error)

    def _update_revision(self) -> None:
        """Adopt the editor's state, which a refresh on another thread may replace at any time."""
        if (review := self.editor.review) is not self._review:
            self._review, self._revision = review, uuid4().hex

    @property
    def _cache(self) -> _TracksCache:
        if self._last_cache.tracks is not self.editor.tracks:
            self._last_cache = _TracksCache(self.editor)
        return self._last_cache

    def _get_coding(self, coder: Coder, state: ReviewState | None = None) -> Coding:
        """Return the coding of `coder`, or the initial one if they have made no edit."""
        state = state or self._review
        if coder is None or _has_coding(state, coder):
            return state.get_coding(coder)
        is_blank = is_blank_coder(self.directory, coder)
        return Coding(Events() if is_blank else self.editor.read_detections())

    def _describe_people(self) -> list[dict[str, object]]:
        thumbnails = self._cache.thumbnails
        return [
            report.describe_person(face) | {"portrait": thumbnails.get(face.face_id)}
            for face in self.editor.summary.faces
        ]

    def _describe_metadata(self, coder: Coder) -> dict[str, object]:
        snapshot = self.editor.snapshot
        summary, (undo_ids, redo_ids) = snapshot.summary, snapshot.log.get_stacks(coder)
        return report.describe_coding(summary, *self._get_coding(coder)) | {
            "people": self._describe_people(),
            "revision": self._revision,
            "stamp": report.compute_tracks_key(summary),
            "key": summary.recording_key,
            "analysis": snapshot.detections.key[:TRACKS_KEY_LENGTH],
            "nextFaceId": self._cache.next_face_id,
            "sample": report.describe_intervals(self._cache.sampled_intervals),
            "logTime": max((record.time for record in snapshot.log.records.values()), default=0),
            "canUndo": bool(undo_ids),
            "canRedo": bool(redo_ids),
        }


def _has_coding(state: ReviewState, coder: str) -> bool:
    return normalize_coder_name(coder, state.coders) in state.coders


def _diff_page_events(old: Events, new: Events) -> list[list[dict[str, object]]]:
    """Return the removed and the added events as the page shows them."""
    sides = list_changed_events(old, new)
    removed, added = ({event.event_id: event for event in side} for side in sides)
    unchanged_ids = {
        key for key in removed.keys() & added.keys() if is_same_annotation(removed[key], added[key])
    }
    return [
        [describe_event(item) for item in side if item.event_id not in unchanged_ids]
        for side in sides
    ]


class Study:
    """One result directory, or a directory of them. A recording's name is its directory's."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.is_single = read_summary(self.root) is not None
        self.directories: dict[str, Path] = {}
        self.recording_keys: dict[str, str] = {}  # by name
        self._copies = merge_copies(read_summaries(self.root))
        if not self.scan_directories():
            raise MienError(f"{root}: holds no results of mien analyze")
        self.key = assign_study_key(self.root, self.recording_keys.values())
        self._sample_progress: dict[tuple[str, Coder], tuple[object, dict[str, float]]] = {}
        self._recordings: dict[str, Recording] = {}  # a least-recently-used cache
        self._conversions: dict[str, Conversion] = {}
        self._stale_names = {
            name for name, path in self.directories.items() if has_stale_files(path)
        }
        self._last_edit_time = 0.0
        self._lock, self._progress_lock = threading.RLock(), threading.Lock()
        self._close_event = threading.Event()
        self._refresh_thread = threading.Thread(target=self._refresh_when_idle, daemon=True)

    def start(self) -> None:
        """Start refreshing derived files, including any that a killed server left stale."""
        self._refresh_thread.start()

    def scan_directories(self) -> dict[str, Path]:
        """Update and return `directories`, to which a running analysis may be adding."""
        # A name that is not valid UTF-8 cannot be put in a URL, so it is escaped.
        results = {
            path.name.encode(errors="backslashreplace").decode(): (path, summary)
            for path, summary in read_summaries(self.root).items()
            if path.resolve().is_relative_to(self.root) and path not in self._copies
        }
        self.recording_keys = {name: item.recording_key for name, (_, item) in results.items()}
        self.directories = {name: path for name, (path, _) in results.items()}
        return self.directories

    def find_recording(self, key: str) -> str:
        """Return the name of the recording whose `Summary.recording_key` is `key`."""
        for name, stored_key in self.recording_keys.items():
            if stored_key == key and self.read_summary(name).recording_key == key:
                return name
        raise MienError("these results no longer hold the recording that was edited")

    def draw_sample(self, design: SampleDesign) -> None:
        """Store a sample of all recordings, or extend the stored one. Call it before `start`."""
        items = self.directories.items()
        draw_sample({path: self.read_summary(name) for name, path in items}, design)

    def read_sample_progress(self, coder: Coder) -> list[dict[str, object]]:
        """Return the progress of `coder` in each recording that has sampled intervals."""
        rows: list[dict[str, object]] = []
        with self._progress_lock:
            for name, directory in self.directories.items():
                summary = read_summary(directory)
                if not (summary and (sample := read_sample(directory, summary))):
                    continue
                if not sample.intervals:
                    continue
                version = get_log_sizes(directory), summary.revision, sample
                cached = self._sample_progress.get((name, coder))
                if not cached or cached[0] != version:
                    cached = version, Recording(directory).get_sample_progress(coder)
                    self._sample_progress[name, coder] = cached
                rows.append({"recording": name, **cached[1]})
        return rows

    def read_summary(self, name: str) -> Summary:
        """Return a recording's summary, without opening the recording."""
        if summary := read_summary(self.directories[name]):
            return summary
        raise MienError(f"{name}: no longer holds results")

    def open_recording(self, name: str) -> Recording:
        """Return a recording, and open it if it is not cached."""
        with self._lock:
            recording = self._recordings.pop(name, None)
            if recording is None:
                recording = Recording(self.directories[name])
            self._recordings[name] = recording
            if len(self._recordings) > MAX_OPEN_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            if has_stale_files(recording.editor.directory):
                self._stale_names.add(name)
            return recording

    def read_progress(self, name: str, coder: Coder) -> dict[str, object]:
        """Return the progress of `coder` in a recording. Only one recording is read at a time."""
        with self._progress_lock:
            return Recording(self.directories[name]).get_progress(coder)

    def schedule_refresh(self, name: str) -> None:
        """Refresh a recording's derived files after `IDLE_SECONDS` without an edit."""
        with self._lock:
            self._last_edit_time = time.monotonic()
            self._stale_names.add(name)

    def convert_video(self, name: str) -> float | None:
        """Start or poll a conversion. Return the completed fraction, or None if the copy exists."""
        with self._lock:
            directory, conversion = self.directories[name], self._conversions.get(name)
            if conversion and conversion.is_running:
                return conversion.completed_fraction
            self._conversions.pop(name, None)
            if conversion and conversion.error:
                raise MienError(conversion.error)
            if "cache" in find_playable_copies(directory, self.read_summary(name)):
                return None
            self._conversions[name] = Conversion(directory, self.read_summary(name))
            return 0.0

    def close(self) -> None:
        """Cancel any conversion, and update every stale file."""
        self._close_event.set()
        for conversion in list(self._conversions.values()):
            conversion.cancel()
        if self._refresh_thread.is_alive():
            self._refresh_thread.join()
        for name, error in self._refresh_recordings().items():
            warn(name, f"the edits are saved, but other files are stale until mien export: {error}")

    def _refresh_when_idle(self) -> None:
        while not self._close_event.wait(IDLE_SECONDS / 6):
            is_idle = time.monotonic() - self._last_edit_time > IDLE_SECONDS
            if is_idle and self._refresh_recordings():
                self._close_event.wait(IDLE_SECONDS)  # another program may have locked a file

    def _refresh_recordings(self) -> dict[str, str]:
        """Refresh the stale recordings, and return the error messages by recording name."""
        with self._lock:
            names, self._stale_names = self._stale_names, set()
        errors = {}
        for name in sorted(names & self.directories.keys()):
            try:
                recording = self._recordings.get(name) or Recording(self.directories[name])
            except MienError as error:
                errors[name] = str(error)
                continue
            recording.refresh_files()
            if recording.refresh_error:
                errors[name] = recording.refresh_error
        with self._lock:
            self._stale_names |= errors.keys()
        return errors
