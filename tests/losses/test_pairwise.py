"""`pairwise_distances`, against each metric's definition in SciPy and against the losses."""

from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize

import covlib
from covlib.losses import pairwise
from covlib.losses._kernels import newton_solver

for_all_metrics = pytest.mark.parametrize("metric", get_args(pairwise.Metric))


def make_batches(count, n, p, seed=0):
    """Return `count` batches of correlated features, as a `[count, n, p]` array."""
    generator = np.random.default_rng(seed)
    mixing = np.eye(p) + generator.normal(size=(count, p, p)) / (2 * p**0.5)
    return generator.normal(size=(count, n, p)) @ mixing


def compute_covariances(batches):
    return np.stack([np.atleast_2d(np.cov(batch.T)) for batch in batches])


def make_covariances(count, p, seed=0):
    return compute_covariances(make_batches(count, 3 * p + 5, p, seed))


def compute_reference_distance(a, b, metric):
    """Return the textbook distance between two positive-definite matrices."""
    p = len(a)
    if metric == "airm":
        return np.linalg.norm(np.log(linalg.eigvalsh(b, a)))
    if metric == "scale_quotient":

        def compute_objective(u):
            return compute_reference_distance(a, b * np.exp(u + u[:, None]), "airm") ** 2

        return (
            optimize.minimize(compute_objective, np.log(a.diagonal() / b.diagonal()) / 2).fun ** 0.5
        )
    coupling = linalg.sqrtm(linalg.sqrtm(a) @ b @ linalg.sqrtm(a))
    if metric == "bures":
        return np.trace(a + b - 2 * coupling) ** 0.5
    logdets = [np.linalg.slogdet(np.eye(p) + m / (0.01 * p))[1] for m in (a, b, coupling)]
    return (np.dot([1, 1, -2], logdets) / p) ** 0.5


@for_all_metrics
@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 6), st.integers(0, 100))
def test_distances_match_the_definition(metric, first_count, second_count, p, seed):
    first, second = make_covariances(first_count, p, seed), make_covariances(second_count, p, 101)
    expected = [[compute_reference_distance(a, b, metric) for b in second] for a in first]
    actual = covlib.pairwise_distances(first, second, metric)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("airm", {"eps": 0.1}),
        ("bures", {"eps": 1e-4}),
        ("scale_quotient", {"eps": 0.5}),
        ("ridge_ot", {"eps": 1e-4, "kappa": 0.2}),
        ("ridge_ot", {"eps": 0.1, "tau": 3}),
    ],
)
def test_squared_distance_with_a_ridge_equals_the_loss(metric, options):
    batches = make_batches(2, 5, 8)
    batches[0, :, 3] = 1  # A constant feature.
    solver_options = {"steps": 50} if metric == "scale_quotient" else {}
    expected = getattr(covlib, f"{metric}_loss")(
        *torch.tensor(batches), **options, **solver_options
    )
    actual = covlib.pairwise_distances(compute_covariances(batches), metric=metric, **options)
    assert actual[0, 1] ** 2 == pytest.approx(expected.item(), rel=1e-6)


def test_bures_accepts_singular_matrices():
    x, y = batches = make_batches(2, 4, 9)
    x, y = (x - x.mean(0)) / 3**0.5, (y - y.mean(0)) / 3**0.5
    expected = (x**2).sum() + (y**2).sum() - 2 * np.linalg.norm(x @ y.T, "nuc")
    matrices = np.concatenate([compute_covariances(batches), np.zeros((1, 9, 9))])
    actual = covlib.pairwise_distances(matrices, metric="bures")
    np.testing.assert_allclose(actual[0] ** 2, [0, expected, (x**2).sum()], rtol=1e-6)


@pytest.mark.parametrize("metric", ["airm", "bures"])
def test_ill_conditioned_matrices_are_accurate(metric):
    """Commuting matrices have closed forms. `eigvalsh` alone fails this test."""
    rotation = np.linalg.qr(make_batches(1, 6, 6)[0]).Q
    a = np.logspace(0, -9, 6)
    if metric == "airm":
        b = a[::-1]
        expected = np.linalg.norm(np.log(a / b))
    else:
        b = 1.001 * a
        expected = np.linalg.norm(a**0.5 - b**0.5)
    matrices = np.stack([rotation * eigenvalues @ rotation.T for eigenvalues in (a, b)])
    actual = covlib.pairwise_distances(matrices, metric=metric)[0, 1]
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("metric", ["airm", "scale_quotient"])
def test_invariant_metrics_ignore_the_units_of_features(metric):
    matrices, units = make_covariances(3, 5), np.logspace(-15, 3, 5)
    np.testing.assert_allclose(
        covlib.pairwise_distances(matrices * units * units[:, None], metric=metric),
        covlib.pairwise_distances(matrices, metric=metric),
        rtol=1e-9,
    )


