"""Bures, ridge-OT and KL-UOT at eps = 0, from the n × m cross product XYᵀ.

Without a ridge, the nonzero c_i are the singular values of XYᵀ: equation (12) of chapter 01. For
Bures, that is FastFID (Mathiasen and Hvilshøj, arXiv 2009.14075).
"""

from torch import Tensor

from .._linalg.backend import allows_host_sync
from .._linalg.factor_ops import CompressedFactor, GramMatrices
from .._linalg.primitives import (
    add_diagonal_,
    add_product_,
    cholesky_inverse,
    logdet1p,
    solve_lower,
    solve_lower_transposed,
    squared_norm,
)
from .._linalg.spectral import SpectralFunction, SymmetricMatrix, decompose_rank_deficient
from .registry import NEEDS_GRADIENTS, KernelResult
from .transport_coupling import make_coupled_loss

# Relative to the total variance, a smaller τ is below the rounding error of a singular Gram matrix.
_MIN_RELATIVE_TAU = 1e-13
# Relative to the norm of XYᵀ, smaller singular values are rounding errors.
_RANK_TOLERANCE = 1e-14


def clamp_tau(x: Tensor, y: Tensor, tau: float) -> Tensor:
    """Return `tau`, raised if necessary so that every Cholesky factorization succeeds."""
    return (squared_norm(x) + squared_norm(y)).mul_(_MIN_RELATIVE_TAU).clamp_min_(tau)


class _Coupling:
    """`loss` = other_terms - 2·φ(C), where cross = U·C·Vᵀ.

    A damped `cross` inherits the rounding error of the larger matrix `undamped_cross`.
    """

    def __init__(
        self,
        cross: Tensor,
        other_terms: Tensor,
        phi: SpectralFunction,
        undamped_cross: Tensor | None = None,
    ) -> None:
        norm = squared_norm(cross if undamped_cross is None else undamped_cross).sqrt_()
        self.is_transposed = cross.shape[-2] < cross.shape[-1]  # So that C has the smaller size.
        self.decomposition = decompose_rank_deficient(
            cross.mT if self.is_transposed else cross,
            make_coupled_loss(other_terms, phi),
            rounding_error=_RANK_TOLERANCE * norm,
            use_eigh=allows_host_sync(cross),
            needs_vectors=NEEDS_GRADIENTS.get(),
        )
        self.loss = self.decomposition.loss[..., 0, 0]

    def compute_resolvent(self, sign: int) -> Tensor:
        """Return U·(I + sign·C)⁻¹·Vᵀ, which for the three losses is the gradient of φ(C)."""
        left_vectors, c, right_vectors, _, _ = self.decomposition
        assert left_vectors is not None
        if sign:
            left_vectors = c.scale(sign, left_vectors.new_ones(())).right_divide(left_vectors)
        product = left_vectors @ right_vectors.mT
        return product.mT if self.is_transposed else product


def compute_bures(x: Tensor, y: Tensor) -> KernelResult:
    """Compute ‖X‖² + ‖Y‖² - 2·tr C, where XYᵀ = U·C·Vᵀ."""
    factor_x, factor_y = CompressedFactor(x), CompressedFactor(y)
    x, y = factor_x.matrix, factor_y.matrix
    traces = squared_norm(x) + squared_norm(y)
    coupling = _Coupling(factor_x.multiply(y.mT), traces, lambda c: (c.trace(), c))

    def backward() -> tuple[Tensor, Tensor]:
        """Return 2·(X - Q·Y) and 2·(Y - Qᵀ·X), for the polar factor Q = U·Vᵀ."""
        polar_factor = coupling.compute_resolvent(sign=0)
        grad_x = add_product_(x.clone(), polar_factor, y, alpha=-2, beta=2)
        grad_y = add_product_(y.clone(), polar_factor.mT, x, alpha=-2, beta=2)
        return factor_x.backward(grad_x), factor_y.backward(grad_y)

    return coupling.loss, backward


