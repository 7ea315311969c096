"""The baselines' rows in the table of names, which is `tq.kv.names`."""

from functools import partial

from tq.baselines import kivi, pyramidkv, snapkv
from tq.baselines.exact import Exact
from tq.baselines.fp8 import Fp8
from tq.baselines.ggml import Ggml, rotated_recipe
from tq.baselines.polarquant import PolarQuant
from tq.kv.recipe import Recipe

# "snapkv" and "pyramidkv" keep a quarter of the prompt's tokens, and all later ones, in the model's own
# type. That is 4 bits per coordinate in a 16-bit model, and 8 in float32.
KEPT_SHARE = 0.25
# A saved cache calls each method by the first name here that has it, so a name must keep its meaning.
BASELINES: dict[str, Recipe] = {
    "exact": Recipe(Exact, Exact),  # It loses nothing, so its KL from the plain cache is all rounding.
    **{f"kivi-{bits}": kivi.recipe(bits) for bits in range(1, 9)},
    "snapkv": snapkv.recipe(KEPT_SHARE),
    "pyramidkv": pyramidkv.recipe(KEPT_SHARE),
    "polarquant": Recipe(PolarQuant, PolarQuant),
    **{f"q{bits}_0": Recipe(partial(Ggml, bits=bits), partial(Ggml, bits=bits)) for bits in (4, 8)},
    **{f"q{bits}_0-rotated": rotated_recipe(bits) for bits in (4, 8)},
    "fp8": Recipe(Fp8, Fp8),
}
