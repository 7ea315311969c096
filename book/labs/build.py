"""`make labs`: from each source, a student's notebook in notebooks/labs/ and a solved one in _build/labs/."""

import re
from pathlib import Path

import jupytext
import nbformat

ROOT = Path(__file__).resolve().parents[2]
SOURCES = sorted(ROOT.glob("book/labs/source/*.py"))
SOLUTION = re.compile(r"^( *)# BEGIN SOLUTION\n.*?^ *# END SOLUTION$", re.MULTILINE | re.DOTALL)


def notebook(source: Path, solutions: bool) -> nbformat.NotebookNode:
    """One copy, not executed. A student's has a blank for each solution, and no cell tagged `solution`."""
    chapter = nbformat.read(ROOT / "notebooks/01_kv_cache.ipynb", as_version=4)
    cells = [nbformat.v4.new_code_cell(chapter.cells[0].source, metadata={"tags": ["setup"]})]
    for cell in jupytext.reads(source.read_text(encoding="utf-8-sig"), fmt="py:percent").cells:
        if not solutions:
            if "solution" in cell.metadata.get("tags", []):
                continue
            blanked = SOLUTION.sub(r"\1raise NotImplementedError  # your code here", cell.source)
            if "SOLUTION" in blanked or any(m[0].count("BEGIN") > 1 for m in SOLUTION.finditer(cell.source)):
                raise ValueError(f"{source.name} has a solution marker with no partner in:\n{cell.source}")
            cell.source = blanked
        cell.metadata = {}
        cells.append(cell)
    for number, cell in enumerate(cells):
        cell.id = f"c{number:03d}"  # random ones would change the files at every build
    return nbformat.v4.new_notebook(cells=cells, metadata=chapter.metadata)


def main() -> None:
    for folder, solutions in (("notebooks/labs", False), ("_build/labs", True)):
        (ROOT / folder).mkdir(parents=True, exist_ok=True)
        for source in SOURCES:
            nbformat.write(notebook(source, solutions), ROOT / folder / f"{source.stem}.ipynb")
    print(f"Wrote {len(SOURCES)} student copies to notebooks/labs/ and the instructor's to _build/labs/.")


if __name__ == "__main__":
    main()
