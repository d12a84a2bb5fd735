"""The key under which a browser stores a study's queued edits and preferences."""

import hashlib
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from platformdirs import user_cache_path

from mien.core.errors import MienError
from mien.io.files import write_file_atomically

_StudyKeys = dict[str, Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{12}$")]]


def assign_study_key(root: Path, recording_keys: Collection[str]) -> str:
    """Return the key that these recordings were last reviewed under, or else a digest of `root`.

    The user's cache maps each of `recording_keys` to it, so a study keeps its key when it is moved.
    """
    path, study_keys = user_cache_path("mien", appauthor=False) / "studies.json", {}
    with suppress(OSError, ValueError, msgspec.DecodeError):
        study_keys = msgspec.json.decode(path.read_bytes(), type=_StudyKeys)
    counts = Counter(study_keys[key] for key in recording_keys if key in study_keys)
    default_key = hashlib.sha256(bytes(root)).hexdigest()[:12]
    study_key = max(counts, key=counts.__getitem__, default=default_key)
    with suppress(OSError, MienError):  # a read-only cache must not prevent a review
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_file_atomically(path, overwrite=True) as temporary_path:
            updated_keys = study_keys | dict.fromkeys(recording_keys, study_key)
            temporary_path.write_bytes(msgspec.json.encode(updated_keys))
    return study_key
