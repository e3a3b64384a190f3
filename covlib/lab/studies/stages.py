"""The building blocks of a study's declaration: `Tune`, `Runs`, `Sweep` and `Shapes`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from ..config import Config, Fields, Hyperparameters, SearchRange, Stage
from ..planning.search import search_hyperparameters
from ..planning.training_study import Planner
from ..training.methods import get_method

# These are disjoint from the reported seeds.
TUNING_SEED = 100
VALIDATION_SEEDS = range(200, 203)
ON_VALIDATION: Fields = {"split": "validation"}


@dataclass(frozen=True)
class Tune:
    """A hyperparameter search on the validation split, with the same budget for every loss.

    The baseline without alignment tunes the optimizer first, and the other methods inherit that.

    Args:
        steps: The training steps of a trial.
        trials: The number of trials for each method but the baseline.
        baseline_trials: The number of trials for the baseline.
        metric: The metric to maximize.
        overrides: Config keys that replace the study's in every trial.
        search_spaces: By method, a search space that replaces its default one.
        fixed: By method, hyperparameters that are the same in all its trials.
    """

    steps: int
    trials: int = 12
    baseline_trials: int = 12
    metric: str = "accuracy"
    overrides: Fields = field(default_factory=Fields)
    search_spaces: Mapping[str, dict[str, SearchRange]] = field(default_factory=dict)
    fixed: Mapping[str, Hyperparameters] = field(default_factory=dict)

    def generate_configs(self, planner: Planner) -> Iterator[Config | None]:
        """Yield the trials of every method that has a search space."""
        for method in planner.study.arms:
            if planner.study.get_search_space(method):
                configs, best = self._plan_trials(planner, method)
                planner.best_hyperparameters[method] = best
                yield from configs

    def _plan_trials(
        self, planner: Planner, method: str
    ) -> tuple[list[Config | None], Hyperparameters | None]:
        """Return the trials of `method`, and its best hyperparameters if all have finished."""
        declared_count = self.baseline_trials if method == "none" else self.trials
        trial_count = min(declared_count, planner.size.max_trials)
        inherited = planner.best_hyperparameters.get(get_method(method).base_method, {})
        if inherited is None:
            return [None] * trial_count, None
        constants = inherited | self.fixed.get(method, {})
        overrides = self.overrides | ON_VALIDATION | {"steps": self.steps}

        def build_trial(point: Hyperparameters) -> Config:
            return planner.build_config("tune", method, TUNING_SEED, constants | point, **overrides)

        def get_score(point: Hyperparameters) -> float | None:
            return planner.get_metric(build_trial(point), self.metric)

        search_space = self.search_spaces.get(method) or planner.study.get_search_space(method)
        points, best_point = search_hyperparameters(search_space, trial_count, get_score)
        configs = [*map(build_trial, points), *[None] * (trial_count - len(points))]
        return configs, None if best_point is None else constants | best_point


@dataclass(frozen=True)
class Runs:
    """Runs of several methods on several seeds, with all runs of a seed before the next seed.

    Args:
        stage: The value of "stage" in the configs.
        seeds: The seeds.
        methods: The methods, or empty for all those of the study.
        overrides: Each item is a set of config keys that replace the study's, and gets its own runs.
        hyperparameters: By method, values that replace the tuned ones.
        use_tuned: If False, the tuned values are ignored. A method then inherits
            `hyperparameters["none"]` instead.
    """

    stage: Stage
    seeds: range
    methods: Sequence[str] = ()
    overrides: Sequence[Fields] = ({},)
    hyperparameters: Mapping[str, Hyperparameters] = field(default_factory=dict)
    use_tuned: bool = True

    def generate_configs(self, planner: Planner) -> Iterator[Config | None]:
        """Yield a run for each seed, each item of `overrides` and each method."""
        study_methods = planner.study.arms
        methods = [method for method in self.methods or study_methods if method in study_methods]
        seeds = planner.select_seeds(self.seeds)
        for seed, overrides in product(seeds, planner.select_values(self.overrides)):
            for method in methods:
                yield self._build_run(planner, method, seed, overrides)

    def _build_run(
        self, planner: Planner, method: str, seed: int, overrides: Fields
    ) -> Config | None:
        """Return one run's config, or None until tuning is complete."""
        changes = self.hyperparameters.get(method, {})
        tuned_config = planner.build_tuned_config(self.stage, method, seed, changes, **overrides)
        # An untuned run waits too, so that no test image is evaluated before tuning is complete.
        if self.use_tuned or tuned_config is None:
            return tuned_config
        inherited = self.hyperparameters.get("none", {})
        return planner.build_config(self.stage, method, seed, inherited | changes, **overrides)


