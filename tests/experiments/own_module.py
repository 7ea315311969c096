"""A reader's methods, good and bad. The fixture `mine` copies this file into the working folder."""

import torch

import tq


class Int8:
    """One byte a value, on a fixed grid."""

    def __init__(self, dim, seed):
        self.dim = dim

    def encode(self, x):
        return (x * 16).round().clamp(-127, 127).to(torch.int8).view(torch.uint8)

    def decode(self, codes):
        return codes.view(torch.int8) / 16


class Fitted:
    """One byte a value, on a grid that fits the data. It codes seven vectors at a time."""

    group = 7

    def __init__(self, dim, seed):
        pass

    def fit(self, x):
        return {"step": x.float().abs().amax((2, 3), keepdim=True) / 127}

    def encode(self, x, step):
        assert x.shape[2] % 7 == 0
        return (x / step).round().clamp(-127, 127).to(torch.int8).view(torch.uint8)

    def decode(self, codes, step):
        return codes.view(torch.int8) * step


def algorithm_1(dim, bits, seed):
    return tq.TurboQuantMSE(dim, bits, seed)


def three_bits(dim, seed):
    return tq.TurboQuantMSE(dim, 3, seed)


class Broken(Int8):
    def decode(self, codes):
        raise KeyError("a mistake\nof two lines")


class NotFinite(Int8):
    def decode(self, codes):
        return super().decode(codes) * torch.nan


class NoDecode:
    def __init__(self, dim, seed):
        pass

    def encode(self, x):
        return x


RECIPE = tq.Recipe(Int8, "mse-2", value_scale="length")
WINDOWED = tq.Recipe(Int8, Int8, window=8)
NUMBER = 3
