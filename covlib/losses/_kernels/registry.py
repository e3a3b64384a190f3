"""The contract between the engine and the kernels, and the kernels' names for torch.compile.

A *kernel* computes one loss and its closed-form gradient:

    value, backward = kernel(x, y, *options)
    grad_x, grad_y = backward()

`x` and `y` are float64 *factors* X and Y, for which XᵀX and YᵀY are the two covariances. The options
are floats. Any tensor may have leading batch dimensions, which `value` then has too. `backward` is
called at most once, so it may overwrite intermediate results.

A kernel for `means=True` also takes the difference of the means, after `y`, and `backward` returns
its gradient last. The kernel in `mmd` takes samples instead of factors.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor

BackwardFunction = Callable[[], tuple[Tensor, Tensor]]
KernelResult = tuple[Tensor, BackwardFunction]

#: Read only under torch.compile, whose graph can hold a string but not a function.
KERNELS: dict[str, Callable[..., Any]] = {}
#: False if the caller will not call `backward`, so that a kernel may skip the singular vectors.
NEEDS_GRADIENTS: ContextVar[bool] = ContextVar("covlib_needs_gradients", default=True)

_Function = TypeVar("_Function", bound=Callable[..., Any])


@contextmanager
def declare_gradients(needs_gradients: bool) -> Iterator[None]:
    """Set `NEEDS_GRADIENTS` inside this context."""
    token = NEEDS_GRADIENTS.set(needs_gradients)
    try:
        yield
    finally:
        NEEDS_GRADIENTS.reset(token)


def register_kernel(function: _Function) -> _Function:
    """Add `function` to `KERNELS` under its name, and return it unchanged."""
    KERNELS[function.__name__] = function
    return function
