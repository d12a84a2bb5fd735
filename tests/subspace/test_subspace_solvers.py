import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.synthetic_stacks import SIDE, compute_errors, make_stack, make_texture, render_view

from mien.subspace.factorization import (
    TiledBasis,
    compute_principal_axes,
    compute_robust_weights,
    solve_basis,
    solve_coefficients,
)
from mien.subspace.grid import Grid
from mien.subspace.initialization import compute_rank_probabilities
from mien.subspace.pyramid import Level, Tone
from mien.subspace.registration import (
    Dynamics,
    Registration,
    RobustFactors,
    register_images,
    solve_coupled_steps,
)
from mien.subspace.warps import (
    MOTION_DOF,
    Bends,
    build_pixel_grid,
    compute_flow_polynomials,
    remap_image,
    to_matrices,
    to_parameters,
    warp_points,
)

CENTER_MASK = np.pad(np.ones((1, SIDE - 20, SIDE - 20), bool), ((0, 0), (10, 10), (10, 10)))

seeds = st.integers(0, 2**32 - 1)


def compute_robust_cost(residuals, scale):
    """Return rho of equation 2 for (images, samples) residuals and a (samples,) scale."""
    return residuals**2 / (residuals**2 + scale**2)


@given(seeds, st.sampled_from([2, 3, 4, 6]))
def test_parameters_round_trip_and_negation_gives_the_inverse(seed, dof):
    parameters = np.random.default_rng(seed).uniform(-0.4, 0.4, dof)
    assert to_parameters(to_matrices(parameters), dof) == pytest.approx(parameters, abs=1e-9)
    assert to_matrices(parameters) @ to_matrices(-parameters) == pytest.approx(np.eye(3), abs=1e-9)


@given(seeds, st.sampled_from(list(MOTION_DOF.values())))
def test_the_jacobian_is_the_derivative_of_the_warp(seed, dof):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(-1, 1, 2)
    direction, flows = rng.normal(size=dof), compute_flow_polynomials(dof)
    displacement = warp_points([[x, y]], to_matrices(1e-7 * direction))[0] - (x, y)
    terms = np.array([x, y, 1, x * x, x * y, y * y])[: flows.shape[1]]
    assert terms @ flows @ direction == pytest.approx(1e7 * displacement, abs=1e-4)


@given(st.floats(0.05, 20), st.floats(0.1, 5))
def test_weights_are_the_cost_derivative_divided_by_the_residual(residual, scale):
    derivative = (
        np.diff(compute_robust_cost(residual + np.array([-1e-5, 1e-5]), np.array(scale)))[0] / 2e-5
    )
    weight = compute_robust_weights(np.array([residual]), np.array([scale]), np.ones(1))[0]
    assert 2 * weight == pytest.approx(derivative / residual, rel=1e-3)


@given(seeds, st.integers(1, 6))
def test_closed_form_updates_ignore_zero_weight_samples(seed, rank):
    rng = np.random.default_rng(seed)
    coefficients = rng.normal(size=(60, rank)).astype(np.float32)
    basis = rng.normal(size=(rank, 80)).astype(np.float32)
    weights = rng.uniform(0.5, 1, (60, 80)).astype(np.float32)
    weights[rng.random((60, 80)) < 0.2] = 0
    values = np.where(weights > 0, coefficients @ basis, 99)
    assert solve_coefficients(values, weights, basis) == pytest.approx(coefficients, abs=1e-3)
    assert solve_basis(values, weights, coefficients, 0 * basis) == pytest.approx(basis, abs=0.03)


@given(seeds, st.integers(5, 14), st.integers(5, 14))
def test_tiled_basis_ignores_zero_weight_pixels(seed, height, width):
    rng = np.random.default_rng(seed)
    coefficients = np.c_[np.ones(90), rng.normal(size=(90, 2))].astype(np.float32)
    basis = rng.normal(size=(3, height, width, 3)).astype(np.float32)
    weights = np.ones((90, height, width), np.float32)
    weights[::3, :5, 2:] = 0
    images = np.where(weights[..., None], np.tensordot(coefficients, basis, 1), 99)
    tiled = TiledBasis(zip(images, weights, strict=True), coefficients)
    assert tiled.solve_images(np.arange(3), weights[1] > 0) == pytest.approx(basis, abs=0.04)


@given(seeds, st.floats(0.1, 0.99))
def test_rank_is_the_minimum_for_the_energy_fraction(seed, energy_fraction):
    values = np.random.default_rng(seed).normal(size=(12, 40)).astype(np.float32)
    axes, energies = compute_principal_axes(values, 12, energy_fraction)
    assert axes @ axes.T == pytest.approx(np.eye(len(axes)), abs=1e-4)
    assert energies[:-1].sum() - 1e-3 < energy_fraction * (values**2).sum() < energies.sum() + 1e-3


