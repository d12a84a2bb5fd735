"""The labelled sets on which the scorer is fitted and measured."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from mien.core.events import Event, Events
from mien.core.settings import Settings
from mien.core.tracks import Tracks
from mien.events.gesture_candidates import GESTURES, Candidate, find_candidates
from mien.events.head_motion import Motion, extract_motions
from mien.identity.slots import assign_people
from mien.io.codings import read_coding
from mien.io.openface import read_openface
from mien.pipeline.analysis import compute_tracks

CACHED_ARRAYS = "time", "pose", "openness", "confidence"
# The event types for which each set's labels are complete.
LABELED_EVENT_TYPES = {
    "conversation": GESTURES,
    "series": ("nod", "shake"),
    "planted": ("nod", "shake", "up_nod"),
    "still": GESTURES,
}


class Clip(NamedTuple):
    """One person's recording, with its labels and the network's candidates."""

    set_name: str
    person: str
    reference_events: Events
    candidates: list[tuple[Motion, list[Candidate]]]


def load_clips(data: Path, work: Path) -> list[Clip]:
    """Read the sets under `data`/eval. The videos' tracks are cached in `work`."""
    clips = []
    for set_name, person, tracks, reference in _iterate_recordings(data / "eval", work):
        motions = [
            motion for tracklet in tracks.stretches() for motion in extract_motions(tracklet)
        ]
        candidates = [(motion, list(find_candidates(motion))) for motion in motions]
        clips.append(Clip(set_name, person, reference, candidates))
    return clips


def _iterate_recordings(directory: Path, work: Path) -> Iterator[tuple[str, str, Tracks, Events]]:
    for path in sorted(directory.glob("conversation/*.csv")):
        reference = read_coding(path.with_suffix(".tsv"))
        yield (
            "conversation",
            path.stem.split("_")[0],
            assign_people(*read_openface(path)),
            reference,
        )
    for name, label in pd.read_csv(directory / "gesture-series/labels.tsv", sep="\t").to_numpy():
        tracks = assign_people(*read_openface(directory / "gesture-series" / name))
        clip_event = Event(0, float(tracks.time[-1]), label, 0, 1)
        yield "series", name.split("_")[0], tracks, Events([clip_event])
    for path in sorted(directory.glob("gestures-planted/*.mp4")):
        yield (
            "planted",
            path.stem,
            _load_video_tracks(path, work),
            read_coding(path.with_suffix(".tsv")),
        )
    for path in sorted(directory.glob("blinks/zju*.mp4")):
        yield "still", path.stem.split("_")[1], _load_video_tracks(path, work), Events()


def _load_video_tracks(video: Path, work: Path) -> Tracks:
    cache_path = work / f"{video.stem}.npz"
    if not cache_path.exists():
        tracks, _ = compute_tracks(video, Settings(largest=True), None)
        work.mkdir(parents=True, exist_ok=True)
        arrays = {name: getattr(tracks, name) for name in CACHED_ARRAYS}
        np.savez(cache_path, **arrays, **tracks.curves)
    curves = dict(np.load(cache_path))
    arrays = {name: curves.pop(name) for name in CACHED_ARRAYS}
    return Tracks.from_arrays(**arrays).with_curves(curves)
