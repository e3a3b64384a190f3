"""Metrics on inputs for which their values are known."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from covlib.lab.training import metrics, models, tasks


@pytest.fixture(scope="module")
def white_noise():
    return torch.randn(6400, 10, generator=torch.Generator().manual_seed(0)).double()


def test_effective_rank(white_noise):
    assert metrics.compute_effective_rank(white_noise) == pytest.approx(10, rel=0.01)
    assert metrics.compute_effective_rank(white_noise[:, :1].repeat(1, 10)) == pytest.approx(1)


def test_discrepancy(white_noise):
    assert metrics.compute_discrepancy(white_noise, 2 * white_noise) == pytest.approx(6 / 5)


def test_minibatch_variance(white_noise):
    """For white noise, E‖S - I‖² = p(p + 1) / (n - 1)."""
    actual = metrics.compute_minibatch_variance(3 * white_noise, 64)
    assert actual == pytest.approx((81 * 110 / 63, 11 / 63), rel=0.07)


def test_spike_rate_and_height():
    series = torch.ones(105).index_fill(0, torch.tensor([30, 70]), 3)
    assert metrics.measure_spikes(series) == (0.02, 3)


def test_adabn_reestimates_the_statistics_on_a_copy():
    layer, features = nn.BatchNorm1d(3).eval(), 5 + 2 * torch.randn(400, 3)
    adapted = metrics.apply_adabn(layer, iter(features.chunk(2)))
    expected = F.batch_norm(features, None, None, training=True)
    torch.testing.assert_close(adapted(features), expected, atol=0.02, rtol=0.02)
    assert not adapted.training
    assert not layer.running_mean.any()


def test_each_evaluation_uses_its_batch_norm_statistics():
    """The network predicts the true class, 1, exactly for the inputs above BatchNorm's mean."""
    inputs, labels = torch.arange(10.0)[:, None].repeat(1, 2), torch.ones(10, dtype=torch.long)
    body, head = nn.BatchNorm1d(2), nn.Linear(2, 2, bias=False)
    body.running_mean.fill_(0.5)
    head.weight.data = torch.tensor([[-1.0, -1.0], [1.0, 1.0]])
    task = tasks.Task(
        batches=iter([]),
        loss=None,
        held_out_inputs=iter([inputs]),
        held_out_labels=labels,
        probe_inputs=iter([inputs]),
        probe_labels=torch.arange(10) % 2,
        first_branch=iter([inputs]),
        second_branch=iter([inputs]),
        extra_evaluations={
            name: tasks.ExtraEvaluation(iter([inputs]), name) for name in ("source", "trained")
        },
        adabn_inputs=(iter([inputs + 3]), iter([inputs])),  # The means are 7.5 and 4.5.
    )
    network = models.Network(body, head, None)
    config = {"task": "shift", "seed": 0, "width": 2, "batch": 64}
    actual = metrics.evaluate_network(network, task, config)
    assert [actual[name] for name in ("accuracy", "source", "trained")] == [50, 20, 90]
