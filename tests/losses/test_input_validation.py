"""Edge-case inputs, for which each loss must be correct, and invalid inputs, which must raise."""

import math
import subprocess
import sys
from itertools import product

import pytest
import torch
from cases import (
    SCALE_INVARIANT_LOSSES,
    SPECTRAL_LOSSES,
    TRANSPORT_LOSSES,
    assert_matches_reference,
    for_all_losses,
    for_covariance_losses,
    for_wide_and_tall,
    get_loss,
    make_batches,
)

import covlib
from covlib.lab.benchmarks.reference import compute_relative_error, compute_value_and_gradient


@for_all_losses
@pytest.mark.parametrize(
    "shape", [(2, 2, 1), (5, 3, 1), (2, 2, 2), (2, 2, 9), (2, 30, 9), (6, 4, 8)]
)
def test_smallest_and_unequal_shapes(name, shape, device):
    assert_matches_reference(name, *make_batches(*shape, device=device))


@for_all_losses
@for_wide_and_tall
def test_repeated_samples_and_non_contiguous_strides(name, shape, device):
    x, y = make_batches(*shape, device=device)
    x[2:4], y[1] = x[0], x[1]
    assert_matches_reference(name, x.T.contiguous().T, y.repeat_interleave(2, 1)[:, ::2])


@for_all_losses
@for_wide_and_tall
@pytest.mark.parametrize("repeated_eigenvalues", [False, True])
def test_equal_batches(name, shape, repeated_eigenvalues, device):
    x, y = make_batches(*shape, device=device)
    if repeated_eigenvalues:
        basis = torch.eye(shape[2], device=device)[: shape[0]]
        x = torch.cat([basis, -basis])
    value, gradient = compute_value_and_gradient(get_loss(name), x, x.clone())
    distinct_value, distinct_gradient = compute_value_and_gradient(get_loss(name), x, y)
    assert 0 <= value < 1e-9 * distinct_value
    assert gradient.norm() < 1e-6 * distinct_gradient.norm()


@for_all_losses
@for_wide_and_tall
def test_repeated_eigenvalues_that_differ_between_batches(name, shape, device):
    basis = torch.eye(shape[2], device=device)[: shape[0]]
    assert_matches_reference(
        name, torch.cat([basis, -basis]), 2 * torch.cat([basis, -basis, 0 * basis[:1]])
    )


@for_all_losses
@for_wide_and_tall
def test_zero_and_constant_features(name, shape, device):
    x, y = make_batches(*shape, device=device)
    x[:, 0], x[:, 1], y[:, 1], y[:, 2] = 0, 0.1, 0, -7.3
    assert_matches_reference(name, x, y)
    if name in SCALE_INVARIANT_LOSSES:
        grad_x, grad_y = compute_value_and_gradient(get_loss(name), x, y)[1].split(shape[:2])
        assert not grad_x[:, :2].any()
        assert not grad_y[:, 1:3].any()


@pytest.mark.parametrize("name", SCALE_INVARIANT_LOSSES)
def test_more_constant_features_than_samples(name, device):
    x, y = make_batches(5, 7, 60, device=device)
    x[:, :25], y[:, 20:40] = 0, 1
    assert_matches_reference(name, x, y)


def test_constant_features_keep_the_decomposition_small():
    x, y = (batch.repeat(1, 3000) for batch in make_batches(4, 5, 7))
    x[:, :15_000] = 0
    value, gradient = compute_value_and_gradient(get_loss("correlation_airm"), x, y)
    assert value > 14_990 * math.log(101) ** 2
    assert gradient.isfinite().all()


@for_covariance_losses
@for_wide_and_tall
def test_constant_batches(name, shape, device):
    x, y = make_batches(*shape, device=device)
    assert_matches_reference(name, torch.full_like(x, 0.1), y)
    assert_matches_reference(name, x, torch.zeros_like(y))
    value, gradient = compute_value_and_gradient(
        get_loss(name), torch.full_like(x, 0.1), torch.zeros_like(y)
    )
    assert value < 1e-20
    assert not gradient.any()


def test_mmd_of_constant_batches_is_zero_only_if_equal():
    ones = torch.ones(5, 3)
    value, gradient = compute_value_and_gradient(covlib.mmd_loss, 0.1 * ones, 0.1 * ones[:4])
    assert value < 1e-15
    assert not gradient.any()
    assert_matches_reference("mmd", 0.1 * ones, 0 * ones[:4])


