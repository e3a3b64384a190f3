"""RunningMoments under PyTorch's training utilities, and with batches that are not finite."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from cases import make_batches, use_matmul_backend
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import covlib
from covlib import RunningMoments

X, Y = make_batches(6, 6, 3)


def update_then_compare(moments, x):
    with torch.no_grad():
        moments.update(2 * x)
    return covlib.coral_loss(x, moments).sqrt()


def compare_then_update(moments, x):
    loss = covlib.coral_loss(x, moments).sqrt()
    moments.update(2 * x)
    return loss * x.cos().mean()


def run_steps(step):
    """Return the loss and the gradient of three steps, and the final state of the moments."""
    moments, results = RunningMoments(3, 0.1).update(Y), []
    for seed in range(1, 4):
        x = make_batches(6, 6, 3, seed)[0].requires_grad_()
        loss = step(moments, x)
        loss.backward()
        results.append((loss.detach(), x.grad))
    return results, moments.state_dict()


for_both_orders = pytest.mark.parametrize("step", [update_then_compare, compare_then_update])
for_both_checkpoint_modes = pytest.mark.parametrize("use_reentrant", [False, True])


@pytest.mark.slow
@for_both_orders
def test_compiled_steps_match_eager_steps(step):
    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run_steps(compiled), run_steps(step))


@pytest.mark.slow
@for_both_orders
@for_both_checkpoint_modes
@pytest.mark.parametrize("compiled_part", [None, "function", "checkpoint"])
def test_checkpointed_steps_match_eager_steps(step, use_reentrant, compiled_part):
    torch.compiler.reset()
    compile_function = partial(torch.compile, backend="aot_eager")
    function = compile_function(step) if compiled_part == "function" else step

    def run_checkpoint(moments, x):
        return checkpoint(function, moments, x, use_reentrant=use_reentrant)

    if compiled_part == "checkpoint":
        run_checkpoint = compile_function(run_checkpoint)
    torch.testing.assert_close(run_steps(run_checkpoint), run_steps(step))


@pytest.mark.slow
@for_both_checkpoint_modes
def test_update_between_checkpoint_and_backward(use_reentrant):
    def step(run, moments, x):
        loss = run(covlib.coral_loss, x, moments) + run(covlib.bures_loss, x, moments)
        moments.update(2 * x)
        return loss

    actual = run_steps(partial(step, partial(checkpoint, use_reentrant=use_reentrant)))
    torch.testing.assert_close(actual, run_steps(partial(step, lambda loss, *args: loss(*args))))


@pytest.mark.slow
def test_checkpoint_with_validation_and_gradient_ratio_weight():
    def step(run, moments, x):
        with torch.no_grad():
            run(update_then_compare, moments, x + 1)
        task, loss = x.square().mean(), run(update_then_compare, moments, x)
        return task + covlib.GradientRatioWeight(warmup=0)(task, loss) * loss

    actual = run_steps(partial(step, partial(checkpoint, use_reentrant=False)))
    torch.testing.assert_close(actual, run_steps(partial(step, lambda loss, *args: loss(*args))))


@pytest.mark.slow
@for_both_checkpoint_modes
def test_update_between_two_checkpointed_losses_raises(use_reentrant):
    moments, x = RunningMoments(3), X.clone().requires_grad_()
    run = partial(checkpoint, update_then_compare, moments, use_reentrant=use_reentrant)
    with pytest.raises(RuntimeError, match="outside the checkpoints"):
        (run(x) + run(x.sin())).backward()


@pytest.mark.slow
@for_both_checkpoint_modes
def test_update_in_gradient_hook_counts(use_reentrant):
    moments = RunningMoments(3)

    def record_gradient(gradient):
        moments.update(gradient)

    def compute_loss(x):
        hidden = x.clone()
        if hidden.requires_grad:
            hidden.register_hook(record_gradient)
        return (hidden * Y).sum()

    checkpoint(compute_loss, X.clone().requires_grad_(), use_reentrant=use_reentrant).backward()
    torch.testing.assert_close(moments.state_dict(), RunningMoments(3).update(Y).state_dict())


@pytest.mark.filterwarnings("ignore:RunningMoments.update skipped")
@pytest.mark.parametrize("initial_sample_count", [None, 0, 1])
@pytest.mark.parametrize("invalid_value", [torch.nan, torch.inf])
def test_only_non_finite_batches_give_no_zero_loss(initial_sample_count, invalid_value):
    moments, invalid_batch = RunningMoments(3), Y.clone()
    invalid_batch[2, 1] = invalid_value
    if initial_sample_count is not None:
        moments.update(Y[:initial_sample_count])
    for _ in range(3):
        moments.update(invalid_batch)
    with pytest.raises(ValueError, match="skipped its batches for NaN or infinity"):
        covlib.coral_loss(X, moments)
    with use_matmul_backend():
        assert covlib.coral_loss(X, moments).isnan()
    assert covlib.coral_loss(X, moments.update(Y)) > 0


@pytest.mark.parametrize("device_name", ["cpu", "meta"])
def test_update_does_not_read_values_on_matmul_backend(device_name, recwarn):
    moments = RunningMoments(3).to(device_name)
    with use_matmul_backend() if device_name == "cpu" else nullcontext():
        assert moments.update((X * torch.nan).to(device_name)) is moments
    assert not recwarn


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_state_dict_in_lower_precision_resumes(dtype, assign):
    expected, actual = RunningMoments(3).update(X), RunningMoments(3)
    state = {key: value.to(dtype) for key, value in expected.state_dict().items()}
    actual.load_state_dict(state, assign=assign)
    for moments in actual, expected:
        moments.update(Y)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0.02, atol=0.01)


@pytest.mark.parametrize(
    ("scale", "sample_weight", "key"),
    [(1, 2e4, "weight_seen"), (1, 1e-10, "weight_seen"), (1e4, 1.0, "covariance")],
)
def test_state_dict_outside_float16_range_raises(scale, sample_weight, key):
    state = RunningMoments(3).update(scale * X, torch.full([6], sample_weight)).state_dict()
    with pytest.raises(ValueError, match=f"{key} in the state_dict .* torch.float16"):
        RunningMoments(3).load_state_dict({key: value.half() for key, value in state.items()})


def test_buffers_cast_in_place_raise():
    running_moments, constant_moments = RunningMoments(3).update(Y), covlib.Moments.of(Y)
    for moments in running_moments, constant_moments:
        for buffer in moments.buffers():
            buffer.data = buffer.bfloat16()
        with pytest.raises(TypeError, match="must stay float64; got torch.bfloat16"):
            covlib.coral_loss(X, moments)
    with pytest.raises(TypeError, match="buffer_dtype=None"):
        running_moments.update(X)


@pytest.mark.parametrize("multi_avg_fn", [None, get_ema_multi_avg_fn(0.9)], ids=["swa", "ema"])
def test_averaged_model_averages_the_moments(multi_avg_fn):
    model = nn.ModuleDict({"layer": nn.Linear(3, 3), "moments": RunningMoments(3)})
    averaged = AveragedModel(model, multi_avg_fn=multi_avg_fn, use_buffers=True)
    averaged.update_parameters(model)
    model.moments.update(Y)
    averaged.update_parameters(model)
    expected = covlib.coral_loss(X, (0.1 if multi_avg_fn else 0.5) ** 0.5 * Y)
    torch.testing.assert_close(covlib.coral_loss(X, averaged.module.moments), expected)


def test_reset_parameters_restores_the_initial_state():
    with torch.device("meta"):
        deferred = RunningMoments(3)
    used = copy.deepcopy(RunningMoments(3).update(X))
    for moments in deferred.to_empty(device="cpu"), used:
        moments.reset_parameters()
        torch.testing.assert_close(moments.state_dict(), RunningMoments(3).state_dict())
        assert covlib.coral_loss(X, moments.update(Y)) == pytest.approx(covlib.coral_loss(X, Y))
