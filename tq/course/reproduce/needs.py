"""What a run needs before it starts: downloads, and packages of the `experiments` extra."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from tq.experiments.fetch.sources import DATA_SETS, FILES, NEEDS, downloads
from tq.experiments.harness.memory import footprint
from tq.experiments.harness.models import DEFAULT_MODEL
from tq.experiments.harness.settings import Settings
from tq.experiments.search.indexes import LIBRARIES

# Replacing one of these would need a restart, or would lose the build that suits Colab's GPU.
KEPT = ("torch", "triton", "numpy", "scipy", "numba", "transformers", "huggingface_hub", "matplotlib")
# A package -> the experiments, methods, data sets and kinds of file that import it.
NEEDED_BY = {
    "h5py": {"glove-200", ".hdf5"},
    "optimum-quanto": {"quanto-4"},
    "pyarrow": {"graphrag", "dbpedia-1536", "dbpedia-3072", ".parquet"},
    "rapidfuzz": {"longbench"},
    "rouge": {"longbench"},
}


def data(experiment: str, settings: Settings) -> str:
    """The data sets that the run fetches unless they are in the cache, with their sizes and licences."""
    lines = []
    for name in NEEDS.get(settings.scale, {}).get(experiment, ()):
        size, (title, licence, _) = sum(FILES[path].size for path in downloads(name)), DATA_SETS[name]
        lines.append(f"{max(size / 1e6, 1):,.0f} MB: {title}. Licence: {licence}.")
    return "Your own" if settings.data else " ".join(lines) or "None"


def model(experiment: str, settings: Settings) -> str:
    """The model that the run downloads. Its size comes from its config, which is a few kilobytes."""
    times_a_real_one = (experiment, settings.device) == ("speed", "cpu") and settings.scale != "smoke"
    name = settings.model or DEFAULT_MODEL * times_a_real_one
    has_no_text = experiment == "recall" and settings.scale != "small" and not settings.data
    if not name or has_no_text or name.startswith("random-") or Path(name).is_dir():
        return "None"
    sizes = footprint(Settings("small", name, dtype="bfloat16"))
    return name + (f", {sizes.planner.weight_bytes / 1e9:.1f} GB in 16 bits" if sizes else "")


def missing(experiment: str, settings: Settings) -> list[str]:
    """The packages that the run imports and that are not installed."""
    words = {experiment, *settings.methods, *NEEDS.get(settings.scale, {}).get(experiment, ())}
    words |= {settings.data.suffix.lower()} if settings.data else set()
    wanted = {package for package, users in NEEDED_BY.items() if words & users}
    wanted |= {LIBRARIES[method].package for method in words & LIBRARIES.keys()}
    return sorted(package for package in wanted if not any(metadata.distributions(name=package)))


def install(packages: list[str]) -> None:
    """Install them. pip fails where it would otherwise replace a package in `KEPT`."""
    pins = [f"{name}=={x.version}\n" for name in KEPT for x in list(metadata.distributions(name=name))[:1]]
    with TemporaryDirectory() as folder:
        (path := Path(folder, "constraints.txt")).write_text("".join(pins))
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--constraint", str(path), *packages]
        if (done := subprocess.run(pip, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"Could not install {', '.join(packages)}:\n{done.stderr}")
