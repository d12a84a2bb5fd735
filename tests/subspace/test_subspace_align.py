import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.transform import ProjectiveTransform, warp
from support.synthetic_stacks import (
    SIDE,
    compute_errors,
    make_stack,
    make_texture,
    render_view,
    to_uint8,
)

import mien
from mien.subspace import initialization, pyramid, registration
from mien.subspace.warps import MOTION_DOF, build_resize_transform, build_scaling


@pytest.mark.parametrize("motion", MOTION_DOF)
def test_each_motion_model_is_recovered(motion):
    images, truth = make_stack(motion=motion)
    result = mien.align(images, motion=motion)
    assert compute_errors(result.transforms, truth).max() < 0.1
    assert result.converged.all()
    linear = result.transforms[:, :2, :2]
    if motion == "translation":
        assert np.allclose(linear, np.eye(2))
    if motion in ("euclidean", "similarity"):
        area = np.linalg.det(linear)[:, None, None] if motion == "similarity" else 1
        assert np.allclose(linear @ linear.swapaxes(1, 2) / area, np.eye(2))
    assert result.transforms[:, 2, :2].any() == (motion == "projective")


@settings(max_examples=12)
@given(st.integers(0, 1000), st.integers(2, 30), st.floats(0, 0.3), st.floats(0, 0.4))
def test_defaults_recover_motion_for_any_image_count_and_range(seed, count, translation, rotation):
    images, truth = make_stack(count, translation=translation, rotation=rotation, seed=seed)
    assert compute_errors(mien.align(images).transforms, truth).max() < 0.25


@settings(max_examples=8)
@given(st.sampled_from([1e-9, 1e-3, 255, 1e9]), st.sampled_from([-1, 0, 300]))
def test_alignment_is_invariant_to_intensity_gain_and_offset(gain, offset):
    images, truth = make_stack(16)
    assert (
        compute_errors(mien.align(gain * (images.astype(float) + offset)).transforms, truth).max()
        < 0.1
    )


def test_occluded_pixels_get_low_weights():
    images, truth = make_stack(30)
    occluded = np.zeros(images.shape, np.float32)
    for index, (top, left) in enumerate(np.random.default_rng(0).integers(8, 40, (9, 2))):
        occluded[index, top : top + 16, left : left + 16] = 1
    result = mien.align(np.where(occluded, 1.0, images))
    aligned_occlusion = np.stack(
        [result.warp(index, mask, fill=0.5) for index, mask in enumerate(occluded)]
    )
    assert result.weights[aligned_occlusion > 0.99].mean() < 0.05
    assert result.weights[aligned_occlusion == 0].mean() > 0.8
    assert compute_errors(result.transforms, truth).max() < 0.15


@pytest.mark.parametrize("start", ["genetic", "search", "auto"])
def test_global_start_recovers_motion_beyond_the_local_range(start):
    images, truth = make_stack(18, translation=0.4, rotation=0.4)
    result = mien.align(images, start=start)
    assert compute_errors(result.transforms, truth).max() < 0.15
    assert result.start == ("genetic" if start == "genetic" else "search")
    assert np.median(compute_errors(mien.align(images, start="local").transforms, truth)) > 3


def test_the_best_of_several_starts_is_kept(monkeypatch):
    images, truth = make_stack(18, translation=0.4, rotation=0.4)
    # The first start of each call returns its initial transforms unchanged.
    searches = iter([lambda *arguments: arguments[3], initialization.search_template] * 2)
    monkeypatch.setattr(initialization, "search_template", lambda *args: next(searches)(*args))
    monkeypatch.setattr(initialization, "MAX_RECOVERY_ATTEMPTS", 0)
    assert (
        compute_errors(mien.align(images, start="search", starts=2).transforms, truth).max() < 0.15
    )
    assert (
        np.median(compute_errors(mien.align(images, start="search", starts=1).transforms, truth))
        > 3
    )


def test_small_motion_uses_the_local_start():
    assert mien.align(make_stack(30)[0]).start == "local"


def test_genetic_start_is_determined_by_the_seed():
    images, _ = make_stack(4, translation=0.3)
    results = (mien.align(images, start="genetic", starts=1, seed=seed) for seed in (1, 1, 2))
    first, repeated, reseeded = (result.transforms for result in results)
    assert (first == repeated).all()
    assert (first != reseeded).any()


def make_smooth_sequence(count=30):
    motions = 0.15 * np.sin(np.linspace(0, 3, count)[:, None] + [0, 2])
    return map(
        np.array,
        zip(*(render_view(make_texture(0), parameters) for parameters in motions), strict=True),
    )


