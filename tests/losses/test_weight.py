"""`GradientRatioWeight` in one process: its schedule, its measurement and its saved state."""

import copy
import io
import math
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from cases import make_batches
from torch import nn
from torch.utils.checkpoint import checkpoint

import covlib
from covlib import GradientRatioWeight
from covlib.losses._autograd.gradient_norms import AutogradGraph


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh())
        self.head = nn.Linear(6, 3)
        self.weight = GradientRatioWeight(warmup=1, window=2)

    def forward(self, inputs):
        features = self.body(inputs)
        return features, self.head(features)


def compute_losses(network, seed=0, alignment_loss=covlib.coral_loss, sample_count=8):
    """Return the task loss, the alignment loss and the features of one batch."""
    features, logits = network(torch.cat(make_batches(sample_count, sample_count, 5, seed)).float())
    task = F.cross_entropy(logits[:sample_count], torch.arange(sample_count) % 3)
    return task, alignment_loss(*features.chunk(2)), features


def train(network, weight, seeds=range(5), **options):
    """Return the weight at each step, and the final parameters."""
    optimizer, values = torch.optim.SGD(network.parameters(), 0.1), []
    for seed in seeds:
        task, loss, features = compute_losses(network, seed, **options)
        values.append(weight(task, loss, features))
        optimizer.zero_grad()
        (task + values[-1] * loss).backward()
        optimizer.step()
    return values, nn.utils.parameters_to_vector(network.parameters()).detach()


def compute_gradient_norm(value, tensors):
    gradients = torch.autograd.grad(value, list(tensors), retain_graph=True)
    return nn.utils.parameters_to_vector(gradients).double().norm().item()


def compute_norm_ratio(task, loss, tensors):
    tensors = list(tensors)
    return compute_gradient_norm(task, tensors) / compute_gradient_norm(loss, tensors)


def measure_weight(*arguments, **options):
    """Return the weight after one call with rho=1 and no warm-up."""
    return GradientRatioWeight(1, warmup=0, **options)(*arguments)


@pytest.mark.parametrize("on", ["parameters", "features"])
def test_weight_is_zero_then_measured_then_frozen(on):
    network, weight = Network(), GradientRatioWeight(0.25, warmup=2, window=2, on=on)
    steps = [compute_losses(network, seed) for seed in range(6)]
    first, second = (
        compute_norm_ratio(
            task, loss, [features] if on == "features" else network.body.parameters()
        )
        for task, loss, features in steps[2:4]
    )
    expected = [0, 0, 0.25 * first, *[0.25 * math.sqrt(first * second)] * 3]
    assert [weight(*step) for step in steps] == pytest.approx(expected)
    assert all(parameter.grad is None for parameter in network.parameters())


def test_weight_on_features_is_bitwise_reproducible():
    """The committed run records depend on this exact floating-point arithmetic."""
    network, weight = Network(), GradientRatioWeight(warmup=0, on="features")
    log_ratios = []
    for task, loss, features in (compute_losses(network, seed) for seed in range(20)):
        log_ratios.append(math.log(compute_norm_ratio(task, loss, [features])))
        assert weight(task, loss, features) == 0.3 * math.exp(sum(log_ratios) / len(log_ratios))


def test_mean_shift_gets_smaller_weight_on_parameters_than_on_features():
    """On the parameters, the samples' gradients add up for MMD, and mostly cancel for the task."""
    layer, generator = nn.Linear(16, 16, bias=False), torch.Generator().manual_seed(0)
    nn.init.eye_(layer.weight)
    source, target, noise = torch.randn(3, 512, 16, generator=generator)
    x, y = layer(source), layer(target + 1)
    task, loss = (x * noise).mean(), covlib.mmd_loss(x, y)
    parameter_ratio = compute_norm_ratio(task, loss, layer.parameters())
    assert measure_weight(task, loss, (x, y), on="features") > 5 * parameter_ratio
    assert measure_weight(task, loss) == pytest.approx(parameter_ratio)


INVALID_FEATURES = {
    "concatenated": lambda x, y: torch.cat([x, y]),
    "sliced": lambda x, y: x[:4],
    "cast": lambda x, y: (x.double(), y.double()),
    "only y cast": lambda x, y: (x, y.double()),
    "detached": lambda x, y: (x.detach(), y.detach()),
    "only y": lambda x, y: y,
    "empty list": lambda x, y: [],
}


