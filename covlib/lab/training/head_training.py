"""A run on frozen features: an MLP head or a closed-form classifier for each pair of domains."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from ..config import Config, RunResult
from ..datasets.label_shift import has_label_shift, sample_label_shift
from ..options import RunOptions
from . import loop, models
from .alignment import MethodLoss
from .cost import measure_step_cost
from .methods import get_method
from .metrics import HELD_OUT_ACCURACIES, pack_correctness
from .tasks import Task, classification_loss, sample_batch_indices

# The metrics that a run on the test split records for each pair of domains, besides their means.
_PER_TASK_METRICS = (
    "accuracy",
    "probe_accuracy",
    "rescaled_1",
    "task_loss",
    "discrepancy",
    "weight",
    "diverged",
)


class DomainFeatures(NamedTuple):
    """The frozen features of one domain, as tensors."""

    features: Tensor
    labels: Tensor | None
    scored: Tensor  # The mask of the samples that are evaluated if the domain is the target.


def format_task_name(source: str, target: str) -> str:
    return f"{source}→{target}"


def _apply_label_shift(target: DomainFeatures, config: Config) -> DomainFeatures:
    if target.labels is None or not has_label_shift(config):
        return target
    is_kept = sample_label_shift(target.labels, config)
    return DomainFeatures(target.features[is_kept], target.labels[is_kept], target.scored[is_kept])


def normalize_features(domain: DomainFeatures) -> DomainFeatures:
    """Scale each sample to the norm √width, then subtract the domain's mean."""
    scaled = F.normalize(domain.features) * domain.features.shape[1] ** 0.5
    return domain._replace(features=scaled - scaled.mean(0))


def _prepare_head(
    source: DomainFeatures, target: DomainFeatures, config: Config, device: str
) -> tuple[models.Network, Task]:
    """Build the head, and a task that pairs labeled source batches with unlabeled target batches."""
    assert source.labels is not None
    is_regularized = config["model"] == models.REGULARIZED_HEAD
    generator = Generator().manual_seed(config["seed"])
    x, y = source.features.to(device), target.features.to(device)
    unlabeled = x if config["stage"] == "source_only" else y
    labeled_indices = sample_batch_indices(len(x), config, generator)
    unlabeled_indices = sample_batch_indices(len(unlabeled), config, generator)
    if is_regularized:  # Class-balanced sampling, with replacement.
        sample_weights = 1 / source.labels.bincount()[source.labels]
        labeled_indices = torch.multinomial(
            sample_weights, labeled_indices.numel(), replacement=True, generator=generator
        ).view_as(labeled_indices)
    inputs = (
        torch.cat([x[first], unlabeled[second]])
        for first, second in zip(labeled_indices, unlabeled_indices, strict=True)
    )
    # `_run_task` discards the accuracies that these placeholder labels give.
    target_labels = torch.zeros(len(y)) if target.labels is None else target.labels
    task = Task(
        batches=zip(inputs, source.labels[labeled_indices].to(device), strict=True),
        loss=partial(classification_loss, label_smoothing=0.1 if is_regularized else 0),
        held_out_inputs=iter([y[target.scored]]),
        held_out_labels=target_labels[target.scored],
        probe_inputs=iter([x]),
        probe_labels=source.labels,
        first_branch=iter([x]),
        second_branch=iter([y]),
    )
    return models.build_network(config, input_width=x.shape[1]), task


def _train_head(
    source: DomainFeatures,
    target: DomainFeatures,
    config: Config,
    loss: MethodLoss | None,
    device: str,
    deadline: float,
) -> tuple[RunResult, Tensor | None]:
    """Train a head. Return its result, and its target predictions unless it diverged."""
    if config["model"] == models.REGULARIZED_HEAD:
        source, target = normalize_features(source), normalize_features(target)
    network, task = _prepare_head(source, target, config, device)
    result = loop.train_and_evaluate(network, task, config, loss, device, deadline)
    if result["metrics"]["diverged"]:
        return result, None
    with torch.no_grad():
        features = network.scale_target(network.body(target.features.to(device)))
        return result, network.head(features).argmax(1).cpu()


