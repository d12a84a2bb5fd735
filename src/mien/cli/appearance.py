"""`mien learn`, `stabilize`, and the commands that use a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mien.cli.common import (
    Largest,
    Overwrite,
    Region,
    escape_text,
    report_usage_errors,
    show_progress,
)

if TYPE_CHECKING:
    from mien.identity.people import Choice


def _make_option(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, show_default=False, **limits)


def _make_output(text: str) -> Any:
    return _make_option(text, "--output", "-o")


VideoPath = Annotated[Path, typer.Argument(help="A video of the face.", show_default=False)]
ModelPath = Annotated[Path, _make_option("A model from mien learn.", "--model", "-m")]
Mp4 = Annotated[Path, _make_output("The MP4 file to write.")]
MASKS_HELP = "A white-on-black mask of the first frame, or a directory of masks. Repeatable."
Masks = Annotated[list[Path] | None, _make_option(MASKS_HELP)]


def _parse_choice(largest: bool, region: Region, masks: Masks = None) -> Choice:
    from mien.identity.people import Choice

    if masks and (largest or region):
        raise typer.BadParameter("--masks cannot be combined with --largest or --region")
    with report_usage_errors():
        return Choice(largest, region)


def _check_output(output: Path, *inputs: Path | None, suffix: str | None = None) -> None:
    if suffix and output.suffix.lower() != suffix:
        raise typer.BadParameter(f"{output.name} must end in {suffix}", param_hint="--output")
    if any(path and path.resolve() == output.resolve() for path in inputs):
        raise typer.BadParameter(f"{output.name} is also an input", param_hint="--output")


def _print_summary(frame_count: int, fit_count: int, output: Path, details: str = "") -> None:
    print(escape_text(f"{frame_count} frames, found in {fit_count}{details}: {output}"))


def learn(
    video: VideoPath,
    output: Annotated[Path, _make_output("The model file. A PNG of its modes goes beside it.")],
    masks: Masks = None,
    energy: Annotated[float | None, _make_option("Variance fraction to keep per region.")] = None,
    coefficients: Annotated[int | None, _make_option("Total count; overrides --energy.")] = None,
    shared: Annotated[int | None, _make_option("Coefficients that span all regions.")] = None,
    bends: Annotated[int | None, _make_option("Non-rigid warp modes. 0 is affine.")] = None,
    size: Annotated[int | None, _make_option("Maximum face width in pixels.")] = None,
    frames: Annotated[int | None, _make_option("Maximum number of training frames.")] = None,
    start: Annotated[float | None, _make_option("Start of the interval, in seconds.")] = None,
    end: Annotated[float | None, _make_option("End of the interval, in seconds.")] = None,
    largest: Largest = False,
    region: Region = None,
    overwrite: Overwrite = False,
) -> None:
    """Learn an appearance model of one face."""
    from mien import appearance
    from mien.io.files import write_file_atomically
    from mien.media.images import write_image

    options: dict[str, Any] = {"energy": energy, "coefficients": coefficients, "shared": shared}
    options |= {"bends": bends, "size": size, "frames": frames, "start": start, "end": end}
    arguments = {name: value for name, value in options.items() if value is not None}
    with report_usage_errors():
        appearance.Settings(**arguments)
    _parse_choice(largest, region, masks)
    _check_output(output, video, *masks or ())
    modes = output.parent / f"{output.stem}.modes.png"
    with (
        write_file_atomically(modes, overwrite) as modes_path,
        write_file_atomically(output, overwrite) as model_path,
    ):
        with show_progress(video.name) as progress:
            arguments |= {"largest": largest, "region": region, "progress": progress}
            model = appearance.learn(video, masks, **arguments)
        model.save(model_path)
        write_image(modes_path, appearance.mode_sheet(model))
    ranks = ", ".join(f"{name} {rank}" for name, rank in model.ranks.items())
    count = len(model.samples.frames)
    print(f"{count} frames; coefficients: {ranks}; {len(model.canvas.bends)} bends")
    print(escape_text(f"{output} ({output.stat().st_size / 1000:.0f} kB), {modes}"))


def eigentrack(
    video: VideoPath,
    model: ModelPath,
    output: Annotated[Path, _make_output("The CSV file to write.")],
    largest: Largest = False,
    region: Region = None,
    overwrite: Overwrite = False,
) -> None:
    """Write each frame's motion, coefficients and error under a model."""
    from mien.appearance import Model, write_table

    choice = _parse_choice(largest, region)
    _check_output(output, video, model)
    with show_progress(video.name) as progress:
        counts = write_table(
            video, Model.load(model), output, choice=choice, overwrite=overwrite, progress=progress
        )
    _print_summary(*counts, output)


