"""One small least-squares fit under a sorted norm, by compiled FISTA on the Gram matrix.

Setting up the active-set engine takes longer than a well-conditioned solve of this size. Each round starts from the
exact residual, so the single precision of its steps does not limit the accuracy.
"""

import math

import numpy as np

from proxkit.core.tolerances import ROUNDING_RTOL, estimate_dot_rounding, estimate_squares_rounding
from proxkit.core.types import Floats
from proxkit.engines.batch import PathBatch
from proxkit.engines.clustered.sorted_l1 import SortedNorm
from proxkit.engines.clustered.sorted_warm_start import approximate_minimizer

_MAX_COLUMNS, _MAX_ENTRIES = 100, 100_000
_MAX_ROUNDS, _MAX_ROUND_ITERATIONS = 5, 150
_MAX_TOL = 1e-7  # The engine that this replaces is exact, so a loose tol would be a loss of accuracy.
_MIN_GAP_REDUCTION = 10  # Per round. A slower problem is left to the active-set method.


def solve_small_problem(
    X: Floats, y: Floats, norm: SortedNorm, alpha: float, start: Floats, tol: float
) -> PathBatch | None:
    """Minimize ``|y - X w|^2 / 2 + alpha * norm(w)``. Return None unless the problem is small and is certified."""
    if X.shape[1] > min(_MAX_COLUMNS, len(X)) or X.size > _MAX_ENTRIES:
        return None
    gram, sizes, w, last_gap = X.T @ X, np.ones(X.shape[1], np.intp), start, math.inf
    if not 0 < gram.trace() < math.inf:
        return None
    limits, column_errors = alpha * norm.cumulative_weights, estimate_dot_rounding(len(y)) * np.sqrt(gram.diagonal())
    correlation = (y - X.dot(w)).dot(X)
    for round_index in range(_MAX_ROUNDS):
        w = approximate_minimizer(gram, correlation, w, sizes, limits, norm.is_nonnegative, _MAX_ROUND_ITERATIONS) + 0.0
        correlation = (residual := y - X.dot(w)).dot(X)
        if not round_index:  # One round gains three digits at most.
            continue
        square, penalty = float(residual.dot(residual)), alpha * norm.compute_value(w)
        scaling = alpha / max(norm.compute_dual_norm(correlation, square**0.5 * column_errors), alpha)
        fun, gap = square / 2 + penalty, (1 - scaling) ** 2 * square / 2 + abs(penalty - scaling * correlation.dot(w))
        if gap <= min(0.9 * tol, _MAX_TOL) * fun:
            error = estimate_squares_rounding(float(y.dot(y)) ** 0.5, square**0.5) + ROUNDING_RTOL * fun
            (funs, gaps, errors), counts = np.array([[fun], [gap], [error]]), np.array([1])
            return PathBatch(np.arange(len(w)), w[None], funs, gaps, errors, counts, 1, "converged", np.zeros((1, 1)))
        if not _MIN_GAP_REDUCTION * gap < last_gap:
            break
        last_gap = gap
    return None
