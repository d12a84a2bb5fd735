"""Drive one person's model with another's face, by coupled component analysis (section 5.3)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from mien.appearance.canvas import (
    EYES,
    MEASURES,
    SHARED,
    SIGNAL_SCALES,
    fill_gaps,
    measure_expression,
    refit_lips,
)
from mien.appearance.matching import (
    COLUMNS,
    compute_baseline,
    compute_ramp_features,
    list_common_signals,
    list_missing_expressions,
    match_pairs,
    stack_measures,
    transfer_measures,
)
from mien.appearance.model import STRAIN_UNIT, Model
from mien.appearance.rendering import Painter, TimedParameters
from mien.appearance.tracking import (
    FaceEigentracker,
    Reading,
    create_default_backend,
    eigentrack,
    read_size_and_rate,
)
from mien.core.errors import MienError, warn
from mien.core.numerics import solve_ridge
from mien.core.settings import PathLike, Progress, ignore_progress
from mien.face.detection import limit_opencv_threads
from mien.geometry.transforms import fit_similarity_matrix
from mien.identity.people import Choice
from mien.io.files import write_file_atomically
from mien.media.writing import write_video
from mien.subspace.color_fitting import AFFINE_DOF, GAIN_COUNT
from mien.subspace.grid import Grid
from mien.subspace.solver import Parameters
from mien.subspace.warps import warp_points

ENERGY = 0.995

EYE_REGIONS = MEASURES[EYES]
MIN_WINK = 0.15  # a smaller difference in openness between the eyes is noise
METADATA = {"comment": "Synthetic video: an avatar animated by mien. It is not a recording."}

# Noise variances of a coupling's inputs: coefficients (in standard deviations) and measures.
PAIRED_NOISE, MATCHED_NOISE, MEASURE_NOISE = 0.05, 2.0, 0.003

PAIR_COLUMNS = ("source_frame", "target_frame")
MIN_PAIR_COUNT = 3

# The first block sets the driver's median position and open-eye baseline. The rest are shorter.
CALIBRATION_FRAMES, BLOCK_FRAMES = 450, 32


@dataclass(frozen=True, eq=False)
class Coupling:
    """A low-rank linear map."""

    source_mean: np.ndarray
    analysis: np.ndarray  # (source size, components)
    synthesis: np.ndarray  # (components, target size)
    target_mean: np.ndarray

    def predict(self, source: np.ndarray) -> np.ndarray:
        """Return the target's row for each of the source's."""
        return (source - self.source_mean) @ self.analysis @ self.synthesis + self.target_mean


def fit_coupling(source: np.ndarray, target: np.ndarray, ridge: float | np.ndarray) -> Coupling:
    """Minimize |target - source A S|^2 over low-rank A and S, for paired rows.

    `ridge` is the noise variance of each column of `source`.
    """
    source_mean, target_mean = source.mean(0), target.mean(0)
    source, target = source - source_mean, target - target_mean
    weights = solve_ridge(source.T @ source, source.T @ target, len(source) * ridge)
    _, singular_values, axes = np.linalg.svd(source @ weights, full_matrices=False)
    energies = np.cumsum(singular_values**2)
    synthesis = axes[: np.searchsorted(energies, ENERGY * energies[-1]) + 1]
    return Coupling(source_mean, weights @ synthesis.T, synthesis, target_mean)


class ExpressionTransfer:
    """Couples each region separately, so that an eye cannot correlate with the mouth.

    Both eyes have the same inputs and pairs, so they move together, apart from a wink.

    `pairs` holds indices into both models' samples; if None, expressions are matched. The first
    call calibrates the driver's median position and open-eye baseline.
    """

    def __init__(self, source: Model, target: Model, pairs: np.ndarray | None) -> None:
        self._source, self._target, self._is_matched = source, target, pairs is None
        source_samples = source.samples
        self._signal_names = list_common_signals(source_samples, target.samples)
        if self._is_matched:
            self._source_measures, self._target_measures = source_measures, target_measures = [
                stack_measures(samples.expressions, samples.signals, self._signal_names)
                for samples in (source_samples, target.samples)
            ]
            self._last_measures = compute_baseline(source_measures)
        strains = target.samples.strains if self._is_matched else target.samples.strains[:, :0]
        rows = np.hstack([target.samples.bends, target.samples.coefficients, strains])
        self._target_rows = rows
        self._regions = []
        for source_name, name in zip(source.canvas.names, target.canvas.names, strict=True):
            source_names = EYE_REGIONS if source_name in EYE_REGIONS else [source_name]
            indices = np.arange(source.size)
            columns = np.hstack([indices[source.parts[part]] for part in (SHARED, *source_names)])
            inputs = np.hstack([source_samples.bends, source_samples.coefficients[:, columns]])
            if pairs is None:
                queries, inputs, outputs = match_pairs(
                    source_measures, inputs, target_measures, rows, name
                )
                features = compute_ramp_features(queries, target_measures, name)
                widths = [inputs.shape[1], features.shape[1]]
                noise = np.repeat([MATCHED_NOISE, MEASURE_NOISE], widths)
                coupling = fit_coupling(np.hstack([inputs, features]), outputs, noise)
            else:
                coupling = fit_coupling(inputs[pairs[:, 0]], rows[pairs[:, 1]], PAIRED_NOISE)
            self._regions.append((name, columns, coupling))
        self._blends = _compute_blend_matrices(target, strains.shape[1])
        source_grid, target_grid = source.canvas.grid, target.canvas.grid
        corners = warp_points(target_grid.corners, target.base_transform)
        self._base_transform = fit_similarity_matrix(target_grid.corners, corners)
        self._to_source = source_grid.from_unit @ target_grid.to_unit
        self._median_transform: np.ndarray | None = None
        self.missing: set[str] = set()  # driver expressions that the target lacks

    def __call__(
        self, driver_measures: dict[Parameters, np.ndarray]
    ) -> dict[Parameters, Parameters]:
        """Map each of the driver's parameters, given with its measures, to the target's."""
        rows = ((fit.transform, fit.bend, fit.coefficients) for fit in driver_measures)
        driver = Parameters(*map(np.array, zip(*rows, strict=True)))
        measures = np.array(list(driver_measures.values()))
        if self._median_transform is None:
            source_grid = self._source.canvas.grid
            corners = np.median(warp_points(source_grid.corners, driver.transform), 0)
            self._median_transform = fit_similarity_matrix(source_grid.corners, corners)
            # The tracker applied this normalization to the training video.
            self._eye_baseline = np.maximum(np.quantile(measures[:, EYES], 0.7, 0), 0.4)
        if self._is_matched:
            measures = self._transfer_measures(measures)
        outputs = np.zeros((len(measures), self._target_rows.shape[1]))
        lower, upper = self._target_rows.min(0), self._target_rows.max(0)
        for (name, columns, coupling), blend in zip(self._regions, self._blends, strict=True):
            inputs = np.hstack([driver.bend, driver.coefficients[:, columns]])
            if self._is_matched:
                region_measures = _select_eye(measures, name) if name in EYE_REGIONS else measures
                features = compute_ramp_features(region_measures, self._target_measures, name)
                inputs = np.hstack([inputs, features])
            outputs += coupling.predict(inputs).clip(lower, upper) @ blend
        ends = np.cumsum([len(self._target.canvas.bends), self._target.size])
        bends, coefficients, strains = np.split(outputs, ends, 1)
        reference = self._median_transform @ self._to_source
        motions = np.linalg.solve(reference, driver.transform @ self._to_source)
        if strains.size:
            motions = _replace_strains(self._target.canvas.grid, motions, strains)
        transferred = Parameters(self._base_transform @ motions, bends, coefficients)
        return {parameters: transferred[row] for row, parameters in enumerate(driver_measures)}

    def _transfer_measures(self, rows: np.ndarray) -> np.ndarray:
        """Map the driver's rows of `COLUMNS`, which may hold NaN, into the target's range."""
        rows[:, EYES] /= self._eye_baseline
        filled = np.transpose([*map(fill_gaps, rows.T, self._last_measures, strict=True)])
        self._last_measures = filled[-1]
        signals = dict(zip(COLUMNS, filled.T, strict=True))
        measures = stack_measures(filled[:, : len(MEASURES)], signals, self._signal_names)
        source, target = self._source_measures, self._target_measures
        self.missing.update(list_missing_expressions(measures, source, target))
        return transfer_measures(measures, source, target)


def _replace_strains(grid: Grid, motions: np.ndarray, strains: np.ndarray) -> np.ndarray:
    """Keep the similarity in each of `motions`, with the target's own stretch and shear.

    Those vary with expression, so the driver's would distort the target's.
    """
    similarities = fit_similarity_matrix(grid.corners, warp_points(grid.corners, motions))
    return grid.compose_motion(similarities, np.pad(STRAIN_UNIT * strains, ((0, 0), (4, 0))))


def _select_eye(measures: np.ndarray, region: str) -> np.ndarray:
    """Give both eyes their mean openness or, during a wink, that of the eye `region`."""
    mean = measures[:, EYES].mean(1)
    offsets = measures[:, EYE_REGIONS.index(region)] - mean
    offsets *= np.interp(2 * np.abs(offsets), (MIN_WINK, 2 * MIN_WINK), (0, 1))
    selected = measures.copy()
    selected[:, EYES] = (mean + offsets)[:, None]
    return selected


def _compute_blend_matrices(model: Model, strain_count: int) -> np.ndarray:
    """Return matrices that blend the regions' predictions, each dominant in its own region."""
    flows, basis = model.solver.warp.fields[:, AFFINE_DOF:], model.solver.bases[0][GAIN_COUNT:]
    bend_count, regions = flows.shape[1], model.canvas.grid.regions
    metrics = np.zeros((len(regions), bend_count + model.size, bend_count + model.size))
    for metric, region in zip(metrics, regions, strict=True):
        region_flows = flows[..., region]
        metric[:bend_count, :bend_count] = (region_flows @ region_flows.swapaxes(1, 2)).sum(0)
        metric[bend_count + GAIN_COUNT :, bend_count + GAIN_COUNT :] = (
            basis[:, region] @ basis[:, region].T
        )
        metric /= region.stop - region.start
    blends = metrics @ np.linalg.inv(metrics.sum(0) + 1e-10 * np.eye(metrics.shape[1]))
    blends = np.pad(blends, ((0, 0), (0, strain_count), (0, strain_count)))
    strain_indices = np.arange(metrics.shape[1], blends.shape[1])
    blends[-1, strain_indices, strain_indices] = 1  # the last region is the face
    return blends


