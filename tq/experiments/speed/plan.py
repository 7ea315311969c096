"""What is timed on each device, and at which sizes."""

from typing import Any, NamedTuple

from tq.experiments.harness.models import DEFAULT_MODEL

Row = dict[str, Any]  # One example's times, with what is known of them.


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
