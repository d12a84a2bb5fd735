"""Write and read `tracks.npz`, which is lossless, and `tracks.csv`."""

import json
import re
import struct
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
import orjson

from mien.core import ibug
from mien.core.errors import MienError, check_format_version
from mien.core.face import IBUG_PARTS, PART_KEYS, Parts
from mien.core.points import BLOCK_ROWS, PointFile, PointRows
from mien.core.signals import OPENNESS_NAMES, POSE_NAMES, list_curve_names
from mien.core.tracks import (
    ARRAY_NAMES,
    NO_FACE,
    Person,
    Tracks,
    compute_positions,
    number_tracklets,
)
from mien.io.archives import read_array
from mien.io.table_writer import format_rows

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
MAX_BYTES = 4 << 30  # excluding the points, which are read on demand
_METADATA_ENTRY, _POINTS_ENTRY, _DETECTIONS_ENTRY = "about.json", "points.npy", "found.tsv"
_SPEAKER_PREFIX = "speaker_features/"
_ZIP_HEADER = struct.Struct("<26xHH")  # local file header; unpacks the name and extra lengths
_ROW_SHAPES = {"pose": (3,), "openness": (2,), "place": (3,)}
_REQUIRED_COLUMNS = "frame", "time", "face_id", "confidence", *POSE_NAMES, *OPENNESS_NAMES

CSV_BLOCK_ROWS = 1024


def save_tracks(tracks: Tracks, file: Path | IO[bytes], detections_tsv: bytes = b"") -> None:
    """Write an `.npz` archive. `detections_tsv` is the event table before any correction."""
    arrays = {name: getattr(tracks, name) for name in ARRAY_NAMES}
    arrays |= {f"curves/{name}": values for name, values in tracks.curves.items()}
    arrays |= {_SPEAKER_PREFIX + name: values for name, values in tracks.speaker_features.items()}
    if tracks.view is not None:
        arrays["view"] = tracks.view
    metadata = {
        "kind": "tracks",
        "format_version": FORMAT_VERSION,
        "parts": tracks.parts.to_dict(),
        "people": [[face_id, *person] for face_id, person in tracks.people.items()],
    }
    # A default ZipInfo has a fixed date and no compression: reproducible, and seekable.
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open(zipfile.ZipInfo(_POINTS_ENTRY), "w", force_zip64=True) as entry:
            shape = len(tracks), tracks.point_count, 2
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(entry, header)
            for start in range(0, len(tracks), BLOCK_ROWS):
                block = tracks.point_rows[start : start + BLOCK_ROWS].load_points()
                entry.write(block.astype("<f4").tobytes())
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as entry:
                np.lib.format.write_array(entry, np.ascontiguousarray(array), (1, 0), False)
        metadata_json = json.dumps(metadata, default=np.generic.item)
        archive.writestr(zipfile.ZipInfo(_METADATA_ENTRY), metadata_json)
        archive.writestr(zipfile.ZipInfo(_DETECTIONS_ENTRY), detections_tsv)


def load_tracks(path: Path) -> Tracks:
    """Read what `save_tracks` wrote. The points are loaded lazily."""
    with _open_archive(path) as archive:
        metadata = json.loads(archive.read(_METADATA_ENTRY))
        check_format_version(path, metadata["format_version"], FORMAT_VERSION)
        points = _SavedPoints(path, archive.getinfo(_POINTS_ENTRY))
        names = [
            name for name in archive.namelist() if name.endswith(".npy") and name != _POINTS_ENTRY
        ]
        arrays = {name.removesuffix(".npy"): read_array(archive, name) for name in names}
        for name, array in arrays.items():
            is_matrix = name.startswith(_SPEAKER_PREFIX)
            row_shape = array.shape[-1:] if is_matrix else _ROW_SHAPES.get(name, ())
            if array.shape != (points.row_count, *row_shape):
                raise ValueError(f"{name} has the shape {array.shape}")
        columns = {name: arrays.pop(name) for name in ARRAY_NAMES}
        speaker_features = {
            name.removeprefix(_SPEAKER_PREFIX): arrays.pop(name)
            for name in list(arrays)
            if name.startswith(_SPEAKER_PREFIX)
        }
        return Tracks(
            **columns,
            point_rows=PointRows(points, np.arange(points.row_count, dtype=np.int32)),
            view=arrays.pop("view", None),
            parts=Parts(*(tuple(metadata["parts"][key]) for key in PART_KEYS)),
            curves={name.removeprefix("curves/"): values for name, values in arrays.items()},
            people={face_id: Person(*person) for face_id, *person in metadata["people"]},
            speaker_features=speaker_features,
        )