class _ScaledGrams:
    """K_x = XXᵀ/scale, K_y and T = XYᵀ/scale, with logdet(I + K_x) + logdet(I + K_y)."""

    def __init__(self, x: Tensor, y: Tensor, scale: Tensor) -> None:
        self.factor_x, self.factor_y, self.scale = CompressedFactor(x), CompressedFactor(y), scale
        self.grams = GramMatrices(self.factor_x.matrix, self.factor_y.matrix, wide=True)
        assert self.grams.xy is not None
        self.cross = self.grams.xy / scale
        logdet_x, self.lower_x = logdet1p(self.grams.xx / scale)  # The factor R_x of I + K_x.
        logdet_y, self.lower_y = logdet1p(self.grams.yy / scale)
        self.logdets = logdet_x + logdet_y

    def backward(
        self, grad_xx: Tensor, grad_yy: Tensor, grad_cross: Tensor, weight: float
    ) -> tuple[Tensor, Tensor]:
        """Return `weight` times the gradients of X and Y, from those of K_x, K_y and T."""
        grads = grad_xx / self.scale, grad_yy / self.scale, grad_cross / self.scale
        grad_x, grad_y = self.grams.backward(*grads, weight)
        return self.factor_x.backward(grad_x), self.factor_y.backward(grad_y)


def compute_ridge_ot(x: Tensor, y: Tensor, tau: float) -> KernelResult:
    """Compute [logdet(I + K_x) + logdet(I + K_y) - 2·logdet(I + C)]/p, where T = U·C·Vᵀ."""
    grams, weight = _ScaledGrams(x, y, clamp_tau(x, y, tau)), 1 / x.shape[-1]
    coupling = _Coupling(grams.cross, grams.logdets, lambda c: c.logdet1p())

    def backward() -> tuple[Tensor, Tensor]:
        """The gradient of K_x is (I + K_x)⁻¹, and that of T is -2·U·(I + C)⁻¹·Vᵀ."""
        grad_cross = coupling.compute_resolvent(sign=1)
        grad_xx, grad_yy = cholesky_inverse(grams.lower_x), cholesky_inverse(grams.lower_y)
        return grams.backward(grad_xx, grad_yy, grad_cross.mul_(-2), weight)

    return weight * coupling.loss, backward


def compute_kl_uot(x: Tensor, y: Tensor, tau: float) -> KernelResult:
    """Compute [logdet(I + K_x) + logdet(I + K_y) + 2·logdet(I - C)]/2p, at the scale τ/2.

    Here S = R_x⁻¹·T·R_y⁻ᵀ = U·C·Vᵀ is the cross product of the damped factors: equation (10).
    """
    grams, weight = _ScaledGrams(x, y, clamp_tau(x, y, tau) / 2), 0.5 / x.shape[-1]
    lower_x, lower_y = grams.lower_x, grams.lower_y
    damped = solve_lower(lower_y, solve_lower(lower_x, grams.cross).mT).mT
    coupling = _Coupling(damped, grams.logdets, _compute_negative_logdet1m, grams.cross)

    def backward() -> tuple[Tensor, Tensor]:
        """With G = U·(I - C)⁻¹·Vᵀ, the gradients are -2·G for T and I + G·Sᵀ for K_x, undamped."""
        g = coupling.compute_resolvent(sign=-1)
        grad_xx = _undamp(lower_x, add_diagonal_(g @ damped.mT, 1.0), lower_x)
        grad_yy = _undamp(lower_y, add_diagonal_(g.mT @ damped, 1.0), lower_y)
        return grams.backward(grad_xx, grad_yy, _undamp(lower_x, -2 * g, lower_y), weight)

    return weight * coupling.loss, backward


def _compute_negative_logdet1m(c: SymmetricMatrix) -> tuple[Tensor, SymmetricMatrix]:
    """Return -logdet(I - C), and its derivative with respect to log C."""
    value, derivative = c.scale(-1).logdet1p()
    return -value, derivative.scale(-1)


def _undamp(left_lower: Tensor, matrix: Tensor, right_lower: Tensor) -> Tensor:
    """Return left_lower⁻ᵀ·matrix·right_lower⁻¹."""
    return solve_lower_transposed(left_lower, solve_lower_transposed(right_lower, matrix.mT).mT)
