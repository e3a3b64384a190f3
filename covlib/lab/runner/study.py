"""The base class of studies, which is the interface that the runner uses."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ..config import Config, RunResult
from ..options import RunOptions
from .records import RecordIndex

# None is a placeholder for a run whose config depends on results that do not exist yet.
Plan = list[Config | None]


@dataclass(frozen=True, kw_only=True)
class Study(ABC):
    """A named set of runs. A subclass implements `plan` and `execute`.

    Args:
        name: The name on the command line, and the stem of the records file.
        title: The label in the report.
        arms: The names of the methods that the study compares.
        timed: Whether runs record absolute times. They then run one at a time, and all records
            must come from one kind of device.
        exclusive: Whether runs must run one at a time, although their devices may differ.
        jobs_per_gpu: The default number of concurrent runs on a GPU.
        private: Whether this is a user's study, whose records default to the subdirectory "own".
        selected_methods: The methods to run, or empty for all. It is derived from the run options.
        selected_seeds: The same for seeds.
    """

    name: str
    title: str = ""
    arms: tuple[str, ...] = ()
    timed: bool = False
    exclusive: bool = False
    jobs_per_gpu: int = 1
    private: bool = False
    selected_methods: tuple[str, ...] = ()
    selected_seeds: tuple[int, ...] = ()

    @abstractmethod
    def plan(self, profile: str, records: RecordIndex) -> Plan:
        """Return the configs of all runs in order, as a pure function of the existing records."""

    @abstractmethod
    def execute(self, config: Config, run_options: RunOptions) -> RunResult:
        """Execute one run. The runner calls this in a worker."""

    def hash_data(self, run_options: RunOptions) -> str | None:
        """Return a hash of the study's data, which all records in a file must share, or None."""
        return None

    def prepare_data(self, run_options: RunOptions) -> None:
        """Download or compute what all runs share. This is called before local workers start."""
        self.hash_data(run_options)  # Loading the data downloads it if necessary.

    def split_into_rounds(self) -> list[Self]:
        """Return cumulative parts of the study. Studies that run together alternate by round."""
        return [self]

    def restrict(self, run_options: RunOptions) -> Self:
        """Return a copy restricted to `run_options.arms` and `run_options.seeds`.

        The baseline without alignment and the selected methods' tuning runs are always included.
        """
        methods = ("none", *run_options.arms) if run_options.arms else self.selected_methods
        return replace(
            self,
            arms=tuple(method for method in self.arms if not methods or method in methods),
            selected_methods=methods,
            selected_seeds=run_options.seeds or self.selected_seeds,
        )

    def is_seed_selected(self, seed: int) -> bool:
        return not self.selected_seeds or seed in self.selected_seeds

    def get_selected_plan(self, profile: str, records: RecordIndex) -> Plan:
        """Return the part of the plan that has the selected methods and seeds."""
        plan = self.plan(profile, records)
        return [config for config in plan if config is None or self._is_selected(config)]

    def _is_selected(self, config: Config) -> bool:
        """Apply the method filter, and the seed filter except to tuning runs."""
        if self.selected_methods and config["method"] not in self.selected_methods:
            return False
        return config["stage"] == "tune" or self.is_seed_selected(config["seed"])

    def get_records_path(self, run_options: RunOptions) -> Path:
        """Return the path of the study's records file."""
        return get_records_path(self.name, run_options, self.private)


def get_records_path(name: str, run_options: RunOptions, private: bool = False) -> Path:
    """Return the path of the records file of the study `name`."""
    directory = run_options.runs_directory
    if private and not run_options.runs_dir:
        directory /= "own"
    return directory / f"{name}.jsonl"
