"""Sample single head movements: the gestures, and the movements that resemble them.

Each `sample_*` movement takes a generator and the person's amplitude `scale`, typically 1.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

SIMULATION_RATE = 100  # Hz
PITCH, YAW, ROLL = np.eye(3)
# The probability of each stroke count.
NOD_STROKES = {2: 0.26, 3: 0.12, 4: 0.24, 5: 0.1, 6: 0.14, 8: 0.08, 10: 0.04, 14: 0.02}
SHAKE_STROKES = {3: 0.22, 4: 0.22, 5: 0.2, 6: 0.13, 7: 0.11, 9: 0.08, 13: 0.04}


@dataclass(frozen=True)
class Movement:
    """A head trajectory, with the class labels of its parts."""

    angles: np.ndarray  # (samples, 3) degrees from the start pose; the last row persists
    labels: list[tuple[str, int, int]]  # class name, start index, stop index

    def append_movement(self, pause_seconds: float, movement: Movement) -> Movement:
        """Return this movement, a pause of `pause_seconds`, and then `movement`."""
        pause = np.tile(self.angles[-1], (round(pause_seconds * SIMULATION_RATE), 1))
        offset = len(self.angles) + len(pause)
        labels = [(name, start + offset, stop + offset) for name, start, stop in movement.labels]
        angles = np.vstack([self.angles, pause, self.angles[-1] + movement.angles])
        return Movement(angles, self.labels + labels)


def sample_lognormal(rng: Generator, median: float, sigma: float, low=0.0, high=np.inf) -> float:
    """Sample a log-normal value, clipped to [`low`, `high`]."""
    return float(np.clip(median * np.exp(sigma * rng.normal()), low, high))


def sample_sign(rng: Generator) -> int:
    """Sample -1 or 1."""
    return 1 if rng.random() < 0.5 else -1


def sample_path(rng: Generator, waypoints, durations) -> np.ndarray:
    """Ease from 0 through each of `waypoints`, with one of `durations` (seconds) per stroke."""
    ends = np.r_[0, np.cumsum(durations)]
    time = np.arange(0, ends[-1] + 1 / SIMULATION_RATE, 1 / SIMULATION_RATE)
    position = np.interp(time, ends, np.arange(len(ends)))
    fraction = (position % 1) ** sample_lognormal(rng, 0.95, 0.15)
    eased = np.floor(position) + (1 - np.cos(np.pi * fraction)) / 2
    return np.interp(eased, np.arange(len(ends)), np.r_[0, waypoints])


def _build_movement(
    rng: Generator, name: str, curve: np.ndarray, axis: np.ndarray, crosstalk=0.15
) -> Movement:
    """Apply `curve` about `axis`, with random `crosstalk` to the other axes, as in a real neck."""
    deviation = rng.normal(0, crosstalk * rng.uniform(0.2, 1.5), 3)
    direction = axis + (1 - abs(np.sign(axis))) * deviation
    return Movement(np.outer(curve, direction), [(name, 0, len(curve))])


def _sample_ramp(rng: Generator, length: int, max_start: float) -> np.ndarray:
    """Return `length` samples that rise linearly from 0 to 1 over a random part of the range."""
    start = rng.uniform(0, max_start)
    return ((np.linspace(0, 1, length) - start) / rng.uniform(0.4, 1 - start)).clip(0, 1)


def _add_offset(rng: Generator, movement: Movement, degrees: np.ndarray) -> Movement:
    """Add a smooth change of pose by (3,) `degrees` during `movement`."""
    ramp = _sample_ramp(rng, len(movement.angles), 0.4)
    offset = np.outer((1 - np.cos(np.pi * ramp)) / 2, degrees)
    return replace(movement, angles=movement.angles + offset)


def _add_arc(rng: Generator, movement: Movement, axis: np.ndarray) -> Movement:
    """Curve half of all trajectories about `axis`: a head often dips or lifts while it turns."""
    if rng.random() < 0.5:
        return movement
    ramp = _sample_ramp(rng, len(movement.angles), 0.3)
    degrees = rng.normal(0, 0.3) * np.linalg.norm(movement.angles, axis=1).max()
    arc = np.outer(np.sin(np.pi * ramp) ** 2, degrees * axis)
    return replace(movement, angles=movement.angles + arc)


def _sample_oscillation(
    rng: Generator, stroke_count: int, degrees: float, hertz: float, center: float
) -> np.ndarray:
    """Sample an oscillation that rises first. `center` is 0.5 for one-sided, 0 for symmetric."""
    jitter = rng.uniform(0.02, 0.25)
    decay = 1.0 if rng.random() < 0.3 else rng.uniform(0.72, 1.05)
    indices = np.arange(stroke_count - 1)
    sizes = np.maximum(decay**indices, 0.25) * np.exp(jitter * rng.normal(size=stroke_count - 1))
    centers = center * (decay**indices if rng.random() < 0.6 else 1)
    extrema = centers + sizes * (-1.0) ** indices / 2
    waypoints = degrees * np.r_[extrema, rng.normal(0, 0.7 * jitter)]
    lengths = np.abs(np.diff(waypoints, prepend=0) / degrees)
    durations = (lengths + 0.05) ** 0.3 * np.exp(0.7 * jitter * rng.normal(size=stroke_count))
    return sample_path(rng, waypoints, durations / (2 * hertz))


def _sample_frequency(rng: Generator, median_hertz: float, scale: float) -> float:
    """Sample a frequency in Hz. A fraction that grows with `scale` is log-uniform."""
    if rng.random() < min(0.15 * scale**1.5, 0.5):
        return float(np.exp(rng.uniform(np.log(0.4), np.log(6.5))))
    return sample_lognormal(rng, median_hertz, 0.35, 0.5, 6.5)


def sample_nod(rng: Generator, scale: float) -> Movement:
    """Sample a nod: down and back, or a repeated pitch oscillation."""
    stroke_count = rng.choice(list(NOD_STROKES), p=list(NOD_STROKES.values()))
    hertz = _sample_frequency(rng, 1.9 if stroke_count == 2 else 2.6, scale)
    min_degrees = (1.0 + 1.2 / hertz**2) * (1.6 if stroke_count <= 3 else 1)
    degrees = sample_lognormal(rng, 6.5 * scale / hertz**0.7, 0.55, min_degrees, 100 / (1 + hertz))
    if stroke_count == 2:
        curve = _sample_oscillation(rng, 2, degrees, hertz, 0.5)
    elif stroke_count == 3:  # a small lift comes before the drop
        curve = _sample_oscillation(rng, 3, -degrees, hertz, rng.uniform(-0.35, 0.1))
    else:
        sign = -1 if rng.random() < 0.45 else 1
        curve = _sample_oscillation(
            rng, stroke_count, sign * degrees, hertz, rng.uniform(-0.2, 0.7)
        )
    movement = _build_movement(rng, "nod", curve, PITCH)
    if stroke_count > 2 and rng.random() < 0.3:
        return _add_offset(rng, movement, rng.normal(0, (0.6 * degrees, 2, 1)))
    return movement


def sample_up_nod(rng: Generator, scale: float) -> Movement:
    """Sample a fast lift of the chin and its return."""
    lift_seconds = sample_lognormal(rng, 0.24 * scale**0.4, 0.38, 0.1, 0.7)
    degrees = sample_lognormal(rng, 11 * scale * lift_seconds**0.5, 0.5, 2.5, 30)
    waypoints = -degrees * np.array([1, rng.normal(0.1, 0.18)])
    return _build_movement(
        rng,
        "up_nod",
        sample_path(
            rng, waypoints, [lift_seconds, lift_seconds * sample_lognormal(rng, 1.2, 0.25)]
        ),
        PITCH,
    )


def sample_shake(rng: Generator, scale: float) -> Movement:
    """Sample a shake: to both sides or repeatedly to one, often during a turn."""
    stroke_count = rng.choice(list(SHAKE_STROKES), p=list(SHAKE_STROKES.values()))
    hertz = _sample_frequency(rng, 2.6, scale)
    min_degrees = 1.5 + 2.2 / hertz**2
    degrees = sample_lognormal(rng, 9 * scale / hertz**0.7, 0.6, min_degrees, 140 / (1 + hertz))
    center = rng.normal(0, 0.1) if stroke_count == 3 or rng.random() < 0.5 else rng.uniform(0, 0.8)
    movement = _build_movement(
        rng,
        "shake",
        _sample_oscillation(rng, stroke_count, sample_sign(rng) * degrees, hertz, center),
        YAW,
    )
    if rng.random() < 0.45:
        return _add_offset(rng, movement, rng.normal(0, (2.5, 5, 2)))
    return movement


def _sample_excursion(
    rng: Generator, names: tuple[str, str], degrees: np.ndarray, seconds: float, hold_seconds: float
) -> Movement:
    """Move by `degrees` in `seconds`, and usually return after `hold_seconds`."""
    overshoot = rng.normal(0.02, 0.04)
    outward = sample_path(rng, [1 + overshoot, 1], [seconds, 0.3 * seconds])
    stroke_samples = round(seconds * SIMULATION_RATE)
    movement = Movement(np.outer(outward, degrees), [(names[0], 0, stroke_samples)])
    movement = _add_offset(rng, movement, rng.normal(0, 0.08 * np.linalg.norm(degrees), 3))
    movement = _add_arc(rng, movement, YAW / 2 if np.abs(degrees).argmax() == 0 else PITCH)
    if rng.random() < 0.25:
        return movement
    inward = sample_path(
        rng, [-rng.normal(0.95, 0.15)], [seconds * sample_lognormal(rng, 1.1, 0.3)]
    )
    return movement.append_movement(
        hold_seconds, Movement(np.outer(inward, degrees), [(names[1], 0, len(inward))])
    )


def sample_turn(rng: Generator, scale: float) -> Movement:
    """Sample a fast turn to one side. A return within 2 s is not labeled as a second turn."""
    degrees = sample_sign(rng) * sample_lognormal(rng, 17 * scale**0.3, 0.5, 7, 70)
    seconds = sample_lognormal(rng, 0.16 * abs(degrees) ** 0.38, 0.28, 0.2, 1.1)
    if rng.random() < 0.35:  # a glance, which returns immediately and may overshoot
        waypoints = degrees * np.array([1, 1, rng.normal(0.03, 0.15), 0.0])
        waypoints[3] = waypoints[2] * rng.uniform(0, 1)
        durations = [
            seconds,
            sample_lognormal(rng, 0.05, 1, high=0.3),
            seconds * sample_lognormal(rng, 1.1, 0.25),
            0.2,
        ]
        glance = _build_movement(
            rng, "turn", sample_path(rng, waypoints, durations), YAW, crosstalk=0.35
        )
        return _add_arc(rng, glance, PITCH)
    direction = YAW + rng.normal(0, (0.3, 0, 0.2))
    hold_seconds = sample_lognormal(rng, 1, 0.7)
    names = "turn", "turn" if hold_seconds > 2 else "other"
    return _sample_excursion(rng, names, degrees * direction, seconds, hold_seconds)


def sample_pitch_shift(rng: Generator, scale: float) -> Movement:
    """Sample a sustained downward or upward change of pitch."""
    sign, seconds = sample_sign(rng), sample_lognormal(rng, 0.45, 0.4, 0.15, 1.5)
    degrees = sample_lognormal(rng, 6 * scale**0.5, 0.65, 1.5, 35)
    direction = sign * PITCH + rng.normal(0, (0, 0.35, 0.25))
    hold_seconds = sample_lognormal(rng, 0.7, 0.7, 0.1 + 0.2 * seconds)
    return _sample_excursion(
        rng, ("lower", "lift")[::sign], degrees * direction, seconds, hold_seconds
    )


def sample_tilt(rng: Generator, scale: float) -> Movement:
    """Sample a sustained or oscillating roll."""
    degrees = sample_sign(rng) * sample_lognormal(rng, 7 * scale**0.5, 0.5, 2, 30)
    if rng.random() < 0.2:
        curve = _sample_oscillation(
            rng, rng.integers(2, 6), degrees, sample_lognormal(rng, 1.2, 0.35), 0.1
        )
        return _build_movement(rng, "other", curve, ROLL, crosstalk=0.25)
    direction = ROLL + rng.normal(0, (0.25, 0.35, 0))
    seconds, hold_seconds = sample_lognormal(rng, 0.5, 0.35), sample_lognormal(rng, 0.6, 0.9)
    return _sample_excursion(rng, ("other", "other"), degrees * direction, seconds, hold_seconds)


def sample_posture_shift(rng: Generator, scale: float) -> Movement:
    """Sample a slow random movement about all axes, as in a change of posture."""
    seconds = sample_lognormal(rng, 1.8, 0.4, 0.7, 4)
    curves = []
    for degrees in sample_lognormal(rng, 4 * scale**0.5, 0.6) * np.array([1, 1.2, 0.7]):
        stroke_count = max(1, round(seconds / sample_lognormal(rng, 1.0, 0.35)))
        fractions = rng.dirichlet(np.full(stroke_count, 4))
        curves.append(sample_path(rng, rng.normal(0, degrees, stroke_count), seconds * fractions))
    length = min(map(len, curves))
    return Movement(np.column_stack([curve[:length] for curve in curves]), [("other", 0, length)])


def sample_grimace(rng: Generator, scale: float) -> Movement:
    """Sample the change in tracked pose that a smile or a frown causes."""
    degrees = (
        sample_sign(rng) * sample_lognormal(rng, 3, 0.5) * (PITCH + rng.normal(0, (0, 0.4, 0.5)))
    )
    waypoints = [1, rng.uniform(0.5, 1.1), rng.normal(0, 0.25)]
    seconds = [sample_lognormal(rng, median, 0.4) for median in (0.35, 0.6, 0.55)]
    curve = sample_path(rng, waypoints, seconds)
    return Movement(np.outer(curve, degrees), [("other", 0, len(curve))])


def sample_laugh(rng: Generator, scale: float) -> Movement:
    """Sample a large posture shift plus the 3.5 to 6 Hz oscillation of laughter."""
    angles = sample_posture_shift(rng, 1.5 * scale).angles
    time = np.arange(len(angles)) / SIMULATION_RATE
    phase = 2 * np.pi * np.cumsum(rng.normal(rng.uniform(3.5, 6), 4, len(time))) / SIMULATION_RATE
    pulses = np.sin(phase) * np.sin(np.pi * time / time[-1]) * sample_lognormal(rng, 0.4, 0.5)
    oscillation = np.outer(pulses, rng.normal(0, (1, 0.5, 0.5)))
    return Movement(angles + oscillation, [("other", 0, len(time))])
