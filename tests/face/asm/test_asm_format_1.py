"""A model of format 1 still fits as it did.

format_1.npz was written by `mien train` at commit 0d8a094, from 35 renderings of the demo portrait
with 8 points. Never regenerate it.
"""

from pathlib import Path

import numpy as np
import pytest

import mien
from mien.face.asm.features import AlignedShape
from mien.face.asm.local_models import PROFILE_PIXELS, sample_profiles
from mien.face.asm.storage import load_model, save_model
from mien.geometry.transforms import Window

MODEL_PATH = Path(__file__).with_name("format_1.npz")
# The landmarks which that commit fitted to the portrait at half size.
EXPECTED_POINTS = np.column_stack(
    [
        [104.73, 119.74, 144.84, 160.07, 133.97, 116.45, 151.45, 135.63],
        [97.88, 97.05, 95.74, 94.42, 118.29, 139.72, 137.64, 166.9],
    ]
)


@pytest.mark.parametrize("box", [None, (75, 50, 110, 120)])
@pytest.mark.parametrize(("feature", "tolerance"), [("gradients", 0.5), ("profiles", 2)])
def test_format_1_model_fits_recorded_landmarks(puppet, box, feature, tolerance):
    (face,) = mien.find_faces(puppet.portrait, "asm", MODEL_PATH, box, feature)
    assert face.points == pytest.approx(EXPECTED_POINTS, abs=tolerance)
    assert face.openness == pytest.approx((1.08, 0.98), abs=0.2)


def test_migrated_profile_costs_equal_format_1_costs(puppet):
    profiles, level = load_model(MODEL_PATH).views["right"].profiles, 2
    window = Window(133 + 125j, 100)
    shape = AlignedShape(puppet.portrait[..., 1].copy(), window, window.to_local(EXPECTED_POINTS))
    _, features = sample_profiles(profiles.neighbors, shape, level)
    with np.load(MODEL_PATH) as file:
        names = "profiles", "whitening", "textures"
        mean, whitening, texture = (file[f"right.profiles.{name}"][level] for name in names)
    gradients, intensities = np.split(features, [PROFILE_PIXELS], axis=2)
    expected = (((gradients - mean[:, None]) @ whitening) ** 2).sum(2)
    expected += 8 * ((intensities - texture[:, None]) ** 2).sum(2)
    actual = ((features @ profiles.axes[level]) ** 2).sum(2)
    actual += (features * profiles.linear_weights[level][:, None]).sum(2)
    assert np.diff(actual) == pytest.approx(np.diff(expected), abs=0.01)


def test_format_1_model_round_trips_through_current_format(puppet, tmp_path):
    save_model(load_model(MODEL_PATH), tmp_path / "new.npz")
    (face,) = mien.find_faces(puppet.portrait, "asm", tmp_path / "new.npz", feature="profiles")
    assert face.points == pytest.approx(EXPECTED_POINTS, abs=2)
