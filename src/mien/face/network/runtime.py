"""Run the bundled ONNX networks, on single patches or in background batches."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime

from mien import models

BATCH_SIZE = 32  # from this size on, a patch costs half as much as it does alone


class Network:
    """A single-threaded ONNX inference session."""

    def __init__(self, path: Path) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # inference takes less time than waking a second thread
        options.log_severity_level = 3
        providers = ["CPUExecutionProvider"]
        self._session = onnxruntime.InferenceSession(path.read_bytes(), options, providers)
        self._output_names = [self._session.get_outputs()[0].name]

    def __call__(self, patches: np.ndarray, facing: list[complex] | None = None) -> np.ndarray:
        """Run on (count, height, width) uint8 `patches`. A face region also needs `facing`."""
        inputs = {"patches": patches[:, None]}
        if facing is not None:
            inputs["facing"] = np.array(facing, np.complex64)[:, None].view(np.float32)
        output: np.ndarray = self._session.run(self._output_names, inputs)[0]
        return output


@cache
def load_network(name: str, weights_directory: Path = models.WEIGHTS_DIRECTORY) -> Network:
    """Load and cache the network `name`."""
    return Network(weights_directory / f"{name}.onnx")


class Batcher:
    """Collects single patches into batches for `network`."""

    def __init__(self, network: Network, executor: Executor) -> None:
        self._network, self._executor = network, executor
        self._batch = _Batch(network)

    def submit_patch(self, patch: np.ndarray, facing: complex) -> Callable[[], np.ndarray]:
        """Queue `patch`, and return a getter for its output. An early call runs a partial batch."""
        if self._batch.has_started:
            self._batch = _Batch(self._network)
        batch, index = self._batch, len(self._batch.patches)
        batch.patches.append(patch)
        batch.facings.append(facing)
        if len(batch.patches) == BATCH_SIZE:
            batch.future = self._executor.submit(batch.run_network)
        return lambda: batch.get_outputs()[index]


class _Batch:
    def __init__(self, network: Network) -> None:
        self.patches: list[np.ndarray] = []
        self.facings: list[complex] = []
        self.future: Future[np.ndarray] | None = None
        self._network = network
        self._outputs: np.ndarray | None = None

    @property
    def has_started(self) -> bool:
        return self.future is not None or self._outputs is not None

    def get_outputs(self) -> np.ndarray:
        if self._outputs is None:
            self._outputs = self.future.result() if self.future else self.run_network()
        return self._outputs

    def run_network(self) -> np.ndarray:
        return self._network(np.array(self.patches), self.facings).astype(float)
