"""Operations on covariance factors, each with a hand-derived backward pass.

The factors X [..., n, p] and Y [..., m, p] satisfy XᵀX = S_x and YᵀY = S_y, the two covariances.
Each class runs its forward pass in `__init__`.
"""

import torch
from torch import Tensor

from .primitives import (
    FLOAT64_EPS,
    add_diagonal_,
    add_product_,
    cholesky,
    compute_gram,
    diagonal,
    may_be_true,
    multiply_upper,
    solve_lower_transposed,
    trace,
)

#: Relative jitter on a Gram matrix's diagonal, per row of that matrix.
JITTER_PER_ROW = 4 * FLOAT64_EPS
#: Absolute jitter, relative to the ridge, which lets a Gram matrix have zero rows.
ZERO_ROW_JITTER = 1e-30
# The jitter of a Gram matrix that is zero. It is below every supported variance.
_MIN_JITTER = 1e-200


def is_wide(x: Tensor, y: Tensor) -> bool:
    """Return True if n + m < p, so that the rows of both factors span a proper subspace."""
    return x.shape[-2] + y.shape[-2] < x.shape[-1]


class GramMatrices:
    """The Gram matrices that determine a rotation-invariant loss.

    If `wide`, then `xx`, `yy` and `xy` are XXᵀ, YYᵀ and XYᵀ. Otherwise they are XᵀX, YᵀY and None.
    """

    def __init__(self, x: Tensor, y: Tensor, wide: bool) -> None:
        self.x, self.y = x, y
        self.xx = compute_gram(x.mT if wide else x)
        self.yy = compute_gram(y.mT if wide else y)
        self.xy = x @ y.mT if wide else None

    def compute_joint(self) -> Tensor:
        """Return the Gram matrix of X stacked on Y."""
        if self.xy is None:
            return self.xx + self.yy
        top = torch.cat([self.xx, self.xy], -1)
        bottom = torch.cat([self.xy.mT, self.yy], -1)
        return torch.cat([top, bottom], -2)

    def backward(
        self, grad_xx: Tensor, grad_yy: Tensor, grad_xy: Tensor | None, weight: float
    ) -> tuple[Tensor, Tensor]:
        """Return `weight` times the gradients of X and Y, for symmetric `grad_xx` and `grad_yy`.

        By the product rule, grad_x = 2·X·grad_xx if tall, and 2·grad_xx·X + grad_xy·Y if wide.
        """
        grad_xx, grad_yy = grad_xx * (2 * weight), grad_yy * (2 * weight)
        if grad_xy is None:
            return self.x @ grad_xx, self.y @ grad_yy
        grad_xy = grad_xy * weight
        grad_x = add_product_(grad_xy @ self.y, grad_xx, self.x)
        grad_y = add_product_(grad_xy.mT @ self.x, grad_yy, self.y)
        return grad_x, grad_y


