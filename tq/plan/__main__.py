"""The command: python -m tq.plan MODEL --memory 24GB."""

import argparse
import json
import sys
from pathlib import Path
from typing import NoReturn

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

from tq.kv.names import FULL, as_recipe, fitted_budget
from tq.plan.outline import quiet
from tq.plan.planner import LIMIT, Planner
from tq.plan.report import FORMATS, Report
from tq.plan.sizes import Size, parse_size

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
TOKENS = 32_768  # This is the context for a model whose config states no limit.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)  # It is then printed as one line, as every other refusal is.


def _size(text: str) -> Size:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= LIMIT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^40")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m tq.plan",
        description="Say what fits in memory: a model's weights, and its KV cache in each format.",
        epilog="Only the model's config is downloaded, and no code that comes with a model is run.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name on the Hub, its folder, or its config.json")
    add("--memory", type=_size, required=True, metavar="SIZE", help="such as 24GB (10^9) or 24GiB (2^30)")
    add(
        "--tokens",
        type=_count,
        metavar="N",
        help="each sequence's context; by default the model's limit",
    )
    add("--batch", type=_count, default=1, metavar="N", help="how many sequences are held at once")
    add("--dtype", choices=DTYPES, help="the model's precision; by default its config's, or else float32")
    add("--weights", type=_size, metavar="SIZE", help="the weights' size, for a quantized checkpoint")
    add(
        "--methods",
        nargs="+",
        default=[*FORMATS, "snapkv"],
        metavar="METHOD",
        help="such as fp8, q8_0/q4_0, fast-3 or mse-3+sinks=4+window=32; separated by commas or spaces",
    )
    add("--traceback", action="store_true", help="show where an error came from")
    return parser


@quiet()
def load_config(model: str) -> PreTrainedConfig:
    """The config of a Hub name, a folder or a JSON file. No other file is read or downloaded."""
    path = Path(model)
    if path.is_file() and path.suffix != ".json":
        raise ValueError(f"{model} is not a config: give a config.json, or the folder that holds it")
    if path.is_dir() and not (path / "config.json").is_file():
        raise FileNotFoundError(f"the folder {path} has no config.json")
    if not path.exists() and (path.is_absolute() or path.suffix == ".json" or model.startswith(".")):
        raise FileNotFoundError(f"there is no file or folder {model}")
    try:
        file = path / "config.json" if path.is_dir() else path
        # Given bytes, `json` skips a byte-order mark, which transformers does not.
        found = json.loads(file.read_bytes()) if path.exists() else PreTrainedConfig.get_config_dict(model)[0]
        if (kind := found.get("model_type")) in CONFIG_MAPPING:
            return CONFIG_MAPPING[kind].from_dict(found)
    except Exception as error:  # Missing, damaged and unusual configs raise errors that share no class.
        if path.exists() or not isinstance(error, OSError):
            raise ValueError(f"{model} is not a model's config: {error}") from error
        raise OSError(
            f"{model!r} is no folder, and the Hub gave no config for it. Check the name and the connection. "
            "For a gated model, accept its licence and run `hf auth login`, or give its config.json"
        ) from error
    if kind is None:
        raise ValueError(f"{model} is not a model's config: it has no model_type")
    raise NotImplementedError(
        f"this version of transformers has no model of type {kind!r}, and a model's own code is never run"
    )


def _plan(flags: argparse.Namespace) -> str:
    methods = list(dict.fromkeys(" ".join(flags.methods).replace(",", " ").split()))
    if not methods:
        raise ValueError("--methods names no method")
    for method in methods:
        if method != FULL and not fitted_budget(method):
            as_recipe(method)  # A misspelt name is refused before anything is downloaded.
    config = load_config(flags.model)
    stated = config.dtype or config.get_text_config(decoder=True).dtype
    dtype = DTYPES.get(flags.dtype, stated if stated in DTYPES.values() else torch.float32)
    try:
        planner = Planner(config, dtype)
    except NotImplementedError as error:
        raise NotImplementedError(f"cannot plan for {flags.model}: {error}") from error
    except Exception as error:  # A model's constructor may raise anything at sizes that make no sense.
        raise ValueError(f"{flags.model} describes no model that can be built: {error!r}") from error
    tokens, weights = flags.tokens or planner.context_limit or TOKENS, flags.weights and flags.weights.nbytes
    return Report(planner, flags.memory, tokens, flags.batch, weights).text(flags.model, methods)


def main(arguments: list[str] | None = None) -> int:
    """Run the command and return its exit status."""
    flags = None
    try:
        flags = _parser().parse_args(arguments)
        print(_plan(flags))
    except (ValueError, OSError, NotImplementedError) as error:
        if flags and flags.traceback:
            raise
        print("error:", *str(error).split(), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
