"""The training loop: SGD on the task loss plus a weighted alignment loss."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.func import functional_call, stack_module_state, vmap

from ...losses.weight import GradientRatioWeight
from ..config import Config, RunResult
from ..deadline import check_deadline
from ..randomness import use_seed
from . import metrics
from .alignment import BoundLoss, MethodLoss
from .models import Network
from .tasks import Task, add_mcc_loss

WARMUP_FRACTION = 0.1  # Of the steps: the learning rate rises, and there is no alignment loss.
WINDOW_FRACTION = 0.05  # Of the steps: after the warm-up, these set the alignment loss's weight.
DIVERGENCE_ERRORS = FloatingPointError, torch.linalg.LinAlgError
_CHECK_INTERVAL = 25  # Steps between checks for divergence, which synchronize with a GPU.

# Maps the task loss, the alignment loss and the features to the alignment loss's weight.
WeightFunction = Callable[[Tensor, Tensor, Tensor], float]


class TrainingLog:
    """Scalar series with one entry for each training step, and the latest alignment weight."""

    def __init__(self) -> None:
        self._series: dict[str, list[Tensor]] = defaultdict(list)
        self.weight = 0.0

    def append(self, name: str, value: Tensor) -> None:
        self._series[name].append(value.detach())

    def record_alignment(
        self, loss: Tensor, weight: float, task_features: Tensor, loss_features: Tensor
    ) -> None:
        """Append `loss` and `weight`, and the gradient norms of both features during backward."""
        self.weight = weight
        self.append("loss", loss)
        self.append("weight", torch.tensor(weight, dtype=loss.dtype))
        task_features.register_hook(partial(self._append_norm, "task_gradient"))
        loss_features.register_hook(partial(self._append_norm, "weighted_gradient"))

    def _append_norm(self, name: str, gradient: Tensor) -> None:
        self.append(name, gradient.norm())

    def get_series(self) -> dict[str, Tensor]:
        """Return each series as a float64 tensor on the CPU."""
        return {name: torch.stack(values).cpu().double() for name, values in self._series.items()}


def train_step(
    network: Network,
    optimizer: torch.optim.Optimizer,
    task: Task,
    alignment_loss: BoundLoss | None,
    get_weight: WeightFunction,
    log: TrainingLog,
) -> Tensor:
    """Take one optimizer step on task loss + weight · alignment loss, and return that sum."""
    inputs, labels = next(task.batches)
    features = network.encode_branches(inputs)
    # Separate views let the log record the gradient of each loss.
    task_features, loss_features = features.view_as(features), features.view_as(features)
    total_loss = task_loss = task.loss(network.head(task_features), labels)
    if alignment_loss:
        x, y = loss_features.chunk(2)
        loss = alignment_loss(x, y, labels)
        weight = get_weight(task_loss, loss, features)
        total_loss = task_loss + weight * loss
        log.record_alignment(loss, weight, task_features, loss_features)
    optimizer.zero_grad()
    total_loss.backward()
    optimizer.step()
    log.append("task_loss", task_loss)
    return total_loss


def build_optimizer(parameters: Iterable[Tensor], config: Config) -> torch.optim.Optimizer:
    return torch.optim.SGD(
        parameters,
        config["lr"],
        momentum=0.9,
        weight_decay=config["weight_decay"],
        nesterov=True,
        fused=True,
    )


def _count_warmup_steps(config: Config) -> int:
    return math.ceil(WARMUP_FRACTION * config["steps"])


def _count_window_steps(config: Config) -> int:
    return math.ceil(WINDOW_FRACTION * config["steps"])


def _set_learning_rate(optimizer: torch.optim.Optimizer, config: Config, step: int) -> None:
    """Apply a triangular schedule, which peaks at `config["lr"]` at the end of the warm-up."""
    step_count, warmup_steps = config["steps"], _count_warmup_steps(config)
    factor = min((step + 1) / warmup_steps, (step_count - step) / (step_count - warmup_steps))
    for group in optimizer.param_groups:
        group["lr"] = config["lr"] * factor


def _build_weight_function(config: Config) -> WeightFunction:
    """Use the config's fixed `weight` if it has one, and otherwise its gradient ratio `rho`."""
    if (fixed_weight := config.get("weight")) is not None:
        return lambda task_loss, loss, features: fixed_weight
    window = _count_window_steps(config)
    on = config.get("on", "features")  # The records store "features" as an absent key.
    return GradientRatioWeight(config.get("rho", 1), warmup=0, window=window, on=on)


