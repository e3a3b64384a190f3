"""The scale quotient's inner solver: its convergence, its step limit and its default tolerance."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from cases import assert_default_solver_is_accurate, make_batches
from definitions import compute_expected_loss

import covlib
from covlib.lab.benchmarks import reference
from covlib.lab.benchmarks.reference import compute_relative_error, compute_value_and_gradient


def make_noise(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


def make_collinear_batches(n, p):
    """Return batches like an untrained network's features, which make the objective non-convex."""
    x, y = make_batches(n, n, p)
    return x + 8 * x[:, :1], y + 8 * y[:, 1:2]


def make_batches_with_two_minima():
    """Return batches whose objective has two local minima at eps = 0.003."""
    x = [[0.798, -0.9907, -0.5086, 0.665], [-0.6027, -0.1359, 0.861, 0.7468]]
    y = [[-0.6316, 0.5198, -0.9989, -1.0], [-0.7753, 0.8543, -0.0459, 0.0045]]
    return [torch.cat([batch, -batch]) for batch in torch.tensor([x, y], dtype=torch.float64)]


PAIRS = {
    "wide": make_batches(16, 20, 64),
    "square": make_batches(48, 48, 48),
    "tall": make_batches(200, 200, 24),
    "collinear": make_collinear_batches(24, 48),
    "white": tuple(make_noise(2, 32, 64, dtype=torch.float32)),
}
for_all_pairs = pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)


@pytest.mark.slow
@for_all_pairs
@pytest.mark.parametrize("eps", [0.003, 0.01, 0.1, 1, 3])
def test_default_solver_stops_near_minimum(pair, eps, device):
    x, y = (batch.to(device) for batch in pair)
    minimum = reference.scale_quotient_loss(x.double(), y.double(), eps)
    assert -1e-6 < covlib.scale_quotient_loss(x, y, eps=eps) / minimum - 1 < 1e-4
    assert_default_solver_is_accurate(x, y, minimum, eps)


@pytest.mark.parametrize("backend", ["eigh", "matmul"])
@pytest.mark.parametrize(
    "options",
    [
        {"x_weights": torch.linspace(0, 1, 16), "y_weights": torch.arange(16) % 5 > 0},
        {"channel_dim": 1},
        {"debias": True},
    ],
    ids=["weights", "channel_dim", "debias"],
)
def test_default_solver_with_shared_options(options, backend):
    x, y = make_batches(16, 16, 6)
    if "channel_dim" in options:
        x, y = (batch.unflatten(0, (2, -1)).mT for batch in (x, y))
    expected = compute_value_and_gradient(
        partial(compute_expected_loss, "scale_quotient", **options), x, y
    )
    with covlib.use_backend(backend), torch.autocast("cpu", torch.bfloat16):
        actual = compute_value_and_gradient(
            partial(covlib.scale_quotient_loss, eps=0.1, **options), x, y
        )
    assert compute_relative_error(actual[0], expected[0]) < 1e-4
    assert (
        compute_relative_error(actual[1], expected[1]) < 1e-2
    )  # The square root of the value's tolerance.


@pytest.mark.parametrize("backend", ["eigh", "matmul"])
@pytest.mark.parametrize("eps", [0.003, 1])
def test_default_solver_isolates_non_finite_and_constant_items(eps, backend):
    x, y = (batch.view(3, 6, 4) for batch in make_batches(18, 18, 4))
    x[1, 2, 0] = torch.nan
    x[2] = y[2] = 1
    loss = partial(covlib.scale_quotient_loss, eps=eps)
    with covlib.use_backend(backend):
        actual = torch.vmap(loss)(x, y)
        expected = torch.tensor([loss(x[0], y[0]), torch.nan, 0])
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.slow
@for_all_pairs
@pytest.mark.parametrize("eps", [1e-4, 0.01, 0.1, 1])
def test_value_decreases_monotonically_with_steps(pair, eps, device):
    x, y = (batch.to(device).double() for batch in pair)
    values = [covlib.scale_quotient_loss(x, y, eps=eps, steps=steps).item() for steps in range(7)]
    assert all(later <= earlier for earlier, later in pairwise(values))
    assert values[-1] < values[0]
    assert values[0] == pytest.approx(covlib.correlation_airm_loss(x, y, eps=eps).item())


@for_all_pairs
@pytest.mark.parametrize("eps", [0.01, 0.1, 1])
@pytest.mark.parametrize("steps", [None, 1])
def test_value_is_invariant_to_extreme_channel_scales(pair, eps, steps, device):
    x, y = (batch.to(device) for batch in pair)
    scales = torch.linspace(-6, 6, x.shape[1], device=device).exp()
    loss = partial(covlib.scale_quotient_loss, eps=eps, steps=steps)
    assert abs(loss(x / scales, y * scales) / loss(x, y) - 1) < 1e-6


