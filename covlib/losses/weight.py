"""Selection of a loss's weight from the ratio of two gradient norms.

Pickled models refer to this module, to the class's name and to its attributes.
"""

import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from . import _validation
from ._autograd.gradient_norms import AutogradGraph, combine_norms

GradientTarget = Literal["parameters", "features"]
Features = Tensor | Sequence[Tensor] | None

_GRADIENT_TARGETS = get_args(GradientTarget)  # The state_dict stores an index into this tuple.
_DEFAULT_RHO = {"parameters": 0.1, "features": 0.3}
_WARNING_CALL_COUNT = 100  # Calls after the warm-up without a valid ratio, before a warning.


class GradientRatioWeight(nn.Module):
    r"""Chooses :math:`\lambda` in ``task + λ * loss``. Call it before each backward pass.

    The weight is 0 for ``warmup`` calls. Over the next ``window`` calls it is set so that the
    gradient norm of the weighted loss is ``rho`` times that of the task. It is then frozen.

    Args:
        rho: The ratio of the norms. The default is 0.1 on the parameters and 0.3 on the features.
        warmup: The number of calls with weight 0. Under gradient accumulation, each micro-batch is
            a call.
        window: The number of calls to average over. A call whose gradients are zero or not finite
            does not count.
        gather: Compute one weight for all distributed ranks. Every rank must then make every call.
        on: Where the gradients are compared: on the ``"parameters"`` that both losses train, or on
            the ``"features"`` that are passed to :meth:`forward`.

    Raises:
        TypeError: If ``rho`` is not a number, or ``warmup`` or ``window`` is not an integer.
        ValueError: If ``rho`` or ``window`` is not positive, ``warmup`` is negative, or ``on`` is
            unknown.
    """

    def __init__(
        self,
        rho: float | None = None,
        *,
        warmup: int = 100,
        window: int = 20,
        gather: bool = True,
        on: GradientTarget = "parameters",
    ) -> None:
        super().__init__()
        if on not in _GRADIENT_TARGETS:
            raise ValueError(f'on must be "parameters" or "features"; got {on!r}.')
        self._rho = None if rho is None else _validation.validate_positive("rho", rho)
        self.warmup = _validation.validate_count("warmup", warmup)
        self.window = _validation.validate_count("window", window, min_value=1)
        self.gather = gather
        self.on = on
        # Not buffers, which `half` would round, and which could not be read without a host sync.
        self.calls = 0
        self.log_ratios: list[float] = []
        self._checked = False

    @property
    def rho(self) -> float:
        """The ratio of the weighted loss's gradient norm to the task's."""
        return self._rho or _DEFAULT_RHO[self.on]

    @rho.setter
    def rho(self, rho: float) -> None:
        self._rho = _validation.validate_positive("rho", rho)

    @property
    def value(self) -> float:
        """The current weight, which is ``rho`` times the geometric mean of the measured ratios."""
        if not self.log_ratios:
            return 0.0
        return self.rho * math.exp(sum(self.log_ratios) / len(self.log_ratios))

    def forward(self, task: Tensor, loss: Tensor, features: Features = None) -> float:
        """Update the weight. A call in evaluation mode or without autograd does not count.

        Args:
            task: The scalar task loss, which would be minimized without alignment.
            loss: The scalar alignment loss.
            features: The tensor or tensors from which both were computed. Only ``on="features"``
                reads it.

        Returns:
            The weight for this step.

        Raises:
            TypeError: At the first call, if ``task`` or ``loss`` is not a tensor, or ``features``
                is required and None.
            ValueError: At the first call, if ``task`` or ``loss`` is not a scalar or its gradient
                cannot be measured.
        """
        if len(self.log_ratios) < self.window and torch.is_grad_enabled():
            if torch.compiler.is_compiling():
                torch.compiler.disable(self._record_call)(task, loss, features)
            else:
                self._record_call(task, loss, features)
        return self.value

    def _record_call(self, task: Tensor, loss: Tensor, features: Features) -> None:
        """Count a call in training mode, and measure its ratio if the warm-up is over."""
        if not self.training:
            if self.calls == 0:
                warnings.warn(
                    "GradientRatioWeight is in evaluation mode, so its weight stays at 0. In a "
                    "training step, call .train() on it; otherwise use torch.no_grad().",
                    stacklevel=1,
                )
            return
        if not self._checked:
            self._check_arguments(task, loss, features)
            self._checked = True
        self.calls += 1
        if self.calls <= self.warmup:
            return
        task_norm, loss_norm = self._measure_gradient_norms(task, loss, features)
        if 0 < task_norm < math.inf and 0 < loss_norm < math.inf:
            self.log_ratios.append(math.log(task_norm / loss_norm))
        elif not self.log_ratios and self.calls == self.warmup + _WARNING_CALL_COUNT:
            warnings.warn(
                f"The weight is still 0, {_WARNING_CALL_COUNT} calls after the warm-up, so loss has "
                "no effect. The gradient norms must be finite and positive; got "
                f"{task_norm:g} for task and {loss_norm:g} for loss.",
                stacklevel=1,
            )

    def _check_arguments(self, task: Tensor, loss: Tensor, features: Features) -> None:
        """Raise now for arguments that would leave the weight at 0 after the warm-up."""
        graphs = {}
        for name, value in ("task", task), ("loss", loss):
            _check_differentiable_scalar(name, value)
            graphs[name] = AutogradGraph(value)
            _check_no_flat_parameters(graphs[name])
        if self.on == "features":
            _check_features_in_graphs(graphs, _get_differentiable_features(features))
        elif any(graph.has_reentrant_checkpoint() for graph in graphs.values()):
            raise ValueError(
                'on="parameters" cannot measure gradients inside a reentrant checkpoint. Pass '
                'use_reentrant=False to checkpoint, or use on="features".'
            )

    def _measure_gradient_norms(
        self, task: Tensor, loss: Tensor, features: Features
    ) -> tuple[float, float]:
        """Return the gradient norms of `task` and of `loss`, on the tensors that `on` selects."""
        task_graph, loss_graph = AutogradGraph(task), AutogradGraph(loss)
        if self.on == "features":
            tensors = _get_differentiable_features(features)
        else:
            tensors = _find_trained_tensors(task_graph, loss_graph)
        task_norms = task_graph.compute_gradient_norms(tensors, self.gather)
        loss_norms = loss_graph.compute_gradient_norms(tensors, self.gather)
        if self.on == "parameters":
            task_norms, loss_norms = _select_shared_norms(task_norms, loss_norms)
        task_norm = combine_norms(task_norms, loss.device, self.gather)
        loss_norm = combine_norms(loss_norms, loss.device, self.gather)
        return task_norm, loss_norm

    def get_extra_state(self) -> Tensor:
        """Return the state as one tensor of fixed size, which safetensors and weight averaging need."""
        header = [_GRADIENT_TARGETS.index(self.on), self.calls, len(self.log_ratios)]
        padding = [0.0] * (self.window - len(self.log_ratios))
        return torch.tensor(header + self.log_ratios + padding, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor | dict[str, Any]) -> None:
        """Restore the result of `get_extra_state`, or the dict that covlib 0.2 stored."""
        on: GradientTarget
        if isinstance(state, dict):
            on, self.calls, self.log_ratios = "features", state["calls"], list(state["log_ratios"])
        else:
            target_index, call_count, ratio_count, *padded_ratios = state.tolist()
            on = _GRADIENT_TARGETS[round(target_index)]
            self.calls = round(call_count)
            self.log_ratios = padded_ratios[: round(ratio_count)]
        if self.log_ratios:  # The ratios are valid only for the `on` that measured them.
            self.on = on

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "rho" in state:  # The attributes that covlib 0.2 pickled.
            state.update(_rho=state.pop("rho"), on="features", _checked=False)
        super().__setstate__(state)


