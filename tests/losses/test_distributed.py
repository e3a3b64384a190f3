"""The losses, `GradientRatioWeight` and `RunningMoments` on two gloo ranks, against one process.

Each rank runs this file as a script, once for all tests, and saves its results. The file does not
import `cases`, whose imports would lengthen the start-up of each rank.
"""

import math
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import covlib

pytestmark = pytest.mark.slow

RANKS = 0, 1
TIMEOUT_SECONDS = 300
GRADIENT_TARGETS = "parameters", "features"

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(2, 10, 6, generator=GENERATOR, dtype=torch.float64)
WEIGHTS = torch.rand(10, generator=GENERATOR).index_fill(0, torch.tensor([0, 4]), 0)
MOMENTS = covlib.Moments(torch.zeros(12), torch.eye(12))
# Each rank's samples of X and of Y. The sizes differ, and rank 0 has one sample of X.
RANK_SLICES = [(slice(0, 1), slice(0, 6)), (slice(1, 10), slice(6, 10))]


def build_gathered_losses(x_slice, y_slice):
    """Return losses with gather=True by name, each a function of this rank's features."""
    bures = partial(covlib.bures_loss, gather=True)
    mmd = partial(covlib.mmd_loss, gather=True)
    weights, labels = WEIGHTS[x_slice], (torch.arange(10) % 3)[x_slice]
    # The last sample of Y is padding. A rank without padding passes no mask.
    mask = None if y_slice.stop < 10 else (torch.arange(10) < 9)[y_slice]

    def compute_with_classes(x, y):
        module = covlib.AIRMLoss(gather=True, debias=True, means=True)
        return covlib.with_classes(module, x, y, labels, y[:, :3].softmax(1), x_weights=weights)

    def compute_with_vmap(x, y):
        mapped_loss = torch.vmap(partial(bures, channel_dim=0, x_weights=weights), in_dims=1)
        return mapped_loss(x.T.unflatten(0, (6, 2)), y.T.unflatten(0, (6, 2))).sum()

    def compute_in_float16(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return bures(x.half(), y.half())

    def compute_with_running_moments(x, y):
        moments = covlib.RunningMoments(12).update(x, weights, gather=True)
        return bures(moments, y, means=True)

    def compute_gradient_penalty(x, y):
        (gradient,) = torch.autograd.grad(mmd(x, y, x_weights=weights), x, create_graph=True)
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        return (gradient / world_size).square().sum() * world_size

    names = [name for name in covlib.__all__ if name.endswith("_loss") and name != "mcc_loss"]
    return {name: partial(getattr(covlib, name), gather=True) for name in names} | {
        "weights": partial(bures, x_weights=weights, y_weights=mask, means=True),
        "debiased MMD": partial(mmd, x_weights=weights > 0, y_weights=mask, debias=True),
        "moments": lambda x, y: bures(x, MOMENTS) + bures(MOMENTS, y, y_weights=mask),
        "compiled": torch.compile(
            partial(bures, x_weights=weights), backend="aot_eager", fullgraph=True
        ),
        "classes": compute_with_classes,
        "float16": compute_in_float16,
        "vmap": compute_with_vmap,
        "running moments": compute_with_running_moments,
        "second derivative": compute_gradient_penalty,
    }


def evaluate_gathered_losses(wrap_model, x_slice, y_slice):
    """Return the value of each gathered loss, and its gradient on a linear model."""
    torch.manual_seed(0)
    model = wrap_model(nn.Linear(6, 12, bias=False).double())
    x, y = X[x_slice], Y[y_slice]
    results = {}
    for name, loss in build_gathered_losses(x_slice, y_slice).items():
        model.zero_grad()
        value = loss(*model(torch.cat([x, y])).tanh().split([len(x), len(y)]))
        value.backward()
        results[name] = {"value": value.detach(), "gradient": next(model.parameters()).grad.clone()}
    del results["second derivative"]["value"]  # The penalty covers only this rank's samples.
    return results


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4), nn.Tanh())
        self.head = nn.Linear(4, 2)

    def forward(self, inputs):
        features = self.body(inputs)
        return features, self.head(features)


def compute_losses(network, seed=0):
    """Return the task loss, the alignment loss and the features of one batch."""
    source, target = torch.randn(2, 8, 6, generator=torch.Generator().manual_seed(seed))
    features, logits = network(torch.cat([source, 2 * target]))
    return (logits[:8] - 1).square().mean(), covlib.bures_loss(*features.chunk(2)), features


def run_ddp_step(rank, ddp_options, **weight_options):
    """Return the weight and the parameters' gradients in the first step after the warm-up."""
    network = DistributedDataParallel(Network(), **ddp_options)
    weight = covlib.GradientRatioWeight(1, warmup=1, **weight_options)
    for _ in range(2):
        network.zero_grad()
        task, loss, features = compute_losses(network, seed=rank)
        (task + weight(task, loss, features) * loss).backward()
    return weight.value, [parameter.grad for parameter in network.parameters()]


def simulate_ddp_step(on, ranks=RANKS):
    """Return the expected result of `run_ddp_step`, from the batches of `ranks` in one process."""
    network = Network()
    task_norms, loss_norms, batch_losses = [], [], []
    for rank in ranks:
        task, loss, features = compute_losses(network, seed=rank)
        tensors = [features] if on == "features" else list(network.body.parameters())
        for value, norms in (task, task_norms), (loss, loss_norms):
            gradients = torch.autograd.grad(value, tensors, retain_graph=True)
            norms += [gradient.norm().item() for gradient in gradients]
        batch_losses.append((task, loss))
    weight = math.hypot(*task_norms) / math.hypot(*loss_norms)
    mean_loss = sum(task + weight * loss for task, loss in batch_losses) / len(ranks)
    return weight, list(torch.autograd.grad(mean_loss, list(network.parameters())))


