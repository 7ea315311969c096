"""Sets of vectors for the experiments on distortion and search: the user's files, and the paper's sets.

Finding a set's files is kept apart from reading them, so that a run can take their checksum first:

    files = dbpedia_files(1536, 101_000, settings.data)  # or glove_files(data), or locate(data, pattern)
    base, queries = split(read_vectors(files, 101_000), 1_000, rng)
"""

from pathlib import Path

import numpy as np

from tq.experiments.data.files import as_vectors, held_or_fetched, read_jsonl, read_npy
from tq.experiments.experiment import optional

DBPEDIA = "vectors/dbpedia-entities-openai3-text-embedding-3-large-{dim}-1M"
DBPEDIA_SHARDS = {1536: 26, 3072: 63}


def dbpedia_files(dim: int, rows: int, data: Path | None = None) -> list[Path]:
    """The first shards of DBpedia's embeddings that hold `rows` rows, from --data or else the cache."""
    if data and data.is_file():
        return [data]
    parquet, folder, shards = optional("pyarrow.parquet"), DBPEDIA.format(dim=dim), DBPEDIA_SHARDS[dim]
    files = []
    for shard in range(shards):
        files.append(held_or_fetched(data, f"{folder}/data/train-{shard:05}-of-{shards:05}.parquet"))
        try:
            rows -= parquet.read_metadata(files[-1]).num_rows
        except ValueError as error:
            raise ValueError(f"{files[-1]} is not a whole Parquet file: {error}") from None
        if rows <= 0:
            break
    return files


def glove_files(data: Path | None = None) -> list[Path]:
    """GloVe-200's one file, from --data or else the cache. `read_hdf5` has its queries."""
    if data and data.is_file():
        return [data]
    optional("h5py")
    return [held_or_fetched(data, "vectors/glove-200-angular.hdf5")]


def read_hdf5(path: Path, part: str = "train") -> np.ndarray:
    """The vectors ("train") or queries ("test") of a file from ann-benchmarks -> (rows, dim) float32."""
    h5py = optional("h5py")
    try:
        with h5py.File(path, "r") as file:
            if not isinstance(file.get(part), h5py.Dataset):
                raise ValueError(f"{path} holds no array {part!r}, only {', '.join(file)}")
            return as_vectors(file[part], path)
    except OSError as error:
        raise OSError(f"{path} is not a whole HDF5 file: {error}") from None


def _read_parquet(path: Path) -> np.ndarray:
    parquet = optional("pyarrow.parquet")
    try:
        names = [name for name in parquet.read_schema(path).names if name.endswith("embedding")]
    except ValueError as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from None
    # The set of width 3,072 also carries an older model's embeddings.
    names = [name for name in names if name.startswith("text-embedding-3-large")] or names
    if len(names) != 1:
        raise ValueError(f'{path} must have one column whose name ends in "embedding", not {len(names)}')
    rows = parquet.read_table(path, columns=names).column(0).to_numpy()
    return _stack(dict(enumerate(rows)), path, "row")


def _read_lines(path: Path) -> np.ndarray:
    rows = read_jsonl(path, {"embedding": list})
    return _stack({line: row["embedding"] for line, row in rows.items()}, path, "line")


def _stack(rows: dict[int, object], path: Path, counted: str) -> np.ndarray:
    vectors: list[np.ndarray] = []
    for number, row in rows.items():
        try:
            vector = np.asarray(row)
            if vector.ndim != 1 or vector.dtype.kind not in "fiu" or not np.isfinite(vector).all():
                raise ValueError
        except ValueError:  # NumPy's own, for nested lists of unequal length, too
            raise ValueError(f"{path}, {counted} {number}: not a list of finite numbers") from None
        if vectors and len(vector) != len(vectors[0]):
            raise ValueError(f"{path}, {counted} {number}: {len(vector)} numbers, not {len(vectors[0])}")
        vectors.append(vector)
    return as_vectors(np.array(vectors), path)


_READERS = {".npy": read_npy, ".jsonl": _read_lines, ".parquet": _read_parquet, ".hdf5": read_hdf5}


def read_vectors(files: list[Path], rows: int | None = None) -> np.ndarray:
    """The files' vectors one after another, or the first `rows` of them -> (rows, dim) float32.

    A vector of zeros is refused, because these experiments compare directions.
    """
    parts: list[np.ndarray] = []
    for path in files:
        if path.suffix.lower() not in _READERS:
            raise ValueError(f"{path}: vectors must be in a file that ends in {', '.join(_READERS)}")
        parts.append(_READERS[path.suffix.lower()](path)[:rows])
        if not (nonzero := parts[-1].any(axis=1)).all():
            raise ValueError(f"{path}, row {nonzero.argmin()}: a vector of zeros has no direction")
        if parts[-1].shape[1] != parts[0].shape[1]:
            raise ValueError(f"{path} has width {parts[-1].shape[1]}, but {files[0]} {parts[0].shape[1]}")
    return parts[0] if len(parts) == 1 else np.concatenate(parts)[:rows]


def unit(vectors: np.ndarray) -> np.ndarray:
    """(rows, dim) -> the same directions at length 1, float32."""
    # Summed in float64, where no float32 overflows or vanishes when it is squared.
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    if not norms.all():
        raise ValueError("a vector of zeros has no direction")
    return np.divide(vectors, norms[:, None], out=np.empty(vectors.shape, np.float32))


def split(
    vectors: np.ndarray, queries: int, rng: np.random.Generator, base: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Shuffle, and set queries aside -> unit vectors to store (all others, or `base`), and unit queries."""
    if not 0 < queries < len(vectors):
        raise ValueError(f"{len(vectors)} vectors are too few to set {queries} aside as queries")
    order = rng.permutation(len(vectors))
    return unit(vectors[order[queries:][:base]]), unit(vectors[order[:queries]])
