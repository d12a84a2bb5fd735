"""`mien align` and `train`."""

import gc
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from mien.cli.common import Overwrite, escape_text, report_usage_errors, show_progress

if TYPE_CHECKING:
    from mien.face.asm.training.model import Training

_MOTION = Option(help="translation, euclidean, similarity, affine (the default) or projective.")
_REGION = Option(metavar="X,Y,W,H", help="Align only this box of the first image. Repeatable.")
_MASK = Option(help="Align only what is white here, drawn on the first image. Repeatable.")
_REFERENCE = Option(min=0, help="The index of an image to keep fixed. Regions are drawn on it.")
_RANK = Option(help="Modes to keep: once for all regions, or once for each.")
_ENERGY = Option(help="Without --rank, the fraction of variance to keep.")
_START = Option(help="auto (the default), local, search, genetic or fixed.")
_DYNAMICS = Option(help="For a sequence: the weight of the neighbouring frames. Try 0.05.")
_MODEL_PIXELS = Option(help="The maximum pixel count for alignment and the model.")

MIN_DETECTION_RATE = 0.8  # below this, the suggested command includes --box

_IMAGES = Argument(help="A directory of images, each with a .pts file.", show_default=False)
_OUTPUT = Option("--output", "-o", help="The model file to write.", show_default=False)
_PARTS = Option(help="For custom landmarks: TOML naming the eyes, nose tip and mirror pairs.")
_SHAPES = Option(help="The shape model; nmf by default.")
_BASES = Option(min=1, max=200, help="The number of NMF bases.")


def align(
    stack: Annotated[Path, Argument(help="A directory of images, a multi-page TIFF or a video.")],
    out: Annotated[Path, Option("--out", "-o", help="The output directory.")],
    motion: Annotated[str | None, _MOTION] = None,
    region: Annotated[list[str] | None, _REGION] = None,
    mask: Annotated[list[Path] | None, _MASK] = None,
    reference: Annotated[int | None, _REFERENCE] = None,
    rank: Annotated[list[int] | None, _RANK] = None,
    energy: Annotated[float | None, _ENERGY] = None,
    start: Annotated[str | None, _START] = None,
    starts: Annotated[int | None, Option(help="Global starts to run. The best is kept.")] = None,
    seed: Annotated[int | None, Option(help="Seed for the starts.")] = None,
    dynamics: Annotated[float | None, _DYNAMICS] = None,
    model_pixels: Annotated[int | None, _MODEL_PIXELS] = None,
    weights: Annotated[bool, Option("--weights", help="Also write the outlier weights.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Register a set of images to a fraction of a pixel, and learn their subspace."""
    from mien.pipeline.align import align_files
    from mien.subspace import Settings

    options: dict[str, Any] = {
        "motion": motion,
        "rank": rank or None,
        "energy": energy,
        "start": start,
        "starts": starts,
        "seed": seed,
        "motion_dynamics": dynamics,
        "appearance_dynamics": dynamics,
        "model_pixels": model_pixels,
    }
    with report_usage_errors():
        settings = Settings(**{name: value for name, value in options.items() if value is not None})
    boxes = [_parse_region(text) for text in region or []]
    with show_progress(stack.name) as progress:
        summary = align_files(
            stack,
            out,
            boxes,
            mask or [],
            settings=settings,
            reference=reference,
            weights=weights,
            overwrite=overwrite,
            progress=progress,
        )
    ranks = "+".join(map(str, summary.ranks))
    print(escape_text(f"{summary.count} images, {summary.start} start, rank {ranks}: {out}"))
    gc.freeze()  # skips the garbage collection at exit, which takes 5% of a short run


def _parse_region(text: str) -> tuple[int, int, int, int]:
    try:
        x, y, width, height = map(int, text.split(","))
    except ValueError:
        message = f"expected X,Y,WIDTH,HEIGHT in whole pixels, not {text!r}"
        raise typer.BadParameter(message, param_hint="--region") from None
    return x, y, width, height


def train(
    images: Annotated[Path, _IMAGES],
    output: Annotated[Path, _OUTPUT],
    parts: Annotated[Path | None, _PARTS] = None,
    shapes: Annotated[Literal["nmf", "pca"] | None, _SHAPES] = None,
    bases: Annotated[int | None, _BASES] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train an active shape model on your labelled images, for --method asm --model."""
    from mien.face.asm.training.model import train as train_model
    from mien.geometry.shape_models import DEFAULT_SPACE, NMF_BASES
    from mien.io.files import write_file_atomically

    if shapes == "pca" and bases:
        raise typer.BadParameter("PCA chooses its own number of bases", param_hint="--bases")
    with write_file_atomically(output, overwrite) as path, show_progress(images.name) as progress:
        training = train_model(images, parts, shapes or DEFAULT_SPACE, bases or NMF_BASES, progress)
        training.save(path)
    for line in _format_report(training, output):
        print(escape_text(line))


def _format_report(training: Training, output: Path) -> list[str]:
    errors = training.errors
    image_count, point_count = sum(training.image_counts.values()), len(training.model.reference)
    views = ", ".join(f"{count} {view}" for view, count in training.image_counts.items())
    mean_error = f"{sum(errors.values()) / len(errors):.1f}% of {training.unit}"
    baseline = f"the mean shape: {training.baseline_error:.1f}%"
    worst_path = max(errors, key=errors.__getitem__)
    command = f"mien analyze VIDEO --method asm --model {shlex.quote(str(output))}"
    if training.detection_rate < MIN_DETECTION_RATE:
        command += " --box X Y WIDTH HEIGHT"
    parts = training.model.parts
    emblems = ["blinks", "tilts"] if parts.eyes else []
    if parts.nose_tip:
        emblems += ["nods", "shakes"]
    return [
        f"{image_count} images of {point_count} points ({views}) -> {output}",
        f"  error on {len(errors)} images left out: {mean_error} ({baseline})",
        f"  worst of those: {errors[worst_path]:.1f}%, {worst_path}",
        f"  found with no box: {training.detection_rate:.0%} of those",
        f"  emblems: {', '.join(emblems) or 'none; name the eyes and the nose tip with --parts'}",
        f"  use it: {command}",
    ]
