"""Minimum class confusion, against the definition of Jin et al. (2020)."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import covlib


def make_logits(sample_count, class_count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return 4 * torch.randn(sample_count, class_count, generator=generator, dtype=torch.float64)


def compute_reference_loss(logits, temperature=2.5):
    """Follow the paper's steps: rescale, reweight by certainty, normalize each class, and sum."""
    sample_count, class_count = logits.shape
    probabilities = (logits / temperature).softmax(1)
    certainties = 1 + (probabilities * probabilities.log()).sum(1).exp().detach()
    weights = torch.diag(sample_count * certainties / certainties.sum())
    confusion = probabilities.T @ weights @ probabilities
    normalized = confusion / confusion.sum(1, keepdim=True)
    return normalized[~torch.eye(class_count, dtype=torch.bool)].abs().sum() / class_count


def compute_value_and_gradient(loss, logits, **options):
    logits = logits.detach().requires_grad_()
    value = loss(logits, **options)
    return value, *torch.autograd.grad(value, logits)


@given(st.integers(2, 40), st.integers(2, 12), st.floats(0.5, 10), st.integers(0, 100))
def test_value_and_gradient_match_the_definition(sample_count, class_count, temperature, seed):
    logits = make_logits(sample_count, class_count, seed)
    torch.testing.assert_close(
        compute_value_and_gradient(covlib.mcc_loss, logits, temperature=temperature),
        compute_value_and_gradient(compute_reference_loss, logits, temperature=temperature),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype, device):
    logits = make_logits(64, 31).to(device, dtype)
    with torch.autocast(device, dtype):
        value, gradient = compute_value_and_gradient(covlib.mcc_loss, logits)
    expected = compute_value_and_gradient(compute_reference_loss, logits.cpu().double())
    torch.testing.assert_close(value.cpu(), expected[0].float())
    torch.testing.assert_close(gradient.cpu(), expected[1].to(dtype), rtol=0.01, atol=1e-7)


@pytest.mark.parametrize(
    ("dtype", "magnitude"),
    [(torch.float16, 30), (torch.bfloat16, 150), (torch.float32, 150), (torch.float32, 1e30)],
)
def test_loss_is_finite_when_a_class_underflows(dtype, magnitude):
    """Two classes have no confusion, and the third, which no sample predicts, has 1."""
    logits = magnitude * (2 * F.one_hot(torch.arange(6) % 2, 3).to(dtype) - 1)
    value, gradient = compute_value_and_gradient(covlib.mcc_loss, logits)
    assert value.item() == pytest.approx(1 / 3)
    assert gradient.isfinite().all()


def test_masked_class_adds_a_constant():
    logits = make_logits(7, 3)
    torch.testing.assert_close(
        compute_value_and_gradient(
            lambda z: covlib.mcc_loss(F.pad(z, (0, 1), value=-torch.inf)), logits
        ),
        compute_value_and_gradient(lambda z: (3 * compute_reference_loss(z) + 1) / 4, logits),
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logit_gives_nan(value):
    logits = make_logits(7, 3)
    logits[2, 1] = value
    assert covlib.mcc_loss(logits).isnan()


def test_module_matches_function():
    logits = make_logits(7, 3)
    module = pickle.loads(pickle.dumps(covlib.MCCLoss(temperature=1)))
    assert module(logits) == covlib.mcc_loss(logits, temperature=1)
    assert covlib.MCCLoss()(logits) == covlib.mcc_loss(logits)
    assert repr(module) == "MCCLoss(temperature=1.0)"
    with pytest.raises(ValueError, match="temperature must be finite and positive; got 0"):
        covlib.MCCLoss(temperature=0)


def test_vmap_gives_one_value_per_domain():
    domains = make_logits(12, 3).view(2, 6, 3)
    expected = torch.stack([compute_reference_loss(logits) for logits in domains])
    torch.testing.assert_close(torch.vmap(covlib.mcc_loss)(domains), expected)


@pytest.mark.slow
def test_module_compiles_to_one_graph():
    compiled = torch.compile(covlib.MCCLoss(), backend="aot_eager", fullgraph=True)
    logits = make_logits(7, 3)
    torch.testing.assert_close(
        compute_value_and_gradient(compiled, logits),
        compute_value_and_gradient(compute_reference_loss, logits),
    )


@pytest.mark.parametrize(
    ("logits", "temperature", "error", "message"),
    [
        (torch.ones(4), 1, ValueError, r"shape \[samples, classes\]; got \(4,\)"),
        (torch.ones(4, 3, 2, 2), 1, ValueError, "movedim"),
        (torch.ones(1, 3), 1, ValueError, "at least 2 samples"),
        (torch.ones(4, 1), 1, ValueError, "at least 2 classes"),
        (torch.ones(4, 3).long(), 1, TypeError, "target_logits must have a real floating-point"),
        ([[1.0, 2.0]], 1, TypeError, "target_logits must be a tensor"),
        (torch.ones(4, 3), -1, ValueError, "temperature must be finite and positive"),
    ],
)
def test_invalid_argument_raises(logits, temperature, error, message):
    with pytest.raises(error, match=message):
        covlib.mcc_loss(logits, temperature=temperature)
