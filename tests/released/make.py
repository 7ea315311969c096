"""Write `fixtures/`. This must be run with the `tq` of commit db65ece, the release, and refuses any other.

Copy this folder into a checkout of that commit, and there run `python -m tests.released.make`.
When a test in this folder fails, mend the code: the fixtures are what readers already have on disk.
"""

import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from safetensors.torch import save_file

import tq
from tests.released import cases
from tests.released.cases import FIXTURES
from tq.experiments.runner import run

RELEASE = "db65ece"
ROOT = Path(tq.__file__).parents[1]


def write_json(name, value):
    (FIXTURES / name).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tensors(name, tensors):
    save_file({key: x.contiguous().clone() for key, x in tensors.items()}, FIXTURES / name)


def codes():
    tensors = {}
    for name, (_, dim, _, _) in cases.QUANTIZERS.items():
        lengths = torch.tensor([1, 1, 1, 0.1, 30, 1e-6, 1e6, 0])[:, None]
        x, quantizer = cases.normal("x", 8, dim) * lengths, cases.quantizer(name)
        encoded = quantizer.encode(x)
        tensors |= {f"x/{dim}": x, f"codes/{name}": encoded, f"decoded/{name}": quantizer.decode(encoded)}
    write_tensors("codes.safetensors", tensors)


def caches():
    logits, sizes = {}, {}
    for name in cases.CACHES:
        logits[name], sizes[name] = cases.run_cache(name, "torch")
    for recipe in cases.RECIPES:
        sizes[f"update/{recipe}"] = cases.run_updates(recipe, "torch")
    for name in cases.BASELINES:
        logits[f"baseline/{name}"], sizes[f"baseline/{name}"] = cases.run_baseline(name)
    write_tensors("logits.safetensors", logits)
    write_json("sizes.json", sizes)


def half_finished_run():
    with tempfile.TemporaryDirectory() as folder:
        result = run("distortion", scale="smoke", out=folder, methods="mse,prod", device="cpu")
        (FIXTURES / "run/examples").mkdir(parents=True)
        shutil.copy(Path(folder, "run.json"), FIXTURES / "run")
        for path in sorted(Path(folder, "examples").iterdir())[::2]:
            shutil.copy(path, FIXTURES / "run/examples")
    (FIXTURES / "finished_run.json").write_text(json.dumps(result, separators=(",", ":")) + "\n")


def results():
    (FIXTURES / "results").mkdir()
    reports = {}
    for path in sorted((ROOT / "book/results").glob("*.json")):
        result = json.loads(path.read_text(encoding="utf-8"))
        if path.stem in (result["experiment"], "ablation-sinks-135M"):
            (FIXTURES / "results" / path.name).write_text(json.dumps(result, separators=(",", ":")) + "\n")
            figures, tables = cases.drawn(result)
            markdown = {stem: table.markdown() for stem, table in tables.items()}
            plotted = {stem: any(axes.has_data() for axes in x.axes) for stem, x in figures.items()}
            reports[path.stem] = {"figures": plotted, "tables": markdown}
            plt.close("all")
    write_json("reports.json", reports)


def samples():
    found = {}
    for page in ("reference", "experiments", "extending"):
        text = (ROOT / f"book/{page}.md").read_text(encoding="utf-8")
        blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
        # The sample that gathers embeddings from another repository does not use tq.
        found[page] = "\n".join(block for block in blocks if "tq" in block).splitlines()
    write_json("samples.json", found)


if __name__ == "__main__":
    if subprocess.run(["git", "-C", ROOT, "diff", "--quiet", RELEASE, "--", "tq", "book"]).returncode:
        raise SystemExit(f"tq/ and book/ must be those of commit {RELEASE}")
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    for part in (codes, caches, half_finished_run, results, samples):
        part()
