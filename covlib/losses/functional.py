r"""The covariance losses as functions. Each validates its options, and evaluates its kernel.

All losses take two batches of features, ``x`` of shape ``[n, p]`` and ``y`` of shape ``[m, p]``, and
return a scalar: float64 if either batch is float64, and otherwise float32. They share these options:

- ``x_weights``, ``y_weights``: One non-negative, constant weight per sample, or a boolean mask of
  the samples to keep. The shape is that of the batch without its feature dimension.
- ``channel_dim``: The feature dimension. All other dimensions index samples. Required for a batch
  with more than two dimensions.
- ``debias``: Subtract the finite-sample bias. The result can then be negative.
- ``gather``: Use the samples of all distributed ranks.

In the formulas, :math:`S_x` is the sample covariance of ``x``, :math:`R_x` its correlation matrix and
:math:`\mu_x` its mean, and :math:`\delta = \mu_x - \mu_y`. :math:`A` and :math:`B` are :math:`S_x` and
:math:`S_y` plus a ridge. The :math:`c_i` are the eigenvalues of :math:`(A^{1/2} B A^{1/2})^{1/2}`.
"""

from torch import Tensor

from . import _validation, defaults
from ._autograd.arguments import evaluate_kernel, parse_arguments
from ._kernels import (
    affine_invariant,
    correlations,
    frobenius,
    mean_terms,
    quotient,
    transport,
)
from .moments import Moments


def ridge_ot_loss(
    x: Tensor | Moments,
    y: Tensor | Moments,
    *,
    kappa: float | None = None,
    tau: float | None = None,
    eps: float = defaults.TRANSPORT_EPS,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    channel_dim: int | None = None,
    means: bool = False,
    debias: bool = False,
    gather: bool = False,
) -> Tensor:
    r"""Compute ridge-OT, a Bures distance that ignores directions of variance far above :math:`\tau`.

    A direction is ignored only if its variance is that large in both batches.

    .. math:: \tfrac1p\big[\log\det(I + A/\tau) + \log\det(I + B/\tau)
              - 2\textstyle\sum_i \log(1 + c_i/\tau)\big]

    It takes the :mod:`shared options <covlib.losses.functional>`, and those below.

    Args:
        x: The first batch, ``[n, p]``, or its :class:`Moments`.
        y: The second batch, ``[m, p]``, or its :class:`Moments`.
        kappa: Sets :math:`\tau = \kappa p`. The default is 0.01, unless ``tau`` is given.
        tau: A fixed :math:`\tau`, instead of ``kappa``.
        eps: The ridge, as a fraction of a batch's mean variance. With 0, the loss is exact on
            singular covariances, and faster where ``n + m < p``.
        means: Add the mean term of :func:`kl_uot_loss`, for which this loss is a surrogate.

    Returns:
        The loss, as a scalar tensor.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape or value is invalid, or the matrix to decompose is too large.
    """
    arguments = parse_arguments(x, y, x_weights, y_weights, channel_dim, debias, gather)
    tau = resolve_tau(arguments.x.data, kappa, tau)
    eps = _validation.validate_transport_eps(eps)
    return evaluate_kernel(
        transport.ridge_ot,
        arguments,
        tau,
        eps,
        means=means,
        means_kernel=mean_terms.ridge_ot_with_means,
    )


def kl_uot_loss(
    x: Tensor | Moments,
    y: Tensor | Moments,
    *,
    kappa: float | None = None,
    tau: float | None = None,
    eps: float = defaults.TRANSPORT_EPS,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    channel_dim: int | None = None,
    means: bool = False,
    debias: bool = False,
    gather: bool = False,
) -> Tensor:
    r"""Compute the exact cost of KL-unbalanced optimal transport between two Gaussians.

    .. math:: \tfrac1{\tau p}\min_{P, Q}\; \mathrm{Bures}^2(P, Q)
              + \tau\,\mathrm{KL}(P \Vert A) + \tau\,\mathrm{KL}(Q \Vert B)

    This is the zero-entropy limit of the problem that Janati, Muzellec, Peyré and Cuturi (2020) solve.

    It takes the :mod:`shared options <covlib.losses.functional>`, and those below.

    Args:
        x: The first batch, ``[n, p]``, or its :class:`Moments`.
        y: The second batch, ``[m, p]``, or its :class:`Moments`.
        kappa: Sets :math:`\tau = \kappa p`. The default is 0.01, unless ``tau`` is given.
        tau: A fixed :math:`\tau`, instead of ``kappa``.
        eps: The ridge, as a fraction of a batch's mean variance. With 0, the loss is exact on
            singular covariances, and faster where ``n + m < p``.
        means: Include the means of the Gaussians, which adds
            :math:`\delta^\top [\tau I + 2(A + B)]^{-1} \delta / p`.

    Returns:
        The cost, as a scalar tensor.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape or value is invalid, or the matrix to decompose is too large.
    """
    arguments = parse_arguments(x, y, x_weights, y_weights, channel_dim, debias, gather)
    tau = resolve_tau(arguments.x.data, kappa, tau)
    eps = _validation.validate_transport_eps(eps)
    return evaluate_kernel(
        transport.kl_uot,
        arguments,
        tau,
        eps,
        means=means,
        means_kernel=mean_terms.kl_uot_with_means,
    )


