"""The squared maximum mean discrepancy (MMD), its gradient and its Hessian-vector product.

Let z be the centered samples of both batches, and s their normalized weights, negated for y. With
the Gaussian Gram matrix Kᵢⱼ = exp(-precision·|zᵢ - zⱼ|²/2),

    value      = Σᵢⱼ sᵢ·sⱼ·Kᵢⱼ
    gradientᵢ  = 2·precision·sᵢ·Σⱼ sⱼ·Kᵢⱼ·(zⱼ - zᵢ)
    (H·v)ᵢ     = 2·precision·sᵢ·Σⱼ sⱼ·Kᵢⱼ·[precision·(zᵢⱼ·vᵢⱼ)·zᵢⱼ - vᵢⱼ]

where zᵢⱼ = zᵢ - zⱼ and vᵢⱼ = vᵢ - vⱼ. K is computed one tile at a time, so memory is linear in the
number of samples.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._linalg import primitives
from .._samples import Samples, compute_pair_probability, normalize_weights
from .registry import KernelResult, register_kernel

CPU_TILE_SIZE = 256  # Fits in the cache.
GPU_TILE_SIZE = 4096  # Saturates the device.


@register_kernel
def mmd(
    x: Samples,
    y: Samples,
    is_paired: bool | Tensor,
    debias: bool,
    needs_gradients: bool,
    bandwidth: float,
) -> KernelResult:
    """Return the squared MMD and its backward function, which requires `needs_gradients`.

    If `is_paired`, sample i of x and sample i of y may be two views of one input, so `debias` omits
    their term.
    """
    gram = _TiledGramMatrix(x, y, is_paired, debias, bandwidth)
    s = gram.signed_weights
    # K·[s·z, s] holds Σⱼ sⱼ·Kᵢⱼ·zⱼ, and Σⱼ sⱼ·Kᵢⱼ in its last column. The value needs only that.
    sums = gram.multiply(s * gram.left_factor[..., :-1] if needs_gradients else s)
    witness = sums[..., -1:]
    row_sums = witness if debias else witness + s  # The tiles omit the diagonal of K, which is 1.
    value = (s * row_sums).sum((-2, -1))
    if not debias:
        value.clamp_min_(0)

    def backward() -> tuple[Tensor, Tensor]:
        grad_z = torch.addcmul(sums[..., :-1], witness, gram.z, value=-1, out=gram.z)
        return gram.split_batches(grad_z.mul_(2 * gram.precision * s))

    return value, backward


@register_kernel
def mmd_hvp(
    x: Samples,
    y: Samples,
    is_paired: bool | Tensor,
    debias: bool,
    vector_x: Tensor,
    vector_y: Tensor,
    bandwidth: float,
) -> tuple[Tensor, Tensor]:
    """Return the Hessian of `mmd` times (`vector_x`, `vector_y`). Supports autograd and vmap."""
    gram = _TiledGramMatrix(x, y, is_paired, debias, bandwidth)
    vector = torch.cat([vector_x.double(), vector_y.double()], -2)
    z, v, s = (gram.split_tiles(tensor) for tensor in (gram.z, vector, gram.signed_weights))
    z_dot_v = gram.split_tiles((gram.z * vector).sum(-1, keepdim=True))

    def sum_differences(tile: Tensor, u: Sequence[Tensor], i: int, j: int) -> Tensor:
        """Return Σ_b s_b·tile_ab·(u_a - u_b), for each a in tile row i and b in tile column j."""
        return (tile @ s[j]) * u[i] - tile @ (s[j] * u[j])

    sums = [torch.zeros_like(part) for part in v]
    for i, j, tile in gram.iterate_tiles():
        pairwise_dots = z_dot_v[i] + z_dot_v[j].mT - z[i] @ v[j].mT - v[i] @ z[j].mT
        weighted = gram.precision * tile * pairwise_dots
        sums[i] = sums[i] + sum_differences(weighted, z, i, j) - sum_differences(tile, v, i, j)
        if i != j:
            weighted, tile = weighted.mT, tile.mT
            sums[j] = sums[j] + sum_differences(weighted, z, j, i) - sum_differences(tile, v, j, i)
    return gram.split_batches(torch.cat(sums, -2) * (2 * gram.precision * gram.signed_weights))


class _TiledGramMatrix:
    """The matrix K, as two factors whose product is log₂ K. No tile spans both batches.

    The diagonal is set to 0: it is exactly 1, and at a small bandwidth its rounding error would
    exceed the other entries.
    """

    def __init__(
        self, x: Samples, y: Samples, is_paired: bool | Tensor, debias: bool, bandwidth: float
    ) -> None:
        self._x_sample_count = x.data.shape[-2]
        x_tile_sizes = _get_tile_sizes(x.data)
        self._tile_sizes = x_tile_sizes + _get_tile_sizes(y.data)
        self._x_tile_count = len(x_tile_sizes)

        q, x_size = _get_weights_and_effective_size(x)
        r, y_size = _get_weights_and_effective_size(y)
        self.signed_weights = torch.cat([q, -r], -1).unsqueeze(-1)
        pooled_weights = torch.cat([q * x_size, r * y_size], -1).div_(x_size + y_size).unsqueeze(-2)

        z = torch.cat([x.data.double(), y.data.double()], -2)
        # Subtracting a sample first avoids cancellation, and makes a constant feature exactly 0.
        z -= z.detach()[..., :1, :].clone()
        z -= pooled_weights @ z.detach()
        self.z = z

        squared_norms = torch.linalg.vecdot(z, z).unsqueeze(-1)
        variance = pooled_weights @ squared_norms.detach()
        self.precision = variance.masked_fill(variance == 0, 1).mul_(bandwidth).reciprocal_()

        # -|zᵢ - zⱼ|²/2 = [zᵢ, 1, -|zᵢ|²/2]·[zⱼ, -|zⱼ|²/2, 1]. exp2 is three times as fast as exp.
        offsets, ones = squared_norms * -0.5, torch.ones_like(squared_norms)
        self.left_factor = torch.cat([z, ones, offsets], -1)
        self._right_factor = torch.cat([z, offsets, ones], -1).mul_(self.precision / math.log(2))

        self._debias = debias
        if debias:
            self._block_offsets, self._pair_offset = _compute_debias_offsets(q, r, is_paired)

    def split_tiles(self, tensor: Tensor) -> Sequence[Tensor]:
        """Split a tensor with one row per sample at the boundaries of the tiles."""
        return tensor.split_with_sizes(self._tile_sizes, -2)

    def split_batches(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Split a tensor with one row per sample into the rows of x and those of y."""
        x_part, y_part = tensor.tensor_split([self._x_sample_count], -2)
        return x_part, y_part

    def iterate_tiles(self) -> Iterator[tuple[int, int, Tensor]]:
        """Yield (tile row, tile column, tile) for each tile on or above the diagonal."""
        right_parts = [part.mT for part in self.split_tiles(self._right_factor)]
        x_tile_count = self._x_tile_count
        for i, left in enumerate(self.split_tiles(self.left_factor)):
            for j, right in enumerate(right_parts[i:], i):
                exponents = left @ right
                if self._debias:
                    block_index = (i >= x_tile_count) + (j >= x_tile_count)  # xx, xy or yy.
                    exponents += self._block_offsets[block_index]
                    if i < x_tile_count and j == i + x_tile_count:
                        exponents.diagonal(0, -2, -1).add_(self._pair_offset)
                if i == j:
                    exponents.diagonal(0, -2, -1).fill_(-torch.inf)
                yield i, j, exponents.exp2_()

    def multiply(self, matrix: Tensor) -> Tensor:
        """Return K @ `matrix`."""
        parts = self.split_tiles(matrix)
        products = [part.new_zeros(part.shape) for part in parts]
        for i, j, tile in self.iterate_tiles():
            primitives.add_product_(products[i], tile, parts[j])
            if i != j:
                primitives.add_product_(products[j], tile.mT, parts[i])
        return torch.cat(products, -2)


