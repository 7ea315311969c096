"""A model for lm-evaluation-harness that answers every request through a method's cache.

The harness's own `hf` model scores a text in one forward pass. That pass is a prompt, which attends exactly
under every method, so it would read no codes. This model prefills first, and scores what follows.
"""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm import tqdm
from transformers import Cache

from tq.experiments.harness.models import pick_device
from tq.experiments.harness.own_methods import source_checksums
from tq.experiments.harness.scoring import compressed_tokens
from tq.experiments.methods import EXACT, FULL, check_methods, make_cache, try_methods
from tq.kv.argument import cache_argument

logger = logging.getLogger(__name__)
# The request's texts (None for a window of a rolling request), its context and its continuation.
Request = tuple[tuple[str, str] | None, list[int], list[int]]
PIECE = 512  # The most tokens in a call after the prompt, which bounds the memory of its logits.


@register_model("tq")
class TurboQuantLM(HFLM):
    """The harness's `hf` model, with a cache. Requests run one at a time, so none is padded.

    Args:
        pretrained: A model's name on the Hub, its folder, or the model itself.
        method: Any name that the experiments' `--methods` takes, such as `"book-3"` or `"kivi-2"`.
        seed: Fixes the method's rotations.
        rolling_prompt: In a task that measures perplexity, the tokens that begin each window as its prompt.
        **options: Those of `hf`, such as `dtype` and `max_length`.
    """

    def __init__(
        self, pretrained: Any, method: str = "", seed: int = 0, rolling_prompt: int = 256, **options: Any
    ) -> None:
        if not method or not isinstance(method, str):
            raise ValueError(f"method must name a cache, as in method=book-3 or method=full, not {method!r}")
        check_methods([method])
        for name, value, least in (("seed", seed, 0), ("rolling_prompt", rolling_prompt, 1)):
            if type(value) is not int or not least <= value < 2**31:
                raise ValueError(f"{name} must be a whole number from {least} to 2**31 - 1, not {value!r}")
        if str(batch_size := options.get("batch_size", 1)) != "1":
            raise ValueError(f"batch_size must be 1, not {batch_size!r}: each request has a cache of its own")
        if options.get("mixed_precision_dtype"):
            raise ValueError("mixed_precision_dtype is not supported: give the model's precision as dtype")
        # Weights in any other format are pickles, which can run code.
        super().__init__(pretrained, **{"device": pick_device(), "use_safetensors": True} | options)
        self.method, self.seed, self.rolling_prompt = method, seed, rolling_prompt
        self.counts = Counter(requests=0, read_codes=0)  # Each window of a rolling request counts as one.
        try_methods(self.model, [method], lambda name: make_cache(self.model, name, seed))

    def _call(self, cache: Cache, ids: Tensor, keep: int) -> Tensor:
        """Send (batch, tokens) -> the first row's logits for the last `keep` tokens."""
        argument = cache_argument(self.model, cache)
        return self.model(ids, use_cache=True, logits_to_keep=keep, **argument).logits[0, -keep:]

    def _count(self, cache: Cache, prompt: int) -> None:
        """Note whether the last query came after the prompt, and read anything compressed."""
        last = cache.get_seq_length() - 1
        has_read = last >= prompt and compressed_tokens(cache, last) > 0
        self.counts.update(requests=1, read_codes=int(has_read))

    @torch.no_grad()
    def _loglikelihood_tokens(
        self, requests: Sequence[Request], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would write it."""
        groups: dict[Any, dict[int, tuple[int, ...]]] = defaultdict(dict)  # Each group shares a prefill.
        for index, (texts, context, continuation) in enumerate(requests):
            prompt, rest = self._split(context, continuation, is_rolling=texts is None)
            # A prompt's own logits are needed where the continuation begins inside it.
            groups[prompt, max(len(continuation) - len(rest), 0)][index] = rest
        answers: dict[int, tuple[float, bool]] = {}
        is_quiet = disable_tqdm or self.rank != 0 or len(groups) == 1
        for (prompt, scored), rests in tqdm(groups.items(), "Prefilling and scoring", disable=is_quiet):
            prefilled = make_cache(self.model, self.method, self.seed)
            first = self._call(prefilled, torch.tensor([prompt], device=self.device), max(scored, 1))[:scored]
            for index, rest in rests.items():
                texts, _, continuation = requests[index]
                cache = prefilled if index == max(rests) else deepcopy(prefilled)
                answers[index] = self._score(cache, first, rest, continuation)
                self._count(cache, len(prompt))
                if texts:
                    self.cache_hook.add_partial("loglikelihood", texts, answers[index])
        return [answers[index] for index in range(len(requests))]

    def _split(
        self, context: list[int], continuation: list[int], is_rolling: bool
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens that the model is given, as a prompt and the rest. It is never given the last."""
        if not 0 < len(continuation) <= self.max_length:
            raise ValueError(
                f"a continuation needs from 1 to max_length={self.max_length} tokens, not {len(continuation)}"
            )
        ids = (*context, *continuation[:-1])
        if (cut := len(ids) - self.max_length) > 0:
            logger.warning("A context lost its first %d tokens, to fit max_length=%d.", cut, self.max_length)
            ids = ids[cut:]
        # The context's last token is held back. Otherwise a one-token continuation would touch no code.
        prompt = self.rolling_prompt if is_rolling else max(len(ids) - len(continuation), 1)
        return ids[:prompt], ids[prompt:]

    def _score(
        self, cache: Cache, first: Tensor, rest: Sequence[int], ending: list[int]
    ) -> tuple[float, bool]:
        """Send `rest`, and score the text's last tokens, `ending`. `first` are the prompt's scored logits."""
        # transformers' QuantizedCache leaves a call's own tokens exact, so it says how many it may be given.
        ids = torch.tensor([rest], device=self.device)
        pieces = ids.split(getattr(cache, "piece", PIECE), dim=1) if rest else ()
        # Each position's logits predict one target. A target of -1 is a token of the context.
        targets = torch.tensor([-1] * (len(first) + len(rest) - len(ending)) + ending, device=self.device)
        total, is_greedy = 0.0, True
        for logits in chain([first], (self._call(cache, x, x.shape[1]) for x in pieces)):
            wanted, targets = targets[: len(logits)], targets[len(logits) :]
            total -= cross_entropy(logits.float(), wanted, ignore_index=-1, reduction="sum").item()
            is_greedy &= bool(((logits.argmax(-1) == wanted) | (wanted < 0)).all())
        return total, is_greedy

    @torch.no_grad()
    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **options: Any) -> Tensor:
        """Prefill all but the context's last token, so that the reply's first token reads codes too."""
        cache, prompt = make_cache(self.model, self.method, self.seed), max(context.shape[1] - 1, 1)
        if context.shape[1] > 1:
            given = self.model.generation_config.to_dict() | options
            rows = max(given.get("num_beams") or 1, given.get("num_return_sequences") or 1)
            self._call(cache, context[:, :-1].expand(rows, -1), 1)
        options |= cache_argument(self.model, cache)
        ids = super()._model_generate(context, max_length, stop, **options)
        self._count(cache, prompt)
        return ids

    def _described(self) -> dict[str, Any]:
        return {"method": self.method, "method_seed": self.seed, "rolling_prompt": self.rolling_prompt}

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Claim the file of `--use_cache`. Its keys are the requests alone, so methods cannot share one."""
        if (saved := cache_hook.dbdict) is not None:
            own = {"model": self.model.name_or_path, "dtype": str(self.model.dtype), "limit": self.max_length}
            claim = json.dumps(self._described() | own | source_checksums([self.method]))
            if claim not in saved and len(saved):
                raise ValueError(
                    f"{saved.filename} holds the answers of another method, seed or model, which would be "
                    f"reported as those of {self.method}: give --use_cache another path"
                )
            saved[claim] = True
        super().set_cache_hook(cache_hook)

    def get_model_info(self) -> dict[str, Any]:
        """What the harness puts under `config` in its results, once all requests are answered."""
        if self.counts["requests"] and not self.counts["read_codes"] and self.method not in (FULL, EXACT):
            logger.warning(
                f"No request read anything compressed, so these scores say nothing of {self.method}. A text "
                "must be longer than the tokens that it keeps exact, and for perplexity than rolling_prompt."
            )
        return super().get_model_info() | self._described() | dict(self.counts)
