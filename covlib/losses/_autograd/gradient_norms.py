"""Gradient norms from a user's autograd graph, measured before the user's backward pass.

Every temporary change to the graph is registered on an `ExitStack`, so it is undone after an
exception too. PyTorch has no public API for the saved tensors of a compiled node;
tests/losses/test_torch_internals.py tests the private names that provide them.
"""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from .._samples import Samples
from .gather import gather_samples, is_distributed
from .inputs import to_float64_device

_Edge = tuple[Any, int]  # A node, and the index of one of its outputs.
_Gradients = tuple[Tensor | None, ...]

# Loss scales for a graph with float16 gradients. The largest that does not overflow is used.
_FLOAT16_LOSS_SCALES = [2.0**exponent for exponent in range(40, -9, -8)]


class AutogradGraph:
    """The nodes and edges through which the gradient of the scalar `output` flows."""

    def __init__(self, output: Tensor) -> None:
        self.output = output
        self._edges: set[_Edge] = set()
        self._nodes: dict[Any, None] = {}  # An ordered set, so that sums are deterministic.
        pending_edges = [_get_edge(output)] if output.requires_grad else []
        while pending_edges:
            node, _ = edge = pending_edges.pop()
            self._edges.add(edge)
            if node not in self._nodes:
                self._nodes[node] = None
                pending_edges += [edge for edge in node.next_functions if edge[0] is not None]

    def depends_on(self, tensor: Tensor) -> bool:
        """Return True if the gradient of `output` flows to `tensor`."""
        return tensor.requires_grad and _get_edge(tensor) in self._edges

    def has_reentrant_checkpoint(self) -> bool:
        """Return True if the graph contains a checkpoint with `use_reentrant=True`."""
        return bool(self._find_nodes("CheckpointFunctionBackward"))

    def get_leaves(self) -> list[Tensor]:
        """Return the leaf tensors that require a gradient."""
        return [node.variable for node in self._find_nodes("torch::autograd::AccumulateGrad")]

    def compute_gradient_norms(self, tensors: Sequence[Tensor], gather: bool) -> list[float]:
        """Return the norm of the gradient on each tensor, as it is without the user's hooks.

        With `gather`, all ranks run the same number of backward passes.
        """
        device = self.output.device
        norms, uses_float16 = self._run_backward(tensors, 1.0)
        # Only float16 needs loss scaling, which is exact only if each backward function is linear.
        any_rank_uses_float16 = combine_norms([float(uses_float16)], device, gather) > 0
        if any_rank_uses_float16:
            for loss_scale in _FLOAT16_LOSS_SCALES:
                norms, _ = self._run_backward(tensors, loss_scale)
                if math.isfinite(combine_norms(norms, device, gather)):
                    break
        return norms

    def _find_nodes(self, name: str) -> list[Any]:
        return [node for node in self._nodes if node.name() == name]

    def _run_backward(
        self, tensors: Sequence[Tensor], loss_scale: float
    ) -> tuple[list[float], bool]:
        """Return the gradient norms measured at `loss_scale`, and whether the pass used float16."""
        if not (tensors and self.output.requires_grad):
            return [0.0] * len(tensors), False
        scaled_output = loss_scale * self.output
        edges = [_get_edge(tensor) for tensor in tensors]
        compiled_nodes = self._find_nodes("CompiledFunctionBackward")
        with ExitStack() as stack:
            # Run on this thread: the hooks share a dict, and torch's configuration is thread-local.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            _copy_donated_buffers(compiled_nodes, stack)
            bypass = _HookBypass([scaled_output.grad_fn, *self._nodes], edges, stack)
            for tensor in tensors:
                if tensor.is_leaf:
                    _suspend_other_hooks(tensor.register_hook(lambda gradient: None), stack)
            torch.autograd.grad(scaled_output, tensors, retain_graph=True, allow_unused=True)
            gradients = [bypass.gradients.get(edge) for edge in edges]
        norms = [_compute_norm(gradient) / loss_scale for gradient in gradients]
        return norms, bypass.saw_float16 or any(map(_may_use_float16, compiled_nodes))


