"""Score mien on the labelled evaluation sets: python benchmarks/accuracy.py DATA [PART...].

With `--peer COMMAND`, that command is scored instead of mien; see `benchmarks/peers`.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from event_matching import (
    compute_f1,
    count_matches,
    extract_spans,
    list_clips,
    read_reference_spans,
)

import mien
from mien.core import ibug
from mien.core.pose import convert_gaze_to_vector

type Scores = Iterator[tuple[str, float]]
POINT_COLUMNS = [f"{axis}_{index}" for index in range(ibug.POINT_COUNT) for axis in "xy"]
GAZE_COLUMNS = ["gaze_pitch", "gaze_yaw"]
FACE_EVENT_TYPES = "blink", "brow_raise", "smile", "speaking"
SEAT_BOUNDARY_X = 360  # pixels; in the speech clips, one person sits on each side of it
MISSING_GAZE_DEGREES = 20  # the error of an image without a gaze
MAX_LANDMARK_ERROR = 10  # percent of the eye span; also the error of an undetected face


@dataclass(frozen=True)
class Analyzer:
    """The system to score: `peer_command` if it is given, or else mien with `method`."""

    method: str
    peer_command: list[str] | None
    temporary_directory: Path

    def analyze_recordings(self, paths: list[Path], *peer_options: str) -> dict[Path, Path]:
        """Return the result directory of each of `paths`."""
        output_directory = Path(tempfile.mkdtemp(dir=self.temporary_directory))
        command = [sys.executable, "-m", "mien", "analyze", "--method", self.method]
        if self.peer_command:
            command = [*self.peer_command, "analyze", *peer_options]
        subprocess.run([*command, *paths, "-o", output_directory], check=True, capture_output=True)
        return {path: output_directory / path.stem for path in paths}

    def detect_events(self, paths: list[Path], *peer_options: str) -> dict[Path, pd.DataFrame]:
        """Return the events in each of the track tables `paths`, rounded as in `events.tsv`."""
        if self.peer_command:
            results = self.analyze_recordings(paths, *peer_options)
            return {path: read_events(directory) for path, directory in results.items()}
        # Saving a result would take longer than analyzing these small tables.
        with warnings.catch_warnings(action="ignore", category=mien.MienWarning):
            return {path: mien.analyze(path).events.table.round(4) for path in paths}

    def detect_faces(self, image_paths: list[Path]) -> pd.DataFrame:
        """Return a row for each detected face, with each image's most confident face first."""
        if self.peer_command:
            csv_path = self.temporary_directory / "stills.csv"
            subprocess.run([*self.peer_command, "stills", *image_paths, "-o", csv_path], check=True)
            return pd.read_csv(csv_path, dtype={"name": str})
        rows = []
        for path in image_paths:
            rgb = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
            for face in mien.find_faces(rgb, method=self.method):
                rows.append([path.stem, *face.pose, face.smile, *face.gaze, *face.points.ravel()])
        columns = ["name", "pitch", "yaw", "roll", "smile", *GAZE_COLUMNS, *POINT_COLUMNS]
        return pd.DataFrame(rows, columns=columns)


def read_events(result_directory: Path) -> pd.DataFrame:
    return pd.read_csv(result_directory / "events.tsv", sep="\t")


def read_tracks(result_directory: Path) -> pd.DataFrame:
    return pd.read_csv(result_directory / "tracks.csv")


def get_points(table: pd.DataFrame) -> np.ndarray:
    return table[POINT_COLUMNS].to_numpy(float).reshape(-1, ibug.POINT_COUNT, 2)


def compute_event_f1(results: dict[Path, Path], *event_types: str) -> float:
    counts = Counter[str]()
    for (path, directory), event_type in product(results.items(), event_types):
        end_time = read_tracks(directory).time.max() if event_type == "blink" else np.inf
        predicted = extract_spans(read_events(directory), event_type)
        reference = read_reference_spans(path, event_type)
        counts += count_matches(event_type, predicted, reference, end_time)
    return compute_f1(counts)


def compute_table_f1(events_by_path: dict[Path, pd.DataFrame], event_type: str) -> float:
    counts = Counter[str]()
    for path, events in events_by_path.items():
        predicted, reference = (
            extract_spans(events, event_type),
            read_reference_spans(path, event_type),
        )
        counts += count_matches(event_type, predicted, reference, np.inf)
    return compute_f1(counts)


def count_events(result_directories: Iterable[Path], event_types: tuple[str, ...]) -> int:
    tables = map(read_events, result_directories)
    return sum(events.trial_type.isin(event_types).sum() for events in tables)


def compute_mask_f1(predicted: np.ndarray, reference: np.ndarray) -> float:
    return 2 * np.sum(predicted & reference) / (np.sum(predicted) + np.sum(reference))


