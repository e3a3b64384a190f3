"""The computations behind `Moments`: a batch's statistics, and validation of a given covariance.

Those that read tensor values are custom operators, so that they run under vmap and torch.compile.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from .. import _validation
from .._linalg.backend import allows_host_sync
from .._samples import Samples, compute_pair_probability, normalize_weights
from .custom_ops import define_custom_op
from .factors import factorize_covariance
from .inputs import MaskedInput, select_samples, to_float64_device


def _make_zero_statistics(data: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return zeros in the shapes of the results of `compute_batch_statistics`."""
    batch_shape, p = data.shape[:-2], data.shape[-1]
    mean = to_float64_device(data).new_zeros(*batch_shape, p, dtype=torch.float64)
    scatter = mean.new_zeros(*batch_shape, p, p)
    return mean, scatter, mean.new_zeros(batch_shape), mean.new_zeros(batch_shape)


@define_custom_op(fake=_make_zero_statistics)
def compute_batch_statistics(
    data: Tensor, weights: Tensor | None, gather: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the float64 mean, scatter matrix, pair probability and total weight of a batch.

    With normalized weights q, the scatter matrix is Σqᵢ·(xᵢ - mean)(xᵢ - mean)ᵀ, and the pair
    probability is 1 - Σq².
    """
    data, weights = MaskedInput(Samples(data, weights), gather).selected
    if weights is not None and allows_host_sync(data):
        _validation.check_non_negative_weights("weights", weights)
    if data.shape[-2] == 0:
        return _make_zero_statistics(data)
    weights = data.new_ones(data.shape[:-1]) if weights is None else weights
    total_weight = weights.sum(-1, dtype=torch.float64)
    q = normalize_weights(weights).masked_fill_((weights == 0).all(-1, keepdim=True), 0)
    # Subtracting the sample of largest weight first avoids cancellation under a large mean.
    origin = select_samples(data, q.argmax(-1, keepdim=True)).double()
    deviations = data - origin
    mean_offset = q.unsqueeze(-2) @ deviations
    deviations.sub_(mean_offset).mul_(q.sqrt().unsqueeze(-1))
    # The second term makes the result NaN for an invalid weight, even on a single sample.
    pair_probability = compute_pair_probability(q).squeeze(-1) + 0 * q.sum(-1)
    mean = (origin + mean_offset).squeeze(-2)
    return mean, deviations.mT @ deviations, pair_probability, total_weight


def scatter_to_covariance(scatter: Tensor, pair_probability: Tensor) -> Tensor:
    """Apply Bessel's correction. With fewer than two samples, return the scatter matrix of zeros."""
    return scatter / pair_probability.where(pair_probability != 0, 1)


@define_custom_op(fake=lambda value: torch.empty_like(value, dtype=torch.bool))
def warn_unless_finite(value: Tensor) -> Tensor:
    """Return `value.isfinite()`, and warn if it is False and the backend allows reading it."""
    is_finite = value.isfinite()
    if allows_host_sync(value) and not is_finite.all():
        warnings.warn(
            "RunningMoments.update skipped a batch that contains NaN or infinity.", stacklevel=1
        )
    return is_finite


def _make_empty_moments(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(
        to_float64_device(tensor).new_empty(tensor.shape, dtype=torch.float64) for tensor in tensors
    )


@define_custom_op(fake=_make_empty_moments)
def validate_moments(mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return float64 copies, with the covariance made symmetric and positive semi-definite.

    Raises:
        ValueError: If a value is not finite, or the correction exceeds the dtype's rounding error.
    """
    tolerance = max(1e-3, 2 * torch.finfo(covariance.dtype).eps * mean.shape[-1] ** 0.5)
    mean = to_float64_device(mean).double().contiguous()
    covariance = to_float64_device(covariance).double().contiguous()
    for name, tensor in ("mean", mean), ("covariance", covariance):
        if not tensor.isfinite().all():
            raise ValueError(f"{name} must be finite; got NaN or infinity.")

    standard_deviations = covariance.diagonal(0, -2, -1).clamp_min(0).sqrt()
    correlation = _standardize_covariance(covariance, standard_deviations)
    if (correlation - correlation.mT).abs().max() > tolerance:
        raise ValueError(
            "covariance must be symmetric. For a batch of features, use Moments.of(batch)."
        )
    covariance = (covariance + covariance.mT) / 2
    if not factorize_covariance(covariance).isfinite().all():
        covariance = _clip_eigenvalues(correlation, standard_deviations, tolerance)
    return mean.clone(), covariance


def _standardize_covariance(covariance: Tensor, standard_deviations: Tensor) -> Tensor:
    """Return the correlation matrix. A constant feature is divided by the largest deviation."""
    largest = standard_deviations.amax(-1, keepdim=True)
    scales = standard_deviations.where(standard_deviations > 0, largest.where(largest > 0, 1))
    return covariance / scales.unsqueeze(-1) / scales.unsqueeze(-2)


def _clip_eigenvalues(correlation: Tensor, standard_deviations: Tensor, tolerance: float) -> Tensor:
    """Return the covariance after zeroing the eigenvalues of `correlation` that are rounding error."""
    eigenvalues, eigenvectors = torch.linalg.eigh((correlation + correlation.mT) / 2)
    if eigenvalues.min() < -tolerance:
        raise ValueError(
            "covariance must be positive semi-definite; its correlation matrix has the eigenvalue "
            f"{eigenvalues.min():.2g}."
        )
    # Rounding perturbs zero eigenvalues in both directions, so the lowest gives the noise level.
    noise_level = -1.5 * eigenvalues[..., :1]
    eigenvalues = eigenvalues.masked_fill(eigenvalues < noise_level, 0).clamp_min(0)
    root = standard_deviations.unsqueeze(-1) * eigenvectors * eigenvalues.sqrt().unsqueeze(-2)
    return root @ root.mT