class _HookBypass:
    """Passes gradients from node to node outside the autograd engine, which gets zeros instead.

    The hooks on an intermediate tensor cannot be listed or suspended, and `fully_shard` needs its
    own to run. With the bypass they receive zeros and their results are discarded, so a clipping
    hook does not change the measurement, and `retain_grad` accumulates nothing. The nodes' hooks,
    which include modules' backward hooks, are suspended. All is restored when `stack` exits.
    """

    def __init__(
        self, nodes: Sequence[Any], target_edges: Sequence[_Edge], stack: ExitStack
    ) -> None:
        self.gradients: dict[_Edge, Tensor] = {}
        self.saw_float16 = False
        self._target_edges = set(target_edges)
        stack.callback(self.gradients.clear)
        for node in nodes:
            if not node.next_functions:  # A leaf's accumulator, which autograd.grad does not run.
                continue
            _suspend_other_hooks(
                node.register_prehook(partial(self._restore_gradients, node)), stack
            )
            _suspend_other_hooks(node.register_hook(partial(self._divert_gradients, node)), stack)

    def _divert_gradients(self, node: Any, gradients: _Gradients, _: _Gradients) -> _Gradients:
        """Accumulate the gradients that `node` computed, and return zeros for the engine."""
        for edge, gradient in zip(node.next_functions, gradients, strict=True):
            if gradient is not None:
                self.saw_float16 |= gradient.dtype == torch.float16
                total = self.gradients.get(edge)
                self.gradients[edge] = (
                    gradient if total is None else _add_gradients(total, gradient)
                )
        return tuple(None if part is None else torch.zeros_like(part) for part in gradients)

    def _restore_gradients(self, node: Any, gradients: _Gradients) -> _Gradients:
        """Return the accumulated gradients for `node`, instead of those from the engine."""
        restored = []
        for index, gradient in enumerate(gradients):
            edge = node, index
            restored.append(self.gradients.get(edge, gradient))
            if edge not in self._target_edges:
                self.gradients.pop(edge, None)
        return tuple(restored)


def combine_norms(norms: Sequence[float], device: torch.device, gather: bool) -> float:
    """Return the L2 norm of `norms`, over all ranks if `gather` is True."""
    norm = math.hypot(*norms)
    if not (gather and is_distributed()):
        return norm
    gathered, _ = gather_samples(
        Samples(torch.tensor([[norm]], dtype=torch.float64, device=device))
    )
    return gathered.data.norm().item()


def _get_edge(tensor: Tensor) -> _Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _compute_norm(gradient: Tensor | None) -> float:
    """Return the L2 norm in double precision, or 0 for None. The gradient may be sparse or complex."""
    if gradient is None:
        return 0.0
    dtype = torch.promote_types(gradient.dtype, torch.float64)
    return to_float64_device(gradient).to_dense().to(dtype).norm().item()


def _add_gradients(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum. Torch adds a sparse tensor to a dense one, but not the reverse."""
    return second + first if first.is_sparse else first + second


def _suspend_other_hooks(handle: RemovableHandle, stack: ExitStack) -> None:
    """Make the hook of `handle` the only one on its tensor or node, and remove it when `stack` exits."""
    stack.callback(handle.remove)
    hooks = handle.hooks_dict_ref()
    assert hooks is not None
    stack.callback(hooks.update, dict(hooks))
    for hook_id in list(hooks):
        if hook_id != handle.id:
            del hooks[hook_id]


def _may_use_float16(compiled_node: Any) -> bool:
    """Return True if the node saved a float16 tensor, or one that a saved-tensor hook has packed."""
    saved = [tensor.data for tensor in compiled_node._raw_saved_tensors]
    saved += getattr(compiled_node, "_tensors_no_vc_check", [])
    return any(not isinstance(value, Tensor) or value.dtype == torch.float16 for value in saved)


def _copy_donated_buffers(compiled_nodes: Sequence[Any], stack: ExitStack) -> None:
    """Make nodes of torch.compile run backward on copies of their saved tensors.

    A compiled backward may overwrite the tensors that it saved, its "donated buffers", so torch
    rejects `retain_graph`. Setting `donated_buffer=False` after compilation disables that check but
    not the overwriting, so the tensors are copied too. The option is restored when `stack` exits.
    """
    if not compiled_nodes:
        return
    from torch._functorch import config

    stack.enter_context(config.patch(donated_buffer=False))
    for node in compiled_nodes:
        for saved in node._raw_saved_tensors:
            with suppress(RuntimeError):  # It has hooks, from an earlier call or from a checkpoint.
                saved.register_hooks(Tensor.detach, copy.deepcopy)
        originals = getattr(node, "_tensors_no_vc_check", [])
        stack.callback(setattr, node, "_tensors_no_vc_check", originals)
        node._tensors_no_vc_check = [copy.deepcopy(tensor.detach()) for tensor in originals]
