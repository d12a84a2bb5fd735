"""Synthetic motion and occlusion: python benchmarks/appearance_motion.py DATA.

Real heads move too, so each perturbed clip is compared with the unperturbed one.
"""

import warnings
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from appearance_clips import (
    Split,
    create_figure,
    load_splits,
    parse_arguments,
    read_small_frames,
    save_figure,
    write_images,
)

import mien
from mien.appearance import Choice, Model, Parameters, follower, steadying_transforms
from mien.appearance.tracking import track_single_face
from mien.appearance.training_frames import build_face_masks
from mien.media.frame import Frame
from mien.media.video import Video
from mien.subspace.warps import compute_scale, warp_points

FRAMES, RATE = 480, 30
MAX_TRANSLATION = 45
EYE_CORNERS = [36, 39, 42, 45]
RIGID_POINTS = [27, 28, 29, 31, 35, *EYE_CORNERS]
HAND_FRAMES = 150
LEAN_SECONDS, MAX_FRONTAL_YAW = 3, 10


def build_warp(degrees: float, scale: float, translation: complex) -> np.ndarray:
    """Return a warp about the middle of a small frame."""
    warp = cv2.getRotationMatrix2D((160, 120), degrees, scale)
    warp[:, 2] += translation.real, translation.imag
    return np.vstack([warp, (0, 0, 1)])


def generate_jumps(count: int) -> np.ndarray:
    """Return warps that jump 20 to 30 px at every frame, each turned by ±20° and zoomed ±20%."""
    rng, position, warps = np.random.default_rng(0), 0j, [np.eye(3)]
    while len(warps) < count:
        candidate = position + rng.uniform(20, 30) * np.exp(2j * np.pi * rng.random())
        if abs(candidate) < MAX_TRANSLATION:
            position = candidate
            warps.append(build_warp(rng.uniform(-20, 20), rng.uniform(0.8, 1.2), position))
    return np.array(warps)


def generate_shake(count: int) -> np.ndarray:
    """Return warps of ±4 px, ±3° and ±3%."""
    rotations, zooms = np.random.default_rng(1).uniform((-3, 0.97), (3, 1.03), (count, 2)).T
    translations = np.random.default_rng(2).uniform(-4, 4, (count, 2)) @ (1, 1j)
    return np.array(list(map(build_warp, rotations, zooms, translations, strict=True)))


def write_warped(path: Path, images: list[np.ndarray], warps: np.ndarray) -> Path:
    """Write each picture under its warp."""
    options = {"flags": cv2.INTER_CUBIC, "borderMode": cv2.BORDER_REPLICATE}
    pairs = zip(images, warps, strict=True)
    warped = (cv2.warpAffine(image, warp[:2], (320, 240), **options) for image, warp in pairs)
    return write_images(path, warped, RATE)


def track_points(path: Path, first: int, model: Model, points: np.ndarray) -> np.ndarray:
    """Return where eigentracking puts points of the model's scene from a frame on, or NaN."""
    tracker, lost = follower(model), np.full((3, 3), np.nan)
    with Video(path) as video:
        fits = [tracker.step(frame).parameters for frame in video if frame.index >= first]
    transforms = np.array([fit.transform if fit else lost for fit in fits])
    return warp_points(points, transforms @ np.linalg.inv(model.base_transform))


def measure_jumps(original: Path, images: list[np.ndarray], points: np.ndarray) -> np.ndarray:
    """Learn from jumping frames with masks, and return each unseen frame's error."""
    warps, split_index = generate_jumps(len(images)), 2 * len(images) // 3
    jumping = write_warped(original.with_name("wild.mp4"), images, warps)
    with warnings.catch_warnings(action="ignore"):
        model = mien.learn(
            jumping, list(build_face_masks(points, (240, 320))), end=(split_index - 0.5) / RATE
        )
    reference, predicted = (
        track_points(path, split_index, model, points[RIGID_POINTS]) for path in (original, jumping)
    )
    expected = [*map(warp_points, reference, warps[split_index:], strict=True)]
    errors = np.linalg.norm(predicted - expected, axis=2).mean(1)
    print(f"  jumps: median {np.nanmedian(errors):.2f} px, worst {np.nanmax(errors):.2f} px")
    skipped_count = split_index - len(model.samples.frames)
    print(f"    lost {np.isnan(errors).sum()}, and {skipped_count} in training")
    return errors


