"""The tables that several experiment chapters show."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pandas as pd

from .. import show
from ..comparison import get_scores
from ..results import Results
from ..stats import Effect


def show_effects(
    columns: Mapping[str, Mapping[Any, Effect | float]],
    name: str,
    caption: str,
    folded: bool = False,
) -> None:
    """Display a table of effects and scores. In its CSV, an effect has three numeric columns.

    Args:
        columns: For each column's title, the effect or score of each row label.
        name: See ``show.table``, as for `caption` and `folded`.
    """
    texts: dict[str, dict[Any, str]] = defaultdict(dict)
    numbers: dict[str, dict[Any, float]] = defaultdict(dict)
    for title, column in columns.items():
        for row, cell in column.items():
            if isinstance(cell, Effect):
                texts[title][row] = cell.formatted
                unit = "ratio" if cell.is_ratio else "points"
                low, high = cell.interval
                for statistic, value in {"mean": cell.mean, "low": low, "high": high}.items():
                    numbers[f"{title}, {statistic} ({unit})"][row] = value
            else:
                texts[title][row] = "–" if pd.isna(cell) else f"{cell:.1f}"
                numbers[title][row] = cell
    show.table(pd.DataFrame(texts), name, caption, data=pd.DataFrame(numbers), folded=folded)


def build_overview(results: Results, speed_results: Results | None = None) -> pd.DataFrame:
    """Return the main metrics and the overhead of each method that has run, a row for each.

    `speed_results` is the study that timed the training steps, if `results` did not.
    """
    rows = {}
    for method in ["none", *results.arms]:
        runs = results.where(method=method)
        if runs.empty:
            continue
        accuracy = f"{runs['accuracy'].mean():.1f}"
        if len(runs) > 1:
            accuracy += f" ± {runs['accuracy'].std():.1f}"
        overhead = results.get_step_cost(method, speed_results) - 1
        has_overhead = method != "none" and overhead.notna().all()
        rows[method] = {
            "accuracy ± SD": accuracy,
            "task loss": get_scores(runs, "task_loss").mean(),
            "discrepancy": get_scores(runs, "discrepancy").mean(),
            "effective rank": get_scores(runs, "effective_rank").mean(),
            "diverged": f"{sum(runs['diverged'])} of {len(runs)}",
            "time a step": f"{overhead['seconds']:+z.0%}" if has_overhead else None,
            "FLOPs a step": f"{overhead['flops']:+z.0%}" if has_overhead else None,
        }
    return pd.DataFrame(rows).T
