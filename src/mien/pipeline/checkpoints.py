"""Store the tracked parts of a recording, for other processes and for a resumed run.

A checkpoint is MessagePack, so loading one runs no code. It is a cache: if it cannot be written or
read, the part is tracked again.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mien.core.face import Parts
from mien.core.points import PointRows
from mien.core.tracks import ARRAY_NAMES, Tracks
from mien.identity.clustering import Tracklet
from mien.tracking.tracker import Segment


class PartResult(NamedTuple):
    """The tracks of a part of a recording, and what was found in decoding it."""

    segment: Segment
    size: tuple[int, int]  # the frames' width and height
    checksums: list[int]  # of each frame's pixels
    damaged_intervals: list[tuple[float, float]]
    truncated_at: float | None


class _Checkpoint(msgspec.Struct):
    columns: dict[str, np.ndarray]
    curves: dict[str, np.ndarray]
    points: np.ndarray
    parts: Parts
    tracklets: list[Tracklet]
    warnings: list[str]
    decoding: tuple[tuple[int, int], list[int], list[tuple[float, float]], float | None]


def save_checkpoint(result: PartResult, path: Path) -> bool:
    """Write `result` to `path` atomically. Return False if that fails."""
    tracks, tracklets, warnings = result.segment
    columns = {name: getattr(tracks, name) for name in ARRAY_NAMES}
    points, curves = tracks.point_rows.load_points(), dict(tracks.curves)
    checkpoint = _Checkpoint(columns, curves, points, tracks.parts, tracklets, warnings, result[1:])
    data = msgspec.msgpack.encode(checkpoint, enc_hook=_encode_value)
    temporary_path = path.with_suffix(f".{os.urandom(4).hex()}")
    try:
        temporary_path.write_bytes(zlib.crc32(data).to_bytes(4) + data)
        temporary_path.replace(path)
    except OSError:
        return False
    return True


def load_checkpoint(path: Path) -> PartResult | None:
    """Return the result in `path`, or None if the file is missing or damaged."""
    try:
        data = path.read_bytes()
        if zlib.crc32(data[4:]).to_bytes(4) != data[:4]:  # as after a power failure
            return None
        stored = msgspec.msgpack.decode(data[4:], type=_Checkpoint, dec_hook=_decode_value)
    except OSError, msgspec.DecodeError:
        return None
    columns: dict[str, Any] = stored.columns
    point_rows = PointRows.from_array(stored.points)
    tracks = Tracks(**columns, point_rows=point_rows, parts=stored.parts, curves=stored.curves)
    return PartResult(Segment(tracks, stored.tracklets, stored.warnings), *stored.decoding)


@contextmanager
def lock_checkpoint(path: Path, timeout: float) -> Iterator[bool]:
    """Yield whether `path` was locked within `timeout` seconds. A lock ends with its process."""
    from filelock import FileLock

    with ExitStack() as stack:
        is_locked = False
        with suppress(OSError):  # includes a timeout
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout, poll_interval=0.01))
            is_locked = True
        yield is_locked


def _encode_value(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, complex):
        return float(value.real), float(value.imag)
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(type(value))


def _decode_value(expected_type: type, value: Any) -> object:
    if expected_type is complex:
        return complex(*value)
    dtype, shape, data = value
    return np.frombuffer(data, dtype).reshape(shape).copy()
