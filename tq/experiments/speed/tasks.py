"""What is timed, and at which sizes. Each task gives one row of a result, and has a line in `TASKS`."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple

import torch

from tq.experiments.harness.clock import Turn, compare, race, repeating, spread, take_turns
from tq.experiments.harness.models import DEFAULT_MODEL
from tq.experiments.speed import plain
from tq.experiments.speed.bench import Bench, backend_of
from tq.kv.attention import attend
from tq.kv.names import FULL, QUANTO

Row = dict[str, Any]  # One example's times, with what is known of them.
TOLERANCE = 0.05  # A GPU multiplies in 16 bits. A kernel that reads its codes wrongly is off by far more.


class Plan(NamedTuple):
    """Lengths are in tokens. Each list starts with what matters most, since a run may be cut short."""

    models: tuple[str, ...] = (DEFAULT_MODEL,)
    layer: str = "random-8B"  # Beside a trained model, one layer has this shape.
    methods: tuple[str, ...] = ("mse-3", "mse-4", "paper-3.5", "book-3", "fast-3", "fitted-3")
    tasks: tuple[str, ...] = ("limits", "step", "decode", "prefill", "naive")
    lengths: tuple[int, ...] = (8000, 256, 1024, 4096)  # These are a whole model's contexts.
    step_lengths: tuple[int, ...] = (32768, 64, 256, 1024, 4096, 131072)  # These are one layer's.
    batches: tuple[int, ...] = (1,)
    prompt: int = 512
    stream_bytes: int = 2**30  # Reading them finds the bandwidth, so they must exceed the processor's caches.
    rounds: int = 11
    steps: int = 3  # A cache decodes so many tokens in its turn.
    least: float = 0.02  # A call that can be repeated at will has turns of about so many seconds.


CPU = Plan()
# Compiling takes most of a GPU's time, once for each recipe and shape of model. Other sizes need none.
GPU = Plan(
    models=("random-8B", "random-1.7B"),
    methods=("mse-4", "paper-3.5", "book-3", "fast-3", "fitted-3"),
    tasks=("limits", "step", "decode", "prefill"),
    lengths=(8192, 32768, 1024),
    step_lengths=(32768, 131072, 4096),
    batches=(1, 8),
    prompt=4096,
    rounds=5,
    steps=2,
)
SMOKE = Plan(("random-tiny",), "random-tiny", ("mse-4",), lengths=(160, 48), step_lengths=(480, 48))
SMOKE = SMOKE._replace(prompt=64, stream_bytes=2**20, rounds=2, steps=1, least=0)


@contextmanager
def noting_failure(failed: dict[str, str], name: str, device: str) -> Iterator[None]:
    """On a GPU, write down what goes wrong and go on, since time on a card is scarce."""
    try:
        yield
    except Exception as error:  # Compilers, drivers and a reader's own method share no narrower class.
        if device == "cpu":
            raise
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        failed[name] = "out of memory" if isinstance(error, torch.OutOfMemoryError) else reason


def contest(plan: Plan, bench: Bench, set_up: Callable[[str], Turn], baselines: dict[str, list[str]]) -> Row:
    """Time the methods against each group of baselines. A first turn, which may compile, is not counted."""
    turns, failed, bench.backends = dict[str, Turn](), dict[str, str](), {}
    for name in chain(plan.methods, *baselines.values()):
        with noting_failure(failed, name, bench.device):
            turns[name] = set_up(name)
            turns[name]()
        if name in failed:
            turns.pop(name, None)
    row = compare(take_turns(turns, plan.rounds), plan.methods, baselines)
    return row | {"backends": bench.backends, "failed": failed}


def decode(plan: Plan, bench: Bench, batch: int, length: int) -> Row:
    """A whole model's seconds a token. `quanto-4` takes too few steps to quantize anew, which flatters it."""
    forms = plain.caches(bench.device)
    room = (plan.rounds + 1) * plan.steps * sum(name.startswith("static") for name in forms)
    # The ways to attend to one kind of plain cache share it, or a GPU would not hold them all.
    static, dynamic = (bench.filled(name, length, room, batch) for name in ("static-folded", "dynamic"))
    caches = {name: static if name.startswith("static") else dynamic for name in forms}

    def set_up(name: str) -> Turn:
        if name not in caches:
            caches[name] = bench.filled(name, length, batch=batch)
        return partial(bench.decode, name, caches[name], plan.steps, batch)

    return contest(plan, bench, set_up, {"plain": forms})


def prefill(plan: Plan, bench: Bench, batch: int, length: int) -> Row:
    """A whole model's seconds for a prompt."""
    plan = plan._replace(rounds=min(plan.rounds, 5))
    return contest(plan, bench, lambda name: partial(bench.prefill, name, length, batch), {"plain": [FULL]})


