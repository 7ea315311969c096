"""The trellis: its search against brute force, its distortion, and what every quantizer must survive."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from tq import TrellisQuantizer, TurboQuantMSE, viterbi
from tq.trellis import TAPS, trained_levels


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))


def round_trip(quantizer, x):
    return quantizer.decode(quantizer.encode(x))


def distortion(quantizer, x):
    return (
        ((round_trip(quantizer, x) - x.double()).square().sum(-1) / x.double().square().sum(-1)).mean().item()
    )


def walk(indices, taps):
    """Level numbers by the definition: a shift register of branch bits, and a parity for each tap."""
    history, numbers = 0, []
    for index in indices:
        history = 2 * history + index % 2
        low, high = (bin(history & tap).count("1") % 2 for tap in taps)
        numbers.append(4 * (index // 2) + 2 * high + low)
    return numbers


@pytest.mark.parametrize("states", TAPS)
@pytest.mark.parametrize(("bits", "count"), [(1, 10), (2, 5), (3, 3), (2, 1)])
def test_the_search_equals_brute_force(states, bits, count):
    levels, y, taps = normal(2 ** (bits + 1), seed=1).sort().values, normal(40, count), TAPS[states]
    assert viterbi.state_count(taps) == states
    codes = list(itertools.product(range(2**bits), repeat=count))
    numbers = torch.tensor([walk(code, taps) for code in codes])
    assert torch.equal(viterbi.level_numbers(torch.tensor(codes), taps), numbers)
    found = levels[viterbi.level_numbers(viterbi.search(y, levels, taps), taps)]
    assert_close((found - y).square().sum(-1), (levels[numbers] - y[:, None]).square().sum(-1).amin(-1))


@pytest.mark.parametrize(("bits", "most"), [(2, 1.40), (3, 1.52), (4, 1.60)])
def test_distortion_lies_between_shannons_bound_and_the_target(bits, most):
    x = normal(1000, 128)
    error = distortion(TrellisQuantizer(128, bits), x)
    assert 1 < 4**bits * error < most
    assert 0.25 < 1 - error / distortion(TurboQuantMSE(128, bits), x) < 0.40


@pytest.mark.parametrize(("dim", "gain"), [(4, 0.0), (16, 0.17)])
def test_short_vectors_gain_less(dim, gain):
    x = normal(4000, dim)
    ratio = distortion(TrellisQuantizer(dim, 3), x) / distortion(TurboQuantMSE(dim, 3), x)
    assert 1 - ratio == pytest.approx(gain, abs=0.05)


@pytest.mark.parametrize("dim", [50, 200])
def test_other_widths_and_one_hot_vectors_fare_as_well(dim):
    for x in (normal(300, dim), torch.eye(dim)):
        errors = [distortion(TrellisQuantizer(dim, 3, seed, states=4), x) for seed in range(4)]
        assert 64 * sum(errors) / 4 == pytest.approx(1.57, abs=0.08)


@pytest.mark.parametrize("bits", range(1, 9))
def test_it_takes_the_bytes_of_algorithm_1_and_errs_less(bits):
    x, ours, theirs = normal(200, 45), TrellisQuantizer(45, bits, states=4), TurboQuantMSE(45, bits)
    assert (
        ours.encode(x).untyped_storage().nbytes()
        == theirs.encode(x).numel()
        == 200 * (-(-45 * bits // 8) + 2)
    )
    assert distortion(ours, x) < distortion(theirs, x)


# If one of these changes, codes that people have stored no longer decode.
@pytest.mark.parametrize(
    ("dim", "bits", "states", "stored", "decoded"),
    [
        (12, 3, 32, "17ab50120bf140", [2.013, 1.7551, -0.4909, -1.4166]),
        (16, 2, 4, "d68ffc920741", [2.2959, 1.3014, 0.0429, -1.5878]),
        (
            200,
            2,
            8,
            "a3ae7692a9dd57c866f96c30d35080d6b39997fc30057c25b4cc2380d1af6c67173df4fe8218ac2febe601a347f381f80121f141",
            [1.965, 2.4657, -0.5425, -1.4233],
        ),
    ],
    ids=["12", "16", "200"],
)
def test_stored_codes_keep_their_meaning(dim, bits, states, stored, decoded):
    quantizer = TrellisQuantizer(dim, bits, seed=7, states=states)
    codes = torch.tensor(list(bytes.fromhex(stored)), dtype=torch.uint8)
    assert torch.equal(quantizer.encode(3 * torch.arange(1.0, dim + 1).sin()), codes)
    assert quantizer.decode(codes)[[0, 1, 5, 11]].tolist() == pytest.approx(decoded, abs=1e-3)


@pytest.mark.parametrize(
    ("dim", "bits", "upper"),
    [
        (64, 3, [0.01285, 0.03912, 0.06583, 0.09543, 0.12828, 0.16775, 0.22054, 0.30149]),
        (128, 2, [0.01669, 0.05328, 0.09529, 0.16447]),
    ],
)
def test_the_default_levels_stay_where_they_are(dim, bits, upper):
    levels = TrellisQuantizer(dim, bits).layout.stages[0].levels
    assert levels.tolist() == pytest.approx([-x for x in upper[::-1]] + upper, abs=5e-5)


@pytest.fixture
def quantizer():
    return TrellisQuantizer(128, 3)


def test_huge_entries_keep_the_usual_error(quantizer):
    spike = normal(128).bfloat16()
    spike[70] = -125_000
    for x in (torch.full((128,), 6000, dtype=torch.float16), spike, 1e30 * normal(128)):
        assert 64 * distortion(quantizer, x) < 2.2


def test_length_does_not_change_the_indices(quantizer):
    x = normal(10, 128)
    assert torch.equal(round_trip(quantizer, 64 * x), 64 * round_trip(quantizer, x))
    assert torch.equal(quantizer.encode(1e-12 * x)[:, :-2], quantizer.encode(x)[:, :-2])


@pytest.mark.parametrize("scale", ["norm", "unbiased", "least-squares", "length"])
def test_zeros_and_no_rows(scale):
    for shape in [(128,), (3, 128), (0, 128), (2, 0, 128)]:
        zeros = torch.zeros(shape)
        assert_close(round_trip(TrellisQuantizer(128, 3, scale=scale), zeros), zeros, rtol=0, atol=0)


def test_the_scales_keep_their_properties_and_inner_products_agree():
    x, y = normal(2, 50, 128)
    unbiased, length = (TrellisQuantizer(128, 3, scale=scale) for scale in ("unbiased", "length"))
    assert_close((round_trip(unbiased, x) * x).sum(-1), x.square().sum(-1), rtol=2**-8, atol=0)
    assert_close(round_trip(length, x).norm(dim=-1), x.norm(dim=-1), rtol=2**-8, atol=0)
    assert_close(length.inner_product(y, length.encode(x)), y @ round_trip(length, x).T, rtol=0, atol=1e-4)


def test_training_uses_no_global_state():
    expected, state = trained_levels(6, 2, 4), torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"):
        assert torch.equal(trained_levels.__wrapped__(6, 2, 4), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_gradients_reach_queries_through_a_quantizer_made_in_inference_mode():
    with torch.inference_mode():
        quantizer = TrellisQuantizer(7, 2, seed=11, states=4)
    y = normal(2, 7).requires_grad_()
    codes = quantizer.encode(y)
    quantizer.inner_product(y, codes).sum().backward()
    assert_close(y.grad, quantizer.decode(codes).sum(0).expand(2, 7))


def test_bad_input_is_named(quantizer):
    for name, value in [("bits", 0), ("bits", 9), ("dim", 1), ("states", 5), ("scale", "best"), ("seed", -1)]:
        with pytest.raises(ValueError, match=f"{name} must be .* not {value!r}"):
            TrellisQuantizer(**{"dim": 16, "bits": 3, name: value})
    for x, cause in [(torch.full((128,), torch.nan), "NaN"), (torch.ones(127), "width 128")]:
        with pytest.raises(ValueError, match=cause):
            quantizer.encode(x)
    with pytest.raises(ValueError, match="codes of 50 bytes"):
        quantizer.decode(torch.zeros(66, dtype=torch.uint8))
