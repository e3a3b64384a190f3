"""Symmetry, non-negativity, invariances and limits, on shapes that Hypothesis generates."""

import pytest
import torch
from cases import (
    LOSS_OPTIONS,
    SCALE_INVARIANT_LOSSES,
    assert_matches_reference,
    for_covariance_losses,
    get_loss,
    make_batches,
)
from hypothesis import given
from hypothesis import strategies as st

import covlib


def batch_pairs(sample_range=(2, 12), width_range=(1, 16)):
    """Return a strategy for pairs of float64 batches, with sizes in the inclusive ranges."""
    sample_counts, widths = st.integers(*sample_range), st.integers(*width_range)
    seeds = st.integers(0, 1000)
    return st.builds(
        make_batches, sample_counts, sample_counts, widths, seeds, st.just(torch.float64)
    )


def assert_close(actual, expected, tolerance=1e-7):
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance, abs=1e-10)


def make_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


@for_covariance_losses
@given(batch_pairs(sample_range=(3, 12)))
def test_loss_matches_reference(name, pair):
    assert_matches_reference(name, *pair)


@for_covariance_losses
@given(batch_pairs(sample_range=(3, 12)))
def test_loss_is_symmetric_and_non_negative(name, pair):
    x, y = pair
    loss = get_loss(name)
    value = loss(x, y)
    assert value >= 0
    assert_close(value, loss(y, x))


@for_covariance_losses
@given(batch_pairs())
def test_loss_is_invariant_to_means_and_permutations(name, pair):
    x, y = pair
    loss = get_loss(name)
    assert_close(loss((x + 5).flip(0, 1), (y - make_noise(y.shape[1])).flip(1)), loss(x, y))


@pytest.mark.parametrize(
    "name", [name for name in LOSS_OPTIONS if name not in SCALE_INVARIANT_LOSSES]
)
@given(batch_pairs())
def test_loss_is_invariant_to_common_rotation(name, pair):
    x, y = pair
    loss = get_loss(name)
    rotation = torch.linalg.qr(make_noise(x.shape[1], x.shape[1])).Q
    assert_close(loss(x @ rotation, y @ rotation), loss(x, y))


@pytest.mark.parametrize("name", SCALE_INVARIANT_LOSSES)
@given(batch_pairs())
def test_loss_is_invariant_to_channel_scales(name, pair):
    x, y = pair
    loss = get_loss(name)
    scales_x, scales_y = (6 * make_noise(2, x.shape[1]).tanh()).exp()
    assert_close(loss(x * scales_x, y * scales_y), loss(x, y))


@pytest.mark.parametrize(("name", "degree"), [("airm", 0), ("bures", 2), ("frobenius", 4)])
@given(batch_pairs())
def test_loss_is_homogeneous(name, degree, pair):
    x, y = pair
    loss = get_loss(name)
    assert_close(loss(3 * x, 3 * y), 3**degree * loss(x, y))


@given(batch_pairs(sample_range=(20, 30), width_range=(1, 4)))
def test_airm_with_tiny_ridge_is_invariant_to_common_linear_map(pair):
    x, y = pair
    loss = get_loss("airm", eps=1e-10)
    mixing = make_noise(x.shape[1], x.shape[1]) + 3 * torch.eye(x.shape[1])
    assert_close(loss(x @ mixing, y @ mixing), loss(x, y), 1e-4)


@pytest.mark.parametrize("loss", [covlib.ridge_ot_loss, covlib.kl_uot_loss])
@given(batch_pairs())
def test_large_tau_gives_bures_and_kappa_sets_tau(loss, pair):
    x, y = pair
    p = x.shape[1]
    assert_close(1e10 * p * loss(x, y, tau=1e10), covlib.bures_loss(x, y), 1e-6)
    assert_close(loss(x, y, kappa=0.3), loss(x, y, tau=0.3 * p))


@given(batch_pairs(sample_range=(20, 30), width_range=(1, 4)))
def test_small_tau_gives_zero_ridge_ot_and_stein_kl_uot(pair):
    x, y = pair
    assert covlib.ridge_ot_loss(x, y, tau=1e-14) < 1e-6 * covlib.ridge_ot_loss(x, y, tau=1)
    a, b = (torch.atleast_2d(batch.T.cov()) for batch in pair)
    stein_divergence = ((a + b) / 2).logdet() - (a.logdet() + b.logdet()) / 2
    actual = x.shape[1] * covlib.kl_uot_loss(x, y, tau=1e-14, eps=1e-10)
    assert_close(actual, stein_divergence, 1e-4)


@given(batch_pairs())
def test_coral_is_rescaled_frobenius(pair):
    x, y = pair
    assert_close(4 * x.shape[1] ** 2 * covlib.coral_loss(x, y), covlib.frobenius_loss(x, y))
