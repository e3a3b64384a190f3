"""Worker pools that execute runs: local processes through joblib, or a Dask cluster."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import joblib
import torch
from threadpoolctl import threadpool_limits

from ...exceptions import CovlibError
from ..deadline import check_deadline
from ..options import SHUTDOWN_SECONDS, RunOptions
from .provenance import PACKAGE_DIRECTORY

Calls = Iterator[Callable[[], Any]]
# A pool consumes calls lazily as workers become idle, and yields each result when it is ready.
Pool = Callable[[Calls], Iterator[Any]]

_CONNECT_TIMEOUT_SECONDS = 10
_CLUSTER_POLL_SECONDS = 0.05
_PARENT_POLL_SECONDS = 0.5
_DETERMINISTIC_MODE_LOCK = threading.RLock()


@contextmanager
def use_deterministic_mode() -> Iterator[None]:
    """Use one CPU thread and deterministic cuDNN kernels, so that reductions have a fixed order.

    These settings and the random generators are global, so only one thread may enter at a time.
    """
    cudnn = torch.backends.cudnn
    with _DETERMINISTIC_MODE_LOCK:
        previous_thread_count = torch.get_num_threads()
        previous_cudnn_flags = cudnn.deterministic, cudnn.benchmark
        torch.set_num_threads(1)
        cudnn.deterministic, cudnn.benchmark = True, False
        try:
            with threadpool_limits(1):
                yield
        finally:
            torch.set_num_threads(previous_thread_count)
            cudnn.deterministic, cudnn.benchmark = previous_cudnn_flags


@contextmanager
def open_pool(run_options: RunOptions) -> Iterator[Pool]:
    """Yield a pool on the Dask cluster at `run_options.scheduler`, or else on local processes."""
    if run_options.scheduler:
        with _connect_to_scheduler(run_options.scheduler) as client:
            yield partial(_run_on_cluster, client=client, run_options=run_options)
    else:
        yield partial(run_locally, jobs=run_options.jobs)


def run_locally(calls: Calls, jobs: int | None = None, in_order: bool = False) -> Iterator[Any]:
    """Execute `calls` in local processes, and yield their results.

    Args:
        calls: Picklable functions without arguments.
        jobs: The number of processes. The default is one for each core. 1 uses this process.
        in_order: Whether to yield results in the order of `calls` instead of on completion.

    Raises:
        CovlibError: If a worker process dies, or cannot unpickle its call.
    """
    # joblib mistakes a worker's cached data set for a memory leak, restarts the worker and warns.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs")
    parallel = joblib.Parallel(
        jobs or -1,
        return_as="generator" if in_order else "generator_unordered",
        batch_size=1,
        initializer=_start_parent_watchdog,
        initargs=(os.getpid(),),
    )
    try:
        with _add_package_to_sys_path():
            yield from parallel(joblib.delayed(call)() for call in calls)
    except BrokenExecutor as error:
        if error.__cause__:  # The traceback of an exception in pickling or unpickling.
            raise CovlibError(f"A worker process failed: {error}{error.__cause__}") from error
        raise CovlibError(
            "A worker process exited unexpectedly. If it printed no traceback, memory may have run "
            "out: each needs about 1.5 GB, so use fewer jobs. Finished runs are saved."
        ) from error


@contextmanager
def _add_package_to_sys_path() -> Iterator[None]:
    """Append covlib's parent directory to `sys.path`, which new workers inherit.

    An editable install is not on `sys.path`. Without this entry, any directory named `covlib` in
    the working directory would shadow it in the workers, as a namespace package.
    """
    entry = str(PACKAGE_DIRECTORY.parent)
    if entry in sys.path:
        yield
        return
    sys.path.append(entry)
    try:
        yield
    finally:
        sys.path.remove(entry)


def _start_parent_watchdog(parent_pid: int) -> None:
    """Make this worker exit when its parent does, since a killed parent cannot stop it."""

    def exit_when_orphaned() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    # On Windows, the direct parent can be a launcher process.
    if os.name == "posix" or os.getppid() == parent_pid:
        threading.Thread(target=exit_when_orphaned, daemon=True).start()


def _connect_to_scheduler(address: str) -> Any:
    """Return a Dask client that is connected to `address`."""
    try:
        from distributed import Client

        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS)
    except ModuleNotFoundError as error:
        raise CovlibError(
            "Using a scheduler requires Dask. In a clone, run: pip install '.[dask]'"
        ) from error
    except (OSError, ValueError) as error:
        raise CovlibError(f"Cannot connect to a Dask scheduler at {address}: {error}") from error


def _run_on_cluster(calls: Calls, client: Any, run_options: RunOptions) -> Iterator[Any]:
    """Execute `calls` on a Dask cluster. Yield each result, or a CovlibError for a failed task.

    joblib's Dask backend is unsuitable: it runs on the client if the cluster has one thread, and
    it hangs if a task fails.
    """
    pending: set[Any] = set()
    while True:
        max_pending = run_options.jobs or max(1, _count_workers(client))
        for call in islice(calls, max(0, max_pending - len(pending))):
            pending.add(client.submit(call, pure=False))
        if not pending:
            return
        for future in [future for future in pending if future.done()]:
            pending.remove(future)
            try:
                yield future.result()
            except (Exception, CancelledError) as error:
                yield CovlibError(f"A Dask task failed: {error!r}. Finished runs are saved.")
        # Workers stop their own runs at the deadline. This check covers tasks that have no worker.
        check_deadline(run_options.deadline + SHUTDOWN_SECONDS / 2)
        time.sleep(_CLUSTER_POLL_SECONDS)


def _count_workers(client: Any) -> int:
    try:
        return len(client.nthreads())
    except (OSError, RuntimeError) as error:
        raise CovlibError(
            f"The connection to the Dask scheduler was lost: {error}. Finished runs are saved."
        ) from error
