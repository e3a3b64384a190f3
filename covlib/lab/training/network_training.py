"""A run that trains a whole network, on the toy task or on CIFAR-10, with an optional warm start."""

import io
from pathlib import Path

import joblib
import torch
from filelock import FileLock
from torch import Tensor

from ...io.files import write_atomically
from ...paths import get_cache_directory
from ..config import Config, Fields, RunResult, get_config_key, make_config
from ..datasets.cifar import load_cifar10
from ..options import RunOptions
from . import models, speedups
from .alignment import MethodLoss
from .loop import fit, train_and_evaluate
from .models import Network
from .tasks import Task, build_task

# The validation split's source images are also source images in the test split, so one
# checkpoint serves both. These fields are part of the checkpoint's cache key.
WARM_START_FIELDS: Fields = {
    "task": "source", "split": "validation", "held_out": 4, "lr": 0.015, "weight_decay": 5e-4
}  # fmt: skip
WARM_START_SEED = 1000


def train_network(
    config: Config, loss: MethodLoss | None, run_options: RunOptions, robustness: bool = False
) -> RunResult:
    """Train and evaluate the config's network. For `robustness`, see `tasks.build_task`."""
    network, task = prepare_run(config, run_options, robustness)
    return train_and_evaluate(network, task, config, loss, run_options.device, run_options.deadline)


def prepare_run(
    config: Config, run_options: RunOptions, robustness: bool = False
) -> tuple[Network, Task]:
    """Build the initial network and the task, which all methods share for one seed."""
    data_directory, device = run_options.data_directory, run_options.device
    network = models.build_network(config)
    if warm_start_steps := config.get("head_start"):
        warm_start_config = _make_warm_start_config(config, warm_start_steps)
        network.load_state_dict(
            _load_checkpoint(warm_start_config, data_directory, device, run_options.deadline)
        )
    if config["model"] == "resnet18" and run_options.is_enabled("compile"):
        speedups.compile_network(network)
    return network, build_task(config, data_directory, device, robustness)


def _make_warm_start_config(config: Config, step_count: int) -> Config:
    """Return the config that pretrains the model of `config` on clean source images only."""
    fields: Fields = {
        "model": config["model"],
        "width": config["width"],
        "steps": step_count,
        "batch": 2 * config["batch"],  # The warm start has one branch where a run has two.
    }
    return make_config("main", "none", WARM_START_SEED, {}, **WARM_START_FIELDS | fields)


def _load_checkpoint(
    config: Config, data_directory: Path, device: str, deadline: float
) -> dict[str, Tensor]:
    """Load the weights that `config` trains from the cache, training them first if necessary."""
    cache_key = joblib.hash((get_config_key(config), load_cifar10(data_directory).digest, device))
    directory = get_cache_directory() / "head-starts"
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{cache_key}.pt"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            network = models.build_network(config).to(device)
            fit(network, build_task(config, data_directory, device), config, None, deadline)
            buffer = io.BytesIO()
            torch.save(network.state_dict(), buffer)
            write_atomically(path, buffer.getvalue())
    return torch.load(path, "cpu", weights_only=True)
