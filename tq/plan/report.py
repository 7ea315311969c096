"""The command's answer: the model, its weights, and a row for each format."""

from collections import Counter
from functools import partial
from math import inf
from textwrap import fill

from tq.kv.names import FULL, as_recipe, fitted_budget
from tq.plan.planner import Planner
from tq.plan.sizes import Size, format_size

# The command and the site's calculator show these unless they are asked for others.
FORMATS = (
    *("full", "fp8", "q8_0", "q4_0", "kivi-4", "kivi-2", "polarquant", "mse-8", "mse-4", "mse-3", "mse-2"),
    *("paper-3.5", "paper-2.5", "turbo4", "turbo3", "book-4", "book-3", "book-2"),
    *("compact-4", "compact-3", "fast-3", "fitted-3"),
)
LEFT_OUT = (
    "The bits count scales, exact tokens and statistics. Left out: activations, which a long prompt makes "
    "large; the framework's and the driver's own memory; and the sixteenth or so that a TurboQuantCache "
    "reserves to grow into. A format that fits is not thereby accurate enough."
)


def report(
    name: str,
    planner: Planner,
    methods: list[str],
    memory: Size,
    tokens: int,
    batch: int,
    weights: int | None,
) -> str:
    """Whether `batch` sequences of `tokens` each fit in `memory`, beside these `weights` or the model's."""
    size, limit = partial(format_size, binary=memory.binary), planner.context_limit
    free, dtype = memory.nbytes - (weights or planner.weight_bytes), str(planner.dtype).removeprefix("torch.")
    counted = f"{size(planner.weight_bytes)}: {planner.parameters:,} parameters in {dtype}"
    room = f", which leaves {size(free)} for the cache"
    room = room if free >= 0 else f". The weights alone do not fit: they need {size(-free)} more"
    known = f"the model's limit is {limit:,}" if limit else "the config states no limit"
    width = max(map(len, ["Format", *methods]))
    lines = [
        f"Model    {name} ({type(planner.model).__name__})",
        "Layers   " + "\n         ".join(_layers(planner, memory.binary)),
        "Weights  " + (f"{size(weights)}, as given; the model computes in {dtype}" if weights else counted),
        f"Memory   {size(memory.nbytes)} ({format_size(memory.nbytes, not memory.binary)}){room}",
        f"Context  {batch:,} sequence{'s' * (batch > 1)} of {tokens:,} tokens; {known}\n",
        f"{'Format':{width}}  Bits per coordinate  {'Cache':>12}  Fits  Longest context",
    ]
    for method in methods:
        try:
            cache, left = batch * planner.nbytes(tokens, method), free - planner.shared_bytes(method)
            longest = planner.longest(max(left, 0) // batch, method, limit=limit)
            reach = "any" if longest == inf else f"{longest:,}" if longest else "none"
            row = f"{planner.bits_per_value(tokens, method):19.2f}  {size(cache):>12}  "
            row += f"{'yes' if cache <= left else 'no':4}  {reach:>15}"
            row += " (the model's limit)" * (longest == limit)
        except (ValueError, NotImplementedError) as error:  # This format does not suit this model.
            row = f"refused: {error}"
        lines.append(f"{method:{width}}  {row}")

    notes = []
    if limit and tokens > limit:
        notes.append(f"{tokens:,} tokens are more than the model's limit, whatever fits in memory.")
    if getattr(planner.model.config, "quantization_config", None) and not weights:
        notes.append(
            "This checkpoint is quantized, but its config does not tell its size, so the weights above "
            "are counted unquantized. Give the size of its weight files as --weights."
        )
    if shared := max(map(planner.shared_bytes, methods)):
        notes.append(
            f"A fitted recipe also needs up to {size(shared)} for its profile and tables, whatever "
            "the batch. The last two columns allow for that."
        )
    if any(as_recipe(x).evict for x in methods if x != FULL and not fitted_budget(x)):
        notes.append("A method that evicts is counted on one prompt. It keeps every token that follows.")
    return "\n\n".join(["\n".join(lines), *(fill(note, 100) for note in (*notes, LEFT_OUT))])


def _layers(planner: Planner, binary: bool) -> list[str]:
    """A line for each kind of layer."""
    kinds = Counter(
        f"{layer.heads} key-value heads of dimension "
        + " and ".join(map(str, dict.fromkeys(layer.widths)))
        + (f" and a sliding window of {layer.sliding_window:,}" if layer.sliding_window else "")
        + ("" if layer.packable else ", never packed")
        for layer in planner.layers
    )
    lines = [f"{count} with {kind}" for kind, count in kinds.items()]
    if state := planner.recurrent_bytes:
        lines.append(
            f"recurrent ones with {format_size(state, binary)} of state a sequence, counted in the cache"
        )
    return lines