@for_all_losses
@for_wide_and_tall
def test_large_mean(name, shape, device):
    x, y = make_batches(*shape, dtype=torch.float64, device=device)
    assert_matches_reference(name, x + 1e9, y - 1e7)
    assert_matches_reference(name, x.float() + 1e4, y.float())


@for_all_losses
@for_wide_and_tall
@pytest.mark.parametrize("scale", [1e-50, 1e50])
def test_extreme_scales_give_finite_results(name, shape, scale, device):
    x, y = make_batches(*shape, dtype=torch.float64, device=device)
    value, gradient = compute_value_and_gradient(get_loss(name), scale * x, scale * y)
    assert 0 < value < torch.inf
    assert gradient.isfinite().all()
    assert gradient.any()


@for_all_losses
@for_wide_and_tall
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_result_is_independent_of_autocast_and_matmul_precision(name, shape, dtype, device):
    x, y = (batch.requires_grad_() for batch in make_batches(*shape, dtype=dtype, device=device))
    expected, expected_gradient = compute_value_and_gradient(get_loss(name), x.double(), y.double())
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            value = get_loss(name)(x, y)
    finally:
        torch.set_float32_matmul_precision("highest")
    value.backward()
    assert value.dtype == torch.promote_types(dtype, torch.float32)
    assert value.shape == ()
    assert x.grad.dtype == dtype
    assert value.device == x.device
    assert compute_relative_error(value, expected) < 1e-6
    assert (
        compute_relative_error(torch.cat([x.grad, y.grad]), expected_gradient)
        < torch.finfo(dtype).eps + 1e-6
    )


def test_loss_scaling_prevents_float16_underflow():
    x, y = ((batch / 300).half().requires_grad_() for batch in make_batches(8, 8, 40))
    (2.0**24 * covlib.coral_loss(x, y)).backward()
    expected = compute_value_and_gradient(covlib.coral_loss, x.double(), y.double())[1][:8]
    assert expected.abs().max() < 1e-8
    assert compute_relative_error(x.grad, 2.0**24 * expected) < 1e-3


@for_all_losses
@for_wide_and_tall
def test_non_finite_input_gives_nan(name, shape, device):
    positions = [(0, 0), (0, 3), (1, -1)]
    for entry, (batch_index, row) in product([torch.nan, torch.inf, -torch.inf], positions):
        batches = make_batches(*shape, device=device)
        batches[batch_index][row, 2] = entry
        value, gradient = compute_value_and_gradient(get_loss(name), *batches)
        assert value.isnan(), (entry, batch_index, row)
        assert gradient.isnan().all(), (entry, batch_index, row)


@for_all_losses
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(1, 4), ValueError, r"\(1, 4\).*drop_last"),
        (torch.ones(3, 5), ValueError, r"\(3, 5\).*\(3, 4\)|\(3, 4\).*\(3, 5\)"),
        (torch.ones(3, 4, 2), ValueError, r"\(3, 4, 2\).*channel_dim=1"),
        (torch.ones(4), ValueError, r"\(4,\)"),
        (torch.ones(3, 0), ValueError, r"\(3, 0\)"),
        (torch.ones(3, 4).long(), TypeError, r"int64.*float\(\)"),
        (torch.ones(3, 4).cfloat(), TypeError, "complex64"),
        (torch.ones(3, 4).numpy(), TypeError, "ndarray.*as_tensor"),
        (torch.ones(3, 4, device="meta"), ValueError, "same device"),
    ],
)
def test_invalid_batch_raises(name, x, error, message):
    for batches in (x, torch.ones(3, 4)), (torch.ones(3, 4), x):
        with pytest.raises(error, match=message):
            get_loss(name)(*batches)


