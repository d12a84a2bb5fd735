"""Reconstruction errors on unseen frames: python benchmarks/appearance_errors.py DATA."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from appearance_clips import Split, create_figure, load_splits, parse_arguments, save_figure

from mien.appearance import Model, Reading, Settings, follower
from mien.appearance.learning import build_model
from mien.geometry.transforms import compute_bounding_box, fit_similarity_matrix
from mien.media.frame import Frame
from mien.media.video import Video
from mien.subspace.factorization import compute_principal_axes
from mien.subspace.pyramid import crop_and_downsample
from mien.subspace.warps import compute_corners, compute_scale, warp_points

COEFFICIENT_COUNT = 23
SCORED_FRAMES = 200  # about
LAYOUTS = {
    "global": None,
    "modular": Settings(coefficients=COEFFICIENT_COUNT),
    "6 shared": Settings(coefficients=COEFFICIENT_COUNT, shared=6),
    "no bends": Settings(coefficients=COEFFICIENT_COUNT, bends=0),
}


def warp_to_canvas(
    model: Model, frame: Frame, transform: np.ndarray, bend: np.ndarray
) -> np.ndarray:
    """Warp a frame onto the model's canvas."""
    image = frame.to_rgb()
    box = compute_bounding_box(
        warp_points(compute_corners(model.canvas.shape), transform), 4, image.shape
    )
    crop, to_crop = crop_and_downsample(image, box, compute_scale(transform) / 1.2 + 0.1)
    return model.canvas.bends.unwarp_image(crop, to_crop @ transform, bend).astype(np.float32)


def compute_region_errors(model: Model, readings: list[Reading], masks: np.ndarray) -> np.ndarray:
    """Return (frames, regions): |d - Bc| / |d|, at the canvas's full size."""
    rows = []
    for reading in readings:
        parameters = reading.parameters
        observed = warp_to_canvas(model, reading.frame, parameters.transform, parameters.bend)
        residuals = observed - model.draw(parameters.coefficients)
        rows.append(
            [np.linalg.norm(residuals[mask]) / np.linalg.norm(observed[mask]) for mask in masks]
        )
    return np.array(rows)


def select_readings(split: Split, model: Model) -> list[Reading]:
    """Return readings spread over the last third."""
    stride = max(1, len(split.frames) // SCORED_FRAMES)
    return [reading for reading in split.track_test_frames(model)[::stride] if reading.fit]


def build_global_model(split: Split) -> Model:
    """Return a model with the same registration, and the whole face as one region."""
    training = split.get_training_frames()
    masks = training.canvas.masks.any(0, keepdims=True)
    canvas = replace(training.canvas, names=("face",), masks=masks)
    return build_model(replace(training, canvas=canvas), Settings(coefficients=COEFFICIENT_COUNT))


def compute_pca_errors(
    split: Split, model: Model, readings: list[Reading]
) -> dict[str, np.ndarray]:
    """Return the right eye's errors under plain PCA, with as many bases as mien has there."""
    mask, zero_bend = model.canvas.masks[1], np.zeros(len(model.canvas.bends))
    rank = model.ranks["right_eye"] + 3  # for the light
    training_indices, tracker = set(model.samples.frames.tolist()), follower(model)
    with Video(split.path) as video:
        training_readings = [
            tracker.step(frame) for frame in video if frame.index in training_indices
        ]

    def extract_eyes(subset: list[Reading], cropped: bool) -> np.ndarray:
        rows = []
        for reading in (reading for reading in subset if reading.face):
            crop = fit_similarity_matrix(model.canvas.landmarks.points, reading.face.points)
            image = warp_to_canvas(
                model, reading.frame, crop if cropped else model.base_transform, zero_bend
            )
            rows.append(image[mask].ravel())
        return np.array(rows)

    errors = {}
    for name, cropped in (("plain PCA", False), ("PCA of the tracker's crops", True)):
        train, test = extract_eyes(training_readings, cropped), extract_eyes(readings, cropped)
        axes, _ = compute_principal_axes(train - train.mean(0), rank)
        centered = test - train.mean(0)
        residuals = centered - centered @ axes.T @ axes
        errors[name] = np.linalg.norm(residuals, axis=1) / np.linalg.norm(test, axis=1)
    return errors


def measure_clip(split: Split, panel) -> None:
    """Print and plot one clip's errors."""
    model, masks = split.model, split.model.canvas.masks
    readings = select_readings(split, model)
    errors = {"mien": compute_region_errors(model, readings, masks)[:, 1]}
    errors |= compute_pca_errors(split, model, readings)
    print(f"{split.path.name}: {model.ranks}")
    for name, series in errors.items():
        fraction = errors["mien"].mean() / series.mean()
        print(f"  right eye, {name}: {series.mean():.4f} ({fraction:.2f})")
        panel.plot([reading.frame.time for reading in readings], series, label=name, linewidth=1)
    panel.set(xlabel="seconds", ylim=(0, None))
    for name, settings in LAYOUTS.items():
        variant = split.learn_model(settings) if settings else build_global_model(split)
        left, right, mouth, face = compute_region_errors(
            variant, select_readings(split, variant), masks
        ).mean(0)
        eyes = (left + right) / 2
        summary = f"eyes {eyes:.4f}, mouth {mouth:.4f}, rest {face:.4f}"
        print(f"  {COEFFICIENT_COUNT} coefficients, {name}: {summary}")


def main(data: Path, plot: Path | None) -> None:
    """Measure every clip."""
    figure, axes = create_figure()
    for split, panel in zip(load_splits(data), axes, strict=True):
        measure_clip(split, panel)
    axes[0].set_ylabel("error of the right eye")
    save_figure(figure, plot)


if __name__ == "__main__":
    main(**vars(parse_arguments(__doc__)))
