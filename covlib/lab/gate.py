"""The toy gate: three criteria that a loss must meet before the studies benchmark it.

1. "sound": its value and gradient are correct on singular batches.
2. "mechanism": it has the property that it was designed for.
3. "helps": on a synthetic task, it raises target accuracy and lowers covariance discrepancy.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Unpack

import pandas as pd
import torch
from torch import Generator, Tensor
from tqdm import tqdm

from ..exceptions import CovlibError
from .benchmarks.reference import LossFunction
from .config import Config, Fields, make_config
from .options import RunOptions
from .planning.snapshot import Snapshot
from .runner.workers import run_locally, use_deterministic_mode
from .stats import Effect, compare_paired
from .training import loop, metrics, models, network_training
from .training.alignment import MethodLoss, evaluate_loss
from .training.methods import METHODS
from .training.tasks import TOY_FIELDS, build_toy_task

SEED_COUNT = 20
RHO = 0.3
# Outside this range of baseline accuracies, the toy task cannot distinguish methods.
MIN_BASELINE_ACCURACY, MAX_BASELINE_ACCURACY = 60, 90
BIAS_WIDTHS = 32, 64, 128, 256
STUDY_BATCH_SIZE, STUDY_WIDTH = 64, 128
_TRIAL_COUNT = 10  # Random batches for the soundness and the invariance checks.
#: The new losses, each with options that were fixed before any study ran.
CANDIDATES: dict[str, dict[str, float]] = {
    "ridge_ot": {"kappa": 0.01},
    "kl_uot": {"kappa": 0.01},
    "scale_quotient": {"eps": 1.0},
    "correlation_airm": {"eps": 1.0},
    "plain_quotient": {},
}
#: The result of each criterion for each of CANDIDATES. `python -m covlib.lab.gate` rewrites it.
VERDICTS_PATH = Path(__file__).with_name("gate_verdicts.json")


class Finding(NamedTuple):
    """Whether a loss meets one criterion, and a short description of what was measured."""

    passed: bool
    evidence: str


class GateResult(NamedTuple):
    """A loss's findings by criterion, and its paired effects against the baseline on the toy task."""

    findings: dict[str, Finding]
    accuracy: Effect
    discrepancy: Effect

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings.values())


def _sample_normal(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=Generator().manual_seed(seed), dtype=torch.float64)


def make_batches(seed: int) -> tuple[Tensor, Tensor]:
    """Reproduce the inputs of `check_soundness`.

    Args:
        seed: An integer from 0 to 9, as named in a finding's evidence.

    Returns:
        The float32 batches x and y, each of 16 samples and 48 features.
    """
    x, y = _sample_normal(seed, 2, 16, 48).float()
    return x, y


def _find_gradient_error(
    loss: LossFunction, x: Tensor, y: Tensor, gradient: Tensor, direction: Tensor
) -> str | None:
    """Describe a mismatch between autograd's derivative along `direction` and a finite difference.

    The tolerance is 2% of the derivative or of the gradient's root mean square, whichever is larger.
    """
    unit = direction / direction.norm()
    forward, backward = (loss(x + step * unit[0], y + step * unit[1]) for step in (1e-4, -1e-4))
    expected = ((forward - backward) / 2e-4).item()
    actual = (gradient.flatten() @ unit.flatten()).item()
    gradient_rms = gradient.square().mean().sqrt().item()
    if abs(actual - expected) < 0.02 * max(abs(actual), gradient_rms):
        return None
    return f"directional derivative {actual:.2g} by autograd, {expected:.2g} by finite difference"


