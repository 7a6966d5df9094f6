"""Interior-point solves on working sets of rows and columns, which grow until the full KKT conditions hold.

The working rows are those near their breakpoints. The others are aggregated into two rows, one for each sign of the
residual. The result is a relaxation, so it stays bounded and its dual point is valid for the full problem. This is the
preprocessing of Portnoy and Koenker (1997), The Gaussian hare and the Laplacian tortoise.
"""

from collections.abc import Generator, Iterator

import numpy as np

from proxkit.core.types import Floats, Indices, Mask
from proxkit.engines.piecewise_linear.duality_gap import evaluate_duality_gap
from proxkit.engines.piecewise_linear.interior_point import run_interior_point
from proxkit.engines.piecewise_linear.problem import PLQProblem, PrimalDualPoint, select_target_tolerance
from proxkit.engines.piecewise_linear.row_preprocessing import (
    RowPreprocessor,
    WarmStart,
    count_ties,
    select_working_row_count,
)
from proxkit.terms.subdifferential import compute_subdifferential_bounds

_MAX_ROUNDS = 100
_MAX_PREDICTED_FLIP_FRACTION = 0.8  # Of the working rows. After a longer step, they rarely contain the solution.
_INITIAL_WORKING_SET_SIZE = 200
_FLOPS_PER_REPORT = 2e10  # The work after which an intermediate point is evaluated and yielded.


class Subproblem:
    """The problem on ``columns``, with the rows outside ``row_mask`` aggregated by the sign of ``residual``."""

    def __init__(self, problem: PLQProblem, row_mask: Mask, columns: Indices, residual: Floats) -> None:
        self.full_problem, self.rows, self.columns = problem, np.flatnonzero(row_mask), columns
        matrix, loss, penalty = problem
        slopes = np.empty((0, len(row_mask)))
        if len(self.rows) < len(row_mask):
            by_sign = [loss.max_slope * (~row_mask & (residual > 0)), loss.min_slope * (~row_mask & (residual <= 0))]
            slopes = np.array([row for row in by_sign if row.any()]).reshape(-1, len(row_mask))
        # An aggregate is a weighted mean of rows that carries their total weight, so it is scaled like any other row.
        totals = np.abs(slopes).sum(axis=1)
        self.aggregation_weights = weights = slopes / totals[:, None]
        mean_rows = np.array([matrix.apply_adjoint(row)[columns] for row in weights]).reshape(-1, len(columns))
        loss = loss.select_rows(self.rows).append_rows(weights @ loss.target, 0 * totals, totals)
        self.problem = PLQProblem(matrix.take_submatrix(self.rows, columns, mean_rows), loss, penalty.take(columns))

    def generate_points(
        self, w: Floats, mu: float, tol: float, max_iter: int
    ) -> Generator[tuple[PrimalDualPoint, int], None, tuple[PrimalDualPoint, int]]:
        """Yield points of the full problem with their step counts. Returns the last point and the total count."""
        total_count, step_count, max_dimension = 0, 0, max(self.problem.matrix.shape)
        for state in run_interior_point(self.problem, w[self.columns], mu, tol):
            total_count, step_count = total_count + 1, step_count + 1
            if isinstance(state, PrimalDualPoint):
                point = self._expand_solution(state.w, state.dual)
                yield point, step_count
                break
            flops = step_count * max_dimension * state.kkt_solver.size**2
            if total_count >= max_iter or (step_count >= 3 and flops > _FLOPS_PER_REPORT):
                yield self._expand_solution(*state.get_feasible_iterate(tol)), step_count
                step_count = 0
        return point, total_count

    def _expand_solution(self, w: Floats, dual: Floats) -> PrimalDualPoint:
        full_w, count = np.zeros(self.full_problem.matrix.shape[1]), len(self.rows)
        full_dual = dual[count:] @ self.aggregation_weights
        full_w[self.columns], full_dual[self.rows] = w, dual[:count]
        return evaluate_duality_gap(self.full_problem, full_w, full_dual, project=True)


