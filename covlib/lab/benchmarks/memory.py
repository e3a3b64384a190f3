"""The `wide` stage of the `speed` study: runtime and peak memory on large Gaussian batches."""

import math
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from ..options import RunOptions
from ..training.timing import measure_runtimes
from .harness import COVLIB_LOSSES, LOSS_OPTIONS, SECONDS_PER_CASE
from .reference import compute_value_and_gradient

#: The covariance losses that need no p × p matrix when the batches have fewer than p samples.
LOW_RANK_LOSSES = tuple(name for name in COVLIB_LOSSES if name not in ("scale_quotient", "mmd"))


def measure_runtime_and_memory(
    loss_names: Sequence[str], shape: tuple[int, int], run_options: RunOptions
) -> dict[str, Any]:
    """Return each loss's "seconds", and their peak "megabytes", on two batches of `shape`.

    The measurement runs in a new process, because a process's peak memory never decreases.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure_in_this_process, loss_names, shape, run_options).result()


def _measure_in_this_process(
    loss_names: Sequence[str], shape: tuple[int, int], run_options: RunOptions
) -> dict[str, Any]:
    torch.set_num_threads(1)
    device = run_options.device
    initial_megabytes = _read_megabytes("VmRSS", device)
    x, y = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(device)
    functions = {
        name: partial(
            compute_value_and_gradient, partial(COVLIB_LOSSES[name], **LOSS_OPTIONS[name]), x, y
        )
        for name in loss_names
    }
    seconds = measure_runtimes(
        functions, run_options.device, run_options.deadline, SECONDS_PER_CASE
    )
    return {"seconds": seconds, "megabytes": _read_megabytes("VmHWM", device) - initial_megabytes}


def _read_megabytes(status_field: str, device: str) -> float:
    """Return this process's current ("VmRSS") or peak ("VmHWM") resident memory.

    On a GPU it is always the peak allocation. On a CPU without Linux's /proc it is NaN.
    """
    if device != "cpu":
        return torch.cuda.max_memory_allocated(device) / 1e6
    status_path = Path("/proc/self/status")
    if not status_path.exists():
        return math.nan
    kibibytes = int(status_path.read_text().split(f"{status_field}:")[1].split()[0])
    return kibibytes * 1024 / 1e6
