"""The bundled network, on simulated people that it was not trained on."""

import sys
from pathlib import Path

import numpy as np
import pytest

from mien.events.movement_network import CLASSES, load_bundled_weights, predict_movement

sys.path.append(str(Path(__file__).parents[2]))
from training.gestures.simulation import simulate_recording


def test_probabilities_are_calibrated_on_new_simulations():
    rng = np.random.default_rng(1000)
    recordings = [simulate_recording(rng) for _ in range(30)]
    predictions = [predict_movement(angles, load_bundled_weights()) for angles, _ in recordings]
    probabilities = np.vstack([prediction.probabilities for prediction in predictions])
    targets = np.concatenate([classes for _, classes in recordings])
    for event_type in ("nod", "shake", "up_nod", "turn"):
        probability = probabilities[:, CLASSES.index(event_type)]
        is_true, is_predicted = targets == CLASSES.index(event_type), probability > 0.5
        expected_precision = pytest.approx(probability[is_predicted].mean(), abs=0.12)
        assert is_true[is_predicted].mean() == expected_precision, event_type
        assert is_predicted[is_true].mean() > 0.4, event_type
