"""Solve for one alpha: initial points, the choice of method, and stopping."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from proxkit.core.tolerances import ROUNDING_RTOL
from proxkit.core.types import Floats
from proxkit.engines.piecewise_linear.dual_coordinate_ascent import DualCoordinateAscent
from proxkit.engines.piecewise_linear.dual_quadratic import can_solve_dual_quadratic, solve_dual_quadratic
from proxkit.engines.piecewise_linear.duality_gap import evaluate_point
from proxkit.engines.piecewise_linear.kkt_system import MAX_FACTORIZATION_SIZE
from proxkit.engines.piecewise_linear.pdhg import PDHGSolver, compute_inlier_fraction
from proxkit.engines.piecewise_linear.problem import PLQProblem, PrimalDualPoint
from proxkit.engines.piecewise_linear.row_preprocessing import WarmStart, select_working_row_count
from proxkit.engines.piecewise_linear.simplex import SimplexSolver
from proxkit.engines.piecewise_linear.working_set import solve_with_working_sets
from proxkit.terms.penalty import Penalty

_MAX_SPARSE_DIRECT_SIZE = 600
_MAX_SPARSE_COLD_START_SIZE = 200  # Up to this rank, the interior-point method is faster without a warm start.
_MAX_DENSE_SIMPLEX_ENTRIES = 1 << 21  # The simplex method copies its working set twice, with indices.
_MAX_SMALL_PROBLEM_ENTRIES = 30_000
# The pivots of a path grow with the rows, whereas the interior-point method skips most rows but restarts at each alpha.
_MAX_SIMPLEX_ROWS_PER_ALPHA = 300
MIN_FINE_GRID_RATIO = 0.75  # Of consecutive alphas.
_MIN_PDHG_ENTRIES = 10_000
_MIN_PDHG_TOLERANCE = 1e-9
_MAX_PDHG_EQUALITIES = 64  # Dual constraints of the unpenalized columns, which a projection must enforce.

_Points = Iterator[tuple[PrimalDualPoint, int]]  # Each point with the iterations since the previous one.


class SolveOptions(NamedTuple):
    tol: float
    max_iter: int
    warm_start: WarmStart = WarmStart()
    simplex: SimplexSolver | None = None  # It keeps its basis for the next call.
    expects_few_pivots: bool = False
    alpha_count: int = 1
    pdhg: PDHGSolver | None = None


def should_expect_few_pivots(problem: PLQProblem, alphas: Floats, start: Floats | None) -> bool:
    """Return whether the grid is fine, or the problem is so small that any warm start is near enough."""
    if len(alphas) > 1 and 2 * np.count_nonzero(alphas[1:] >= MIN_FINE_GRID_RATIO * alphas[:-1]) >= len(alphas):
        return True
    is_warm = len(alphas) > 1 or (start is not None and bool(start.any()))
    return is_warm and problem.matrix.shape[0] * min(problem.matrix.shape) <= _MAX_SMALL_PROBLEM_ENTRIES


def generate_best_points(
    problem: PLQProblem, best: PrimalDualPoint, options: SolveOptions
) -> Iterator[tuple[PrimalDualPoint, int]]:
    """Yield the point with the smallest gap so far, and the total iteration count; nothing if ``best`` is optimal."""
    if best.is_within_tolerance(0.0):
        return
    iteration_count, is_solved = 0, False
    for method in _generate_dual_points, _generate_sparse_points, _generate_simplex_points, _generate_interior_points:
        for point, step_count in method(problem, best, options._replace(max_iter=options.max_iter - iteration_count)):
            iteration_count = min(iteration_count + step_count, options.max_iter)
            best = point if point.gap <= best.gap else best
            is_solved = best.is_within_tolerance(options.tol)
            yield best, iteration_count
            if iteration_count >= options.max_iter:
                return
        if is_solved:
            return


def _generate_dual_points(problem: PLQProblem, start: PrimalDualPoint, options: SolveOptions) -> _Points:
    """Solve the dual if a ridge allows it and factorizations are expensive."""
    matrix, tol, max_iter = problem.matrix, options.tol, options.max_iter
    if can_solve_dual_quadratic(problem):
        point, iteration_count = solve_dual_quadratic(problem, tol, max_iter)
        yield point, iteration_count
        if point.is_within_tolerance(tol):
            return
    ridge_count, other_count = _count_variable_columns(problem)
    size = min(ridge_count, matrix.shape[0]) + other_count
    max_direct_size = MAX_FACTORIZATION_SIZE // 2 if matrix.is_dense else _MAX_SPARSE_DIRECT_SIZE
    if ridge_count and size > (max_direct_size if ridge_count > other_count else MAX_FACTORIZATION_SIZE):
        # Allow about as many epochs as the factorizations would cost.
        max_epochs = min(size**3 // (4 * matrix.array.size) + 100, max_iter // 2 + 1)
        max_epochs = max_epochs if _can_factorize(problem, start) else max_iter
        yield from DualCoordinateAscent(problem, start, tol).generate_points(max_epochs)


def _should_pivot(problem: PLQProblem, options: SolveOptions) -> bool:
    """Return whether this is a linear program that is large and sparse, or that needs few pivots and is not tall."""
    (n, p), (ridge_count, column_count) = problem.matrix.shape, _count_variable_columns(problem)
    is_tall = select_working_row_count(n, column_count) < n and n > _MAX_SIMPLEX_ROWS_PER_ALPHA * options.alpha_count
    is_faster = options.expects_few_pivots and not (is_tall and (problem.matrix.is_dense or options.alpha_count < 10))
    if problem.matrix.is_dense:
        is_faster &= n * min(4 * n, p) <= _MAX_DENSE_SIMPLEX_ENTRIES
    else:
        has_long_rows = problem.matrix.array.nnz > 8 * n  # Then the edges are dense, and more pivots are needed.
        is_faster |= min(n, column_count) > _MAX_SPARSE_COLD_START_SIZE * (3 if has_long_rows else 1)
    return bool(is_faster and column_count and not ridge_count)


def _generate_simplex_points(problem: PLQProblem, start: PrimalDualPoint, options: SolveOptions) -> _Points:
    if _should_pivot(problem, options):
        yield from (options.simplex or SimplexSolver()).generate_points(problem, start, options.tol, options.max_iter)


def _generate_sparse_points(problem: PLQProblem, start: PrimalDualPoint, options: SolveOptions) -> _Points:
    """Pivot until fill-in makes that slow. Then run PDHG, or interior points if many columns are unpenalized."""
    matrix, simplex, pdhg, tol, point = problem.matrix, options.simplex, options.pdhg, options.tol, start
    if matrix.is_dense or matrix.array.nnz < _MIN_PDHG_ENTRIES or not (simplex and pdhg):
        return
    is_variable = problem.find_variable_columns()
    has_many_equalities = np.count_nonzero(is_variable & (problem.penalty.l1 == 0)) > _MAX_PDHG_EQUALITIES
    if has_many_equalities:
        size = min(matrix.shape[0], int(is_variable.sum()))
        cost = 4 * (0.012 * size**3 + 20 * size**2 + 20 * matrix.array.nnz)  # Of four interior-point steps.
        can_switch = options.alpha_count == 1 and _can_factorize(problem, start)
    else:
        tol *= compute_inlier_fraction(problem, start)
        cost, can_switch = pdhg.estimate_cost(problem), tol >= _MIN_PDHG_TOLERANCE
    if not (can_switch and _should_pivot(problem, options)):
        return
    if simplex.estimate_cost(start) < cost:
        pdhg.discount_cost()
        for point, iteration_count in simplex.generate_points(problem, start, tol, options.max_iter, 2 * cost):
            yield point, iteration_count
    if point.is_within_tolerance(tol):
        return
    if has_many_equalities:
        yield from _generate_interior_points(problem, start, options)
    else:
        yield from pdhg.generate_points(problem, point if point.fun < start.fun else start, tol)


def _generate_interior_points(problem: PLQProblem, start: PrimalDualPoint, options: SolveOptions) -> _Points:
    if _can_factorize(problem, start):
        yield from solve_with_working_sets(problem, start, options.warm_start, options.tol, options.max_iter)


def _count_variable_columns(problem: PLQProblem) -> tuple[int, int]:
    """Count the variable columns with and without a ridge."""
    is_variable = problem.find_variable_columns()
    ridge_count = np.count_nonzero(is_variable & (problem.penalty.l2 > 0))
    return int(ridge_count), int(np.count_nonzero(is_variable) - ridge_count)


def _can_factorize(problem: PLQProblem, start: PrimalDualPoint) -> bool:
    """Return whether the dense normal equations are small, or no larger than the matrix itself."""
    l1, l2, _, _ = problem.penalty
    size = int(np.count_nonzero(problem.find_variable_columns() & ((l1 == 0) | (l2 > 0) | (start.w != 0))))
    return min(problem.matrix.shape[0], size) <= MAX_FACTORIZATION_SIZE or (problem.matrix.is_dense and not l2.any())


def solve_to_tolerance(
    problem: PLQProblem, start: PrimalDualPoint, tol: float, max_iter: int, simplex: SimplexSolver | None = None
) -> PrimalDualPoint:
    """Return the last point of `generate_best_points`. A ``simplex`` is preferred to the interior-point method."""
    for point, _ in generate_best_points(
        problem, start, SolveOptions(tol, max_iter, simplex=simplex, expects_few_pivots=simplex is not None)
    ):
        start = point
    return start


def fit_optimal_intercept(problem: PLQProblem, w: Floats) -> PrimalDualPoint:
    """Evaluate ``w`` with the optimal intercept, a weighted quantile. The duals of tied rows make the dual sum zero."""
    matrix, (target, low, high), _ = problem
    w, width = w.copy(), high - low
    w[matrix.stored_column_count :] = 0.0
    residual = problem.compute_residual(w) if w.any() else target
    if matrix.has_intercept:
        w[-1] = _compute_weighted_quantile(residual, width, high.sum())
        residual = residual - w[-1]
    dual, tied = np.where(residual > 0, high, low), np.flatnonzero(residual == 0)
    if len(tied) and matrix.has_intercept:
        dual[tied] += width[tied] * np.clip(-dual.sum() / width[tied].sum(), 0.0, 1.0)
        np.minimum(dual, high, out=dual)
    else:
        dual[tied] = 0.0
    return evaluate_point(problem, w, residual, dual, matrix.apply_adjoint(dual))


def fit_null_model(problem: PLQProblem, max_iter: int) -> PrimalDualPoint:
    """Solve with each L1-penalized coefficient fixed at its feasible value nearest zero. The gap assumes this."""
    l1, l2, lower, upper = problem.penalty
    min_norm_w = problem.penalty.project_zero_onto_bounds()
    restricted = problem._replace(penalty=Penalty(l1, l2, *np.where(l1 > 0, min_norm_w, [lower, upper])))
    return solve_to_tolerance(restricted, fit_optimal_intercept(restricted, min_norm_w), ROUNDING_RTOL, max_iter)


def select_simpler_point(problem: PLQProblem, simple: PrimalDualPoint, point: PrimalDualPoint) -> PrimalDualPoint:
    """Return ``simple`` with the dual point of ``point`` if it is as good up to rounding; otherwise ``point``."""
    candidate = evaluate_point(problem, simple.w, simple.residual, point.dual, point.correlation)
    error = candidate.rounding_error
    return candidate if candidate.fun <= point.fun + error / 4 and candidate.gap <= point.gap + error else point


def _compute_weighted_quantile(values: Floats, weights: Floats, target_weight: float) -> float:
    """Return the smallest value at which the cumulative weight reaches ``target_weight``."""
    if weights.min() == weights.max():
        rank = min(max(int(np.ceil(target_weight / weights[0])) - 1, 0), len(values) - 1)
        return np.partition(values, rank)[rank]
    order = np.argsort(values)
    return values[order[min(int(np.searchsorted(np.cumsum(weights[order]), target_weight)), len(values) - 1)]]
