"""The affine-invariant distance between ridged correlation matrices, d²(R_x + eps·I, R_y + eps·I).

A dead channel has zero variance. R has a 1 on its diagonal there, which the standardized factor does
not supply, so the channel acts as if its ridge were 1 + eps. Only channels with equal ridges can be
rotated into each other. So wide factors are reduced in three groups: the channels that are live in
X only, in both batches, and in Y only. Channels that are dead in both add nothing.
"""

import math

import torch
from torch import Tensor

from .. import _validation
from .._linalg.backend import allows_host_sync
from .._linalg.factor_ops import (
    ZERO_ROW_JITTER,
    RowSpaceProjection,
    StandardizedFactor,
    compute_row_coefficients,
    compute_row_coordinates,
)
from .._linalg.primitives import add_diagonal_, add_product_, cholesky, sum_last_dim
from .affine_invariant import AffineInvariantDistance, subtract_jitter_bias
from .registry import KernelResult, register_kernel


class _ChannelGroup:
    """The channels in `mask`, to be reduced to `width` ≤ `row_count` columns.

    If there are more channels than rows, the rows are projected onto their span. Otherwise the
    channels are gathered. The matmul backend cannot count them, so it assumes that there are p.
    """

    def __init__(self, mask: Tensor, row_count: int, min_width: int = 0) -> None:
        self.mask = mask
        self.channel_count = sum_last_dim(mask)
        max_count = int(self.channel_count.max()) if allows_host_sync(mask) else mask.shape[-1]
        self.width = min(max(max_count, min_width), row_count)
        self.is_projected = max_count > row_count

    def gather_columns(self, factor: Tensor) -> Tensor:
        """Return the group's columns of `factor`, padded with zeros to `width`."""
        self.is_member, self.indices = self.mask.to(factor.dtype).topk(self.width)
        return factor.gather(-1, self.indices.expand(*factor.shape[:-1], -1)).mul_(self.is_member)

    def scatter_add_columns_(self, grad_factor: Tensor, grad_columns: Tensor) -> Tensor:
        """Add the gradient of `gather_columns` to `grad_factor`."""
        indices = self.indices.expand_as(grad_columns)
        return grad_factor.scatter_add_(-1, indices, grad_columns * self.is_member)


class _ExclusiveChannels(_ChannelGroup):
    """The channels that are live in one batch and dead in the other."""

    def reduce_factor(self, factor: Tensor) -> Tensor:
        """Return `width` columns with the same Gram matrix as the group's columns of `factor`."""
        if not self.is_projected:
            return self.gather_columns(factor) if self.width else factor[..., :0]
        self.masked_factor = factor * self.mask.to(factor.dtype)
        gram = self.masked_factor @ self.masked_factor.mT
        self.coordinates = compute_row_coordinates(gram, ZERO_ROW_JITTER)
        return self.coordinates

    def add_gradient_(self, grad_factor: Tensor, grad_reduced: Tensor) -> Tensor:
        """Add the gradient of `reduce_factor` to `grad_factor`, as in `RowSpaceProjection.backward`."""
        if self.is_projected:
            coefficients = compute_row_coefficients(grad_reduced, self.coordinates)
            return add_product_(grad_factor, coefficients, self.masked_factor)
        return self.scatter_add_columns_(grad_factor, grad_reduced) if self.width else grad_factor


