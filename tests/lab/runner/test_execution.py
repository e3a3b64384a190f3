"""The runner within one process: isolation, locking, deadlines, errors and invalid options."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from small_study import SmallStudy, read_results, read_started_runs, run_study

from covlib.cli.main import main
from covlib.exceptions import CovlibError
from covlib.lab import studies
from covlib.lab.options import RunOptions
from covlib.lab.results import Results
from covlib.lab.runner import execution, records


def test_runs_in_threads_of_one_process_are_isolated(tmp_path, serial_results):
    """A Dask worker with several threads executes runs like this."""
    execute = partial(execution.execute_run, SmallStudy(), RunOptions(data_dir=tmp_path))
    with ThreadPoolExecutor(4) as executor:
        runs = executor.map(execute, SmallStudy().plan("full", {}))
    actual = {run["config"]["seed"]: (run["metrics"], run["curves"]) for run in runs}
    assert actual == serial_results


def test_run_restores_backend_flags_and_rng_state(tmp_path, monkeypatch, request):
    # monkeypatch cannot restore fp32_precision, which is not in the object's __dict__.
    convolution = torch.backends.cudnn.conv
    request.addfinalizer(
        partial(setattr, convolution, "fp32_precision", convolution.fp32_precision)
    )
    convolution.fp32_precision = "ieee"
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    rng_state = torch.get_rng_state()
    assert run_study(tmp_path, SmallStudy(seed_count=1)) == (1, 0)
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.benchmark
    assert torch.equal(rng_state, torch.get_rng_state())


def test_second_runner_waits_for_lock_and_repeats_no_run(
    tmp_path, serial_results, wait_until, capsys
):
    study, run_options = SmallStudy(), RunOptions(data_dir=tmp_path)
    with ThreadPoolExecutor(1) as executor:
        with records.open_writer(tmp_path / "small.jsonl") as writer:
            status = executor.submit(run_study, tmp_path)
            wait_until(lambda: "Waiting for the other runner" in capsys.readouterr().err)
            for config in study.plan("full", {})[:3]:
                writer.append(execution.execute_run(study, run_options, config))
        assert status.result(timeout=120) == (8, 0)
    assert [seed for seed, _ in read_started_runs(tmp_path)] == list(range(8))
    assert read_results(tmp_path) == serial_results


@pytest.mark.parametrize(
    ("max_minutes", "started_count", "recorded_count"), [(0.05, 0, 0), (0.5, 3, 2), (1, 6, 5)]
)
def test_max_minutes_discards_run_in_progress_and_starts_no_other(
    max_minutes, started_count, recorded_count, tmp_path, monkeypatch
):
    """Each run takes 10 seconds of a simulated clock, and the last 4 seconds are for shutdown."""
    started_seeds, start_time = [], time.time()

    def execute(study, config, run_options):
        started_seeds.append(config["seed"])
        run_options.check_deadline()
        return {"metrics": {}, "curves": {}}

    monkeypatch.setattr(SmallStudy, "execute", execute)
    monkeypatch.setattr(time, "time", lambda: start_time + 10 * len(started_seeds))
    status = run_study(tmp_path, max_minutes=max_minutes)
    assert started_seeds == list(range(started_count))
    assert status == (recorded_count, 8 - recorded_count)


def test_worker_with_different_source_returns_error():
    result = execution.execute_run(SmallStudy(), RunOptions(), {}, source_hash="another version")
    assert isinstance(result, CovlibError)
    assert "different covlib source code" in str(result)


class FailingStudy(SmallStudy):
    """Seed 0 diverges, seed 1 succeeds, and seed 2 raises TypeError."""

    def plan(self, profile, records):
        configs = super().plan(profile, records)
        configs[0]["lr"] = 1e30
        configs[2]["options"] = {"epss": 1}
        return configs


def test_diverged_run_is_recorded_and_error_keeps_earlier_runs(tmp_path):
    with pytest.raises(TypeError, match="epss"):
        run_study(tmp_path, FailingStudy())
    (diverged_metrics, _), (converged_metrics, _) = read_results(tmp_path).values()
    assert diverged_metrics["diverged"]
    assert diverged_metrics["accuracy"] == 10
    assert not converged_metrics["diverged"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cifar-mlp", "no study named 'cifar-mlp'.*cifar10-mlp"),
        ("cifar10-mlp --device gpu", "device must be cpu, cuda or cuda:N; got 'gpu'"),
        (f"cifar10-mlp --device cuda:{torch.cuda.device_count()}", r"device .*cuda:\d"),
        ("cifar10-mlp --arms ridge", "no method named 'ridge'.*ridge_ot"),
        ("cifar10-mlp --seeds one", "seeds must be non-negative integers.*got one"),
        ("cifar10-mlp --seeds 7", "has the seed 7"),
        ("cifar10-mlp --jobs 0", "jobs must be a positive number; got 0"),
        ("cifar10-mlp --max-minutes -1", "--max-minutes must be a positive number; got -1"),
        ("cifar10-mlp --without graphs", "without accepts compile, .*got 'graphs'"),
        ("cifar10-mlp --scheduler nonsense://127.0.0.1", "Cannot connect to a Dask scheduler"),
    ],
)
def test_invalid_option_exits_with_its_name_and_value(arguments, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(["run", *arguments.split(), "--runs-dir", str(tmp_path)])


def test_interrupted_command_prints_table_of_complete_seeds(tmp_path, monkeypatch, capsys):
    def is_finished(config):
        is_partial_seed = (config["seed"], config["method"]) == (3, "coral")
        return config["stage"] == "tune" or config["seed"] < 3 or is_partial_seed

    def interrupt(*_):
        raise KeyboardInterrupt

    committed = Results("cifar10-ssl")
    finished = [record for record in committed.records if is_finished(record["config"])]
    (tmp_path / committed.path.name).write_text("\n".join(map(json.dumps, finished)))
    monkeypatch.setattr(execution, "run_studies", interrupt)
    with pytest.raises(SystemExit, match="interrupted"):
        main(["run", "cifar10-ssl", "--runs-dir", str(tmp_path)])
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("CORAL"))
    expected_accuracy = committed.scores("coral").loc[[0, 1, 2]].mean()
    assert row.split()[3:5] == ["3", f"{expected_accuracy:.1f}"]


@pytest.mark.slow
def test_records_with_another_data_hash_raise(fake_cifar10_directory, tmp_path):
    study = studies.get_study("cifar10-mlp")
    first_line = study.get_records_path(RunOptions()).read_text().splitlines()[0]
    (tmp_path / "cifar10-mlp.jsonl").write_text(first_line)
    run_options = RunOptions(runs_dir=tmp_path, data_dir=fake_cifar10_directory)
    with pytest.raises(CovlibError, match="runs whose data is"):
        execution.run_studies([study], run_options)