def test_motion_dynamics_interpolate_blank_frames():
    images, truth = make_smooth_sequence()
    images[14:16] = 0.5
    results = (mien.align(images, motion_dynamics=strength) for strength in (0, 0.05))
    without_term, with_term = (compute_errors(result.transforms, truth) for result in results)
    assert without_term[14:16].min() > 1.5
    assert with_term.max() < 0.15


def test_appearance_dynamics_interpolate_a_missing_frame():
    strengths = np.linspace(0, 0.5, 20)
    images = make_texture(0, SIDE) + strengths[:, None, None] * (make_texture(1, SIDE) - 0.5)
    images[15] = np.nan
    results = (mien.align(images, rank=1, appearance_dynamics=strength) for strength in (0, 0.05))
    without_term, with_term = (result.coefficients[0][:, 0] for result in results)
    step = abs(without_term[14] - without_term[13])
    assert abs(without_term[15] - without_term[[14, 16]].mean()) > 3 * step
    assert abs(with_term[15] - without_term[[14, 16]].mean()) < 0.2 * step


def test_appearance_dynamics_favor_low_frequency_modes():
    slow_mode, fast_mode = (make_texture(seed, SIDE, sigmas=(1.5,)) - 0.5 for seed in (1, 2))
    times = np.arange(40)[:, None, None]
    images = (
        make_texture(0, SIDE)
        + 0.1 * np.sin(times / 6) * slow_mode
        + 0.1 * (-1) ** times * fast_mode
    )
    for strength, expected in ((0, fast_mode), (1, slow_mode)):
        basis = mien.align(images, rank=1, appearance_dynamics=strength).model.regions[0].basis
        assert abs(np.corrcoef(basis[0], expected.ravel())[0, 1]) > 0.95


def test_sequence_is_aligned_beyond_the_search_range():
    views = [render_view(make_texture(0), [0, 0, rotation]) for rotation in np.linspace(0, 2, 30)]
    images, truth = map(np.array, zip(*views, strict=True))
    assert compute_errors(mien.align(images, reference=0).transforms, truth).max() < 0.15


def test_regions_have_common_motion_and_separate_ranks():
    images, truth = make_stack(25)
    images[:, 52:] = make_texture(5, SIDE)[52:]  # a static caption outside the masks
    masks = np.zeros((2, SIDE, SIDE), bool)
    masks[0, 6:44, 6:34] = masks[1, 10:44, 30:58] = True
    result = mien.align(images, masks, rank=[3, 4])
    assert compute_errors(result.transforms, truth).max() < 0.15
    assert result.transforms[0] == pytest.approx(np.eye(3), abs=1e-6)
    assert [block.shape for block in result.coefficients] == [(25, 3), (25, 4)]
    reconstructions = result.model.reconstruct(result.coefficients)
    assert (np.isnan(reconstructions[0]) == ~masks.any(0)).all()
    assert np.nanmean(np.abs(reconstructions - result.aligned)) < 0.01
    assert not result.weights[:, ~masks.any(0)].any()


def test_initial_transforms_find_a_small_object_in_large_frames():
    images, truth = make_stack(16)
    corners = np.random.default_rng(0).integers(0, 300, (16, 2))
    pairs = zip(images, corners, strict=True)
    frames = [np.pad(image, [(y, 300 - y), (x, 300 - x)], "edge") for image, (x, y) in pairs]
    offsets = np.array([build_scaling(1, corner) for corner in corners])
    result = mien.align(frames, np.ones((48, 48)), initial=offsets @ build_scaling(1, (8, 8)))
    assert result.aligned.shape == (16, 48, 48)
    assert compute_errors(np.linalg.inv(offsets) @ result.transforms, truth, 48).max() < 0.1


def test_transforms_match_opencv_and_skimage_and_apply_to_resized_images_and_points():
    color_images, truth = make_stack(
        16, "projective", scene=np.dstack([make_texture(seed) for seed in range(3)])
    )
    result = mien.align(color_images, motion="projective")
    assert compute_errors(result.transforms, truth).max() < 0.1
    image, transform, interior = color_images[3], result.transforms[3], np.s_[12:-12, 12:-12]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    opencv_result = cv2.warpPerspective(image, transform, (SIDE, SIDE), flags=flags)
    skimage_result = warp(image, ProjectiveTransform(transform))
    assert np.abs(opencv_result - result.aligned[3])[interior].max() < 0.005
    assert np.abs(skimage_result - result.aligned[3])[interior].max() < 0.005
    upsampled = result.warp(3, cv2.resize(image, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC))
    assert np.abs(upsampled[1::3, 1::3] - result.aligned[3])[interior].mean() < 0.004
    point = np.array([[20, 30]])
    assert result.to_input(3, point) == pytest.approx(ProjectiveTransform(transform)(point))
    assert result.to_aligned(3, result.to_input(3, point)) == pytest.approx(point)


