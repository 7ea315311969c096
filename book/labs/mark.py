"""Mark submitted notebooks again, each in a fresh kernel, and print the marks as CSV.

Their saved outputs are ignored. Their code runs with your rights, so use a container or a spare account.
"""

import argparse
import csv
import json
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

MARKING = """
import json, tq.course.labs
lab = tq.course.labs.Lab({lab}, dict(globals()))
print("\\n" + json.dumps({{name: lab.outcome(name, {seed}).points for name in lab.tasks}}))
"""


def points(path: Path, lab: int, seed: int, timeout: int) -> dict[str, int]:
    """Each task's points. A cell that fails or runs out of time does not stop the later ones."""
    cells = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4).cells
    sources = [cell.source for cell in cells if cell.cell_type == "code"]
    sources.append(MARKING.format(lab=lab, seed=seed))
    fresh = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(fresh, timeout=timeout, interrupt_on_timeout=True, allow_errors=True)
        client.execute(cwd=folder)
    outputs = fresh.cells[-1].outputs
    if errors := [output.ename for output in outputs if output.output_type == "error"]:
        raise RuntimeError(f"the checks stopped with {errors[0]}")
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    return json.loads(printed.splitlines()[-1])


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lab", type=int, choices=range(1, 5))
    parser.add_argument("notebooks", type=Path, nargs="+")
    parser.add_argument("--seed", type=int, required=True, help="draws the inputs; students have seen only 0")
    parser.add_argument("--timeout", type=int, default=300, help="seconds for each cell (default 300)")
    options = parser.parse_args(arguments)
    table, failed = csv.writer(sys.stdout, lineterminator="\n"), False
    table.writerow(["notebook", "mark", "remark"])
    for path in options.notebooks:
        try:
            earned = points(path, options.lab, options.seed, options.timeout)
            lost = " ".join(name for name, value in earned.items() if not value)
            table.writerow([path, sum(earned.values()), lost and f"lost: {lost}"])
        except Exception as error:  # one broken submission must not cost the class its marks
            table.writerow([path, "", f"not marked: {type(error).__name__}: {error}"])
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
