"""The benchmarks' inputs: CIFAR-10 features from a briefly trained ConvNet."""

from functools import cache
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from ..config import Config, Fields, Stage, make_config
from ..options import RunOptions
from ..training import loop, models
from ..training.tasks import build_task

TRAINING_STEPS = 100
SAMPLE_COUNT = 5000

_TRAINING_FIELDS: Fields = {
    "recipe": 1,
    "width": 128,
    "batch": 64,
    "split": "validation",
    "held_out": 512,
    "lr": 0.2,
    "weight_decay": 5e-4,
    "options": {},
}


def make_training_config(stage: Stage, method: str = "none", **fields: Unpack[Fields]) -> Config:
    """Return the config of a short, untuned training run. `fields` override its defaults."""
    return make_config(stage, method, 0, **_TRAINING_FIELDS | fields)


@cache
def extract_convnet_features(
    data_directory: Path,
    width: int,
    device: str = "cpu",
    steps: int = TRAINING_STEPS,
    sample_count: int = SAMPLE_COUNT,
) -> tuple[Tensor, Tensor]:
    """Train a ConvNet for `steps`, and return its features of clean and of corrupted images.

    The two tensors come from different images, and each has the shape [sample_count, width].
    """
    config = make_training_config(
        "losses", task="shift", model="convnet", steps=steps, width=width, held_out=sample_count
    )
    run_options = RunOptions(data_dir=data_directory, device=device)
    task = build_task(config, run_options.data_directory, run_options.device)
    network = models.build_network(config).to(device)
    loop.fit(network, task, config, None, run_options.deadline)
    network.eval()
    with torch.no_grad():
        clean_features = torch.cat([network.body(images) for images in task.probe_inputs])
        corrupted_features = torch.cat([network.body(images) for images in task.held_out_inputs])
    return clean_features, corrupted_features
