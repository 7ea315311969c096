"""The quality experiment's figure and table."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from tq.experiments.harness.table import Table
from tq.experiments.methods import method_label


def against_bits(methods: dict[str, Any]) -> Figure:
    """KL against bits a value, with 95% intervals."""
    figure, axis = plt.subplots()
    for name, row in methods.items():
        if (kl := row["kl"])["mean"] > 0:
            spread = [[kl["mean"] - kl["low"]], [kl["high"] - kl["mean"]]]
            axis.errorbar(row["bits"], kl["mean"], spread, fmt="o", label=method_label(name))
    axis.set(xlabel="bits a value, all counted", ylabel="KL (nats a token)", yscale="log")
    figure.legend(loc="outside right upper")
    return figure


def table(result: dict[str, Any]) -> Table:
    """Every method's bits, KL and perplexity."""
    rows = [
        [
            name,
            f"{row['bits']:.2f}",
            "{mean:.2g} ({low:.2g} to {high:.2g})".format(**row["kl"]),
            f"{row['perplexity']:.2f}",
            "{mean:+.1%} ({low:+.1%} to {high:+.1%})".format(**row["perplexity_change"]),
        ]
        for name, row in result["summary"]["methods"].items()
    ]
    where = "{windows} × {length:,} tokens".format(**result["summary"]["protocol"])
    caption = f"{result['settings']['model']}, {where}. In brackets, 95% intervals."
    return Table(["Method", "Bits a value", "KL", "Perplexity", "Change in perplexity"], rows, caption)
