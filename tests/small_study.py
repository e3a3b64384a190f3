"""A study of short toy runs that worker processes can import.

`python small_study.py DIRECTORY` runs it with two workers, which block in seeds 2 and 3.
"""

import os
import sys
import time
from dataclasses import dataclass

from covlib.lab.config import make_config
from covlib.lab.options import RunOptions
from covlib.lab.runner import execution, records
from covlib.lab.runner.study import Study
from covlib.lab.training import network_training
from covlib.lab.training.methods import METHODS
from covlib.lab.training.tasks import TOY_FIELDS


def make_toy_config(method="none", seed=0, **overrides):
    """Return the config of a 20-step run on the toy task."""
    hyperparameters = {"lr": 0.05, "weight_decay": 5e-4, "rho": 0.3}
    fields = TOY_FIELDS | {"steps": 20, "held_out": 200} | overrides
    return make_config("main", method, seed, hyperparameters, **fields)


def train_toy_network(method="none", seed=0, device="cpu", **overrides):
    """Train a network for 20 steps on the toy task, and return its metrics and curves."""
    config = make_toy_config(method, seed, **overrides)
    return network_training.train_network(config, METHODS[method].loss, RunOptions(device=device))


@dataclass(frozen=True, kw_only=True)
class SmallStudy(Study):
    """Logs the seed and process ID of each run. A run in `blocked_seeds` hangs the first time."""

    name: str = "small"
    seed_count: int = 8
    blocked_seeds: tuple[int, ...] = ()

    def plan(self, profile, records):
        methods = "ridge_ot", "coral"
        return [make_toy_config(methods[seed % 2], seed) for seed in range(self.seed_count)]

    def execute(self, config, run_options):
        seed, directory = config["seed"], run_options.data_directory
        is_first_attempt = seed not in dict(read_started_runs(directory))
        with open(directory / "started", "a") as log:
            log.write(f"{seed} {os.getpid()}\n")
        if seed in self.blocked_seeds and is_first_attempt:
            time.sleep(600)
        return network_training.train_network(config, METHODS[config["method"]].loss, run_options)


def run_study(directory, study=None, jobs=1, **options):
    """Run `study`, by default a `SmallStudy`, in `directory`, and return its status."""
    study = study or SmallStudy()
    run_options = RunOptions(runs_dir=directory, data_dir=directory, jobs=jobs, **options)
    execution.run_studies([study], run_options)
    return execution.get_status(study, run_options)


def read_started_runs(directory):
    """Return (seed, process ID) for each run that has started, in order."""
    path = directory / "started"
    lines = path.read_text().splitlines() if path.exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def read_results(directory):
    """Return the metrics and curves of each recorded run, by seed."""
    path = directory / "small.jsonl"
    return {
        record["config"]["seed"]: (record["metrics"], record["curves"])
        for record in records.read_records(path).values()
    }


if __name__ == "__main__":
    run_study(sys.argv[1], SmallStudy(blocked_seeds=(2, 3)), jobs=2)