def read_pairs(path: Path, source: Model, target: Model) -> np.ndarray:
    """Return (pair_count, 2) sample indices, from a table of 0-based video frame indices."""
    from mien.io.table_reader import read_table  # imports pandas

    has_all, expected = set(PAIR_COLUMNS).issubset, " and ".join(PAIR_COLUMNS)
    table = read_table(path, has_all, PAIR_COLUMNS.__contains__, expected, as_text=True)
    if len(table) < MIN_PAIR_COUNT:
        raise MienError(f"{path}: has {len(table)} pairs; give at least {MIN_PAIR_COUNT}")
    rows = []
    for name, model in zip(PAIR_COLUMNS, (source, target), strict=True):
        cells = table[name].fillna("").items()
        rows.append(
            [_parse_sample(model, cell, f"{path}: line {line}: {name}") for line, cell in cells]
        )
    return np.transpose(rows)


def _parse_sample(model: Model, cell: str, location: str) -> int:
    # 1,000 and 1.000 may mean one or a thousand.
    if not (match := re.fullmatch(r"\s*(\d{1,12})([.,]00?)?\s*", cell)):
        description = repr(cell) if cell else "empty"
        raise MienError(f"{location} is {description}; write a whole number with no separators")
    frame, sample_indices = int(match[1]), model.samples.sample_indices
    if frame >= len(sample_indices) or sample_indices[frame] < 0:
        raise MienError(f"{location} {frame} is not a frame that the model was learned from")
    return int(sample_indices[frame])


