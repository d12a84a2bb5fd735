"""Time every command and its library call: python benchmarks/speed.py DATA WORK [PART...].

The inputs are generated once, in WORK. `--peer COMMAND` adds the peer of `benchmarks/peers`, and
`--mediapipe PYTHON` adds Face Mesh's static mode. `--footage VIDEO...` adds real recordings to the
part `ratios`. Run this on an idle Linux machine.
"""

import argparse
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from speed_inputs import make_inputs

MIEN_COMMAND = [sys.executable, "-m", "mien"]
DECODE_SCRIPT = """import av, sys
video = av.open(sys.argv[1]).streams.video[0]
video.codec_context.thread_type = "AUTO"
for _ in video.container.decode(video): pass"""
EMPTY_APP_SCRIPT = (
    "import typer; app = typer.Typer(); app.callback()(lambda: None); app(['--help'])"
)
TIMEIT_TEMPLATE = """import cv2, timeit; rgb = cv2.imread("still.png")[..., ::-1].copy()
{}; print(min(timeit.repeat(run, number=50)) / 50)"""
FIND_FACES_SETUP = "import mien; run = lambda: mien.find_faces(rgb, small_faces={})"
FACE_MESH_SETUP = """from mediapipe.python.solutions.face_mesh import FaceMesh
mesh = FaceMesh(static_image_mode=True, refine_landmarks=True); run = lambda: mesh.process(rgb)"""
CALL_TEMPLATE = """import mien, time
from pathlib import Path
from mien.appearance import Model, animate, decode, encode, stabilize, write_table
from mien.media.images import ImageSet
out, stem, video, coding = Path("{out}"), "{stem}", "{stem}.mp4", "coding.tsv"
model = lambda: Model.load(out / "m.npz")
start = time.perf_counter(); {call}; print(time.perf_counter() - start)"""
# Each command and its equivalent library call. Later entries read the outputs of earlier ones.
COMMANDS = {
    "analyze {stem}.mp4 -o {out}": "mien.analyze(video).save(out / stem)",
    "export {out}/{stem} --to textgrid": "mien.export(out / stem, 'textgrid')",
    "compare {out}/{stem} coding.tsv --end {end}": "mien.compare(out / stem, coding, end={end})",
    "rates {out} --every 10": "mien.rates(out, every=10)",
    "follows {out} nod nod": "mien.follows(out, 'nod', 'nod')",
    "methods {out}": "mien.methods(out)",
    "share {out} -o {out}/shared": "mien.share(out, out / 'shared')",
    "train {images} -o {out}/asm.npz": "mien.train('{images}')",
    "align {stack} -o {out}/aligned": "mien.align(list(ImageSet(Path('{stack}'))))",
    "learn {stem}.mp4 -o {out}/m.npz": "mien.learn(video).save(out / 'm.npz')",
    "eigentrack {stem}.mp4 -m {out}/m.npz -o {out}/t": "write_table(video, model(), out / 't')",
    "stabilize {stem}.mp4 -o {out}/s.mp4": "stabilize(video, out / 's.mp4')",
    "encode {stem}.mp4 -m {out}/m.npz -o {out}/c": "encode(video, model(), out / 'c')",
    "decode {out}/c -m {out}/m.npz -o {out}/d.mp4": "decode(out / 'c', model(), out / 'd.mp4')",
    "animate {stem}.mp4 --source {out}/m.npz --target {out}/m.npz -o {out}/a.mp4": (
        "animate(video, model(), model(), out / 'a.mp4')"
    ),
}
CLIPS = "short", "minute", "webcam", "active", "hd", "long"
ASM_CLIPS = "short", "webcam", "active"


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    stdout: str


