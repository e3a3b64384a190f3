"""Each covariance loss's forward and backward pass, beside its peers'. Peers run in float64.

A size is (n, p): the samples in each batch, and the features. The timed inputs are the `speed`
study's ConvNet features, because the quotient's number of solver steps depends on the data.
"""

from functools import partial

import pytest
from benchmarks.inputs import format_shape, get_covlib_loss, make_features
from benchmarks.targets import is_available, limit_slowdown, require_speedup

from covlib.lab.benchmarks.convnet_features import extract_convnet_features
from covlib.lab.benchmarks.harness import LOSS_OPTIONS, make_forward_backward
from covlib.lab.benchmarks.memory import LOW_RANK_LOSSES, measure_runtime_and_memory
from covlib.lab.benchmarks.peers import PEERS
from covlib.lab.options import RunOptions
from covlib.lab.studies.speed import TRAINING_SHAPES

SMALL_SHAPE = 8, 24
FULL_RANK_SHAPES = [(96, 160), (72, 104), (144, 208), (224, 320)]  # n < p ≤ 2n
TALL_SHAPES = [(32, 32), (320, 32), (384, 128), (1280, 128), (512, 512)]  # n ≥ p
SHAPES = [*TRAINING_SHAPES, *FULL_RANK_SHAPES, *TALL_SHAPES]
WIDE_SHAPE = 128, 2048

#: The speedup of ridge-OT, Bures and the affine-invariant loss where p is much larger than n.
LOW_RANK_SPEEDUPS = {(128, 512): 10, (64, 512): 40, WIDE_SHAPE: 200}


def get_min_speedup(shape):
    """Return the target speedup of ridge-OT, Bures and the affine-invariant loss."""
    return 1 if shape in TALL_SHAPES else LOW_RANK_SPEEDUPS.get(shape, 2)


def list_available(*implementations):
    return list(filter(is_available, implementations))


@pytest.fixture
def batches(size, request):
    if size == SMALL_SHAPE:
        return make_features(*size)
    n, p = size
    features = extract_convnet_features(request.getfixturevalue("cifar10_directory"), max(p, 512))
    return [domain[:n, :p].contiguous() for domain in features]


def make_benchmark_function(implementation, peer_loss_name, x, y):
    """Return the forward and backward pass of a peer of `peer_loss_name`, or of a covlib loss."""
    if peer := PEERS[peer_loss_name].get(implementation):
        peer_loss = partial(peer, **LOSS_OPTIONS[peer_loss_name])
        return make_forward_backward(peer_loss, x.double(), y.double())
    return make_forward_backward(get_covlib_loss(implementation), x, y)


@pytest.mark.sizes(timed=[*SHAPES, WIDE_SHAPE], untimed=[SMALL_SHAPE])
@pytest.mark.parametrize(
    "implementation", list_available("ridge_ot", "kl_uot", "bures", *PEERS["bures"])
)
def test_transport_losses(measure, size, batches, implementation):
    """No library has ridge-OT or KL-UOT, so the peers' Bures distance is their baseline."""
    targets = [
        require_speedup(get_min_speedup(size), over=PEERS["bures"], of="ridge_ot"),
        require_speedup(get_min_speedup(size), over=PEERS["bures"], of="bures"),
        limit_slowdown(1.5, of="kl_uot", over="ridge_ot"),
    ]
    if size[0] >= size[1]:
        targets.append(require_speedup(1, over=PEERS["bures"], of="kl_uot"))
    function = make_benchmark_function(implementation, "bures", *batches)
    measure(function, f"transport {format_shape(size)}", implementation, targets)


@pytest.mark.sizes(timed=[*SHAPES, WIDE_SHAPE], untimed=[SMALL_SHAPE])
@pytest.mark.parametrize(
    "implementation", list_available("airm", "correlation_airm", *PEERS["airm"])
)
def test_affine_invariant_losses(measure, size, batches, implementation):
    targets = [
        require_speedup(get_min_speedup(size), over=PEERS["airm"], of="airm"),
        limit_slowdown(1.3, of="correlation_airm", over="airm"),
    ]
    if size[0] >= size[1]:
        targets.append(require_speedup(1, over=PEERS["airm"], of="correlation_airm"))
    function = make_benchmark_function(implementation, "airm", *batches)
    measure(function, f"affine-invariant {format_shape(size)}", implementation, targets)


@pytest.mark.sizes(timed=[*TRAINING_SHAPES, *TALL_SHAPES], untimed=[SMALL_SHAPE])
@pytest.mark.parametrize("implementation", ["scale_quotient", "plain recipe"])
def test_scale_quotient(measure, size, batches, implementation):
    min_speedup = 1 if size in TALL_SHAPES else 3
    target = require_speedup(min_speedup, over=["plain recipe"], of="scale_quotient")
    function = make_benchmark_function(implementation, "scale_quotient", *batches)
    measure(function, f"quotient {format_shape(size)}", implementation, [target])


@pytest.mark.sizes(timed=[(64, 128), (128, 128), (64, 256)], untimed=[SMALL_SHAPE])
@pytest.mark.parametrize("implementation", list_available("scale_quotient", "geomstats"))
def test_scale_quotient_against_geomstats(measure, size, batches, implementation):
    """geomstats computes the value only, and takes minutes at larger shapes."""
    target = require_speedup(25, over=["geomstats"], of="scale_quotient")
    function = make_benchmark_function(implementation, "scale_quotient", *batches)
    measure(function, f"converged quotient {format_shape(size)}", implementation, [target])


@pytest.mark.sizes(timed=[(32, 256), (64, 512), *TALL_SHAPES], untimed=[SMALL_SHAPE])
@pytest.mark.parametrize("use_covlib", [True, False], ids=["covlib", "formula"])
@pytest.mark.parametrize("loss_name", ["coral", "correlation"])
def test_entrywise_losses(measure, size, batches, loss_name, use_covlib):
    implementation = loss_name if use_covlib else "p × p formula"
    min_speedup = 1 if size in TALL_SHAPES else 3
    target = require_speedup(min_speedup, over=["p × p formula"], of=loss_name)
    function = make_benchmark_function(implementation, loss_name, *batches)
    measure(function, f"{loss_name} {format_shape(size)}", implementation, [target])


# These start a process. The `speed` study's smoke profile covers that code in `make test`.
@pytest.mark.timed_only
def test_peak_memory_of_wide_batches(report_memory):
    size = 128, 20_480
    metrics = measure_runtime_and_memory(LOW_RANK_LOSSES, size, RunOptions())
    report_memory(f"covariance losses {format_shape(size)}", metrics["megabytes"], 500)


@pytest.mark.timed_only
def test_peak_memory_of_mmd(report_memory):
    size = 10_000, 128
    metrics = measure_runtime_and_memory(["mmd"], size, RunOptions())
    report_memory(f"mmd {format_shape(size)}", metrics["megabytes"])
