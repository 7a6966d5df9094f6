"""Passes over second-order cones, with Nesterov-Todd scaling.

Cone ``c`` has the entries ``indptr[c]:indptr[c + 1]``, of which the first bounds the norm of the others. Its scaling
``W = eta * [[w0, w1'], [w1, I + w1 w1' / (1 + w0)]]`` satisfies ``W dual = W^-1 primal``. For a norm, the first primal
entry is an epigraph variable and the first dual entry is constant.

References
----------
Nesterov and Todd (1997), Self-scaled barriers and interior-point methods for convex programming.
Vandenberghe (2010), The CVXOPT linear and quadratic cone program solvers.
"""

import math
from typing import NamedTuple

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices


class ConeArrays(NamedTuple):
    is_norm: bool
    indptr: Indices
    rows: Indices
    offsets: Floats
    primal: Floats
    dual: Floats
    primal_step: Floats
    dual_step: Floats
    w: Floats
    targets: Floats  # The requested value of primal_step + W^2 dual_step.
    residuals: Floats
    first_scratch: Floats
    second_scratch: Floats
    third_scratch: Floats
    eta: Floats
    primal_radii: Floats  # sqrt(x0^2 - |x1|^2) of each cone.
    dual_radii: Floats


@kernel
def _dot_tails(x: Floats, y: Floats, first: int, end: int) -> float:
    total = 0.0
    for k in range(first + 1, end):
        total += x[k] * y[k]
    return total


@kernel
def _compute_radius(x: Floats, first: int, end: int) -> float:
    norm = math.sqrt(_dot_tails(x, x, first, end))
    return math.sqrt(max(x[first] - norm, 1e-16 * x[first]) * (x[first] + norm))


@kernel
def _apply_scaling(w: Floats, factor: float, sign: float, x: Floats, out: Floats, first: int, end: int) -> None:
    """Apply ``W`` for ``factor, sign = eta, 1``, or its inverse for ``1 / eta, -1``."""
    product = sign * _dot_tails(w, x, first, end)
    shift = sign * (x[first] + product / (1 + w[first]))
    out[first] = factor * (w[first] * x[first] + product)
    for k in range(first + 1, end):
        out[k] = factor * (x[k] + shift * w[k])


@kernel
def _apply_weights(w: Floats, weight: float, is_norm: bool, x: Floats, first: int, end: int) -> float:
    """Overwrite ``x`` by ``W^-2 x``. Return the first entry of ``x`` at which the first entry of that is zero."""
    product, pivot = 2 * _dot_tails(w, x, first, end), 2 * w[first] ** 2 - 1
    head = 0.0 if is_norm else pivot * x[first] - w[first] * product
    shift = (product + 2 * w[first] * head) / pivot
    x[first] = weight * head
    for k in range(first + 1, end):
        x[k] = weight * (x[k] - shift * w[k])
    return w[first] * product / pivot


@kernel
def linearize_cones(
    a: ConeArrays, z: Floats, y: Floats, row_weights: Floats, values: Floats, coupling_weights: Floats
) -> tuple[float, float, float]:
    """``W^-2`` is a multiple of the identity on the tail, minus a rank-one matrix, plus another for a constraint."""
    complementarity = objective = max_residual = 0.0
    cone_count = len(a.eta)
    tail_count = len(a.rows) - cone_count
    for c in range(cone_count):
        first, end = a.indptr[c], a.indptr[c + 1]
        primal_radius = a.primal_radii[c] = _compute_radius(a.primal, first, end)
        dual_radius = a.dual_radii[c] = _compute_radius(a.dual, first, end)
        product = a.primal[first] * a.dual[first] + _dot_tails(a.primal, a.dual, first, end)
        divisor = math.sqrt(2 + 2 * max(product / (primal_radius * dual_radius), 1.0))
        for k in range(first + 1, end):
            a.w[k] = (a.primal[k] / primal_radius - a.dual[k] / dual_radius) / divisor
        w0 = a.w[first] = math.sqrt(1 + _dot_tails(a.w, a.w, first, end))
        weight, pivot = dual_radius / primal_radius, 2 * w0**2 - 1
        a.eta[c], coupling_weights[c] = weight**-0.5, -2 * weight / pivot
        for k in range(first + a.is_norm, end):
            a.residuals[k] = z[a.rows[k]] - a.offsets[k] - a.primal[k]
            max_residual = max(max_residual, abs(a.residuals[k]))
            y[a.rows[k]] -= a.dual[k]
        for k in range(first + 1, end):
            row_weights[a.rows[k]] += weight
            values[k - c - 1] = a.w[k]
        if a.is_norm:
            objective += a.primal[first] * a.dual[first]
        else:
            coupling_weights[cone_count + c], values[tail_count + first] = weight * pivot, 1.0
            for k in range(first + 1, end):
                values[tail_count + k] = -2 * w0 / pivot * a.w[k]
        complementarity += product
    return complementarity, objective, max_residual


