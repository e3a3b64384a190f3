"""A loss under `torch.compile`. This module loads Dynamo, so it is imported only while tracing."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from .._kernels.registry import KERNELS
from .engine import KernelSpec
from .function import apply_loss
from .inputs import LossInput, flatten_input, unflatten_input


def trace_loss(x: LossInput, y: LossInput, spec: KernelSpec) -> Tensor:
    """Add `apply_loss` to Dynamo's graph, as one node whose arguments are tensors and constants."""
    kernel, hvp, options, *settings = spec._replace(is_compiled=True)
    # An operator's floats are constants of the graph, so options that change become a tensor.
    if not all(has_static_value(option) for option in options):
        one = torch.ones((), dtype=torch.float64, device="cpu")
        options = torch.stack([one * option for option in options])
    hvp_name = None if hvp is None else hvp.__name__
    return _apply_loss_by_name(
        flatten_input(x), flatten_input(y), kernel.__name__, hvp_name, options, *settings
    )


@torch.compiler.allow_in_graph
def _apply_loss_by_name(
    x: list[Tensor], y: list[Tensor], kernel_name: str, hvp_name: str | None, *settings: Any
) -> Tensor:
    """Call `apply_loss`. AOTAutograd can trace its custom vmap and jvp rules, but Dynamo cannot."""
    hvp = None if hvp_name is None else KERNELS[hvp_name]
    spec = KernelSpec(KERNELS[kernel_name], hvp, *settings)
    return apply_loss(unflatten_input(x), unflatten_input(y), spec)
