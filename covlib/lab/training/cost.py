"""The time and the floating-point operations that a loss adds to a training step."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

from scipy.stats import trim_mean
from torch import Tensor

from ..config import Config, RunResult
from ..options import RunOptions
from . import loop, network_training
from .alignment import MethodLoss
from .models import Network
from .speedups import GraphedLoss
from .tasks import Task
from .timing import BenchmarkFunction, IntervalTimer, count_flops

_FLOP_COUNT_STEPS = 10


def _alternate_loss(loss: MethodLoss | None, timer: IntervalTimer) -> MethodLoss:
    """Return a loss that records a timestamp in `timer` at every call, and evaluates `loss` at every other call."""

    def alternating_loss(x: Tensor, y: Tensor, **options: Any) -> Tensor:
        timer.record_timestamp()
        if loss and len(timer.timestamps) % 2:
            return loss(x, y, **options)
        return 0 * x[0, 0]

    if loss:  # Copy the signature, from which `BoundLoss` reads the extra arguments to pass.
        update_wrapper(alternating_loss, loss, updated=())
    return alternating_loss


def measure_step_cost(
    config: Config,
    loss: MethodLoss | None,
    run_options: RunOptions,
    prepare_run: Callable[[Config], tuple[Network, Task]] | None = None,
) -> RunResult:
    """Measure the mean seconds and FLOPs of a training step, with `loss` and without alignment.

    The means include the warm-up, and are NaN if training diverges. Steps with and without the
    loss alternate in one run, so that changes in machine load affect both. `prepare_run` replaces
    `network_training.prepare_run`.
    """

    def prepare_fit(
        config: Config, loss: MethodLoss | None, run_options: RunOptions
    ) -> BenchmarkFunction:
        if prepare_run:
            network, task = prepare_run(config)
        else:
            network, task = network_training.prepare_run(config, run_options)
        network.to(run_options.device)
        return partial(loop.fit, network, task, config, loss, run_options.deadline)

    def count_step_flops(loss: MethodLoss | None) -> float:
        # The FLOP counter cannot see inside a CUDA graph or a compiled network.
        eager_loss = loss.__wrapped__ if isinstance(loss, GraphedLoss) else loss
        eager_options = replace(run_options, without=("compile",))
        fit = prepare_fit(config | {"steps": _FLOP_COUNT_STEPS}, eager_loss, eager_options)
        return count_flops(fit) / _FLOP_COUNT_STEPS

    timer = IntervalTimer(run_options.device)
    try:
        prepare_fit(config, _alternate_loss(loss, timer), run_options)()
        flops = count_step_flops(loss)
    except loop.DIVERGENCE_ERRORS:
        metrics = dict.fromkeys(("seconds", "none_seconds", "flops", "none_flops"), math.nan)
        return {"metrics": metrics, "curves": {}}
    skipped_count = len(timer.timestamps) // 20 * 2  # Covers the window that sets the weight.
    step_seconds = timer.get_intervals()[skipped_count:]
    with_loss, without_loss = trim_mean(step_seconds[::2], 0.1), trim_mean(step_seconds[1::2], 0.1)
    metrics = {
        "seconds": loop.WARMUP_FRACTION * without_loss + (1 - loop.WARMUP_FRACTION) * with_loss,
        "none_seconds": without_loss,
        "flops": flops,
        "none_flops": count_step_flops(None),
    }
    return {"metrics": metrics, "curves": {}}
