"""The `backends` stage of the `speed` study: each backend's error and runtime on a GPU.

The baseline is a short PyTorch implementation of the same loss, differentiated by autograd.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import covlib

from ...losses import defaults
from ...losses._linalg.backend import Backend
from ..config import Config
from ..options import RunOptions
from ..training.speedups import QUOTIENT_STEPS, capture_graph
from . import peers
from .convnet_features import extract_convnet_features
from .harness import COVLIB_LOSSES, REFERENCE_LOSSES, BenchmarkCase, measure_cases
from .reference import LossFunction, compute_relative_error, compute_value_and_gradient

_NETWORK_WIDTH = 512


def _compute_bures_singular_values(a: Tensor, b: Tensor) -> Tensor:
    """Return the eigenvalues of (A^½ B A^½)^½, by one Cholesky factorization and one `eigvalsh`."""
    factor = torch.linalg.cholesky(b)
    return torch.linalg.eigvalsh(factor.mT @ a @ factor).sqrt()


def _ridge_ot_loss(x: Tensor, y: Tensor, kappa: float, eps: float) -> Tensor:
    p = x.shape[1]
    a, b = (peers.compute_ridged_covariance(batch, eps) / (kappa * p) for batch in (x, y))
    identity = torch.eye(p, dtype=x.dtype, device=x.device)
    logdets = (identity + a).logdet() + (identity + b).logdet()
    return (logdets - 2 * _compute_bures_singular_values(a, b).log1p().sum()) / p


def _bures_loss(x: Tensor, y: Tensor, eps: float) -> Tensor:
    a, b = (peers.compute_ridged_covariance(batch, eps) for batch in (x, y))
    return a.trace() + b.trace() - 2 * _compute_bures_singular_values(a, b).sum()


def _compute_squared_airm(factor_x: Tensor, factor_y: Tensor) -> Tensor:
    """Return the squared affine-invariant distance between two matrices, from Cholesky factors."""
    whitened = torch.linalg.solve_triangular(factor_x, factor_y, upper=False)
    return torch.linalg.eigvalsh(whitened @ whitened.mT).log().square().sum()


def _scale_quotient_loss(x: Tensor, y: Tensor, eps: float, steps: int = 3) -> Tensor:
    """Minimize over the log-scales by gradient descent, with step 0.1 for a Hessian near 8·I."""
    factor_x, factor_y = (
        torch.linalg.cholesky(peers.compute_correlation(batch, eps)) for batch in (x, y)
    )
    log_scales = x.new_zeros(x.shape[1], 1)
    for _ in range(steps):
        scales = log_scales.requires_grad_().exp()
        distance = _compute_squared_airm(factor_x.detach(), scales * factor_y.detach())
        log_scales = log_scales.detach() - 0.1 * torch.autograd.grad(distance, log_scales)[0]
    return _compute_squared_airm(factor_x, log_scales.exp() * factor_y)


def _mmd_loss(x: Tensor, y: Tensor) -> Tensor:
    samples = torch.cat([x, y])
    squared_norms = samples.square().sum(1)
    distances = squared_norms[:, None] + squared_norms - 2 * samples @ samples.mT
    weights = torch.cat([x.new_full((len(x),), 1 / len(x)), y.new_full((len(y),), -1 / len(y))])
    return weights @ (distances / -distances.detach().mean()).exp() @ weights


#: For each timed loss: its default options, and its plain PyTorch implementation.
PLAIN_LOSSES: dict[str, tuple[dict[str, float], Callable[..., Tensor]]] = {
    "ridge_ot": ({"kappa": defaults.KAPPA, "eps": defaults.TRANSPORT_EPS}, _ridge_ot_loss),
    "bures": ({"eps": defaults.TRANSPORT_EPS}, _bures_loss),
    "scale_quotient": ({"eps": defaults.AFFINE_EPS}, _scale_quotient_loss),
    "correlation_airm": ({"eps": defaults.AFFINE_EPS}, partial(_scale_quotient_loss, steps=0)),
    "coral": ({}, peers.PEERS["coral"]["p × p formula"]),
    "mmd": ({}, _mmd_loss),
}
_CAPTURABLE_PLAIN_LOSSES = "coral", "mmd"  # The others call eigvalsh, which synchronizes.


def compare_backends(config: Config, run_options: RunOptions) -> dict[str, Any]:
    """Return the metrics of the loss `config["method"]` at one batch size and width."""
    features = extract_convnet_features(
        run_options.data_directory, _NETWORK_WIDTH, run_options.device
    )
    x, y = (domain[: config["batch"], : config["width"]].contiguous() for domain in features)
    cases = generate_backend_cases(config["method"], x, y, run_options.is_enabled("graph"))
    return {"results": measure_cases(cases, run_options)}


def generate_backend_cases(
    loss_name: str, x: Tensor, y: Tensor, use_graph: bool
) -> Iterator[BenchmarkCase]:
    """Yield a case for each backend and for plain PyTorch, also in CUDA graphs if `use_graph`."""
    options, plain_function = PLAIN_LOSSES[loss_name]
    covlib_loss = partial(COVLIB_LOSSES[loss_name], **options)
    plain_loss = partial(plain_function, **options)
    reference_loss = partial(REFERENCE_LOSSES[loss_name], **options)
    expected = compute_value_and_gradient(reference_loss, x.double(), y.double())
    make_case = partial(_make_case, loss_name, x, y, expected)

    for backend in "eigh", "matmul":
        yield make_case(backend, partial(_call_with_backend, backend, covlib_loss))
    for dtype in torch.float32, torch.float64:
        yield make_case("plain", plain_loss, dtype)
        if use_graph and loss_name in _CAPTURABLE_PLAIN_LOSSES:
            yield make_case("plain graph", plain_loss, dtype, capture=True)
        if loss_name == "bures":
            yield make_case("unridged", peers.unridged_bures_loss, dtype)
    if use_graph:
        if loss_name == "scale_quotient":
            covlib_loss = partial(covlib_loss, steps=QUOTIENT_STEPS)
        matmul_loss = partial(_call_with_backend, "matmul", covlib_loss)
        yield make_case("matmul graph", matmul_loss, capture=True)


def _call_with_backend(backend: Backend, loss: LossFunction, x: Tensor, y: Tensor) -> Tensor:
    with covlib.use_backend(backend):
        return loss(x, y)


def _make_case(
    loss_name: str,
    x: Tensor,
    y: Tensor,
    expected: tuple[Tensor, Tensor],
    implementation: str,
    loss: LossFunction,
    dtype: torch.dtype = torch.float32,
    capture: bool = False,
) -> BenchmarkCase:
    """Build a case, in a CUDA graph if `capture`. The errors are those of the timed function."""
    inputs = [batch.to(dtype).detach().requires_grad_() for batch in (x, y)]

    def run_forward_backward() -> list[Tensor]:
        value = loss(*inputs)
        return [value.detach(), *torch.autograd.grad(value, inputs)]

    function = capture_graph(run_forward_backward, x.device) if capture else run_forward_backward
    try:
        value, *gradients = function()
    except torch.linalg.LinAlgError:  # Plain PyTorch in float32, on a singular covariance.
        return BenchmarkCase(loss_name, implementation, dtype, errors={})
    expected_value, expected_gradient = expected
    errors = {
        "value_error": compute_relative_error(value, expected_value),
        "gradient_error": compute_relative_error(torch.cat(gradients), expected_gradient),
    }
    return BenchmarkCase(loss_name, implementation, dtype, errors, function)