def _find_soundness_errors(loss: LossFunction, seed: int) -> dict[str, str]:
    """Return the checks that fail on `make_batches(seed)`, each with the values that it measured."""
    x, y = make_batches(seed)
    pair = torch.stack([x, y]).requires_grad_()
    value = loss(*pair)
    if not isinstance(value, Tensor) or value.ndim:
        actual = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise CovlibError(f"The loss must return a scalar tensor; got {actual}.")
    if not value.requires_grad:
        raise CovlibError("The loss has no gradient: its value is detached from x and y.")
    (gradient,) = torch.autograd.grad(value, pair, materialize_grads=True)
    if not (value.isfinite() and gradient.isfinite().all()):
        return {"not finite": f"value {value.item():.2g}, gradient norm {gradient.norm():.2g}"}
    if not gradient.any():
        return {"zero gradient": f"value {value.item():.2g}"}

    faults = {}
    if value < 0:
        faults["negative"] = f"value {value.item():.2g}"
    value_at_equality = loss(x, x.clone()).item()
    if not abs(value_at_equality) <= 1e-6 * value.abs():  # Also true for NaN.
        faults["not zero at equality"] = f"loss(x, x) is {value_at_equality:.2g}"
    # The random direction detects a detached term, which the gradient's own direction can miss.
    gradient = gradient.double()
    for direction in _sample_normal(100 + seed, *pair.shape), gradient:
        if error := _find_gradient_error(loss, x, y, gradient, direction):
            return faults | {"gradient wrong": error}
    return faults


def check_soundness(loss: MethodLoss) -> Finding:
    """Test criterion 1 on ten singular float32 batches, with the loss's random draws held fixed.

    Args:
        loss: A function or module from two feature batches to a scalar.

    Returns:
        A finding whose evidence names each failed check, its first failing batch and the values
        measured there.

    Raises:
        CovlibError: If `loss` does not return a differentiable scalar tensor.
    """
    deterministic_loss = partial(evaluate_loss, loss)
    evidence: dict[str, str] = {}
    for seed in range(_TRIAL_COUNT):
        batch_name = f"gate.make_batches({seed})"
        try:
            faults = _find_soundness_errors(deterministic_loss, seed)
        except torch.linalg.LinAlgError:
            faults = {"not finite": "torch.linalg.LinAlgError"}
        except Exception as error:
            error.add_note(
                f"The gate called the loss on {batch_name}, "
                "in float32 and then in float64 for the finite difference."
            )
            raise
        for check, values in faults.items():
            evidence.setdefault(check, f"{check} on {batch_name}: {values}")
    return Finding(not evidence, "; ".join(sorted(evidence.values())) or "no fault")


def measure_sampling_bias(loss: Callable[..., Tensor], **options: float) -> pd.Series:
    """Measure a loss's finite-sample bias between white-noise batches of p samples and p features.

    Args:
        loss: A function from two feature batches to a scalar.
        options: Keyword arguments of `loss`.

    Returns:
        p times the mean loss over eight pairs of batches, for each p in `BIAS_WIDTHS`.
    """
    bias = {}
    for p in BIAS_WIDTHS:
        values = [loss(x, y, **options).item() for x, y in _sample_normal(p, 8, 2, p, p)]
        bias[p] = p * sum(values) / len(values)
    return pd.Series(bias)


def check_width_scaling(loss: Callable[..., Tensor]) -> Finding:
    """Test criterion 2 for a transport loss, which takes the options `kappa` and `tau`.

    Across widths p, its finite-sample bias must vary by under 10% at τ = p, and grow at τ = 1.
    """
    scaled_bias = measure_sampling_bias(loss, kappa=1)
    fixed_bias = measure_sampling_bias(loss, tau=1)
    spread = scaled_bias.max() / scaled_bias.min() - 1
    growth = fixed_bias.iloc[-1] / fixed_bias.iloc[0]
    passed = spread < 0.1 and fixed_bias.is_monotonic_increasing and growth > 1.1
    return Finding(bool(passed), f"varies {spread:.0%} at τ = p; grows {growth:.1f}× at τ = 1")