class Ridges:
    """The ridges a = eps·tr(XᵀX)/p and b = eps·tr(YᵀY)/p: equation (1) of chapter 01.

    A constant batch has trace 0, and uses the other batch's ridge. If both are constant, both
    ridges are 1, and `zero_if_constant` sets the loss to 0.
    """

    def __init__(self, trace_x: Tensor, trace_y: Tensor, eps: float, p: int) -> None:
        self.scale = eps / p
        self.a, self.b = a, b = self.scale * trace_x, self.scale * trace_y
        any_constant = torch.minimum(a, b) == 0
        self.any_constant = any_constant if may_be_true(any_constant) else None
        if self.any_constant is not None:
            self.both_constant = a + b == 0
            shared_ridge = a + b + self.both_constant
            self.a = shared_ridge.where(any_constant, a)
            self.b = shared_ridge.where(any_constant, b)

    def zero_if_constant(self, tensor: Tensor) -> Tensor:
        """Return `tensor` with 0 wherever both batches are constant."""
        return tensor if self.any_constant is None else tensor.masked_fill(self.both_constant, 0)

    def backward(self, grad_a: Tensor, grad_b: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the traces: eps/p times grad_a and grad_b, or their sum if shared.

        The result for a constant batch is arbitrary, since it multiplies a factor that is zero.
        """
        if self.any_constant is not None:
            grad_shared = grad_a + grad_b
            grad_a = grad_shared.where(self.any_constant, grad_a)
            grad_b = grad_shared.where(self.any_constant, grad_b)
        return self.scale * grad_a, self.scale * grad_b


class StandardizedFactor:
    """A factor with unit-norm columns, so that factorᵀ·factor is the correlation matrix R.

    A dead channel, which has zero variance, keeps its column of zeros.
    """

    def __init__(self, x: Tensor) -> None:
        variances = x.square().sum(-2, keepdim=True)
        self.is_dead = variances == 0
        self.inverse_std = variances.rsqrt_().masked_fill_(self.is_dead, 0)
        self.factor = x * self.inverse_std

    def compute_correlation(self, eps: float) -> Tensor:
        """Return R + eps·I, where R has a unit diagonal even for dead channels."""
        correlation = self.factor.mT @ self.factor
        diagonal(correlation).fill_(1 + eps)
        return correlation

    def backward(self, grad_factor: Tensor) -> Tensor:
        """Return the gradient of X, and overwrite `grad_factor` with it.

        For a column z = x/‖x‖ with gradient g, the gradient of x is (g - z·zᵀg)/‖x‖.
        """
        radial = (grad_factor * self.factor).sum(-2, keepdim=True)
        return grad_factor.addcmul_(self.factor, radial, value=-1).mul_(self.inverse_std)


def compute_row_coordinates(gram: Tensor, absolute_jitter: float | Tensor) -> Tensor:
    """Return the coordinates of some rows in an orthonormal basis of their span. Overwrites `gram`.

    They are the Cholesky factor of the rows' Gram matrix. Relative jitter lets the rows be linearly
    dependent, and `absolute_jitter` lets them be zero.
    """
    jitter = JITTER_PER_ROW * gram.shape[-1] * diagonal(gram) + absolute_jitter
    return cholesky(add_diagonal_(gram, jitter))


def compute_row_coefficients(vectors: Tensor, row_coordinates: Tensor) -> Tensor:
    """Return vectors·row_coordinates⁻¹, which writes each vector as a combination of the rows."""
    return solve_lower_transposed(row_coordinates, vectors.mT).mT


class CompressedFactor:
    """A factor with at most p rows and the same covariance as X: R from X = Q·R if X is taller."""

    def __init__(self, x: Tensor) -> None:
        self.input = self.matrix = x
        self.is_compressed = x.shape[-2] > x.shape[-1]
        if self.is_compressed:
            gram = compute_gram(x)
            absolute_jitter = ZERO_ROW_JITTER * trace(gram) + _MIN_JITTER
            self.matrix = compute_row_coordinates(gram, absolute_jitter).mT

    def multiply(self, right: Tensor) -> Tensor:
        """Return matrix·right."""
        return multiply_upper(self.matrix, right) if self.is_compressed else self.matrix @ right

    def backward(self, grad_matrix: Tensor) -> Tensor:
        """Return the gradient of X, which is Q·grad_matrix for a loss that depends on XᵀX alone."""
        if not self.is_compressed:
            return grad_matrix
        return self.input @ solve_lower_transposed(self.matrix.mT, grad_matrix)


class RowSpaceProjection:
    """X and Y in an orthonormal basis of their joint row space, which has n + m dimensions.

    `y` has shape [..., m, n + m]. `x` has shape [..., n, n], as its other m coordinates are zero.
    """

    def __init__(self, x: Tensor, y: Tensor, absolute_jitter: float | Tensor) -> None:
        self.input_x, self.input_y = x, y
        n = x.shape[-2]
        joint_gram = GramMatrices(x, y, wide=True).compute_joint()
        coordinates = compute_row_coordinates(joint_gram, absolute_jitter)
        self.x, self.y = coordinates[..., :n, :n], coordinates[..., n:, :]

    def backward(self, grad_x: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the inputs, from gradients that both have n + m columns.

        The loss is rotation-invariant, so the basis counts as a constant. With C the coordinates of
        the stacked rows, the basis is C⁻¹·rows, and grad_rows = grad_C·C⁻¹·rows.
        """
        n = self.x.shape[-2]
        grad = torch.cat([grad_x, grad_y], -2)
        # Back-substitute by blocks, because a matmul is twice as fast as a triangular solve.
        coefficients_y = compute_row_coefficients(grad[..., n:], self.y[..., n:])
        residual = add_product_(grad[..., :n], coefficients_y, self.y[..., :n], alpha=-1)
        coefficients_x = compute_row_coefficients(residual, self.x)
        grad_rows = add_product_(coefficients_x @ self.input_x, coefficients_y, self.input_y)
        return grad_rows[..., :n, :], grad_rows[..., n:, :]
