"""Encode a model's parameters as packets of a few bytes, with an adaptive binary range coder.

No packet depends on a later one. The coder uses only integers, so it is exact on every machine.
"""

from dataclasses import dataclass

import numpy as np

from mien.appearance.model import DEFAULT_QUALITY, Model
from mien.appearance.rendering import TimedParameters
from mien.core.errors import MienError
from mien.geometry.transforms import compute_fill_transform
from mien.subspace.color_fitting import AFFINE_DOF
from mien.subspace.grid import Grid
from mien.subspace.solver import Parameters
from mien.subspace.warps import compute_flow_polynomials

PRECISION = 12
MAX_CONTEXT_COUNT = 60
UNARY_LIMIT, MAX_GAMMA_BITS = 6, 40
_MIN_RANGE = 1 << 24
_MIN_PROBABILITY, _MAX_PROBABILITY = 1 << 7, (1 << 16) - (1 << 7)  # of a 0 bit, in 16 bits

FORMAT = 2  # format 1 cannot repeat a frame
METRIC_RIDGE = 0.1  # motion and modes cancel exactly only at the mean face
ROUNDING = 0.3  # under 0.5, a dead zone that spends no bits on noise
# Changing any constant below requires a new format.
UNIT = 64  # positions are integers, in 1/64 of a quantization step
MAX_POSITION = 1 << 28
ACTIVITY_THRESHOLDS = np.array([2, 6, 14, 30, 56, 100, 170, 300, 560, 1100])
NEIGHBOR_LEVEL_COUNT = 4
NEIGHBOR_LEVELS = [(recent > 8) + (recent > 40) + (recent > 110) for recent in range(300)]
TIME_GROUP = (len(ACTIVITY_THRESHOLDS) + 1) * NEIGHBOR_LEVEL_COUNT
VISIBLE_CONTEXT = (TIME_GROUP + 1) * UNARY_LIMIT
TO_ROWS = compute_flow_polynomials(AFFINE_DOF).reshape(
    AFFINE_DOF, AFFINE_DOF
)  # from motion to a matrix's top rows
FROM_ROWS = np.linalg.inv(TO_ROWS)


class ContextModel:
    """The probability of a 0 bit in each context, adapted at a decreasing rate."""

    def __init__(self, context_count: int) -> None:
        self.probabilities = [1 << 15] * context_count
        self.counts = [2] * context_count


class RangeCoder:
    """Encodes one packet, or decodes `packet` if given.

    Each `code_` method takes the value to encode and returns the value encoded or decoded, so one
    routine serves both directions.
    """

    def __init__(self, contexts: ContextModel, packet: bytes | None = None) -> None:
        self._probabilities, self._counts = contexts.probabilities, contexts.counts
        self._packet = packet
        self._range, self._length = 1 << 32, 4
        # When encoding, the interval's lower bound. When decoding, the packet's offset from it.
        self._offset = 0 if packet is None else int.from_bytes(packet[:4].ljust(4, b"\0"))

    def code_bit(self, context: int | None, value: bool) -> bool:
        """Code one bit, with probability 0.5 if `context` is None."""
        if context is None:
            split = self._range >> 1
        else:
            probability = self._probabilities[context]
            split = (self._range >> PRECISION) * ((probability >> 16 - PRECISION) + 1)
        if self._packet is not None:
            value = self._offset >= split
        if value:
            self._offset += split if self._packet is None else -split
        self._range = self._range - split if value else split
        if context is not None:
            count = self._counts[context]
            limit = _MIN_PROBABILITY if value else _MAX_PROBABILITY
            self._probabilities[context] += (limit - probability) // count
            if count < MAX_CONTEXT_COUNT:
                self._counts[context] = count + 1
        while self._range < _MIN_RANGE:
            next_byte = (self._packet or b"")[self._length : self._length + 1]
            self._offset = self._offset << 8 | int.from_bytes(next_byte)
            self._range <<= 8
            self._length += 1
        return value

    def code_integer(self, group: int, value: int) -> int:
        """Code a signed integer with the contexts of `group`: unary, then Elias gamma."""
        magnitude, absolute = 0, abs(value)
        context = group * UNARY_LIMIT
        while magnitude < UNARY_LIMIT and self.code_bit(context + magnitude, absolute > magnitude):
            magnitude += 1
        if magnitude == UNARY_LIMIT:
            excess, bits, decoded = absolute - UNARY_LIMIT + 1, 0, 1
            while self.code_bit(None, excess >> bits + 1 > 0):
                if (bits := bits + 1) > MAX_GAMMA_BITS:
                    raise ValueError(f"an integer exceeds {MAX_GAMMA_BITS} bits")
            for shift in reversed(range(bits)):
                decoded = decoded << 1 | self.code_bit(None, excess >> shift & 1 == 1)
            magnitude += decoded - 1
        return -magnitude if magnitude and self.code_bit(None, value < 0) else magnitude

    def finish_packet(self) -> bytes:
        """Return the shortest bytes that, followed by zeros, lie in the interval."""
        for zero_bits in range(8 * self._length, -1, -8):
            if (rounded := -(-self._offset >> zero_bits) << zero_bits) < self._offset + self._range:
                break
        return rounded.to_bytes(self._length).rstrip(b"\0")


