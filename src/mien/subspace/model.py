"""The learned model: an eigenspace for each region, and templates of the mean local contrast."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np

from mien.core.errors import MienError
from mien.core.settings import PathLike
from mien.io.archives import Arrays, load_archive, save_archive
from mien.subspace.factorization import PixelOutlierModel
from mien.subspace.grid import Grid
from mien.subspace.inputs import MAX_MODEL_PIXELS, Settings, validate_masks
from mien.subspace.pyramid import Level, Tone, iterate_batches
from mien.subspace.registration import Registration
from mien.subspace.solver import Solver, Warp

TEMPLATE_ROBUST_SCALE = 2.0  # local contrast has a standard deviation of about 1
MIN_SCORE = 0.3  # unrelated photographs score about 0.25 after registration
MIN_FRACTION_OF_MEDIAN_SCORE = 0.5
MAX_DISTANCE_RATIO = 1.15  # of 1 - correlation, after and before a refinement

ARCHIVE_KIND, FORMAT_VERSION = "subspace", 1


@dataclass(frozen=True, eq=False)
class Template:
    """The `mean` local contrast at the samples of `grid`."""

    grid: Grid
    mean: np.ndarray

    @cached_property
    def _solvers(self) -> dict[int, Solver]:
        return {}

    def refine_transforms(
        self, level: Level, indices: np.ndarray, transforms: np.ndarray, dof: int, max_steps: int
    ) -> np.ndarray:
        """Register images to the template by local optimization from `transforms`."""
        if dof not in self._solvers:
            outlier_model = PixelOutlierModel(np.full_like(self.mean, TEMPLATE_ROBUST_SCALE))
            self._solvers[dof] = Solver(Warp(self.grid, dof), [self.mean[None]], outlier_model)
        return self._solvers[dof].refine_transforms(level, indices, transforms, [1] * max_steps)[0]

    def score_images(
        self,
        level: Level,
        indices: np.ndarray,
        transforms: np.ndarray,
        contributions: np.ndarray | None = None,
        coverage_power: float = 0.25,
    ) -> np.ndarray:
        """Return each image's correlation with the template, penalized for partial coverage.

        `contributions`, the weight of each image in `mean`, makes the scores leave-one-out.
        """
        scores = np.zeros(len(indices))
        for batch in iterate_batches(np.arange(len(indices)), self.grid.size):
            values, valid = level.sample_images(indices[batch], transforms[batch])
            expected = valid * self.mean
            if contributions is not None:
                expected -= contributions[indices[batch], None] * values
            energy_product = np.vecdot(values, values) * np.vecdot(expected, expected)
            correlations = np.vecdot(values, expected) / np.sqrt(energy_product + 1e-6)
            scores[batch] = correlations * valid.mean(1) ** coverage_power
        return scores

    def is_degraded(
        self, level: Level, indices: np.ndarray, before: np.ndarray, after: np.ndarray
    ) -> np.ndarray:
        """Return where the transforms `after` match clearly worse, as under unmodeled lighting."""
        distance_before = 1 - self.score_images(level, indices, before, coverage_power=0)
        distance_after = 1 - self.score_images(level, indices, after, coverage_power=0)
        return distance_after > MAX_DISTANCE_RATIO * distance_before + 1e-4


def build_template(level: Level, state: Registration) -> Template:
    """Return the mean of the training images."""
    samples = state.sample_images(level, state.select_training_indices(level.grid))
    return Template(level.grid, samples.values.mean(0))


def score_leave_one_out(level: Level, state: Registration) -> np.ndarray:
    """Score every image against the mean of the other training images."""
    training_indices = state.select_training_indices(level.grid)
    contributions = np.zeros(len(state.transforms), np.float32)
    contributions[training_indices] = 1 / len(training_indices)
    indices = np.arange(len(contributions))
    return build_template(level, state).score_images(
        level, indices, state.transforms, contributions
    )


def is_match(scores: np.ndarray, median_score: float) -> np.ndarray:
    """Return which `scores` indicate the same object as a set that has `median_score`."""
    return scores >= max(MIN_SCORE, MIN_FRACTION_OF_MEDIAN_SCORE * median_score)


@dataclass(frozen=True, eq=False)
class Eigenspace:
    """The appearance model of one region, over its samples on the model's grid, in intensities.

    Parameters
    ----------
    mean : ndarray, shape (sample_count,)
    basis : ndarray, shape (rank, sample_count)
        The modes, as orthonormal rows.
    variances : ndarray, shape (rank,)
        The variance of each coefficient.
    total_variance : float
        The variance of the region, including that of the discarded modes.
    scale : ndarray, shape (sample_count,)
        The Geman-McClure scale.
    """

    mean: np.ndarray
    basis: np.ndarray
    variances: np.ndarray
    total_variance: float
    scale: np.ndarray

    @property
    def rank(self) -> int:
        """The number of modes."""
        return len(self.basis)


@dataclass(frozen=True, eq=False)
class Subspace:
    """Modular eigenspaces with one common motion, and the templates that locate them in an image.

    Intensities are integers divided by the maximum of their dtype, or unscaled floats.

    Parameters
    ----------
    grid : Grid
        The sample points in the aligned frame.
    regions : tuple of Eigenspace
    templates : tuple of Template
        The mean local contrast at each pyramid level, from coarse to fine.
    usual_agreements : tuple of float
        The median correlation of the training images with each of the first two templates.
    tone : Tone
        The mean and standard deviation of the training intensities.
    count : int
        The number of training images.
    settings : Settings
    """

    grid: Grid
    regions: tuple[Eigenspace, ...]
    templates: tuple[Template, ...]
    usual_agreements: tuple[float, ...]
    tone: Tone
    count: int
    settings: Settings

    @property
    def masks(self) -> np.ndarray:
        """The region masks in the aligned frame, of shape (region_count, height, width)."""
        return self.grid.frame_masks

    @property
    def shape(self) -> tuple[int, int]:
        """The (height, width) of the aligned frame."""
        return self.masks.shape[1:]

    @property
    def ranks(self) -> tuple[int, ...]:
        """The number of modes of each region."""
        return tuple(region.rank for region in self.regions)

    @property
    def scale(self) -> np.ndarray:
        """The Geman-McClure scale of all samples, in standard deviations of the intensities."""
        return np.hstack([region.scale for region in self.regions]) / self.tone.std

    def reconstruct(self, coefficients: Sequence[np.ndarray]) -> np.ndarray:
        """Render aligned images from their coefficients.

        Parameters
        ----------
        coefficients : sequence of ndarray
            One (image_count, rank) array per region.

        Returns
        -------
        ndarray, shape (image_count, height, width[, 3])
            Intensities, averaged where regions overlap, and NaN outside all regions.
        """
        pairs = zip(self.regions, coefficients, strict=True)
        rows = [region.mean + block @ region.basis for region, block in pairs]
        return self.grid.render_frames(np.hstack(rows))

    def to_arrays(self) -> Arrays:
        """Return the model as named arrays, which another model can embed in its file."""
        # The fields of `Settings` are the public keywords of `align`, so their names are stable.
        settings = json.dumps(asdict(self.settings), default=lambda item: np.asarray(item).tolist())
        arrays = {
            "masks": self.masks,
            "grid": np.array([*self.grid.shape, self.grid.channels]),
            "template_shapes": np.array([template.grid.shape for template in self.templates]),
            "usual_agreements": np.array(self.usual_agreements),
            "tone": np.array(self.tone),
            "count": np.array(self.count),
            "settings": np.array(settings),
        }
        for level, template in enumerate(self.templates):
            arrays[f"template_{level}"] = template.mean
        for index, region in enumerate(self.regions):
            arrays[f"mean_{index}"] = region.mean
            arrays[f"basis_{index}"] = region.basis
            arrays[f"variances_{index}"] = region.variances
            arrays[f"total_variance_{index}"] = np.asarray(region.total_variance)
            arrays[f"scale_{index}"] = region.scale
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Subspace:
        """Invert `to_arrays`. Raise `KeyError` or `ValueError` for missing or invalid `arrays`."""
        try:
            masks = validate_masks(arrays["masks"])
            settings = Settings(**json.loads(str(arrays["settings"])))
        except MienError as error:
            raise ValueError(error) from error
        *shape, channels = arrays["grid"].tolist()
        shapes = np.array([shape, *arrays["template_shapes"]], int)
        is_too_large = shapes.prod(1, float).max() > 2 * MAX_MODEL_PIXELS
        if channels not in (1, 3) or shapes.min() < 1 or is_too_large:
            raise ValueError("grid or template_shapes is out of range")
        grid = Grid(masks, tuple(shape), channels)
        templates = []
        for level, template_shape in enumerate(shapes[1:]):
            template_grid = Grid(np.any(masks, 0, keepdims=True), tuple(template_shape))
            mean = read_finite_array(arrays, f"template_{level}", template_grid.size)
            templates.append(Template(template_grid, mean))
        regions = [_read_eigenspace(arrays, *item) for item in enumerate(grid.regions)]
        scores = read_finite_array(arrays, "usual_agreements", min(len(templates), 2)).tolist()
        tone = Tone(*read_finite_array(arrays, "tone", 2).tolist())
        if not scores or tone.std <= 0 or any(region.scale.min() <= 0 for region in regions):
            raise ValueError("there is no template, or tone or scale is not positive")
        count = int(arrays["count"])
        return cls(grid, tuple(regions), tuple(templates), tuple(scores), tone, count, settings)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the model to `path` atomically. An existing file is an error unless `overwrite`."""
        save_archive(path, ARCHIVE_KIND, FORMAT_VERSION, self.to_arrays(), overwrite)

    @classmethod
    def load(cls, path: PathLike) -> Subspace:
        """Read the model that `save` wrote to `path`. Loading executes no code from the file."""
        return load_archive(path, ARCHIVE_KIND, FORMAT_VERSION, cls.from_arrays)


def _read_eigenspace(arrays: Arrays, index: int, region: slice) -> Eigenspace:
    size = region.stop - region.start
    rank = len(arrays[f"basis_{index}"])
    return Eigenspace(
        mean=read_finite_array(arrays, f"mean_{index}", size),
        basis=read_finite_array(arrays, f"basis_{index}", rank, size),
        variances=read_finite_array(arrays, f"variances_{index}", rank),
        total_variance=float(arrays[f"total_variance_{index}"]),
        scale=read_finite_array(arrays, f"scale_{index}", size),
    )


def read_finite_array(
    arrays: Arrays, name: str, *shape: int, dtype: type = np.float32
) -> np.ndarray:
    """Return `arrays[name]`. Raise `ValueError` unless it is finite and has `shape`."""
    if arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
        raise ValueError(f"{name} is not a finite array of shape {shape}")
    return arrays[name].astype(dtype)
