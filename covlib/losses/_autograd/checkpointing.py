"""Mutable state inside an activation checkpoint, whose function runs again in the backward pass.

PyTorch has no public API for three things here: detection of a checkpoint, the identifier of a
backward pass, and `assume_constant_result` without an import of Dynamo.
tests/losses/test_torch_internals.py tests the private names that provide them.
"""

import inspect
from typing import Literal

import torch
from torch.utils.module_tracker import ModuleTracker

from .inputs import StoredMoments, clone_input


def get_checkpoint_phase() -> Literal["forward", "recompute"] | None:
    """Return the pass in which `torch.utils.checkpoint` is running the caller, or None if it is not.

    The result is read from the call stack. Dynamo evaluates this function once, while it traces, so
    a caller must break the graph unless the result is None.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module_name = frame.f_globals.get("__name__")
        if module_name == "torch.autograd.graph":  # The caller is a gradient hook, which runs once.
            return None
        if module_name == "torch.utils.checkpoint":
            return "recompute" if ModuleTracker().is_bw else "forward"
        # Dynamo is tracing a checkpoint, whose recomputation would read the updated buffers.
        if frame.f_code.co_qualname.startswith("CheckpointHigherOrderVariable."):
            return "forward"
        frame = frame.f_back
    return None


# Equivalent to torch.compiler.assume_constant_result, whose import of Dynamo takes seconds.
get_checkpoint_phase._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_recomputing() -> bool:
    """Return True if a checkpoint is running the caller for the second time."""
    return get_checkpoint_phase() == "recompute"


class CheckpointSnapshot:
    """The moments that a checkpoint's forward pass read, kept for its recomputation."""

    def __init__(self) -> None:
        self._moments: StoredMoments | None = None
        #: True if the `RunningMoments` was updated after the snapshot was taken.
        self.is_outdated = False
        self._forward_count = 0  # Forward reads since the last update.
        self._recompute_count = 0  # Reads in the latest backward pass, since the last forward read.
        self._backward_id = -1
        self._was_replaced_before_recompute = False

    def read_moments(self, current_moments: StoredMoments) -> StoredMoments:
        """Return `current_moments` in a forward pass, and the latest snapshot in a recomputation.

        Raises:
            RuntimeError: If the recomputation needs moments older than the latest snapshot.
        """
        if not is_recomputing():
            self._take_snapshot(current_moments)
            return current_moments
        self._count_recomputation()
        return current_moments if self._moments is None else self._moments

    def _take_snapshot(self, moments: StoredMoments) -> None:
        """Copy `moments`, and record whether they replace a snapshot that was never recomputed."""
        if self.is_outdated:
            self._was_replaced_before_recompute = (
                self._moments is not None and self._recompute_count == 0
            )
            self.is_outdated = False
            self._forward_count = 0
        self._forward_count += 1
        self._recompute_count = 0
        self._moments = clone_input(moments)

    def _count_recomputation(self) -> None:
        """Raise RuntimeError if this backward pass recomputes a read from before the last update."""
        backward_id = torch._C._current_graph_task_id()
        if backward_id != self._backward_id:
            self._backward_id = backward_id
            self._recompute_count = 0
        self._recompute_count += 1
        if self._was_replaced_before_recompute and self._recompute_count > self._forward_count:
            raise RuntimeError(
                "RunningMoments.update() ran between two losses that activation checkpoints "
                "recompute in one backward pass. Compute those losses outside the checkpoints, or "
                "call update() once, before both."
            )
