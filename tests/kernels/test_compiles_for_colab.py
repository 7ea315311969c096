"""The commonest kernels compile for a T4. `make test-colab` runs this under Colab's Triton."""

import pytest
import torch

from tests.kernels.contract import make_case, make_rope

pytest.importorskip("triton")

from tests.kernels.without_gpu import compiling_for
from tq.kernels import cuda


@pytest.mark.parametrize(("recipe", "centre"), [("mse-4", False), ("book-3", True)])
def test_a_prompt_and_a_step_compile(recipe, centre):
    options = {"centre": centre, "rope": make_rope(32), "dtype": torch.float16}
    query, context, _, keys, *_ = make_case(recipe, heads=(9, 3), dims=(64, 64), tokens=5, **options)
    with compiling_for(75) as kernels:
        cuda.encode(keys, context.keys, 0, 0)
        cuda.attend(query, context, None, 0.1)
    assert sorted(kernels) == ["attention_kernel", "encode_kernel", "prepare_kernel"]
    assert all(kernel.metadata.target.arch == 75 and kernel.asm["cubin"] for kernel in kernels.values())
