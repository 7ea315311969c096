"""Where centring backfires: layers whose attention rests on short keys that are not among the first tokens.

One forward pass gives each layer's exact queries and keys. The keys are then rounded as `book-3` rounds
them, and each layer's attention weights are compared with the true ones.
"""

from typing import Any

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from torch import Tensor

from tq.baselines.exact import Exact
from tq.experiments.experiment import Result
from tq.experiments.harness.table import Table
from tq.experiments.methods import FULL
from tq.experiments.quality.documents import Size
from tq.experiments.quality.experiment import Quality
from tq.experiments.style import BLUE, GREEN, VERMILION, source_label
from tq.kv.argument import cache_argument
from tq.kv.cache import TurboQuantCache
from tq.kv.centring import Centred
from tq.kv.method import fit
from tq.kv.recipe import BOOK, Recipe
from tq.kv.rope import Rope, find_rope
from tq.kv.scoring import Scoring
from tq.trellis import TrellisQuantizer

RECIPE = BOOK["book-3"]
WAYS = {"never": BLUE, "always": GREEN, "if shorter": VERMILION}  # These say when a key is centred.


def examine(query: Tensor, keys: Tensor, rope: Rope | None, prompt: int, seed: int = 0) -> dict[str, Any]:
    """One layer's scaled queries and its keys, (heads, tokens, dim) -> what queries past the prompt meet.

    A stray sink is a key that centring lengthens and that the recipe does not keep exact.
    """
    positions = torch.arange(keys.shape[1])
    now, group = positions[prompt:, None], len(query) // len(keys)
    coded = (positions >= RECIPE.sinks) & (positions <= now - RECIPE.window)
    quantizer = TrellisQuantizer(keys.shape[2], 3, seed, scale="unbiased")
    centring = Centred(quantizer, rope)
    mean = centring.mean_at(
        fit(centring, keys[None, :, :prompt], positions[:prompt])["prompt_mean"], positions
    )[0]
    length, centred_length = keys.norm(dim=-1), (keys - mean).norm(dim=-1)
    lengthened = centred_length > length

    def scores(k: Tensor) -> Tensor:
        return query[:, prompt:] @ k.repeat_interleave(group, 0).mT

    exact = scores(keys).masked_fill(positions > now, -1e9)
    true, kl = exact.log_softmax(-1), {}
    weights = true.exp()
    plain, centred = (quantizer.decode(quantizer.encode(keys - shift)) + shift for shift in (0 * mean, mean))
    for way, k in zip(
        WAYS, (plain, centred, torch.where(lengthened[..., None], plain, centred)), strict=True
    ):
        kl[way] = (weights * (true - torch.where(coded, scores(k), exact).log_softmax(-1))).sum(-1).mean(-1)
    on_strays = (weights * coded).mean(1) * lengthened.repeat_interleave(group, 0)
    favourite = int(weights.mean((0, 1)).argmax())
    return {
        "on_first": weights[..., : RECIPE.sinks].sum(-1).mean().item(),
        "on_strays": on_strays.sum(-1).mean().item(),
        "strays": lengthened[:, RECIPE.sinks :].float().mean().item(),
        "favourite": favourite,
        "favourite_lengths": [x[:, favourite].mean().item() for x in (length, centred_length)],
        "median_lengths": [x.median().item() for x in (length, centred_length)],
        "kl": {way: by_head.mean().item() for way, by_head in kl.items()},
        "heads_harmed": (kl["always"] > kl["never"]).float().mean().item(),
    }


class StraySinks(Quality):
    """On the first 512 tokens of the quality experiment's text, at every scale but the smoke test's."""

    sizes = Quality.sizes | dict.fromkeys(("small", "other", "paper"), Size(1, 512))

    @classmethod
    def defaults(cls, scale: str) -> dict[str, Any]:
        return {
            k: x for k, x in super().defaults(scale).items() if k not in ("methods", "seeds", "documents")
        }

    def examples(self) -> list[Any]:
        return [self.Example(0, FULL)]

    @torch.no_grad()
    def compute(self, example: Any) -> Any:
        (model, tokenizer), (ids, prompt), found = self.loaded, self.documents[0], []

        def watch(keys: Tensor, query: Tensor, scoring: Scoring, layer: int) -> Tensor:
            """An `evict` function that keeps every token. The prompt that it sees is the whole text."""
            scaled, rope = query[0].float().cpu() * scoring.scaling, find_rope(model, layer)
            found.append(examine(scaled, keys[0].float().cpu(), rope, prompt, self.settings.seed))
            return torch.arange(keys.shape[2], device=keys.device).expand(keys.shape[:3])

        cache = cache_argument(model, TurboQuantCache(model, Recipe(Exact, Exact, evict=watch), "torch"))
        model(ids[None, :-1].to(model.device), use_cache=True, logits_to_keep=1, **cache)
        return [row | {"token": tokenizer.decode(ids[row["favourite"]])} for row in found]

    def summarise(self, computed: dict[Any, Any]) -> dict[str, Any]:
        """`examine`'s findings by layer, with the text of the token that gets the most attention."""
        return {
            "tokens": self.size.length,
            "prompt": self.size.prompt,
            "layers": next(iter(computed.values())),
        }

    @classmethod
    def figures(cls, *results: Result) -> dict[str, Figure]:
        """A column for each model: where its attention rests, and how far 3-bit keys move it."""
        figure, axes = plt.subplots(
            2, len(results), figsize=(7.5, 4.6), sharex="col", sharey="row", squeeze=False
        )
        for (top, bottom), result in zip(axes.T, results, strict=True):
            layers = result["summary"]["layers"]
            strays, first = ([row[key] for row in layers] for key in ("on_strays", "on_first"))
            top.bar(range(len(layers)), strays, color=VERMILION, label="on stray sinks")
            top.bar(range(len(layers)), first, bottom=strays, color="0.75", label="on the first 4 tokens")
            top.set(title=source_label(result), ylim=(0, 1))
            for (way, shade), marker in zip(WAYS.items(), "os.", strict=True):
                kl = [row["kl"][way] for row in layers]
                bottom.plot(kl, marker=marker, ms=4, color=shade, label=f"centred {way}")
            bottom.set_xlabel("layer")
        for axis, label in zip(axes[:, 0], ("share of attention", "KL of the weights (nats)"), strict=True):
            axis.set_ylabel(label)
        for axis in (axes[0, 0], axes[1, -1]):
            axis.legend(loc="upper right", fontsize=8)
        return {"stray-sinks": figure}

    @classmethod
    def tables(cls, *results: Result) -> dict[str, Table]:
        header = ["Model", "Layer", "Most read token", "On stray sinks", *(f"KL, centred {x}" for x in WAYS)]
        rows = [
            [
                source_label(result),
                index,
                f"{row['token']!r} at {row['favourite']}",
                f"{row['on_strays']:.0%}",
            ]
            + [f"{row['kl'][way]:.4f}" for way in WAYS]
            for result in results
            for index, row in enumerate(result["summary"]["layers"])
        ]
        return {"stray-sinks": Table(header, rows)}

    def upgrade_example(self, name: str, value: Any) -> tuple[Any, Any]:
        return self.Example(0, FULL), value

    @classmethod
    def upgrade_summary(cls, result: Result) -> dict[str, Any]:
        return result["summary"]
