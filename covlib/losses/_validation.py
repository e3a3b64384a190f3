"""Argument validation. `name` is always the argument's name in the user's call.

A `check_` function only raises. A `validate_` function also returns the value, converted.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from numbers import Integral, Real

from torch import Tensor

MAX_MATRIX_SIZE = 8192
MIN_EPS = 1e-10  # A smaller ridge is below the rounding error of a float64 covariance.
MIN_SAMPLE_COUNT = 2
_SYMMETRY_TOLERANCE = 1e-5


def check_tensor(name: str, value: object) -> None:
    """Raise TypeError unless `value` is a tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tensor; got {type(value).__name__}. Pass torch.as_tensor({name})."
        )


def check_floating_point(name: str, value: Tensor) -> None:
    """Raise TypeError unless `value` is a real floating-point tensor."""
    check_tensor(name, value)
    if not value.is_floating_point():
        raise TypeError(
            f"{name} must have a real floating-point dtype; got {value.dtype}. Pass {name}.float()."
        )


def check_features(name: str, batch: Tensor, channel_dim: int | None = None) -> None:
    """Raise unless `batch` is a floating-point `[n, p]` tensor, or has features on `channel_dim`."""
    check_floating_point(name, batch)
    if channel_dim is None and batch.ndim > 2:
        raise ValueError(
            f"{name} has shape {tuple(batch.shape)}, so the feature dimension must be given: "
            "channel_dim=1 for [N, C, H, W], or channel_dim=-1 for [N, T, D]. All other dimensions "
            f"then index samples. To treat each of the N items as a sample, pass {name}.flatten(1)."
        )
    dim = 1 if channel_dim is None else validate_int("channel_dim", channel_dim)
    if batch.ndim >= 2 and not -batch.ndim <= dim < batch.ndim:
        raise ValueError(
            f"channel_dim must be a dimension of {name}, which has shape {tuple(batch.shape)}; "
            f"got {dim}."
        )
    if batch.ndim < 2 or batch.shape[dim] == 0:
        raise ValueError(
            f"{name} must have shape [samples, features], with at least one feature; got "
            f"{tuple(batch.shape)}."
        )


def is_expandable(shape: Sequence[int], target_shape: Sequence[int]) -> bool:
    """Return True if `shape` broadcasts to `target_shape` without gaining a dimension."""
    if len(shape) != len(target_shape):
        return False
    return all(
        size == target_size or size == 1
        for size, target_size in zip(shape, target_shape, strict=True)
    )


def validate_per_sample(
    name: str, values: Tensor, batch: Tensor, channel_dim: int | None
) -> Tensor:
    """Return `values`, one per sample, in the shape of `batch` without its feature dimension.

    Dimensions of size 1 are broadcast, and one at `channel_dim` is removed.
    """
    check_tensor(name, values)
    if values.is_complex():
        raise TypeError(f"{name} must have a real or boolean dtype; got {values.dtype}.")
    check_same_device(name, values, "its batch", batch)
    dim = (1 if channel_dim is None else channel_dim) % batch.ndim
    expected_shape = (*batch.shape[:dim], *batch.shape[dim + 1 :])
    given_shape = tuple(values.shape)
    if values.ndim == batch.ndim and values.shape[dim] == 1:
        values = values.squeeze(dim)
    if not is_expandable(values.shape, expected_shape):
        raise ValueError(
            f"{name} must have shape {expected_shape}, one value per sample of a batch of shape "
            f"{tuple(batch.shape)}; got {given_shape}. Dimensions of size 1 are broadcast."
        )
    return values if given_shape == expected_shape else values.expand(expected_shape)


def check_non_negative_weights(name: str, weights: Tensor) -> None:
    """Raise ValueError if any weight is negative. Synchronizes with the host."""
    if weights.dtype.is_signed and (weights < 0).any():
        raise ValueError(
            f"{name} must be non-negative; got {weights[weights < 0].min().item():g}. For an "
            f"additive attention mask, pass {name} == 0."
        )


def check_sample_count(name: str, batch: Tensor, min_count: int = MIN_SAMPLE_COUNT) -> None:
    """Raise ValueError if `batch` has fewer than `min_count` samples."""
    if batch.shape[-2] < min_count:
        purpose = "a covariance" if min_count == MIN_SAMPLE_COUNT else "debias=True"
        raise ValueError(
            f"{name} must have at least {min_count} samples for {purpose}; got shape "
            f"{tuple(batch.shape[-2:])}. If this is an epoch's last batch, set drop_last=True on "
            "the DataLoader."
        )


