import io

import matplotlib.pyplot as plt
import numpy as np
import pytest

from covlib.lab import plots
from covlib.lab.stats import Effect

EFFECT = Effect(np.array([1.0, 2.0, 3.0]))


@pytest.mark.parametrize(("column_count", "width"), [(1, 4.3), (2, 6.4), (5, 8.5)])
def test_forest_draws_every_panel_and_aligns_effects_with_labels(column_count, width):
    panels = {title: {"mmd": Effect(np.zeros(3)), "ridge_ot": EFFECT} for title in "abc"}
    figure = plots.forest(panels, "points", ["ridge_ot"], column_count=column_count)
    plt.close(figure)
    assert [axes.get_title() for axes in figure.axes] == ["a", "b", "c"]
    assert figure.get_figwidth() == pytest.approx(width)
    tick_labels = [text.get_text() for text in figure.axes[0].get_yticklabels()]
    row = tick_labels.index(f"{plots.label('ridge_ot')} †")
    line_points = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    assert [[2, row]] in line_points
    assert [[bound, row] for bound in EFFECT.interval] in line_points


def assert_saved_uncropped(figure):
    figure.savefig(io.BytesIO())
    plt.close(figure)
    content = figure.get_tightbbox()
    assert all(figure.bbox_inches.padded(0.01).contains(*corner) for corner in content.corners())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("title", "method", "panel_count"),
    [
        ("toy", "ridge_ot", 1),
        ("toy", "plain_quotient_solved", 3),
        ("toy", "your sliced_wasserstein_distance_between_whitened_feature_batches", 1),
        ("from the studio photographs to the field photographs", "ridge_ot", 2),
    ],
)
def test_forest_is_saved_uncropped_with_default_rcparams(title, method, panel_count):
    panels = {f"{title} {index}": {method: EFFECT} for index in range(panel_count)}
    with plt.style.context("default"):
        measure = "accuracy less that of no alignment (points), on held-out target points"
        assert_saved_uncropped(plots.forest(panels, measure, [method]))


def test_legend_below_does_not_overlap_the_axes_with_default_rcparams():
    with plt.style.context("default"):
        figure, axes = plt.subplots(figsize=(4, 2))
        axes.plot([0, 1], label="a line")
        plots.add_legend_below(figure, 1)
        assert_saved_uncropped(figure)
    assert not figure.legends[0].get_window_extent().overlaps(axes.get_tightbbox())
