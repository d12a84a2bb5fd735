from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mien.face.asm.features import compute_box_descriptor
from mien.face.asm.model import VIEWS, ViewSwitch, classify_pose
from mien.face.asm.training.classifiers import (
    fit_one_vs_rest,
    fit_relevance_weights,
    initialize_machine,
)
from mien.geometry.transforms import Window


def apply_votes(start, votes):
    switch = ViewSwitch(start)
    return [switch.add_vote(vote) or switch.view for vote in votes]


@pytest.mark.parametrize(
    ("pose", "views"),
    [
        ((0, 17), ("frontal",)),
        ((0, 18), ("frontal", "right")),
        ((0, 27), ("right", "frontal")),
        ((0, 28), ("right",)),
        ((10, -40), ("left",)),
        ((-30, 5), ("up",)),
        ((30, 5), ("down",)),
    ],
)
def test_adjacent_views_overlap_by_10_degrees(pose, views):
    assert classify_pose(*pose) == views


def test_view_switches_on_fifth_consecutive_vote():
    assert apply_votes("frontal", ["left"] * 5) == ["frontal"] * 4 + ["left"]
    assert set(apply_votes("frontal", (["left"] * 4 + ["up"]) * 3)) == {"frontal"}
    assert apply_votes("left", ["right"] * 10)[3::3] == ["left", "frontal", "right"]


@given(st.lists(st.tuples(st.sampled_from(VIEWS), st.integers(1, 12)), max_size=12))
def test_every_switch_is_to_or_from_frontal(runs):
    views = apply_votes("up", [view for view, frame_count in runs for _ in range(frame_count)])
    assert all(old == new or "frontal" in (old, new) for old, new in pairwise(["up", *views]))


def test_box_descriptor_has_3200_illumination_invariant_features(puppet):
    luma, box = puppet.portrait[..., 1].copy(), Window(130 + 100j, 110)
    bright, dim = compute_box_descriptor(luma, box), compute_box_descriptor(luma // 2 + 30, box)
    assert bright.shape == (3200,)
    assert np.corrcoef(bright, dim)[0, 1] > 0.97


def test_relevance_weights_are_sparse_and_accurate():
    rng = np.random.default_rng(0)
    design = rng.standard_normal((2000, 40))
    labels = rng.random(2000) < 1 / (1 + np.exp(-(2 * design[:, 3] - 3 * design[:, 7])))
    weights = fit_relevance_weights(design, labels.astype(float))
    assert weights[[3, 7]] == pytest.approx([2, -3], abs=0.35)
    assert np.count_nonzero(weights) < 20


def test_one_vs_rest_separates_nonlinear_classes():
    samples = np.random.default_rng(0).uniform(-1, 1, (900, 2)).astype(np.float32)
    classes = np.where(np.hypot(*samples.T) < 0.6, 0, 1 + (samples[:, 0] > 0))
    one_hot = np.eye(3, dtype=np.float32)[classes[:600]]
    untrained = initialize_machine(samples[:600], one_hot, axis_count=2, center_count=100, ridge=10)
    machine = fit_one_vs_rest(untrained, samples[:600], one_hot)
    assert (machine(samples[600:]).argmax(1) == classes[600:]).mean() > 0.93
    assert len(machine.centers) < 70
