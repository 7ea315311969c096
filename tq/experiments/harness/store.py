"""The folder of a run: what it was started with, and one file for each finished example."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

from tq.experiments.harness.result import FORMAT, read_result
from tq.experiments.harness.settings import SIZE_FLAGS

# A folder that was started before one of these flags applied to its experiment ran with this value.
IMPLIED: dict[str, Any] = {"protocol": 1, "device": "cpu"}


def write_atomically(path: Path, content: bytes) -> None:
    """Leave the old file or the whole new one, at whatever moment the process is killed."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def held_protocol(folder: Path) -> int | None:
    """The protocol of the examples in a folder, if it holds any."""
    if not (folder / "run.json").is_file() or not any((folder / "examples").glob("*.json")):
        return None
    return (IMPLIED | read_result(folder / "run.json"))["protocol"]


class Store:
    """Finished examples on disk. Any number of processes may share the folder."""

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        """Claim the folder for the run that `identity` describes, or refuse it if it holds another."""
        self._examples = folder / "examples"
        claim, result = folder / "run.json", folder / f"{identity['experiment']}.json"
        if folder.is_file():
            raise ValueError(f"--out must be a folder, but {folder} is a file")
        if result.exists() and not claim.exists():
            raise ValueError(f"{result} exists and would be overwritten: choose another --out")
        # A run that finished nothing, say for a misspelt model, has no hold on the folder.
        if not claim.exists() or not (result.exists() or any(self._examples.glob("*.json"))):
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(claim, json.dumps({"format": FORMAT, **identity}, indent=1).encode())
        # The examples' file names depend on the identity, so it must not gain a flag that the folder lacks.
        held = read_result(claim)
        implied = [(flag, value) for flag, value in IMPLIED.items() if flag not in held]
        identity = {key: value for key, value in identity.items() if (key, value) not in implied}
        # Data are known by their checksum, so a run that began with --data may go on without it, or the
        # reverse. For the same reason, the folder's own value of that flag is kept.
        if "data" in identity and "data" in held:
            identity["data"] = held["data"]
        self._identity = json.dumps(identity, sort_keys=True)
        self._check()
        self._examples.mkdir(exist_ok=True)

    def _check(self) -> None:
        folder = self._examples.parent
        held = read_result(folder / "run.json")
        identity = json.loads(self._identity)
        # A size flag that was not given is not listed, so it may be only the folder that has it.
        for key in (*identity, *(flag for flag in SIZE_FLAGS if flag in held)):
            if (there := held.get(key, IMPLIED.get(key))) != (here := identity.get(key)):
                raise ValueError(
                    f"{folder} holds a run with other settings or data ({key}: {there} there, "
                    f"{here} here). Repeat that run's command, or choose another --out"
                )

    def _path(self, example: str) -> Path:
        # An id may hold any character. With the identity in the name, two different runs that both
        # claimed the folder while it was empty still cannot read each other's examples.
        name = hashlib.sha256(f"{self._identity}{example}".encode()).hexdigest()[:24]
        return self._examples / f"{name}.json"

    def save(self, example: str, record: dict[str, Any]) -> None:
        """Keep one example's record."""
        self._check()
        write_atomically(self._path(example), json.dumps({"example": example, **record}).encode())

    def load(self, examples: list[str]) -> dict[str, dict[str, Any]]:
        """The records of those examples that are finished."""
        records = {}
        for example in examples:
            if (path := self._path(example)).exists():
                try:
                    records[example] = json.loads(path.read_bytes())
                except ValueError:
                    raise ValueError(f"{path} is damaged: delete it, and it will be computed again") from None
        return records
