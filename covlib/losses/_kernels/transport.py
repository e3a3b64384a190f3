"""The kernels of Bures, ridge-OT and KL-UOT. Equation numbers refer to chapter 01.

Each loss is a sum of terms in the ridged covariances A and B (`transport_terms`), and one term in
the singular values C of A^½·B^½ (`transport_coupling`). With eps = 0, the kernels call
`transport_unridged` instead.
"""

from torch import Tensor

from .._linalg.primitives import may_be_true
from . import transport_unridged
from .registry import KernelResult, register_kernel
from .transport_coupling import Damping, add_coupling_term
from .transport_terms import (
    CovariancePair,
    JointLogDetTerm,
    LogDetTerm,
    TraceTerm,
    compute_logdet1p_ratio,
)


@register_kernel
def bures(x: Tensor, y: Tensor, eps: float) -> KernelResult:
    """Compute tr A + tr B - 2·tr C: equation (2)."""
    if eps == 0:
        return transport_unridged.compute_bures(x, y)
    pair = CovariancePair(x, y, eps)
    trace_a, trace_b = TraceTerm(pair.a), TraceTerm(pair.b)
    coupling = add_coupling_term(pair, trace_a.value + trace_b.value, lambda c: (c.trace(), c))

    def backward() -> tuple[Tensor, Tensor]:
        grads = pair.make_zero_gradients()
        trace_a.backward(grads.a)
        trace_b.backward(grads.b)
        coupling.backward(grads)
        return pair.backward(grads, weight=1)

    return pair.ridges.zero_if_constant(coupling.loss)[..., 0, 0], backward


@register_kernel
def ridge_ot(x: Tensor, y: Tensor, tau: float, eps: float) -> KernelResult:
    """Compute ridge-OT from the factors."""
    if eps == 0:
        return transport_unridged.compute_ridge_ot(x, y, tau)
    return compute_ridge_ot(CovariancePair(x, y, eps), tau)


def compute_ridge_ot(pair: CovariancePair, tau: float) -> KernelResult:
    """Compute [logdet(I + A/τ) + logdet(I + B/τ) - 2·logdet(I + C/τ)]/p: equation (3)."""
    # If √(ab) > τ, every singular value exceeds τ and the terms nearly cancel. Subtracting
    # logdet A + logdet B - 2·logdet C = 0 turns each ratio M/τ into τ·M⁻¹, which is accurate.
    exceeds_tau = pair.a.ridge * pair.b.ridge > tau * tau
    invert = exceeds_tau if may_be_true(exceeds_tau) else None
    logdet_a, logdet_b = LogDetTerm(pair.a, tau, invert), LogDetTerm(pair.b, tau, invert)
    coupling = add_coupling_term(
        pair, logdet_a.value + logdet_b.value, lambda c: compute_logdet1p_ratio(c, tau, invert)
    )
    weight = 1 / pair.p

    def backward() -> tuple[Tensor, Tensor]:
        grads = pair.make_zero_gradients()
        logdet_a.backward(grads.a)
        logdet_b.backward(grads.b)
        coupling.backward(grads)
        return pair.backward(grads, weight)

    return weight * pair.ridges.zero_if_constant(coupling.loss)[..., 0, 0], backward


@register_kernel
def kl_uot(x: Tensor, y: Tensor, tau: float, eps: float) -> KernelResult:
    """Compute KL-UOT from the factors."""
    if eps == 0:
        return transport_unridged.compute_kl_uot(x, y, tau)
    return compute_kl_uot(CovariancePair(x, y, eps), tau)


def compute_kl_uot(pair: CovariancePair, tau: float) -> KernelResult:
    """Compute [2·Λ(A + B) - Λ(A) - Λ(B) - 2·logdet(I + C)]/2p: equation (4).

    Here Λ(M) = logdet(I + M/λ) with λ = τ/2, and C comes from the damped covariances. The usual
    form, with logdet(I - C), loses precision as C approaches I.
    """
    scale = tau / 2
    logdet_a, logdet_b = LogDetTerm(pair.a, scale), LogDetTerm(pair.b, scale)
    logdet_joint = JointLogDetTerm(pair, scale)
    logdets = 2 * logdet_joint.value - (logdet_a.value + logdet_b.value)
    damping = Damping(scale, logdet_a, logdet_b)
    coupling = add_coupling_term(pair, logdets, lambda c: c.logdet1p(), damping)
    weight = 0.5 / pair.p

    def backward() -> tuple[Tensor, Tensor]:
        grads = pair.make_zero_gradients()
        logdet_a.backward(grads.a, weight=-1)
        logdet_b.backward(grads.b, weight=-1)
        logdet_joint.backward(grads, weight=2)
        coupling.backward(grads)
        return pair.backward(grads, weight)

    return weight * pair.ridges.zero_if_constant(coupling.loss)[..., 0, 0], backward
