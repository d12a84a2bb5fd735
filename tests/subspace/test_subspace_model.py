import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.synthetic_stacks import (
    SIDE,
    compute_errors,
    make_stack,
    make_texture,
    render_view,
    to_uint8,
)

import mien
from mien.io import archives
from mien.subspace import Eigentracker, Subspace, update


@pytest.fixture(scope="module")
def alignment():
    return mien.align(make_stack(25)[0], reference=0, rank=4)


@pytest.fixture(scope="module")
def model_path(alignment, tmp_path_factory):
    alignment.model.save(path := tmp_path_factory.mktemp("model") / "model.npz")
    return path


def test_loaded_model_fits_occluded_uint8_images_with_large_motion(alignment, model_path):
    images, truth = make_stack(10, translation=0.3, rotation=0.4, seed=1, scene=make_texture(0))
    images[1:, 10:24, 30:44] = 1
    fit = Eigentracker(Subspace.load(model_path)).fit(to_uint8(images))
    original = Eigentracker(alignment.model).fit(to_uint8(images))
    assert compute_errors(fit.transforms, truth).max() < 0.15
    assert fit.transforms[0] == pytest.approx(np.eye(3), abs=0.1)
    assert fit.converged.all()
    assert (fit.transforms == original.transforms).all()


def test_projection_reproduces_the_training_coefficients(alignment):
    projection = Eigentracker(alignment.model).project(alignment.images, alignment.transforms)
    assert projection.coefficients[0] == pytest.approx(alignment.coefficients[0], abs=1e-4)


def test_tracking_flags_an_unmatched_frame_and_recovers(alignment):
    motions = [[0.01 * step, 0, 0.1 * step] for step in range(16)] + [[-0.2, 0.1, 0]] * 2
    frames, truth = map(
        np.array,
        zip(*(render_view(make_texture(0), parameters) for parameters in motions), strict=True),
    )
    frames[15] = make_texture(9, SIDE)
    results = list(Eigentracker(alignment.model).track(frames))
    matched = np.hstack([result.matched for result in results])
    assert np.flatnonzero(~matched).tolist() == [15]
    transforms = np.vstack([result.transforms for result in results])
    assert compute_errors(transforms[matched], truth[matched]).max() < 0.15


def test_an_update_learns_a_new_appearance_and_keeps_the_old(alignment):
    scene = make_texture(0)
    scene[85:105, 85:105] += 0.25
    images, _ = make_stack(20, seed=2, scene=scene)
    before, after = Eigentracker(alignment.model).fit(images), update(alignment.model, images)
    assert after.errors.mean() < 0.3 * before.errors.mean()
    assert after.model.count == 45
    assert (
        Eigentracker(after.model).fit(alignment.images).errors.mean()
        < 1.3 * alignment.errors.mean()
    )


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_corrupted_file_is_rejected_or_loads_unchanged(alignment, model_path, position, truncate):
    data = bytearray(model_path.read_bytes())
    offset, path = int(position * len(data)), model_path.with_name("damaged.npz")
    data[offset] ^= 0xFF
    path.write_bytes(data[:offset] if truncate else data)
    try:
        model = Subspace.load(path)
    except mien.MienError as error:
        assert "damaged.npz" in str(error)
    else:
        assert (model.regions[0].basis == alignment.model.regions[0].basis).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kind": "shape"}, "kind 'shape'"),
        ({"format_version": 99}, "newer mien"),
        ({"mean_0": np.zeros(5)}, "damaged"),
        ({"tone": np.array([print], object)}, "numbers or text"),
    ],
)
def test_invalid_archive_is_rejected(model_path, tmp_path, change, cause):
    np.savez(tmp_path / "invalid.npz", **dict(np.load(model_path)) | change)
    with pytest.raises(mien.MienError, match=cause):
        Subspace.load(tmp_path / "invalid.npz")


def test_array_sizes_are_validated_before_allocation(model_path, tmp_path, monkeypatch):
    header = io.BytesIO()
    header_fields = {"descr": "<f8", "fortran_order": False, "shape": (1 << 40,)}
    np.lib.format.write_array_header_1_0(header, header_fields)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as file:
        file.writestr("mean.npy", header.getvalue())
    with pytest.raises(mien.MienError, match="not a whole array"):
        Subspace.load(tmp_path / "huge.npz")
    monkeypatch.setattr(archives, "MAX_BYTES", 1000)
    with pytest.raises(mien.MienError, match="limit"):
        Subspace.load(model_path)


def test_save_requires_overwrite_for_an_existing_file(alignment, model_path):
    before = model_path.read_bytes()
    with pytest.raises(mien.MienError, match="already exists"):
        alignment.model.save(model_path)
    alignment.model.save(model_path, overwrite=True)
    assert model_path.read_bytes() == before
