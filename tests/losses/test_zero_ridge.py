"""The transport losses at eps=0, on the inputs where singular covariances matter."""

import pytest
import torch
from cases import (
    TRANSPORT_LOSSES,
    assert_matches_reference,
    compute_relative_error,
    compute_value_and_gradient,
    for_wide_and_tall,
    get_loss,
    get_reference_loss,
    make_batches,
)

import covlib

pytestmark = pytest.mark.parametrize("name", TRANSPORT_LOSSES)


@pytest.fixture(params=["eigh", "matmul"])
def backend(request):
    with covlib.use_backend(request.param):
        yield


@pytest.mark.parametrize(
    "shape", [(2, 2, 1), (2, 9, 4), (30, 5, 9), (7, 7, 6), (9, 6, 11), (40, 48, 100)], ids=str
)
def test_loss_matches_reference_across_shapes(name, shape, backend):
    assert_matches_reference(name, *make_batches(*shape), eps=0)


@for_wide_and_tall
@pytest.mark.parametrize("case", ["repeated samples", "dead channels", "constant batch"])
def test_rank_deficient_batch_gets_the_reference_subgradient(name, shape, case, backend):
    x, y = make_batches(*shape)
    if case == "repeated samples":
        x, y[1] = x[torch.arange(len(x)) % 3], y[0]
    elif case == "dead channels":
        x[:, 0], x[:, 1], y[:, 1], y[:, 2] = 0, 0.1, 0, -7.3
    else:
        x[:] = 0.1
    assert_matches_reference(name, x, y, eps=0)


def test_subgradient_ignores_rounding_errors_of_large_repeated_samples(name, backend):
    x, y = (10 * batch[torch.arange(20) // 2] for batch in make_batches(10, 10, 100))
    assert_matches_reference(name, x, y, eps=0)


def test_nearly_repeated_samples_match_reference(name, backend):
    """Half of the singular values are near 1e-6, which `eigh` of the Gram matrix cannot resolve."""
    x, y, noise = torch.randn(3, 80, 96, generator=torch.Generator().manual_seed(0))
    assert_matches_reference(name, x[torch.arange(80) // 2] + 1e-5 * noise, y, eps=0)


@for_wide_and_tall
def test_equal_or_constant_batches_give_zero(name, shape, backend):
    x, _ = make_batches(*shape)
    for batch in x, torch.ones_like(x):
        value, gradient = compute_value_and_gradient(get_loss(name, eps=0), batch, batch.flip(0))
        assert value < 1e-12
        assert gradient.norm() < 1e-7


@for_wide_and_tall
@pytest.mark.parametrize("scale", [1e-50, 1e-9, 1e3])
def test_scaled_batches_match_reference(name, shape, scale, backend):
    x, y = (scale * batch for batch in make_batches(*shape, dtype=torch.float64))
    actual = compute_value_and_gradient(get_loss(name, eps=0), x, y)
    expected = compute_value_and_gradient(get_reference_loss(name, eps=0), x, y)
    assert max(map(compute_relative_error, actual, expected)) < 1e-5


@for_wide_and_tall
@pytest.mark.parametrize("scale", [1e8, 1e50])
def test_huge_repeated_samples_give_finite_results(name, shape, scale, backend):
    x, y = (scale * batch for batch in make_batches(*shape, dtype=torch.float64))
    x = x[torch.arange(len(x)) % 3]
    for other in y, x:
        value, gradient = compute_value_and_gradient(get_loss(name, eps=0, means=True), x, other)
        assert value.isfinite()
        assert gradient.isfinite().all()


@for_wide_and_tall
def test_non_finite_input_gives_nan(name, shape, backend):
    x, y = make_batches(*shape)
    x[1, 2] = torch.inf
    value, gradient = compute_value_and_gradient(get_loss(name, eps=0), x, y)
    assert value.isnan()
    assert gradient.isnan().all()


@pytest.mark.slow
@for_wide_and_tall
def test_loss_reads_no_value_on_the_meta_device(name, shape):
    x, y = make_batches(*shape, device="meta")
    assert compute_value_and_gradient(get_loss(name, eps=0, means=True), x, y)[1].is_meta


@pytest.mark.slow
def test_compiled_loss_follows_a_ridge_that_reaches_zero(name):
    x, y = make_batches(5, 7, 20)
    loss = get_loss(name)
    torch.compiler.reset()
    compiled = torch.compile(lambda eps: loss(x, y, eps=eps), backend="aot_eager", fullgraph=True)
    for eps in 0.1, 0.01, 0.0:
        assert compiled(eps) == loss(x, y, eps=eps)
