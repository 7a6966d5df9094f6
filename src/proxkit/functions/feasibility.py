"""Constraint violations of a sum, each relative to the scale of its own constraint."""

import math
from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import (
    broadcast_like,
    cast_like,
    compute_nonnegative_max,
    divide_or_zero,
    flatten_array,
    get_epsilon,
    get_namespace,
    norm,
    sum_entries,
)
from proxkit.core.tolerances import EPS
from proxkit.core.types import Array
from proxkit.functions.base import Function, has_user_callable
from proxkit.functions.decomposition import ComposedTerm, decompose_terms

_MAX_RELATIVE_ROUNDING = 1e-7  # Relative to the constraint's scale, so that a large x cannot mask a violation.


class Feasibility(NamedTuple):
    fun: float  # Without indicator terms, and with each term's argument projected onto its domain.
    violation: float
    relative_violation: float


def measure_feasibility(objective: Function, x: Array) -> Feasibility:
    terms = [_measure_term_feasibility(term, x) for term in objective.terms]
    values, violations, relative_violations = zip(*terms, strict=True)
    return Feasibility(sum(values), max(violations), max(relative_violations))


def project_onto_effective_domain(function: Function, x: Array) -> Array:
    """`Function.project_onto_domain`, extended to the domain of a user's callable that has a prox."""
    x = function.project_onto_domain(x)
    is_outside = function.traits.has_prox and has_user_callable(function) and function.compute_value(x) == math.inf
    return _project_onto_domain_closure(function, x) if is_outside else x


def _project_onto_domain_closure(function: Function, x: Array) -> Array:
    """The nearest point in the closure of the domain, which is the limit of the prox as the step tends to zero."""
    if function.traits.is_indicator or not function.traits.has_prox:
        return function.project_onto_domain(x)
    return function.compute_prox(x, get_epsilon(x) ** 5)


def _measure_term_feasibility(term: Function, x: Array) -> Feasibility:
    value = term.compute_value(x)
    is_finite = math.isfinite(value)
    if not term.traits.has_restricted_domain and (is_finite or not has_user_callable(term)):
        return Feasibility(value, 0.0, 0.0)
    violation, relative_violation, projected_value = term.compute_violation(x), 0.0, 0.0
    for block in decompose_terms(term.convert_to_row_bounds(x), x):
        f, z = block.outer_function, block.apply_affine_map(x)
        if (row_bounds := f.convert_to_row_bounds(z)) is not f:
            relative_violation = max(relative_violation, _measure_term_feasibility(row_bounds, z).relative_violation)
            continue
        # A user's callable declares no domain, and shows it only by an infinite value.
        is_outside = f.compute_violation(z) > 0 or not (is_finite or math.isfinite(f.compute_value(z)))
        nearest = _project_onto_domain_closure(f, z) if is_outside else z
        if is_outside and (violation or not is_finite or block.A is not None):
            violation = violation or (0.0 if is_finite else norm(z - nearest))
            relative_violation = max(relative_violation, _compute_relative_violation(block, x, z, nearest))
            relative_violation = max(relative_violation, f.compute_relative_excess(z))
        projected_value += 0.0 if is_finite else f.compute_value(nearest)
    return Feasibility(value if is_finite else projected_value, violation, relative_violation)


def _compute_relative_violation(block: ComposedTerm, x: Array, image: Array, nearest: Array) -> float:
    """The largest violation of a row relative to its bound; for a set that couples the rows, the ratio of norms."""
    xp, A, offset = get_namespace(x), block.A, broadcast_like(block.b, image)
    parts = image - nearest, nearest, offset, image + offset
    if block.outer_function.traits.is_separable or has_user_callable(block.outer_function):  # A callable may be a box.
        excess, bound, offset, products = (abs(flatten_array(a)) for a in parts)
        row_norms = broadcast_like(1.0 if A is None else cast_like(A.row_norms, x), excess)
    else:  # Both the 2-norm and the 1-norm, since the radius of a ball or a simplex may refer to either.
        excess, bound, offset, products = (cast_like(np.array([norm(a), sum_entries(abs(a))]), x) for a in parts)
        # The Frobenius norm of a matrix needs no power iteration.
        operator_norm = block.operator_norm if A is None or A.matrix is None else norm(A.row_norms)
        row_norms = cast_like(operator_norm * np.sqrt([1, math.prod(image.shape)]), x)
    # The largest distance of a row's bound from the origin of x. Inactive rows count too: they show the typical size.
    x_scale = compute_nonnegative_max(divide_or_zero(xp.maximum(bound, offset), row_norms))
    if not compute_nonnegative_max(offset) and not compute_nonnegative_max(xp.where(excess > 0, bound, 0.0)):
        x_scale = compute_nonnegative_max(divide_or_zero(products, row_norms))  # A cone has no intrinsic scale.
        x_scale = max(x_scale, 1e-3 * compute_nonnegative_max(abs(x)))
    default_scale = row_norms * x_scale
    row_scale = xp.where(bound > 1e-10 * default_scale, bound, offset)
    scale = xp.where(row_scale > 1e-10 * default_scale, row_scale, default_scale)
    rounding_error = xp.minimum(8 * EPS * (row_norms * norm(x) + offset), _MAX_RELATIVE_ROUNDING * default_scale)
    excess = xp.where(excess > rounding_error, excess, 0.0)
    return compute_nonnegative_max(divide_or_zero(excess, xp.maximum(scale, excess)))
