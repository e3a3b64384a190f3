"""The kernels for `means=True`.

Each also takes `mean_diff`, the difference δ = μ_x - μ_y of shape [..., 1, p]. Its `backward`
returns the gradients of X, Y and δ. Chapter 03 derives the terms, under "The means".
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._linalg.backend import allows_host_sync
from .._linalg.factor_ops import ZERO_ROW_JITTER, Ridges, RowSpaceProjection, is_wide
from .._linalg.primitives import (
    add_diagonal_,
    cholesky,
    cholesky_solve,
    inner_product,
    squared_norm,
)
from . import frobenius, transport, transport_unridged
from .affine_invariant import AffineInvariantDistance, FactoredGradient, subtract_jitter_bias
from .registry import KernelResult, register_kernel
from .transport_terms import CovariancePair
from .transport_unridged import clamp_tau

ResultWithMeans = tuple[Tensor, Callable[[], tuple[Tensor, Tensor, Tensor]]]

# The eigenvalues of `airm_with_means` spread with ‖δ‖²/ridge and with the ratio of the two ridges.
# Beyond these limits, float64 cannot resolve the smallest eigenvalue.
_MAX_SQUARED_MEAN_DIFF = 1e10
_MAX_RIDGE_RATIO = 1e16


def _add_squared_mean_diff(
    result: KernelResult, mean_diff: Tensor, weight: float
) -> ResultWithMeans:
    """Add weight·‖δ‖², whose gradient is 2·weight·δ."""
    value, covariance_backward = result
    value = value.add(squared_norm(mean_diff)[..., 0, 0], alpha=weight)
    return value, lambda: (*covariance_backward(), 2 * weight * mean_diff)


@register_kernel
def bures_with_means(x: Tensor, y: Tensor, mean_diff: Tensor, eps: float) -> ResultWithMeans:
    """Compute Bures plus ‖δ‖²."""
    return _add_squared_mean_diff(transport.bures(x, y, eps), mean_diff, 1)


@register_kernel
def frobenius_with_means(x: Tensor, y: Tensor, mean_diff: Tensor) -> ResultWithMeans:
    """Compute the Frobenius loss plus p·‖δ‖²."""
    return _add_squared_mean_diff(frobenius.frobenius(x, y), mean_diff, x.shape[-1])


@register_kernel
def coral_with_means(x: Tensor, y: Tensor, mean_diff: Tensor) -> ResultWithMeans:
    """Compute CORAL plus ‖δ‖²/4p."""
    return _add_squared_mean_diff(frobenius.coral(x, y), mean_diff, 1 / (4 * x.shape[-1]))


def _solve_mean_system(
    pair: CovariancePair, mean_diff: Tensor, tau: float | Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the row r = δ·(τ/2·I + A + B)⁻¹, and the columns X·rᵀ and Y·rᵀ."""
    x, y, ridges = pair.grams.x, pair.grams.y, pair.ridges
    shift = ridges.zero_if_constant(ridges.a + ridges.b).add_(tau / 2)
    lower = cholesky(add_diagonal_(pair.grams.compute_joint(), shift))
    if not is_wide(x, y):
        solution = cholesky_solve(lower, mean_diff.mT).mT
        return solution, x @ solution.mT, y @ solution.mT
    # Woodbury's identity reduces the system to n + m dimensions.
    projections = cholesky_solve(lower, torch.cat([x @ mean_diff.mT, y @ mean_diff.mT], -2))
    projection_x, projection_y = projections.tensor_split([x.shape[-2]], -2)
    solution = (mean_diff - projection_x.mT @ x - projection_y.mT @ y).div_(shift)
    return solution, projection_x, projection_y


def _add_mahalanobis_term(
    result: KernelResult, pair: CovariancePair, mean_diff: Tensor, tau: float | Tensor
) -> ResultWithMeans:
    """Add δ·M⁻¹·δᵀ/2p for M = τ/2·I + A + B, the means' term of unbalanced transport."""
    value, covariance_backward = result
    solution, projection_x, projection_y = _solve_mean_system(pair, mean_diff, tau)

    def backward() -> tuple[Tensor, Tensor, Tensor]:
        """Add the term's gradients, which with r = δ·M⁻¹ are r/p for δ and -rᵀr/2p for M.

        M contains XᵀX and the ridge eps·‖X‖²/p, so grad_x gets -(X·rᵀ)·r/p - (eps/p)·‖r‖²·X/p.
        """
        grad_mean_diff = solution / pair.p
        ridge_term = inner_product(solution, grad_mean_diff)
        decay_x, decay_y = pair.ridges.backward(ridge_term, ridge_term)
        grad_x, grad_y = covariance_backward()
        grad_x.addcmul_(projection_x, grad_mean_diff, value=-1)
        grad_y.addcmul_(projection_y, grad_mean_diff, value=-1)
        grad_x.addcmul_(pair.grams.x, decay_x, value=-1)
        grad_y.addcmul_(pair.grams.y, decay_y, value=-1)
        return grad_x, grad_y, grad_mean_diff

    quadratic_form = inner_product(mean_diff, solution)[..., 0, 0]
    return value.add(quadratic_form, alpha=1 / (2 * pair.p)), backward


@register_kernel
def ridge_ot_with_means(
    x: Tensor, y: Tensor, mean_diff: Tensor, tau: float, eps: float
) -> ResultWithMeans:
    """Compute ridge-OT plus the means' term of unbalanced transport."""
    pair = CovariancePair(x, y, eps)
    if eps == 0:
        result = transport_unridged.compute_ridge_ot(x, y, tau)
        return _add_mahalanobis_term(result, pair, mean_diff, clamp_tau(x, y, tau))
    return _add_mahalanobis_term(transport.compute_ridge_ot(pair, tau), pair, mean_diff, tau)


