"""The matmul backend: its accuracy on a CPU, its lack of host syncs, and CUDA graph capture."""

import math

import pytest
import torch
from cases import (
    LOSS_OPTIONS,
    SPECTRAL_LOSSES,
    TRANSPORT_LOSSES,
    assert_default_solver_is_accurate,
    assert_matches_reference,
    for_covariance_losses,
    for_wide_and_tall,
    get_loss,
    make_batches,
    use_matmul_backend,
)
from torch.utils._python_dispatch import TorchDispatchMode

import covlib
from covlib.lab.benchmarks.reference import compute_relative_error, compute_value_and_gradient
from covlib.losses._linalg import matrix_functions

for_spectral_losses = pytest.mark.parametrize("name", SPECTRAL_LOSSES)
# Parts of the names of operators that run on the meta device, but on CUDA read an error code or
# copy from the host.
HOST_SYNC_OPERATORS = (
    "eig", "svd", "_qr", "lu_", "inv_ex", "solve_ex", "cholesky_inverse", "cholesky_solve",
    "check_errors", "lift_fresh",
)  # fmt: skip


def get_loss_with_steps(name, steps):
    """Return the loss, with `steps` if it is the quotient. The matmul backend runs every step."""
    return get_loss(name, steps=steps) if name == "scale_quotient" else get_loss(name)


def assert_matmul_backend_is_accurate(name, x, y):
    """Compare the matmul backend with the reference, or for the quotient with the eigh backend."""
    if name != "scale_quotient":
        with use_matmul_backend():
            assert_matches_reference(name, x, y)
        return
    expected_value, expected_gradient = compute_value_and_gradient(
        get_loss(name), x.double(), y.double()
    )
    with use_matmul_backend():
        value, gradient = compute_value_and_gradient(get_loss(name, steps=7), x, y)
        assert_default_solver_is_accurate(x, y, expected_value, **LOSS_OPTIONS[name])
    assert compute_relative_error(value, expected_value) < 1e-6
    assert compute_relative_error(gradient, expected_gradient) < 1e-5


def make_orthogonal_matrices(size):
    """Return two random orthogonal matrices in float64."""
    noise = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(noise.double()).Q


@pytest.mark.parametrize("log10_condition", [0.01, 2, 6, 10])
@pytest.mark.parametrize("small_value_count", [1, 11])
def test_polar_factor_is_accurate_at_condition_bound(log10_condition, small_value_count):
    condition = 10.0**log10_condition
    left, right = make_orthogonal_matrices(12)
    singular_values = torch.tensor([condition] * (12 - small_value_count) + [1] * small_value_count)
    actual = matrix_functions.compute_polar_factor(left * singular_values @ right.T, condition)
    assert (actual.T @ actual - torch.eye(12)).norm() < 1e-14
    assert (actual - left @ right.T).norm() < 1e-13 * condition


@pytest.mark.parametrize("log10_bound", [1e-9, 1e-4, 0.1, 1, 1.7, 3])
def test_logarithm_is_accurate_at_eigenvalue_bound(log10_bound):
    basis, _ = make_orthogonal_matrices(12)
    eigenvalues = torch.logspace(-log10_bound, log10_bound, 12, dtype=torch.float64)
    actual = matrix_functions.compute_logarithm(basis * eigenvalues @ basis.T, 10**log10_bound)
    expected = basis * eigenvalues.log() @ basis.T
    tolerance = matrix_functions.LOG_TOLERANCE * expected.norm() + 1e-14
    assert (actual - expected).norm() < tolerance


@pytest.mark.parametrize("max_gap", [0.5, 10, 40])
def test_eigengap_operator_matches_eigenbasis_scaling(max_gap):
    basis, other_matrix = make_orthogonal_matrices(12)
    eigenvalues = torch.linspace(0, max_gap, 12).double()
    symmetric = other_matrix + other_matrix.T

    def compute_scale(gaps):
        return (gaps.square() + 4 * math.pi**2).reciprocal()

    matrix = basis * eigenvalues @ basis.T
    operator = matrix_functions.make_eigengap_operator(matrix, compute_scale, max_gap, 1e-6)
    scales = compute_scale(eigenvalues - eigenvalues[:, None])
    expected = basis @ (scales * (basis.T @ symmetric @ basis)) @ basis.T
    assert compute_relative_error(operator(symmetric), expected) < 1e-6


@for_spectral_losses
@pytest.mark.parametrize("shape", [(3, 3, 2), (2, 30, 9), (6, 4, 8), (5, 7, 60), (24, 24, 32)])
def test_loss_is_accurate_across_shapes(name, shape):
    assert_matmul_backend_is_accurate(name, *make_batches(*shape))


@for_spectral_losses
@for_wide_and_tall
@pytest.mark.parametrize("case", ["repeated samples", "dead channels", "constant batch"])
def test_loss_is_accurate_on_degenerate_batches(name, shape, case):
    x, y = make_batches(*shape)
    if case == "repeated samples":
        x[2:4], y[1] = x[0], x[1]
    elif case == "dead channels":
        x[:, 0], x[:, 1], y[:, 1], y[:, 2] = 0, 0.1, 0, -7.3
    else:
        x[:] = 0.1
    assert_matmul_backend_is_accurate(name, x, y)


@pytest.mark.parametrize("dead_count", [3, 25, 59])
def test_correlation_airm_reduces_wide_batches_with_dead_channels(dead_count):
    x, y = make_batches(5, 7, 60)
    x[:, :dead_count], y[:, 20:40] = 0, 1
    assert_matches_reference("correlation_airm", x, y)
    assert_matmul_backend_is_accurate("correlation_airm", x, y)