def check_not_covariance(name: str, batch: Tensor) -> None:
    """Raise ValueError if `batch` appears to be a covariance matrix. Synchronizes with the host."""
    sample_count, feature_count = batch.shape[-2:]
    if sample_count != feature_count or feature_count < 3:
        return
    matrix = batch if batch.ndim == 2 else batch[(0,) * (batch.ndim - 2)]
    if _resembles_covariance(matrix):
        raise ValueError(
            f"{name} appears to be a covariance matrix, which the loss would read as "
            f"{sample_count} samples. Pass covlib.Moments(mean, {name}), or channel_dim=1 if it "
            "does contain samples. For distances between covariance matrices, use "
            "covlib.pairwise_distances."
        )


def _resembles_covariance(matrix: Tensor) -> bool:
    """Return True if the leading block is symmetric, with correlations between -1 and 1.

    A matrix whose off-diagonal entries are all equal, such as the identity, is a common test input,
    and gives False.
    """
    entries = matrix[:4, :4].tolist()  # A fast path, which rejects nearly every batch of samples.
    for i, j in combinations(range(len(entries)), 2):
        asymmetry = abs(entries[i][j] - entries[j][i])
        if asymmetry > _SYMMETRY_TOLERANCE * (entries[i][i] + entries[j][j]):
            return False
    block = matrix[:64, :64]
    upper, lower = block.triu(1).double(), block.T.triu(1).double()
    standard_deviations = block.diagonal().double().sqrt()
    bounds = standard_deviations[:, None] * standard_deviations
    is_symmetric = ((upper - lower).abs() <= _SYMMETRY_TOLERANCE * bounds).all()
    return bool(is_symmetric and (upper.abs() <= 1.01 * bounds).all() and len(upper.unique()) > 2)


def check_same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """Raise ValueError unless both tensors are on one device."""
    if tensor.device != other.device:
        raise ValueError(
            f"{name} and {other_name} must be on the same device; got {tensor.device} and "
            f"{other.device}."
        )


def check_same_feature_count(x: Tensor, y: Tensor) -> None:
    """Raise ValueError unless the last dimensions of `x` and `y` are equal."""
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(
            "x and y must have the same number of features; got [samples, features] shapes "
            f"{tuple(x.shape)} and {tuple(y.shape)}. Project both to one size."
        )


def check_batch_pair(x: Tensor, y: Tensor) -> None:
    """Raise unless `x` and `y` are `[n, p]` and `[m, p]`, for functions without `channel_dim`."""
    for name, batch in ("x", x), ("y", y):
        check_floating_point(name, batch)
        if batch.ndim > 2:
            raise ValueError(
                f"{name} must have shape [samples, features]; got {tuple(batch.shape)}."
            )
        check_features(name, batch)
        check_sample_count(name, batch)
    check_same_feature_count(x, y)
    check_same_device("x", x, "y", y)


def check_matrix_size(size: int) -> None:
    """Raise ValueError if a `size` x `size` matrix is too large to decompose."""
    if size > MAX_MATRIX_SIZE:
        raise ValueError(
            f"This input requires the decomposition of a {size} x {size} matrix, and the limit is "
            f"{MAX_MATRIX_SIZE} x {MAX_MATRIX_SIZE}. Project the features to fewer dimensions."
        )


def validate_positive(name: str, value: float, min_value: float = 0.0) -> float:
    """Return `value` as a float. It must be finite, positive and at least `min_value`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a Python number; got {value!r}.")
    if not (0 < value < math.inf and value >= min_value):
        bound = f"at least {min_value:g}" if min_value else "positive"
        raise ValueError(f"{name} must be finite and {bound}; got {value}.")
    return float(value)


def validate_eps(eps: float) -> float:
    """Return `eps` as a float. It must be finite and at least `MIN_EPS`."""
    return validate_positive("eps", eps, MIN_EPS)


def validate_transport_eps(eps: float) -> float:
    """Return `eps` as a float. It must be 0, or finite and at least `MIN_EPS`."""
    if isinstance(eps, Real) and not isinstance(eps, bool):
        if eps == 0:
            return 0.0
        if not MIN_EPS <= eps < math.inf:
            raise ValueError(f"eps must be 0, or finite and at least {MIN_EPS:g}; got {eps}.")
    return validate_eps(eps)


def validate_int(name: str, value: int) -> int:
    """Return `value` as an int. It must be an integer, and not a bool."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    return int(value)


def validate_count(name: str, value: int, min_value: int = 0) -> int:
    """Return `value` as an int. It must be an integer of at least `min_value`."""
    if validate_int(name, value) < min_value:
        raise ValueError(f"{name} must be at least {min_value}; got {value}.")
    return int(value)


def validate_bool(name: str, value: bool) -> bool:
    """Return `value` as a bool. Strings and tensors are rejected, since "no" would be true."""
    if isinstance(value, (str, Tensor)):
        raise TypeError(f"{name} must be True or False; got {value!r}.")
    return bool(value)
