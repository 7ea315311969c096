"""The examples and the recipe table of the reference and the guide to extending, against the package."""

import re
from pathlib import Path

import pytest
import torch

import tq
from tests.kv.helpers import feed, relative_error
from tests.tiny import tiny_model, tokens
from tq.kv.names import recipes
from tq.plan.costs import costs
from tq.plan.outline import AttentionLayer

PAGE = (Path(__file__).parents[1] / "book/reference.md").read_text(encoding="utf-8")


def test_every_exported_name_is_documented():
    assert sorted(re.findall(r"auto(?:class|function):: tq\.(\w+)", PAGE)) == sorted(tq.__all__)


def test_examples_pass_their_own_assertions():
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("dim", [64, 128])
def test_the_table_of_names_has_every_recipe_with_its_bits(dim):
    rows = re.findall(r"(?m)^\| `([^`]+)`.* \| .* \| (.*) \| (.*) \|$", PAGE.partition("### Behaviour")[0])
    table = {name: columns[dim == 128] for name, *columns in rows}
    for name, recipe in recipes().items():
        printed = table.get(name) or table[name[:-1] + "B"]
        # The first three depend on the dtype, and the widest trellises take seconds to train.
        if not re.fullmatch(r"exact|snapkv|pyramidkv|trellis-[5-8]", name):
            keys, values = costs(recipe, AttentionLayer(1, (dim, dim), None, True), torch.bfloat16)
            stated = sum(map(float, printed.replace("B", name[-1]).split("+")))
            assert 8 * (keys.code + values.code) / (2 * dim) == stated, name


def test_each_method_on_the_extending_page_runs_in_a_cache():
    page = (Path(__file__).parents[1] / "book/extending.md").read_text(encoding="utf-8")
    model, ids, names, errors = tiny_model(num_hidden_layers=1), tokens(24), {}, []
    plain = feed(model, None, ids, 24)[:, 20:]
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
        cache = tq.TurboQuantCache(model, names["recipe"], backend="torch")
        errors.append(relative_error(feed(model, cache, ids, [20, 1, 3])[:, 20:], plain))
    assert 0 < errors[0] < 0.02 < errors[1] < errors[2] < 0.5  # Eight bits, then four, then three.
