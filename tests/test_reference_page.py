"""The examples and the recipe table of the reference and the guide to extending, against the package."""

import re
from pathlib import Path

import tq
from tests.kv.helpers import feed, relative_error
from tests.tiny import tiny_model, tokens
from tq.kv.names import as_recipe
from tq.kv.recipe import BOOK, QUANTIZERS

PAGE = (Path(__file__).parents[1] / "book/reference.md").read_text(encoding="utf-8")


def test_every_exported_name_is_documented():
    assert sorted(re.findall(r"auto(?:class|function):: tq\.(\w+)", PAGE)) == sorted(tq.__all__)


def test_examples_pass_their_own_assertions():
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def quantizer(side, dim):
    return QUANTIZERS[side](dim, 0) if isinstance(side, str) else side(dim, 0, None).inner


def test_recipe_table_gives_the_bits_of_every_recipe():
    rows = re.findall(r"^\| `(\S+)`.* \| (B \+ )?([\d.]+) \| (?:B \+ )?([\d.]+) \|$", PAGE, re.MULTILINE)
    table = {name: row for name, *row in rows}
    for name in QUANTIZERS | BOOK:
        plus_bits, *printed = table.get(name) or table[name[:-1] + "B"]
        for dim, bits in zip((64, 128), printed, strict=True):
            recipe = as_recipe(name)
            keys, values = (quantizer(side, dim) for side in (recipe.keys, recipe.values))
            held = 8 * (keys.bytes_per_vector + values.bytes_per_vector) / (2 * dim)
            assert held == float(bits) + (int(name[-1]) if plus_bits else 0), name


def test_each_method_on_the_extending_page_runs_in_a_cache():
    page = (Path(__file__).parents[1] / "book/extending.md").read_text(encoding="utf-8")
    model, ids, names, errors = tiny_model(num_hidden_layers=1), tokens(24), {}, []
    plain = feed(model, None, ids, 24)[:, 20:]
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
        cache = tq.TurboQuantCache(model, names["recipe"], backend="torch")
        errors.append(relative_error(feed(model, cache, ids, [20, 1, 3])[:, 20:], plain))
    assert 0 < errors[0] < 0.02 < errors[1] < errors[2] < 0.5  # Eight bits, then four, then three.
