"""Custom operators, which torch.compile does not trace into and vmap calls once for all items.

Code that reads tensor values or communicates between ranks runs inside one.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .._kernels.registry import KERNELS
from .._samples import Samples
from .engine import (
    Decomposition,
    InputKind,
    KernelSpec,
    compute_value_and_gradients,
    get_result_dtype,
)
from .inputs import LossInput, flatten_input, unflatten_input


def move_vmap_dims_first(
    batch_size: int, in_dims: Sequence[int | None], arguments: Sequence[Any]
) -> list[Any]:
    """Return `arguments` with the mapped dimension first. Unmapped tensors are expanded to have one."""

    def move_dim(argument: Any, dim: int | None) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if dim is None:
            return argument.expand(batch_size, *argument.shape)
        return argument.movedim(dim, 0)

    return list(map(move_dim, arguments, in_dims))


def define_custom_op(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that registers a function as a non-differentiable custom operator.

    The function must accept leading batch dimensions. `fake` takes the same arguments, and returns
    empty tensors with the shapes and dtypes of the results.
    """

    def register(function: Callable[..., Any]) -> Any:
        name = f"covlib::{function.__name__.lstrip('_')}"
        operator = torch.library.custom_op(name, function, mutates_args=())

        def vmap_rule(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
            return operator(*move_vmap_dims_first(info.batch_size, in_dims, arguments)), 0

        operator.register_fake(fake)
        operator.register_vmap(vmap_rule)
        return operator

    return register


def call_loss_operator(
    x: LossInput, y: LossInput, spec: KernelSpec, needs_gradients: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Call `compute_value_and_gradients` as one operator of a compiled graph."""
    is_dynamic = isinstance(spec.options, Tensor)
    return _loss_operator(
        x=flatten_input(x),
        y=flatten_input(y),
        needs_gradients=needs_gradients,
        kernel_name=spec.kernel.__name__,
        static_options=[] if is_dynamic else spec.options,
        dynamic_options=spec.options if is_dynamic else None,
        input_kind=spec.input_kind,
        decomposition=spec.decomposition,
        debias=spec.debias,
        gather=spec.gather,
        skip_covariance_check=spec.skip_covariance_check,
    )


@torch.library.custom_op("covlib::compute_loss", mutates_args=())
def _loss_operator(
    x: list[Tensor],
    y: list[Tensor],
    needs_gradients: bool,
    kernel_name: str,
    static_options: list[float],
    dynamic_options: Tensor | None,
    input_kind: str,
    decomposition: str,
    debias: bool,
    gather: bool,
    skip_covariance_check: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Rebuild the arguments that `call_loss_operator` flattened, and compute the loss."""
    spec = KernelSpec(
        kernel=KERNELS[kernel_name],
        hvp=None,
        options=static_options if dynamic_options is None else dynamic_options.tolist(),
        input_kind=cast(InputKind, input_kind),
        decomposition=cast(Decomposition, decomposition),
        debias=debias,
        gather=gather,
        skip_covariance_check=skip_covariance_check,
    )
    value, grad_x, grad_y = compute_value_and_gradients(
        unflatten_input(x), unflatten_input(y), spec, needs_gradients
    )
    return value.contiguous(), grad_x.contiguous(), grad_y.contiguous()


@_loss_operator.register_fake
def _make_empty_outputs(
    x: list[Tensor], y: list[Tensor], needs_gradients: bool, *_: Any
) -> tuple[Tensor, ...]:
    """Return empty tensors with the shapes, dtype and device of the results of `_loss_operator`."""
    x_input, y_input = unflatten_input(x), unflatten_input(y)
    batch_shape = x_input.data.shape[:-2]
    shapes: list[Sequence[int]] = [batch_shape]
    for operand in x_input, y_input:
        has_gradient = needs_gradients and isinstance(operand, Samples)
        shapes.append(operand.data.shape if has_gradient else (*batch_shape, 0))
    # On MPS the samples determine the device, since moments stay on the CPU.
    template = x_input.data if isinstance(x_input, Samples) else y_input.data
    dtype = get_result_dtype(x_input, y_input)
    return tuple(template.new_empty(shape, dtype=dtype) for shape in shapes)
