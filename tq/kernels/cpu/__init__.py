"""The Numba backend: encoding and attention on packed codes, fused, for any CPU.

Start with `attention`, then `unpack`, `products` and `softmax`: they are the decode step. `encoder` and
`rounding` make the codes, and `means` adds centring to both. The rest is support: `vectors`, `shuffles`,
`floats` and `memory` extend Numba, and `tables`, `job`, `threads` and `launch` set a call up.

Bit widths and sizes are run-time values, so there is one compilation. It happens on the first import,
and is kept on disk.
"""

from tq.kernels.cpu.launch import attend, check_supported, encode

__all__ = ["attend", "encode", "check_supported"]
