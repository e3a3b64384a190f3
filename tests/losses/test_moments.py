"""`Moments` and `RunningMoments`: their estimates, their use in a loss, and invalid arguments."""

import copy
import pickle
from functools import partial

import pytest
import torch
from cases import (
    compute_relative_error,
    for_covariance_losses,
    for_wide_and_tall,
    get_loss,
    make_batches,
    use_matmul_backend,
)
from safetensors.torch import load, save

import covlib
from covlib import Moments, RunningMoments
from covlib.losses._autograd.factors import build_factor


def compute_value_and_x_gradient(loss, x, y):
    """Return the value of `loss` and its gradient on `x`."""
    x = x.detach().requires_grad_()
    value = loss(x, y)
    return value.detach(), *torch.autograd.grad(value, x)


@for_covariance_losses
@for_wide_and_tall
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_moments_give_the_same_loss_as_their_batch(name, shape, dtype, device):
    """On the wide shape the covariance is singular, and in float32 its rounding makes it indefinite."""
    x, y = make_batches(*shape, device=device)
    y[:, 1] = 3
    stored = Moments(y.mean(0), y.double().T.cov().to(dtype))
    expected = compute_value_and_x_gradient(get_loss(name), x, y)
    for loss in get_loss(name), lambda x, y: get_loss(name)(y, x):
        actual = compute_value_and_x_gradient(loss, x, stored)
        assert actual[0].dtype == torch.float32
        assert max(map(compute_relative_error, actual, expected)) < 1e-5
    assert compute_relative_error(get_loss(name)(Moments.of(x), stored), expected[0]) < 1e-5


@pytest.mark.parametrize("case", ["distinct", "repeated", "weighted", "constant"])
def test_moments_of_a_small_batch_keep_its_low_rank(case):
    x, y = torch.randn(2, 12, 400, generator=torch.Generator().manual_seed(0)).double()
    y *= torch.logspace(-6, 0, 400)
    y[:, 7] = 3
    distinct_count = {"repeated": 4, "constant": 1}.get(case, 12)
    y = y[torch.arange(12) % distinct_count]
    weights = torch.logspace(-3, 0, 12) if case == "weighted" else None
    moments = Moments(torch.zeros(400), torch.eye(400))
    moments.load_state_dict(Moments.of(y, weights).state_dict())
    assert len(build_factor(moments.as_loss_input()).matrix) == max(distinct_count - 1, 1)
    for loss in get_loss("ridge_ot"), get_loss("bures", eps=0), get_loss("correlation"):
        actual = compute_value_and_x_gradient(loss, x, moments)
        expected = compute_value_and_x_gradient(partial(loss, y_weights=weights), x, y)
        assert max(map(compute_relative_error, actual, expected)) < 1e-6


def test_moments_with_few_effective_samples_and_high_rank_are_not_truncated():
    x, y = torch.randn(2, 200, 400, generator=torch.Generator().manual_seed(0)).double()
    weights = torch.full((200,), 1e-3).index_fill(0, torch.arange(5), 1)
    actual = covlib.coral_loss(x, Moments.of(y, weights))
    assert compute_relative_error(actual, covlib.coral_loss(x, y, y_weights=weights)) < 1e-9


def test_moments_of_batch_match_torch_cov():
    x = make_batches(9, 2, 4, dtype=torch.float64)[0].requires_grad_()
    weights = torch.arange(9.0).double()
    moments = Moments.of(x, weights)
    torch.testing.assert_close(moments.covariance, x.T.cov(aweights=weights))
    torch.testing.assert_close(moments.mean, weights @ x / weights.sum())
    assert not moments.covariance.requires_grad


@pytest.mark.parametrize("momentum", [None, 0.3, 1])
def test_running_moments_match_weighted_covariance_of_all_samples(momentum, device):
    samples = make_batches(20, 2, 4, dtype=torch.float64, device=device)[0] + 1e6
    samples[:, 2] = 0.1
    batch_weights = torch.linspace(0.1, 2, 20, device=device).double()
    running_moments, weights = RunningMoments(4, momentum).to(device), batch_weights.clone()
    for start, end in (0, 1), (1, 8), (8, 9), (9, 20):
        running_moments.update(samples[start:end], batch_weights[start:end])
        weights[:start] *= 1 - (momentum or 0)
    torch.testing.assert_close(running_moments.covariance, samples.T.cov(aweights=weights))
    torch.testing.assert_close(running_moments.mean, weights @ samples / weights.sum())
    assert not running_moments.covariance[2].any()


def test_empty_or_non_finite_batch_leaves_moments_unchanged():
    x, y = make_batches(6, 6, 3)
    running_moments = RunningMoments(3, 0.5).update(x)
    initial_loss = covlib.bures_loss(y, running_moments, means=True)
    running_moments.update(x[:0]).update(x, torch.zeros(6))
    with pytest.warns(match="skipped a batch that contains NaN or infinity"):
        running_moments.update(x.index_fill(0, torch.tensor(2), torch.inf))
    assert covlib.bures_loss(y, running_moments, means=True) == initial_loss > 0


def test_moments_of_fewer_than_two_samples():
    x, running_moments = make_batches(6, 6, 3)[0], RunningMoments(3)
    with pytest.raises(ValueError, match="y is a RunningMoments that has seen no batch"):
        covlib.coral_loss(x, running_moments)
    with use_matmul_backend():
        assert covlib.coral_loss(x, running_moments).isnan()
    for small_moments in (
        running_moments.update(x[:1]),
        Moments.of(x, torch.arange(6) == 2),
        Moments.of(x, x[:, 0] > 99),
    ):
        value, gradient = compute_value_and_x_gradient(covlib.bures_loss, x, small_moments)
        assert value == 0
        assert not gradient.any()
    assert covlib.bures_loss(x, running_moments.update(x[1:2])) > 0