def solve_with_working_sets(
    problem: PLQProblem, point: PrimalDualPoint, warm_start: WarmStart, tol: float, max_iter: int
) -> Iterator[tuple[PrimalDualPoint, int]]:
    """Yield points with their iteration counts, until one is accurate or neither working set can grow."""
    n, columns = problem.matrix.shape[0], _select_columns(problem, point, np.empty(0, np.intp))
    predicted = _evaluate_prediction(problem, point, warm_start, select_working_row_count(n, len(columns), True))
    is_predicted = predicted is not None
    row_mask, row_count = np.ones(n, bool), select_working_row_count(n, len(columns), is_predicted)
    w, residual, best_fun, leverage = point.w, point.residual, np.inf, np.empty(0)
    if row_count < n:
        preprocessor = RowPreprocessor(problem, columns, row_count)
        (w, residual), leverage = predicted or preprocessor.estimate_solution(point, warm_start), preprocessor.leverage
        row_mask = _select_nearest_rows(residual, leverage, row_count)
    for _ in range(_MAX_ROUNDS):
        if not len(columns):
            yield evaluate_duality_gap(problem, point.w, problem.loss.compute_subgradient(point.residual)), 0
            return
        mu = float(np.mean((problem.loss.slope_range * np.abs(residual))[row_mask]))
        mu = max(mu + problem.compute_penalty(w) / n, 0.01 * point.fun / n)
        point, count = yield from Subproblem(problem, row_mask, columns, residual).generate_points(w, mu, tol, max_iter)
        max_iter -= count
        if point.is_within_tolerance(select_target_tolerance(tol)):
            return
        has_flipped = ~row_mask & (np.where(residual > 0, -point.residual, point.residual) > 0)
        if np.count_nonzero(has_flipped) > row_count // 4:  # With too few rows, the relaxation's solution is useless.
            row_count *= 3
            row_mask |= _select_nearest_rows(residual, leverage, row_count)
            continue
        # Columns are dropped only after the objective has decreased, so the working sets cannot cycle.
        has_decreased = not has_flipped.any() and point.fun < best_fun * (1 - tol)
        selected = _select_columns(problem, point, columns[:0] if has_decreased else columns)
        if not has_flipped.any() and not find_kkt_violators(problem, point)[np.setdiff1d(selected, columns)].any():
            return
        best_fun, columns, w, residual = point.fun if has_decreased else best_fun, selected, point.w, point.residual
        if not row_mask.all():
            row_count = max(row_count, select_working_row_count(n, len(columns), is_predicted))
            row_mask |= has_flipped | _select_nearest_rows(residual, leverage, row_count)


def _evaluate_prediction(
    problem: PLQProblem, point: PrimalDualPoint, warm_start: WarmStart, row_count: int
) -> tuple[Floats, Floats] | None:
    """Return the predicted coefficients and their residuals, unless ``row_count`` working rows would be too few."""
    if warm_start.prediction is None or not count_ties(point) <= row_count < len(point.residual):
        return None
    residual = problem.compute_residual(warm_start.prediction)
    flip_count = np.count_nonzero((residual > 0) != (point.residual > 0))
    return (warm_start.prediction, residual) if flip_count <= _MAX_PREDICTED_FLIP_FRACTION * row_count else None


def _select_nearest_rows(residual: Floats, leverage: Floats, count: int) -> Mask:
    """Select the ``count`` rows whose residuals change sign most easily, or all rows if ``count`` is over half."""
    if 2 * count > len(residual):
        return np.ones(len(residual), bool)
    distance = np.abs(residual) / leverage
    return distance <= np.partition(distance, count)[count]


def compute_kkt_violations(problem: PLQProblem, point: PrimalDualPoint) -> Floats:
    """Compute the signed distance of each correlation from the subdifferential, per unit of column norm."""
    left, right = compute_subdifferential_bounds(problem.penalty, point.w)
    excess, norms = np.maximum(left - point.correlation, point.correlation - right), problem.matrix.column_norms
    return np.divide(excess, norms, out=np.full(len(norms), -np.inf), where=norms > 0)


def find_kkt_violators(problem: PLQProblem, point: PrimalDualPoint) -> Mask:
    return compute_kkt_violations(problem, point) > point.estimate_correlation_error()


def _select_columns(problem: PLQProblem, point: PrimalDualPoint, kept: Indices) -> Indices:
    """Select ``kept``, the support, the ridge columns, and about as many more with the largest KKT violations."""
    (n, p), (l1, l2, _, _), is_variable = problem.matrix.shape, problem.penalty, problem.find_variable_columns()
    selected = (point.w != 0) | (is_variable & (l2 > 0))
    if p <= _INITIAL_WORKING_SET_SIZE // 4:
        return np.flatnonzero(selected | is_variable)
    without_l1 = is_variable & (l1 == 0)
    if without_l1.sum() <= 2 * n:  # Otherwise a subset of them interpolates the data.
        selected |= without_l1
    selected[-1] |= problem.matrix.has_intercept
    support_size = int((selected & (l2 == 0)).sum())
    violator_count = int((find_kkt_violators(problem, point) & ~selected).sum())
    selected[kept] = True
    # A nearly interpolating fit exchanges many columns, and additional ones are cheap.
    extra_count = 2 * support_size if 2 * support_size > n else 0
    max_count = max(support_size + extra_count, min(_INITIAL_WORKING_SET_SIZE, 4 * n))
    count = min(2 * violator_count + support_size // 4 + 16 + extra_count, max_count)
    candidates = np.flatnonzero(is_variable & ~selected)
    if count + (support_size + count) // 4 < len(candidates):
        candidates = candidates[np.argpartition(-compute_kkt_violations(problem, point)[candidates], count)[:count]]
    selected[candidates] = True
    return np.flatnonzero(selected)
