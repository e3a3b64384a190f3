"""The analyses of the studies `width-scaling` and `channel-scales`, for chapters 00 and 07."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..comparison import compare_runs
from ..results import Results
from ..stats import Effect, apply_bonferroni
from ..studies import channel_scales, width_scaling
from ..studies.width_scaling import BASE_WIDTH, WIDTHS


def select_width_runs(
    results: Results, width: int, method: str, alpha: float | None = None
) -> pd.DataFrame:
    """Return the runs of `method` at `width`. For ridge-OT, `alpha` is the α of τ ∝ p^α."""
    if width == BASE_WIDTH:  # At the reference width, every alpha gives the same tau.
        return results.where(method=method)
    if alpha is None:
        return results.where("held", width=width, method=method)
    return results.where("held", width=width, method=method, alpha=alpha)


def compute_width_contrasts(results: Results) -> dict[str, Effect]:
    """Compare ridge-OT at α = 1 with each prespecified baseline, at the largest width."""
    runs = select_width_runs(results, WIDTHS[-1], "ridge_ot", alpha=1)
    baselines: Mapping[str, Any] = width_scaling.CONTRASTS
    effects = {
        name: compare_runs(runs, select_width_runs(results, WIDTHS[-1], **baseline))
        for name, baseline in baselines.items()
    }
    return apply_bonferroni(effects)


def average_curve(runs: pd.DataFrame, series: str) -> float:
    """Return the median over training of the curve `series`, averaged over `runs`."""
    return float(np.mean([np.median(curves[series]) for curves in runs["curves"]]))


def compute_gradient_drift(results: Results, method: str, alpha: float | None = None) -> float:
    """Return the loss-to-task gradient ratio at the largest width over that at the reference one."""
    widest, reference = (
        average_curve(select_width_runs(results, width, method, alpha), "ratio")
        for width in (WIDTHS[-1], BASE_WIDTH)
    )
    return widest / reference


def compute_scale_contrasts(results: Results) -> dict[tuple[str, str], Effect]:
    """Return the prespecified effects under channel scales, on the renormalized accuracy."""
    return results.compare_pairs(channel_scales.CONTRASTS, "renormalised")