@pytest.mark.parametrize("backend", ["eigh", "matmul"])
def test_uninitialized_moments_take_precedence_over_a_fully_masked_batch(backend):
    x, mask = make_batches(6, 6, 3)[0], torch.zeros(6, dtype=torch.bool)
    with covlib.use_backend(backend):
        if backend == "matmul":
            assert covlib.bures_loss(x, RunningMoments(3), x_weights=mask).isnan()
        else:
            with pytest.raises(ValueError, match="has seen no batch"):
                covlib.bures_loss(x, RunningMoments(3), x_weights=mask)


@pytest.mark.slow
def test_update_before_backward_in_eager_and_compiled_mode():
    def run_step(running_moments, x):
        value = covlib.coral_loss(x, running_moments)
        running_moments.update(x)
        return value

    x, y = make_batches(6, 6, 3)
    torch.compiler.reset()
    for function in run_step, torch.compile(run_step, backend="aot_eager", fullgraph=True):
        running_moments = RunningMoments(3).update(y)
        actual = compute_value_and_x_gradient(
            lambda x, running_moments, function=function: function(running_moments, x),
            x,
            running_moments,
        )
        torch.testing.assert_close(actual, compute_value_and_x_gradient(covlib.coral_loss, x, y))
        torch.testing.assert_close(running_moments.covariance, torch.cat([x, y]).double().T.cov())


@pytest.mark.slow
def test_constructor_under_vmap_and_compile():
    def loss(x, mean, covariance):
        return covlib.bures_loss(x, Moments(mean, covariance), means=True)

    x, y = (batch.view(2, 4, 6) for batch in make_batches(8, 8, 6))
    statistics = y.mean(1), torch.stack([batch.T.cov() for batch in y])
    expected = torch.vmap(covlib.BuresLoss(means=True))(x, y)
    torch.compiler.reset()
    for function in (
        torch.vmap(loss),
        torch.compile(torch.vmap(loss), backend="aot_eager", fullgraph=True),
    ):
        assert compute_relative_error(function(x, *statistics), expected) < 1e-5


def test_moments_are_saved_copied_and_moved_with_a_model():
    def build_model(source):
        return torch.nn.ModuleDict({"source": source, "target": RunningMoments(9, 0.1)})

    def compute_losses(model):
        return torch.stack(
            [covlib.bures_loss(x, moments, means=True) for moments in model.values()]
        )

    x, y = make_batches(5, 6, 9)
    first, second = build_model(Moments.of(y)), build_model(Moments(torch.zeros(9), torch.eye(9)))
    first.target.update(y)
    second.load_state_dict(load(save(first.state_dict())))
    for model in first, second:
        model.target.update(2 * x)
    for equivalent_model in (
        second,
        pickle.loads(pickle.dumps(first)),
        copy.deepcopy(first).bfloat16().float(),
    ):
        assert torch.equal(compute_losses(equivalent_model), compute_losses(first))
    second.load_state_dict({key: value.float() for key, value in first.state_dict().items()})
    assert compute_relative_error(compute_losses(second), compute_losses(first)) < 1e-5
    moved = first.to("meta", torch.float16).source.covariance
    assert moved.is_meta
    assert moved.dtype == torch.float64


X, EYE = make_batches(6, 6, 3)[0], torch.eye(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Moments(X.mean(0), X), r"got \(3,\) and \(6, 3\).*Moments.of"),
        (lambda: Moments(X[0], X[:3]), "must be symmetric"),
        (lambda: Moments(X[0], 1 - EYE), "must be positive semi-definite"),
        (lambda: Moments(X[0], -EYE), "must be positive semi-definite"),
        (lambda: Moments(X[0], EYE / 0), "covariance must be finite"),
        (lambda: Moments(X[0].numpy(), EYE), "mean must be a tensor; got ndarray"),
        (lambda: covlib.coral_loss(X, (X[0], EYE)), "y must be .*covlib.Moments.*got a tuple"),
        (lambda: Moments.of(X[:1]), "at least 2 samples"),
        (lambda: Moments.of(X, -X[:, 0].abs()), "weights must be non-negative; got -"),
        (lambda: Moments.of(torch.ones(2, 9000)), "limit is 8192"),
        (lambda: RunningMoments(3, 2), "momentum must be at most 1.*got 2"),
        (lambda: RunningMoments(4).update(X), "batch must have 4 features.*got 3"),
        (lambda: covlib.coral_loss(X[:, :2], Moments.of(X)), "same number of features"),
        (lambda: covlib.coral_loss(X, Moments.of(X), debias=True), "debias must be False when y"),
        (lambda: covlib.coral_loss(X, Moments.of(X), y_weights=X[:, 0]), "y_weights must be None"),
        (
            lambda: covlib.coral_loss(X, X.T.cov()),
            r"y appears to be a covariance.*Moments\(mean, y\).*covlib.pairwise_distances",
        ),
        (lambda: covlib.bures_loss(X.T.cov().half(), EYE), "x appears to be a covariance"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_square_batches_of_samples_are_accepted():
    for samples in EYE, torch.ones(3, 3), X[:3], X[:3].relu() * EYE:
        assert covlib.coral_loss(samples, X) > 0
    covariance = X.T.cov()
    expected = (covariance.T.cov() - covariance).square().sum()
    torch.testing.assert_close(covlib.frobenius_loss(covariance, X, channel_dim=1), expected)
