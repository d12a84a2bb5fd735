"""Match the expressions of two people by their measures, for an avatar.

Arrays of measures are (frames, len(COLUMNS)). A measure that is skipped is 0 throughout.
"""

import numpy as np

from mien.appearance.canvas import EYES, MEASURE_SCALES, MEASURES, MOUTH_OPENING, SIGNAL_SCALES
from mien.appearance.model import TrainingSamples

COLUMNS = (*MEASURES, *SIGNAL_SCALES)
SCALES = np.r_[MEASURE_SCALES, list(SIGNAL_SCALES.values())]
MOUTH_WIDTH, BROWS, SMILE, BROW_RAISE, GAZE_PITCH, GAZE_YAW = map(
    COLUMNS.index, ("mouth_width", "brows", "smile", "brow_raise", "gaze_pitch", "gaze_yaw")
)
# The measures that match each region and the bends, with their weights in the neighbor search. Both
# eyes have the same, so that they are drawn from the same frames and look in the same direction.
EYE_WEIGHTS = {"left_eye": 4, "right_eye": 4, "brows": 0.25, "brow_raise": 1}
EYE_WEIGHTS |= {"gaze_pitch": 1, "gaze_yaw": 1}
MOUTH_WEIGHTS = {"mouth_opening": 12, "mouth_width": 0.25, "smile": 2.5}
REGION_WEIGHTS = {
    "left_eye": EYE_WEIGHTS,
    "right_eye": EYE_WEIGHTS,
    "mouth": MOUTH_WEIGHTS,
    "face": MOUTH_WEIGHTS | {"left_eye": 2, "right_eye": 2, "brows": 0.25, "brow_raise": 1.5},
}
# Every region is regressed on the pose: a mouth from a lowered head, warped as on a raised one,
# would appear closed.
POSE_WEIGHTS = {"pitch": 0, "yaw": 0}
# The ridge of each measure in the local regression, in squared `SCALES`. The lip gap has priority:
# extrapolating a smile as far would part the lips.
RIDGES = {"left_eye": 0.05, "right_eye": 0.05, "mouth_opening": 0.005, "brow_raise": 0.15}
RIDGES |= {"gaze_pitch": 0.05, "gaze_yaw": 0.05, "smile": 1, "pitch": 0.02, "yaw": 0.02}
DEFAULT_RIDGE = 0.3
MAX_NEIGHBOR_COUNT, NEIGHBOR_FRACTION = 10, 0.1
BANDWIDTH_FACTOR = 4  # the regression's kernel spans this many times the neighbor count
MIN_KERNEL_WEIGHT = 1e-4  # distant frames determine the slopes that the near ones leave open
KNOT_COUNT = 4

# An expressive video has raised brows in its median frame, so rest is below that.
REST_QUANTILE = 0.25
# Few frames show eyes wider than usual, so most of the driver's range maps below the target's rest.
SOURCE_EYE_QUANTILE, TARGET_EYE_QUANTILE = 0.65, 0.4
MIN_OPEN_FRACTION = 0.6  # of the usual openness; less is a blink, not rest
CLOSED_EYE_THRESHOLD = 0.3
OPEN_MOUTH_THRESHOLD = 0.1  # in eye spans; pursed lips measure less
SMILE_THRESHOLD = 0.5
MIN_BROW_RAISE, MIN_GAZE_DEGREES = 0.12, 12  # from rest; a smaller change is not reported
MIN_RANGE_RATIO = 0.4  # the target's largest change over the driver's


def stack_measures(
    expressions: np.ndarray, signals: dict[str, np.ndarray], signal_names: list[str]
) -> np.ndarray:
    """Return the `MEASURES` in `expressions` and the named `signals`, as one array."""
    measures = np.zeros((len(expressions), len(COLUMNS)))
    measures[:, : len(MEASURES)] = expressions
    for name in signal_names:
        measures[:, COLUMNS.index(name)] = signals[name]
    if "brow_raise" in signal_names:  # it replaces the brows' landmarks, which vary with pitch
        measures[:, BROWS] = 0
    return measures


def list_common_signals(source: TrainingSamples, target: TrainingSamples) -> list[str]:
    """Return the names of the signals that both models have stored."""
    return [name for name in source.signals if name in target.signals]


def compute_baseline(measures: np.ndarray, eye_quantile: float = 0.5) -> np.ndarray:
    """Return each measure's value at rest. That of the eyes is `eye_quantile` of the open ones."""
    baseline, openness = np.median(measures, 0), measures[:, EYES].mean(1)
    is_open = openness >= MIN_OPEN_FRACTION * np.quantile(openness, 0.7)
    baseline[EYES] = np.quantile(measures[is_open, EYES], eye_quantile, 0)
    baseline[BROW_RAISE] = np.quantile(measures[:, BROW_RAISE], REST_QUANTILE)
    baseline[MOUTH_OPENING] = np.quantile(measures[:, MOUTH_OPENING], 0.02)
    baseline[SMILE] = 0  # a smile has the same meaning for everyone
    return baseline


