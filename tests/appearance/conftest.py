import numpy as np
import pytest
from appearance_scenes import SCRIPT, make_texture, render_frames, render_object_frames, write_clip

import mien
from mien.appearance import Model


@pytest.fixture(scope="session")
def face_frames(puppet):
    return render_frames(puppet, SCRIPT, 100)


@pytest.fixture(scope="session")
def face_clip(puppet, build_shared_directory):
    def write_contents(directory):
        write_clip(directory / "face.mp4", render_frames(puppet, SCRIPT, 100))

    return build_shared_directory("appearance-clip", write_contents) / "face.mp4"


@pytest.fixture(scope="session")
def face_model_file(face_clip, build_shared_directory):
    def write_contents(directory):
        mien.learn(face_clip, frames=60).save(directory / "face.npz")

    return build_shared_directory("appearance-face", write_contents) / "face.npz"


@pytest.fixture(scope="session")
def face_model(face_model_file):
    return Model.load(face_model_file)


@pytest.fixture(scope="session")
def object_model(build_shared_directory):
    def write_contents(directory):
        path = write_clip(directory / "object.mp4", render_object_frames(24, seed=1)[0])
        outer, inner = np.zeros((2, *make_texture(0).shape[:2]), bool)
        outer[75:165, 115:205], inner[105:135, 145:175] = True, True
        mien.learn(path, [outer, inner]).save(directory / "object.npz")

    return Model.load(build_shared_directory("appearance-object", write_contents) / "object.npz")
