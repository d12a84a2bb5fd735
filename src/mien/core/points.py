"""Keep a long video's points on disk, so that memory does not grow with its length."""

import tempfile
import weakref
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

IN_MEMORY_BYTES = 4_000_000
BLOCK_ROWS = 2048


class PointStore(Protocol):
    """Rows of `point_count` points, which can be read a block at a time."""

    point_count: int

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Return rows `start` to `stop`, as (rows, point_count, 2) pixels."""


class PointArray:
    """Points that are already in memory, as (rows, count, 2)."""

    def __init__(self, points: np.ndarray) -> None:
        self.point_count, self._points = points.shape[1], points

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Return rows `start` to `stop`."""
        return self._points[start:stop]


class PointFile:
    """Rows of `point_count` points, spooled to a temporary file beyond `IN_MEMORY_BYTES`."""

    def __init__(self, point_count: int) -> None:
        self.point_count, self.row_count = point_count, 0
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, points: np.ndarray) -> None:
        """Append (rows, point_count, 2) pixels."""
        self._file.seek(0, 2)
        self._file.write(points.astype(np.float32).tobytes())
        self.row_count += len(points)

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Return rows `start` to `stop`."""
        row_bytes = self.point_count * 8
        self._file.seek(start * row_bytes)
        data = self._file.read((stop - start) * row_bytes)
        return np.frombuffer(data, np.float32).reshape(-1, self.point_count, 2)


@dataclass(frozen=True)
class PointRows:
    """A lazy selection of `rows` from `store`. The index -1 marks a frame without a face."""

    store: PointStore
    rows: np.ndarray

    @classmethod
    def from_array(cls, points: np.ndarray) -> Self:
        """Select every row of `points`, (rows, point_count, 2)."""
        return cls(PointArray(points), np.arange(len(points)))

    def __getitem__(self, selection: slice | np.ndarray) -> Self:
        return type(self)(self.store, self.rows[selection])

    def __reduce__(self) -> tuple[object, tuple[np.ndarray]]:
        return self.from_array, (self.load_points(),)

    def load_points(self) -> np.ndarray:
        """Return (rows, points, 2) pixels."""
        points = np.full((len(self.rows), self.store.point_count, 2), np.nan, np.float32)
        if not self.store.point_count:
            return points
        for start in range(0, len(self.rows), BLOCK_ROWS):
            indices = start + np.flatnonzero(self.rows[start : start + BLOCK_ROWS] >= 0)
            if len(rows := self.rows[indices]):
                first_row = rows.min()
                points[indices] = self.store.read_rows(first_row, rows.max() + 1)[rows - first_row]
        return points
