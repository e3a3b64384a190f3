"""The decomposition T = U·C·Vᵀ that the losses are built on, for both backends.

U and V are orthogonal, and the eigenvalues of the positive-definite C are the singular values of T.
The eigh backend computes the SVD, so C is a `DiagonalMatrix`. The matmul backend computes the polar
decomposition, so V = I and C is a `DenseMatrix`. The two classes have the same methods, so each
kernel is written once.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from . import matrix_functions, primitives

TensorMap = Callable[[Tensor], Tensor]
_SVD = tuple[Tensor, Tensor, Tensor]  # U, the singular values as a row, and V.

# If `eigh` would cause a larger relative error in the loss, `_refine_svd` corrects its result.
_MAX_EIGH_ERROR = 1e-7
# `_refine_svd` recomputes a singular vector that would cause a larger relative error in the gradient.
_MAX_VECTOR_ERROR = 2e-6
# `eigh` resolves the eigenvectors of larger eigenvalues, relative to the largest, to about 1e-7.
_MIN_RESOLVED_EIGENVALUE = 1e-9
_MAX_DIRECT_SVD_SIZE = 32  # With more columns, `eigh` and a refinement are faster than an SVD.
# For a singular matrix, the polar iteration amplifies rounding errors in the null space by this bound.
_MAX_POLAR_CONDITION = 1e9


class DiagonalMatrix:
    """A diagonal matrix M, whose `entries` have shape [..., 1, k]."""

    def __init__(self, entries: Tensor) -> None:
        self.entries = entries

    @cached_property
    def _inverse(self) -> Tensor:
        return self.entries.reciprocal()

    @cached_property
    def _eigengaps(self) -> Tensor:
        return self.entries.mT - self.entries

    def scale(self, factor: float | Tensor, shift: Tensor | None = None) -> "DiagonalMatrix":
        """Return factor·M + shift·I."""
        scaled = self.entries * factor
        return DiagonalMatrix(scaled if shift is None else scaled.add_(shift))

    def compute_ratio(self, divisor: float, invert: Tensor | None) -> "DiagonalMatrix":
        """Return M/divisor, or its inverse where `invert` is True."""
        ratio = self.entries * (1 / divisor)
        if invert is not None:
            ratio = (self._inverse * divisor).where(invert, ratio)
        return DiagonalMatrix(ratio)

    def trace(self) -> Tensor:
        return primitives.sum_last_dim(self.entries)

    def right_multiply(self, matrix: Tensor) -> Tensor:
        """Return matrix·M."""
        return matrix * self.entries

    def right_divide(self, matrix: Tensor) -> Tensor:
        """Return matrix·M⁻¹."""
        return matrix * self._inverse

    def log(self, bound: float) -> "DiagonalMatrix":
        """Return log M, for eigenvalues in [1/bound, bound]."""
        return DiagonalMatrix(self.entries.log())

    def logdet1p(self) -> tuple[Tensor, "DiagonalMatrix"]:
        """Return logdet(I + M), and M·(I + M)⁻¹, its derivative with respect to log M."""
        value = primitives.sum_last_dim(self.entries.log1p())
        return value, DiagonalMatrix(self.entries / (self.entries + 1))

    def compute_commutator(self, matrix: Tensor) -> Tensor:
        """Return M·matrix - matrix·M."""
        return self._eigengaps * matrix

    def make_eigengap_operator(
        self, function: TensorMap, max_gap: float, tolerance: float
    ) -> TensorMap:
        """Return the map of `matrix_functions.make_eigengap_operator`, which is exact here."""
        return function(self._eigengaps).mul


class DenseMatrix:
    """A symmetric matrix M, whose `entries` have shape [..., k, k]."""

    def __init__(self, entries: Tensor) -> None:
        self.entries = entries

    @cached_property
    def cholesky_factor(self) -> Tensor:
        return primitives.cholesky(self.entries)

    @cached_property
    def _inverse(self) -> Tensor:
        return primitives.cholesky_inverse(self.cholesky_factor)

    def scale(self, factor: float | Tensor, shift: Tensor | None = None) -> "DenseMatrix":
        """Return factor·M + shift·I."""
        scaled = self.entries * factor
        return DenseMatrix(scaled if shift is None else primitives.add_diagonal_(scaled, shift))

    def compute_ratio(self, divisor: float, invert: Tensor | None) -> "DenseMatrix":
        """Return M/divisor, or its inverse where `invert` is True."""
        ratio = self.entries * (1 / divisor)
        if invert is not None:
            ratio = (self._inverse * divisor).where(invert, ratio)
        return DenseMatrix(ratio)

    def trace(self) -> Tensor:
        return primitives.trace(self.entries)

    def right_multiply(self, matrix: Tensor) -> Tensor:
        """Return matrix·M."""
        return matrix @ self.entries

    def right_divide(self, matrix: Tensor) -> Tensor:
        """Return matrix·M⁻¹."""
        return matrix @ self._inverse

    def log(self, bound: float) -> "DenseMatrix":
        """Return log M, for eigenvalues in [1/bound, bound]."""
        return DenseMatrix(matrix_functions.compute_logarithm(self.entries, bound))

    def logdet1p(self) -> tuple[Tensor, "DenseMatrix"]:
        """Return logdet(I + M), and M·(I + M)⁻¹, its derivative with respect to log M."""
        value, lower = primitives.logdet1p(self.entries)
        return value, DenseMatrix(self.entries @ primitives.cholesky_inverse(lower))

    def compute_commutator(self, matrix: Tensor) -> Tensor:
        """Return M·matrix - matrix·M."""
        return primitives.add_product_(self.entries @ matrix, matrix, self.entries, alpha=-1)

    def make_eigengap_operator(
        self, function: TensorMap, max_gap: float, tolerance: float
    ) -> TensorMap:
        """Return the map of `matrix_functions.make_eigengap_operator`."""
        return matrix_functions.make_eigengap_operator(self.entries, function, max_gap, tolerance)


SymmetricMatrix = DiagonalMatrix | DenseMatrix
#: Maps a matrix to a scalar function of its eigenvalues, and to that function's derivative.
SpectralFunction = Callable[[SymmetricMatrix], tuple[Tensor, SymmetricMatrix]]


class Decomposition(NamedTuple):
    """T = U·C·Vᵀ, and a loss that depends on C alone."""

    left_vectors: Tensor | None  # U, or None if T·V·C⁻¹ gives it accurately.
    singular_values: SymmetricMatrix  # C
    right_vectors: Tensor  # V
    loss: Tensor
    derivative: SymmetricMatrix  # Of the loss, with respect to log C².


def decompose(
    compute_matrix: Callable[[], Tensor],
    compute_gram: Callable[[], Tensor],
    compute_loss: SpectralFunction,
    condition_bound: float,
    use_eigh: bool,
    needs_vectors: bool = True,
) -> Decomposition:
    """Decompose a square matrix T, and evaluate a loss on its singular values.

    Args:
        compute_matrix: Returns T. The eigh backend calls it only if `eigh` alone is inaccurate.
        compute_gram: Returns TᵀT, of which only the upper triangle is read. The matmul backend
            never calls it.
        compute_loss: Maps C to the loss and its derivative with respect to log C².
        condition_bound: An upper bound on the condition number of T.
        use_eigh: Whether to use the eigh backend.
        needs_vectors: If False, the result's `right_vectors` may be empty.
    """
    if not use_eigh:
        return _decompose_by_polar(compute_matrix(), compute_loss, condition_bound)
    # `eigh` of TᵀT is twice as fast as the SVD of T, but less accurate for small singular values.
    gram = compute_gram()
    if not needs_vectors and (decomposition := _decompose_without_vectors(gram, compute_loss)):
        return decomposition
    eigenvalues, eigenvectors = torch.linalg.eigh(gram.mT)
    decomposition, relative_errors = _evaluate_eigenvalues(eigenvalues, eigenvectors, compute_loss)
    # A float32 caller needs only an approximation.
    if gram.dtype != torch.float64 or _is_accurate(decomposition, relative_errors):
        return decomposition
    is_unresolved = _find_unresolved_vectors(decomposition, relative_errors)
    return _evaluate_svd(_refine_svd(compute_matrix(), eigenvectors, is_unresolved), compute_loss)


def decompose_rank_deficient(
    matrix: Tensor,
    compute_loss: SpectralFunction,
    rounding_error: Tensor,
    use_eigh: bool,
    needs_vectors: bool,
) -> Decomposition:
    """Do what `decompose` does, for a T of any rank with at least as many rows as columns.

    The loss is not differentiable at a zero singular value. Its column of U is zero, which selects
    the subgradient of minimum norm. The eigh backend counts values up to `rounding_error` as zero.
    """
    if not use_eigh:
        polar = _decompose_by_polar(matrix, compute_loss, _MAX_POLAR_CONDITION)
        assert polar.left_vectors is not None
        # Cubing U's singular values keeps those at 1, and removes the amplified rounding errors.
        cubed = polar.left_vectors @ primitives.compute_gram(polar.left_vectors)
        return polar._replace(left_vectors=cubed)
    gram = primitives.compute_gram(matrix)
    if not needs_vectors and (decomposition := _decompose_without_vectors(gram, compute_loss)):
        return decomposition
    left_vectors, values, right_vectors = _compute_svd(matrix, gram)
    left_vectors.mul_(values > rounding_error)
    return _evaluate_svd((left_vectors, values, right_vectors), compute_loss)


def _decompose_without_vectors(
    gram: Tensor, compute_loss: SpectralFunction
) -> Decomposition | None:
    """Evaluate the loss from the eigenvalues of gram = TᵀT, or return None if that is inaccurate."""
    eigenvalues = torch.linalg.eigvalsh(gram.mT)
    decomposition, errors = _evaluate_eigenvalues(eigenvalues, gram.new_empty(0), compute_loss)
    return decomposition if _is_accurate(decomposition, errors) else None


def _evaluate_eigenvalues(
    eigenvalues: Tensor, eigenvectors: Tensor, compute_loss: SpectralFunction
) -> tuple[Decomposition, Tensor]:
    """Decompose T from the eigensystem of TᵀT, and estimate each eigenvalue's relative error."""
    eigenvalues = eigenvalues.unsqueeze(-2)
    eigenvalue_error = eigenvalues[..., -1:] * torch.finfo(eigenvalues.dtype).eps
    eigenvalues = eigenvalues.clamp_min(eigenvalue_error)
    singular_values = DiagonalMatrix(eigenvalues.sqrt())
    loss, derivative = compute_loss(singular_values)
    decomposition = Decomposition(None, singular_values, eigenvectors, loss, derivative)
    return decomposition, eigenvalue_error / eigenvalues  # NaN if T is zero.


