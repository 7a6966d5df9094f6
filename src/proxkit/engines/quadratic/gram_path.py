"""Least squares through its Gram matrix: the dual point, and the whole path of a problem with few columns.

Such a problem needs no working set, schedule or choice of method, and these would cost more than its solution.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel, shared_vector_kernel, vector_kernel
from proxkit.core.tolerances import compute_gap_threshold, estimate_dot_rounding, estimate_squares_rounding
from proxkit.core.types import Floats, Indices
from proxkit.design.base import Design
from proxkit.engines.batch import PathBatch
from proxkit.engines.quadratic.active_set import ActiveSetState, AlphaBatch, FreeSet, solve_active_set_path
from proxkit.engines.quadratic.iterate import Iterate
from proxkit.terms.duality_gap import DualSummary, GapBuffers, compute_separable_gaps
from proxkit.terms.penalty import Penalty, clip


class GramLoss(NamedTuple):
    """``|y - Z w|^2 / 2``, through products that do not depend on the number of rows."""

    gram: Floats
    target_correlation: Floats  # Z' y.
    column_norms: Floats
    target_norm: float
    dot_rounding: float  # The relative rounding error of a correlation.


def solve_gram_path(
    design: Design, target: Floats, penalty: Penalty, alphas: Floats, tol: float, max_iter: int
) -> PathBatch:
    """Solve from zero with the active-set method. The points before the first failed certificate are final."""
    count, m, target_norm = len(alphas), design.shape[1], float(target.dot(target)) ** 0.5
    gram, target_correlation = design.compute_normal_equations(target)
    loss = GramLoss(gram, target_correlation, design.column_norms, target_norm, estimate_dot_rounding(len(target)))
    coefs, counts, outputs = np.empty((count, m)), np.zeros(count, np.intp), np.empty((3, count))
    _solve_gram_path(loss, penalty, alphas, float(tol), max_iter, coefs, counts, outputs)
    fun, gap, rounding_error = outputs[0], outputs[1], estimate_squares_rounding(target_norm, outputs[2])
    is_certified = gap <= compute_gap_threshold(fun, gap, tol, rounding_error)
    final_count = count if is_certified[row := int(is_certified.argmin())] else row
    columns = np.arange(m)
    intercepts = 0.0 - coefs.dot(design.get_output_means(columns))
    return PathBatch(columns, coefs, fun, gap, rounding_error, counts, final_count, "converged", intercepts)


@kernel
def _solve_gram_path(
    loss: GramLoss, penalty: Penalty, alphas: Floats, tol: float, max_iter: int, coefs: Floats, counts: Indices,
    outputs: Floats,
) -> None:  # fmt: skip
    """The rows of ``outputs`` receive the objectives, the gaps and the residual norms."""
    (gram, _, norms, target_norm, _), (count, m) = loss, coefs.shape
    rows, indices, scalars = np.zeros((12, m)), np.zeros((3, m), np.intp), np.zeros((6, count))
    free_set = FreeSet(np.empty((m, m)), indices[0], rows[0], rows[1], rows[2], rows[6:])
    state = ActiveSetState(free_set, rows[3], indices[1], np.zeros(1, np.intp), np.zeros(1))
    w, correlation, correlations = rows[4], rows[5], np.empty((count, m))
    iterate = Iterate(w, correlation, norms, penalty)
    for j in range(m):
        w[j] = clip(0.0, penalty.lower[j], penalty.upper[j])
    _compute_correlation(loss, w, correlation)
    for index in range(count):
        is_extrapolated = index > 1 and _extrapolate_linearly(penalty, alphas, coefs, index, w)
        if is_extrapolated:
            _compute_correlation(loss, w, correlation)
        if not (is_extrapolated and _is_stationary(iterate, alphas[index], min(0.01 * tol, 1e-10))):
            batch = AlphaBatch(alphas[index : index + 1], coefs[index:], counts[index:])
            solve_active_set_path(gram, iterate, target_norm, state, batch, tol, max_iter)
        if counts[index]:  # The certificate needs correlations without accumulated errors.
            _compute_correlation(loss, w, correlation)
        counts[index] = max(counts[index], 1)
        for j in range(m):
            coefs[index, j], correlations[index, j] = w[j], correlation[j]
    zero, scalings = scalars[0], scalars[1]
    dual = DualSummary(correlations, scalars[2], scalars[3], scalars[4], scalars[5], zero, zero, zero)
    fill_dual_from_gram(coefs, loss, dual)
    for index in range(count):
        scalings[index], outputs[2, index] = 1.0, dual.squared_norm[index] ** 0.5
    buffers = GapBuffers(outputs[0], outputs[1], correlation, indices[2])
    compute_separable_gaps(coefs, dual, alphas, scalings, penalty, norms, buffers)


@kernel
def _extrapolate_linearly(penalty: Penalty, alphas: Floats, coefs: Floats, index: int, w: Floats) -> bool:
    """Continue the line through the last two solutions, unless it meets a breakpoint or a ridge bends the path."""
    older, ratio = coefs[index - 2], (alphas[index - 1] - alphas[index]) / (alphas[index - 2] - alphas[index - 1])
    is_linear = 0 < ratio < 2
    for j in range(len(w)):
        new = w[j] + ratio * (w[j] - older[j])
        is_linear &= (penalty.l2[j] == 0) & (penalty.lower[j] <= new) & (new <= penalty.upper[j])
        is_linear &= (new == w[j]) | ((new * w[j] > 0) & (older[j] != 0))
    for j in range(len(w) * is_linear):
        w[j] += ratio * (w[j] - older[j])
    return is_linear


@kernel
def _is_stationary(iterate: Iterate, alpha: float, rtol: float) -> bool:
    """Whether ``w`` meets the optimality conditions of a lasso without bounds, to ``rtol`` of each threshold."""
    w, correlation, _, penalty = iterate
    is_stationary = True
    for j in range(len(w)):
        threshold = alpha * penalty.l1[j]
        excess = abs(correlation[j] - threshold * (1.0 * (w[j] > 0) - (w[j] < 0))) - threshold * (w[j] == 0)
        is_stationary &= excess <= rtol * threshold
    return is_stationary


@vector_kernel
def _compute_correlation(loss: GramLoss, w: Floats, out: Floats) -> None:
    """Four rows share each loop, whose overhead dominates at these sizes. The last row stands in for any beyond it."""
    gram, target_correlation, last = loss.gram, loss.target_correlation, len(w) - 1
    for i in range(0, len(w), 4):
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        a, b, c, d = gram[i], gram[j], gram[k], gram[m]
        s = t = u = v = 0.0
        for p in range(len(w)):
            s, t, u, v = s + a[p] * w[p], t + b[p] * w[p], u + c[p] * w[p], v + d[p] * w[p]
        out[i], out[j] = target_correlation[i] - s, target_correlation[j] - t
        out[k], out[m] = target_correlation[k] - u, target_correlation[m] - v


@shared_vector_kernel
def fill_dual_from_gram(coefs: Floats, loss: GramLoss, dual: DualSummary) -> None:
    """Compute the loss and the error bounds of ``dual`` from its correlations."""
    _, target_correlation, norms, target_norm, rounding = loss
    for b in range(len(coefs)):
        squared_residual, scale = target_norm**2, target_norm
        for j in range(len(norms)):
            squared_residual -= coefs[b, j] * (target_correlation[j] + dual.correlations[b, j])
            scale += abs(coefs[b, j]) * norms[j]
        dual.loss[b], dual.squared_norm[b] = max(squared_residual, 0.0) / 2, max(squared_residual, 0.0)
        dual.correlation_error_bound[b] = rounding * scale
        # The loss is a difference of large terms, so the gap must include their rounding error.
        dual.residual_distance[b] = (2 * rounding) ** 0.5 * scale
