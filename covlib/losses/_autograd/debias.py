"""`debias=True`: subtraction of a loss's finite-sample bias, from four halves of equal size.

    [L(x₁, y₂) + L(x₂, y₁) - L(x₁, x₂) - L(y₁, y₂)] / 2

The halves are the even and the odd samples, because a batch may be sorted. x₁ is compared with y₂
because x₁ and y₁ may be two views of the same inputs, whose sampling errors are correlated. The
chapter on the options derives this estimator.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._kernels.registry import KernelResult
from .._samples import Samples, normalize_weights
from .inputs import MaskedInput, select_samples, select_samples_backward

MIN_SAMPLE_COUNT = 4


def compute_debiased_loss(
    loss: Callable[[Samples, Samples], KernelResult], x: MaskedInput, y: MaskedInput
) -> KernelResult:
    """Return the debiased value and its backward function, from one batched call of `loss`."""
    x_indices, y_indices, is_padding = _choose_samples(x, y)
    left, right = _stack_terms(
        _split_halves(select_samples(x.selected.data, x_indices).double()),
        _split_halves(select_samples(y.selected.data, y_indices).double()),
    )
    left_weights = right_weights = None
    if x.selected.weights is not None or y.selected.weights is not None:
        left_weights, right_weights = _stack_terms(
            _split_weights(x.selected, x_indices, is_padding),
            _split_weights(y.selected, y_indices, is_padding),
        )
    terms, terms_backward = loss(Samples(left, left_weights), Samples(right, right_weights))
    value = (terms[0] + terms[1] - terms[2] - terms[3]) / 2
    value = value + _propagate_nan(x.selected) + _propagate_nan(y.selected)

    def backward() -> tuple[Tensor, Tensor]:
        grad_left, grad_right = terms_backward()
        grad_x_halves = grad_left[0] - grad_left[2], grad_left[1] - grad_right[2]
        grad_y_halves = grad_right[1] - grad_left[3], grad_right[0] - grad_right[3]
        grad_x = _merge_gradients(grad_x_halves, x_indices, x.selected)
        grad_y = _merge_gradients(grad_y_halves, y_indices, y.selected)
        scale = 0.5 + 0 * value[..., None, None]  # NaN if the value is.
        return grad_x.mul_(scale), grad_y.mul_(scale)

    return value, backward


def _choose_samples(x: MaskedInput, y: MaskedInput) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indices of an equal, even number of samples of x and of y, and a padding mask.

    The larger batch is subsampled at regular intervals. The length of the results depends only on
    the shapes, so where masked samples were kept, the last positions are padding.
    """
    length = min(x.selected.data.shape[-2], y.selected.data.shape[-2]) // 2 * 2
    x_count, y_count = _get_count_tensor(x), _get_count_tensor(y)
    used_count = torch.minimum(x_count, y_count) // 2 * 2
    positions = torch.arange(length, device=used_count.device)
    is_padding = positions >= used_count
    divisor = used_count.clamp_min(1)
    x_indices = (positions * x_count // divisor).masked_fill(is_padding, 0)
    y_indices = (positions * y_count // divisor).masked_fill(is_padding, 0)
    return x_indices, y_indices, is_padding


def _get_count_tensor(batch: MaskedInput) -> Tensor:
    """Return `batch.sample_count` as a `[..., 1]` tensor on the batch's device."""
    if isinstance(batch.sample_count, Tensor):
        return batch.sample_count.unsqueeze(-1)
    return torch.full((1,), batch.sample_count, device=batch.selected.data.device)


def _split_halves(data: Tensor) -> Sequence[Tensor]:
    """Return the even rows and the odd rows."""
    return data.unflatten(-2, (-1, 2)).unbind(-2)


def _split_weights(samples: Samples, indices: Tensor, is_padding: Tensor) -> Sequence[Tensor]:
    """Return the float64 weights of the even and of the odd chosen samples, with 0 for padding."""
    if samples.weights is None:
        shape = (*samples.data.shape[:-2], indices.shape[-1])
        weights = samples.data.new_ones(shape, dtype=torch.float64)
    else:
        weights = samples.weights.gather(-1, indices).double()
    return weights.masked_fill(is_padding, 0).unflatten(-1, (-1, 2)).unbind(-1)


def _stack_terms(x_halves: Sequence[Tensor], y_halves: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the left and the right arguments of the four terms, on a new leading dimension."""
    (x1, x2), (y1, y2) = x_halves, y_halves
    return torch.stack([x1, x2, x1, y1]), torch.stack([y2, y1, x2, y2])


def _merge_gradients(
    grad_halves: tuple[Tensor, Tensor], indices: Tensor, samples: Samples
) -> Tensor:
    """Interleave the gradients on two halves, and backpropagate them to all of `samples`."""
    interleaved = torch.stack(grad_halves, -2).flatten(-3, -2)
    return select_samples_backward(interleaved, indices, samples.data.shape[-2])


def _propagate_nan(samples: Samples) -> Tensor:
    """Return 0, or NaN if any sample or weight is invalid, including those in neither half."""
    zero = (0 * samples.data).sum((-2, -1))
    if samples.weights is None:
        return zero
    return zero + 0 * normalize_weights(samples.weights).sum(-1)
