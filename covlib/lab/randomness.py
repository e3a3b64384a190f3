"""Seeding of the global random generators, which network layers and a user's loss draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def use_seed(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[] if device == "cpu" else [device]):
        torch.default_generator.manual_seed(seed)
        if device != "cpu":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
