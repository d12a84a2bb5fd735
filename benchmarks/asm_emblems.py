"""ROC curves and F1 of both sets of rules (Fig. 13): python benchmarks/asm_emblems.py DATA.

A frame is positive inside a labelled event. Its score is that of the predicted event that covers
it, or 0, so a curve sweeps `--min-score`. Blinks also get a curve from each frame's openness, and
one from its dip: its distance below the running median of 2 s, smoothed over 50 ms.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
from asm_common import parse_arguments, save_figure
from event_matching import (
    EVENT_TYPES_BY_SET,
    compute_f1,
    count_matches,
    extract_spans,
    list_clips,
    read_reference_spans,
)
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d, median_filter
from sklearn.metrics import auc, roc_curve

import mien
from mien.core.settings import CHOICES
from mien.events.eyes import combine_openness

LINE_STYLES = {"events": "-", "openness": ":", "dip": "--"}
COLORS = {"mien": "C0", "paper": "C1"}
# By the suffix of a ZJU clip's name.
GLASSES = {"FNN": "no glasses", "UNN": "no glasses", "FTN": "thin rims", "FBN": "black rims"}


def rasterize_intervals(
    time: np.ndarray, intervals: Iterable[tuple[float, float, float]]
) -> np.ndarray:
    """Give each frame the highest score of the (onset, end, score) intervals that cover it."""
    scores = np.zeros(len(time))
    for onset, end, score in sorted(intervals, key=lambda span: span[2]):
        scores[(onset <= time) & (time < end)] = score
    return scores


def compute_frame_scores(tracks: mien.Tracks, rules: str, event_type: str) -> dict[str, np.ndarray]:
    """Return the frame scores of each scoring method, for `event_type`."""
    time, candidates = tracks.time, mien.find_events(tracks, 0, rules).of_kind(event_type)
    intervals = ((event.onset, event.end, event.score) for event in candidates)
    scores = {"events": rasterize_intervals(time, intervals)}
    if event_type == "blink":
        rate = len(time) / np.ptp(time)
        closure = -np.nan_to_num(combine_openness(tracks), nan=1)
        dip = closure - median_filter(closure, round(2 * rate))
        scores |= {"openness": closure, "dip": gaussian_filter1d(dip, 0.05 * rate)}
    return scores


def draw_curves(frames: dict[tuple[str, str, str], list]) -> Figure:
    """Print and draw a curve for each (event type, rules, method), from (labels, scores) pairs."""
    figure = Figure((9, 2.7))
    panels = dict(zip(("blink", "nod", "shake"), figure.subplots(1, 3, sharey=True), strict=True))
    for (event_type, rules, method), pairs in frames.items():
        false_rate, true_rate, _ = roc_curve(*np.hstack(pairs))
        print(f"{event_type}, {rules}, {method}: area {auc(false_rate, true_rate):.3f}")
        style = COLORS[rules] + LINE_STYLES[method]
        panels[event_type].plot(false_rate, true_rate, style, label=f"{rules}, {method}")
        panels[event_type].set(title=event_type, xlabel="false positive rate")
    panels["blink"].set_ylabel("true positive rate")
    panels["blink"].legend(frameon=False)
    return figure


def main() -> None:
    """Print the F1 and the ROC areas."""
    arguments = parse_arguments(__doc__)
    clip_types = {
        clip: EVENT_TYPES_BY_SET[name]
        for name in EVENT_TYPES_BY_SET
        for clip in list_clips(arguments.data / "eval" / name)
    }
    frames, counts = defaultdict(list), defaultdict(Counter)
    for rules in CHOICES["rules"]:
        for clip, event_types in clip_types.items():
            result = mien.analyze(clip, method="asm", rules=rules, largest=True)
            time = result.tracks.time
            for event_type in event_types:
                reference = read_reference_spans(clip, event_type)
                is_positive = rasterize_intervals(time, ((*span, 1) for span in reference))
                scores_by_method = compute_frame_scores(result.tracks, rules, event_type)
                for method, scores in scores_by_method.items():
                    frames[event_type, rules, method].append((is_positive, scores))
                predicted = extract_spans(result.events.table, event_type)
                outcomes = count_matches(event_type, predicted, reference, time[-1])
                counts[rules, event_type] += outcomes
                if glasses := GLASSES.get(clip.stem[-3:]):
                    counts[rules, f"{event_type} with {glasses}"] += outcomes
    for (rules, event_type), outcomes in counts.items():
        print(f"{rules} {event_type}: F1 {compute_f1(outcomes):.3f} {dict(outcomes)}")
    save_figure(draw_curves(frames), arguments.figures, "roc")


if __name__ == "__main__":
    main()
