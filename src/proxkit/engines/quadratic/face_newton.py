"""A Newton step on a face: preconditioned conjugate gradients with fixed signs, then a projected line search.

The *face* consists of the free coefficients, at which the penalty is smooth. The penalty includes alpha. ``groups``
and ``gram`` are separate arguments because Numba prunes a branch on None only for an argument.

Adapted from GPCG: Moré and Toraldo (1991), "On the solution of large quadratic programming problems with bound
constraints". Here coordinate descent identifies the face, instead of gradient projection.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices
from proxkit.engines.quadratic import group_face
from proxkit.engines.quadratic.group_face import GroupFace
from proxkit.engines.quadratic.hessian_operator import HessianOperator, apply_hessian, compute_correlation
from proxkit.engines.quadratic.iterate import Iterate
from proxkit.linalg.cholesky import append_cholesky_rows, dot, solve_cholesky, subtract_scaled
from proxkit.terms.groups import Groups
from proxkit.terms.penalty import clip


class Face(NamedTuple):
    """The Newton system, with one entry per free column."""

    indices: Indices
    negative_gradient: Floats  # Of the quadratic plus the penalty.
    diagonal: Floats  # Of the Hessian, without the group norms.
    lower: Floats  # The bounds within which the coefficient keeps its sign.
    upper: Floats
    step: Floats
    groups: GroupFace
    factor: Floats  # The Cholesky factor of the Hessian, or empty.
    # Scratch arrays are allocated here, because a kernel that allocates pays for reference counting.
    scratch: Floats
    state_change: Floats


@kernel
def build_face(
    hessian: HessianOperator, gram: Floats | None, iterate: Iterate, state: Floats, groups: Groups | None,
    candidates: Indices,
) -> Face:  # fmt: skip
    """The face within ``candidates``, which index groups if there are any and columns otherwise."""
    w, _, norms, (l1, l2, lower, upper) = iterate
    indices, indptr, rows = np.empty(len(w), np.intp), np.zeros(len(w) + 1, np.intp), np.empty((3, len(w)))
    gradient, curvature, norm, size, count = rows[0], rows[1], rows[2], 0, 0
    if groups is None:
        for j in candidates:
            indices[size] = j
            size += lower[j] < w[j] < upper[j] and w[j] != 0
    else:
        buffers = GroupFace(indptr, gradient, curvature, norm)
        count = group_face.fill_group_face(iterate, groups, candidates, indices, buffers)
        size = indptr[count]
    indices, group_part = indices[:size], GroupFace(indptr[: count + 1], gradient, curvature, norm)
    rows, factor = np.zeros((9, size)), np.empty((0, 0))
    rhs, diagonal, low, high, step = rows[0], rows[1], rows[2], rows[3], rows[4]
    for i in range(size):
        j = indices[i]
        rhs[i] = compute_correlation(hessian, j, state) - l2[j] * w[j] - np.copysign(l1[j], w[j])
        if groups is not None:
            rhs[i] -= gradient[i]
        diagonal[i] = norms[j] ** 2 + l2[j]
        low[i] = max(lower[j], 0.0) if l1[j] > 0 and w[j] > 0 else lower[j]
        high[i] = min(upper[j], 0.0) if l1[j] > 0 and w[j] < 0 else upper[j]
    if gram is not None:
        factor = _factorize_face_hessian(gram, l2, indices, group_part) if len(gram) else factor
    return Face(indices, rhs, diagonal, low, high, step, group_part, factor, rows[5:], np.empty(state.shape))


@kernel
def run_conjugate_gradient(
    hessian: HessianOperator, iterate: Iterate, groups: Groups | None, face: Face, tol: float, max_passes: int
) -> tuple[int, float]:
    """Compute ``face.step``; return the number of Hessian products and twice the predicted decrease.

    The preconditioner is the Cholesky factor if there is one, and (block) Jacobi otherwise.
    """
    (w, _, norms, penalty), size = iterate, len(face.indices)
    indices, negative_gradient, diagonal, lower, upper, step, group_part, factor, scratch, state_change = face
    residual, preconditioned, direction, product = scratch[0], scratch[1], scratch[2], scratch[3]
    for i in range(size):
        residual[i] = negative_gradient[i]
    passes, previous_rho, decrease = 0, np.inf, 0.0
    while passes < max_passes:
        max_residual = overshoot = 0.0
        for i in range(size):
            max_residual = max(max_residual, abs(residual[i]) / norms[indices[i]])
            trial = w[indices[i]] + step[i]
            overshoot += diagonal[i] * (trial - clip(trial, lower[i], upper[i])) ** 2
            preconditioned[i] = residual[i] / diagonal[i]
        if groups is not None:
            overshoot += _zero_reversed_groups(face, w, 1.0, product)[0]
            group_face.precondition_groups(group_part, diagonal, residual, preconditioned)
        # If projecting the step would cost more than the step gains, the face is not the optimal one.
        if max_residual <= tol or overshoot > 3 * decrease:
            break
        if len(factor):
            solve_cholesky(factor, residual, preconditioned)
        rho = dot(residual, preconditioned, size)
        for i in range(size):
            direction[i] = preconditioned[i] + rho / previous_rho * direction[i]
        apply_hessian(hessian, indices, direction, state_change, product)
        passes += 1
        for i in range(size):
            product[i] += penalty.l2[indices[i]] * direction[i]
        if groups is not None:
            for g in range(len(group_part.indptr) - 1):
                group_face.add_group_hessian_product(group_part, g, direction, product)
        curvature = dot(direction, product, size)
        if len(factor):  # Along dependent columns only the factor's jitter is left: step to the next breakpoint.
            curvature = rho if passes == 1 else curvature
        if not (curvature > 0 and rho > 0):
            break
        subtract_scaled(step, -rho / curvature, direction, size)
        subtract_scaled(residual, rho / curvature, product, size)
        previous_rho, decrease = rho, decrease + rho**2 / curvature
    return passes, decrease


@kernel
def run_projected_search(
    hessian: HessianOperator, iterate: Iterate, state: Floats, groups: Groups | None, face: Face, predicted: float
) -> int:
    """Backtrack along the projection of ``face.step`` until the objective decreases; return the product count."""
    indices, negative_gradient, diagonal, lower, upper, step, group_part, _, scratch, state_change = face
    (w, _, _, penalty), size, max_feasible = iterate, len(indices), 1.0
    trial, change, product = scratch[0], scratch[1], scratch[2]
    for i in range(size):
        projected = clip(w[indices[i]] + step[i], lower[i], upper[i])
        if projected != w[indices[i]] + step[i]:
            max_feasible = min(max_feasible, (projected - w[indices[i]]) / step[i] * (1 + 1e-9))
    if groups is not None:
        max_feasible = min(max_feasible, _zero_reversed_groups(face, w, 1.0, product)[1])
    passes, fraction = 0, 2.0
    # The step descends up to the first breakpoint, unless group norms deviate from their quadratic model.
    while fraction > (max_feasible if groups is None else 1e-4 * max_feasible):
        fraction, overshoot = max(fraction / 2, max_feasible) if fraction > max_feasible else fraction / 3, 0.0
        for i in range(size):
            trial[i] = w[indices[i]] + fraction * step[i]
        if groups is not None:
            overshoot = _zero_reversed_groups(face, w, fraction, trial)[0]
        for i in range(size):
            projected = clip(trial[i], lower[i], upper[i])
            overshoot += diagonal[i] * (trial[i] - projected) ** 2
            trial[i], change[i] = projected, projected - w[indices[i]]
        if overshoot > 10 * fraction * predicted and fraction > max_feasible:
            continue
        apply_hessian(hessian, indices, change, state_change, product)
        passes += 1
        decrease = 0.0 if groups is None else -group_face.compute_group_linearization_error(group_part, change)
        for i in range(size):
            decrease += change[i] * (negative_gradient[i] - (product[i] + penalty.l2[indices[i]] * change[i]) / 2)
        if decrease >= 0:
            for i in range(size):
                w[indices[i]] = trial[i]
            for row in range(len(state)):
                subtract_scaled(state[row], 1.0, state_change[row], state.shape[1])
            break
    return passes


@kernel
def _factorize_face_hessian(gram: Floats, l2: Floats, indices: Indices, group_part: GroupFace) -> Floats:
    indptr, size = group_part.indptr, len(indices)
    matrix, factor = np.empty((size, size)), np.empty((size, size | 8))
    ridge, order, basis_vector = np.empty(size), np.empty(size, np.intp), np.zeros(size)
    for i in range(size):
        ridge[i], order[i], gram_row = l2[indices[i]], i, gram[indices[i]]
        for k in range(size):
            matrix[i, k] = gram_row[indices[k]]
    for g in range(len(indptr) - 1):
        for i in range(indptr[g], indptr[g + 1]):
            basis_vector[i] = 1.0
            group_face.add_group_hessian_product(group_part, g, basis_vector, matrix[i])
            basis_vector[i] = 0.0
    append_cholesky_rows(factor, 0, size, order, matrix, ridge)
    return factor


@kernel
def _zero_reversed_groups(face: Face, w: Floats, fraction: float, trial: Floats) -> tuple[float, float]:
    """Set ``trial`` to zero in the groups that ``fraction`` of the step takes through zero.

    Returns the squared overshoot in the diagonal metric, and the fraction at which the first group reaches zero.
    """
    indptr, overshoot, max_feasible = face.groups.indptr, 0.0, 1.0
    for g in range(len(indptr) - 1):
        radial = group_face.compute_relative_norm_change(face.groups, g, face.step)
        if radial < -1:
            max_feasible = min(max_feasible, -(1 + 1e-9) / radial)
        if fraction * radial <= -1:
            for i in range(indptr[g], indptr[g + 1]):
                overshoot += face.diagonal[i] * (w[face.indices[i]] * (1 + fraction * radial)) ** 2
                trial[i] = 0.0
    return overshoot, max_feasible
