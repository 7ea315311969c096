"""The figures and tables of every task: paired changes as a table and a plot, Figure 4, and Table 1."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from tq.experiments import paper
from tq.experiments.experiment import Result
from tq.experiments.harness.table import Table
from tq.experiments.methods import EXACT, FULL, method_colour, method_label
from tq.experiments.prompts.longbench_tasks import TASKS
from tq.experiments.prompts.summary import AVERAGE, CONTROL
from tq.experiments.style import GREY, blocks, literal

COLUMNS_OF_TABLE_1 = (*dict.fromkeys(task.category for task in TASKS.values()), AVERAGE)
QUOTED = "quoted from the paper, for Llama-3.1-8B-Instruct"


def _source(result: Result) -> str:
    model = f"{result['settings']['model'].rpartition('/')[2]} in {result['settings']['dtype']}"
    return f"{result['label']} ({model})" if "label" in result else model


def _describe(result: Result, name: str) -> str:
    """A caption's sentences on what was run, and on whether it is evidence."""
    part = result["summary"][name]
    passes = f"The plain cache passes, and {CONTROL}, a deliberately bad cache, is clearly worse."
    text = f"Not evidence: {part['not_evidence']}." if part["not_evidence"] else passes
    tasks = ", ".join(f"{count} for {task}" for task, count in part["tasks"].items())
    text += f" {_source(result)} read prompts of {part['mean_tokens']:,.0f} tokens on average: {tasks}."
    if part.get("cut_prompts"):
        text += f" {part['cut_prompts']} lost their middle."
    return text + " Their prose is not RULER's essays." * (result["experiment"] == "ruler")


def _row(result: Result, part: str, name: str) -> dict[str, str]:
    """A method's cells by their headings. A result of format 1 may lack some."""
    method, digits = result["summary"][part]["methods"][name], 3 if result["experiment"] == "needle" else 1
    notes = " (on some prompts)" * (None in method.get("scores", ()))
    notes += " (read no codes)" * (not method["codes_read"] and name not in (FULL, EXACT))
    row = {"Method": name + notes, "Source": result.get("label") or _source(result)}
    row |= {"Bits": f"{method['bits']:.2f}", "Score": f"{method['score']['mean']:.{digits}f}"}
    forms = {
        "Change (95% interval)": ("change", "{0[mean]:+.{1}f} ({0[low]:+.{1}f} to {0[high]:+.{1}f})"),
        "Worse, better": ("signs", "{0[worse]}, {0[better]} (p = {0[p]:.2g})"),
        "Worse, at most": ("signs", "{0[worse_at_most]:.1%}"),
        "Same reply": ("same_reply", "{0:.0%}"),
        "KL (95% interval)": ("answer_kl", "{0[mean]:.2g} ({0[low]:.2g} to {0[high]:.2g})"),
    }
    for heading, (field, form) in forms.items():
        row[heading] = form.format(method[field], digits) if field in method and name != FULL else ""
    return row | {"Quoted": str(paper.FIGURE_4.get(name, "")) if part == "needle" else ""}


def _table(rows: list[dict[str, str]], header: Sequence[str], caption: str) -> Table:
    """Each method's rows go together. Empty columns are left out, and so is a source that all rows share."""
    names, has_sources = [row["Method"] for row in rows], len({row["Source"] for row in rows}) > 1
    header = [x for x in header if any(row.get(x) for row in rows) and (x != "Source" or has_sources)]
    rows = sorted(rows, key=lambda row: names.index(row["Method"]))
    return Table(header, [[row.get(heading, "") for heading in header] for row in rows], caption)


def changes_table(*results: Result, part: str = AVERAGE) -> Table:
    """Each method against the plain cache on the same prompts, by the score and by steadier measures."""
    results = tuple(result for result in results if part in result["summary"])
    rows = [_row(x, part, name) for x in results for name in x["summary"][part]["methods"]]
    caption = [_describe(result, part) for result in results] + ["All bits count."]
    if any(row["Worse, better"] for row in rows):
        caption.append("Worse and better count prompts. The bound on the share worse has 95% confidence.")
    if any(row["KL (95% interval)"] for row in rows):
        reply = "the right reply" if part == "keys" else "the plain cache's reply"
        caption.append(f"KL is in nats per token, on {reply}. That of {EXACT} is the floor set by rounding.")
    caption += [f"The last column is {QUOTED}."] * (part == "needle")
    return _table(rows, list(rows[0]), " ".join(caption))


