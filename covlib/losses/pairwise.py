"""Distances between all pairs from two stacks of covariance matrices."""

from typing import TYPE_CHECKING, Literal, TypeVar, get_args

import torch
from torch import Tensor

from . import _validation
from ._autograd.inputs import to_float64_device
from ._kernels import pairwise as kernels
from ._linalg.backend import use_backend
from ._linalg.primitives import add_diagonal_, diagonal, trace
from .functional import resolve_tau

if TYPE_CHECKING:
    import numpy

Metric = Literal["airm", "bures", "scale_quotient", "ridge_ot"]
Array = TypeVar("Array", Tensor, "numpy.ndarray")

# The number of matrix entries in one chunk of pairs: 1 MiB for each float64 intermediate.
_CHUNK_ENTRY_COUNT = 2**17
# A correlation matrix may be this far from symmetric or semi-definite, as for `Moments`.
_MIN_TOLERANCE = 1e-3
# Rounding moves a zero eigenvalue by up to about 2 machine epsilons of the largest eigenvalue.
_SINGULARITY_THRESHOLD = 4


def pairwise_distances(
    first: Array,
    second: Array | None = None,
    metric: Metric = "airm",
    *,
    eps: float = 0.0,
    kappa: float | None = None,
    tau: float | None = None,
) -> Array:
    """Compute the distance between each covariance matrix of ``first`` and each of ``second``.

    A distance is the square root of the loss that ``metric`` names, and has no ridge by default.

    Args:
        first: Symmetric positive semi-definite matrices, ``[k, p, p]``, as a tensor or a NumPy array.
        second: The same, ``[l, p, p]``. The default is ``first``, which takes half the time and
            gives an exactly symmetric result with a zero diagonal.
        metric: ``"airm"`` or ``"scale_quotient"``, which require positive-definite matrices, or
            ``"bures"`` or ``"ridge_ot"``, which also accept singular ones.
        eps: The ridge, as in that loss. A positive value regularizes singular matrices.
        kappa, tau: As for :func:`ridge_ot_loss`. The other metrics accept neither.

    Returns:
        The ``[k, l]`` distances, as a NumPy array if ``first`` is one, and otherwise as a tensor with
        no gradient. They are computed in float64, and returned in float32 unless an input is float64.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape or option is invalid, or a matrix is not finite, not symmetric,
            indefinite, or singular where the metric does not allow it. The message gives its index.
    """
    if metric not in get_args(Metric):
        raise ValueError(f"metric must be one of {get_args(Metric)}; got {metric!r}.")
    if metric != "ridge_ot" and (kappa is not None or tau is not None):
        raise ValueError(f'kappa and tau require metric="ridge_ot"; got metric={metric!r}.')
    eps = 0.0 if eps == 0 else _validation.validate_positive("eps", eps, _validation.MIN_EPS)
    first_stack = _parse_stack("first", first)
    second_stack = first_stack if second is None else _parse_stack("second", second)
    _validation.check_same_device("first", first_stack, "second", second_stack)
    if first_stack.shape[1:] != second_stack.shape[1:]:
        raise ValueError(
            "first and second must contain matrices of the same size; got shapes "
            f"{tuple(first_stack.shape)} and {tuple(second_stack.shape)}."
        )

    x = _factorize_stack("first", first_stack, metric, eps)
    y = x if second is None else _factorize_stack("second", second_stack, metric, eps)
    with use_backend("eigh"):
        if metric == "airm":
            kernel = kernels.make_airm_kernel(x, y)
        elif metric == "bures":
            kernel = kernels.make_transport_kernel(x, y, lambda values: values)
        elif metric == "ridge_ot":
            kernel = kernels.make_ridge_ot_kernel(x, y, resolve_tau(x.flatten(0, 1), kappa, tau))
        else:
            kernel = kernels.make_quotient_kernel(x, y)
        distances = _evaluate_in_chunks(kernel, x, y).clamp_min_(0).sqrt_()

    is_float64 = torch.float64 in (first_stack.dtype, second_stack.dtype)
    distances = distances.to(first_stack.device, torch.float64 if is_float64 else torch.float32)
    if isinstance(first, Tensor):
        return distances
    return distances.numpy()


