"""Label images in shards that are saved as they finish, so that an interrupted stage resumes."""

import shutil
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from training.datasets import NamedImages

SHARD_SIZE = 512
Arrays = dict[str, np.ndarray]


def label_in_shards(
    images: NamedImages,
    label_shard: Callable[[Sequence[tuple[str, np.ndarray]]], Arrays],
    output_path: Path,
) -> None:
    """Write the concatenation of `label_shard`'s arrays over all `images` to an `.npz` file."""
    shard_directory = output_path.with_suffix(".shards")
    shard_directory.mkdir(parents=True, exist_ok=True)
    shards = []
    for index, shard_images in enumerate(batched(images, SHARD_SIZE, strict=False)):
        path = shard_directory / f"{index}.npz"
        if not path.exists():
            save_arrays(path, label_shard(shard_images))
        shards.append(dict(np.load(path)))
    arrays = {key: np.concatenate([shard[key] for shard in shards]) for key in shards[0]}
    save_arrays(output_path, arrays)
    shutil.rmtree(shard_directory)


def save_arrays(path: Path, arrays: Arrays) -> None:
    """Write an `.npz` file atomically: a stage whose output exists is not run again."""
    partial_path = path.with_suffix(".partial.npz")
    np.savez(partial_path, **arrays)
    partial_path.replace(path)
