"""Evaluation of a kernel: the options that all losses share are applied here, outside autograd."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import _validation
from .._kernels.registry import KernelResult, declare_gradients
from .._linalg.backend import allows_host_sync
from .._samples import Samples
from . import debias
from .factors import build_factor, dot_first_rows, get_factor_row_count
from .gather import is_distributed
from .inputs import LossInput, MaskedInput, StoredMoments

#: What a kernel takes before its options. "means" adds the difference of the two means.
InputKind = Literal["factors", "factors_and_means", "samples"]
#: The matrix that a kernel decomposes: in the span of both factors' rows, p x p, or none.
Decomposition = Literal["span", "full", "none"]

_PreparedInput = MaskedInput | StoredMoments


class KernelSpec(NamedTuple):
    """A kernel, and every setting of one call."""

    kernel: Callable[..., Any]
    #: The kernel's Hessian-vector product, if the loss has a second derivative.
    hvp: Callable[..., Any] | None
    #: The kernel's own options. They are a tensor only in a compiled graph, if they are dynamic.
    options: list[float] | Tensor
    input_kind: InputKind
    decomposition: Decomposition
    debias: bool
    gather: bool
    #: True if the user passed `channel_dim`, which states that a square input contains samples.
    skip_covariance_check: bool
    is_compiled: bool = False


def get_result_dtype(x: LossInput, y: LossInput) -> torch.dtype:
    """Return float64 if either batch is float64 or both inputs are moments, and else float32."""
    dtypes = [operand.data.dtype for operand in (x, y) if isinstance(operand, Samples)]
    return torch.float64 if torch.float64 in dtypes or not dtypes else torch.float32


def compute_value_and_gradients(
    x: LossInput, y: LossInput, spec: KernelSpec, needs_gradients: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, and its gradients on `x.data` and `y.data`.

    A gradient is an empty tensor if `needs_gradients` is False, or if its input is `StoredMoments`.
    """
    dtype = get_result_dtype(x, y)
    prepared_x = MaskedInput(x, spec.gather) if isinstance(x, Samples) else x
    prepared_y = MaskedInput(y, spec.gather) if isinstance(y, Samples) else y
    # Inference mode lowers the overhead of each operation. Its results must be copied for autograd.
    with torch.inference_mode(), declare_gradients(needs_gradients):
        _check_values("x", prepared_x, spec)  # After gathering, so that all ranks raise together.
        _check_values("y", prepared_y, spec)
        value, backward = _compute_loss(prepared_x, prepared_y, spec, needs_gradients)
        grad_x, grad_y = backward() if needs_gradients else (None, None)
    value = value.to(dtype, copy=True)
    grad_x = _finalize_gradient(grad_x, prepared_x, value)
    grad_y = _finalize_gradient(grad_y, prepared_y, value)
    if x.data.is_mps or y.data.is_mps:
        return value.to("mps"), grad_x.to("mps"), grad_y.to("mps")
    return value, grad_x, grad_y


