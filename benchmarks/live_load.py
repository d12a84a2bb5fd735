"""Measure the CPU load of `mien live`: python benchmarks/live_load.py VIDEO.

The video plays in real time until SIGINT is sent. The load is the process's CPU time, including
start-up, decoding and saving, divided by its wall time.
"""

import argparse
import json
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("video", type=Path)
parser.add_argument("--seconds", type=float, default=60)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as output_directory:
    command = [sys.executable, "-m", "mien", "live", arguments.video, "-o", output_directory]
    start_time, process = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.PIPE)
    try:
        process.communicate(timeout=arguments.seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        process.communicate()
    seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
    summary = json.loads(next(Path(output_directory).glob("*/summary.json")).read_text())
print("{width}x{height}: {frames} frames, {dropped_frames} dropped".format(**summary))
print(f"{(usage.ru_utime + usage.ru_stime) / seconds:.1%} of one core over {seconds:.0f} s")