class SweepLine(NamedTuple):
    """The `values` of one `option` of a method, with the hyperparameters in `fixed` constant."""

    method: str
    option: str
    values: Sequence[float]
    fixed: Hyperparameters


@dataclass(frozen=True)
class Sweep:
    """A one-at-a-time sensitivity analysis on the validation split, with the baseline.

    Args:
        lines: The hyperparameters to vary.
        tag_runs: Whether a config names its line's option under "swept". If False, lines that
            cross share the run at the crossing.
        baseline_hyperparameters: Those of the baseline, for a study without a `Tune` stage.
    """

    lines: Sequence[SweepLine]
    tag_runs: bool = True
    baseline_hyperparameters: Hyperparameters = field(default_factory=dict)

    def generate_configs(self, planner: Planner) -> Iterator[Config | None]:
        """Yield a run for each validation seed and each distinct point."""
        points: list[tuple[str, Hyperparameters, Fields]] = [
            ("none", self.baseline_hyperparameters, {})
        ]
        for line in self.lines:
            if line.method not in planner.study.arms:
                continue
            tag: Fields = {"swept": line.option} if self.tag_runs else {}
            for value in planner.select_values(line.values):
                point = line.method, line.fixed | {line.option: value}, tag
                if point not in points:
                    points.append(point)
        for seed, (method, changes, tag) in product(planner.select_seeds(VALIDATION_SEEDS), points):
            yield planner.build_tuned_config("sweep", method, seed, changes, **ON_VALIDATION | tag)


@dataclass(frozen=True, kw_only=True)
class Shapes(Runs):
    """Runs with the tuned hyperparameters at the widths and batch sizes in `overrides`.

    At each new width, ridge-OT also runs with tau fixed at its value for the study's own width.

    Args:
        fixed_weight_batch_sizes: At these batch sizes, both variants of ridge-OT run once more,
            with the loss weight of the same seed's "main" run.
    """

    fixed_weight_batch_sizes: Sequence[int]

    def generate_configs(self, planner: Planner) -> Iterator[Config | None]:
        """Yield the runs of every method, then the additional runs of ridge-OT."""
        yield from super().generate_configs(planner)
        if "ridge_ot" not in planner.study.arms:
            return
        seeds = planner.select_seeds(self.seeds)
        for seed, overrides in product(seeds, planner.select_values(self.overrides)):
            if overrides["width"] != planner.study.fields["width"]:
                yield from self._generate_ridge_ot_variants(planner, seed, overrides)

    def _generate_ridge_ot_variants(
        self, planner: Planner, seed: int, overrides: Fields
    ) -> Iterator[Config | None]:
        """Yield the run with a fixed tau, then any runs with a fixed loss weight."""
        scaled_tau_run = self._build_run(planner, "ridge_ot", seed, overrides)
        fixed_tau_run: Config | None = None
        if scaled_tau_run:
            tau = scaled_tau_run["options"]["kappa"] * planner.study.fields["width"]
            fixed_tau_run = scaled_tau_run | {"method": "ridge_ot_fixed", "options": {"tau": tau}}
        yield fixed_tau_run
        if overrides["batch"] in self.fixed_weight_batch_sizes:
            main_run = planner.build_tuned_config("main", "ridge_ot", seed, {})
            yield copy_loss_weight(planner, scaled_tau_run, reference=main_run)
            yield copy_loss_weight(planner, fixed_tau_run, reference=main_run)


def copy_loss_weight(
    planner: Planner, config: Config | None, reference: Config | None
) -> Config | None:
    """Return `config` in the stage "held", with the loss weight that the `reference` run recorded.

    Returns None until that run has finished. If it diverged, `config` keeps its rho instead.
    """
    if config is None:
        return None
    held_config = config | {"stage": "held"}
    if weight := planner.get_metric(reference, "weight"):
        del held_config["rho"]
        return held_config | {"weight": weight}
    return held_config if planner.get_metric(reference, "diverged") else None