@pytest.mark.parametrize(
    ("name", "option"),
    [(name, "eps") for name in SPECTRAL_LOSSES]
    + [(name, option) for name in ("ridge_ot", "kl_uot") for option in ("kappa", "tau")],
)
@pytest.mark.parametrize("value", [0, -1.0, float("nan"), float("inf"), "0.1", True])
def test_invalid_option_raises(name, option, value):
    if value == 0 and option == "eps" and name in TRANSPORT_LOSSES:
        value = 1e-11  # These losses accept 0, but no ridge between 0 and the minimum.
    with pytest.raises((TypeError, ValueError), match=f"{option} must be .*; got '?{value}"):
        getattr(covlib, f"{name}_loss")(*make_batches(3, 3, 2), **{option: value})


def test_conflicting_options_and_invalid_steps_raise():
    with pytest.raises(ValueError, match="got kappa=1 and tau=2"):
        covlib.ridge_ot_loss(*make_batches(3, 3, 2), kappa=1, tau=2)
    for steps in -1, 1.5:
        with pytest.raises((TypeError, ValueError), match=f"steps must be .*; got {steps}"):
            covlib.scale_quotient_loss(*make_batches(3, 3, 2), steps=steps)


@pytest.mark.parametrize("name", SPECTRAL_LOSSES)
def test_oversized_decomposition_raises_before_allocation(name):
    expanded = torch.ones(1, 1).expand(10**6, 10**6)
    with pytest.raises(ValueError, match="limit is 8192"):
        get_loss(name)(expanded, expanded)


@for_covariance_losses
def test_few_samples_allow_features_above_the_size_limit(name):
    x, y = make_batches(4, 5, 7)
    wide_batches = [batch.repeat(1, 3000) for batch in (x, y)]
    if name == "scale_quotient":  # It has one scale per feature, so it decomposes p x p.
        with pytest.raises(ValueError, match="21000 x 21000"):
            get_loss(name)(*wide_batches)
        return
    value, gradient = compute_value_and_gradient(get_loss(name), *wide_batches)
    assert value > 0
    assert compute_relative_error(gradient[:, -7:], gradient[:, :7]) < 1e-5
    if name in ("frobenius", "correlation"):
        assert compute_relative_error(value, 3000**2 * get_loss(name)(x, y)) < 1e-6


@pytest.mark.compile
@pytest.mark.slow
def test_every_module_compiles_to_one_graph(device):
    torch.compiler.reset()
    names = [name for name in covlib.__all__ if name.endswith("Loss") and name != "MCCLoss"]
    modules = [getattr(covlib, name)() for name in names]

    def sum_log_losses(x, y):
        return torch.stack([module(x.tanh(), y) for module in modules]).log().sum()

    compiled = torch.compile(sum_log_losses, backend="aot_eager", fullgraph=True)
    for shape in (5, 7, 20), (9, 8, 4):
        x, y = make_batches(*shape, device=device)
        torch.testing.assert_close(
            *(compute_value_and_gradient(function, x, y) for function in (compiled, sum_log_losses))
        )


@for_all_losses
@for_wide_and_tall
def test_gradient_on_one_batch_or_none(name, shape, device):
    x, y = make_batches(*shape, device=device)
    value, gradient = compute_value_and_gradient(get_loss(name), x, y)
    original_x = x.clone()
    get_loss(name)(x, y.requires_grad_()).backward()
    assert x.grad is None
    assert torch.equal(x, original_x)
    torch.testing.assert_close(y.grad, gradient[len(x) :].float())
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            result = get_loss(name)(x, y)
        assert not result.requires_grad
        assert compute_relative_error(result, value) < 1e-7


@for_covariance_losses
def test_second_derivative_raises(name):
    x, y = make_batches(6, 6, 4)
    value = get_loss(name)(x.requires_grad_(), y)
    (gradient,) = torch.autograd.grad(value, x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (value + gradient.square().sum()).backward()


@for_all_losses
@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no Apple GPU")
def test_mps_matches_cpu(name):
    x, y = make_batches(5, 7, 20)
    value = get_loss(name)(mps_x := x.to("mps").requires_grad_(), y.to("mps"))
    value.backward()
    assert value.device.type == mps_x.grad.device.type == "mps"
    torch.testing.assert_close(value.cpu(), get_loss(name)(x, y))


@pytest.mark.slow
def test_losses_import_only_torch_without_dynamo():
    script = (
        "import sys, torch; initial = set(sys.modules); from covlib import *; "
        "print(*sys.modules.keys() - initial)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names <= {"covlib", "torch"}
    assert "torch._dynamo" not in loaded
