"""The inner solver of the scale quotient, for inspecting its scales and its convergence."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from . import _validation, defaults
from ._autograd.factors import are_factors_finite, compute_batch_factor
from ._kernels.newton_solver import minimize
from ._kernels.quotient_objective import QuotientObjective
from ._linalg.factor_ops import StandardizedFactor


@dataclass(frozen=True)
class QuotientSolution:
    """The result of :func:`solve_scale_quotient`."""

    #: The diagonal of the minimizing :math:`D`, with shape ``[p]``.
    scales: Tensor
    #: The distance at :math:`D = I`, then after each step. It never increases. Intermediate values
    #: may have only float32 precision.
    values: list[float]
    #: Whether the solver reached its tolerance within the step limit. With a small ``eps``, the
    #: minimum may be only a local one.
    converged: bool


def solve_scale_quotient(
    x: Tensor, y: Tensor, *, eps: float = defaults.AFFINE_EPS, steps: int | None = None
) -> QuotientSolution:
    """Find the channel scales that :func:`scale_quotient_loss` minimizes over.

    Args:
        x: Features of shape ``[n, p]``.
        y: Features of shape ``[m, p]``.
        eps: The ridge on the correlation matrices.
        steps: The maximum number of Newton steps. ``None`` stops within 1e-4 (relative) of a minimum.

    Returns:
        The scales and the convergence history, which carry no gradient. If an input contains NaN or
        infinity, they are NaN and ``converged`` is False.

    Raises:
        TypeError: If ``x`` or ``y`` is not a floating-point tensor, or an option has the wrong type.
        ValueError: If the shapes are invalid, ``eps`` is out of range, or ``steps`` is negative.
    """
    _validation.check_batch_pair(x, y)
    _validation.check_matrix_size(x.shape[1])
    eps = _validation.validate_eps(eps)
    if steps is not None:
        steps = _validation.validate_count("steps", steps)
    factor_x, factor_y = compute_batch_factor(x.detach()), compute_batch_factor(y.detach())
    if not are_factors_finite(factor_x, factor_y):
        return QuotientSolution(torch.full_like(factor_x[0], math.nan), [math.nan], False)
    objective = QuotientObjective(
        StandardizedFactor(factor_x).compute_correlation(eps),
        StandardizedFactor(factor_y).compute_correlation(eps),
        eps,
    )
    solution = minimize(objective, steps)
    values = [objective.evaluate_origin().value, *solution.values]
    return QuotientSolution(
        scales=solution.iterate.log_scales.exp()[:, 0],
        values=[value.item() for value in values],
        converged=bool(solution.converged),
    )
