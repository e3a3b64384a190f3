"""The kernels of the entrywise distances: Frobenius, CORAL and the correlation loss."""

from torch import Tensor

from .._linalg.factor_ops import GramMatrices, StandardizedFactor, is_wide
from .._linalg.primitives import add_product_, squared_norm
from .registry import KernelResult, register_kernel


@register_kernel
def frobenius(x: Tensor, y: Tensor, weight: float = 1.0) -> KernelResult:
    """Compute weight·‖XᵀX - YᵀY‖²."""
    # With the gradient, Gram matrices cost about 4(n + m)²p flops, and covariances 4(n + m)p².
    if is_wide(x, y):
        return _compute_from_grams(x, y, weight)
    return _compute_from_covariances(x, y, weight)


def _compute_from_grams(x: Tensor, y: Tensor, weight: float) -> KernelResult:
    """Compute weight·(‖XXᵀ‖² + ‖YYᵀ‖² - 2·‖XYᵀ‖²). The gradient of each ‖M‖² is 2·M."""
    grams = GramMatrices(x, y, wide=True)
    assert grams.xy is not None
    xx, yy, xy = grams.xx, grams.yy, grams.xy
    value = squared_norm(xx) + squared_norm(yy) - 2 * squared_norm(xy)

    def backward() -> tuple[Tensor, Tensor]:
        return grams.backward(xx, yy, -2 * xy, 2 * weight)

    return weight * value[..., 0, 0], backward


def _compute_from_covariances(x: Tensor, y: Tensor, weight: float) -> KernelResult:
    """Compute weight·‖Δ‖² for Δ = XᵀX - YᵀY. The gradients are 4·weight·X·Δ and -4·weight·Y·Δ."""
    difference = add_product_(x.mT @ x, y.mT, y, alpha=-1)

    def backward() -> tuple[Tensor, Tensor]:
        grad_x = x @ difference.mul_(4 * weight)
        grad_y = y @ difference.neg_()
        return grad_x, grad_y

    return weight * squared_norm(difference)[..., 0, 0], backward


@register_kernel
def coral(x: Tensor, y: Tensor) -> KernelResult:
    """Compute ‖XᵀX - YᵀY‖²/4p²."""
    return frobenius(x, y, 1 / (4 * x.shape[-1] ** 2))


@register_kernel
def correlation(x: Tensor, y: Tensor) -> KernelResult:
    """Compute ‖R_x - R_y‖² for the correlation matrices R."""
    standardized_x, standardized_y = StandardizedFactor(x), StandardizedFactor(y)
    value, frobenius_backward = frobenius(standardized_x.factor, standardized_y.factor)

    def backward() -> tuple[Tensor, Tensor]:
        grad_x, grad_y = frobenius_backward()
        return standardized_x.backward(grad_x), standardized_y.backward(grad_y)

    # For a dead channel, factorᵀ·factor has 0 on the diagonal where R has 1. So each channel that is
    # dead in exactly one batch has added 1 to `value`.
    mismatch_count = (standardized_x.is_dead ^ standardized_y.is_dead).sum((-2, -1))
    return value - mismatch_count, backward
