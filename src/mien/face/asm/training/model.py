"""Train a whole model, and evaluate it on held-out images."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

import numpy as np

from mien.core import ibug
from mien.core.errors import MienError
from mien.core.face import IBUG_PARTS, Parts
from mien.core.pose import convert_rotation_to_pose
from mien.core.settings import PathLike, Progress, ignore_progress
from mien.face.asm.backend import AsmBackend
from mien.face.asm.detector import load_detector
from mien.face.asm.eyes import compute_eye_geometry
from mien.face.asm.features import LEVELS, align_to_reference, compute_reference_shape, fit_window
from mien.face.asm.model import (
    FRONTAL,
    MIRRORED_VIEWS,
    VIEWS,
    ActiveShapeModel,
    View,
    classify_pose,
    fit_face_3d,
    fit_from_window,
)
from mien.face.asm.storage import save_model
from mien.face.asm.training import classifiers, datasets
from mien.face.asm.training.datasets import Example, augment_example, occlude_example
from mien.face.asm.training.local_models import DescentTrainer, train_profile_model
from mien.geometry.shape_models import (
    DEFAULT_SPACE,
    NMF_BASES,
    ShapeSpace,
    fit_nmf_space,
    fit_pca_space,
)
from mien.geometry.transforms import Window, as_pairs

MIN_VIEW_EXAMPLES = 15
COPIES_PER_EXAMPLE, MIN_SAMPLES, MAX_SAMPLES = 30, 1500, 60_000
# Limits on the number of faces that each component is trained on.
MAX_MIRRORED, MAX_SHAPES, MAX_PROFILE_SAMPLES, MAX_EYELID_SAMPLES = 4000, 1500, 1500, 30_000
MIN_DETECTIONS, MAX_DETECTIONS = 5, 100

HOLDOUT_FRACTION, MAX_HOLDOUT_IMAGES = 0.15, 300
MAX_BACKGROUNDS = 500
MAX_IBUG_RESIDUAL = 0.035  # face widths; 68 points in another order fit the 3D face far worse


def fit_model(
    examples: Sequence[Example],
    parts: Parts,
    is_ibug: bool = False,
    backgrounds: Sequence[np.ndarray] = (),
    fit_space: Callable[[np.ndarray], ShapeSpace] = fit_nmf_space,
    progress: Callable[[float], None] = lambda fraction: None,
) -> ActiveShapeModel:
    """Train a model, deterministically. `backgrounds` are luma images without faces.

    Most components are trained on samples, which are augmented copies of `examples`.
    """
    rng = np.random.default_rng(0)
    shuffled = [examples[index] for index in rng.permutation(len(examples)).tolist()]
    examples = _merge_small_views(shuffled, parts)
    sample_count = np.clip(COPIES_PER_EXAMPLE * len(examples), MIN_SAMPLES, MAX_SAMPLES)
    image_indices = np.arange(sample_count) % len(examples)
    samples = [augment_example(examples[index], parts.mirror, rng) for index in image_indices]
    unaugmented = list(examples)
    if parts.mirror:
        unaugmented += [face.flip_horizontally(parts.mirror) for face in examples[:MAX_MIRRORED]]
    reference = compute_reference_shape(np.array([example.points for example in unaugmented]))
    spaces = {}
    for view in VIEWS:
        if shapes := [example.points for example in unaugmented if view in example.views]:
            spaces[view] = fit_space(align_to_reference(reference, np.array(shapes[:MAX_SHAPES])))
    progress(0.1)

    occluded = [
        occlude_example(sample, samples[index - 1], rng) for index, sample in enumerate(samples)
    ]
    trainer = DescentTrainer(occluded, image_indices, reference, spaces, rng)
    for level in LEVELS:
        trainer.train_level(level)
        progress(0.25 + 0.15 * level)
    views = {}
    for view, space in spaces.items():
        members = [sample for sample in samples if view in sample.views]
        profiles = train_profile_model(members[:MAX_PROFILE_SAMPLES], reference)
        views[view] = View(space, profiles, trainer.descent_maps[view])
    view_classifier = None
    if len(views) > 1:
        view_classifier = classifiers.train_view_classifier(samples, tuple(views), reference, rng)
    progress(0.8)

    regressor = None
    if parts.eyes:
        geometry = compute_eye_geometry(reference, parts.eyes)
        eye_samples = samples[:MAX_EYELID_SAMPLES]
        regressor = classifiers.train_eyelid_regressor(eye_samples, reference, geometry, rng)
    progress(0.9)
    model = ActiveShapeModel(
        reference=reference,
        parts=parts,
        is_ibug=is_ibug,
        views=views,
        view_classifier=view_classifier,
        extractors=trainer.extractors,
        eyelid_regressor=regressor,
        confidence_weights=np.empty(0),
        window_in_box=_estimate_window_in_box(examples[:MAX_DETECTIONS], reference),
    )
    weights = classifiers.train_confidence_weights(
        model, occluded, trainer.points, backgrounds, rng
    )
    return replace(model, confidence_weights=weights)


def _merge_small_views(examples: list[Example], parts: Parts) -> list[Example]:
    """Move the examples of views below `MIN_VIEW_EXAMPLES` to `FRONTAL`, which every model has."""

    def add_mirrored_views(views: list[str]) -> list[str]:
        mirrored = [MIRRORED_VIEWS[view] for view in views if view in MIRRORED_VIEWS]
        return views + mirrored if parts.mirror else views

    counts = Counter(add_mirrored_views([view for example in examples for view in example.views]))
    nearest_views = add_mirrored_views([example.views[0] for example in examples])
    large_views = {view for view in nearest_views if counts[view] >= MIN_VIEW_EXAMPLES}
    if FRONTAL not in large_views:
        large_views = set()
    merged = []
    for example in examples:
        views = tuple(view for view in example.views if view in large_views)
        merged.append(replace(example, views=views or (FRONTAL,)))
    return merged


def _estimate_window_in_box(examples: Sequence[Example], reference: np.ndarray) -> np.ndarray:
    """Return the median window in the detector's box; the identity if there are few detections."""
    estimates = []
    for example in examples:
        window = fit_window(reference, example.points)
        for box in list(load_detector().detect_boxes(example.image, side=72))[:1]:
            offset = window.center - box.center
            if abs(offset) < 0.4 * box.width and box.width > 0.5 * window.width:
                estimates.append([offset / box.axis, window.width / box.width])
    if len(estimates) < MIN_DETECTIONS:
        estimates = [[0, 1]]
    return np.median(as_pairs(np.array(estimates, complex)), 0)