@dataclass(frozen=True)
class Stream:
    """The settings that an `Encoder` and its `Decoder` must share, besides the model.

    `width` and `height` are in pixels, and `quality` is from 0 to 100.
    """

    width: int
    height: int
    frame_microseconds: int  # the nominal frame interval; deviations cost a few bits
    quality: int = DEFAULT_QUALITY
    version: int = FORMAT

    def __post_init__(self) -> None:
        if not 0 <= self.quality <= 100:
            raise MienError(f"quality must be from 0 to 100, not {self.quality}")

    @property
    def step(self) -> float:
        """The quantization step, as the RMS change of the face in gray levels."""
        return 2 ** ((50 - self.quality) / 16)


def compute_code_axes(model: Model, samples: Parameters) -> np.ndarray:
    """Return the transform-coding basis as columns, by decreasing variance.

    A unit step along any axis changes the image equally. The axes decorrelate the frame-to-frame
    changes of motion and coefficients in `samples`.
    """
    grid = model.canvas.grid
    hessian = model.solver.linearize_cost(
        np.zeros((1, model.size)), grid.motion_weights[None]
    ).hessians[0]
    metric = hessian / (3 * grid.motion_weights[grid.is_luminance].sum())
    cholesky = np.linalg.cholesky(metric + np.diag(METRIC_RIDGE * np.diag(metric) + 1e-3))
    changes = np.diff(_flatten_parameters(samples, model.base_transform, grid), axis=0) @ cholesky
    norms = np.linalg.norm(changes, axis=1) + 1e-6
    changes /= np.sqrt(norms * np.diff(model.samples.frames))[:, None]
    return np.linalg.solve(cholesky.T, np.linalg.eigh(changes.T @ changes)[1][:, ::-1])


def _flatten_parameters(
    parameters: Parameters, base_transform: np.ndarray, grid: Grid
) -> np.ndarray:
    relative = np.linalg.solve(base_transform, parameters.transform)
    change = grid.to_unit @ relative @ grid.from_unit - np.eye(3)
    motion = change[..., :2, :].reshape(*change.shape[:-2], AFFINE_DOF) @ FROM_ROWS.T
    return np.concatenate([motion, parameters.bend, parameters.coefficients], -1)


