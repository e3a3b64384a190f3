"""The paired comparison of two methods' runs, which every study's effects come from."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .stats import Effect, compare_paired, estimate_image_variance
from .training.metrics import ACCURACY_METRICS, unpack_correctness

TaskMetrics = Mapping[str, Any]  # One transfer task's entry in a record's metrics["tasks"].


def get_scores(runs: pd.DataFrame, metric: str = "accuracy") -> pd.Series:
    """Return the column `metric` of `runs`, indexed by seed; all NaN if there is no such column."""
    values = runs[metric].to_numpy() if metric in runs else np.nan
    return pd.Series(values, pd.Index(runs["seed"]), dtype=float, name=metric)


def compare_runs(
    runs: pd.DataFrame,
    baseline_runs: pd.DataFrame,
    metric: str = "accuracy",
    *,
    is_deterministic: bool = False,
    tasks_share_images: bool = False,
) -> Effect:
    """Compare two sets of runs, paired by seed.

    The interval covers the seeds. For an accuracy whose runs record the correctness of each test
    image, it also covers the sampling of those images.

    Args:
        runs: The method's rows of ``Results.runs``, at most one for each seed.
        baseline_runs: The baseline's rows.
        metric: A column. Accuracies are compared in points; other metrics are compared by ratio,
            and lower is better. ``"accuracy TASK"`` is the accuracy on one transfer task.
        is_deterministic: Whether the runs do not depend on the seed. See ``Effect``.
        tasks_share_images: Whether all tasks score versions of the same test images. By default,
            only tasks with the same target domain do.

    Returns:
        The method's effect relative to the baseline.
    """
    metric_name, _, task = metric.partition(" ")
    is_ratio = metric_name not in ACCURACY_METRICS
    effect = compare_paired(
        get_scores(runs, metric),
        get_scores(baseline_runs, metric),
        ratio=is_ratio,
        lower_is_better=is_ratio,
    )
    if not effect.seed_count or metric_name != "accuracy" or "tasks" not in runs:
        return effect

    tasks_by_seed = dict(zip(runs["seed"], runs["tasks"], strict=True))
    baseline_tasks_by_seed = dict(zip(baseline_runs["seed"], baseline_runs["tasks"], strict=True))
    # Tasks that score the same images are correlated, so they form one resampling unit per image.
    pairs_by_image_set = defaultdict(list)
    for seed in sorted(tasks_by_seed.keys() & baseline_tasks_by_seed.keys()):
        for name in [task] if task else tasks_by_seed[seed]:
            image_set = "" if tasks_share_images else name.partition("→")[2]
            pair = tasks_by_seed[seed][name], baseline_tasks_by_seed[seed][name]
            pairs_by_image_set[image_set].append(pair)

    pair_count = sum(map(len, pairs_by_image_set.values()))
    influences = (_sum_influences(pairs) / pair_count for pairs in pairs_by_image_set.values())
    image_variance = estimate_image_variance(filter(len, influences))
    return replace(effect, image_variance=image_variance, is_deterministic=is_deterministic)


def _sum_influences(pairs: Iterable[tuple[TaskMetrics, TaskMetrics]]) -> np.ndarray:
    """Sum each test image's influence on the differences in accuracy of `pairs`, in points.

    `pairs` holds the method's and the baseline's metrics on one set of images. The result omits
    images that no pair scored, and is empty if no pair records the correctness of each image.
    """
    influences, scored_masks = [], []
    for metrics, baseline_metrics in pairs:
        # A diverged run has no "correct" entry, and counts as equally correct on every image.
        correct, baseline_correct = (
            unpack_correctness(side["correct"]) if "correct" in side else 0.0
            for side in (metrics, baseline_metrics)
        )
        differences = 100 * np.asarray(correct - baseline_correct)
        if not differences.ndim:
            continue
        is_scored = np.ones(len(differences), bool)
        if "scored" in metrics:  # Under label shift, each seed scores a subset of the images.
            is_scored = np.asarray(unpack_correctness(metrics["scored"]), bool)
        residuals = differences - differences[is_scored].mean()
        influences.append(residuals * is_scored / is_scored.sum())
        scored_masks.append(is_scored)
    if not influences:
        return np.empty(0)
    return np.sum(influences, axis=0)[np.any(scored_masks, axis=0)]
