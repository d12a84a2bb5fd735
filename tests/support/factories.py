"""Factories for results and inputs with known contents. None of them runs the tracker."""

from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from mien.core.events import EVENT_TYPES, Event, Events
from mien.core.points import PointRows
from mien.core.settings import Settings
from mien.core.summary import InputMetadata
from mien.core.tracks import Tracks, compute_positions
from mien.demo.scripts import ScriptedEvent, synthesize_motion
from mien.pipeline.analysis import build_analysis
from mien.storage.directory import compute_fingerprint

SPECIAL_LABELS = [
    "=1+1",
    '<script>alert("x")</script>',
    "it's 100%d",
    "кивок 頷き",
    "'=quoted",
    "a\tb",
    "NA",
    "007",
]
EVENTS = Events(
    [
        Event(0.5, 0.25, "blink", 0, 0.9, closing_time=0.05, depth=0.8),
        Event(1.0, 1.2, "nod", 0, 0.6, cycles=2.0, amplitude=9.0, frequency=1.7, direction="down"),
        Event(2.5, 0.2, "blink", 1, 0.7, depth=0.5),
        Event(3.0, 0.75, "shake", 1, 0.99, cycles=1.5, amplitude=12.0, direction="left"),
    ]
)
event_lists = st.lists(
    st.builds(
        Event,
        st.integers(0, 40_000).map(lambda ticks: ticks / 10_000),
        st.integers(0, 9_000).map(lambda ticks: ticks / 10_000),
        st.sampled_from([*EVENT_TYPES, *SPECIAL_LABELS]),
        st.integers(0, 1),
        st.sampled_from([0.5, 0.75]),
    ),
    max_size=12,
).map(Events)


def exclude_looks(events):
    """Return `events` without the looks, which a frontal portrait or a held turn also gives."""
    return Events(event for event in events if not event.trial_type.startswith("look_"))


def make_tracks(seconds=5, face_count=2):
    """Return tracks of faces that move to the right. All are missing from 4.0 to 4.5 s."""
    frame = np.repeat(np.arange(seconds * 30), face_count)
    time, face_id = frame / 30, np.tile(np.arange(face_count), seconds * 30)
    unit_circle = np.exp(1j * np.arange(68) * 0.7)
    centers = np.c_[60 + 90 * face_id + time % 50, 0 * time + 80]
    points = (30 * np.c_[unit_circle.real, unit_circle.imag] + centers[:, None]).astype("f4")
    pose = np.c_[np.sin(time) * 10, np.cos(time) * 20, face_id + 1.0]
    openness = np.ones((len(time), 2))
    tracklet_id, confidence = face_id + face_count * (time > 4.2), np.full(len(time), 0.9)
    columns = frame, time, face_id, tracklet_id, confidence, pose, openness
    all_rows = Tracks(*columns, compute_positions(points), PointRows.from_array(points))
    return all_rows.keeping((time < 4) | (time >= 4.5))


def make_analysis(source: Path, events=EVENTS, seconds=5, face_count=2):
    """Return an `Analysis` of `source` with `events` and synthetic tracks."""
    metadata = InputMetadata(
        input_digest=compute_fingerprint(source), width=256, height=224, warnings=[]
    )
    return build_analysis(source, Settings(), make_tracks(seconds, face_count), metadata, events)


def write_openface(path: Path, event_type="nod"):
    """Write an OpenFace table of pose only, with one gesture from 1 to 2.2 s."""
    time = np.arange(120) / 30
    script = [ScriptedEvent(event_type, 1, 1.2, degrees=14, cycles=2)]
    pose = np.radians(synthesize_motion(script, time)[0])
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = "".join(
        f"{t:.3f},{x:.4f},{y:.4f},{z:.4f}\n" for t, (x, y, z) in zip(time, pose, strict=True)
    )
    path.write_text("timestamp,pose_Rx,pose_Ry,pose_Rz\n" + rows)
    return path


def read_directory(directory: Path):
    """Map each relative path below `directory` to its bytes, or to False for a subdirectory."""
    paths = directory.rglob("*")
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in paths}


def save_in_elan(document, path: Path):
    """Overwrite `path` with a pympi `document`, without the backup file that pympi creates."""
    path.unlink()
    document.to_file(str(path))
    return path.read_bytes()
