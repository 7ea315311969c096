"""The Triton backend: `encode` and `attend` of `tq.kernels.reference`, fused for NVIDIA GPUs.

Start with `attention`, which launches `query`, `scan` and `combine` in turn. `encoding` goes the other way.
"""

from tq.kernels.cuda.attention import attend
from tq.kernels.cuda.check import check_supported
from tq.kernels.cuda.encoding import encode

__all__ = ["attend", "encode", "check_supported"]
