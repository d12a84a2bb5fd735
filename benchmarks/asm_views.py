"""The views' confusion (the paper's Fig. 6): python benchmarks/asm_views.py DATA.

It runs on Pointing'04 persons 11 and 12. A face's box is the upright square around the points that
the network finds.
"""

import re
from pathlib import Path

import cv2
import numpy as np
from asm_common import parse_arguments, save_figure
from matplotlib.figure import Figure

import mien
from mien.face.asm.model import VIEWS
from mien.face.asm.storage import load_bundled_model
from mien.geometry.transforms import compute_enclosing_window
from mien.media.images import read_image


def get_true_view(tilt: int, pan: int) -> str | None:
    """Return the view of a pose that is rotated about at most one axis, by up to 60 degrees."""
    if max(abs(tilt), abs(pan)) > 60 or min(abs(tilt), abs(pan)) > 15:
        return None
    if abs(pan) > 15:
        return "right" if pan > 0 else "left"
    if abs(tilt) > 15:
        return "up" if tilt > 0 else "down"
    return "frontal"


def count_confusions(directory: Path) -> np.ndarray:
    """Count true views (rows) against predicted ones. Undetected faces are the last column."""
    counts = np.zeros((len(VIEWS), len(VIEWS) + 1), int)
    for path in sorted(directory.glob("*.webp")):
        if view := get_true_view(*map(int, re.findall(r"[+-]\d+", path.stem))):
            luma, column = cv2.cvtColor(read_image(path), cv2.COLOR_RGB2GRAY), -1
            if faces := mien.find_faces(luma):
                box = compute_enclosing_window(faces[0].points, 0)
                column = VIEWS.index(load_bundled_model().classify_box(luma, box))
            counts[VIEWS.index(view), column] += 1
    return counts


def draw_confusions(counts: np.ndarray, fractions: np.ndarray) -> Figure:
    """Draw the confusion matrix."""
    figure = Figure((3.6, 3.2))
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if row == column else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=color)
    axes.set_xticks(range(len(VIEWS)), VIEWS)
    axes.set_yticks(range(len(VIEWS)), VIEWS)
    axes.set(xlabel="named", ylabel="true")
    return figure


def main() -> None:
    """Print each view's accuracy, and their mean."""
    arguments = parse_arguments(__doc__)
    counts = count_confusions(arguments.data / "eval/poses")
    fractions = counts / counts.sum(1, keepdims=True)
    for view, row, accuracy in zip(VIEWS, counts, fractions.diagonal(), strict=True):
        print(f"{view:8} {row} {accuracy:.1%}")
    print(f"mean {fractions.diagonal().mean():.1%}")
    save_figure(draw_confusions(counts[:, :-1], fractions[:, :-1]), arguments.figures, "views")


if __name__ == "__main__":
    main()
