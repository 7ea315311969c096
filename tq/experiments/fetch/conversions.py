"""Turning downloads into the files that the experiments read. Each gives the same bytes on any machine.

An archive is never extracted: one member is read by its name, so nothing in it can choose a path.
"""

import re
import zipfile
from collections.abc import Sequence
from io import BytesIO
from itertools import islice
from pathlib import Path

import numpy as np

from tq.experiments.experiment import optional

_NOVEL = re.compile(
    r"\*\*\* START OF .*\n\s*(?:Produced by .*\n)?(?P<text>(?s:.*?))\nEnd of (?:the )?Project Gutenberg"
)


def member(name: str, archive: Path) -> bytes:
    """One file of a zip archive."""
    with zipfile.ZipFile(archive) as opened:
        return opened.read(name)


def novel(path: Path) -> bytes:
    """A Project Gutenberg text without the project's header and footer, its lines ending in "\\n"."""
    if not (found := _NOVEL.search(path.read_text(encoding="utf-8-sig"))):
        raise ValueError(f"{path} lacks Project Gutenberg's opening and closing lines")
    return (found["text"].strip() + "\n").encode()


def glove(name: str, rows: int, archive: Path) -> bytes:
    """The first rows of a GloVe text file in an archive, without their words, as a float16 .npy file."""
    with zipfile.ZipFile(archive) as opened, opened.open(name) as lines:
        vectors = np.array([np.array(line.split(b" ")[1:], np.float32) for line in islice(lines, rows)])
    # The recorded file is stored column by column, and its checksum depends on that.
    return _npy(vectors.astype("<f2", order="F"))


def distinct_embeddings(columns: Sequence[Sequence[str]], *tables: Path) -> bytes:
    """Each Parquet table's columns of unit vectors, less near repeats, as a float32 .npy file."""
    parquet, rows = optional("pyarrow.parquet"), []
    for table, names in zip(tables, columns, strict=True):
        for name in names:
            rows += parquet.read_table(table, columns=[name])[name].to_pylist()
    vectors = np.array(rows, "<f4")
    # In float64, rounding cannot move a pair across the threshold on another machine.
    wide = vectors.astype(np.float64)
    repeats = np.tril(wide @ wide.T, -1).max(axis=1) > 0.995
    return _npy(vectors[~repeats])


def _npy(array: np.ndarray) -> bytes:
    np.save(buffer := BytesIO(), array, allow_pickle=False)
    return buffer.getvalue()
