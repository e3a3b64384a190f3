"""Metrics of a trained network and of its training log. Accuracies are percentages."""

import base64
import math
from copy import deepcopy

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from ..config import Config
from ..deadline import check_deadline
from .models import CLASS_COUNT, Network, sample_channel_scales
from .tasks import InputBatches, Task

SPIKE_THRESHOLD = 1.5  # A spike exceeds this multiple of the preceding steps' median.
MEDIAN_WINDOW = 50  # The number of preceding steps in that median.
MIN_MEDIAN_STEPS = 5  # The first steps have no running median, and so no spike.
CURVE_POINTS = 12
_SCALE_DRAW_COUNT = 5
# For each accuracy under random channel scales, the standard deviation of the log-scales.
_RESCALING_SIGMAS = {f"rescaled_{sigma:g}": sigma for sigma in (0.25, 0.5, 0.75, 1.0)}
HELD_OUT_ACCURACIES = "accuracy", "probe_accuracy", "renormalised", *_RESCALING_SIGMAS
# Methods are compared by differences in these metrics, and by ratios in all the others, for which
# lower is better.
ACCURACY_METRICS = (
    *HELD_OUT_ACCURACIES,
    "clean_accuracy",
    "corrupted_accuracy",
    "as_trained_accuracy",
    "source_only_accuracy",
)


def get_diverged_metrics(task: Task, config: Config) -> dict[str, float]:
    """Return the metrics of a diverged run, with every accuracy at chance level."""
    chance_level = 100 / config.get("classes", CLASS_COUNT)
    names = [*HELD_OUT_ACCURACIES, *task.extra_evaluations]
    return dict.fromkeys(names, chance_level) | {"diverged": True}


def compute_discrepancy(x: Tensor, y: Tensor) -> float:
    """Return 2‖S_x - S_y‖ / ‖S_x + S_y‖, in the Frobenius norm, for the covariances of x and y."""
    x_covariance, y_covariance = x.T.cov(), y.T.cov()
    return (2 * (x_covariance - y_covariance).norm() / (x_covariance + y_covariance).norm()).item()


def compute_effective_rank(features: Tensor) -> float:
    """Return the exponential of the entropy of the covariance's normalized eigenvalues."""
    eigenvalues = torch.linalg.eigvalsh(features.T.cov()).clamp_min(0)
    return torch.special.entr(eigenvalues / eigenvalues.sum()).sum().exp().item()


def compute_minibatch_variance(features: Tensor, batch_size: int) -> tuple[float, float]:
    """Return the mean ‖S_batch - S‖² over minibatches, and that divided by ‖S‖².

    S is the covariance of all `features`. Both values are NaN for fewer than two minibatches.
    """
    batch_count = len(features) // batch_size
    if batch_count < 2:
        return math.nan, math.nan
    covariance = features.T.cov()
    batches = features[: batch_count * batch_size].split(batch_size)
    errors = [(batch.T.cov() - covariance).square().sum() for batch in batches]
    variance = torch.stack(errors).mean()
    return variance.item(), (variance / covariance.square().sum()).item()


def apply_adabn(body: nn.Module, inputs: InputBatches) -> nn.Module:
    """Copy `body`, and re-estimate its BatchNorm statistics on `inputs` (Li et al., 2016)."""
    adapted_body = deepcopy(body)
    update_bn(inputs, adapted_body)
    return adapted_body


def _extract_features(body: nn.Module, inputs: InputBatches, deadline: float = math.inf) -> Tensor:
    """Run `body` on all `inputs`. Raise FloatingPointError if a feature is not finite."""
    check_deadline(deadline)
    features = torch.cat([body(batch) for batch in inputs])
    if not features.isfinite().all():
        raise FloatingPointError("The trained network's features are not finite.")
    return features


def _compute_accuracy(predictions: Tensor, labels: Tensor) -> float:
    return 100 * (predictions.cpu() == labels).double().mean().item()


def _score_head(head: nn.Module, features: Tensor, task: Task) -> float:
    """Return the accuracy of `head` on `features` of the task's held-out samples."""
    return _compute_accuracy(head(features).argmax(1), task.held_out_labels)


def _score_linear_probe(probe_features: Tensor, features: Tensor, task: Task) -> float:
    """Fit a ridge classifier on `probe_features`, and return its accuracy on held-out `features`."""
    probe = make_pipeline(StandardScaler(), RidgeClassifier())
    probe.fit(probe_features.cpu().double().numpy(), task.probe_labels.numpy())
    predictions = torch.from_numpy(probe.predict(features.cpu().numpy()))
    return _compute_accuracy(predictions, task.held_out_labels)


def _score_rescaled(
    head: nn.Module, features: Tensor, probe_features: Tensor, task: Task, config: Config
) -> dict[str, float]:
    """Return the head's accuracies on held-out `features` whose channels are randomly rescaled."""
    first_seed = 1000 * config["seed"] + 500
    seeds = range(first_seed, first_seed + _SCALE_DRAW_COUNT)

    def rescale(sigma: float, seed: int) -> Tensor:
        return features * sample_channel_scales(config["width"], sigma, seed).to(features)

    accuracies = {
        name: sum(_score_head(head, rescale(sigma, seed), task) for seed in seeds) / len(seeds)
        for name, sigma in _RESCALING_SIGMAS.items()
    }
    # The control: restore each channel's root mean square to its value on the training inputs.
    rescaled = rescale(max(_RESCALING_SIGMAS.values()), first_seed)
    training_rms = probe_features.square().mean(0).sqrt()
    rescaled_rms = rescaled.square().mean(0).sqrt()
    renormalized = rescaled * (training_rms / rescaled_rms).nan_to_num(nan=0, posinf=0)
    return accuracies | {"renormalised": _score_head(head, renormalized, task)}


