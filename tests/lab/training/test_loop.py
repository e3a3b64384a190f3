"""The training loop on the toy task, its cost measurement, and committed CIFAR-10 records."""

import time
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from small_study import make_toy_config, train_toy_network

from covlib.lab.deadline import DeadlineExceededError
from covlib.lab.options import RunOptions
from covlib.lab.results import Results
from covlib.lab.runner import execution
from covlib.lab.training import cost, loop, models, network_training, tasks, timing
from covlib.lab.training.methods import METHODS

WEIGHTED_METHODS = [name for name, method in METHODS.items() if "rho" in method.search_ranges]


def fit_toy(config, loss):
    """Return the trained network and its training log."""
    network = models.build_network(config)
    return network, loop.fit(network, tasks.build_toy_task(config), config, loss)


@pytest.mark.matmul_backend
@pytest.mark.parametrize("method", WEIGHTED_METHODS)
def test_each_loss_changes_the_training(method, device):
    aligned, baseline = (
        train_toy_network(name, device=device, steps=40) for name in (method, "none")
    )
    assert aligned["metrics"]["accuracy"] > 40
    assert aligned["curves"]["ratio"][0] == pytest.approx(0.3, rel=0.5)
    baseline_curve = baseline["curves"]["task_loss"]
    assert aligned["curves"]["task_loss"] != pytest.approx(baseline_curve, rel=1e-3)


def test_methods_share_the_random_draws_of_a_seed():
    baseline = train_toy_network()["curves"]
    negligible_loss = train_toy_network("bures", weight=1e-30)["curves"]
    assert negligible_loss["task_loss"] == pytest.approx(baseline["task_loss"], rel=1e-5)
    assert train_toy_network(seed=1)["curves"] != baseline


def test_weight_gives_the_gradient_ratio_and_is_constant_after_the_window():
    _, log = fit_toy(make_toy_config("ridge_ot", steps=40, rho=0.7), METHODS["ridge_ot"].loss)
    series = log.get_series()
    assert len(series["loss"]) == 36
    first_ratio = series["weighted_gradient"][0] / series["task_gradient"][0]
    assert first_ratio == pytest.approx(0.7, rel=1e-4)
    assert series["weight"][1:].tolist() == pytest.approx([log.weight] * 35)


def test_channel_scales_apply_to_the_second_branch_only():
    def get_first_loss_inputs(sigma):
        calls = []

        def loss(x, y):
            calls.append((x, y))
            return (x - y).square().sum()

        fit_toy(make_toy_config(gain=sigma), loss)
        return calls[0]

    x, y = get_first_loss_inputs(0)
    expected = x, y * models.sample_channel_scales(48, 1.0, 0)
    torch.testing.assert_close(get_first_loss_inputs(1.0), expected)


def test_loss_receives_the_logits_and_labels_in_its_signature():
    config, received_labels = make_toy_config(), []
    network = models.build_network(config)

    def loss(x, y, x_logits, y_logits, labels):
        torch.testing.assert_close((x_logits, y_logits), (network.head(x), network.head(y)))
        received_labels.append(labels)
        return y_logits.softmax(1).square().mean()

    loop.fit(network, tasks.build_toy_task(config), config, loss)
    all_labels = [labels for _, labels in tasks.build_toy_task(config).batches]
    assert torch.equal(torch.stack(received_labels), torch.stack(all_labels[2:]))  # After warm-up.


def test_loss_parameters_train_on_a_copy():
    weight_history = []

    class Critic(torch.nn.Linear):
        def forward(self, x, y):
            weight_history.append(self.weight.detach().clone())
            return super().forward(x - y).square().mean()

    critic = Critic(48, 1)
    fit_toy(make_toy_config(weight_decay=0), critic)
    assert torch.equal(critic.weight, weight_history[0])
    assert not torch.allclose(weight_history[0], weight_history[-1])


def test_run_raises_at_its_deadline():
    with pytest.raises(DeadlineExceededError):
        network_training.train_network(make_toy_config(), None, RunOptions(deadline=time.time()))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("none", {}),
        ("ridge_ot", {"kappa": 0.01}),
        ("kl_uot", {"kappa": 0.01}),
        ("scale_quotient", {"eps": 1.0}),
        ("correlation_airm", {"eps": 1.0}),
        ("plain_quotient", {"eps": 1.0}),  # vmap rejects this loss.
    ],
)
def test_ensemble_members_train_as_separate_networks(method, options):
    loss = METHODS[method].loss
    configs = [make_toy_config(method, seed, options=options) for seed in range(2)]
    networks = [models.build_network(config) for config in configs]
    member_tasks = [tasks.build_toy_task(config) for config in configs]
    loop.fit_ensemble(networks, member_tasks, configs[0], loss)
    for network, config in zip(networks, configs, strict=True):
        expected, _ = fit_toy(config, loss)
        torch.testing.assert_close(network.state_dict(), expected.state_dict())


def test_step_cost_adds_the_loss_after_the_warmup(monkeypatch):
    """On the fake clock a step takes 1 second, and each call of the loss adds 3."""
    clock_reads, loss_calls = count(), []
    fake_time = SimpleNamespace(perf_counter=lambda: next(clock_reads) + 3 * len(loss_calls))
    monkeypatch.setattr(timing, "time", fake_time)

    def loss(x, y):
        loss_calls.append(None)
        return (x.T @ y).sum()

    metrics = cost.measure_step_cost(make_toy_config(steps=60), loss, RunOptions())["metrics"]
    assert metrics["none_seconds"] == pytest.approx(1)
    assert metrics["seconds"] == pytest.approx(1 + 0.9 * 3)
    # One forward and two backward matmuls on 9 steps of 10, and more while the weight is set.
    matmul_flops = 2 * 48 * 32 * 48
    assert 2.7 * matmul_flops <= metrics["flops"] - metrics["none_flops"] <= 3.1 * matmul_flops


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ridge_ot", "scale_quotient"])
def test_committed_run_retrains_to_its_record(method, cifar10_directory):
    """Detect a change to training that did not increment the recipe version.

    Training amplifies the rounding differences between processors, so the weight, which is set
    early, has a tight tolerance, and the final accuracy a loose one.
    """
    results = Results("cifar10-mlp")
    expected = next(
        record
        for record in results.records
        if (record["config"]["method"], record["config"].get("rho")) == (method, 0.3)
    )
    actual = execution.execute_run(results.study, RunOptions(), expected["config"])
    assert actual["provenance"]["data"] == expected["provenance"]["data"]
    assert actual["metrics"].keys() == expected["metrics"].keys()
    assert actual["metrics"]["weight"] == pytest.approx(expected["metrics"]["weight"], rel=0.01)
    assert actual["curves"]["task_loss"] == pytest.approx(expected["curves"]["task_loss"], rel=0.02)
    assert actual["metrics"]["accuracy"] == pytest.approx(expected["metrics"]["accuracy"], abs=0.7)
