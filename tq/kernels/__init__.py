"""Faster versions of functions that the core already has, in Numba (`cpu`) and Triton (`cuda`).

Nothing here is needed for a right answer. Start with `dispatch`, which is all that the core calls.
"""
