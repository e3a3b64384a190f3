"""The registry of methods that the studies compare, with their losses and search ranges."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import covlib

from ..config import SearchRange
from . import baselines
from .alignment import Method, MethodLoss
from .classifiers import CLASSIFIERS


def _plain_quotient_loss(x: Tensor, y: Tensor, **options: Any) -> Tensor:
    """Compute the quotient as proposed, in float64 and with Cholesky whitening.

    With `eigh` whitening, its gradient is often NaN even in float64.
    """
    return covlib.plain.scale_quotient_loss(x.double(), y.double(), cholesky=True, **options).to(x)


def _fixed_tau_ridge_ot_loss(x: Tensor, y: Tensor, tau: float = 1.0) -> Tensor:
    return covlib.ridge_ot_loss(x, y, tau=tau)


def _feature_norm_loss(x: Tensor, y: Tensor) -> Tensor:
    return x.square().mean() + y.square().mean()


def _mean_distance_loss(x: Tensor, y: Tensor) -> Tensor:
    return (x.mean(0) - y.mean(0)).square().sum()


def _within_domain_loss(x: Tensor, y: Tensor, **options: Any) -> Tensor:
    """Compute ridge-OT between the halves of each batch: its shrinkage without its alignment."""
    x_loss, y_loss = (covlib.ridge_ot_loss(batch[::2], batch[1::2], **options) for batch in (x, y))
    return x_loss + y_loss


def _class_conditional_loss(
    loss: MethodLoss, x: Tensor, y: Tensor, y_logits: Tensor, labels: Tensor, **options: Any
) -> Tensor:
    return covlib.with_classes(loss, x, y, labels, y_logits.softmax(1), **options)


RHO_RANGE = SearchRange((0.3, 0.03, 3), low=0.003, high=300)
# For a method that tunes only rho, and so has trials left for a finer grid.
FINE_RHO_RANGE = RHO_RANGE._replace(grid=(0.3, 0.03, 3, 0.095, 0.95, 0.053, 0.17, 0.53, 1.7))
_WEIGHT_RANGE = SearchRange((1, 0.3, 3), low=0.03, high=30)

_TUNE_RHO = {"rho": FINE_RHO_RANGE}
_TUNE_KAPPA = {"rho": RHO_RANGE, "kappa": SearchRange((0.1, 0.001, 10), low=1e-5, high=1000)}
_TUNE_EPS = {"rho": RHO_RANGE, "eps": SearchRange((0.3, 0.03, 3), low=0.003, high=300)}
_TUNE_BANDWIDTH = {"rho": RHO_RANGE, "bandwidth": SearchRange((1, 0.25, 4), low=0.01, high=100)}
_TUNE_OPTIMIZER = {
    "lr": SearchRange((0.2, 0.1, 0.4), low=0.01, high=4),
    "weight_decay": SearchRange((5e-4, 1.25e-4, 2e-3), low=1e-5, high=0.04),
}
_TUNE_PLAIN_QUOTIENT = {
    "rho": RHO_RANGE._replace(grid=(0.1, 1)),
    "eps": SearchRange((1e-4, 1e-2), low=1e-6, high=100),
    "step_size": SearchRange((0.01, 0.001), low=1e-5, high=0.1),
}

# The primary methods use the Okabe-Ito palette, and the others Paul Tol's muted palette.
METHODS = {
    "none": Method("no alignment", "baseline", "#000000", None, _TUNE_OPTIMIZER),
    "ridge_ot": Method(
        "ridge-OT (τ = κp)", "proposed", "#0072B2", covlib.ridge_ot_loss, _TUNE_KAPPA
    ),
    "scale_quotient": Method(
        "repaired quotient", "ours", "#D55E00", covlib.scale_quotient_loss, _TUNE_EPS
    ),
    "coral": Method("CORAL / Frobenius", "baseline", "#009E73", covlib.coral_loss, _TUNE_RHO),
    "correlation": Method("correlation", "baseline", "#CC79A7", covlib.correlation_loss, _TUNE_RHO),
    "ridge_ot_fixed": Method(
        "ridge-OT (fixed τ)", "baseline", "#56B4E9", _fixed_tau_ridge_ot_loss, _TUNE_RHO
    ),
    "kl_uot": Method("exact KL-UOT", "ours", "#332288", covlib.kl_uot_loss, _TUNE_KAPPA),
    "bures": Method("Bures", "baseline", "#44AA99", covlib.bures_loss, _TUNE_RHO),
    "plain_quotient": Method(
        "quotient as proposed", "proposed", "#882255", _plain_quotient_loss, _TUNE_PLAIN_QUOTIENT
    ),
    "correlation_airm": Method(
        "correlation approximation", "proposed", "#E69F00", covlib.correlation_airm_loss, _TUNE_EPS
    ),
    "airm": Method("affine-invariant", "baseline", "#999933", covlib.airm_loss, _TUNE_EPS),
    "mmd": Method("MMD", "baseline", "#AA4499", covlib.mmd_loss, _TUNE_BANDWIDTH),
    "norm": Method("feature norm", "control", "#999999", _feature_norm_loss, _TUNE_RHO),
    "means": Method("matching means", "control", "#666666", _mean_distance_loss, _TUNE_RHO),
    "features": Method("matching features", "control", "#666666", F.mse_loss, _TUNE_RHO),
}
TWO_VIEW_METHODS = tuple(name for name in METHODS if name not in ("mmd", "means"))
TWO_DOMAIN_METHODS = tuple(name for name in METHODS if name != "features")

# These run only in studies that list them by name.
METHODS |= {
    "plain_quotient_solved": Method(
        "quotient as proposed, solved",
        "proposed",
        "#CC6677",
        partial(_plain_quotient_loss, steps=5, step_size=0.05),
        _TUNE_EPS,
    ),
    "halves": Method(
        "ridge-OT within domains", "control", "#999999", _within_domain_loss, _TUNE_RHO
    ),
    "lmmd": Method("LMMD", "baseline", "#88CCEE", baselines.lmmd_loss, _TUNE_RHO),
    "dann": Method(
        "DANN", "baseline", "#DDCC77", baselines.DANNLoss(), {"reversal": _WEIGHT_RANGE}
    ),
    # The loop adds MCC to the task loss, so that it can be combined with an alignment loss.
    "mcc": Method("MCC", "baseline", "#117733", None, {"mcc": _WEIGHT_RANGE}),
    "source_classifier": replace(CLASSIFIERS["none"], label="closed form, source only"),
    "shift_classifier": CLASSIFIERS["shift_classifier"],
}
PROPOSED_METHODS = "ridge_ot", "scale_quotient"
PRIMARY_METHODS = ("none", "ridge_ot", "scale_quotient", "coral", "correlation")


def _apply_modifier(method: Method, modifier: str) -> Method:
    """Return the variant of `method` for the suffix "means", "debias", "classes" or "mcc"."""
    label, loss = method.label, method.loss
    assert loss is not None
    changes: dict[str, dict[str, Any]] = {
        "means": {"label": f"{label}, with means", "loss": partial(loss, means=True)},
        "debias": {"label": f"{label}, debiased", "loss": partial(loss, debias=True)},
        "classes": {
            "label": f"{label}, class-aware",
            "loss": partial(_class_conditional_loss, loss),
        },
        "mcc": {"label": f"MCC + {label}", "base_method": "mcc"},
    }
    return replace(method, **changes[modifier])


def get_method(name: str) -> Method:
    """Look up a name such as "bures" or "bures+means+mcc".

    An unregistered name denotes a user's own loss, and gives a `Method` whose `loss` is None.
    """
    base_name, *modifiers = name.split("+")
    if base_name not in METHODS:
        return Method(name, "own", search_ranges=_TUNE_RHO)
    method = METHODS[base_name]
    for modifier in modifiers:
        method = _apply_modifier(method, modifier)
    return method


def sort_methods(names: Collection[str]) -> list[str]:
    """Sort `names` in the order of `METHODS`, with variants and a user's own loss last."""
    return [name for name in dict.fromkeys([*METHODS, *names]) if name in names]