def check_scale_invariance(loss: LossFunction) -> Finding:
    """Test criterion 2 for a quotient loss, at the studies' batch size and width.

    Its value must be invariant to channel scales, and must rise when the correlations change.
    """
    relative_changes, detection_count = [], 0
    spectrum = torch.arange(1, STUDY_WIDTH + 1)[:, None] ** -0.5
    for seed in range(_TRIAL_COUNT):
        mixing_matrices = _sample_normal(seed, 2, STUDY_WIDTH, STUDY_WIDTH) * spectrum
        white_noise = _sample_normal(100 + seed, 3, STUDY_BATCH_SIZE, STUDY_WIDTH)
        x, same_distribution, other_distribution = white_noise @ mixing_matrices[[0, 0, 1]]
        channel_scales = _sample_normal(200 + seed, STUDY_WIDTH).exp()
        value = loss(x, same_distribution)
        relative_changes.append(abs(loss(x, same_distribution * channel_scales) / value - 1).item())
        detection_count += int(loss(x, other_distribution) > value)
    is_invariant = all(change < 1e-6 for change in relative_changes)
    largest_change = "less than 1e-6" if is_invariant else f"up to {max(relative_changes):.0%}"
    return Finding(
        is_invariant and detection_count == _TRIAL_COUNT,
        f"channel scales change it by {largest_change}; "
        f"changed correlations score higher in {detection_count} of {_TRIAL_COUNT}",
    )


def _train_seed(snapshot: Snapshot | None, config: Config) -> dict[str, float]:
    """Train one config with a fresh copy of the loss, and return its metrics."""
    with use_deterministic_mode(), snapshot.deserialize() if snapshot else nullcontext() as loss:
        return network_training.train_network(config, loss, RunOptions())["metrics"]


def _train_ensemble(loss: MethodLoss | None, configs: Sequence[Config]) -> list[dict[str, float]]:
    """Train configs that differ only in their seed as one ensemble, and return their metrics."""
    networks = [models.build_network(config) for config in configs]
    tasks = [build_toy_task(config) for config in configs]
    loop.fit_ensemble(networks, tasks, configs[0], loss)
    runs = []
    for network, task, config in zip(networks, tasks, configs, strict=True):
        try:
            runs.append(metrics.evaluate_alignment(network, task))
        except FloatingPointError:
            runs.append(metrics.get_diverged_metrics(task, config))
    return runs


def toy_runs(
    loss: MethodLoss | None,
    seeds: int = SEED_COUNT,
    *,
    vectorize: bool = False,
    **changes: Unpack[Fields],
) -> pd.DataFrame:
    """Train a network on the toy task for each seed.

    Args:
        loss: The alignment loss, or None for the baseline without alignment.
        seeds: The number of seeds.
        vectorize: Whether to train all seeds at once with ``torch.func.vmap``, which is several
            times as fast and equal up to rounding. The loss must then be a deterministic function
            of ``x`` and ``y`` alone. By default, the seeds train in worker processes.
        changes: Config fields to override, such as ``separation`` or ``rho``.

    Returns:
        The target's ``accuracy`` and the covariance ``discrepancy``, with a row for each seed. A
        seed that diverges has chance-level accuracy and a NaN discrepancy.
    """
    hyperparameters = {"lr": 0.05, "weight_decay": 5e-4, "rho": RHO}
    fields = TOY_FIELDS | changes
    configs = [
        make_config("main", "gate", seed, hyperparameters, **fields) for seed in range(seeds)
    ]
    runs = None
    if vectorize:
        # If one seed's divergence stops the whole ensemble, train the seeds separately.
        with suppress(*loop.DIVERGENCE_ERRORS), use_deterministic_mode():
            runs = _train_ensemble(loss, configs)
    if runs is None:
        snapshot = None if loss is None else Snapshot(loss)
        calls = (partial(_train_seed, snapshot, config) for config in configs)
        runs = list(run_locally(calls, in_order=True))
    return pd.DataFrame(runs).reindex(columns=["accuracy", "discrepancy"])


