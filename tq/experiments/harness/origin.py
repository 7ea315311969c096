"""Where a result's numbers came from: the data, the commit, the packages and the machine."""

import hashlib
import os
import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

_PACKAGES = (
    "torch numpy scipy transformers numba triton faiss-cpu turbovec rouge rapidfuzz lm_eval wonderwords"
)


def checksum(files: list[Path]) -> dict[str, Any] | None:
    """One file's SHA-256, or for several the SHA-256 of their hexadecimal digests in order."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    if not digests:
        return None
    return {"files": [path.name for path in files], "sha256": combined(digests)}


def combined(digests: list[str]) -> str:
    """The checksum of files that have these digests."""
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def origin(device: str) -> dict[str, Any]:
    """What computes on this device, here and now."""
    return {"commit": commit(), "versions": versions(), "hardware": hardware(device)}


def commit() -> str | None:
    """The checkout's commit, with "-dirty" if tq differs from it. None for an installed package."""
    root = Path(__file__).parents[3]
    if not (root / ".git").exists():
        return None
    git = ["git", "--no-optional-locks", "-C", str(root)]
    try:
        head = subprocess.run([*git, "rev-parse", "HEAD"], capture_output=True, text=True, check=True)
        changes = subprocess.run([*git, "status", "--porcelain", "tq"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return head.stdout.strip() + ("-dirty" if changes.stdout else "")


def versions() -> dict[str, str]:
    """Python's version, and that of each installed package that can change a number."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def hardware(device: str) -> dict[str, Any]:
    """The processor, its cores, torch's threads, and the GPU if the run uses one."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor() or platform.machine(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
    }
