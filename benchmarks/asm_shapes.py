"""NMF against PCA (the paper's Figs. 2 and 10): python benchmarks/asm_shapes.py DATA.

As in the paper, the model of Fig. 10 has one view and learns from 200 images, here of lfpw-train.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from asm_common import load_lfpw, measure_error, parse_arguments, save_figure
from matplotlib.figure import Figure

from mien.core import ibug
from mien.core.face import IBUG_PARTS
from mien.core.settings import CHOICES
from mien.face.asm.features import align_to_reference
from mien.face.asm.model import ActiveShapeModel, fit_from_window
from mien.face.asm.storage import load_bundled_model
from mien.face.asm.training.datasets import Example, jitter_window
from mien.face.asm.training.model import fit_model
from mien.geometry.shape_models import ShapeSpace, fit_nmf_space, fit_pca_space

SPACE_FITTERS = {
    "PCA 98%": fit_pca_space,
    "NMF 30": partial(fit_nmf_space, bases=30),
    "NMF 40": partial(fit_nmf_space, bases=40),
}
SOURCES = ("true points", *CHOICES["feature"])
EXTREME_FRACTION = 0.2
PLOTTED_BASES = 7


def count_support_points(space: ShapeSpace) -> np.ndarray:
    """Count, for each basis, the points that carry 90% of its energy."""
    energy = np.sort((space.bases**2).sum(2))[:, ::-1].cumsum(1)
    return (energy < 0.9 * energy[:, -1:]).sum(1) + 1


def align_faces(model: ActiveShapeModel, faces: list[Example]) -> np.ndarray:
    """Return the faces' points in window coordinates."""
    return align_to_reference(model.reference, np.array([face.points for face in faces]))


def find_extreme_faces(model: ActiveShapeModel, faces: list[Example]) -> np.ndarray:
    """Return a mask of the faces whose centered mouth shape is furthest from the mean."""
    mouths = (align_faces(model, faces) - model.reference)[:, ibug.MOUTH]
    distances = np.linalg.norm(mouths - mouths.mean(1, keepdims=True), axis=(1, 2))
    return distances > np.quantile(distances, 1 - EXTREME_FRACTION)


def measure_errors(source: str, model: ActiveShapeModel, faces: list[Example]) -> np.ndarray:
    """Return each face's error for its projected labels, or for a fit that starts near them."""
    if source == "true points":
        space = model.views["frontal"].space
        shapes = align_faces(model, faces)
        return np.array([measure_error(space.constrain(shape), shape) for shape in shapes])
    rng, errors = np.random.default_rng(0), []
    for face in faces:
        start = jitter_window(model.compute_window(face.points), rng, 0.02, 0.03, 0.05)
        fit = fit_from_window(model, source, face.image, start, min_confidence=0)
        errors.append(measure_error(fit.points, face.points))
    return np.array(errors)


def draw_bases(spaces: dict[str, ShapeSpace]) -> Figure:
    """Draw a row of bases for each space, from large to small."""
    figure = Figure((1.3 * PLOTTED_BASES, 1.5 * len(spaces)))
    rows = figure.subplots(len(spaces), PLOTTED_BASES)
    for row, (name, space) in zip(rows, spaces.items(), strict=True):
        by_size = np.argsort(-np.linalg.norm(space.bases, axis=(1, 2)))
        bases = space.bases[by_size[:: len(by_size) // PLOTTED_BASES]]
        for axes, basis in zip(row, bases, strict=False):
            displaced = space.mean + 0.06 * basis / np.linalg.norm(basis, axis=1).max()
            for contour in ibug.CONTOURS:
                axes.plot(*space.mean[contour].T, color="0.75", linewidth=1)
                axes.plot(*displaced[contour].T, color="C3", linewidth=0.8)
            axes.set(xlim=(-0.55, 0.55), ylim=(0.47, -0.47), aspect=1)
            axes.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(name)
    return figure


def draw_errors(means: dict[tuple[str, str], tuple[float, float]]) -> Figure:
    """Draw the ordinary and the extreme faces' error for each (source, space)."""
    figure = Figure((9, 2.4))
    for source, axes in zip(SOURCES, figure.subplots(1, len(SOURCES)), strict=True):
        for offset, name in enumerate(SPACE_FITTERS, -1):
            bars = axes.bar(np.arange(2) + 0.27 * offset, means[source, name], 0.25, label=name)
            axes.bar_label(bars, fmt="%.2f", fontsize=7)
        axes.set(title=f"from {source}", xticks=(0, 1), xticklabels=("ordinary", "extreme"))
    figure.axes[0].set_ylabel("error, % of eye span")
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="center left", bbox_to_anchor=(0.9, 0.5), frameon=False)
    return figure


def main() -> None:
    """Print how local each space's bases are, and its errors."""
    arguments = parse_arguments(__doc__)
    examples = [face.crop_face() for face in load_lfpw(arguments.data, "train", 200).values()]
    tests = list(load_lfpw(arguments.data, "test").values())
    model = fit_model(examples, IBUG_PARTS, is_ibug=True)
    mirrored = [face.flip_horizontally(IBUG_PARTS.mirror) for face in examples]
    shapes, is_extreme = align_faces(model, examples + mirrored), find_extreme_faces(model, tests)
    print(f"{(~is_extreme).sum()} ordinary and {is_extreme.sum()} extreme faces")

    spaces, means = {name: fit(shapes) for name, fit in SPACE_FITTERS.items()}, {}
    for name, space in spaces.items():
        support = np.median(count_support_points(space))
        print(f"{name}: {len(space.bases)} bases; the median one moves {support:.0f} points")
        variant = replace(model, views={"frontal": replace(model.views["frontal"], space=space)})
        for source in SOURCES:
            errors = measure_errors(source, variant, tests)
            means[source, name] = errors[~is_extreme].mean(), errors[is_extreme].mean()
            print("  from {}: ordinary {:.2f}, extreme {:.2f}".format(source, *means[source, name]))
    save_figure(draw_errors(means), arguments.figures, "nmf-pca")
    bundled = {
        f"NMF, {view}": load_bundled_model().views[view].space for view in ("frontal", "left")
    }
    save_figure(draw_bases(bundled | {"PCA": spaces["PCA 98%"]}), arguments.figures, "bases")


if __name__ == "__main__":
    main()