@given(seeds, st.integers(2, 9))
def test_coupled_steps_preserve_the_mean_and_reduce_differences(seed, frame_count):
    values = np.random.default_rng(seed).normal(size=(frame_count, 3))
    identities = np.tile(np.eye(3), (frame_count, 1, 1))
    steps = solve_coupled_steps(identities, 0 * values, identities[1:], np.diff(values, axis=0))
    assert steps.sum(0) == pytest.approx(0, abs=1e-6)
    after, before = (
        np.square(np.diff(series, axis=0)).sum() for series in (values + steps, values)
    )
    assert after < before


def test_appearance_dynamics_separate_jitter_from_a_translation_like_mode():
    """Without dynamics, a slow mode that resembles a translation absorbs the real jitter."""
    count, scene = 40, make_texture(0, sigmas=(3, 6))
    gradient_mode = np.gradient(scene, axis=1) + 0.02 * (make_texture(1) - 0.5)
    strengths = 3 * np.sin(np.linspace(0, 2 * np.pi, count))
    translations = np.random.default_rng(0).uniform(-0.02, 0.02, count)
    pairs = zip(strengths, translations, strict=True)
    views = [
        render_view(scene + strength * gradient_mode, [translation, 0])
        for strength, translation in pairs
    ]
    images, truth = map(np.array, zip(*views, strict=True))
    state = Registration.from_initial(np.tile(np.eye(3), (count, 1, 1)))
    level = Level(images, Grid.from_masks(CENTER_MASK, SIDE**2), state.transforms, Tone(0.5, 0.1))
    jitters = []
    for strength in (0, 1):
        result = register_images(
            level, state, 2, [(2, 8.0)] * 3, dynamics=Dynamics(appearance=strength)
        )
        jitters.append(np.diff((truth @ result.transforms)[:, 0, 2], 2).std())
    assert jitters[1] < 0.5 * jitters[0]


def test_bends_are_estimated_jointly_with_the_transforms():
    images, truth = make_stack(12, translation=0.03, rotation=0.03, noise=0)
    coordinates = build_pixel_grid((SIDE, SIDE))
    flow = np.cos(coordinates[..., ::-1] / 8)
    coefficients = np.linspace(-1, 1, 12, dtype=np.float32)
    pairs = zip(images, coefficients, strict=True)
    images = [remap_image(image, coordinates - coefficient * flow) for image, coefficient in pairs]
    grid = Grid(CENTER_MASK, (44, 44), bends=Bends((SIDE, SIDE), flow[None]))
    state = Registration.from_initial(np.tile(np.eye(3), (12, 1, 1)), np.zeros((12, 1)))
    result = register_images(Level(images, grid, state.transforms), state, 6, [(1, 4.0)] * 8)
    assert result.bends[:, 0] - result.bends.mean() == pytest.approx(coefficients, abs=0.08)
    assert compute_errors(result.transforms, truth).max() < 0.2


@given(st.integers(0, 99))
def test_inverse_field_cancels_the_bend(seed):
    coarse = np.random.default_rng(seed).uniform(-4, 4, (4, 4, 2)).astype(np.float32)
    flow = cv2.resize(coarse, (40, 40))
    inverse = Bends((80, 80), flow[None]).compute_inverse_field(np.ones(1))
    assert (
        np.abs(inverse + remap_image(flow, build_pixel_grid((40, 40)) + inverse / 2)).mean() < 0.05
    )


@given(st.integers(2, 400), st.floats(0.01, 0.5))
def test_rank_probabilities_are_a_normalized_geometric_sequence(count, q):
    probabilities = compute_rank_probabilities(count, q)
    assert probabilities.sum() == pytest.approx(1)
    assert probabilities[1:] == pytest.approx((1 - q) * probabilities[:-1])


def test_cost_decreases_at_a_fixed_scale():
    images, _ = make_stack(translation=0.05, rotation=0.04)
    images[::4, 20:32, 20:32] = 1
    start, indices = np.tile(np.eye(3), (20, 1, 1)), np.arange(20)
    level = Level(images, Grid.from_masks(CENTER_MASK, SIDE**2), start, Tone(0, 0.1))
    state, costs = Registration.from_initial(start), []
    factors = RobustFactors(level.sample_images(indices, start))
    for _ in range(6):
        samples = level.sample_images(indices, state.transforms)
        for _ in range(2):
            factors.run_iteration(samples, 1, None)
            residuals = samples.values - factors.coefficients @ factors.basis
            costs.append(compute_robust_cost(residuals, factors.scale).sum())
        state = register_images(level, state, 6, [(1, 4.0)])
    assert (np.diff(costs) < 1e-3 * costs[0]).all()
    assert costs[-1] < 0.7 * costs[0]
