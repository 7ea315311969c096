"""The figures and tables on offer. Each is its experiment's own, drawn from our record and the reader's."""

from collections.abc import Iterator
from typing import NamedTuple

import matplotlib.pyplot as plt
from IPython.display import display

from tq.course.figures import show
from tq.course.recorded import recorded
from tq.experiments import paper
from tq.experiments.experiment import Result, find
from tq.experiments.harness.settings import FLAGS, published
from tq.experiments.harness.table import Table


class Item(NamedTuple):
    experiment: str
    stems: str  # Those of the experiment's figures and tables that are shown.
    subject: str
    time: str = "An hour"  # An estimate for a T4 at the `gpu` scale.
    flags: str = ""


GPU_CHECK = "GPU check"
_SHORT = "--model random-1.7B --methods mse-4,book-3 --lengths 1024,8192 --batches 1 --tasks step,decode"
ITEMS = {
    "Figure 1": Item("distortion", "figure1-given figure1-centred", "Histograms of inner products' errors"),
    "Figure 2": Item("distortion", "figure2-given figure2-centred", "Errors by the true inner product"),
    "Figure 3": Item("distortion", "figure3-given figure3-centred", "Squared errors against bits"),
    "Figure 4": Item("needle", "figure4", "Each cache's score at finding the needle, by length and depth"),
    "Figure 5": Item("recall", "figure5", "Recall against the number of answers", "Some hours"),
    "Table 1": Item("longbench", "table1", "Scores on LongBench-E"),
    "Table 2": Item("index-time", "table2", "Seconds to build an index"),
    "quality": Item("quality", "quality", "How far each cache moves the model's predictions"),
    "speed": Item("speed", "speed", "The speed of packed caches against the plain one", "Half an hour"),
    GPU_CHECK: Item("speed", "speed speed_step", "The speed of the GPU's kernels", "Five minutes", _SHORT),
}
PAPER_DATA = {
    "distortion": "100,000 DBpedia vectors, d = 1536",
    "needle": "150 prompts of 4,000 to 104,000 tokens",
    "longbench": "All rows of LongBench-E's 13 tasks",
    "recall": "GloVe, d = 200; DBpedia, d = 1536 and 3072",
    "index-time": "100,000 vectors at d = 200, 1536 and 3072",
}
# Runs that differ only in these can be compared. Data are compared by their checksum.
INCIDENTAL = ("methods", "seed", "seeds", "device", "data")


def compare(name: str, yours: Result | None) -> None:
    """Show where each set of numbers came from, the cautions that apply, and then the figure or table."""
    item, kind = ITEMS[name], find(ITEMS[name].experiment)
    results = (
        [] if name == GPU_CHECK and yours else [recorded(item.experiment) | {"label": "The book's record"}]
    )
    results += [yours | {"label": "Your run"}] if yours else []
    rows = [_source(result) for result in results]
    if data := PAPER_DATA.get(item.experiment):
        model = paper.MODEL if kind.defaults("paper").get("model") == paper.MODEL else "None"
        rows.insert(0, ["Quoted from the paper", model, data, "paper", "An A100, by its account"])
    display(Table(["Source", "Model", "Data", "Scale", "Hardware"], rows))
    if said := list(verdicts(yours) if name == GPU_CHECK and yours else cautions(*results)):
        display(Table(["What these numbers can show"], [[sentence] for sentence in said]))
    figures, tables = kind.figures(*results), kind.tables(*results)
    for stem, figure in figures.items():
        if stem in item.stems.split():
            show(figure, alt=f"{item.subject}, from each source.", caption=f"`{stem}`. {item.subject}.")
        plt.close(figure)
    display(*(table for stem, table in tables.items() if stem in item.stems.split()))


def _source(result: Result) -> list[str]:
    settings, data = result["settings"], result["data"]
    model = (
        f"{settings.get('model') or 'The default'} in {settings['dtype']}" if "dtype" in settings else "None"
    )
    files = ", ".join(data["files"]) or f"Checksum {data['sha256'][:8]}" if data else "Generated or built in"
    machines = [origin["hardware"] for origin in (result, *result.get("other_origins", ()))]
    names = dict.fromkeys(x["gpu"] or f"{x['cpu']}, threads: {x['threads']}" for x in machines)
    return [result["label"], model, files, settings["scale"], " and ".join(names)]


def cautions(book: Result, yours: Result | None = None) -> Iterator[str]:
    """Which results are not evidence, and what keeps the reader's from being compared with each other."""
    for result in filter(None, (book, yours)):
        if result["settings"]["scale"] == "smoke":
            yield f"{result['label']} is not evidence: a smoke run only shows that the code works."
            continue
        for name, part in {"": result["summary"], **result["summary"]}.items():
            if isinstance(part, dict) and (reason := part.get("not_evidence")):
                yield f"{result['label']} is not evidence{name and ' on '}{name}: {reason}."
    if not yours:
        return
    if "unfinished" in yours:
        yield "Your run is not finished, so it shows only the examples that are saved."
    kind, mine = find(yours["experiment"]), yours["settings"]
    other_data = len({result["data"] and result["data"]["sha256"] for result in (book, yours)}) > 1
    others = {"the book's record": (book["settings"], other_data, yours["hardware"] != book["hardware"])}
    if yours["experiment"] in PAPER_DATA:
        theirs = published(kind.defaults("paper")) | {"dtype": mine.get("dtype")}
        # Where there is no model to replace, the `gpu` scale is the paper's unless it changes a flag.
        theirs["scale"] = "gpu" if mine["scale"] == "gpu" and theirs.get("model") != paper.MODEL else "paper"
        others["the paper"] = (theirs, bool(mine.get("data")) or mine["scale"] in ("smoke", "small"), True)
    for other, (settings, data, hardware) in others.items():
        differs = [x for x in ("scale", *FLAGS) if x not in INCIDENTAL and mine.get(x) != settings.get(x)]
        if differs := differs + ["data"] * data + ["hardware"] * (hardware and kind.timed):
            yield f"Your numbers are not comparable with {other}. What differs: {', '.join(differs)}."
        else:
            yield f"Your run has the same set-up as {other}, so the numbers are comparable."


def verdicts(result: Result) -> Iterator[str]:
    """Whether each method ran on the GPU's kernels, which launch only once they have agreed with PyTorch."""
    rows = [row for task in ("step", "decode") for row in result["summary"].get(task, ())]
    for method in result["settings"]["methods"]:
        failures = {why for row in rows for x, why in row.get("failed", {}).items() if x in (method, "all")}
        backends = {row.get("backends", {}).get(method, "nothing") for row in rows}
        if failures or backends != {"triton"}:
            yield f"FAILED: {method} ran on {' and '.join(sorted(backends))}. {' '.join(sorted(failures))}"
        elif "unfinished" in result:
            yield f"Not finished: so far {method} has run on Triton's kernels."
        else:
            yield f"Passed: {method} ran on Triton's kernels at every size, and they agree with PyTorch."
