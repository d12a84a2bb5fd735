"""Detect cheaply whether a face or the scene has changed, and schedule the face detector."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from mien.face.backend import LandmarkBackend
from mien.face.detection import Detection, confirm_proposals, is_duplicate
from mien.geometry.transforms import Window

# Cells per side, and the largest change of a cell as a fraction of the contrast.
FACE_CELLS, MAX_FACE_CHANGE = 16, 0.05  # a rotation of a third of a degree exceeds this
SCENE_CELLS, MAX_SCENE_CHANGE = 48, 0.2  # the smallest detectable face fills at least one cell
# Across a shot boundary, the thumbnails of consecutive frames differ by at least this many grey
# levels on average, and have a lower correlation than this.
SHOT_CELLS, MIN_SHOT_DIFFERENCE, MIN_SHOT_CORRELATION = 24, 4, 0.6

SCAN_SECONDS, THOROUGH_SCAN_SECONDS = 0.49, 2.9
EAGER_SECONDS = 1.0  # after a loss; with no face in view, scans are always eager
# After EMPTY_SECONDS without a face, scan only on a change, or RESCAN_SECONDS after the last scan.
EMPTY_SECONDS, RESCAN_SECONDS = 2.0, 1.5


class SearchSchedule(NamedTuple):
    """How often to search for a face that is missing."""

    eager_scan_seconds: float
    recovery_seconds: float  # for this long, a lost face's window is proposed again
    retry_backoff: float  # the time between those proposals, as a fraction of that since the loss
    forgets_at_shot_boundary: bool


FORWARD_SCHEDULE = SearchSchedule(0.12, 1.0, 0.0, False)
# For a tracker that also tracks backwards, and so loses nothing by finding a face late.
BIDIRECTIONAL_SCHEDULE = SearchSchedule(0.24, 5.0, 0.3, True)


@dataclass
class _Loss:
    time: float
    window: Window
    retry_time: float
    expiry_time: float


class FaceSnapshot:
    """A thumbnail of the center of a face."""

    def __init__(self, luma: np.ndarray, window: Window) -> None:
        self._slices = _compute_slices(window, 0.4)
        self._cells = _downsample_image(luma[self._slices], FACE_CELLS)
        # Limit the contrast by that of the center, so that a bright background cannot mask motion.
        center = self._cells[FACE_CELLS // 4 : -FACE_CELLS // 4, FACE_CELLS // 4 : -FACE_CELLS // 4]
        contrast = min(_measure_contrast(self._cells), 1.5 * _measure_contrast(center))
        self._threshold = MAX_FACE_CHANGE * contrast

    def is_unchanged(self, luma: np.ndarray) -> bool:
        """Return whether the same region of `luma` matches the snapshot."""
        cells = _downsample_image(luma[self._slices], FACE_CELLS)
        return cv2.norm(self._cells, cells, cv2.NORM_INF) < self._threshold


class SceneSnapshot:
    """A thumbnail of a whole frame."""

    def __init__(self, luma: np.ndarray) -> None:
        self._cells = _downsample_image(luma, SCENE_CELLS)

    def is_unchanged(self, luma: np.ndarray, ignored_windows: Iterable[Window]) -> bool:
        """Return whether `luma` matches the snapshot outside `ignored_windows`."""
        cells = _downsample_image(luma, SCENE_CELLS)
        scale = SCENE_CELLS / luma.shape[1], SCENE_CELLS / luma.shape[0]
        for window in ignored_windows:
            slices = _compute_slices(window, 0.6, scale)
            cells[slices] = self._cells[slices]
        threshold = MAX_SCENE_CHANGE * _measure_contrast(self._cells)
        return cv2.norm(self._cells, cells, cv2.NORM_INF) <= threshold


def is_shot_boundary(previous_luma: np.ndarray, luma: np.ndarray) -> bool:
    """Return whether two frames are unrelated. Correlation ignores a change of exposure."""
    first, second = (cv2.resize(image, (SHOT_CELLS, SHOT_CELLS)) for image in (previous_luma, luma))
    if cv2.norm(first, second, cv2.NORM_L1) < MIN_SHOT_DIFFERENCE * first.size:
        return False
    return cv2.matchTemplate(first, second, cv2.TM_CCOEFF_NORMED).item() < MIN_SHOT_CORRELATION


def _compute_slices(
    window: Window, radius: float, scale: tuple[float, float] = (1, 1)
) -> tuple[slice, slice]:
    """Return the rows and columns within `radius` widths of the center, times `scale` (x, y)."""
    pixels = radius * window.width

    def make_slice(center: float, factor: float) -> slice:
        start, stop = round((center - pixels) * factor), round((center + pixels) * factor)
        return slice(max(start, 0), max(stop, 0))

    return make_slice(window.center.imag, scale[1]), make_slice(window.center.real, scale[0])


def _downsample_image(image: np.ndarray, side: int) -> np.ndarray:
    """Return (side, side) cell means, which average out sensor noise."""
    if not image.size:
        return np.zeros((side, side), np.float32)
    samples = cv2.resize(image, (4 * side, 4 * side)).astype(np.float32)
    return cv2.resize(samples, (side, side), interpolation=cv2.INTER_AREA)


def _measure_contrast(cells: np.ndarray) -> float:
    return cv2.meanStdDev(cells)[1].item()


class DetectionScheduler:
    """Runs the face detector only when needed, and retries the windows of recently lost faces."""

    def __init__(self, backend: LandmarkBackend, schedule: SearchSchedule) -> None:
        self._backend, self._schedule = backend, schedule
        self._losses: list[_Loss] = []
        self._scan_time = self._thorough_scan_time = -math.inf
        self._eager_since = math.inf
        self._last_scans: dict[bool, tuple[float, SceneSnapshot]] = {}  # keyed by `thorough`

    def record_loss(self, time: float, window: Window) -> None:
        """Record that the face in `window` was lost."""
        self._losses.append(_Loss(time, window, time, time + self._schedule.recovery_seconds))
        self._thorough_scan_time = -math.inf

    def record_shot_boundary(self, time: float) -> None:
        """Record that the frame at `time` starts a shot, which may have other faces."""
        self._thorough_scan_time = -math.inf
        if self._schedule.forgets_at_shot_boundary:
            self._losses = [loss for loss in self._losses if loss.time == time]
            for loss in self._losses:
                loss.expiry_time = time  # a jump cut leaves a face in place, so it gets one retry

    def detect_faces(self, luma: np.ndarray, time: float, tracked: list[Window]) -> list[Detection]:
        """Return the faces that are in none of the `tracked` windows."""
        schedule, proposals = self._schedule, []
        self._losses = [loss for loss in self._losses if time <= loss.expiry_time]
        for loss in self._losses:
            if time >= loss.retry_time:
                loss.retry_time = time + schedule.retry_backoff * (time - loss.time)
                proposals.append(loss.window)
        proposals += self._scan_if_due(luma, time, tracked)
        if not proposals:
            return []
        windows = tracked.copy()
        detections = confirm_proposals(self._backend, luma, proposals, windows)
        self._losses = [loss for loss in self._losses if not is_duplicate(loss.window, windows)]
        return detections

    def _scan_if_due(self, luma: np.ndarray, time: float, tracked: list[Window]) -> list[Window]:
        has_recent_loss = any(time - loss.time <= EAGER_SECONDS for loss in self._losses)
        is_eager = has_recent_loss or not tracked
        self._eager_since = min(self._eager_since, time) if is_eager else math.inf
        quick_interval = self._schedule.eager_scan_seconds if is_eager else SCAN_SECONDS
        thorough_interval = SCAN_SECONDS if is_eager else THOROUGH_SCAN_SECONDS
        thorough = time - self._thorough_scan_time >= thorough_interval
        if not thorough and time - self._scan_time < quick_interval:
            return []
        self._scan_time = time
        if thorough:
            self._thorough_scan_time = time
        # An unchanged scene has no new face. After a loss, or with no face tracked, it is scanned
        # regardless for a time, to give a difficult face more attempts.
        if thorough in self._last_scans and not has_recent_loss:
            scan_time, snapshot = self._last_scans[thorough]
            is_idle = time - self._eager_since > EMPTY_SECONDS and time - scan_time < RESCAN_SECONDS
            if (tracked or is_idle) and snapshot.is_unchanged(luma, tracked):
                return []
        self._last_scans[thorough] = time, SceneSnapshot(luma)
        return self._backend.propose_windows(luma, thorough)