def compute_event_mask(events: pd.DataFrame, times: np.ndarray, margin: float = 0) -> np.ndarray:
    """Return whether each of `times` is within `margin` seconds of an event."""
    elapsed = times[:, None] - events.onset.to_numpy()
    return ((elapsed >= -margin) & (elapsed < events.duration.to_numpy() + margin)).any(1)


def compute_eye_span(points: np.ndarray) -> float:
    return float(np.nanmedian(np.linalg.norm(points[..., 36, :] - points[..., 45, :], axis=-1)))


def score_landmarks(analyzer: Analyzer, data_directory: Path) -> Scores:
    image_paths = sorted((data_directory / "landmarks/lfpw-test").glob("*.webp"))
    faces, errors = analyzer.detect_faces(image_paths), []
    for path in image_paths:
        reference = np.loadtxt(path.with_suffix(".pts"), skiprows=3, max_rows=ibug.POINT_COUNT) - 1
        distances = np.linalg.norm(get_points(faces[faces.name == path.stem]) - reference, axis=2)
        face_errors = 100 * distances[:, ibug.INNER].mean(1) / compute_eye_span(reference)
        errors.append(min([MAX_LANDMARK_ERROR, *face_errors]))
    yield "landmark error", float(np.mean(errors))


def score_poses(analyzer: Analyzer, data_directory: Path) -> Scores:
    angles = {}
    for path in sorted((data_directory / "poses").glob("*.webp")):
        tilt, pan = map(int, re.findall(r"[+-]\d+", path.stem))
        if abs(tilt) <= 30 and abs(pan) <= 60:
            angles[path] = -tilt, pan
    reference = pd.DataFrame(angles.values(), [path.stem for path in angles], ["pitch", "yaw"])
    predicted = analyzer.detect_faces(list(angles)).drop_duplicates("name").set_index("name")
    errors = predicted[reference.columns] - reference
    person_offsets = errors.groupby(errors.index.str[:8]).transform("median")
    yield "poses found", errors.pitch.notna().mean()
    yield "pose error", float(np.nanmean(np.abs(errors - person_offsets)))


def score_gaze(analyzer: Analyzer, data_directory: Path) -> Scores:
    image_paths = sorted((data_directory / "gaze").glob("*.webp"))
    names = [path.stem for path in image_paths]
    reference = np.array([re.findall(r"[+-]\d+", name)[-2:] for name in names], float)
    faces = analyzer.detect_faces(image_paths).drop_duplicates("name").set_index("name")
    predicted = faces.reindex(index=names, columns=GAZE_COLUMNS).to_numpy(float)
    cosines = (convert_gaze_to_vector(*predicted.T) * convert_gaze_to_vector(*reference.T)).sum(0)
    errors = np.degrees(np.arccos(cosines.clip(-1, 1)))
    yield "gaze error", np.nan_to_num(errors, nan=MISSING_GAZE_DEGREES).mean()


def score_smiles(analyzer: Analyzer, data_directory: Path) -> Scores:
    image_paths = sorted((data_directory / "smiles").glob("*.webp"))
    faces = analyzer.detect_faces(image_paths).drop_duplicates("name").dropna(subset="smile")
    is_correct = (faces.smile >= 0.5) == faces.name.str.startswith("smile")
    yield "smile accuracy", is_correct.sum() / len(image_paths)


def score_blinks(analyzer: Analyzer, data_directory: Path) -> Scores:
    results = analyzer.analyze_recordings(list_clips(data_directory / "blinks"))
    still_results = [directory for path, directory in results.items() if path.match("zju*")]
    yield "blink F1", compute_event_f1(results, "blink")
    yield "gestures in still clips", count_events(still_results, ("nod", "shake"))


def score_gestures(analyzer: Analyzer, data_directory: Path) -> Scores:
    results = analyzer.analyze_recordings(list_clips(data_directory / "gestures-planted"))
    pose_errors, jitters = [], []
    for path, directory in results.items():
        tracks = read_tracks(directory).drop_duplicates("frame").set_index("frame")
        reference = pd.read_csv(path.with_suffix(".pose.csv"), index_col="frame")
        pose_errors.append(np.sqrt((tracks[reference.columns] - reference).var(ddof=0).mean()))
        movements, points = pd.read_csv(path.with_suffix(".tsv"), sep="\t"), get_points(tracks)
        is_at_rest = ~compute_event_mask(movements, tracks.time.to_numpy()[1:-1], margin=0.3)
        second_differences = np.diff(points[:, ibug.INNER], 2, axis=0)[is_at_rest]
        jitter_pixels = np.nanmean(np.linalg.norm(second_differences, axis=2))
        jitters.append(100 * jitter_pixels / compute_eye_span(points))
    for event_type in ("nod", "shake"):
        yield f"planted {event_type} F1", compute_event_f1(results, event_type)
    yield "face events in planted clips", count_events(results.values(), FACE_EVENT_TYPES)
    yield "pose RMS", float(np.mean(pose_errors))
    yield "jitter", float(np.mean(jitters))


