"""Fitting a cache to one model: measure where its keys and values vary and where its loss minds, once.

Read `measure`, which runs `gradients` over a text and hands the moments to `bases`. `profile` holds the
result, and makes a recipe from it with `allocation`. `stored` keeps a profile for the names `fitted-B` and
`fast-B`. The cache's methods are in `tq.kv.transform`.
"""

from tq.profile.measure import fit
from tq.profile.profile import Profile

__all__ = ["Profile", "fit"]
