"""Compiling a kernel to a C function, which Numba keeps on disk until the source changes."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from numba import cfunc, types
from numba.core.caching import FunctionCache

from tq.scales import SCALES


def source_digest(folder: Path = Path(__file__).parent) -> int:
    """A number that changes with any file in this package, and with the numbering of the scales.

    Numba notices an edit only to the file of the function that it compiles, not to those that it calls.
    But it also keys its cache on the values that a function closes over, so each closes over this number.
    """
    source = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    return int.from_bytes(hashlib.sha256(source + repr(SCALES).encode()).digest()[:7])


def c_function(function: Callable[[Any], None]) -> Any:
    """Compile `function` as `void function(void *)`, or load it from Numba's cache."""
    try:
        return cfunc(types.void(types.voidptr), cache=True, error_model="numpy")(function)
    except (EOFError, UnpicklingError) as error:  # Numba never repairs such a file, so say where it is.
        folder = FunctionCache(function).cache_path
        raise OSError(f"Numba's cache is damaged: delete the .nbi and .nbc files in {folder}") from error
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
        raise OSError("Numba's cache is read-only: set NUMBA_CACHE_DIR to a folder that is not") from error
