"""The primal-dual hybrid gradient method (PDHG), for sparse problems whose simplex bases are large and fill in.

Restarts with a balanced primal weight approach the solution, but would need many thousands of iterations to close the
duality gap, which is linear in the residuals of the optimality conditions. Two independent polishing runs remove these
residuals at a second-order cost: increasing the weight geometrically gives the coefficients, and decreasing it gives a
nearly feasible dual point. The feasibility polishing of PDLP is the limit of an infinite and a zero weight.

Applegate et al. (2025), PDLP: a practical first-order method for large-scale linear programming.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from proxkit.core.arrays import divide_or_zero
from proxkit.core.threads import get_thread_count, limit_blas_threads, map_threads
from proxkit.core.types import Array, Floats, Indices
from proxkit.engines.piecewise_linear.duality_gap import evaluate_duality_gap
from proxkit.engines.piecewise_linear.pdhg_subproblem import Iterate, PDHGSubproblem
from proxkit.engines.piecewise_linear.problem import PLQProblem, PrimalDualPoint
from proxkit.engines.piecewise_linear.working_set import compute_kkt_violations, find_kkt_violators

_BALANCED_LENGTHS = (1, 1, 2, 3)  # Multiples of the restart length. Each run selects new working sets.
_POLISHING_WEIGHTS = (0.1 ** np.arange(1, 7), 6.0 ** np.arange(1, 4))  # Multiples of the weight: dual, then primal.
_MAX_GROWTH_RUNS = 6  # These precede the others while the violated dual constraints exceed the column limit.
_MIN_RESTART_LENGTH, _INITIAL_RESTART_LENGTH = 20, 40
_INITIAL_ITERATION_COST = 1e4  # Modeled nanoseconds.
_TARGET_GAP_FRACTION = 0.4  # Of the tolerance. The gap varies between alphas, and a second cycle doubles the cost.
_OUTLIER_RATIO = 100  # Of a residual to the median absolute deviation of the targets.


class _Cycle(NamedTuple):
    length: int  # The iterations between restarts.
    margin: float  # With `radii`, see `_select_nearest`.
    radii: Floats  # For the rows and for the columns.
    weight_bias: float = 1.0  # Above 1 it favors the coefficients at first, but would compound over many cycles.


class PDHGSolver:
    """Keeps its primal weight and its restart length between problems that differ only in alpha."""

    def __init__(self) -> None:
        self._primal_weight, self._restart_length = 0.0, _INITIAL_RESTART_LENGTH
        self._initial_radii = np.full(2, np.inf)
        self._expected_length, self._iteration_cost = _INITIAL_RESTART_LENGTH, _INITIAL_ITERATION_COST
        self._thread_count = 1

    def estimate_cost(self, problem: PLQProblem) -> float:
        """Model the time of the next solve, in nanoseconds: a cycle, or after a failure as many as that one took."""
        evaluation_cost = 1e6 + 5 * problem.matrix.array.nnz + 50 * sum(problem.matrix.shape)
        iteration_count = 200 + self._expected_length * (sum(_BALANCED_LENGTHS) + sum(map(len, _POLISHING_WEIGHTS)))
        return 5 * evaluation_cost + 1.3 * iteration_count * self._iteration_cost

    def discount_cost(self) -> None:
        """Lower an estimate that has aged by one alpha, since ties near the null model inflate the working sets."""
        self._iteration_cost = min(max(0.7 * self._iteration_cost, _INITIAL_ITERATION_COST), self._iteration_cost)

    def generate_points(
        self, problem: PLQProblem, point: PrimalDualPoint, tol: float
    ) -> Iterator[tuple[PrimalDualPoint, int]]:
        """Yield a point per cycle, until one is accurate or the cycles have cost as much as a cold simplex solve."""
        if not self._primal_weight:
            fun = point.fun * compute_inlier_fraction(problem, point)
            self._primal_weight = problem.loss.slope_range.sum() ** 2 / len(point.dual) / fun
        start, cycle, total_length = point, _Cycle(self._restart_length, 0.1, self._initial_radii, 1.5), 0
        self._thread_count = get_thread_count()
        while total_length < 500 + 5 * np.count_nonzero(point.w):
            with limit_blas_threads():  # A spinning BLAS thread would compete with the polishing threads.
                point, (w, dual), radii = self._run_cycle(problem, point, cycle)
                w = _drop_negligible_coefficients(problem, w, tol * point.fun / 100)
                polished = evaluate_duality_gap(problem, w, dual, project=True)
            # The gap decreases about as fast as the third or fourth power of the restart length.
            target_gap = _TARGET_GAP_FRACTION * tol * polished.fun
            growth = (polished.gap / target_gap) ** 0.25 if 0 < target_gap < np.inf else 1.0
            if not total_length:
                self._restart_length = max(round(cycle.length * min(max(growth, 0.8), 1.25)), _MIN_RESTART_LENGTH)
            total_length, self._expected_length = total_length + cycle.length, self._restart_length
            self._initial_radii = _compute_radii(problem, start, polished)
            yield polished, len(_BALANCED_LENGTHS)
            if polished.is_within_tolerance(tol):
                return
            cycle = _Cycle(round(cycle.length * min(0.8 * growth, 1.5)), min(2 * cycle.margin, 3.0), radii)
        self._expected_length = total_length

    def _run_cycle(
        self, problem: PLQProblem, point: PrimalDualPoint, cycle: _Cycle
    ) -> tuple[PrimalDualPoint, Iterate, Floats]:
        """Return the last iterate with the balanced weight, its polished version, and the next radii."""
        length, margin, radii, weight_bias = cycle
        for multiple in [0] * _MAX_GROWTH_RUNS + [*_BALANCED_LENGTHS]:
            if not multiple and np.count_nonzero(find_kkt_violators(problem, point)) <= _get_column_limit(point):
                continue
            subproblem = PDHGSubproblem(problem, *_select_working_sets(problem, point, radii, margin), point)
            end = subproblem.run_iterations(subproblem.start, self._primal_weight, max(multiple, 1) * length)
            self._update_primal_weight(weight_bias * subproblem.estimate_primal_weight(end))
            previous, point = point, evaluate_duality_gap(problem, *subproblem.expand_iterate(end))
            radii = _compute_radii(problem, previous, point)
        self._iteration_cost = subproblem.iteration_cost
        return point, self._polish_iterate(subproblem, end, length), radii

    def _update_primal_weight(self, estimate: float) -> None:
        """Move halfway to ``estimate`` on a log scale."""
        if estimate > 0:
            self._primal_weight *= min(max(estimate / self._primal_weight, 1 / 16), 16) ** 0.5

    def _polish_iterate(self, subproblem: PDHGSubproblem, start: Iterate, length: int) -> Iterate:
        def run_restarts(weights: Array) -> Iterate:
            iterate = start
            for weight in weights:
                # Primal polishing would give tiny values to the zeros whose dual constraints are nearly active.
                iterate = subproblem.run_iterations(iterate, self._primal_weight * weight, length, weight > 1)
            return iterate

        (_, dual), (w, _) = map_threads(run_restarts, _POLISHING_WEIGHTS, self._thread_count)
        return subproblem.expand_iterate(Iterate(w, dual))


def compute_inlier_fraction(problem: PLQProblem, point: PrimalDualPoint) -> float:
    """Return the fraction of the objective that remains if the residuals of outliers are clipped.

    The solution does not depend on how distant an outlier is, so that distance must not loosen the tolerance.
    """
    targets = problem.loss.target[:: len(point.dual) // 1024 + 1]
    deviations = np.abs(targets - np.median(targets))
    if not deviations.any():
        return 1.0
    limit = _OUTLIER_RATIO * np.median(deviations[deviations > 0])
    fun = problem.loss.compute_value(np.clip(point.residual, -limit, limit)) + problem.compute_penalty(point.w)
    return fun / point.fun if 0 < fun < point.fun else 1.0


def _drop_negligible_coefficients(problem: PLQProblem, w: Floats, max_loss_change: float) -> Floats:
    """Zero the coefficients that change the loss by less than the limit. Degenerate zeros converge only linearly."""
    lipschitz_constants = problem.matrix.column_norms * np.linalg.norm(problem.loss.slope_range)
    is_negligible = (np.abs(w) * lipschitz_constants < max_loss_change) & (problem.penalty.l1 > 0)
    return np.where(is_negligible, problem.penalty.project_zero_onto_bounds(), w)


def _compute_radii(problem: PLQProblem, start: PrimalDualPoint, end: PrimalDualPoint) -> Floats:
    """Return three times the root mean square change of the residuals, and of the correlations per column norm."""
    correlation_change = divide_or_zero(end.correlation - start.correlation, problem.matrix.column_norms)
    return 3 * np.sqrt([np.mean((end.residual - start.residual) ** 2), np.mean(correlation_change**2)])


def _get_column_limit(point: PrimalDualPoint) -> int:
    """Far from the solution, most columns that violate their dual constraints will not enter it."""
    return 2 * int(np.count_nonzero(point.w)) + 300


def _select_working_sets(
    problem: PLQProblem, point: PrimalDualPoint, radii: Floats, margin: float
) -> tuple[Indices, Indices]:
    """Select the rows that are near their breakpoints, and the columns that are near their dual constraints."""
    (matrix, loss, penalty), norms, is_zero = problem, problem.matrix.column_norms, point.w == 0
    columns = np.flatnonzero((problem.find_variable_columns() | ~is_zero) & (norms > 0))
    slack = np.where(is_zero & (penalty.l1 > 0), -compute_kkt_violations(problem, point), -np.inf)
    columns, weights = columns[_select_nearest(np.maximum(slack[columns], 0.0), radii[1], margin)], 0 * norms
    if len(columns) > (limit := int((1 + margin) * _get_column_limit(point))):
        columns = np.sort(columns[np.argpartition(slack[columns], limit)[:limit]])
    weights[columns] = norms[columns] ** -2.0
    leverage = matrix.compute_squared_row_norms(weights)
    distances = np.abs(point.residual) / np.sqrt(leverage / leverage.mean() + 0.05)
    is_at_bound = point.dual == loss.compute_subgradient(point.residual)
    return _select_nearest(distances * is_at_bound, radii[0], margin), columns


def _select_nearest(distances: Floats, radius: float, margin: float) -> Indices:
    """Select the entries within ``radius``, and at least the fraction ``margin`` more than those at distance zero."""
    count = min(int((1 + margin) * np.count_nonzero(distances == 0)) + 50, len(distances) - 1)
    return np.flatnonzero(distances <= max(radius, np.partition(distances, count)[count]))
