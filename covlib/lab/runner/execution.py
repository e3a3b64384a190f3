"""Executing the runs that a study's records lack, and merging records from other machines."""

import platform
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from ...exceptions import CovlibError
from ...io import inference
from ..config import Config, get_config_key
from ..deadline import DeadlineExceededError
from ..options import RunOptions
from . import provenance, workers
from .records import Record, RecordIndex, RecordWriter, make_record, open_writer, read_records
from .study import Study


class StudyStatus(NamedTuple):
    """The numbers of planned runs with and without a record."""

    completed_count: int
    missing_count: int

    @property
    def total(self) -> int:
        return self.completed_count + self.missing_count


def get_status(study: Study, run_options: RunOptions) -> StudyStatus:
    """Count the finished and the missing runs of `study` that `run_options` selects."""
    records = read_records(study.get_records_path(run_options))
    return _count_runs(study.restrict(run_options), run_options.profile, records)


def _count_runs(study: Study, profile: str, records: RecordIndex) -> StudyStatus:
    plan = study.get_selected_plan(profile, records)
    completed_count = sum(get_config_key(config) in records for config in plan if config)
    return StudyStatus(completed_count, len(plan) - completed_count)


def _find_pending_runs(study: Study, profile: str, records: RecordIndex) -> list[Config]:
    """Return the configs that have no record, and do not depend on another pending run."""
    plan = study.get_selected_plan(profile, records)
    return [config for config in plan if config and get_config_key(config) not in records]


def run_studies(studies: Sequence[Study], run_options: RunOptions) -> None:
    """Execute the missing runs of `studies`, and append each record when its run finishes.

    The studies alternate round by round. At the deadline, this returns without an error.

    Raises:
        CovlibError: If a selected method or seed is in no study, the device is unavailable, or a
            record cannot be written. An exception in a run propagates too.
    """
    run_options = run_options.with_deadline()
    _validate_methods(studies, run_options)
    _validate_seeds(studies, run_options)
    if not run_options.scheduler:  # On a cluster, each worker checks its own device and data.
        inference.check_device(run_options.device)
    rounds_by_study = [study.restrict(run_options).split_into_rounds() for study in studies]
    with suppress(DeadlineExceededError):
        for parts in zip_longest(*rounds_by_study):
            for part in parts:
                if part and get_status(part, run_options).missing_count:
                    _run_study(part, run_options)


def _validate_methods(studies: Sequence[Study], run_options: RunOptions) -> None:
    """Raise CovlibError if a method in `run_options.arms` is in none of `studies`."""
    known_methods = dict.fromkeys(method for study in studies for method in study.arms)
    for method in run_options.arms:
        if method not in known_methods:
            raise CovlibError(
                f"There is no method named {method!r} in the selected studies. "
                f"Their methods are: {', '.join(known_methods) or '(empty)'}."
            )


def _validate_seeds(studies: Sequence[Study], run_options: RunOptions) -> None:
    """Raise CovlibError if a seed in `run_options.seeds` selects no run of `studies`."""

    def count_planned_runs(seed: int) -> int:
        with_seed = replace(run_options, seeds=(seed,))
        return sum(get_status(study, with_seed).total for study in studies)

    for seed in run_options.seeds:
        # Tuning runs are planned for any selection, so compare with a seed that no run has.
        if count_planned_runs(seed) == count_planned_runs(-1):
            raise CovlibError(f"No run of the {run_options.profile} profile has the seed {seed}.")


def _get_job_count(study: Study, run_options: RunOptions) -> int | None:
    """Return the number of concurrent runs, or None for one on each core or Dask worker."""
    if study.timed or study.exclusive:
        return 1
    if run_options.jobs is None and run_options.device != "cpu" and not run_options.scheduler:
        return study.jobs_per_gpu
    return run_options.jobs


def _run_study(study: Study, run_options: RunOptions) -> None:
    """Lock the records of `study`, prepare its data, and execute its missing runs."""
    run_options = replace(run_options, jobs=_get_job_count(study, run_options))
    with open_writer(study.get_records_path(run_options), run_options.deadline) as writer:
        if run_options.scheduler:
            source_hash = provenance.hash_source()  # Dask workers have their own copy of covlib.
        else:
            source_hash = None
            writer.check_provenance("data", study.hash_data(run_options))
            study.prepare_data(run_options)
        execute = partial(execute_run, study, run_options, source_hash=source_hash)
        with workers.open_pool(run_options) as pool:
            _run_pending(study, run_options.profile, writer, pool, execute)


