"""Make `models/movement.npz` from simulation, then fit `models/gesture_scorer.npz` to labels.

    python -m training.gestures DATA WORK [--scorer-only]

DATA holds `eval/`. WORK caches the videos' tracks: empty it after the tracker changes.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

import numpy as np

from mien import models
from mien.events.gesture_candidates import FEATURES, GESTURES
from training.gestures.scorer import fit_scorer
from training.gestures.sets import load_clips


def main() -> None:
    """Train, fit and save."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--scorer-only", action="store_true", help="keep the current network")
    arguments = parser.parse_args()
    if not arguments.scorer_only:
        from training.gestures.network import train_ensemble

        np.savez(models.WEIGHTS_DIRECTORY / "movement.npz", **train_ensemble())
    scorer = fit_scorer(load_clips(arguments.data, arguments.work / "gestures"))
    np.savez(models.WEIGHTS_DIRECTORY / "gesture_scorer.npz", **asdict(scorer))
    for kind, coefficients in zip(GESTURES, scorer.coefficients.round(2).tolist(), strict=True):
        named = dict(zip(FEATURES, coefficients, strict=True))
        print(f"{kind}: {named}, from a score of {scorer.get_min_score(kind):.2f}")


main()
