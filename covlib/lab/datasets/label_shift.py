"""Simulated label shift: subsampling a target domain by class."""

import torch
from torch import Generator, Tensor

from ..config import Config


def has_label_shift(config: Config) -> bool:
    return "target_classes" in config or "target_tail" in config


def sample_label_shift(labels: Tensor, config: Config) -> Tensor:
    """Return the mask of the target samples that remain under the config's label shift, if any.

    The seed ranks the classes. Only the first `target_classes` remain, and the probability of
    keeping a sample falls geometrically from 1 in the first class to `target_tail` in the last.
    """
    if not has_label_shift(config):
        return torch.ones(len(labels), dtype=torch.bool)
    generator, class_count = Generator().manual_seed(config["seed"]), config["classes"]
    class_ranks = torch.randperm(class_count, generator=generator).argsort()[labels]
    in_kept_class = class_ranks < config.get("target_classes", class_count)
    keep_probability = config.get("target_tail", 1.0) ** (class_ranks / (class_count - 1))
    return in_kept_class & (torch.rand(len(labels), generator=generator) < keep_probability)
