"""Reference implementations of the losses: dense float64 definitions, differentiated by autograd.

They are slow, and share no code with `covlib.losses`. They take singular values of Cholesky factors,
which keep the precision that an eigendecomposition of the matrices' product loses. The tests check
them against 80-digit arithmetic. Each loss takes batches `x` [n, p] and `y` [m, p], and the options
of the covlib function of the same name.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.linalg import cholesky, solve_triangular, svdvals

LossFunction = Callable[[Tensor, Tensor], Tensor]


def compute_covariance(x: Tensor) -> Tensor:
    """Return the sample covariance of `x`. That of a constant channel is exactly zero."""
    shifted = x - x[0]
    centered = shifted - shifted.mean(0)
    return centered.T @ centered / (len(x) - 1)


def compute_correlation(x: Tensor, eps: float = 0.0) -> Tensor:
    """Return the correlation matrix of `x`, plus eps·I. A constant channel is uncorrelated."""
    matrix = compute_covariance(x)
    identity = _eye_like(matrix)
    has_variance = matrix.diagonal() > 0
    inverse_std = has_variance / matrix.diagonal().where(has_variance, 1).sqrt()
    return matrix * inverse_std * inverse_std[:, None] * (1 - identity) + (1 + eps) * identity


def compute_ridged_covariances(x: Tensor, y: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return both covariances, each with `eps` times its mean variance added to the diagonal.

    A constant batch, whose mean variance is zero, takes the other batch's ridge.
    """
    covariance_x, covariance_y = compute_covariance(x), compute_covariance(y)
    ridge_x = eps * covariance_x.diagonal().mean()
    ridge_y = eps * covariance_y.diagonal().mean()
    identity = _eye_like(covariance_x)
    return (
        covariance_x + (ridge_x if ridge_x else ridge_y) * identity,
        covariance_y + (ridge_y if ridge_y else ridge_x) * identity,
    )


def _eye_like(matrix: Tensor) -> Tensor:
    return torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)


def _compute_bures_singular_values(a: Tensor, b: Tensor) -> Tensor:
    """Return the eigenvalues of (A^½ B A^½)^½."""
    return svdvals(cholesky(a).T @ cholesky(b))


def _logdet1p(a: Tensor) -> Tensor:
    """Return log det(I + A), accurately for small A."""
    return svdvals(cholesky(a)).square().log1p().sum()


def compute_squared_airm(a: Tensor, b: Tensor) -> Tensor:
    """Return the squared affine-invariant distance between two positive-definite matrices."""
    whitened = solve_triangular(cholesky(a), cholesky(b), upper=False)
    log_eigenvalues = 2 * svdvals(whitened).log()
    return log_eigenvalues.square().sum()


def minimize_over_scales(a: Tensor, b: Tensor, start: Tensor | None = None) -> Tensor:
    """Minimize the squared affine-invariant distance from A to D·B·D over positive diagonal D.

    SciPy's L-BFGS starts from the log-scales `start`, or from zero.
    """

    def compute_scaled_distance(log_scales: Tensor) -> Tensor:
        return compute_squared_airm(a, b * log_scales.exp() * log_scales.exp()[:, None])

    @torch.enable_grad()
    def evaluate_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_scales = torch.tensor(point, device=a.device, requires_grad=True)
        value = compute_scaled_distance(log_scales)
        return value.item(), torch.autograd.grad(value, log_scales)[0].cpu().numpy()

    initial_point = np.zeros(len(a)) if start is None else start.cpu().numpy()
    options = {"ftol": 0, "gtol": 1e-9, "maxcor": 50}
    result = minimize(
        evaluate_objective, initial_point, jac=True, method="L-BFGS-B", options=options
    )
    return compute_scaled_distance(torch.tensor(result.x, device=a.device))


def _compute_factor(x: Tensor) -> Tensor:
    """Return the X for which XᵀX is the covariance of `x`."""
    shifted = x - x[0]
    return (shifted - shifted.mean(0)) / (len(x) - 1) ** 0.5


def _compute_nonzero_singular_values(matrix: Tensor, tolerance: float = 1e-13) -> Tensor:
    """Drop the singular values that are rounding errors, so that they get no gradient."""
    values = svdvals(matrix)
    return values[values > tolerance * values[0]]


