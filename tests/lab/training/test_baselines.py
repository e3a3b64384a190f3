"""Each baseline loss against its paper's formula, written out term by term."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from small_study import train_toy_network

from covlib.lab.training import baselines


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_mcc_is_added_to_the_task_loss_after_the_warmup():
    without_mcc = train_toy_network()["curves"]
    assert train_toy_network(mcc=0)["curves"] == without_mcc
    assert train_toy_network(mcc=3)["curves"]["task_loss"][0] > without_mcc["task_loss"][0] + 1


def test_lmmd_is_finite_for_float16_and_for_constant_features():
    x, y = (300 * sample_normal(2, 6, 4)).half()
    labels = torch.arange(6) % 2
    logits = 30 * F.one_hot(labels, 3).half()
    expected = baselines.lmmd_loss(x.double(), y.double(), logits.double(), labels).item()
    assert baselines.lmmd_loss(x, y, logits, labels).item() == pytest.approx(expected, rel=1e-4)
    assert baselines.lmmd_loss(0 * x, 0 * y, logits, labels).item() == pytest.approx(0, abs=1e-6)


def test_lmmd_is_the_mean_mmd_of_the_shared_classes():
    x, y = sample_normal(2, 6, 4)
    labels, predictions = torch.tensor([[0, 0, 1, 1, 1, 3], [0, 1, 1, 2, 2, 0]])
    logits = 3 * F.one_hot(predictions, 4) + 0.3 * sample_normal(6, 4, seed=1)
    samples, probabilities = torch.cat([x, y]), logits.softmax(1)
    bandwidth = torch.pdist(samples).square().mean()

    def compute_class_mmd(label):
        x_weights = (labels == label).double() / (labels == label).sum()
        y_weights = probabilities[:, label] / probabilities[:, label].sum()
        weights = torch.cat([x_weights, -y_weights])
        total = 0
        for i, j, k in product(range(12), range(12), range(-2, 3)):
            squared_distance = (samples[i] - samples[j]).square().sum()
            total += weights[i] * weights[j] * (-squared_distance / (bandwidth * 2.0**k)).exp()
        return total

    expected = (compute_class_mmd(0) + compute_class_mmd(1)) / 2
    assert baselines.lmmd_loss(x, y, logits, labels) == pytest.approx(expected)


def test_dann_reverses_the_gradient_of_the_features_only():
    dann, features = baselines.DANNLoss(4).double(), sample_normal(10, 4).requires_grad_()
    is_source = (torch.arange(10) < 6).double()
    expected = F.binary_cross_entropy(dann.critic(features).sigmoid()[:, 0], is_source)
    actual = dann(features[:6], features[6:], reversal=0.3)
    torch.testing.assert_close(actual, expected)
    inputs = features, dann.critic[0].weight
    grad_features, grad_weight = torch.autograd.grad(expected, inputs)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs), (-0.3 * grad_features, grad_weight)
    )
