"""A study's run records as a table, with the comparisons between its methods."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..exceptions import CovlibError
from ..paths import make_absolute
from . import studies
from .comparison import compare_runs, get_scores
from .config import Config, RunResult, Stage, get_config_key
from .options import RunOptions
from .runner import execution, records
from .runner.study import Plan, Study
from .stats import Effect, apply_bonferroni, compare_paired
from .studies.stages import Tune
from .training.loop import WARMUP_FRACTION
from .training.methods import METHODS, PRIMARY_METHODS, PROPOSED_METHODS, get_method, sort_methods
from .training.metrics import ACCURACY_METRICS, MIN_MEDIAN_STEPS


@dataclass(frozen=True)
class SpikeCount:
    """The number of steps with a spike, out of the `step_count` steps that were tested for one."""

    spike_count: int
    step_count: int

    @property
    def rate(self) -> float:
        return self.spike_count / self.step_count if self.step_count else math.nan

    def __str__(self) -> str:
        if not self.step_count:
            return "–"
        return f"{self.spike_count:,} of {self.step_count:,} ({self.rate:.1%})"


class _RecordsFileStudy(Study):
    """A read-only study whose plan is every record in its file."""

    def plan(self, profile: str, done: records.RecordIndex) -> Plan:
        return [record["config"] for record in done.values()]

    def execute(self, config: Config, run_options: RunOptions) -> RunResult:
        raise CovlibError(f"{self.name} was opened from a records file, so it cannot train.")


def _flatten_record(record: records.Record) -> dict[str, Any]:
    """Return a record as one row: its config, loss options, metrics, curves and provenance."""
    row = dict(record["config"])
    for name, value in record["config"].get("options", {}).items():
        # The config's "steps" counts training steps, and the quotient's option its solver's steps.
        row["inner_steps" if name == "steps" else name] = value
    row |= record["metrics"]
    for task, task_metrics in record["metrics"].get("tasks", {}).items():
        row[f"accuracy {task}"] = task_metrics.get("accuracy")
    return row | {"curves": record["curves"], "provenance": record["provenance"]}


class Results:
    """The finished runs of a study.

    Args:
        study: A study or its name, for the runs of its plan. Or the path of a ``.jsonl`` file, for
            every run in it.
        profile: ``"full"``, ``"quick"`` or ``"smoke"``.
        runs_dir: The directory of the study's records. The default depends on `profile`.

    Attributes:
        runs: A DataFrame with a row for each run, and a column for each config key and metric.
        records: The same runs, as they are stored.
        missing: The number of planned runs that have no record.
        path: The records file.

    Raises:
        CovlibError: If the study is unknown, or its records file does not exist.
    """

    def __init__(
        self,
        study: str | Path | Study,
        profile: str | RunOptions = "full",
        runs_dir: str | Path | None = None,
    ) -> None:
        run_options = RunOptions.parse(profile, runs_dir=runs_dir)
        if isinstance(study, Path) or (isinstance(study, str) and Path(study).suffix):
            self.path = make_absolute(study)
            self.study: Study = _RecordsFileStudy(name=self.path.stem)
        else:
            self.study = studies.get_study(study).restrict(run_options)
            self.path = self.study.get_records_path(run_options)
        if not self.path.is_file():
            raise CovlibError(
                f"There are no records at {self.path}. Pass their file, or their directory as "
                "runs_dir. The report's records are in reports/runs of a clone."
            )
        record_index = records.read_records(self.path)
        self.plan = self.study.get_selected_plan(run_options.profile, record_index)
        planned_keys = (get_config_key(config) for config in self.plan if config)
        self.records = [record_index[key] for key in planned_keys if key in record_index]
        self.missing = len(self.plan) - len(self.records)
        empty_columns: dict[str, list] = {"stage": [], "method": [], "seed": [], "provenance": []}
        self.runs = pd.DataFrame(list(map(_flatten_record, self.records)) or empty_columns)

    # Selecting runs

    @property
    def arms(self) -> list[str]:
        """The names of the study's methods other than ``"none"``, in the report's order."""
        methods = sort_methods(self.study.arms or set(self.runs["method"]))
        return [method for method in methods if method != "none"]

    def where(self, stage: Stage = "main", **filters: Any) -> pd.DataFrame:
        """Return the runs of `stage` whose columns equal `filters`, such as ``width=256``."""
        mask = np.ones(len(self.runs), bool)
        for column, value in {"stage": stage, **filters}.items():
            mask &= (self.runs[column] == value).to_numpy() if column in self.runs else False
        return self.runs[mask]

    def scores(
        self, method: str, metric: str = "accuracy", stage: Stage = "main", **filters: Any
    ) -> pd.Series:
        """Return one metric of one method.

        Args:
            method: The method's name.
            metric: A column of ``runs``.
            stage: The stage whose runs are selected.
            filters: Required values of other columns, such as ``width=256``.

        Returns:
            The metric's values, indexed by seed.

        Raises:
            CovlibError: If `method` or `metric` is unknown.
        """
        self._validate_names(metric, method)
        return get_scores(self.where(stage, method=method, **filters), metric)

    def count_complete_seeds(self, methods: Collection[str] = PRIMARY_METHODS) -> int:
        """Return the number of seeds of the main stage that all of `methods` have finished."""
        return len(set.intersection(*(set(self.scores(method).index) for method in methods)))

    def keep_complete_seeds(self) -> None:
        """Remove from ``runs`` each run whose seed has an unfinished run of a comparable method.

        Runs are comparable if they share the stage and the step count, and both methods are
        primary or neither is.
        """

        def get_group(config: Config) -> tuple[str, int, int, bool]:
            return (
                config["stage"],
                config["steps"],
                config["seed"],
                config["method"] in PRIMARY_METHODS,
            )

        finished_keys = {get_config_key(record["config"]) for record in self.records}
        incomplete_groups = {
            get_group(config)
            for config in self.plan
            if config and get_config_key(config) not in finished_keys
        }
        mask = [get_group(record["config"]) not in incomplete_groups for record in self.records]
        self.runs = self.runs.loc[mask]

    def _validate_names(self, metric: str, *methods: str) -> None:
        """Raise CovlibError for a mistyped name, whose verdict would otherwise be "not run"."""
        study_methods = {*self.study.arms, *self.runs["method"].unique()}
        for method in methods:
            if method not in study_methods and method not in METHODS:
                raise CovlibError(
                    f"There is no method named {method!r}. The methods of {self.study.name} are: "
                    f"{', '.join(sort_methods(study_methods))}."
                )
        if metric not in self.runs and metric not in ACCURACY_METRICS and len(self.runs):
            raise CovlibError(f"No run of {self.study.name} has a metric named {metric!r}.")

    # Hyperparameter tuning

    @property
    def tuning_metric(self) -> str:
        """The metric that tuning maximized. A records file takes that of the study of its name."""
        study = self.study
        if isinstance(study, _RecordsFileStudy):
            study = studies.STUDIES.get(study.name.removeprefix("own-"), study)
        stages = getattr(study, "stages", ())
        return next((stage.metric for stage in stages if isinstance(stage, Tune)), "accuracy")

    def best_trials(self) -> pd.DataFrame:
        """Return each method's trial with the highest ``tuning_metric``, indexed by method."""
        trials = self.where("tune")
        best_indices = trials.groupby("method", sort=False)[self.tuning_metric].idxmax()
        return trials.loc[best_indices].set_index("method")

    def find_best_baseline(self, tuning_results: "Results | None" = None) -> str:
        """Return the baseline loss with the best tuning score here, or in `tuning_results`."""
        tuning_results = tuning_results or self
        scores = tuning_results.best_trials()[tuning_results.tuning_metric]
        baselines = [method for method in self.arms if get_method(method).group == "baseline"]
        return scores[[method for method in baselines if method in scores]].idxmax()

    # Comparing methods

    def effect(
        self,
        method: str,
        baseline: str = "none",
        metric: str = "accuracy",
        stage: Stage = "main",
        **filters: Any,
    ) -> Effect:
        """Compare two methods, paired by seed.

        Args:
            method: The method's name.
            baseline: The name of the method to compare it with.
            metric: A column of ``runs``. Accuracies are compared in points; other metrics are
                compared by ratio, and lower is better.
            stage: The stage whose runs are compared.
            filters: Required values of other columns, such as ``width=256``.

        Returns:
            The effect, with its ``mean``, its 95% ``interval`` and its ``verdict``.

        Raises:
            CovlibError: If a name is unknown, or several selected runs of a method share a seed.
        """
        self._validate_names(metric, method, baseline)
        runs = self.where(stage, method=method, **filters)
        baseline_runs = self.where(stage, method=baseline, **filters)
        return compare_runs(runs, baseline_runs, metric)

    def compare_pairs(
        self, pairs: Iterable[tuple[str, str]], metric: str = "accuracy"
    ) -> dict[tuple[str, str], Effect]:
        """Return the effect of each (method, baseline) pair, Bonferroni-corrected together."""
        return apply_bonferroni({pair: self.effect(*pair, metric) for pair in pairs})

    def primary(self, tuning_results: "Results | None" = None) -> dict[tuple[str, str], Effect]:
        """Compare each proposed loss with no alignment and with the best baseline loss.

        Args:
            tuning_results: The study whose tuning selects the best baseline, if not this one.

        Returns:
            The Bonferroni-corrected effects, by (method, baseline).
        """
        baselines = "none", self.find_best_baseline(tuning_results)
        return self.compare_pairs(product(PROPOSED_METHODS, baselines))

    def compare_on_tasks(self, method: str, baseline: str, tasks: Collection[str]) -> Effect:
        """Return the difference in accuracy in the main stage, averaged over `tasks` only.

        Args:
            method: The method's name.
            baseline: The name of the method to subtract.
            tasks: Names of transfer tasks, such as ``"amazon→webcam"``.

        Raises:
            CovlibError: If a method or a task is unknown.
        """
        columns = [f"accuracy {task}" for task in tasks]
        for column in columns:
            self._validate_names(column, method, baseline)

        def select_runs(name: str) -> pd.DataFrame:
            runs = self.where(method=name)
            return runs.assign(
                accuracy=runs[columns].mean(axis=1),
                tasks=[{task: metrics[task] for task in tasks} for metrics in runs["tasks"]],
            )

        return compare_runs(select_runs(method), select_runs(baseline))

    # Training stability

    def count_spikes(self, method: str, series: str) -> SpikeCount:
        """Return the spikes of `method`, summed over the main stage's seeds and transfer tasks.

        Records store rates, so this assumes that the running median of `series` is never zero.

        Args:
            method: The method's name.
            series: ``"loss"``, ``"gradient"`` or ``"task_loss"``.
        """
        metric = f"{series}_spike_rate"
        self._validate_names(metric, method)
        spike_count = step_count = 0
        for run in self.where(method=method).dropna(subset=metric).to_dict("records"):
            logged_steps = run["steps"] - math.ceil(WARMUP_FRACTION * run["steps"])
            task_count = len(run["pairs"]) if "pairs" in run else 1
            # The first steps have no running median, so they are not tested.
            tested_steps = task_count * (logged_steps - MIN_MEDIAN_STEPS)
            spike_count += round(run[metric] * tested_steps)
            step_count += tested_steps
        return SpikeCount(spike_count, step_count)

    def compare_spike_rates(self, method: str, baseline: str, series: str) -> Effect:
        """Return the ratio of spike counts, with a pseudo-count of 0.5 added to each run.

        If most runs have no spike, the pseudo-count determines the ratio; use `count_spikes`.
        """
        pseudo_rate = 0.5 / self.where()["steps"].iloc[0]
        rates, baseline_rates = (
            self.scores(name, f"{series}_spike_rate") + pseudo_rate for name in (method, baseline)
        )
        return compare_paired(rates, baseline_rates, ratio=True, lower_is_better=True)

    # Computational cost

    def get_step_cost(self, method: str, speed_results: "Results | None" = None) -> pd.Series:
        """Return the cost of a training step with `method`, relative to one without alignment.

        Args:
            method: The method's name.
            speed_results: The study that timed this study's task and model, if not this one.

        Returns:
            The ratios ``seconds`` and ``flops``, which are NaN if the step was not timed.
        """
        filters = self.runs.iloc[0][["task", "model"]] if speed_results else {}
        runs = (speed_results or self).where("step", method=method, **filters)
        if runs.empty:
            return pd.Series({"seconds": np.nan, "flops": np.nan})
        ratios = {unit: runs[unit] / runs[f"none_{unit}"] for unit in ("seconds", "flops")}
        costs = pd.DataFrame(ratios, dtype=float)
        if len(runs) == 1:
            return costs.iloc[0]
        # The quotient was timed at several values of eps. Above the largest, its cost is constant.
        tuned_log_eps = np.log(float(self.best_trials().loc[method, "eps"]))
        timed_log_eps = np.log(runs["eps"].astype(float))
        return costs.apply(lambda cost: np.interp(tuned_log_eps, timed_log_eps, cost))

    def compare_at_equal_compute(
        self, method: str, cost_ratio: float, metric: str = "accuracy"
    ) -> Effect:
        """Compare `method` with the baseline without alignment, trained `cost_ratio` times as long.

        Each seed's baseline score is interpolated, in log steps, between its recorded runs. If more
        steps lower the mean score, the baseline stops at its best step count. The effect is empty
        if `cost_ratio` would need extrapolation.
        """
        longer_runs = self.where("longer")
        runs = pd.concat([self.where(method="none"), longer_runs])
        if longer_runs.empty or not cost_ratio <= runs["steps"].max() / runs["steps"].min():
            return Effect(np.empty(0))
        scores_by_steps = runs.pivot(index="seed", columns="steps", values=metric).dropna()
        step_counts, mean_scores = scores_by_steps.columns, scores_by_steps.mean()
        best_step_counts = [mean_scores.loc[:max_steps].idxmax() for max_steps in step_counts]
        log_step_ratios = np.log(step_counts.to_numpy(float) / step_counts[0])
        baseline_scores = scores_by_steps[best_step_counts].apply(
            lambda seed_scores: np.interp(np.log(cost_ratio), log_step_ratios, seed_scores), axis=1
        )
        effect = compare_paired(self.scores(method, metric), baseline_scores)
        return replace(effect, image_variance=self.effect(method, metric=metric).image_variance)


