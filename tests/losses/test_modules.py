"""The module form of each loss, against its function."""

import inspect
import pickle

import pytest
import torch
from cases import LOSS_OPTIONS, LOSSES_WITH_MEANS, for_all_losses, make_batches

import covlib

MODULES = {name.lower().removesuffix("loss"): getattr(covlib, name) for name in covlib.__all__}


def get_module_and_function(name):
    return MODULES[name.replace("_", "")], getattr(covlib, f"{name}_loss")


@for_all_losses
def test_module_matches_function(name):
    module, function = get_module_and_function(name)
    x, y = make_batches(5, 7, 9)
    options = LOSS_OPTIONS.get(name, {}) | {"debias": True}
    assert module()(x, y) == function(x, y)
    assert pickle.loads(pickle.dumps(module(**options)))(x, y) == function(x, y, **options)


@for_all_losses
def test_module_signature_matches_function_options(name):
    def get_keyword_defaults(function):
        parameters = inspect.signature(function).parameters.values()
        return {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.kind is parameter.KEYWORD_ONLY
        }

    module, function = get_module_and_function(name)
    assert get_keyword_defaults(module) | {
        "x_weights": None,
        "y_weights": None,
    } == get_keyword_defaults(function)
    assert ("means" in get_keyword_defaults(function)) == (name in LOSSES_WITH_MEANS)


@for_all_losses
def test_docstrings_have_sections(name):
    module, function = get_module_and_function(name)
    assert all(f"{section}:" in function.__doc__ for section in ("Args", "Returns", "Raises"))
    assert f":func:`{function.__name__}`" in module.__doc__
    assert all(option in module.__doc__ for option in inspect.signature(module).parameters)


def test_call_options_override_module_options_once():
    x, y = make_batches(9, 9, 5)
    mask = torch.arange(9) > 0
    module = covlib.BuresLoss(means=True, channel_dim=0)
    options = {"x_weights": mask, "y_weights": mask.flip(0), "debias": True}
    actual = module(x, y, means=False, channel_dim=1, **options)
    assert actual == covlib.bures_loss(x, y, **options)
    assert module(x.T, y.T) == covlib.bures_loss(x, y, means=True)
    with pytest.raises(ValueError, match="CorrelationLoss does not support means=True"):
        covlib.CorrelationLoss()(x, y, means=True)


def test_subclass_can_be_built_on_meta_device():
    class ScaledLoss(covlib.AIRMLoss):
        def __init__(self):
            super().__init__(eps=0.5)
            self.gain = torch.nn.Parameter(torch.tensor(2.0, device="cpu"))

        def forward(self, x, y):
            return self.gain * super().forward(x, y)

    x, y = make_batches(5, 7, 9)
    with torch.device("meta"):
        module = ScaledLoss()
    assert module(x, y) == 2 * covlib.airm_loss(x, y, eps=0.5)
    assert "eps=0.5" in repr(module)


def test_invalid_option_raises_in_constructor():
    with pytest.raises(TypeError, match="RidgeOTLoss.*'kapa'"):
        covlib.RidgeOTLoss(kapa=1)
    with pytest.raises(ValueError, match="only one of kappa and tau"):
        covlib.RidgeOTLoss(kappa=1, tau=1)
    with pytest.raises(TypeError, match="channel_dim must be an integer; got 'C'"):
        covlib.CORALLoss(channel_dim="C")
