"""Score saved results of real video: python benchmarks/real_video.py LABELS RESULTS.

Both directories hold `talk/` and `families/`. docs/benchmarks/accuracy.md describes the label files
and the metrics. No video is tracked.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import Scores, compute_event_mask, read_events
from scipy.optimize import linear_sum_assignment

NOD_LABELS = "Single Nod (Down)", "Repeated Nods (Down)"
SHAKE_LABEL, STILL_LABEL = "Shake (repeated)", "Neutral/still"
AWAY_LABELS = "Towards object", "Towards audience", "Down", "Up", "Siedeways"  # sic
# By event type: the label column, and whether each of its labels is positive. Others are ignored.
SHOT_LABELS = {
    "nod": ("head", dict.fromkeys(NOD_LABELS, True) | {SHAKE_LABEL: False, STILL_LABEL: False}),
    "shake": ("head", dict.fromkeys((*NOD_LABELS, STILL_LABEL), False) | {SHAKE_LABEL: True}),
    "smile": ("face", {"smile": True, "laughter": True, "neutral": False, "scowl": False}),
    "brow_raise": ("brows", {"raising": True, "neutral/normal": False, "frowning": False}),
    "frown": ("brows", {"frowning": True, "neutral/normal": False, "raising": False}),
    "look_away": ("gaze", dict.fromkeys(AWAY_LABELS, True) | {"Towards interlocutor": False}),
}
FRAME_LABELS = {
    "smile": ("smile", {"yes": True, "no": False}),
    "look_at_person": ("look", {"partner": True, "camera": False, "other": False}),
    "look_at_camera": ("look", {"camera": True, "partner": False, "other": False}),
}
# The fraction of a shot's frames that events must cover.
MIN_COVERAGE = dict.fromkeys(SHOT_LABELS, 0.05) | {"smile": 0.1, "frown": 0.1, "look_away": 0.3}
CUT_MARGIN_SECONDS = 0.15
FAMILIES_WIDTH_PIXELS, MAX_NOSE_OFFSET_PIXELS = 640, 96


def read_faces(result_directory: Path) -> pd.DataFrame:
    """Return each row's `time`, `face_id`, `nose_x` and squared brow-to-chin distance `size`."""
    columns = ["time", "face_id", "x_8", "y_8", "x_27", "y_27", "x_30"]
    tracks = pd.read_csv(result_directory / "tracks.csv", usecols=columns)
    size = np.hypot(tracks.x_8 - tracks.x_27, tracks.y_8 - tracks.y_27) ** 2
    return tracks[["time", "face_id"]].assign(nose_x=tracks.x_30, size=size)


def compute_balanced_accuracy(predicted: pd.Series, expected: pd.Series) -> float:
    """Return the mean recall of both classes. Rows where `expected` is NaN are ignored."""
    return (predicted == expected).groupby(expected).mean().mean()


def label_shot_frames(shots_path: Path, result_directory: Path) -> Iterator[pd.DataFrame]:
    """Yield a table per shot: its labels, and the largest face's events, in each frame."""
    faces, events = read_faces(result_directory), read_events(result_directory)
    utterances = pd.read_csv(shots_path.with_name(f"{result_directory.name}.tsv"), sep="\t")
    for index, shot in pd.read_csv(shots_path, sep="\t").iterrows():
        start, end = shot.onset, shot.onset + shot.duration
        rows = faces[faces.time.between(start + CUT_MARGIN_SECONDS, end - CUT_MARGIN_SECONDS)]
        times, tracked = rows.time.unique(), rows.dropna()
        face_id = np.nan if tracked.empty else tracked.groupby("face_id")["size"].sum().idxmax()
        frames = pd.DataFrame({**shot, "time": times, "video": shots_path.name, "shot": index})
        frames["face_id"] = face_id
        frames["is_tracked"] = np.isin(times, tracked.time[tracked.face_id == face_id])
        frames["has_utterance"] = compute_event_mask(
            utterances[utterances.person == shot.person], times
        )
        for event_type in (*SHOT_LABELS, "speaking"):
            is_selected = (events.face_id == face_id) & (events.trial_type == event_type)
            frames[event_type] = compute_event_mask(events[is_selected], times)
        yield frames


def score_talk(label_directory: Path, results_directory: Path) -> Scores:
    frames = pd.concat(
        table
        for path in sorted(label_directory.glob("*.shots.tsv"))
        for table in label_shot_frames(path, results_directory / path.name.split(".")[0])
    ).reset_index()
    by_shot = frames.groupby(["video", "shot"])
    shots = by_shot.first()
    for event_type, (column, is_positive) in SHOT_LABELS.items():
        is_detected = by_shot[event_type].mean() >= MIN_COVERAGE[event_type]
        yield event_type, compute_balanced_accuracy(is_detected, shots[column].map(is_positive))
    yield "speaking", compute_balanced_accuracy(frames.speaking, frames.has_utterance)
    yield "face tracked", frames.is_tracked.mean()
    matched_count = 0
    for _, video_shots in shots.groupby("video"):
        counts = pd.crosstab(video_shots.person, video_shots.face_id).to_numpy()
        matched_count += counts[linear_sum_assignment(-counts)].sum()
    yield "right person", matched_count / len(shots)


def score_families(label_directory: Path, results_directory: Path) -> Scores:
    labels = pd.read_csv(label_directory / "labels.tsv", sep="\t")
    labels["is_tracked"] = False
    detected = pd.DataFrame(False, labels.index, list(FRAME_LABELS))
    shake_count = 0
    for clip, clip_labels in labels.groupby("clip"):
        faces, events = read_faces(results_directory / clip), read_events(results_directory / clip)
        shake_count += (events.trial_type == "shake").sum()
        for label in clip_labels.itertuples():
            time_offsets = (faces.time - label.time).abs()
            rows = faces[time_offsets == time_offsets.min()]
            offsets = (rows.nose_x - label.x * FAMILIES_WIDTH_PIXELS).abs()
            if offsets.min() <= MAX_NOSE_OFFSET_PIXELS:
                face_id = rows.face_id[offsets.idxmin()]
                labels.loc[label.Index, "is_tracked"] = True
                for event_type in FRAME_LABELS:
                    is_selected = (events.face_id == face_id) & (events.trial_type == event_type)
                    mask = compute_event_mask(events[is_selected], np.array([label.time]))
                    detected.loc[label.Index, event_type] = mask.item()
    for event_type, (column, is_positive) in FRAME_LABELS.items():
        expected = labels[column].map(is_positive)
        yield event_type, compute_balanced_accuracy(detected[event_type], expected)
    yield "face tracked", labels.is_tracked[labels.smile != "hidden"].mean()
    yield "shake count", shake_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("results", type=Path)
    arguments = parser.parse_args()
    for set_name, score_set in {"talk": score_talk, "families": score_families}.items():
        for name, score in score_set(arguments.labels / set_name, arguments.results / set_name):
            print(f"{set_name} {name}: {score:.3f}", flush=True)


if __name__ == "__main__":
    main()