def _find_trained_tensors(*graphs: AutogradGraph) -> list[Tensor]:
    """Return the graphs' parameters, or all their leaves if there are none, as in style transfer."""
    leaves = list(dict.fromkeys(leaf for graph in graphs for leaf in graph.get_leaves()))
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)] or leaves


def _select_shared_norms(
    task_norms: list[float], loss_norms: list[float]
) -> tuple[list[float], list[float]]:
    """Return the norms of the parameters on which both are nonzero, or all if there are none.

    The graphs cannot show this, since each output of a compiled node leads to all its parameters.
    """
    shared = [pair for pair in zip(task_norms, loss_norms, strict=True) if all(pair)]
    if not shared:
        return task_norms, loss_norms
    return [task_norm for task_norm, _ in shared], [loss_norm for _, loss_norm in shared]


def _get_differentiable_features(features: Features) -> list[Tensor]:
    """Return the tensors in `features` that require a gradient."""
    if features is None:
        raise TypeError(
            'features must be a tensor or a sequence of tensors when on="features"; got None.'
        )
    tensors = [features] if isinstance(features, Tensor) else features
    return [tensor for tensor in tensors if tensor.requires_grad]


def _check_differentiable_scalar(name: str, value: Tensor) -> None:
    """Raise unless `value` is a tensor with one element that requires a gradient."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}.")
    if value.numel() != 1:
        raise ValueError(
            f"{name} must be a scalar; got shape {tuple(value.shape)}. Pass {name}.mean()."
        )
    if not value.requires_grad:
        raise ValueError(
            f"{name} must require a gradient. Its features are detached or come from frozen "
            "layers; call GradientRatioWeight only once they are being trained."
        )


def _check_no_flat_parameters(graph: AutogradGraph) -> None:
    """Raise ValueError if `graph` trains a model that is wrapped in FullyShardedDataParallel."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Slow to import, and loaded if it is in use.
    if fsdp and any(isinstance(leaf, fsdp.FlatParameter) for leaf in graph.get_leaves()):
        raise ValueError(
            "GradientRatioWeight does not support FullyShardedDataParallel, whose gradients are "
            "corrupted by the extra backward passes. Shard the model with "
            "torch.distributed.fsdp.fully_shard, or use a constant weight."
        )


def _check_features_in_graphs(graphs: dict[str, AutogradGraph], features: list[Tensor]) -> None:
    """Raise ValueError unless each graph uses some feature tensor, and each tensor is in some graph."""
    advice = (
        "Pass the same tensors that the head and the loss received, not concatenated, sliced or cast "
        "copies. A model under torch.compile, or under DistributedDataParallel with "
        'find_unused_parameters, does not return those tensors; use on="parameters" there.'
    )
    for name, graph in graphs.items():
        if not any(map(graph.depends_on, features)):
            raise ValueError(f"{name} has no gradient on features. {advice}")
    for tensor in features:
        if not any(graph.depends_on(tensor) for graph in graphs.values()):
            raise ValueError(
                "Neither task nor loss has a gradient on features of shape "
                f"{tuple(tensor.shape)}. {advice}"
            )
