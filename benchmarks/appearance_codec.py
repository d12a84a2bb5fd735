"""Bits against SSIM, for mien and for x264: python benchmarks/appearance_codec.py DATA."""

import re
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import cv2
import numpy as np
from appearance_clips import Split, create_figure, load_splits, parse_arguments, save_figure
from scipy.ndimage import gaussian_filter1d
from skimage.metrics import structural_similarity

from mien.appearance import Clip, Model, Painter, Reading, Settings, Stream
from mien.appearance.model import DEFAULT_QUALITY
from mien.subspace.warps import build_scaling, resample_image

SIDE = 128
QUALITIES = (15, 30, 45, 60, DEFAULT_QUALITY, 90)
CRFS = (51, 47, 43, 39, 35, 31, 27, 23)
X264 = {
    "x264 for a call": {"preset": "medium", "tune": "zerolatency,ssim"},
    "x264 at its best": {"preset": "veryslow", "tune": "ssim"},
}
SCORED_FRAMES = 80
Curve = np.ndarray  # rows of kbit/s and SSIM


class Crop:
    """A square as large as the landmarks' box, which follows it smoothly, at `SIDE` pixels."""

    def __init__(self, readings: list[Reading]) -> None:
        points = np.array([reading.face.points for reading in readings])
        self._side = round(np.median(np.ptp(points, axis=1).max(1)))
        corners = (points.min(1) + points.max(1) - self._side) / 2
        self._corners = gaussian_filter1d(corners, 3, axis=0)
        self.originals = [
            self.crop_frame(index, reading.frame.to_rgb()) for index, reading in enumerate(readings)
        ]
        self.scored = np.unique(np.linspace(0, len(readings) - 1, SCORED_FRAMES).astype(int))

    def crop_frame(self, index: int, image: np.ndarray) -> np.ndarray:
        """Crop the square from frame `index`."""
        square = resample_image(
            image, build_scaling(1, self._corners[index]), (self._side,) * 2, None
        )
        return cv2.resize(square, (SIDE, SIDE), interpolation=cv2.INTER_AREA)

    def compute_ssim(self, crops: Iterable[np.ndarray]) -> float:
        """Score the luma of the `scored` frames."""
        scores = []
        for index, crop in zip(self.scored, crops, strict=True):
            lumas = (cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) for rgb in (self.originals[index], crop))
            scores.append(structural_similarity(*lumas))
        return np.mean(scores)


def measure_mien_curve(split: Split, model: Model, readings: list[Reading], crop: Crop) -> Curve:
    """Return the rate and SSIM at each quality, counting the whole clip file."""
    size, start = readings[0].frame.display.size, readings[0].frame.time
    painter, rows = Painter(model, size[::-1]), []
    sent = [(reading.frame.time - start, reading.parameters) for reading in readings]
    for quality in QUALITIES:
        data = Clip.of(model, Stream(*size, round(1e6 / split.rate), quality), sent).to_bytes()
        received = [parameters for _, parameters in Clip.from_bytes(data).frames(model)]
        ssim = crop.compute_ssim(
            crop.crop_frame(index, painter.paint(received[index])) for index in crop.scored
        )
        rows.append((8e-3 * len(data) * split.rate / len(received), ssim))
    return np.array(rows)


