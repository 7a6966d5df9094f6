"""One sweep of block coordinate ascent on ``log det W``, subject to ``|W - R| <= penalties`` off the diagonal.

The update of column ``j`` is ``W @ coef``, where ``coef`` solves a lasso with the Gram matrix ``W``, the linear term
``R[j]`` and ``coef[j] = 0``. That lasso is solved on a working set by coordinate descent, and by Newton steps on the
face where coordinate descent is slow. ``W`` has a unit diagonal.

Friedman, Hastie and Tibshirani (2008), "Sparse inverse covariance estimation with the graphical lasso".
"""

import math
from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import vector_kernel
from proxkit.core.types import Array, Floats, Indices
from proxkit.linalg.cholesky import append_cholesky_rows, dot, solve_cholesky, subtract_scaled

_MAX_ROUNDS = 50
_MIN_TOLERANCE = 1e-15
_NEAR_BOUND_FRACTION = 0.99


class DualState(NamedTuple):
    R: Floats
    penalty_factors: Floats  # The penalty of entry `(i, j)` is the product of these two.
    W: Floats
    coefs: Floats  # Row `j` regresses variable `j` on the others.
    deviations: Floats  # The residual standard deviation of each regression.


class Lasso(NamedTuple):
    """Minimize ``coef @ gram @ coef / 2 - target @ coef + penalties @ abs(coef)``, in the leading entries."""

    gram: Floats
    penalties: Floats
    tolerances: Floats  # The KKT residual that is accepted in each coordinate.
    coef: Floats
    residual: Floats  # `target - gram @ coef`.


class Workspace(NamedTuple):
    subproblem: Lasso
    working_set: Array  # Unsigned, so that indexing needs no test for a negative index.
    support: Indices
    flags: Array  # A byte per variable, padded with zeros to whole words.
    flag_words: Array  # The same memory as 64-bit words.
    factor: Floats
    vectors: Floats  # Six rows.


@vector_kernel
def sweep_columns(state: DualState, tol: float, relaxation: float, workspace: Workspace) -> float:
    """Update ``state`` and return the squared change of ``W``, or inf if an update was skipped as indefinite.

    ``tol`` and the change are relative to the conditional standard deviations, which approximates the Hessian norm.
    Entries of ``W`` with a zero coefficient move by ``1 + relaxation`` times their step, within their bounds.
    """
    R, penalty_factors, W, coefs, deviations = state
    size, change = len(R), 0.0
    residual, tolerances, bounds = workspace.vectors[0], workspace.vectors[1], workspace.vectors[5]
    for j in range(size):
        target, column, coef, factor, scaled_tol = R[j], W[j], coefs[j], penalty_factors[j], tol * deviations[j]
        for i in range(size):
            tolerances[i] = scaled_tol * deviations[i] + _MIN_TOLERANCE
            bounds[i] = factor * penalty_factors[i]
        for i in range(size):
            residual[i] = target[i] - column[i]
        bounds[j] = math.inf
        _solve_column(Lasso(W, bounds, tolerances, coef, residual), target, workspace)
        variance = 1.0 - dot(coef, target, size) + dot(coef, residual, size)
        if not variance > 0:
            change = math.inf
            continue
        deviations[j], residual[j], squares = math.sqrt(variance), 0.0, 0.0
        for i in range(size):
            step = target[i] - residual[i] - column[i]
            squares += (step / deviations[i]) ** 2
            bound = bounds[i] if bounds[i] > abs(residual[i]) else abs(residual[i])
            column[i] = target[i] - _clip_magnitude(residual[i] - (relaxation * step if coef[i] == 0 else 0.0), bound)
        for i in range(size):
            W[i, j] = column[i]
        change += squares / variance
    return change


@vector_kernel
def _clip_magnitude(value: float, bound: float) -> float:
    value = value if value < bound else bound
    return value if value > -bound else -bound


@vector_kernel
def _select_working_set(lasso: Lasso, workspace: Workspace) -> int:
    """List the support and the coordinates near their bounds, without branches, and return their number."""
    _, penalties, _, coef, residual = lasso
    flags, words, word_count, count = workspace.flags, workspace.support, 0, 0
    for i in range(len(coef)):
        flags[i] = (coef[i] != 0) | (abs(residual[i]) > _NEAR_BOUND_FRACTION * penalties[i])
    for k in range(len(workspace.flag_words)):
        words[np.uintp(word_count)] = k
        word_count += workspace.flag_words[k] != 0
    for k in range(word_count):
        for offset in range(8):
            workspace.working_set[np.uintp(count)] = index = np.uintp(8 * words[k] + offset)
            count += flags[index] != 0
    return count


@vector_kernel
def _solve_column(lasso: Lasso, target: Floats, workspace: Workspace) -> None:
    """On entry ``lasso.residual`` is that of the previous sweep, which predicts the working set."""
    gram, penalties, tolerances, coef, residual = lasso
    size, working_set = len(coef), workspace.working_set
    for round_index in range(_MAX_ROUNDS):
        count = _select_working_set(lasso, workspace)
        is_dense = round_index == 0 and 3 * count > size  # Then a few passes cost less than gathering the Gram matrix.
        if not is_dense:
            _solve_working_set(lasso, target, count, workspace)
        _compute_residual(gram, coef, target, working_set[:count], residual)
        violation_count = 0
        for i in range(size):  # This loop vectorizes, unlike a pass of coordinate descent.
            violation_count += abs(residual[i]) > penalties[i] + tolerances[i]
        if violation_count == 0 and not is_dense:
            return
        for _pass in range(8 if is_dense else 1):
            if _update_coordinates(lasso, size) < 2:
                return


