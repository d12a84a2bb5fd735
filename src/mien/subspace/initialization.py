"""Global initialization for Gauss-Newton: exhaustive template search, or a genetic search."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mien.subspace.factorization import compute_principal_axes, compute_quantile, subsample_evenly
from mien.subspace.inputs import Settings
from mien.subspace.model import Template, build_template, is_match, score_leave_one_out
from mien.subspace.pyramid import Level, iterate_batches
from mien.subspace.registration import MAX_TRAINING_IMAGES, Registration, register_images
from mien.subspace.warps import MOTION_DOF, resample_image, to_matrices

MAX_COARSE_DOF = MOTION_DOF["similarity"]  # the coarsest level cannot constrain more
SEARCH_RADIUS = 1 / 3  # in box sizes
SEARCH_ROTATIONS = np.radians(np.arange(-50, 51, 10))
SEARCH_LOG_SCALES = np.array([-0.24, -0.12, 0, 0.12, 0.24])
DISTANCE_PENALTY = 0.1  # selects the nearest of equal matches, as in a periodic pattern

POPULATION_SIZE = 300
GENERATION_COUNT = 13
BASIS_UPDATE_INTERVAL = 15  # in frames
GENETIC_ENERGY_FRACTION = 0.6
SELECTION_RANGE = (0.04, 0.12)  # the paper's q, in the first and the last generation
MUTATION_RANGE = (0.35, 0.03)  # likewise, as a fraction of `GENE_RANGES`
GENE_RANGES = np.array([0.6, 0.6, 0.7, 0.22])  # x, y, rotation and scale, in unit coordinates

SCHEDULE = [(1, 6.0), (1, 5.0), (1, 4.0), (1, 4.0), (1, 3.0), (1, 3.0)]
MIN_SCORE_GAIN = 0.03  # by which a search result must exceed the current score to replace it
SEARCH_MARGIN = 4  # in box sizes: the `margin` of a level that is searched
PROBE_COUNT = 24
MAX_RECOVERY_ATTEMPTS = 12


def search_template(
    level: Level, template: Template, indices: np.ndarray, transforms: np.ndarray, dof: int
) -> np.ndarray:
    """Search a range of similarities around each of `transforms`, and return the best matches."""
    grid = level.grid
    rotations = 2 * np.tan(SEARCH_ROTATIONS / 2) if dof >= MOTION_DOF["euclidean"] else [0]
    scales = SEARCH_LOG_SCALES if dof >= MOTION_DOF["similarity"] else [0]
    poses = np.array([[0, 0, rotation, scale] for rotation in rotations for scale in scales], float)
    to_unit = grid.to_unit @ grid.to_frame
    image = grid.scatter_samples(template.mean[None], 0, fill=0)[0]
    warps = np.linalg.inv(to_unit) @ to_matrices(-poses) @ to_unit
    filter_bank = np.stack([resample_image(image, warp, grid.shape, 0).ravel() for warp in warps])
    filter_bank /= np.linalg.norm(filter_bank, axis=1, keepdims=True) + 1e-6

    border = round(SEARCH_RADIUS * np.sqrt(image.size))
    rows, columns = np.mgrid[-border : border + 1, -border : border + 1].reshape(2, -1)
    translations = np.c_[columns, rows] * np.diag(to_unit)[:2]
    squared_distances = (translations**2).sum(1)[:, None] + (poses**2).sum(1)
    prior = (1 - DISTANCE_PENALTY * squared_distances.clip(max=2)).astype(np.float32)
    best_indices = np.empty(len(indices), int)
    for batch in iterate_batches(np.arange(len(indices)), len(translations) * image.size):
        search_areas = level.warp_images(indices[batch], transforms[batch], border)[..., 0]
        windows = sliding_window_view(np.nan_to_num(search_areas), grid.shape, (1, 2))
        windows = windows.reshape(-1, image.size)
        scores = windows @ filter_bank.T
        scores /= np.sqrt(np.vecdot(windows, windows) + 0.1 * image.size)[:, None]
        best_indices[batch] = (scores.reshape(len(batch), -1) * prior.ravel()).argmax(1)
    translation_indices, pose_indices = np.unravel_index(best_indices, prior.shape)
    translated = grid.compose_motion(transforms, translations[translation_indices])
    return grid.compose_motion(translated, poses[pose_indices])


def _search_genetically(
    level: Level, initial: np.ndarray, order: np.ndarray, dof: int, rng: np.random.Generator
) -> np.ndarray:
    """Register the images of `order` to the first of them, and return all transforms."""
    transforms, grid = initial.copy(), level.grid
    for start in range(1, len(order), BASIS_UPDATE_INTERVAL):
        registered = subsample_evenly(order[:start], MAX_TRAINING_IMAGES // 4)
        values = level.sample_images(registered, transforms[registered]).values
        basis, _ = compute_principal_axes(values, len(registered), GENETIC_ENERGY_FRACTION)
        # Fix the signs, so that a contrast-inverted match has a negative first coefficient.
        basis *= np.sign(basis @ values.mean(0))[:, None]
        for position in range(start, min(start + BASIS_UPDATE_INTERVAL, len(order))):
            index, previous = order[position], order[position - 1]
            previous_genes = grid.compute_motion(initial[previous], transforms[previous], dof)
            genes = _evolve_genes(level, index, initial[index], basis, previous_genes, rng)
            transforms[index] = grid.compose_motion(initial[index], genes)
    return transforms


def compute_rank_probabilities(count: int, q: float) -> np.ndarray:
    """Return selection probabilities by normalized geometric ranking. The fittest has about `q`."""
    return q * (1 - q) ** np.arange(count) / (1 - (1 - q) ** count)


def _evolve_genes(
    level: Level,
    index: int,
    initial: np.ndarray,
    basis: np.ndarray,
    previous_genes: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the fittest genes. A tenth of the population is initialized near `previous_genes`."""
    grid, ranges = level.grid, GENE_RANGES[: len(previous_genes)]
    crop, from_input = level.get_crop(index)
    crop = np.nan_to_num(crop)
    to_crop = from_input @ initial @ grid.from_unit
    points = np.vstack([grid.unit_coordinates.T, np.ones(grid.size, np.float32)])
    genes = rng.uniform(-1, 1, (POPULATION_SIZE, len(ranges))) * ranges
    genes[::10] = previous_genes + genes[::10] / 4
    genes[:2] = 0 * previous_genes, previous_genes
    selections = np.linspace(*SELECTION_RANGE, GENERATION_COUNT)
    mutations = np.geomspace(*MUTATION_RANGE, GENERATION_COUNT)
    for selection, mutation in zip(selections, mutations, strict=True):
        genes[:, 3:] = genes[:, 3:].clip(-1, 1)  # `to_matrices` has a pole at a scale gene of 2
        x, y, w = (to_crop @ to_matrices(genes)).astype(np.float32).swapaxes(0, 1) @ points
        values = cv2.remap(crop, x / w, y / w, cv2.INTER_LINEAR)
        # Fitness is the explained fraction of the energy, or a blank window would fit best.
        coefficients = values @ basis.T
        fitness = (coefficients**2).sum(1) / (np.vecdot(values, values) + 0.1 * grid.size)
        is_positive = coefficients[:, :1].sum(1) > 0
        ranked = genes[np.argsort(-np.where(is_positive, fitness, 0), kind="stable")]
        probabilities = compute_rank_probabilities(POPULATION_SIZE, selection)
        parents = ranked[rng.choice(POPULATION_SIZE, (2, POPULATION_SIZE), p=probabilities)]
        is_crossover = rng.random((POPULATION_SIZE, 1)) < 0.5
        genes = np.where(is_crossover, parents.mean(0), parents[0])  # the paper's alpha is 0.5
        genes += rng.normal(0, mutation, genes.shape) * ranges
        genes[:5] = ranked[:5]
    return genes[0]


