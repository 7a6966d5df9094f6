"""Step sizes for ``-log det X + <S, X>``, which make a graphical lasso independent of the units of each variable.

A congruence ``X = D Y D`` with a diagonal ``D`` changes the log-determinant by a constant. So its prox accepts the step
sizes ``(d_i d_j)^2``, although it is not separable. ``diag(1 / S_ii)`` estimates the solution, and gives ``D``.
"""

import numpy as np

from proxkit.catalog.spectral import NegativeLogDet
from proxkit.core.types import Array, Floats
from proxkit.functions.base import Function
from proxkit.functions.calculus import split_scale_factor


def is_log_det(f: Function) -> bool:
    factor, inner = split_scale_factor(f)
    return factor > 0 and isinstance(inner, NegativeLogDet)


def estimate_curvatures(g: Function, linear_coefficient: Array) -> Floats | None:
    """Return the diagonal of the Hessian of ``g`` at the estimated solution, or None for any other problem."""
    if not (is_log_det(g) and isinstance(linear_coefficient, np.ndarray)):
        return None
    variances = linear_coefficient.diagonal().real
    return np.outer(variances, variances) / split_scale_factor(g)[0] if (variances > 0).all() else None


def estimate_solution(g: Function, linear_coefficient: Array) -> Array:
    return np.diag(split_scale_factor(g)[0] / linear_coefficient.diagonal().real).astype(linear_coefficient.dtype)


def compute_scaled_prox(g: Function, v: Array, scales: Floats) -> Array:
    """Return the prox for the step sizes ``scales**2``, where ``scales`` is an outer product."""
    return scales * g.compute_prox(v / scales, 1.0)
