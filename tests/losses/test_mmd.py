"""Behavior that is specific to MMD. The tests that cover all losses cover the rest."""

from functools import partial

import pytest
import torch
from cases import (
    assert_matches_reference,
    compute_relative_error,
    compute_value_and_gradient,
    make_batches,
)
from definitions import compute_expected_loss
from scipy.spatial.distance import cdist
from torch.utils._python_dispatch import TorchDispatchMode

import covlib
from covlib.losses._kernels import mmd


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(mmd, "CPU_TILE_SIZE", 3)


def test_value_matches_scipy():
    x, y = make_batches(5, 9, 20, dtype=torch.float64)
    squared_distances = torch.tensor(cdist(*[torch.cat([x, y])] * 2, "sqeuclidean"))
    gram = (-squared_distances / (0.5 * squared_distances.mean())).exp()
    expected = gram[:5, :5].mean() + gram[5:, 5:].mean() - 2 * gram[:5, 5:].mean()
    assert compute_relative_error(covlib.MMDLoss(bandwidth=0.5)(x, y), expected) < 1e-12


@pytest.mark.parametrize("bandwidth", [0.003, 0.5, 1e6])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e18])
def test_extreme_bandwidths_and_scales(bandwidth, scale, device):
    x, y = make_batches(12, 9, 20, device=device)
    assert_matches_reference("mmd", scale * x, scale * y, bandwidth=bandwidth)


def test_nearly_equal_batches():
    for seed in range(10):
        x, noise = torch.randn(2, 64, 128, generator=torch.Generator().manual_seed(seed))
        assert_matches_reference("mmd", x, x + 1e-4 * noise)


@pytest.mark.parametrize("sample_counts", [(7, 7), (8, 4), (2, 10)])
@pytest.mark.parametrize("debias", [False, True])
def test_sample_counts_that_are_not_multiples_of_the_tile_size(sample_counts, debias, small_tiles):
    x, y = make_batches(*sample_counts, 4, dtype=torch.float64)
    actual = compute_value_and_gradient(partial(covlib.mmd_loss, debias=debias), x, y)
    torch.testing.assert_close(
        actual,
        compute_value_and_gradient(partial(compute_expected_loss, "mmd", debias=debias), x, y),
    )


class TensorSizeRecorder(TorchDispatchMode):
    """Records the number of elements in the largest tensor that any operation returns."""

    max_numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.max_numel = max(self.max_numel, result.numel())
        return result


def test_memory_is_linear_in_sample_count():
    x, y = (batch.requires_grad_() for batch in make_batches(1000, 700, 2))
    saved_sizes = []

    def record_size(tensor):
        saved_sizes.append(tensor.numel())
        return tensor

    with (
        TensorSizeRecorder() as recorder,
        torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor),
    ):
        (gradient,) = torch.autograd.grad(covlib.mmd_loss(x, y), x, create_graph=True)
        gradient.square().sum().backward()
    assert recorder.max_numel == mmd.CPU_TILE_SIZE**2
    assert sum(saved_sizes) < 20 * 1700
    assert x.grad.any()


OPTIONS = {
    "default": {},
    "debiased": {"debias": True, "x_weights": torch.tensor([1, 1, 0, 1, 1, 1, 1]).bool()},
    "weighted": {"bandwidth": 0.3, "y_weights": torch.tensor([0.0, 1, 2, 3, 0.5, 1])},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_second_derivatives(options, small_tiles):
    batches = make_batches(7, 6, 3, dtype=torch.float64)
    vectors = make_batches(7, 6, 3, 1, torch.float64)
    loss = partial(covlib.mmd_loss, **options)
    reference = partial(compute_expected_loss, "mmd", **options)
    for product in torch.autograd.functional.vhp, torch.autograd.functional.hvp:
        torch.testing.assert_close(
            product(loss, batches, vectors), product(reference, batches, vectors)
        )


# Forward mode loads its decompositions by torch.jit.script.
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_nested_torch_func_transforms():
    batches = make_batches(4, 3, 2, dtype=torch.float64)
    vectors = make_batches(4, 3, 2, 1, torch.float64)
    reference = partial(compute_expected_loss, "mmd")
    hessian = torch.autograd.functional.hessian(lambda x: reference(x, batches[1]), batches[0])
    for outer in torch.func.jacrev, torch.func.jacfwd:
        for inner in torch.func.jacrev, torch.func.jacfwd:
            torch.testing.assert_close(outer(inner(covlib.mmd_loss))(*batches), hessian)
    expected_jvp = torch.autograd.functional.jvp(reference, batches, vectors)
    torch.testing.assert_close(torch.func.jvp(covlib.mmd_loss, batches, vectors), expected_jvp)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="bandwidth must be finite and positive; got 0"):
        covlib.MMDLoss(bandwidth=0)
    x, y = make_batches(4, 4, 3)
    with pytest.raises(TypeError, match="y must be a tensor, since MMD needs the samples"):
        covlib.mmd_loss(x, covlib.Moments.of(y))
