"""`tq.Index` against exact search, against its quantizer, and against the peers."""

import copy
import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tq
from tests.device.pretend_gpu import pretend_gpu
from tq import files
from tq.experiments.search.indexes import make_index

ROOT = Path(__file__).parents[1]
FIXTURES = Path(__file__).with_name("fixtures")
BACKENDS = ["auto", "torch"]
pytestmark = pytest.mark.filterwarnings("error:tq is using plain PyTorch")


def vectors(count, dim=24, seed=0):
    return np.random.RandomState(seed).standard_normal((count, dim)).astype(np.float32) + 0.3


def filled(x, *settings, **more):
    index = tq.Index(x.shape[1], *settings, **more)
    index.add(x)
    return index


def recall(ids, x, queries):
    return (ids == (queries.astype(float) @ x.astype(float).T).argmax(1)[:, None]).any(1).mean()


def same(a, b):
    return all(np.array_equal(x, y) for x, y in zip(a, b, strict=True))


X, QUERIES = vectors(1000), vectors(50, seed=1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dim, bits", [(24, 1), (24, 2), (72, 3), (136, 4), (64, 5), (40, 6), (8, 8)])
def test_scores_are_those_of_the_centred_quantizer(dim, bits, backend):
    x, queries = torch.from_numpy(vectors(300, dim)), torch.from_numpy(vectors(7, dim, seed=1))
    quantizer = (tq.TrellisQuantizer if 2 <= bits <= 4 else tq.TurboQuantMSE)(dim, bits, scale="unbiased")
    mean = x.mean(0)
    decoded = quantizer.dequantize(*quantizer.quantize(x - mean))
    exact_part = queries @ mean[:, None] * mean / (mean @ mean)  # Each query's part along the mean.
    expected = (queries - exact_part) @ (decoded + mean).T + exact_part @ x.T
    scores, ids = filled(x, bits, backend=backend).search(queries, 300)
    assert torch.equal(ids.sort().values, torch.arange(300).expand(7, -1)) and (scores.diff() <= 0).all()
    # The scalars are float16, and a near tie in the rounding may go either way.
    assert ((scores - expected.gather(1, ids)).abs() < 2e-3 * dim**0.5).float().mean() > 0.98


@pytest.mark.parametrize("count", [1, 3, 4, 41])  # Alone, left over, in a four, and shared among threads.
@pytest.mark.parametrize("dim, bits", [(50, 1), (50, 2), (200, 4), (24, 7)])
def test_the_kernel_finds_nearly_all_that_scoring_every_vector_does(dim, bits, count, tmp_path):
    index, queries = filled(vectors(5001, dim), bits), vectors(120, dim, seed=1)
    index.save(tmp_path / "index")
    best = tq.Index.load(tmp_path / "index", backend="torch").search(queries, 10)
    parts = [index.search(queries[i : i + count], 10) for i in range(0, 120, count)]
    scores, ids = map(np.concatenate, zip(*parts, strict=True))
    assert (ids[:, 0] == best[1][:, 0]).mean() > 0.97
    assert (ids[:, :, None] == best[1][:, None]).any(2).mean() > 0.97
    np.testing.assert_allclose(scores[ids == best[1]], best[0][ids == best[1]], rtol=1e-4)


def test_threads_share_the_codes_or_the_queries(monkeypatch):
    index, threads = filled(vectors(3000), 4), torch.get_num_threads()
    expected = index.search(QUERIES, 3000)[0]
    monkeypatch.setattr("tq.kernels.cpu.threads.SMALL_WORK", 0)
    monkeypatch.setattr("tq.kernels.cpu.index.GROUP", 6)
    torch.set_num_threads(3)
    try:
        for count in (1, 5, 50):
            np.testing.assert_allclose(index.search(QUERIES[:count], 3000)[0], expected[:count], atol=1e-4)
    finally:
        torch.set_num_threads(threads)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: index.search(QUERIES, 5), range(8)))
    assert all(same(answers[0], each) for each in answers)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 has a choice")
@pytest.mark.parametrize(
    ("path", "name", "features"), [("avx2", "haswell", "+avx,+avx2,+fma"), ("portable", "x86-64", "")]
)
def test_other_processors_give_the_same_answers(path, name, features, tmp_path):
    from tq.kernels.cpu.simd.shuffles import PATH

    if PATH in (path, "portable"):
        pytest.skip("this processor has run that path already, or cannot")
    index, queries = filled(vectors(1000, 136), 4), vectors(7, 136, seed=1)
    index.save(tmp_path / "index")
    script = """if True:
        import json, sys, tq
        from tests.test_index import vectors
        print(json.dumps(tq.Index.load(sys.argv[1]).search(vectors(7, 136, seed=1), 5)[1].tolist()))
        assert "tq.kernels.cpu.index" in sys.modules
    """
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", script, tmp_path / "index"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == index.search(queries, 5)[1].tolist()


