"""Models and clips that release 0.2.0 wrote give the same outputs on fixed inputs.

`release_0_2/models.tar.xz` holds a coder and a subspace of format 1, and a shape model, an
appearance model and a clip of format 2. The coder was taught on synthetic tracks. The others were
made from renderings of the demo portrait.
"""

import tarfile

import numpy as np
import pytest
import release_0_2_contents as contents
from release_0_2_contents import assert_contents_match, load_expected_contents

from mien.appearance import Clip, Model
from mien.subspace import Subspace


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    with tarfile.open(contents.FIXTURE_DIRECTORY / "models.tar.xz") as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(params=["original", "resaved"])
def load_model(request, model_directory, tmp_path):
    """A function that loads a fixture, either directly or after saving it in the current format."""

    def load_fixture(model_class, file_name):
        model = model_class.load(model_directory / file_name)
        if request.param == "original":
            return model
        model.save(tmp_path / file_name)
        return model_class.load(tmp_path / file_name)

    return load_fixture


def test_coder_detects_the_same_events(model_directory):
    events = contents.run_coder(model_directory / "coder.npz")
    for label, expected in load_expected_contents()["coder"].items():
        # 35% of the probability of "Nicken" is the nod score of the bundled network.
        assert_contents_match(events[label], expected, 0.15 if label == "Nicken" else 0.05)


@pytest.mark.parametrize("feature", ["gradients", "profiles"])
def test_shape_model_fits_the_same_faces(model_directory, feature):
    faces = contents.run_shape_model(model_directory / "shape_model.npz", feature)
    expected = load_expected_contents()["shape_model"][feature]
    assert_contents_match(faces["points"], expected["points"], tolerance=0.1)
    assert_contents_match(faces["readings"], expected["readings"], tolerance=0.02)


def test_subspace_has_its_contents_and_aligns_images(load_model):
    model, expected = load_model(Subspace, "subspace.npz"), load_expected_contents()
    assert_contents_match(contents.read_subspace(model), expected["subspace"], tolerance=1e-4)
    alignment = contents.run_subspace(model)
    assert_contents_match(alignment, expected["subspace_alignment"], tolerance=0.05)


def test_appearance_model_has_its_contents_and_fits_its_face(load_model):
    model, expected = load_model(Model, "appearance_model.npz"), load_expected_contents()
    attributes = contents.read_appearance_model(model)
    assert_contents_match(attributes, expected["appearance_model"], tolerance=0.1)
    # The fit starts from the landmarks of the bundled networks, hence the wider tolerance.
    fit = contents.run_appearance_model(model)
    assert_contents_match(fit, expected["appearance_fit"], tolerance=0.02)


def test_clip_decodes_to_the_same_parameters_and_frames(load_model, model_directory):
    model, expected = load_model(Model, "appearance_model.npz"), load_expected_contents()
    clip = Clip.from_bytes((model_directory / "clip.mien").read_bytes())
    assert_contents_match(contents.read_clip(clip, model), expected["clip"])
    pixel_errors = np.abs(contents.render_clip(clip, model) - np.array(expected["clip_frames"]))
    assert pixel_errors.mean() < 0.2