def _run_pending(
    study: Study,
    profile: str,
    writer: RecordWriter,
    pool: workers.Pool,
    execute: Callable[[Config], Record | Exception],
) -> None:
    """Execute the pending runs and plan again, until their results make no more runs pending."""
    status = _count_runs(study, profile, writer.records)
    errors: list[Exception] = []

    def can_submit(config: Config) -> bool:
        # After a failure, submit no more configs, but record the runs in progress.
        return not errors and not writer.disk_error

    with tqdm(
        desc=study.name,
        initial=status.completed_count,
        total=status.total,
        unit="run",
        smoothing=0.05,
    ) as progress_bar:
        while not writer.disk_error and (
            configs := _find_pending_runs(study, profile, writer.records)
        ):
            calls = (partial(execute, config) for config in takewhile(can_submit, configs))
            for result in pool(calls):
                if isinstance(result, Exception):
                    errors.append(result)
                    continue
                _append_record(writer, result, check_device_name=study.timed)
                with suppress(OSError):  # stderr can be a file on the full disk.
                    progress_bar.update()
            if errors:
                raise errors[0]


def _append_record(writer: RecordWriter, record: Record, check_device_name: bool = False) -> None:
    """Append `record` if its data hash, and optionally its device, match the file's records."""
    writer.check_provenance("data", record["provenance"]["data"])
    if check_device_name:
        writer.check_provenance("device", record["provenance"]["device"])
    writer.append(record)


def execute_run(
    study: Study, run_options: RunOptions, config: Config, source_hash: str | None = None
) -> Record | Exception:
    """Execute one run in deterministic mode, and return its record or its exception.

    An exception is returned because raising it would make the pool cancel the other runs.
    If `source_hash` is given, the run fails unless this process's copy of covlib has that hash.
    """
    try:
        if source_hash and source_hash != provenance.hash_source():
            raise CovlibError(
                f"The worker on {platform.node()} has different covlib source code. "
                "Install the same code there, and restart the worker."
            )
        inference.check_device(run_options.device)
        with workers.use_deterministic_mode():
            run_options.check_deadline()
            data_digest = study.hash_data(run_options)
            start_time = time.perf_counter()
            result = study.execute(config, run_options)
            seconds = time.perf_counter() - start_time
    except (CovlibError, DeadlineExceededError) as error:
        return error
    except Exception as error:
        error.add_note(f"{traceback.format_exc()}in the run {config}")  # Pickling drops tracebacks.
        return error
    run_provenance = provenance.collect_provenance(run_options.device, data_digest, seconds)
    return make_record(config, result, run_provenance)


def merge_records(
    source: Path, destination: Path, study: Study | None, profile: str
) -> tuple[int, int]:
    """Append the new records of the file `source` to the file `destination`.

    Args:
        source: The records to read.
        destination: The records to extend.
        study: If given, only the runs in its plan are added.
        profile: The profile of that plan.

    Returns:
        The number of records added, and the number of new records that are not in the plan.

    Raises:
        CovlibError: If `source` is not a valid records file, or its data hash differs.
    """
    if not source.is_file():
        raise CovlibError(f"{source} is not a file. Pass one or more STUDY.jsonl files.")
    incoming = read_records(source)
    with open_writer(destination) as writer:
        initial_count = len(writer.records)
        # Added tuning results determine more configs of the plan, so repeat until none is new.
        while keys := _find_mergeable_keys(incoming, writer.records, study, profile):
            for key in keys:
                _append_record(writer, incoming[key])
        return len(writer.records) - initial_count, len(incoming.keys() - writer.records.keys())


def _find_mergeable_keys(
    incoming: RecordIndex, existing: RecordIndex, study: Study | None, profile: str
) -> list[str]:
    """Return the keys of `incoming` that are not in `existing` and are pending in any `study`."""
    if study is None:
        return [key for key in incoming if key not in existing]
    pending_keys = map(get_config_key, _find_pending_runs(study, profile, existing))
    return [key for key in pending_keys if key in incoming]
