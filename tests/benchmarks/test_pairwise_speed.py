"""`pairwise_distances` beside pyRiemann's `pairwise_distance`, on float64 NumPy arrays.

A size is (k, p): a stack of k matrices of p × p. The targets are for k = 200, where one call of
pyRiemann's Bures distance can take a minute. Both libraries take a constant time for each pair, so
the slow cases use a smaller k.
"""

from functools import partial

import numpy as np
import pytest
from benchmarks.inputs import format_shape
from benchmarks.targets import is_available, require_speedup

import covlib

SMALL_SIZE = 4, 5
PYRIEMANN_METRICS = {"airm": "riemann", "bures": "wasserstein"}

for_both_libraries = pytest.mark.parametrize(
    "implementation", list(filter(is_available, ["covlib", "pyRiemann"]))
)


def make_covariances(count, p):
    """Return covariances like those of EEG trials: shared mixing of sources whose power varies."""
    generator = np.random.default_rng(0)
    sources = generator.normal(size=(count, p, 4 * p)) * generator.uniform(0.5, 1.5, (count, p, 1))
    signals = generator.normal(size=(p, p)) @ sources
    return signals @ signals.mT / (4 * p)


def measure_metric(measure, size, implementation, metric, min_speedup):
    """Time one library, and check the first row of its distances against covlib's."""
    matrices = make_covariances(*size)
    if implementation == "covlib":
        function = partial(covlib.pairwise_distances, matrices, metric=metric)
    else:
        from pyriemann.geometry.distance import pairwise_distance

        function = partial(pairwise_distance, matrices, metric=PYRIEMANN_METRICS[metric])
    group = f"pairwise {metric} {format_shape(size)}"
    targets = [require_speedup(min_speedup, over=["pyRiemann"])]
    distances = measure(function, group, implementation, targets)
    expected = covlib.pairwise_distances(matrices[:1], matrices[1:], metric)
    np.testing.assert_allclose(distances[:1, 1:], expected, rtol=1e-6)


@pytest.mark.sizes(timed=[(200, 22), (48, 64)], untimed=[SMALL_SIZE])
@for_both_libraries
def test_pairwise_airm(measure, size, implementation):
    measure_metric(measure, size, implementation, "airm", min_speedup=1)


@pytest.mark.sizes(timed=[(64, 22), (32, 64)], untimed=[SMALL_SIZE])
@for_both_libraries
def test_pairwise_bures(measure, size, implementation):
    measure_metric(measure, size, implementation, "bures", min_speedup=5)
