"""One training loop and one export for all the image networks."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from training.networks.losses import Batch
from training.simulation.geometry import compute_power
from training.simulation.library import Library
from training.simulation.sampler import Sampler

INPUT_NAMES = "patches", "facing"
LEARNING_RATE, WEIGHT_DECAY, MOMENTUM = 2.5e-3, 0.06, 0.95
WARMUP_STEPS, DECAY_FRACTION = 200, 0.7
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
BUFFER_BATCHES = 64  # a sample that recurred sooner would be memorized
CPU_CHUNK_SIZE = 32  # more samples at once would not fit in the processor's cache
CPU_REUSE_FACTOR = 2  # rendering costs more on a CPU, relative to training
CHECKPOINT_COUNT = 10


@dataclass(frozen=True)
class Task:
    """A network, and how to train it."""

    network: nn.Module
    render_samples: Callable[[int], Batch]
    compute_losses: Callable[[Tensor, Batch], Batch]
    batch_size: int
    step_count: int
    reuse_count: int  # of each sample, which costs more to render than to train on
    gpu_chunk_size: int  # samples that are rendered at once
    mirror_batch: Callable[[Batch], Batch] | None = None


def train_network(task: Task, library: Library, path: Path, schedule_scale: float) -> None:
    """Train `task.network`, from the checkpoint beside `path` if there is one."""
    # A short schedule takes smaller batches, so that it still has enough steps.
    batch_scale = 2.0 ** round(math.log2(min(schedule_scale, 1)) / 2)
    task = replace(task, batch_size=max(round(batch_scale * task.batch_size), CPU_CHUNK_SIZE))
    step_count, first_step = round(schedule_scale / batch_scale * task.step_count), 0
    network = task.network.to(memory_format=torch.channels_last).train()
    trainer, batches = Trainer(task), _generate_batches(task)
    if (checkpoint_path := path.with_suffix(".pt")).exists():
        first_step, weights = torch.load(checkpoint_path, torch.get_default_device())
        network.load_state_dict(weights)
    torch.manual_seed(first_step)
    start_time = time.perf_counter()
    for step in range(first_step + 1, step_count + 1):
        warmup, decay = (step - first_step) / WARMUP_STEPS, (1 - step / step_count) / DECAY_FRACTION
        trainer.train_batch(next(batches), LEARNING_RATE * min(warmup, 1, decay))
        if step * CHECKPOINT_COUNT % step_count < CHECKPOINT_COUNT:
            torch.save((step, network.state_dict()), partial_path := path.with_suffix(".partial"))
            partial_path.replace(checkpoint_path)
            seconds = time.perf_counter() - start_time
            summary = _format_losses(trainer.losses)
            print(f"{path.stem} {step} ({seconds:.0f} s): {summary}", flush=True)
    for library.is_validating in (True, False):
        split = "held out" if library.is_validating else "training"
        print(f"{path.stem}, {split}: {_format_losses(_evaluate_losses(task))}", flush=True)


def _has_gpu() -> bool:
    return torch.get_default_device().type == "cuda"


def _render_buffer(task: Task, batch_count: int) -> Batch:
    chunk_size = task.gpu_chunk_size if _has_gpu() else CPU_CHUNK_SIZE
    chunk_count = -(-batch_count * task.batch_size // chunk_size)
    chunks = [task.render_samples(chunk_size) for _ in range(chunk_count)]
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _generate_batches(task: Task) -> Iterator[Batch]:
    """Render a buffer, yield it several times in new orders and tones, and render another."""
    while True:
        buffer = _render_buffer(task, BUFFER_BATCHES)
        pairs = torch.arange(len(buffer["patches"])).view(-1, 2)
        for _ in range(task.reuse_count * (1 if _has_gpu() else CPU_REUSE_FACTOR)):
            rows = pairs[torch.randperm(len(pairs))].flatten()
            shuffled = _select_rows(buffer, rows)
            shuffled["patches"] = _vary_tones(shuffled["patches"])
            if task.mirror_batch:
                is_mirrored = Sampler(len(rows), 2).bernoulli(0.5).flatten()
                mirrored = task.mirror_batch(_select_rows(shuffled, is_mirrored))
                for name, values in mirrored.items():
                    shuffled[name][is_mirrored] = values
            for start in range(0, len(rows) - task.batch_size + 1, task.batch_size):
                yield _select_rows(shuffled, slice(start, start + task.batch_size))


def _select_rows(batch: Batch, rows: Tensor | slice) -> Batch:
    return {name: values[rows] for name, values in batch.items()}


def _vary_tones(patches: Tensor) -> Tensor:
    sampler = Sampler(len(patches))
    levels = compute_power((patches[:, 0] + 0.5) / 255.5, sampler.normal(0.15).exp())
    return (255.5 * levels * sampler.normal(0.08).exp()).clamp(max=255).byte()[:, None]


def _compute_losses(task: Task, batch: Batch) -> Batch:
    output = task.network(*(batch[name] for name in INPUT_NAMES if name in batch))
    return task.compute_losses(output, batch)


@torch.no_grad()
def _evaluate_losses(task: Task) -> Batch:
    task.network.eval()
    buffer = _render_buffer(task, 8)
    splits = zip(*(values.split(task.batch_size) for values in buffer.values()), strict=True)
    losses = [_compute_losses(task, dict(zip(buffer, batch, strict=True))) for batch in splits]
    return {name: torch.stack([terms[name] for terms in losses]).mean() for name in losses[0]}


def _format_losses(losses: Batch) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in losses.items())


class Trainer:
    """Optimizes the inner matrices with Muon (Jordan et al.), and the other weights with Adam.

    On a GPU a step is replayed as one CUDA graph: these networks are too small to hide the cost of
    launching kernels one at a time. PyTorch's own Muon cannot be captured with a changing rate.
    """

    def __init__(self, task: Task) -> None:
        self.losses: Batch = {}  # moving averages
        self._task, self._rate = task, torch.zeros(())
        self._momenta = {
            weight: torch.zeros_like(weight)
            for name, weight in task.network.named_parameters()
            if weight.ndim > 1 and weight.shape[1] > 2 and not name.startswith("head")
        }
        others = [weight for weight in task.network.parameters() if weight not in self._momenta]
        self._adam = torch.optim.Adam(others, self._rate, capturable=self._rate.is_cuda)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_batch: Batch = {}

    def train_batch(self, batch: Batch, learning_rate: float) -> None:
        """Take one step."""
        self._rate.fill_(learning_rate)
        if not self._rate.is_cuda:
            self._take_step(batch)
            return
        if self._graph is None:
            self._graph = self._capture_graph(batch)
        torch._foreach_copy_(list(self._graph_batch.values()), list(batch.values()))
        self._graph.replay()

    def _capture_graph(self, batch: Batch) -> torch.cuda.CUDAGraph:
        self._graph_batch = {name: values.clone() for name, values in batch.items()}
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):  # allocates the optimizer's state and selects the kernels
                self._take_step(self._graph_batch)
        with torch.cuda.graph(graph, stream=stream):
            self._take_step(self._graph_batch)
        return graph

    def _take_step(self, batch: Batch) -> None:
        self._task.network.zero_grad()
        losses = _compute_losses(self._task, batch)
        sum(losses.values()).backward()
        self._adam.step()
        with torch.no_grad():
            for weight, momentum in self._momenta.items():
                momentum.lerp_(weight.grad, 1 - MOMENTUM)
                update = _orthogonalize_matrix(weight.grad.lerp(momentum, MOMENTUM).flatten(1))
                update = 0.2 * max(update.shape) ** 0.5 * update.view_as(weight)
                weight.sub_(self._rate * (update + WEIGHT_DECAY * weight))
            for name, value in losses.items():
                self.losses.setdefault(name, value.clone()).lerp_(value, 0.02)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` close to 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T.contiguous()
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    dtype = torch.bfloat16 if matrix.is_cuda else matrix.dtype
    matrix = (matrix / (matrix.norm() + 1e-12)).to(dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


def export_network(network: nn.Module, example: Batch, path: Path) -> None:
    """Write ONNX, with the large weights in half precision. The runtime widens them on loading."""
    inputs = {name: example[name][:2].cpu() for name in INPUT_NAMES if name in example}
    is_convolutional = isinstance(network.head, nn.Conv2d)
    free_axes = {0: "count", 2: "height", 3: "width"} if is_convolutional else {0: "count"}
    torch.onnx.export(
        network.cpu().eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["outputs"],
        dynamic_axes=dict.fromkeys([*inputs, "outputs"], free_axes),
        dynamo=False,
    )
    model = onnx.load(path)
    for weight in model.graph.initializer:
        if (values := numpy_helper.to_array(weight)).size > 1000:
            name = weight.name
            weight.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}.half"))
            cast = helper.make_node("Cast", [weight.name], [name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
    onnx.save(model, path)
