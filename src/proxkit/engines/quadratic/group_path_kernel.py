"""Predictor-corrector continuation for a small group lasso path, in one kernel.

The predictor is polynomial extrapolation and the corrector is block coordinate descent with a Newton step. On small
problems the interpreter's overhead would exceed the cost of these steps.
"""

from typing import NamedTuple

import numpy as np

from proxkit.core.kernel import kernel
from proxkit.core.types import Floats, Indices
from proxkit.engines.quadratic.coordinate_descent_kernels import run_descent_iteration
from proxkit.engines.quadratic.gram_path import GramLoss
from proxkit.engines.quadratic.hessian_operator import HessianOperator
from proxkit.engines.quadratic.iterate import Iterate
from proxkit.engines.quadratic.path_extrapolation import HISTORY_LENGTH, PathHistory, extrapolate_solution
from proxkit.linalg.cholesky import subtract_scaled
from proxkit.terms.duality_gap import DualSummary, GapBuffers, compute_group_gaps
from proxkit.terms.groups import Groups
from proxkit.terms.penalty import Penalty

_MAX_ITERATIONS = 4


class GroupPathBatch(NamedTuple):
    """A batch of alphas in progress. Solutions are written to ``history``."""

    alphas: Floats
    history: PathHistory
    iteration_counts: Indices
    tol: float


@kernel
def solve_group_path_batch(
    hessian: HessianOperator, loss: GramLoss, iterate: Iterate, groups: Groups, batch: GroupPathBatch, first: int
) -> int:
    """Solve the alphas from index ``first`` on, and return the index of the first one that is left unsolved."""
    (w, correlation, norms, penalty), (alphas, history, iteration_counts, tol) = iterate, batch
    gram, target_correlation, _, target_norm, dot_rounding = loss
    m, rows, scalars = len(w), np.empty((6, len(w))), np.zeros((7, 1))
    predicted, unprojected, state = rows[0], rows[1], correlation.reshape(1, m)
    (l1, l2, lower, upper), (labels, weights, indices, indptr) = penalty, groups
    scaled_l1, scaled_l2, scaled_weights = rows[2], rows[3], rows[4]
    scaled = Iterate(w, correlation, norms, Penalty(scaled_l1, scaled_l2, lower, upper))
    scaled_groups = Groups(labels, scaled_weights, indices, indptr)
    zero, one, out = scalars[0], scalars[1], GapBuffers(scalars[2], scalars[3], rows[5], np.empty(m, np.intp))
    dual = DualSummary(state, scalars[4], scalars[5], zero, zero, scalars[6], zero, zero)
    one[0] = 1.0
    for index in range(first, len(alphas)):
        alpha, row = alphas[index], HISTORY_LENGTH + index
        if not extrapolate_solution(history, row, alpha, True, penalty, groups, predicted, unprojected):
            return index
        for j in range(m):
            if predicted[j] != w[j]:
                subtract_scaled(correlation, predicted[j] - w[j], gram[j], m)
            scaled_l1[j], scaled_l2[j], scaled_weights[j] = alpha * l1[j], alpha * l2[j], alpha * weights[j]
            w[j] = predicted[j]
        while True:
            run_descent_iteration(hessian, gram, scaled, state, scaled_groups, 1e-4, 30)
            iteration_counts[index], squared_residual = iteration_counts[index] + 1, target_norm**2
            for j in range(m):
                squared_residual -= w[j] * (target_correlation[j] + correlation[j])
            dual.loss[0], dual.squared_norm[0] = max(squared_residual, 0.0) / 2, max(squared_residual, 0.0)
            dual.correlation_tolerance[0] = dot_rounding * dual.squared_norm[0] ** 0.5
            compute_group_gaps(w.reshape(1, m), dual, alphas[index : index + 1], one, penalty, groups, norms, out)
            if out.gap[0] <= tol * out.fun[0]:
                break
            if iteration_counts[index] == _MAX_ITERATIONS:
                return index
        history.alphas[row], history.is_provisional[row] = alpha, False
        for j in range(m):
            history.coefs[row, j] = w[j]
    return len(alphas)
