"""The paired .py and .ipynb notebooks, and the report's build."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import joblib
import jupytext
import papermill
import psutil
import pytest

from covlib.exceptions import CovlibError
from covlib.lab.reporting import build, notebooks

ROOT = Path(__file__).parents[3]
STEMS = sorted({path.stem for path in ROOT.glob("notebooks/[0-9]*")})


@pytest.mark.parametrize("stem", STEMS)
def test_ipynb_matches_its_source_and_is_executed(stem):
    source, executed = (
        jupytext.read(ROOT / "notebooks" / f"{stem}.{suffix}") for suffix in ("py", "ipynb")
    )

    def get_cells(notebook):
        return [
            (cell.cell_type, cell.source, cell.metadata.get("tags", [])) for cell in notebook.cells
        ]

    assert get_cells(source) == get_cells(executed), f"run: make notebooks ONLY={stem}"
    code_cells = [cell for cell in executed.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code_cells] == list(range(1, len(code_cells) + 1))
    outputs = [output for cell in code_cells for output in cell.outputs]
    assert outputs
    assert not [output for output in outputs if output.output_type == "error"]
    assert not [output for output in outputs if output.get("name") == "stderr"]


FRONT_PAGE = (
    (ROOT / "notebooks" / "01_ridge_ot.py").read_text().partition("# %%")[0]
    + """\
# %% [markdown]
# # Title

# %% tags=["parameters"]
divisor = 1
profile = None
source = ""

# %%
print("quotient", 6 // divisor, "of", 2 * source)
"""
)


@pytest.fixture
def project(tmp_path):
    """A project with special characters in its path, a previous report, and one notebook."""
    root = tmp_path / "it's {my} [1] 100% $été #2"
    (root / "notebooks").mkdir(parents=True)
    (root / "notebooks" / "00_front.py").write_text(FRONT_PAGE)
    ignored = shutil.ignore_patterns("html", "runs", "manual", ".*")
    shutil.copytree(ROOT / "reports", root / "reports", ignore=ignored)
    (root / "reports" / "html").mkdir()
    (root / "reports" / "html" / "index.html").write_text("the previous report")
    return root


@pytest.mark.parametrize(
    ("parameter", "message"),
    [
        pytest.param(
            ["divisor", "0"],
            r"(?s)00_front.py failed in code cell 3.*6 // divisor.*ZeroDivisionError",
            marks=pytest.mark.slow,
        ),
        (["divsor", "2"], "No parameters cell has divsor. 00_front takes divisor"),
        (["divisor", "[2"], r"-p divisor \[2: pass a number"),
    ],
)
def test_failed_build_names_the_cause_and_keeps_the_previous_report(project, parameter, message):
    with pytest.raises(SystemExit, match=message):
        build.main(["-p", *parameter], project)
    assert (project / "reports" / "html" / "index.html").read_text() == "the previous report"


@pytest.mark.slow
def test_build_replaces_the_report_and_announces_a_small_profile(project, capsys, monkeypatch):
    (long_directory := project / ("long" * 25)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long_directory))
    monkeypatch.setattr(tempfile, "tempdir", None)
    build.main(["-p", "divisor", "2", "-p", "source", "2023", "--profile", "quick"], project)
    page = Path(capsys.readouterr().out.splitlines()[-1]).read_text()
    assert "quotient 3 of 20232023" in page
    assert "quick profile" in page


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        *(("source", text, text) for text in ["2023", "010", "2023.10", "no", "#1", "a: b", "[x"]),
        ("jobs", "010", 10),
        ("kappa", "1e-3", 0.001),
        ("loss", "ridge_ot", "ridge_ot"),
        ("despite_failing", "[a, b]", ["a", "b"]),
    ],
)
def test_parameter_parsing(name, text, expected, monkeypatch):
    received = {}
    monkeypatch.setattr(build, "build_report", lambda root, parameters: received.update(parameters))
    build.main(["-p", name, text])
    assert received == {name: expected}


@pytest.mark.slow
def test_standalone_notebook_rejects_an_unknown_parameter(monkeypatch):
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
    notebook = jupytext.reads(
        f"{FRONT_PAGE}from covlib.lab import show\nshow.begin()", "py:percent"
    )
    with pytest.raises(papermill.PapermillExecutionError, match="Unknown parameter profil\\b"):
        papermill.execute_notebook(notebook, None, {"profil": "quick"}, cwd=ROOT)


@pytest.mark.slow
def test_first_cells_of_chapter_10_run_as_a_script(tmp_path):
    chapter = (ROOT / "notebooks" / "10_your_own.py").read_text("utf-8")
    (script := tmp_path / "script.py").write_text(chapter[: chapter.index("# ## 2. ")], "utf-8")
    result = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        text=True,
        capture_output=True,
    )
    assert result.stdout.startswith("Target accuracy is"), result.stderr


@pytest.mark.parametrize(
    ("parameters", "expected_job_count", "expected_order"),
    [
        ({}, 2, ["04", "05", "00", "01"]),
        ({"jobs": 1}, 1, ["04", "05", "00", "01"]),
        ({"profile": "quick"}, 1, ["01", "04", "05", "00"]),
    ],
)
def test_notebook_scheduling(parameters, expected_job_count, expected_order, monkeypatch, tmp_path):
    job_counts = []

    def make_serial_executor(job_count, **_):
        job_counts.append(job_count)
        return lambda calls: (arguments[0] for _, arguments, _ in calls)

    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    monkeypatch.setattr(joblib, "Parallel", make_serial_executor)
    sources = sorted(ROOT.glob("notebooks/0[0145]*.py"))
    executed = notebooks.execute_notebooks(sources, tmp_path, parameters)
    assert [path.stem[:2] for path in executed] == expected_order
    assert job_counts == [expected_job_count]


@pytest.mark.slow
def test_failure_in_a_parallel_notebook_stops_the_other_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    pid_path = tmp_path / "pid"
    header = f"{FRONT_PAGE}import os, pathlib, time\npid_path = pathlib.Path({str(pid_path)!r})\n"
    bodies = {
        "01_waits.py": "pid_path.write_text(str(os.getpid()))\ntime.sleep(600)",
        "02_fails.py": "while not pid_path.exists():\n    time.sleep(0.1)\ntime.sleep(0.1)\n1 / 0",
    }
    for name, body in bodies.items():
        (tmp_path / name).write_text(header + body)
    with pytest.raises(CovlibError, match="(?s)02_fails.py failed.*ZeroDivisionError"):
        list(notebooks.execute_notebooks(sorted(tmp_path.glob("*.py")), tmp_path, {}))
    with suppress(psutil.NoSuchProcess):  # The kernel has exited, or is a zombie.
        kernel = psutil.Process(int(pid_path.read_text()))
        psutil.wait_procs([kernel], timeout=2)
        assert kernel.status() == psutil.STATUS_ZOMBIE
