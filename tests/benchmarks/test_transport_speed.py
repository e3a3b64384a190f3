"""The transport losses at eps=0, on two views, against stored moments, and without a gradient.

A size is (n, p). The timed inputs have a power-law spectrum, because the runtime depends on the
conditioning, and real features are ill-conditioned.
"""

from functools import partial

import pytest
import torch
from benchmarks.inputs import format_shape
from benchmarks.targets import limit_slowdown, require_speedup

import covlib
from covlib.lab.benchmarks.harness import make_forward_backward
from covlib.lab.benchmarks.peers import compute_frechet_distance, unridged_bures_loss

SMALL_SHAPE = 8, 24
MAX_TARGET_SAMPLE_COUNT = 128  # Larger batches are timed without a target.


def make_correlated_features(n, p, batch_count=2):
    """Return rectified batches, whose variances before the ReLU decay as 1/k."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(p, p, generator=generator) / torch.arange(1, p + 1).sqrt()[:, None]
    return (torch.randn(batch_count, n, p, generator=generator) @ mixing).relu_()


@pytest.mark.sizes(
    timed=[(64, 128), (48, 384), (96, 160), (128, 512), (112, 2048), (256, 512), (512, 1024)],
    untimed=[SMALL_SHAPE],
)
@pytest.mark.parametrize(
    "implementation", ["bures", "ridge_ot", "kl_uot", "FastFID float32", "FastFID float64"]
)
def test_zero_ridge(measure, size, implementation):
    """The competitor is the two-line form of FastFID (Mathiasen and Hvilshøj, arXiv 2009.14075)."""
    x, y = make_correlated_features(*size)
    if implementation.startswith("FastFID"):
        dtype = getattr(torch, implementation.split()[1])
        function = make_forward_backward(unridged_bures_loss, x.to(dtype), y.to(dtype))
    else:
        loss = partial(getattr(covlib, f"{implementation}_loss"), eps=0)
        function = make_forward_backward(loss, x, y)
    targets = [
        require_speedup(2, over=["FastFID float64"], of="bures"),
        require_speedup(1, over=["FastFID float32"], of="bures"),
    ]
    has_targets = size[0] <= MAX_TARGET_SAMPLE_COUNT
    measure(function, f"eps=0 {format_shape(size)}", implementation, targets if has_targets else [])


@pytest.mark.sizes(timed=[(64, 128), (112, 272), (96, 1280)], untimed=[SMALL_SHAPE])
@pytest.mark.parametrize("noise_scale", [None, 0.1, 0.01])
def test_two_views(measure, size, noise_scale):
    """A view adds noise, relative to the features' scale. Release 0.2 took as long on any pair."""
    x, y = make_correlated_features(*size)
    implementation, targets = "independent", []
    if noise_scale is not None:
        noise = torch.randn(2, *size, generator=torch.Generator().manual_seed(1))
        x, y = x + noise_scale * x.std() * noise
        implementation = f"noise {noise_scale}"
        targets.append(limit_slowdown(1.1, of=implementation, over="independent"))
    function = make_forward_backward(covlib.ridge_ot_loss, x, y)
    measure(function, f"two views {format_shape(size)}", implementation, targets)


@pytest.mark.sizes(timed=[(48, 768), (128, 2048)], untimed=[SMALL_SHAPE])
@pytest.mark.parametrize("implementation", ["batch", "moments"])
def test_moments_of_a_batch(measure, size, implementation):
    x, y = make_correlated_features(*size)
    x.requires_grad_()
    target_input = covlib.Moments.of(y) if implementation == "moments" else y
    measure(
        lambda: torch.autograd.grad(covlib.ridge_ot_loss(x, target_input), x),
        f"Moments.of {format_shape(size)}",
        implementation,
        [limit_slowdown(2, of="moments", over="batch")],
    )


@pytest.mark.sizes(timed=[(10_000, 2048)], untimed=[(40, 8)])
@pytest.mark.parametrize("implementation", ["eps=0", "default eps", "SciPy"])
def test_frechet_distance(measure, size, implementation):
    x, y = make_correlated_features(*size)
    compute_distance = {
        "eps=0": partial(covlib.bures_loss, means=True, eps=0),
        "default eps": partial(covlib.bures_loss, means=True),
        "SciPy": compute_frechet_distance,
    }[implementation]
    targets = [require_speedup(4, over=["SciPy"], of=name) for name in ("eps=0", "default eps")]
    group = f"Fréchet distance {format_shape(size)}"
    measure(partial(compute_distance, x, y), group, implementation, targets, is_slow=True)
