"""`covlib run`, `gpu`, `status` and `merge`.

Each function imports the lab itself. The import takes seconds, which must count toward
--max-minutes, and an invalid option should be reported before it.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..exceptions import CovlibError
from ..lab.options import RunOptions
from .arguments import USER_DATA_OPTIONS

if TYPE_CHECKING:
    from ..lab.runner.study import Study

# `merge` has no plan to check these two groups of record files against, so it adds all their runs.
_USER_STUDY_PREFIXES = "own-", "images-", "office31-"
_STUDIES_WITHOUT_PLAN = (
    "cuda-tests",
    "speed-cuda",
    "cifar10-resnet18-cpu",
    "cifar10-resnet18-shift-cpu",
    "toy",
    "shift-classifier-speed",
)


def run_training(study_names: list[str], **options: Any) -> None:
    """Train the missing runs of the named studies, and print the results even if interrupted."""
    user_data = _pop_user_data_options(options)
    if user_data and study_names != ["office31"]:
        raise CovlibError("--source, --target, --backbone and --weights apply only to office31.")
    run_options = RunOptions.parse(**options).with_deadline()
    from ..lab import studies, transfer_study
    from ..lab.runner import execution

    selected_studies: list[Study]
    if user_data:
        selected_studies = [transfer_study.on_images(**user_data)]
    else:
        selected_studies = [studies.get_study(name) for name in study_names]
    try:
        execution.run_studies(selected_studies, run_options)
    except KeyboardInterrupt:
        _print_results(selected_studies, run_options)
        raise
    _print_results(selected_studies, run_options)


def run_gpu(**options: Any) -> None:
    """Run the GPU tests, timings and studies, and print the results."""
    run_options = RunOptions.parse(**options).with_deadline()
    from ..lab import gpu_suite

    _print_results(gpu_suite.run_gpu_suite(run_options), run_options)


def run_status(**options: Any) -> None:
    """Print each study's run counts, with a warning if the directory has no records at all."""
    run_options = RunOptions.parse(**options)
    from ..lab.studies import STUDIES

    _print_run_counts(list(STUDIES.values()), run_options)
    if not any(study.get_records_path(run_options).exists() for study in STUDIES.values()):
        directory = run_options.runs_directory
        reason = "" if directory.is_dir() else ", as it is not an existing directory"
        sys.stdout.flush()
        print(
            f"covlib: {directory} has no records of these studies{reason}. The report's records "
            "are in a clone's reports/runs; pass their directory as --runs-dir.",
            file=sys.stderr,
        )


def run_merge(input_paths: list[Path], **options: Any) -> None:
    """Add the records in `input_paths` to the local record files of the same names."""
    run_options = RunOptions.parse(**options)
    for input_path in input_paths:
        _merge_file(input_path, run_options)


COMMANDS: dict[str, Callable[..., None]] = {
    "run": run_training,
    "gpu": run_gpu,
    "status": run_status,
    "merge": run_merge,
}


def _pop_user_data_options(options: dict[str, Any]) -> dict[str, str]:
    """Remove `USER_DATA_OPTIONS` from `options`, and return those that were given."""
    user_data = {}
    for name in USER_DATA_OPTIONS:
        values = options.pop(name) or []
        if len(values) > 1:
            raise CovlibError(f"run takes one --{name}; got {len(values)}.")
        if values and values[0]:
            user_data[name] = values[0]
    return user_data


def _merge_file(input_path: Path, run_options: RunOptions) -> None:
    """Merge one record file, and print how many of its runs were added."""
    from ..lab import studies
    from ..lab.runner import execution, records
    from ..lab.runner.study import get_records_path

    name = input_path.stem
    is_user_study = name not in studies.STUDIES and name.startswith(_USER_STUDY_PREFIXES)
    study = None if is_user_study or name in _STUDIES_WITHOUT_PLAN else studies.get_study(name)
    output_path = get_records_path(name, run_options, is_user_study)
    added_count, omitted_count = execution.merge_records(
        input_path, output_path, study, run_options.profile
    )
    print(
        f"{input_path}: {added_count} runs added; {omitted_count} left out, as they are not in the "
        f"{run_options.profile} plan"
    )
    if line_number := records.find_truncated_line(input_path):
        print(
            f"{input_path}: the last record, on line {line_number}, is truncated and was not "
            "merged. Copy the file again, or repeat that run."
        )


def _print_run_counts(studies: list["Study"], run_options: RunOptions) -> None:
    """Print each study's numbers of finished and missing runs."""
    from ..lab.runner import execution

    for study in studies:
        state = execution.get_status(study, run_options)
        print(f"{study.name:<28}{state.completed_count:>5} done{state.missing_count:>6} missing")


def _print_results(studies: list["Study"], run_options: RunOptions) -> None:
    """Print the run counts, and a table of the methods for each study that has results.

    For an unlabeled target, also write the predictions to a CSV file.
    """
    from ..lab import own
    from ..lab.results import Results

    _print_run_counts(studies, run_options)
    for study in studies:
        if not study.arms or not study.get_records_path(run_options).exists():
            continue
        results = Results(study, run_options)
        table = own.summary(results)
        if table.empty:
            continue
        print(f"\n{table.to_string()}\nRecords: {results.path}")
        if "accuracy (%)" not in table:
            print(own.CLASS_MIX, f"Predictions: {own.save_predictions(results)}", sep="\n")
