"""The package's files: safetensors, with a format version and a checksum in the header."""

import hashlib
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FilePath = str | os.PathLike[str]


def cache_folder() -> Path:
    """Where downloads and profiles are kept: the folder that TQ_CACHE names, or one in the user's cache."""
    usual = {
        "darwin": Path("~/Library/Caches/tq"),
        "win32": Path(os.environ.get("LOCALAPPDATA", "~"), "tq/tq/Cache"),
    }.get(sys.platform, Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tq"))
    return Path(os.environ.get("TQ_CACHE") or usual).expanduser().absolute()


def write(
    path: FilePath, kind: str, version: str, header: dict[str, str], tensors: dict[str, Tensor]
) -> None:
    """Save a `kind` of thing. If that is interrupted, a file that was already there stays whole."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"cannot save {path}: it is a folder")
    header = {f"tq_{kind}": version, **header}
    tensors = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    with TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        partial = Path(folder, kind)
        try:
            save_file(tensors, partial, header | {"sha256": _checksum(header, tensors)})
        except SafetensorError as error:  # A full disk, for example.
            raise OSError(f"cannot save {path}: {error}") from None
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)


def read(path: FilePath, kind: str, *versions: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The header and the tensors, on the CPU, of a file that `write` made in one of these formats."""
    a_kind = f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, and {a_kind} is one file")
    try:
        with safe_open(path, "pt") as file:
            header, names = file.metadata() or {}, file.keys()
            if (stated := header.get(f"tq_{kind}")) is None:
                raise ValueError(f"{path} is not {a_kind}: it states no format version")
            if stated not in versions:
                known = " and ".join(versions)
                raise ValueError(f"{path} has format {stated}, but this tq reads {known}: update tq")
            # The copies are ours to write on, whatever becomes of the file.
            with torch.inference_mode(False):
                tensors = {name: file.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or truncated, or is not {a_kind}: {error}") from None
    if "sha256" in header and header.pop("sha256") != _checksum(header, tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    return header, tensors


def _checksum(header: dict[str, str], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, x in sorted(tensors.items()):
        digest.update(json.dumps([name, str(x.dtype), list(x.shape)]).encode())
        if x.numel():
            digest.update(x.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
