"""The term that couples A and B in a transport loss: -2·φ(C), for C the singular values of A^½·B^½.

KL-UOT takes C from the *damped* covariances Ã = A·(A + λI)⁻¹ and B̃ instead. Throughout, D is the
derivative of the loss with respect to log C². Equation numbers refer to chapter 01.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from .._linalg.backend import allows_host_sync
from .._linalg.primitives import (
    add_product_,
    cholesky,
    inner_product,
    multiply_symmetric,
    multiply_upper,
    solve_lower,
    solve_lower_transposed,
)
from .._linalg.spectral import (
    Decomposition,
    DiagonalMatrix,
    SpectralFunction,
    SymmetricMatrix,
    decompose,
)
from .registry import NEEDS_GRADIENTS
from .transport_terms import CovariancePair, LogDetTerm, PairGradients


class Damping(NamedTuple):
    """λ, and the terms logdet(I + A/λ) and logdet(I + B/λ), whose factorizations give Ã and B̃."""

    scale: float
    a: LogDetTerm
    b: LogDetTerm


def add_coupling_term(
    pair: CovariancePair,
    other_terms: Tensor,
    phi: SpectralFunction,
    damping: Damping | None = None,
) -> "TallCoupling | WideCoupling":
    """Compute other_terms - 2·φ(C), as the `loss` of an object whose `backward` differentiates -2·φ(C).

    Args:
        pair: The covariances A and B.
        other_terms: The rest of the loss. `decompose` needs the total to estimate its relative error.
        phi: Maps C to φ(C) and its derivative with respect to log C.
        damping: If given, C comes from the damped covariances.
    """
    if pair.grams.xy is None:
        return TallCoupling(pair, other_terms, phi, damping)
    return WideCoupling(pair, other_terms, phi, damping)


def _decompose_coupling(
    compute_matrix: Callable[[], Tensor],
    compute_gram: Callable[[], Tensor],
    other_terms: Tensor,
    phi: SpectralFunction,
    condition_bound: float,
) -> Decomposition:
    """Call `decompose` with the loss other_terms - 2·φ(C)."""
    compute_loss = make_coupled_loss(other_terms, phi)
    use_eigh = allows_host_sync(other_terms)
    return decompose(
        compute_matrix, compute_gram, compute_loss, condition_bound, use_eigh, NEEDS_GRADIENTS.get()
    )


def make_coupled_loss(other_terms: Tensor, phi: SpectralFunction) -> SpectralFunction:
    """Return the map from C to other_terms - 2·φ(C), and its derivative with respect to log C²."""

    def compute_loss(singular_values: SymmetricMatrix) -> tuple[Tensor, SymmetricMatrix]:
        value, derivative = phi(singular_values)
        return other_terms.sub(value, alpha=2), derivative.scale(-1)

    return compute_loss


class TallCoupling:
    """The coupling for n + m ≥ p: F_Aᵀ·F_B = U·C·Vᵀ, for the Cholesky factors F_A and F_B."""

    def __init__(
        self,
        pair: CovariancePair,
        other_terms: Tensor,
        phi: SpectralFunction,
        damping: Damping | None,
    ) -> None:
        self.damping = damping
        self.a, b = pair.a.matrix, pair.b.matrix
        if damping is not None:
            self.a = (self.a @ damping.a.shifted_inverse).div_(damping.scale)
            b = (b @ damping.b.shifted_inverse).div_(damping.scale)
        self.cholesky_b = cholesky(b)
        self.decomposition = _decompose_coupling(
            lambda: self.cholesky_a.mT @ self.cholesky_b,
            lambda: multiply_symmetric(self.cholesky_b.mT, self.a_times_cholesky_b),
            other_terms,
            phi,
            pair.condition_bound,
        )
        self.loss = self.decomposition.loss

    @cached_property
    def cholesky_a(self) -> Tensor:
        return cholesky(self.a)

    @cached_property
    def a_times_cholesky_b(self) -> Tensor:
        return multiply_upper(self.cholesky_b.mT, self.a.mT).mT

    def backward(self, grads: PairGradients) -> None:
        """Add W·D·Wᵀ to each gradient, with W = F_B·V·C⁻¹ for A and F_A·U·C⁻¹ for B: equation (5).

        With damping, dÃ = J·dA·J/λ for J = (I + A/λ)⁻¹, so W becomes J·W/√λ.
        """
        left_vectors, singular_values, right_vectors, _, derivative = self.decomposition
        basis_a = self.cholesky_b @ right_vectors
        if left_vectors is None:  # F_A·U = A·F_B·V·C⁻¹.
            basis_b = singular_values.right_divide(self.a_times_cholesky_b @ right_vectors)
        else:
            basis_b = self.cholesky_a @ left_vectors
        weight = 1.0
        if self.damping is not None:
            basis_a = self.damping.a.shifted_inverse @ basis_a
            basis_b = self.damping.b.shifted_inverse @ basis_b
            weight = 1 / self.damping.scale
        for grad, basis in (grads.a, basis_a), (grads.b, basis_b):
            basis = singular_values.right_divide(basis)
            add_product_(grad.matrix, derivative.right_multiply(basis), basis.mT, alpha=weight)


class _Blocks(NamedTuple):
    """The parts of Z = [[√b·F_x, XYᵀ], [0, √a·F_yᵀ]], equation (7)."""

    a: Tensor
    b: Tensor
    factor_x: Tensor  # F_x, the Cholesky factor of K_x = XXᵀ + a·I.
    factor_y: Tensor
    xy: Tensor

    def assemble_matrix(self) -> Tensor:
        """Return Z."""
        *batch_shape, n, m = self.xy.shape
        matrix = self.xy.new_zeros(*batch_shape, n + m, n + m)
        matrix[..., :n, :n] = self.b.sqrt() * self.factor_x
        matrix[..., :n, n:] = self.xy
        matrix[..., n:, n:] = self.a.sqrt() * self.factor_y.mT
        return matrix


class _Vectors(NamedTuple):
    """U_x and V_y, the first n rows of U and the last m rows of V, and their products with D."""

    x: Tensor
    y: Tensor
    weighted_x: Tensor
    weighted_y: Tensor


class WideCoupling:
    """The coupling for n + m < p, from the (n + m) × (n + m) matrix Z = U·C·Vᵀ of equation (7).

    The other p - n - m singular values of A^½·B^½ all equal √(ab).
    """

    def __init__(
        self,
        pair: CovariancePair,
        other_terms: Tensor,
        phi: SpectralFunction,
        damping: Damping | None,
    ) -> None:
        assert pair.grams.xy is not None
        self.pair, self.damping = pair, damping
        n, m = pair.grams.xy.shape[-2:]
        factors = pair.a.dense.cholesky_factor, pair.b.dense.cholesky_factor
        self.blocks = _Blocks(pair.a.ridge, pair.b.ridge, *factors, pair.grams.xy)
        if damping is not None:
            self.blocks = self._damp_blocks(self.blocks, damping)
        matrix = self.blocks.assemble_matrix()
        self.top_rows, self.bottom_right = matrix[..., :n, :], matrix[..., n:, n:]

        self.null_space_dim = pair.p - n - m
        null_singular_value = (self.blocks.a * self.blocks.b).sqrt_()
        if damping is not None:
            null_singular_value.mul_(damping.scale)
        null_phi, self.null_phi_derivative = phi(DiagonalMatrix(null_singular_value))
        other_terms = other_terms.sub(null_phi, alpha=2 * self.null_space_dim)

        self.decomposition = _decompose_coupling(
            lambda: matrix, self._compute_gram, other_terms, phi, pair.condition_bound
        )
        self.loss = self.decomposition.loss

    def _damp_blocks(self, blocks: _Blocks, damping: Damping) -> _Blocks:
        """Return the blocks of Z for Ã and B̃: equation (10)."""
        lower_x, lower_y = damping.a.shifted_cholesky, damping.b.shifted_cholesky  # R_x and R_y
        self.resolvent_a = (blocks.a + damping.scale).reciprocal_()  # 1/(a + λ)
        self.resolvent_b = (blocks.b + damping.scale).reciprocal_()
        self.xy_scale = (self.resolvent_a * self.resolvent_b).sqrt_()
        return _Blocks(
            a=blocks.a * self.resolvent_a / damping.scale,
            b=blocks.b * self.resolvent_b / damping.scale,
            factor_x=solve_lower(lower_x, blocks.factor_x),
            factor_y=solve_lower(lower_y, blocks.factor_y),
            xy=self.xy_scale * solve_lower(lower_y, solve_lower(lower_x, blocks.xy).mT).mT,
        )

    def _compute_gram(self) -> Tensor:
        """Return ZᵀZ, and skip the block of zeros."""
        n = self.top_rows.shape[-2]
        gram = self.top_rows.mT @ self.top_rows
        gram[..., n:, n:].add_(self.bottom_right.mT @ self.bottom_right)
        return gram

    def backward(self, grads: PairGradients) -> None:
        """Add the gradients of the ridges, K_x, K_y and XYᵀ to `grads`."""
        left_vectors, singular_values, right_vectors, _, _ = self.decomposition
        n = self.top_rows.shape[-2]
        if left_vectors is None:  # U = Z·V·C⁻¹.
            vectors_x = singular_values.right_divide(self.top_rows @ right_vectors)
        else:
            vectors_x = left_vectors[..., :n, :]
        vectors = self._weight_vectors(vectors_x, right_vectors[..., n:, :])
        self._add_ridge_gradients(grads, vectors)
        if self.damping is not None:
            vectors = self._weight_vectors(
                solve_lower_transposed(self.damping.a.shifted_cholesky, vectors.x),
                solve_lower_transposed(self.damping.b.shifted_cholesky, vectors.y),
            )
        self._add_gram_gradients(grads, vectors)

    def _weight_vectors(self, vectors_x: Tensor, vectors_y: Tensor) -> _Vectors:
        weight = self.decomposition.derivative.right_multiply
        return _Vectors(vectors_x, vectors_y, weight(vectors_x), weight(vectors_y))

    def _add_ridge_gradients(self, grads: PairGradients, vectors: _Vectors) -> None:
        """Add grad_a = (tr D + (p - n - m)·D₀ - t_x)/a, and likewise grad_b: equation (9).

        Here t_x = tr(U_x·D·U_xᵀ), t_y = tr(V_y·D·V_yᵀ), and D₀ is D at the singular value √(ab).
        Damping subtracts (t_y + (p - n - m)·D₀)/(a + λ): equation (11).
        """
        null_derivative = self.null_phi_derivative.entries  # -D₀
        full_trace = self.decomposition.derivative.trace()
        full_trace.sub_(null_derivative, alpha=self.null_space_dim)
        trace_x = inner_product(vectors.weighted_x, vectors.x)
        trace_y = inner_product(vectors.weighted_y, vectors.y)
        grads.a.ridge.addcdiv_(full_trace - trace_x, self.pair.a.ridge)
        grads.b.ridge.addcdiv_(full_trace - trace_y, self.pair.b.ridge)
        if self.damping is not None:
            null_trace = -self.null_space_dim * null_derivative
            grads.a.ridge.sub_(self.resolvent_a * (trace_y + null_trace))
            grads.b.ridge.sub_(self.resolvent_b * (trace_x + null_trace))

    def _add_gram_gradients(self, grads: PairGradients, vectors: _Vectors) -> None:
        """Add grad_K_x = b·U_x·D·C⁻²·U_xᵀ, likewise grad_K_y, and grad_xy = 2·U_x·D·C⁻¹·V_yᵀ.

        That is equation (8). With damping, `vectors` holds R_x⁻ᵀ·U_x and R_y⁻ᵀ·V_y, grad_K_x also
        gets -U_x·D·U_xᵀ/λ, and grad_xy is multiplied by `xy_scale`: equation (11).
        """
        assert grads.xy is not None
        divide = self.decomposition.singular_values.right_divide
        divided_x, divided_y = divide(vectors.weighted_x), divide(vectors.weighted_y)
        left_factor_x = divide(divided_x).mul_(self.blocks.b)
        left_factor_y = divide(divided_y).mul_(self.blocks.a)
        if self.damping is not None:
            left_factor_x.sub_(vectors.weighted_x, alpha=1 / self.damping.scale)
            left_factor_y.sub_(vectors.weighted_y, alpha=1 / self.damping.scale)
            divided_x.mul_(self.xy_scale)
        add_product_(grads.a.matrix, left_factor_x, vectors.x.mT)
        add_product_(grads.b.matrix, left_factor_y, vectors.y.mT)
        add_product_(grads.xy, divided_x, vectors.y.mT, alpha=2)
