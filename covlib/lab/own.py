"""Comparing a user's loss with a study's methods, and summarizing results on a user's data."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from ..exceptions import CovlibError
from ..io import csv_output, domains
from . import studies
from .comparison import compare_runs
from .config import TRAINING_HYPERPARAMETERS, SearchRange
from .options import PROFILES, RunOptions
from .planning.frozen_features_study import FrozenFeaturesStudy
from .planning.snapshot import Snapshot
from .planning.training_study import TrainingStudy, UserMethod
from .results import Results, load
from .runner import execution
from .runner.study import Study
from .studies.stages import Runs, Tune
from .studies.toy import TOY
from .training.alignment import EXTRA_ARGUMENTS, MethodLoss
from .training.methods import FINE_RHO_RANGE, RHO_RANGE, get_method

# The warning that accompanies a summary of an unlabeled target.
CLASS_MIX = (
    "Without target labels, these results do not show which method is more accurate. Under label "
    "shift, alignment can add many errors, and it then changes many predictions."
)
_SEARCH_MARGIN = 100  # The search may go beyond an option's given values by this factor.


def compare(
    loss: MethodLoss,
    study: str | TrainingStudy = "toy",
    profile: str | RunOptions = "full",
    *,
    options: Mapping[str, Sequence[float]] | None = None,
    runs_dir: str | Path | None = None,
    **run_flags: Any,
) -> Results:
    """Tune a loss with the same budget as a study's methods, then run all on paired seeds.

    Args:
        loss: A function or module from two feature batches to a scalar. It also receives
            ``x_logits``, ``y_logits`` and the source's ``labels`` if it has parameters with those
            names. A module's parameters are trained with the network.
        study: ``"toy"``, the name of a study that starts with tuning, or a result of ``on_images``.
        profile: ``"full"``, ``"quick"`` or ``"smoke"``.
        options: The keyword arguments of ``loss`` to tune, each with a grid of positive numbers,
            which are passed as floats. Bind any other option with ``functools.partial``. The loss
            weight adds a grid of three values, and the product of all grids must fit in 12 trials.
        runs_dir: The directory of the records. The default is ``own`` in the profile's directory.
        run_flags: ``data_dir``, ``device``, ``jobs``, ``scheduler``, ``max_minutes``, ``arms``
            (the baselines to keep) or ``seeds``.

    Returns:
        The results of the study's methods and of ``loss``, whose name is the last of ``arms``.

    Raises:
        CovlibError: If ``study`` does not start with tuning, ``options`` is invalid, ``loss`` cannot
            be pickled, or ``max_minutes`` passes before all runs finish.
    """
    parent = TOY if study == "toy" else studies.get_study(study)
    baseline_study = _derive_baseline_study(parent)
    run_options = RunOptions.parse(profile, runs_dir=runs_dir, **run_flags)
    user_method = _build_user_method(loss, options or {})
    _copy_baseline_records(parent, baseline_study, run_options)
    if run_options.arms:
        run_options = replace(run_options, arms=(*run_options.arms, user_method.name))
    methods = (*baseline_study.arms, user_method.name)
    return load(replace(baseline_study, arms=methods, user_method=user_method), run_options)


def _derive_baseline_study(parent: Study) -> TrainingStudy:
    """Return a private copy of `parent` with only its tuning and its first "main" stage."""
    if not isinstance(parent, TrainingStudy) or not isinstance(parent.stages[0], Tune):
        raise CovlibError(
            f"study must start with hyperparameter tuning, for a fair comparison; {parent.name} "
            "does not."
        )
    main_stage = next(
        stage for stage in parent.stages if isinstance(stage, Runs) and stage.stage == "main"
    )
    stages = parent.stages[0], main_stage
    return replace(parent, name=f"own-{parent.name}", private=True, stages=stages)


def _copy_baseline_records(parent: Study, baseline_study: Study, run_options: RunOptions) -> None:
    """Merge the records of `parent`, from `runs_dir` and from the checkout, to avoid retraining."""
    destination = baseline_study.get_records_path(run_options)
    for source_options in run_options, replace(run_options, runs_dir=None):
        source = parent.get_records_path(source_options)
        if source.is_file():
            execution.merge_records(source, destination, baseline_study, run_options.profile)


def _build_user_method(loss: MethodLoss, options: Mapping[str, Sequence[float]]) -> UserMethod:
    """Validate `options`, and take a snapshot of `loss` with the first value of each."""
    search_space = _build_search_space(loss, options)
    first_values = {name: search_space[name].grid[0] for name in options}
    return UserMethod(f"your {name_of(loss)}", Snapshot(loss, first_values), search_space)


def name_of(loss: MethodLoss) -> str:
    """Return the name of a function, of the function in a partial, or of a module's class."""
    if isinstance(loss, partial) and not hasattr(loss, "__name__"):
        return name_of(loss.func)
    return getattr(loss, "__name__", type(loss).__name__)