def load_detections(path: Path) -> bytes:
    """Return the `detections_tsv` that was saved with the tracks."""
    with _open_archive(path) as archive:
        return archive.read(_DETECTIONS_ENTRY)


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    errors = zipfile.BadZipFile, struct.error, EOFError, RuntimeError, LookupError, TypeError
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if entry.filename != _POINTS_ENTRY]
            if sum(entry.file_size for entry in entries) > MAX_BYTES:
                raise MienError(f"{path}: holds more than the limit of {MAX_BYTES >> 30} GB")
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("it is compressed")
            yield archive
    except OSError as error:
        raise MienError(f"{path}: cannot be read ({error.strerror or error})") from error
    except (*errors, ValueError) as error:
        raise MienError(f"{path}: is damaged ({error}); analyse again with --overwrite") from error


class _SavedPoints:
    """Points in an archive, which is reopened for each read so that it stays replaceable."""

    def __init__(self, path: Path, entry: zipfile.ZipInfo) -> None:
        self._path, self._entry_offset = path.absolute(), entry.header_offset
        with path.open("rb") as file:
            file.seek(self._entry_offset)
            self._header = file.read(_ZIP_HEADER.size)  # includes the CRC of the points
            file.seek(sum(_ZIP_HEADER.unpack(self._header)), 1)
            np.lib.format.read_magic(file)
            (self.row_count, self.point_count, _), *_ = np.lib.format.read_array_header_1_0(file)
            self._data_offset = file.tell()
        if not self.row_count or self.row_count * self.point_count * 8 > path.stat().st_size:
            raise ValueError("its points are truncated")

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Return rows `start` to `stop`, with shape (row_count, point_count, 2), in pixels."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._entry_offset)
                if file.read(_ZIP_HEADER.size) != self._header:
                    raise MienError(f"{self._path}: has since been replaced; load it again")
                file.seek(self._data_offset + int(start) * self.point_count * 8)
                content = file.read(int(stop - start) * self.point_count * 8)
        except OSError as error:
            raise MienError(f"{self._path}: cannot be read ({error.strerror})") from error
        return np.frombuffer(content, "<f4").reshape(-1, self.point_count, 2)


def read_tracks_csv(path: Path, is_unmodified: bool = False) -> Tracks:
    """Read `tracks.csv`, which has rounded values and does not record shot boundaries.

    If the file `is_unmodified` since mien wrote it, it is read in blocks to limit memory.
    """
    import pandas as pd

    from mien.io.table_reader import read_table

    if not is_unmodified:
        expected = "the columns of mien's tracks.csv"
        table = read_table(path, set(_REQUIRED_COLUMNS).issubset, _is_used_column, expected)
        return _build_tracks([table], path)
    with pd.read_csv(path, usecols=_is_used_column, chunksize=4 * BLOCK_ROWS) as tables:
        return _build_tracks(tables, path)


def _is_used_column(name: str) -> bool:
    is_point = re.fullmatch(r"[xy]_\d+", name) is not None
    return is_point or name in (*_REQUIRED_COLUMNS, *list_curve_names(), "view")


