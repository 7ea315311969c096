"""Faster versions of functions that the core already has, in Numba (`cpu`) and Triton (`cuda`).

Nothing here is needed for a right answer. The core calls `dispatch`, which gives it a `layer`'s kernels.
They see tensors and methods, and never the cache.
"""
