"""A full disk or a read-only directory gives a one-line error and leaves no partial output."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mien
from mien.appearance import encode
from mien.demo.scripts import ScriptedEvent, render_script
from mien.media.writing import write_video

resource = pytest.importorskip("resource")
COMMANDS = [
    "demo -o out",
    "analyze face.mp4 -o out",
    "align face.mp4 -o out",
    "learn face.mp4 --size 64 -o out/m.npz",
    "eigentrack face.mp4 --model m.npz -o out/t.csv",
    "stabilize face.mp4 --model m.npz -o out/s.mp4",
    "encode face.mp4 --model m.npz -o out/c.mien",
    "decode c.mien --model m.npz -o out/d.mp4",
]


@pytest.fixture(scope="module")
def input_directory(puppet, build_shared_directory):
    def write_inputs(directory):
        frames = render_script(puppet, [ScriptedEvent("nod", 0.1, 0.4, 10, 1)], np.arange(15) / 30)
        write_video(directory / "face.mp4", frames)
        model = mien.learn(directory / "face.mp4", size=64)
        model.save(directory / "m.npz")
        encode(directory / "face.mp4", model, directory / "c.mien")

    return build_shared_directory("failed_writes", write_inputs)


@pytest.mark.parametrize("command", COMMANDS)
def test_full_disk_leaves_no_output(command, input_directory, run_cli, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))

    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    process = run_cli(*command.split(), cwd=tmp_path, preexec_fn=limit_file_size)
    assert process.returncode == 1
    assert "cannot write" in process.stderr and "Traceback" not in process.stderr
    assert [path for path in tmp_path.glob("out/**/*") if path.is_file()] == []


def test_failed_save_leaves_directory_unchanged(input_directory, tmp_path, monkeypatch):
    result = mien.analyze(input_directory / "face.mp4")
    result.save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def raise_permission_error(*_, **__):  # permissions would not stop a test that runs as root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "mkdir", raise_permission_error)
    with pytest.raises(mien.MienError, match=r"cannot write here \(Permission denied"):
        result.save(tmp_path, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
