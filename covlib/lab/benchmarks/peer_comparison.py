"""The `losses` stage of the `speed` study: each loss's error and runtime, beside its peers'."""

from collections.abc import Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import chain
from typing import Any

from torch import Tensor

import covlib

from ...exceptions import CovlibError
from ..config import Config
from ..options import RunOptions
from .convnet_features import SAMPLE_COUNT, TRAINING_STEPS, extract_convnet_features
from .harness import (
    COVLIB_LOSSES,
    LOSS_OPTIONS,
    REFERENCE_LOSSES,
    BenchmarkCase,
    make_forward_backward,
    measure_cases,
    measure_errors,
)
from .peers import LIBRARIES, PEERS
from .reference import LossFunction, compute_value_and_gradient

#: The losses of a family are compared with each other's peers, so one run times them together.
FAMILIES = {
    "transport": ("ridge_ot", "kl_uot", "bures"),
    "affine": ("airm", "correlation_airm"),
    "quotient": ("scale_quotient",),
    "entrywise": ("coral", "frobenius", "correlation"),
}
MAX_REFERENCE_WIDTH = 512  # The references are too slow above this width, so no error is measured.

_MIN_NETWORK_WIDTH = 512  # Narrower shapes slice the features of one network.
_GEOMSTATS_SHAPES = (64, 128), (128, 128), (64, 256)  # It takes minutes at larger shapes.
_SMALL_EPS = 0.003  # The quotient's tuned eps on Office-31.
_SMALL_EPS_MAX_WIDTH = 128


def compare_with_peers(config: Config, run_options: RunOptions) -> dict[str, Any]:
    """Return the metrics of the family `config["method"]` at one batch size and width."""
    versions = _get_library_versions() if config["libraries"] else {}
    features = extract_convnet_features(
        run_options.data_directory,
        max(config["width"], _MIN_NETWORK_WIDTH),
        steps=config.get("steps", TRAINING_STEPS),
        sample_count=config.get("held_out") or SAMPLE_COUNT,
    )
    x, y = (
        domain[: config["batch"], : config["width"]].to(run_options.device) for domain in features
    )
    cases = chain.from_iterable(
        _generate_cases(loss_name, x, y, config["libraries"])
        for loss_name in FAMILIES[config["method"]]
    )
    with covlib.use_backend(run_options.backend):
        return {"results": measure_cases(cases, run_options), "versions": versions}


def _get_library_versions() -> dict[str, str]:
    """Return the version of each of LIBRARIES, or raise CovlibError if one is not installed."""
    try:
        return {library: version(library) for library in LIBRARIES}
    except PackageNotFoundError as error:
        raise CovlibError(
            f"The full profile of the speed study needs {error.name}. Run: pip install '.[peers]'"
        ) from error


def _generate_cases(
    loss_name: str, x: Tensor, y: Tensor, use_libraries: bool
) -> Iterator[BenchmarkCase]:
    """Yield the cases of covlib and of each peer for one loss, on float32 batches.

    A peer is timed in float64, where it is accurate. In float32 only its errors are measured.
    """
    options = LOSS_OPTIONS[loss_name]
    expected = _compute_reference(loss_name, x, y, **options)
    covlib_loss = partial(COVLIB_LOSSES[loss_name], **options)
    yield _make_timed_case(loss_name, "covlib", covlib_loss, x, y, expected)
    for peer_name, peer_loss in _select_peers(loss_name, x, use_libraries).items():
        yield _make_timed_case(loss_name, peer_name, peer_loss, x.double(), y.double(), expected)
        if expected and peer_name != "geomstats":
            errors = measure_errors(peer_loss, x, y, expected)
            yield BenchmarkCase(loss_name, peer_name, x.dtype, errors)
    if loss_name == "scale_quotient":
        yield from _generate_quotient_variants(x, y, expected)


def _generate_quotient_variants(
    x: Tensor, y: Tensor, expected: tuple[Tensor, Tensor] | None
) -> Iterator[BenchmarkCase]:
    """Yield the quotient's cases with more solver steps, and with a small eps."""
    loss_name = "scale_quotient"
    options = LOSS_OPTIONS[loss_name]

    converged = partial(COVLIB_LOSSES[loss_name], steps=50 if x.is_cpu else 8, **options)
    errors = measure_errors(converged, x, y, expected)
    yield BenchmarkCase(loss_name, "covlib converged", x.dtype, errors)

    five_steps = partial(PEERS[loss_name]["plain recipe"], steps=5, **options)
    yield _make_timed_case(loss_name, "plain recipe, 5 steps", five_steps, x.double(), y.double())

    if x.shape[1] <= _SMALL_EPS_MAX_WIDTH:
        small_eps = partial(COVLIB_LOSSES[loss_name], eps=_SMALL_EPS)
        expected = _compute_reference(loss_name, x, y, eps=_SMALL_EPS)
        yield _make_timed_case(loss_name, "covlib, small ridge", small_eps, x, y, expected)


def _make_timed_case(
    loss_name: str,
    implementation: str,
    loss: LossFunction,
    x: Tensor,
    y: Tensor,
    expected: tuple[Tensor, Tensor] | None = None,
) -> BenchmarkCase:
    function = make_forward_backward(loss, x, y)
    errors = measure_errors(loss, x, y, expected)
    return BenchmarkCase(loss_name, implementation, x.dtype, errors, function)


def _compute_reference(
    loss_name: str, x: Tensor, y: Tensor, **options: float
) -> tuple[Tensor, Tensor] | None:
    """Return the float64 reference's value and gradient, or None above MAX_REFERENCE_WIDTH."""
    if x.shape[1] > MAX_REFERENCE_WIDTH:
        return None
    reference_loss = partial(REFERENCE_LOSSES[loss_name], **options)
    return compute_value_and_gradient(reference_loss, x.double(), y.double())


def _select_peers(loss_name: str, x: Tensor, use_libraries: bool) -> dict[str, LossFunction]:
    """Return the peers that support the device of `x`, and that take seconds at its shape."""
    excluded = set() if use_libraries else set(LIBRARIES)
    if not x.is_cpu or tuple(x.shape) not in _GEOMSTATS_SHAPES:
        excluded.add("geomstats")
    peers = {name: loss for name, loss in PEERS[loss_name].items() if name not in excluded}
    if not x.is_cpu and not peers:
        peers = {"plain recipe": REFERENCE_LOSSES[loss_name]}
    if x.shape[1] > MAX_REFERENCE_WIDTH:  # Keep the first peer, the fastest at smaller widths.
        peers = {name: loss for name, loss in list(peers.items())[:1] if name != "plain recipe"}
    return {name: partial(loss, **LOSS_OPTIONS[loss_name]) for name, loss in peers.items()}