def judge(
    loss: MethodLoss,
    baseline: pd.DataFrame,
    mechanism: Finding | None = None,
    *,
    vectorize: bool = False,
) -> GateResult:
    """Test a loss against the gate's criteria.

    Args:
        loss: A function or module from two feature batches to a scalar.
        baseline: The result of ``toy_runs(None)``.
        mechanism: The result of your own test of the loss's intended property, if you have one.
        vectorize: As in `toy_runs`.

    Returns:
        The finding for each criterion, and the effects on accuracy and discrepancy.

    Raises:
        CovlibError: If the baseline's mean accuracy is outside 60% to 90%, or if `loss` does not
            return a differentiable scalar tensor.
    """
    baseline_accuracy = baseline["accuracy"].mean()
    if not MIN_BASELINE_ACCURACY <= baseline_accuracy <= MAX_BASELINE_ACCURACY:
        raise CovlibError(
            f"The mean accuracy in baseline is {baseline_accuracy:.1f}%; "
            f"the gate needs {MIN_BASELINE_ACCURACY}% to {MAX_BASELINE_ACCURACY}%."
        )
    # Check soundness before training, so that an exception from the loss names its batch.
    with Snapshot(loss).deserialize() as loss_copy:
        results = {"sound": check_soundness(loss_copy)}
    if mechanism:
        results["mechanism"] = mechanism

    runs = toy_runs(loss, len(baseline), vectorize=vectorize)
    accuracy = compare_paired(runs["accuracy"], baseline["accuracy"])
    discrepancy = compare_paired(
        runs["discrepancy"], baseline["discrepancy"], ratio=True, lower_is_better=True
    )
    results["helps"] = Finding(
        accuracy.verdict == discrepancy.verdict == "better",
        f"accuracy {accuracy.verdict}; discrepancy {discrepancy.verdict}",
    )
    return GateResult(results, accuracy, discrepancy)


def judge_candidates(baseline: pd.DataFrame) -> dict[str, GateResult]:
    """Run the gate on each of CANDIDATES, with a progress bar. `baseline` is ``toy_runs(None)``."""
    results = {}
    for name, options in tqdm(CANDIDATES.items(), "toy gate", unit="loss"):
        function = METHODS[name].loss
        assert function is not None
        loss = partial(function, **options)
        is_transport = "kappa" in options
        mechanism = check_width_scaling(function) if is_transport else check_scale_invariance(loss)
        results[name] = judge(loss, baseline, mechanism, vectorize=True)
    return results


def _get_verdicts(results: Mapping[str, GateResult]) -> dict[str, dict[str, bool]]:
    return {
        name: {criterion: finding.passed for criterion, finding in result.findings.items()}
        for name, result in results.items()
    }


def load_verdicts() -> dict[str, dict[str, bool]]:
    """Read the committed verdicts: for each of CANDIDATES, whether it met each criterion."""
    return json.loads(VERDICTS_PATH.read_text("utf-8"))


def check_verdicts(results: Mapping[str, GateResult]) -> None:
    """Raise CovlibError if the result of `judge_candidates` differs from the committed verdicts."""
    actual, expected = _get_verdicts(results), load_verdicts()
    if differences := [
        f"{name} is {actual.get(name)}, committed as {expected.get(name)}"
        for name in actual | expected
        if actual.get(name) != expected.get(name)
    ]:
        raise CovlibError(
            f"The gate's verdicts differ from {VERDICTS_PATH.name}: {'; '.join(differences)}. "
            "If the change is intended, run: python -m covlib.lab.gate"
        )


def get_exploratory_losses(despite_failing: Collection[str] = ()) -> list[str]:
    """Return the candidates that failed the gate, whose results the report marks as exploratory.

    Raises:
        CovlibError: If one of them is not in `despite_failing`.
    """
    failed = [name for name, verdicts in load_verdicts().items() if not all(verdicts.values())]
    if rejected := [name for name in failed if name not in despite_failing]:
        raise CovlibError(
            f"{', '.join(rejected)} failed the toy gate. "
            "To benchmark such a loss anyway, name it in despite_failing."
        )
    return failed


if __name__ == "__main__":
    new_verdicts = _get_verdicts(judge_candidates(toy_runs(None, vectorize=True)))
    VERDICTS_PATH.write_text(json.dumps(new_verdicts, indent=2) + "\n", "utf-8")
