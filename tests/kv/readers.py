"""Methods as a reader would write them, between them using every part of the protocol."""

import torch

import tq
from tq.kv.rope import apply_rope
from tq.packing import pack, unpack


class Int4:
    """The least that a method can be."""

    def __init__(self, dim, seed):
        self.dim = dim

    def encode(self, x):
        step = (x.abs().amax(-1, keepdim=True) / 7).half().clamp_min(1e-4)
        return torch.cat([pack((x / step).round() + 8, 4), step.view(torch.uint8)], dim=-1)

    def decode(self, codes):
        return (unpack(codes[..., :-2], 4, self.dim) - 8) * codes[..., -2:].view(torch.half).float()


class ByChannel:
    """Each channel's step comes from the prompt."""

    def __init__(self, dim, seed):
        pass

    def fit(self, x):
        return {"step": x.abs().amax(2, keepdim=True).float() / 5}

    def encode(self, x, step):
        return (x / step).round().clamp(-128, 127).to(torch.int8).view(torch.uint8)

    def decode(self, codes, step):
        return codes.view(torch.int8) * step


class WholeLayer:
    """The shape of a transform code: all heads together, before RoPE, with bits that depend on the layer."""

    def __init__(self, dim, seed, layer, heads, rope):
        self.heads, self.rope = heads, rope
        self.quantizer = tq.TurboQuantMSE(heads * dim, 4 - layer % 2, seed)

    def encode(self, x, positions):
        joined = apply_rope(x, self.rope, -positions).transpose(1, 2).flatten(2)
        return self.quantizer.encode(joined)[:, None]

    def decode(self, codes, positions):
        x = self.quantizer.decode(codes[:, 0]).unflatten(2, (self.heads, -1)).transpose(1, 2)
        return apply_rope(x, self.rope, positions)


def lossless(group=1, residual=0):
    """A method that loses nothing, but only if it is given whole groups, always with the same edges."""

    class Reversed:
        def __init__(self, dim, seed):
            self.group, self.residual = group, residual

        def encode(self, x):
            return x.unflatten(2, (-1, group)).flip(3).flatten(2, 3).contiguous().view(torch.uint8)

        def decode(self, codes):
            return codes.view(torch.float32).unflatten(2, (-1, group)).flip(3).flatten(2, 3)

    return Reversed