def _build_tracks(tables: Iterable[pd.DataFrame], path: Path) -> Tracks:
    from mien.io.table_reader import parse_numbers

    blocks, store = defaultdict[str, list[np.ndarray]](list), None
    for table in tables:
        for name in table.columns.intersection([*_REQUIRED_COLUMNS, *list_curve_names()]):
            blocks[name].append(parse_numbers(table.pop(name), path))
        if "view" in table:
            views = table.pop("view").fillna("").to_numpy(str)
            blocks["view"].append(np.char.encode(views, "ascii", "replace"))
        points = np.empty((len(table), (len(table.columns) + 1) // 2, 2), np.float32)
        for point, axis in np.ndindex(points.shape[1:]):
            if (name := f"{'xy'[axis]}_{point}") not in table:
                raise MienError(f"{path}: lacks the column {name}")
            points[:, point, axis] = parse_numbers(table[name], path)
        store = store or PointFile(points.shape[1])
        store.append(points)
        blocks["place"].append(compute_positions(points))
    if not store or not store.row_count:
        raise MienError(f"{path}: has no rows")
    columns = {name: np.concatenate(values) for name, values in blocks.items()}
    frame, time = columns["frame"], columns["time"]
    face_id = np.nan_to_num(columns["face_id"], nan=NO_FACE)
    if not ((frame >= 0) & (frame < 2**31) & (face_id >= NO_FACE) & (face_id < 2**31)).all():
        raise MienError(f"{path}: has a row whose frame or face_id is not a non-negative number")
    if not (np.diff(time, prepend=-np.inf) >= 0).all():
        raise MienError(f"{path}: its rows are no longer in order of time, or one has no time")
    frame, face_id = frame.astype(np.int32), face_id.astype(np.int32)
    return Tracks(
        frame=frame,
        time=time,
        face_id=face_id,
        stretch=number_tracklets(time, frame, face_id),
        confidence=columns["confidence"],
        pose=np.column_stack([columns[name] for name in POSE_NAMES]),
        openness=np.column_stack([columns[name] for name in OPENNESS_NAMES]),
        place=columns["place"],
        point_rows=PointRows(store, np.arange(store.row_count, dtype=np.int32)),
        view=columns.get("view"),
        parts=IBUG_PARTS if store.point_count == ibug.POINT_COUNT else Parts(),
        curves={name: columns[name] for name in list_curve_names() if name in columns},
    )


def write_tracks_csv(tracks: Tracks, path: Path) -> None:
    """Write one row for each frame and face, a block at a time."""
    names = ["frame", "time", "face_id", *tracks.measurement_names()]
    if tracks.view is not None:
        names.append("view")
    ids = {face_id: b"%d" % face_id for face_id in tracks.face_ids} | {NO_FACE: b""}
    suffixes = dict.fromkeys(ids, b"\n")
    if tracks.has_names:
        names += tracks.person_columns(0)
        suffixes = {face_id: _format_person_cells(tracks, face_id) for face_id in ids}
    with path.open("wb") as file:
        file.write(",".join(names).encode() + b"\n")
        for start in range(0, len(tracks), CSV_BLOCK_ROWS):
            block = tracks[start : start + CSV_BLOCK_ROWS]
            cells = format_csv_rows(block.measurements())
            if block.view is not None:
                cells = [b"%b,%b" % row for row in zip(cells, block.view.tolist(), strict=True)]
            columns = block.frame.tolist(), block.time.tolist(), block.face_id.tolist(), cells
            lines = [
                b"%d,%.4f,%b,%b%b" % (frame, time, ids[face_id], values, suffixes[face_id])
                for frame, time, face_id, values in zip(*columns, strict=True)
            ]
            file.write(b"".join(lines))


def format_csv_rows(values: np.ndarray, decimals: int = 3, missing: bytes = b"") -> list[bytes]:
    """Format each row as CSV, with `missing` for NaN. orjson is ten times as fast as `csv`."""
    rounded = np.ascontiguousarray(values, float).round(decimals)
    text = orjson.dumps(rounded, option=orjson.OPT_SERIALIZE_NUMPY)
    return text[2:-2].replace(b"null", missing).split(b"],[")


def _format_person_cells(tracks: Tracks, face_id: int) -> bytes:
    """Return the suffix of a face's lines: a comma, its name and median position, and a newline."""
    values = tracks.person_columns(face_id).values()
    return format_rows([[None, *(None if face_id == NO_FACE else value for value in values)]], ",")
