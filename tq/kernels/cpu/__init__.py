"""The Numba kernels: encoding, attention and search on packed codes, for any CPU.

Start with `attention`, then `unpack`, `products` and `softmax`: they are the decode step. `encoder` and
`rounding` make the codes, and `means` adds centring to both. `transforms` serves fitted bases, and `window`
the exact tokens. `search` scores codes for `top_k`, and `index` and `signs` are `tq.Index`'s search.

The rest is support. `records` checks the tensors and describes them in the records of `job` and `tables`,
`launch` divides the work, and `decoding` does both once for many steps. `compilation` and `threads` build and
run the kernels, and `simd` and `floats` give them their instructions.

Bit widths and sizes are run-time values, so there is one compilation. It happens on the first import, and is
kept on disk.
"""

from tq.kernels.cpu.decoding import DecodeSteps
from tq.kernels.cpu.launch import attend, encode
from tq.kernels.cpu.records import check_supported

TAKES_STORES = True  # See `tq.kernels.dispatch.LayerKernels`.

__all__ = ["TAKES_STORES", "DecodeSteps", "attend", "encode", "check_supported"]
