"""The `speed` study's plan and measurements. No test here depends on a runtime."""

import math

import pytest
import torch

from covlib import paths
from covlib.lab.benchmarks import harness, peer_comparison
from covlib.lab.benchmarks.backend_comparison import PLAIN_LOSSES, generate_backend_cases
from covlib.lab.benchmarks.reference import compute_value_and_gradient
from covlib.lab.config import get_config_key
from covlib.lab.options import RunOptions
from covlib.lab.runner.records import read_records
from covlib.lab.studies.speed import SPEED

RETIRED_STAGES = {"loop", "options"}


@pytest.fixture
def batches():
    x, y = torch.randn(2, 24, 8, generator=torch.Generator().manual_seed(0))
    return x, y @ torch.ones(8, 8).triu() / 2


def test_gpu_and_cpu_records_have_separate_files(tmp_path):
    assert SPEED.get_records_path(RunOptions(runs_dir=tmp_path)).name == "speed.jsonl"
    assert (
        SPEED.get_records_path(RunOptions(runs_dir=tmp_path, device="cuda:1")).name
        == "speed-cuda.jsonl"
    )


def test_committed_records_are_the_plan_and_the_retired_stages():
    records = read_records(SPEED.get_records_path(RunOptions()))
    planned_keys = set(map(get_config_key, SPEED.plan("full", {})))
    assert planned_keys <= records.keys()
    unplanned_stages = {records[key]["config"]["stage"] for key in records.keys() - planned_keys}
    assert unplanned_stages == RETIRED_STAGES


def test_records_of_the_retired_classifier_benchmark_open():
    path = paths.get_committed_runs_directory() / "shift-classifier-speed.jsonl"
    assert len(read_records(path)) == 6


@pytest.mark.parametrize("family", peer_comparison.FAMILIES)
def test_peer_comparison_has_the_committed_keys_and_accurate_results(family, batches, monkeypatch):
    monkeypatch.setattr(peer_comparison, "extract_convnet_features", lambda *_, **__: batches)
    monkeypatch.setattr(harness, "SECONDS_PER_CASE", 1e-9)
    records = read_records(SPEED.get_records_path(RunOptions())).values()
    record = next(record for record in records if record["config"]["method"] == family)
    config = record["config"] | {"libraries": False}

    results = SPEED.execute(config, RunOptions())["metrics"]["results"]

    omitted = "floor", *peer_comparison.LIBRARIES
    expected = {
        key: measurements.keys()
        for key, measurements in record["metrics"]["results"].items()
        if not any(word in key for word in omitted)
    }
    assert {key: measurements.keys() for key, measurements in results.items()} == expected
    for loss_name in peer_comparison.FAMILIES[family]:
        implementation = "covlib converged" if family == "quotient" else "covlib"
        assert results[f"{loss_name}/{implementation}/float32"]["gradient_error"] < 1e-5


@pytest.mark.parametrize("loss_name", PLAIN_LOSSES)
def test_backends_and_plain_pytorch_compute_the_reference_value(loss_name, batches):
    cases = {case.key: case for case in generate_backend_cases(loss_name, *batches, False)}
    for key in "eigh/float32", "matmul/float32", "plain/float32", "plain/float64":
        assert cases[f"{loss_name}/{key}"].errors["value_error"] < 1e-3
    assert ("bures/unridged/float32" in cases) == (loss_name == "bures")


def test_errors_are_relative_and_nan_if_a_decomposition_fails(batches):
    loss = harness.REFERENCE_LOSSES["coral"]
    expected = compute_value_and_gradient(loss, *batches)

    errors = harness.measure_errors(lambda x, y: 1.5 * loss(x, y), *batches, expected)
    assert errors == pytest.approx({"value_error": 0.5, "gradient_error": 0.5})

    errors = harness.measure_errors(
        lambda x, y: torch.linalg.cholesky(-x.T @ x), *batches, expected
    )
    assert math.isnan(errors["gradient_error"])
