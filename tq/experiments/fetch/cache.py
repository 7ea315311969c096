"""The cache folder: laid out as a data folder, and holding only files whose checksums have been checked."""

import hashlib
import os
import shutil
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from tq.experiments.fetch import sources
from tq.experiments.fetch.files import Download, File, Made
from tq.experiments.harness.store import write_atomically


def folder() -> Path:
    """The folder that TQ_CACHE names, or else tq's place in the user's cache."""
    import pooch

    return Path(os.environ.get("TQ_CACHE") or pooch.os_cache("tq")).expanduser().absolute()


def fetch(pattern: str) -> list[Path]:
    """The table's files that match, as "books/*.txt", sorted. Those missing or damaged are fetched first."""
    paths = []
    for name, data_set in sources.DATA_SETS.items():
        files = [file for file in data_set.files if fnmatchcase(file.path, pattern)]
        if not all(map(_is_whole, files)):
            fetch_from(name, files)
        paths += [folder() / file.path for file in files]
    if not paths:
        raise FileNotFoundError(f"no source is pinned for {pattern}: give --data a folder that holds it")
    return sorted(paths)


def fetch_from(name: str, files: Sequence[File]) -> None:
    """Show a data set's licence, and get those of `files` that the cache lacks."""
    data_set = sources.DATA_SETS[name]
    _say(f"{name}: {data_set.title}. Licence: {data_set.licence}.")
    if all(map(_is_whole, files)):  # A full cache may then be read-only.
        return
    folder().mkdir(parents=True, exist_ok=True)
    # Under a launcher every process comes here. One downloads, and the others wait and then find the files.
    with FileLock(folder() / ".lock"):
        for file in files:
            _get(file)


def _get(file: File) -> Path:
    path = folder() / file.path
    if not _is_whole(file):
        if path.exists():
            _say(f"{path} does not have its pinned checksum, and will be replaced")
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file, Download):
            _download(file, path)
        else:
            _make(file, path)
    return path


def _download(file: Download, path: Path) -> None:
    # The file takes its place only once it is checked, so a kill at any moment leaves nothing that is read.
    staging, url = folder() / ".partial" / file.sha256[:16], file.source.url
    staging.mkdir(parents=True, exist_ok=True)
    _say(f"downloading {tqdm.format_sizeof(file.size, 'B')} from {url}")
    try:
        arrived = file.source.download(staging)
    except Exception as error:  # The clients raise their HTTP libraries' errors, which vary by version.
        raise OSError(
            f"could not download {url}. Repeat the command to go on, or get that file elsewhere and save it "
            f"as {path}. The cause: {error}"
        ) from error
    if (found := _sha256(arrived)) == file.sha256:
        arrived.replace(path)
    shutil.rmtree(staging)
    if found != file.sha256:
        raise OSError(
            f"{url} arrived with SHA-256 {found}, not the pinned {file.sha256}, and was deleted. Repeat the "
            "command. If that happens again, the source has changed or something on the way alters it"
        )


def _make(file: Made, path: Path) -> None:
    content = file.convert(*map(_get, file.inputs))
    if (found := hashlib.sha256(content).hexdigest()) != file.sha256:
        problem = f"{file.path} came out with SHA-256 {found}, where the book's records used {file.sha256}"
        if file.confirmed:
            raise ValueError(f"{problem}. Its downloads are whole, so the fault is in tq's conversion")
        _say(f"warning: {problem}. A run on it will have another data checksum, and may score differently")
    write_atomically(path, content)
    for used in file.inputs:
        if used.path.startswith(sources.TEMPORARY):
            (folder() / used.path).unlink()


def _is_whole(file: File) -> bool:
    path = folder() / file.path
    if not path.is_file():
        return False
    status = path.stat()
    return _remembered_sha256(path, (status.st_ino, status.st_size, status.st_ctime_ns)) == file.sha256


@lru_cache(maxsize=256)
def _remembered_sha256(path: Path, version: tuple[int, ...]) -> str:
    """A run asks for its files several times, and some take seconds to read. `version` changes with them."""
    return _sha256(path)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
