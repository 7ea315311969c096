"""Count the scan kernel's machine instructions, with no GPU: `python -m tq.kernels.cuda.counts`.

Triton compiles the kernel for a card that is not here, and NVIDIA's disassembler, which comes with Triton,
lists it. The count is that of the loop over tiles, with every branch taken and every inner loop run once. It
is a model of the cost and not a timing: it knows nothing of waits, or of which instructions are slow.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from tq.kernels.arguments import Codes, Context
from tq.kernels.cuda import attention, launch
from tq.kernels.cuda.launch import GpuProperties
from tq.kernels.cuda.prepare import Prepared
from tq.kernels.dispatch import inner_quantizer
from tq.kv.names import as_recipe
from tq.kv.recipe import make_methods
from tq.kv.rope import Rope

RECIPES = ("mse-2", "mse-3", "mse-4", "mse-8", "prod-4", "paper-3.5", "turbo3", "book-2", "book-3", "book-4")


class Count(NamedTuple):
    instructions: float  # Those of all threads, for each coordinate of a key or value.
    registers: int  # Each thread's.
    spilled_bytes: int  # What a thread keeps in memory for lack of registers.


def absent_card(capability: int) -> Any:
    """As much of Triton's driver as its compiler asks for."""
    return SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )


@contextmanager
def compiling_for(capability: int) -> Iterator[dict[str, Any]]:
    """Within this, a launch only compiles. It yields the compiled kernels, by name."""
    kernels, run = {}, triton.JITFunction.run

    def compile_only(self: Any, *arguments: Any, warmup: bool, **constants: Any) -> None:
        kernels[self.__name__] = run(self, *arguments, warmup=True, **constants)

    with (
        patch.object(triton.runtime.driver, "_active", absent_card(capability)),
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(attention, "gpu_properties", lambda device: GpuProperties(100, capability >= 80)),
        patch.object(launch, "_check_once"),
    ):
        yield kernels


def listing(kernel: Any, option: str) -> str:
    """What `cuobjdump` prints for a compiled kernel."""
    with TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, option, path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def longest_loop(sass: str) -> int:
    """The instructions from the target of a backward branch to that branch. Each takes 16 bytes."""
    sass = sass.partition("ATOM")[0]  # The loops after the kernel's one atomic are those of `combine`.
    branches = re.findall(r"/\*([0-9a-f]{4,})\*/[^;]*\bBRA\b[^;]*0x([0-9a-f]+)", sass)
    return max(int(here, 16) - int(target, 16) for here, target in branches) // 16 + 1


def count(capability: int, recipe: str, dim: int = 64, group: int = 4) -> Count:
    """For one decode step of a float16 model, in which `group` query heads share each key head."""
    x, rope = torch.zeros(1, 1, 1, dim), Rope(tuple(range(dim // 2)))
    settings, sides = as_recipe(recipe), []
    for method in make_methods(settings, 0, x, x, rope):
        layout = inner_quantizer(method).layout
        parts = layout.split(torch.zeros(1, 1, 1, layout.bytes_per_vector, dtype=torch.uint8))
        sides.append(Codes(layout, *parts, mean=x[0] if settings.centre else None, rope=rope))
    query, context = torch.zeros(1, group, 1, dim).half(), Context(sides[0], sides[1], length=1)
    with compiling_for(capability) as kernels:
        attention.attend(query, context, None, 1.0, Prepared(x[0, 0], x[0, 0].int()))
    kernel = kernels["attention_kernel"]
    tile = kernel.src.constants[kernel.src.fn.arg_names.index("TILE"),]
    usage = dict(re.findall(r"(REG|STACK):(\d+)", listing(kernel, "-res-usage")))
    instructions = longest_loop(listing(kernel, "-sass")) * 32 * kernel.metadata.num_warps
    return Count(instructions / (2 * dim * tile), int(usage["REG"]), int(usage["STACK"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    parser.add_argument("--capability", type=int, nargs="+", default=[75, 90], help="75 is a T4, 90 an H100")
    parser.add_argument("--dim", type=int, default=64, help="the head dimension")
    parser.add_argument("--group", type=int, default=4, help="the query heads that share a key head")
    flags = parser.parse_args()
    print("card   recipe      instructions per coordinate  registers  spilled bytes")
    for capability in flags.capability:
        for recipe in flags.recipes:
            found = count(capability, recipe, flags.dim, flags.group)
            print("sm_{:<3} {:10} {:28.1f} {:10} {:14}".format(capability, recipe, *found), flush=True)


if __name__ == "__main__":
    main()