def train(network, on):
    """Return the task loss and the weight at each step. All ranks use the same batches."""
    optimizer, history = torch.optim.SGD(network.parameters(), 0.1), []
    weight = covlib.GradientRatioWeight(1, warmup=1, window=3, on=on)
    for seed in range(6):
        task, loss, features = compute_losses(network, seed)
        optimizer.zero_grad()
        (task + weight(task, loss, features) * loss).backward()
        optimizer.step()
        history.append((task.item(), weight.value))
    return torch.tensor(history)


def get_error_message(error_type, function, *args, **kwargs):
    """Return the message of the `error_type` that the call must raise."""
    with pytest.raises(error_type) as error:
        function(*args, **kwargs)
    return str(error.value)


def collect_ddp_results(rank):
    find_unused = {"find_unused_parameters": True}
    return {
        "default": run_ddp_step(rank, {}),
        "find_unused_parameters": run_ddp_step(rank, find_unused),
        "static_graph": run_ddp_step(rank, {"static_graph": True}),
        "features": run_ddp_step(rank, {}, on="features"),
        "no gather": run_ddp_step(rank, {}, gather=False),
        "error": get_error_message(ValueError, run_ddp_step, rank, find_unused, on="features"),
    }


def collect_fsdp_results():
    from torch.distributed import fsdp

    mesh = dist.device_mesh.init_device_mesh("cpu", (len(RANKS),))
    wrap = partial(fsdp.FullyShardedDataParallel, device_id=torch.device("cpu"))
    results = {"wrapper errors": []}
    for on in GRADIENT_TARGETS:
        network = Network()
        for module in network.body[0], network.body[2], network:
            fsdp.fully_shard(module, mesh=mesh)
        results[on] = train(network, on)
        for use_orig_params in False, True:
            losses = compute_losses(wrap(Network(), use_orig_params=use_orig_params))
            weight = covlib.GradientRatioWeight(on=on)
            results["wrapper errors"].append(get_error_message(ValueError, weight, *losses))

    def run_mixed_precision(buffer_dtype):
        network = Network()
        network.body[0].moments = moments = covlib.RunningMoments(4)
        precision = fsdp.MixedPrecision(torch.bfloat16, buffer_dtype=buffer_dtype)
        _, _, features = compute_losses(wrap(network, mixed_precision=precision))
        return features.detach(), moments.update(features).covariance

    results["float64 buffers"] = run_mixed_precision(None)
    results["buffer error"] = get_error_message(TypeError, run_mixed_precision, torch.bfloat16)
    return results


def run_rank(rank, directory):
    """Join the process group over loopback, and save this rank's results in `directory`."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=len(RANKS))
    results = {
        "gathered": evaluate_gathered_losses(DistributedDataParallel, *RANK_SLICES[rank]),
        "local": covlib.bures_loss(X[rank:], Y),
        "ddp": collect_ddp_results(rank),
        "fsdp": collect_fsdp_results(),
    }
    torch.save(results, f"{directory}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    """The results of `run_rank`, indexed by rank."""
    directory = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([sys.executable, __file__, str(rank), directory], env=environment)
        for rank in RANKS
    ]
    try:
        assert [process.wait(TIMEOUT_SECONDS) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(directory / f"{rank}.pt") for rank in RANKS]


def test_gathered_losses_match_a_single_process(rank_results):
    # Without a process group, gather=True uses only this process's samples.
    expected = evaluate_gathered_losses(lambda model: model, slice(0, 10), slice(0, 10))
    for results in rank_results:
        torch.testing.assert_close(results["gathered"], expected, rtol=1e-5, atol=1e-6)


def test_losses_use_local_samples_by_default(rank_results):
    for rank, results in enumerate(rank_results):
        torch.testing.assert_close(results["local"], covlib.bures_loss(X[rank:], Y))


def test_ddp_ranks_share_one_weight_by_default(rank_results):
    first, second = (results["ddp"] for results in rank_results)
    for case in "default", "find_unused_parameters", "static_graph", "features":
        expected = simulate_ddp_step("features" if case == "features" else "parameters")
        torch.testing.assert_close(first[case], second[case], rtol=0, atol=0)
        torch.testing.assert_close(first[case], expected, rtol=1e-5, atol=1e-6)


def test_ddp_ranks_have_separate_weights_without_gather(rank_results):
    for rank, results in enumerate(rank_results):
        actual_weight, _ = results["ddp"]["no gather"]
        expected_weight, _ = simulate_ddp_step("parameters", [rank])
        assert actual_weight == pytest.approx(expected_weight)


def test_weight_on_features_raises_with_find_unused_parameters(rank_results):
    for results in rank_results:
        assert "find_unused_parameters" in results["ddp"]["error"]


def test_fully_shard_training_matches_a_single_process(rank_results):
    for on in GRADIENT_TARGETS:
        expected = train(Network(), on)
        for results in rank_results:
            torch.testing.assert_close(results["fsdp"][on], expected)


def test_weight_raises_under_fsdp_wrapper(rank_results):
    for results in rank_results:
        for message in results["fsdp"]["wrapper errors"]:
            assert "does not support FullyShardedDataParallel" in message
            assert "fully_shard" in message


def test_running_moments_under_fsdp_require_float64_buffers(rank_results):
    for results in rank_results:
        features, covariance = results["fsdp"]["float64 buffers"]
        torch.testing.assert_close(covariance, features.double().T.cov())
        assert "buffer_dtype=None" in results["fsdp"]["buffer error"]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