def _compute_unridged_logdet_loss(x: Tensor, y: Tensor, scale: float, is_damped: bool) -> Tensor:
    """Compute p times ridge-OT at eps = 0, or 2p times KL-UOT if `is_damped`."""
    factors = [_compute_factor(batch) / scale**0.5 for batch in (x, y)]
    logdets = sum(svdvals(factor).square().log1p().sum() for factor in factors)
    sign, tolerance = 1, 1e-13
    if is_damped:  # Damping shrinks the factors, but not their rounding errors.
        sign, tolerance = -1, tolerance * (1 + torch.cat(factors).norm().item())
        lowers = [cholesky(_eye_like(factor) + factor @ factor.T) for factor in factors]
        factors = list(map(partial(solve_triangular, upper=False), lowers, factors))
    values = _compute_nonzero_singular_values(factors[0] @ factors[1].T, tolerance)
    return logdets - 2 * sign * (sign * values).log1p().sum()


def ridge_ot_loss(x: Tensor, y: Tensor, kappa: float, eps: float = 1e-4) -> Tensor:
    """Compute ridge-OT between the ridged covariances, with τ = kappa·p."""
    p = x.shape[1]
    if eps == 0:
        return _compute_unridged_logdet_loss(x, y, kappa * p, is_damped=False) / p
    a, b = (matrix / (kappa * p) for matrix in compute_ridged_covariances(x, y, eps))
    cross_term = _compute_bures_singular_values(a, b).log1p().sum()
    return (_logdet1p(a) + _logdet1p(b) - 2 * cross_term) / p


def kl_uot_loss(x: Tensor, y: Tensor, kappa: float, eps: float = 1e-4) -> Tensor:
    """Compute the exact KL-unbalanced transport loss between the ridged covariances."""
    p = x.shape[1]
    if eps == 0:
        return _compute_unridged_logdet_loss(x, y, kappa * p / 2, is_damped=True) / (2 * p)
    a, b = (2 * matrix / (kappa * p) for matrix in compute_ridged_covariances(x, y, eps))
    shrunk_a, shrunk_b = (torch.linalg.solve(m + _eye_like(m), m) for m in (a, b))
    cross_term = (-_compute_bures_singular_values(shrunk_a, shrunk_b)).log1p().sum()
    return (_logdet1p(a) + _logdet1p(b) + 2 * cross_term) / (2 * p)


def bures_loss(x: Tensor, y: Tensor, eps: float = 1e-4) -> Tensor:
    """Compute the squared Bures distance between the ridged covariances."""
    a, b = compute_ridged_covariances(x, y, eps)
    if eps == 0:
        values = _compute_nonzero_singular_values(_compute_factor(x) @ _compute_factor(y).T)
    else:
        values = _compute_bures_singular_values(a, b)
    return a.trace() + b.trace() - 2 * values.sum()


def airm_loss(x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Compute the squared affine-invariant distance between the ridged covariances."""
    return compute_squared_airm(*compute_ridged_covariances(x, y, eps))


def correlation_airm_loss(x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Compute the squared affine-invariant distance between the ridged correlation matrices."""
    return compute_squared_airm(compute_correlation(x, eps), compute_correlation(y, eps))


def scale_quotient_loss(x: Tensor, y: Tensor, eps: float, start: Tensor | None = None) -> Tensor:
    """Minimize `correlation_airm_loss` over channel scales, from the log-scales `start`."""
    return minimize_over_scales(compute_correlation(x, eps), compute_correlation(y, eps), start)


def frobenius_loss(x: Tensor, y: Tensor) -> Tensor:
    """Compute the squared Frobenius distance between the covariances."""
    return (compute_covariance(x) - compute_covariance(y)).square().sum()


def coral_loss(x: Tensor, y: Tensor) -> Tensor:
    """Compute `frobenius_loss` divided by 4p²."""
    return frobenius_loss(x, y) / (4 * x.shape[1] ** 2)


def correlation_loss(x: Tensor, y: Tensor) -> Tensor:
    """Compute the squared Frobenius distance between the correlation matrices."""
    return (compute_correlation(x) - compute_correlation(y)).square().sum()


def mmd_loss(x: Tensor, y: Tensor, bandwidth: float = 1.0) -> Tensor:
    """Compute the Gaussian-kernel MMD from pairwise differences, which avoids cancellation."""
    samples = torch.cat([x, y])
    distances = torch.cdist(samples, samples, compute_mode="donot_use_mm_for_euclid_dist")
    squared_distances = distances.square()
    kernel_scale = bandwidth * (squared_distances.mean().item() or 1)
    weights = torch.cat([x.new_full((len(x),), 1 / len(x)), y.new_full((len(y),), -1 / len(y))])
    return weights @ (squared_distances / -kernel_scale).expm1() @ weights


def compute_value_and_gradient(loss: LossFunction, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return `loss(x, y)` and its gradients on `x` and `y`, concatenated, both in float64."""
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    value = loss(x, y)
    gradient = torch.cat(torch.autograd.grad(value, (x, y)))
    return value.detach().double(), gradient.double()


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ‖actual − expected‖ / ‖expected‖."""
    return ((actual - expected).norm() / expected.norm()).item()