def compute_hvp(
    x: Samples, y: Samples, spec: KernelSpec, vector_x: Tensor, vector_y: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the loss's Hessian times (`vector_x`, `vector_y`). Supports autograd and vmap."""
    assert spec.hvp is not None
    if spec.gather and is_distributed() and torch.is_grad_enabled():
        raise RuntimeError("mmd_loss has no third derivative with gather=True.")
    mask = partial(MaskedInput, gather=spec.gather, keep_shape=True)
    masked_x, masked_y = mask(x), mask(y)
    vector_x = mask(Samples(vector_x, x.weights)).selected.data
    vector_y = mask(Samples(vector_y, y.weights)).selected.data
    is_paired = masked_x.sample_count == masked_y.sample_count
    products = spec.hvp(
        masked_x.selected,
        masked_y.selected,
        is_paired,
        spec.debias,
        vector_x,
        vector_y,
        *spec.options,
    )

    def finalize_product(product: Tensor, masked: MaskedInput) -> Tensor:
        for count in masked_x.sample_count, masked_y.sample_count:
            if isinstance(count, Tensor):
                is_too_small = count < _validation.MIN_SAMPLE_COUNT
                product = product.masked_fill(is_too_small[..., None, None], 0)
        return masked.backward(product.to(get_result_dtype(x, y))).to(x.data.device)

    return finalize_product(products[0], masked_x), finalize_product(products[1], masked_y)


def _check_values(name: str, operand: _PreparedInput, spec: KernelSpec) -> None:
    """Run the checks that read tensor values, if the backend allows host synchronization."""
    if not allows_host_sync(_get_selected(operand).data):
        return
    if isinstance(operand, MaskedInput):
        data, weights = operand.unmasked
        if weights is not None:
            _validation.check_non_negative_weights(f"{name}_weights", weights)
        elif not spec.skip_covariance_check:
            _validation.check_not_covariance(name, data)
    elif operand.is_initialized is not None and not operand.is_initialized.all():
        raise ValueError(
            f"{name} is a RunningMoments that has seen no batch, or has skipped its batches for NaN "
            "or infinity. Call its update() with a finite batch, or load its state_dict."
        )


def _compute_loss(
    x: _PreparedInput, y: _PreparedInput, spec: KernelSpec, needs_gradients: bool
) -> KernelResult:
    """Return the kernel's result, but 0 if a mask leaves too few samples, or NaN for invalid weights."""
    uses_halves = spec.debias and spec.input_kind != "samples"
    min_count = debias.MIN_SAMPLE_COUNT if uses_halves else _validation.MIN_SAMPLE_COUNT
    if _has_too_few_rows(x, min_count) or _has_too_few_rows(y, min_count):
        for name, operand in ("x", x), ("y", y):
            if isinstance(operand, MaskedInput) and operand.unmasked.weights is None:
                _validation.check_sample_count(name, operand.unmasked.data, min_count)
        result = _make_zero_result(_get_selected(x).data, _get_selected(y).data)
        return _fill_invalid_with_nan(result, x, y)

    result = _run_kernel(x, y, spec, needs_gradients)
    # These sample counts are tensors, and reading them could synchronize with the host.
    is_count_deferred = False
    for operand in x, y:
        if not isinstance(operand, MaskedInput):
            is_too_small = operand.pair_probability == 0
        elif isinstance(operand.sample_count, Tensor):
            is_too_small = operand.sample_count < min_count
        else:
            continue
        result = _masked_fill_result(result, is_too_small, 0)
        is_count_deferred = True
    return _fill_invalid_with_nan(result, x, y) if is_count_deferred else result


def _run_kernel(
    x: _PreparedInput, y: _PreparedInput, spec: KernelSpec, needs_gradients: bool
) -> KernelResult:
    """Call the kernel on the samples, on the factors, or on the factors of the halves."""
    if spec.input_kind != "samples" and not spec.debias:
        return _run_factor_kernel(spec, _get_selected(x), _get_selected(y))
    assert isinstance(x, MaskedInput)  # Moments were rejected when the arguments were parsed.
    assert isinstance(y, MaskedInput)
    if spec.input_kind != "samples":
        return debias.compute_debiased_loss(partial(_run_factor_kernel, spec), x, y)
    is_paired = x.sample_count == y.sample_count
    return spec.kernel(
        x.selected, y.selected, is_paired, spec.debias, needs_gradients, *spec.options
    )


def _run_factor_kernel(spec: KernelSpec, x: LossInput, y: LossInput) -> KernelResult:
    """Call the kernel on the covariance factors, and backpropagate to the data of `x` and `y`."""
    _check_decomposition_size(spec.decomposition, x, y)
    factor_x, factor_y = build_factor(x), build_factor(y)
    kernel_inputs = [factor_x.matrix, factor_y.matrix]
    uses_means = spec.input_kind == "factors_and_means"
    if uses_means:
        mean_difference = factor_x.origin - factor_y.origin
        mean_difference.add_(factor_x.get_mean_offset()).sub_(factor_y.get_mean_offset())
        kernel_inputs.append(mean_difference)

    # A decomposition may raise on NaN, so the kernel gets zeros, and its result is replaced.
    non_finite_mask = _find_non_finite(factor_x.matrix, factor_y.matrix)
    if non_finite_mask is not None:
        for tensor in kernel_inputs:
            tensor.masked_fill_(non_finite_mask[..., None, None], 0)
    value, kernel_backward = spec.kernel(*kernel_inputs, *spec.options)

    def backward() -> tuple[Tensor, Tensor]:
        grad_mean_x = grad_mean_y = None
        if uses_means:
            grad_x, grad_y, grad_mean_x = kernel_backward()
            grad_mean_y = -grad_mean_x
        else:
            grad_x, grad_y = kernel_backward()
        return factor_x.backward(grad_x, grad_mean_x), factor_y.backward(grad_y, grad_mean_y)

    result = value.clamp_min(0), backward
    if non_finite_mask is None:
        return result
    return _masked_fill_result(result, non_finite_mask, torch.nan)


def _check_decomposition_size(decomposition: Decomposition, x: LossInput, y: LossInput) -> None:
    """Raise ValueError if the matrix that the kernel would decompose is too large."""
    size = x.data.shape[-1]
    if decomposition == "span":
        _validation.check_matrix_size(min(get_factor_row_count(x) + get_factor_row_count(y), size))
    elif decomposition == "full":
        _validation.check_matrix_size(size)


def _find_non_finite(x: Tensor, y: Tensor) -> Tensor | None:
    """Return a mask of the items with a non-finite factor, or None if all are known to be finite."""
    dot = dot_first_rows(x, y)
    if allows_host_sync(dot) and math.isfinite(dot.sum() if dot.ndim else dot):
        return None
    return ~dot.isfinite()


def _get_selected(operand: _PreparedInput) -> LossInput:
    return operand.selected if isinstance(operand, MaskedInput) else operand


def _has_too_few_rows(operand: _PreparedInput, min_count: int) -> bool:
    """Return True if the shape alone shows that `operand` has fewer than `min_count` samples."""
    return isinstance(operand, MaskedInput) and operand.selected.data.shape[-2] < min_count


def _make_zero_result(x: Tensor, y: Tensor) -> KernelResult:
    return x.new_zeros(x.shape[:-2]), lambda: (torch.zeros_like(x), torch.zeros_like(y))


def _fill_invalid_with_nan(result: KernelResult, *operands: _PreparedInput) -> KernelResult:
    """Return `result` with NaN where a weight is negative or not finite, or moments are uninitialized.

    This takes precedence over the 0 for too few samples, since such an input has no sample count.
    """
    for operand in operands:
        if not isinstance(operand, MaskedInput):
            is_invalid = ~operand.pair_probability.isfinite()
            if operand.is_initialized is not None:
                is_invalid = is_invalid | ~operand.is_initialized
        elif (weights := operand.unmasked.weights) is not None and weights.dtype.is_signed:
            is_invalid = ((weights < 0) | ~weights.isfinite()).any(-1)
        else:
            continue
        result = _masked_fill_result(result, is_invalid, torch.nan)
    return result


def _masked_fill_result(result: KernelResult, mask: Tensor, fill_value: float) -> KernelResult:
    """Return `result` with `fill_value` as the value and the gradients of the items in `mask`."""
    value, backward = result

    def fill_gradient(gradient: Tensor) -> Tensor:
        trailing_dims = [1] * (gradient.ndim - mask.ndim)
        return gradient.masked_fill_(mask.view(*mask.shape, *trailing_dims), fill_value)

    def filled_backward() -> tuple[Tensor, Tensor]:
        grad_x, grad_y = backward()
        return fill_gradient(grad_x), fill_gradient(grad_y)

    return value.masked_fill(mask, fill_value), filled_backward


def _finalize_gradient(gradient: Tensor | None, operand: _PreparedInput, value: Tensor) -> Tensor:
    """Copy `gradient` out of inference mode, in the dtype of `value` and the shape of the input."""
    if gradient is None or not isinstance(operand, MaskedInput):
        return value.new_empty(*value.shape, 0)
    return operand.backward(gradient.to(value.dtype, copy=True))
