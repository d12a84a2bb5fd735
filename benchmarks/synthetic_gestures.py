"""Score synthetic gestures that the labelled sets lack, rendered on London Set portraits.

Usage: python benchmarks/synthetic_gestures.py DATA
"""

import argparse
import tempfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from event_matching import is_match

import mien
from mien.demo.puppet import Puppet
from mien.demo.scripts import ScriptedEvent, render_script
from mien.media.writing import write_video

SCRIPT = {
    "nod of 2°, three cycles at 6 Hz": ScriptedEvent("nod", 1, 0.5, 2, 3),
    "one nod of 8° in 2 s": ScriptedEvent("nod", 3, 2, 8),
    "tilt of 10°, held": ScriptedEvent("tilt", 6.5, 2.5, 10),
    "shake of 4°, three cycles at 6 Hz": ScriptedEvent("shake", 10.5, 0.5, 4, 3),
    "one shake of 16° in 2 s": ScriptedEvent("shake", 12.5, 2, 16),
    "tilt of 12° in 1 s": ScriptedEvent("tilt", 16, 1, -12),
    "eyes closed for 1.5 s": ScriptedEvent("eyes_closed", 18.5, 1.5),
}
SECONDS, FRAME_RATE = 21, 30


def read_portraits(data: Path, count: int) -> Iterator[np.ndarray]:
    """Yield neutral frontal RGB portraits, evenly spaced in the set."""
    with zipfile.ZipFile(data / "train/london.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.startswith("neutral_front"))
        for name in names[:: len(names) // count][:count]:
            yield cv2.imdecode(np.frombuffer(archive.read(name), np.uint8), cv2.IMREAD_COLOR_RGB)


def detect_events(portrait: np.ndarray) -> list[mien.Event]:
    """Render `SCRIPT` on `portrait`, and return the events detected in the video."""
    times = np.arange(SECONDS * FRAME_RATE) / FRAME_RATE
    frames = render_script(Puppet(portrait), SCRIPT.values(), times)
    with tempfile.TemporaryDirectory() as temporary_directory:
        clip = Path(temporary_directory) / "clip.mp4"
        write_video(clip, frames, FRAME_RATE, crf=23)
        events = mien.analyze(clip).events
    return [event for event in events if not event.trial_type.startswith("look_")]


def is_detection_of(event: mien.Event, scripted: ScriptedEvent) -> bool:
    """Return whether `event` has the type and the time of `scripted`."""
    has_overlap = is_match(scripted.kind, (event.onset, event.end), (scripted.onset, scripted.end))
    return has_overlap and event.trial_type == scripted.kind


def main() -> None:
    """Print the detection count of each scripted event, and the false events."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--people", type=int, default=12)
    arguments = parser.parse_args()
    amplitudes, false_counts = defaultdict(list), Counter[str]()
    for portrait in read_portraits(arguments.data, arguments.people):
        unmatched = detect_events(portrait)
        for label, scripted in SCRIPT.items():
            if hits := [event for event in unmatched if is_detection_of(event, scripted)]:
                amplitudes[label].append(hits[0].amplitude)
                unmatched.remove(hits[0])
        false_counts.update(event.trial_type for event in unmatched)
    for label, scripted in SCRIPT.items():
        values = amplitudes[label]
        suffix = f", as {np.median(values):.1f}°" if scripted.degrees and values else ""
        print(f"{label}: found in {len(values)} of {arguments.people}{suffix}")
    print("false events:", dict(false_counts))


if __name__ == "__main__":
    main()
