"""The requirement files: the book builds from the first alone, and every lower bound is a tested version."""

import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import nbformat
import pytest
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.colab.pin import declared, versions

ROOT = Path(__file__).parents[1]
IMPORT = re.compile(r"^(?:import [\w.]+|from [\w.]+ import (?:\([^)]*\)|.+))", re.MULTILINE)


def pinned(name):
    return versions((ROOT / name).read_text(encoding="utf-8"))


@pytest.mark.parametrize("requirement", declared(), ids=lambda requirement: requirement.name)
def test_a_lower_bound_is_the_oldest_version_that_the_tests_run(requirement):
    files = map(pinned, ("requirements.txt", "requirements-test.txt", "requirements-colab.txt"))
    name = canonicalize_name(requirement.name)
    tested = [Version(pins[name]) for pins in files if name in pins]
    (bound,) = (Version(x.version) for x in requirement.specifier if x.operator in (">=", "=="))
    assert tested, f"no requirements file pins {name}"
    assert bound == min(tested)


@pytest.mark.parametrize(
    ("target", "installs_tools"),
    [("book", False), ("scoreboard", False), ("test", True), ("pdf", True), ("labs", True), ("setup", True)],
)
def test_only_the_targets_that_need_the_tools_install_them(target, installs_tools):
    dry_run = ["make", "--dry-run", "--always-make", target]
    commands = subprocess.run(dry_run, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "-r requirements.txt" in commands
    assert ("-r requirements-test.txt" in commands) == installs_tools


@pytest.mark.slow
def test_the_chapters_imports_work_without_the_tools():
    tools = set(pinned("requirements-test.txt"))
    owners = {
        module: set(map(canonicalize_name, names)) for module, names in packages_distributions().items()
    }
    hidden = [module for module in owners if owners[module] <= tools]
    assert "faiss" in hidden and tools.isdisjoint(pinned("requirements.txt"))
    cells = [cell for path in ROOT.glob("notebooks/*.ipynb") for cell in nbformat.read(path, 4).cells]
    imports = {line for cell in cells if cell.cell_type == "code" for line in IMPORT.findall(cell.source)}
    script = [
        f"import sys; sys.modules.update(dict.fromkeys({hidden})); sys.path.append('book/_ext')",
        *sorted(imports),
        "import book_downloads, book_links, book_search, book_site, book_slides, book.verdicts.page",
        "from tq.course import DEFAULT_MODEL, load_model; load_model(DEFAULT_MODEL, 'cpu', 'auto')",
        "from tq.experiments.experiment import EXPERIMENTS, find; list(map(find, EXPERIMENTS))",
    ]
    done = subprocess.run([sys.executable, "-c", "\n".join(script)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
