"""What a study stores about how it is reviewed: its sample, and who codes from no events."""

import math
from collections.abc import Sequence
from operator import attrgetter, itemgetter
from pathlib import Path

import msgspec

from mien.annotation import sampling
from mien.annotation.sampling import Sample, SampleDesign, SampledInterval
from mien.core.errors import MienError, check_format_version, report_read_errors
from mien.core.intervals import Interval
from mien.core.summary import Summary
from mien.io.files import report_write_errors, write_file_atomically
from mien.storage.snapshot import Snapshot, read_snapshot

SAMPLE_FILE = "sample.json"
BLANK_CODER_FILE = "blank-coder-{name}.txt"  # one for each coder, so that synced copies merge
ANCHOR_STRIDE = 7  # keeps the first, the middle and the last of a face's anchors


def read_sample(directory: Path, summary: Summary) -> Sample | None:
    """Return the sample in the result `directory`, if there is one of this recording."""
    if not (path := directory / SAMPLE_FILE).exists():
        return None
    with report_read_errors(path):
        content = path.read_bytes()
    try:
        sample = msgspec.json.decode(content, type=Sample)
    except (msgspec.DecodeError, UnicodeError, MienError) as error:
        raise MienError(f"{path}: is damaged ({error}); restore it, or delete it") from error
    check_format_version(path, sample.format_version, sampling.FORMAT_VERSION)
    return sample if sample.recording == summary.recording_key else None


def read_sampled_intervals(snapshot: Snapshot) -> list[Interval]:
    """Return a result's sampled intervals, with the face ids of `snapshot`."""
    if not (sample := read_sample(snapshot.directory, snapshot.summary)):
        return []
    locator, detections = snapshot.view.locator, snapshot.detections
    return sampling.locate_intervals(sample, locator, detections.has_tracks_of)


def draw_sample(summaries: dict[Path, Summary], design: SampleDesign) -> None:
    """Store a sample in the result directories of `summaries`. A stored one is only extended."""
    stored = {path: read_sample(path, summary) for path, summary in summaries.items()}
    if all(sample and sample.design == design for sample in stored.values()):
        return
    intervals = {path: [*sample.intervals] if sample else [] for path, sample in stored.items()}
    for directory, sample in stored.items():
        if sample:
            _require_extension(directory, sample.design, design)
    candidates, stored_count = [], 0
    for directory in summaries:
        snapshot = read_snapshot(directory)
        stored_intervals = read_sampled_intervals(snapshot)
        stored_count += len(stored_intervals)
        ranked = _list_candidates(snapshot, design, stored_intervals)
        candidates += [(priority, directory, interval) for priority, interval in ranked]
    if not (population_size := len(candidates) + stored_count):
        raise MienError("no sample can be drawn, because no face is tracked in these results")
    added_count = max(math.ceil(design.percent * population_size / 100) - stored_count, 0)
    for _, directory, interval in sorted(candidates, key=itemgetter(0))[:added_count]:
        intervals[directory].append(interval)
    for directory, summary in summaries.items():
        ordered = sorted(intervals[directory], key=attrgetter("start"))
        sample = Sample(sampling.FORMAT_VERSION, summary.recording_key, design, ordered)
        _write_file(directory / SAMPLE_FILE, msgspec.json.encode(sample) + b"\n")


def _require_extension(directory: Path, stored: SampleDesign, design: SampleDesign) -> None:
    is_same_order = (stored.seconds, stored.seed) == (design.seconds, design.seed)
    if is_same_order and stored.percent <= design.percent:
        return
    options = (
        f"--sample {stored.percent:g} --sample-seconds {stored.seconds:g} --seed {stored.seed}"
    )
    advice = f"pass those or a larger percentage, or delete {SAMPLE_FILE} in each result"
    raise MienError(f"{directory}: has a sample that was drawn with {options}; {advice}")


def _list_candidates(
    snapshot: Snapshot, design: SampleDesign, excluded: Sequence[Interval]
) -> list[tuple[float, SampledInterval]]:
    """Return the priority and the stored form of each interval that overlaps none of `excluded`."""

    def get_cell(interval: Interval) -> tuple[int | None, float]:
        return interval.face_id, (interval.start + interval.end) / 2 // design.seconds

    summary, locator, candidates = snapshot.summary, snapshot.view.locator, []
    seed, excluded_cells = f"{design.seed} {summary.recording_key}", {*map(get_cell, excluded)}
    for face_id in snapshot.view.tracks.face_ids:
        ranked = sampling.rank_intervals(
            locator, face_id, summary.frame_duration, design.seconds, seed
        )
        for priority, interval in ranked:
            if get_cell(interval) not in excluded_cells:
                start, end = interval.start, interval.end
                anchors = locator.sample_anchors(face_id, start, end)[::ANCHOR_STRIDE]
                stored = SampledInterval(start, end, anchors, snapshot.detections.key)
                candidates.append((priority, stored))
    return candidates


def store_blank_coder(root: Path, name: str) -> None:
    """Record that the coder `name` starts from no events in every result at or under `root`."""
    if not (path := _get_blank_coder_path(root, name)).exists():
        text = f"While this file exists, mien review starts {name} from no events.\n"
        _write_file(path, text.encode())


def is_blank_coder(directory: Path, name: str) -> bool:
    """Return whether the coder `name` starts from no events in the result `directory`."""
    return any(_get_blank_coder_path(root, name).exists() for root in (directory, directory.parent))


def _get_blank_coder_path(root: Path, name: str) -> Path:
    return root / BLANK_CODER_FILE.format(name=name.casefold())


def _write_file(path: Path, content: bytes) -> None:
    with report_write_errors(path.parent), write_file_atomically(path, True) as temporary_path:
        temporary_path.write_bytes(content)
