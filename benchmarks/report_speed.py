"""Time the report and `mien review` on a two-hour recording with 5,000 events, in Chromium.

    python benchmarks/report_speed.py VIDEO [--hours 2]

The video's tracks are repeated to fill the time. Needs `chromium` on PATH, and Linux for the
server's memory.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright

import mien
from mien.visualization.report import encode_tracks, write_report

EVENTS_PER_HOUR = 2500
EDIT_COUNT = 20
OPEN_SCRIPT = """async () => {
  while (!window.viewer) await new Promise((resolve) => setTimeout(resolve, 10));
  await new Promise(requestAnimationFrame);
  return performance.now();
}"""
# The time from the key press to the response, which is sent once events.tsv is on disk.
EDIT_SCRIPT = """async () => {
  const startTime = performance.now();
  viewer.editor.judge("rejected");
  viewer.player.pause();
  do await new Promise((resolve) => setTimeout(resolve, 300));
  while (viewer.editor.store.waiting.length);
  const requests = performance.getEntriesByType("resource");
  return requests.findLast(({ name }) => name.includes("/edit?")).responseStart - startTime;
}"""


def repeat_result(result: mien.Analysis, hours: float) -> mien.Analysis:
    """Repeat the tracks of `result` to last `hours`, with evenly spaced blinks."""
    tracks, summary, seconds = result.tracks, result.summary, 3600 * hours
    period = summary["end"] * summary["frames"] / (summary["frames"] - 1)
    row_count = round(seconds / period) * len(tracks)
    repeat_indices, rows = np.divmod(np.arange(row_count), len(tracks))
    tiled = tracks[rows]
    tiled = replace(tiled, time=tiled.time + period * repeat_indices)
    tiled = replace(tiled, frame=tiled.frame + summary["frames"] * repeat_indices)
    event_count = round(EVENTS_PER_HOUR * hours)
    onsets = np.linspace(0, tiled.time[-1] - 1, event_count).round(2).tolist()
    events = mien.Events(mien.Event(onset, 0.2, "blink", 0, 0.5 + onset % 0.49) for onset in onsets)
    extent = {"end": float(tiled.time[-1]), "frames": int(tiled.frame[-1]) + 1}
    return replace(result, tracks=tiled, events=events, summary=summary | extent)


def measure_report_cost(video: Path, directory: Path) -> mien.Analysis:
    """Compare the CPU time of writing the report with that of the analysis."""
    start_time = time.process_time()
    result = mien.analyze(video)
    analysis_end = time.process_time()
    summary = result.summary_record
    lines = encode_tracks(result.tracks, summary)
    write_report(lines, result.events, summary, video, directory / "page", directory)
    fraction = (time.process_time() - analysis_end) / (analysis_end - start_time)
    print(f"writing report.html takes {fraction:.1%} of the analysis")
    return result


def measure_open_time(page: Page, address: str) -> float:
    """Return the time from navigation to the first rendered frame, in seconds."""
    page.goto(address, wait_until="commit")
    return page.evaluate(OPEN_SCRIPT) / 1000


def print_review_times(page: Page, directory: Path) -> None:
    """Open a review, reject some events, and wait for the derived files."""
    command = [sys.executable, "-m", "mien", "review", directory, "--no-browser"]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            print(f"mien review starts in {time.perf_counter() - start_time:.2f} s")
            print(f"its page opens in {measure_open_time(page, address):.2f} s")
            page.keyboard.press("j")
            times = [page.evaluate(EDIT_SCRIPT) for _ in range(EDIT_COUNT)]
            median, maximum = statistics.median(times), max(times)
            print(f"an edit is on disk in {median:.0f} ms (median); at most {maximum:.0f} ms")
            time.sleep(8)
            status = Path(f"/proc/{server.pid}/status").read_text()
            kilobytes = int(re.search(r"VmHWM:\s+(\d+)", status)[1])
            print(f"the server's peak memory is {kilobytes / 1000:.0f} MB")
        finally:
            server.terminate()


def main() -> None:
    """Print each figure."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("video", type=Path)
    parser.add_argument("--hours", type=float, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, sync_playwright() as playwright:
        result = measure_report_cost(arguments.video, Path(root))
        directory = Path(root, "result")
        repeat_result(result, arguments.hours).save(directory)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, report = browser.new_page(), directory / "report.html"
        seconds = measure_open_time(page, report.as_uri())
        print(f"report.html is {report.stat().st_size / 1e6:.1f} MB, and opens in {seconds:.2f} s")
        print_review_times(page, directory)


if __name__ == "__main__":
    main()
