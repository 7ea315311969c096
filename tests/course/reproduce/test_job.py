"""The notebook's steps across sessions: kills, other cards, and a stand-in for Colab's Drive."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

from tq.course.reproduce import Job, needs
from tq.course.reproduce import job as steps
from tq.course.reproduce.items import ITEMS
from tq.experiments import __main__ as command_line
from tq.experiments import runner
from tq.experiments.experiment import find
from tq.experiments.harness.settings import SCALES
from tq.experiments.results import read_result

ROOT = Path(__file__).parents[3]
# A reader's method that kills its process once four examples are saved, and spares it the slow figures.
FRAIL = """
import os, signal, sys, torch
from pathlib import Path

if "--out" in sys.argv:
    from tq.experiments.distortion import Distortion
    Distortion.figures = staticmethod(lambda result: {})

class Half:
    def __init__(self, dim, seed):
        if Path("kill").exists() and len(list(Path("cloud").rglob("examples/*.json"))) == 4:
            os.kill(os.getpid(), signal.SIGKILL)
    def encode(self, x):
        return x.half().view(torch.uint8)
    def decode(self, codes):
        return codes.view(torch.float16)
"""


@pytest.fixture
def said(monkeypatch):
    """The texts that the line of progress has had."""
    texts = []

    def display(shown, display_id=None):
        texts.append(shown.data)
        return SimpleNamespace(update=display)

    monkeypatch.setattr(steps, "display", display)
    return texts


@pytest.fixture
def frail(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("frail.py").write_text(FRAIL)
    yield {"item": "Figure 3", "methods": "frail:Half", "folder": "course/week 3"}
    sys.modules.pop("frail", None)


@pytest.fixture
def session(colab, card, said, monkeypatch):
    """Run all on a card, with the real runner and folder but made-up examples. It is cut off after two."""

    def run_all(name, item, **form):
        card(name)
        job, computed = Job(item, folder="tq", **form), []

        def compute(self, example):
            if len(computed) == 2:
                raise KeyboardInterrupt
            computed.append(example)
            return {"score": dict.fromkeys(getattr(self, "methods", ()), 1)}

        def follow(words, run, say):
            run.examples = 9
            run.write()
            assert command_line.main(words[3:]) == 130

        kind = find(job.choice.experiment)
        monkeypatch.setattr(kind, "inputs", lambda self: [])
        monkeypatch.setattr(kind, "prepare", lambda self: None)
        monkeypatch.setattr(kind, "examples", lambda self: list("abcdefghi"))
        monkeypatch.setattr(kind, "compute", compute)
        monkeypatch.setattr(steps, "_follow", follow)
        monkeypatch.setattr(needs, "missing", lambda *arguments: [])
        plan = job.plan().markdown()
        job.run()
        job.keep()
        return SimpleNamespace(job=job, plan=plan, computed="".join(computed))

    return run_all


def test_a_killed_run_says_how_far_it_is_and_goes_on_to_the_same_result(colab, frail, said, capsys):
    Path("kill").touch()
    with pytest.raises(RuntimeError, match="signal 9"):
        Job(**frail).run()
    assert said[-1] == "The run is not finished: 4 of 10 examples saved. Run all goes on from there."
    assert any(text.startswith("Fetching and loading") for text in said)
    lost, *kept = colab.files.glob("course/week 3/distortion-smoke-*/cpu-*/examples/*.json")
    lost.write_bytes(b"")  # Its upload was cut short.
    stamps = [path.stat().st_mtime_ns for path in kept]

    Path("kill").unlink()
    del sys.modules["frail"]  # A new session has not imported it.
    job = Job(**frail)
    assert "Begun on a CPU: 4 of 10 examples saved" in job.plan().markdown()
    job.run()
    assert said[-1] == "The run is finished." and [path.stat().st_mtime_ns for path in kept] == stamps
    unbroken = runner.run("distortion", methods="frail:Half")
    assert read_result(job.current.record)["summary"] == unbroken["summary"]

    job.keep()
    place = capsys.readouterr().out.splitlines()[-2].removeprefix("Your record is My Drive/")
    assert (colab.files / place).is_file() and colab.calls == ["mount", "flush"]
    assert "finished" in job.plan().markdown() and "Time" not in job.plan().markdown()  # It mounts again.
    assert Job(**frail | {"item": "Figure 1"}).current.is_finished
    Path("frail.py").write_text(FRAIL + "# An edit.")
    assert not Job(**frail).current.saved


@pytest.mark.parametrize(
    ("item", "first", "second"),
    [
        ("Figure 4", "Tesla T4", "A100 80GB"),
        ("Table 1", "Tesla T4", "NVIDIA L4"),
        ("quality", "A100 80GB", "A100 40GB"),
        ("Figure 3", "A100 80GB", "Tesla T4"),
        ("speed", "Tesla T4", "Tesla T4"),
    ],
)
def test_another_card_goes_on_with_the_first_cards_settings(session, item, first, second):
    before, after = session(first, item), session(second, item)
    assert (before.computed, after.computed) == ("ab", "cd")
    assert after.job.current.settings == before.job.current.settings
    assert f"Begun on {first}: 2 of 9 examples saved" in after.plan


@pytest.mark.parametrize(
    ("item", "first", "reason"),
    [
        ("Figure 4", "A100 40GB", "more memory"),
        ("Table 1", "NVIDIA L4", "more memory"),
        ("speed", "NVIDIA L4", "mixed"),
    ],
)
def test_a_card_that_cannot_go_on_begins_its_own_run_and_both_are_kept(session, item, first, reason):
    session(first, item)
    other = session("Tesla T4", item)
    assert other.computed == "ab" and reason in other.plan
    assert session("Tesla T4", item).computed == "cd"
    assert session(first, item).computed == "cd"


def test_a_session_with_no_gpu_reports_on_the_run_and_draws_the_other_two_sources(session, said, monkeypatch):
    session("Tesla T4", "Figure 4")
    after, drawn = session(None, "Figure 4"), []
    monkeypatch.setattr(steps, "compare", lambda item, book, yours: drawn.append((book["experiment"], yours)))
    after.job.compare()
    assert after.computed == "" and drawn == [("needle", None)]
    assert said[-1].startswith("The run is not finished: 2 of 9 examples saved. There is no GPU now.")
    with pytest.raises(ValueError, match="needs a GPU"):
        Job("Table 1", "gpu", folder="tq")


def test_each_choice_has_its_own_folder(session):
    forms = [{}, {"methods": "mse-4"}, {"model": "a/b"}, {"flags": "--rows 2"}, {"scale": "small"}]
    assert [session("Tesla T4", "Figure 4", **form).computed for form in forms] == ["ab"] * len(forms)
    assert session("Tesla T4", "Figure 4", flags="--methods  mse-4,").computed == "cd"


def test_a_pinned_folder_is_found_and_read(colab, card):
    shutil.copytree(Path(__file__).with_name("fixtures"), colab.files / "tq")
    card("A100 80GB")
    run = Job("Table 1", folder="tq").current
    assert run.progress == "1 of 156 examples saved" and run.machine == "Tesla T4"
    assert (run.settings["rows"], run.settings["dtype"]) == (12, "float16")
    began = next(colab.files.rglob("began.json"))
    began.write_text(json.dumps(read_result(began) | {"format": 2}))
    with pytest.raises(ValueError, match="update tq"):
        Job("Table 1", folder="tq")


def test_the_scale_auto_and_where_runs_are_kept_off_colab(card, monkeypatch):
    smoke = Job("Figure 3", folder="tq")
    assert smoke.choice.scale == "smoke" and not smoke.is_kept
    card("Tesla T4")
    assert Job("Figure 3", folder="tq").current.folder.parts[:2] == ("runs", "tq")
    assert Job("Figure 3").choice.scale == "gpu"
    monkeypatch.setenv("TQ_AUTO_SCALE", "smoke")
    assert Job("Figure 3").choice.scale == "smoke"


def test_with_no_folder_drive_is_left_alone(colab):
    job = Job("Figure 3", folder=" ")
    job.plan()
    job.keep()
    assert colab.calls == []


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"item": "Figure 6"}, "no item"),
        ({"scale": "huge"}, "scale must be"),
        ({"folder": "../up"}, "folder must be"),
        ({"flags": "--out elsewhere"}, "fields of their own"),
        ({"flags": "; echo hello"}, "unrecognized arguments"),
        ({"flags": "--data 'open"}, "closing quotation"),
        ({"model": "gpt2"}, "--model does not apply"),
        ({"methods": "absent:Method"}, "no module 'absent'"),
    ],
)
def test_a_bad_form_is_refused_with_its_cause(form, message):
    with pytest.raises(ValueError, match=message):
        Job(**{"item": "Figure 3"} | form)


def test_the_commands_refusal_reaches_the_reader(said):
    words = [sys.executable, "-c", "raise SystemExit('a notice\\nerror: it will not fit')"]
    with pytest.raises(RuntimeError, match="^The run stopped.\nerror: it will not fit$"):
        steps._follow(words, Job("Figure 3").current, said.append)


def test_an_interrupt_ends_the_command(monkeypatch):
    started, popen = [], subprocess.Popen

    def interrupt(text):
        raise KeyboardInterrupt

    run = Job("Figure 3").current
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    with pytest.raises(KeyboardInterrupt):
        steps._follow([sys.executable, "-c", "import time; time.sleep(60)"], run, interrupt)
    assert started[0].poll() == -9


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("item", ITEMS)
def test_every_plan_names_its_command_downloads_and_time(card, item, scale, capsys):
    card("Tesla T4")
    plan = dict(Job(item, scale).plan().rows)
    assert shlex.split(capsys.readouterr().out)[3:6] == [ITEMS[item].experiment, "--scale", scale]
    has_no_data = scale == "smoke" or item == "speed" or (item, scale) == ("Table 2", "small")
    assert (plan["Data to download"] == "None") == has_no_data and plan["Time"]
    if (item, scale) == ("Figure 3", "gpu"):
        assert plan["Data to download"].startswith("1.10 GB")


@pytest.mark.parametrize(
    ("item", "form", "expected"),
    [
        ("Figure 3", {"scale": "smoke"}, []),
        ("Figure 4", {}, []),
        ("speed", {}, []),
        ("Table 1", {}, ["rapidfuzz", "rouge"]),
        ("Figure 5", {}, ["faiss-cpu", "h5py", "pyarrow", "turbovec"]),
        ("Table 2", {"scale": "small", "methods": "mse,pq"}, ["faiss-cpu"]),
        ("quality", {"methods": "quanto-4"}, ["optimum-quanto"]),
    ],
)
def test_only_the_packages_that_a_choice_needs_are_asked_for(card, monkeypatch, item, form, expected):
    card("Tesla T4")
    choice = Job(item, **form).choice
    monkeypatch.setattr(needs, "_version", lambda package: None)
    assert [
        line.partition(">=")[0] for line in needs.missing(choice.experiment, choice.here()[0])
    ] == expected


def test_pip_may_not_replace_numpy(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_DRY_RUN", "1")
    with pytest.raises(RuntimeError, match="(?i)conflict"):
        needs.install(["numpy<2"])


def test_the_form_offers_every_item_and_scale():
    cells = nbformat.read(ROOT / "notebooks/reproduce_it_yourself.ipynb", 4).cells
    (form,) = [cell.source for cell in cells if "# @param" in cell.source]
    items, scales = (json.loads(line.partition("# @param")[2]) for line in form.splitlines()[1:3])
    assert items == list(ITEMS) and set(scales) == {"auto", *SCALES}
