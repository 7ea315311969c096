"""For a method that must compute attention itself. Any other is simpler as a `tq.Recipe`.

A `Layer` takes the place of the cache's history and its attention. The steps, the checks of the input and the
undo are `TurboQuantCache`'s.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tq.backends import Backend
from tq.baselines.snapkv import most_attended
from tq.kv.attention import grouped_matmul
from tq.kv.cache import TurboQuantCache
from tq.kv.layer import PackedLayer
from tq.kv.recipe import Recipe
from tq.kv.scoring import Scoring

__all__ = [
    *("OBSERVED", "BaselineCache", "CodedLayer", "EvictingLayer", "Layer"),
    *("attend", "causal", "check_share", "mean_budget", "weights"),
]


def causal(queries: int, tokens: int, device: torch.device) -> Tensor:
    """(queries, tokens): what each query may see, when the queries are the last tokens."""
    return torch.ones(queries, tokens, dtype=torch.bool, device=device).tril(tokens - queries)


def attend(query: Tensor, keys: Tensor, values: Tensor, scaling: float) -> Tensor:
    """Causal attention of the last tokens' queries -> (batch, query heads, queries, dim)."""
    mask = causal(query.shape[2], keys.shape[2], query.device)
    return scaled_dot_product_attention(
        query.to(keys.dtype), keys, values, mask, scale=scaling, enable_gqa=True
    )


def weights(query: Tensor, keys: Tensor, scaling: float) -> Tensor:
    """The same attention's weights -> (batch, heads, group, queries, tokens) float32."""
    scoring = Scoring(scaling, causal(query.shape[2], keys.shape[2], query.device))
    scores = scoring.scores(grouped_matmul(query.float(), keys.float().mT))
    return scores.softmax(-1).unflatten(1, (keys.shape[1], -1))


class Layer(PackedLayer):
    """One attention layer. All its storage is in `held`, batch first, and is replaced, never overwritten."""

    is_croppable = False

    def __init__(self) -> None:
        super().__init__(Recipe(), Backend("torch", torch.device("cpu")))

    @abstractmethod
    def begin(self, query: Tensor, keys: Tensor, values: Tensor, scaling: float) -> None:
        """Store the prompt, (batch, heads, tokens, dim)."""

    @abstractmethod
    def extend(self, query: Tensor, keys: Tensor, values: Tensor, scaling: float) -> Tensor:
        """Store later tokens and answer their queries -> (batch, query heads, queries, dim)."""

    def append(self, **parts: Tensor) -> None:
        """Add to the named tensors along the token axis. `cat` copies, so no view keeps a prompt alive."""
        self.held: dict[str, Tensor] = self.held | {
            name: torch.cat([self.held.get(name, part[:, :, :0]), part], 2) for name, part in parts.items()
        }

    def reset(self) -> None:
        super().reset()
        self.held, self.length = {}, 0

    def prepare(self, keys: Tensor, values: Tensor) -> bool:
        self.check_signature(keys, values)
        return True

    def store(
        self, keys: Tensor, values: Tensor, query: Tensor | None = None, scoring: Scoring | None = None
    ) -> Any:
        if query is None or scoring is None:
            raise NotImplementedError(f"{type(self).__name__} cannot store tokens without their queries")
        mask = scoring.mask
        if not scoring.is_plain or (
            mask is not None and (mask != causal(query.shape[2], mask.shape[3], mask.device)).any()
        ):
            raise NotImplementedError(f"{type(self).__name__} supports no padding, and only causal attention")
        self.held, output = dict(self.held), query  # The undo keeps the old dict, and a prompt has no output.
        if self.length:
            output = self.extend(query, keys, values, scoring.scaling)
        else:
            self.begin(query, keys, values, scoring.scaling)
        self.length, self.is_initialized = self.length + keys.shape[2], True
        return output

    def attend(self, query: Tensor, history: Any, scoring: Scoring) -> Tensor:
        return history.to(query.dtype).transpose(1, 2).contiguous()  # `store` returned the output itself.

    def get_seq_length(self) -> int:
        return self.length

    def check_crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise NotImplementedError(f"{type(self).__name__} does not support crop, or assisted decoding")

    def crop(self, tokens_to_remove: int) -> None:
        self.check_crop(tokens_to_remove)

    def usage(self) -> tuple[int, int, int]:
        if not self.length:
            return 0, 0, 0
        batch, heads, widths = self.signature[:3]
        held = sum(x.untyped_storage().nbytes() for x in self.held.values())
        return held, 0, batch * heads * self.length * sum(widths)

    def map_sequences(self, function: Callable[[Tensor], Tensor]) -> None:
        self.held = {name: function(x) for name, x in self.held.items()}
        if self.held:
            self.signature = (len(next(iter(self.held.values()))), *self.signature[1:])


class CodedLayer(Layer):
    """Every vector is encoded alone, on arrival, and every query after the prompt reads codes only."""

    def __init__(self, encode: Callable[[Tensor], Tensor], decode: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.encode, self.decode = encode, decode

    def begin(self, query: Tensor, keys: Tensor, values: Tensor, scaling: float) -> None:
        self.append(keys=self.encode(keys), values=self.encode(values))

    def extend(self, query: Tensor, keys: Tensor, values: Tensor, scaling: float) -> Tensor:
        self.append(keys=self.encode(keys), values=self.encode(values))
        return attend(query, self.decode(self.held["keys"]), self.decode(self.held["values"]), scaling)


class EvictingLayer(CodedLayer):
    """Keeps the prompt's last 32 tokens, the `budget(tokens)` they attend to most, and all later ones."""

    def __init__(self, budget: Callable[[int], int]) -> None:
        super().__init__(lambda x: x, lambda x: x)
        self.budget = budget

    def begin(self, query: Tensor, keys: Tensor, values: Tensor, scaling: float) -> None:
        kept = most_attended(query, keys, Scoring(scaling), self.budget(keys.shape[2]))[..., None]
        self.append(keys=keys.take_along_dim(kept, 2), values=values.take_along_dim(kept, 2))


class BaselineCache(TurboQuantCache):
    """A cache of `make_layer(index, layers)`. As in any `TurboQuantCache`, the prompt attends exactly."""

    def __init__(self, model: Any, make_layer: Callable[[int, int], Layer]) -> None:
        self._layer_maker = make_layer
        super().__init__(model, backend="torch")
        del self._layer_maker  # It may hold on to the model, which a copy of the cache must not.

    def _make_layer(self, model: Any, index: int, layers: int, sliding_window: int | None) -> PackedLayer:
        if sliding_window is not None:
            raise NotImplementedError(
                f"{type(self).__name__} does not support the sliding-window layers of {type(model).__name__}"
            )
        layer = self._layer_maker(index, layers)
        layer.index = index
        return layer

    def __repr__(self) -> str:
        return f"{type(self).__name__}(tokens={self.get_seq_length()}, nbytes={self.nbytes})"
