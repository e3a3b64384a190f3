"""The squared affine-invariant Riemannian distance (AIRM). Equation numbers refer to chapter 02."""

import math
from functools import cached_property

import torch
from torch import Tensor

from .._linalg.backend import allows_host_sync
from .._linalg.factor_ops import (
    JITTER_PER_ROW,
    ZERO_ROW_JITTER,
    Ridges,
    RowSpaceProjection,
    is_wide,
)
from .._linalg.primitives import (
    add_diagonal,
    add_diagonal_,
    cholesky,
    cholesky_inverse,
    diagonal,
    inner_product,
    may_be_true,
    solve_lower,
    solve_lower_transposed,
    squared_norm,
)
from .._linalg.spectral import SymmetricMatrix, decompose
from .registry import KernelResult, register_kernel


class FactoredGradient:
    """The gradient G = basis·derivative·basisᵀ of a covariance, stored without forming it."""

    def __init__(self, basis: Tensor, derivative: SymmetricMatrix) -> None:
        self.basis = basis
        self.weighted_basis = derivative.right_multiply(basis)

    def trace(self) -> Tensor:
        return inner_product(self.basis, self.weighted_basis)

    def left_multiply(
        self, factor: Tensor, scale: float | Tensor, shift: Tensor | None = None
    ) -> Tensor:
        """Return factor·(scale·G + shift·I), in the cheaper order of multiplication.

        If `factor` has fewer columns than G, the missing trailing columns count as zero.
        """
        row_count, column_count = factor.shape[-2:]
        weighted_basis = self.weighted_basis[..., :column_count, :]
        if row_count > column_count:
            matrix = (weighted_basis @ self.basis.mT).mul_(scale)
            return factor @ (matrix if shift is None else add_diagonal_(matrix, shift))
        product = (factor @ weighted_basis).mul_(scale) @ self.basis.mT
        if shift is not None:
            product[..., :column_count].addcmul_(factor, shift)
        return product


class AffineInvariantDistance:
    """`value` = Σ (log sᵢ + offset)² over the eigenvalues sᵢ of A⁻¹B: equation (1).

    With the factors A = L·Lᵀ and B = F·Fᵀ, this decomposes T = (L⁻¹F)ᵀ = U·C·`right_vectors`ᵀ. The
    generalized `eigenvectors` V = L⁻ᵀ·`right_vectors` satisfy VᵀAV = I and VᵀBV = C². `derivative`
    is D = 2·(log C² + offset), the derivative of `value` with respect to log C².

    Args:
        cholesky_a: The Cholesky factor of a leading block of A. The rest of A is the identity.
        b: B, or any square factor F of it if `b_is_factor`.
        eigenvalue_bound: Every sᵢ lies in [1/eigenvalue_bound, eigenvalue_bound].
        offset: The logarithm of a scalar that multiplies A⁻¹B.
        b_is_factor: Whether `b` is F.
        inverse_cholesky_a: L⁻¹. If given, matmuls replace the triangular solves.
    """

    def __init__(
        self,
        cholesky_a: Tensor,
        b: Tensor,
        eigenvalue_bound: float,
        offset: Tensor | None = None,
        *,
        b_is_factor: bool = False,
        inverse_cholesky_a: Tensor | None = None,
    ) -> None:
        self.cholesky_a, self.inverse_cholesky_a = cholesky_a, inverse_cholesky_a
        self.b, self.b_is_factor = b, b_is_factor

        def compute_loss(singular_values: SymmetricMatrix) -> tuple[Tensor, SymmetricMatrix]:
            log_eigenvalues = singular_values.log(math.sqrt(eigenvalue_bound)).scale(2, offset)
            return squared_norm(log_eigenvalues.entries), log_eigenvalues.scale(2)

        decomposition = decompose(
            self._compute_whitened_factor,
            self._compute_whitened_b,
            compute_loss,
            eigenvalue_bound,
            use_eigh=allows_host_sync(b),
        )
        self.left_vectors, self.singular_values, self.right_vectors = decomposition[:3]
        self.value, self.derivative = decomposition.loss, decomposition.derivative

    @cached_property
    def _factor_b(self) -> Tensor:
        return self.b if self.b_is_factor else cholesky(self.b)

    @cached_property
    def eigenvectors(self) -> Tensor:
        return self._whiten(self.right_vectors, transposed=True)

    def _whiten(self, matrix: Tensor, transposed: bool = False) -> Tensor:
        """Return L⁻¹·matrix, or L⁻ᵀ·matrix if `transposed`."""
        if (inverse := self.inverse_cholesky_a) is not None:
            return (inverse.mT if transposed else inverse) @ matrix
        solve = solve_lower_transposed if transposed else solve_lower
        block_size = self.cholesky_a.shape[-1]
        if block_size == matrix.shape[-2]:
            return solve(self.cholesky_a, matrix)
        whitened = matrix.clone()
        whitened[..., :block_size, :] = solve(self.cholesky_a, matrix[..., :block_size, :])
        return whitened

    def _compute_whitened_factor(self) -> Tensor:
        """Return T = (L⁻¹F)ᵀ."""
        return self._whiten(self._factor_b).mT

    def _compute_whitened_b(self) -> Tensor:
        """Return TᵀT = L⁻¹·B·L⁻ᵀ. Only its upper triangle is valid."""
        if self.b_is_factor:
            factor = self._compute_whitened_factor()
            return factor.mT @ factor
        whitened = self._whiten(self.b.mT)
        block_size = self.cholesky_a.shape[-1]
        if block_size == self.b.shape[-1]:
            return self._whiten(whitened.mT).mT
        leading_block = whitened[..., :block_size, :block_size]
        leading_block.copy_(solve_lower(self.cholesky_a, leading_block.mT))
        return whitened

    def backward(self) -> tuple[FactoredGradient, FactoredGradient]:
        """Return the gradients -V·D·Vᵀ of A and V·C⁻¹·D·C⁻¹·Vᵀ of B: equation (7)."""
        if self.left_vectors is None or self.b_is_factor:
            basis_b = self.singular_values.right_divide(self.eigenvectors)
        else:  # F⁻ᵀ·U equals V·C⁻¹, and does not divide rounding errors by a tiny singular value.
            basis_b = solve_lower_transposed(self._factor_b, self.left_vectors)
        grad_a = FactoredGradient(self.eigenvectors, self.derivative.scale(-1))
        return grad_a, FactoredGradient(basis_b, self.derivative)


