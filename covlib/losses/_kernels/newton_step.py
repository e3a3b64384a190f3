"""One truncated Newton step on the quotient's objective, by preconditioned conjugate gradients (CG).

The all-ones vector scales every channel alike, and is an eigenvector of the Hessian with eigenvalue
8. So the step along it is exact, and CG runs in the subspace of zero-mean vectors.
"""

from torch import Tensor

from .._linalg.primitives import inner_product
from .quotient_objective import Iterate, QuotientObjective

MAX_STEP_LENGTH = 1  # The limit that `clip_step` puts on each entry of a step.
FIRST_STEP_CG_ITERATIONS = 2  # A step from u = 0 gains little from more.


def subtract_mean(column: Tensor) -> Tensor:
    return column - column.mean(-2, keepdim=True)


def clip_step(step: Tensor) -> Tensor:
    """Scale `step` down so that no entry exceeds 1 in magnitude."""
    return step / step.abs().amax(-2, keepdim=True).clamp_min_(1)


def _compute_uniform_step(iterate: Iterate) -> Tensor:
    """Return the Newton step along the all-ones vector."""
    return iterate.gradient.mean(-2, keepdim=True) / -8


def _precondition(iterate: Iterate, vector: Tensor, preconditioner: Tensor | None = None) -> Tensor:
    """Approximate Hessian⁻¹·vector on zero-mean vectors, by default from the Hessian's diagonal."""
    if preconditioner is None:
        return subtract_mean(subtract_mean(vector) / iterate.hessian_diagonal)
    return preconditioner @ subtract_mean(vector)


def estimate_squared_newton_decrement(iterate: Iterate) -> Tensor:
    """Estimate ∇fᵀ·Hessian⁻¹·∇f, which near a minimum is twice the distance of f above it."""
    negative_step = _precondition(iterate, iterate.gradient) - _compute_uniform_step(iterate)
    return inner_product(iterate.gradient, negative_step)


def compute_newton_step(
    objective: QuotientObjective,
    iterate: Iterate,
    active: Tensor,
    max_iterations: int,
    preconditioner: Tensor | None = None,
    early_stopping: bool = True,
) -> Tensor:
    """Solve Hessian·step = -gradient approximately, and return the clipped step.

    Args:
        objective: Supplies the Hessian-vector product.
        iterate: The current point.
        active: A mask of the batch items to solve for. The others get only the uniform step.
        max_iterations: The limit on CG iterations.
        preconditioner: A dense approximation of Hessian⁻¹, up to a scalar.
        early_stopping: Whether to stop once no item is active, which synchronizes with the host.
    """
    compute_hvp = objective.make_hvp(iterate)
    step, residual = _compute_uniform_step(iterate), -iterate.gradient
    direction = _precondition(iterate, residual, preconditioner)
    squared_residual = inner_product(residual, direction)  # In the preconditioner's norm.
    threshold = squared_residual * (1e-4 if preconditioner is None else 1e-3)
    active = active & (squared_residual > 0)
    for iteration in range(max_iterations):
        hvp = compute_hvp(direction)
        curvature = inner_product(direction, hvp)
        # With negative curvature, its magnitude sets the step size, and this iteration is the last.
        step_size = (squared_residual / curvature.abs().clamp_min_(1e-30)).where(active, 0)
        step = step.addcmul(step_size, direction)
        if iteration + 1 == max_iterations:
            break
        residual = residual.addcmul(step_size, hvp, value=-1)
        preconditioned = _precondition(iterate, residual, preconditioner)
        previous_squared_residual = squared_residual
        squared_residual = inner_product(residual, preconditioned)
        active = active & (curvature > 0) & (squared_residual > threshold)
        if early_stopping and not active.any():
            break
        momentum = (squared_residual / previous_squared_residual).where(active, 0)
        direction = preconditioned.addcmul_(momentum, direction)
    return clip_step(step)
