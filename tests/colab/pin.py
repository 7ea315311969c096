"""Writes requirements-colab.txt from the list that Colab publishes. To follow its newest list:

git clone --depth 1 https://github.com/googlecolab/backend-info _build/backend-info
.venv/bin/python -m tests.colab.pin _build/backend-info
"""

import argparse
import re
import subprocess
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

ROOT = Path(__file__).parents[2]
# Nothing requires these, but transformers, torch, pandas and the like import them wherever they are.
OPTIONAL = {
    *("accelerate", "bottleneck", "brotli", "cython", "dill", "h2", "librosa", "numexpr", "opt-einsum"),
    *("pandas", "protobuf", "pydot", "scikit-learn", "sentencepiece", "sniffio", "soundfile"),
    *("torchaudio", "torchvision", "xxhash", "zstandard"),
}
# The kernel, the installer that a set-up cell calls, and what runs the tests.
TOOLS = ["ipykernel", "pip", "pytest", "pytest-xdist", "nbval"]
# Colab's torch is built for CUDA 12.8 and PyPI's for CUDA 13, so torch chooses these itself.
CUDA = ("cuda-", "nvidia-")
HEADER = """\
# Written by tests/colab/pin.py from pip-freeze.gpu.txt in googlecolab/backend-info. Do not edit it.
# Commit {commit}
# Python {python}
"""


def versions(text: str) -> dict[str, str]:
    """The version of each package that has a line `name==version`, without a build such as `+cu128`."""
    pins = re.findall(r"^([\w.-]+)==([^\s;+]+)", text, re.MULTILINE)
    return {canonicalize_name(name): version for name, version in pins}


def declared() -> list[Requirement]:
    """What pyproject.toml asks for: to run, for each extra, and to build."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    project = settings["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    return [Requirement(line) for lines in [*lists, settings["build-system"]["requires"]] for line in lines]


def resolve(names: list[str], pins: dict[str, str], python: str) -> list[str]:
    """A line for each of these packages and for all that they require, on any platform."""
    with TemporaryDirectory() as folder:
        constraints = Path(folder, "constraints.txt")
        constraints.write_text("\n".join(f"{name}=={version}" for name, version in pins.items()))
        command = [find_uv_bin(), "pip", "compile", "-", "--constraints", constraints, "--universal"]
        command += ["--python-version", python, "--no-header", "--no-annotate", "--quiet"]
        done = subprocess.run(command, input="\n".join(names), stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.splitlines()


def main(clone: Path) -> None:
    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", "-C", clone, *arguments], text=True).strip()

    listed = versions(git("show", "HEAD:pip-freeze.gpu.txt"))
    pins = {name: version for name, version in listed.items() if not name.startswith(CUDA)}
    (python,) = re.findall(r"^Python (\d+\.\d+)", git("show", "HEAD:os-info-gpu.txt"), re.MULTILINE)
    wanted = {canonicalize_name(requirement.name) for requirement in declared()} | OPTIONAL
    lines = resolve([*sorted(wanted & set(pins)), *TOOLS], pins, python)
    text = HEADER.format(commit=git("log", "-1", "--format=%H of %as"), python=python)
    for title, from_colab in (("At Colab's versions", True), ("Not from Colab's list", False)):
        text += f"\n# {title}\n"
        text += "".join(f"{line}\n" for line in lines if (line.partition("==")[0] in pins) == from_colab)
    (ROOT / "requirements-colab.txt").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clone", type=Path, help="a clone of googlecolab/backend-info")
    main(parser.parse_args().clone)
