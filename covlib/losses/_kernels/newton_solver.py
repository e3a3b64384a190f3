"""The inner solver of `scale_quotient_loss`: truncated Newton steps with a backtracking line search.

Batch items are solved together. Per-item masks make each result independent of the other items.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .newton_start import SMALL_EPS, Start, compute_start
from .newton_step import (
    FIRST_STEP_CG_ITERATIONS,
    MAX_STEP_LENGTH,
    compute_newton_step,
    estimate_squared_newton_decrement,
)
from .quotient_objective import Iterate, QuotientObjective

# The solver stops when f is within this relative distance of a minimum.
_DEFAULT_TOLERANCE = 1e-4  # With steps=None.
_ROUNDING_TOLERANCE = 1e-15  # With a given number of steps.
_DEFAULT_MAX_STEPS = 100
_MAX_CG_ITERATIONS = 20
_MAX_LINE_SEARCH_TRIALS = 8


class Solution(NamedTuple):
    iterate: Iterate
    values: list[Tensor]  # The objective after each step.
    converged: Tensor


def minimize(
    objective: QuotientObjective, steps: int | None, start: Start | None = None
) -> Solution:
    """Minimize `objective` over the log-scales.

    Args:
        objective: The function to minimize.
        steps: The maximum number of steps, or None to stop at the default tolerance. Given a number,
            the matmul backend runs every step, and never synchronizes with the host.
        start: The starting point. By default, `compute_start` selects it.
    """
    max_steps = _DEFAULT_MAX_STEPS if steps is None else steps
    tolerance = _DEFAULT_TOLERANCE if steps is None else _ROUNDING_TOLERANCE
    early_stopping = objective.uses_eigh or steps is None
    with torch.autocast("cpu", enabled=False):  # Autocast would round the float32 steps.
        if start is None:
            start = compute_start(objective, max_steps, early_stopping)
        if early_stopping:
            return _run_until_converged(objective, start, max_steps, tolerance)
        return _run_fixed_steps(objective, start, max_steps, tolerance)


def _run_until_converged(
    objective: QuotientObjective, start: Start, max_steps: int, tolerance: float
) -> Solution:
    """Take Newton steps until every item has converged, stalled or taken `max_steps` steps."""
    iterate, values, step_counts, preconditioner = start
    converged = _is_converged(objective, iterate, tolerance)
    stalled = torch.zeros_like(converged)  # Rounding errors hide any further decrease.
    for _ in range(max_steps):
        active = ~(converged | stalled) & (step_counts < max_steps)
        if not active.any():
            break
        cg_iterations = _select_cg_iterations(objective, not values, _MAX_CG_ITERATIONS)
        step = compute_newton_step(objective, iterate, active, cg_iterations, preconditioner)
        objective.extend_domain(MAX_STEP_LENGTH)
        iterate, failed = _run_line_search(objective, iterate, step, active)
        stalled |= failed
        if (active & ~failed).any():
            values.append(iterate.value)
        converged = _is_converged(objective, iterate, tolerance)
        step_counts = step_counts + active
    if stalled.any():
        converged |= stalled & _is_converged(objective, iterate, _DEFAULT_TOLERANCE)
    return Solution(iterate, values, converged)


def _run_fixed_steps(
    objective: QuotientObjective, start: Start, max_steps: int, tolerance: float
) -> Solution:
    """Run `max_steps` iterations without a host sync. A rejected step is retried at half its size."""
    iterate, values, step_counts, preconditioner = start
    converged = _is_converged(objective, iterate, tolerance)
    step_size = torch.ones_like(iterate.value)
    # CG cannot stop early here, so limit it by the square root of the Hessian's condition number.
    max_cg_iterations = min(_MAX_CG_ITERATIONS, math.ceil(2.6 * math.sqrt(1 + 1 / objective.eps)))
    for _ in range(max_steps):
        active = ~converged & (step_counts < max_steps)
        cg_iterations = _select_cg_iterations(objective, not values, max_cg_iterations)
        step = compute_newton_step(
            objective, iterate, active, cg_iterations, preconditioner, early_stopping=False
        )
        objective.extend_domain(MAX_STEP_LENGTH)
        iterate, failed = _try_step(objective, iterate, step_size * step, active)
        step_size = (step_size / 2).where(failed, 1)
        values.append(iterate.value)
        converged = _is_converged(objective, iterate, tolerance)
        step_counts = step_counts + active
    return Solution(iterate, values, converged)


def _select_cg_iterations(objective: QuotientObjective, is_first_step: bool, limit: int) -> int:
    """Return the number of conjugate gradient iterations for a step, which is normally `limit`.

    A first step uses `FIRST_STEP_CG_ITERATIONS` if `compute_start` could not take it in float32.
    """
    if is_first_step and objective.eps >= SMALL_EPS and not objective.allows_float32:
        return FIRST_STEP_CG_ITERATIONS
    return limit


def _try_step(
    objective: QuotientObjective, iterate: Iterate, step: Tensor, active: Tensor
) -> tuple[Iterate, Tensor]:
    """Take `step` where it decreases f. Also return a mask of the active items where it did not."""
    trial = objective.evaluate(iterate.log_scales + step.where(active, 0))
    is_accepted = active & (trial.value < iterate.value)
    return trial.where(is_accepted, iterate), active & ~is_accepted


def _run_line_search(
    objective: QuotientObjective, iterate: Iterate, step: Tensor, active: Tensor
) -> tuple[Iterate, Tensor]:
    """Halve `step` until it decreases f. Also return a mask of the items where it never did."""
    for _ in range(_MAX_LINE_SEARCH_TRIALS):
        iterate, active = _try_step(objective, iterate, step, active)
        if not active.any():
            break
        step = step / 2
    return iterate, active


def _is_converged(objective: QuotientObjective, iterate: Iterate, tolerance: float) -> Tensor:
    """Return a mask of the items where f is estimated to be within `tolerance` of a minimum."""
    # The diagonal overestimates the curvature by up to about 1/eps, so tighten the test to match.
    threshold = min(1, 2 * objective.eps) * tolerance * iterate.value + 2e-24
    return estimate_squared_newton_decrement(iterate) <= threshold
