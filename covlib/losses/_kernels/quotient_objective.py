"""The inner objective of the scale quotient, with its gradient and Hessian-vector product.

It is f(u) = d²(P, D·Q·D) for D = diag(exp u), where P and Q are ridged correlation matrices. The
log-scales u and all vectors like them are columns, [..., p, 1]. Equation numbers refer to chapter 02.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._linalg.backend import allows_host_sync
from .._linalg.primitives import cholesky, eye_like, solve_lower, squared_norm, sum_last_dim
from .._linalg.spectral import DenseMatrix, DiagonalMatrix, SymmetricMatrix, TensorMap
from .affine_invariant import AffineInvariantDistance

# With a smaller ridge, float32 is too imprecise for the Hessian-vector product.
_MIN_EPS_FOR_FLOAT32_HVP = 1e-3


class Iterate(NamedTuple):
    """The objective and its decomposition at one point. Every field is a tensor."""

    log_scales: Tensor  # u
    value: Tensor
    gradient: Tensor
    hessian_diagonal: Tensor  # The diagonal of the approximate Hessian in equation (5).
    eigenvectors: Tensor  # V, with VᵀPV = I.
    dual_eigenvectors: Tensor  # W = P·V
    singular_values: Tensor  # The entries of `AffineInvariantDistance.singular_values`.
    derivative: Tensor  # The entries of `AffineInvariantDistance.derivative`.

    def where(self, condition: Tensor, other: "Iterate") -> "Iterate":
        """Select `self` where `condition` is True and `other` elsewhere, like `Tensor.where`."""
        if allows_host_sync(condition) and condition.all():
            return self
        return Iterate(*(a.where(condition, b) for a, b in zip(self, other, strict=True)))


def as_symmetric_matrix(entries: Tensor) -> SymmetricMatrix:
    """Wrap the entries that an `Iterate` stores in the matrix class of the current backend."""
    return DiagonalMatrix(entries) if allows_host_sync(entries) else DenseMatrix(entries)


def _compute_gap_coth(gaps: Tensor) -> Tensor:
    """Return δ·coth(δ/2) for each gap δ, with the limit 2 at δ = 0."""
    magnitudes = gaps.abs().clamp_min_(torch.finfo(gaps.dtype).eps)
    return magnitudes / (magnitudes / 2).tanh_()


class QuotientObjective:
    """f(u), equation (2), for P = R_x + eps·I and Q = R_y + eps·I."""

    def __init__(self, p: Tensor, q: Tensor, eps: float) -> None:
        self.p, self.q, self.eps = p, q, eps
        self.cholesky_p, self.cholesky_q = cholesky(p), cholesky(q)
        self.condition_bound = 1 + p.shape[-1] / eps  # Holds for P and for Q.
        self.uses_eigh = allows_host_sync(p)
        self.allows_float32 = p.is_cpu and self.uses_eigh
        # With this inverse, the matmul backend replaces two triangular solves a step by matmuls.
        self.inverse_cholesky_p = (
            None if self.uses_eigh else solve_lower(self.cholesky_p, eye_like(p))
        )
        # The matmul backend clamps |u| to this bound, and its cost grows with the bound.
        self.max_log_scale = 0.0

    @property
    def eigenvalue_bound(self) -> float:
        """A bound on the eigenvalues of P⁻¹·DQD and their reciprocals, for |u| ≤ max_log_scale."""
        return self.condition_bound * math.exp(2 * self.max_log_scale)

    def extend_domain(self, step_length: float) -> None:
        """Raise `max_log_scale` to allow a step whose entries are at most `step_length` in magnitude."""
        upper_limit = math.log(self.condition_bound) / 2
        self.max_log_scale = min(self.max_log_scale + step_length, upper_limit)

    def evaluate(self, log_scales: Tensor) -> Iterate:
        """Compute f and ∇f = 4·(V∘W)·log s, equation (3), in the dtype of `log_scales`."""
        if not self.uses_eigh:
            log_scales = log_scales.clamp(-self.max_log_scale, self.max_log_scale)
        cholesky_p = self.cholesky_p.to(log_scales.dtype)
        distance = AffineInvariantDistance(
            cholesky_p,
            log_scales.exp() * self.cholesky_q.to(log_scales.dtype),
            self.eigenvalue_bound,
            b_is_factor=True,
            inverse_cholesky_a=self.inverse_cholesky_p,
        )
        eigenvectors = distance.eigenvectors
        dual_eigenvectors = cholesky_p @ distance.right_vectors
        weighted_eigenvectors = distance.derivative.right_multiply(eigenvectors)  # V·2·log s
        gradient = sum_last_dim(weighted_eigenvectors.mul_(dual_eigenvectors)).mul_(2)
        inverse_p_diagonal = sum_last_dim(eigenvectors.square())  # P⁻¹ = V·Vᵀ
        hessian_diagonal = inverse_p_diagonal.mul_(4 * (1 + self.eps)).add_(4)
        return Iterate(
            log_scales,
            distance.value,
            gradient,
            hessian_diagonal,
            eigenvectors,
            dual_eigenvectors,
            distance.singular_values.entries,
            distance.derivative.entries,
        )

    def evaluate_origin(self, dtype: torch.dtype = torch.float64) -> Iterate:
        """Evaluate the objective at u = 0."""
        return self.evaluate(torch.zeros_like(self.p[..., :1], dtype=dtype))

    def compute_origin_value(self) -> Tensor:
        """Return f(0) without computing eigenvectors. Only the eigh backend may call this."""
        whitened_factor = solve_lower(self.cholesky_p, self.cholesky_q)
        eigenvalues = torch.linalg.eigvalsh((whitened_factor @ whitened_factor.mT).mT)
        return squared_norm(eigenvalues.log_().unsqueeze(-2))

    def make_hvp(self, iterate: Iterate) -> TensorMap:
        """Return the Hessian-vector product at `iterate`, h → 2·diag(W·N·Vᵀ): equation (4).

        N = δ∘E + δ·coth(δ/2)∘(E + Eᵀ), with E = Wᵀ·diag(h)·V and δᵢⱼ = log sᵢ - log sⱼ.
        """
        dtype = self._select_hvp_dtype()
        eigenvectors = iterate.eigenvectors.to(dtype)
        dual_eigenvectors = iterate.dual_eigenvectors.to(dtype)
        log_eigenvalues = as_symmetric_matrix(iterate.derivative.to(dtype) / 2)
        scale_by_gap_coth = log_eigenvalues.make_eigengap_operator(
            _compute_gap_coth,
            max_gap=2 * math.log1p(self.eigenvalue_bound),
            # The two terms of N cancel to about eps times their magnitude.
            tolerance=0.01 / (1 + 1 / self.eps),
        )

        def compute_hvp(direction: Tensor) -> Tensor:
            e = dual_eigenvectors.mT @ (direction.to(dtype) * eigenvectors)
            n = scale_by_gap_coth(e + e.mT).add_(log_eigenvalues.compute_commutator(e))
            product = sum_last_dim((dual_eigenvectors @ n).mul_(eigenvectors)).mul_(2)
            return product.to(direction.dtype)

        return compute_hvp

    def _select_hvp_dtype(self) -> torch.dtype:
        """Return float32 if it is precise enough for the Hessian-vector product, else float64."""
        if not self.allows_float32 or self.eps < _MIN_EPS_FOR_FLOAT32_HVP:
            return torch.float64
        # The user may have set float32 matmuls to run in TF32 or bfloat16.
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        return torch.float32 if precision in ("none", "ieee") else torch.float64
