"""Covariance-alignment losses for PyTorch.

An alignment loss takes two feature batches, ``x: [n, p]`` and ``y: [m, p]``, and returns a scalar.
Either batch may be a `Moments` instead, except for MMD. These losses share the following options:

- ``x_weights``, ``y_weights``: a constant weight for each sample, or a mask of the samples to keep.
- ``channel_dim``: the feature dimension. All other dimensions index samples.
- ``debias``: subtract an estimate of the loss's finite-sample bias.
- ``gather``: use the samples of all distributed ranks.

`mcc_loss` takes the logits of unlabeled samples, and `pairwise_distances` takes covariance matrices.
"""

from typing import TYPE_CHECKING

from .exceptions import CovlibError

__version__ = "0.6.0"

__all__ = [
    "AIRMLoss",
    "BuresLoss",
    "CORALLoss",
    "CorrelationAIRMLoss",
    "CorrelationLoss",
    "CovlibError",
    "FrobeniusLoss",
    "GradientRatioWeight",
    "KLUOTLoss",
    "MCCLoss",
    "MMDLoss",
    "Moments",
    "QuotientSolution",
    "RidgeOTLoss",
    "RunningMoments",
    "ScaleQuotientLoss",
    "airm_loss",
    "bures_loss",
    "coral_loss",
    "correlation_airm_loss",
    "correlation_loss",
    "frobenius_loss",
    "kl_uot_loss",
    "mcc_loss",
    "mmd_loss",
    "pairwise_distances",
    "plain",
    "ridge_ot_loss",
    "scale_quotient_loss",
    "solve_scale_quotient",
    "use_backend",
    "with_classes",
]

# These modules import torch, which takes seconds. They are imported on first use, so that the
# command line and the classifier start without it.
_LAZY_MODULES = [
    "covlib.losses",
    "covlib.losses._linalg.backend",
    "covlib.losses.classes",
    "covlib.losses.functional",
    "covlib.losses.mcc",
    "covlib.losses.mmd",
    "covlib.losses.modules",
    "covlib.losses.moments",
    "covlib.losses.pairwise",
    "covlib.losses.quotient",
    "covlib.losses.weight",
]

if TYPE_CHECKING:
    from .losses import plain
    from .losses._linalg.backend import use_backend
    from .losses.classes import with_classes
    from .losses.functional import (
        airm_loss,
        bures_loss,
        coral_loss,
        correlation_airm_loss,
        correlation_loss,
        frobenius_loss,
        kl_uot_loss,
        ridge_ot_loss,
        scale_quotient_loss,
    )
    from .losses.mcc import mcc_loss
    from .losses.mmd import mmd_loss
    from .losses.modules import (
        AIRMLoss,
        BuresLoss,
        CORALLoss,
        CorrelationAIRMLoss,
        CorrelationLoss,
        FrobeniusLoss,
        KLUOTLoss,
        MCCLoss,
        MMDLoss,
        RidgeOTLoss,
        ScaleQuotientLoss,
    )
    from .losses.moments import Moments, RunningMoments
    from .losses.pairwise import pairwise_distances
    from .losses.quotient import QuotientSolution, solve_scale_quotient
    from .losses.weight import GradientRatioWeight
else:  # A type checker that saw __getattr__ would accept any misspelled name.

    def __getattr__(name: str) -> object:
        """Import a public name on first access, and cache it in this module."""
        if name in __all__:
            for module_name in _LAZY_MODULES:
                module = __import__(module_name, fromlist=[name])  # `from module import name`
                if hasattr(module, name):
                    globals()[name] = getattr(module, name)
                    return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
