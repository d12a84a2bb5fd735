"""The labelled video sets, and the matching of predicted events to reference events."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

type Span = tuple[float, float]  # onset and end, in seconds
EVENT_TYPES_BY_SET = {"blinks": ("blink",), "gestures-planted": ("nod", "shake")}
TOLERANCE_SECONDS = 0.1
MAX_BLINK_SECONDS = 1.0
MIN_IOU = 0.2


def list_clips(directory: Path) -> list[Path]:
    """Return the paths of the videos in `directory`."""
    return sorted(path for path in directory.iterdir() if path.suffix in (".avi", ".mp4", ".webm"))


def extract_spans(table: pd.DataFrame, event_type: str) -> list[Span]:
    """Return the span of each event of `event_type` in `table`."""
    events = table[table.trial_type == event_type]
    return [(row.onset, row.onset + row.duration) for row in events.itertuples()]


def read_reference_spans(clip: Path, event_type: str) -> list[Span]:
    """Return the reference spans of `event_type`, from the `.tsv` file beside `clip`."""
    return extract_spans(pd.read_csv(clip.with_suffix(".tsv"), sep="\t"), event_type)


def is_match(event_type: str, predicted: Span, reference: Span) -> bool:
    """Return whether two spans match: blinks by midpoint, and other types by `MIN_IOU`."""
    (onset, end), (reference_onset, reference_end) = predicted, reference
    if event_type == "blink":
        earliest, latest = reference_onset - TOLERANCE_SECONDS, reference_end + TOLERANCE_SECONDS
        return earliest <= (onset + end) / 2 <= latest and end - onset <= MAX_BLINK_SECONDS
    intersection = min(end, reference_end) - max(onset, reference_onset)
    union = max(end, reference_end) - min(onset, reference_onset)
    return intersection >= MIN_IOU * union


def count_matches(
    event_type: str, predicted: Sequence[Span], reference: Sequence[Span], end_time: float
) -> Counter[str]:
    """Count hits, false events and misses. Blinks truncated by a clip's ends are unlabelled."""
    unmatched, counts = list(reference), Counter[str]()
    for span in predicted:
        is_interior = TOLERANCE_SECONDS <= span[0] <= span[1] <= end_time - TOLERANCE_SECONDS
        if hits := [candidate for candidate in unmatched if is_match(event_type, span, candidate)]:
            unmatched.remove(hits[0])
            counts["hits"] += 1
        elif event_type != "blink" or is_interior:
            counts["false"] += 1
    return counts + Counter(missed=len(unmatched))


def compute_f1(counts: Counter[str]) -> float:
    """Return the F1 score of `counts`."""
    return 2 * counts["hits"] / (2 * counts["hits"] + counts["false"] + counts["missed"])
