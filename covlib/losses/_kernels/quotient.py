"""The kernel of the scale quotient: the affine-invariant distance, minimized over channel scales."""

from torch import Tensor

from .. import _validation
from .._linalg.factor_ops import StandardizedFactor
from .affine_invariant import FactoredGradient
from .newton_solver import minimize
from .quotient_objective import QuotientObjective, as_symmetric_matrix
from .registry import KernelResult, register_kernel

_STEPS_NONE = -1


def encode_steps(steps: int | None) -> float:
    """Validate `steps` and encode it as a float, the type of every kernel option."""
    return float(_STEPS_NONE if steps is None else _validation.validate_count("steps", steps))


@register_kernel
def scale_quotient(x: Tensor, y: Tensor, eps: float, encoded_steps: float) -> KernelResult:
    """Compute the minimum over u of d²(P, D·Q·D), D = diag(exp u): equation (2) of chapter 02."""
    steps = None if encoded_steps == _STEPS_NONE else int(encoded_steps)
    standardized_x, standardized_y = StandardizedFactor(x), StandardizedFactor(y)
    objective = QuotientObjective(
        standardized_x.compute_correlation(eps), standardized_y.compute_correlation(eps), eps
    )
    minimum = minimize(objective, steps).iterate

    def backward() -> tuple[Tensor, Tensor]:
        """Return the gradients of equation (7) of chapter 02, with D·V instead of V for Q.

        At a minimum ∇f = 0, so u counts as a constant (the envelope theorem).
        """
        derivative = as_symmetric_matrix(minimum.derivative)
        singular_values = as_symmetric_matrix(minimum.singular_values)
        basis_q = minimum.log_scales.exp() * singular_values.right_divide(minimum.eigenvectors)
        negative_grad_p = FactoredGradient(minimum.eigenvectors, derivative)
        grad_x = negative_grad_p.left_multiply(standardized_x.factor, -2)
        grad_y = FactoredGradient(basis_q, derivative).left_multiply(standardized_y.factor, 2)
        return standardized_x.backward(grad_x), standardized_y.backward(grad_y)

    return minimum.value[..., 0, 0], backward