class _CodecState:
    """The adaptive state, which is integer and identical in the encoder and the decoder."""

    def __init__(self, model: Model, stream: Stream) -> None:
        self._grid, self._stream = model.canvas.grid, stream
        to_image = compute_fill_transform(model.scene_shape, (stream.height, stream.width))
        self._base_transform = to_image @ model.base_transform
        self._axes = model.code_axes * (stream.step / UNIT)
        self._contexts = ContextModel(VISIBLE_CONTEXT + 3)
        self._position, self._velocity = np.zeros((2, len(self._axes)), np.int64)
        self._autocovariance, self._variance = np.zeros((2, len(self._axes)), np.int64)
        self._activity = 2000 // (4 + np.arange(len(self._axes)))
        self._microseconds = -stream.frame_microseconds
        self._is_reset, self._is_repeat = True, False

    def _predict_position(self) -> np.ndarray:
        """Extrapolate each axis by its velocity times that velocity's recent autocorrelation."""
        fraction = (16 * self._autocovariance // (self._variance + 8 * UNIT**2)).clip(0, 15)
        return self._position + (self._velocity * fraction + 8) // 16

    def _code_header(
        self, coder: RangeCoder, delay_ms: int, is_visible: bool, is_repeat: bool
    ) -> bool:
        """Code a frame's time and type. Return whether residuals follow."""
        delay_ms = coder.code_integer(TIME_GROUP, delay_ms)
        self._microseconds += self._stream.frame_microseconds + 1000 * delay_ms
        self._is_reset |= not (is_visible := coder.code_bit(VISIBLE_CONTEXT, is_visible))
        may_repeat = not self._is_reset and self._stream.version > 1
        repeat_context = VISIBLE_CONTEXT + 1 + self._is_repeat
        self._is_repeat = may_repeat and coder.code_bit(repeat_context, is_repeat)
        if self._is_repeat or not is_visible:
            self._velocity[:] = 0
        return is_visible and not self._is_repeat

    def _code_residuals(self, coder: RangeCoder, predicted: np.ndarray, steps: list[int]) -> None:
        """Code each axis's difference from `predicted`, in quantization steps."""
        recent = 0  # activity of the preceding axes
        for axis, level in enumerate(np.searchsorted(ACTIVITY_THRESHOLDS, self._activity).tolist()):
            group = level * NEIGHBOR_LEVEL_COUNT + NEIGHBOR_LEVELS[recent]
            step = steps[axis] = coder.code_integer(group, steps[axis])
            recent -= (recent + 3) // 4
            if step:
                recent += 32 * min(abs(step), 2)
        residuals = np.array(steps, np.int64)
        position = (predicted + UNIT * residuals).clip(-MAX_POSITION, MAX_POSITION)
        if not self._is_reset:
            velocity = (position - self._position).clip(-100 * UNIT, 100 * UNIT)
            self._autocovariance += velocity * self._velocity - self._autocovariance // 64
            self._variance += self._velocity**2 - self._variance // 64
            self._activity += (256 * np.minimum(np.abs(residuals), 20) - self._activity) // 12
            self._velocity = velocity
        self._position, self._is_reset = position, False


class Encoder(_CodecState):
    """Encodes consecutive frames of `model` parameters as the packets of a `stream`."""

    def __init__(self, model: Model, stream: Stream) -> None:
        super().__init__(model, stream)
        self._to_axes = np.linalg.pinv(self._axes)
        self._last: Parameters | None = None

    def encode(self, time: float, parameters: Parameters | None) -> bytes:
        """Return the next packet, possibly empty. `time` is in seconds; None means no face."""
        delay_ms = round((1e6 * time - self._microseconds - self._stream.frame_microseconds) / 1000)
        coder = RangeCoder(self._contexts)
        is_repeat = parameters is self._last
        has_residuals = self._code_header(coder, delay_ms, bool(parameters), is_repeat)
        if has_residuals and parameters:
            vector = _flatten_parameters(parameters, self._base_transform, self._grid)
            position = self._to_axes @ vector
            steps = (position - (predicted := self._predict_position())) / UNIT
            quantized = (steps + np.copysign(ROUNDING, steps)).astype(int)
            self._code_residuals(coder, predicted, quantized.tolist())
        self._last = parameters
        return coder.finish_packet()


class Decoder(_CodecState):
    """Decodes the packets of an `Encoder` with the same `model` and `stream`, in order."""

    _last: Parameters | None = None

    def decode(self, packet: bytes) -> TimedParameters:
        """Return the next frame's time in seconds, and its parameters or None."""
        coder = RangeCoder(self._contexts, packet)
        try:
            if self._code_header(coder, 0, False, False):
                self._code_residuals(coder, self._predict_position(), [0] * len(self._axes))
                self._last = self._build_parameters()
        except ValueError as error:
            raise MienError(f"a packet is damaged, or out of order ({error})") from error
        return self._microseconds / 1e6, None if self._is_reset else self._last

    def _build_parameters(self) -> Parameters:
        vector, grid = self._axes @ self._position, self._grid
        change = np.eye(3)
        change[:2] += (TO_ROWS @ vector[:AFFINE_DOF]).reshape(2, 3)
        transform = self._base_transform @ grid.from_unit @ change @ grid.to_unit
        motion_count = AFFINE_DOF + len(grid.bends)
        return Parameters(transform, vector[AFFINE_DOF:motion_count], vector[motion_count:])