def fit(
    network: Network,
    task: Task,
    config: Config,
    loss: MethodLoss | None,
    deadline: float = math.inf,
) -> TrainingLog:
    """Train `network` in place, and return the log of the steps after the warm-up.

    Raises:
        FloatingPointError: If the total loss is not finite.
        DeadlineExceededError: If `time.time()` passes `deadline`.
    """
    warmup_steps, mcc_weight = _count_warmup_steps(config), config.get("mcc")
    alignment_loss = None if loss is None else BoundLoss(loss, config["options"], network.head)
    optimizer = build_optimizer(network.parameters(), config)
    if alignment_loss and alignment_loss.parameters:
        # These have no gradients during the warm-up, so fused SGD needs them in a separate group.
        optimizer.add_param_group({"params": alignment_loss.parameters})
    get_weight = _build_weight_function(config)
    log = TrainingLog()

    for step in range(config["steps"]):
        _set_learning_rate(optimizer, config, step)
        if step == warmup_steps and mcc_weight is not None:
            task = add_mcc_loss(task, mcc_weight)
        if step < warmup_steps:
            total_loss = train_step(network, optimizer, task, None, get_weight, TrainingLog())
        else:
            total_loss = train_step(network, optimizer, task, alignment_loss, get_weight, log)
        if step % _CHECK_INTERVAL == 0:
            check_deadline(deadline)
            if not total_loss.isfinite():
                raise FloatingPointError(f"The loss is {total_loss.item()} at step {step}.")
    return log


def _map_loss(loss: MethodLoss, x: Tensor, y: Tensor) -> list[Tensor]:
    """Evaluate `loss` on each pair of batches along the first dimension of `x` and `y`."""
    try:
        return list(vmap(loss)(x, y))
    except RuntimeError:  # vmap rejects `autograd.grad` and `item`. Any other error recurs below.
        return [loss(*pair) for pair in zip(x, y, strict=True)]


def fit_ensemble(
    networks: Sequence[Network], tasks: Sequence[Task], config: Config, loss: MethodLoss | None
) -> None:
    """Train each network on its task in place, in one pass that `torch.func.vmap` vectorizes.

    The result equals that of `fit` for each network up to rounding, and tiny networks train
    several times as fast. `loss` must be a deterministic function of x and y alone. There is no
    log and no MCC term. A network that diverges ends with non-finite parameters.

    Raises:
        FloatingPointError: If a network diverges before the alignment weights are final, since
            its NaN gradients would reach the other networks' gradient norms.
    """
    parameters, buffers = stack_module_state(list(networks))
    optimizer = build_optimizer(parameters.values(), config)
    weight_functions = [_build_weight_function(config) for _ in networks]
    warmup_steps, window_steps = _count_warmup_steps(config), _count_window_steps(config)

    def forward(state: dict[str, Tensor], inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        features, outputs = functional_call(networks[0], state, inputs)
        return features, tasks[0].loss(outputs, labels)

    for step in range(config["steps"]):
        _set_learning_rate(optimizer, config, step)
        inputs, labels = torch.utils.data.default_collate([next(task.batches) for task in tasks])
        features, task_losses = vmap(forward)(parameters | buffers, inputs, labels)
        total_losses = task_losses
        if loss is not None and step >= warmup_steps:
            losses = _map_loss(partial(loss, **config["options"]), *features.chunk(2, dim=1))
            # The members are independent, so a member's gradient is zero on the others' features.
            weights = [
                get_weight(task_losses[index], losses[index], features)
                for index, get_weight in enumerate(weight_functions)
            ]
            total_losses = task_losses + features.new_tensor(weights) * torch.stack(losses)
        if step <= warmup_steps + window_steps and not total_losses.isfinite().all():
            raise FloatingPointError(f"A network's loss is not finite at step {step}.")
        optimizer.zero_grad()
        total_losses.sum().backward()
        optimizer.step()

    state = parameters | buffers
    for index, network in enumerate(networks):
        network.load_state_dict({name: stacked[index] for name, stacked in state.items()})


def train_and_evaluate(
    network: Network,
    task: Task,
    config: Config,
    loss: MethodLoss | None,
    device: str,
    deadline: float,
) -> RunResult:
    """Train `network` on `task`, and return its metrics and curves. Divergence scores at chance."""
    try:
        with use_seed(config["seed"], device):  # Dropout and a user's loss draw random numbers.
            log = fit(network.to(device), task, config, loss, deadline)
        scores = metrics.evaluate_network(network, task, config, deadline)
    except DIVERGENCE_ERRORS:
        return {"metrics": metrics.get_diverged_metrics(task, config), "curves": {}}
    series = log.get_series()
    scores |= metrics.summarize_training(series) | {"weight": log.weight, "diverged": False}
    return {"metrics": scores, "curves": metrics.compute_curves(series)}
