"""The kernels of `pairwise_distances`, on stacks of square float64 factors: XᵀX = A and YᵀY = B.

They compute no gradient, so three of them need singular values alone. That takes less than half the
time of the losses' decomposition, which also returns the singular vectors.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .._linalg.primitives import FLOAT64_EPS
from .._linalg.spectral import TensorMap
from .newton_solver import minimize
from .quotient_objective import QuotientObjective

#: Maps indices into the first stack and into the second to the squared distances of those pairs.
PairKernel = Callable[[Tensor, Tensor], Tensor]

# If `eigvalsh` would cause a larger relative error in a squared distance, the SVD replaces it.
_MAX_EIGVALSH_ERROR = 1e-7
# The solver selects its starting point, precision and tolerance by the ridge. This value selects
# those for ill-conditioned matrices. It is not added to them.
_QUOTIENT_SOLVER_EPS = 1e-4


def make_airm_kernel(x: Tensor, y: Tensor) -> PairKernel:
    """Return the kernel of Σ log² λᵢ(A⁻¹B). The λᵢ are the squared singular values of Y·X⁻¹."""
    inverse_x = torch.linalg.inv(x).contiguous()

    def compute_squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
        products = y.index_select(0, columns) @ inverse_x.index_select(0, rows)
        return _evaluate_on_singular_values(products, lambda c: 4 * c.log().square().sum(-1))

    return compute_squared_distances


def make_transport_kernel(x: Tensor, y: Tensor, function: TensorMap) -> PairKernel:
    """Return the kernel of tr f(A) + tr f(B) - 2·tr f(C), where C has the singular values of Y·Xᵀ.

    `function` applies f to each eigenvalue. The identity gives the squared Bures distance.
    """
    x_transposed = x.mT.contiguous()
    x_terms = function(torch.linalg.svdvals(x).square()).sum(-1)
    y_terms = x_terms if y is x else function(torch.linalg.svdvals(y).square()).sum(-1)

    def compute_squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
        products = y.index_select(0, columns) @ x_transposed.index_select(0, rows)
        terms = x_terms[rows] + y_terms[columns]
        return _evaluate_on_singular_values(products, lambda c: terms - 2 * function(c).sum(-1))

    return compute_squared_distances


def make_ridge_ot_kernel(x: Tensor, y: Tensor, tau: float) -> PairKernel:
    """Return the kernel of ridge-OT: equation (3) of chapter 01."""
    return make_transport_kernel(x, y, lambda values: (values / tau).log1p() / x.shape[-1])


def make_quotient_kernel(x: Tensor, y: Tensor) -> PairKernel:
    """Return the kernel of the scale quotient, for the factors of correlation matrices."""
    p, q = x.mT @ x, y.mT @ y

    def compute_squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
        solution = minimize(QuotientObjective(p[rows], q[columns], _QUOTIENT_SOLVER_EPS), None)
        if not solution.converged.all():
            warnings.warn(
                "The scale quotient's solver did not converge on some pairs, so their distances "
                "are upper bounds. Pass a larger eps.",
                RuntimeWarning,
                stacklevel=4,
            )
        return solution.iterate.value.flatten()

    return compute_squared_distances


def _evaluate_on_singular_values(matrices: Tensor, function: TensorMap) -> Tensor:
    """Return `function` of the `[k, p]` singular values of `matrices`, which is one value for each.

    `eigvalsh` of the Gram matrix is faster than the SVD, but less accurate for small singular values.
    """
    eigenvalues = torch.linalg.eigvalsh((matrices.mT @ matrices).mT)
    rounding_error = FLOAT64_EPS * eigenvalues[:, -1:]
    eigenvalues = eigenvalues.clamp_min(rounding_error)
    singular_values = eigenvalues.sqrt()
    values = function(singular_values)
    perturbed_values = function((eigenvalues + rounding_error).sqrt())
    is_inaccurate = (perturbed_values - values).abs() > _MAX_EIGVALSH_ERROR * values
    if not is_inaccurate.any():
        return values
    singular_values[is_inaccurate] = torch.linalg.svdvals(matrices[is_inaccurate])
    return function(singular_values)