@for_spectral_losses
@for_wide_and_tall
@pytest.mark.parametrize("scale", [1e-50, 1e50])
def test_backends_agree_at_extreme_scales(name, shape, scale):
    x, y = (scale * batch for batch in make_batches(*shape, dtype=torch.float64))
    loss = get_loss_with_steps(name, 0)
    with use_matmul_backend():
        results = compute_value_and_gradient(loss, x, y)
    for actual, expected in zip(results, compute_value_and_gradient(loss, x, y), strict=True):
        magnitude = expected.abs().max()  # Dividing by it keeps the norms from overflowing.
        assert compute_relative_error(actual / magnitude, expected / magnitude) < 1e-6


@for_spectral_losses
@for_wide_and_tall
def test_non_finite_input_gives_nan(name, shape):
    x, y = make_batches(*shape)
    x[1, 2] = torch.inf
    with use_matmul_backend():
        value, gradient = compute_value_and_gradient(get_loss_with_steps(name, 1), x, y)
    assert value.isnan()
    assert gradient.isnan().all()


@pytest.mark.parametrize("eps", [0.003, 0.1, 1])
def test_quotient_default_solver_and_first_step_match_eigh(eps):
    x, y = make_batches(8, 10, 16)
    loss = get_loss("scale_quotient", eps=eps)
    with use_matmul_backend():
        default_value, one_step_value = loss(x, y, steps=None), loss(x, y, steps=1)
    assert compute_relative_error(default_value, loss(x, y, steps=50)) < 1e-4
    assert compute_relative_error(one_step_value, loss(x, y, steps=1)) < 1e-3


def test_quotient_with_huge_ridge_is_zero():
    with use_matmul_backend():
        assert covlib.scale_quotient_loss(*make_batches(5, 7, 6), eps=1e20, steps=1) < 1e-20


class OperatorRecorder(TorchDispatchMode):
    """Records the name of each ATen operator that runs inside the context."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.names.add(operator.__name__)
        with self:  # Inference mode does not decompose composite operators before dispatching.
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        return operator(*args, **kwargs)

    def find_host_syncs(self):
        return [name for name in self.names if any(part in name for part in HOST_SYNC_OPERATORS)]


@for_covariance_losses
@for_wide_and_tall
def test_loss_calls_no_host_sync_operator(name, shape):
    x, y = make_batches(*shape)
    with use_matmul_backend(), OperatorRecorder() as recorder:
        compute_value_and_gradient(get_loss_with_steps(name, 2), x, y)
    assert "mm.default" in recorder.names
    assert not recorder.find_host_syncs()


@pytest.mark.parametrize("name", TRANSPORT_LOSSES)
@for_wide_and_tall
def test_zero_ridge_calls_no_host_sync_operator(name, shape):
    x, y = make_batches(*shape)
    with use_matmul_backend(), OperatorRecorder() as recorder:
        compute_value_and_gradient(get_loss(name, eps=0, means=True), x, y)
    assert not recorder.find_host_syncs()


def test_recorder_detects_host_syncs_of_eigh_backend():
    with OperatorRecorder() as recorder:
        covlib.ridge_ot_loss(*make_batches(5, 7, 20))
    assert len(recorder.find_host_syncs()) >= 3


@pytest.mark.slow
@for_covariance_losses
@pytest.mark.parametrize("shape", [(5, 7, 60), (19, 14, 6)], ids=["wide", "tall"])
def test_loss_runs_on_meta_device(name, shape):
    """Reading a tensor's value raises on the meta device."""
    x, y = make_batches(*shape, device="meta")
    options = {"steps": 2, "eps": 30} if name == "scale_quotient" else {}
    value, gradient = compute_value_and_gradient(get_loss(name, **options), x, y)
    assert value.is_meta
    assert gradient.shape == (len(x) + len(y), shape[2])


@pytest.mark.cuda_graph
@pytest.mark.cuda
@for_covariance_losses
@pytest.mark.parametrize("shape", [(32, 32, 256), (200, 150, 48)], ids=["wide", "tall"])
def test_cuda_graph_replays_on_new_batches(name, shape):
    loss = get_loss_with_steps(name, 8)
    static_inputs = tuple(batch.requires_grad_() for batch in make_batches(*shape, device="cuda"))
    graphed_loss = torch.cuda.make_graphed_callables(lambda x, y: loss(x, y), static_inputs)
    for scale, dead_count in (
        (1, 0),
        (1e3, 5),
    ):  # The eigh backend takes other branches on the second.
        x, y = (scale * batch for batch in make_batches(*shape, seed=1))
        x[:, :dead_count] = 0
        results = compute_value_and_gradient(graphed_loss, x.cuda(), y.cuda())
        for actual, expected in zip(
            results, compute_value_and_gradient(get_loss(name), x, y), strict=True
        ):
            assert compute_relative_error(actual.cpu(), expected) < 1e-5


@pytest.mark.cuda
@for_covariance_losses
@for_wide_and_tall
def test_cuda_loss_never_synchronizes(name, shape):
    x, y = make_batches(*shape, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        value, _ = compute_value_and_gradient(get_loss_with_steps(name, 8), x, y)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compute_relative_error(value.cpu(), get_loss(name)(x.cpu(), y.cpu())) < 1e-5
