"""Train the network of `mien.events.movement_network` on simulated recordings."""

import numpy as np
import torch
from torch import nn

from mien.events.movement_network import CLASSES, DILATIONS, FILTER_SAMPLES, STRIDE
from training.gestures.simulation import simulate_recording

FILTERS, CHANNELS = 32, 40
MEMBERS, MINUTES, STEPS = 4, 2500, 4000
BATCH_SAMPLES = 9600
# Short crops train the boundary conditions: the ends of a clip, and the latest live sample.
CROP_SAMPLES = 40, 80, 150, 300, 400
SUFFICIENT_VISIBLE_SAMPLES = 50


class Network(nn.Module):
    """The layers of `predict_movement`."""

    def __init__(self) -> None:
        super().__init__()
        padding = FILTER_SAMPLES // 2
        self.filters = nn.Conv1d(3, FILTERS, FILTER_SAMPLES, STRIDE, padding, bias=False)
        self.entry = nn.Conv1d(2 * FILTERS, CHANNELS, 1)
        self.layers = nn.ModuleList(
            nn.Conv1d(CHANNELS, CHANNELS, 3, padding=step, dilation=step) for step in DILATIONS
        )
        self.exit = nn.Conv1d(CHANNELS, len(CLASSES), 1)
        self.filters.weight.data = _build_wavelets()

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        """Map (batch, 3, samples) steps to the logits of every second sample."""
        filtered = self.filters(steps)
        filtered = filtered * torch.log1p(magnitude := filtered.abs() + 1e-6) / magnitude
        hidden = self.entry(torch.cat([filtered, filtered.abs()], 1))
        for layer in self.layers:
            hidden = hidden + layer(hidden.relu())
        return self.exit(hidden.relu())

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the weights in the layout of `predict_movement`."""
        weights = {
            "filters": self.filters.weight.flatten(1).T,
            "entry": self.entry.weight[..., 0].T,
            "entry_bias": self.entry.bias,
            "taps": torch.stack([layer.weight.permute(2, 1, 0) for layer in self.layers]),
            "biases": torch.stack([layer.bias for layer in self.layers]),
            "exit": self.exit.weight[..., 0].T,
            "exit_bias": self.exit.bias,
        }
        return {name: tensor.detach().numpy().copy() for name, tensor in weights.items()}


def _build_wavelets() -> torch.Tensor:
    """Return initial filters: single-axis Gabor wavelets, which converge faster than noise."""
    lag = torch.arange(FILTER_SAMPLES) - FILTER_SAMPLES // 2
    filters = torch.zeros(FILTERS, 3, FILTER_SAMPLES)
    for index in range(FILTERS):
        axis, order = (0, 1, 0, 1, 2)[index % 5], index // 5
        radians = (0, 0.35, 0.35, 0.75, 0.75, 1.3, 1.3)[order]
        width = 3.5 if order < 3 else 2.5
        wave = torch.cos(radians * lag + (order % 2) * torch.pi / 2 + 0.1 * index * (order > 0))
        filters[index, axis] = wave * torch.exp(-0.5 * (lag / width) ** 2)
    return filters


def train_ensemble(member_count: int = MEMBERS, seed: int = 0) -> dict[str, np.ndarray]:
    """Return the weights of all members, each trained on a separate simulation."""
    trained = [_train_member(seed + member) for member in range(member_count)]
    return {
        name: np.array([weights[name] for weights in trained], np.float16) for name in trained[0]
    }


def _train_member(seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    angle_steps, classes = _simulate_dataset(rng, MINUTES)
    network = Network()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, STEPS, pct_start=0.1)
    losses = []
    for step in range(1, STEPS + 1):
        length = rng.choice(CROP_SAMPLES)
        rows = rng.integers(MINUTES, size=(BATCH_SAMPLES // length, 1))
        samples = rng.integers(angle_steps.shape[1] - length, size=rows.shape) + np.arange(length)
        batch = angle_steps[rows, samples]
        batch[:, 0] = 0
        batch[::2, :, 1:] *= -1  # mirror augmentation
        logits = network(torch.from_numpy(batch).transpose(1, 2))
        targets = torch.from_numpy(
            _compute_crop_classes(classes, rows, samples)[:, ::STRIDE]
        ).long()
        loss = nn.functional.cross_entropy(logits, targets)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 500 == 0:
            print(f"step {step}: loss {np.mean(losses[-500:]):.3f}", flush=True)
    return network.to_arrays()


def _compute_crop_classes(classes: np.ndarray, rows: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return the classes of the crops. A mostly truncated movement is relabeled as `other`."""
    crops = classes[rows, samples]
    for crop, row, first, last in zip(crops, rows[:, 0], *samples.T[[0, -1]], strict=True):
        for inside, outside in ((crop, classes[row, first::-1]), (crop[::-1], classes[row, last:])):
            if inside[0]:
                visible, truncated = np.argmax(inside != inside[0]), np.argmax(outside != inside[0])
                if visible < min(2.5 * truncated, SUFFICIENT_VISIBLE_SAMPLES):
                    inside[:visible] = CLASSES.index("other")
    return crops


def _simulate_dataset(rng: np.random.Generator, minutes: int) -> tuple[np.ndarray, np.ndarray]:
    angle_steps, classes = [], []
    for _ in range(minutes):
        angles, labels = simulate_recording(rng)
        angle_steps.append(np.diff(angles, axis=0, prepend=angles[:1]).astype(np.float32))
        classes.append(labels.astype(np.int8))
    return np.array(angle_steps), np.array(classes)
