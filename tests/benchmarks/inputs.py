"""Inputs and losses that several benchmarks share."""

from functools import partial

import torch

from covlib.lab.benchmarks.harness import COVLIB_LOSSES, LOSS_OPTIONS


def make_features(*shape):
    """Return two batches of rectified Gaussian noise. The second has unequal channel scales."""
    x, y = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).relu()
    return x, y * torch.linspace(0.5, 2, shape[-1])


def get_covlib_loss(loss_name, **options):
    """Return covlib's loss with the `speed` study's options, and any further `options`."""
    return partial(COVLIB_LOSSES[loss_name], **LOSS_OPTIONS[loss_name], **options)


def format_shape(shape):
    return "×".join(map(str, shape))
