"""Batched linear algebra primitives.

Every matrix may have leading batch dimensions. To broadcast against it, a per-matrix scalar has
shape [..., 1, 1], and a vector is a row of shape [..., 1, k].
"""

import torch
from torch import Tensor

from .backend import allows_host_sync

FLOAT64_EPS = torch.finfo(torch.float64).eps
FLOAT64_TINY = torch.finfo(torch.float64).tiny
_BLOCK_SIZE = 256  # The number of rows that a product by blocks computes at a time.
_MIN_BLOCKED_SIZE = 3 * _BLOCK_SIZE  # For a smaller matrix, one dense product is as fast.


def may_be_true(condition: Tensor) -> bool:
    """Return `condition.any()`, or True if reading it would need a forbidden host sync."""
    return not allows_host_sync(condition) or bool(condition.any())


def add_product_(
    output: Tensor, left: Tensor, right: Tensor, alpha: float = 1, beta: float = 1
) -> Tensor:
    """Set `output` to beta·output + alpha·left·right: `addmm_` for any number of batch dimensions."""
    if output.ndim > 3:
        if beta != 1:
            output.mul_(beta)
        return output.add_(left @ right, alpha=alpha)
    multiply_add_ = output.addmm_ if output.ndim == 2 else output.baddbmm_
    return multiply_add_(left, right, beta=beta, alpha=alpha)


def compute_gram(matrix: Tensor) -> Tensor:
    """Return matrixᵀ·matrix."""
    return multiply_symmetric(matrix.mT, matrix)


def multiply_symmetric(left: Tensor, right: Tensor) -> Tensor:
    """Return left·right, which must be symmetric. If it is large, compute only its upper blocks."""
    size = right.shape[-1]
    if size < _MIN_BLOCKED_SIZE or not right.is_cpu:
        return left @ right
    product = right.new_empty(*right.shape[:-2], size, size)
    for start in range(0, size, _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        rows = left[..., block, :] @ right[..., start:]
        product[..., block, start:], product[..., start:, block] = rows, rows.mT
    return product


def multiply_upper(upper: Tensor, right: Tensor) -> Tensor:
    """Return upper·right for an upper triangular matrix. If it is large, skip its zero blocks."""
    size = upper.shape[-1]
    if size < _MIN_BLOCKED_SIZE or not upper.is_cpu:
        return upper @ right
    row_blocks = [
        upper[..., start : start + _BLOCK_SIZE, start:] @ right[..., start:, :]
        for start in range(0, size, _BLOCK_SIZE)
    ]
    return torch.cat(row_blocks, -2)


def sum_last_dim(tensor: Tensor) -> Tensor:
    """Sum over the last dimension, and keep it with size 1."""
    return tensor.sum(-1, keepdim=True)


def diagonal(matrix: Tensor) -> Tensor:
    """Return a writable view of the diagonal, with shape [..., 1, k]."""
    return matrix.diagonal(0, -2, -1).unsqueeze(-2)


def trace(matrix: Tensor) -> Tensor:
    """Return the trace, with shape [..., 1, 1]."""
    return sum_last_dim(diagonal(matrix))


def inner_product(first: Tensor, second: Tensor) -> Tensor:
    """Return the Frobenius inner product, with shape [..., 1, 1]."""
    return (first * second).sum((-2, -1), keepdim=True)


def squared_norm(matrix: Tensor) -> Tensor:
    """Return the squared Frobenius norm, with shape [..., 1, 1]."""
    if matrix.ndim > 2:
        return inner_product(matrix, matrix)
    entries = matrix.flatten()
    return (entries @ entries).view(1, 1)


def eye_like(matrix: Tensor) -> Tensor:
    """Return a read-only identity with the shape, dtype and device of `matrix`."""
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device).expand_as(matrix)


def add_diagonal(matrix: Tensor, shift: float | Tensor) -> Tensor:
    """Return a copy of `matrix` with `shift`, a scalar or a row, added to its diagonal."""
    return add_diagonal_(matrix.clone(), shift)


def add_diagonal_(matrix: Tensor, shift: float | Tensor) -> Tensor:
    """Add `shift`, a scalar or a row, to the diagonal of `matrix` in place."""
    diagonal(matrix).add_(shift)
    return matrix


def cholesky(matrix: Tensor) -> Tensor:
    """Return the lower Cholesky factor of a symmetric matrix.

    If `matrix` is not positive definite, the eigh backend raises and the matmul backend returns NaN.
    """
    # The transpose is already in LAPACK's column-major order, which saves a slow strided copy.
    if not allows_host_sync(matrix):
        lower, error_code = torch.linalg.cholesky_ex(matrix.mT)
        return lower.masked_fill_(error_code[..., None, None] != 0, torch.nan)
    size = matrix.shape[-1]
    if size % 128 != 0:
        return torch.linalg.cholesky(matrix.mT)
    # A column stride that is a multiple of 1 KiB causes cache conflicts, which double the time.
    padded = torch.nn.functional.pad(matrix, (0, 4, 0, 4))
    diagonal(padded)[..., size:] = 1
    return torch.linalg.cholesky(padded.mT)[..., :size, :size]


def solve_lower(lower: Tensor, rhs: Tensor) -> Tensor:
    """Return lower⁻¹·rhs for a lower triangular matrix."""
    return torch.linalg.solve_triangular(lower, rhs, upper=False)


def solve_lower_transposed(lower: Tensor, rhs: Tensor) -> Tensor:
    """Return lower⁻ᵀ·rhs for a lower triangular matrix."""
    return torch.linalg.solve_triangular(lower.mT, rhs, upper=True)


def cholesky_solve(lower: Tensor, rhs: Tensor) -> Tensor:
    """Return (lower·lowerᵀ)⁻¹·rhs. Unlike `torch.cholesky_solve`, this needs no host sync."""
    return solve_lower_transposed(lower, solve_lower(lower, rhs))


def cholesky_inverse(lower: Tensor) -> Tensor:
    """Return (lower·lowerᵀ)⁻¹."""
    if allows_host_sync(lower):  # torch.cholesky_inverse reads an error code from the device.
        return torch.cholesky_inverse(lower).mT
    inverse_lower = solve_lower(lower, eye_like(lower))
    return inverse_lower.mT @ inverse_lower


def logdet1p(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return logdet(I + matrix), accurate for a tiny matrix, and the Cholesky factor of I + matrix."""
    lower = cholesky(add_diagonal(matrix, 1.0))
    # Recompute each squared pivot minus 1 from `matrix`, because subtracting the 1 would cancel.
    pivots_minus_one = diagonal(matrix) - lower.mT.triu(1).square_().sum(-2, keepdim=True)
    return sum_last_dim(pivots_minus_one.log1p_()), lower
