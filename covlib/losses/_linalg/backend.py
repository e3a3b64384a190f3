"""Backend selection: whether a loss calls `eigh`, or uses matrix multiplication only."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

from torch import Tensor

Backend = Literal["eigh", "matmul"]

_selected_backend: ContextVar[Backend | None] = ContextVar("covlib_backend", default=None)


@contextmanager
def use_backend(backend: Backend | None) -> Iterator[None]:
    """Select the backend of every loss that the current thread calls inside this context.

    Both backends compute the same loss. Enter the context outside a function that
    ``torch.compile`` has compiled; the selection then applies without a recompilation.

    Args:
        backend: ``"eigh"`` calls :func:`torch.linalg.eigh`, and synchronizes with the host.
            ``"matmul"`` uses matrix multiplication and Cholesky factorization only, so a CUDA graph
            can capture it. ``None`` selects the default: ``"eigh"`` on a CPU, else ``"matmul"``.

    Raises:
        ValueError: If ``backend`` is none of those values.
    """
    if backend is not None and backend not in get_args(Backend):
        raise ValueError(f'backend must be "eigh", "matmul" or None; got {backend!r}.')
    token = _selected_backend.set(backend)
    try:
        yield
    finally:
        _selected_backend.reset(token)


def allows_host_sync(tensor: Tensor) -> bool:
    """Return True if `tensor` uses the eigh backend, in which Python may read tensor values."""
    backend = _selected_backend.get()
    return tensor.is_cpu if backend is None else backend == "eigh"
