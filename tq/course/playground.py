"""A form in which the reader of a live notebook tries a prompt and a recipe on the model."""

from html import escape
from typing import Any

import ipywidgets as widgets
import torch

import tq
from tq.experiments.harness.models import cache_argument
from tq.kv.recipe import BOOK, QUANTIZERS

PROMPT = "Explain in two sentences why the sky is blue."
MAX_CHARACTERS = 1_000_000  # refused before the tokenizer sees it


class _Form(widgets.VBox):
    def __repr__(self) -> str:
        # This is what a page with no kernel shows in the form's place. ipywidgets cuts it at 110 characters.
        return "Run this notebook, on Colab or your own machine, to try your own prompt and recipe here."


def playground(model: Any, tokenizer: Any, *, prompt: str = PROMPT, recipe: str = "mse-4") -> widgets.VBox:
    """A form that compares a recipe's reply and memory with the plain cache's. End a cell with it.

    The model does nothing until the button is pressed.
    """
    names = [*QUANTIZERS, *BOOK]
    if recipe not in names:
        raise ValueError(f"unknown recipe {recipe!r}: the names are {', '.join(names)}")
    text = widgets.Textarea(prompt, description="Prompt", rows=4, layout={"width": "95%"})
    choice = widgets.Dropdown(options=names, value=recipe, description="Recipe")
    length = widgets.IntSlider(40, min=8, max=200, step=8, description="New tokens")
    button, result = widgets.Button(description="Generate", button_style="primary"), widgets.HTML()

    def run(_: widgets.Button) -> None:
        button.disabled, result.value = True, "Generating…"
        try:
            result.value = _compare(model, tokenizer, text.value, choice.value, length.value)
        except Exception as error:  # a notebook shows nothing of an error in a callback
            result.value = _as_text(f"{type(error).__name__}: {error}")
        finally:
            button.disabled = False

    button.on_click(run)
    return _Form([text, choice, length, button, result])


def _as_text(text: str) -> str:
    return f'<pre style="white-space: pre-wrap; line-height: 1.4">{escape(text)}</pre>'


def _encode(model: Any, tokenizer: Any, prompt: str, new_tokens: int) -> torch.Tensor:
    """The prompt as a user's turn, where the model has a chat template -> (1, tokens)."""
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    if len(prompt) > MAX_CHARACTERS:
        raise ValueError(f"the prompt has {len(prompt):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if chat := bool(tokenizer.chat_template):
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, add_special_tokens=not chat, return_tensors="pt").input_ids
    limit = model.config.get_text_config().max_position_embeddings
    if ids.shape[1] + new_tokens > limit:
        raise ValueError(f"{ids.shape[1]:,} tokens and {new_tokens} new ones exceed the model's {limit:,}")
    return ids.to(model.device)


def _compare(model: Any, tokenizer: Any, prompt: str, recipe: str, new_tokens: int) -> str:
    """Both greedy replies, each under its cache's size, as HTML."""
    from transformers import DynamicCache  # slow to import, and the theory chapters never need it

    ids = _encode(model, tokenizer, prompt, new_tokens)

    def section(name: str, cache: Any, size: Any) -> str:
        tokens = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new_tokens,
            do_sample=False,
            **cache_argument(model, cache),
        )
        reply = tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)
        nbytes, bits = size()
        held = f"{cache.get_seq_length():,} tokens in {nbytes:,} bytes, {bits:.2f} bits a value"
        return f"<b>{escape(name)}</b>: {held}{_as_text(reply)}"

    plain, packed = DynamicCache(config=model.config), tq.TurboQuantCache(model, recipe)

    def plain_size() -> tuple[int, float]:
        held = [x for layer in plain.layers if hasattr(layer, "keys") for x in (layer.keys, layer.values)]
        return sum(x.nbytes for x in held), 8 * held[0].element_size()

    return (
        section("Plain cache", plain, plain_size)
        + section(recipe, packed, lambda: (packed.nbytes, packed.bits_per_value))
        + "<small>The recipe's bytes include room for tokens to come. Its bits do not.</small>"
    )