@pytest.mark.parametrize("case", INVALID_FEATURES)
def test_invalid_features_are_ignored_or_raise_at_first_call(case):
    network = Network()
    x, y = (network.body(batch.float()) for batch in make_batches(8, 8, 5))
    task, loss = network.head(x).square().mean(), covlib.coral_loss(x, y)
    features = INVALID_FEATURES[case](x, y)
    expected = compute_norm_ratio(task, loss, network.body.parameters())
    assert measure_weight(task, loss, features) == pytest.approx(expected)
    with pytest.raises(ValueError, match="gradient on features.* Pass the same tensors"):
        GradientRatioWeight(on="features")(task, loss, features)


@pytest.mark.parametrize("on", ["parameters", "features"])
def test_frozen_teacher_and_projection_used_only_by_loss(on):
    network, projection = Network(), nn.Linear(6, 4)
    student, teacher = network.body(torch.randn(8, 5)), torch.randn(8, 4)
    task = network.head(student).square().mean()
    loss = covlib.coral_loss(projection(student), teacher)
    expected = compute_norm_ratio(
        task, loss, [student] if on == "features" else network.body.parameters()
    )
    assert measure_weight(task, loss, [student, teacher], on=on) == pytest.approx(expected)


def test_disjoint_networks_use_all_their_parameters():
    source, target = nn.Linear(5, 4), nn.Embedding(8, 4, sparse=True)
    x, y = source(torch.randn(8, 5)), target(torch.arange(8))
    task, loss = x.square().mean(), covlib.coral_loss(x.detach(), y)
    expected = compute_gradient_norm(task, source.parameters()) / compute_gradient_norm(loss, [y])
    assert measure_weight(task, loss) == pytest.approx(expected)


def test_input_gradients_are_used_only_without_parameters():
    network, pixels = Network(), torch.randn(16, 5, requires_grad=True)
    for trained in list(network.body.parameters()), [pixels]:
        features = network.body(pixels)
        task, loss = features.square().mean(), covlib.coral_loss(*features.chunk(2))
        assert measure_weight(task, loss) == pytest.approx(compute_norm_ratio(task, loss, trained))
        network.requires_grad_(False)


def test_parameter_hooks_apply_to_the_step_and_not_to_the_weight():
    network = Network()
    for parameter in network.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-1e-6, 1e-6))
    task, loss, _ = compute_losses(network)
    assert measure_weight(task, loss) == measure_weight(*compute_losses(Network()))
    task.backward()
    assert network.body[0].weight.grad.abs().max() == 1e-6


def test_checkpoint_gives_same_weight_and_reentrant_checkpoint_raises():
    network = Network()

    def run(inputs, reentrant):
        return checkpoint(network, inputs.requires_grad_(), use_reentrant=reentrant)

    assert measure_weight(*compute_losses(partial(run, reentrant=False))) == measure_weight(
        *compute_losses(network)
    )
    with pytest.raises(ValueError, match="use_reentrant=False"):
        GradientRatioWeight()(*compute_losses(partial(run, reentrant=True)))


