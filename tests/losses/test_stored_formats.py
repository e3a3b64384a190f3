"""Modules and state_dicts that commit 6f7f9fb and covlib 0.5 wrote with torch.save."""

import math
import pickle
from pathlib import Path

import pytest
import torch

import covlib

SAMPLES = torch.arange(24.0).view(8, 3).sin()


def load_file(name):
    return torch.load(Path(__file__).with_name(name), weights_only=False)


def load_module(name, empty_module, is_pickled):
    """Return the pickled module, or `empty_module` with the saved state_dict."""
    saved = load_file("saved_by_6f7f9fb.pt")
    if is_pickled:
        return saved[name]
    empty_module.load_state_dict(saved[f"{name}_state_dict"])
    return empty_module


@pytest.mark.parametrize("is_pickled", [False, True])
def test_running_moments_resume(is_pickled):
    actual = load_module("moments", covlib.RunningMoments(3, 0.25), is_pickled)
    expected = covlib.RunningMoments(3, 0.25).update(SAMPLES[:4]).update(SAMPLES[4:])
    torch.testing.assert_close(
        covlib.coral_loss(SAMPLES, actual), covlib.coral_loss(SAMPLES, expected)
    )
    for moments in actual, expected:
        moments.update(2 * SAMPLES)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize("is_pickled", [False, True])
def test_gradient_ratio_weight_resumes(is_pickled):
    weight = load_module("weight", covlib.GradientRatioWeight(0.5, warmup=1, window=3), is_pickled)
    assert (weight.calls, weight.on, weight.value) == (3, "parameters", 0.5 * math.e)
    parameter = torch.ones((), requires_grad=True)
    assert weight(math.exp(4) * parameter, 1 * parameter) == pytest.approx(0.5 * math.exp(2))


def test_pickled_loss_modules_keep_their_options_and_values():
    saved = load_file("saved_by_0_5.pt")
    x = SAMPLES.double()
    moments = saved.pop("Moments")
    actual = covlib.bures_loss(x, moments["module"], means=True)
    torch.testing.assert_close(actual, moments["value"])
    assert len(saved) == 10
    for class_name, entry in saved.items():
        module = entry["module"]
        assert type(module) is getattr(covlib, class_name)
        assert {name: getattr(module, name) for name in entry["options"]} == entry["options"]
        torch.testing.assert_close(module(x, x.exp()), entry["value"])


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("functional", "ridge_ot_loss"),
        ("mmd", "mmd_loss"),
        ("classes", "with_classes"),
        ("quotient", "solve_scale_quotient"),
    ],
)
def test_pickled_function_reference_resolves(module, name):
    """A pickled model with `self.loss = covlib.mmd_loss` stores the function's module and name."""
    stored_reference = f"ccovlib.losses.{module}\n{name}\n.".encode()
    assert pickle.loads(stored_reference) is getattr(covlib, name)
