"""What the calculator's page holds is what the planner gives today."""

import json
import re
from pathlib import Path

import pytest

from book import calculator_data
from tq.kv.names import recipes
from tq.plan.__main__ import main


def test_the_data_file_has_every_name_and_a_sample_of_it_is_current():
    lines = re.findall(
        r'(?m)^ +"(.+?)": (\{"sinks".*"plain".*\}),$', calculator_data.TARGET.read_text("utf-8")
    )
    written = dict(lines)
    assert list(written) == list(recipes()), "run `python -m book.calculator_data`"
    for name in ("kivi-2", "paper-3.5", "compact-3"):
        assert written[name] == json.dumps(calculator_data.row(name, recipes()[name]))


@pytest.mark.sweep
def test_the_whole_data_file_is_current():
    written = calculator_data.TARGET.read_text(encoding="utf-8")
    assert written == calculator_data.script(), "run `python -m book.calculator_data`"


def test_the_presets_have_the_sizes_that_their_makers_name():
    for name in calculator_data.MODELS:
        number, unit = re.search(r" ([\d.]+)([MB])", name).groups()
        named = float(number) * {"M": 1e6, "B": 1e9}[unit]
        assert calculator_data.planner(name).parameters == pytest.approx(named, rel=0.03), name


def test_the_pages_sample_is_what_the_command_prints(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "book/calculator.md").read_text(encoding="utf-8")
    name, *flags = re.search(r"(?m)^python -m tq plan (.*)", page)[1].split()
    config = calculator_data.MODELS["SmolLM3 3B"] | {"dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main([str(tmp_path), *flags]) == 0
    sample = re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
    assert capsys.readouterr().out.replace(str(tmp_path), name).startswith(sample)
