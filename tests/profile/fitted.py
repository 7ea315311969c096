"""Profiles of tiny random models."""

from functools import cache
from types import SimpleNamespace

import tq
from tests.tiny import COMMON, tiny_model
from tq.experiments.data.sample import sample_text


class Letters:
    """A tokenizer with one token a character."""

    bos_token_id = None

    def __call__(self, text, **options):
        return SimpleNamespace(input_ids=[1 + ord(letter) % (COMMON["vocab_size"] - 1) for letter in text])


def profile_of(model, text=None, **options):
    text = sample_text()[:1024] if text is None else text
    return tq.fit(model, Letters(), text, **{"length": 256, "progress": False} | options)


@cache
def fitted(kind="llama", **changes):
    model = tiny_model(kind, **{"head_dim": 32, "initializer_range": 0.1, **changes})
    return model, profile_of(model)
