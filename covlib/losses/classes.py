"""Class-conditional alignment with any loss, by appending class probabilities to the features."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _validation, functional
from ._autograd.arguments import evaluate_kernel, parse_arguments
from ._autograd.custom_ops import define_custom_op
from ._kernels.registry import register_kernel
from ._linalg import primitives
from ._linalg.backend import allows_host_sync
from ._samples import Samples
from .moments import Moments

# These standardize each column, so its scale has no effect on their value.
_CORRELATION_LOSSES = (
    functional.correlation_loss,
    functional.correlation_airm_loss,
    functional.scale_quotient_loss,
)


def with_classes(
    loss: Callable[..., Tensor],
    x: Tensor,
    y: Tensor,
    x_classes: Tensor,
    y_classes: Tensor,
    *,
    strength: float = 1.0,
    num_classes: int | None = None,
    **options: Any,
) -> Tensor:
    r"""Compute ``loss`` on samples that have their class probabilities :math:`\pi` appended.

    .. math:: L\big([x,\; s\,\pi_x],\; [y,\; s\,\pi_y]\big), \quad
              s = \text{strength} \cdot \sqrt{(\operatorname{tr} S_x + \operatorname{tr} S_y)/2}

    The covariance between the features and the new columns contains the class means, so the loss
    aligns each class separately. The gradient flows through the probabilities, and treats :math:`s`
    as a constant. A probability below :math:`2^{-60}`, or :math:`2^{-12}` in float16, is a constant
    too.

    Args:
        loss: Any loss, as a function or a module.
        x: The first batch, ``[n, p]``.
        y: The second batch, ``[m, p]``.
        x_classes: One integer label per sample, or probabilities ``[n, num_classes]``. With
            ``channel_dim``, the classes replace that dimension of ``x``.
        y_classes: The same for ``y``. For an unlabeled target domain, pass the softmax of its logits.
        strength: The norm of an appended one-hot vector, relative to the square root of the features'
            total variance. The three correlation losses are invariant to it, and require 1.
        num_classes: The number of classes. Required only if both batches have integer labels.
        options: Passed to ``loss``. Weights, ``channel_dim`` and ``gather`` also apply to :math:`s`.

    Returns:
        The result of ``loss``.

    Raises:
        TypeError: If ``loss`` is not callable, ``x`` or ``y`` is a :class:`Moments`, or another
            argument has the wrong type.
        ValueError: If a shape, label, probability or ``strength`` is invalid, or the number of
            classes is unknown or inconsistent.
    """
    if not callable(loss):
        raise TypeError(
            f"loss must be a callable, such as covlib.coral_loss; got {type(loss).__name__}."
        )
    if isinstance(x, Moments) or isinstance(y, Moments):
        raise TypeError(
            "x and y must be tensors, since classes are appended to samples; got a Moments. Pass the "
            "detached batch."
        )
    if _validation.validate_positive("strength", strength) != 1 and _is_correlation_loss(loss):
        raise ValueError(
            f"strength must be 1 with a correlation loss, which standardizes the class columns; got "
            f"{strength}. Omit strength, or use a loss on covariances, such as covlib.airm_loss."
        )
    x_weights, y_weights, channel_dim, gather = (
        _get_option(loss, options, name)
        for name in ("x_weights", "y_weights", "channel_dim", "gather")
    )
    arguments = parse_arguments(x, y, x_weights, y_weights, channel_dim, False, bool(gather))
    assert isinstance(arguments.x, Samples)
    assert isinstance(arguments.y, Samples)
    x_samples = Samples(arguments.x.data.detach(), arguments.x.weights)
    y_samples = Samples(arguments.y.data.detach(), arguments.y.weights)
    detached = arguments._replace(x=x_samples, y=y_samples)
    scale = strength * evaluate_kernel(_compute_feature_scale, detached, decomposition="none")
    dim = 1 if channel_dim is None else channel_dim
    class_count = _infer_class_count(x, y, x_classes, y_classes, dim, num_classes)

    def append_classes(name: str, batch: Tensor, classes: Tensor, weights: Tensor | None) -> Tensor:
        probabilities = _detach_negligible(
            _to_probabilities(name, classes, batch, dim, class_count)
        )
        flattened = probabilities.detach().movedim(dim, -1).flatten(0, -2)
        one_or_nan = _check_classes(flattened, weights, name, not classes.is_floating_point())
        class_columns = probabilities.to(scale.dtype) * (scale * one_or_nan)
        return torch.cat([batch.to(scale.dtype), class_columns], dim)

    return loss(
        append_classes("x_classes", x, x_classes, x_samples.weights),
        append_classes("y_classes", y, y_classes, y_samples.weights),
        **options,
    )


@register_kernel
def _compute_feature_scale(x: Tensor, y: Tensor) -> tuple[Tensor, None]:
    """Return √((tr S_x + tr S_y) / 2) from two covariance factors, with no backward function."""
    mean_trace = (primitives.squared_norm(x) + primitives.squared_norm(y)) / 2
    return mean_trace.sqrt()[..., 0, 0], None


def _is_correlation_loss(loss: Any) -> bool:
    """Return True if `loss` is in `_CORRELATION_LOSSES`, or is a module or wrapper of such a loss."""
    if any(loss is function for function in _CORRELATION_LOSSES):
        return True
    # The attributes of functools.partial, of covlib's modules and of functools.wraps.
    wrapped = [getattr(loss, name, None) for name in ("func", "function", "__wrapped__")]
    return any(callable(function) and _is_correlation_loss(function) for function in wrapped)


def _detach_negligible(probabilities: Tensor) -> Tensor:
    """Return the same values, with no gradient on those whose gradient could overflow their dtype.

    A correlation loss divides a column's gradient by the column's standard deviation, which is no
    more than its largest probability.
    """
    if not probabilities.is_floating_point():
        return probabilities
    min_probability = 2.0**-12 if probabilities.dtype == torch.float16 else 2.0**-60
    return torch.where(probabilities < min_probability, probabilities.detach(), probabilities)


def _get_option(loss: Callable[..., Tensor], options: dict[str, Any], name: str) -> Any:
    """Return the option `name` from `options`, from a `partial`'s keywords or from a module."""
    if options.get(name) is not None:
        return options[name]
    if isinstance(loss, partial):
        return _get_option(loss.func, loss.keywords, name)
    return getattr(loss, name, None) if isinstance(loss, torch.nn.Module) else None


