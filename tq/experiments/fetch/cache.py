"""The cache folder: laid out as a data folder, and holding only files whose checksums have been checked."""

import hashlib
import shutil
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import logging
from tqdm import tqdm

from tq.experiments.experiment import EXPERIMENTS
from tq.experiments.fetch import conversions
from tq.experiments.fetch.sources import DATA_SETS, FILES, NEEDS, File
from tq.experiments.harness.store import write_atomically
from tq.files import cache_folder, cache_lock


def fetch(pattern: str) -> list[Path]:
    """The table's files that match, as "books/*.txt", sorted. Those missing or damaged are fetched first."""
    found = []
    for name, data_set in DATA_SETS.items():
        paths = [path for path in data_set.files if fnmatchcase(path, pattern)]
        if not all(map(_is_whole, paths)):
            _fetch_from(name, paths)
        found += [cache_folder() / path for path in paths]
    if not found:
        raise FileNotFoundError(f"no source is pinned for {pattern}: give --data a folder that holds it")
    return sorted(found)


def fill(names: Sequence[str], scale: str) -> Path:
    """Fetch those data sets, and those that the named experiments read. Return the cache folder."""
    wanted: list[str] = []
    for name in names or EXPERIMENTS:
        if name not in DATA_SETS and name not in EXPERIMENTS:
            raise ValueError(
                f"there is nothing named {name!r} to fetch: give an experiment, "
                f"or one of {', '.join(DATA_SETS)}"
            )
        wanted += [name] if name in DATA_SETS else NEEDS[scale].get(name, ())
    for name in dict.fromkeys(wanted):
        _fetch_from(name, DATA_SETS[name].files)
    return cache_folder()


def _fetch_from(name: str, paths: Sequence[str]) -> None:
    """Show a data set's licence, and get those of its `paths` that the cache lacks."""
    print(f"{name}: {DATA_SETS[name].title}. Licence: {DATA_SETS[name].licence}.", file=sys.stderr)
    if all(map(_is_whole, paths)):  # A full cache may then be read-only.
        return
    # Under a launcher every process comes here. One downloads, and the others wait and then find the files.
    with cache_lock(".lock"):
        for path in paths:
            _get(path)


def _get(path: str) -> Path:
    file, target = FILES[path], cache_folder() / path
    if not _is_whole(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        (_make if file.inputs else _download)(file, target)
    return target


def _download(file: File, target: Path) -> None:
    import pooch  # An experiment that reads no data runs without it.

    url, staging = address(file), cache_folder() / ".partial"
    try:
        arrived = pooch.retrieve(url, file.sha256, target.name, staging, downloader=partial(_transfer, file))
        Path(arrived).replace(target)
    except Exception as error:  # The clients raise their HTTP libraries' errors, which vary by version.
        raise OSError(
            f"could not download {url}. Repeat the command to go on, or get that file elsewhere and save it "
            f"as {target}. The cause: {error}"
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)  # With it goes whatever a killed process left there.


def address(file: File) -> str:
    """Where a download comes from. For the Hub that depends on HF_ENDPOINT."""
    return huggingface_hub.hf_hub_url(**file.hub) if file.hub else file.url


def _transfer(file: File, url: str, output: str, _: object) -> None:
    """Pooch's downloader. The Hub's own client knows the user's token, and resumes a dropped connection."""
    import pooch

    Path(output).unlink()  # Only its owner could read the file that pooch has made, and a cache is shared.
    if not file.hub:
        # Pooch's own bar would stay open after a failure, on the error's line.
        with tqdm(total=file.size, unit="B", unit_scale=True, leave=False) as bar:
            return pooch.HTTPDownloader(progressbar=bar, chunk_size=2**16)(url, output, None)
    # The client would log two lines at each retry, and so bury the one that says what to do.
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        arrived = huggingface_hub.hf_hub_download(**file.hub, local_dir=Path(output).parent / "hub")
        Path(arrived).replace(output)
    finally:
        logging.set_verbosity(verbosity)


def _make(file: File, target: Path) -> None:
    content = getattr(conversions, file.convert)(*file.arguments, *map(_get, file.inputs))
    if (found := hashlib.sha256(content).hexdigest()) != file.sha256:
        problem = f"{target.name} came out with SHA-256 {found}, where the book's records used {file.sha256}"
        if file.confirmed:
            raise ValueError(f"{problem}. Its downloads are whole, so the fault is in tq's conversion")
        effect = "A run on it will have another data checksum, and may score differently"
        print(f"warning: {problem}. {effect}", file=sys.stderr)
    write_atomically(target, content)
    for path in file.inputs:
        if path.startswith("downloads/"):  # Nothing else is made from these.
            (cache_folder() / path).unlink()


def _is_whole(path: str) -> bool:
    if not (target := cache_folder() / path).is_file():
        return False
    status = target.stat()
    return _sha256(target, (status.st_ino, status.st_size, status.st_ctime_ns)) == FILES[path].sha256


@lru_cache(maxsize=256)
def _sha256(path: Path, version: tuple[int, ...]) -> str:
    """A run asks for its files several times, and some take seconds to read. `version` changes with them."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
