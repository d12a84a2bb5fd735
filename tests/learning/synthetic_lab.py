"""Synthetic OpenFace tables of scripted people, with codings in a custom scheme."""

import numpy as np
import pandas as pd

from mien.core.events import Event, Events
from mien.demo.scripts import ScriptedEvent, synthesize_motion
from mien.evaluation.metrics import match_events

FRAME_RATE = 30
FACE_POINTS = 100 * np.exp(0.7j * np.arange(68)) * np.linspace(0.4, 1, 68) + (300 + 200j)


def make_plateau(time, onset, seconds):
    """Return a curve that is 1 for `seconds` from `onset`, with cosine ramps of 0.3 s."""
    fraction = (np.minimum(time - onset, onset + seconds - time) / 0.3).clip(0, 1)
    return (1 - np.cos(np.pi * fraction)) / 2


def write_table(path, time, pose, points=None):
    columns = {"timestamp": time}
    columns |= dict(zip(("pose_Rx", "pose_Ry", "pose_Rz"), np.radians(pose).T, strict=True))
    if points is not None:
        columns |= {f"x_{index}": column for index, column in enumerate(points.real.T)}
        columns |= {f"y_{index}": column for index, column in enumerate(points.imag.T)}
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).round(4).to_csv(path, index=False)


def write_coding(path, events):
    rows = [(event.onset, event.duration, event.trial_type) for event in events]
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(rows, columns=["onset", "duration", "trial_type"])
    table.to_csv(path, sep="\t", index=False)


def write_conversation(path, seed, seconds=120):
    """Write a table and its coding, which omits small nods and includes looking down."""
    rng = np.random.default_rng(seed)
    time = np.arange(seconds * FRAME_RATE) / FRAME_RATE
    pose, reference = rng.normal(0, 0.08, (len(time), 3)), []
    for onset in np.arange(1, seconds - 4, 4.0):
        label = rng.choice(["nod", "small nod", "shake", "Blick nach unten"])
        duration = round(rng.uniform(0.8, 1.3), 2)
        if label == "Blick nach unten":
            duration *= 2
            pose[:, 0] += rng.uniform(8, 15) * make_plateau(time, onset, duration)
        else:
            degrees = rng.uniform(2.5, 4) if label == "small nod" else rng.uniform(10, 16)
            script = [ScriptedEvent(label.split()[-1], onset, duration, degrees, 2)]
            pose += synthesize_motion(script, time)[0]
        if label != "small nod":
            reference.append(Event(float(onset), duration, str(label), 0, 1.0))
    write_table(path, time, pose)
    write_coding(path.with_suffix(".tsv"), reference)
    return Events(reference)


def write_sentence(path, seed):
    """Write a 3 s table and its coding. Odd seeds are questions, with contracted brows."""
    rng = np.random.default_rng(seed)
    time = np.arange(3 * FRAME_RATE) / FRAME_RATE
    noise = rng.normal(0, 0.2, (len(time), 68, 2)) + rng.normal(0, 1, (68, 2))
    points, reference = FACE_POINTS + noise @ (1, 1j), []
    if seed % 2:
        reference.append(Event(round(rng.uniform(0.2, 0.6), 2), 2.0, "wh_question", 0, 1.0))
        points[:, 21] += (
            0.2 * (FACE_POINTS[22] - FACE_POINTS[21]) * make_plateau(time, reference[0].onset, 2.0)
        )
    write_table(path, time, rng.normal(0, 0.08, (len(time), 3)), points)
    write_coding(path.with_suffix(".tsv"), reference)
    return Events(reference)


def compute_f1(predicted, reference, label):
    predicted, reference = predicted.of_kind(label), reference.of_kind(label)
    return 2 * len(match_events(predicted, reference)) / (len(predicted) + len(reference))