def subtract_jitter_bias(
    distance: Tensor, projection: RowSpaceProjection, ridge: float | Tensor, eps: float
) -> Tensor:
    """Subtract the error that the projection's jitter adds to the distance of nearly equal batches.

    Jitter moves each row by √jitter·‖row‖ in a new direction. That adds 2·jitter·‖row‖²/ridge times
    the row's ridge leverage score to the distance. The rows of Y add as much as those of X.
    """
    jitter = JITTER_PER_ROW * projection.y.shape[-1]
    p = projection.input_x.shape[-1]
    if not may_be_true(distance < 1e8 * jitter * p / eps):  # Otherwise the error is negligible.
        return distance
    gram = (projection.x @ projection.x.mT).div_(ridge)
    leverages = 1 - diagonal(cholesky_inverse(cholesky(add_diagonal(gram, 1.0))))
    return distance.sub(inner_product(diagonal(gram), leverages)[..., 0, 0], alpha=4 * jitter)


@register_kernel
def airm(x: Tensor, y: Tensor, eps: float) -> KernelResult:
    """Compute d²(A, B) for A = XᵀX + a·I and B = YᵀY + b·I.

    It decomposes A/a and B/b, with offset = log(b/a). Both equal I outside the row space of X and Y,
    where each dimension adds offset².
    """
    p = x.shape[-1]
    ridges = Ridges(squared_norm(x), squared_norm(y), eps, p)
    a, b = ridges.a, ridges.b
    projection = None
    if is_wide(x, y):
        projection = RowSpaceProjection(x, y, ZERO_ROW_JITTER * torch.minimum(a, b))
        x, y = projection.x, projection.y
    null_space_dim = p - y.shape[-1]
    inverse_a, inverse_b, offset = a.reciprocal(), b.reciprocal(), (b / a).log_()
    normalized_a = add_diagonal_((x.mT @ x).mul_(inverse_a), 1.0)
    normalized_b = add_diagonal_((y.mT @ y).mul_(inverse_b), 1.0)
    distance = AffineInvariantDistance(cholesky(normalized_a), normalized_b, 1 + p / eps, offset)

    def backward() -> tuple[Tensor, Tensor]:
        """Return grad_x = 2·X·(G/a + (eps/p)·grad_ridge·I), with G the gradient of A/a.

        The ridge's gradient is (tr G - 2·null_space_dim·offset)/a. For Y, that sign is positive.
        """
        grad_a, grad_b = distance.backward()
        grad_trace_x, grad_trace_y = ridges.backward(
            grad_a.trace().sub_(offset, alpha=2 * null_space_dim).mul_(inverse_a),
            grad_b.trace().add_(offset, alpha=2 * null_space_dim).mul_(inverse_b),
        )
        grad_x = grad_a.left_multiply(x, 2 * inverse_a, 2 * grad_trace_x)
        grad_y = grad_b.left_multiply(y, 2 * inverse_b, 2 * grad_trace_y)
        return (grad_x, grad_y) if projection is None else projection.backward(grad_x, grad_y)

    value = distance.value.addcmul(offset, offset, value=null_space_dim)
    value = ridges.zero_if_constant(value)[..., 0, 0]
    if projection is not None:
        value = subtract_jitter_bias(value, projection, a, eps)
    return value, backward
