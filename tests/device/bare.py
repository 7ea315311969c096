"""A Python that has only the packages which `make gpu` may count on."""

import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

PACKAGES = ("torch", "triton", "transformers", "numba", "numpy", "scipy", "matplotlib", "pytest-xdist")


def bare_python(folder):
    """Make an environment of links to those packages and to what they require, and return its interpreter."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    pending, seen = [Requirement(name) for name in PACKAGES], set()
    while pending:
        if (wanted := pending.pop()) in seen:
            continue
        seen.add(wanted)
        package = distribution(wanted.name)
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).is_symlink():
                (site / name).symlink_to(package.locate_file(name))
        for other in map(Requirement, package.requires or ()):
            if not other.marker or any(other.marker.evaluate({"extra": x}) for x in ("", *wanted.extras)):
                pending.append(other)
    return Path(folder, "bin", "python")
