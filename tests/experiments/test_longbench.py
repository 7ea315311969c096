import json
import zipfile

import numpy as np
import pytest

from tests.experiments.byte_model import byte_tokenizer, save_byte_model
from tq.experiments import paper
from tq.experiments.data import longbench as longbench_data
from tq.experiments.data.files import read_jsonl
from tq.experiments.data.longbench_tasks import TASKS, score
from tq.experiments.data.sample import sample_text
from tq.experiments.longbench import experiment as longbench
from tq.experiments.longbench.report import CATEGORIES
from tq.experiments.runner import run

ROW = {"input": "Who?", "context": sample_text()[:300], "answers": ["a nurse"], "all_classes": None}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return {"model": save_byte_model(tmp_path_factory.mktemp("model")), "device": "cpu", "methods": "snapkv"}


@pytest.fixture
def folder(tmp_path):
    """Laid out as the benchmark is: data.zip holds other tasks too, and each task's plain version."""
    (tmp_path / "longbench" / "config").mkdir(parents=True)
    templates = dict.fromkeys(TASKS, "Text: {context}\n{input}")
    (tmp_path / "longbench" / "config" / "dataset2prompt.json").write_text(json.dumps(templates))
    with zipfile.ZipFile(tmp_path / "longbench" / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data/dureader.jsonl", "not read")
        for task in TASKS:
            row = ROW | {"dataset": f"{task}_e", "all_classes": ["Date"] if task == "trec" else None}
            archive.writestr(f"data/{task}.jsonl", "not read")
            archive.writestr(f"data/{task}_e.jsonl", json.dumps(row) + "\n")
    return tmp_path


@pytest.mark.parametrize(
    ("task", "reply", "answers", "expected"),
    [
        ("hotpotqa", "The red, red fox!", ["dog", "a red fox"], 0.8),
        ("qasper", "", ["the"], 0),
        ("triviaqa", "\nParis\nLondon", ["Paris"], 1),
        ("gov_report", "cats chase mice", ["cats eat small mice"], 4 / 7),
        ("samsum", "", ["text"], 0),
        ("trec", "Other location or Date", ["Other location"], 0.5),
        ("passage_count", "3, or 13, or 3", ["3"], 2 / 3),
        ("passage_retrieval_en", "Paragraph 7", ["Paragraph 17"], 0),
        ("lcc", "\n# comment\nx = 1\ny", ["x = 12"], 0.91),
    ],
)
def test_metrics_on_worked_cases(task, reply, answers, expected):
    assert score(task, reply, answers, ["location", "Other location", "Date"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("protocol", "reply", "expected"),
    [
        (2, " \nHarrow Island", 100),
        (2, "  Harrow Island  is the place", 100),
        (2, "Harrow Island\nQuestion: why?", 100),
        (2, "Harrow Island it is", 66.67),
        (1, " \nHarrow Island", 0),
    ],
)
def test_a_reply_is_scored_as_its_protocol_says(protocol, reply, expected, flags, monkeypatch):
    def generate(self, limit, done, plain_tokens):
        self.logits()
        ids = byte_tokenizer().encode(reply)
        stop = next((n for n in range(1, len(ids)) if done(ids[:n])), len(ids))
        return dict.fromkeys(self.caches, ids[:stop])

    monkeypatch.setattr(longbench.SideBySide, "generate", generate)
    summary = run("longbench", protocol=protocol, **flags)["summary"]
    assert summary["methods"]["full"]["scores"]["own"][0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("plain", "control", "verdict"),
    [
        ([24, 25], [0, 0], "Not evidence: the plain cache fails"),
        ([30, 20], [0, 25], "Not evidence: mse-1"),
        ([30, 20], [30, 20], "Not evidence: mse-1"),
        ([30, 20], [5, 0], "The plain cache passes"),
    ],
)
def test_the_tables_say_when_they_are_not_evidence(plain, control, verdict, flags, monkeypatch):
    answer = longbench.LongBench.answer

    def scored(self, example, *arguments):
        record, row = answer(self, example, *arguments), int(example[-1])
        return record | {"score": record["score"] | {"full": plain[row], "mse-1": control[row]}}

    monkeypatch.setattr(longbench.LongBench, "answer", scored)
    tables = longbench.LongBench.tables(run("longbench", **flags))
    for table in (tables["table1"], tables["longbench_changes"]):
        assert table.caption.startswith(verdict) and "which is the floor" in table.caption


def test_small_prompts_are_whole_shortest_first_and_chats_where_the_benchmark_says(
    flags, folder, monkeypatch
):
    texts = {"triviaqa": sample_text()[:1500], "hotpotqa": sample_text()[:1200], "lcc": "x = 1"}
    rows = [json.dumps(ROW | {"dataset": task, "context": text}) for task, text in texts.items()]
    (own := folder / "longbench" / "config" / "own.jsonl").write_text("\n".join(rows))
    model, tokenizer = longbench.load_model(flags["model"], "cpu", "float32")
    tokenizer.chat_template = "<{{ messages[0].content }}>{{ enable_thinking }} {{ strftime_now('%Y') }}"
    prompts, side_by_side = [], longbench.SideBySide

    def watched(model, methods, prompt, seed):
        prompts.append(tokenizer.decode(prompt))
        return side_by_side(model, methods, prompt, seed)

    monkeypatch.setattr(longbench, "load_model", lambda *arguments: (model, tokenizer))
    monkeypatch.setattr(longbench, "SideBySide", watched)
    summary = run("longbench", "small", data=own, tasks="triviaqa,hotpotqa", **flags)["summary"]
    assert prompts == [
        f"<Text: {texts['hotpotqa']}\nWho?>False 28 April 2025",
        f"Text: {texts['triviaqa']}\nWho?",
    ]
    assert summary["cut_prompts"] == 0
    summary = run("longbench", "small", data=own, tasks="triviaqa", lengths=200, **flags)["summary"]
    assert (summary["mean_tokens"], summary["cut_prompts"]) == (200, 1)


def test_the_metrics_reproduce_published_scores(data):
    buckets, checked = {"0-4k": (0, 4000), "4-8k": (4000, 8000), "8k+": (8000, np.inf)}, []
    for folder in sorted((data / "longbench" / "oracle").iterdir()):
        published = json.loads((folder / "result.json").read_text())
        for path in sorted(folder.glob("*.jsonl")):
            rows = read_jsonl(path, {"pred": str, "all_classes": list | None}).values()
            scores = np.array([score(path.stem, r["pred"], r["answers"], r["all_classes"]) for r in rows])
            lengths = np.array([row["length"] for row in rows])
            for bucket, (low, high) in buckets.items():
                if not np.isnan(theirs := published[path.stem].get(bucket, np.nan)):
                    ours = 100 * scores[(low <= lengths) & (lengths < high)].mean()
                    assert ours == pytest.approx(theirs, abs=0.00501), (folder.name, path.stem, bucket)
                    checked.append(path.stem)
    assert len(checked) == 62 and set(checked) == set(TASKS)


def test_the_quoted_averages_follow_from_13_tasks():
    weights = [sum(task.category == category for task in TASKS.values()) for category in CATEGORIES]
    gaps = {name: np.average(row[1:-1], weights=weights) - row[-1] for name, row in paper.TABLE_1.items()}
    assert max(map(abs, gaps.values())) < 0.02


def test_a_long_prompt_loses_its_middle_and_braces_in_a_row_stay_text():
    tokenizer, row = byte_tokenizer(), {"context": "{input}{0} and so on", "input": "Why?"}
    prompts = [longbench_data.prompt_ids(tokenizer, "{context}|{input}", row, n) for n in (99, 11)]
    assert tokenizer.batch_decode(prompts) == ["{input}{0} and so on|Why?", "{inpun|Why?"]
    tokenizer.chat_template = "<{{ messages[0].content }}>"
    assert tokenizer.decode(longbench_data.prompt_ids(tokenizer, "{input}", row, 99, chat=True)) == "<Why?>"


def test_the_paper_scale_runs_all_13_tasks_from_the_archive(flags, folder, monkeypatch):
    monkeypatch.setitem(longbench.LIMITS, "paper", longbench.Limits(answer_tokens=2, summary_tokens=3))
    result = run("longbench", "paper", folder / "out", data=folder, **flags)
    summary = result["summary"]
    assert result["data"]["files"] == ["data.zip", "dataset2prompt.json"]
    assert summary["rows"] == dict.fromkeys(TASKS, 1) and summary["not_run"] == []
    assert list(summary["methods"]["snapkv"]["columns"]) == [*CATEGORIES, "Average"]
    assert summary["methods"]["snapkv"]["codes_read"] == 13
    assert "not run" not in (folder / "out" / "table1.md").read_text()


def test_tasks_weigh_alike_and_changes_are_paired():
    tasks, plain = np.array(["a", "a", "a", "b", "c"]), np.array([0.0, 30, 90, 10, 1000])
    column = longbench._column(plain + [3, 3, 3, 1, 50], plain, tasks, ["a", "b"])
    assert column["score"] == pytest.approx((43 + 11) / 2)
    assert column["change"] == pytest.approx({"mean": 2, "low": 2, "high": 2})


def test_own_rows_need_no_templates_and_other_categories_are_marked(flags, tmp_path):
    (tmp_path / "own.jsonl").write_bytes(b"\xef\xbb\xbf" + json.dumps(ROW).encode() + b"\r\n\r\n")
    result = run("longbench", out=tmp_path / "out", data=tmp_path / "own.jsonl", **flags)
    assert result["summary"]["rows"] == {"own": 1} and result["summary"]["not_run"] == list(TASKS)
    assert (tmp_path / "out" / "table1.md").read_text().count("not run") == 4 * len(CATEGORIES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answers": []}, "'answers' must be a list"),
        ({"answers": [1]}, "'answers' must be a list"),
        ({"context": None}, "'context' is NoneType"),
        ({"dataset": "dureader"}, "'dataset' must be left out"),
        ({"dataset": "trec_e"}, "'all_classes' must be a list"),
    ],
)
def test_a_malformed_row_is_named_by_file_and_line(tmp_path, change, message):
    (tmp_path / "own.jsonl").write_text(f"{json.dumps(ROW)}\n{json.dumps(ROW | change)}\n")
    with pytest.raises(ValueError, match=f"own.jsonl, line 2: {message}"):
        longbench_data.read_rows([tmp_path / "own.jsonl"])


def test_a_wrong_archive_or_template_file_is_named(tmp_path):
    path = tmp_path / "data.zip"
    for text, message in (
        (json.dumps(ROW), "holds no data/multifieldqa_en_e"),
        ("{", "qasper_e.jsonl, line 1"),
    ):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data/qasper_e.jsonl", text)
        with pytest.raises(ValueError, match=message):
            longbench_data.read_rows([path])
    path.write_text('{"qasper": "no place for the text"}')
    with pytest.raises(ValueError, match="not a whole zip file"):
        longbench_data.read_rows([path])
    with pytest.raises(ValueError, match="no template with a {context} for qasper"):
        longbench_data.read_templates(path, ["qasper"])


def test_what_a_data_folder_lacks_is_fetched_or_named(tmp_path, hosts):
    hosts.stock("longbench-prompts", [b"{}"])
    (own := tmp_path / "own.jsonl").touch()
    assert [longbench_data.template_file(data).read_bytes() for data in (None, tmp_path, own)] == [b"{}"] * 3
    with pytest.raises(OSError, match="could not download.*save it as .*data.zip"):
        longbench_data.row_files("paper", tmp_path)