@dataclass(frozen=True)
class Training:
    """A model trained on all images, and the held-out errors of one trained on a subset."""

    model: ActiveShapeModel
    image_counts: dict[str, int]  # by view
    errors: dict[Path, float]  # the landmarks' mean distance from their labels, in % of `unit`
    baseline_error: float  # the mean of that error for the mean shape, where the fit starts
    unit: str
    detection_rate: float  # the fraction of held-out faces that are found without a box

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the model to `path`, for `--method asm --model`."""
        save_model(self.model, path, overwrite)


def train(
    images: PathLike,
    parts: PathLike | None = None,
    shapes: str = DEFAULT_SPACE,
    bases: int = NMF_BASES,
    progress: Progress = ignore_progress,
) -> Training:
    """Train an active shape model on labelled images.

    Parameters
    ----------
    images
        A directory of 20 to 50,000 images, each with a `.pts` file of 4 to 500 points.
    parts
        A TOML file with the point indices of the eyes, the nose tip and the mirror pairs.
    shapes
        The shape model: "nmf" or "pca".
    bases
        The number of NMF bases.
    progress
        Called with the work completed and the total.

    Returns
    -------
    Training
        `save(path)` writes the model. `errors` maps each held-out image to its mean landmark
        error, in % of the eye span, or of the face's size if the eyes are not named.
    """
    if shapes not in ("nmf", "pca") or bases < 1:
        expected = "shapes must be 'nmf' or 'pca', and bases at least 1"
        raise MienError(f"{expected}; got shapes={shapes!r} and bases={bases}")
    labels = datasets.read_labels(Path(images))
    is_ibug = _is_ibug(list(labels.values()))
    examples, backgrounds = _load_examples(Path(images), labels, is_ibug)
    model_parts = IBUG_PARTS if is_ibug else Parts()
    if parts is not None:
        mean = compute_reference_shape(np.array(list(labels.values())))
        overrides = asdict(datasets.read_parts(Path(parts), mean)).items()
        model_parts = replace(model_parts, **{name: part for name, part in overrides if part})

    def train_subset(paths: Sequence[Path], completed_count: int) -> ActiveShapeModel:
        return fit_model(
            [examples[path] for path in paths],
            model_parts,
            is_ibug,
            backgrounds=[backgrounds[path] for path in paths if path in backgrounds],
            fit_space=partial(fit_nmf_space, bases=bases) if shapes == "nmf" else fit_pca_space,
            progress=lambda fraction: progress(completed_count + fraction, 2),
        )

    paths = Random(0).sample(list(labels), len(labels))
    holdout_count = min(round(HOLDOUT_FRACTION * len(paths)), MAX_HOLDOUT_IMAGES)
    holdout_paths = paths[:holdout_count]
    trial_model, rng = train_subset(paths[holdout_count:], 0), np.random.default_rng(0)
    scores = [_evaluate_example(trial_model, examples[path], rng) for path in holdout_paths]
    errors, baseline_errors, detections = zip(*scores, strict=True)
    model = train_subset(paths, 1)
    nearest_views = (example.views[0] for example in examples.values())
    view_counts = Counter(view if view in model.views else FRONTAL for view in nearest_views)
    return Training(
        model,
        image_counts={view: view_counts[view] for view in model.views},
        errors=dict(zip(holdout_paths, errors, strict=True)),
        baseline_error=sum(baseline_errors) / holdout_count,
        unit="the eyes' span" if model_parts.eyes else "the face's size",
        detection_rate=sum(detections) / holdout_count,
    )


def _is_ibug(shapes: list[np.ndarray]) -> bool:
    if len(shapes[0]) != ibug.POINT_COUNT:
        return False
    residuals = [fit_face_3d(points).residual_rms for points in shapes[:200]]
    return bool(np.median(residuals) < MAX_IBUG_RESIDUAL)


def _load_examples(
    directory: Path, labels: dict[Path, np.ndarray], is_ibug: bool
) -> tuple[dict[Path, Example], dict[Path, np.ndarray]]:
    """Return each image's cropped face, and the backgrounds of up to `MAX_BACKGROUNDS` images."""
    examples, backgrounds = {}, {}
    background_step = len(labels) // MAX_BACKGROUNDS + 1
    for index, (path, points) in enumerate(labels.items()):
        luma = datasets.read_labeled_image(path, points)
        views = _infer_views(path.relative_to(directory), points, is_ibug)
        examples[path] = Example(luma, points, views).crop_face()
        if index % background_step == 0:
            backgrounds[path] = datasets.extract_background(luma, points)
    return examples, backgrounds


