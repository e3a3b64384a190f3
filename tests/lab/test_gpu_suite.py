"""The GPU studies and the command `gpu`, with a mock GPU."""

import json
import subprocess
import sys
from itertools import groupby
from typing import NamedTuple

import pytest

from covlib import GradientRatioWeight, paths
from covlib.cli.main import main
from covlib.io import inference
from covlib.lab import studies
from covlib.lab.options import RunOptions
from covlib.lab.planning.cuda_test_study import CudaTestStudy
from covlib.lab.planning.resnet_study import GpuStudy
from covlib.lab.results import Results, load
from covlib.lab.runner import execution, provenance, workers
from covlib.lab.studies.speed import GPU_SPEED_STUDY
from covlib.lab.training.methods import PRIMARY_METHODS

VIEWS_NAME, SHIFT_NAME = STUDY_NAMES = "cifar10-resnet18", "cifar10-resnet18-shift"


class ExecutedRun(NamedTuple):
    study_name: str
    config: dict
    jobs: int


@pytest.fixture
def empty_checkout(monkeypatch, tmp_path):
    """Make `tmp_path` the checkout, with no records and no tests."""
    runs_directory = tmp_path / "reports" / "runs"
    runs_directory.mkdir(parents=True)
    monkeypatch.setattr(paths, "get_committed_runs_directory", lambda: runs_directory)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # Shortens pytest's start-up.
    return tmp_path


@pytest.fixture
def executed_runs(empty_checkout, monkeypatch):
    """Mock a GPU and every run but the CUDA tests. The list receives each `ExecutedRun`."""
    runs = []
    run_locally, execute_run = workers.run_locally, execution.execute_run

    def mock_execute_run(study, run_options, config, source_hash):
        runs.append(ExecutedRun(study.name, config, run_options.jobs))
        if config["stage"] == "tests":
            return execute_run(study, run_options, config, source_hash)
        return {
            "format": 1,
            "config": config,
            "metrics": {"accuracy": 50.0 + config["seed"], "diverged": False},
            "curves": {},
            "provenance": {"data": None, "device": "mock GPU"},
        }

    monkeypatch.setattr(execution, "execute_run", mock_execute_run)
    monkeypatch.setattr(inference, "check_device", lambda device: None)
    monkeypatch.setattr(provenance, "get_device_name", lambda device: "mock GPU")
    monkeypatch.setattr(workers, "run_locally", lambda calls, jobs: run_locally(calls, jobs=1))
    for study_type in GpuStudy, type(GPU_SPEED_STUDY):
        monkeypatch.setattr(study_type, "hash_data", lambda *_: None)
    return runs


def write_cuda_test(checkout, name, body="pass", markers=()):
    """Append a test with the marker `cuda` and `markers` to tests/losses/test_NAME.py."""
    directory = checkout / "tests" / "losses"
    directory.mkdir(parents=True, exist_ok=True)
    decorators = "".join(f"@pytest.mark.{marker}\n" for marker in ("cuda", *markers))
    with (directory / f"test_{name}.py").open("a") as file:
        file.write(f"import pytest\n{decorators}def test_{file.tell()}(): {body}\n")


def get_study_names(runs):
    return {run.study_name for run in runs}


def test_primary_methods_run_first_in_both_studies(executed_runs):
    main(["gpu", "--without=tests"])
    rounds = [(name, list(runs)) for name, runs in groupby(executed_runs, lambda run: run[0])]
    assert [name for name, _ in rounds[:3]] == ["speed", *STUDY_NAMES]
    expected = [(seed, method) for seed in range(3) for method in PRIMARY_METHODS]
    for _, runs in rounds[1:3]:
        assert [(run.config["seed"], run.config["method"]) for run in runs] == expected
    for run in executed_runs:
        assert run.jobs == (1 if run.config["stage"] in ("backends", "step") else 3)


@pytest.mark.parametrize("name", STUDY_NAMES)
def test_every_loss_has_same_rho(name):
    study = studies.get_study(name)
    configs = [config for config in study.plan("full", {}) if config["method"] != "none"]
    for stage, rho, methods in (
        ("main", GradientRatioWeight().rho, study.arms),
        ("high_rho", 0.5, PRIMARY_METHODS),
    ):
        stage_configs = [config for config in configs if config["stage"] == stage]
        actual = {(config["method"], config["rho"], config["on"]) for config in stage_configs}
        assert actual == {(method, rho, "parameters") for method in methods[1:]}


def test_next_call_resumes_from_merged_records(executed_runs, tmp_path):
    first_directory, second_directory = tmp_path / "first", tmp_path / "second"
    main(["gpu", "--without=tests", f"--runs-dir={first_directory}"])
    run_count = len(executed_runs)
    shift_path = first_directory / f"{SHIFT_NAME}.jsonl"
    shift_path.write_text("".join(shift_path.read_text().splitlines(keepends=True)[:-4]))
    main(["merge", *map(str, first_directory.glob("*.jsonl"))])

    main(["gpu", "--without=tests", f"--runs-dir={second_directory}"])
    assert len(executed_runs) == run_count + 4
    main(["merge", *map(str, second_directory.glob("*.jsonl"))])
    assert not Results(GPU_SPEED_STUDY, RunOptions(device="cuda")).missing
    assert not Results(SHIFT_NAME).missing


