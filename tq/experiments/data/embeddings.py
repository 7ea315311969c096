"""Real embeddings with no data host: text files, cut into sentences and run through a small encoder."""

import hashlib
import re
from io import BytesIO
from pathlib import Path

import numpy as np
import torch

from tq.experiments.data.files import read_npy, read_text
from tq.experiments.harness.models import load_model
from tq.experiments.harness.store import write_atomically

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = range(4, 29)  # Shorter pieces are mostly headings, and longer ones cost more than they add.
BATCH = 64


def sentences(files: list[Path], most: int) -> list[str]:
    """The files' distinct sentences of 4 to 28 words, thinned evenly to `most`. A semicolon ends one too."""
    found = {}
    for path in files:
        for piece in re.split(r"(?<=[.!?;])[\"”’]?\s|\n\s*\n", read_text(path)):
            if len(words := piece.split()) in WORDS:
                # Copies would tie for the nearest neighbour, and the default encoder ignores case.
                found[" ".join(words).lower()] = " ".join(words)
    texts, count = list(found.values()), min(most, len(found))
    return [texts[i * len(texts) // count] for i in range(count)]


def embed(texts: list[str], encoder: str, device: str = "cpu") -> np.ndarray:
    """The mean of each text's last hidden states -> (texts, dim) float32.

    This takes minutes on a CPU, so the vectors of an encoder from the Hub are kept in torch's cache.
    """
    if Path(encoder).is_dir():  # A folder's weights can change under the same name.
        return _encode(texts, encoder, device)
    key = hashlib.sha256("\n".join([encoder, *texts]).encode()).hexdigest()
    if not (path := Path(torch.hub.get_dir(), "tq", f"embeddings-{key[:16]}.npy")).is_file():
        np.save(buffer := BytesIO(), _encode(texts, encoder, device))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, buffer.getvalue())
    return read_npy(path)


@torch.inference_mode()
def _encode(texts: list[str], encoder: str, device: str) -> np.ndarray:
    model, tokenizer = load_model(encoder, device, torch.float32, causal=False)
    # Texts of like length share a batch, so that little is spent on padding.
    order = np.argsort([len(ids) for ids in tokenizer(texts, truncation=True).input_ids], kind="stable")
    vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
    for start in range(0, len(texts), BATCH):
        rows = order[start : start + BATCH]
        batch = tokenizer([texts[i] for i in rows], padding=True, truncation=True, return_tensors="pt")
        real = batch.to(device).attention_mask[..., None]
        vectors[rows] = ((model(**batch).last_hidden_state * real).sum(1) / real.sum(1)).cpu().numpy()
    return vectors
