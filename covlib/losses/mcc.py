"""Minimum class confusion (MCC), a loss on a classifier's predictions for an unlabeled domain."""

import torch
from torch import Tensor

from . import _validation

DEFAULT_TEMPERATURE = 2.5


def mcc_loss(target_logits: Tensor, *, temperature: float = DEFAULT_TEMPERATURE) -> Tensor:
    r"""Compute minimum class confusion (Jin, Wang, Long and Wang, 2020) on unlabeled samples.

    .. math:: \frac1K \sum_{j \ne k} \frac{C_{jk}}{\sum_l C_{jl}}, \quad
              C = \sum_i \big(1 + e^{-H(\pi_i)}\big)\, \pi_i \pi_i^\top

    Here :math:`\pi_i` is the softmax of sample :math:`i`'s logits divided by ``temperature``. Its
    entropy :math:`H(\pi_i)` is a constant for the gradient. The loss is 0 only if the predictions are
    confident and use all :math:`K` classes, so it assumes that the target domain has every class.

    Args:
        target_logits: Shape ``[n, K]``. A logit of ``-inf`` masks its class.
        temperature: A higher value softens overconfident predictions.

    Returns:
        The loss, between 0 and 1, as a scalar tensor. It is computed in float64 for float64 logits,
        and otherwise in float32.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If ``target_logits`` is not a matrix of at least two samples and two classes, or
            ``temperature`` is not positive.
    """
    _check_logits(target_logits)
    temperature = _validation.validate_positive("temperature", temperature)
    dtype = torch.promote_types(target_logits.dtype, torch.float32)
    log_probabilities = (target_logits.to(dtype) / temperature).log_softmax(1)
    # A class that is masked with -inf in every sample would make the softmax below NaN.
    log_probabilities = log_probabilities.clamp_min(torch.finfo(dtype).min)
    probabilities = log_probabilities.exp()
    entropy = torch.special.entr(probabilities.detach()).sum(1, keepdim=True)
    # With sample weights w, the diagonal of the normalized C is Σᵢ wᵢ·πᵢⱼ² / Σᵢ wᵢ·πᵢⱼ. A softmax
    # over the samples gives that ratio even if every πᵢⱼ of a class underflows.
    sample_weights = (log_probabilities + (-entropy).exp().log1p()).softmax(0)
    return 1 - (sample_weights * probabilities).sum(0).mean()


def _check_logits(target_logits: Tensor) -> None:
    """Raise unless the shape is `[n, K]` with n, K ≥ 2. With one of either, the loss is constant."""
    _validation.check_floating_point("target_logits", target_logits)
    shape = tuple(target_logits.shape)
    if len(shape) != 2:
        raise ValueError(
            f"target_logits must have shape [samples, classes]; got {shape}. For [N, K, H, W], pass "
            "target_logits.movedim(1, -1).flatten(0, -2)."
        )
    if shape[0] < 2:
        raise ValueError(
            f"target_logits must have at least 2 samples; got shape {shape}. If this is an epoch's "
            "last batch, set drop_last=True on the DataLoader."
        )
    if shape[1] < 2:
        raise ValueError(
            f"target_logits must have at least 2 classes; got shape {shape}. For the logit z of a "
            "sigmoid, pass torch.cat([torch.zeros_like(z), z], 1)."
        )
