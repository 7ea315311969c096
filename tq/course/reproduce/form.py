"""The reader's choice, checked, and the settings that it has on this machine."""

import hashlib
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tq.experiments.__main__ import parser
from tq.experiments.experiment import find
from tq.experiments.harness.origin import checksum
from tq.experiments.harness.own_methods import import_own, source_checksums
from tq.experiments.harness.settings import Settings, published, resolve
from tq.experiments.runner import defaults_at


def digest(value: Any) -> str:
    """Eight characters that tell one folder from another."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the form's flags: {message}")


def read_flags(experiment: str, model: str, methods: str, flags: str) -> dict[str, Any]:
    """The flags that were given, read by the command's own parser. No shell sees them."""
    try:
        words = shlex.split(flags)
    except ValueError as error:
        _refuse(str(error).lower())
    words += [
        f"--{flag}={text.strip()}" for flag, text in (("model", model), ("methods", methods)) if text.strip()
    ]
    reader = parser()
    reader.error = _refuse  # type: ignore[method-assign]  # It would end the kernel's cell with SystemExit.
    given = vars(reader.parse_args([experiment, *words]))
    if given["scale"] or given["out"]:
        _refuse("the scale and the folder have fields of their own, so leave out --scale and --out")
    if given.pop("traceback"):
        _refuse("--traceback is for the command line")
    if given["methods"]:
        given["methods"] = " ".join(given["methods"]).replace(",", " ").split()
    return {flag: value for flag, value in given.items() if value is not None and flag != "name"}


@dataclass(frozen=True)
class Choice:
    """What the form says. It holds nothing that depends on the card."""

    experiment: str
    scale: str
    flags: dict[str, Any]

    @property
    def name(self) -> str:
        """Its folder. An edit to the reader's own module or data file makes it another choice."""
        data = Path(self.flags.get("data", "")).expanduser()
        methods = self.flags.get("methods", ())
        for name in re.findall(r"[^\s/:]+:\w+", " ".join(methods)):
            import_own(name)  # Only a module that has been imported has a checksum.
        own = source_checksums(methods), checksum([data] if data.is_file() else [])
        return f"{self.experiment}-{self.scale}-{digest([self.flags, own])}"

    def here(self, held: dict[str, Any] | None = None) -> tuple[Settings, dict[str, Any]]:
        """The settings on this machine, and the same as a result lists them.

        `held` are those that a run began with. They take the place of this card's defaults.
        """
        flags = {flag: value for flag, value in (held or {}).items() if flag != "scale"} | self.flags
        defaults = defaults_at(find(self.experiment), self.scale, flags)
        settings = resolve(self.experiment, self.scale, defaults, flags)
        return settings, published(settings, defaults)
