"""Synthetic results with known people and events, built without tracking."""

import numpy as np

import mien
from mien.core.settings import Settings
from mien.core.summary import InputMetadata
from mien.pipeline.analysis import build_analysis

FRAME_RATE = 25
FACE_POINTS = 30 * np.c_[np.cos(np.arange(68)), np.sin(np.arange(68))]


def make_static_tracks(positions, seconds=60, occluded_interval=(0, 0), **curves):
    """Return motionless faces at (x, y) `positions`, with no eyes during `occluded_interval`."""
    time = np.repeat(np.arange(seconds * FRAME_RATE) / FRAME_RATE, len(positions))
    face_id = np.tile(np.arange(len(positions)), seconds * FRAME_RATE)
    is_occluded = (time >= occluded_interval[0]) & (time < occluded_interval[1])
    tracks = mien.Tracks.from_arrays(
        time,
        pose=np.zeros((len(time), 3)),
        openness=np.where(is_occluded, np.nan, 1),
        points=FACE_POINTS + np.array(positions)[face_id, None],
        face_id=face_id,
        mouth_open=np.zeros(len(time)),
    )
    return tracks.with_curves({name: np.full(len(time), value) for name, value in curves.items()})


def make_events(event_type, onsets, face_id=0, duration=0.5):
    return [mien.Event(float(onset), duration, event_type, face_id, 0.9) for onset in onsets]


def save_result(root, name, detections, positions=((100, 80), (300, 80)), names=(), **options):
    tracks = make_static_tracks(positions, **options)
    source = root / "videos" / f"{name}.mp4"
    metadata = InputMetadata(input_digest=None, warnings=[])
    settings = Settings(names=names)
    result = build_analysis(source, settings, tracks, metadata, mien.Events(detections))
    result.save(root / "results" / name.replace("/", "_"))
    return root / "results"
