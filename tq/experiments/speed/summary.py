"""From the speed experiment's samples to medians, speed-ups and the table of targets."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tq.experiments.harness.clock import Samples, speed_up, spread
from tq.experiments.harness.models import DEFAULT_MODEL
from tq.experiments.harness.settings import Settings
from tq.experiments.speed.plan import GPU, Plan
from tq.kv.recipe import BOOK, QUANTIZERS

Rows = list[dict[str, Any]]


def _timed(
    record: dict[str, Any], ours: Sequence[str], baselines: dict[str, Sequence[str]]
) -> dict[str, Any]:
    """A record with its samples replaced by seconds, and by each of ours against each group of baselines."""
    samples: Samples = record["samples"]
    ratios = {
        group: {name: speed_up(samples, name, names) for name in ours} for group, names in baselines.items()
    }
    kept = {key: value for key, value in record.items() if key != "samples"}
    return {"seconds": {name: spread(times) for name, times in samples.items()}, "speed_up": ratios, **kept}


def _targets(summary: dict[str, Any], plan: Plan, settings: Settings) -> Iterator[dict[str, Any]]:
    """What the kernels set out to reach: `must` and `aim`. None marks a row that has no such target."""
    step = next((row for row in summary["step"] if row["tokens"] == plan.step_target), None)
    decode = {row["tokens"]: row for row in summary["decode"]}
    short, long = plan.decode_lengths[0], plan.decode_lengths[-1]
    one_layer, many = f"Attention step at {plan.step_target:,} tokens", f"Decoding at {long:,} tokens"
    prompt = f"Prefill of {plan.prefill_length:,} tokens through {summary['prefill']['layers']} layers"
    # The measure, its record and baselines, then must and aim for the scalar codes, and must for the trellis.
    rows: list[tuple[str, Any, str, Any, Any, Any]] = [
        (f"{one_layer}, against float32 SDPA", step, "float32", 2, 3, None),
        (f"{one_layer}, against bfloat16 SDPA", step, "bfloat16", None, 2, None),
        (f"{many}, against the faster plain cache", decode.get(long), "plain", 1.1, 1.4, None),
        (f"{many}, against DynamicCache", decode.get(long), "dynamic", None, None, 1),
        (f"{many}, against the faster QuantizedCache", decode.get(long), "quantized", 2, 2.7, None),
        (f"Decoding at {short:,} tokens, against DynamicCache", decode.get(short), "dynamic", 0.9, 1, None),
        (f"{prompt}, against DynamicCache", summary["prefill"], "dynamic", 0.9, 1, 0.8),
    ]
    if plan.precisions == GPU.precisions:  # A GPU has a target for the step alone.
        rows = [(f"{one_layer}, against {settings.dtype} SDPA", step, settings.dtype, 1, 2.5, None)] + [
            (*row[:3], None, None, None) for row in rows[2:] if row[2] != "quantized"
        ]
    for measure, record, group, must, aim, book_must in rows:
        for name in settings.methods:
            ratio = record and record["speed_up"][group][name]
            wanted = (must, aim) if name in QUANTIZERS else (book_must if name in BOOK else None, None)
            yield {"measure": measure, "method": name, "speed_up": ratio, "must": wanted[0], "aim": wanted[1]}


def summarise(computed: dict[str, Any], plan: Plan, settings: Settings) -> dict[str, Any]:
    """`computed` holds None for an example that ran out of memory."""
    methods = settings.methods

    def of(kind: str) -> dict[str, Any]:
        found = {example.partition("/"): value for example, value in computed.items() if value is not None}
        return {which: value for (start, _, which), value in found.items() if start == kind}

    precisions = [settings.dtype if name == "16-bit" else name for name in plan.precisions]
    sdpa: dict[str, Sequence[str]] = {name: (f"{name}-folded", f"{name}-gqa") for name in precisions}
    first = {precisions[0]: sdpa[precisions[0]]}
    caches: dict[str, Sequence[str]] = {
        "plain": plan.plain,
        "dynamic": [name for name in plan.plain if name.startswith("dynamic")],
        "quantized": plan.quantized,
    }
    recipes: Rows = []
    for record in of("recipes").values():
        timed = _timed(record, list(record["backends"]), first)
        recipes += [
            {
                "recipe": name,
                "backend": backend,
                "seconds": timed["seconds"][name],
                "speed_up": timed["speed_up"][precisions[0]][name],
            }
            for name, backend in record["backends"].items()
        ]
    prompts = list(of("prefill").values())
    prefill: dict[str, Any] = {
        "samples": {name: [times[name] for times in prompts] for name in (prompts or [{}])[0]}
    }
    layers = min(plan.prefill_layers, (computed["model"] or {}).get("layers", 0))
    prefill |= {"tokens": plan.prefill_length, "layers": layers}
    if naive := computed["naive"]:
        naive = _timed(naive, [way for way in naive["samples"] if way not in first[precisions[0]]], first)
    model = settings.model or (DEFAULT_MODEL if plan.random_model is None else "a random Llama")
    summary = {
        "rounds": plan.rounds,
        "check": computed["check"],
        "limits": computed["limits"],
        "rotations": computed["rotations"] or [],
        "shape": plan.shape._asdict(),
        "step": [{"tokens": int(n), **_timed(record, methods, sdpa)} for n, record in of("step").items()],
        "naive": naive and {"tokens": plan.step_target, "method": methods[0], **naive},
        "recipes": {"tokens": plan.recipe_length, "rows": recipes},
        "model": {"name": Path(model).name, **(computed["model"] or {})},
        "decode": [
            {"tokens": int(n), **_timed(record, methods, caches)} for n, record in of("decode").items()
        ],
        "parts": [
            {"tokens": int(n), "cache": name, "seconds": {part: spread(t) for part, t in parts.items()}}
            for n, record in of("parts").items()
            for name, parts in record.items()
        ],
        "memory": of("memory"),
        "prefill": _timed(prefill, methods, {"dynamic": ("dynamic",)}),
        "out_of_memory": [example for example, value in computed.items() if value is None],
    }
    return {"targets": list(_targets(summary, plan, settings)), **summary}
