"""Selection and comparison of the runs of the studies `shift-classifier` and `classifier-shifts`."""

from itertools import product

import pandas as pd

from ..comparison import compare_runs
from ..stats import Effect, apply_bonferroni, compare_paired
from ..studies.shift_classifier import (
    ALL_CLASSES,
    CIFAR,
    CLASS_PRIORS,
    DATASET_FIELDS,
    RESNET18,
    RESNET50,
    SKADA_METHODS,
    get_target_fields,
)

HARM_THRESHOLD = 10  # A task is harmed if it scores more than this many points below source-only.


def select_runs(
    runs: pd.DataFrame, method: str, dataset: str, class_prior: str = ALL_CLASSES
) -> pd.DataFrame:
    """Return the rows of `runs` that test `method` on `dataset` with the target's `class_prior`."""
    # A config without label shift lacks the two target keys, which are compared as 0.
    filters = {"stage": "main", "method": method, "target_classes": 0, "target_tail": 0}
    filters |= get_target_fields(dataset, class_prior)
    columns = runs.reindex(columns=list(filters)).fillna(0)
    return runs[(columns == pd.Series(filters)).all(axis=1)]


def compare_classifiers(
    runs: pd.DataFrame,
    dataset: str,
    class_prior: str = ALL_CLASSES,
    method: str = "shift_classifier",
    baseline: str = "none",
    task: str | None = None,
) -> Effect:
    """Compare the test accuracy of two classifiers.

    Args:
        runs: The study's ``Results.runs``.
        dataset: The name of one of the study's data sets.
        class_prior: One of ``CLASS_PRIORS``.
        method: The classifier's name.
        baseline: The name of the classifier to subtract. ``"none"`` is the source-only model.
        task: One transfer task's name. The default is the mean over all tasks.

    Returns:
        The effect. Its interval covers the test images and, under label shift, the sampled classes.
    """
    return compare_runs(
        select_runs(runs, method, dataset, class_prior),
        select_runs(runs, baseline, dataset, class_prior),
        f"accuracy {task}" if task else "accuracy",
        is_deterministic=class_prior == ALL_CLASSES,
        tasks_share_images=dataset == CIFAR,
    )


def find_best_adapter(runs: pd.DataFrame) -> str:
    """Return the name of the skada adapter with the highest validation accuracy."""
    trials = runs[(runs["stage"] == "tune") & runs["method"].isin(SKADA_METHODS)]
    return trials.loc[trials["accuracy"].idxmax(), "method"]


def compute_primary_contrasts(runs: pd.DataFrame) -> dict[tuple[str, str, str], Effect]:
    """Return the prespecified effects, Bonferroni-corrected, by (dataset, class prior, baseline)."""
    contrasts = [
        *product(DATASET_FIELDS, CLASS_PRIORS, ["none"]),
        *product([RESNET18, RESNET50], [ALL_CLASSES], [find_best_adapter(runs)]),
    ]
    effects = {
        (dataset, prior, baseline): compare_classifiers(runs, dataset, prior, baseline=baseline)
        for dataset, prior, baseline in contrasts
    }
    return apply_bonferroni(effects)


def select_task_scores(runs: pd.DataFrame, split: str, label_shift: bool) -> pd.DataFrame:
    """Return the per-task metrics of `classifier-shifts`, for one split and one kind of target.

    Args:
        runs: The study's ``Results.runs``.
        split: ``"development"`` or ``"test"``.
        label_shift: Whether to select the targets under label shift.

    Returns:
        A row for each (group, task, seed), and a column for each (metric, method).
    """
    is_selected = (runs["split"] == split) & (runs["label_shift"] == label_shift)
    rows = []
    for run in runs[is_selected & (runs["stage"] == "main")].to_dict("records"):
        for name, metrics in run["tasks"].items():
            group, task = name.split(": ")
            keys = {"group": group, "task": task, "seed": run["seed"], "method": run["method"]}
            rows.append(keys | metrics)
    return pd.DataFrame(rows).pivot(index=["group", "task", "seed"], columns="method")


def compare_over_groups(
    scores: pd.DataFrame, method: str = "shift_classifier", baseline: str = "none"
) -> Effect:
    """Compare the accuracy of two methods in the output of `select_task_scores`.

    Each group's mean is one observation, because the tasks of a group share domains. The interval
    therefore covers the choice of tasks and of groups.
    """
    accuracy = scores["accuracy"].groupby("group").mean()
    return compare_paired(accuracy[method], accuracy[baseline])


def summarize_methods(scores: pd.DataFrame) -> pd.DataFrame:
    """Summarize the output of `select_task_scores`, with a row for each method.

    Returns:
        The means over groups of `accuracy` and of `confidence_gap`, which is confidence less
        accuracy; and, relative to source-only, the `harmed_count` and the `worst_gain` of a task.
    """
    means = scores.groupby("group").mean().mean()
    gains = scores["accuracy"].sub(scores["accuracy", "none"], axis=0)
    return pd.DataFrame(
        {
            "accuracy": means["accuracy"],
            "confidence_gap": means["confidence"] - means["accuracy"],
            "harmed_count": (gains < -HARM_THRESHOLD).sum(),
            "worst_gain": gains.min(),
        }
    )
