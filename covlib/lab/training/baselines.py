"""The domain adaptation baselines that only the studies use: LMMD and DANN."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..randomness import use_seed

_BANDWIDTH_FACTORS = 0.25, 0.5, 1, 2, 4


def _upcast_half(tensor: Tensor) -> Tensor:
    """Return `tensor` as float32 if its dtype is float16 or bfloat16, and unchanged otherwise."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _compute_gaussian_kernel(samples: Tensor) -> Tensor:
    """Sum Gaussian kernel matrices whose bandwidths are multiples of the mean squared distance."""
    squared_norms = samples.square().sum(1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * samples @ samples.T
    mean_distance = squared_distances.detach().sum() / (len(samples) * (len(samples) - 1))
    mean_distance = mean_distance.masked_fill(mean_distance == 0, 1)  # All samples are equal.
    bandwidths = [factor * mean_distance for factor in _BANDWIDTH_FACTORS]
    return reduce(torch.add, ((-squared_distances / bandwidth).exp() for bandwidth in bandwidths))


def lmmd_loss(x: Tensor, y: Tensor, y_logits: Tensor, labels: Tensor) -> Tensor:
    """Compute local MMD (Zhu et al., 2020), the mean MMD within the classes of both batches.

    `labels` assigns the samples of `x` to classes, and the softmax of `y_logits` those of `y`.
    """
    x, y, y_logits = map(_upcast_half, (x, y, y_logits))
    class_count = y_logits.shape[1]
    x_membership = F.one_hot(labels, class_count).to(x)
    y_membership = y_logits.detach().softmax(1)
    is_shared = x_membership.any(0) & F.one_hot(y_membership.argmax(1), class_count).any(0)
    x_weights = F.normalize(x_membership, p=1, dim=0)
    y_weights = F.normalize(y_membership, p=1, dim=0)
    signed_weights = torch.cat([x_weights, -y_weights]) * is_shared
    kernel = _compute_gaussian_kernel(torch.cat([x, y]))
    return (signed_weights * (kernel @ signed_weights)).sum() / is_shared.sum().clamp_min(1)


class DANNLoss(nn.Module):
    """DANN (Ganin and Lempitsky, 2015): a domain discriminator behind a gradient reversal layer."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        with use_seed(0):
            self.critic = nn.Sequential(
                nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 1)
            )

    def forward(self, x: Tensor, y: Tensor, reversal: float = 1.0) -> Tensor:
        """Return the discriminator's loss. Its gradient for x and y is scaled by `-reversal`."""
        features = torch.cat([x, y])
        reversed_features = features.detach() - reversal * (features - features.detach())
        is_source = torch.cat([x.new_ones(len(x)), y.new_zeros(len(y))])
        return F.binary_cross_entropy_with_logits(self.critic(reversed_features)[:, 0], is_source)
