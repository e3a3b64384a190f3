"""Run options: which part of a study to run, on what hardware, and for how long."""

import math
import re
import shlex
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .. import paths
from ..exceptions import CovlibError
from .deadline import check_deadline

SHUTDOWN_SECONDS = 4  # The part of max_minutes that is reserved for stopping the workers.
# The values that `without` accepts: three GPU optimizations, and two steps of the GPU suite.
WITHOUT_CHOICES = "compile", "graph", "products", "tests", "timings"


class Profile(NamedTuple):
    """The size at which a study runs."""

    step_fraction: float  # Relative to the study's declared number of steps.
    max_trials: int  # Tuning trials for each method.
    max_seeds: int
    held_out_count: int  # Evaluated samples, unless the study sets "held_out".


PROFILES = {
    "smoke": Profile(step_fraction=0.01, max_trials=1, max_seeds=2, held_out_count=256),
    "quick": Profile(step_fraction=0.15, max_trials=2, max_seeds=3, held_out_count=2000),
    "full": Profile(step_fraction=1.0, max_trials=12, max_seeds=10, held_out_count=10_000),
}


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of ``covlib run``, which are also the notebooks' parameters.

    Args:
        profile: The study's size: ``"full"``, ``"quick"`` or ``"smoke"``.
        runs_dir: The directory of the records. The default is the checkout's ``reports/runs``,
            or its subdirectory ``quick`` or ``smoke``.
        data_dir: The directory of the data sets. The default is ``$COVLIB_DATA``, else the cache.
        device: ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.
        jobs: The number of concurrent runs. The default is one for each core, or the study's
            ``jobs_per_gpu``.
        scheduler: The address of a Dask scheduler. The default is to run in local processes.
        max_minutes: A time limit. Runs in progress at the limit are discarded.
        arms: The methods to run beside the baseline without alignment. Empty selects all.
        seeds: The seeds to run. Empty selects all. Tuning runs in either case.
        without: What to disable on a GPU: the optimizations ``"compile"``, ``"graph"`` and
            ``"products"`` (the matmul backend), or the GPU suite's ``"tests"`` and ``"timings"``.
        train: If False, only read the existing records.
        deadline: The ``time.time()`` at which runs stop. It is derived from ``max_minutes``.

    Raises:
        CovlibError: If ``profile``, ``device``, ``jobs``, ``max_minutes`` or ``without`` is invalid.
    """

    profile: str = "full"
    runs_dir: str | Path | None = None
    data_dir: str | Path | None = None
    device: str = "cpu"
    jobs: int | None = None
    scheduler: str | None = None
    max_minutes: float | None = None
    arms: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()
    without: tuple[str, ...] = ()
    train: bool = True
    deadline: float = math.inf

    def __post_init__(self) -> None:
        if self.profile not in PROFILES:
            raise CovlibError(
                f"There is no profile named {self.profile!r}. "
                f"The profiles are {', '.join(PROFILES)}."
            )
        if not re.fullmatch(r"cpu|cuda(:\d+)?", str(self.device)):
            raise CovlibError(f"`device` must be cpu, cuda or cuda:N; got {self.device!r}.")
        if unknown := set(self.without) - set(WITHOUT_CHOICES):
            raise CovlibError(
                f"`without` accepts {', '.join(WITHOUT_CHOICES)}; got {min(unknown)!r}."
            )
        for name, value in {"jobs": self.jobs, "max_minutes": self.max_minutes}.items():
            is_positive = isinstance(value, int | float) and value > 0
            if value is not None and not is_positive:
                raise CovlibError(f"`{name}` must be a positive number; got {value!r}.")

    @classmethod
    def parse(cls, profile: "str | RunOptions" = "full", **raw_values: Any) -> "RunOptions":
        """Build options from command-line or notebook values, ignoring None and "".

        Args:
            profile: A profile's name, or options to update. ``"committed"`` means ``"full"`` with
                ``train=False``.
            raw_values: Other fields. ``arms``, ``seeds`` and ``without`` also accept one value,
                or a string of values separated by commas or spaces.

        Returns:
            The validated options.

        Raises:
            CovlibError: If a value is invalid.
        """
        values = {name: value for name, value in raw_values.items() if value not in (None, "")}
        for name in values.keys() & {"runs_dir", "data_dir"}:
            values[name] = str(values[name])  # papermill parses a directory named 2023 as an int.
        for name in values.keys() & {"arms", "without"}:
            values[name] = _split_values(values[name])
        if "seeds" in values:
            values["seeds"] = _parse_seeds(values["seeds"])
        if isinstance(profile, RunOptions):
            return replace(profile, **values)
        if profile == "committed":
            return cls(train=False, **values)
        return cls(profile=profile, **values)

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> "RunOptions":
        """Build options from a notebook's ``globals()``, ignoring the names that are not options."""
        names = {field.name for field in fields(cls)} - {"train", "deadline"}
        return cls.parse(**{name: parameters[name] for name in names & parameters.keys()})

    @property
    def is_limited(self) -> bool:
        """Whether `arms` or `seeds` selects only a part of a study."""
        return bool(self.arms or self.seeds)

    def is_enabled(self, *optimizations: str) -> bool:
        """Return whether the device is a GPU and none of `optimizations` is in `without`."""
        return self.device != "cpu" and set(optimizations).isdisjoint(self.without)

    @property
    def backend(self) -> Literal["eigh"] | None:
        """The argument for `covlib.use_backend`: "eigh" if "products" is in `without`."""
        return "eigh" if "products" in self.without else None

    @property
    def data_directory(self) -> Path:
        """The absolute path of `data_dir`, or of its default."""
        return paths.get_data_directory(self.data_dir)

    @property
    def runs_directory(self) -> Path:
        """The absolute path of `runs_dir`, or of the profile's default directory."""
        if self.runs_dir:
            return paths.make_absolute(self.runs_dir)
        committed_directory = paths.get_committed_runs_directory()
        return committed_directory if self.profile == "full" else committed_directory / self.profile

    def with_deadline(self) -> "RunOptions":
        """Return a copy whose `deadline` is `max_minutes` from now, unless it is earlier already.

        `SHUTDOWN_SECONDS` are subtracted for stopping the workers.
        The copy's `data_dir` is absolute, since workers can have another working directory.
        """
        deadline = time.time() + 60 * (self.max_minutes or math.inf) - SHUTDOWN_SECONDS
        return replace(self, deadline=min(self.deadline, deadline), data_dir=self.data_directory)

    def format_command(self, study_name: str) -> str:
        """Return the shell command that trains the runs of a study that these options select."""
        flags = {
            "--profile": None if self.profile == "full" else self.profile,
            "--runs-dir": self.runs_dir,
            "--arms": ",".join(self.arms),
            "--seeds": ",".join(map(str, self.seeds)),
        }
        arguments = [f"{flag}={value}" for flag, value in flags.items() if value]
        return shlex.join(["covlib", "run", study_name, *arguments])

    def check_deadline(self) -> None:
        """Raise DeadlineExceededError if `deadline` has passed."""
        check_deadline(self.deadline)


def _split_values(values: str | int | Iterable[str | int]) -> tuple[str, ...]:
    """Flatten one value or several into strings, splitting each at commas and spaces."""
    items = [values] if isinstance(values, str) or not isinstance(values, Iterable) else values
    return tuple(word for item in items for word in str(item).replace(",", " ").split())


def _parse_seeds(values: str | int | Iterable[str | int]) -> tuple[int, ...]:
    words = _split_values(values)
    if not all(word.isdecimal() for word in words):
        raise CovlibError(
            f"`seeds` must be non-negative integers, as in 0,1,2; got {' '.join(words)}."
        )
    return tuple(map(int, words))
