"""Timers for CPU and GPU work, and a FLOP counter that includes matrix decompositions."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..deadline import check_deadline

BenchmarkFunction = Callable[[], object]

_ROUND_COUNT = 5
_SLOW_CALL_SECONDS = 2


class IntervalTimer:
    """Times the intervals between calls of `record_timestamp`, without synchronizing a GPU at each call."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.timestamps: list[Any] = []

    def record_timestamp(self) -> None:
        """Record the current time, or on a GPU an event in the current stream."""
        if self.device == "cpu":
            self.timestamps.append(time.perf_counter())
        else:
            event = torch.cuda.Event(enable_timing=True)
            self.timestamps.append(torch.cuda.current_stream(self.device).record_event(event))

    def get_intervals(self) -> list[float]:
        """Return the seconds between each timestamp and the next."""
        if self.device == "cpu":
            return [end - start for start, end in pairwise(self.timestamps)]
        torch.cuda.synchronize(self.device)
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self.timestamps)]


def _read_clock(device: str) -> float:
    """Wait for the work queued on `device`, then return `time.perf_counter()`."""
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def measure_seconds(function: BenchmarkFunction, device: str) -> float:
    """Return the wall-clock seconds of one call, including the work that it queues on `device`."""
    start = _read_clock(device)
    function()
    return _read_clock(device) - start


def measure_runtimes(
    functions: Mapping[str, BenchmarkFunction], device: str, deadline: float, budget: float
) -> dict[str, float]:
    """Return each function's median seconds per call, over about `budget` seconds of calls.

    The functions alternate in five rounds, so that changes in machine load affect them all. A
    warm-up call comes first. If it takes 2 seconds or more, it is the only measurement.
    """
    seconds = {}
    for name, function in functions.items():
        check_deadline(deadline)
        seconds[name] = [measure_seconds(function, device)]
    for _ in range(_ROUND_COUNT):
        for name, function in functions.items():
            check_deadline(deadline)
            if seconds[name][0] < _SLOW_CALL_SECONDS:
                call_count = math.ceil(budget / _ROUND_COUNT / seconds[name][-1])
                seconds[name] += [measure_seconds(function, device) for _ in range(call_count)]
    return {name: statistics.median(calls[1:] or calls) for name, calls in seconds.items()}


def count_flops(function: BenchmarkFunction) -> int:
    """Count a call's FLOPs in matmuls, convolutions and, at textbook costs, decompositions."""
    aten = torch.ops.aten

    def make_cubic_formula(factor: float) -> Callable[..., int]:
        return lambda shape, *_, **__: round(factor * math.prod(shape) * shape[-1])

    # Each formula receives the shapes of its operator's arguments.
    formulas = {
        aten._linalg_eigh: make_cubic_formula(9),
        aten._linalg_svd: make_cubic_formula(21),
        aten.linalg_cholesky_ex: make_cubic_formula(1 / 3),
        aten.cholesky_inverse: make_cubic_formula(2 / 3),
        aten.linalg_solve_triangular: lambda lower, right, **_: lower[0] * math.prod(right),
        aten.cholesky_solve: lambda right, lower, *_, **__: 2 * lower[0] * math.prod(right),
        aten.addmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[1],
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        function()
    return counter.get_total_flops()