@pytest.mark.parametrize("bits", [2, 4])
def test_recall_is_at_least_that_of_eden_and_turbovec_in_no_more_bytes(bits):
    x, queries = (v / np.linalg.norm(v, axis=1)[:, None] for v in (vectors(4000, 64), vectors(1500, 64, 1)))
    ours = filled(x, bits)
    for name in ("eden", "turbovec"):
        peer = make_index(name, 64, bits, seed=0)
        peer.build(x)
        assert recall(ours.search(queries, 1)[1], x, queries) > recall(peer.search(queries, 1), x, queries)
        assert ours.bytes_per_vector <= peer.bytes_per_vector


def test_centring_matters_far_from_the_origin_and_can_be_given():
    x, queries = X + 10, QUERIES + 10

    def found(**settings):
        return recall(filled(x, 4, "cosine", **settings).search(queries, 1)[1], unit, queries)

    unit = x / np.linalg.norm(x, axis=1)[:, None]
    assert found() > 0.75 and found(mean=unit.mean(0)) > 0.75 and found(mean=np.zeros(24)) < found() - 0.1


def test_cosine_ignores_lengths_and_the_inner_product_does_not():
    lengths = 2.0 ** np.random.RandomState(0).randint(-20, 20, (1000, 1))
    scaled = filled(X * lengths, 4, "cosine").search(QUERIES * 64, 5)
    assert same(scaled, filled(X, 4, "cosine").search(QUERIES, 5)) and np.abs(scaled[0]).max() < 1
    assert recall(filled(X * lengths, 4).search(QUERIES, 3)[1], X * lengths, QUERIES) > 0.95


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("factor", [2.0**-50, 2.0**45])
def test_any_unit_gives_the_same_answers(factor, backend):
    scores, ids = filled(X * factor, backend=backend).search(QUERIES * factor, 5)
    assert same((scores / factor**2, ids), filled(X, backend=backend).search(QUERIES, 5))
    assert same((scores / factor, ids), filled(X * factor, backend=backend).search(QUERIES, 5))


def test_adding_in_pieces_is_adding_at_once_even_as_the_vectors_grow():
    x = X * np.geomspace(1, 1e4, 1000)[:, None]
    index = tq.Index(24, mean=X.mean(0))
    for piece in np.split(x, [0, 1, 2, 60, 249, 250, 700]):
        with torch.inference_mode(len(piece) > 100):
            index.add(piece)
    assert len(index) == 1000 and same(index.search(QUERIES, 9), filled(x, mean=X.mean(0)).search(QUERIES, 9))


@pytest.mark.parametrize("backend", BACKENDS)
def test_too_few_vectors_zeros_copies_and_no_queries(backend):
    index = tq.Index(24, backend=backend)
    assert index.search(QUERIES, 2)[1].tolist() == [[-1, -1]] * 50
    index.add(np.stack([np.zeros(24), X[0], X[0]]))
    scores, ids = index.search(np.stack([X[0], np.zeros(24)]), 4)
    assert sorted(ids[0, :2]) == [1, 2] and sorted(ids[1]) == [-1, 0, 1, 2] and ids[0, 2:].tolist() == [0, -1]
    np.testing.assert_allclose(scores, [[X[0] @ X[0]] * 2 + [0, -np.inf], [0, 0, 0, -np.inf]], rtol=1e-3)
    assert [part.shape for part in index.search(QUERIES[:0], 3)] == [(0, 3), (0, 3)]


def test_arrays_and_tensors_as_users_hold_them():
    whole = (X * 20).round()
    expected, frozen = filled(whole).search(QUERIES, 5), whole.copy()
    frozen.flags.writeable = False
    arrays = whole.astype(">f8"), whole.astype(np.int8), np.asfortranarray(whole), whole[::-1].copy()[::-1]
    for x in (*arrays, frozen, torch.tensor(whole, requires_grad=True), torch.tensor(whole).bfloat16()):
        assert same(filled(x).search(QUERIES, 5), expected)
    with torch.autocast("cpu"):
        scores, ids = filled(whole).search(torch.tensor(QUERIES, requires_grad=True), 5)
    assert (scores.dtype, ids.dtype) == (torch.float32, torch.int64) and same((scores, ids), expected)
    assert same(copy.deepcopy(filled(whole)).search(QUERIES, 5), expected)


