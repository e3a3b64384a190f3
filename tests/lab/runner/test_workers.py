"""Runs in other processes: local workers, a runner that is killed, and a Dask cluster."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.machinery import PathFinder

import joblib
import psutil
import pytest
import small_study
from joblib.externals.loky.process_executor import BrokenProcessPool, TerminatedWorkerError
from small_study import SmallStudy, read_results, read_started_runs, run_study

import covlib
from covlib.exceptions import CovlibError
from covlib.lab.deadline import DeadlineExceededError
from covlib.lab.runner import workers

ON_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_results_do_not_depend_on_job_count(tmp_path, serial_results):
    run_study(tmp_path, jobs=2)
    assert read_results(tmp_path) == serial_results
    assert os.getpid() not in {pid for _, pid in read_started_runs(tmp_path)}


@pytest.mark.slow
def test_killed_runner_releases_workers_and_lock_and_study_resumes(
    tmp_path, serial_results, wait_until, capsys
):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    runner = subprocess.Popen([sys.executable, small_study.__file__, tmp_path], env=environment)
    try:
        wait_until(lambda: len(read_started_runs(tmp_path)) == 4)
        wait_until(lambda: len(read_results(tmp_path)) == 2)
        worker_processes = {psutil.Process(pid) for _, pid in read_started_runs(tmp_path)}
        assert len(worker_processes) == 2
        # While the runner holds the lock, a second one starts no run before its deadline.
        assert run_study(tmp_path, deadline=time.time() + 0.5) == (2, 6)
        assert "Waiting for the other runner" in capsys.readouterr().err
    finally:
        runner.kill()
        runner.wait()
    wait_until(lambda: all(map(has_exited, worker_processes)))

    assert run_study(tmp_path) == (8, 0)
    assert [seed for seed, _ in read_started_runs(tmp_path)[4:]] == [2, 3, 4, 5, 6, 7]
    assert read_results(tmp_path) == serial_results


def test_directory_named_covlib_does_not_shadow_package_in_workers(tmp_path, monkeypatch):
    """A new worker inherits `sys.path`, which an editable install is not on."""
    (tmp_path / "covlib").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    find_package = partial(PathFinder.find_spec, "covlib")
    assert find_package().origin is None  # A namespace package.
    (spec,) = workers.run_locally(iter([find_package]), jobs=1)
    assert spec.origin == covlib.__file__
    assert sys.path == [str(tmp_path)]


@pytest.mark.parametrize(
    ("error", "cause", "message"),
    [
        (TerminatedWorkerError(), None, "exited unexpectedly.*memory"),
        (BrokenProcessPool(), ImportError("No module named 'mine'"), "failed.*named 'mine'$"),
    ],
)
def test_broken_pool_error_names_its_cause(error, cause, message, monkeypatch):
    def raise_error(*_):
        raise error from cause

    monkeypatch.setattr(joblib.Parallel, "__call__", raise_error)
    with pytest.raises(CovlibError, match=message):
        list(workers.run_locally(iter([])))


@pytest.mark.slow
def test_run_of_killed_dask_worker_restarts_on_another(tmp_path, serial_results, wait_until):
    from distributed import LocalCluster

    study = SmallStudy(blocked_seeds=(0,))
    with (
        ThreadPoolExecutor(1) as executor,
        LocalCluster(n_workers=2, threads_per_worker=1, **ON_LOOPBACK) as cluster,
    ):
        status = executor.submit(
            run_study, tmp_path, study, jobs=None, scheduler=cluster.scheduler_address
        )
        wait_until(lambda: status.done() or read_results(tmp_path))
        wait_until(lambda: status.done() or 0 in dict(read_started_runs(tmp_path)))
        assert not status.done(), status.result()
        os.kill(dict(read_started_runs(tmp_path))[0], signal.SIGKILL)
        assert status.result(timeout=180) == (8, 0)
    assert read_results(tmp_path) == serial_results
    started_runs = read_started_runs(tmp_path)
    assert [seed for seed, _ in started_runs].count(0) == 2
    assert os.getpid() not in {pid for _, pid in started_runs}


@pytest.mark.slow
def test_cluster_without_workers_is_not_polled_after_max_minutes(tmp_path, monkeypatch):
    from distributed import LocalCluster

    poll_count, start_time = 0, time.time()

    def count_poll(client):
        """Advance the runner's clock by one second for each poll."""
        nonlocal poll_count
        poll_count += 1
        assert poll_count <= 12, "The runner polled after max_minutes."
        return 0

    # Only the runner's comparison uses the simulated time, since Dask needs the real clock.
    def check_deadline(deadline):
        if start_time + poll_count > deadline:
            raise DeadlineExceededError

    monkeypatch.setattr(workers, "_count_workers", count_poll)
    monkeypatch.setattr(workers, "check_deadline", check_deadline)
    with LocalCluster(n_workers=0, **ON_LOOPBACK) as cluster:
        start_time = time.time()
        status = run_study(
            tmp_path, jobs=None, scheduler=cluster.scheduler_address, max_minutes=12 / 60
        )
    assert status == (0, 8)
    assert poll_count >= 10
    assert not read_started_runs(tmp_path)
