"""What the chapters share: the plot style, a model to look inside, and the recorded results."""

from tq.course.figures import show
from tq.course.further import further_records
from tq.course.inside import attention_inputs
from tq.course.playground import playground
from tq.course.recorded import recorded
from tq.course.scoreboard import for_scoreboard
from tq.course.sliders import slider
from tq.experiments.data.sample import sample_text
from tq.experiments.harness.models import DEFAULT_MODEL, cache_argument, load_model, pick_device, pick_dtype
from tq.experiments.style import colour, use_style

__all__ = [
    "DEFAULT_MODEL",
    "attention_inputs",
    "cache_argument",
    "colour",
    "for_scoreboard",
    "further_records",
    "load_model",
    "pick_device",
    "pick_dtype",
    "playground",
    "recorded",
    "sample_text",
    "show",
    "slider",
    "use_style",
]
