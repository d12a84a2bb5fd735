"""Label FairFace by SigLIP's captions: python -m training.teachers.captions DATA WORK.

An attribute's score is how much nearer an image's embedding is to one set of captions than to
another.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from training.teachers.embeddings import MODEL_NAME
from training.teachers.shards import save_arrays

PLAIN = "a close-up of a face", "a portrait of a person"
HAND_ON_MOUTH = "a person with a hand over their mouth"
TALKING = "a person talking, with a serious expression"
NEUTRAL = "a photo of a person with a neutral expression"
SMILING = "a photo of a smiling person", "a laughing person"
FROWNING = "a person frowning, with a furrowed brow", "a face with knitted eyebrows"


class Attribute(NamedTuple):
    """Captions for and against. The attribute's logit is (score - `threshold`) / `temperature`."""

    positive: tuple[str, ...]
    negative: tuple[str, ...]
    threshold: float
    temperature: float


ATTRIBUTES = {
    "smile": Attribute(
        (*SMILING, "a close-up of a smiling face", "a face with a slight smile"),
        (NEUTRAL, TALKING, "a close-up of a serious face", "a face that is not smiling"),
        threshold=0.007,
        temperature=0.006,
    ),
    "distress": Attribute(
        ("a crying face", "a person screaming in anger", "a person yawning", "a grimace of pain"),
        (*SMILING, NEUTRAL, TALKING),
        threshold=0.02,
        temperature=0.004,
    ),
    "frown": Attribute(
        (*FROWNING, "a scowling face"),
        (NEUTRAL, "a calm, relaxed face", "a surprised face with raised eyebrows"),
        threshold=0.02,
        temperature=0.006,
    ),
    "closure": Attribute(
        ("a person with their eyes closed", "a sleeping person"),
        ("a person looking down", "a person reading"),
        threshold=0.012,
        temperature=0.006,
    ),
    "eye_contact": Attribute(
        ("a person looking at the camera", "a portrait with direct eye contact"),
        ("a person looking away", "a person looking to the side", "a person looking down"),
        threshold=0.0,
        temperature=0.01,
    ),
    "sunglasses": Attribute(
        ("a person wearing dark sunglasses",),
        ("a person wearing clear eyeglasses", "a person with their eyes open", PLAIN[0]),
        threshold=0.028,
        temperature=0.003,
    ),
    "occlusion": Attribute(
        ("a person with a hand covering their face", HAND_ON_MOUTH),
        PLAIN,
        threshold=0.019,
        temperature=0.004,
    ),
    "mouth_occlusion": Attribute(
        (HAND_ON_MOUTH, "a person wearing a face mask", "a person eating or drinking"),
        (*PLAIN, TALKING),
        threshold=0.013,
        temperature=0.004,
    ),
}


@torch.no_grad()
def embed_captions(captions: list[str]) -> dict[str, np.ndarray]:
    """Return a unit vector for each caption."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    tokens = tokenizer(captions, padding="max_length", max_length=64, return_tensors="pt")
    outputs = AutoModel.from_pretrained(MODEL_NAME).eval().text_model(**tokens)
    return dict(zip(captions, normalize(outputs.pooler_output).numpy(), strict=True))


def main(_data_directory: Path, work_directory: Path) -> None:
    """Write WORK/captions.npz, with each attribute's logits."""
    images = np.load(work_directory / "embeddings.npz")
    embeddings, logits = np.float32(images["embeddings"]), {}
    captions = {text for row in ATTRIBUTES.values() for text in row.positive + row.negative}
    vectors = embed_captions(sorted(captions))
    for name, attribute in ATTRIBUTES.items():
        positive = np.mean([vectors[text] for text in attribute.positive], 0)
        negative = np.mean([vectors[text] for text in attribute.negative], 0)
        scores = embeddings @ (positive - negative)
        logits[name] = (scores - attribute.threshold) / attribute.temperature
    save_arrays(work_directory / "captions.npz", {"names": images["names"], **logits})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
