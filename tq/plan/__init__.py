"""What fits in a given memory, from a model's config alone. `python -m tq plan` is the command.

outline.py   the model with shapes and no weights, and what its cache holds
costs.py     what a recipe stores in each layer, for `tq.kv.costs` to count
planner.py   their sum, and the longest context that a budget holds
report.py    the command's table
sizes.py     reading and writing sizes such as 24GB
"""

from tq.plan.planner import Planner

__all__ = ["Planner"]
