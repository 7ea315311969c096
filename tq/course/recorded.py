"""Reading the results of experiments too long for a notebook."""

from pathlib import Path
from typing import Any

from tq.experiments.results import read_result

_IN_WHEEL = Path(__file__).parent / "results"
FOLDER = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "book" / "results"


def recorded(name: str) -> dict[str, Any]:
    """The result file `book/results/<name>.json`. A format version that tq does not know is refused."""
    if not (path := FOLDER / f"{name}.json").is_file():
        names = ", ".join(sorted(file.stem for file in FOLDER.glob("*.json")))
        raise FileNotFoundError(f"there is no recorded result {name!r}: the book has {names}")
    return read_result(path)


def all_records(folder: Path) -> dict[str, dict[str, Any]]:
    """Every result file in a folder, by its name without `.json`. Its `experiment` says what it holds."""
    return {path.stem: read_result(path) for path in sorted(folder.glob("*.json"), key=lambda x: x.stem)}
