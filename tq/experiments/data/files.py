"""Finding and reading an experiment's files: text, JSON Lines and .npy files. Nothing is ever unpickled."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any

import numpy as np

from tq.experiments.data.sample import sample_text
from tq.experiments.fetch.cache import fetch

MAX_TEXT_BYTES = 2**30
MAX_ARRAY_BYTES = 2**34


def locate(data: Path | None, pattern: str) -> list[Path]:
    """The user's own file if --data is one, else the files that match, as "books/*.txt".

    They are the data folder's, or with no --data the cache's, which fetches what it lacks.
    """
    if data is None:
        return fetch(pattern)
    if not (files := [data] if data.is_file() else sorted(data.glob(pattern))):
        raise FileNotFoundError(f"{data} holds no {pattern}: leave out --data to have it fetched")
    return files


def held_or_fetched(data: Path | None, name: str) -> Path:
    """The data folder's file of that name if it has one, and otherwise the cache's."""
    return data / name if data and (data / name).is_file() else fetch(name)[0]


def _decode(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 30} GiB: give a part of it")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8") from None


def read_text(path: Path) -> str:
    """A UTF-8 file's text, without a byte-order mark or final blank lines, every line ending in "\\n"."""
    if not (text := _decode(path).rstrip()):
        raise ValueError(f"{path} holds no text")
    return text + "\n"


def read_prose(files: list[Path]) -> str:
    """The files' text, or the book's sample text if there are none."""
    return "\n".join(map(read_text, files)) or sample_text()


def read_jsonl(path: Path, fields: Mapping[str, type | UnionType]) -> dict[int, dict[str, Any]]:
    """A JSON Lines file's objects by line number. Each must have `fields`, as {"answers": list}.

    A field whose type allows None, as `list | None`, may be absent, and is then None.
    """
    rows = {}
    for number, line in enumerate(_decode(path).split("\n"), 1):  # splitlines would also split at U+2028
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(line)
            if re.search(r"\\u[dD][89a-fA-F]", line):  # JSON can spell half an emoji, which is not text.
                json.dumps(row, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise ValueError(f"{where}: {half} is half of a character. Remove it, or add the rest") from None
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise ValueError(f"{where}: not JSON ({cause}). Each line must be one whole object") from None
        if not isinstance(row, dict):
            raise ValueError(f"{where}: expected a JSON object, not {type(row).__name__}")
        for field, kind in fields.items():
            if not isinstance(row.get(field), kind):
                found = f"is {type(row[field]).__name__}" if field in row else "is missing"
                raise ValueError(f"{where}: {field!r} {found}, and must be {getattr(kind, '__name__', kind)}")
            row.setdefault(field, None)
        rows[number] = row
    if not rows:
        raise ValueError(f"{path} holds no rows")
    return rows


def read_npy(path: Path) -> np.ndarray:
    """A matrix saved by `numpy.save`, one vector a row -> (rows, dim) float32, all finite."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy file of numbers, as numpy.save writes: {error}"
        ) from None
    return as_vectors(array, path)


def as_vectors(array: Any, path: Path) -> np.ndarray:
    """An array, which may still be on disk, checked -> (rows, dim) float32. Errors count rows from 0."""
    if array.ndim != 2 or array.dtype.kind not in "fiu" or array.shape[0] < 1 or array.shape[1] < 2:
        raise ValueError(
            f"{path} must hold real numbers of shape (rows, dim), with dim at least 2, "
            f"not {array.dtype} of shape {array.shape}"
        )
    if 4 * array.size > MAX_ARRAY_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_ARRAY_BYTES >> 30} GiB: give a part of it")
    with np.errstate(over="ignore"):
        vectors = np.array(array, dtype=np.float32, order="C")
    if not (finite := np.isfinite(vectors).all(axis=1)).all():
        raise ValueError(f"{path}, row {finite.argmin()}: NaN, infinity or a number too large for float32")
    return vectors
