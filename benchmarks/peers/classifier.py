"""One gradient-boosted tree classifier per label, on motion features at several time scales."""

from pathlib import Path

import numpy as np
import pandas as pd
from rules import POSE_COLUMNS, Event, find_runs, get_points, read_openface
from scipy.ndimage import gaussian_filter1d
from sklearn.ensemble import HistGradientBoostingClassifier

FPS = 25  # every table is resampled to this rate
PEAK_THRESHOLD, EDGE_THRESHOLD = 0.25, 0.175
MIN_FRAMES = 6
BROW_PAIRS = [(21, 39), (22, 42), (19, 36), (24, 45), (21, 22)]
LID_PAIRS = [(37, 41), (44, 46)]
MOUTH_PAIRS = [(48, 54), (62, 66), (33, 51), (57, 8)]


def save_training_data(tables: list[Path], codings: Path, output_path: Path) -> None:
    """Save every second frame's features and labels. `Classifier` trains on them when loaded."""
    features, labels = [], []
    for path in tables:
        time, table_features = compute_features(read_openface(path))
        frame_labels = pd.DataFrame(index=time)
        for event in pd.read_csv(codings / f"{path.stem}.tsv", sep="\t").itertuples():
            is_in_event = (event.onset <= time) & (time < event.onset + event.duration)
            frame_labels.loc[is_in_event, event.trial_type] = 1.0
        features.append(table_features)
        labels.append(frame_labels)
    table = pd.concat(labels).notna()[::2]
    with output_path.open("wb") as file:
        np.savez(file, features=np.vstack(features)[::2], labels=table, kinds=list(table))


class Classifier:
    """Trains on a file from `save_training_data`."""

    def __init__(self, path: Path) -> None:
        with np.load(path) as archive:
            features, event_types, labels = archive["features"], archive["kinds"], archive["labels"]
        self._models = {
            str(event_type): _create_model().fit(features, targets)
            for event_type, targets in zip(event_types, labels.T, strict=True)
        }

    def detect_events(self, tracks: pd.DataFrame) -> list[Event]:
        """Return the runs of frames in which a label is likely."""
        time, features = compute_features(tracks)
        events = []
        for event_type, model in self._models.items():
            probability = _smooth_columns(model.predict_proba(features)[:, 1], 3)
            for run in find_runs(probability > EDGE_THRESHOLD):
                frame_count, peak = len(probability[run]), probability[run].max()
                if frame_count >= MIN_FRAMES and peak > PEAK_THRESHOLD:
                    events.append(Event(time[run.start], frame_count / FPS, event_type, peak))
        return events


def compute_features(tracks: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return uniform sample times, and features of shape (sample_count, feature_count)."""
    time = np.arange(0, tracks.time.max(), 1 / FPS)
    columns = _compute_signals(tracks).T
    signals = np.transpose([np.interp(time, tracks.time, column) for column in columns])
    level = _smooth_columns(signals, 3)
    features = [
        level - _smooth_columns(signals, 60),
        level - level[:5].mean(0),
        _smooth_columns(signals, 10) - np.percentile(level, 20, axis=0),
    ]
    for sigma in (1, 2, 4, 8):
        features += _compute_oscillation_features(signals[:, :3], sigma)
    speed = np.gradient(_smooth_columns(signals[:, :3], 2), axis=0)
    features += [np.roll(speed, lag, 0) for lag in (-12, -8, -4, 4, 8, 12)]
    return time, np.hstack(features)


def _compute_signals(tracks: pd.DataFrame) -> np.ndarray:
    """Return the pose, and then any distances between points in % of the eyes' span."""
    pose, points = tracks[POSE_COLUMNS].to_numpy(), get_points(tracks)
    if points is None:
        return pose
    starts, ends = np.transpose(BROW_PAIRS + LID_PAIRS + MOUTH_PAIRS)
    span = np.abs(points[:, [45]] - points[:, [36]])
    return np.hstack([pose, 100 * np.abs(points[:, starts] - points[:, ends]) / span])


def _compute_oscillation_features(pose: np.ndarray, sigma: int) -> list[np.ndarray]:
    """Return features of the band-passed `pose` at a time scale of `sigma` frames."""
    smooth = _smooth_columns(pose, sigma)
    band = smooth - _smooth_columns(pose, 3 * sigma)
    short, medium, long, baseline = (
        _smooth_columns(np.abs(band), width) for width in (3, 8, 20, 400)
    )
    pitch_over_yaw = (medium[:, [0]] + 0.02) / (medium[:, [1]] + 0.02)
    envelopes = [short, medium, long, medium / (baseline + 0.01), pitch_over_yaw]
    envelopes += [np.roll(medium, 10, 0), np.roll(medium, -10, 0)]
    return [np.gradient(smooth, axis=0), band, *envelopes]


def _smooth_columns(values: np.ndarray, sigma: float) -> np.ndarray:
    return gaussian_filter1d(values, sigma, axis=0)


def _create_model() -> HistGradientBoostingClassifier:
    return HistGradientBoostingClassifier(
        learning_rate=0.08,
        max_iter=120,
        max_leaf_nodes=15,
        min_samples_leaf=40,
        max_features=0.3,
        early_stopping=False,
        random_state=0,
    )
