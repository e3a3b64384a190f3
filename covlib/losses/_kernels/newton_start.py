"""Starting points for the quotient's Newton solver. Equation numbers refer to chapter 02."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._linalg.primitives import (
    add_diagonal_,
    cholesky,
    cholesky_inverse,
    cholesky_solve,
    diagonal,
    inner_product,
    sum_last_dim,
)
from .newton_step import FIRST_STEP_CG_ITERATIONS, clip_step, compute_newton_step, subtract_mean
from .quotient_objective import Iterate, QuotientObjective

# With a smaller ridge, float32 is too imprecise for the objective, and u = 0 is a poor start.
SMALL_EPS = 0.05


class Start(NamedTuple):
    """A float64 starting point, and the steps that reached it from u = 0."""

    iterate: Iterate
    values: list[Tensor]  # The objective after each of those steps.
    step_counts: Tensor  # For each batch item.
    preconditioner: Tensor | None = None  # For `compute_newton_step`.


def compute_start(objective: QuotientObjective, max_steps: int, early_stopping: bool) -> Start:
    """Select the starting point that suits the ridge and the backend, within `max_steps` steps."""
    if max_steps > 0 and objective.eps < SMALL_EPS:
        return _start_from_surrogate(objective, early_stopping)
    if max_steps > 0 and objective.allows_float32:
        return _start_in_float32(objective, max_steps)
    return start_at_origin(objective)


def start_at_origin(objective: QuotientObjective) -> Start:
    """Start at u = 0."""
    iterate = objective.evaluate_origin()
    return Start(iterate, [], torch.zeros_like(iterate.value, dtype=torch.int64))


def _start_from_surrogate(objective: QuotientObjective, early_stopping: bool) -> Start:
    """Start near the minimum of the surrogate in equation (6), or at u = 0 if f is lower there.

    With a small ridge, both f and the surrogate are minimized mainly by aligning the null spaces.
    """
    inverse_p = cholesky_inverse(objective.cholesky_p)
    inverse_q = cholesky_inverse(objective.cholesky_q)
    preconditioner = _compute_dense_preconditioner(objective, inverse_p, inverse_q)
    log_scales = _minimize_surrogate(inverse_p.mul_(objective.q), inverse_q.mul_(objective.p))
    # The mean of u that minimizes f is the one with det(DQD) = det(P).
    log_ratios = (diagonal(objective.cholesky_p) / diagonal(objective.cholesky_q)).log_()
    objective.extend_domain(math.inf)
    iterate = objective.evaluate(subtract_mean(log_scales) + log_ratios.mean(-1, keepdim=True))

    origin = None if objective.uses_eigh else objective.evaluate_origin()
    origin_value = objective.compute_origin_value() if origin is None else origin.value
    is_lower = iterate.value < origin_value
    if not (early_stopping and is_lower.all()):
        iterate = iterate.where(is_lower, origin or objective.evaluate_origin())
    values = [] if early_stopping and not is_lower.any() else [iterate.value]
    return Start(iterate, values, is_lower.long(), preconditioner)


def _compute_dense_preconditioner(
    objective: QuotientObjective, inverse_p: Tensor, inverse_q: Tensor
) -> Tensor:
    """Return (2I + P∘P⁻¹ + Q∘Q⁻¹)⁻¹, from the sum of equation (5) for P and for Q."""
    hessian = add_diagonal_((inverse_p * objective.p).addcmul_(inverse_q, objective.q), 2.0)
    return cholesky_inverse(cholesky(hessian))


def _minimize_surrogate(inverse_p_times_q: Tensor, inverse_q_times_p: Tensor) -> Tensor:
    """Take two Newton steps on equation (6) from u = 0, given P⁻¹∘Q and Q⁻¹∘P, and return u.

    The surrogate sums the entries of G = P⁻¹∘Q∘exp(uᵢ + uⱼ) and H = Q⁻¹∘P∘exp(-uᵢ - uⱼ). Half its
    gradient is (G - H)·1, and half its Hessian is G + H + diag((G + H)·1).
    """
    log_scales = torch.zeros_like(inverse_p_times_q[..., :1])
    for _ in range(2):
        scales = log_scales.exp()
        scale_products = scales * scales.mT
        increasing = inverse_p_times_q * scale_products  # G
        decreasing = inverse_q_times_p / scale_products  # H
        gradient = sum_last_dim(increasing) - sum_last_dim(decreasing)
        hessian = increasing.add_(decreasing)
        add_diagonal_(hessian, sum_last_dim(hessian).abs_().mT)  # `abs_` keeps it definite.
        log_scales = log_scales - clip_step(cholesky_solve(cholesky(hessian), gradient))
    return log_scales


class _PendingStep(NamedTuple):
    """A step that has not been evaluated yet. It is zero for a batch item that has none."""

    step: Tensor
    predicted_decrease: Tensor


def _start_in_float32(objective: QuotientObjective, max_steps: int) -> Start:
    """Take the first Newton steps in float32, and evaluate the last of them in float64."""
    (previous, values, step_counts, _), pending = _take_float32_steps(objective, max_steps)
    iterate = objective.evaluate((previous.log_scales + pending.step).double())
    is_accepted = _matches_prediction(previous, iterate, pending.predicted_decrease)
    is_rejected = ~is_accepted & (pending.predicted_decrease > 0)
    if is_rejected.any():
        iterate = objective.evaluate((previous.log_scales + pending.step * is_accepted).double())
    if is_accepted.any():
        values.append(iterate.value)
    elif values:
        values[-1] = iterate.value  # The same point, now in float64.
    return Start(iterate, values, step_counts + is_accepted)


def _take_float32_steps(objective: QuotientObjective, max_steps: int) -> tuple[Start, _PendingStep]:
    """Take Newton steps in float32 while they decrease f by a large and correctly predicted amount.

    Return the float32 state, and each item's final step, which the caller evaluates in float64.
    """
    iterate = objective.evaluate_origin(torch.float32)
    values: list[Tensor] = []
    active = torch.ones_like(iterate.value, dtype=torch.bool)
    step_counts = torch.zeros_like(active, dtype=torch.int64)
    pending = _PendingStep(torch.zeros_like(iterate.log_scales), torch.zeros_like(iterate.value))
    large_fraction = 0.15 * min(1, objective.eps) ** 0.5
    while True:
        cg_iterations = 4 if values else FIRST_STEP_CG_ITERATIONS
        step = compute_newton_step(objective, iterate, active, cg_iterations)
        predicted_decrease = inner_product(iterate.gradient, step) / -2
        active = active & (predicted_decrease > 1e-5 * iterate.value)  # Resolvable in float32.

        is_large = predicted_decrease >= large_fraction * iterate.value
        stays_in_float32 = is_large & (len(values) + 1 < max_steps)
        is_final = active & ~stays_in_float32
        pending = _PendingStep(
            step.where(is_final, pending.step),
            predicted_decrease.where(is_final, pending.predicted_decrease),
        )
        active = active & stays_in_float32
        if not active.any():
            break

        trial = objective.evaluate(iterate.log_scales + step.where(active, 0))
        active = active & _matches_prediction(iterate, trial, predicted_decrease)
        if not active.any():
            break
        iterate = trial.where(active, iterate)
        step_counts = step_counts + active
        values.append(iterate.value)
    return Start(iterate, values, step_counts), pending


def _matches_prediction(before: Iterate, after: Iterate, predicted_decrease: Tensor) -> Tensor:
    """Return a mask of the items where f decreased by `predicted_decrease`, to within 50%."""
    return (before.value - after.value - predicted_decrease).abs() < 0.5 * predicted_decrease
