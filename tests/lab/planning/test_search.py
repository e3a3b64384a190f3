"""The hyperparameter search, on objectives with a known optimum."""

import math

import pytest

from covlib.lab.planning.search import search_hyperparameters
from covlib.lab.training.methods import METHODS


def make_objective(**optimum):
    """Return the negative squared distance from `optimum` on a log scale."""
    return lambda point: -sum(math.log(point[name] / value) ** 2 for name, value in optimum.items())


def test_search_extends_beyond_grid():
    points, best = search_hyperparameters(
        METHODS["ridge_ot"].search_ranges, 12, make_objective(rho=30, kappa=0.1)
    )
    assert best == {"rho": 30, "kappa": 0.1}
    assert len(points) == 12


def test_search_refines_between_grid_points():
    _, best = search_hyperparameters(
        METHODS["ridge_ot"].search_ranges, 12, make_objective(rho=0.9, kappa=0.1)
    )
    assert best["rho"] == 0.95


@pytest.mark.parametrize("method", [name for name in METHODS if METHODS[name].search_ranges])
def test_trials_are_distinct_and_within_bounds(method):
    search_space = METHODS[method].search_ranges
    points, _ = search_hyperparameters(
        search_space, 12, make_objective(**dict.fromkeys(search_space, 1e-9))
    )
    assert len({tuple(point.values()) for point in points}) == 12
    for point in points:
        for name, value in point.items():
            assert search_space[name].low <= value <= search_space[name].high