@pytest.mark.slow
@pytest.mark.parametrize(
    ("without", "deselected_markers"),
    [
        ((), []),
        (("compile",), ["compile"]),
        (("graph",), ["cuda_graph"]),
        (("products",), ["cuda_graph", "matmul_backend"]),
    ],
)
def test_without_deselects_tests_by_marker(without, deselected_markers, empty_checkout):
    """The file's name contains the words that a selection by keyword would match."""
    markers = "slow", "compile", "cuda_graph", "matmul_backend"
    for marker in markers:
        body = f"assert {marker not in deselected_markers}"
        write_cuda_test(empty_checkout, "compile_graph", body, [marker])
    study = CudaTestStudy(name="cuda-tests", without=without)
    (config,) = study.plan("full", {})
    metrics = study.execute(config, RunOptions())["metrics"]
    assert metrics == {"passed": len(markers) - len(deselected_markers), "skipped": 0}


@pytest.mark.slow
def test_failed_cuda_test_stops_suite_until_deselected(executed_runs, empty_checkout):
    write_cuda_test(empty_checkout, "replay", "assert 1 == 2", ["cuda_graph"])
    with pytest.raises(SystemExit, match=r"(?s)failed in tests/losses/test_replay.py.*1 == 2"):
        main(["gpu"])
    assert get_study_names(executed_runs) == {"cuda-tests"}
    main(["gpu", "--without=graph"])
    assert get_study_names(executed_runs) == {"cuda-tests", "speed", *STUDY_NAMES}
    with pytest.raises(SystemExit, match="A CUDA test failed"):
        main(["gpu"])


@pytest.mark.slow
def test_timed_out_cuda_test_is_not_recorded_and_resumes(
    executed_runs, empty_checkout, monkeypatch
):
    for name in "first", "second":
        write_cuda_test(empty_checkout, name)
    run_process, started_paths = subprocess.run, []

    def time_out_second_call(command, **options):
        if "pytest" in command:
            assert 0 < options["timeout"] < 10 * 60
            started_paths.append(command[-1])
            if len(started_paths) == 2:
                raise subprocess.TimeoutExpired(command, options["timeout"])
        return run_process(command, **options)

    monkeypatch.setattr(subprocess, "run", time_out_second_call)
    for expected_counts in [1], [1, 1]:
        main(["gpu", "--max-minutes=10"])
        results = Results(paths.get_committed_runs_directory() / "cuda-tests.jsonl")
        assert results.runs["passed"].tolist() == expected_counts
    expected_names = "first", "second", "second"
    assert started_paths == [f"tests/losses/test_{name}.py" for name in expected_names]


def test_gpu_suite_continues_after_benchmark_error(executed_runs, monkeypatch, capsys):
    monkeypatch.setattr(type(GPU_SPEED_STUDY), "prepare_data", lambda *_: 1 / 0)
    main(["gpu", "--without=tests"])
    assert get_study_names(executed_runs) == set(STUDY_NAMES)
    assert "--without timings" in capsys.readouterr().err


@pytest.mark.slow
def test_gpu_command_imports_no_optional_library():
    code = "import sys, covlib.lab.gpu_suite, covlib.lab.own; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "covlib.lab.results" in imported
    assert {"IPython", "nbformat", "skada", "distributed", "ot"}.isdisjoint(imported)


def test_gpu_command_rejects_full_profile_on_cpu(executed_runs):
    with pytest.raises(SystemExit, match="full profile needs a GPU"):
        main(["gpu", "--device=cpu"])
    assert not executed_runs


def test_gpu_study_rejects_full_profile_on_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(GpuStudy, "hash_data", lambda *_: None)
    with pytest.raises(SystemExit, match="Set device to cuda, or run cifar10-finetune, which"):
        main(["run", VIEWS_NAME, f"--runs-dir={tmp_path}", "--jobs=1"])


@pytest.mark.cuda
@pytest.mark.parametrize("name", STUDY_NAMES)
def test_smoke_profile_on_gpu_does_not_diverge(name, cifar10_directory, tmp_path):
    assert not load(name, "smoke", tmp_path, device="cuda").where()["diverged"].any()


def test_interrupted_study_is_reported_from_complete_seeds(tmp_path):
    committed = Results("cifar10-finetune")
    finished = committed.records[: 2 * len(committed.study.arms) + 2]
    (tmp_path / committed.path.name).write_text("\n".join(map(json.dumps, finished)))
    results = Results(committed.study, runs_dir=tmp_path)
    results.keep_complete_seeds()
    assert results.count_complete_seeds() == 2
    assert results.effect("ridge_ot").seed_count == 2
    assert results.compare_at_equal_compute("coral", 1.1).verdict == "not run"


@pytest.mark.parametrize("name", ["cifar10-resnet18-cpu", "cifar10-resnet18-shift-cpu"])
def test_records_of_retired_study_merge_and_open(name, tmp_path):
    path = paths.get_committed_runs_directory() / f"{name}.jsonl"
    main(["merge", str(path), f"--runs-dir={tmp_path}"])
    merged = Results(tmp_path / path.name)
    assert merged.records == list(map(json.loads, path.read_text().splitlines()))
    assert merged.effect("ridge_ot").seed_count == 3