def score_side_views(analyzer: Analyzer, data_directory: Path) -> Scores:
    event_types = "blink", "eyes_closed", "nod", "shake", "tilt"
    for view in ("three-quarter", "profile"):
        results = analyzer.analyze_recordings(list_clips(data_directory / view))
        yield f"{view} F1", compute_event_f1(results, *event_types)


def score_series(analyzer: Analyzer, data_directory: Path) -> Scores:
    reference = pd.read_csv(data_directory / "gesture-series/labels.tsv", sep="\t")
    paths = [data_directory / "gesture-series" / name for name in reference.file]
    predicted = []
    for table in analyzer.detect_events(paths).values():
        events = table[table.trial_type.isin(["nod", "shake"])]
        predicted.append(events.trial_type[events.score.idxmax()] if len(events) else "other")
    for label in ("nod", "shake"):
        score = compute_mask_f1(np.array(predicted) == label, reference.label == label)
        yield f"series {label} F1", score


def score_conversations(analyzer: Analyzer, data_directory: Path) -> Scores:
    paths = sorted((data_directory / "conversation").glob("*.csv"))
    events_by_path = analyzer.detect_events(paths, "--swing=1.5")
    for event_type in ("nod", "shake", "up_nod", "turn"):
        yield f"conversation {event_type} F1", compute_table_f1(events_by_path, event_type)


def score_signing(analyzer: Analyzer, data_directory: Path) -> Scores:
    events_by_path = analyzer.detect_events(sorted((data_directory / "signing").glob("*.csv")))
    yield "brow raise F1", compute_table_f1(events_by_path, "brow_raise")


def score_speech(analyzer: Analyzer, data_directory: Path) -> Scores:
    results = analyzer.analyze_recordings(list_clips(data_directory / "speech"))
    predicted_masks, reference_masks = [], []
    for path, directory in results.items():
        tracks = read_tracks(directory)
        predicted = read_events(directory).query("trial_type == 'speaking'")
        is_face_on_right = tracks.groupby("face_id").x_30.median() > SEAT_BOUNDARY_X
        is_on_right = predicted.get("face_id", predicted.onset).map(is_face_on_right)
        reference, times = pd.read_csv(path.with_suffix(".tsv"), sep="\t"), tracks.time.unique()
        for seat in ("left", "right"):
            seat_events = predicted[is_on_right == (seat == "right")]
            predicted_masks.append(compute_event_mask(seat_events, times))
            reference_masks.append(compute_event_mask(reference[reference.seat == seat], times))
    yield "speaking F1", compute_mask_f1(np.hstack(predicted_masks), np.hstack(reference_masks))


def score_tracking(analyzer: Analyzer, data_directory: Path) -> Scores:
    results = analyzer.analyze_recordings(list_clips(data_directory / "tracking"))
    for path, directory in results.items():
        tracks, boxes = read_tracks(directory), pd.read_csv(path.with_suffix(".boxes.csv"))
        x, y = get_points(tracks)[:, ibug.INNER].mean(1).T
        rows = boxes.merge(pd.DataFrame({"frame": tracks.frame, "center_x": x, "center_y": y}))
        is_inside = rows.center_x.between(rows.x, rows.x + rows.w)
        is_inside &= rows.center_y.between(rows.y, rows.y + rows.h)
        yield f"coverage {path.stem}", is_inside.groupby(rows.frame).any().sum() / len(boxes)
        yield f"extra faces {path.stem}", float(np.mean(np.bincount(tracks.frame) > 1))


SCORERS = {
    "landmarks": score_landmarks,
    "poses": score_poses,
    "gaze": score_gaze,
    "smiles": score_smiles,
    "blinks": score_blinks,
    "gestures": score_gestures,
    "sides": score_side_views,
    "speech": score_speech,
    "tracking": score_tracking,
    "series": score_series,
    "conversation": score_conversations,
    "signing": score_signing,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=SCORERS)
    parser.add_argument("--method", default="network")
    parser.add_argument("--peer", type=shlex.split)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        analyzer = Analyzer(arguments.method, arguments.peer, Path(temporary_directory))
        for part in arguments.parts or SCORERS:
            for name, score in SCORERS[part](analyzer, arguments.data / "eval"):
                print(f"{name}: {score:.3f}", flush=True)


if __name__ == "__main__":
    main()
