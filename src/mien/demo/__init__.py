"""A short clip with known gestures, rendered from a public-domain portrait."""

from pathlib import Path

import numpy as np

from mien.demo.puppet import Puppet, portrait
from mien.demo.scripts import ScriptedEvent, render_script
from mien.media.writing import write_video
from mien.pipeline.analysis import analyze
from mien.storage.analysis import Analysis
from mien.storage.manifest import write_directory_atomically

SECONDS, RATE = 22, 30
SCRIPT = (
    ScriptedEvent("blink", 0.8, 0.3),
    ScriptedEvent("nod", 1.8, 1.2, degrees=9, cycles=2),
    ScriptedEvent("blink", 3.8, 0.25),
    ScriptedEvent("shake", 4.8, 1.5, degrees=16, cycles=2),
    ScriptedEvent("tilt", 7.2, 1.6, degrees=12),
    ScriptedEvent("blink", 9.3, 0.35),
    ScriptedEvent("nod", 10.3, 0.75, degrees=3, cycles=3),
)
EXPRESSIONS = (
    ScriptedEvent("brow_raise", 11.8, 1.2),
    ScriptedEvent("smile", 13.7, 1.6),
    ScriptedEvent("frown", 19.8, 1.4),
)
LOOKS = (
    ScriptedEvent("look_at_camera", 0, 16),
    ScriptedEvent("look_away", 16, 3, degrees=20),
    ScriptedEvent("turn", 16, 0.5),
    ScriptedEvent("turn", 18.5, 0.5),
    ScriptedEvent("look_at_camera", 19, 3),
)
ALL_EVENTS = SCRIPT + EXPRESSIONS + LOOKS


def write_demo_clip(path: Path) -> None:
    """Render `ALL_EVENTS` as an MP4."""
    time = np.arange(SECONDS * RATE) / RATE
    write_video(path, render_script(Puppet(portrait()), ALL_EVENTS, time), RATE)


def run_demo(output: Path, overwrite: bool = False) -> tuple[Analysis, Path]:
    """Write and analyze `output/demo.mp4`. Return the analysis and its directory."""
    with write_directory_atomically(output, overwrite, command="demo") as staging_directory:
        write_demo_clip(staging_directory / "demo.mp4")
    result = analyze(output / "demo.mp4")
    result.save(output / "demo", exports="overlay", overwrite=overwrite)
    return result, output / "demo"