@pytest.mark.parametrize(
    "x, error, message",
    [
        (X.tolist(), TypeError, "must be a NumPy array or a tensor of real numbers, not list"),
        (X.astype(complex), TypeError, "real numbers"),
        (X[0], ValueError, r"must have shape \(n, 24\), not \(24,\)"),
        (X[:, :23], ValueError, r"not \(1000, 23\)"),
        (np.concatenate([X] * 30 + [X[:1] * np.nan]), ValueError, "NaN in"),
        (X * np.inf, ValueError, "infinity in"),
        (X * 1e20, ValueError, "could overflow"),
    ],
    ids=range(7),
)
def test_bad_vectors_are_named_and_change_nothing(x, error, message):
    index = tq.Index(24)
    for call in (index.add, lambda x: index.search(x, 1)):
        with pytest.raises(error, match=message):
            call(x)
    index.add(X)
    assert same(index.search(QUERIES, 5), filled(X).search(QUERIES, 5))


def test_bad_settings_are_named():
    wrong = {"dim": 1, "bits": 9, "metric": "l2", "mean": np.zeros(3), "seed": -1, "backend": "numba"}
    for name, value in wrong.items():
        with pytest.raises(ValueError, match=f"{name} must be"):
            tq.Index(**{"dim": 24, name: value})
    for k in (0, 2.0, 10**12):
        with pytest.raises(ValueError, match="k must be a whole number from 1 to 10000"):
            filled(X).search(QUERIES, k)


@pytest.mark.parametrize("count", [0, 5, 248, 1000])
@pytest.mark.parametrize("bits", [1, 3])
def test_a_loaded_index_answers_alike_and_takes_more(bits, count, tmp_path):
    index = filled(X[:count, :21], bits, "cosine", seed=3)
    index.save(tmp_path / "index")
    loaded = tq.Index.load(tmp_path / "index")
    for each in (index, loaded):
        each.add(X[:100, 3:])
    assert repr(loaded) == repr(index) and same(
        *(each.search(QUERIES[:, :21], 5) for each in (index, loaded))
    )


def test_bad_files_are_refused_by_name(tmp_path):
    filled(X).save(path := tmp_path / "index")
    header, tensors = files.read(path, "index", "1")
    whole = path.read_bytes()
    for content, cause in (
        (whole[:-1], "truncated"),
        (whole.replace(b'index":"1', b'index":"2'), "format 2"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            tq.Index.load(path)
    for change in ({"count": "5000"}, {"count": "-1"}, {"settings": "[]"}, {"exponents": "[1]"}):
        files.write(path, "index", "1", header | change, tensors)
        with pytest.raises(ValueError, match="is damaged"):
            tq.Index.load(path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_file_of_format_1_still_answers(backend):
    expected = load_file(FIXTURES / "index-answers.safetensors")
    index = tq.Index.load(FIXTURES / "index.safetensors", backend=backend)
    scores, ids = index.search(expected["queries"], 5)
    assert torch.equal(ids, expected["ids"]) and torch.allclose(scores, expected["scores"], atol=1e-3)


def across_devices(path):
    index = filled(torch.tensor(X).cuda(), device="cuda", backend="torch")
    scores, ids = index.search(torch.tensor(QUERIES).cuda(), 5)
    index.save(path)
    there, here = (tq.Index.load(path, device=x, backend="torch").search(QUERIES, 5) for x in ("cuda", "cpu"))
    assert scores.is_cuda and ids.is_cuda and same((scores.cpu(), ids.cpu()), there)
    assert np.allclose(here[0], there[0], atol=1e-3) and recall(there[1], X, QUERIES) == 1


def test_on_a_pretend_gpu(tmp_path):
    with pretend_gpu():
        across_devices(tmp_path / "index")


@pytest.mark.cuda
def test_on_a_gpu(tmp_path):
    from tq.kernels.cuda.launch import launch

    across_devices(tmp_path / "index")
    with patch("tq.kernels.cuda.encoding.launch", wraps=launch) as encoder:
        index = filled(X, device="cuda")
    assert encoder.called and recall(index.search(QUERIES, 5)[1], X, QUERIES) == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_million_vectors_take_little_more_than_their_codes():
    script = """if True:
        import re, numpy as np, tq
        def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        x = np.tile(np.random.default_rng(0).standard_normal((10_000, 64), np.float32), (100, 1))
        warm = tq.Index(64, 4)
        warm.add(x[:20_000]), warm.search(x[:100], 10)
        open("/proc/self/clear_refs", "w").write("5")
        index, before = tq.Index(64, 4), peak()
        index.add(x), index.search(x[:100], 10)
        print(index.nbytes, peak() - before)
    """
    # With no fixed threshold, glibc keeps up to 45 MB of freed blocks, more in some runs than others.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    held, grown = map(int, done.stdout.split())
    assert 36e6 < held < 36.1e6 and grown < held + 40e6  # The floats take 256 MB.
