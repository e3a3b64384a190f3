"""The kernels on batched factors, which is how torch.vmap calls them."""

import pytest
import torch
from cases import make_batches

import covlib
from covlib.losses._autograd.factors import compute_batch_factor
from covlib.losses._kernels import affine_invariant, correlations, frobenius, quotient, transport

KERNELS_AND_OPTIONS = {
    "ridge_ot": (transport.ridge_ot, 0.1, 1e-4),
    "kl_uot": (transport.kl_uot, 0.1, 1e-4),
    "bures": (transport.bures, 1e-4),
    "unridged_ridge_ot": (transport.ridge_ot, 0.1, 0),
    "unridged_kl_uot": (transport.kl_uot, 0.1, 0),
    "unridged_bures": (transport.bures, 0),
    "airm": (affine_invariant.airm, 0.01),
    "correlation_airm": (correlations.correlation_airm, 0.01),
    "scale_quotient": (quotient.scale_quotient, 0.1, quotient.encode_steps(3)),
    "default_scale_quotient": (quotient.scale_quotient, 0.1, quotient.encode_steps(None)),
    "coral": (frobenius.coral,),
    "correlation": (frobenius.correlation,),
}


@pytest.fixture(params=["eigh", "matmul"])
def backend(request):
    with covlib.use_backend(request.param):
        yield


def run_kernel(name, x, y):
    """Return the value, and the gradients of both factors concatenated."""
    kernel_function, *options = KERNELS_AND_OPTIONS[name]
    value, backward = kernel_function(x, y, *options)
    return value, torch.cat(backward(), -2)


def make_diverse_factors(n, m, p):
    """Return a batch of six pairs of factors, each of which takes a different branch by itself."""
    pairs = [map(compute_batch_factor, make_batches(n, m, p, seed)) for seed in range(6)]
    x, y = map(torch.stack, zip(*pairs, strict=True))
    x[1], y[1] = 1e4 * x[1], 1e4 * y[1]  # The ridges exceed tau.
    x[2] = 0  # One constant batch.
    x[3] = y[3] = 0  # Two constant batches.
    x[4, :, :2] = y[4, :, 1:4] = 0  # A few dead channels.
    x[5, 1:3] = y[5, :, : p // 2] = 0  # Zero rows, and many dead channels.
    return x, y


@pytest.mark.parametrize("name", KERNELS_AND_OPTIONS)
@pytest.mark.parametrize("shape", [(5, 7, 24), (19, 14, 6)], ids=["wide", "tall"])
def test_batched_kernel_matches_unbatched_calls(name, shape, backend):
    x, y = make_diverse_factors(*shape)
    original_x, original_y = x.clone(), y.clone()
    values, gradients = run_kernel(name, x.unflatten(0, (2, 3)), y.unflatten(0, (2, 3)))
    assert values.shape == (2, 3)
    assert torch.equal(x, original_x)
    assert torch.equal(y, original_y)
    for value, gradient, *pair in zip(values.flatten(), gradients.flatten(0, 1), x, y, strict=True):
        expected_value, expected_gradient = run_kernel(name, *pair)
        assert value.item() == pytest.approx(expected_value.item(), rel=1e-6, abs=1e-20)
        assert (gradient - expected_gradient).norm() <= 1e-5 * expected_gradient.norm()
