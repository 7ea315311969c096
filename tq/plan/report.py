"""The command's answer: the model, its weights, and a row for each format."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from textwrap import fill

from tq.kv.names import FULL, as_recipe, fitted_budget
from tq.plan.planner import Planner
from tq.plan.sizes import Size, format_size

# The command and the site's calculator show these unless they are asked for others.
FORMATS = (
    *("full", "fp8", "q8_0", "q4_0", "kivi-4", "kivi-2", "polarquant", "mse-8", "mse-4", "mse-3", "mse-2"),
    *("paper-3.5", "paper-2.5", "turbo4", "turbo3", "book-4", "book-3", "book-2"),
    *("compact-4", "compact-3", "fitted-3"),
)
LEFT_OUT = (
    "The bits count scales, exact tokens and statistics. Left out: activations, which a long prompt makes "
    "large; the framework's and the driver's own memory; and the sixteenth or so that a TurboQuantCache "
    "reserves to grow into. A format that fits is not thereby accurate enough."
)


@dataclass
class Report:
    """Whether `batch` sequences of `tokens` each fit in `memory`, beside `given_weights` or the model's."""

    planner: Planner
    memory: Size
    tokens: int
    batch: int = 1
    given_weights: int | None = None

    def __post_init__(self) -> None:
        self.weights = self.given_weights or self.planner.weight_bytes
        self.free = self.memory.nbytes - self.weights

    def text(self, name: str, methods: Sequence[str]) -> str:
        planner, limit = self.planner, self.planner.context_limit
        sequences = "1 sequence" if self.batch == 1 else f"{self.batch:,} sequences"
        known = f"the model's limit is {limit:,}" if limit else "the config states no limit"
        facts = {
            "Model": f"{name} ({type(planner.model).__name__})",
            "Layers": self._layers(),
            "Weights": self._weights(),
            "Memory": self._memory(),
            "Context": f"{sequences} of {self.tokens:,} tokens; {known}",
        }
        head = "\n".join(f"{label:9}{fact}" for label, fact in facts.items())
        notes = (fill(note, 100) for note in self._notes(methods))
        return "\n\n".join([head, self._table(methods), *notes])

    def _size(self, nbytes: int) -> str:
        return format_size(nbytes, self.memory.binary)

    def _layers(self) -> str:
        kinds = Counter(
            f"{layer.heads} key-value heads of dimension "
            + " and ".join(map(str, dict.fromkeys(layer.widths)))
            + (f" and a sliding window of {layer.sliding_window:,}" if layer.sliding_window else "")
            + ("" if layer.packable else ", never packed")
            for layer in self.planner.layers
        )
        parts = [f"{count} with {kind}" for kind, count in kinds.items()]
        if state := self.planner.recurrent_bytes:
            parts.append(f"recurrent ones with {self._size(state)} of state a sequence, counted in the cache")
        return ("\n" + 9 * " ").join(parts)

    def _weights(self) -> str:
        dtype = str(self.planner.dtype).removeprefix("torch.")
        if self.given_weights:
            return f"{self._size(self.weights)}, as given; the model computes in {dtype}"
        return f"{self._size(self.weights)}: {self.planner.parameters:,} parameters in {dtype}"

    def _memory(self) -> str:
        nbytes, binary = self.memory
        both = f"{self._size(nbytes)} ({format_size(nbytes, not binary)})"
        if self.free < 0:
            return f"{both}. The weights alone do not fit: they need {self._size(-self.free)} more"
        return f"{both}, which leaves {self._size(self.free)} for the cache"

    def _table(self, methods: Sequence[str]) -> str:
        width = max(map(len, ["Format", *methods]))
        rows = [f"{'Format':{width}}  Bits per coordinate  {'Cache':>12}  Fits  Longest context"]
        for method in methods:
            try:
                rows.append(f"{method:{width}}  {self._row(method)}")
            except (ValueError, NotImplementedError) as error:  # This format does not suit this model.
                rows.append(f"{method:{width}}  refused: {error}")
        return "\n".join(rows)

    def _row(self, method: str) -> str:
        planner, limit = self.planner, self.planner.context_limit
        bits = planner.bits_per_value(self.tokens, method)
        cache = self.batch * planner.nbytes(self.tokens, method)
        free = self.free - planner.shared_bytes(method)
        longest = planner.longest(max(free, 0) // self.batch, method, limit=limit)
        reach = "any" if longest == inf else f"{longest:,}" if longest else "none"
        capped = " (the model's limit)" if longest == limit else ""
        fits = "yes" if cache <= free else "no"
        return f"{bits:19.2f}  {self._size(cache):>12}  {fits:4}  {reach:>15}{capped}"

    def _notes(self, methods: Sequence[str]) -> list[str]:
        notes, limit = [], self.planner.context_limit
        if limit and self.tokens > limit:
            notes.append(f"{self.tokens:,} tokens are more than the model's limit, whatever fits in memory.")
        if getattr(self.planner.model.config, "quantization_config", None) and not self.given_weights:
            notes.append(
                "This checkpoint is quantized, but its config does not tell its size, so the weights above "
                "are counted unquantized. Give the size of its weight files as --weights."
            )
        if shared := max(map(self.planner.shared_bytes, methods)):
            notes.append(
                f"A fitted recipe also needs up to {self._size(shared)} for its profile and tables, whatever "
                "the batch. The last two columns allow for that."
            )
        if any(as_recipe(x).evict for x in methods if x != FULL and not fitted_budget(x)):
            notes.append("A method that evicts is counted on one prompt. It keeps every token that follows.")
        return [*notes, LEFT_OUT]
