"""Attention on packed codes in three launches. None waits for the device or copies anything to it."""

import torch
from torch import Tensor

from tq.kernels.arguments import Context
from tq.kernels.cuda.combine import combine
from tq.kernels.cuda.query import rotate
from tq.kernels.cuda.scan import scan
from tq.kernels.cuda.visibility import view_of

MAX_QUERIES = 16  # the scan unpacks the codes again for every few queries; torch does it once for all


def attend(query: Tensor, context: Context, mask: Tensor | None, scaling: float) -> Tensor | None:
    """See `tq.kv.attention.attend`."""
    if query.shape[2] > MAX_QUERIES:
        return None
    with torch.cuda.device_of(query):  # Triton launches on the current device, wherever the tensors are
        view = view_of(query, context, mask)
        rotated = rotate(query, context.keys, scaling)
        partials = scan(rotated, context, view, query.dtype)
        return combine(query, context, view, partials, scaling)
