"""The base class of studies that train networks, and the planner that builds their configs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, TypeVar, Unpack

from ...exceptions import CovlibError
from ..config import (
    Config,
    Fields,
    Hyperparameters,
    RunResult,
    SearchRange,
    Stage,
    get_config_key,
    make_config,
)
from ..datasets.cifar import load_cifar10
from ..options import PROFILES, RunOptions
from ..runner.records import RecordIndex
from ..runner.study import Plan, Study
from ..training import network_training
from ..training.alignment import MethodLoss
from ..training.cost import measure_step_cost
from ..training.methods import get_method
from .snapshot import Snapshot

Item = TypeVar("Item")

_MIN_STEPS = 10
_SEED_BLOCK_SIZE = 100  # Each purpose, such as tuning or reporting, has its own block of seeds.


class StageDeclaration(Protocol):
    """An entry of `TrainingStudy.stages`. The implementations are in `studies/stages.py`."""

    def generate_configs(self, planner: "Planner") -> Iterator[Config | None]:
        """Yield each run's config, or None if it depends on results that do not exist yet."""


class UserMethod(NamedTuple):
    """A user's loss, as an additional method of a study."""

    name: str
    snapshot: Snapshot
    search_space: dict[str, SearchRange]


@dataclass(frozen=True, kw_only=True)
class TrainingStudy(Study):
    """A study that trains a network in each run, on CIFAR-10 or on the toy task.

    Args:
        fields: The config keys that all runs share, unless a stage overrides them.
        stages: The declarations of the runs, in order.
        evaluate_robustness: Whether to also evaluate on the kind of image, clean or corrupted,
            that the task does not use. Tuning runs never do.
        user_method: A user's loss. Its name must be in `arms` too.

    Raises:
        CovlibError: If `fields["on"]` is neither "parameters" nor "features".
    """

    fields: Fields
    stages: tuple[StageDeclaration, ...]
    evaluate_robustness: bool = False
    user_method: UserMethod | None = None

    def __post_init__(self) -> None:
        if (on := self.fields.get("on")) not in ("parameters", "features"):
            raise CovlibError(
                f'fields["on"] of the study {self.name!r} must say where rho compares gradients; '
                f'got {on!r}. Use "parameters", the default of GradientRatioWeight. Use "features" '
                'to match existing records that have no "on".'
            )

    def plan(self, profile: str, records: RecordIndex) -> Plan:
        """Return the configs of all stages, in order."""
        planner = Planner(self, profile, records)
        return [config for stage in self.stages for config in stage.generate_configs(planner)]

    def scale_config(self, config: Config, profile: str) -> Config:
        """Scale the steps and the evaluated samples of a full-size config to `profile`."""
        size = PROFILES[profile]
        scaled = config.copy()
        scaled.setdefault("held_out", size.held_out_count)
        scaled["steps"] = max(_MIN_STEPS, round(config["steps"] * size.step_fraction))
        return scaled

    def restrict(self, run_options: RunOptions) -> Self:
        """Restrict the study, but keep the methods whose tuned values the selected ones inherit."""
        base_methods = [get_method(method).base_method for method in run_options.arms]
        return super().restrict(replace(run_options, arms=(*run_options.arms, *base_methods)))

    def find_user_method(self, method: str) -> UserMethod | None:
        """Return `user_method` if its name is `method`, else None."""
        return self.user_method if self.user_method and self.user_method.name == method else None

    def get_search_space(self, method: str) -> dict[str, SearchRange]:
        """Return the range of each hyperparameter that `method` tunes by default."""
        if user_method := self.find_user_method(method):
            return user_method.search_space
        return get_method(method).search_ranges

    def hash_data(self, run_options: RunOptions) -> str | None:
        """Return the hash of CIFAR-10, or None for the synthetic toy task."""
        if self.fields["task"] == "toy":
            return None
        return load_cifar10(run_options.data_directory).digest

    def execute(self, config: Config, run_options: RunOptions) -> RunResult:
        """Look up the loss of the config's method, and train with it."""
        if user_method := self.find_user_method(config["method"]):
            with user_method.snapshot.deserialize() as loss:
                return self.train(config, loss, run_options)
        return self.train(config, get_method(config["method"]).loss, run_options)

    def train(self, config: Config, loss: MethodLoss | None, run_options: RunOptions) -> RunResult:
        """Train and evaluate a network. In the stage "step", measure the cost of a step instead."""
        if config["stage"] == "step":
            return measure_step_cost(config, loss, run_options)
        evaluate_robustness = self.evaluate_robustness and config["stage"] != "tune"
        return network_training.train_network(config, loss, run_options, evaluate_robustness)


class Planner:
    """Builds the configs of one plan, and passes tuning results from one stage to the next.

    Attributes:
        size: The limits of the profile.
        best_hyperparameters: The tuning result by method. None while trials are missing.
    """

    def __init__(self, study: TrainingStudy, profile: str, records: RecordIndex) -> None:
        self.study = study
        self.profile = profile
        self.records = records
        self.size = PROFILES[profile]
        self.best_hyperparameters: dict[str, Hyperparameters | None] = {}

    def build_config(
        self,
        stage: Stage,
        method: str,
        seed: int,
        hyperparameters: Hyperparameters,
        **overrides: Unpack[Fields],
    ) -> Config:
        """Build a config from the study's fields and `overrides`, scaled to the profile."""
        defaults: Fields = {"split": "test"}
        if user_method := self.study.find_user_method(method):
            defaults["source"] = user_method.snapshot.digest
        fields = defaults | self.study.fields | get_method(method).config_fields | overrides
        config = make_config(stage, method, seed, hyperparameters, **fields)
        if config["on"] == "features":  # The record format stores this value as an absent key.
            del config["on"]
        return self.study.scale_config(config, self.profile)

    def build_tuned_config(
        self,
        stage: Stage,
        method: str,
        seed: int,
        changes: Hyperparameters,
        **overrides: Unpack[Fields],
    ) -> Config | None:
        """Build a config with the method's tuned hyperparameters, updated by `changes`.

        Returns None until every method is tuned. A method without a search space gets the tuned
        values of the baseline without alignment.
        """
        best = self.best_hyperparameters
        if None in best.values():
            return None
        tuned = best.get(method) or best.get("none") or {}
        return self.build_config(stage, method, seed, tuned | changes, **overrides)

    def get_metric(self, config: Config | None, name: str) -> float | None:
        """Return a metric of the config's record, or None if the record or metric is missing."""
        record = self.records.get(get_config_key(config)) if config else None
        return record["metrics"].get(name) if record else None

    def select_seeds(self, seeds: range) -> list[int]:
        """Return the selected seeds that are among the profile's first few of their block."""
        return [
            seed
            for seed in seeds
            if seed % _SEED_BLOCK_SIZE < self.size.max_seeds and self.study.is_seed_selected(seed)
        ]

    def select_values(self, values: Sequence[Item]) -> Sequence[Item]:
        """Return `values`, or only the first and the last in a profile that has one trial."""
        if self.size.max_trials == 1 and len(values) > 2:
            return values[0], values[-1]
        return values
