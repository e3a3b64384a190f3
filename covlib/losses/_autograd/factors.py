"""Covariance factors: float64 matrices X for which XᵀX is the covariance of a loss's input.

A batch of n samples has a factor of n - 1 rows. A Householder reflection maps the vector of square
roots of the normalized weights to the first axis. That moves the mean into the first row, which is
dropped.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .._linalg.backend import allows_host_sync
from .._samples import Samples, compute_pair_probability, normalize_weights
from .inputs import LossInput, StoredMoments, select_samples, to_float64_device

# The relative rounding error of a variance in a Cholesky factorization, per feature.
_VARIANCE_ERROR_PER_FEATURE = 16 * torch.finfo(torch.float64).eps
# The pivoted factorization is a Python loop, which is faster only for large matrices of low rank.
_MIN_LOW_RANK_WIDTH = 384
_MAX_RANK_FRACTION = 1 / 3


class Factor(Protocol):
    """A covariance factor, with the mean of its input.

    The mean is `origin + get_mean_offset()`, both `[..., 1, p]`. Subtracting the two terms
    separately keeps the difference of two large means accurate.
    """

    matrix: Tensor
    origin: Tensor

    def get_mean_offset(self) -> Tensor:
        """Return the mean minus `origin`."""

    def backward(self, grad_matrix: Tensor, grad_mean: Tensor | None) -> Tensor:
        """Return the gradient on the input's data. May overwrite this factor and `grad_matrix`."""


class UnweightedFactor:
    """The `[n - 1, p]` factor of a sample covariance.

    The origin is the first sample. Subtracting it first avoids cancellation under a large mean, and
    makes a constant feature exactly 0.
    """

    def __init__(self, data: Tensor) -> None:
        self._sample_count = n = data.shape[-2]
        # `origin` and `matrix` are views of this buffer, which `backward` reuses for its result.
        self._buffer = _copy_as_float64(data)
        self.origin, remaining = _split_first_row(self._buffer)
        self._sum = remaining.sub_(self.origin).sum(-2, keepdim=True)
        self.matrix = remaining.sub_(self._sum, alpha=1 / (n + n**0.5)).mul_(1 / math.sqrt(n - 1))

    def get_mean_offset(self) -> Tensor:
        return self._sum / self._sample_count

    def backward(self, grad_matrix: Tensor, grad_mean: Tensor | None) -> Tensor:
        n = self._sample_count
        scale = 1 / math.sqrt(n - 1)
        grad_first = torch.sum(grad_matrix, -2, keepdim=True, out=self.origin).mul_(-scale / n**0.5)
        torch.add(grad_first * (1 / (1 + n**0.5)), grad_matrix, alpha=scale, out=self.matrix)
        return self._buffer if grad_mean is None else self._buffer.add_(grad_mean, alpha=1 / n)


class WeightedFactor:
    """The `[n - 1, p]` factor of `torch.cov(data.T, aweights=weights)`.

    The origin is the sample of largest weight, so that samples of tiny weight lose no precision.
    """

    def __init__(self, data: Tensor, weights: Tensor) -> None:
        q = normalize_weights(weights)
        data = _copy_as_float64(data)
        self.origin = select_samples(data, q.argmax(-1, keepdim=True))
        self._deviations = data.sub_(self.origin)
        self._q = q.unsqueeze(-1)
        # The reflection subtracts Σ cᵢ·deviationᵢ from each row: c₀ = √q₀, and cᵢ = qᵢ / (1 + √q₀).
        first_root, remaining_roots = _split_first_row(self._q.sqrt())
        self._coefficients = self._q / (first_root + 1)
        _split_first_row(self._coefficients)[0].copy_(first_root)
        self._row_scales = remaining_roots.mul_(compute_pair_probability(q).rsqrt_().unsqueeze(-1))
        _, remaining = _split_first_row(self._deviations)
        self.matrix = (remaining - self._coefficients.mT @ self._deviations).mul_(self._row_scales)

    def get_mean_offset(self) -> Tensor:
        return self._q.mT @ self._deviations

    def backward(self, grad_matrix: Tensor, grad_mean: Tensor | None) -> Tensor:
        grad_remaining = grad_matrix.mul_(self._row_scales)
        grad_center = grad_remaining.sum(-2, keepdim=True).neg_()
        gradient = torch.mul(self._coefficients, grad_center, out=self._deviations)
        _split_first_row(gradient)[1].add_(grad_remaining)
        if grad_mean is not None:
            gradient.addcmul_(self._q, grad_mean)
        return gradient