def register_coarsely(
    level: Level, state: Registration, settings: Settings
) -> tuple[Registration, str]:
    """Return the best coarse registration, and the name of the start method that produced it."""
    dof, rng = min(settings.freedom, MAX_COARSE_DOF), np.random.default_rng(settings.seed)
    usable, candidates = np.flatnonzero(state.matched), []
    if settings.start in ("auto", "local"):
        local_state = register_images(level, state, dof, SCHEDULE)
        if settings.start == "local":
            return local_state, "local"
        candidates.append((local_state, "local"))
    if not candidates or _is_search_needed(level, local_state, dof):
        method = "genetic" if settings.start == "genetic" else "search"
        for seed in _select_seed_images(level, state, settings, rng):
            if method == "genetic":
                order = np.r_[seed, usable[usable > seed], usable[usable < seed][::-1]]
                transforms = _search_genetically(level, state.initial, order, dof, rng)
            else:
                seed_values = level.sample_images(np.array([seed]), state.initial[[seed]]).values[0]
                template, indices = Template(level.grid, seed_values), np.arange(len(state.initial))
                transforms = search_template(level, template, indices, state.initial, dof)
            candidate = replace(state, transforms=transforms)
            for _ in range(2):  # one iteration does not remove the mean of large warps
                candidate = candidate.remove_drift(level.grid, dof)
            candidates.append((register_images(level, candidate, dof, SCHEDULE[2:]), method))
    scores = [score_leave_one_out(level, candidate)[usable].mean() for candidate, _ in candidates]
    if settings.start == "auto":  # the local result wins ties, which periodic patterns produce
        scores[0] += MIN_SCORE_GAIN / 2
    best_state, method = candidates[int(np.argmax(scores))]
    return _recover_outliers(level, best_state, dof, strict=method != "local"), method