def bures_loss(
    x: Tensor | Moments,
    y: Tensor | Moments,
    *,
    eps: float = defaults.TRANSPORT_EPS,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    channel_dim: int | None = None,
    means: bool = False,
    debias: bool = False,
    gather: bool = False,
) -> Tensor:
    r"""Compute the squared Bures distance: the squared 2-Wasserstein distance of centered Gaussians.

    .. math:: \operatorname{tr} A + \operatorname{tr} B - 2\textstyle\sum_i c_i

    It takes the :mod:`shared options <covlib.losses.functional>`, and those below.

    Args:
        x: The first batch, ``[n, p]``, or its :class:`Moments`.
        y: The second batch, ``[m, p]``, or its :class:`Moments`.
        eps: The ridge, as a fraction of a batch's mean variance. With 0, the loss is exact on
            singular covariances, and faster where ``n + m < p``.
        means: Add :math:`\lVert\delta\rVert^2`, for the squared 2-Wasserstein distance between the
            Gaussians. With ``eps=0``, that is the Fréchet distance, as in FID.

    Returns:
        The squared distance, as a scalar tensor.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape or value is invalid, or the matrix to decompose is too large.
    """
    arguments = parse_arguments(x, y, x_weights, y_weights, channel_dim, debias, gather)
    eps = _validation.validate_transport_eps(eps)
    return evaluate_kernel(
        transport.bures, arguments, eps, means=means, means_kernel=mean_terms.bures_with_means
    )


def scale_quotient_loss(
    x: Tensor | Moments,
    y: Tensor | Moments,
    *,
    eps: float = defaults.AFFINE_EPS,
    steps: int | None = None,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    channel_dim: int | None = None,
    debias: bool = False,
    gather: bool = False,
) -> Tensor:
    r"""Compute the squared affine-invariant distance of two correlation matrices, minimized over scales.

    .. math:: \min_{D = \operatorname{diag} e^u} d^2\big(R_x + \varepsilon I,\;
              D (R_y + \varepsilon I) D\big)

    This is the quotient-affine metric of Thanwerdas and Pennec (arXiv 2103.04621), with a ridge.
    Rescaling features leaves it unchanged at any number of steps.

    It takes the :mod:`shared options <covlib.losses.functional>`, and those below.

    Args:
        x: The first batch, ``[n, p]``, or its :class:`Moments`.
        y: The second batch, ``[m, p]``, or its :class:`Moments`.
        eps: The ridge of the correlation matrices. With fewer samples than features, a small value can reward
            collapsed features.
        steps: The maximum number of solver steps from :math:`D = I`. The default stops within 1e-4
            (relative) of a minimum, which usually takes one or two. With a number, the solver takes
            the same steps and stops early only at rounding error, so enough steps never give a
            higher value than the default. The ``"matmul"`` backend always takes all of them, without
            host synchronization; use 2 or 3 there. With ``eps`` below 0.03 there can be several
            minima, and the one found need not be the lowest.

    Returns:
        The minimized squared distance, as a scalar tensor.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape or value is invalid, or the matrix to decompose is too large.
    """
    arguments = parse_arguments(x, y, x_weights, y_weights, channel_dim, debias, gather)
    eps = _validation.validate_eps(eps)
    return evaluate_kernel(
        quotient.scale_quotient, arguments, eps, quotient.encode_steps(steps), decomposition="full"
    )


def airm_loss(
    x: Tensor | Moments,
    y: Tensor | Moments,
    *,
    eps: float = defaults.AFFINE_EPS,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    channel_dim: int | None = None,
    means: bool = False,
    debias: bool = False,
    gather: bool = False,
) -> Tensor:
    r"""Compute the squared affine-invariant Riemannian distance between the ridged covariances.

    .. math:: d^2(A, B) = \textstyle\sum_i \log^2 \lambda_i(A^{-1}B)

    It takes the :mod:`shared options <covlib.losses.functional>`, and those below.

    Args:
        x: The first batch, ``[n, p]``, or its :class:`Moments`.
        y: The second batch, ``[m, p]``, or its :class:`Moments`.
        eps: The ridge, as a fraction of a batch's mean variance. With fewer samples than features,
            a small value can reward collapsed features.
        means: Replace :math:`A` by :math:`\big[\begin{smallmatrix} A + \mu_x\mu_x^\top & \mu_x \\
            \mu_x^\top & 1 \end{smallmatrix}\big]`, and :math:`B` likewise (Calvo and Oller, 1990).

    Returns:
        The squared distance, as a scalar tensor.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape or value is invalid, or the matrix to decompose is too large.
    """
    arguments = parse_arguments(x, y, x_weights, y_weights, channel_dim, debias, gather)
    eps = _validation.validate_eps(eps)
    return evaluate_kernel(
        affine_invariant.airm, arguments, eps, means=means, means_kernel=mean_terms.airm_with_means
    )


