"""GPU optimizations. Each changes a run by rounding only, and `--without` disables each."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from .alignment import MethodLoss

QUOTIENT_STEPS = 2  # A CUDA graph requires a fixed number of Newton steps.

TensorFunction = Callable[[], list[Tensor]]


def compile_network(network: Any) -> None:
    """Compile the training pass only, since evaluation uses each of several shapes once or twice."""
    compiled = torch.compile(type(network).encode_branches, dynamic=False)
    network.encode_branches = MethodType(compiled, network)


def capture_graph(function: TensorFunction, device: torch.device) -> TensorFunction:
    """Capture `function` in a CUDA graph. Each replay overwrites and returns the same outputs."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()  # cuBLAS and cuSOLVER initialize at their first call, which cannot be captured.
        with torch.cuda.graph(graph, stream=stream):
            outputs = function()

    def replay() -> list[Tensor]:
        graph.replay()
        return outputs

    replay.__wrapped__ = function  # type: ignore[attr-defined]  # Keeps the graph's inputs allocated.
    return replay


class GraphedLoss:
    """A loss and its gradient as one CUDA graph, for batches of one shape and fixed options.

    Unlike `make_graphed_callables`, it supports the repeated backward passes that set the weight.
    """

    def __init__(self, loss: MethodLoss) -> None:
        self.__wrapped__ = loss
        self._replay: TensorFunction | None = None

    def __call__(self, x: Tensor, y: Tensor, **options: Any) -> Tensor:
        inputs = torch.stack([x, y])
        if not self._replay:
            self._static_inputs = static_inputs = inputs.detach().clone()
            loss = self.__wrapped__

            def forward_and_backward() -> list[Tensor]:
                leaf = static_inputs.detach().requires_grad_()
                value = loss(*leaf, **options)
                return [value.detach(), *torch.autograd.grad(value, leaf)]

            self._replay = capture_graph(forward_and_backward, x.device)
        self._static_inputs.copy_(inputs.detach())
        value, gradient = self._replay()
        return value + ((inputs - inputs.detach()) * gradient.clone()).sum()
