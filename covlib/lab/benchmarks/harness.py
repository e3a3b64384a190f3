"""Measure the gradient error and the runtime of several implementations of a loss."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

import covlib

from ..options import RunOptions
from ..training.timing import BenchmarkFunction, measure_runtimes
from . import reference
from .reference import LossFunction, compute_relative_error

SECONDS_PER_CASE = 0.1

COVLIB_LOSSES: dict[str, Callable[..., Tensor]] = {
    "ridge_ot": covlib.ridge_ot_loss,
    "kl_uot": covlib.kl_uot_loss,
    "bures": covlib.bures_loss,
    "airm": covlib.airm_loss,
    "correlation_airm": covlib.correlation_airm_loss,
    "scale_quotient": covlib.scale_quotient_loss,
    "coral": covlib.coral_loss,
    "frobenius": covlib.frobenius_loss,
    "correlation": covlib.correlation_loss,
    "mmd": covlib.mmd_loss,
}
REFERENCE_LOSSES: dict[str, Callable[..., Tensor]] = {
    "ridge_ot": reference.ridge_ot_loss,
    "kl_uot": reference.kl_uot_loss,
    "bures": reference.bures_loss,
    "airm": reference.airm_loss,
    "correlation_airm": reference.correlation_airm_loss,
    "scale_quotient": reference.scale_quotient_loss,
    "coral": reference.coral_loss,
    "frobenius": reference.frobenius_loss,
    "correlation": reference.correlation_loss,
    "mmd": reference.mmd_loss,
}
#: The keyword arguments with which covlib and the peers compute each loss.
LOSS_OPTIONS: dict[str, dict[str, float]] = {
    "ridge_ot": {"kappa": 0.01},
    "kl_uot": {"kappa": 0.01},
    "bures": {"eps": 1e-4},
    "airm": {"eps": 0.1},
    "correlation_airm": {"eps": 0.1},
    "scale_quotient": {"eps": 0.1},
    "coral": {},
    "frobenius": {},
    "correlation": {},
    "mmd": {},
}


class BenchmarkCase(NamedTuple):
    """One implementation of one loss, on inputs of one dtype."""

    loss_name: str
    implementation: str
    dtype: torch.dtype
    errors: dict[str, float]  # "value_error" and "gradient_error", where they were measured.
    function: BenchmarkFunction | None = None  # None if the case is not timed.

    @property
    def key(self) -> str:
        """The case's key in a run record, such as "bures/POT/float64"."""
        return f"{self.loss_name}/{self.implementation}/{str(self.dtype).removeprefix('torch.')}"


def make_forward_backward(loss: LossFunction, x: Tensor, y: Tensor) -> BenchmarkFunction:
    """Return a function that computes `loss(x, y)` and, if it is differentiable, its gradient."""
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()

    def run_forward_backward() -> None:
        value = loss(x, y)
        if value.requires_grad:
            torch.autograd.grad(value, (x, y))

    return run_forward_backward


def measure_errors(
    loss: LossFunction, x: Tensor, y: Tensor, expected: tuple[Tensor, Tensor] | None
) -> dict[str, float]:
    """Return the relative errors of `loss(x, y)` against the `expected` value and gradient.

    The errors are NaN if a decomposition fails, and absent if `expected` is None.
    """
    if expected is None:
        return {}
    expected_value, expected_gradient = expected
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    try:
        value = loss(x, y)
    except torch.linalg.LinAlgError:
        return {"value_error": math.nan, "gradient_error": math.nan}
    errors = {"value_error": compute_relative_error(value, expected_value)}
    if value.requires_grad:
        gradient = torch.cat(torch.autograd.grad(value, (x, y)))
        errors["gradient_error"] = compute_relative_error(gradient, expected_gradient)
    return errors


def measure_cases(
    cases: Iterable[BenchmarkCase], run_options: RunOptions
) -> dict[str, dict[str, float]]:
    """Return each case's errors and, if it has a function, its median "seconds", by key."""
    # Peers warn about ill-conditioned inputs, also while a generator of cases measures errors.
    with warnings.catch_warnings(action="ignore"):
        cases = list(cases)
        functions = {case.key: case.function for case in cases if case.function}
        runtimes = measure_runtimes(
            functions, run_options.device, run_options.deadline, SECONDS_PER_CASE
        )
    results = {case.key: dict(case.errors) for case in cases}
    for key, seconds in runtimes.items():
        results[key]["seconds"] = seconds
    return results
