"""Loss configurations, input batches and assertions that the loss tests share."""

from functools import partial

import pytest
import torch

import covlib
from covlib.lab.benchmarks import reference
from covlib.lab.benchmarks.reference import compute_relative_error, compute_value_and_gradient

#: The hyperparameters with which each covariance loss is tested.
LOSS_OPTIONS = {
    "ridge_ot": {"kappa": 0.01},
    "kl_uot": {"kappa": 0.01},
    "bures": {},
    "airm": {"eps": 0.01},
    "correlation_airm": {"eps": 0.01},
    "scale_quotient": {"eps": 0.1},
    "frobenius": {},
    "coral": {},
    "correlation": {},
}
ALL_LOSSES = [*LOSS_OPTIONS, "mmd"]
#: The losses that need an eigendecomposition.
SPECTRAL_LOSSES = ["ridge_ot", "kl_uot", "bures", "airm", "correlation_airm", "scale_quotient"]
#: The losses that accept `eps=0`.
TRANSPORT_LOSSES = ["ridge_ot", "kl_uot", "bures"]
#: The losses that are invariant to the scale of each channel.
SCALE_INVARIANT_LOSSES = ["correlation_airm", "scale_quotient", "correlation"]
#: The losses that accept `means=True`.
LOSSES_WITH_MEANS = ["ridge_ot", "kl_uot", "bures", "airm", "frobenius", "coral"]

for_all_losses = pytest.mark.parametrize("name", ALL_LOSSES)
for_covariance_losses = pytest.mark.parametrize("name", LOSS_OPTIONS)
#: Shapes are (n, m, p). Wide batches have n + m < p, and take the low-rank path.
for_wide_and_tall = pytest.mark.parametrize(
    "shape", [(5, 7, 20), (19, 14, 6)], ids=["wide", "tall"]
)

use_matmul_backend = partial(covlib.use_backend, "matmul")


def get_loss(name, **options):
    """Return covlib's loss with its test options.

    The quotient runs to convergence, so that it can be compared with the reference at the same
    tolerance as the other losses. Pass `steps=None` for its default solver.
    """
    solver_options = {"steps": 50} if name == "scale_quotient" else {}
    options = LOSS_OPTIONS.get(name, {}) | solver_options | options
    return partial(getattr(covlib, f"{name}_loss"), **options)


def get_reference_loss(name, **options):
    """Return the dense float64 reference implementation, with the options of `get_loss`."""
    return partial(getattr(reference, f"{name}_loss"), **LOSS_OPTIONS.get(name, {}) | options)


def make_batches(n, m, p, seed=0, dtype=torch.float32, device="cpu"):
    """Return batches of shapes [n, p] and [m, p], with different, decaying spectra."""
    generator = torch.Generator().manual_seed(seed)

    def make_batch(sample_count):
        mixing = torch.randn(p, p, generator=generator) / torch.arange(1, p + 1)[:, None]
        return (torch.randn(sample_count, p, generator=generator) @ mixing).to(device, dtype)

    return make_batch(n), make_batch(m)


def assert_matches_reference(name, x, y, tolerance=1e-5, **options):
    """Assert that the value and gradient match the reference. For the quotient, check both solvers."""
    actual = compute_value_and_gradient(get_loss(name, **options), x, y)
    expected = compute_value_and_gradient(
        get_reference_loss(name, **options), x.double(), y.double()
    )
    _assert_results_close(actual, expected, x, tolerance)
    if name == "scale_quotient":
        assert_default_solver_is_accurate(x, y, expected[0], **LOSS_OPTIONS[name] | options)


def assert_default_solver_is_accurate(x, y, minimum, eps):
    """Assert that the quotient's default solver stops within 1e-4 (relative) of `minimum`.

    It stops early, so its value and gradient must match the reference at the scales that it found.
    """
    actual = compute_value_and_gradient(partial(covlib.scale_quotient_loss, eps=eps), x, y)
    assert actual[0] <= minimum * (1 + 1e-4) + 1e-12
    scales = covlib.solve_scale_quotient(x, y, eps=eps).scales.to(x.device)

    def compute_distance_at_scales(x, y):
        scaled_correlation = reference.compute_correlation(y, eps) * scales.outer(scales)
        return reference.compute_squared_airm(
            reference.compute_correlation(x, eps), scaled_correlation
        )

    expected = compute_value_and_gradient(compute_distance_at_scales, x.double(), y.double())
    _assert_results_close(actual, expected, x, tolerance=1e-5)


def _assert_results_close(actual, expected, x, tolerance):
    """Compare two (value, gradient) pairs, by absolute error if the expected ones are zero."""
    (value, gradient), (expected_value, expected_gradient) = actual, expected
    if expected_value < 1e-12 and expected_gradient.norm() < 1e-9:
        assert value < 1e-9
        assert gradient.norm() < 1e-7
        return
    assert compute_relative_error(value, expected_value) < tolerance
    absolute_tolerance = 1e-9 * expected_value / x.double().norm()
    gradient_error = (gradient - expected_gradient).norm()
    assert gradient_error < tolerance * expected_gradient.norm() + absolute_tolerance
