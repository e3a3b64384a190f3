"""The autograd function that gives a loss its closed-form gradient, also under `torch.func`.

The forward pass computes the gradients, and returns them as additional outputs. Autograd therefore
knows that they depend on the inputs, and a second derivative is never silently zero.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._samples import Samples
from .custom_ops import call_loss_operator, move_vmap_dims_first
from .engine import KernelSpec, compute_hvp, compute_value_and_gradients
from .inputs import LossInput, clone_input, flatten_input, unflatten_input


def apply_loss(x: LossInput, y: LossInput, spec: KernelSpec) -> Tensor:
    """Return the loss as a differentiable scalar."""
    if spec.hvp is not None and torch.is_grad_enabled():
        # The second derivative needs the inputs. Autograd cannot save the caller's own tensors if
        # they are inference tensors, or are modified in place before the backward pass.
        x, y = clone_input(x), clone_input(y)
    value, _, _ = _LossFunction.apply(x.data, y.data, x, y, spec, _requires_grad(x, y))
    return value


class _LossFunction(torch.autograd.Function):
    """Computes (value, gradient on `x.data`, gradient on `y.data`).

    Autograd tracks only tensors that are direct arguments, so `x_data` and `y_data` repeat the two
    differentiable tensors of `x` and `y`.
    """

    @staticmethod
    def forward(
        x_data: Tensor,
        y_data: Tensor,
        x: LossInput,
        y: LossInput,
        spec: KernelSpec,
        needs_gradients: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if spec.is_compiled:
            return call_loss_operator(x, y, spec, needs_gradients)
        return compute_value_and_gradients(x, y, spec, needs_gradients)

    # On each call, `apply` binds its arguments to this signature to fill in defaults. There are
    # none, and a stored variadic signature is the fastest to bind.
    forward.__func__.__signature__ = inspect.signature(lambda *arguments: None)  # type: ignore[attr-defined]

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _, _, x, y, ctx.spec, ctx.has_gradients = inputs
        _, *saved = output
        # The inputs are saved only if needed, so that RunningMoments may change before backward.
        if ctx.spec.hvp is not None or not ctx.has_gradients:
            x_tensors = flatten_input(x)
            ctx.x_tensor_count = len(x_tensors)
            saved += x_tensors + flatten_input(y)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(
        ctx: Any, grad_value: Tensor | None, vector_x: Tensor | None, vector_y: Tensor | None
    ) -> Any:
        """Backpropagate. The vectors are given only when a gradient is itself differentiated."""
        saved = ctx.saved_tensors  # An activation checkpoint allows only one read.
        grad_x = grad_y = None
        if grad_value is not None:
            # Scaled before autograd casts to half precision, so that loss scaling prevents underflow.
            scale = grad_value[..., None, None] if grad_value.ndim else grad_value
            unscaled_x, unscaled_y = _get_gradients(ctx, saved)
            x_needs_grad, y_needs_grad, *_ = ctx.needs_input_grad
            grad_x = unscaled_x * scale if x_needs_grad else None
            grad_y = unscaled_y * scale if y_needs_grad else None
        if vector_x is not None or vector_y is not None:
            hvp_x, hvp_y = _multiply_by_hessian(ctx, saved, vector_x, vector_y)
            grad_x = hvp_x if grad_x is None else grad_x + hvp_x
            grad_y = hvp_y if grad_y is None else grad_y + hvp_y
        return grad_x, grad_y, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent_x: Tensor | None, tangent_y: Tensor | None, *_: None) -> Any:
        """Return the tangents of the value and of both gradients."""
        saved = ctx.saved_tensors
        hvp_x, hvp_y = _multiply_by_hessian(ctx, saved, tangent_x, tangent_y)
        grad_x, grad_y = _get_gradients(ctx, saved)
        # Torch disables forward mode in `jvp`, which would make a nested derivative silently zero.
        with torch.autograd.forward_ad._set_fwd_grad_enabled(True):
            value_tangent = sum(
                (gradient * tangent).sum((-2, -1))
                for gradient, tangent in ((grad_x, tangent_x), (grad_y, tangent_y))
                if tangent is not None
            )
        if not ctx.has_gradients:  # The gradient outputs are empty, and so are their tangents.
            hvp_x, hvp_y = (hvp.new_zeros(*hvp.shape[:-2], 0) for hvp in (hvp_x, hvp_y))
        return value_tangent, hvp_x, hvp_y

    @staticmethod
    def vmap(
        info: Any,
        in_dims: Sequence[Any],
        x_data: Tensor,
        y_data: Tensor,
        x: LossInput,
        y: LossInput,
        spec: KernelSpec,
        needs_gradients: bool,
    ) -> Any:
        """Evaluate all items at once, with the mapped dimension as a leading batch dimension."""
        _, _, x_dims, y_dims, _, _ = in_dims
        x = type(x)(*move_vmap_dims_first(info.batch_size, x_dims, x))
        y = type(y)(*move_vmap_dims_first(info.batch_size, y_dims, y))
        # Inside vmap, `requires_grad` is False even if the underlying tensor requires a gradient.
        needs_gradients = needs_gradients or _requires_grad(x, y)
        return _LossFunction.apply(x.data, y.data, x, y, spec, needs_gradients), 0


def _requires_grad(x: LossInput, y: LossInput) -> bool:
    return torch.is_grad_enabled() and (x.data.requires_grad or y.data.requires_grad)


def _get_saved_inputs(ctx: Any, saved: Sequence[Tensor]) -> tuple[LossInput, LossInput]:
    """Return the inputs that `setup_context` saved after the two gradients."""
    _, _, *tensors = saved
    x_tensors, y_tensors = tensors[: ctx.x_tensor_count], tensors[ctx.x_tensor_count :]
    return unflatten_input(x_tensors), unflatten_input(y_tensors)


def _get_gradients(ctx: Any, saved: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the saved gradients, or compute them if only an outer transform needs them."""
    if ctx.has_gradients:
        grad_x, grad_y, *_ = saved
    else:
        x, y = _get_saved_inputs(ctx, saved)
        _, grad_x, grad_y = _LossFunction.apply(x.data, y.data, x, y, ctx.spec, True)
    return grad_x, grad_y


def _multiply_by_hessian(
    ctx: Any, saved: Sequence[Tensor], vector_x: Tensor | None, vector_y: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the Hessian-vector product, where a vector of None is zero."""
    if ctx.spec.hvp is None:
        raise RuntimeError(
            "The covariance losses have no second derivative and no forward-mode derivative. Detach "
            "the gradient, or use a loss of covlib.plain on full-rank float64 batches."
        )
    x, y = _get_saved_inputs(ctx, saved)
    assert isinstance(x, Samples)
    assert isinstance(y, Samples)
    vector_x = torch.zeros_like(x.data) if vector_x is None else vector_x
    vector_y = torch.zeros_like(y.data) if vector_y is None else vector_y
    return compute_hvp(x, y, ctx.spec, vector_x, vector_y)
