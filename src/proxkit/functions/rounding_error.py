"""Propagation of rounding errors from the arguments of a sum's terms to its value."""

import math

from proxkit.core.arrays import broadcast_like, compute_inner, get_namespace, sample_normal_like, sign
from proxkit.core.tolerances import EPS, ROUNDING_RTOL, estimate_factorization_rounding
from proxkit.core.types import Array
from proxkit.functions.base import Function
from proxkit.functions.calculus import split_scale_factor
from proxkit.functions.decomposition import ComposedTerm, decompose_terms


def propagate_rounding_error(objective: Function, x: Array, relative_error: float) -> float:
    """How much the objective can change when each product and offset has this ``relative_error``."""
    return sum(_propagate_through_term(block, x, relative_error) for block in decompose_terms(objective, x))


def _propagate_through_term(block: ComposedTerm, x: Array, relative_error: float) -> float:
    f, z = block.outer_function, block.apply_affine_map(x)
    if f.traits.is_indicator:
        return 0.0
    value, g = f.compute_value_and_subgradient(z)
    if not math.isfinite(value):  # Outside the domain the subgradient is NaN, which an eigensolver rejects.
        return 0.0
    if split_scale_factor(f)[1].is_quadratic_form:
        if (diagonal := f.compute_hessian_diagonal(z)) is None:
            sqrt_diagonal = broadcast_like((f.get_gradient_lipschitz_constant() or 0.0) ** 0.5, z)
        else:
            sqrt_diagonal = abs(diagonal) ** 0.5
        constant = 0.0 if (form := f.convert_to_least_squares(z)) is None else form.constant
        factorization_error = estimate_factorization_rounding(compute_inner(abs(z), sqrt_diagonal))
        return ROUNDING_RTOL * (abs(value) + abs(constant)) + 4 * factorization_error
    # Random probes estimate the magnitude of each row's products without access to the operator's entries.
    probes = (x * sample_normal_like(x, seed) for seed in (0, 1))
    products = abs(x) if block.A is None else sum(abs(block.A.apply_forward(probe)) for probe in probes)
    relative_error = max(relative_error, EPS if block.A is None else block.A.epsilon)
    z_error = relative_error * (products + abs(broadcast_like(block.b, z)))
    # At a breakpoint or a minimum, the subgradient understates the change.
    direction = get_namespace(x).where(g == 0, broadcast_like(sign(sample_normal_like(z, 2)), g), sign(g))
    changes = compute_inner(abs(g), z_error), f.compute_value(z + direction * z_error) - value
    error = ROUNDING_RTOL * abs(value) + max(filter(math.isfinite, changes), default=0.0)
    return error if math.isfinite(error) else 0.0