def measure_shake(original: Path, images: list[np.ndarray], points: np.ndarray) -> None:
    """Print the residual of synthetic camera shake after stabilization."""
    warps = generate_shake(len(images))
    shaky = write_warped(original.with_name("shaky.mp4"), images, warps)
    (original_transforms, _), (shaky_transforms, _) = (
        steadying_transforms(original),
        steadying_transforms(shaky),
    )
    residuals = warp_points(
        points[RIGID_POINTS], np.linalg.solve(shaky_transforms, warps @ original_transforms)
    )
    error = np.median(np.linalg.norm(residuals - np.median(residuals, 0), axis=2))
    jitter = np.median(np.linalg.norm(np.diff(residuals, axis=0), axis=2))
    print(f"  shake left: median {error:.2f} px; from frame to frame {jitter:.2f} px")


def locate_eye_corners(model: Model, parameters: Parameters) -> np.ndarray:
    """Return the eye corners' image positions under `parameters`."""
    eyes = model.canvas.landmarks.points[EYE_CORNERS]
    bent = eyes + np.tensordot(parameters.bend, model.canvas.bends.sample_flows(eyes), 1)
    return warp_points(bent, parameters.transform)


def measure_occlusion(split: Split) -> None:
    """Pass an oval of the face's own colour, a third of its area, over the mouth and the cheeks."""
    model, errors = split.model, []
    reference_tracker, tracker = follower(model), follower(model)
    for index, reading in enumerate(map(reference_tracker.step, split.frames[:HAND_FRAMES])):
        image, points = reading.frame.to_rgb().copy(), reading.face.points
        size = np.ptp(points, axis=0).max()
        skin = image[*points[29, ::-1].astype(int)] * 0.85
        center = points[57] + (0.6 * size * np.cos(2 * np.pi * index / 75), 0)
        cv2.ellipse(image, (center.tolist(), (0.45 * size, 0.75 * size), 20), skin.tolist(), -1)
        if parameters := tracker.step(Frame.from_rgb(image, index, reading.frame.time)).parameters:
            offsets = locate_eye_corners(model, parameters) - locate_eye_corners(
                model, reading.parameters
            )
            errors.append(np.linalg.norm(offsets, axis=1).mean())
    print(f"  hand: median {np.median(errors):.2f} px, worst {max(errors):.2f} px")
    print(f"    found in {len(errors)} of {index + 1}")


def measure_leaning(path: Path, stride: int) -> None:
    """Shrink every `stride`th frame by up to 30% on a static background, and print the size left.

    The size is measured against the stabilized original, and by the original's outer eye corners.
    """
    with Video(path) as video:
        rate, frames = video.frame_rate / stride, list(islice(video, 0, None, stride))
    scales = 0.85 + 0.15 * np.cos([2 * np.pi * frame.time / LEAN_SECONDS for frame in frames])
    images, leaning = [frame.to_rgb() for frame in frames], []
    for image, scale in zip(images, scales, strict=True):
        size = image.shape[1::-1]
        warp, canvas = cv2.getRotationMatrix2D(np.divide(size, 2), 0, scale), images[0][::-1].copy()
        leaning.append(cv2.warpAffine(image, warp, size, canvas, borderMode=cv2.BORDER_TRANSPARENT))
    with TemporaryDirectory() as directory:
        videos = (
            write_images(Path(directory) / "in.mp4", clip, rate) for clip in (images, leaning)
        )
        original, zooms = ([*map(compute_scale, steadying_transforms(clip)[0])] for clip in videos)
    tracks = track_single_face(path, frames, Choice())
    rows = tracks.frame // stride
    spans = np.linalg.norm(tracks.points[:, 36] - tracks.points[:, 45], axis=1)
    eye_sizes = ((scales / zooms)[rows] * spans)[np.abs(tracks.pose[:, 1]) < MAX_FRONTAL_YAW]
    for label, sizes in (("original", scales / zooms * original), ("eye corners", eye_sizes)):
        typical, worst = np.quantile(np.abs(sizes / np.median(sizes) - 1), (0.95, 1))
        print(f"{path.name} at {rate:.0f}/s, by the {label}: 95% {typical:.1%}, worst {worst:.1%}")


def main(data: Path, plot: Path | None) -> None:
    """Measure every clip."""
    for path in sorted(data.glob("clips/expressions_*.mp4")):
        for stride in (1, 5):
            measure_leaning(path, stride)
    figure, axes = create_figure()
    for split, panel in zip(load_splits(data), axes, strict=True):
        print(split.path.name)
        images = read_small_frames(split, FRAMES)
        points = mien.find_faces(images[0])[0].points
        with TemporaryDirectory() as directory:
            original = write_images(Path(directory) / "calm.mp4", images, RATE)
            panel.plot(measure_jumps(original, images, points), ".")
            measure_shake(original, images, points)
        panel.set(xlabel="test frame", yscale="log", ylim=(0.003, 10))
        measure_occlusion(split)
    axes[0].set_ylabel("error, pixels")
    save_figure(figure, plot)


if __name__ == "__main__":
    main(**vars(parse_arguments(__doc__)))