def _is_accurate(decomposition: Decomposition, relative_errors: Tensor) -> bool:
    """Return True if the eigenvalues' `relative_errors` have a negligible effect on the loss."""
    loss_errors = (relative_errors * decomposition.derivative.entries).abs_()
    return bool(
        (primitives.sum_last_dim(loss_errors) <= _MAX_EIGH_ERROR * decomposition.loss).all()
    )


def _find_unresolved_vectors(decomposition: Decomposition, relative_errors: Tensor) -> Tensor:
    """Return a mask of the eigenvectors whose errors would be significant in the gradient.

    Vector i contributes about |Dᵢ| to the gradient's squared norm, for D the `derivative`, in units
    where that norm is about the loss. Its relative error is at most that of its eigenvalue.
    """
    squared_errors = relative_errors.square().mul_(decomposition.derivative.entries).abs_()
    return squared_errors > _MAX_VECTOR_ERROR**2 * decomposition.loss


def _compute_svd(matrix: Tensor, gram: Tensor) -> _SVD:
    """Return the SVD of a T of any rank, given gram = TᵀT."""
    eigenvalues, eigenvectors = torch.linalg.eigh(gram.mT)
    is_unresolved = eigenvalues <= _MIN_RESOLVED_EIGENVALUE * eigenvalues[..., -1:]
    return _refine_svd(matrix, eigenvectors, is_unresolved)