def _get_tile_sizes(data: Tensor) -> list[int]:
    """Return the lengths of the tiles that cover the samples of one batch."""
    sample_count = data.shape[-2]
    tile_size = CPU_TILE_SIZE if data.is_cpu else GPU_TILE_SIZE
    return [min(tile_size, sample_count - start) for start in range(0, sample_count, tile_size)]


def _get_weights_and_effective_size(samples: Samples) -> tuple[Tensor, Tensor | int]:
    """Return the normalized weights q, and the effective sample size 1 / Σq²."""
    data, weights = samples
    if weights is None:
        sample_count = data.shape[-2]
        return data.new_full(data.shape[:-1], 1 / sample_count, dtype=torch.float64), sample_count
    q = normalize_weights(weights)
    return q, q.square().sum(-1, keepdim=True).reciprocal_()


def _compute_debias_offsets(
    q: Tensor, r: Tensor, is_paired: bool | Tensor
) -> tuple[list[Tensor], Tensor]:
    """Return what the unbiased estimate adds to log₂ K, for normalized weights `q` and `r`.

    The first result renormalizes the xx, xy and yy blocks, so that the weights of the terms that
    each one keeps sum to 1. The second is for the diagonal of the xy block: -inf if `is_paired`.
    """
    paired = q.new_ones(q.shape[:-1]).mul(is_paired).unsqueeze(-1)
    pair_count = min(q.shape[-1], r.shape[-1])
    diagonal_weight = (q[..., :pair_count] * r[..., :pair_count]).sum(-1, keepdim=True)
    kept_weights = (
        compute_pair_probability(q),
        1 - paired * diagonal_weight,
        compute_pair_probability(r),
    )
    return [-weight.log2().unsqueeze(-1) for weight in kept_weights], (1 - paired).log2()
