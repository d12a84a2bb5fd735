"""Embed FairFace with SigLIP: python -m training.teachers.embeddings DATA WORK.

SigLIP (Zhai et al., "Sigmoid Loss for Language Image Pre-Training") maps images and captions to
one space. `training.teachers.captions` turns the embeddings into labels.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize
from transformers import SiglipVisionModel

from training.datasets import read_images
from training.teachers.shards import Arrays, label_in_shards

MODEL_NAME = "google/siglip-base-patch16-224"
BATCH_SIZE = 32


@torch.no_grad()
def embed_images(model: torch.nn.Module, images: Sequence[tuple[str, np.ndarray]]) -> Arrays:
    """Return a unit vector for each RGB image.

    The images keep their size of 160 pixels. Upscaling them to the model's 224 doubles the time
    and does not improve the labels.
    """
    names, rgb = zip(*images, strict=True)
    pixels = torch.as_tensor(np.array(rgb), device=model.device).permute(0, 3, 1, 2) / 127.5 - 1
    outputs = [model(batch, interpolate_pos_encoding=True) for batch in pixels.split(BATCH_SIZE)]
    embeddings = normalize(torch.cat([output.pooler_output for output in outputs]))
    return {"names": np.array(names), "embeddings": embeddings.half().cpu().numpy()}


def main(data_directory: Path, work_directory: Path) -> None:
    """Write WORK/embeddings.npz."""
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = SiglipVisionModel.from_pretrained(MODEL_NAME, dtype=torch.float32).eval().to(device)
    images = read_images(data_directory, "fairface")
    label_in_shards(images, partial(embed_images, model), work_directory / "embeddings.npz")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
