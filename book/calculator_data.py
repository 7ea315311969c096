"""`python -m book.calculator_data`: write what the site's calculator knows, all of it from `tq.plan`."""

import json
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from tq.kv.names import EXACT, FULL, as_recipe
from tq.plan import Planner
from tq.plan.costs import POSITION_BYTES, costs
from tq.plan.outline import AttentionLayer
from tq.plan.report import FORMATS

MODELS = tomllib.loads(Path(__file__).with_name("calculator_models.toml").read_text(encoding="utf-8"))
# It is a script and not JSON, since a page that is opened from disk may not fetch a file.
TARGET = Path(__file__).parent / "_static/calculator-data.js"
DIMENSIONS = (64, 80, 96, 128, 256)
DTYPE = torch.bfloat16


@cache
def planner(name: str) -> Planner:
    return Planner(AutoConfig.for_model(**MODELS[name]), DTYPE)


def shape(name: str) -> dict[str, int]:
    """A model as the page's fields describe it. The unpacking fails for one that they cannot describe."""
    model = planner(name)
    ((heads, dimension),) = {(layer.heads, width) for layer in model.layers for width in layer.widths}
    windows = [layer.sliding_window for layer in model.layers if layer.sliding_window]
    (window,) = set(windows) or {0}
    if model.recurrent_bytes or dimension not in DIMENSIONS:
        raise ValueError(f"{name} has recurrent layers, or a head dimension that is not in DIMENSIONS")
    return {
        "parameters": model.parameters,
        "full": len(model.layers) - len(windows),
        "sliding": len(windows),
        "window": window,
        "heads": heads,
        "dimension": dimension,
        "limit": model.context_limit,
    }


def format_costs(name: str) -> dict[str, Any]:
    """A format's exact tokens, and one head's costs at each dimension that the format accepts."""
    recipe, by_dimension = as_recipe(EXACT if name == FULL else name), {}
    if recipe.window_bits:
        raise ValueError(f"the page counts the window in the model's type, which {name} does not use")
    for dimension in DIMENSIONS:
        try:
            found = costs(recipe, AttentionLayer(1, (dimension, dimension), None, True), DTYPE)
        except (ValueError, NotImplementedError):
            continue
        by_dimension[dimension] = [list(cost) for cost in found]
    return {"sinks": recipe.sinks, "window": recipe.window, "costs": by_dimension}


def script() -> str:
    def lines(table: dict[str, Any]) -> str:
        return "".join(f"    {json.dumps(name)}: {json.dumps(row)},\n" for name, row in table.items())

    return (
        "// Written by `python -m book.calculator_data`. A cost is a `Cost` of tq/plan/costs.py.\n"
        "const CALCULATOR_DATA = {\n"
        f"  positionBytes: {POSITION_BYTES},\n"
        f"  dimensions: {list(DIMENSIONS)},\n"
        f"  models: {{\n{lines({name: shape(name) for name in MODELS})}  }},\n"
        f"  formats: {{\n{lines({name: format_costs(name) for name in FORMATS})}  }},\n"
        "};\n"
    )


if __name__ == "__main__":
    TARGET.write_text(script(), encoding="utf-8")
