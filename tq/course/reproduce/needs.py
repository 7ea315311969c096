"""What a run needs before it starts: downloads, time, and packages of the `experiments` extra."""

import importlib
import re
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm import tqdm

from tq.experiments.experiment import find
from tq.experiments.fetch import sources
from tq.experiments.harness.memory import footprint
from tq.experiments.harness.models import DEFAULT_MODEL
from tq.experiments.harness.settings import Settings
from tq.experiments.search.indexes import LIBRARIES
from tq.experiments.speed.plan import plan_for

# Replacing one of these would need a restart, or would lose the build that suits Colab's GPU.
KEPT = ("torch", "triton", "numpy", "scipy", "numba", "transformers", "huggingface_hub", "matplotlib")
READERS = {"graphrag": "pyarrow", "dbpedia-1536": "pyarrow", "dbpedia-3072": "pyarrow", "glove-200": "h5py"}
OWN_FILES = {".parquet": "pyarrow", ".hdf5": "h5py"}


def _data_sets(experiment: str, settings: Settings) -> tuple[str, ...]:
    return sources.NEEDS.get(settings.scale, {}).get(experiment, ())


def _size(count: int) -> str:
    return re.sub(r"(?=[kMG]?B)", " ", tqdm.format_sizeof(count, "B"), count=1)


def data(experiment: str, settings: Settings) -> str:
    """The data sets that the run fetches unless they are in the cache, with their sizes and licences."""
    if settings.data:
        return "Your own"
    lines = []
    for data_set in (sources.DATA_SETS[name] for name in _data_sets(experiment, settings)):
        downloads = {
            x for file in data_set.files for x in (file.inputs if isinstance(file, Made) else [file])
        }
        size = _size(sum(download.size for download in downloads))
        lines.append(f"{size}: {data_set.title}. Licence: {data_set.licence}.")
    return " ".join(lines) or "None"


def model(experiment: str, settings: Settings) -> str:
    """The model that the run downloads. Its size comes from its config, which is a few kilobytes."""
    name = settings.model
    if experiment == "speed" and not plan_for(settings.scale, settings.device).random_model:
        name = name or DEFAULT_MODEL
    if experiment == "recall":  # Its model embeds sentences, which only `small` and a reader's text have.
        return f"{name}, to embed any text" if settings.scale == "small" or settings.data else "None"
    if not name or Path(name).is_dir():
        return "None"
    sizes = footprint(replace(settings, scale="small", model=name, dtype="bfloat16"))
    return (
        f"{name}, about {_size(sizes.planner.weight_bytes)} in 16 bits"
        if sizes
        else f"{name}, of unknown size"
    )


def duration(experiment: str, settings: Settings) -> str:
    """How long the whole run should take. No run at `gpu` or `paper` has been timed."""
    if settings.scale == "smoke":
        return "Under a minute, after any download"
    if experiment == "speed":
        return "An estimated 10 minutes" if settings.device != "cpu" else "Under an hour on two cores"
    if settings.scale == "small":
        return ("Hours" if experiment in ("needle", "longbench") else "Under an hour") + " on two CPU cores"
    if experiment == "longbench" and not settings.rows:
        return "An estimated day or more, since it takes every row"
    if experiment == "recall":
        return "Some hours by our estimate, since faiss and turbovec work on the CPU"
    if settings.scale == "gpu":
        return "An estimated hour on a T4 with the default settings. A larger card is given more to do"
    return f"Hours by our estimate. It needs: {find(experiment)(replace(settings, methods=())).needs()}"


def packages(experiment: str, settings: Settings) -> list[str]:
    """The packages of the `experiments` extra that the run imports."""
    methods = set(settings.methods)
    wanted = [READERS.get(name) for name in _data_sets(experiment, settings)]
    wanted += [OWN_FILES.get(settings.data.suffix.lower())] if settings.data else []
    wanted += [LIBRARIES[name].package for name in settings.methods if name in LIBRARIES]
    wanted += ["optimum-quanto"] if "quanto-4" in methods else []
    wanted += ["rouge", "rapidfuzz"] if experiment == "longbench" else []
    if experiment == "speed" and plan_for(settings.scale, settings.device).quantized:
        wanted += ["hqq", "optimum-quanto"]
    return sorted({name for name in wanted if name})


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def missing(experiment: str, settings: Settings) -> list[str]:
    """Those packages that are not installed, each with the bound that tq states for it."""
    stated = [line.partition(";")[0].strip() for line in metadata.requires("tq") or ()]
    bounds = {re.split(r"[<>=]", line)[0]: line for line in stated}
    return [bounds[name] for name in packages(experiment, settings) if not _version(name)]


def install(requirements: list[str]) -> None:
    """Install them. pip fails where it would otherwise replace a package in `KEPT`."""
    with TemporaryDirectory() as folder:
        pins = Path(folder, "constraints.txt")
        pins.write_text("".join(f"{name}=={_version(name)}\n" for name in KEPT if _version(name)))
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--constraint", str(pins), *requirements]
        done = subprocess.run(pip, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Could not install {', '.join(requirements)}:\n{done.stderr}")
    importlib.invalidate_caches()
