"""Writing a result to its folder: JSON, figures as PNG and PDF, tables as Markdown and LaTeX."""

import json
import re
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from tq.experiments.experiment import find
from tq.experiments.harness.store import write_atomically
from tq.experiments.style import use_style

# Without a date in them, the same result gives the same files.
_METADATA: dict[str, dict[str, Any]] = {"png": {"Software": None}, "pdf": {"CreationDate": None}}


def write_report(result: dict[str, Any], folder: Path) -> None:
    """Write `<experiment>.json`, then each figure and table under the stem that its experiment gives it."""
    experiment = find(result["experiment"])
    write_atomically(folder / f"{result['experiment']}.json", _dumps(result).encode())
    for stem, table in experiment.tables(result).items():
        write_atomically(folder / f"{stem}.md", table.markdown().encode())
        write_atomically(folder / f"{stem}.tex", table.latex().encode())
    with plt.rc_context():
        use_style()
        # Publishers ask for 300 dots an inch and for TrueType fonts, which PDF calls type 42.
        plt.rcParams.update({"savefig.dpi": 300, "pdf.fonttype": 42})
        for stem, figure in experiment.figures(result).items():
            for suffix, metadata in _METADATA.items():
                image = BytesIO()
                figure.savefig(image, format=suffix, metadata=metadata)
                write_atomically(folder / f"{stem}.{suffix}", image.getvalue())
            plt.close(figure)


def _dumps(result: dict[str, Any]) -> str:
    """Indented JSON with each list of numbers on one line. No string matches: none holds a raw newline."""
    text = json.dumps(result, indent=1)
    return re.sub(r"\[\n([-+.,\de\s]+)\]", lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"
