"""The targets that the book set for its own recipes, which go past the paper."""

from book.verdicts.circulation import BY_MODEL
from book.verdicts.evidence import Evidence, is_larger, model_of, pick
from book.verdicts.row import MET, MISSED, NOT_RUN, Finding, Part, interval, listed, on_text

ROWS = Part()
CHAPTER = "12_past_the_paper"
TRELLIS = {"2": 1.40, "3": 1.52, "4": 1.60}
TRELLIS_AIM, RECIPE_AIMS = 1.3, (0.030, 0.006, 0.0015)
STATES = 32  # TrellisQuantizer's default
OTHERS = ("GPT-2", "SmolLM2-360M", "SmolLM2-1.7B", "SmolLM3-3B")
RECIPES = {"book-2": (0.050, 2.85), "book-3": (0.011, 3.85), "book-4": (0.0025, 4.85)}  # KL, and bits


def _aim(met: bool, aimed: bool) -> str:
    return "but short of our aim" if met and not aimed else ""


@ROWS.row(
    "The trellis beats Algorithm 1 in the same bytes",
    f"At two, three and four bits, 4ᵇ times the squared error is at most {listed(TRELLIS.values(), '.2f')}. "
    f"Our harder aim was {TRELLIS_AIM}, and Shannon's bound is 1.",
    "All three means are within the target.",
    (CHAPTER, "Round the coordinates together"),
)
def trellis(evidence: Evidence) -> Finding:
    summary = evidence.record("trellis")["summary"]
    by_bits = pick(pick(summary["dims"], "128")[0]["distortion"], *TRELLIS)
    plain, ours = ([points[summary["states"].index(n)]["mean"] for points in by_bits] for n in (1, STATES))
    holds = all(value <= target for value, target in zip(ours, TRELLIS.values(), strict=True))
    measured = f"{listed(ours, '.2f')}, where Algorithm 1 has {listed(plain, '.2f')}."
    on = f"{summary['vectors']:,} random vectors of width 128, with {STATES} states."
    return Finding(MET if holds else MISSED, measured, on, _aim(holds, max(ours) <= TRELLIS_AIM))


@ROWS.row(
    "The book's recipes stay close to the plain cache",
    "KL from the plain cache, in nats a token, is under "
    + listed(f"{kl} for `{name}` in {bits} bits" for name, (kl, bits) in RECIPES.items())
    + f". Our harder aims were {listed(RECIPE_AIMS)}.",
    "All three means, and the bits with all counted, are within the target.",
    (CHAPTER, "The bill"),
)
def recipes(evidence: Evidence) -> Finding:
    result = evidence.record("quality")
    methods = evidence.methods("quality", *RECIPES)
    pairs = zip(methods, RECIPES.values(), strict=True)
    holds = all(method["kl"]["mean"] < kl and method["bits"] <= bits for method, (kl, bits) in pairs)
    aimed = all(method["kl"]["mean"] < aim for method, aim in zip(methods, RECIPE_AIMS, strict=True))
    measured = "; ".join(f"{interval(x['kl'], '#.2g')} in {x['bits']:.2f} bits" for x in methods) + "."
    scope = f"on {model_of(result)} {_aim(holds, aimed)}" if is_larger(result) else _aim(holds, aimed)
    return Finding(MET if holds else MISSED, measured, on_text(result), scope.strip())


@ROWS.row(
    "The same settings suit other models",
    "Untuned, `book-3` leaves at most a fifth of the KL of `mse-3` on GPT-2, SmolLM2-360M, SmolLM2-1.7B and "
    "SmolLM3-3B.",
    "All four are recorded, and within the target.",
    (CHAPTER, "Where it loses"),
    "This is not at equal memory: over so few tokens, the exact ones add much to the size of `book-3`.",
)
def other_models(evidence: Evidence) -> Finding:
    models = evidence.by_model("mse-3", "book-3")
    shares = {name: book["kl"]["mean"] / mse["kl"]["mean"] for name, (mse, book) in models.items()}
    measured = f"It leaves {listed(f'{share:.0%} on {name}' for name, share in shares.items())}."
    if over := [name for name in OTHERS if shares.get(name, 0) > 0.2]:
        return Finding(MISSED, measured, BY_MODEL, f"on {listed(over)}")
    if absent := [name for name in OTHERS if name not in shares]:
        return Finding(NOT_RUN, measured, BY_MODEL, f"on {listed(absent)}; met on the others")
    return Finding(MET, measured, BY_MODEL)