@register_kernel
def kl_uot_with_means(
    x: Tensor, y: Tensor, mean_diff: Tensor, tau: float, eps: float
) -> ResultWithMeans:
    """Compute KL-UOT plus the means' term of unbalanced transport."""
    pair = CovariancePair(x, y, eps)
    if eps == 0:
        result = transport_unridged.compute_kl_uot(x, y, tau)
        return _add_mahalanobis_term(result, pair, mean_diff, clamp_tau(x, y, tau))
    return _add_mahalanobis_term(transport.compute_kl_uot(pair, tau), pair, mean_diff, tau)


def _check_airm_range(mean_diff: Tensor, ridges: Ridges, min_ridge: Tensor) -> Tensor:
    """Return a mask of the pairs that float64 cannot resolve. The eigh backend raises ValueError."""
    squared_diff = ridges.zero_if_constant(squared_norm(mean_diff))
    means_too_far = squared_diff > _MAX_SQUARED_MEAN_DIFF * min_ridge
    out_of_range = means_too_far | (ridges.a + ridges.b > _MAX_RIDGE_RATIO * min_ridge)
    if allows_host_sync(mean_diff) and out_of_range.any():
        raise ValueError(
            "airm_loss with means=True needs the means of x and y to differ by at most 1e5 times the "
            "square root of the smaller ridge (eps times the mean variance), and their mean variances "
            "by a factor of at most 1e16. One batch may have collapsed."
        )
    return out_of_range


def _factorize_embedded_b(y: Tensor, last_row: Tensor, ridge: Tensor) -> Tensor:
    """Return the factor [[chol(B), δᵀ], [0, t]]/√b of B̂/b, from last_row = [δ, t] and ridge = b.

    Factorizing B̂ itself would lose B to rounding when δ is large.
    """
    factor = pad(cholesky(add_diagonal_(y.mT @ y, ridge)), (0, 1, 0, 1))
    factor[..., -1:] = last_row.mT
    return factor.mul_(ridge.rsqrt())


def _compute_leading_trace(gradient: FactoredGradient) -> Tensor:
    """Return the trace of `gradient` without its last diagonal entry, which has no ridge."""
    last_entry = inner_product(gradient.basis[..., -1:, :], gradient.weighted_basis[..., -1:, :])
    return gradient.trace() - last_entry


@register_kernel
def airm_with_means(x: Tensor, y: Tensor, mean_diff: Tensor, eps: float) -> ResultWithMeans:
    """Compute d²(Â, B̂) for Â = [[A, 0], [0, t²]] and B̂ = [[B + δᵀδ, t·δᵀ], [t·δ, t²]].

    These embed the two Gaussians, with the origin at the mean of X. Every t gives the same distance.
    The choice t² = a makes Â/a the identity outside its leading block, as in `airm`.
    """
    p = x.shape[-1]
    ridges = Ridges(squared_norm(x), squared_norm(y), eps, p)
    a, b = ridges.a, ridges.b
    min_ridge = torch.minimum(a, b)
    out_of_range = _check_airm_range(mean_diff, ridges, min_ridge)

    stacked = torch.cat([y, ridges.zero_if_constant(mean_diff)], -2)  # [[Y], [δ]]
    projection = None
    if is_wide(x, stacked):
        projection = RowSpaceProjection(x, stacked, ZERO_ROW_JITTER * min_ridge)
        x, stacked = projection.x, projection.y
    y, width = stacked[..., :-1, :], stacked.shape[-1]
    embedded = pad(stacked, (0, 1))  # [[Y, 0], [δ, t]], the factor of B̂ without its ridge.
    embedded[..., -1:, -1:] = a.sqrt()

    null_space_dim, offset = p - width, (b / a).log_()
    distance = AffineInvariantDistance(
        cholesky(add_diagonal_((x.mT @ x).div_(a), 1.0)),
        _factorize_embedded_b(y, embedded[..., -1:, :], b),
        eigenvalue_bound=1 + p / eps + _MAX_SQUARED_MEAN_DIFF + _MAX_RIDGE_RATIO,
        offset=offset,
        b_is_factor=True,
    )

    def backward() -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of `airm`, with `embedded` instead of Y and t held constant."""
        grad_a, grad_b = distance.backward()
        grad_trace_x, grad_trace_y = ridges.backward(
            (_compute_leading_trace(grad_a) - 2 * null_space_dim * offset) / a,
            (_compute_leading_trace(grad_b) + 2 * null_space_dim * offset) / b,
        )
        grad_x = grad_a.left_multiply(x, 2 / a, 2 * grad_trace_x)[..., :width]
        grad_stacked = grad_b.left_multiply(embedded, 2 / b)[..., :width]
        grad_stacked[..., :-1, :].addcmul_(y, grad_trace_y, value=2)
        if projection is not None:
            grad_x, grad_stacked = projection.backward(grad_x, grad_stacked)
        grad_y = grad_stacked[..., :-1, :]
        grad_mean_diff = ridges.zero_if_constant(grad_stacked[..., -1:, :])
        return grad_x, grad_y, grad_mean_diff.masked_fill(out_of_range, torch.nan)

    value = ridges.zero_if_constant(distance.value.addcmul(offset, offset, value=null_space_dim))
    value = value.masked_fill(out_of_range, torch.nan)[..., 0, 0]
    if projection is not None:
        value = subtract_jitter_bias(value, projection, a, eps)
    return value, backward