def step(plan: Plan, bench: Bench, batch: int, length: int, **others: Callable[..., Any]) -> Row:
    """One layer's attention for one token. Each kernel is first compared with PyTorch on the same codes.

    The baselines have the run's dtype, and on a CPU bfloat16 too. `others` are functions of the query.
    """
    query = torch.randn(batch, bench.query_heads, 1, bench.dim, generator=torch.Generator().manual_seed(1))
    query, is_cpu, groups = query.to(bench.device, bench.model.dtype), bench.device == "cpu", {}
    works = {name: partial(other, query) for name, other in others.items()}
    for dtype in dict.fromkeys([query.dtype, torch.bfloat16] if is_cpu else [query.dtype]):
        inputs = query.to(dtype), *(x.to(dtype).repeat(batch, 1, 1, 1) for x in bench.tokens(length))
        group = str(dtype).removeprefix("torch.")
        found = {f"{group}-{way}": partial(x, *inputs) for way, x in plain.ways(bench.device).items()}
        works, groups[group] = works | found, list(found)
    errors: dict[str, float] = {}

    def checked(name: str) -> Callable[[], Any]:
        (layer,) = (cache := bench.filled(name, length, batch=batch)).packed
        work = partial(layer.attend, query, history := layer.history, bench.scoring)
        output, bench.backends[name] = work().float(), backend_of(cache)
        if layer.path != "torch":
            expected = attend(query, history.read, history.oldest, length, bench.scoring).float()
            if not (error := float((output - expected).norm() / expected.norm())) < TOLERANCE:
                raise ValueError(f"the {layer.path} kernels disagree with PyTorch on {name}, by {error:.0%}")
            errors[name] = error
        return work

    def set_up(name: str) -> Turn:
        with plain.kernels_for(name):
            turn = repeating(works.get(name) or checked(name), bench.device, plan.least)
        return plain.kernels_for(name)(turn)

    names = (*(name for name in plan.methods if name != QUANTO), *others)  # quanto decodes as it stores.
    return contest(plan._replace(methods=names), bench, set_up, groups) | {"error": errors}


def naive(plan: Plan, bench: Bench, batch: int, length: int) -> Row:
    """The step of `mse-3`, beside one that rebuilds every key and value from its code and calls SDPA."""
    (layer,) = bench.filled("mse-3", length, batch=batch).packed
    position = torch.full((1, 1), length - 1, device=bench.device)

    def rebuild(query: torch.Tensor) -> torch.Tensor:
        keys, values = (block.vectors.to(query.dtype) for block in layer.history.read(0, length, position))
        return plain.folded(query, keys, values)

    ways = {"decode-then-attend": rebuild, "fused": lambda x: layer.attend(x, layer.history, bench.scoring)}
    row = step(plan._replace(methods=()), bench, batch, length, **ways)
    return row | {"method": "mse-3", "backends": {"fused": layer.path}}


def limits(plan: Plan, bench: Bench, *_: int) -> Row:
    """The bytes read a second and the arithmetic of a large product, each by the quickest of some ways."""
    stream = torch.ones(plan.stream_bytes // 4096, 1024, device=bench.device)
    side = math.isqrt(plan.stream_bytes) // (8 if stream.is_cuda else 32)
    square = torch.rand(side, side, device=bench.device, dtype=bench.model.dtype)
    reads: Row = {"sum": stream.sum, "mv": partial(stream.mv, stream[0])}
    products: Row = {"mm": partial(square.mm, square)}
    if square.is_cpu and square.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # On an AMD processor, oneDNN's product can be twice as fast as the default one.
        products["oneDNN"] = partial(torch.nn.functional.linear, square.to_mkldnn(), square.to_mkldnn())

    def rate(amount: int, works: Row) -> dict[str, float]:
        samples = race(works, bench.device, plan.rounds, plan.least).values()
        return max((spread([amount / t for t in times]) for times in samples), key=lambda x: x["median"])

    return {"bytes_a_second": rate(stream.nbytes, reads), "multiply_adds_a_second": rate(side**3, products)}


class Task(NamedTuple):
    measure: Callable[[Plan, Bench, int, int], Row]
    sizes: Callable[[Plan], Iterable[tuple[int, int]]]  # The batch and the tokens of each row.
    one_layer: bool = False


TASKS = {
    "limits": Task(limits, lambda plan: [(0, 0)], one_layer=True),
    "step": Task(step, lambda plan: product(plan.batches, plan.step_lengths), one_layer=True),
    "naive": Task(naive, lambda plan: [(1, plan.step_lengths[0])], one_layer=True),
    "decode": Task(decode, lambda plan: product(plan.batches, plan.lengths)),
    "prefill": Task(prefill, lambda plan: [(1, plan.prompt)]),
}
