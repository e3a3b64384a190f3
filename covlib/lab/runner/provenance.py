"""The provenance of a run: the version of the code, and the hardware."""

import hashlib
import platform
import re
import subprocess
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import torch

PACKAGE_DIRECTORY = Path(__file__).parents[2]


def collect_provenance(device: str, data_digest: str | None, seconds: float) -> dict[str, Any]:
    """Return the "provenance" field for a run that has just finished."""
    return {
        "commit": get_commit(),
        "device": get_device_name(device),
        "torch": str(torch.__version__),
        "data": data_digest,
        "seconds": round(seconds, 2),
        "date": datetime.now(UTC).date().isoformat(),
    }


@cache
def hash_source(*patterns: str) -> str:
    """Return a hash of the package's source, or of its files that match the glob `patterns`.

    Raises:
        FileNotFoundError: If a pattern matches no file, since edits could then not change the hash.
    """
    files = []
    for pattern in patterns or ["**/*.py"]:
        if not (matches := sorted(PACKAGE_DIRECTORY.glob(pattern))):
            raise FileNotFoundError(f"No file in {PACKAGE_DIRECTORY} matches {pattern!r}.")
        files += matches
    source = "".join(file.read_text("utf-8") for file in files)
    return hashlib.sha256(source.encode()).hexdigest()[:16]


@cache
def get_commit() -> str | None:
    """Return the commit, with "+edits" if the package is modified, or None outside a checkout."""
    if not (PACKAGE_DIRECTORY.parent / ".git").exists():
        return None
    try:
        commit = _run_git("rev-parse", "--short=12", "HEAD")
        is_modified = bool(_run_git("status", "--porcelain", "."))
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{commit}+edits" if is_modified else commit


def _run_git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=PACKAGE_DIRECTORY, text=True).strip()


@cache
def get_device_name(device: str) -> str:
    """Return the model name of the GPU or CPU."""
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    if match := re.search(r"model name\s*: (.*)", cpuinfo):
        return match[1]
    return platform.processor() or platform.machine()
