"""The CUDA tests as a study: each test file is a run, and is recorded only if it passes."""

import math
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from ... import paths
from ...exceptions import CovlibError
from ..config import Config, RunResult, make_config
from ..deadline import DeadlineExceededError
from ..options import RunOptions
from ..runner.provenance import hash_source
from ..runner.records import RecordIndex
from ..runner.study import Plan, Study

# These tests do not import Jupyter, which a GPU machine may lack.
TEST_PATTERNS = "tests/losses/**/test_*.py", "tests/lab/training/**/test_*.py"
# The pytest markers that each value of `without` deselects. CUDA graphs need the matmul backend.
_DESELECTED_MARKERS = {
    "compile": ["compile"],
    "graph": ["cuda_graph"],
    "products": ["cuda_graph", "matmul_backend"],
}
_NO_TESTS_EXIT_CODE = 5


@dataclass(frozen=True, kw_only=True)
class CudaTestStudy(Study):
    """Runs the tests that have the marker `cuda`, except for the optimizations in `without`."""

    without: tuple[str, ...] = ()

    def plan(self, profile: str, records: RecordIndex) -> Plan:
        """Return a config for each test file. It has the source's hash, so an edit reruns all."""
        checkout = _get_checkout()
        test_paths = sorted(path for pattern in TEST_PATTERNS for path in checkout.glob(pattern))
        if not test_paths or not find_spec("pytest"):
            raise CovlibError("The CUDA tests need pytest and a checkout. Pass --without tests.")
        expression = build_marker_expression(self.without)
        names = [path.relative_to(checkout).as_posix() for path in test_paths]
        return [
            make_config("tests", name, 0, source=hash_source(), keywords=expression)
            for name in names
        ]

    def execute(self, config: Config, run_options: RunOptions) -> RunResult:
        """Run the test file config["method"], and count its passed and skipped tests."""
        with TemporaryDirectory() as directory:
            report_path = Path(directory, "report.xml")
            _run_pytest(config["method"], config["keywords"], report_path, run_options.deadline)
            counts = ElementTree.parse(report_path).getroot()[0].attrib
        skipped_count = int(counts["skipped"])
        metrics = {"passed": int(counts["tests"]) - skipped_count, "skipped": skipped_count}
        return {"metrics": metrics, "curves": {}}


def build_marker_expression(without: tuple[str, ...]) -> str:
    """Return the argument of `pytest -m` for the CUDA tests that need nothing in `without`."""
    markers = {marker for name in without for marker in _DESELECTED_MARKERS.get(name, [])}
    return " and not ".join(["cuda", *sorted(markers)])


def _get_checkout() -> Path:
    return paths.get_committed_runs_directory().parents[1]


def _run_pytest(test_path: str, marker_expression: str, report_path: Path, deadline: float) -> None:
    """Run pytest in a subprocess, and write its JUnit report to `report_path`.

    Raises:
        CovlibError: If a test fails.
        DeadlineExceededError: If pytest is still running at `deadline`.
    """
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report_path}"]
    command += ["-m", marker_expression, test_path]
    timeout = None if math.isinf(deadline) else deadline - time.time()
    try:
        process = subprocess.run(
            command, cwd=_get_checkout(), capture_output=True, text=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise DeadlineExceededError from None
    if process.returncode not in (0, _NO_TESTS_EXIT_CODE):
        raise CovlibError(
            f"A CUDA test failed in {test_path}:\n{process.stdout}{process.stderr}"
            "If it tests an optimization, pass --without compile, graph or products. "
            "To skip all tests, pass --without tests."
        )
