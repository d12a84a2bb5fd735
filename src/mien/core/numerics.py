"""Log odds, ratios, ridge regression, and the allocation of temporary arrays."""

import math

import numpy as np


def logit(probability: np.ndarray | float, limit: float = 0.005) -> np.ndarray:
    """Return the log odds, after clipping `probability` to [limit, 1 - limit]."""
    clipped = np.clip(probability, limit, 1 - limit)
    return np.log(clipped / (1 - clipped))


def sigmoid(log_odds: np.ndarray | float) -> np.ndarray:
    """Return the logistic function of `log_odds`, the inverse of `logit`."""
    return np.asarray(1 + np.tanh(log_odds / 2)) / 2


def scalar_sigmoid(log_odds: float) -> float:
    """Return `sigmoid` of one float, without NumPy's overhead per call."""
    return 0.5 + 0.5 * math.tanh(log_odds / 2)


def solve_ridge(gram: np.ndarray, moments: np.ndarray, ridge: float | np.ndarray) -> np.ndarray:
    """Solve (X'X + ridge I) W = X'Y for W, given the (n, n) `gram` X'X and the `moments` X'Y.

    `ridge` is one number, or one for each of the n unknowns.
    """
    damped = gram.copy()
    damped[np.diag_indices(len(gram))] += ridge
    return np.linalg.solve(damped, moments)


def compute_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def retain_freed_memory() -> None:
    """Let temporary arrays reuse freed memory, instead of causing a page fault for every page.

    glibc returns memory to the system beyond twice the largest block that it has freed (mallopt(3),
    `M_MMAP_THRESHOLD`). The block here is never touched, so elsewhere this does nothing.
    """
    np.empty(16 << 20, np.uint8)
