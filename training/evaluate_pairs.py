"""Check the action units on synthetic pairs: python -m training.evaluate_pairs DATA WORK.

Each pair shows one held-out face twice, with a different head rotation and camera noise. The two
images have either the same expression, or one that differs on one side only.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit

from mien.face.network import layout
from mien.face.network.runtime import load_network
from training.evaluate import print_table
from training.networks.expression import render_samples
from training.simulation.library import Library
from training.units import get_opposite_unit

CHUNK_COUNT, CHUNK_SIZE = 80, 64
MIN_MOVEMENT, MAX_STILL_MOVEMENT = 0.2, 0.03  # of a unit's label, from 0 to 1


def measure_changes(library: Library) -> tuple[np.ndarray, np.ndarray]:
    """Return the expected and the predicted (pairs, units) changes, where the face is visible."""
    network, expected, predicted = load_network("expression"), [], []
    for _ in range(CHUNK_COUNT):
        samples = render_samples(library, CHUNK_SIZE)
        batch = {name: values.numpy() for name, values in samples.items()}
        output = network(batch["patches"][:, 0], batch["facing"].view(np.complex64)[:, 0].tolist())
        visibility = np.minimum(batch["mouth_visibility"], batch["brow_visibility"])
        is_visible = visibility.reshape(-1, 2).min(1) > 0.9
        labels = expit(batch["action_units"])
        units = expit(output[:, layout.EXPRESSION_OUTPUTS["action_unit_logits"]])
        expected.append((labels[1::2] - labels[::2])[is_visible])
        predicted.append((units[1::2] - units[::2])[is_visible])
    return np.concatenate(expected), np.concatenate(predicted)


def main(data_directory: Path, work_directory: Path) -> None:
    """Print each unit's response to the head alone, and to a movement of the other side."""
    torch.manual_seed(0)
    library = Library(data_directory, work_directory)
    library.is_validating = library.is_favoring_sides = True
    expected, predicted = measure_changes(library)
    is_unchanged, rows = (expected == 0).all(1), []
    for column, unit in enumerate(layout.EXPRESSION_UNITS):
        row = [f"`{unit}`", f"{np.abs(predicted[is_unchanged, column]).mean():.3f}", "", ""]
        if (opposite := layout.EXPRESSION_UNITS.index(get_opposite_unit(unit))) != column:
            is_moved = np.abs(expected[:, column]) > MIN_MOVEMENT
            is_one_sided = is_moved & (np.abs(expected[:, opposite]) < MAX_STILL_MOVEMENT)
            response = np.sign(expected[is_one_sided, column]) @ predicted[is_one_sided]
            row[2:] = str(is_one_sided.sum()), f"{response[opposite] / response[column]:.2f}"
        rows.append(row)
    print_table(["Action unit", "Change with the head", "One-sided pairs", "Other side"], rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