def _infer_class_count(
    x: Tensor, y: Tensor, x_classes: Tensor, y_classes: Tensor, dim: int, num_classes: int | None
) -> int:
    """Return the number of classes, on which `num_classes` and all probabilities must agree."""
    counts = []
    if num_classes is not None:
        counts.append(_validation.validate_count("num_classes", num_classes, min_value=1))
    single_column_name = None
    for name, batch, classes in ("x_classes", x, x_classes), ("y_classes", y, y_classes):
        _validation.check_tensor(name, classes)
        if not classes.is_floating_point():
            continue
        if classes.ndim != batch.ndim:
            raise ValueError(
                f"{name} must be integer labels, or probabilities with a class dimension; got "
                f"{classes.dtype} of shape {tuple(classes.shape)}."
            )
        counts.append(classes.shape[dim])
        if classes.shape[dim] == 1:
            single_column_name = name
    has_labels = not (x_classes.is_floating_point() and y_classes.is_floating_point())
    if single_column_name and (has_labels or max(counts) > 1):
        raise ValueError(
            f"{single_column_name} must have one column per class; got one column. For sigmoid "
            f"outputs p, pass torch.cat([1 - p, p], {dim}). Pass labels as integers."
        )
    if not counts:
        raise ValueError("num_classes is required when x_classes and y_classes are both labels.")
    if any(count != counts[0] for count in counts):
        raise ValueError(
            f"num_classes, x_classes and y_classes must agree on the number of classes; got {counts}."
        )
    return counts[0]


def _to_probabilities(
    name: str, classes: Tensor, batch: Tensor, dim: int, class_count: int
) -> Tensor:
    """Return probabilities in the shape of `batch`, with classes on `dim`. Labels become one-hot."""
    if not classes.is_floating_point():
        if classes.ndim == batch.ndim and classes.shape[dim] == class_count > 1:
            raise TypeError(
                f"{name} has an integer dtype and one column per class. Pass labels, or "
                f"{name}.float()."
            )
        labels = _validation.validate_per_sample(name, classes, batch, dim).unsqueeze(-1)
        return (labels == torch.arange(class_count, device=labels.device)).movedim(-1, dim)
    _validation.check_same_device(name, classes, "its batch", batch)
    probabilities = classes.movedim(dim, -1)
    sample_shape = batch.movedim(dim, -1).shape[:-1]
    if not _validation.is_expandable(probabilities.shape[:-1], sample_shape):
        raise ValueError(
            f"{name} must have the shape of its batch, {tuple(batch.shape)}, with classes instead "
            f"of features; got {tuple(classes.shape)}."
        )
    return probabilities.expand(*sample_shape, class_count).movedim(-1, dim)


def _make_empty_check_result(probabilities: Tensor, *_: Any) -> Tensor:
    return probabilities.new_empty(probabilities.shape[:-2], dtype=torch.float32)


@define_custom_op(fake=_make_empty_check_result)
def _check_classes(
    probabilities: Tensor, weights: Tensor | None, name: str, is_one_hot: bool
) -> Tensor:
    """Return 1 if every sample of nonzero weight has a valid class.

    Otherwise raise ValueError, or return NaN if the backend allows no host synchronization.
    """
    if is_one_hot:
        is_invalid = ~probabilities.any(-1)  # A label out of range gave a row of zeros.
    else:
        is_out_of_range = (probabilities < 0) | (probabilities > 1.01)  # Allows for rounding.
        is_invalid = is_out_of_range.any(-1)
    if weights is not None:
        is_invalid = is_invalid & (weights != 0)
    has_invalid = is_invalid.any(-1)
    if allows_host_sync(probabilities) and has_invalid.any():
        if is_one_hot:
            raise ValueError(
                f"{name} must contain labels from 0 to {probabilities.shape[-1] - 1}. Give "
                "unlabeled samples a weight of 0."
            )
        raise ValueError(
            f"{name} must contain probabilities from 0 to 1. For logits, pass logits.softmax(1)."
        )
    return torch.ones_like(has_invalid, dtype=torch.float32).masked_fill_(has_invalid, torch.nan)