def correlation_airm_loss(
    x: Tensor | Moments,
    y: Tensor | Moments,
    *,
    eps: float = defaults.AFFINE_EPS,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    channel_dim: int | None = None,
    debias: bool = False,
    gather: bool = False,
) -> Tensor:
    r"""Compute the squared affine-invariant distance between the ridged correlation matrices.

    This is :func:`scale_quotient_loss` without its minimization: a cheaper upper bound, which is
    also invariant to per-feature scales.

    .. math:: d^2(R_x + \varepsilon I,\; R_y + \varepsilon I)

    It takes the :mod:`shared options <covlib.losses.functional>`, and those below.

    Args:
        x: The first batch, ``[n, p]``, or its :class:`Moments`.
        y: The second batch, ``[m, p]``, or its :class:`Moments`.
        eps: The ridge of the correlation matrices. With fewer samples than features, a small value can reward
            collapsed features.

    Returns:
        The squared distance, as a scalar tensor.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape or value is invalid, or the matrix to decompose is too large.
    """
    arguments = parse_arguments(x, y, x_weights, y_weights, channel_dim, debias, gather)
    eps = _validation.validate_eps(eps)
    return evaluate_kernel(correlations.correlation_airm, arguments, eps)


def frobenius_loss(
    x: Tensor | Moments,
    y: Tensor | Moments,
    *,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    channel_dim: int | None = None,
    means: bool = False,
    debias: bool = False,
    gather: bool = False,
) -> Tensor:
    r"""Compute the squared Frobenius distance between the sample covariances.

    .. math:: \lVert S_x - S_y \rVert_F^2

    It takes the :mod:`shared options <covlib.losses.functional>`, and those below.

    Args:
        x: The first batch, ``[n, p]``, or its :class:`Moments`.
        y: The second batch, ``[m, p]``, or its :class:`Moments`.
        means: Add :math:`p\lVert\delta\rVert^2`, the mean term of :func:`coral_loss` at this scale.

    Returns:
        The squared distance, as a scalar tensor.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape or value is invalid.
    """
    arguments = parse_arguments(x, y, x_weights, y_weights, channel_dim, debias, gather)
    return evaluate_kernel(
        frobenius.frobenius,
        arguments,
        means=means,
        means_kernel=mean_terms.frobenius_with_means,
        decomposition="none",
    )


def coral_loss(
    x: Tensor | Moments,
    y: Tensor | Moments,
    *,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    channel_dim: int | None = None,
    means: bool = False,
    debias: bool = False,
    gather: bool = False,
) -> Tensor:
    r"""Compute Deep CORAL (Sun and Saenko, 2016), scaled as in that paper, skada and pytorch-adapt.

    .. math:: \lVert S_x - S_y \rVert_F^2 \,/\, 4p^2

    It takes the :mod:`shared options <covlib.losses.functional>`, and those below.

    Args:
        x: The first batch, ``[n, p]``, or its :class:`Moments`.
        y: The second batch, ``[m, p]``, or its :class:`Moments`.
        means: Add :math:`\lVert\delta\rVert^2 / 4p`. Four times the result is what TLlib and
            DomainBed call CORAL.

    Returns:
        The loss, as a scalar tensor.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape or value is invalid.
    """
    arguments = parse_arguments(x, y, x_weights, y_weights, channel_dim, debias, gather)
    return evaluate_kernel(
        frobenius.coral,
        arguments,
        means=means,
        means_kernel=mean_terms.coral_with_means,
        decomposition="none",
    )


def correlation_loss(
    x: Tensor | Moments,
    y: Tensor | Moments,
    *,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    channel_dim: int | None = None,
    debias: bool = False,
    gather: bool = False,
) -> Tensor:
    r"""Compute the squared Frobenius distance between the correlation matrices.

    .. math:: \lVert R_x - R_y \rVert_F^2

    It takes the :mod:`shared options <covlib.losses.functional>`.

    Args:
        x: The first batch, ``[n, p]``, or its :class:`Moments`.
        y: The second batch, ``[m, p]``, or its :class:`Moments`.

    Returns:
        The squared distance, as a scalar tensor.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape or value is invalid.
    """
    arguments = parse_arguments(x, y, x_weights, y_weights, channel_dim, debias, gather)
    return evaluate_kernel(frobenius.correlation, arguments, decomposition="none")


def resolve_tau(x: Tensor, kappa: float | None, tau: float | None) -> float:
    """Return `tau` if it is given, and otherwise `kappa` times the number of features in `x`."""
    if tau is None:
        _validation.check_features("x", x)
        kappa = _validation.validate_positive("kappa", defaults.KAPPA if kappa is None else kappa)
        return kappa * x.shape[1]
    if kappa is not None:
        raise ValueError(
            f"Pass only one of kappa and tau (tau = kappa * p); got kappa={kappa} and tau={tau}."
        )
    return _validation.validate_positive("tau", tau)
