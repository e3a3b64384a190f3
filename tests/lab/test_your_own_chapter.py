"""Integration tests of what chapter 10 promises: a user's loss on a cluster, edits, and images."""

import logging
from pathlib import Path

import jupytext
import papermill
import pytest
import torch
from image_directories import write_domain

from covlib.lab import own
from covlib.lab.options import RunOptions
from covlib.lab.results import Results
from covlib.lab.runner import execution
from covlib.lab.runner.records import read_records
from covlib.lab.studies.toy import TOY

CHAPTER_PATH = Path(__file__).parents[2] / "notebooks" / "10_your_own.py"

SCALED_LOSS_SOURCE = """
def scaled_loss(x, y, **options):
    return factor * my_loss(x, y, **options)
"""


def find_cell_index(notebook, text):
    return next(index for index, cell in enumerate(notebook.cells) if text in cell.source)


@pytest.fixture
def namespace():
    """Return the globals of a notebook that has run the cell that defines the chapter's loss."""
    notebook = jupytext.read(CHAPTER_PATH)
    namespace = {"__name__": "__main__", "torch": torch}
    exec(notebook.cells[find_cell_index(notebook, "def stein(")].source, namespace)
    return namespace


@pytest.fixture
def compare_on_toy(namespace):
    def compare(loss_name, runs_directory, **run_flags):
        loss, options = namespace[loss_name], namespace["search_space"]
        return own.compare(
            loss, "toy", "smoke", options=options, runs_dir=runs_directory, **run_flags
        )

    return compare


@pytest.mark.slow
def test_notebook_loss_scores_the_same_on_a_dask_worker(compare_on_toy, tmp_path):
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        silence_logs=logging.ERROR,
    ) as cluster:
        remote = compare_on_toy("my_loss", tmp_path / "remote", scheduler=cluster.scheduler_address)
    local = compare_on_toy("my_loss", tmp_path / "local", jobs=1)
    assert len(local.scores("your stein")) == 2
    assert remote.runs["accuracy"].equals(local.runs["accuracy"])


def test_editing_a_global_variable_retrains_only_the_loss(namespace, compare_on_toy, tmp_path):
    exec(SCALED_LOSS_SOURCE, namespace)
    record_counts = []
    for factor in 1, 1, 2:
        namespace["factor"] = factor
        results = compare_on_toy("scaled_loss", tmp_path, jobs=1, arms="coral")
        record_counts.append(len(results.path.read_text().splitlines()))
    runs_per_method = 3  # One tuning trial and two seeds.
    assert record_counts == [3 * runs_per_method, 3 * runs_per_method, 4 * runs_per_method]


def test_committed_toy_records_are_exactly_the_plan():
    """The chapter reads its baselines from these records."""
    results = Results(TOY)
    assert not results.missing
    assert len(results.runs) == len(read_records(results.path))


@pytest.mark.parametrize("method", TOY.arms)
def test_committed_toy_run_retrains_to_its_record(method):
    """The tolerance allows for rounding differences between processors."""
    record = next(
        record
        for record in Results(TOY).records
        if (record["config"]["stage"], record["config"]["method"]) == ("main", method)
    )
    retrained = execution.execute_run(TOY, RunOptions(), record["config"])
    assert retrained["metrics"]["accuracy"] == pytest.approx(record["metrics"]["accuracy"], abs=1)


@pytest.mark.slow
def test_chapter_runs_on_image_directories(tmp_path, monkeypatch, weights):
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
    # Not the working directory, where the cache would shadow an editable install of covlib.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for seed, name in enumerate(("my source", "my target")):
        write_domain(tmp_path / name, seed)
    notebook = jupytext.read(CHAPTER_PATH)
    # Sections 1 to 3 do not read the images, and nbval runs them.
    del notebook.cells[find_cell_index(notebook, "## 1. ") : find_cell_index(notebook, "## 4. ")]
    parameters = {
        "source": "my source",
        "target": "my target",
        "weights": str(weights),
        "profile": "smoke",
        "runs_dir": "runs",
        "arms": "mmd",
        "seeds": 0,
        "jobs": 1,
    }

    executed = papermill.execute_notebook(notebook, None, parameters, cwd=tmp_path)

    assert "Every method on your images" in str(executed.cells[-2].outputs)
    assert list(tmp_path.glob("runs/images-*.jsonl"))
