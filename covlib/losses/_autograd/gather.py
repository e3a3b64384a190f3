"""`gather=True`: concatenation of the batches of all distributed ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from .._samples import Samples


def is_distributed() -> bool:
    """Return True if the default process group is initialized."""
    return dist.is_available() and dist.is_initialized()


def gather_samples(samples: Samples) -> tuple[Samples, slice]:
    """Return the detached samples of all ranks in rank order, and the slice that is this rank's.

    Ranks may differ in their number of samples, and in whether they have weights.
    """
    data, weights = samples
    layout = torch.tensor([[*data.shape[-2:], weights is not None]], device=data.device)
    layouts = _all_gather_rows(layout, [1] * dist.get_world_size())
    sample_counts, feature_counts, has_weights = layouts.T.tolist()
    if len(set(feature_counts)) > 1:
        raise ValueError(
            f"With gather=True, all ranks must have the same number of features; got {feature_counts}."
        )
    if any(has_weights):
        weights = data.new_ones(data.shape[:-1]) if weights is None else weights
        weights = _all_gather_rows(weights.double()[..., None], sample_counts).squeeze(-1)
    start = sum(sample_counts[: dist.get_rank()])
    local_slice = slice(start, start + data.shape[-2])
    return Samples(_all_gather_rows(data, sample_counts), weights), local_slice


def scatter_gradient(gradient: Tensor, local_slice: slice) -> Tensor:
    """Return this rank's part of a gradient on the gathered samples, times the world size.

    DistributedDataParallel averages gradients over the ranks, and a gathered loss needs their sum.
    """
    return gradient[..., local_slice, :] * dist.get_world_size()


def _all_gather_rows(matrix: Tensor, row_counts: list[int]) -> Tensor:
    """Concatenate `matrix` over the ranks, where rank i has `row_counts[i]` rows."""
    padded = matrix.new_zeros(*matrix.shape[:-2], max(row_counts), matrix.shape[-1])
    padded[..., : matrix.shape[-2], :] = matrix.detach()
    parts = [torch.empty_like(padded) for _ in row_counts]
    dist.all_gather(parts, padded)
    parts = [part[..., :count, :] for part, count in zip(parts, row_counts, strict=True)]
    # Under bfloat16 autocast, torch.cat rejects float16 tensors, and vice versa.
    with torch.autocast(matrix.device.type, enabled=False):
        return torch.cat(parts, -2)
