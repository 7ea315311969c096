"""Score biases, soft caps and sink logits, against the formula written out in float64."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers

import tq
from tests.kv import every_model
from tests.kv.helpers import lossless_cache
from tests.tiny import tiny_model
from tq.kv import attention as general
from tq.kv.interface import attention

BATCH, QUERY_HEADS, HEADS, DIM, SCALING = 2, 4, 2, 16, 0.4
PIECES, PADDING = [13, 1, 11, 1], 3
LENGTH = sum(PIECES)
VARIANTS = ["position_bias", "additive mask", "mask for each head", "softcap", "s_aux"]
CHOICES = [pytest.param({name}, id=name) for name in VARIANTS] + [pytest.param(set(VARIANTS), id="all")]
MODULE = SimpleNamespace(num_key_value_groups=QUERY_HEADS // HEADS, is_causal=True)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Blocks of 4 queries and 5 tokens, so that these short texts need several of each."""
    monkeypatch.setattr(general, "QUERY_BLOCK", 4)
    monkeypatch.setattr(
        general, "blocks", lambda start, stop, *_: [slice(i, min(i + 5, stop)) for i in range(start, stop, 5)]
    )


class Problem:
    """Random queries, keys and values for a whole text, and the chosen variants of attention."""

    def __init__(self, variants, padded):
        generator = torch.Generator().manual_seed(0)

        def random(*shape):
            return torch.randn(shape, generator=generator)

        self.variants, self.padded = variants, padded
        self.query = random(BATCH, QUERY_HEADS, LENGTH, DIM)
        self.keys, self.values = random(2, BATCH, HEADS, LENGTH, DIM)
        self.real = torch.ones(BATCH, LENGTH, dtype=torch.bool)
        self.real[1, :PADDING] = not padded
        self.visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril() & self.real[:, None, None]
        if "mask for each head" in variants:
            kept = (random(BATCH, QUERY_HEADS, LENGTH, LENGTH) > 0) | torch.eye(LENGTH, dtype=torch.bool)
            self.visible = self.visible & kept
        self.bias = random(1, QUERY_HEADS, LENGTH, LENGTH) * ("position_bias" in variants)
        self.added = random(BATCH, 1, LENGTH, LENGTH) * ("additive mask" in variants)
        self.softcap = 1.5 if "softcap" in variants else None
        self.sink_logits = 1 + random(QUERY_HEADS) if "s_aux" in variants else None

    def run(self, update, pieces=PIECES):
        """The real tokens' outputs, when the text arrives in pieces."""
        outputs = []
        for rows in torch.arange(LENGTH).split(pieces):
            part = (..., rows, slice(int(rows[-1]) + 1))
            mask = self.visible[part]
            if "additive mask" in self.variants:
                mask = self.added[part].where(mask, torch.finfo(torch.float32).min)
            elif not self.padded and mask.shape[1] == 1 and (len(rows) == 1 or rows[0] == 0):
                mask = None  # transformers leaves out a mask that is merely causal.
            extra = {"position_bias": self.bias[part]} if "position_bias" in self.variants else {}
            extra |= {"softcap": self.softcap, "s_aux": self.sink_logits, "scaling": SCALING}
            keys, values = update(self.keys[:, :, rows], self.values[:, :, rows], 0)
            outputs.append(attention(MODULE, self.query[:, :, rows], keys, values, mask, **extra)[0])
        return torch.cat(outputs, dim=1)[self.real].double()

    def formula(self, lossy=lambda x: x, sinks=0, window=0):
        """After the prompt, a query reads `lossy` keys and values, except for the sinks and its window."""
        position = torch.arange(LENGTH)
        exact = (position[:, None] < PIECES[0]) | (position[:, None] - position < window)
        exact = (exact | (self.real.cumsum(-1) <= sinks)[:, None, None])[..., None]
        keys, values = (  # Each query has its own: (batch, query heads, queries, tokens, dim).
            torch.where(exact, x[:, :, None], lossy(x)[:, :, None]).repeat_interleave(2, dim=1).double()
            for x in (self.keys, self.values)
        )
        scores = SCALING * (self.query[:, :, :, None] * keys).sum(-1)
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        weights = (scores + self.bias + self.added).exp() * self.visible
        total = weights.sum(-1) + (0 if self.sink_logits is None else self.sink_logits.exp()[:, None])
        output = (weights[..., None] * values).sum(-2) / total[..., None].clamp_min(1e-30)
        return output.transpose(1, 2)[self.real]


class Coarse:
    """A method whose loss is large, and known."""

    def __init__(self, dim, seed):
        pass

    def encode(self, x):
        return (x.round() + 128).to(torch.uint8)

    def decode(self, codes):
        return codes.float() - 128


def close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("sinks", "window"), [(0, 0), (2, 3)])
@pytest.mark.parametrize("variants", CHOICES)
def test_a_packed_cache_follows_the_formula(variants, sinks, window, padded):
    problem, recipe = Problem(variants, padded), tq.Recipe(Coarse, Coarse, sinks=sinks, window=window)
    cache = tq.TurboQuantCache(tiny_model(num_hidden_layers=1), recipe, "torch")
    close(problem.run(cache.update), problem.formula(torch.round, sinks, window))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("variants", CHOICES)
def test_plain_tensors_follow_the_formula(variants, padded):
    problem = Problem(variants, padded)
    close(problem.run(transformers.DynamicCache().update), problem.formula())


@pytest.mark.parametrize("variants", CHOICES)
def test_the_kernels_hand_a_variant_to_the_general_path_with_one_warning(variants):
    problem, model = Problem(variants, padded=True), tiny_model(num_hidden_layers=1)
    cache = tq.TurboQuantCache(model, "mse-8")
    with warnings.catch_warnings(record=True, action="always") as caught:
        output = problem.run(cache.update)
    assert ["plain PyTorch" in str(warning.message) for warning in caught] == [True]
    assert cache.backend == "torch"
    assert 1e-4 < (output - problem.formula()).norm() / output.norm() < 0.02


def test_gradients_follow_the_formula():
    problem = Problem(set(VARIANTS), padded=True)
    inputs = [x.requires_grad_() for x in (problem.query, problem.keys, problem.values, problem.sink_logits)]
    outputs = problem.run(lambda keys, values, _: (keys, values), [LENGTH]), problem.formula()
    close(*(torch.autograd.grad(output.square().sum(), inputs) for output in outputs))


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_a_model_that_once_had_a_cache_trains_as_before(kind):
    model, (ids, mask) = every_model.build(kind).train().requires_grad_(), every_model.text(12, padded=True)

    def gradients():
        logits = model(ids, attention_mask=mask, use_cache=False).logits[mask.bool()]
        return torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    expected = gradients()
    lossless_cache(model)
    close(gradients(), expected)