def measure_x264_curve(split: Split, crop: Crop, options: dict[str, str]) -> Curve:
    """Return the rate and SSIM of the raw stream, with one key frame and no settings SEI."""
    rows = []
    for crf in CRFS:
        encoder = av.CodecContext.create("libx264", "w")
        encoder.width = encoder.height = SIDE
        encoder.pix_fmt, encoder.thread_count = "yuv420p", 1
        encoder.framerate = Fraction(split.rate).limit_denominator(1001)
        encoder.time_base = 1 / encoder.framerate
        encoder.options = options | {"crf": str(crf), "x264-params": "keyint=infinite:scenecut=0"}
        images = [av.VideoFrame.from_ndarray(rgb, format="rgb24") for rgb in crop.originals]
        for index, image in enumerate(images):
            image.pts = index
        packets = [packet for image in [*images, None] for packet in encoder.encode(image)]
        decoder = av.CodecContext.create("h264", "r")
        decoded = [image for packet in [*packets, None] for image in decoder.decode(packet)]
        data = b"".join(map(bytes, packets))
        size = len(data) - len(re.search(rb"x264 - core[^\0]*", data)[0])
        ssim = crop.compute_ssim(decoded[index].to_ndarray(format="rgb24") for index in crop.scored)
        rows.append((8e-3 * size * split.rate / len(images), ssim))
    return np.array(rows)


def interpolate_rates(ssims: np.ndarray, curve: Curve) -> np.ndarray:
    """Return the curve's rate at each SSIM, or NaN outside its range."""
    reached = np.maximum.accumulate(curve[:, 1])
    return np.exp(np.interp(ssims, reached, np.log(curve[:, 0]), np.nan, np.nan))


def diagonalize_code_axes(model: Model) -> Model:
    """Return the model with each parameter coded separately, at an equivalent step."""
    sizes = np.linalg.norm(np.linalg.inv(model.code_axes), axis=0)
    return Model(model.arrays | {"code_axes": np.diag(1 / sizes)})


def measure_file_size(model: Model) -> int:
    """Return a model's bytes on disk."""
    with TemporaryDirectory() as directory:
        model.save(Path(directory) / "model.npz")
        return (Path(directory) / "model.npz").stat().st_size


def measure_clip(split: Split, panel) -> None:
    """Print and plot one clip's curves."""
    model, affine_model = split.model, split.learn_model(Settings(bends=0))
    crop = Crop(split.track_test_frames(model))
    readings = split.track_test_frames(model, thrifty=True)  # as `mien encode` reads
    mien_rates, size = measure_mien_curve(split, model, readings, crop), measure_file_size(model)
    rate, ssim = mien_rates[QUALITIES.index(DEFAULT_QUALITY)]
    print(f"{split.path.name}: {size / 1000:.0f} kB; SSIM {ssim:.3f} at {rate:.2f} kbit/s")
    baselines = {name: measure_x264_curve(split, crop, options) for name, options in X264.items()}
    for name, curve in baselines.items():
        baseline_rate = interpolate_rates(ssim, curve)
        minutes = 8e-3 * size / (baseline_rate - rate) / 60
        print(f"  {name}: {baseline_rate:.1f} kbit/s; the model is paid for in {minutes:.1f} min")
    diagonal = baselines["mien, nothing shared"] = measure_mien_curve(
        split, diagonalize_code_axes(model), readings, crop
    )
    fraction = np.nanmedian(mien_rates[:, 0] / interpolate_rates(mien_rates[:, 1], diagonal))
    print(f"  bits, against coding each number alone: {fraction:.0%}")
    baselines["mien, no bends"] = measure_mien_curve(
        split, affine_model, split.track_test_frames(affine_model, thrifty=True), crop
    )
    print(f"  best SSIM with no bends: {baselines['mien, no bends'][-1, 1]:.3f}")
    panel.semilogx(*mien_rates.T, "o-", label="mien")
    for name, curve in baselines.items():
        panel.semilogx(*curve.T, ".--", label=name)
    ticks = [1, 2, 4, 8, 16, 32]
    panel.set(xlabel="kbit/s", xticks=ticks, xticklabels=ticks)
    panel.minorticks_off()


def main(data: Path, plot: Path | None) -> None:
    """Measure every clip."""
    figure, axes = create_figure()
    for split, panel in zip(load_splits(data), axes, strict=True):
        measure_clip(split, panel)
    axes[0].set_ylabel("SSIM")
    save_figure(figure, plot)


if __name__ == "__main__":
    main(**vars(parse_arguments(__doc__)))