def test_crops_resized_copies_and_depths_can_be_mixed():
    stack, truth = make_stack(16)
    images = list(stack)
    images[2], truth[2] = stack[2][4:-6, 8:], truth[2] @ build_scaling(1, (8, 4))
    images[5] = cv2.resize(stack[5], (160, 160))
    truth[5] = truth[5] @ build_resize_transform((160, 160), (SIDE, SIDE))
    images[7], images[9] = to_uint8(stack[7]), np.dstack([stack[9]] * 3)
    result = mien.align(images)
    assert compute_errors(result.transforms, truth).max() < 0.15
    assert (result.aligned[7].dtype, result.aligned[9].shape) == (np.uint8, (SIDE, SIDE, 3))


def test_alignment_beyond_the_training_cache_and_grid_limits(monkeypatch):
    monkeypatch.setattr(registration, "MAX_TRAINING_IMAGES", 16)
    monkeypatch.setattr(pyramid, "CACHE_BYTES", 50_000)
    images, truth = make_stack(40)
    result = mien.align(images, model_pixels=32 * 32)
    assert compute_errors(result.transforms, truth).max() < 0.2
    assert (result.model.grid.shape, result.weights.shape) == ((32, 32), (40, SIDE, SIDE))


@pytest.mark.parametrize("index", [0, 7])
@pytest.mark.parametrize("unrelated_image", [0, 0.5, np.nan, make_texture(99, SIDE)])
def test_unmatched_image_is_flagged_and_does_not_affect_the_others(unrelated_image, index):
    images, truth = make_stack()
    images[index] = unrelated_image
    result = mien.align(images)
    assert np.flatnonzero(~result.converged).tolist() == [index]
    assert result.transforms[index] == pytest.approx(np.eye(3))
    assert compute_errors(result.transforms[result.matched], truth[result.matched]).max() < 0.1


def test_nan_and_infinite_pixels_are_treated_as_missing():
    images, truth = make_stack()
    images[np.random.default_rng(0).random(images.shape) < 0.02] = np.nan
    images[3, 20:40, 20:40] = np.inf
    result = mien.align(images)
    assert compute_errors(result.transforms, truth).max() < 0.15
    assert np.isfinite(result.errors).all()
    assert not result.weights[3, 27:33, 27:33].any()


@pytest.mark.parametrize("count", [1, 20])
def test_identical_images_get_identity_transforms(count):
    image = to_uint8(make_texture(0, SIDE))
    result = mien.align([image] * count, appearance_dynamics=0.1)
    assert np.allclose(result.transforms, np.eye(3), atol=1e-3)
    assert (result.aligned == image).all()
    assert result.converged.all()
    assert result.model.ranks == (0,)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"images": []}, "0 images"),
        ({"images": np.zeros((32, 32))}, "one image"),
        ({"images": np.zeros((3, 4, 32))}, "each side"),
        ({"images": np.zeros((3, 32, 32, 7))}, "shape"),
        ({"images": np.zeros((3, 32, 32))}, "blank"),
        ({"images": ["a.png"]}, "not an array"),
        ({"images": [make_texture(seed, SIDE) for seed in range(12)]}, "nothing in common"),
        ({"masks": np.zeros((SIDE, SIDE))}, "mask 0 is empty"),
        ({"masks": np.ones((20, 30))}, "30x20"),
        ({"initial": np.zeros((3, 3))}, "invertible"),
        ({"reference": 9}, "reference"),
        ({"rank": [1, 2]}, "2 ranks"),
        ({"motion": "elastic"}, "motion must be"),
        ({"energy": np.nan}, "energy must be"),
    ],
)
def test_invalid_input_error_names_the_cause(arguments, cause):
    with pytest.raises(mien.MienError, match=cause):
        mien.align(**{"images": make_stack(3)[0]} | arguments)


def test_real_digits_get_a_sharper_mean_without_scale_drift(data):
    files = sorted((data / "image-sets/digits").iterdir())
    images = np.stack([cv2.imread(str(path), 0) for path in files])
    aligned = mien.align(images).aligned
    assert aligned.mean() == pytest.approx(images.mean(), rel=0.1)
    after, before = (np.square(np.gradient(stack.mean(0))).sum() for stack in (aligned, images))
    assert after > 1.5 * before
