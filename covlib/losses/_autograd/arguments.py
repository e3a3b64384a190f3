"""Validation of the arguments that all losses share, and the entry point to their evaluation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _validation
from .._samples import Samples
from ..moments import Moments
from .engine import Decomposition, InputKind, KernelSpec
from .function import apply_loss
from .inputs import LossInput, parse_batch


class LossArguments(NamedTuple):
    """The shared arguments of one call, after validation."""

    x: LossInput
    y: LossInput
    debias: bool
    gather: bool
    skip_covariance_check: bool


def parse_arguments(
    x: Tensor | Moments,
    y: Tensor | Moments,
    x_weights: Tensor | None,
    y_weights: Tensor | None,
    channel_dim: int | None,
    debias: bool,
    gather: bool,
) -> LossArguments:
    """Validate the shared arguments of a loss, without reading any tensor's values."""
    debias = _validation.validate_bool("debias", debias)
    x_input = _parse_input("x", x, x_weights, channel_dim, debias)
    y_input = _parse_input("y", y, y_weights, channel_dim, debias)
    _validation.check_same_feature_count(x_input.data, y_input.data)
    # Moments stay on the CPU in a model on MPS, so those two devices may be mixed.
    has_moments = not (isinstance(x_input, Samples) and isinstance(y_input, Samples))
    if not (has_moments and (x_input.data.is_mps or y_input.data.is_mps)):
        _validation.check_same_device("x", x_input.data, "y", y_input.data)
    gather = _validation.validate_bool("gather", gather)
    return LossArguments(x_input, y_input, debias, gather, channel_dim is not None)


def evaluate_kernel(
    kernel: Callable[..., Any],
    arguments: LossArguments,
    *options: float,
    means: bool = False,
    means_kernel: Callable[..., Any] | None = None,
    hvp: Callable[..., Any] | None = None,
    input_kind: InputKind = "factors",
    decomposition: Decomposition = "span",
) -> Tensor:
    """Return the differentiable loss that `kernel` computes, or `means_kernel` if `means` is True.

    `options` are the kernel's own. `KernelSpec` describes the other keyword arguments.
    """
    if _validation.validate_bool("means", means) and means_kernel is not None:
        kernel, input_kind = means_kernel, "factors_and_means"
    x, y, debias, gather, skip_covariance_check = arguments
    spec = KernelSpec(
        kernel, hvp, list(options), input_kind, decomposition, debias, gather, skip_covariance_check
    )
    if torch.compiler.is_compiling():
        from .compiler import trace_loss

        return trace_loss(x, y, spec)
    return apply_loss(x, y, spec)


def _parse_input(
    name: str,
    value: Tensor | Moments,
    weights: Tensor | None,
    channel_dim: int | None,
    debias: bool,
) -> LossInput:
    """Validate the argument `x` or `y`, which is a batch or a `Moments`."""
    if isinstance(value, tuple):
        raise TypeError(
            f"{name} must be a tensor or a covlib.Moments(mean, covariance); got a tuple."
        )
    if not isinstance(value, Moments):
        return parse_batch(name, value, f"{name}_weights", weights, channel_dim)
    if weights is not None:
        raise ValueError(
            f"{name}_weights must be None when {name} is a Moments, which has no samples. Pass the "
            "weights to Moments.of(batch, weights) instead."
        )
    if debias:
        raise ValueError(
            f"debias must be False when {name} is a Moments, which has no samples to split. Pass "
            "the detached batch instead."
        )
    return value.as_loss_input()
