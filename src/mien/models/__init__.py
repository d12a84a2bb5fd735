"""The bundled models. `training/` produces them, and docs/model-card.md describes them."""

from functools import cache
from pathlib import Path

import numpy as np

from mien.io.archives import read_arrays

WEIGHTS_DIRECTORY = Path(__file__).parent


@cache
def load_arrays(name: str) -> dict[str, np.ndarray]:
    """Load and cache the bundled file `name`.npz, as float64 arrays."""
    stored = read_arrays(WEIGHTS_DIRECTORY / f"{name}.npz")
    return {key: values.astype(np.float64) for key, values in stored.items()}
