"""Plotting functions that several chapters share."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from .stats import Effect, get_equivalence_range
from .training.methods import get_method, sort_methods


def label(method: str, exploratory: Collection[str] = ()) -> str:
    """Return a method's display name.

    Args:
        method: The method's name in the records, such as ``"ridge_ot"``.
        exploratory: The methods that failed the toy gate, whose names get a dagger (†).
    """
    display_name = get_method(method).label
    return f"{display_name} †" if method in exploratory else display_name


def get_style(method: str) -> dict[str, Any]:
    """Return a method's ``color`` and ``label``, as keyword arguments for Matplotlib."""
    return {"color": get_method(method).color, "label": get_method(method).label}


def draw_effect(axes: Axes, y: float, effect: Effect, color: str, marker: str = "o") -> None:
    """Draw an effect's mean and interval at height `y`, with a tick for each seed."""
    axes.plot(effect.per_seed, [y] * effect.seed_count, "|", color=color, alpha=0.45, ms=8, mew=1)
    axes.plot(effect.interval, [y, y], color=color, lw=1.8)
    axes.plot(effect.mean, y, marker, color=color, ms=5)


def draw_equivalence_band(axes: Axes, is_ratio: bool = False) -> None:
    """Draw a vertical line at no difference, and shade the equivalence margin around it."""
    null_value, margin = get_equivalence_range(is_ratio)
    axes.axvspan(null_value - margin, null_value + margin, color="0.92", lw=0)
    axes.axvline(null_value, color="0.4", lw=0.8)
    if is_ratio:
        _set_log_x_axis(axes)


def _set_log_x_axis(axes: Axes) -> None:
    """Make the x axis logarithmic, with more ticks per decade the narrower its range is."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if high > 60 * low:
        ticks_per_decade = [1.0]
    elif high > 4 * low:
        ticks_per_decade = [1, 2, 5]
    else:
        ticks_per_decade = [1, 1.2, 1.5, 2, 3, 5, 6.5, 8]
    axes.xaxis.set_major_locator(LogLocator(subs=ticks_per_decade))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _measure_width(texts: Iterable[str], font_size: float | str) -> float:
    """Return the width in inches of the widest of `texts`."""
    figure = Figure()
    widths = (figure.text(0, 0, text, size=font_size).get_window_extent().width for text in texts)
    return max(widths, default=0) / figure.dpi


def forest(
    panels: Mapping[str, Mapping[str, Effect]],
    measure: str,
    exploratory: Collection[str] = (),
    *,
    column_count: int = 2,
) -> Figure:
    """Draw a forest plot: paired effects, with their intervals and individual seeds.

    Args:
        panels: For each panel's title, the effect of each method.
        measure: The label of the x axis.
        exploratory: The methods whose names get a dagger (†).
        column_count: The maximum number of panels in a row. One column fits a phone's screen.

    Returns:
        The figure.
    """
    titles = list(panels)
    column_count = min(column_count, len(titles))
    titles_by_row = [titles[i : i + column_count] for i in range(0, len(titles), column_count)]
    methods_by_row = [
        sort_methods([method for title in row_titles for method in panels[title]])
        for row_titles in titles_by_row
    ]

    labels = [label(method, exploratory) for methods in methods_by_row for method in methods]
    label_width = max(2.2, _measure_width(labels, plt.rcParams["ytick.labelsize"]) + 0.3)
    panel_width = max(2.1, _measure_width(titles, plt.rcParams["axes.titlesize"]))
    line_counts = [len(methods) + 1 for methods in methods_by_row]
    width = label_width + panel_width * column_count
    height = 0.23 * sum(line_counts) + 0.5 * len(titles_by_row) + 0.3
    figure = plt.figure(figsize=(width, height), layout="constrained")
    grid = figure.subplots(
        len(titles_by_row), column_count, sharey="row", squeeze=False, height_ratios=line_counts
    )

    for index, axes in enumerate(grid.flat):
        if index >= len(titles):
            axes.remove()
            continue
        methods = methods_by_row[index // column_count]
        _draw_forest_panel(axes, panels[titles[index]], methods)
        axes.set_title(titles[index])
        axes.set_yticks(range(len(methods)), [label(method, exploratory) for method in methods])
    figure.supxlabel(measure, fontsize="medium", wrap=True)
    return figure


def _draw_forest_panel(axes: Axes, effects: Mapping[str, Effect], methods: list[str]) -> None:
    """Draw each effect at its method's index in `methods`, with index 0 at the top."""
    for method, effect in effects.items():
        draw_effect(axes, methods.index(method), effect, get_method(method).color)
    draw_equivalence_band(axes, any(effect.is_ratio for effect in effects.values()))
    axes.set_ylim(len(methods) - 0.4, -0.6)


def draw_sweep(axes: Axes, gains: pd.DataFrame, method: str) -> None:
    """Draw `gains` (seeds by hyperparameter values) as a tick for each seed and a line of means."""
    axes.semilogx(gains.T, "_", color=get_method(method).color, alpha=0.5, ms=6)
    axes.semilogx(gains.mean(), "o-", **get_style(method))
    axes.axhline(0, color="0.4", lw=0.8)
    axes.xaxis.set_major_formatter("{x:g}")


def add_legend_below(figure: Figure, ncols: int) -> None:
    """Add a legend with `ncols` columns below all the axes, with each label once."""
    handles = {
        handle.get_label(): handle
        for axes in figure.axes
        for handle in axes.get_legend_handles_labels()[0]
    }
    if figure.get_layout_engine() is None:  # An "outside" location needs the constrained layout.
        figure.set_layout_engine("constrained")
    figure.legend(handles=handles.values(), loc="outside lower center", ncols=ncols)