@torch.no_grad()
def evaluate_alignment(network: Network, task: Task) -> dict[str, float]:
    """Compute only the accuracy and the discrepancy of `evaluate_network`, without AdaBN."""
    body = network.eval().body
    features = network.scale_target(_extract_features(body, task.held_out_inputs))
    x = _extract_features(body, task.first_branch)
    y = network.scale_target(_extract_features(body, task.second_branch))
    accuracy = _score_head(network.head, features, task)
    return {"accuracy": accuracy, "discrepancy": compute_discrepancy(x, y)}


@torch.no_grad()
def evaluate_network(
    network: Network, task: Task, config: Config, deadline: float = math.inf
) -> dict[str, float]:
    """Compute a trained network's accuracies and covariance statistics on held-out inputs.

    If the task has `adabn_inputs`, each domain is evaluated with its own BatchNorm statistics.
    """
    source_body = target_body = trained_body = network.eval().body
    if task.adabn_inputs:
        source_body, target_body = (apply_adabn(trained_body, each) for each in task.adabn_inputs)

    features = network.scale_target(_extract_features(target_body, task.held_out_inputs, deadline))
    probe_features = _extract_features(source_body, task.probe_inputs, deadline)
    x = _extract_features(source_body, task.first_branch, deadline)
    y = network.scale_target(_extract_features(target_body, task.second_branch, deadline))
    variance, relative_variance = compute_minibatch_variance(features, config["batch"])
    metrics = {
        "probe_accuracy": _score_linear_probe(probe_features, features, task),
        "discrepancy": compute_discrepancy(x, y),
        "variance": variance,
        "relative_variance": relative_variance,
        "effective_rank": compute_effective_rank(features.double()),
        "top_eigenvalue": torch.linalg.eigvalsh(x.double().T.cov())[-1].item(),
    }
    if config["task"] == "contrastive":  # The head is a projection, not a classifier.
        return metrics | {"accuracy": metrics["probe_accuracy"]}

    metrics["accuracy"] = _score_head(network.head, features, task)
    metrics |= _score_rescaled(network.head, features, probe_features, task, config)
    for name, evaluation in task.extra_evaluations.items():
        body = trained_body if evaluation.batch_norm_statistics == "trained" else source_body
        extra_features = network.scale_target(_extract_features(body, evaluation.inputs, deadline))
        metrics[name] = _score_head(network.head, extra_features, task)
    return metrics


def measure_spikes(series: Tensor) -> tuple[float, float]:
    """Return the fraction of steps that are spikes, and the 99th percentile of value / median."""
    values = pd.Series(series.numpy())
    medians = values.rolling(MEDIAN_WINDOW, min_periods=MIN_MEDIAN_STEPS).median().shift()
    heights = (values / medians.where(medians != 0)).dropna()  # An easy task's loss can reach 0.
    return float((heights > SPIKE_THRESHOLD).mean()), float(heights.quantile(0.99))


def _derive_series(logged: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert logged series to recorded ones: the losses, a gradient norm and a gradient ratio."""
    if "loss" not in logged:  # A run without alignment logs only its task loss.
        return logged
    return {
        "task_loss": logged["task_loss"],
        "loss": logged["loss"],
        "gradient": logged["weighted_gradient"] / logged["weight"],
        "ratio": logged["weighted_gradient"] / logged["task_gradient"],
    }


def summarize_training(logged: dict[str, Tensor]) -> dict[str, float]:
    """Return the mean task loss over the last tenth of training, and each series' spikes."""
    series = _derive_series(logged)
    # The log omits the warm-up, so it covers nine tenths of the steps.
    metrics = {"task_loss": series["task_loss"].tensor_split(9)[-1].mean().item()}
    for name in sorted(series.keys() - {"ratio"}):
        rate, height = measure_spikes(series[name])
        metrics |= {f"{name}_spike_rate": rate, f"{name}_spike_height": height}
    return metrics


def compute_curves(logged: dict[str, Tensor]) -> dict[str, list[float]]:
    """Downsample each series to the medians of at most `CURVE_POINTS` equal segments."""
    curves = {}
    for name, values in _derive_series(logged).items():
        segments = values.tensor_split(min(CURVE_POINTS, len(values)))
        curves[name] = [segment.median().item() for segment in segments]
    return curves


def pack_correctness(is_correct: Tensor) -> str:
    """Encode a boolean mask as "<length>:<its bits in base64>"."""
    bits = np.packbits(is_correct.numpy()).tobytes()
    return f"{len(is_correct)}:{base64.b64encode(bits).decode()}"


def unpack_correctness(text: str | None) -> np.ndarray | float:
    """Decode the result of `pack_correctness` to floats.

    A run that recorded no mask gives the constant 0.0, which has no variance across images.
    """
    if text is None:
        return 0.0
    length, _, encoded = text.partition(":")
    bits = np.frombuffer(base64.b64decode(encoded), np.uint8)
    return np.unpackbits(bits, count=int(length)).astype(float)
