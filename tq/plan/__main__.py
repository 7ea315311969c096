"""The command: python -m tq plan MODEL --memory 24GB. `python -m tq.plan` is the same."""

import argparse
import json
import sys
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

from tq.command import Parser, run
from tq.kv.names import FULL, as_recipe, fitted_budget
from tq.plan.outline import quiet
from tq.plan.planner import LIMIT, Planner
from tq.plan.report import FORMATS, report
from tq.plan.sizes import parse_size

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
TOKENS = 32_768  # This is the context for a model whose config states no limit.


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= LIMIT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^40")
    return int(text)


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


def _plan(
    model: str,
    memory: str,
    weights: str | None,
    tokens: int | None,
    batch: int,
    dtype: str,
    methods: list[str],
) -> None:
    size, weight_bytes = parse_size(memory), parse_size(weights).nbytes if weights else None
    if not (methods := list(dict.fromkeys(" ".join(methods).replace(",", " ").split()))):
        raise ValueError("--methods names no method")
    for method in methods:
        if method != FULL and not fitted_budget(method):
            as_recipe(method)  # A misspelt name is refused before anything is downloaded.
    config = load_config(model)
    stated = config.dtype or config.get_text_config(decoder=True).dtype
    try:
        planner = Planner(config, DTYPES.get(dtype, stated if stated in DTYPES.values() else torch.float32))
    except NotImplementedError as error:
        raise NotImplementedError(f"cannot plan for {model}: {error}") from error
    except Exception as error:  # A model's constructor may raise anything at sizes that make no sense.
        raise ValueError(f"{model} describes no model that can be built: {error!r}") from error
    print(
        report(model, planner, methods, size, tokens or planner.context_limit or TOKENS, batch, weight_bytes)
    )


def main(arguments: list[str] | None = None) -> int:
    """Run the command and return its exit status."""
    parser = Parser(
        "python -m tq plan", description="Say what fits in memory: a model's weights and its cache."
    )
    add = parser.add_argument
    add(
        "model", metavar="MODEL", help="a name on the Hub, a folder or a config.json; only the config is read"
    )
    add("--memory", required=True, metavar="SIZE", help="such as 24GB (10^9) or 24GiB (2^30)")
    add("--tokens", type=_count, metavar="N", help="each sequence's context; by default the model's limit")
    add("--batch", type=_count, default=1, metavar="N", help="how many sequences are held at once")
    add("--dtype", choices=DTYPES, help="the model's precision; by default its config's, or else float32")
    add("--weights", metavar="SIZE", help="the weights' size, for a quantized checkpoint")
    add("--methods", nargs="+", default=[*FORMATS, "snapkv"], help="such as fp8,q8_0/q4_0,mse-3+sinks=4")
    return run(parser, _plan, arguments)


if __name__ == "__main__":
    sys.exit(main())
