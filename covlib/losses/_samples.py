"""A batch of weighted samples, and the arithmetic of its weights."""

from typing import NamedTuple

import torch
from torch import Tensor


class Samples(NamedTuple):
    """A batch of n samples of p features. Leading dimensions come from vmap or debiasing."""

    #: `[..., n, p]`.
    data: Tensor
    #: `[..., n]`, or None if all samples have equal weight.
    weights: Tensor | None = None


def normalize_weights(weights: Tensor) -> Tensor:
    """Return float64 weights q that sum to 1, or all NaN if any weight is negative."""
    weights = weights.double()
    weights = weights.masked_fill(weights < 0, torch.nan)
    return weights / weights.sum(-1, keepdim=True)


def compute_pair_probability(q: Tensor) -> Tensor:
    """Return 1 - Σq², the probability that two draws with probabilities `q` are distinct samples.

    It is computed as 2·Σ qᵢqⱼ over j < i, which stays accurate when one weight is close to 1.
    """
    return 2 * (q[..., 1:] * q[..., :-1].cumsum(-1)).sum(-1, keepdim=True)
