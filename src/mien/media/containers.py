"""Open media containers, and convert their timestamps to monotonic player times."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import av
from av.container import InputContainer

from mien.core.errors import MienError

MAX_FRAME_PIXELS = 8192 * 4608

MIN_STEP_SECONDS = 1e-4
LATE_SECONDS = 0.25  # a timestamp this much later than expected is checked against later ones
RESET_SECONDS = 1.0  # a timestamp this much earlier than expected resets the clock
JUMP_SECONDS = 10.0  # so does one this much later in a broadcast format, as in FFmpeg's CLI
LOOKAHEAD = 16  # the longest run of outlier timestamps that is corrected
MAX_REFERENCE_WAIT = 256  # items that are buffered while the reference clock is undecided


def open_input(
    source: BinaryIO | str,
    protocols: str,
    timeout: float | None = None,
    options: dict[str, str] | None = None,
) -> InputContainer:
    """Open a file object or URL, allowing only `protocols`. `options` are passed to FFmpeg."""
    limits = {"protocol_whitelist": protocols, "max_pixels": str(MAX_FRAME_PIXELS)}
    return av.open(source, "r", options=(options or {}) | limits, timeout=timeout)


def open_container(path: Path, stack: ExitStack) -> InputContainer:
    """Open `path` as a file object, so that FFmpeg cannot follow a file name or URL inside it."""
    try:
        file = stack.enter_context(path.open("rb"))
        if not file.peek(1):
            raise MienError(f"{path}: the file is empty")
        return stack.enter_context(open_input(file, protocols="none"))
    except av.FFmpegError as error:
        problem = "not a video file, or one that lacks its header or index"
        raise MienError(f"{path}: {problem}") from error
    except OSError as error:
        raise MienError(f"{path}: {str(error.strerror or error).lower()}") from error


def is_broadcast_format(container: InputContainer) -> bool:
    """Return whether the format permits timestamp discontinuities, as MPEG-TS does."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


class Discontinuity(NamedTuple):
    """A persistent offset of `seconds` in the timestamps, from `time` on."""

    time: float
    seconds: float
    is_removed: bool  # whether the output times continue without the offset


class Clock[Item]:
    """Assigns a player time to each video or audio frame of a stream.

    An item with an unexpected timestamp is buffered until up to `lookahead` further items show
    whether it is an outlier or a discontinuity. At a discontinuity that the `reference` clock has
    removed too, this clock takes its offset, so that joined recordings stay synchronized.
    """

    def __init__(self, start: float, is_broadcast: bool, lookahead: int = LOOKAHEAD) -> None:
        self.time: float | None = None  # of the last item yielded
        self.discontinuities: list[Discontinuity] = []
        self.reference: Clock | None = None
        self._reference_count = 0  # the discontinuities of `reference` that have been handled
        self._offset = -start
        self._is_broadcast = is_broadcast
        self._lookahead = lookahead
        self._last_duration = 0.0
        self._buffer: deque[tuple[Item, float | None, float, bool]] = deque()

    @classmethod
    def from_container(cls, container: InputContainer, lookahead: int = LOOKAHEAD) -> Self:
        """Create a clock whose time 0 is the start of `container`, as in a player."""
        start = (container.start_time or 0) / av.time_base
        return cls(start, is_broadcast_format(container), lookahead)

    def add_item(
        self, item: Item, timestamp: float | None, duration: float, follows_loss: bool = False
    ) -> Iterator[tuple[float, Item]]:
        """Add `item`, and yield the (time, item) pairs whose times are now determined.

        `follows_loss` means that data is missing before `item`, so a gap there is real.
        """
        self._buffer.append((item, timestamp, duration, follows_loss))
        return self._release_items(self._lookahead)

    def flush_items(self) -> Iterator[tuple[float, Item]]:
        """Yield the items that are still buffered."""
        return self._release_items(0)

    def _release_items(self, lookahead: int) -> Iterator[tuple[float, Item]]:
        while self._buffer:
            item, timestamp, duration, _ = self._buffer[0]
            expected = 0.0 if self.time is None else self.time + self._last_duration
            deviation = 0.0 if timestamp is None else timestamp + self._offset - expected
            if self.time is not None and not -RESET_SECONDS < deviation < LATE_SECONDS:
                if self._is_transient(deviation):
                    deviation = 0.0
                elif len(self._buffer) <= lookahead or (lookahead and self._awaits_reference()):
                    return
                else:
                    deviation = self._resolve_discontinuity(expected, deviation)
            earliest = -RESET_SECONDS if self.time is None else self.time + MIN_STEP_SECONDS
            self.time, self._last_duration = max(expected + deviation, earliest), duration
            self._buffer.popleft()
            yield self.time, item

    def _awaits_reference(self) -> bool:
        """Return whether `reference` has yet to resolve an unexpected timestamp of its own."""
        is_undecided = self.reference is not None and bool(self.reference._buffer)
        return is_undecided and len(self._buffer) < MAX_REFERENCE_WAIT

    def _is_transient(self, deviation: float) -> bool:
        """Return whether the buffered timestamps step back by more than half of `deviation`."""
        timestamps = [timestamp for _, timestamp, _, _ in self._buffer if timestamp is not None]
        return any((later - earlier) / deviation < -0.5 for earlier, later in pairwise(timestamps))

    def _resolve_discontinuity(self, expected: float, deviation: float) -> float:
        """Return how much of a persistent `deviation` is elapsed time."""
        follows_loss = any(is_lost for *_, is_lost in self._buffer)
        is_long = deviation > JUMP_SECONDS + self._last_duration
        is_removed = deviation < 0 or (is_long and self._is_broadcast and not follows_loss)
        if is_removed or is_long:
            self.discontinuities.append(Discontinuity(expected, deviation, is_removed))
        if not is_removed:
            return deviation
        self._offset -= deviation
        if self.reference is None or len(self.reference.discontinuities) == self._reference_count:
            return 0.0
        self._reference_count = len(self.reference.discontinuities)
        gap = self.reference._offset - self._offset
        self._offset, self.time = self.reference._offset, None  # a negative gap steps back
        return gap
