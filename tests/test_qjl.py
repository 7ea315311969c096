import math

import pytest
import torch
from torch.nn.functional import normalize

from tq import TurboQuantMSE, TurboQuantProd
from tq.rotation import gaussian
from tq.theory import prod_lower_bound, prod_upper_bound

SKETCHES = ["gaussian", "orthogonal"]
COSINES = torch.tensor([0, 0.5, 0.8, 0.95])


def unit_vectors(count, dim, seed=0):
    return normalize(torch.randn(count, dim, generator=torch.Generator().manual_seed(seed)), dim=-1)


def estimates(make, dim, seeds):
    """(seeds, cosines): one fixed vector's inner products with fixed unit queries at COSINES."""
    x, across = torch.eye(dim)[:2]
    queries = COSINES[:, None] * x + (1 - COSINES[:, None] ** 2).sqrt() * across
    return torch.stack([queries @ q.decode(q.encode(x)) for q in map(make, range(seeds))])


def assert_unbiased(z):
    assert ((z.mean(0) - COSINES).abs() < 4 * z.std(0) / len(z) ** 0.5).all()


@pytest.mark.parametrize(
    ("sketch", "table"),
    [("gaussian", [1.563, 0.566, 0.183, 0.0537]), ("orthogonal", [0.571, 0.207, 0.067, 0.0196])],
)
def test_inner_product_error_matches_the_reference(sketch, table):
    x, y = unit_vectors(400, 512), unit_vectors(400, 512, seed=1)
    for bits, expected in enumerate(table, 1):
        quantizer = TurboQuantProd(512, bits, sketch=sketch)
        error = (quantizer.inner_product(y, quantizer.encode(x)) - y @ x.T).square().mean().item()
        assert 512 * error == pytest.approx(expected, rel=0.02)
        assert prod_lower_bound(512, bits) < error < prod_upper_bound(512, bits)


@pytest.mark.slow
def test_the_sketch_restores_what_algorithm_1_shrinks():
    shrunk = estimates(lambda seed: TurboQuantMSE(32, 1, seed), 32, 500)
    restored = estimates(lambda seed: TurboQuantProd(32, 2, seed), 32, 2000)
    assert shrunk[:, 2].mean() == pytest.approx(0.51, abs=0.02)
    assert restored[:, 2].mean() == pytest.approx(0.8, abs=0.01)
    assert_unbiased(restored)


@pytest.mark.parametrize("sketch", SKETCHES)
@pytest.mark.parametrize(("dim", "bits"), [(2, 1), (3, 2), (16, 3)])
def test_unbiased_at_every_cosine(sketch, dim, bits):
    # Few dimensions, because there the orthogonal sketch's constant is far from its Gaussian limit.
    assert_unbiased(estimates(lambda seed: TurboQuantProd(dim, bits, seed, sketch), dim, 300))


def test_qjl_has_its_exact_variance():
    z = estimates(lambda seed: TurboQuantProd(16, 1, seed), 16, 1000)
    torch.testing.assert_close(z.var(0), (math.pi / 2 - COSINES**2) / 16, rtol=0.15, atol=0)


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_decoding_follows_the_papers_algorithm_2(bits):
    x, coarse = 3 * unit_vectors(20, 24), torch.zeros(20, 24)
    if bits > 1:
        first = TurboQuantMSE(24, bits - 1, seed=4)
        coarse = first.decode(first.encode(x))
    residual, sketch = x - coarse, gaussian(24, seed=4, stream=1)
    norm = residual.norm(dim=-1, keepdim=True).bfloat16()
    expected = coarse + norm.float() * math.sqrt(math.pi / 2) / 24 * (residual @ sketch.T).sign() @ sketch
    quantizer = TurboQuantProd(24, bits, seed=4)
    torch.testing.assert_close(quantizer.decode(quantizer.encode(x)), expected)


@pytest.mark.parametrize(("dim", "bits", "size"), [(128, 1, 18), (128, 3, 52), (128, 8, 132), (50, 3, 24)])
def test_the_sign_bit_is_one_of_the_bits(dim, bits, size):
    assert TurboQuantProd(dim, bits).encode(torch.ones(dim)).shape == (size,)


def test_an_unknown_sketch_is_named():
    with pytest.raises(ValueError, match="sketch must be .* not 'sparse'"):
        TurboQuantProd(16, 2, sketch="sparse")