class _SharedChannels(_ChannelGroup):
    """The channels that are live in both batches."""

    def reduce_factors(
        self, x: Tensor, y: Tensor, only_x: _ExclusiveChannels, only_y: _ExclusiveChannels
    ) -> tuple[Tensor, Tensor]:
        """Return the group's columns of X and Y, in one basis of `width` dimensions."""
        if not self.is_projected:
            return self.gather_columns(x), self.gather_columns(y)
        mask = self.mask.to(x.dtype)
        masked_x = x * mask if only_x.width else x
        masked_y = y * mask if only_y.width else y
        self.projection = RowSpaceProjection(masked_x, masked_y, ZERO_ROW_JITTER)
        return self.projection.x, self.projection.y

    def backward(self, grad_x: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the inputs of `reduce_factors`."""
        if self.is_projected:
            return self.projection.backward(grad_x, grad_y)
        p = self.mask.shape[-1]
        return (
            self.scatter_add_columns_(grad_x.new_zeros(*grad_x.shape[:-1], p), grad_x),
            self.scatter_add_columns_(grad_y.new_zeros(*grad_y.shape[:-1], p), grad_y),
        )


def _compute_distance(x: Tensor, y: Tensor, dead_sign: Tensor, eps: float, p: int) -> KernelResult:
    """Compute the distance from standardized factors. X may omit trailing columns of zeros.

    `dead_sign` is 1 for a channel that is dead in Y only, -1 for one that is dead in X only, and
    otherwise 0. Dividing each channel by the square root of its ridge in X leaves the distance
    unchanged. Then X has the ridge 1, and Y has the ridge (1 + 1/eps)^dead_sign.
    """
    ridge_y = (dead_sign * math.log1p(1 / eps)).exp_()
    channel_scales = ridge_y.clamp_max(1).div_(eps).sqrt_()
    scaled_y = y * channel_scales
    cholesky_a = cholesky(add_diagonal_((x.mT @ x).mul_(1 / eps), 1.0))
    b = add_diagonal_(scaled_y.mT @ scaled_y, ridge_y)
    distance = AffineInvariantDistance(cholesky_a, b, 1 + p / eps)

    def backward() -> tuple[Tensor, Tensor]:
        """Return 2·X·grad_a/eps and 2·scaled_y·grad_b∘channel_scales."""
        grad_a, grad_b = distance.backward()
        grad_x = grad_a.left_multiply(x, 2 / eps)
        return grad_x, grad_b.left_multiply(scaled_y, 2).mul_(channel_scales)

    return distance.value[..., 0, 0], backward


def _compute_reduced_distance(
    x: Tensor,
    y: Tensor,
    groups: tuple[_ExclusiveChannels, _SharedChannels, _ExclusiveChannels],
    eps: float,
) -> KernelResult:
    """Compute the distance from the reduced columns of the three groups, side by side."""
    only_x, shared, only_y = groups
    shared_x, shared_y = shared.reduce_factors(x, y, only_x, only_y)
    reduced_x = torch.cat([only_x.reduce_factor(x), shared_x], -1)
    zeros = y.new_zeros(*y.shape[:-1], only_x.width)
    reduced_y = torch.cat([zeros, shared_y, only_y.reduce_factor(y)], -1)
    has_only_x, has_only_y = only_x.channel_count.sign(), only_y.channel_count.sign()
    dead_sign = torch.zeros_like(reduced_y[..., :1, :])
    dead_sign[..., : only_x.width] = has_only_x
    dead_sign[..., only_x.width + shared.width :] = -has_only_y

    value, reduced_backward = _compute_distance(reduced_x, reduced_y, dead_sign, eps, x.shape[-1])
    if shared.is_projected:
        value = subtract_jitter_bias(value, shared.projection, eps, eps)
    # Each exclusive dimension outside the reduced columns adds log²(1 + 1/eps). The count is negative
    # if padding added such dimensions.
    exclusive_count = only_x.channel_count + only_y.channel_count
    omitted_count = exclusive_count - has_only_x * only_x.width - has_only_y * only_y.width
    value = value.add(omitted_count[..., 0, 0], alpha=math.log1p(1 / eps) ** 2)

    def backward() -> tuple[Tensor, Tensor]:
        widths = [group.width for group in groups]
        grad_reduced_x, grad_reduced_y = reduced_backward()
        grad_only_x, grad_shared_x, _ = grad_reduced_x.split(widths, -1)
        _, grad_shared_y, grad_only_y = grad_reduced_y.split(widths, -1)
        grad_x, grad_y = shared.backward(grad_shared_x, grad_shared_y)
        return only_x.add_gradient_(grad_x, grad_only_x), only_y.add_gradient_(grad_y, grad_only_y)

    return value, backward


@register_kernel
def correlation_airm(x: Tensor, y: Tensor, eps: float) -> KernelResult:
    """Compute d²(R_x + eps·I, R_y + eps·I), in fewer than p dimensions if the factors allow it."""
    standardized_x, standardized_y = StandardizedFactor(x), StandardizedFactor(y)
    (n, p), m = x.shape[-2:], y.shape[-2]
    dead_sign = standardized_y.is_dead.to(x.dtype) - standardized_x.is_dead.to(x.dtype)
    is_shared = ~(standardized_x.is_dead | standardized_y.is_dead)
    groups = (
        _ExclusiveChannels(dead_sign > 0, n),
        _SharedChannels(is_shared, n + m, min_width=1),
        _ExclusiveChannels(dead_sign < 0, m),
    )
    reduced_width = sum(group.width for group in groups)
    _validation.check_matrix_size(min(reduced_width, p))
    factors = standardized_x.factor, standardized_y.factor
    if reduced_width < p:
        value, distance_backward = _compute_reduced_distance(*factors, groups, eps)
    else:
        value, distance_backward = _compute_distance(*factors, dead_sign, eps, p)

    def backward() -> tuple[Tensor, Tensor]:
        grad_x, grad_y = distance_backward()
        return standardized_x.backward(grad_x), standardized_y.backward(grad_y)

    return value, backward
