"""The interface of a method: its description, and how the training loop calls its loss."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from ..config import Fields, Hyperparameters, SearchRange
from ..randomness import use_seed
from .models import CLASS_COUNT

MethodLoss = Callable[..., Tensor]
# A loss receives the feature batches x and y, and each of these that its signature names.
EXTRA_ARGUMENTS = "x_logits", "y_logits", "labels"


@dataclass(frozen=True)
class Method:
    """A method that the studies compare: an alignment loss, a classifier, or the baseline."""

    label: str
    group: Literal["proposed", "ours", "baseline", "control", "closed", "own"]
    color: str = "#117733"
    loss: MethodLoss | None = None
    search_ranges: dict[str, SearchRange] = field(default_factory=dict)  # By hyperparameter.
    base_method: str = "none"  # The method whose tuned hyperparameters this one inherits.
    # For the group "closed", which trains no network. See `classifiers` for the signature.
    predict_proba: Callable[..., np.ndarray] | None = None
    config_fields: Fields = field(default_factory=Fields)  # Added to the config of each run.


def _find_extra_arguments(loss: MethodLoss) -> list[str]:
    """Return the `EXTRA_ARGUMENTS` that the signature of `loss` names."""
    try:
        signature = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss)
    except ValueError:  # A built-in function has no signature.
        return []
    return [name for name in EXTRA_ARGUMENTS if name in signature.parameters]


class BoundLoss:
    """An alignment loss bound to its options, and to the head that computes its logits.

    A loss that is a module is copied, and the copy's `parameters` train with the network.
    """

    def __init__(self, loss: MethodLoss, options: Hyperparameters, head: nn.Module) -> None:
        self.loss, self.options, self.head = loss, options, head
        self.parameters: list[nn.Parameter] = []
        if isinstance(loss, nn.Module):
            self.loss = deepcopy(loss).to(next(head.parameters()).device)
            self.parameters = list(self.loss.parameters())
        self._extra_names = _find_extra_arguments(loss)

    def __call__(self, x: Tensor, y: Tensor, labels: Tensor) -> Tensor:
        extras = {}
        if "x_logits" in self._extra_names:
            extras["x_logits"] = self.head(x)
        if "y_logits" in self._extra_names:
            extras["y_logits"] = self.head(y)
        if "labels" in self._extra_names:
            extras["labels"] = labels[: len(x)]
        return self.loss(x, y, **self.options, **extras)


def evaluate_loss(
    loss: MethodLoss, x: Tensor, y: Tensor, options: Hyperparameters | None = None
) -> Tensor:
    """Evaluate `loss` deterministically: with a fixed seed, synthetic labels and a random head."""
    with use_seed(0):
        head = nn.Linear(x.shape[1], CLASS_COUNT).to(x.dtype)
        bound_loss = BoundLoss(loss, options or {}, head)
        if isinstance(bound_loss.loss, nn.Module) and x.dtype == torch.float64:
            bound_loss.loss.double()
        return bound_loss(x, y, torch.arange(len(x)) % CLASS_COUNT)