class StoredFactor:
    """The Cholesky factor of a stored covariance. Its gradient is an empty tensor.

    It has p rows, or only as many as its rank if the covariance is that of a small batch.
    """

    def __init__(self, moments: StoredMoments) -> None:
        self.origin = moments.mean.double().unsqueeze(-2)
        covariance = moments.data.double()
        matrix = _factorize_low_rank(covariance) if _may_have_low_rank(moments) else None
        self.matrix = factorize_covariance(covariance) if matrix is None else matrix

    def get_mean_offset(self) -> Tensor:
        return torch.zeros_like(self.origin)

    def backward(self, grad_matrix: Tensor, grad_mean: Tensor | None) -> Tensor:
        return grad_matrix.new_empty(*grad_matrix.shape[:-2], 0)


def build_factor(loss_input: LossInput) -> Factor:
    """Return the covariance factor of `loss_input`."""
    if not isinstance(loss_input, Samples):
        return StoredFactor(loss_input)
    data, weights = loss_input
    return UnweightedFactor(data) if weights is None else WeightedFactor(data, weights)


def get_factor_row_count(loss_input: LossInput) -> int:
    """Return the number of rows in the factor of `loss_input`, without computing it."""
    row_count = loss_input.data.shape[-2]
    return row_count - 1 if isinstance(loss_input, Samples) else row_count


def compute_batch_factor(batch: Tensor) -> Tensor:
    """Return the factor matrix of an unweighted `[n, p]` batch."""
    return UnweightedFactor(to_float64_device(batch)).matrix


def dot_first_rows(x: Tensor, y: Tensor) -> Tensor:
    """Return the dot product of two factors' first rows, which is finite only if both factors are.

    One row suffices, because centering spreads a non-finite entry over its whole column.
    """
    if x.ndim == 2:
        return torch.dot(x[0], y[0])
    return torch.linalg.vecdot(x.select(-2, 0), y.select(-2, 0))


def are_factors_finite(x: Tensor, y: Tensor) -> Tensor:
    """Return a boolean tensor that is True if both factors are finite."""
    return dot_first_rows(x, y).isfinite()


def factorize_covariance(covariance: Tensor) -> Tensor:
    """Return an upper Cholesky factor of a float64 covariance, or NaN if it is indefinite.

    The variances are increased by their rounding error, so that a singular covariance succeeds.
    """
    variances = covariance.diagonal(0, -2, -1)
    is_constant = variances == 0
    jitter = _VARIANCE_ERROR_PER_FEATURE * variances.shape[-1]
    jittered = covariance.diagonal_scatter(variances * (1 + jitter) + is_constant, 0, -2, -1)
    lower, error_code = torch.linalg.cholesky_ex(jittered.mT)
    column_scales = torch.where(error_code.unsqueeze(-1) == 0, (~is_constant).double(), torch.nan)
    return lower.mT.mul_(column_scales.unsqueeze(-2))


def _may_have_low_rank(moments: StoredMoments) -> bool:
    """Return True for the constant moments of few samples, if the backend allows reading them."""
    p = moments.data.shape[-1]
    if p < _MIN_LOW_RANK_WIDTH or moments.data.ndim > 2 or moments.is_initialized is not None:
        return False
    # 1 - pair_probability is the reciprocal of the effective sample count.
    return allows_host_sync(moments.data) and (
        (1 - moments.pair_probability.item()) * _MAX_RANK_FRACTION * p >= 1
    )


def _factorize_low_rank(covariance: Tensor) -> Tensor | None:
    """Return the `[rank, p]` pivoted Cholesky factor, or None if the rank is too high to gain by it.

    Each step takes the feature with the largest unexplained fraction of its variance, so the result
    is independent of the features' scales. Only `rank` rows of `covariance` are read.
    """
    p = len(covariance)
    variances = covariance.diagonal().contiguous()
    inverse_variances = variances.reciprocal().masked_fill_(variances == 0, 0)
    unexplained = variances * inverse_variances
    factor = covariance.new_zeros(int(_MAX_RANK_FRACTION * p), p)
    for rank, row in enumerate(factor):
        largest_fraction, pivot_index = unexplained.max(0)
        if largest_fraction.item() <= _VARIANCE_ERROR_PER_FEATURE * p:
            return factor[: max(rank, 1)]
        pivot, previous = int(pivot_index), factor[:rank]
        torch.addmv(covariance[pivot], previous.mT, previous[:, pivot], alpha=-1, out=row)
        row.mul_(row[pivot].rsqrt())
        unexplained.addcmul_(row * inverse_variances, row, value=-1)
    return None


def _split_first_row(matrix: Tensor) -> Sequence[Tensor]:
    """Return views of the first row and of the remaining rows."""
    return matrix.split_with_sizes((1, matrix.shape[-2] - 1), -2)


def _copy_as_float64(data: Tensor) -> Tensor:
    return data.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