def load(
    study: str | Study,
    profile: str | RunOptions = "committed",
    runs_dir: str | Path | None = None,
    **options: Any,
) -> Results:
    """Return the results of a complete study, after training its missing runs if `profile` trains.

    Args:
        study: A study or its name.
        profile: ``"committed"`` reads the full study's records. ``"full"``, ``"quick"`` and
            ``"smoke"`` first train the missing runs.
        runs_dir: The directory of the records.
        options: ``data_dir``, ``device``, ``jobs``, ``scheduler``, ``max_minutes``, ``arms`` or
            ``seeds``, as for ``covlib run``.

    Returns:
        The results, with a run for every config in the study's plan.

    Raises:
        CovlibError: If a planned run has no record.
    """
    study = studies.get_study(study)
    run_options = RunOptions.parse(profile, runs_dir=runs_dir, **options)
    if run_options.train:
        execution.run_studies([study], run_options)
    path = study.get_records_path(run_options)
    if path.is_file() and not (results := Results(study, run_options)).missing:
        return results
    missing_count = execution.get_status(study, run_options).missing_count
    remedy = f'pass the profile "{run_options.profile}"'
    if study == studies.STUDIES.get(study.name):
        remedy += f", or run: {run_options.format_command(study.name)}"
    raise CovlibError(
        f"{study.name} lacks {missing_count} runs in {path}; any finished ones are saved. "
        f"To train the rest, {remedy}"
    )
