"""Baselines built on other tools. They write mien's tables, so that one scorer serves both.

MediaPipe requires NumPy below 2, so the peers need a separate Python 3.11 or 3.12:

    python3 -m venv PEERS
    PEERS/bin/pip install -r benchmarks/peers/requirements.txt
    PEERS/bin/pip install --no-deps rasl
    PEERS/bin/python benchmarks/peers analyze CLIP... -o DIR

They import nothing from mien. Their thresholds were tuned on the sets that they are scored on.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import rules

SERIES_AMPLITUDE_DEGREES = 4.0
VIDEO_AMPLITUDE_DEGREES = 1.5


def run_analyze(args: argparse.Namespace) -> None:
    """Write DIR/STEM/events.tsv and tracks.csv for each video or OpenFace table."""
    classifier = None
    if args.coder:
        from classifier import Classifier

        classifier = Classifier(args.coder)
    for path in args.inputs:
        if path.suffix == ".csv":
            tracks = rules.read_openface(path)
            events = rules.detect_head_gestures(tracks, args.swing or SERIES_AMPLITUDE_DEGREES)
            events += rules.detect_brow_raises(tracks)
        else:
            from mesh import track_video

            tracks = track_video(path)
            events = rules.detect_head_gestures(tracks, args.swing or VIDEO_AMPLITUDE_DEGREES)
            events += rules.detect_blinks(tracks)
        if classifier:
            events = classifier.detect_events(tracks)
        directory = args.out / path.stem
        directory.mkdir(parents=True, exist_ok=True)
        tracks.to_csv(directory / "tracks.csv", index=False, float_format="%.3f")
        table = pd.DataFrame(sorted(events), columns=rules.Event._fields)
        table.to_csv(directory / "events.tsv", sep="\t", index=False)


def run_stills(args: argparse.Namespace) -> None:
    """Write one CSV row for each image that has a face: name, pose, smile and the 68 points."""
    from mesh import measure_stills

    measure_stills(args.inputs, args.blended).to_csv(args.out, index=False)


def run_teach(args: argparse.Namespace) -> None:
    """Save training data from OpenFace tables, each with a STEM.tsv in the --codings directory."""
    from classifier import save_training_data

    save_training_data(args.inputs, args.codings, args.out)


def run_align(args: argparse.Namespace) -> None:
    """Write DIR/transforms.npy for a TIFF stack of grey images."""
    import aligners
    import cv2

    _, pages = cv2.imreadmulti(str(args.inputs[0]))
    transforms = getattr(aligners, f"align_with_{args.method}")(np.array(pages))
    args.out.mkdir(parents=True, exist_ok=True)
    np.save(args.out / "transforms.npy", transforms)


def main() -> None:
    """Run the subcommand that the command line names."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    subparsers, commands = parser.add_subparsers(required=True), {}
    for handler in (run_analyze, run_stills, run_teach, run_align):
        name = handler.__name__.removeprefix("run_")
        command = commands[name] = subparsers.add_parser(name, help=handler.__doc__)
        command.add_argument("inputs", type=Path, nargs=1 if name == "align" else "+")
        command.add_argument("-o", "--out", type=Path, required=True)
        command.set_defaults(handler=handler)
    commands["analyze"].add_argument("--swing", type=float, help="minimum amplitude, in degrees")
    commands["analyze"].add_argument("--coder", type=Path, help="a file from teach")
    commands["stills"].add_argument("--blended", action="store_true", help="use mien's blends")
    commands["teach"].add_argument("--codings", type=Path, required=True)
    commands["align"].add_argument("--method", choices=("rasl", "ecc", "stackreg"), default="rasl")
    args = parser.parse_args()
    args.handler(args)


main()