def _parse_stack(name: str, matrices: Array) -> Tensor:
    """Return `matrices` as a detached tensor. It must be floating-point, with shape `[k, p, p]`."""
    if isinstance(matrices, Tensor):
        stack = matrices.detach()
    elif hasattr(matrices, "__array_interface__"):  # NumPy is not a dependency.
        stack = torch.from_numpy(matrices.copy())  # A view may be read-only or reversed.
    else:
        raise TypeError(
            f"{name} must be a tensor or a NumPy array; got {type(matrices).__name__}. Combine a "
            "list of matrices with torch.stack or numpy.stack."
        )
    if not stack.is_floating_point():
        raise TypeError(f"{name} must have a real floating-point dtype; got {matrices.dtype}.")
    if stack.ndim != 3 or not 0 < stack.shape[1] == stack.shape[2]:
        raise ValueError(
            f"{name} must be a stack of covariance matrices, with shape [k, p, p]; got "
            f"{tuple(stack.shape)}. For a single matrix, pass {name}[None]."
        )
    _validation.check_matrix_size(stack.shape[-1])
    return stack


def _factorize_stack(name: str, matrices: Tensor, metric: Metric, eps: float) -> Tensor:
    """Validate each matrix A, and return float64 factors X for which XᵀX is A plus the ridge.

    For the scale quotient, the correlation matrix of A replaces A. The checks always use that
    matrix, so that they do not depend on the features' units.
    """
    machine_eps = torch.finfo(matrices.dtype).eps
    tolerance = max(_MIN_TOLERANCE, 2 * machine_eps * matrices.shape[-1] ** 0.5)
    matrices = to_float64_device(matrices).double()
    _check_each_matrix(name, matrices.isfinite(), "must be finite; got NaN or infinity.")
    deviations = diagonal(matrices).clamp_min(0).sqrt()
    largest = matrices.abs().amax((-2, -1), keepdim=True).sqrt()  # The scale of a constant feature.
    scales = deviations.where(deviations > 0, largest.where(largest > 0, 1))
    correlations = matrices / scales / scales.mT
    _check_each_matrix(
        name,
        (correlations - correlations.mT).abs() <= tolerance,
        "must be symmetric. For samples of shape [n, p], pass samples.T.cov().",
    )
    eigenvalues, eigenvectors = torch.linalg.eigh((correlations + correlations.mT) / 2)
    _check_each_matrix(
        name,
        eigenvalues >= -tolerance,
        "must be positive semi-definite; it has a negative eigenvalue beyond rounding error.",
    )
    factors = (eigenvectors * eigenvalues.clamp_min(0).sqrt().unsqueeze(-2)).mT
    if metric != "scale_quotient":
        factors = factors * deviations
    if eps > 0:
        ridged = factors.mT @ factors
        if metric == "scale_quotient":
            diagonal(ridged).fill_(1 + eps)  # As in the loss, a constant feature is uncorrelated.
        else:
            add_diagonal_(ridged, eps * trace(ridged) / ridged.shape[-1])
        return _factorize_stack(name, ridged, metric, eps=0)
    if metric in ("airm", "scale_quotient"):
        _check_each_matrix(
            name,
            eigenvalues > _SINGULARITY_THRESHOLD * machine_eps * eigenvalues[:, -1:],
            f"is singular to the precision of its dtype, and metric={metric!r} requires positive-"
            'definite matrices. Pass a ridge, such as eps=1e-3, or use metric="bures".',
        )
    return factors.contiguous()


def _check_each_matrix(name: str, is_valid: Tensor, message: str) -> None:
    """Raise ValueError with `message` for the first index i at which `is_valid[i]` has a False."""
    invalid_indices = (~is_valid.flatten(1).all(1)).nonzero()
    if len(invalid_indices) > 0:
        raise ValueError(f"{name}[{invalid_indices[0].item()}] {message}")


def _evaluate_in_chunks(kernel: kernels.PairKernel, x: Tensor, y: Tensor) -> Tensor:
    """Return the `[k, l]` matrix of `kernel`'s values. If `x is y`, evaluate one triangle only."""
    values = x.new_zeros(len(x), len(y))
    offset = 1 if x is y else -len(x)  # The latter selects every pair.
    pairs = torch.triu_indices(len(x), len(y), offset, dtype=torch.int32, device=x.device)
    chunk_size = max(1, _CHUNK_ENTRY_COUNT // x.shape[-1] ** 2)
    for start in range(0, pairs.shape[1], chunk_size):
        rows, columns = pairs[:, start : start + chunk_size]
        values[rows, columns] = kernel(rows, columns)
    return values + values.T if x is y else values
