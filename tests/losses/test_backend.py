"""`covlib.use_backend` selects the algorithm and leaves the result unchanged."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import for_all_losses, for_wide_and_tall, get_loss, make_batches

import covlib
from covlib.lab.benchmarks.reference import compute_relative_error, compute_value_and_gradient


def is_eigh_called(loss, device="cpu"):
    """`eigh` and `eigvalsh` both dispatch to the operator `_linalg_eigh`."""
    x, y = make_batches(5, 7, 20, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss(x, y)
    return any(event.key == "aten::_linalg_eigh" for event in profile.key_averages())


def test_default_backend_depends_on_device(device):
    assert is_eigh_called(covlib.ridge_ot_loss, device) == (device == "cpu")


def test_nested_contexts_restore_previous_backend_after_exception(device):
    with covlib.use_backend("matmul"):
        with pytest.raises(ZeroDivisionError), covlib.use_backend("eigh"):
            assert is_eigh_called(covlib.ridge_ot_loss, device)
            raise ZeroDivisionError
        assert not is_eigh_called(covlib.ridge_ot_loss, device)


def test_backend_is_local_to_thread():
    with covlib.use_backend("matmul"), ThreadPoolExecutor(1) as executor:
        assert executor.submit(is_eigh_called, covlib.ridge_ot_loss).result()


def test_unknown_backend_raises():
    with pytest.raises(ValueError, match="got 'svd'"), covlib.use_backend("svd"):
        pass


@pytest.mark.slow
def test_backend_applies_to_compiled_loss_without_recompilation():
    compiled = torch.compile(covlib.ridge_ot_loss, backend="aot_eager", fullgraph=True)
    assert is_eigh_called(compiled)
    with covlib.use_backend("matmul"), torch.compiler.set_stance("fail_on_recompile"):
        assert not is_eigh_called(compiled)


@pytest.mark.slow
def test_context_inside_compiled_function_applies():
    def compute_loss(x, y):
        with covlib.use_backend("matmul"):
            return covlib.ridge_ot_loss(x, y)

    assert not is_eigh_called(torch.compile(compute_loss, backend="aot_eager"))


@for_all_losses
@for_wide_and_tall
def test_backends_agree_under_autocast_and_tf32(name, shape, device):
    loss = get_loss(name, **({"steps": 7} if name == "scale_quotient" else {}))
    expected = compute_value_and_gradient(loss, *make_batches(*shape, dtype=torch.float64))
    x, y = make_batches(*shape, device=device)
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        for backend in "eigh", "matmul":
            with covlib.use_backend(backend), torch.autocast(device, torch.bfloat16):
                actual = compute_value_and_gradient(loss, x, y)
            assert compute_relative_error(actual[0].cpu(), expected[0]) < 1e-6
            assert compute_relative_error(actual[1].cpu(), expected[1]) < 1e-5
    finally:
        torch.set_float32_matmul_precision(previous_precision)
