"""The Triton kernels: encoding and attention on packed codes, for NVIDIA GPUs.

Start with `attention`. A decode step is two launches: `prepare` rotates the queries and stores the new token,
and then one kernel runs `scan` and `combine`. `encoding` makes a prompt's codes, and `check` compares each
variant with the core before its first `launch`. `scan_registers` is the scan for a T4. `layer` is what
the cache calls, and `folding` serves fitted bases.
"""

from tq.kernels.cuda.attention import attend
from tq.kernels.cuda.check import check_supported
from tq.kernels.cuda.encoding import encode
from tq.kernels.cuda.layer import Layer

__all__ = ["Layer", "attend", "encode", "check_supported"]
