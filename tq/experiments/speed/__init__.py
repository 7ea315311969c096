"""Time against the length of the context, for one layer's attention and for a whole model."""

from typing import Any

from tq.experiments.harness.models import DEFAULT_MODEL
from tq.experiments.speed.experiment import Speed as Speed


class Decode(Speed):
    """Only a whole model's time for each token."""

    @classmethod
    def defaults(cls, scale: str) -> dict[str, Any]:
        return super().defaults(scale) | {"model": DEFAULT_MODEL, "tasks": ("decode",)}
