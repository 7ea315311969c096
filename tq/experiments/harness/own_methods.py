"""Finding a reader's own method, which `--methods` names as `module:name`."""

import ast
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from tq.experiments.harness.origin import checksum
from tq.kv.method import Method, maker_arguments
from tq.kv.recipe import Recipe

# What a constructor is told, if it asks, where there is no model to take these facts from.
FACTS: dict[str, Any] = {"layer": 0, "heads": 1, "dtype": torch.float32, "rope": None}


def is_own(name: str) -> bool:
    """Whether the name is of the form `module:name`. No built-in name has a colon."""
    return ":" in name


def import_own(name: str) -> Any:
    """The object that `module:name` stands for. The module is looked for in the working folder first."""
    module_name, _, attribute = name.partition(":")
    if not attribute.isidentifier() or not all(module_name.split(".")):
        raise ValueError(f"method {name!r} is not of the form module:name, such as mine:Mine for mine.py")
    # `python -m` does this by itself, but a script in another folder that calls `run` does not.
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    invalidate_caches()  # The file may have been written since this process started.
    try:
        module = import_module(module_name)
    except (Exception, SystemExit) as error:  # Importing runs the reader's code, which may raise anything.
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            hint = ". Leave out the .py" if module_name.endswith(".py") else ""
            raise ValueError(
                f"method {name!r}: there is no module {module_name!r} in {folder} or on Python's path{hint}"
            ) from error
        raise ValueError(f"method {name!r}: importing {module_name} raised {_describe(error)}") from error
    if not hasattr(module, attribute):
        where = getattr(module, "__file__", None) or module_name
        raise ValueError(f"method {name!r}: {where} defines no {attribute!r}")
    return getattr(module, attribute)


def own_recipe(name: str) -> Recipe:
    """The `Recipe` that `module:name` stands for, or one in which its method stores keys and values."""
    if isinstance(own := import_own(name), Recipe):
        return own
    check_maker(name, own)
    return Recipe(own, own)


def construct(maker: Callable[..., Method], dim: int, seed: int, **facts: Any) -> Method:
    """Call a class or function as the cache does: with `dim`, `seed` and the facts that it asks for."""
    arguments = maker_arguments(maker, dim, seed, **FACTS | facts)
    return maker(*arguments.args, **arguments.kwargs)


def check_maker(name: str, maker: Any, **facts: Any) -> None:
    """Refuse what is plainly not a method, before the width of the vectors is known."""
    wanted = "a class or function that makes, from (dim, seed), an object with encode and decode"
    try:
        maker_arguments(maker, 128, 0, **FACTS | facts)
    except (TypeError, ValueError) as error:
        reason = str(error) if callable(maker) else f"it is of type {type(maker).__name__}"
        raise ValueError(f"{name!r} is not a method ({reason}): give {wanted}") from error
    try:
        method = construct(maker, 128, 0, **facts)
    except Exception:  # It may refuse only this width. It is tried again once the real one is known.
        return
    if missing := [part for part in ("encode", "decode") if not callable(getattr(method, part, None))]:
        raise ValueError(f"{name!r} is not a method (it has no {' or '.join(missing)}): give {wanted}")


@contextmanager
def naming_failures(name: str, work: str) -> Iterator[None]:
    """Turn whatever a method raises into the kind of error that the command prints as one line."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The method may be the reader's code, which may raise anything.
        raise ValueError(f"method {name!r} cannot {work}: {_describe(error)}") from error


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _imported(module: str, file: Path, folders: list[Path]) -> Iterator[tuple[str, Path]]:
    """The modules in these folders, other than tq's, that a file's import statements name."""
    package = module.split(".")[: None if file.stem == "__init__" else -1]
    for node in ast.walk(ast.parse(file.read_bytes())):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            above = (
                package[: len(package) + 1 - node.level]
                if isinstance(node, ast.ImportFrom) and node.level
                else []
            )
            parts = [*above, *f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")]
            for name in accumulate(parts, "{}.{}".format) if parts[0] != "tq" else ():
                places = (
                    x / f"{name.replace('.', '/')}{end}" for x in folders for end in (".py", "/__init__.py")
                )
                yield from ((name, place) for place in places if place.is_file())


def source_checksums(methods: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of the file of each imported module that these methods name, to notice an edit.

    The modules that they import count too, if they lie in the working folder or beside the named one.
    """
    found = {}
    for module in re.findall(r"([^\s/:]+):", " ".join(methods)):
        file = getattr(sys.modules.get(module), "__file__", None)
        if not (file and Path(file).is_file()):
            continue
        root = Path(file).parents[module.count(".") + (Path(file).stem == "__init__")]
        folders, pending = [Path.cwd()] + [root] * (root.name != "site-packages"), [(module, Path(file))]
        for name, path in pending:
            if (key := f"checksum of the module {name}") not in found and (digest := checksum([path])):
                found[key] = digest["sha256"]
                pending += _imported(name, path, folders) if path.suffix == ".py" else []
    return found
