"""Hyperparameter search: a coarse grid, then sequential refinement around the best trial."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..config import Hyperparameters, SearchRange


class _Trial(NamedTuple):
    hyperparameters: Hyperparameters
    score: float


def search_hyperparameters(
    search_space: dict[str, SearchRange],
    trial_count: int,
    get_score: Callable[[Hyperparameters], float | None],
) -> tuple[list[Hyperparameters], Hyperparameters | None]:
    """Replay a deterministic search as far as the existing scores determine it.

    Args:
        search_space: The range of each hyperparameter.
        trial_count: The total number of trials.
        get_score: Returns the score to maximize, or None for a trial that has not run.

    Returns:
        The trials that are known so far, and the best one, which is None until all `trial_count`
        have a score. The earliest trial wins a tie.
    """
    grids = [map(float, search_range.grid) for search_range in search_space.values()]
    grid_points = itertools.islice(itertools.product(*grids), trial_count)
    points = [dict(zip(search_space, values, strict=True)) for values in grid_points]
    while True:
        trials = [
            _Trial(point, score) for point in points if (score := get_score(point)) is not None
        ]
        if len(trials) < len(points):
            return points, None
        if len(trials) == trial_count:
            return points, max(trials, key=lambda trial: trial.score).hyperparameters
        points.append(_propose_trial(search_space, trials))


def _propose_trial(search_space: dict[str, SearchRange], trials: list[_Trial]) -> Hyperparameters:
    """Return a new point that differs in one hyperparameter from the best trial that has one.

    The point bisects the widest adjacent gap on a log scale, and a tie goes to the gap whose other
    end scored higher. Beyond the outermost trial, the gap counts as two grid spacings.
    """
    tried_points = [trial.hyperparameters for trial in trials]
    candidates = []
    for rank, (center, _) in enumerate(sorted(trials, key=lambda trial: -trial.score)):
        for (name, search_range), direction in itertools.product(search_space.items(), (-1, 1)):
            spacing = _get_log_spacing(search_range)
            neighbor = _find_neighbor(trials, name, center[name], direction)
            log_gap, neighbor_score = neighbor or (2 * spacing, 0)
            midpoint = center[name] * math.exp(direction * log_gap / 2)
            point = center | {name: _clamp_and_round(midpoint, search_range)}
            if point not in tried_points:
                priority = -rank, round(log_gap / spacing, 1), neighbor_score
                candidates.append((priority, point))
    _, best_point = max(candidates, key=lambda candidate: candidate[0])
    return best_point


def _get_log_spacing(search_range: SearchRange) -> float:
    """Return the log-width of the grid, halved if the grid has more than two points."""
    grid = search_range.grid
    return math.log(max(grid) / min(grid)) / min(2, len(grid) - 1)


def _find_neighbor(
    trials: list[_Trial], name: str, value: float, direction: int
) -> tuple[float, float] | None:
    """Return the log-distance and the best score of the nearest trials above or below `value`."""
    neighbors = [
        (log_gap, trial.score)
        for trial in trials
        if (log_gap := direction * math.log(trial.hyperparameters[name] / value)) > 0
    ]
    return min(neighbors, key=lambda neighbor: (neighbor[0], -neighbor[1]), default=None)


def _clamp_and_round(value: float, search_range: SearchRange) -> float:
    """Clamp `value` to the range's bounds, and round it to two significant digits."""
    clamped = min(max(value, search_range.low), search_range.high)
    return float(f"{clamped:.2g}")
