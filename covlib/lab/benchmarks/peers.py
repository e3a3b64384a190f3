"""Peers: other implementations of each loss, for comparing accuracy and runtime with covlib's.

A library's distance takes two matrices, which the functions here compute from the features, in the
features' dtype. The libraries are the optional extra `covlib[peers]`, and are imported on first use.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from scipy.linalg import sqrtm
from torch import Tensor

from ... import plain

LIBRARIES = "POT", "pyRiemann", "spd_learn", "geomstats"

SquaredDistance = Callable[[Tensor, Tensor], Tensor]


def compute_covariance(x: Tensor) -> Tensor:
    """Return the sample covariances [..., p, p] of the batches `x` [..., n, p]."""
    centered = x - x.mean(-2, keepdim=True)
    return centered.mT @ centered / (x.shape[-2] - 1)


def compute_ridged_covariance(x: Tensor, eps: float) -> Tensor:
    """Return the covariances of `x`, with `eps` times the mean variance added to the diagonal."""
    covariance = compute_covariance(x)
    variances = covariance.diagonal(0, -2, -1)
    ridge = eps * variances.mean(-1, keepdim=True)
    return covariance.diagonal_scatter(variances + ridge, 0, -2, -1)


def compute_correlation(x: Tensor, eps: float = 0.0) -> Tensor:
    """Return the correlation matrices of `x`, plus eps·I. A constant channel is uncorrelated."""
    centered = x - x.mean(-2, keepdim=True)
    squared_norms = centered.square().sum(-2, keepdim=True)
    normalized = centered * squared_norms.where(squared_norms > 0, torch.inf).rsqrt()
    diagonal = torch.full_like(x[..., 0, :], 1 + eps)
    return (normalized.mT @ normalized).diagonal_scatter(diagonal, 0, -2, -1)


def unridged_bures_loss(x: Tensor, y: Tensor) -> Tensor:
    """Compute the squared Bures distance at eps = 0 from the n × m cross product.

    The reduction is FastFID's (Mathiasen and Hvilshøj, arXiv 2009.14075).
    """
    x, y = ((batch - batch.mean(0)) / (len(batch) - 1) ** 0.5 for batch in (x, y))
    return x.square().sum() + y.square().sum() - 2 * torch.linalg.svdvals(x @ y.mT).sum()


def compute_frechet_distance(x: Tensor, y: Tensor) -> float:
    """Compute the Fréchet distance with SciPy's `sqrtm`, the usual form of FID."""
    a, b = (np.cov(batch.numpy(), rowvar=False) for batch in (x, y))
    mean_term = (x.mean(0) - y.mean(0)).square().sum().item()
    return mean_term + np.trace(a + b) - 2 * np.trace(sqrtm(a @ b)).real


def _frobenius_loss(x: Tensor, y: Tensor) -> Tensor:
    return (compute_covariance(x) - compute_covariance(y)).square().sum()


def _coral_loss(x: Tensor, y: Tensor) -> Tensor:
    return _frobenius_loss(x, y) / (4 * x.shape[-1] ** 2)


def _correlation_loss(x: Tensor, y: Tensor) -> Tensor:
    return (compute_correlation(x) - compute_correlation(y)).square().sum()


def _call_pot_bures(a: Tensor, b: Tensor) -> Tensor:
    from ot.gaussian import bures_distance

    return bures_distance(a, b, paired=True) ** 2


def _call_pyriemann(function_name: str, a: Tensor, b: Tensor) -> Tensor:
    from pyriemann.geometry import distance

    return getattr(distance, function_name)(a, b, squared=True)


def _call_spd_learn(function_name: str, a: Tensor, b: Tensor) -> Tensor:
    from spd_learn import functional

    return getattr(functional, function_name)(a, b) ** 2


@cache
def _build_geomstats_space(p: int) -> Any:
    """Build the manifold, adapting geomstats 2.8.0 to NumPy 2.4 and SciPy 1.16 and later."""
    os.environ["GEOMSTATS_BACKEND"] = "pytorch"
    default_dtype = torch.get_default_dtype()
    with patch.object(np, "trapz", np.trapezoid, create=True):  # geomstats imports this old alias.
        from geomstats.geometry.full_rank_correlation_matrices import FullRankCorrelationMatrices
    torch.set_default_dtype(default_dtype)  # The import changes it.

    space = FullRankCorrelationMatrices(p)
    optimizer = space.metric._fiber_bundle.aligner.optimizer
    wrap_objective = optimizer._handle_jac

    def wrap_objective_for_numpy(*arguments: Any) -> tuple[Callable[..., Any], bool]:
        """SciPy rejects an objective that returns its value and gradient as torch tensors."""
        objective, returns_gradient = wrap_objective(*arguments)
        return lambda x: tuple(t.detach().numpy() for t in objective(x)), returns_gradient

    optimizer._handle_jac = wrap_objective_for_numpy
    return space


def _geomstats_quotient_loss(x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Compute the value only, because geomstats cannot differentiate through its solver."""
    a, b = (compute_correlation(batch.detach(), eps) / (1 + eps) for batch in (x, y))
    return _build_geomstats_space(len(a)).metric.squared_dist(a, b)


def _make_losses(
    compute_matrix: Callable[[Tensor, float], Tensor], distances: dict[str, SquaredDistance]
) -> dict[str, Callable[..., Tensor]]:
    """Turn each library's distance between matrices into a loss on batches: (x, y, eps)."""

    def compute_loss(distance: SquaredDistance, x: Tensor, y: Tensor, eps: float) -> Tensor:
        return distance(compute_matrix(x, eps), compute_matrix(y, eps))

    return {library: partial(compute_loss, distance) for library, distance in distances.items()}


_BURES_DISTANCES: dict[str, SquaredDistance] = {
    "POT": _call_pot_bures,
    "pyRiemann": partial(_call_pyriemann, "distance_wasserstein"),
    "spd_learn": partial(_call_spd_learn, "bures_wasserstein_distance"),
}
_AIRM_DISTANCES: dict[str, SquaredDistance] = {
    "pyRiemann": partial(_call_pyriemann, "distance_riemann"),
    "spd_learn": partial(_call_spd_learn, "airm_distance"),
}

#: For each loss, its peers by name. A peer takes the same options as the loss.
PEERS: dict[str, dict[str, Callable[..., Tensor]]] = {
    "ridge_ot": {"plain recipe": plain.ridge_ot_loss},
    "kl_uot": {},
    "bures": _make_losses(compute_ridged_covariance, _BURES_DISTANCES),
    "airm": _make_losses(compute_ridged_covariance, _AIRM_DISTANCES),
    "correlation_airm": _make_losses(compute_correlation, _AIRM_DISTANCES),
    "scale_quotient": {
        "plain recipe": plain.scale_quotient_loss,
        "geomstats": _geomstats_quotient_loss,
    },
    "frobenius": {"p × p formula": _frobenius_loss},
    "coral": {"p × p formula": _coral_loss},
    "correlation": {"p × p formula": _correlation_loss},
}
