"""Every kind of recipe, and every baseline, gives the release's logits from the release's number of bytes."""

import pytest

from tests.released import cases

TOLERANCE = 1e-3
BACKENDS = pytest.mark.parametrize("backend", ["auto", "torch"])


@BACKENDS
@pytest.mark.parametrize("name", cases.CACHES)
def test_a_recipe_gives_the_released_logits_and_size(name, backend):
    logits, size = cases.run_cache(name, backend)
    assert cases.relative_error(logits, cases.stored("logits.safetensors")[name]) < TOLERANCE
    assert size == cases.stored("sizes.json")[name]


@BACKENDS
@pytest.mark.parametrize("recipe", cases.RECIPES)
def test_update_alone_stores_and_counts_the_tokens(recipe, backend):
    assert cases.run_updates(recipe, backend) == cases.stored("sizes.json")[f"update/{recipe}"]


@pytest.mark.parametrize("name", cases.BASELINES)
def test_a_baseline_gives_the_released_logits_and_bits(name):
    logits, bits = cases.run_baseline(name)
    assert cases.relative_error(logits, cases.stored("logits.safetensors")[f"baseline/{name}"]) < TOLERANCE
    assert bits == pytest.approx(cases.stored("sizes.json")[f"baseline/{name}"], rel=1e-12)


def test_the_tolerance_tells_the_recipes_apart():
    logits = cases.stored("logits.safetensors")
    recipes = [recipe for recipe in cases.RECIPES if recipe != "defaults"]
    for index, first in enumerate(recipes):
        for second in recipes[:index]:
            error = cases.relative_error(logits[f"plain/{first}"], logits[f"plain/{second}"])
            assert error > 5 * TOLERANCE, (first, second)
