"""Scripted gestures for the puppet, and a synthetic study with a known result.

In the study, two people nod more often in the second of two conditions.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from mien.core.events import Event
from mien.demo.puppet import Puppet, portrait
from mien.media.writing import write_video
from mien.storage.manifest import write_directory_atomically

RATE, CONDITION_SECONDS = 25, 16
CONDITIONS = "reading", "play"
PERSON_NAMES = "Parent", "Child"
# Per recording: the parent's and the child's nod count in each condition.
NOD_COUNTS = {"pair1": ((1, 4), (1, 2)), "pair2": ((2, 5), (0, 3))}
PORTRAIT_SCALES = 0.5, 0.42
EYE_YAW_DEGREES = 25  # during a look away, in addition to the head's yaw
TURN_SECONDS = 0.5  # at each end of a look away


@dataclass(frozen=True)
class ScriptedEvent:
    """An event for a `Puppet` to render. Times are in seconds."""

    kind: str  # an event type. A `turn` or a `look_at_camera` is not rendered, but implied
    onset: float
    duration: float
    degrees: float = 0  # peak to peak
    cycles: float = 1

    @property
    def end(self) -> float:
        """The end time in seconds."""
        return self.onset + self.duration

    def to_event(self, face_id: int = 0) -> Event:
        """Return the event that a detector should report."""
        return Event(self.onset, self.duration, self.kind, face_id, score=1.0)


def synthesize_motion(
    script: Iterable[ScriptedEvent], time: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (times, 3) pose in degrees and the (times,) eye openness of `script`."""
    pose, openness = np.zeros((len(time), 3)), np.ones(len(time))
    for event in script:
        progress = ((time - event.onset) / event.duration).clip(0, 1)
        from_ends, phase = np.minimum(progress, 1 - progress), 2 * np.pi * event.cycles * progress
        if event.kind == "nod":
            pose[:, 0] += event.degrees * (1 - np.cos(phase)) / 2
        elif event.kind == "shake":
            envelope = _apply_easing(from_ends * event.cycles / 0.2)
            pose[:, 1] += event.degrees * np.sin(phase) / 2 * envelope
        elif event.kind == "tilt":
            pose[:, 2] += event.degrees * _apply_easing(from_ends / 0.3)
        elif event.kind == "look_away":
            pose[:, 1] += event.degrees * _apply_easing(from_ends * event.duration / TURN_SECONDS)
        elif event.kind in ("blink", "eyes_closed"):  # lids close faster than they open
            closing = _apply_easing((time - event.onset) / min(0.3 * event.duration, 0.1))
            opening = _apply_easing((event.end - time) / min(0.55 * event.duration, 0.2))
            openness -= np.minimum(closing, opening)
    return pose, openness


def synthesize_expression(
    script: Iterable[ScriptedEvent], kind: str, time: np.ndarray
) -> np.ndarray:
    """Return the intensity, from 0 to 1, of the events of `kind` at each time."""
    intensity = np.zeros(len(time))
    for event in script:
        if event.kind == kind:
            intensity += _apply_easing(np.minimum(time - event.onset, event.end - time) / 0.25)
    return intensity


def render_script(
    puppet: Puppet, script: Iterable[ScriptedEvent], time: np.ndarray
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield (seconds, RGB image) at each time."""
    script = list(script)
    pose, openness = synthesize_motion(script, time)
    kinds = "smile", "brow_raise", "frown", "look_away"
    smile, brows, frown, look = (synthesize_expression(script, kind, time) for kind in kinds)
    for row, seconds in enumerate(time.tolist()):
        eyes = openness[row], openness[row]
        expression = smile[row], brows[row], frown[row], EYE_YAW_DEGREES * look[row]
        yield seconds, puppet.render(pose[row], eyes, *expression)


def _apply_easing(fraction: np.ndarray) -> np.ndarray:
    return (1 - np.cos(np.pi * fraction.clip(0, 1))) / 2


def build_study_scripts(recording: str) -> list[list[ScriptedEvent]]:
    """Return the script of each of `PERSON_NAMES`. The child nods 0.6 s after the parent."""
    events: list[list[ScriptedEvent]] = [[], []]
    for person, counts in enumerate(NOD_COUNTS[recording]):
        for condition, count in enumerate(counts):
            first = condition * CONDITION_SECONDS + 1 + 0.6 * person
            onsets = (first + 3 * index for index in range(count))
            events[person] += [ScriptedEvent("nod", onset, 1.0, 10, 2) for onset in onsets]
        duration = len(CONDITIONS) * CONDITION_SECONDS
        blinks = np.arange(3 + 0.5 * person, duration - 1, 6 + 3 * person)
        events[person] += [ScriptedEvent("blink", onset, 0.3) for onset in blinks.tolist()]
    return events


def write_study(output: Path, overwrite: bool = False) -> None:
    """Write the recordings, `names.csv` and `conditions.csv`. In pair 2 the sides are swapped."""
    puppets = [Puppet(_scale_portrait(size)) for size in PORTRAIT_SCALES]
    time = np.arange(len(CONDITIONS) * CONDITION_SECONDS * RATE) / RATE
    names = ["input,left,right"]
    with write_directory_atomically(output, overwrite, command="demo") as staging_directory:
        (staging_directory / "recordings").mkdir()
        for recording, order in zip(NOD_COUNTS, ([0, 1], [1, 0]), strict=True):
            events = build_study_scripts(recording)
            sides = [render_script(puppets[person], events[person], time) for person in order]
            pairs = zip(*sides, strict=True)
            frames = ((seconds, np.hstack([left, right])) for (seconds, left), (_, right) in pairs)
            write_video(staging_directory / f"recordings/{recording}.mp4", frames, RATE)
            names.append(",".join([recording, *(PERSON_NAMES[person] for person in order)]))
        conditions = ["window,start,end"]
        for index, name in enumerate(CONDITIONS):
            start = index * CONDITION_SECONDS
            conditions.append(f"{name},{start},{start + CONDITION_SECONDS}")
        for file_name, lines in (("names.csv", names), ("conditions.csv", conditions)):
            (staging_directory / file_name).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _scale_portrait(scale: float) -> np.ndarray:
    """Resize the portrait by `scale`, and pad it to the size of the largest."""
    original = portrait()
    scaled = cv2.resize(original, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    max_shape = np.array(original.shape[:2]) * max(PORTRAIT_SCALES)
    height, width = np.rint(max_shape - scaled.shape[:2]).astype(int)
    return np.pad(scaled, ((height, 0), (width // 2, width - width // 2), (0, 0)), "edge")
