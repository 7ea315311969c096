"""The `ruler` experiment against lm-evaluation-harness's own tasks."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("lm_eval")

from datasets import Dataset
from lm_eval import evaluate
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml
from transformers import AutoTokenizer

from tests.experiments.byte_model import save_byte_model
from tests.tiny import tiny_model
from tq.experiments.data.sample import sample_text
from tq.experiments.harness.models import DEFAULT_MODEL
from tq.experiments.harness.settings import Settings
from tq.experiments.lm_eval.model import TurboQuantLM
from tq.experiments.prompts import Ruler, ruler
from tq.experiments.runner import run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(vocab_size=len(tokenizer), hidden_size=32, head_dim=32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def prepared(folder, task, **flags):
    experiment = Ruler(Settings(model=folder, tasks=(task,), **flags))
    experiment.prepare()
    return experiment


def document(experiment, task, row=0):
    return experiment.requests(task, 1024)[1][row].doc


@pytest.mark.parametrize(
    "task", [pytest.param(x, marks=[pytest.mark.sweep] * (x != "niah_multikey_1")) for x in ruler.TASKS]
)
def test_a_prompt_holds_its_answers_and_our_prose_where_the_harness_has_essays(folder, task):
    doc = document(prepared(folder, task), task)
    assert doc["outputs"] and all(answer in doc["input"] for answer in doc["outputs"])
    sentences = ruler.SENTENCE_END.split(" ".join(sample_text().split()))
    assert any(len(x) > 40 and x in doc["input"] for x in sentences) == (task in ruler.ON_PROSE)


@pytest.mark.parametrize(("task", "chat"), [("ruler_vt", True), ("ruler_fwe", False)])
def test_replies_and_scores_are_those_of_the_harnesss_own_evaluation(folder, task, chat):
    experiment, example = prepared(folder, task, methods=("book-3",)), Ruler.Example(task, 1024, 0)
    model, tokenizer = experiment.loaded
    tokenizer.chat_template = tokenizer.chat_template if chat else None
    # A random model finds no needle, so the answers become pieces of what it writes on the plain cache.
    doc, plain = document(experiment, task), experiment.compute(example)["reply"]["full"]
    doc["outputs"] = [plain[:12], plain[60:72].upper()]
    record = experiment.compute(example)
    assert record["score"]["full"] == 100 > record["score"]["mse-1"]
    config = load_yaml(Path(experiment.niah.__file__).with_name(f"{task.removeprefix('ruler_')}.yaml"))
    config["custom_dataset"] = lambda **metadata: {"test": Dataset.from_list([doc])}
    config["metric_list"] = [config["metric_list"][0] | {"metric": x} for x in ("1024", "4096")]
    seed = int(experiment.rng("rotation", experiment.key(example)).integers(2**31))
    for method in ("exact", "book-3", "mse-1"):
        lm = TurboQuantLM(model, method, seed, tokenizer=tokenizer)
        tasks = {"tasks": {task: ConfigurableTask(config=config)}, "groups": {}}
        (sample,) = evaluate(lm, tasks, bootstrap_iters=0, apply_chat_template=chat)["samples"][task]
        assert lm.tok_encode(sample["arguments"][0][0]) == experiment.question(example).prompt
        (reply,), ours = sample["filtered_resps"], record["reply"][method]
        assert 100 * sample["1024"] == record["score"][method]
        # A reply of ours ends once it holds every answer.
        assert ours == (reply[: len(ours)] if record["score"][method] == 100 else reply)


def test_a_prompt_depends_on_the_seed_and_not_on_the_rows_or_on_what_came_before(folder):
    task = "ruler_cwe"  # It has a generator of its own.
    first, other, again = (
        document(prepared(folder, task, **x), task) for x in ({}, {"seed": 1}, {"rows": 9})
    )
    assert first == again != other


def test_a_run_takes_more_lengths_and_is_quiet(folder, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("tq.experiments.runner.write_report", lambda *_: None)
    flags = {"out": tmp_path, "model": folder, "device": "cpu", "methods": "exact", "tasks": "ruler_vt"}
    first, result = run("ruler", **flags)["summary"], run("ruler", lengths="1024,1100", **flags)
    summary = result["summary"]
    assert list(summary) == ["1,024 tokens", "1,100 tokens", "Average"]
    assert summary["1,024 tokens"] == first["Average"] and capfd.readouterr() == ("", "")
    assert summary["Average"]["not_evidence"] == "the plain cache fails this task"
    assert {"lm_eval", "wonderwords"} <= result["versions"].keys()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tasks": "ruler_qa_squad"}, "no task 'ruler_qa_squad'"),
        ({"lengths": "100,2000"}, "--lengths from 1024"),
        ({"rows": 501}, "--rows up to"),
        ({"lengths": 8000}, "haystack has .* words"),
    ],
)
def test_bad_flags_are_named(folder, flags, message):
    with pytest.raises(ValueError, match=message):
        run("ruler", model=folder, **flags)


def test_what_would_hang_the_harness_or_overrun_the_model_is_refused(folder, tmp_path):
    with pytest.raises(ValueError, match="need a tokenizer of words"):
        run("ruler", model=save_byte_model(tmp_path / "bytes"), tasks="ruler_vt")
    (text := tmp_path / "text.txt").write_text("Some words.")
    with pytest.raises(ValueError, match="16384 tokens at most, not 16576"):
        run("ruler", "small", model=folder, data=text, tasks="ruler_fwe", lengths=16384)


@pytest.mark.sweep
def test_the_import_does_not_download_a_sentence_splitter(folder):
    script = f"""
import nltk
from tq.experiments.harness.settings import Settings
from tq.experiments.prompts import Ruler
nltk.data.path.clear()
nltk.download = None
Ruler(Settings(model={folder!r})).prepare()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b""), done.stderr


def test_sentences_end_at_their_marks_but_not_at_titles():
    parts = ["Mr. Brooke sat.", "“Why?”", "Mrs. Vincy knew!", "So"]
    assert ruler.SENTENCE_END.split(" ".join(parts)) == parts