def measure_once(command: list[str]) -> Measurement:
    """Run `command` in WORK, with the argument OUT replaced by a temporary directory."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as stdout:
        start = time.perf_counter()
        argv = [directory if argument == "OUT" else argument for argument in command]
        child = subprocess.Popen(argv, cwd=args.work, stdout=stdout, stderr=subprocess.DEVNULL)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if child.returncode:
            sys.exit(f"failed: {shlex.join(argv)}")
        stdout.seek(0)
        return Measurement(seconds, usage.ru_maxrss / 1024, stdout.read())


def measure_fastest(command: list[str]) -> Measurement:
    return min(measure_once(command) for _ in range(args.repeats))


def make_python_command(code: str) -> list[str]:
    return [sys.executable, "-c", code]


def print_row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def measure_analysis(video: object, command: list[str] = MIEN_COMMAND) -> Measurement:
    return measure_fastest([*command, "analyze", str(video), "-o", "OUT"])


def measure_call(python: str, setup: str) -> float:
    """Return the seconds of one warm call of the `run` that `setup` defines."""
    return float(measure_once([python, "-c", TIMEIT_TEMPLATE.format(setup)]).stdout)


def time_ratios() -> None:
    def print_comparison(name: str, result: Measurement, baseline: str, seconds: float) -> None:
        megabytes = round(result.megabytes)
        print_row(name, result.seconds, megabytes, baseline, seconds, seconds / result.seconds)

    print_row("Clip", "mien, s", "MB", "Baseline", "Baseline, s", "Speedup")
    videos = [*args.footage, Path("active.mp4"), Path("webcam.mp4"), Path("short.mp4")]
    results = {video: measure_analysis(video) for video in videos}
    for video, result in results.items():
        seconds = measure_analysis(video, args.peer).seconds if args.peer else math.nan
        print_comparison(video.name, result, "The peer", seconds)
    one_core_command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *MIEN_COMMAND]
    seconds = measure_analysis(videos[0], one_core_command).seconds
    print_comparison(videos[0].name, results[videos[0]], "mien on one core", seconds)
    seconds = measure_fastest([*make_python_command(DECODE_SCRIPT), "hd.mp4"]).seconds
    print_comparison("hd.mp4", measure_analysis("hd.mp4"), "Decoding alone", seconds)
    seconds = measure_analysis("minute.mp4").seconds
    for name in ("no_face.mp4", "four_faces.mp4"):
        print_comparison(name, measure_analysis(name), "mien on one face", seconds)
    if args.mediapipe:
        mesh_seconds = measure_call(args.mediapipe, FACE_MESH_SETUP)
        speedup = mesh_seconds / measure_call(sys.executable, FIND_FACES_SETUP.format(False))
        print(f"find_faces, warm: {speedup:.2f} times the speed of Face Mesh")
    live_script = str(Path(__file__).resolve().with_name("live_load.py"))
    print(measure_once([sys.executable, live_script, "webcam.mp4", "--seconds", "40"]).stdout)


def time_analyze() -> None:
    print_row("Clip", "mien, s", "MB", "`--method asm`, s", "Decoding alone, s")
    for clip in CLIPS:
        command = [*MIEN_COMMAND, "analyze", f"{clip}.mp4", "-o", "OUT"]
        measure_command = measure_once if clip == "long" else measure_fastest
        seconds, megabytes, _ = measure_command(command)
        decoding = measure_command([*make_python_command(DECODE_SCRIPT), f"{clip}.mp4"])
        asm_seconds = (
            measure_once([*command, "--method", "asm"]).seconds if clip in ASM_CLIPS else ""
        )
        print_row(clip, seconds, round(megabytes), asm_seconds, decoding.seconds)


def time_rerun() -> None:
    with tempfile.TemporaryDirectory() as directory:
        command = [*MIEN_COMMAND, "analyze", "active.mp4", "-o", directory]
        first_run, rerun = measure_once(command), measure_once([*command, "--min-score", "0.4"])
    print(f"active: {first_run.seconds:.2f} s, and {rerun.seconds:.2f} s for another --min-score")


def time_small_operations() -> None:
    help_seconds = measure_fastest([*MIEN_COMMAND, "--help"]).seconds
    baseline_seconds = measure_fastest(make_python_command(EMPTY_APP_SCRIPT)).seconds
    print(f"--help: {help_seconds:.3f} s; an empty Typer app: {baseline_seconds:.3f} s")
    for small_faces in (False, True):
        seconds = measure_call(sys.executable, FIND_FACES_SETUP.format(small_faces))
        print(f"find_faces, {small_faces=}: {1000 * seconds:.2f} ms")
    if args.mediapipe:
        seconds = measure_call(args.mediapipe, FACE_MESH_SETUP)
        print(f"Face Mesh: {1000 * seconds:.2f} ms")
    print(f"demo: {measure_once([*MIEN_COMMAND, 'demo', '-o', 'OUT']).seconds:.1f} s")


def time_commands() -> None:
    image_sets = args.data / "image-sets"
    sizes = (
        {"stem": "short", "end": 2.9, "images": "few", "stack": image_sets / "digits"},
        {"stem": "minute", "end": 59, "images": "many", "stack": image_sets / "speaker"},
    )
    rows: dict[str, list[float]] = {line.split()[0]: [] for line in COMMANDS}
    for size in sizes:
        with (
            tempfile.TemporaryDirectory() as cli_directory,
            tempfile.TemporaryDirectory() as call_directory,
        ):
            for line, call in COMMANDS.items():
                arguments = [word.format(out=cli_directory, **size) for word in line.split()]
                cli_seconds = measure_once(MIEN_COMMAND + arguments).seconds
                code = CALL_TEMPLATE.format(call=call.format(**size), out=call_directory, **size)
                call_seconds = float(measure_once(make_python_command(code)).stdout)
                rows[arguments[0]] += [cli_seconds, call_seconds]
    print_row("Command", "Small: command, s", "call, s", "Large: command, s", "call, s")
    for name, cells in rows.items():
        print_row(f"`{name}`", *cells)


if __name__ == "__main__":
    parts = {
        "ratios": time_ratios,
        "analyze": time_analyze,
        "rerun": time_rerun,
        "small": time_small_operations,
        "commands": time_commands,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--peer", type=shlex.split, help="a command with absolute paths")
    parser.add_argument("--mediapipe")
    parser.add_argument("--footage", nargs="+", default=[], type=lambda text: Path(text).resolve())
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # users have cached bytecode
    make_inputs(args.data, args.work)
    for part in args.parts:
        parts[part]()
