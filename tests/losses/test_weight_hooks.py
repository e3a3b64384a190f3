"""`GradientRatioWeight` with the user's hooks and custom functions in the autograd graph."""

from functools import partial

import pytest
import torch
from cases import make_batches
from torch import nn

import covlib

for_both_targets = pytest.mark.parametrize("on", ["parameters", "features"])


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh())


def compute_losses(network, seed=0):
    features = network(torch.cat(make_batches(8, 8, 5, seed)).float())
    return (features[:8] - 1).square().mean(), covlib.coral_loss(*features.chunk(2)), features


def measure_weight(task, loss, features, on="parameters"):
    return covlib.GradientRatioWeight(1, warmup=0, on=on)(task, loss, features)


TENSOR_HOOKS = {
    "inactive clamp": lambda gradient: gradient.clamp(-10, 10),
    "active clamp": lambda gradient: gradient.clamp(-1e-6, 1e-6),
    "in-place clamp": lambda gradient: gradient.clamp_(-1e-6, 1e-6),
    "normalization": lambda gradient: gradient / gradient.norm(),
}


@for_both_targets
@pytest.mark.parametrize("hook", TENSOR_HOOKS.values(), ids=TENSOR_HOOKS)
def test_tensor_hooks_apply_to_the_step_and_not_to_the_weight(hook, on):
    def run_step(measure):
        network = build_network()
        network[0].register_forward_hook(lambda _, __, output: output.register_hook(hook) and None)
        task, loss, features = compute_losses(network)
        features.register_hook(hook)
        loss.register_hook(lambda gradient: 3 * gradient)
        weight = measure_weight(task, loss, features, on) if measure else None
        (task + loss).backward()
        return weight, [parameter.grad for parameter in network.parameters()]

    weight, gradients = run_step(measure=True)
    assert weight == measure_weight(*compute_losses(build_network()), on)
    torch.testing.assert_close(gradients, run_step(measure=False)[1], rtol=0, atol=0)


@for_both_targets
def test_retained_gradient_holds_only_the_user_backward(on):
    task, loss, features = compute_losses(build_network())
    (expected,) = torch.autograd.grad(task + loss, features, retain_graph=True)
    features.retain_grad()
    measure_weight(task, loss, features, on)
    (task + loss).backward()
    assert torch.equal(features.grad, expected)


def test_module_node_and_parameter_hooks_run_once():
    network, calls = build_network(), []
    network[2].register_full_backward_hook(lambda *_: calls.append("module"))
    network[0].weight.register_hook(lambda _: calls.append("parameter"))
    task, loss, features = compute_losses(network)
    features.grad_fn.register_prehook(lambda _: calls.append("node input"))
    features.grad_fn.register_hook(lambda *_: calls.append("node output"))
    assert measure_weight(task, loss, features) == measure_weight(*compute_losses(build_network()))
    assert not calls
    (task + loss).backward()
    assert calls == ["node input", "node output", "module", "parameter"]


class ApplyInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, function):
        ctx.function = function
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.function(gradient), None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_custom_function_receives_unscaled_gradients(dtype):
    network = build_network().to(dtype)

    def run_network(function, inputs):
        return ApplyInBackward.apply(network(inputs.to(dtype)), function)

    actual, expected = (
        measure_weight(*compute_losses(partial(run_network, function)))
        for function in (TENSOR_HOOKS["inactive clamp"], torch.clone)
    )
    assert actual == expected


def test_features_that_depend_on_each_other():
    network = build_network()
    hidden = network[:2](make_batches(16, 2, 5)[0])
    output = network[2:](hidden)
    task, loss = output.square().mean(), covlib.coral_loss(*hidden.chunk(2)) + output.mean()
    task_norm, loss_norm = (
        torch.cat(torch.autograd.grad(value, [hidden, output], retain_graph=True)).norm().item()
        for value in (task, loss)
    )
    actual = measure_weight(task, loss, [hidden, output], "features")
    assert actual == pytest.approx(task_norm / loss_norm)


@pytest.mark.parametrize("is_sparse_first", [False, True])
def test_parameter_with_sparse_and_dense_gradients(is_sparse_first):
    def measure(is_sparse):
        table = nn.Parameter(make_batches(8, 2, 4)[0])
        uses = [
            nn.functional.embedding(torch.arange(8), table, sparse=is_sparse and sparse)
            for sparse in (is_sparse_first, not is_sparse_first)
        ]
        features = uses[0] * uses[1].sin()
        return measure_weight(features.mean(), covlib.coral_loss(*features.chunk(2)), features)

    assert measure(is_sparse=True) == pytest.approx(measure(is_sparse=False))


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_graph_is_restored_after_an_error(is_compiled):
    def run_step(measure):
        network, errors = build_network(), [MemoryError()] * measure
        network[0].weight.register_hook(torch.sign)
        run = torch.compile(network, backend="aot_eager") if is_compiled else network

        def fail_once(gradient):
            if errors:
                raise errors.pop()
            return gradient

        task, loss, features = compute_losses(lambda x: ApplyInBackward.apply(run(x), fail_once))
        features.retain_grad()
        if measure:
            with pytest.raises(MemoryError):
                measure_weight(task, loss, features)
        (task + loss).backward()
        return [tensor.grad for tensor in (features, *network.parameters())]

    torch.testing.assert_close(run_step(measure=True), run_step(measure=False))
    assert torch.autograd.is_multithreading_enabled()
    assert not is_compiled or torch._functorch.config.donated_buffer


@pytest.mark.slow
def test_float16_inside_a_compiled_network_does_not_underflow():
    network = build_network()

    def run_autocast(inputs):
        with torch.autocast("cpu", torch.float16):
            return network(inputs).float()

    torch.compiler.reset()
    task, loss, features = compute_losses(torch.compile(run_autocast, backend="aot_eager"))
    expected = 1e8 * measure_weight(*compute_losses(network))
    assert measure_weight(task, 1e-8 * loss, features) == pytest.approx(expected, rel=0.01)
