"""What the package's commands share: an error that is the user's to mend is printed as one line."""

import argparse
import sys
from collections.abc import Callable
from typing import NoReturn

import torch

# The cache refuses a model with NotImplementedError.
REFUSALS = (ValueError, OSError, ImportError, NotImplementedError, MemoryError, torch.OutOfMemoryError)


class Parser(argparse.ArgumentParser):
    """It refuses a bad flag in one line too, with no usage above it."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)
        self.add_argument("--traceback", action="store_true", help="show where an error came from")

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`")


def run(
    parser: argparse.ArgumentParser, work: Callable[..., None], arguments: list[str] | None, stopped: str = ""
) -> int:
    """Call `work` with the parsed flags as keywords, and return the exit status."""
    traceback = False
    try:
        flags = vars(parser.parse_args(arguments))
        traceback = flags.pop("traceback")
        work(**flags)
    except KeyboardInterrupt:
        print(stopped or "stopped", file=sys.stderr)
        return 130
    except REFUSALS as error:
        if traceback:
            raise
        print("error:", *(str(error) or type(error).__name__).split(), file=sys.stderr)
        return 1
    return 0
