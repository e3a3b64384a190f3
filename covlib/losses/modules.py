"""The losses as modules that store their options.

The alignment losses are dataclasses, so that editors and `help` show each constructor's arguments.
Pickled models refer to this module, to the classes' names and to their fields.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeVar, dataclass_transform

import torch
from torch import Tensor, nn

from . import _validation, defaults, functional, mcc, mmd
from .moments import Moments

_ModuleClass = TypeVar("_ModuleClass", bound=type["_LossModule"])

_CONSTRUCTOR_DOCSTRING = """{summary}

Args:
    {option_names}: As for that function.

Raises:
    TypeError: If an option is unknown or has the wrong type.
    ValueError: If the value of an option is invalid.
"""


@dataclass(eq=False, repr=False, kw_only=True)
class _LossModule(nn.Module):
    """A module that calls `function`, with its dataclass fields as the options."""

    channel_dim: int | None = None
    debias: bool = False
    gather: bool = False

    function: ClassVar[Callable[..., Tensor]]
    _option_names: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        super().__init__()
        if self.channel_dim is not None:
            _validation.validate_int("channel_dim", self.channel_dim)
        _validation.validate_bool("gather", self.gather)
        # The function validates the other options. Call it now, so that the constructor raises.
        batch = torch.eye(4, 2, device="cpu")
        options = self._get_options() | {"channel_dim": 1, "gather": False}
        type(self).function(batch, batch, **options)

    def _get_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def forward(
        self,
        x: Tensor | Moments,
        y: Tensor | Moments,
        *,
        x_weights: Tensor | None = None,
        y_weights: Tensor | None = None,
        channel_dim: int | None = None,
        means: bool | None = None,
        debias: bool | None = None,
        gather: bool | None = None,
    ) -> Tensor:
        """Compute the loss.

        Args:
            x, y, x_weights, y_weights: As for the module's function.
            channel_dim, means, debias, gather: Unless None, overrides the module's option for this
                call.

        Returns:
            The loss, as a scalar tensor.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape or value is invalid, or ``means`` is True for a loss without it.
        """
        options = self._get_options()
        if means and "means" not in options:
            raise ValueError(
                f"{type(self).__name__} does not support means=True: correlation losses have no "
                "mean term, and MMD always compares the means."
            )
        overrides = {"channel_dim": channel_dim, "means": means, "debias": debias, "gather": gather}
        options |= {name: overrides[name] for name in options if overrides.get(name) is not None}
        return type(self).function(x, y, x_weights=x_weights, y_weights=y_weights, **options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._get_options().items())


@dataclass_transform(eq_default=False, kw_only_default=True)
def _define_loss_module(function: Callable[..., Tensor]) -> Callable[[_ModuleClass], _ModuleClass]:
    """Return a class decorator that makes a `_LossModule` a dataclass that calls `function`."""

    def decorate(cls: _ModuleClass) -> _ModuleClass:
        dataclass(eq=False, repr=False, kw_only=True)(cls)
        cls.function = staticmethod(function)
        cls._option_names = tuple(field.name for field in fields(cls))
        cls.__doc__ = _CONSTRUCTOR_DOCSTRING.format(
            summary=cls.__doc__, option_names=", ".join(cls._option_names)
        )
        return cls

    return decorate


@_define_loss_module(functional.ridge_ot_loss)
class RidgeOTLoss(_LossModule):
    """The module form of :func:`ridge_ot_loss`."""

    kappa: float | None = None
    tau: float | None = None
    eps: float = defaults.TRANSPORT_EPS
    means: bool = False


@_define_loss_module(functional.kl_uot_loss)
class KLUOTLoss(_LossModule):
    """The module form of :func:`kl_uot_loss`."""

    kappa: float | None = None
    tau: float | None = None
    eps: float = defaults.TRANSPORT_EPS
    means: bool = False


@_define_loss_module(functional.bures_loss)
class BuresLoss(_LossModule):
    """The module form of :func:`bures_loss`."""

    eps: float = defaults.TRANSPORT_EPS
    means: bool = False


@_define_loss_module(functional.scale_quotient_loss)
class ScaleQuotientLoss(_LossModule):
    """The module form of :func:`scale_quotient_loss`."""

    eps: float = defaults.AFFINE_EPS
    steps: int | None = None


@_define_loss_module(functional.correlation_airm_loss)
class CorrelationAIRMLoss(_LossModule):
    """The module form of :func:`correlation_airm_loss`."""

    eps: float = defaults.AFFINE_EPS


@_define_loss_module(functional.airm_loss)
class AIRMLoss(_LossModule):
    """The module form of :func:`airm_loss`."""

    eps: float = defaults.AFFINE_EPS
    means: bool = False


@_define_loss_module(functional.coral_loss)
class CORALLoss(_LossModule):
    """The module form of :func:`coral_loss`."""

    means: bool = False


@_define_loss_module(functional.frobenius_loss)
class FrobeniusLoss(_LossModule):
    """The module form of :func:`frobenius_loss`."""

    means: bool = False


@_define_loss_module(functional.correlation_loss)
class CorrelationLoss(_LossModule):
    """The module form of :func:`correlation_loss`."""


@_define_loss_module(mmd.mmd_loss)
class MMDLoss(_LossModule):
    """The module form of :func:`mmd_loss`."""

    bandwidth: float = 1.0


class MCCLoss(nn.Module):
    """The module form of :func:`mcc_loss`.

    Args:
        temperature: As for that function.

    Raises:
        TypeError: If ``temperature`` is not a number.
        ValueError: If ``temperature`` is not positive.
    """

    def __init__(self, *, temperature: float = mcc.DEFAULT_TEMPERATURE) -> None:
        super().__init__()
        self.temperature = _validation.validate_positive("temperature", temperature)

    def forward(self, target_logits: Tensor) -> Tensor:
        """Return :func:`mcc_loss` of ``target_logits``, which has shape ``[n, K]``."""
        return mcc.mcc_loss(target_logits, temperature=self.temperature)

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"