def compile_with_overwriting_backward(graph, inputs):
    """Compile with a backward pass that overwrites its donated buffers, as Inductor's may."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def compile_forward(module, _):
        return make_boxed_func(module)

    def compile_backward(module, _):
        donated = list(torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs or [])

        def run(*arguments):
            results = [copy.deepcopy(result) for result in module(*arguments)]
            for index in donated:
                arguments[index].zero_()
            return results

        return make_boxed_func(run)

    return aot_autograd(fw_compiler=compile_forward, bw_compiler=compile_backward)(graph, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["network", "head", "loss", "step"])
def test_compiled_training_matches_eager_training(part):
    torch.compiler.reset()
    compile_module = partial(torch.compile, backend=compile_with_overwriting_backward)
    network, alignment_loss = Network(), covlib.coral_loss
    weight = network.weight
    if part == "network":
        network = compile_module(network)
    elif part == "head":
        network.head = compile_module(nn.Sequential(nn.Identity(), network.head))
    elif part == "loss":
        alignment_loss = compile_module(alignment_loss)
    else:
        weight = compile_module(weight)
    eager = Network()
    torch.testing.assert_close(
        train(network, weight, alignment_loss=alignment_loss), train(eager, eager.weight)
    )
    assert torch._functorch.config.donated_buffer


@pytest.mark.slow
def test_features_of_compiled_model_raise_at_first_call():
    with pytest.raises(ValueError, match='task has no gradient.*torch.compile.*on="parameters"'):
        GradientRatioWeight(on="features")(
            *compute_losses(torch.compile(Network(), backend="aot_eager"))
        )


def test_float16_gradient_norm_does_not_underflow():
    x, y = ((batch / 300).half().requires_grad_() for batch in make_batches(8, 8, 40))
    float64_batches = [batch.detach().double().requires_grad_() for batch in (x, y)]
    actual = math.hypot(
        *AutogradGraph(covlib.coral_loss(x, y)).compute_gradient_norms([x, y], gather=False)
    )
    assert actual == pytest.approx(
        compute_gradient_norm(covlib.coral_loss(*float64_batches), float64_batches), rel=1e-3, abs=0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_the_same_weight(dtype):
    with torch.autocast("cpu", dtype):
        actual = measure_weight(*compute_losses(Network()))
    assert actual == pytest.approx(measure_weight(*compute_losses(Network())), rel=0.05)


def test_calls_without_a_valid_ratio_do_not_count():
    weight = GradientRatioWeight(1, warmup=0, window=1)
    task, loss, _ = compute_losses(Network())
    assert weight(task, loss * torch.nan) == weight(task, 0 * loss) == 0
    assert weight(task, torch.zeros(())) == 0
    with torch.no_grad():
        assert weight(task, loss) == 0
    assert weight(task, loss) == measure_weight(task, loss)


def test_weight_that_stays_zero_warns():
    task, loss, _ = compute_losses(Network())
    with pytest.warns(match="evaluation mode"):
        assert GradientRatioWeight(warmup=0).eval()(task, loss) == 0
    weight = GradientRatioWeight(warmup=3)
    with pytest.warns(match="still 0.* and 0 for loss") as warning_records:
        assert not any(weight(task, 0 * loss) for _ in range(110))
    assert len(warning_records) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda task, loss: measure_weight(task, loss.detach()),
            ValueError,
            "loss must require a gradient",
        ),
        (
            lambda task, loss: measure_weight(task.item(), loss),
            TypeError,
            "task must be a tensor; got float",
        ),
        (lambda task, loss: measure_weight(task.expand(3), loss), ValueError, r"task.mean\(\)"),
        (
            lambda task, loss: measure_weight(task, loss, on="features"),
            TypeError,
            "features must be a tensor",
        ),
        (
            lambda task, loss: measure_weight(task, loss, on="weights"),
            ValueError,
            "on must be .*; got 'weights'",
        ),
        (lambda task, loss: GradientRatioWeight(0), ValueError, "rho must be .*; got 0"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call(*compute_losses(Network())[:2])


@pytest.mark.parametrize("saved_step", [1, 2, 4])
def test_training_resumes_from_safetensors_at_any_stage(saved_step):
    uninterrupted, first, second = Network(), Network(), Network()
    train(first, first.weight, range(saved_step))
    second.load_state_dict(safetensors.torch.load(safetensors.torch.save(first.state_dict())))
    assert (
        train(second, second.weight, range(saved_step, 5))[0]
        == train(uninterrupted, uninterrupted.weight)[0][saved_step:]
    )


def test_weight_is_unchanged_by_cast_and_by_new_window():
    network, longer_window = Network(), GradientRatioWeight(window=7)
    values, _ = train(network, network.weight)
    longer_window.load_state_dict(network.half().weight.state_dict())
    assert network.weight.value == longer_window.value == values[-1]


@pytest.mark.slow
@pytest.mark.parametrize("foreach", [True, False])
def test_model_that_contains_the_weight_supports_ema(foreach):
    from timm.utils import ModelEmaV3

    network = Network()
    average = ModelEmaV3(network, decay=0.5, foreach=foreach)
    _, start = train(network, network.weight, seeds=[])
    _, end = train(network, network.weight)
    average.update(network)
    averaged = nn.utils.parameters_to_vector(average.module.parameters())
    torch.testing.assert_close(averaged, (start + end) / 2)


def test_state_dict_of_version_0_2_resumes_on_features():
    buffer, network, reloaded = io.BytesIO(), Network(), Network()
    state = {"weight._extra_state": {"calls": 120, "log_ratios": [0.5, 1.5]}}
    torch.save(network.state_dict() | state, buffer)
    network.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    reloaded.load_state_dict(network.state_dict())
    assert network.weight(*compute_losses(network)) == reloaded.weight.value == 0.3 * math.e
    assert (reloaded.weight.calls, reloaded.weight.on) == (120, "features")


def test_pickle_of_version_0_2_resumes():
    weight = GradientRatioWeight.__new__(GradientRatioWeight)
    attributes = {"rho": 0.5, "warmup": 0, "window": 2, "gather": False, "calls": 1}
    weight.__setstate__(vars(nn.Module()) | attributes | {"log_ratios": [0.0]})
    task, loss, features = compute_losses(Network())
    expected = 0.5 * math.sqrt(compute_norm_ratio(task, loss, [features]))
    assert weight(task, loss, features) == pytest.approx(expected)
