"""The two kinds of file in the cache: one that is downloaded, and one that is made from downloads."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub.utils import logging
from tqdm import tqdm


@dataclass(frozen=True)
class Hub:
    """A file at one commit of a repository on the Hugging Face Hub."""

    repository: str
    revision: str
    name: str
    kind: str = "dataset"

    @property
    def url(self) -> str:
        return huggingface_hub.hf_hub_url(
            self.repository, self.name, repo_type=self.kind, revision=self.revision
        )

    def download(self, folder: Path) -> Path:
        """Save the file somewhere under `folder`. A connection that drops goes on from where it was."""
        # The client would log two lines at each retry, and so bury the one that says what to do.
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            path = huggingface_hub.hf_hub_download(
                self.repository, self.name, repo_type=self.kind, revision=self.revision, local_dir=folder
            )
        finally:
            logging.set_verbosity(verbosity)
        return Path(path)


@dataclass(frozen=True)
class Web:
    """A file at an address."""

    url: str

    def download(self, folder: Path) -> Path:
        """Save the file under `folder`, always from its first byte."""
        import pooch  # Only a download needs it.

        # Pooch fills in the total. Its own bar would stay open after a failure, on the error's line.
        with tqdm(total=1, unit="B", unit_scale=True, leave=False) as bar:
            pooch.HTTPDownloader(progressbar=bar, chunk_size=2**16)(self.url, folder / "file", None)
        return folder / "file"


def github(repository: str, commit: str, name: str) -> Web:
    """A file at one commit of a repository on GitHub."""
    return Web(f"https://raw.githubusercontent.com/{repository}/{commit}/{quote(name)}")


@dataclass(frozen=True)
class Download:
    """A file as its source has it. `path` is its place in the cache, and `size` is in bytes."""

    path: str
    sha256: str
    size: int
    source: Hub | Web


@dataclass(frozen=True)
class Made:
    """A file that `convert` makes from the paths of `inputs`. `sha256` is that of the file in our records.

    `confirmed` is False if the conversion could not be tried on the real inputs. Another checksum is then
    a warning and not an error.
    """

    path: str
    sha256: str
    inputs: tuple[Download, ...]
    convert: Callable[..., bytes]
    confirmed: bool = True


File = Download | Made


@dataclass(frozen=True)
class DataSet:
    """Files that share a credit and a licence."""

    title: str
    licence: str
    files: tuple[File, ...]
