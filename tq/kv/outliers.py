"""Finding each head's outlier channels in the prompt, for the paper's split."""

from torch import Tensor

from tq.kv.method import Method, Statistics, decode, encode
from tq.outliers import channel_order


class OutliersFirst:
    """A method that gives `inner` each head's channels in order of their energy in the prompt."""

    def __init__(self, inner: Method) -> None:
        self.inner = inner

    def fit(self, x: Tensor) -> Statistics:
        # The first token is an attention sink, unlike all the others, so it has no say.
        return {"order": channel_order(x[:, :, 1:]).short()}

    def encode(self, x: Tensor, positions: Tensor, order: Tensor) -> Tensor:
        return encode(self.inner, x.take_along_dim(order[:, :, None].long(), dim=-1), positions, {})

    def decode(self, codes: Tensor, positions: Tensor, order: Tensor) -> Tensor:
        x = decode(self.inner, codes, positions, {}, (*codes.shape[:3], order.shape[2]))
        return x.take_along_dim(order.argsort()[:, :, None], dim=-1)
