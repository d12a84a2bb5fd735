"""Load the teachers from DATA/teachers with OpenVINO, after checking their hashes."""

import hashlib
import tempfile
import zipfile
from pathlib import Path

import openvino

LANDMARKER_FILE = "face_landmarker.task"
GAZE_FILES = "gaze-estimation-adas-0002.xml", "gaze-estimation-adas-0002.bin"
SHA256 = {
    LANDMARKER_FILE: "64184e229b263107bc2b804c6625db1341ff2bb731874b0bcc2fe6544e0bc9ff",
    GAZE_FILES[0]: "7323bc1a755439c525c15230fcd40e99bb17a154f17835db30aa4a95feb22cb4",
    GAZE_FILES[1]: "0aed599f452258243b07154fadc09b56ef90418b94210bd33f47bbba90cbb98c",
}
OPTIONS = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}


def load_landmarker_model(data_directory: Path, name: str) -> openvino.CompiledModel:
    """Compile one of the TensorFlow Lite models inside MediaPipe's Face Landmarker bundle."""
    with (
        zipfile.ZipFile(_verify_file(data_directory, LANDMARKER_FILE)) as bundle,
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        path = bundle.extract(f"{name}.tflite", temporary_directory)
        return openvino.compile_model(path, "CPU", OPTIONS)


def load_gaze_model(data_directory: Path) -> openvino.CompiledModel:
    """Compile the Open Model Zoo's gaze network."""
    graph_path, _ = (_verify_file(data_directory, name) for name in GAZE_FILES)
    return openvino.compile_model(graph_path, "CPU", OPTIONS)


def _verify_file(data_directory: Path, name: str) -> Path:
    path = data_directory / "teachers" / name
    if (digest := hashlib.sha256(path.read_bytes()).hexdigest()) != SHA256[name]:
        raise SystemExit(f"{path}: SHA-256 is {digest}, expected {SHA256[name]}")
    return path
