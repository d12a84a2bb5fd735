"""Score live events against offline events, and measure their latency.

    python benchmarks/live_events.py DATA

Every frame of the blink and synthetic gesture clips is processed as fast as it decodes. Latency is
the time from an event's offline end to the frame that reports it, plus that frame's CPU time.
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from event_matching import (
    EVENT_TYPES_BY_SET,
    compute_f1,
    count_matches,
    extract_spans,
    is_match,
    list_clips,
    read_reference_spans,
)

import mien
from mien.media.frame import Frame
from mien.media.video import Video

SLOW_GESTURE_CLIPS = {"nodding.mp4": "nod", "shaking.mp4": "shake"}


class LiveRun(NamedTuple):
    """The report time of each live item, and the offline events of the same tracks."""

    event_times: dict[mien.Event, float]
    begun_times: dict[mien.Begun, float]
    offline_events: mien.Events
    end_time: float


def run_live(path: Path) -> LiveRun:
    arrival_time, event_times, begun_times = 0.0, {}, {}

    def read_frames(video: Video) -> Iterator[Frame]:
        nonlocal arrival_time
        for frame in video:
            arrival_time = time.thread_time()
            yield frame

    with Video(path) as video:
        watch = mien.watch(read_frames(video), record=True, begun=True)
        for item in watch:
            report_times = begun_times if isinstance(item, mien.Begun) else event_times
            report_times[item] = watch.time + time.thread_time() - arrival_time
    return LiveRun(event_times, begun_times, mien.find_events(watch.result().tracks), watch.time)


def compute_latencies(run: LiveRun, event_type: str) -> Iterator[float]:
    offline_spans = extract_spans(run.offline_events.table, event_type)
    for event, report_time in run.event_times.items():
        live_span = event.onset, event.end
        end_times = [span[1] for span in offline_spans if is_match(event_type, live_span, span)]
        if event.trial_type == event_type and end_times:
            yield min((report_time - end_time for end_time in end_times), key=abs)


def print_scores(data_directory: Path) -> None:
    offline_counts, live_counts = defaultdict(Counter), defaultdict(Counter)
    latencies = defaultdict(list)
    for name, event_types in EVENT_TYPES_BY_SET.items():
        for clip in list_clips(data_directory / "eval" / name):
            run = run_live(clip)
            live_events = mien.Events(run.event_times)
            counts_and_events = (offline_counts, run.offline_events), (live_counts, live_events)
            for event_type in event_types:
                reference = read_reference_spans(clip, event_type)
                for counts, events in counts_and_events:
                    predicted = extract_spans(events.table, event_type)
                    counts[event_type] += count_matches(
                        event_type, predicted, reference, run.end_time
                    )
                latencies[event_type] += compute_latencies(run, event_type)
    print("| | F1 offline | F1 live | Latency, ms: median | 95% | Maximum |")
    print("|---|---|---|---|---|---|")
    for event_type, values in latencies.items():
        cells = [
            f"{compute_f1(counts[event_type]):.3f}" for counts in (offline_counts, live_counts)
        ]
        cells += [f"{1000 * value:.0f}" for value in np.quantile(values, (0.5, 0.95, 1))]
        print(f"| {event_type} | {' | '.join(cells)} |")


def print_begun_latencies(data_directory: Path) -> None:
    for name, event_type in SLOW_GESTURE_CLIPS.items():
        run = run_live(data_directory / "clips" / name)
        times = [run.begun_times[item] for item in run.begun_times if item.trial_type == event_type]
        for event in run.offline_events.of_kind(event_type):
            delays = np.subtract(times, event.onset)
            latency = min(delays[delays > 0], default=np.nan)
            timing = f"begun after {latency:.2f} s; a cycle is {1 / event.frequency:.2f} s"
            print(f"{name} at {event.onset:.1f} s: {timing}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    print_begun_latencies(arguments.data)
    print_scores(arguments.data)
