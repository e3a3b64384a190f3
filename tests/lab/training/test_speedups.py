"""The GPU optimizations must change a run by rounding only."""

import shutil

import pytest
import torch
from small_study import make_toy_config

import covlib
from covlib.lab.options import RunOptions
from covlib.lab.training import cost, loop, models, speedups, tasks
from covlib.lab.training.methods import get_method


@pytest.fixture
def graph_capture(device, monkeypatch):
    """On a CPU, emulate a CUDA graph: a replay reruns the function and overwrites its outputs."""

    def capture_fake_graph(function, device):
        static_outputs = function()

        def replay():
            for static_output, output in zip(static_outputs, function(), strict=True):
                static_output.copy_(output)
            return static_outputs

        return replay

    if device == "cpu":
        monkeypatch.setattr(speedups, "capture_graph", capture_fake_graph)


def train_toy(config, loss, device, compiled=False):
    """Train on the toy task, and return the logged series."""
    network = models.build_network(config).to(device)
    if compiled:
        speedups.compile_network(network)
    return loop.fit(network, tasks.build_toy_task(config, device), config, loss).get_series()


@pytest.mark.cuda_graph
@pytest.mark.parametrize("method", ["ridge_ot", "scale_quotient", "mmd", "means", "bures+means"])
def test_graphed_loss_trains_like_the_eager_loss(method, device, graph_capture):
    options = {"steps": 2} if method == "scale_quotient" else {}
    config, loss = (
        make_toy_config(rho=0.3, on="parameters", options=options),
        get_method(method).loss,
    )
    expected = train_toy(config, loss, device)
    actual = train_toy(config, speedups.GraphedLoss(loss), device)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.cuda_graph
def test_flops_of_a_graphed_loss_are_counted(device, graph_capture):
    config, run_options = make_toy_config(steps=40, rho=0.3), RunOptions(device=device)
    eager, graphed = (
        cost.measure_step_cost(config, loss, run_options)["metrics"]
        for loss in (covlib.coral_loss, speedups.GraphedLoss(covlib.coral_loss))
    )
    assert graphed["flops"] == eager["flops"]
    assert eager["flops"] > eager["none_flops"]


@pytest.mark.slow
def test_compiled_networks_match_eager_ones_and_share_one_compilation(device, skip_or_fail):
    """This uses Inductor, and includes the extra backward passes that set the weight."""
    if not shutil.which("c++"):
        skip_or_fail("Inductor needs a C++ compiler")
    for seed, stance in enumerate(["default", "fail_on_recompile"]):
        config = make_toy_config(seed=seed, rho=0.3, on="parameters")
        with torch.compiler.set_stance(stance):
            actual = train_toy(config, covlib.coral_loss, device, compiled=True)
        expected = train_toy(config, covlib.coral_loss, device)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


def test_without_disables_only_the_named_optimizations():
    run_options = RunOptions.parse(device="cuda", without="compile, products")
    assert not run_options.is_enabled("compile")
    assert run_options.is_enabled("graph")
    assert run_options.backend == "eigh"
    assert RunOptions(device="cuda").backend is None
    assert not RunOptions().is_enabled("graph")
