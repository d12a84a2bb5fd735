"""Simulate people who talk, listen or pose, and the trackers that measure their heads."""

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter

from mien.events import movement_network as network
from training.gestures import movements
from training.gestures.movements import SIMULATION_RATE, sample_lognormal

SECONDS = 60
SAMPLES = SECONDS * SIMULATION_RATE
# The relative frequency of each movement while listening, speaking and posing.
MOVEMENT_WEIGHTS = {
    movements.sample_nod: (0.7, 0.15, 0.2),
    movements.sample_up_nod: (0.10, 0.04, 0.08),
    movements.sample_shake: (0.05, 0.14, 0.2),
    movements.sample_turn: (0.07, 0.2, 0.17),
    movements.sample_pitch_shift: (0.10, 0.22, 0.18),
    movements.sample_tilt: (0.06, 0.14, 0.08),
    movements.sample_posture_shift: (0.04, 0.09, 0.04),
    movements.sample_grimace: (0.06, 0.04, 0.15),
    movements.sample_laugh: (0.03, 0.03, 0.02),
}
LISTENING, SPEAKING, POSING = range(3)
PAUSE_SECONDS = 1.8, 0.7, 1.8


def simulate_recording(rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return one minute of network input: (samples, 3) degrees, and (samples,) class indices."""
    posing = rng.random() < 0.3
    angles, classes = _simulate_head(rng, posing)
    if not posing and rng.random() < 0.5:
        time, measured = _simulate_point_tracker(rng, angles)
    else:
        time, measured = _simulate_pose_tracker(rng, angles)
    grid = np.arange(SECONDS * network.SAMPLE_RATE) / network.SAMPLE_RATE
    resampled = np.column_stack([np.interp(grid, time, angle) for angle in measured.T])
    return resampled, classes[np.round(grid * SIMULATION_RATE).astype(int)]


def _sample_noise(rng: Generator, seconds: float, column_count: int = 3) -> np.ndarray:
    """Return (SAMPLES, column_count) unit-variance noise with time constant `seconds`."""
    pole = np.exp(-1 / (seconds * SIMULATION_RATE))
    noise = rng.normal(size=(SAMPLES, column_count))
    noise = lfilter([1], np.poly([pole, pole]), noise, axis=0)
    return noise / noise.std(0)


def _simulate_head(rng: Generator, posing: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the true (SAMPLES, 3) angles of one person's head, and each sample's class."""
    scale = sample_lognormal(rng, 2.0, 0.6) if posing else sample_lognormal(rng, 1, 0.35)
    pause_scale = sample_lognormal(rng, 1, 0.5)
    steps, classes = np.zeros((SAMPLES, 3)), np.zeros(SAMPLES, int)
    speaking = (_sample_noise(rng, 3, 1)[:, 0] > rng.normal(0, 0.5)) & (not posing)
    weights = np.array(list(MOVEMENT_WEIGHTS.values())) * np.exp(
        rng.normal(0, 0.4, (len(MOVEMENT_WEIGHTS), 1))
    )
    start, previous_sampler = round(rng.uniform(0, 2) * SIMULATION_RATE), None
    while start < SAMPLES:
        role = POSING if posing else int(speaking[start])
        sampler = list(MOVEMENT_WEIGHTS)[
            rng.choice(len(MOVEMENT_WEIGHTS), p=weights[:, role] / weights[:, role].sum())
        ]
        if sampler is previous_sampler:  # without a pause, two movements of one type would merge
            start += round(0.5 * SIMULATION_RATE)
        movement = sampler(rng, scale)
        movement_steps = np.diff(movement.angles, axis=0)[: max(SAMPLES - start, 0)]
        steps[start : start + len(movement_steps)] += movement_steps
        for name, first, stop in movement.labels:
            classes[start + first : start + stop] = network.CLASSES.index(name)
        start += len(movement_steps) + round(
            rng.exponential(PAUSE_SECONDS[role] * pause_scale) * SIMULATION_RATE
        )
        previous_sampler = sampler
    return np.cumsum(steps, axis=0) + _simulate_background(rng, speaking, posing), classes


def _simulate_background(rng: Generator, speaking: np.ndarray, posing: bool) -> np.ndarray:
    """Return the unlabeled background movement: drift, sway and speech beats."""
    gain = sample_lognormal(rng, 0.5 if posing else 1, 0.5)
    speech = lfilter([0.03], [1, -0.97], speaking.astype(float))[:, None]
    bursts = np.exp(0.5 * _sample_noise(rng, 0.7, 1))
    drift = _sample_noise(rng, 1.5) * (1.2, 1.8, 0.8)
    sway = _sample_noise(rng, 0.35) * (0.5, 0.7, 0.4) * (0.35 + speech) * bursts
    beats = (
        _sample_noise(rng, sample_lognormal(rng, 0.09, 0.3))
        * (0.4, 0.3, 0.2)
        * (0.1 + speech)
        * bursts
    )
    return gain * (drift + sway + sample_lognormal(rng, 1, 0.4) * beats)


def _sample_frame_times(rng: Generator) -> np.ndarray:
    """Return the times of a camera's frames, of which some may be dropped."""
    rate = rng.choice([8, 12, 15, 25, 30, 60], p=[0.03, 0.03, 0.07, 0.35, 0.42, 0.1])
    time = np.arange(rng.uniform(0, 1 / rate), SECONDS - 1 / SIMULATION_RATE, 1 / rate)
    return time[rng.random(len(time)) > rng.choice([0, 0.15], p=[0.9, 0.1])]


def _simulate_pose_tracker(rng: Generator, angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the times and angles from a pose tracker, with noise, jumps and blink artifacts."""
    mixing = np.diag(np.exp(rng.normal(0, 0.12, 3))) + rng.normal(0, 0.06, (3, 3))
    if rng.random() < 0.15:  # seen from one side, a tracker confuses pitch with roll
        mixing[0, 2] = rng.normal(0, 0.5)
    noise = sample_lognormal(rng, 0.08, 1.0, high=0.7) * np.exp(rng.normal(0, 0.3, 3))
    measured = angles @ mixing + noise * _sample_noise(rng, sample_lognormal(rng, 0.05, 0.7))
    blink = sample_lognormal(rng, 0.4, 0.7, high=1.5) * rng.normal(
        (movements.sample_sign(rng), 0, 0), (0, 0.4, 0.3)
    )
    for start in rng.integers(0, SAMPLES - SIMULATION_RATE, rng.integers(0, 30)):
        eyelids = movements.sample_path(
            rng, [sample_lognormal(rng, 1, 0.3), 0], rng.uniform((0.05, 0.1), (0.12, 0.25))
        )
        measured[start : start + len(eyelids)] += np.outer(eyelids, blink)
    for start in rng.integers(0, SAMPLES - 2 * SIMULATION_RATE, rng.integers(0, 20)):
        # The jaw, the eyes and breathing move the pose a little, for longer than a blink does.
        artifact = movements.sample_path(rng, [1, rng.normal(0, 0.3)], rng.uniform(0.15, 0.7, 2))
        degrees = sample_lognormal(rng, 0.8 + 3 * noise[0], 0.4, high=2.8)
        direction = rng.normal((1, 0, 0), (0, 0.4, 0.4))
        artifact = np.outer(artifact, movements.sample_sign(rng) * degrees * direction)
        measured[start : start + len(artifact)] += artifact
        measured[start + len(artifact) :] += artifact[-1]
    for start in rng.integers(0, SAMPLES, rng.poisson(2)):
        length = rng.choice([3, 6, SAMPLES])
        measured[start : start + length] += rng.normal(0, sample_lognormal(rng, 1, 0.8), 3)
    if rng.random() < 0.1:
        measured[:, 2] = 0
    time = _sample_frame_times(rng)
    measured = measured[np.round(time * SIMULATION_RATE).astype(int)]
    return time, measured + noise * rng.uniform(0, 1) * rng.normal(size=measured.shape)


def _simulate_point_tracker(rng: Generator, angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the times and integer position of one landmark, which roll and body sway move too."""
    pitch, yaw, roll = angles.T
    position = np.column_stack([pitch, yaw + rng.uniform(0.3, 0.9) * roll])
    position[:, 1] += rng.normal(0, 0.2) * pitch  # seen from one side
    body_gain = np.exp(0.8 * _sample_noise(rng, 2, 1))
    body = (
        _sample_noise(rng, sample_lognormal(rng, 0.7, 0.3), 2)
        * body_gain
        * (0.7, 2)
        * sample_lognormal(rng, 1, 0.5)
    )
    position = sample_lognormal(rng, 0.55, 0.33) * position + body
    position += sample_lognormal(rng, 0.12, 0.5) * _sample_noise(rng, 0.03, 2)
    time = _sample_frame_times(rng) if rng.random() < 0.3 else np.arange(SECONDS * 25) / 25
    position = position[np.round(time * SIMULATION_RATE).astype(int)]
    position = np.round(
        position + sample_lognormal(rng, 0.12, 0.6) * rng.normal(size=position.shape)
    )
    return time, np.column_stack([position, np.zeros(len(time))])
