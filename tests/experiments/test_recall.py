import numpy as np
import pytest
import torch

from tq.experiments.data import embeddings
from tq.experiments.data.embeddings import embed, sentences
from tq.experiments.harness.settings import Settings
from tq.experiments.recall import experiment as recall
from tq.experiments.recall.experiment import Fold, Recall, places
from tq.experiments.runner import run

X = np.random.default_rng(0).normal(size=(400, 16)).astype(np.float32)


@pytest.fixture
def own(tmp_path):
    np.save(tmp_path / "own.npy", X)
    return tmp_path / "own.npy"


def test_a_duplicate_of_the_nearest_is_a_hit_and_a_missing_answer_is_not():
    stored = np.array([[1, 0], [0.6, 0.8], [0, 1], [1, 0]], np.float32)
    fold = Fold(stored, stored[[0, 0, 0, 0]], np.ones(4))
    assert places(fold, np.array([[0, 1], [1, 3], [1, 2], [-1, 2]])).tolist() == [0, 1, 2, 2]


def test_folds_share_no_query_and_store_none_of_their_own(own):
    experiment = Recall(Settings(data=own))
    folds = [experiment.fold("own", number) for number in range(3)]
    assert len(np.unique(np.concatenate([fold.queries for fold in folds]), axis=0)) == 240
    for fold in folds:
        assert fold.stored.shape == (320, 16) and fold.best.max() < 0.99
        np.testing.assert_allclose(fold.best, (fold.queries @ fold.stored.T).max(1), atol=1e-6)


def test_recall_is_what_decoding_and_sorting_give(own):
    experiment = Recall(Settings(data=own))
    fold, seed = experiment.fold("own", 1), int(experiment.rng("rotation", "1").integers(2**31))
    quantizer = recall.make_index("mse", 16, 2, seed).quantizer
    order = np.argsort(
        -fold.queries @ quantizer.decode(quantizer.encode(torch.tensor(fold.stored))).numpy().T
    )
    expected = (order == (fold.queries @ fold.stored.T).argmax(1)[:, None]).argmax(1).clip(max=64)
    assert np.mean(experiment.compute("own/1/2/mse")["places"] == expected) > 0.97  # codes can tie


def test_a_run_orders_the_methods_and_writes_its_files(tmp_path):
    pytest.importorskip("faiss")
    result = run("recall", "smoke", tmp_path, methods="prod,unbiased-centred,sqtqmse,eden")
    found = result["summary"]["sets"]["synthetic"]["bits"]["4"]
    ours, best, prod = (found["methods"][m] for m in ("unbiased-centred", found["best_faiss"], "prod"))
    assert found["best_faiss"] == "eden" and prod["lead"]["high"] < 0
    assert ours["lead"]["mean"] == pytest.approx(ours["recall"][0] - best["recall"][0], abs=2e-4)
    assert ours["low"][0] < ours["recall"][0] < ours["high"][0] < ours["recall"][-1] == 1
    assert (ours["bytes_per_vector"], ours["shared_bytes"]) == (16 + 2 + 2, 4 * (32 * 32 + 16 + 32))
    assert {"figure5.pdf", "recall-at-1.png", "recall-synthetic.tex"} <= {p.name for p in tmp_path.iterdir()}


def test_the_paper_scale_uses_gloves_own_queries_and_draws_the_papers_points(tmp_path, own, monkeypatch):
    with pytest.importorskip("h5py").File(tmp_path / "glove.hdf5", "w") as file:
        file["train"], file["test"] = X, -X[:50]
    monkeypatch.setattr(recall, "glove_files", lambda data: [tmp_path / "glove.hdf5"])
    monkeypatch.setattr(recall, "dbpedia_files", lambda dim, rows, data: [own])
    monkeypatch.setattr(recall, "SIZES", {"paper": (300, 20, 0)})
    result = run("recall", "paper", methods="mse")
    sizes = {name: (s["vectors"], s["queries"]) for name, s in result["summary"]["sets"].items()}
    assert sizes == {"glove-200": (300, 50), "dbpedia-1536": (300, 60), "dbpedia-3072": (300, 60)}
    assert "RaBitQ, quoted" in [
        text.get_text() for text in Recall.figures(result)["figure5"].legends[0].texts
    ]


def test_bad_input_is_named(tmp_path):
    np.save(tmp_path / "few.npy", X[:100])
    (tmp_path / "few.txt").write_text("Only one sentence is here.")
    for flags, message in [
        ({"methods": "hnsw"}, "no index 'hnsw'"),
        ({"data": tmp_path / "few.npy"}, "holds 100 vectors.*at least 320"),
        ({"data": tmp_path / "few.txt"}, "holds 1 sentences"),
    ]:
        with pytest.raises(ValueError, match=message):
            run("recall", **{"methods": "mse"} | flags)


def test_sentences_are_distinct_whatever_the_line_ends(tmp_path):
    text = "Title\n\nThe cat sat\non the mat. THE CAT SAT ON THE MAT. No. “Is it on there?” It is not there!"
    (tmp_path / "a.txt").write_text("\ufeff" + text.replace("\n", "\r\n"), encoding="utf-8", newline="")
    found = sentences([tmp_path / "a.txt"], 10)
    assert [s.lower() for s in found] == [
        "the cat sat on the mat.",
        "“is it on there?",
        "it is not there!",
    ]
    assert sentences([tmp_path / "a.txt"], 2) == found[:2]


def test_an_embedding_ignores_padding_and_keeps_its_row(tmp_path):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=7, **sizes)).save_pretrained(tmp_path)
    together = embed(["a b a b a", "b"], str(tmp_path))
    np.testing.assert_allclose(together[1:], embed(["b"], str(tmp_path)), atol=1e-5)
    assert not np.allclose(together[0], together[1], atol=1e-2)


def test_embeddings_are_kept_for_the_same_texts_and_encoder_only(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    monkeypatch.setattr(embeddings, "_encode", lambda *arguments: calls.append(arguments) or X[: len(calls)])
    requests = [(["a"], "some/model"), (["a"], "some/model"), (["b"], "some/model"), (["a"], "other/model")]
    assert [len(embed(*request)) for request in requests] == [1, 1, 2, 3]
