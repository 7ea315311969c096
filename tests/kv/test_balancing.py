"""The gains of `compact-B`'s keys, against their closed form and against the error that they should lower."""

import pytest
import torch

from tq.kv.centring import FLOOR, Balanced, CentredByChoice
from tq.kv.rope import Rope, apply_rope

DIM, TOKENS = 32, 2000
POSITIONS = torch.arange(TOKENS)
STEPS = tuple(2**29 // 2**i for i in range(DIM // 2))


def normal(seed, heads):
    return torch.randn(1, heads, TOKENS, DIM, generator=torch.Generator().manual_seed(seed))


def test_the_gains_are_the_fourth_root_of_the_queries_energy_over_the_centred_keys():
    spread = torch.linspace(0.5, 2, DIM)
    keys, query = 7 + normal(0, 2) * spread, normal(1, 6)
    query[:, 3:] *= spread  # These three heads read the second head of keys.
    gains = Balanced(DIM, 0, None, "unbiased").fit(keys, POSITIONS, query)["gains"][0].float()
    expected = ((1 + FLOOR) / (spread**2 / spread.square().mean() + FLOOR)) ** 0.25
    torch.testing.assert_close(gains, torch.stack((expected, torch.ones(DIM))), rtol=0.05, atol=0)


@pytest.mark.parametrize("rope", [Rope(STEPS), Rope(STEPS, interleaved=True), Rope(STEPS[:4]), None])
def test_the_gains_commute_with_rope_and_lower_the_error_of_the_scores(rope):
    spread = torch.logspace(-0.5, 0.5, DIM)
    keys, query = (apply_rope(x, rope, POSITIONS) for x in (3 + normal(0, 1) * spread, normal(1, 1) / spread))
    errors = []
    for method in (CentredByChoice(DIM, 0, rope, "unbiased"), Balanced(DIM, 0, rope, "unbiased")):
        statistics = method.fit(keys, POSITIONS, query)
        decoded = method.decode(method.encode(keys, POSITIONS, **statistics), POSITIONS, **statistics)
        errors.append((query @ (decoded - keys).mT).square().mean())
    assert errors[1] < 0.75 * errors[0]
    gains = statistics["gains"][:, :, None].float()
    torch.testing.assert_close(
        *(apply_rope(keys * a, rope, POSITIONS) * b for a, b in ((gains, 1), (1, gains)))
    )


@pytest.mark.parametrize("tokens, size", [(1, 1.0), (5, 0.0)])
def test_a_prompt_that_says_nothing_leaves_the_keys_as_they_are(tokens, size):
    x = size * normal(0, 2)[:, :, :tokens]
    assert (Balanced(DIM, 0, Rope(STEPS), "unbiased").fit(x, POSITIONS[:tokens], x)["gains"] == 1).all()
