"""The command line's total runtime in a new process, beside that of a minimal alternative."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from benchmarks.targets import limit_slowdown, require_speedup

ROOT = Path(__file__).parents[2]

SCIKIT_LEARN_SCRIPT = """
import pickle, sys
import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

source, target = np.load(sys.argv[1]), np.load(sys.argv[2])
model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5)
model.fit(source["features"], source["labels"]).predict(target["features"])
with open(sys.argv[3], "wb") as file:
    pickle.dump(model, file)
"""
HELP_TARGET = require_speedup(10, over=["import torch"])


def run_python(*arguments):
    """Run a new interpreter in the checkout, and assert that it succeeds."""
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_help(measure):
    measure(partial(run_python, "-m", "covlib", "--help"), "covlib --help", "covlib", [HELP_TARGET])


@pytest.mark.timed_only
def test_torch_import(measure):
    measure(partial(run_python, "-c", "import torch"), "covlib --help", "import torch")


def write_feature_files(directory, source_count, target_count, width):
    """Write a labeled source and a shifted, unlabeled target, and return their .npz paths."""
    generator = np.random.default_rng(0)
    labels = np.arange(source_count + target_count) % 10
    features = generator.normal(size=(10, width))[labels]
    features = (features + 4 * generator.normal(size=features.shape)).astype(np.float32)
    source_path, target_path = directory / "source.npz", directory / "target.npz"
    np.savez(source_path, features=features[:source_count], labels=labels[:source_count])
    np.savez(target_path, features=features[source_count:] + 1)
    return source_path, target_path


@pytest.mark.slow
@pytest.mark.sizes(timed=[(2800, 800, 512)], untimed=[(40, 20, 8)])
@pytest.mark.parametrize(
    "implementation", ["covlib", pytest.param("scikit-learn", marks=pytest.mark.timed_only)]
)
def test_fit(measure, size, implementation, tmp_path):
    """A size is (source samples, target samples, features)."""
    source_path, target_path = write_feature_files(tmp_path, *size)
    model_path = tmp_path / "model"
    if implementation == "covlib":
        flags = "--source", source_path, "--target", target_path, "--out", model_path
        function = partial(run_python, "-m", "covlib", "fit", *flags)
    else:
        paths = source_path, target_path, model_path
        function = partial(run_python, "-c", SCIKIT_LEARN_SCRIPT, *paths)
    target = limit_slowdown(1.5, of="covlib", over="scikit-learn")
    measure(function, "covlib fit", implementation, [target])
    assert model_path.stat().st_size > 0