def animate(
    video: PathLike,
    source: Model,
    target: Model,
    output: PathLike,
    *,
    pairs: PathLike | None = None,
    choice: Choice | None = None,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> tuple[int, int]:
    """Render one model with the motion and expression of another person's face.

    Use it only with the consent of both people.

    Parameters
    ----------
    video, source
        The driver's video and model. `choice` and `progress` are as in `eigentrack`.
    target, output
        The model to animate, and the MP4 file to write, with the video's timestamps and audio.
        Its `comment` tag says that it is synthetic.
    pairs
        A table of `source_frame` and `target_frame` with equal expressions. By default, matched.

    Returns
    -------
    frame_count, fit_count : int
        The number of frames, and of those in which the driver was found.
    """
    source_count, target_count = len(source.canvas.names), len(target.canvas.names)
    if source_count != target_count:
        counts = f"the source has {source_count} regions and the target {target_count}"
        raise MienError(f"{counts}; use models with the same regions")
    pair_indices = tracker = None
    if pairs is not None:
        pair_indices = read_pairs(Path(pairs), source, target)
    elif not (source.canvas.landmarks and target.canvas.landmarks):
        raise MienError("a model learned from masks has no expressions to match; give --pairs")
    if source.canvas.landmarks:
        tracker = FaceEigentracker(source, choice or Choice(), reuse_fits=True, extrapolate=False)
    driver = _measure_driver(eigentrack(video, source, choice, progress, tracker))
    transfer = ExpressionTransfer(source, target, pair_indices)
    visible: list[bool] = []

    def generate_frames() -> Iterator[TimedParameters]:
        """Yield the target's parameters, repeating the last while the driver is not visible."""
        bend = np.zeros(len(target.canvas.bends))
        last = Parameters(target.base_transform, bend, np.zeros(target.size))
        while block := list(islice(driver, BLOCK_FRAMES if any(visible) else CALIBRATION_FRAMES)):
            driver_measures = {fit: measures for _, fit, measures in block if fit}
            transferred = transfer(driver_measures) if driver_measures else {}
            for time, parameters, _ in block:
                last = transferred[parameters] if parameters else last
                visible.append(bool(parameters))
                yield time, last

    with write_file_atomically(Path(output), overwrite) as temporary_path, limit_opencv_threads():
        images = Painter(target, target.scene_shape).film(generate_frames())
        _, rate = read_size_and_rate(video)
        write_video(
            temporary_path, images, rate, audio_source=Path(video), fast=True, metadata=METADATA
        )
    if pairs is None and not list_common_signals(source.samples, target.samples):
        warn(
            video,
            "a model stores no signals, so smiles are not matched; learn it again",
        )
    for expression in sorted(transfer.missing):
        warn(video, f"the target's video never showed {expression}, so the avatar cannot")
    return len(visible), sum(visible)


def _measure_driver(
    readings: Iterator[Reading],
) -> Iterator[tuple[float, Parameters | None, np.ndarray]]:
    """Yield each frame's time, parameters and `COLUMNS`. An unmeasured signal is NaN."""
    backend, last, measures = create_default_backend(is_still_image=True), None, np.zeros(0)
    for reading in readings:
        if reading.parameters is not last and (face := reading.face):
            points = refit_lips(backend, reading.frame.luma, face.points)
            curves = face.get_curve_values()
            measures = np.r_[
                measure_expression(points, np.array(face.openness), face.pose),
                [curves.get(name, np.nan) for name in SIGNAL_SCALES],
            ]
        last = reading.parameters
        yield reading.frame.time, last, measures