def _build_search_space(
    loss: MethodLoss, options: Mapping[str, Sequence[float]]
) -> dict[str, SearchRange]:
    """Return the search range of rho and of each option."""
    search_space = {"rho": RHO_RANGE if options else FINE_RHO_RANGE}
    for name, values in options.items():
        _validate_keyword(loss, name)
        grid = _validate_grid(name, values)
        low, high = min(grid) / _SEARCH_MARGIN, max(grid) * _SEARCH_MARGIN
        search_space[name] = SearchRange(grid, low, high)
    grid_size = math.prod(len(search_range.grid) for search_range in search_space.values())
    max_trials = PROFILES["full"].max_trials
    if grid_size > max_trials:
        raise CovlibError(
            f"options and the loss weight make a grid of {grid_size} trials, and each method gets "
            f"{max_trials}. Pass one option with up to four values, or two with two values each."
        )
    return search_space


def _validate_keyword(loss: MethodLoss, name: str) -> None:
    """Raise CovlibError if `name` is reserved, or is not a keyword argument of `loss`."""
    if name in (*TRAINING_HYPERPARAMETERS, *EXTRA_ARGUMENTS):
        raise CovlibError(f"The name {name} is reserved for training. Rename that option of loss.")
    try:
        signature = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss)
        signature.bind_partial(None, None, **{name: None})
    except ValueError:  # A built-in function has no signature.
        return
    except TypeError as error:
        raise CovlibError(f"{name_of(loss)} cannot take the option {name}: {error}.") from error


def _validate_grid(name: str, values: object) -> tuple[float, ...]:
    """Return the distinct values of `options[name]` as floats, or raise CovlibError."""
    candidates: list[Any] = list(values) if isinstance(values, Iterable) else [values]
    if all(map(_is_positive_number, candidates)):
        grid = tuple(dict.fromkeys(map(float, candidates)))
        if len(grid) >= 2:
            return grid
    raise CovlibError(
        f"The option {name} needs two or more positive, finite numbers, because the search "
        f"interpolates on a log scale; got {values!r}. For other values, call compare once for "
        f"each, with functools.partial(loss, {name}=value) or a module built with that value."
    )


def _is_positive_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def summary(results: Results) -> pd.DataFrame:
    """Summarize each method's "main" runs, over the seeds that all started methods have finished.

    Args:
        results: The results of a study.

    Returns:
        A table of strings with a row for each method. With a labeled target, it has the accuracy
        and the difference from the baseline without alignment. With an unlabeled target, it has the
        percentage of predictions that differ from the baseline's, and that of the largest class.
    """
    runs = _select_complete_seeds(results)
    has_labels = "accuracy" in runs
    predictions = pd.DataFrame() if has_labels else _vote_predictions(runs)
    rows = {}
    for method, method_runs in runs.groupby("method", sort=False):
        row = {"seeds": str(len(method_runs))}
        if has_labels:
            effect = compare_runs(method_runs, runs[runs["method"] == "none"])
            row["accuracy (%)"] = f"{method_runs['accuracy'].mean():.1f}"
            row["against no alignment"] = "–" if method == "none" else str(effect)
        elif method in predictions and "none" in predictions:
            changed_fraction = (predictions[method] != predictions["none"]).mean()
            largest_class_fraction = predictions[method].value_counts(normalize=True).max()
            row["predictions changed (%)"] = f"{100 * changed_fraction:.0f}"
            row["largest class (%)"] = f"{100 * largest_class_fraction:.0f}"
        row["diverged"] = str(sum(method_runs["diverged"]))
        rows[get_method(method).label] = row
    return pd.DataFrame(rows).T


def _select_complete_seeds(results: Results) -> pd.DataFrame:
    """Return the "main" runs of the seeds that every method with any such run has finished."""
    runs = results.where()
    complete_seeds = set(runs["seed"])
    for _, method_runs in runs.groupby("method"):
        complete_seeds &= set(method_runs["seed"])
    return runs[runs["seed"].isin(complete_seeds)]


def _vote_predictions(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the majority class index over seeds, by target sample (row) and method (column)."""
    columns = {}
    for method, method_runs in runs.groupby("method", sort=False):
        task_metrics = [metrics for by_task in method_runs["tasks"] for metrics in by_task.values()]
        # A diverged run has no predictions.
        votes = [metrics["predictions"] for metrics in task_metrics if "predictions" in metrics]
        if votes:
            columns[method] = pd.DataFrame(votes).mode().iloc[0].astype(int)
    return pd.DataFrame(columns)


def save_predictions(results: Results) -> Path:
    """Write each method's predicted class for each target sample, by a majority vote of its seeds.

    Args:
        results: The results of a study from ``on_images`` with an unlabeled target.

    Returns:
        The path of the CSV file, which is beside the records.

    Raises:
        CovlibError: If the study has no unlabeled target.
    """
    study = results.study
    if not isinstance(study, FrozenFeaturesStudy) or study.labelled:
        raise CovlibError(f"{study.name} has no unlabeled target, so it records no predictions.")
    source, target = domains.read_domains(study.domain_paths).values()
    class_names = domains.get_classes(source)
    table = _vote_predictions(results.where()).map(lambda index: class_names[index])
    location_column = domains.get_identifier_name(target)
    table.insert(0, location_column, domains.get_identifiers(target, study.domain_paths["target"]))
    output_path = results.path.with_suffix(".csv")
    csv_output.write_csv(output_path, table.sort_values(location_column).to_dict("list"))
    return output_path
