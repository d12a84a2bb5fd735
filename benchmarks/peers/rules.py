"""Threshold-based event detection on a table of tracks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import ndimage, signal

POSE_COLUMNS = ["pitch", "yaw", "roll"]
POINT_COLUMNS = [f"{axis}_{point}" for axis in "xy" for point in range(68)]

BLINK_DEPTH = 0.2  # of the open eye's aspect ratio
OPEN_EYE_FRAMES, BLINK_FRAMES = 151, 31
MAX_REVERSAL_GAP_SECONDS = 0.5  # between two reversals of one gesture
MARGIN_FRAMES = 5
MIN_REVERSALS = {"nod": 1, "shake": 2}
BROW_RISE = 0.03  # of the outer eye corners' span
MIN_BROW_SECONDS = 0.25


class Event(NamedTuple):
    """A row of events.tsv."""

    onset: float
    duration: float
    trial_type: str
    score: float


def read_openface(path: Path) -> pd.DataFrame:
    """Return the time, the pose in degrees and any points, for the rows with `success == 1`."""
    table = pd.read_csv(path, skipinitialspace=True).query("success == 1")
    pose = np.degrees(table[["pose_Rx", "pose_Ry", "pose_Rz"]]).set_axis(POSE_COLUMNS, axis=1)
    return pd.concat([table.timestamp.rename("time"), pose, table.filter(POINT_COLUMNS)], axis=1)


def get_points(tracks: pd.DataFrame) -> np.ndarray | None:
    """Return (rows, 68) points as x + iy, if the table has them."""
    if POINT_COLUMNS[0] not in tracks:
        return None
    x, y = np.hsplit(tracks[POINT_COLUMNS].to_numpy(), 2)
    return x + 1j * y


def find_runs(flags: np.ndarray) -> list[slice]:
    """Return the contiguous runs of true values."""
    return [run for (run,) in ndimage.find_objects(ndimage.label(flags)[0])]


def detect_blinks(tracks: pd.DataFrame) -> list[Event]:
    """Find minima of the eye aspect ratio below its baseline, each timed at half its depth."""
    ratio = _fill_gaps(tracks.aspect_ratio, 1)
    baseline = ratio.rolling(OPEN_EYE_FRAMES, center=True, min_periods=1).quantile(0.7)
    closure = np.pad(1 - ratio / baseline, 1)  # so that a minimum at either end is a peak
    _, peaks = signal.find_peaks(closure, prominence=BLINK_DEPTH, wlen=BLINK_FRAMES, width=0)
    rows = 1 + np.arange(len(tracks))
    onsets, ends = np.interp([peaks["left_ips"], peaks["right_ips"]], rows, tracks.time)
    intervals = zip(onsets, ends, peaks["prominences"], strict=True)
    return [Event(onset, end - onset, "blink", depth) for onset, end, depth in intervals]


def detect_head_gestures(tracks: pd.DataFrame, min_amplitude_degrees: float) -> list[Event]:
    """Find clusters of reversals of pitch or yaw, in which that angle moves more than the other."""
    time, events = tracks.time.to_numpy(), []
    pitch, yaw = (
        ndimage.gaussian_filter1d(_fill_gaps(tracks[name], 0), 1) for name in ("pitch", "yaw")
    )
    for event_type, angle, other_angle in (("nod", pitch, yaw), ("shake", yaw, pitch)):
        for group in _group_reversals(time, angle, min_amplitude_degrees):
            if len(group) < MIN_REVERSALS[event_type]:
                continue
            rows = slice(max(group[0] - MARGIN_FRAMES, 0), group[-1] + MARGIN_FRAMES + 1)
            path_length = np.abs(np.diff(angle[rows])).sum()
            if path_length > np.abs(np.diff(other_angle[rows])).sum():
                events.append(Event(time[rows][0], np.ptp(time[rows]), event_type, path_length))
    return events


def detect_brow_raises(tracks: pd.DataFrame) -> list[Event]:
    """Find intervals in which the brow-to-eye distance exceeds its 10th percentile."""
    points, time = get_points(tracks), tracks.time.to_numpy()
    if points is None:
        return []
    brows, corners = points[:, 17:27].mean(1), points[:, [36, 39, 42, 45]]
    height = np.abs(brows - corners.mean(1)) / np.abs(corners[:, 3] - corners[:, 0])
    rise = ndimage.gaussian_filter1d(height, 2) - np.percentile(height, 10)
    long_runs = [run for run in find_runs(rise > BROW_RISE) if np.ptp(time[run]) > MIN_BROW_SECONDS]
    return [
        Event(time[run][0], np.ptp(time[run]), "brow_raise", rise[run].max()) for run in long_runs
    ]


def _fill_gaps(values: pd.Series, default: float) -> pd.Series:
    return values.interpolate(limit_direction="both").fillna(default)


def _group_reversals(
    time: np.ndarray, angle: np.ndarray, min_amplitude_degrees: float
) -> list[list[int]]:
    """Group the rows at which an angle reverses."""
    frame_seconds = np.ptp(time) / (len(time) - 1)
    window_frames = max(round(2 * MAX_REVERSAL_GAP_SECONDS / frame_seconds), 3)
    maxima, _ = signal.find_peaks(angle, prominence=min_amplitude_degrees, wlen=window_frames)
    minima, _ = signal.find_peaks(-angle, prominence=min_amplitude_degrees, wlen=window_frames)
    groups: list[list[int]] = []
    for row in sorted([*maxima, *minima]):
        if groups and time[row] - time[groups[-1][-1]] <= MAX_REVERSAL_GAP_SECONDS:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups
