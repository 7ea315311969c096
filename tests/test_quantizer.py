"""Algorithm 1 against outside figures, then the contract that every quantizer keeps."""

import copy
import json
import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

import tq
from tq import TurboQuantMSE, TurboQuantProd, base
from tq.codebook import lloyd_max
from tq.numerics import blocks
from tq.outliers import OutlierSplit

ROTATIONS = ["haar", "hadamard"]
D_MSE = {1: 0.3609, 2: 0.1160, 3: 0.0340, 4: 0.00931}  # at dim = 128
KINDS = {
    "mse": TurboQuantMSE,
    "hadamard": partial(TurboQuantMSE, rotation="hadamard"),
    "unbiased": partial(TurboQuantMSE, scale="unbiased"),
    "least-squares": partial(TurboQuantMSE, scale="least-squares"),
    "length": partial(TurboQuantMSE, scale="length"),
    "prod": TurboQuantProd,
    "prod-orthogonal": partial(TurboQuantProd, sketch="orthogonal"),
    "split": OutlierSplit,
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))


def round_trip(quantizer, x):
    return quantizer.decode(quantizer.encode(x))


def distortion(x_hat, x):
    x = x.double()
    return ((x_hat - x).square().sum(-1) / x.square().sum(-1)).mean().item()


@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize("bits", D_MSE)
def test_distortion_matches_the_reference(rotation, bits):
    x = normal(2000, 128)
    x_hat = round_trip(TurboQuantMSE(128, bits, rotation=rotation), x)
    assert distortion(x_hat, x) == pytest.approx(D_MSE[bits], rel=0.02)
    assert ((x_hat * x).sum() / x.square().sum()).item() == pytest.approx(1 - D_MSE[bits], abs=0.003)


@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize("bits", D_MSE)
def test_one_hot_vectors_fare_the_same_over_seeds(rotation, bits):
    x = torch.eye(128)
    x_hat = torch.stack([round_trip(TurboQuantMSE(128, bits, seed, rotation), x) for seed in range(24)])
    assert distortion(x_hat, x) == pytest.approx(D_MSE[bits], rel=0.02)


@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize("dim", [50, 80, 96, 200])
def test_other_widths_are_on_the_curve(rotation, dim):
    for x in (normal(200, dim), torch.eye(dim)):
        x_hat = torch.stack([round_trip(TurboQuantMSE(dim, 3, seed, rotation), x) for seed in range(12)])
        assert distortion(x_hat, x) == pytest.approx(lloyd_max(dim, 3).distortion, rel=0.04)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_faiss_agrees_on_the_error_and_on_the_cells(bits):
    faiss = pytest.importorskip("faiss")
    x, ours = normalize(normal(1000, 128), dim=-1), TurboQuantMSE(128, bits)
    rotation = ours.layout.stages[0].matrix
    rotated = (x @ rotation.T).numpy()  # faiss leaves the rotation to its caller
    index = faiss.index_factory(128, f"SQtqmse{bits}")
    index.train(rotated)
    theirs = torch.from_numpy(index.sa_decode(index.sa_encode(rotated))) @ rotation
    assert distortion(round_trip(ours, x), x) == pytest.approx(distortion(theirs, x), rel=0.01)
    # At this width faiss's levels lie up to 2% further out, so a few coordinates change cell.
    same = torch.isclose(round_trip(ours, x) @ rotation.T, theirs @ rotation.T, rtol=0.02)
    assert same.float().mean() > 0.95


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_each_scale_has_its_defining_property(bits):
    x = 5 * normal(200, 48)
    norm, unbiased, fitted, length = (
        round_trip(TurboQuantMSE(48, bits, scale=scale), x)
        for scale in ("norm", "unbiased", "least-squares", "length")
    )
    close = partial(assert_close, rtol=2**-8, atol=0)  # a scale is stored in bfloat16
    close((unbiased * x).sum(-1), x.square().sum(-1))
    close((fitted * x).sum(-1), fitted.square().sum(-1))
    close(length.norm(dim=-1), x.norm(dim=-1))
    close(
        TurboQuantMSE(48, bits).encode(x)[:, -2:].clone().view(torch.bfloat16)[:, 0].float(), x.norm(dim=-1)
    )
    for other in (norm, unbiased, length):
        assert_close(normalize(other, dim=-1), normalize(fitted, dim=-1))
        assert distortion(fitted, x) < distortion(other, x)


@pytest.mark.parametrize(("bits", "expected"), [(1, 0.570), (2, 0.133), (3, 0.0355), (4, 0.0095)])
def test_the_unbiased_scale_matches_the_reference(bits, expected):
    x, y = normalize(normal(2, 400, 512), dim=-1)
    quantizer = TurboQuantMSE(512, bits, scale="unbiased")
    error = quantizer.inner_product(y, quantizer.encode(x)) - y @ x.T
    assert 512 * error.square().mean().item() == pytest.approx(expected, rel=0.02)


def test_three_bits_take_three_bits():
    assert TurboQuantMSE(128, 3).encode(normal(1024, 128)).untyped_storage().nbytes() == 1024 * 50


# If one of these changes, codes that people have stored no longer decode.
@pytest.mark.parametrize(
    ("kind", "dim", "bits", "stored", "decoded"),
    [
        ("mse", 12, 3, "571b54530bf140", [2.2566, 3.145, -1.2092, -1.367]),
        ("hadamard", 12, 3, "cde751910cf140", [2.1965, 2.4369, -1.3776, -1.7377]),
        ("hadamard", 16, 3, "dc3cdd2d46cf0741", [2.4942, 2.7594, -1.24, -1.7317]),
        ("unbiased", 12, 3, "571b54530be640", [2.1536, 3.0015, -1.154, -1.3046]),
        ("least-squares", 12, 3, "571b54530be040", [2.0974, 2.9232, -1.1239, -1.2706]),
        ("length", 12, 3, "571b54530be340", [2.1255, 2.9623, -1.1389, -1.2876]),
        ("prod", 12, 1, "df0df140", [7.8336, 4.8846, -2.446, 1.9551]),
        ("prod", 12, 3, "a760a5ac0cf1401640", [2.4871, 2.0805, -0.6125, -1.8421]),
        ("prod-orthogonal", 12, 3, "a760a51c0df1401640", [2.2515, 1.9213, -0.638, -1.8808]),
        ("split", 12, 2, "5601dca6026f40d140", [2.0924, 2.2171, -0.6289, -0.5671]),
    ],
)
def test_stored_codes_keep_their_meaning(kind, dim, bits, stored, decoded):
    quantizer = KINDS[kind](dim, bits, seed=7)
    codes = torch.tensor(list(bytes.fromhex(stored)), dtype=torch.uint8)
    assert torch.equal(quantizer.encode(3 * torch.arange(1.0, dim + 1).sin()), codes)
    assert quantizer.decode(codes)[[0, 1, 5, 11]].tolist() == pytest.approx(decoded, abs=1e-4)


DECODER = """
import json, sys, torch
from tq import TurboQuantMSE, TurboQuantProd
from tq.outliers import OutlierSplit
torch.set_num_threads(int(sys.argv[1]))
jobs = [(eval(name), torch.tensor(codes, dtype=torch.uint8)) for name, codes in json.load(sys.stdin)]
print(json.dumps([quantizer.decode(codes).tolist() for quantizer, codes in jobs]))
"""


def test_another_process_with_other_threads_decodes_the_same():
    x, quantizers = normal(3, 200), [make(200, 3, seed=2**40 + 1) for make in KINDS.values()]
    threads = "2" if torch.get_num_threads() == 1 else "1"
    run = subprocess.run(
        [sys.executable, "-c", DECODER, threads],
        input=json.dumps([(repr(quantizer), quantizer.encode(x).tolist()) for quantizer in quantizers]),
        env=os.environ | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads},
        cwd=Path(tq.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert_close(torch.tensor(json.loads(run.stdout)), torch.stack([round_trip(q, x) for q in quantizers]))


def test_properties_hold_for_random_settings(make):
    draw = random.Random(0)
    for seed in range(12):
        dim, bits = draw.randint(8, 70), draw.randint(1, 7)
        shape = [draw.randint(1, 4) for _ in range(draw.randint(0, 3))]
        quantizer, x = make(dim, bits, seed), normal(*shape, dim, seed=seed) * 10 ** draw.uniform(-6, 6)
        before, codes = x.clone(), quantizer.encode(x)
        x_hat, close = (
            quantizer.decode(codes),
            partial(assert_close, rtol=0, atol=1e-4 * x.abs().max().item()),
        )
        assert torch.equal(x, before)
        assert codes.shape == (*shape, quantizer.bytes_per_vector) and codes.dtype == torch.uint8
        assert 0 < distortion(x_hat, x) < 60 * 4.0**-bits
        assert torch.equal(round_trip(quantizer, 64 * x), 64 * x_hat)
        close(round_trip(quantizer, -x), -x_hat)
        close(round_trip(quantizer, x.view(-1, dim)[-1]), x_hat.view(-1, dim)[-1])
        y = normal(3, dim)
        close(quantizer.inner_product(y, codes.view(-1, codes.shape[-1])), y @ x_hat.view(-1, dim).T)


def test_block_boundaries_change_nothing(make, monkeypatch):
    quantizer, x, y = make(16, 3), normal(600, 16), normal(2, 16, seed=1)
    whole = round_trip(quantizer, x)
    monkeypatch.setattr(base, "blocks", lambda start, stop, size, device: blocks(start, stop, 2**30, device))
    assert len(base.blocks(0, 600, 16, torch.device("cpu"))) > 2
    assert_close(round_trip(quantizer, x), whole)
    assert_close(quantizer.inner_product(y, quantizer.encode(x)), y @ whole.T)


def test_huge_entries_keep_the_usual_error(make):
    quantizer, spike = make(128, 3), normal(128).bfloat16()
    spike[70] = -125_000
    usual = distortion(round_trip(quantizer, normal(100, 128)), normal(100, 128))
    for x in (torch.full((128,), 6000, dtype=torch.float16), spike, 1e30 * normal(128)):
        assert distortion(round_trip(quantizer, x), x) < 2 * usual


@pytest.mark.parametrize("factor", [64, 1e-12, 1e-30])
def test_length_does_not_change_the_indices(make, factor):
    quantizer, x = make(32, 3), normal(10, 32)
    # Algorithm 2's signs also correct the first norm's rounding, which only a power of two leaves alone.
    rounded = isinstance(quantizer, TurboQuantProd) and factor != 64
    end = quantizer.layout.offsets[1 if rounded else -1]
    assert torch.equal(quantizer.encode(factor * x)[:, :end], quantizer.encode(x)[:, :end])
    assert distortion(round_trip(quantizer, factor * x), factor * x) < 0.3


def test_zeros_and_no_rows(make):
    quantizer = make(16, 3)
    for shape in [(16,), (3, 16), (0, 16), (2, 0, 16)]:
        assert_close(round_trip(quantizer, torch.zeros(shape)), torch.zeros(shape), rtol=0, atol=0)
    for m, n in [(0, 3), (3, 0)]:
        assert quantizer.inner_product(normal(m, 16), quantizer.encode(normal(n, 16))).shape == (m, n)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types_give_float32s_codes(make, dtype):
    quantizer, x = make(16, 3), normal(10, 16).to(dtype)
    codes = quantizer.encode(x)
    assert torch.equal(codes, quantizer.encode(x.float()))
    assert_close(quantizer.inner_product(x, codes), quantizer.inner_product(x.float(), codes))


def test_strided_input_and_codes(make):
    quantizer, x = make(16, 3), normal(32, 5, 4)[::2].permute(2, 1, 0)
    codes = quantizer.encode(x.contiguous())
    assert torch.equal(quantizer.encode(x), codes)
    assert torch.equal(quantizer.encode(x[0]), codes[0])
    for view in (codes[0].T.contiguous().T, torch.cat((codes[0, :, :1], codes[0]), -1)[:, 1:]):
        assert_close(quantizer.decode(view), quantizer.decode(codes[0]))
        assert_close(quantizer.inner_product(x[0], view), x[0] @ quantizer.decode(codes[0]).T)


@pytest.fixture
def default_dtype():
    before = torch.get_default_dtype()
    yield torch.set_default_dtype
    torch.set_default_dtype(before)


def results(make, x):
    quantizer = make(x.shape[-1], 3)
    codes = quantizer.encode(x)
    return codes, quantizer.decode(codes), quantizer.inner_product(x, codes)


@pytest.mark.parametrize(
    "mode",
    [partial(torch.autocast, "cpu"), torch.inference_mode, partial(torch.device, "meta")],
    ids=["autocast", "inference", "default-device"],
)
def test_torchs_modes_change_nothing(make, mode):
    x = normal(10, 24)
    with mode():
        inside = results(make, x)
    assert_close(inside, results(make, x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_default_dtype_changes_nothing(make, default_dtype, dtype):
    x = normal(10, 24)
    expected = results(make, x)
    default_dtype(dtype)
    assert_close(results(make, x), expected, rtol=0, atol=0)


def test_gradients_reach_queries_through_a_quantizer_made_in_inference_mode(make):
    with torch.inference_mode():
        quantizer = make(16, 3)
    y = normal(2, 16).requires_grad_()
    codes = quantizer.encode(y)
    quantizer.inner_product(y, codes).sum().backward()
    assert_close(y.grad, quantizer.decode(codes).sum(0).expand(2, 16))


def test_no_tensor_is_left_on_the_cpu(make):
    x = normal(10, 24)
    for meta, real in zip(results(make, x.to("meta")), results(make, x), strict=True):
        assert meta.is_meta and (meta.shape, meta.dtype) == (real.shape, real.dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_codes_move_between_cuda_and_the_cpu(make, dtype):
    quantizer, x = make(96, 3), normal(500, 96).to(dtype)
    with torch.autocast("cuda"):
        codes, x_hat, products = results(make, x.cuda())
    assert codes.is_cuda and x_hat.is_cuda and products.is_cuda
    assert_close(x_hat.cpu(), quantizer.decode(codes.cpu()), atol=1e-4, rtol=1e-4)
    assert_close(products.cpu(), quantizer.inner_product(x, codes.cpu()), atol=1e-3, rtol=1e-4)
    # A coordinate on an edge may round either way.
    assert (codes.cpu() != quantizer.encode(x)).float().mean() < 0.002


def test_quantizers_are_immutable_and_shared(make):
    quantizer = make(16, 3)
    assert copy.deepcopy(quantizer) is quantizer
    with pytest.raises(AttributeError, match="immutable"):
        quantizer.bits = 4
    with pytest.raises(AttributeError, match="immutable"):
        del quantizer.layout


@pytest.mark.parametrize(
    ("x", "error", "cause"),
    [
        (torch.tensor([1.0] * 15 + [torch.nan]), ValueError, "NaN"),
        (torch.tensor([1.0] * 15 + [-torch.inf]).half(), ValueError, "infinity"),
        (torch.ones(15), ValueError, "width 16"),
        (torch.ones(16, dtype=torch.long), TypeError, "floating-point.*int64"),
        (torch.ones(16).numpy(), TypeError, "ndarray"),
    ],
)
def test_bad_vectors_are_named(x, error, cause):
    quantizer = TurboQuantMSE(16, 3)
    with pytest.raises(error, match=cause):
        quantizer.encode(x)
    with pytest.raises(error, match=cause):
        quantizer.inner_product(x[None], quantizer.encode(normal(2, 16)))


def test_a_length_beyond_float32_is_refused(make):
    for x in (torch.full((16,), 3e38), torch.full((16,), 1e300, dtype=torch.float64)):
        with pytest.raises(ValueError, match="too long"):
            make(16, 3).encode(x)


def test_bad_codes_are_named():
    quantizer, y = TurboQuantMSE(16, 3), normal(2, 16)
    codes = quantizer.encode(y)
    for read in (quantizer.decode, partial(quantizer.inner_product, y)):
        with pytest.raises(ValueError, match="codes of 8 bytes"):
            read(TurboQuantMSE(16, 4).encode(y))
        with pytest.raises(TypeError, match="uint8"):
            read(codes.float())
    with pytest.raises(ValueError, match="matrices"):
        quantizer.inner_product(y[0], codes)
    with pytest.raises(ValueError, match="codes are on meta"):
        quantizer.inner_product(y, codes.to("meta"))


def test_bad_settings_are_named(make):
    bad = [("bits", 0), ("bits", 9), ("bits", 2.5), ("bits", "3"), ("seed", -1)]
    for name, value in [*bad, ("dim", 1), ("dim", 8193), ("dim", 10**12)]:
        with pytest.raises(ValueError, match=f"{name} must be .* not {value!r}"):
            make(**{"dim": 16, "bits": 3, name: value})


@pytest.mark.parametrize("name", ["rotation", "scale"])
def test_unknown_choices_are_named(name):
    with pytest.raises(ValueError, match=f"{name} must be .* not 'best'"):
        TurboQuantMSE(16, 3, **{name: "best"})


def test_float16_input_under_autocast():
    q, x = tq.TurboQuantMSE(16, 3), torch.ones(2, 16, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        codes = q.encode(x)
    assert torch.equal(codes, q.encode(x))
