"""A stored mean and covariance, as a constant input to a loss.

Pickled models refer to this module, to the classes' names and to their attributes.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import _validation
from ._autograd.checkpointing import CheckpointSnapshot, get_checkpoint_phase, is_recomputing
from ._autograd.inputs import StoredMoments, parse_batch, to_float64_device
from ._autograd.statistics import (
    compute_batch_statistics,
    scatter_to_covariance,
    validate_moments,
    warn_unless_finite,
)


class Moments(nn.Module):
    """A mean and a covariance, which can replace either batch of any loss except MMD.

    They are constants, stored as float64 buffers. They move with a model to its device and are
    part of its ``state_dict``, but are never cast to a lower precision.

    Args:
        mean: Shape ``[p]``. Only ``means=True`` uses it.
        covariance: Shape ``[p, p]``, symmetric and positive semi-definite up to rounding error.

    Raises:
        TypeError: If an argument is not a floating-point tensor.
        ValueError: If the shapes or devices differ, a value is not finite, ``covariance`` is not
            symmetric and positive semi-definite, or ``p`` exceeds 8,192.
    """

    mean: Tensor
    covariance: Tensor
    # 1 - Σq² over the samples' normalized weights q: 0 for under two samples, and 1 if not estimated.
    pairs: Tensor

    def __init__(
        self, mean: Tensor, covariance: Tensor, *, _pair_probability: Tensor | None = None
    ) -> None:
        super().__init__()
        # Moments that this module computes skip validation, which synchronizes with the host.
        if _pair_probability is None:
            _check_shapes(mean, covariance)
            mean, covariance = validate_moments(mean.detach(), covariance.detach())
            _pair_probability = mean.new_ones(())
        self.register_buffer("mean", mean)
        self.register_buffer("covariance", covariance)
        self.register_buffer("pairs", _pair_probability)

    @staticmethod
    def of(
        batch: Tensor, weights: Tensor | None = None, *, channel_dim: int | None = None
    ) -> "Moments":
        """Estimate the moments of a batch, in the same way as a loss does.

        Args:
            batch: The features, ``[n, p]``.
            weights: One non-negative weight per sample, or a mask of the samples to keep.
            channel_dim: The feature dimension. All other dimensions index samples.

        Returns:
            The weighted mean and the unbiased covariance, detached.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape or weight is invalid, or ``p`` exceeds 8,192.
        """
        data, weights = parse_batch("batch", batch, "weights", weights, channel_dim)
        _validation.check_matrix_size(data.shape[-1])
        if weights is None:
            _validation.check_sample_count("batch", data)
        mean, scatter, pair_probability, _ = compute_batch_statistics(data.detach(), weights, False)
        covariance = scatter_to_covariance(scatter, pair_probability)
        return Moments(mean, covariance, _pair_probability=pair_probability)

    def as_loss_input(self) -> StoredMoments:
        """Return the buffers that a loss reads. The losses call this."""
        self._check_buffer_dtype()
        return StoredMoments(self.covariance, self.mean, self.pairs)

    def _check_buffer_dtype(self) -> None:
        """Raise TypeError if the buffers were cast by code that bypasses `Module.to`."""
        if self.covariance.dtype != torch.float64:
            raise TypeError(
                f"The buffers of {type(self).__name__} must stay float64; got "
                f"{self.covariance.dtype}. Under FullyShardedDataParallel, pass "
                "MixedPrecision(buffer_dtype=None), or keep the moments outside the wrapped model."
            )

    def extra_repr(self) -> str:
        return f"features={len(self.mean)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make `to`, `half` and similar methods change the buffers' device, but not their dtype."""

        def apply_without_cast(buffer: Tensor) -> Tensor:
            if fn(buffer.new_empty(0, dtype=torch.float32)).is_mps:
                return buffer  # MPS has no float64, so the losses compute on the CPU.
            result = fn(buffer)
            return result if result.dtype == buffer.dtype else buffer.to(result.device)

        return super()._apply(apply_without_cast, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Validate a state_dict that was cast to a lower precision, and convert it to float64."""
        entries = {
            name: state_dict[prefix + name]
            for name, _ in self.named_buffers(recurse=False, remove_duplicate=False)
            if prefix + name in state_dict
        }
        upcast = {prefix + name: value for name, value in _upcast_state(entries).items()}
        super()._load_from_state_dict(state_dict | upcast, prefix, *args)


class RunningMoments(Moments):
    """The :class:`Moments` of all samples that have been passed to :meth:`update`.

    With fewer than two samples of nonzero weight, a loss is 0. It raises an error instead if there
    has also been no update, or if the last batch was not finite.

    Args:
        features: The number of features, ``p``.
        momentum: Each update multiplies the weight of all earlier samples by ``1 - momentum``. With
            None, their weight does not decay.

    Raises:
        TypeError: If ``features`` is not an integer, or ``momentum`` is not a number.
        ValueError: If ``features`` is not in [1, 8192], or ``momentum`` is not in (0, 1].
    """

    # The total weight of the samples, after decay.
    weight_seen: Tensor
    # The number of consecutive finite batches, up to the latest.
    updates: Tensor

    def __init__(self, features: int, momentum: float | None = None) -> None:
        p = _validation.validate_count("features", features, min_value=1)
        _validation.check_matrix_size(p)
        if momentum is not None and _validation.validate_positive("momentum", momentum) > 1:
            raise ValueError(f"momentum must be at most 1, or None for no decay; got {momentum}.")
        zero = torch.zeros((), dtype=torch.float64)
        super().__init__(zero.new_zeros(p), zero.new_zeros(p, p), _pair_probability=zero)
        self.momentum = momentum
        self.register_buffer("weight_seen", zero.clone())
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))
        self._snapshot = CheckpointSnapshot()

    def reset_parameters(self) -> None:
        """Discard all samples. This also initializes the buffers after ``to_empty``."""
        for buffer in self.buffers():
            buffer[...] = 0

    def update(
        self,
        batch: Tensor,
        weights: Tensor | None = None,
        *,
        channel_dim: int | None = None,
        gather: bool = False,
    ) -> Self:
        """Add a batch to the moments.

        A batch that is not finite is skipped, with a warning on the ``"eigh"`` backend. A batch
        counts once even if an activation checkpoint recomputes the call.

        Args:
            batch, weights, channel_dim: As for :meth:`Moments.of`.
            gather: Add the samples of all distributed ranks.

        Returns:
            ``self``.

        Raises:
            TypeError: If an argument has the wrong type or dtype, or the buffers are not float64.
            ValueError: If a shape or weight is invalid, or ``batch`` is on another device.
        """
        # Inside a checkpoint, `disable` breaks the graph, so that the phase is read on each call.
        if get_checkpoint_phase() and torch.compiler.disable(is_recomputing)():
            return self
        self._check_buffer_dtype()
        data, weights = parse_batch("batch", batch, "weights", weights, channel_dim)
        if data.shape[-1] != len(self.mean):
            raise ValueError(
                f"batch must have {len(self.mean)} features, as the moments do; got {data.shape[-1]}."
            )
        mean, scatter, pair_probability, total_weight = compute_batch_statistics(
            data.detach(), weights, gather
        )
        _validation.check_same_device("batch", mean, "the moments", self.mean)
        is_finite = warn_unless_finite(scatter.trace() + total_weight)
        self._merge_statistics(mean, scatter, pair_probability, total_weight)
        self.updates.add_(1).mul_(is_finite)
        self._snapshot.is_outdated = True
        return self

    def _merge_statistics(
        self, mean: Tensor, scatter: Tensor, pair_probability: Tensor, batch_weight: Tensor
    ) -> None:
        """Merge a batch's statistics into the buffers, unless its weight is 0 or it is not finite.

        With weight fractions s and t, and d the difference of the means, the merged scatter matrix
        is s·C_old + t·C_new + s·t·d·dᵀ. The chapter on the options checks this formula.
        """
        old_weight = self.weight_seen * (1 - (self.momentum or 0))
        total_weight = old_weight + batch_weight
        s, t = old_weight / total_weight, batch_weight / total_weight
        d = mean - self.mean
        merged_scatter = s * self.pairs * self.covariance + t * scatter + s * t * d.outer(d)
        merged_probability = s**2 * self.pairs + t**2 * pair_probability + 2 * s * t
        is_accepted = (batch_weight > 0) & merged_scatter.trace().isfinite()
        for buffer, value in [
            (self.mean, self.mean + t * d),
            (self.covariance, scatter_to_covariance(merged_scatter, merged_probability)),
            (self.pairs, merged_probability),
            (self.weight_seen, total_weight),
        ]:
            # Not copy_, which torch.compile drops for a 0-dim float64 tensor in torch 2.11 to 2.13.
            buffer[...] = value.where(is_accepted, buffer)

    def as_loss_input(self) -> StoredMoments:
        """Return the buffers that a loss reads: in a recomputation, those of the forward pass."""
        self._check_buffer_dtype()
        # `updates` alone does not suffice: weight averaging truncates an integer buffer to 0.
        is_initialized = (self.pairs > 0) | (self.updates > 0)
        moments = StoredMoments(self.covariance, self.mean, self.pairs, is_initialized)
        if get_checkpoint_phase():
            return torch.compiler.disable(self._snapshot.read_moments)(moments)
        return moments

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_snapshot"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_snapshot": CheckpointSnapshot()})

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, momentum={self.momentum}"


def _upcast_state(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries of `state` that were cast, converted back to their buffers' dtypes.

    Raises:
        ValueError: If the cast overflowed or underflowed.
    """
    upcast = {}
    for name, value in state.items():
        dtype = torch.long if name == "updates" else torch.float64
        if value.dtype == dtype:
            continue
        has_underflowed = name == "weight_seen" and value == 0 and state.get("pairs", 0) > 0
        if has_underflowed or not value.isfinite().all():
            raise ValueError(
                f"{name} in the state_dict is outside the range of {value.dtype}. Save the "
                "moments' buffers in float64, without casting them."
            )
        upcast[name] = to_float64_device(value).to(dtype)
    if "covariance" in upcast and "mean" in state:  # Rounding may have made it indefinite.
        upcast["mean"], upcast["covariance"] = validate_moments(state["mean"], state["covariance"])
    return upcast


def _check_shapes(mean: Tensor, covariance: Tensor) -> None:
    """Raise unless the arguments are floating-point `[p]` and `[p, p]` tensors on one device."""
    _validation.check_floating_point("mean", mean)
    _validation.check_floating_point("covariance", covariance)
    if mean.ndim != 1 or len(mean) == 0 or covariance.shape != (len(mean), len(mean)):
        raise ValueError(
            f"mean and covariance must have shapes [p] and [p, p]; got {tuple(mean.shape)} and "
            f"{tuple(covariance.shape)}. For a batch of features, use Moments.of(batch)."
        )
    _validation.check_same_device("mean", mean, "covariance", covariance)
    _validation.check_matrix_size(len(mean))
