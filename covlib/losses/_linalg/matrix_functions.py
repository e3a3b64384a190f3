"""Matrix functions for the matmul backend, computed with a fixed number of matrix multiplications.

Each function takes a bound on the spectrum instead of testing for convergence, so it never
synchronizes with the host.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .primitives import (
    FLOAT64_EPS,
    FLOAT64_TINY,
    add_diagonal_,
    add_product_,
    eye_like,
    squared_norm,
)

LOG_TOLERANCE = 1e-10  # The relative error of each eigenvalue's logarithm.
_BOUND_MARGIN = 1.01  # Rounding errors can move an eigenvalue just outside its bound.
# Above this bound on the spectrum, a square root saves more matmuls in the series than it costs.
_MAX_SERIES_BOUND = 50.0


def _generate_newton_schulz_coefficients(lower_bound: float) -> Iterator[tuple[float, float]]:
    """Yield (a, b) for each map t → a·t - b·t³ of a sequence that takes [lower_bound, 1] to 1.

    Each is a Newton–Schulz step, scaled so that both ends of the interval map to the same value.
    """
    while 1 - lower_bound > 4 * FLOAT64_EPS:
        # The optimal scale for a tiny bound maps t = 1 to nearly 0, which loses precision.
        clamped_bound = max(lower_bound, 0.04)
        scale = math.sqrt(3 / (1 + clamped_bound + clamped_bound * clamped_bound))
        a, b = 1.5 * scale, 0.5 * scale**3
        yield a, b
        lower_bound = a * lower_bound - b * lower_bound**3


def compute_polar_factor(matrix: Tensor, condition_bound: float) -> Tensor:
    """Return U·Vᵀ for a matrix U·Σ·Vᵀ whose condition number is at most `condition_bound`."""
    squared_bound = _BOUND_MARGIN * squared_norm(matrix)
    matrix = matrix * squared_bound.clamp_min_(FLOAT64_TINY).rsqrt_()  # A zero matrix stays zero.
    min_singular_value = 1 / (_BOUND_MARGIN * condition_bound * math.sqrt(matrix.shape[-1]))
    for a, b in _generate_newton_schulz_coefficients(min_singular_value):
        matrix = add_product_(matrix * a, matrix, matrix.mT @ matrix, alpha=-b)
    return matrix


def _compute_sqrt_and_inverse_sqrt(matrix: Tensor, bound: float) -> tuple[Tensor, Tensor]:
    """Run the coupled Newton–Schulz iteration on a matrix with eigenvalues in [1/bound, bound]."""
    bound *= _BOUND_MARGIN
    (a, b), *later_coefficients = _generate_newton_schulz_coefficients(1 / bound)
    inverse_sqrt = add_diagonal_(matrix * (-b / bound), a)  # The first step, which starts from I.
    sqrt = (matrix / bound) @ inverse_sqrt
    identity = eye_like(matrix)
    for a, b in later_coefficients:
        update = add_product_(identity * a, inverse_sqrt, sqrt, alpha=-b)
        sqrt, inverse_sqrt = sqrt @ update, update @ inverse_sqrt
    return sqrt * math.sqrt(bound), inverse_sqrt / math.sqrt(bound)


def _fit_chebyshev(function: Callable[[Tensor], Tensor], term_count: int) -> list[float]:
    """Return the w for which w₀ + 2·Σ wₖ·Tₖ(x) interpolates `function` on [-1, 1]."""
    orders = torch.arange(term_count, dtype=torch.float64, device="cpu")
    angles = (orders + 0.5) * math.pi / term_count
    return (orders.outer(angles).cos() @ function(angles.cos()) / term_count).tolist()


def _evaluate_chebyshev(coefficients: list[float], matrix: Tensor) -> Tensor:
    """Return w₀·I + 2·Σ wₖ·Tₖ(matrix) for the `coefficients` w, by Clenshaw's recurrence."""
    previous, current = torch.zeros_like(matrix), eye_like(matrix) * coefficients[-1]
    for order in reversed(range(len(coefficients) - 1)):
        add_product_(previous, matrix, current, alpha=2, beta=-1 if order else -2)
        previous, current = current, add_diagonal_(previous, coefficients[order])
    return current


def compute_logarithm(matrix: Tensor, bound: float) -> Tensor:
    """Return the logarithm of a symmetric matrix with eigenvalues in [1/bound, bound].

    Repeated square roots narrow the spectrum, and also give the inverse. For the last root M,
    log M = (M - M⁻¹)·g(M + M⁻¹), where g(2·cosh y) = y/(2·sinh y) is evaluated as a Chebyshev
    series. This form keeps a small relative error near M = I.
    """
    sqrt_count = 0
    while sqrt_count == 0 or bound > _MAX_SERIES_BOUND:
        matrix, inverse = _compute_sqrt_and_inverse_sqrt(matrix, bound)
        bound = math.sqrt(bound)
        sqrt_count += 1
    # The eigenvalues of M + M⁻¹ are 2 + radius·(1 + x), for x in [-1, 1].
    radius = math.cosh(math.log(_BOUND_MARGIN * bound)) - 1

    def compute_g(x: Tensor) -> Tensor:
        y = 2 * (radius * (1 + x) / 4).sqrt().asinh()
        return y / (2 * y.sinh())

    decay_rate = math.acosh(1 + 4 / radius)  # Set by the singularity of g at -2.
    term_count = 2 + math.ceil(-math.log(LOG_TOLERANCE) / decay_rate)
    normalized = add_diagonal_(matrix + inverse, -2 - radius).div_(radius)
    series = _evaluate_chebyshev(_fit_chebyshev(compute_g, term_count), normalized)
    half_logarithm = ((matrix - inverse) @ series).mul_(2 ** (sqrt_count - 1))
    return half_logarithm + half_logarithm.mT


def make_eigengap_operator(
    matrix: Tensor, function: Callable[[Tensor], Tensor], max_gap: float, tolerance: float
) -> Callable[[Tensor], Tensor]:
    """Return the map that scales entry (i, j), in the eigenbasis of `matrix`, by function(λᵢ - λⱼ).

    The double commutator S → [M, [M, S]] scales that entry by (λᵢ - λⱼ)², so a Chebyshev series in
    it needs no eigenvectors. The map's argument S must be symmetric.

    Args:
        matrix: The symmetric matrix M, with eigenvalues λ.
        function: An even function with no pole within 2π of the real axis.
        max_gap: An upper bound on |λᵢ - λⱼ|.
        tolerance: The relative error of the series.
    """
    decay_rate = 2 * math.asinh(2 * math.pi / max_gap)
    term_count = 2 + math.ceil(-math.log(tolerance) / decay_rate)
    coefficients = _fit_chebyshev(lambda x: function(max_gap * ((1 + x) / 2).sqrt()), term_count)
    normalized = matrix * (2 / max_gap)

    def apply_operator(symmetric: Tensor) -> Tensor:
        previous, current = torch.zeros_like(symmetric), coefficients[-1] * symmetric
        for order in reversed(range(term_count - 1)):  # Clenshaw's recurrence.
            product = normalized @ current
            product = normalized @ (product - product.mT)
            update = product + product.mT  # The double commutator of `current`.
            update.sub_(current, alpha=2).sub_(previous, alpha=1 if order else 2)
            previous, current = current, update.add_(symmetric, alpha=coefficients[order])
        return current

    return apply_operator