def scores_table(*results: Result, quoted: bool = False) -> Table:
    """A column for each part, as in the paper's Table 1. With `quoted`, that table's own rows come too."""
    rows, parts = [], [*COLUMNS_OF_TABLE_1[:-1], *(x for result in results for x in result["summary"])]
    for name, (bits, *scores) in paper.TABLE_1.items() if quoted else ():
        cells = {part: f"{x:.2f}" for part, x in zip(COLUMNS_OF_TABLE_1, scores, strict=True)}
        rows.append({"Method": name, "Source": "The paper (quoted)", "Bits": str(bits)} | cells)
    for result in results:
        for name in result["summary"][AVERAGE]["methods"]:
            found = {
                part: x["methods"][name] for part, x in result["summary"].items() if name in x["methods"]
            }
            rows.append(
                _row(result, AVERAGE, name) | {k: f"{x['score']['mean']:.1f}" for k, x in found.items()}
            )
    parts = [part for part in dict.fromkeys(parts) if part != AVERAGE]
    caption = [_describe(result, AVERAGE) for result in results] + ["Tasks weigh the same."]
    caption += [f"The paper's rows are {QUOTED} on all 13 tasks."] * quoted
    header = ["Method", "Source", "Bits", *parts, AVERAGE, "Change (95% interval)"]
    return _table(rows, header, " ".join(caption))


def changes_plot(*results: Result, parts: Sequence[str] = ()) -> Figure:
    """Each method's change and interval, in order of memory. Each of `parts`, or else all, has a panel."""
    shown = [{name: x["summary"][name] for name in parts or x["summary"]} for x in results]
    rows = [[*panels.values()][-1]["methods"] for panels in shown]
    width = max(7.5, 2 + 1.6 * max(map(len, shown)))
    figure, areas = blocks([literal(_source(x)) for x in results], width, [1.5 + 0.3 * len(x) for x in rows])
    for block, panels, methods in zip(areas, shown, rows, strict=True):
        names = sorted((name for name in methods if name != FULL), key=lambda name: methods[name]["bits"])
        (axes,) = block.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)
        for ax, (title, part) in zip(axes, panels.items(), strict=True):
            for name in (name for name in names if name in part["methods"]):
                change, row = part["methods"][name]["change"], names.index(name)
                ax.plot([change["low"], change["high"]], [row, row], color=method_colour(name))
                ax.plot(change["mean"], row, "o", color=method_colour(name))
            ax.axvline(0, color=method_colour(FULL), lw=0.8, ls=":")
            note = "\nnot evidence" if part.get("not_evidence") else ""
            ax.set_title(f"{title}\nplain cache: {part['methods'][FULL]['score']['mean']:.3g}{note}")
        labels = [f"{method_label(name, 40)}, {methods[name]['bits']:.2f} bits" for name in names]
        axes[0].set_yticks(range(len(names)), labels)
        block.supxlabel("change from the plain cache's score, with its 95% interval", fontsize="medium")
    return figure


def heat_maps(*results: Result) -> Figure:
    """Figure 4: a panel for each method, those of the paper first. A cell that was not run is blank."""
    tasks = [result["summary"]["needle"] for result in results]
    heights = [0.9 + 1.7 * -(-len(task["methods"]) // 3) for task in tasks]
    figure, areas = blocks([literal(_source(x)) for x in results], 8.5, heights)
    for block, task in zip(areas, tasks, strict=True):
        names = [x for x in dict.fromkeys((*paper.FIGURE_4, *task["methods"])) if x in task["methods"]]
        lengths, depths, every = task["lengths"], task["depths"], 1 + len(task["lengths"]) // 5
        for number, name in enumerate(names, start=1):
            ax, method = block.add_subplot(-(-len(names) // 3), 3, number), task["methods"][name]
            scores, size = np.array(method["scores"], dtype=float), len(depths) * len(lengths)
            sums, counts = (np.bincount(task["cells"], x, size) for x in (np.nan_to_num(scores), scores >= 0))
            cells = np.ma.divide(sums, counts).reshape(len(depths), len(lengths))
            image = ax.imshow(cells, vmin=0, vmax=1, aspect="auto")
            ax.set_title(f"{method_label(name)}: {method['score']['mean']:.2f}", loc="left")
            if name in paper.FIGURE_4:
                ax.set_title(f"({paper.FIGURE_4[name]})", loc="right", color=GREY)
            ax.set_xticks(range(len(lengths))[::every], [f"{n / 1000:.3g}k" for n in lengths[::every]])
            ax.set_yticks(range(len(depths)), [f"{depth:.0f}" for depth in depths])
        block.colorbar(image, ax=block.axes, label="share of the answer's words", aspect=35)
        note = f"\nNot evidence: {task['not_evidence']}." if task["not_evidence"] else ""
        block.supxlabel(f"tokens in the prompt\n(Scores in brackets are {QUOTED}.){note}", fontsize="small")
        block.supylabel("depth of the needle (%)", fontsize="small")
    return figure