def _fit_closed_form(
    source: DomainFeatures, target: DomainFeatures, predict_proba: Callable[..., np.ndarray]
) -> tuple[RunResult, Tensor]:
    """Fit one of `classifiers`. Return its result and its target predictions."""
    assert source.labels is not None
    assert target.labels is not None
    probabilities = predict_proba(
        source.features.numpy(), source.labels.numpy(), target.features.numpy()
    )
    predictions = source.labels.unique()[torch.from_numpy(probabilities.argmax(1))]
    accuracy = 100 * (predictions == target.labels)[target.scored].double().mean().item()
    return {"metrics": {"accuracy": accuracy, "diverged": False}, "curves": {}}, predictions


def _run_task(
    source: DomainFeatures,
    target: DomainFeatures,
    config: Config,
    loss: MethodLoss | None,
    device: str,
    deadline: float,
) -> tuple[RunResult, Tensor | None]:
    """Run the config's method on one pair of domains. An unlabeled target gets no accuracies."""
    if predict_proba := get_method(config["method"]).predict_proba:
        return _fit_closed_form(source, target, predict_proba)
    result, predictions = _train_head(source, target, config, loss, device, deadline)
    if target.labels is None:
        for name in HELD_OUT_ACCURACIES:
            result["metrics"].pop(name, None)
    return result, predictions


def _summarize_task(
    result: RunResult, predictions: Tensor | None, target: DomainFeatures, config: Config
) -> dict[str, Any]:
    """Return the entry of `metrics["tasks"]` for one pair of domains."""
    is_test = config["split"] == "test"
    names = _PER_TASK_METRICS if is_test else ("accuracy",)
    summary = {name: result["metrics"][name] for name in names if name in result["metrics"]}
    if predictions is None:
        return summary
    if target.labels is None:
        summary["predictions"] = predictions.tolist()
    # Under label shift each seed scores other images, so the seed variance includes theirs.
    elif is_test and not has_label_shift(config):
        summary["correct"] = pack_correctness((predictions == target.labels)[target.scored])
    return summary


def _average_results(results: list[RunResult]) -> RunResult:
    """Average the metrics and curves. `diverged` is true if any run diverged."""
    table = pd.DataFrame([result["metrics"] for result in results])
    metrics = table.mean(skipna=False).to_dict() | {"diverged": bool(table["diverged"].any())}
    curves = [result["curves"] for result in results if result["curves"]]
    names = list(curves[0]) if curves else []
    mean_curves = {name: np.mean([run[name] for run in curves], axis=0).tolist() for name in names}
    return {"metrics": metrics, "curves": mean_curves}


def train_heads(
    domains: dict[str, DomainFeatures],
    config: Config,
    loss: MethodLoss | None,
    run_options: RunOptions,
) -> RunResult:
    """Run a config on each of its (source, target) pairs, and average the results.

    `metrics["tasks"]` holds each pair's own metrics. The stage "step" instead measures the cost
    of a training step on the first pair.
    """
    device, deadline = run_options.device, run_options.deadline
    if config["stage"] == "step":
        source, target = (domains[name] for name in config["pairs"][0])
        prepare_run = partial(_prepare_head, source, target, device=device)
        return measure_step_cost(config, loss, run_options, prepare_run)

    results, summaries = [], {}
    for source_name, target_name in config["pairs"]:
        source, target = domains[source_name], _apply_label_shift(domains[target_name], config)
        result, predictions = _run_task(source, target, config, loss, device, deadline)
        results.append(result)
        task_name = format_task_name(source_name, target_name)
        summaries[task_name] = _summarize_task(result, predictions, target, config)
    average = _average_results(results)
    average["metrics"]["tasks"] = summaries
    return average
