"""Score event detection under frame corruptions.

Usage: python benchmarks/tracking_robustness.py CLIP_OR_DIRECTORY... [--only CORRUPTION...]

Each clip shows one person, and has a .tsv file of labels beside it. An event of an unlabelled type
counts as false. Corruptions are applied to decoded frames, which are not re-encoded.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import cv2
import numpy as np
from corruptions import CORRUPTIONS, Corruption
from event_matching import compute_f1, count_matches, list_clips, read_reference_spans

import mien
from mien.core.settings import Settings
from mien.core.tracks import compute_positions
from mien.events.eyes import combine_openness
from mien.events.head_motion import has_reliable_pose
from mien.face.detection import create_backend
from mien.media.frame import Frame
from mien.media.video import Video
from mien.tracking.tracker import track_faces

EVENT_TYPES = "blink", "eyes_closed", "nod", "shake", "tilt"


def read_corrupted_frames(clip: Path, corruption: Corruption, seconds: float) -> Iterator[Frame]:
    """Yield the first `seconds` of `clip`, with `corruption` applied."""
    box = None
    with Video(clip) as video:
        for frame in takewhile(lambda frame: frame.time < seconds, video):
            rgb = frame.to_rgb()
            if box is None:
                box = rgb.shape[1] / 2, len(rgb) / 2, len(rgb) / 3
                if faces := mien.find_faces(rgb):
                    box = tuple(compute_positions(faces[0].points[None])[0].tolist())
            yield Frame.from_rgb(corruption(rgb, frame.time, box), frame.index, frame.time)


def count_outcomes(clip: Path, tracks: mien.Tracks) -> Counter[str]:
    """Count one clip's hits, false events, misses, face ids and observed frames."""
    events, end_time = mien.find_events(tracks), float(tracks.time[-1])
    counts = Counter(frames=len(tracks), ids=len(tracks.face_ids))
    for event_type in EVENT_TYPES:
        predicted = [(event.onset, event.end) for event in events.of_kind(event_type)]
        reference = [
            span for span in read_reference_spans(clip, event_type) if span[0] < end_time - 0.3
        ]
        counts += count_matches(event_type, predicted, reference, end_time)
    for tracklet in tracks.stretches():
        counts["head"] += int(has_reliable_pose(tracklet).sum())
        counts["eyes"] += int(np.isfinite(combine_openness(tracklet)).sum())
    return counts


def main() -> None:
    """Print a table with a row for each corruption."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", choices=CORRUPTIONS, default=CORRUPTIONS)
    parser.add_argument("--seconds", type=float, default=30, help="maximum duration per clip")
    parser.add_argument("--method", default=Settings.method)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    videos = [
        clip for path in args.inputs for clip in (list_clips(path) if path.is_dir() else [path])
    ]
    print("| Corruption | F1 | Hits | Missed | False | Head observed | Eyes observed | Ids |")
    for name in args.only:
        total = Counter[str]()
        for clip in videos:
            frames = read_corrupted_frames(clip, CORRUPTIONS[name], args.seconds)
            backend = create_backend(Settings(method=args.method))
            total += count_outcomes(clip, track_faces(frames, backend))
        observed = [f"{total[region] / total['frames']:.0%}" for region in ("head", "eyes")]
        counts = [str(total[outcome]) for outcome in ("hits", "missed", "false")]
        mean_ids = total["ids"] / len(videos)
        cells = [name, f"{compute_f1(total):.2f}", *counts, *observed, f"{mean_ids:.2f}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
