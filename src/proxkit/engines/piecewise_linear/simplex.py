"""The simplex method for a problem without a ridge, on a working set of columns.

Every basis stays feasible when alpha changes, so each alpha of a path continues from the last one. The pivots see
randomly perturbed targets, which removes the degeneracy of tied responses. The optimal basis is then evaluated at the
true targets, where its dual point is still feasible.

Charnes (1952), Optimality and degeneracy in linear programming.
"""

import math
from collections.abc import Iterator

import numpy as np

from proxkit.core.threads import raise_if_canceled
from proxkit.core.types import Indices
from proxkit.engines.piecewise_linear.duality_gap import evaluate_duality_gap
from proxkit.engines.piecewise_linear.problem import PLQProblem, PrimalDualPoint, select_target_tolerance
from proxkit.engines.piecewise_linear.simplex_program import SimplexProgram
from proxkit.engines.piecewise_linear.simplex_vertex import RowScreening
from proxkit.engines.piecewise_linear.working_set import compute_kkt_violations, find_kkt_violators

_MIN_WORKING_SET_SIZE = 200
_MAX_RETRIES = 3
_RANK_PER_PIVOT = 50  # An iteration is one pivot, and one more for this many rows or columns, whichever are fewer.
_MAX_FREE_BORDER_SIZE = 16  # Pivots on a nearly triangular basis do not count toward `max_cost`.
_COST_PER_REPORT = 2e8  # Modeled nanoseconds, after which an intermediate point is evaluated and yielded.


class SimplexSolver:
    """Keeps its basis between problems that differ only in alpha."""

    def __init__(self) -> None:
        self._program: SimplexProgram | None = None
        self._screening, self._target_scale = RowScreening(), 0.0
        self._cost, self._support_size = 0.0, 0  # Of the last solve.

    def estimate_cost(self, point: PrimalDualPoint) -> float:
        """Model the time of the next solve in nanoseconds. The pivots and their cost both grow with the support."""
        return self._cost * ((np.count_nonzero(point.w) + 10) / (self._support_size + 10)) ** 2

    def generate_points(
        self, problem: PLQProblem, point: PrimalDualPoint, tol: float, max_iter: int, max_cost: float = math.inf
    ) -> Iterator[tuple[PrimalDualPoint, int]]:
        """Yield points with their iteration counts, until one is accurate or rounding errors prevent progress."""
        batch_size, (_, _, lower, upper) = min(problem.matrix.shape) // _RANK_PER_PIVOT + 1, problem.penalty
        perturbation, retry_count, is_optimal = self._select_perturbation_size(problem, point), 0, True
        previous, self._cost = None, 0.0
        while retry_count <= _MAX_RETRIES and max_iter > 0 and self._cost < max_cost:
            try:
                if is_optimal and (program := self._update_program(problem, point)) is previous:
                    perturbation, retry_count = perturbation / 30, retry_count + 1
                program.perturb_targets(perturbation)
                pivot_count, is_optimal = self._pivot_until_report(program, max_iter * batch_size, max_cost)
            except np.linalg.LinAlgError:  # Restart from the last point, without the singular basis.
                self._program, is_optimal, retry_count = None, True, retry_count + 1
                continue
            w, dual = np.clip(program.compute_coefficients(), lower, upper), program.vertex.compute_dual()
            point = evaluate_duality_gap(problem, w, dual[: len(point.dual)], project=is_optimal)
            iteration_count = math.ceil(pivot_count / batch_size)
            self._support_size = int(np.count_nonzero(w))
            yield point, iteration_count
            if point.is_within_tolerance(select_target_tolerance(tol)):
                return
            previous, max_iter = program, max_iter - iteration_count

    def _select_perturbation_size(self, problem: PLQProblem, point: PrimalDualPoint) -> float:
        """Return a size that is small relative to the residuals, but not to their rounding errors."""
        if not self._target_scale:
            magnitudes = np.abs(problem.loss.target)
            self._target_scale = float(np.median(magnitudes[magnitudes > 0])) if magnitudes.any() else 1.0
        mean_residual = point.fun / problem.loss.slope_range.sum()
        return 1e-7 * min(max(mean_residual, 1e-3 * self._target_scale), self._target_scale)

    def _update_program(self, problem: PLQProblem, point: PrimalDualPoint) -> SimplexProgram:
        """Replace the working set if it lacks a KKT violator, and load the slopes of ``problem``."""
        program = self._program
        if program is None or _has_excluded_violator(problem, point, program.columns):
            if program is None:
                self._start = point.w
            program = SimplexProgram(problem, _select_columns(problem, point, program), self._start, program)
        program.set_slopes(problem)
        self._program = program
        return program

    def _pivot_until_report(self, program: SimplexProgram, max_pivots: int, max_cost: float) -> tuple[int, bool]:
        """Return the number of pivots, and whether the basis is optimal on the working set."""
        total, is_optimal, self._screening.best_objective = 0, False, program.vertex.compute_objective()
        cost = 0.0
        while not is_optimal and total < max_pivots and cost < _COST_PER_REPORT and self._cost < max_cost:
            raise_if_canceled()
            count, is_optimal = program.vertex.run_batch(self._screening, max_pivots - total)
            total, cost = total + count, cost + program.vertex.batch_cost
            if len(program.vertex.factorization.forward.schur_inverse) > _MAX_FREE_BORDER_SIZE:
                self._cost += program.vertex.batch_cost
        return total, is_optimal


def _has_excluded_violator(problem: PLQProblem, point: PrimalDualPoint, columns: Indices) -> bool:
    is_excluded = problem.find_variable_columns()
    is_excluded[columns] = False
    return bool(is_excluded.any() and find_kkt_violators(problem, point)[is_excluded].any())


def _select_columns(problem: PLQProblem, point: PrimalDualPoint, previous: SimplexProgram | None) -> Indices:
    """Select the support, and the columns that violate the KKT conditions most, or nearly do."""
    is_candidate, origin = problem.find_variable_columns(), problem.penalty.project_zero_onto_bounds()
    support = previous.find_support() if previous else np.flatnonzero(is_candidate & (point.w != origin))
    is_candidate[support] = False
    violations = compute_kkt_violations(problem, point)[candidates := np.flatnonzero(is_candidate)]
    violator_count = int(np.count_nonzero(violations > point.estimate_correlation_error()))
    count = max(min(2 * violator_count + len(support) // 2, 2 * len(support)), _MIN_WORKING_SET_SIZE)
    if count + (len(support) + count) // 4 < len(candidates):
        candidates = candidates[np.argpartition(-violations, count)[:count]]
    return np.sort(np.append(support, candidates))
