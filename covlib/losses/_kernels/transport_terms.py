"""The ridged covariances of a transport loss, and its trace and log-determinant terms.

A = XᵀX + a·I and B = YᵀY + b·I, for the ridges a and b. A term computes its value in the forward
pass. Its `backward` adds to the buffers in a `PairGradients`, which `CovariancePair.backward` then
maps to the gradients of X and Y. Equation numbers refer to chapter 01.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._linalg.factor_ops import GramMatrices, Ridges, is_wide
from .._linalg.primitives import add_diagonal, add_diagonal_, cholesky_inverse, logdet1p, trace
from .._linalg.spectral import DenseMatrix, DiagonalMatrix, SymmetricMatrix


class CovarianceGradient(NamedTuple):
    """Buffers that accumulate the gradient of a `RidgedCovariance`."""

    matrix: Tensor
    ridge: Tensor  # Excludes the ridge's contribution through the diagonal of `matrix`.

    def compute_total_ridge_grad(self) -> Tensor:
        """Return the gradient of the ridge, including its contribution through `matrix`."""
        return self.ridge + trace(self.matrix)


class PairGradients(NamedTuple):
    """Buffers that accumulate the gradient of a `CovariancePair`."""

    a: CovarianceGradient
    b: CovarianceGradient
    xy: Tensor | None  # The gradient of XYᵀ, if the factors are wide.


class RidgedCovariance:
    """A p × p covariance plus ridge·I, stored as `matrix` = gram + ridge·I.

    `gram` is XᵀX, or the smaller XXᵀ. The `null_space_dim` eigenvalues that XXᵀ omits equal `ridge`.
    """

    def __init__(self, gram: Tensor, ridge: Tensor, p: int) -> None:
        self.matrix = add_diagonal(gram, ridge)
        self.ridge = ridge
        self.null_space_dim = p - gram.shape[-1]
        self.dense = DenseMatrix(self.matrix)  # Caches the Cholesky factor.

    def make_zero_gradient(self) -> CovarianceGradient:
        return CovarianceGradient(torch.zeros_like(self.matrix), torch.zeros_like(self.ridge))


class CovariancePair:
    """The ridged covariances A and B of two factors: equation (1)."""

    def __init__(self, x: Tensor, y: Tensor, eps: float) -> None:
        self.p = p = x.shape[-1]
        # Holds for A, for B, and so for A^½·B^½.
        self.condition_bound = 1 + p / eps if eps else math.inf
        self.grams = GramMatrices(x, y, is_wide(x, y))
        self.ridges = Ridges(trace(self.grams.xx), trace(self.grams.yy), eps, p)
        self.a = RidgedCovariance(self.grams.xx, self.ridges.a, p)
        self.b = RidgedCovariance(self.grams.yy, self.ridges.b, p)

    def make_zero_gradients(self) -> PairGradients:
        grad_xy = None if self.grams.xy is None else torch.zeros_like(self.grams.xy)
        return PairGradients(self.a.make_zero_gradient(), self.b.make_zero_gradient(), grad_xy)

    def backward(self, grads: PairGradients, weight: float) -> tuple[Tensor, Tensor]:
        """Return `weight` times the gradients of X and Y.

        As a = eps·tr(gram)/p, the gradient of the Gram matrix is grad_matrix + (eps/p)·grad_a·I.
        """
        grad_trace_x, grad_trace_y = self.ridges.backward(
            grads.a.compute_total_ridge_grad(), grads.b.compute_total_ridge_grad()
        )
        grad_xx = add_diagonal_(grads.a.matrix, grad_trace_x)
        grad_yy = add_diagonal_(grads.b.matrix, grad_trace_y)
        return self.grams.backward(grad_xx, grad_yy, grads.xy, weight)


class TraceTerm:
    """`value` = tr A."""

    def __init__(self, covariance: RidgedCovariance) -> None:
        self.null_space_dim = covariance.null_space_dim
        self.value = trace(covariance.matrix).add_(covariance.ridge, alpha=self.null_space_dim)

    def backward(self, grad: CovarianceGradient) -> None:
        """Add the gradient I to `grad`."""
        add_diagonal_(grad.matrix, 1.0)
        grad.ridge.add_(self.null_space_dim)


def compute_logdet1p_ratio(
    matrix: SymmetricMatrix, scale: float, invert: Tensor | None
) -> tuple[Tensor, SymmetricMatrix]:
    """Return logdet(I + M/scale), and its derivative with respect to log M.

    Where `invert` is True, the function is logdet(I + scale·M⁻¹) instead.
    """
    value, derivative = matrix.compute_ratio(scale, invert).logdet1p()
    if invert is not None:
        derivative = derivative.scale(1 - 2 * invert)
    return value, derivative


class LogDetTerm:
    """`value` = logdet(I + R), where R is A/scale, or scale·A⁻¹ where `invert` is True."""

    def __init__(
        self, covariance: RidgedCovariance, scale: float, invert: Tensor | None = None
    ) -> None:
        self.covariance, self.scale, self.invert = covariance, scale, invert
        self.ratio = covariance.dense.compute_ratio(scale, invert).entries
        self.value, self.shifted_cholesky = logdet1p(self.ratio)  # The factor of I + R.
        if covariance.null_space_dim:
            ridge = DiagonalMatrix(covariance.ridge)
            ridge_value, self.ridge_derivative = compute_logdet1p_ratio(ridge, scale, invert)
            self.value.add_(ridge_value, alpha=covariance.null_space_dim)

    @cached_property
    def shifted_inverse(self) -> Tensor:
        """(I + R)⁻¹."""
        return cholesky_inverse(self.shifted_cholesky)

    def backward(self, grad: CovarianceGradient, weight: float = 1) -> None:
        """Add `weight` times the gradient to `grad`.

        It is (I + R)⁻¹/scale, the first term of equation (6). Where `invert` is True,
        dR = -R·dA·R/scale makes it -R·(I + R)⁻¹·R/scale.
        """
        grad_matrix = self.shifted_inverse
        if self.invert is not None:
            grad_inverted = (self.ratio @ (grad_matrix @ self.ratio)).neg_()
            grad_matrix = grad_inverted.where(self.invert, grad_matrix)
        grad.matrix.add_(grad_matrix, alpha=weight / self.scale)
        if null_space_dim := self.covariance.null_space_dim:
            grad_log_ridge = self.ridge_derivative.entries
            grad.ridge.addcdiv_(
                grad_log_ridge, self.covariance.ridge, value=weight * null_space_dim
            )


class JointLogDetTerm:
    """`value` = logdet(I + (A + B)/scale). A + B is X stacked on Y, with the ridge a + b."""

    def __init__(self, pair: CovariancePair, scale: float) -> None:
        self.joint = RidgedCovariance(
            pair.grams.compute_joint(), pair.a.ridge + pair.b.ridge, pair.p
        )
        self.logdet = LogDetTerm(self.joint, scale)
        self.value = self.logdet.value

    def backward(self, grads: PairGradients, weight: float) -> None:
        """Add `weight` times the gradient to `grads`, block by block of the joint Gram matrix."""
        grad_joint = self.joint.make_zero_gradient()
        self.logdet.backward(grad_joint, weight)
        grad_ridge = grad_joint.compute_total_ridge_grad()
        # For tall factors, n = m = p and each block is the whole matrix.
        n, m = grads.a.matrix.shape[-1], grads.b.matrix.shape[-1]
        blocks = grad_joint.matrix[..., :n, :n], grad_joint.matrix[..., -m:, -m:]
        for grad, block in zip((grads.a, grads.b), blocks, strict=True):
            grad.matrix.add_(block)
            grad.ridge.add_(grad_ridge - trace(block))  # `grad.matrix` now carries trace(block).
        if grads.xy is not None:
            grads.xy.add_(grad_joint.matrix[..., :n, n:], alpha=2)