def _recover_outliers(level: Level, state: Registration, dof: int, strict: bool) -> Registration:
    """Search for low-scoring images around their initial transform, then around an inlier's.

    The second search repeats while it improves any score, so it follows a long drift in a sequence.
    """
    for attempt in range(MAX_RECOVERY_ATTEMPTS):
        scores = score_leave_one_out(level, state)
        min_ratio = 0.9 if strict and not attempt else 0.8
        is_inlier = state.matched & (scores >= min_ratio * compute_quantile(scores, 0.75))
        inliers, outliers = np.flatnonzero(is_inlier), np.flatnonzero(state.matched & ~is_inlier)
        if not len(inliers) or not len(outliers):
            break
        origins = state.initial[outliers]
        if attempt:
            positions = np.interp(outliers, inliers, np.arange(len(inliers)))
            nearest = inliers[positions.round().astype(int)]
            origins = origins @ np.linalg.solve(state.initial[nearest], state.transforms[nearest])
        template = build_template(level, replace(state, matched=is_inlier))
        transforms = state.transforms.copy()
        transforms[outliers], improved = _improve_by_search(
            level, template, outliers, transforms[outliers], origins, dof
        )
        state = replace(state, transforms=transforms)
        if attempt and not improved.any():
            break
    return state.remove_drift(level.grid, dof)


def _improve_by_search(
    level: Level,
    template: Template,
    indices: np.ndarray,
    transforms: np.ndarray,
    origins: np.ndarray,
    dof: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Search around `origins`. Return `transforms` with any improvements, and a mask of those."""
    candidates = search_template(level, template, indices, origins, dof)
    candidates = template.refine_transforms(level, indices, candidates, dof, 3)
    scores = template.score_images(level, indices, transforms)
    improved = template.score_images(level, indices, candidates) > scores + MIN_SCORE_GAIN
    return np.where(improved[:, None, None], candidates, transforms), improved


def locate_template(
    level: Level, template: Template, initial: np.ndarray, dof: int, min_score: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the transforms and scores of all images. Those below `min_score` are searched."""
    indices, dof = np.arange(len(initial)), min(dof, MAX_COARSE_DOF)
    transforms = template.refine_transforms(level, indices, initial, dof, len(SCHEDULE))
    scores = template.score_images(level, indices, transforms)
    if len(outliers := np.flatnonzero(scores < min_score)):
        transforms[outliers], _ = _improve_by_search(
            level, template, outliers, transforms[outliers], initial[outliers], dof
        )
        scores[outliers] = template.score_images(level, outliers, transforms[outliers])
    return transforms, scores


def _is_search_needed(level: Level, state: Registration, dof: int) -> bool:
    """Return whether a search improves on the local registration `state`, for a few images."""
    probes = subsample_evenly(np.flatnonzero(state.matched), PROBE_COUNT)
    scores = score_leave_one_out(level, state)[state.matched]
    median = compute_quantile(scores)
    if len(probes) < PROBE_COUNT or median < 0.5 or is_match(scores, median).mean() < 0.9:
        return True  # the mean of few or misaligned images is an unreliable template
    template = build_template(level, state)
    transforms, origins = state.transforms[probes], state.initial[probes]
    _, improved = _improve_by_search(level, template, probes, transforms, origins, dof)
    return bool(improved.sum() > 1)


def _select_seed_images(
    level: Level, state: Registration, settings: Settings, rng: np.random.Generator
) -> list[int]:
    """Return the first template image of each start: the reference, or high-scoring images."""
    usable, count = np.flatnonzero(state.matched), settings.starts
    if state.reference is not None and state.matched[state.reference]:
        return [state.reference] * (count if settings.start == "genetic" else 1)
    scores = score_leave_one_out(level, state)[usable]
    ranked = usable[np.argsort(-scores)[: max(count, len(usable) // 4)]]
    return [int(ranked[0]), *rng.permutation(ranked[1:])[: count - 1].tolist()]
