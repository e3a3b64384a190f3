"""The two kinds of input to a loss, and the selection of the samples that have nonzero weight."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import _validation
from .._linalg.backend import allows_host_sync
from .._samples import Samples
from .gather import gather_samples, is_distributed, scatter_gradient


class StoredMoments(NamedTuple):
    """The tensors of a `Moments` module. They are constants, and may have vmap's dimensions."""

    #: The covariance, `[..., p, p]`.
    data: Tensor
    #: `[..., p]`.
    mean: Tensor
    #: 1 - Σq² over the samples' normalized weights: 0 for under two samples, NaN for invalid weights.
    pair_probability: Tensor
    #: False for a `RunningMoments` that has no finite batch. None for a constant `Moments`.
    is_initialized: Tensor | None = None


LossInput = Samples | StoredMoments

_Input = TypeVar("_Input", bound=LossInput)


def parse_batch(
    name: str, batch: Tensor, weights_name: str, weights: Tensor | None, channel_dim: int | None
) -> Samples:
    """Validate a user's batch and weights, and reshape them to `[n, p]` and `[n]`."""
    _validation.check_features(name, batch, channel_dim)
    if weights is not None:
        weights = _validation.validate_per_sample(weights_name, weights, batch, channel_dim)
        weights = weights.flatten().detach()
    if channel_dim is not None:
        batch = batch.movedim(channel_dim, -1).flatten(0, -2)
    return Samples(batch, weights)


def clone_input(loss_input: _Input) -> _Input:
    """Return a differentiable copy that shares no memory with `loss_input`."""
    tensors = [None if tensor is None else tensor.clone() for tensor in loss_input]
    return type(loss_input)(*tensors)  # type: ignore[arg-type, return-value]


def flatten_input(loss_input: LossInput) -> list[Tensor]:
    """Return the tensors of `loss_input`, for interfaces that accept no NamedTuple."""
    return [tensor for tensor in loss_input if tensor is not None]


def unflatten_input(tensors: Sequence[Tensor]) -> LossInput:
    """Invert `flatten_input`. `Samples` has at most two tensors, and `StoredMoments` has more."""
    return Samples(*tensors) if len(tensors) <= 2 else StoredMoments(*tensors)


def to_float64_device(tensor: Tensor) -> Tensor:
    """Move `tensor` to the CPU if it is on Apple's MPS, which has no float64."""
    return tensor.cpu() if tensor.is_mps else tensor


def select_samples(data: Tensor, indices: Tensor) -> Tensor:
    """Return the samples of `data` at `indices`, which may differ along the leading dimensions."""
    if indices.ndim == 1:
        return data.index_select(-2, indices)
    return data.gather(-2, indices[..., None].expand(*indices.shape, data.shape[-1]))


def select_samples_backward(gradient: Tensor, indices: Tensor, sample_count: int) -> Tensor:
    """Backpropagate through `select_samples`, to data with `sample_count` samples."""
    zeros = gradient.new_zeros(*gradient.shape[:-2], sample_count, gradient.shape[-1])
    if indices.ndim == 1:
        return zeros.index_add_(-2, indices, gradient)
    return zeros.scatter_add(-2, indices[..., None].expand_as(gradient), gradient)


class MaskedInput:
    """A batch after gathering from all ranks, and after removing the samples of weight 0.

    Removal changes the shape. Where that would synchronize with the host, where the mask differs
    along the leading dimensions, or with `keep_shape`, those samples become trailing zeros instead.

    Attributes:
        unmasked: The samples after gathering, and before masking.
        selected: The samples after masking.
        sample_count: The number of samples with nonzero weight. It is a tensor if the shape was kept.
    """

    def __init__(self, samples: Samples, gather: bool, keep_shape: bool = False) -> None:
        if samples.data.is_mps:
            weights = None if samples.weights is None else samples.weights.cpu()
            samples = Samples(samples.data.cpu(), weights)
        self._local_slice: slice | None = None
        if gather and is_distributed():
            samples, self._local_slice = gather_samples(samples)
        data, weights = self.unmasked = self.selected = samples
        self.sample_count: int | Tensor = data.shape[-2]
        self._indices: Tensor | None = None
        if weights is None:
            return
        if weights.ndim == 1 and allows_host_sync(data) and not keep_shape:
            self._remove_masked(data, weights)
        else:
            self._move_masked_to_end(data, weights)

    def _remove_masked(self, data: Tensor, weights: Tensor) -> None:
        """Drop the samples of weight 0. A boolean mask then has no further effect."""
        (indices,) = weights.nonzero(as_tuple=True)
        self.sample_count = len(indices)
        if len(indices) < len(weights):
            self._indices = indices
            data, weights = select_samples(data, indices), weights[indices]
        self.selected = Samples(data, None if weights.dtype == torch.bool else weights)

    def _move_masked_to_end(self, data: Tensor, weights: Tensor) -> None:
        """Sort the samples of weight 0 to the end, and zero them, since they may contain NaN."""
        self._indices = (weights == 0).byte().argsort(stable=True)
        weights = weights.gather(-1, self._indices)
        is_masked = weights == 0
        data = select_samples(data, self._indices).masked_fill(is_masked[..., None], 0)
        self.selected = Samples(data, weights)
        self.sample_count = (~is_masked).sum(-1)

    def backward(self, gradient: Tensor) -> Tensor:
        """Convert a gradient on `selected.data` to one on the data that this rank passed in."""
        if self._indices is not None:
            sample_count = self.unmasked.data.shape[-2]
            gradient = select_samples_backward(gradient, self._indices, sample_count)
        if self._local_slice is not None:
            gradient = scatter_gradient(gradient, self._local_slice)
        return gradient