def stabilize(
    video: VideoPath,
    output: Mp4,
    model: Annotated[
        Path | None, _make_option("The model to stabilize on.", "--model", "-m")
    ] = None,
    masks: Masks = None,
    largest: Largest = False,
    region: Region = None,
    overwrite: Overwrite = False,
) -> None:
    """Stabilize a video on a face, keeping its timestamps and audio."""
    from mien.appearance import Model, stabilize

    if model and masks:
        raise typer.BadParameter("give --model or --masks, not both")
    choice = _parse_choice(largest, region, masks)
    _check_output(output, video, suffix=".mp4")
    loaded = Model.load(model) if model else None
    with show_progress(video.name) as progress:
        counts = stabilize(
            video,
            output,
            loaded,
            masks=masks,
            choice=choice,
            overwrite=overwrite,
            progress=progress,
        )
    _print_summary(*counts, output)


def encode(
    video: VideoPath,
    model: ModelPath,
    output: Annotated[Path, _make_output("The clip file to write.")],
    quality: Annotated[int | None, _make_option("Higher takes more bits.", min=0, max=100)] = None,
    largest: Largest = False,
    region: Region = None,
    overwrite: Overwrite = False,
) -> None:
    """Compress a face to a few bytes a frame."""
    from mien.appearance import Model, Stream, encode

    choice = _parse_choice(largest, region)
    _check_output(output, video, model)
    with show_progress(video.name) as progress:
        clip = encode(
            video,
            Model.load(model),
            output,
            quality=Stream.quality if quality is None else quality,
            choice=choice,
            overwrite=overwrite,
            progress=progress,
        )
    size = f"; {clip.size} bytes, {clip.kilobits_per_second:.2f} kbit/s"
    _print_summary(clip.frames, clip.found, output, size)


def decode(
    clip: Annotated[Path, typer.Argument(help="A clip from mien encode.", show_default=False)],
    model: ModelPath,
    output: Mp4,
    overwrite: Overwrite = False,
) -> None:
    """Decode a clip to video, with the model that encoded it."""
    from mien.appearance import Model, decode

    _check_output(output, clip, suffix=".mp4")
    with show_progress(clip.name) as progress:
        decode(clip, Model.load(model), output, overwrite=overwrite, progress=progress)
    print(escape_text(output))


def animate(
    video: VideoPath,
    source: Annotated[Path, _make_option("The model of the person in the video.")],
    target: Annotated[Path, _make_option("The model to animate.")],
    output: Mp4,
    pairs: Annotated[Path | None, _make_option("A source_frame, target_frame table.")] = None,
    largest: Largest = False,
    region: Region = None,
    overwrite: Overwrite = False,
) -> None:
    """Drive one person's model with another's face. Use it only with the consent of both."""
    from mien.appearance import Model, animate

    choice = _parse_choice(largest, region)
    _check_output(output, video, suffix=".mp4")
    with show_progress(video.name) as progress:
        counts = animate(
            video,
            Model.load(source),
            Model.load(target),
            output,
            pairs=pairs,
            choice=choice,
            overwrite=overwrite,
            progress=progress,
        )
    _print_summary(*counts, output)


COMMANDS = learn, eigentrack, stabilize, encode, decode, animate
