"""Maximum mean discrepancy: a baseline that compares whole distributions, not only covariances."""

from torch import Tensor

from . import _validation
from ._autograd.arguments import evaluate_kernel, parse_arguments
from ._kernels import mmd
from .moments import Moments


def mmd_loss(
    x: Tensor,
    y: Tensor,
    *,
    bandwidth: float = 1.0,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    channel_dim: int | None = None,
    debias: bool = False,
    gather: bool = False,
) -> Tensor:
    r"""Compute the squared maximum mean discrepancy (MMD; Gretton and others, 2012).

    .. math:: \overline{k(x, x')} + \overline{k(y, y')} - 2\,\overline{k(x, y)},

    with :math:`k(a, b) = e^{-\lVert a - b \rVert^2 / h}`. Memory is linear in the number of samples,
    and time is quadratic. This is the only loss with a second derivative.

    It takes the :mod:`shared options <covlib.losses.functional>`, and those below.

    Args:
        x: The first batch, ``[n, p]``.
        y: The second batch, ``[m, p]``.
        bandwidth: Sets :math:`h`, as a multiple of the mean squared distance between all samples.
            Derivatives treat :math:`h` as a constant.
        debias: Compute the unbiased estimate, which pairs no sample with itself. For batches of
            equal size it also omits :math:`k(x_i, y_i)`, as those may be two views of one input.

    Returns:
        The squared MMD, as a scalar tensor.

    Raises:
        TypeError: If ``x`` or ``y`` is a :class:`Moments`, or any argument has the wrong type.
        ValueError: If a shape or value is invalid.
    """
    for name, batch in ("x", x), ("y", y):
        if isinstance(batch, Moments):
            raise TypeError(
                f"{name} must be a tensor, since MMD needs the samples; got a Moments. Pass the "
                "detached batch."
            )
    arguments = parse_arguments(x, y, x_weights, y_weights, channel_dim, debias, gather)
    bandwidth = _validation.validate_positive("bandwidth", bandwidth)
    return evaluate_kernel(mmd.mmd, arguments, bandwidth, hvp=mmd.mmd_hvp, input_kind="samples")
