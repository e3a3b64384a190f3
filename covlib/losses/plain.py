"""Ridge-OT and the scale quotient exactly as first proposed: references and baselines, not for training.

They compute in the input's dtype, and autograd differentiates through ``eigh``. With no more samples
than features, their float32 gradients are inaccurate or not finite.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import _validation, defaults
from ._linalg.primitives import add_diagonal
from .functional import resolve_tau


def ridge_ot_loss(
    x: Tensor,
    y: Tensor,
    *,
    kappa: float | None = None,
    tau: float | None = None,
    eps: float = defaults.TRANSPORT_EPS,
) -> Tensor:
    """Compute the value of :func:`covlib.ridge_ot_loss` with two matrix square roots.

    Args:
        x: Features of shape ``[n, p]``.
        y: Features of shape ``[m, p]``.
        kappa: Sets ``tau = kappa * p``. It is 0.01 if neither it nor ``tau`` is given.
        tau: A fixed penalty, instead of ``kappa``.
        eps: The ridge, as a fraction of a batch's mean variance.

    Returns:
        The loss, a scalar in the input's dtype.

    Raises:
        TypeError: If ``x`` or ``y`` is not a floating-point tensor, or an option has the wrong type.
        ValueError: If a shape or an option is invalid, or both ``kappa`` and ``tau`` are given.
    """
    tau = resolve_tau(x, kappa, tau)
    covariances = _compute_covariances(x, y)
    eps = _validation.validate_eps(eps)
    a, b = (add_diagonal(matrix, eps * matrix.diagonal().mean()) for matrix in covariances)
    sqrt_a = _map_eigenvalues(_clamped_sqrt, a)
    c = _map_eigenvalues(_clamped_sqrt, sqrt_a @ b @ sqrt_a)
    logdet_a, logdet_b, logdet_c = (
        (torch.linalg.eigvalsh(matrix) / tau).log1p().sum() for matrix in (a, b, c)
    )
    return (logdet_a + logdet_b - 2 * logdet_c) / len(a)


def scale_quotient_loss(
    x: Tensor,
    y: Tensor,
    *,
    eps: float = 1e-4,
    steps: int = 3,
    step_size: float = 0.01,
    cholesky: bool = False,
) -> Tensor:
    """Compute the affine-invariant distance after a few gradient steps on the channel scales.

    Unlike :func:`covlib.scale_quotient_loss`, this works on covariances with an absolute ridge, and
    is not invariant to per-channel scales. The proposal also allows Newton steps.

    Args:
        x: Features of shape ``[n, p]``.
        y: Features of shape ``[m, p]``.
        eps: The absolute ridge. The proposal gives no value, so the default is ridge-OT's.
        steps: The number of gradient steps on the log-scales, which start at zero.
        step_size: The learning rate of those steps.
        cholesky: Whiten by a Cholesky factor instead of an inverse square root. The value is the
            same, and the gradient stays finite when eigenvalues are repeated.

    Returns:
        The loss, a scalar in the input's dtype. Its gradient treats the scales as constants.

    Raises:
        TypeError: If ``x`` or ``y`` is not a floating-point tensor, or an option has the wrong type.
        ValueError: If a shape or an option is invalid.
    """
    covariances = _compute_covariances(x, y)
    eps = _validation.validate_eps(eps)
    steps = _validation.validate_count("steps", steps)
    step_size = _validation.validate_positive("step_size", step_size)
    a, b = (add_diagonal(matrix, eps) for matrix in covariances)
    whitener = torch.linalg.cholesky(a).inverse() if cholesky else _map_eigenvalues(torch.rsqrt, a)

    log_scales = torch.zeros_like(a[0])
    for _ in range(steps):
        with torch.enable_grad():
            distance = _compute_distance(log_scales.requires_grad_(), whitener.detach(), b.detach())
            (gradient,) = torch.autograd.grad(distance, log_scales)
        log_scales = log_scales.detach() - step_size * gradient
    return _compute_distance(log_scales, whitener, b)


def _compute_distance(log_scales: Tensor, whitener: Tensor, b: Tensor) -> Tensor:
    """Return d²(A, D·B·D), for D = diag(exp(log_scales)) and whitener·A·whitenerᵀ = I."""
    transform = whitener * log_scales.exp()
    return torch.linalg.eigvalsh(transform @ b @ transform.T).log().square().sum()


def _compute_covariances(x: Tensor, y: Tensor) -> list[Tensor]:
    """Validate both batches, and return their sample covariances."""
    _validation.check_batch_pair(x, y)
    _validation.check_matrix_size(x.shape[1])
    return [torch.atleast_2d(torch.cov(batch.T)) for batch in (x, y)]


def _clamped_sqrt(values: Tensor) -> Tensor:
    return values.clamp_min(0).sqrt()


def _map_eigenvalues(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    """Return the symmetric `matrix` with `function` applied to its eigenvalues."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix)
    return (eigenvectors * function(eigenvalues)) @ eigenvectors.T