def transfer_measures(measures: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Map `measures` from one person to another, given the training measures of each.

    Baseline maps to baseline, and a range wider than the target's is compressed into it.
    """
    source_baseline = compute_baseline(source, SOURCE_EYE_QUANTILE)
    target_baseline = compute_baseline(target, TARGET_EYE_QUANTILE)
    gains_below, gains_above = (
        np.minimum(
            np.abs(limit(target, 0) - target_baseline)
            / np.maximum(np.abs(limit(source, 0) - source_baseline), SCALES / 2),
            1,
        )
        for limit in (np.min, np.max)
    )
    gains_below[EYES] = target_baseline[EYES] / np.maximum(source_baseline[EYES], 0.2)  # 0 to 0
    changes = measures - source_baseline
    transferred = target_baseline + changes * np.where(changes < 0, gains_below, gains_above)
    return transferred.clip(target.min(0), target.max(0))


def list_missing_expressions(
    driver: np.ndarray, source: np.ndarray, target: np.ndarray
) -> list[str]:
    """Return the expressions in `driver` that `target` lacks. `source` sets the driver's rest."""
    driver_min, target_min = (measures[:, EYES].mean(1).min() for measures in (driver, target))
    driver_max, target_max = (measures[:, MOUTH_OPENING].max() for measures in (driver, target))
    driver_changes = driver - compute_baseline(source)
    target_changes = target - compute_baseline(target)

    def is_out_of_range(column: int, sign: int, min_change: float) -> bool:
        change = (sign * driver_changes[:, column]).max()
        target_change = (sign * target_changes[:, column]).max()
        return bool(change > min_change and target_change < MIN_RANGE_RATIO * change)

    missing = {
        "shut eyes": driver_min < CLOSED_EYE_THRESHOLD <= target_min,
        "an open mouth": driver_max > OPEN_MOUTH_THRESHOLD > target_max,
        "so wide a mouth": MIN_RANGE_RATIO * driver_max > target_max >= OPEN_MOUTH_THRESHOLD,
        "a smile": driver[:, SMILE].max() >= SMILE_THRESHOLD > target[:, SMILE].max(),
        "a face with no smile": driver[:, SMILE].min() < SMILE_THRESHOLD <= target[:, SMILE].min(),
        "raised brows": is_out_of_range(BROW_RAISE, 1, MIN_BROW_RAISE),
    }
    for name, column in (("up or down", GAZE_PITCH), ("to the side", GAZE_YAW)):
        is_missing = any(is_out_of_range(column, sign, MIN_GAZE_DEGREES) for sign in (-1, 1))
        missing[f"a look so far {name}"] = is_missing
    return [name for name, is_missing in missing.items() if is_missing]


def _get_columns(region: str) -> tuple[list[int], np.ndarray]:
    """Return the indices of the measures that match `region`, and their weights."""
    weights = REGION_WEIGHTS[region] | POSE_WEIGHTS
    return [*map(COLUMNS.index, weights)], np.array(list(weights.values()))


def match_pairs(
    source: np.ndarray,
    source_rows: np.ndarray,
    target: np.ndarray,
    target_rows: np.ndarray,
    region: str,
) -> list[np.ndarray]:
    """Return each pair's measures in the target's range, its source row and its target row.

    Every source frame is paired. So is each target frame outside their range, since a driver who
    never blinked in training may blink later.
    """
    queries = transfer_measures(source, source, target)
    lower, upper = queries.min(0) - SCALES, queries.max(0) + SCALES
    is_extreme = ((target < lower) | (target > upper))[:, _get_columns(region)[0]].any(1)
    as_source = transfer_measures(target[is_extreme], target, source)
    target_matches = _interpolate_rows(queries, target, target_rows, region)
    return [
        np.vstack([queries, target[is_extreme]]),
        np.vstack([source_rows, _interpolate_rows(as_source, source, source_rows, region)]),
        np.vstack([target_matches, target_rows[is_extreme]]),
    ]


def _interpolate_rows(
    queries: np.ndarray, measures: np.ndarray, rows: np.ndarray, region: str
) -> np.ndarray:
    """For each query, average the nearest `rows` and correct the residual by local regression.

    A global regression would not do: the effect of a smile on the lip gap depends on that gap.
    """
    columns, weights = _get_columns(region)
    queries, measures = (values[:, columns] / SCALES[columns] for values in (queries, measures))
    distances = np.square((queries[:, None] - measures) * weights).sum(2)
    distances -= distances.min(1, keepdims=True)
    count = min(MAX_NEIGHBOR_COUNT, int(NEIGHBOR_FRACTION * len(rows)) + 1)
    order = np.argsort(distances, 1, kind="stable")[:, : BANDWIDTH_FACTOR * count]
    nearest, bandwidths = order[:, :count], np.take_along_axis(distances, order[:, -1:], 1)
    kernel = np.exp(-distances / np.maximum(bandwidths, 1e-3)) + MIN_KERNEL_WEIGHT
    kernel /= kernel.sum(1, keepdims=True)
    means = kernel @ measures
    covariances = np.tensordot(kernel, measures[:, :, None] * measures[:, None], 1)
    covariances -= means[:, :, None] * means[:, None]
    covariances += np.diag([RIDGES.get(COLUMNS[column], DEFAULT_RIDGE) for column in columns])
    residuals = queries - measures[nearest].mean(1)
    residuals[:, np.equal(columns, MOUTH_WIDTH)] = 0  # it would change the opening
    directions = np.linalg.solve(covariances, residuals[..., None])[..., 0]
    row_weights = kernel * (directions @ measures.T - np.vecdot(directions, means)[:, None])
    return rows[nearest].mean(1) + row_weights @ rows


def compute_ramp_features(measures: np.ndarray, target: np.ndarray, region: str) -> np.ndarray:
    """Expand a region's measures in a piecewise-linear basis, to model half-closed eyes."""
    columns, _ = _get_columns(region)
    step = np.maximum(np.ptp(target[:, columns], axis=0) / KNOT_COUNT, 1e-6)
    steps = (measures[:, columns] - target[:, columns].min(0)) / step
    ramps = (steps[..., None] - np.arange(KNOT_COUNT)).clip(0, 1)
    return (ramps * (step / SCALES[columns])[:, None]).reshape(len(steps), -1)