def _refine_svd(matrix: Tensor, right_vectors: Tensor, is_unresolved: Tensor) -> _SVD:
    """Return the SVD of T, from the eigenvectors of TᵀT.

    The norms of the columns of T·V are the singular values, with an error of only second order in
    that of V. The unresolved columns are orthogonalized against the others, and then decomposed by
    themselves, at their own scale.

    Args:
        matrix: T, with at least as many rows as columns.
        right_vectors: The eigenvectors, by ascending eigenvalue. They are overwritten with V.
        is_unresolved: A mask over the columns. All columns up to its last True count as unresolved.
    """
    left_vectors = matrix @ right_vectors
    values = left_vectors.square().sum(-2, keepdim=True).sqrt_()
    unresolved_indices = is_unresolved.nonzero()[:, -1].tolist()
    if not unresolved_indices:
        return left_vectors.div_(values), values, right_vectors
    count = max(unresolved_indices) + 1
    unresolved = left_vectors[..., :count]
    resolved = left_vectors[..., count:].div_(values[..., count:])
    residual = unresolved - resolved @ (resolved.mT @ unresolved)
    if _MAX_DIRECT_SVD_SIZE < count < matrix.shape[-1]:
        left_block, value_block, rotation = _compute_svd(residual, residual.mT @ residual)
    else:
        left_block, value_block, rotation = torch.linalg.svd(residual, full_matrices=False)
        value_block, rotation = value_block.unsqueeze(-2), rotation.mT
    left_vectors[..., :count], values[..., :count] = left_block, value_block
    right_vectors[..., :count] = right_vectors[..., :count] @ rotation
    return left_vectors, values, right_vectors


def _evaluate_svd(svd: _SVD, compute_loss: SpectralFunction) -> Decomposition:
    left_vectors, values, right_vectors = svd
    singular_values = DiagonalMatrix(values)
    return Decomposition(
        left_vectors, singular_values, right_vectors, *compute_loss(singular_values)
    )


def _decompose_by_polar(
    matrix: Tensor, compute_loss: SpectralFunction, condition_bound: float
) -> Decomposition:
    """Decompose T, which has at least as many rows as columns, with matrix multiplication only."""
    orthogonal = matrix_functions.compute_polar_factor(matrix, condition_bound)
    product = orthogonal.mT @ matrix
    symmetric = DenseMatrix((product + product.mT).mul_(0.5))
    return Decomposition(
        orthogonal, symmetric, primitives.eye_like(product), *compute_loss(symmetric)
    )
