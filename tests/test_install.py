"""Installing as a reader does: by a chapter's set-up cell from a git address, or from a source archive.

`make test-colab` shows that a download's set-up cell installs the package, and that the book runs on it.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import nbformat
import pytest

from book._ext.standalone import setup_source

ROOT = Path(__file__).parents[1]

# With no index, pip fails if the package asks for anything that the environment does not already have.
# pip reads the second variable backwards: 0 turns isolation off.
PIP_SETTINGS = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}

CHECK_INSTALLED = """
import sys, tq
from tq.course import recorded, sample_text
assert tq.__file__.startswith(sys.prefix), tq.__file__
assert len(sample_text()) > 10_000
for name in {results}:
    assert recorded(name)
"""


def setup_cell(address):
    cell = nbformat.read(min(ROOT.glob("notebooks/*.ipynb")), as_version=4).cells[0]
    return re.sub(r'(?m)^REPOSITORY = ".*"$', f'REPOSITORY = "{address}"', cell.source) + "\n"


def readme_example():
    """The README's first Python block, then checks that it ran on a complete, installed copy."""
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    assert example and "TurboQuantCache" in example[1]
    return example[1] + CHECK_INSTALLED.format(results=[p.stem for p in ROOT.glob("book/results/*.json")])


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's package, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("tq", "book"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", folder, repository], check=True)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def python(tmp_path):
    """Runs a new environment's Python outside the checkout. Like Colab, it has everything except tq."""
    others = tmp_path / "others"
    others.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.split("-")[0] != "tq":
            (others / entry.name).symlink_to(entry)
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "others.pth").write_text(str(others))

    def run(*arguments):
        command = [tmp_path / "env/bin/python", "-I", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | PIP_SETTINGS, capture_output=True, text=True
        )

    return run


def test_setup_cell_does_nothing_where_tq_is_present(monkeypatch, capsys):
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: pytest.fail("it ran pip"))
    for address in ("", "file:///nowhere"):
        exec(setup_cell(address), {})
    assert capsys.readouterr() == ("", "")


def test_setup_cell_says_what_to_set_when_there_is_no_address(python):
    assert "RuntimeError: Set REPOSITORY, in this cell" in python("-c", setup_cell("")).stderr


def test_setup_cell_gives_the_cause_when_the_address_is_wrong(python, tmp_path):
    address = (tmp_path / "missing").as_uri()
    errors = python("-c", setup_cell(address)).stderr
    assert f"RuntimeError: Could not install the book from {address}" in errors
    assert "git clone" in errors


def test_setup_cell_installs_from_git_and_the_readme_example_runs_with_no_restart(python, repository):
    done = python("-c", setup_cell(repository.as_uri()) + readme_example())
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()


def test_a_downloads_setup_cell_is_silent_beside_its_own_tq_and_warns_of_another(python, tmp_path):
    (tmp_path / "cell.py").write_text(setup_source())
    assert python("cell.py").stdout.startswith("Installing")
    assert python("cell.py").stdout == ""
    (installed,) = tmp_path.glob("env/lib/python*/site-packages/tq")
    (installed / "course/labs/marking.py").write_text("# an older version")
    assert "not the one that this notebook came with" in python("cell.py").stdout


def test_wheel_holds_the_sample_text_and_the_recorded_results_but_no_labs_solution(wheel):
    expected = {f"tq/course/results/{path.name}": path for path in ROOT.glob("book/results/*.*")}
    expected["tq/experiments/data/sample.txt"] = ROOT / "tq/experiments/data/sample.txt"
    with zipfile.ZipFile(wheel) as archive:
        for name, path in expected.items():
            assert archive.read(name) == path.read_bytes()
        assert [name for name in archive.namelist() if b"BEGIN SOLUTION" in archive.read(name)] == []