@for_all_metrics
def test_one_stack_in_small_chunks_matches_two_stacks(metric, monkeypatch):
    matrices = make_covariances(5, 4)
    expected = covlib.pairwise_distances(matrices, matrices, metric)
    monkeypatch.setattr(pairwise, "_CHUNK_ENTRY_COUNT", 3 * 4 * 4)
    actual = covlib.pairwise_distances(matrices, metric=metric)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert (actual == actual.T).all()
    assert not actual.diagonal().any()


def test_decomposed_chunks_have_a_bounded_size(monkeypatch):
    entry_counts, eigvalsh = [], torch.linalg.eigvalsh

    def record_eigvalsh(matrices):
        entry_counts.append(matrices.numel())
        return eigvalsh(matrices)

    monkeypatch.setattr(torch.linalg, "eigvalsh", record_eigvalsh)
    covlib.pairwise_distances(make_covariances(50, 16))
    assert sum(entry_counts) == 50 * 49 // 2 * 16**2
    assert max(entry_counts) * 8 <= 2**20


@for_all_metrics
def test_empty_stack_gives_an_empty_result(metric):
    matrices = make_covariances(2, 3)
    assert covlib.pairwise_distances(matrices[:0], matrices, metric).shape == (0, 2)
    assert covlib.pairwise_distances(matrices, matrices[:0], metric).shape == (2, 0)


@for_all_metrics
def test_tensor_input_gives_a_tensor_without_a_gradient(metric, device):
    matrices = torch.tensor(make_covariances(3, 4), device=device).float().requires_grad_()
    expected = covlib.pairwise_distances(matrices.numpy(force=True).astype(float), metric=metric)
    with torch.autocast(device), covlib.use_backend("matmul"):
        actual = covlib.pairwise_distances(matrices, metric=metric)
    torch.testing.assert_close(actual, torch.tensor(expected, device=device).float())
    assert not actual.requires_grad


def test_read_only_reversed_array_gives_an_array():
    matrices = make_covariances(3, 4).astype(np.float32)
    matrices.flags.writeable = False
    actual = covlib.pairwise_distances(matrices[::-1])
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, covlib.pairwise_distances(matrices)[::-1, ::-1], rtol=1e-6)


def test_unconverged_quotient_warns(monkeypatch):
    monkeypatch.setattr(newton_solver, "_DEFAULT_MAX_STEPS", 1)
    with pytest.warns(RuntimeWarning, match="did not converge") as warnings:
        covlib.pairwise_distances(make_covariances(3, 6), metric="scale_quotient")
    assert warnings[0].filename == __file__


@for_all_metrics
@pytest.mark.parametrize("eps", [0, 1])
@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, np.nan], [np.nan, 1]], "must be finite"),
        ([[1, 0.5], [0, 1]], "must be symmetric"),
        ([[1, 1.1], [1.1, 1]], "must be positive semi-definite"),
        ([[1, 0], [0, -0.5]], "must be positive semi-definite"),
        ([[0, 1], [1, 0]], "must be positive semi-definite"),
    ],
)
def test_invalid_matrix_raises_with_its_index(matrix, message, eps, metric):
    second = 1e-12 * np.stack([np.eye(2), matrix])
    with pytest.raises(ValueError, match=rf"second\[1\] {message}"):
        covlib.pairwise_distances(np.eye(2)[None], second, metric, eps=eps)


@pytest.mark.parametrize("metric", ["airm", "scale_quotient"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_singular_matrix_requires_a_ridge(metric, dtype):
    """An average reference, as in EEG, lowers the rank by one. Rounding often hides that from Cholesky."""
    batches = make_batches(10, 50, 8)
    matrices = compute_covariances(batches - batches.mean(2, keepdims=True)).astype(dtype)
    for matrix in matrices:
        with pytest.raises(ValueError, match=r"first\[0\] is singular .* Pass a ridge"):
            covlib.pairwise_distances(matrix[None], metric=metric)
    assert np.isfinite(covlib.pairwise_distances(matrices[:3], metric=metric, eps=1e-3)).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"first": [np.eye(2)]}, TypeError, "first must be a tensor or a NumPy array; got list"),
        ({"first": np.ones((1, 2, 2), complex)}, TypeError, "real floating-point dtype"),
        ({"first": np.eye(2)}, ValueError, r"For a single matrix, pass first\[None\]"),
        ({"second": np.ones((3, 5, 2))}, ValueError, r"second must be a stack .* \(3, 5, 2\)"),
        ({"second": np.eye(3)[None]}, ValueError, "matrices of the same size"),
        ({"second": torch.ones(1, 2, 2, device="meta")}, ValueError, "on the same device"),
        ({"metric": "riemann"}, ValueError, "metric must be one of .*'airm'.*; got 'riemann'"),
        ({"tau": 1}, ValueError, 'kappa and tau require metric="ridge_ot"'),
        ({"metric": "ridge_ot", "tau": 1, "kappa": 1}, ValueError, "only one of kappa and tau"),
        ({"eps": -1}, ValueError, "eps must be finite and at least"),
    ],
)
def test_invalid_argument_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        covlib.pairwise_distances(**{"first": np.eye(2)[None]} | arguments)
