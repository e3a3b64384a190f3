"""The command `covlib gpu`, which makes every GPU measurement of the report and can be resumed."""

import sys
import traceback

from ..exceptions import CovlibError
from ..io import inference
from .options import RunOptions
from .planning.cuda_test_study import CudaTestStudy
from .runner import execution
from .runner.study import Study
from .studies.cifar10_resnet18 import GPU_STUDIES
from .studies.speed import GPU_SPEED_STUDY

_TEST_JOBS_PER_GPU = 8


def run_gpu_suite(run_options: RunOptions) -> list[Study]:
    """Run the pending CUDA tests, then the timings, then the training studies, until the deadline.

    Returns:
        The studies that `run_options.without` leaves in the suite.

    Raises:
        CovlibError: If the device is unavailable, a CUDA test fails, or the full profile is
            requested on a CPU.
    """
    inference.check_device(run_options.device)
    if run_options.device == "cpu" and run_options.profile == "full":
        raise CovlibError(
            "The full profile needs a GPU. To test this command on a CPU, add "
            "--profile smoke --without tests."
        )
    test_study = CudaTestStudy(
        name="cuda-tests", jobs_per_gpu=_TEST_JOBS_PER_GPU, without=run_options.without
    )
    tests: list[Study] = [] if "tests" in run_options.without else [test_study]
    timings: list[Study] = [] if "timings" in run_options.without else [GPU_SPEED_STUDY]
    studies = [*tests, *timings, *GPU_STUDIES]
    _copy_committed_records(studies, run_options)

    execution.run_studies(tests, run_options)
    try:
        execution.run_studies(timings, run_options)
    except CovlibError:
        raise
    except Exception:  # The training studies do not depend on the timings.
        traceback.print_exc()
        print("The timings failed. Pass --without timings to skip them.", file=sys.stderr)
    execution.run_studies(GPU_STUDIES, run_options)
    return studies


def _copy_committed_records(studies: list[Study], run_options: RunOptions) -> None:
    """Merge the checkout's records into `run_options.runs_dir`, so that no finished run repeats."""
    default_options = RunOptions(profile=run_options.profile, device=run_options.device)
    for study in studies:
        source = study.get_records_path(default_options)
        destination = study.get_records_path(run_options)
        if source.exists() and source != destination:
            execution.merge_records(source, destination, study=None, profile=run_options.profile)