def _infer_views(path: Path, points: np.ndarray, is_ibug: bool) -> tuple[str, ...]:
    """Take the view from the nearest parent directory that is named for one, or from the pose."""
    for directory in path.parents:
        if directory.name.lower() in VIEWS:
            return (directory.name.lower(),)
    if not is_ibug:
        return (FRONTAL,)
    pitch, yaw, _ = convert_rotation_to_pose(fit_face_3d(points).rotation)
    return classify_pose(pitch, yaw)


def _evaluate_example(
    model: ActiveShapeModel, example: Example, rng: np.random.Generator
) -> tuple[float, float, bool]:
    """Return the errors after and before a fit from a jittered box, and whether it is detected."""
    span_points = example.points[list(sum(model.parts.eyes, ())) or slice(None)]
    span = np.linalg.norm(span_points - span_points[:, None], axis=2).max() + 1e-6

    def measure_error(points: np.ndarray) -> float:
        return 100 * float(np.linalg.norm(points - example.points, axis=1).mean() / span)

    luma, window, backend = example.image, model.compute_window(example.points), AsmBackend(model)
    start = datasets.jitter_window(Window(window.center, window.width), rng, 0.04, 0.07, 0)
    fit = fit_from_window(model, backend.feature, luma, start, min_confidence=0)
    proposals = backend.propose_windows(luma, thorough=True)
    accepted = filter(None, (backend.initialize_fitter(luma, proposal) for proposal in proposals))
    centers = (model.compute_window(face.points).center for _, face in accepted)
    is_detected = any(abs(center - window.center) < window.width / 5 for center in centers)
    return measure_error(fit.points), measure_error(start.to_image(model.reference)), is_detected