@vector_kernel
def _compute_residual(gram: Floats, coef: Floats, target: Floats, indices: Array, out: Floats) -> None:
    """``out = target - gram @ coef``, four rows at a time. ``indices`` contains the support, and is overwritten."""
    count = 0
    for i in indices:
        indices[count] = i
        count += coef[i] != 0
    for i in range(len(out)):
        out[i] = target[i]
    for k in range(count % 4):
        subtract_scaled(out, coef[indices[k]], gram[indices[k]], len(out))
    for k in range(count % 4, count, 4):
        a, b, c, d = indices[k], indices[k + 1], indices[k + 2], indices[k + 3]
        ga, gb, gc, gd, ca, cb, cc, cd = gram[a], gram[b], gram[c], gram[d], coef[a], coef[b], coef[c], coef[d]
        for i in range(len(out)):
            out[i] -= ca * ga[i] + cb * gb[i] + cc * gc[i] + cd * gd[i]


@vector_kernel
def _solve_working_set(lasso: Lasso, target: Floats, count: int, workspace: Workspace) -> None:
    subproblem, working_set = workspace.subproblem, workspace.working_set
    gram, penalties, tolerances, coef, residual = subproblem
    for a in range(count):
        i = working_set[a]
        penalties[a], tolerances[a], coef[a] = lasso.penalties[i], lasso.tolerances[i], lasso.coef[i]
    for a in range(count):
        source, row = lasso.gram[working_set[a]], gram[a]
        for b in range(count):
            row[b] = source[working_set[b]]
    for a in range(count):
        residual[a] = target[working_set[a]] - dot(gram[a], coef, count)
    pass_count = 6 + count // 8  # These passes cost about as much as a Newton step.
    for index in range(1, _MAX_ROUNDS * pass_count):
        if _update_coordinates(subproblem, count) == 0:
            break
        if index % pass_count == 0:
            _minimize_on_face(subproblem, count, workspace)
    for a in range(count):
        lasso.coef[working_set[a]] = coef[a]


@vector_kernel
def _update_coordinates(lasso: Lasso, count: int) -> float:
    """One pass that skips the steps within tolerance. Returns the largest step, as a multiple of its tolerance."""
    gram, penalties, tolerances, coef, residual = lasso
    max_ratio = 0.0
    for i in range(count):
        value = coef[i] + residual[i]
        value -= _clip_magnitude(value, penalties[i])
        step = value - coef[i]
        if abs(step) > tolerances[i] or (value == 0 and step != 0):
            coef[i], max_ratio = value, max(max_ratio, abs(step) / tolerances[i])
            subtract_scaled(residual, step, gram[i], count)
    return max_ratio


@vector_kernel
def _minimize_on_face(lasso: Lasso, count: int, workspace: Workspace) -> None:
    """Newton steps with fixed signs. A step ends where a coefficient reaches zero, which then leaves the support."""
    gram, penalties, _, coef, residual = lasso
    support, factor = workspace.support, workspace.factor
    gradient, direction, ridge = workspace.vectors[2], workspace.vectors[3], workspace.vectors[4]
    size = first_stale = 0
    for i in range(count):
        support[size], ridge[i] = i, 0.0
        size += coef[i] != 0
    while size:
        append_cholesky_rows(factor, first_stale, size, support, gram, ridge)
        for a in range(size):
            gradient[a] = residual[support[a]] - math.copysign(penalties[support[a]], coef[support[a]])
        solve_cholesky(factor, gradient[:size], direction)
        length, first_stale = 1.0, size
        for a in range(size):
            if coef[support[a]] * direction[a] < 0 and abs(coef[support[a]]) < length * abs(direction[a]):
                length, first_stale = -coef[support[a]] / direction[a], a
        for a in range(size):
            step = -coef[support[a]] if a == first_stale else length * direction[a]
            coef[support[a]] += step
            subtract_scaled(residual, step, gram[support[a]], count)
        if first_stale == size:
            return
        size -= 1
        for a in range(first_stale, size):
            support[a] = support[a + 1]


@vector_kernel
def build_primal_dual_pair(state: DualState, inverse_scales: Floats, precision: Floats, dual: Floats) -> None:
    """Set the nonzeros of ``precision``, in the original units, and the lower triangle of a complementary ``dual``."""
    R, penalty_factors, W, coefs, deviations = state
    for j in range(len(R)):
        precision[j, j], dual[j, j] = (inverse_scales[j] / deviations[j]) ** 2, 1.0
        factor = penalty_factors[j]
        for i in range(j):
            dual[j, i] = R[j, i] + _clip_magnitude(W[j, i] - R[j, i], factor * penalty_factors[i])
        for i in range(j):
            if coefs[j, i] != 0:  # Column j was updated after column i, so it decides the support.
                value = -(coefs[j, i] / deviations[j] ** 2 + coefs[i, j] / deviations[i] ** 2) / 2
                precision[j, i] = precision[i, j] = value * inverse_scales[i] * inverse_scales[j]
                dual[j, i] = R[j, i] + math.copysign(factor * penalty_factors[i], value)
