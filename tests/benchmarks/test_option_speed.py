"""MMD beside its peers, `torch.vmap` beside a loop, and the overhead of each loss option."""

from functools import partial

import pytest
import torch
from benchmarks.inputs import format_shape, get_covlib_loss, make_features
from benchmarks.targets import is_available, limit_slowdown, require_speedup

import covlib
from covlib.lab.benchmarks.harness import COVLIB_LOSSES, LOSS_OPTIONS, make_forward_backward
from covlib.lab.benchmarks.peers import PEERS
from covlib.lab.benchmarks.reference import compute_relative_error


def compute_kernel_width(x, y):
    """Return the root of the pooled samples' total variance. covlib's h is twice its square."""
    samples = torch.cat([x, y], -2).detach()
    return (samples - samples.mean(-2, keepdim=True)).square().sum(-1).mean(-1).sqrt()


def geomloss_mmd_loss(x, y):
    """Use the tensorized backend, because the linear-memory ones need KeOps and a compiler."""
    from geomloss import SamplesLoss

    width = compute_kernel_width(x, y)
    blur = width[:, None, None] if width.ndim else width
    return 2 * SamplesLoss("gaussian", blur=blur, backend="tensorized")(x, y)


def skada_mmd_loss(x, y):
    """Use one bandwidth, not skada's default 33. Its kernel takes the unsquared distance."""
    from skada.deep.losses import dan_loss

    return dan_loss(x, y, sigmas=compute_kernel_width(x, y).unsqueeze(0))


MMD_LOSSES = {"covlib": covlib.mmd_loss, "geomloss": geomloss_mmd_loss, "skada": skada_mmd_loss}
AVAILABLE_MMD_LOSSES = [
    name
    for name in filter(is_available, MMD_LOSSES)
    if name != "skada" or is_available("skorch")  # skada.deep imports skorch.
]

#: The peers that accept a stack of pairs, and whose values sum to the pairs' losses.
BATCHED_PEERS = PEERS | {
    "ridge_ot": {},
    "scale_quotient": {},
    "mmd": {"geomloss": geomloss_mmd_loss},
}


@pytest.mark.sizes(
    timed=[(64, 128), (250, 128), (1000, 128), (1000, 16), (2000, 128), (10_000, 128)],
    untimed=[(8, 4)],
)
@pytest.mark.parametrize("implementation", AVAILABLE_MMD_LOSSES)
def test_mmd(measure, size, implementation):
    """The peers run in float64, because their float32 result cancels on nearly equal batches."""
    dtype = torch.float32 if implementation == "covlib" else torch.float64
    x, y = (batch.to(dtype) for batch in make_features(*size))
    function = make_forward_backward(MMD_LOSSES[implementation], x, y)
    target = require_speedup(2, over=["geomloss", "skada"])
    measure(function, f"mmd {format_shape(size)}", implementation, [target])


def compute_in_loop(loss, xs, ys):
    return torch.stack([loss(x, y) for x, y in zip(xs, ys, strict=True)])


@pytest.mark.sizes(timed=[(32, 64, 32)], untimed=[(2, 16, 4)])
@pytest.mark.parametrize(
    ("loss_name", "implementation"),
    [
        (loss_name, implementation)
        for loss_name in COVLIB_LOSSES
        for implementation in filter(is_available, ["vmap", "loop", *BATCHED_PEERS[loss_name]])
    ],
)
def test_vmap(measure, size, loss_name, implementation):
    """A size is (pairs, samples, features)."""
    xs, ys = make_features(*size)
    loss, peers = get_covlib_loss(loss_name), BATCHED_PEERS[loss_name]
    expected = compute_in_loop(loss, xs, ys).sum()
    if implementation == "vmap":
        batched_loss = torch.vmap(loss)
    elif implementation == "loop":
        batched_loss = partial(compute_in_loop, loss)
    else:
        batched_loss = partial(peers[implementation], **LOSS_OPTIONS[loss_name])
        xs, ys = xs.double(), ys.double()
    assert compute_relative_error(batched_loss(xs, ys).sum(), expected) < 1e-4

    targets = [require_speedup(3, over=["loop"], of="vmap")]
    if peers:
        targets.append(require_speedup(2, over=peers, of="vmap"))
    function = make_forward_backward(lambda x, y: batched_loss(x, y).sum(), xs, ys)
    measure(function, f"{loss_name} on {format_shape(size)}", implementation, targets)


def make_options(variant, sample_count):
    """Return the keyword arguments of a variant. The mask drops one sample, so it saves no work."""
    weights = torch.linspace(0.1, 1, sample_count)
    mask = torch.arange(sample_count) > 0
    return {
        "default": {},
        "weights": {"x_weights": weights, "y_weights": weights},
        "mask": {"x_weights": mask, "y_weights": mask},
        "means": {"means": True},
        "debias": {"debias": True},
    }[variant]


@pytest.mark.sizes(timed=[(64, 128), (100, 300), (128, 512)], untimed=[(8, 24)])
@pytest.mark.parametrize(
    ("loss_name", "variant"),
    [
        (loss_name, variant)
        for loss_name in ("ridge_ot", "kl_uot", "bures", "airm", "correlation_airm", "coral", "mmd")
        for variant in ("default", "weights", "mask", "means", "debias")
        if variant != "means" or loss_name not in ("correlation_airm", "mmd")
    ],
)
def test_option_overhead(measure, size, loss_name, variant):
    """`debias` evaluates the loss several times, so it has no target."""
    loss = get_covlib_loss(loss_name, **make_options(variant, size[0]))
    targets = []
    if variant not in ("default", "debias"):
        targets.append(limit_slowdown(1.2, of=variant, over="default"))
    function = make_forward_backward(loss, *make_features(*size))
    measure(function, f"{loss_name} options {format_shape(size)}", variant, targets)
