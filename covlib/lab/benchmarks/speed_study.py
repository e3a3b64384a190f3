"""The class that executes the `speed` study, which `studies/speed.py` declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config import Config, RunResult
from ..datasets.cifar import load_cifar10
from ..options import RunOptions
from ..runner.records import RecordIndex
from ..runner.study import Plan, Study
from ..training.cost import measure_step_cost
from ..training.methods import METHODS
from .backend_comparison import compare_backends
from .memory import LOW_RANK_LOSSES, measure_runtime_and_memory
from .peer_comparison import compare_with_peers


@dataclass(frozen=True, kw_only=True)
class SpeedStudy(Study):
    """A fixed list of timing runs for each profile. A config's stage selects its measurement."""

    configs_by_profile: Mapping[str, Sequence[Config]]
    timed: bool = True

    def plan(self, profile: str, done: RecordIndex) -> Plan:
        return list(self.configs_by_profile[profile])

    def execute(self, config: Config, run_options: RunOptions) -> RunResult:
        match config["stage"]:
            case "step":
                return measure_step_cost(config, METHODS[config["method"]].loss, run_options)
            case "losses":
                metrics = compare_with_peers(config, run_options)
            case "backends":
                metrics = compare_backends(config, run_options)
            case "wide":
                shape = config["batch"], config["width"]
                metrics = measure_runtime_and_memory(LOW_RANK_LOSSES, shape, run_options)
            case stage:
                raise ValueError(f"The speed study has no stage {stage!r}.")
        return {"metrics": metrics, "curves": {}}

    def hash_data(self, run_options: RunOptions) -> str | None:
        return load_cifar10(run_options.data_directory).digest

    def get_records_path(self, run_options: RunOptions) -> Path:
        """Return the records file. A GPU has its own, so its times never mix with a CPU's."""
        path = super().get_records_path(run_options)
        return path if run_options.device == "cpu" else path.with_stem(f"{path.stem}-cuda")