@pytest.mark.slow
@for_all_pairs
def test_random_initializations_find_no_lower_minimum(pair):
    x, y = (batch.double() for batch in pair)
    minimum = covlib.scale_quotient_loss(x, y, eps=0.1, steps=50)
    for log_scales in make_noise(3, x.shape[1], dtype=torch.float32).double():
        assert minimum <= reference.scale_quotient_loss(x, y, 0.1, log_scales) * (1 + 1e-9)


@pytest.mark.parametrize("steps", [None, 50])
def test_solver_converges_quickly_despite_negative_curvature(steps):
    x, y = make_batches_with_two_minima()
    solution = covlib.solve_scale_quotient(x, y, eps=0.003, steps=steps)
    swapped_solution = covlib.solve_scale_quotient(y, x, eps=0.003, steps=steps)
    for result in solution, swapped_solution:
        assert result.converged
        assert len(result.values) < 12
    minimum = solution.values[-1]
    assert minimum == pytest.approx(swapped_solution.values[-1], rel=1e-6)
    nearest_minimum = reference.scale_quotient_loss(x, y, 0.003, solution.scales.log())
    assert minimum == pytest.approx(nearest_minimum.item(), rel=1e-6)
    assert minimum == pytest.approx(96.282, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "steps"), [("eigh", 30), ("matmul", 14)])
@pytest.mark.parametrize("eps", [0.001, 0.003, 0.03, 0.1])
def test_many_steps_never_end_above_default_solver(eps, backend, steps):
    x, y = make_noise(2, 100, 3, 4)
    loss = torch.vmap(partial(covlib.scale_quotient_loss, eps=eps))
    with covlib.use_backend(backend):
        assert (loss(x, y, steps=steps) <= loss(x, y) * (1 + 1e-9)).all()


@pytest.mark.parametrize("eps", [pytest.param(1e-10, marks=pytest.mark.slow), 0.003])
def test_small_ridge_never_ends_above_correlation_airm(eps):
    x, y = make_noise(2, 40, 4, 4)[..., :3, :]
    y[0] = x[0]
    values = torch.vmap(partial(covlib.scale_quotient_loss, eps=eps))(x, y)
    upper_bounds = torch.vmap(partial(covlib.correlation_airm_loss, eps=eps))(x, y)
    assert (values <= upper_bounds * (1 + 1e-5) + 1e-9).all()
    assert values.mean() < upper_bounds.mean()


@pytest.mark.parametrize("eps", [0.003, 0.1, 1])
def test_batch_items_stop_independently(eps):
    batch, _ = make_batches(12, 12, 16, seed=1)
    pairs = [make_batches(12, 12, 16), make_collinear_batches(12, 16), (batch, batch)]
    x, y = (torch.stack(batches).double() for batches in zip(*pairs, strict=True))
    loss = partial(covlib.scale_quotient_loss, eps=eps)
    actual = compute_value_and_gradient(lambda x, y: torch.vmap(loss)(x, y).sum(), x, y)
    expected = compute_value_and_gradient(lambda x, y: sum(map(loss, x, y)), x, y)
    assert max(map(compute_relative_error, actual, expected)) < 1e-5


def test_default_solver_converges_with_reduced_matmul_precision():
    x, y = PAIRS["collinear"]
    expected = covlib.scale_quotient_loss(x, y, eps=0.003, steps=50)
    torch.set_float32_matmul_precision("medium")
    try:
        actual = covlib.scale_quotient_loss(x, y, eps=0.003)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)


def test_solution_reports_scales_and_convergence():
    x, y = (batch.double() for batch in PAIRS["wide"])
    solution = covlib.solve_scale_quotient(x, y, eps=0.1, steps=50)
    scaled_correlation = reference.compute_correlation(y, 0.1) * solution.scales.outer(
        solution.scales
    )
    expected = reference.compute_squared_airm(
        reference.compute_correlation(x, 0.1), scaled_correlation
    )
    assert solution.converged
    assert solution.values[-1] == pytest.approx(expected.item())

    one_step_solution = covlib.solve_scale_quotient(x, y, eps=0.1, steps=1)
    assert not one_step_solution.converged
    assert one_step_solution.values == pytest.approx(solution.values[:2], rel=1e-4)
    assert not covlib.solve_scale_quotient(x * torch.nan, y).converged


def test_plain_quotient_is_not_scale_invariant():
    x, y = (batch.double() for batch in PAIRS["tall"])
    scales = torch.linspace(-3, 3, x.shape[1]).exp()
    loss = covlib.plain.scale_quotient_loss
    assert loss(x, y * scales) > 1.5 * loss(x, y)


@pytest.mark.parametrize("steps", [0, 3])
def test_plain_quotient_rejects_negative_step_size(steps):
    with pytest.raises(ValueError, match="step_size"):
        covlib.plain.scale_quotient_loss(*PAIRS["tall"], steps=steps, step_size=-1)