@kernel
def set_cone_targets(a: ConeArrays, mu: float, decrease: float, second_order: float) -> None:
    scaled, left, right = a.first_scratch, a.second_scratch, a.third_scratch
    for c in range(len(a.eta)):
        first, end, eta = a.indptr[c], a.indptr[c + 1], a.eta[c]
        barrier_factor = mu / a.dual_radii[c] ** 2
        for k in range(first, end):
            a.targets[k] = (barrier_factor if k == first else -barrier_factor) * a.dual[k] - decrease * a.primal[k]
        if second_order == 0:
            continue
        _apply_scaling(a.w, eta, 1.0, a.dual, scaled, first, end)
        _apply_scaling(a.w, 1 / eta, -1.0, a.primal_step, left, first, end)
        _apply_scaling(a.w, eta, 1.0, a.dual_step, right, first, end)
        # The Jordan product of the scaled steps, divided by the scaled variable.
        head = left[first] * right[first] + _dot_tails(left, right, first, end)
        for k in range(first + 1, end):
            left[k] = left[first] * right[k] + right[first] * left[k]
        determinant = a.primal_radii[c] * a.dual_radii[c]
        left[first] = (scaled[first] * head - _dot_tails(scaled, left, first, end)) / determinant
        for k in range(first + 1, end):
            left[k] = (left[k] - left[first] * scaled[k]) / scaled[first]
        _apply_scaling(a.w, eta, 1.0, left, right, first, end)
        for k in range(first, end):
            a.targets[k] -= second_order * right[k]


@kernel
def add_cone_rhs(a: ConeArrays, residual_factor: float, rhs: Floats) -> None:
    for c in range(len(a.eta)):
        first, end = a.indptr[c], a.indptr[c + 1]
        for k in range(first, end):
            a.first_scratch[k] = residual_factor * a.residuals[k] - a.targets[k]
        _apply_weights(a.w, 1 / a.eta[c] ** 2, a.is_norm, a.first_scratch, first, end)
        for k in range(first, end):
            rhs[a.rows[k]] += a.first_scratch[k]


@kernel
def _compute_inverse_length(x: Floats, step: Floats, radius: float, first: int, end: int) -> float:
    """The reciprocal of the length at which ``step`` leaves the cone, from the boost that maps ``x`` to the axis."""
    head = (x[first] * step[first] - _dot_tails(x, step, first, end)) / radius
    shift, squares = (head + step[first]) / (x[first] + radius), 0.0
    for k in range(first + 1, end):
        squares += (step[k] - shift * x[k]) ** 2
    return (math.sqrt(squares) - head) / radius


@kernel
def recover_cone_steps(a: ConeArrays, residual_factor: float, dz: Floats) -> tuple[float, float]:
    inverse_primal = inverse_dual = 0.0
    for c in range(len(a.eta)):
        first, end = a.indptr[c], a.indptr[c + 1]
        for k in range(first, end):
            a.primal_step[k] = dz[a.rows[k]] + residual_factor * a.residuals[k]
            a.dual_step[k] = a.targets[k] - a.primal_step[k]
        head = _apply_weights(a.w, 1 / a.eta[c] ** 2, a.is_norm, a.dual_step, first, end)
        if a.is_norm:
            a.primal_step[first] = a.targets[first] - head
        primal = _compute_inverse_length(a.primal, a.primal_step, a.primal_radii[c], first, end)
        dual = _compute_inverse_length(a.dual, a.dual_step, a.dual_radii[c], first, end)
        inverse_primal, inverse_dual = max(inverse_primal, primal), max(inverse_dual, dual)
    return inverse_primal, inverse_dual
